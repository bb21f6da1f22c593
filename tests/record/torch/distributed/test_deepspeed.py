"""Two ranks of the real DeepSpeed record what one process does on the same global batch."""

import contextlib

import numpy as np
import pytest
import torch
import torch.distributed as dist

import layerscope
from tests.record.torch.distributed import partitioned
from tests.record.torch.distributed.partitioned import (
    ADAM,
    CALLS,
    CLIP,
    OPTIONS,
    STEPS,
    Net,
    assert_as_alone,
    counting_collectives,
    loss_of,
    new_optimizer,
    start_deepspeed,
    zero,
)

pytestmark = pytest.mark.slow

BF16, FP16 = {"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "initial_scale_power": 8}}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
BY_CONFIG = {"optimizer": {"type": "AdamW", "params": ADAM | {"torch_adam": True}}}
CONFIGS = {
    "0": zero(0),
    "1": zero(1),
    "2": zero(2),
    "3": zero(3, sub_group_size=50),
    "2 round robin, by config": zero(2, round_robin_gradients=True) | BY_CONFIG,
    "2 offload": zero(2, **OFFLOAD),
    "3 offload, by config": zero(3, offload_param={"device": "cpu"}, **OFFLOAD) | BY_CONFIG,
    "1 bf16": zero(1) | BF16 | {"data_types": {"grad_accum_dtype": "fp32"}},
    "2 fp16": zero(2) | FP16,
    "3 bf16": zero(3) | BF16,
}


def new_engine(deepspeed, config, model=None, optimizer=None):
    model = model or Net()
    if optimizer is None and "optimizer" not in config:
        optimizer = new_optimizer(model)
    batch = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": CALLS}
    return deepspeed.initialize(
        model=model,
        optimizer=optimizer,
        model_parameters=partitioned.trained(model),
        config=batch | {"gradient_clipping": CLIP} | config,
    )[0]


def train(engine, rank, rec=None, first=0, steps=STEPS, factor=lambda step: 1):
    for step in range(first, steps):
        total = 0
        for call in range(CALLS):
            loss = loss_of(engine, step, call, rank, 2)
            engine.backward(loss * factor(step))
            engine.step()
            total += loss.item() / CALLS
        if rec:
            rec.log(loss=total)


def weights_of(engine):
    return [getattr(p, "ds_tensor", p).tolist() for p in engine.module.parameters()]


def with_and_without(rank, world, config, path):
    deepspeed, results = start_deepspeed(rank, world), []
    for is_recorded in (True, False):
        engine = new_engine(deepspeed, config)
        watch = layerscope.watch if is_recorded else lambda *_, **__: contextlib.nullcontext()
        with (
            counting_collectives() as count,
            watch(engine, engine.optimizer, path=path, **OPTIONS) as rec,
        ):
            train(engine, rank, rec)
        results.append((weights_of(engine), count))
    return results


@pytest.mark.parametrize("name", CONFIGS)
def test_merged_figures_are_those_of_one_process(stack_ranks, unpartitioned, tmp_path, name):
    config = CONFIGS[name]
    for recorded, bare in stack_ranks(2, with_and_without, config, tmp_path / "run"):
        assert recorded == bare
        assert bare[1][0] > 0
    run, alone = layerscope.open_run(tmp_path / "run"), unpartitioned["optimizer" not in config]
    assert_as_alone(run, alone, rtol=0.1 if "16" in name else 1e-3)


def with_whole_masters(rank, world, path):
    engine = new_engine(start_deepspeed(rank, world), zero(0) | BF16)
    master, weights = engine.optimizer.fp32_groups[0][1], []
    with counting_collectives(), layerscope.watch(engine, path=path, quiet=True):
        for _ in range(STEPS):
            weights.append(master.detach().numpy().copy())
            train(engine, rank, steps=1)
    return np.array([*weights, master.detach().numpy()])


def test_stage_0_in_bfloat16_shows_its_master_weights(stack_ranks, tmp_path):
    # It steps the optimizer once as it is set up, so it cannot be compared with plain PyTorch.
    weights = stack_ranks(2, with_whole_masters, tmp_path / "run")[0]
    run = layerscope.open_run(tmp_path / "run")
    for kind, values in (("weight", weights[:-1]), ("update", np.diff(weights, axis=0))):
        norms = np.linalg.norm(values, axis=(1, 2))
        np.testing.assert_allclose(run.stats(kind, "up.weight")["norm"], norms, rtol=1e-3)
    assert np.linalg.norm(run.stats("grad", steps=0)["norm"]) == pytest.approx(CLIP, rel=0.02)


def overflowing(rank, world, stage, path):
    config = zero(stage) | {"fp16": FP16["fp16"] | {"hysteresis": 1}}
    engine = new_engine(start_deepspeed(rank, world), config)
    with counting_collectives(), layerscope.watch(engine, path=path, quiet=True) as rec:
        train(engine, rank, rec, factor=lambda step: 1e6 if (step, rank) == (1, 1) else 1)
    return engine.global_steps, engine.skipped_steps


@pytest.mark.parametrize("stage", [2, 3])
def test_an_overflow_is_a_skipped_step(stack_ranks, tmp_path, stage):
    assert stack_ranks(2, overflowing, stage, tmp_path / "run") == [(STEPS, 1)] * 2
    run = layerscope.open_run(tmp_path / "run")
    assert run.steps()["skipped"].tolist() == [False, True, False, False]
    assert run.steps()["loss_scale"].tolist() == [256, 256, 128, 128]
    assert (run.stats("update", "up.weight")["norm"] > 0).tolist() == [True, False, True, True]
    assert run.stats("grad", "up.weight")["step"].tolist() == [0, 2, 3]
    assert any("overflow" in entry["reason"] for entry in run.meta["unobserved"])
    partitioned.assert_healthy(run)


def in_another_way(rank, world, way, path):
    deepspeed, model = start_deepspeed(rank, world), Net()
    optimizer = new_optimizer(model)
    with counting_collectives():
        if way == "track":
            run = lambda: train(new_engine(deepspeed, zero(3), model, optimizer), rank)  # noqa: E731
            return layerscope.track(path=path, **OPTIONS)(run)()
        engine = None if way == "early" else new_engine(deepspeed, zero(3), model, optimizer)
        if way == "device":
            pytest.MonkeyPatch().setenv("LAYERSCOPE_DEVICE_PATH", "1")
        with layerscope.watch(model, optimizer, path=path, **OPTIONS) as rec:
            train(engine or new_engine(deepspeed, zero(3), model, optimizer), rank, rec)


@pytest.mark.parametrize("way", ["track", "early", "device"])
def test_the_users_own_model_and_optimizer_lead_to_the_engine(
    stack_ranks, unpartitioned, tmp_path, way
):
    stack_ranks(2, in_another_way, way, tmp_path / "run")
    assert_as_alone(layerscope.open_run(tmp_path / "run"), unpartitioned[True])


def under_a_budget(rank, world, path):
    engine = new_engine(start_deepspeed(rank, world), zero(2))
    with pytest.raises(layerscope.LayerscopeError, match="DeepSpeed"):
        layerscope.watch(engine, path=path, on_spike="skip")
    with counting_collectives(), layerscope.watch(engine, path=path, budget=1e-6, quiet=True):
        train(engine, rank, steps=48)


def test_light_steps_have_the_norms_of_all_groups(stack_ranks, tmp_path):
    stack_ranks(2, under_a_budget, tmp_path / "run")
    run = layerscope.open_run(tmp_path / "run")
    assert 47 not in run.stats("grad")["step"].tolist()
    norms = run.signals("grad_norm").query("step == 47")["value"]
    assert len(norms) == len(partitioned.trained(Net()))
    assert np.linalg.norm(norms) == pytest.approx(CLIP, rel=1e-3)


def with_interruptions(rank, world, stage, path):
    """Between the steps, it validates, saves and loads a checkpoint, and offloads its state."""
    engine = new_engine(start_deepspeed(rank, world), zero(stage))
    with counting_collectives(), layerscope.watch(engine, path=path, **OPTIONS) as rec:
        for step in range(STEPS):
            train(engine, rank, rec, first=step, steps=step + 1)
            engine.eval()
            with torch.no_grad():
                loss_of(engine, 0, 0)
            engine.train()
            engine.save_checkpoint("saved", "only")
            dist.barrier()
            engine.load_checkpoint("saved", "only")
            if stage < 3:  # ZeRO 3 can do so only with a compiled optimizer.
                engine.offload_states(pin_memory=False)
                engine.reload_states()


@pytest.mark.parametrize("stage", [2, 3])
def test_the_partitions_are_followed_as_they_move(stack_ranks, unpartitioned, tmp_path, stage):
    stack_ranks(2, with_interruptions, stage, tmp_path / "run")
    assert_as_alone(layerscope.open_run(tmp_path / "run"), unpartitioned[True])


def with_a_nan(rank, world, path):
    engine = new_engine(start_deepspeed(rank, world), zero(3))
    with layerscope.watch(engine, path=path, quiet=True) as rec:
        train(engine, rank, rec, steps=2)
        engine.module.act.forward = lambda x: x * (torch.nan if rank else 1)
        train(engine, rank, rec, steps=1)


def test_a_nan_on_one_rank_is_found(stack_ranks, tmp_path):
    stack_ranks(2, with_a_nan, tmp_path / "run")
    run = layerscope.open_run(tmp_path / "run")
    assert run.meta["gaps"] == []
    first = layerscope.diagnose(run)[0]
    assert (first.layer, first.step) == ("act", 2)
