"""Trainer, Accelerate and Lightning, each on two ranks of the real DeepSpeed."""

import contextlib
import json
import os
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import layerscope
from tests.record.torch.distributed.partitioned import (
    CALLS,
    CLIP,
    OPTIONS,
    STEPS,
    Net,
    assert_as_alone,
    assert_healthy,
    loss_of,
    losses_of,
    new_optimizer,
    start_deepspeed,
    zero,
)

pytestmark = pytest.mark.slow
SCRIPT = str(Path(__file__).with_name("deepspeed_trainer.py"))


def by_trainer(rank, world, way, config, path):
    start_deepspeed(rank, world)
    if way == "run":
        from layerscope._cli import main

        sys.argv = ["layerscope", "run", "--path", str(path), SCRIPT, json.dumps(config), f"{rank}"]
        with contextlib.suppress(SystemExit):
            main()
        return tuple(json.loads(Path(f"{rank}").read_text()))
    from layerscope.callbacks import TransformersCallback

    callbacks = [TransformersCallback(path=path, quiet=True)] if path else None
    return runpy.run_path(SCRIPT)["train"](config, callbacks)


@pytest.mark.parametrize(("way", "stage"), [("run", 3), ("callback", 2)])
def test_trainer_runs_unchanged(stack_ranks, tmp_path, way, stage):
    results = stack_ranks(2, by_trainer, way, zero(stage), tmp_path / "run")
    assert results == stack_ranks(2, by_trainer, None, zero(stage), None)
    run, logged = layerscope.open_run(tmp_path / "run"), results[0][0]
    steps = [entry["step"] - 1 for entry in logged]
    assert run.steps()["step"].tolist() == steps == list(range(12))
    np.testing.assert_allclose(losses_of(run), [entry["loss"] for entry in logged], rtol=1e-3)
    norms = np.array([entry["grad_norm"] for entry in logged])
    np.testing.assert_allclose(run.steps()["grad_norm_before_clip"], norms, rtol=1e-3)
    squares = (run.stats("grad").set_index("step")["norm"] ** 2).groupby("step").sum()
    np.testing.assert_allclose(squares**0.5, norms.clip(max=1), rtol=1e-3)
    assert run.stats("update", "transformer.wte.weight")["count"].tolist() == [32 * 16] * 12
    assert run.meta["gaps"] == []
    assert_healthy(run)


CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": CALLS,
    "gradient_clipping": CLIP,
}


def by_accelerate(rank, world, path):
    from accelerate import Accelerator, DeepSpeedPlugin

    start_deepspeed(rank, world)
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    plugin = DeepSpeedPlugin(hf_ds_config=CONFIG | zero(1))
    accelerator = Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=CALLS)
    model, optimizer = accelerator.prepare(net := Net(), new_optimizer(net))
    with layerscope.watch(model, optimizer, path=path, **OPTIONS) as rec:
        for step in range(STEPS):
            total = 0
            for call in range(CALLS):
                with accelerator.accumulate(model):
                    accelerator.backward(loss := loss_of(model, step, call, rank, world))
                    optimizer.step()
                    optimizer.zero_grad()
                total += loss.item() / CALLS
            rec.log(loss=total)


def by_lightning(rank, world, path):
    import lightning
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment
    from lightning.pytorch.strategies import DeepSpeedStrategy

    from layerscope.callbacks import LightningCallback

    class OnTheCpu(DeepSpeedStrategy):
        """Lightning's own strategy refuses anything but CUDA."""

        def setup_environment(self):
            self.set_world_ranks()

        @property
        def root_device(self):
            return torch.device("cpu", 0)

    class Module(Net, lightning.LightningModule):
        def training_step(self, batch):
            # Both Lightning and DeepSpeed divide it by the number of micro-batches.
            return loss_of(self, *divmod(int(batch), CALLS), rank, world) * CALLS

        def configure_optimizers(self):
            return new_optimizer(self)

    start_deepspeed(rank, world)
    config = {key: value for key, value in CONFIG.items() if "accumulation" not in key} | zero(3)
    lightning.Trainer(
        accelerator="cpu",
        devices=world,
        strategy=OnTheCpu(config=config, cluster_environment=TorchElasticEnvironment()),
        accumulate_grad_batches=CALLS,
        max_steps=STEPS,
        callbacks=[LightningCallback(path=path, **OPTIONS)],
        use_distributed_sampler=False,
        barebones=True,
    ).fit(Module(), DataLoader(range(STEPS * CALLS)))


@pytest.mark.parametrize("train", [by_accelerate, by_lightning])
def test_merged_figures_are_those_of_one_process(stack_ranks, unpartitioned, tmp_path, train):
    stack_ranks(2, train, tmp_path / "run")
    # Lightning's strategies call the root module once more, around `training_step`.
    run, with_root = layerscope.open_run(tmp_path / "run"), train is not by_lightning
    assert_as_alone(run, unpartitioned[True], with_root=with_root)
