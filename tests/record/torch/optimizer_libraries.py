"""The real Opacus, schedulefree and lomo-optim. `test_wrapped_optimizers.py` runs this file."""

from functools import partial

import lomo_optim
import opacus
import pytest
import schedulefree
import torch
import transformers
from torch import optim
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

import layerscope
from layerscope.callbacks import TransformersCallback
from tests.support.wrapped_training import (
    alarms,
    assert_faithful,
    assert_norms,
    batch,
    loss_of,
    plain_step,
    record,
    scalar,
    small_model,
    weights_of,
)

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")
each_way = pytest.mark.parametrize("way", ["watch", "track"])


@pytest.fixture(autouse=True)
def _adalomo_on_the_cpu(monkeypatch):
    """AdaLomo puts its state on a GPU, wherever the model is."""
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)


@each_way
@pytest.mark.parametrize(
    "make",
    [
        partial(schedulefree.AdamWScheduleFree, lr=0.02),
        lambda weights: schedulefree.ScheduleFreeWrapper(optim.SGD(weights, 0.5)),
    ],
)
def test_schedule_free(tmp_path, way, make):
    def build():
        optimizer = make((model := small_model()).parameters())
        optimizer.train()
        return model, optimizer

    def validate(model, optimizer, step):
        if step % 7 == 6:
            optimizer.eval()
            with torch.no_grad():
                model.eval()(batch(99)[0])
            model.train()
            optimizer.train()

    assert_faithful(*record(way, tmp_path, build, steps=60, between=validate))


@each_way
@pytest.mark.parametrize("kind", [lomo_optim.Lomo, lomo_optim.AdaLomo])
@pytest.mark.parametrize("clipping", [None, "one forward pass", "two"])
def test_lomo(tmp_path, way, kind, clipping):
    rate = 0.2 if kind is lomo_optim.Lomo else 0.03

    def build():
        return (model := small_model()), kind(model, clip_grad_norm=clipping and 0.5)

    def step(model, optimizer, data):
        loss = loss_of(model, data)
        if clipping:
            optimizer.grad_norm(loss)
        optimizer.fused_backward(loss_of(model, data) if clipping == "two" else loss, rate)
        return loss.item()

    run, truth = record(way, tmp_path, build, step)
    assert_faithful(run, truth)
    assert run.steps()["lr"].tolist() == [rate] * 40
    assert run.meta["grad"] == "before_clipping"


@pytest.mark.parametrize("way", ["watch", "alone", "track"])
@pytest.mark.parametrize("goes_on", [False, True])
def test_lomo_skips_its_overflows(tmp_path, monkeypatch, way, goes_on):
    # Its scaler asks for the rank in order to log, also outside a job.
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)

    def build():
        model, scaling = small_model().half(), {"init_scale": 2**19}
        return model, lomo_optim.Lomo(model, clip_grad_norm=0.5, loss_scale_args=scaling)

    def step(model, optimizer, data):
        optimizer.grad_norm(loss := loss_of(model, (data[0].half(), data[1])))
        optimizer.clip_coef = 1.0 if optimizer.clip_coef is None else optimizer.clip_coef
        if goes_on or not optimizer.loss_scaler.has_overflow_serial:
            optimizer.fused_backward(loss, 0.2)
        return loss.item()

    run, truth = record(way, tmp_path, build, step, 12, on_non_finite="raise")
    pairs = zip(truth.before, truth.after, strict=True)
    stayed = [torch.equal(a["2.bias"], b["2.bias"]) for a, b in pairs]
    assert 2 < sum(stayed) < 8
    assert run.steps()["skipped"].tolist() == stayed
    losses = scalar(run, "loss")
    assert len(losses) >= stayed.count(False)
    wanted = [truth.losses[step] for step in losses["step"]]
    assert losses["value"].tolist() == pytest.approx(wanted, rel=2e-3)
    assert (run.meta["grad"], run.meta["gaps"]) == ("before_clipping", [])
    assert (run.incident, alarms(run)) == (None, [])


@each_way
@pytest.mark.parametrize("parts", [1, 4])
def test_opacus(tmp_path, way, parts):
    noised = []

    def build():
        model = small_model()
        model.private = (opacus.GradSampleModule(model),)
        settings = {"noise_multiplier": 0.5, "max_grad_norm": 1.0, "expected_batch_size": 32}
        return model, opacus.optimizers.DPOptimizer(optim.SGD(model.parameters(), 0.2), **settings)

    def step(model, optimizer, data):
        total = 0
        for number, part in enumerate(zip(*(x.chunk(parts) for x in data), strict=True), 1):
            optimizer.signal_skip_step(number < parts)
            total += plain_step(model.private[0], optimizer, part)
        noised.append({name: weight.grad.clone() for name, weight in model.named_parameters()})
        return total

    run, truth = record(way, tmp_path, build, step)
    prefix = next(n for n in run.stats("grad")["name"] if n.endswith("0.bias")).removesuffix(
        "0.bias"
    )
    for tensors in (truth.before, truth.after, noised):
        tensors[:] = [{prefix + name: x for name, x in each.items()} for each in tensors]
    assert_faithful(run, truth, noised[:40])


class Notes(transformers.TrainerCallback):
    def __init__(self):
        self.updates, self.losses = [], []

    def on_step_begin(self, *_, model, optimizer, **__):
        optimizer.train()
        self.before = weights_of(model)

    def on_step_end(self, *_, model, **__):
        self.updates.append({k: x - self.before[k] for k, x in weights_of(model).items()})

    def on_log(self, *_, logs, **__):
        self.losses += [logs["loss"]] if "loss" in logs else []


def layerwise(model):
    """Do as Trainer does for ``galore_adamw_layerwise``, whose package is not needed for that."""
    inner = {weight: optim.AdamW([weight], 3e-3) for weight in model.parameters()}

    def apply(weight):
        inner[weight].step()
        inner[weight].zero_grad()

    for weight in inner:
        weight.register_post_accumulate_grad_hook(apply)
    return LayerWiseDummyOptimizer(inner)


@pytest.mark.parametrize("way", ["callback", "track"])
@pytest.mark.parametrize("name", ["lomo", "adalomo", "schedule_free_adamw", "layerwise"])
def test_under_trainer(tmp_path, way, name):
    path, notes = tmp_path / "run", Notes()

    def train(*callbacks):
        torch.manual_seed(0)
        config = transformers.GPT2Config(
            vocab_size=16, n_embd=16, n_layer=1, n_head=2, n_positions=8
        )
        model = transformers.GPT2LMHeadModel(config)
        rows = [(torch.arange(8) * (1 + n % 3) + n // 3) % 16 for n in range(48)]
        data = [{"input_ids": row, "labels": row} for row in rows]
        args = transformers.TrainingArguments(
            tmp_path / "out",
            max_steps=24,
            learning_rate={"lomo": 0.1, "adalomo": 0.02}.get(name, 3e-3),
            warmup_steps=0 if name == "schedule_free_adamw" else 2,
            optim="adamw_torch" if name == "layerwise" else name,
            lr_scheduler_type="constant" if name == "schedule_free_adamw" else "linear",
            logging_steps=1,
            eval_strategy="steps",
            eval_steps=10,
            save_strategy="no",
            report_to="none",
            use_cpu=True,
        )
        optimizers = layerwise(model) if name == "layerwise" else None, None
        transformers.Trainer(
            model, args, None, data, data[:8], callbacks=list(callbacks), optimizers=optimizers
        ).train()
        return weights_of(model)

    if way == "track":
        weights = layerscope.track(path=path, quiet=True)(train)(notes)
    else:
        weights = train(notes, TransformersCallback(path=path, quiet=True))
    assert all(map(torch.equal, weights.values(), train().values()))
    run = layerscope.open_run(path)
    assert run.steps()["skipped"].tolist() == [False] * 24
    assert_norms(run, "update", notes.updates)
    assert scalar(run, "loss")["value"].tolist() == pytest.approx(notes.losses, abs=1e-3)
    for weight in weights:
        assert run.stats("grad", weight)["step"].tolist() == list(range(24))
    assert run.stats("activation", "lm_head")["step"].tolist() == list(range(24))
    assert run.meta["gaps"] == []
    assert alarms(run) == []
