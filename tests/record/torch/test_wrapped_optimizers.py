"""Optimizers inside wrappers that move the weights, evaluate twice or hold updates back."""

import copy
import pickle
from functools import partial

import lightning
import pytest
import torch
from torch import nn, optim

import layerscope
from layerscope.callbacks import LightningCallback
from tests.support.child_tests import run_tests_with
from tests.support.wrapped_training import (
    Truth,
    alarms,
    assert_faithful,
    batch,
    loss_of,
    plain_step,
    record,
    scalar,
    small_model,
    train,
    weights_of,
)

WAYS = ["watch", "track"]


class Shrinking:
    """No `Optimizer` at all. It moves the weights after every inner step, the first included."""

    def __init__(self, inner):
        self.base = inner

    param_groups = property(lambda self: self.base.param_groups)

    def zero_grad(self):
        self.base.zero_grad()

    def step(self, closure=None):
        loss = self.base.step(closure)
        for weight in self.param_groups[0]["params"]:
            weight.data.mul_(0.99)
        return loss


class Uninitialised(Shrinking, optim.Optimizer):
    state = property(lambda self: self.base.state)
    defaults = property(lambda self: self.base.defaults)


class Lookahead(optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.optimizer, self.count = inner, 0
        self.slow = {p: p.detach().clone() for p in self.param_groups[0]["params"]}

    def step(self, closure=None):
        loss = self.optimizer.step(closure)
        self.count += 1
        for fast, slow in self.slow.items() if self.count % 5 == 0 else ():
            fast.data.copy_(slow.lerp_(fast.data, 0.5))
        return loss


class Sam(optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.base_optimizer, self.applied = inner, []

    def first_step(self):
        self.nudges = {p: 0.05 * p.grad for p in self.param_groups[0]["params"]}
        for weight, nudge in self.nudges.items():
            weight.data += nudge
        self.zero_grad()

    def second_step(self):
        for weight, nudge in self.nudges.items():
            weight.data -= nudge
        self.applied.append([weight.grad.clone() for weight in self.nudges])
        self.base_optimizer.step()
        self.zero_grad()

    def step(self, closure):
        if self.param_groups[0]["params"][0].grad is None:
            closure()
        self.first_step()
        closure()
        self.second_step()


class OwnWork(optim.Optimizer):
    """It holds an optimizer only for its settings."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.optimizer = inner

    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data -= 0.2 * weight.grad


class Shared(optim.Optimizer):
    """It hands half of its weights to each of two optimizers."""

    def __init__(self, inner):
        super().__init__(weights := inner.param_groups[0]["params"], {"lr": 0.2})
        self.first, self.second = optim.SGD(weights[:2], 0.2), optim.Adam(weights[2:], 0.01)
        inner.param_groups.clear()

    def step(self):
        self.first.step()
        self.second.step()


class WeightedSam(Sam):
    """Like WSAM, it moves the weights again after the inner step, in a method of another name."""

    def second_step(self):
        for weight, nudge in self.nudges.items():
            weight.data -= nudge
        self.base_optimizer.step()
        for weight, nudge in self.nudges.items():
            weight.data -= 0.5 * nudge
        self.zero_grad()


def scheduled(inner):
    wrapper = Lookahead(inner)
    optim.lr_scheduler.ConstantLR(wrapper, 1.0)
    return wrapper


def built(wrap):
    model = small_model()
    return model, wrap(optim.SGD(model.parameters(), 0.2))


def two_halves(model, optimizer, data):
    losses = []
    for half in ("first_step", "second_step"):
        losses.append(loss_of(model, data))
        losses[-1].backward()
        getattr(optimizer, half)()
    return losses[0].item()


def with_closure(model, optimizer, data):
    (loss := loss_of(model, data)).backward()
    optimizer.step(lambda: loss_of(model, data).backward())
    return loss.item()


def by_name(model, gradients):
    return [dict(zip(weights_of(model), each, strict=True)) for each in gradients]


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "wrap",
    [
        Lookahead,
        Shrinking,
        Uninitialised,
        OwnWork,
        Shared,
        scheduled,
        pytest.param(lambda inner: Shrinking(Lookahead(inner)), id="nested"),
    ],
)
def test_an_update_is_what_happened_to_the_weight(tmp_path, way, wrap):
    assert_faithful(*record(way, tmp_path, partial(built, wrap), steps=20))


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("step", [two_halves, with_closure])
def test_sam_makes_one_step_of_two_passes(tmp_path, way, step):
    applied = []

    def note(model, optimizer, number):
        applied.extend(by_name(model, optimizer.applied[-1:]))

    run, truth = record(way, tmp_path, partial(built, Sam), step, between=note)
    assert_faithful(run, truth, applied[:40])


@pytest.mark.slow
@pytest.mark.parametrize("keeps_first", [False, True])
def test_a_loop_that_displaces_the_weights_by_itself(tmp_path, keeps_first):
    def step(model, optimizer, data):
        optimizer.zero_grad()
        losses = []
        for sign in (1, -1):
            if not keeps_first:
                optimizer.zero_grad()
            losses.append(loss_of(model, data))
            losses[-1].backward()
            model[0].bias.data += sign * 0.125
        optimizer.step()
        return sum(losses[: 1 + keeps_first]).item()

    run, truth = record("track", tmp_path, partial(built, lambda inner: inner), step, 10)
    assert scalar(run, "loss")["value"].tolist() == pytest.approx(truth.losses)
    assert alarms(run) == []


def only_in_closure(model, optimizer, data):
    optimizer.step(lambda: loss_of(model, data).backward())
    return 0.0


def assert_updates_from(first, run, truth):
    rows = run.stats("update", "0.bias")
    pairs = list(zip(truth.before, truth.after, strict=True))[first:]
    moves = [(b["0.bias"] - a["0.bias"]).norm().item() for a, b in pairs]
    assert rows["step"].tolist() == list(range(first, len(truth.before)))
    assert rows["norm"].tolist() == pytest.approx(moves, rel=1e-4)
    assert ("the first update of SGD" in [x["what"] for x in run.meta["unobserved"]]) == bool(first)
    assert run.meta["gaps"] == []


@pytest.mark.parametrize("wrap", [Shrinking, lambda inner: Shrinking(Lookahead(inner))])
def test_a_wrapper_is_found_when_the_inner_optimizer_is_given(tmp_path, wrap):
    model, inner = built(lambda inner: inner)
    with layerscope.watch(model, inner, path=tmp_path, quiet=True):
        truth = train(model, wrap(inner), plain_step, 6)
    assert_updates_from(1, layerscope.open_run(tmp_path), truth)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("step", [two_halves, only_in_closure])
def test_the_first_update_is_whole_or_absent(tmp_path, way, step):
    is_late = way == "track" and step is only_in_closure
    assert_updates_from(int(is_late), *record(way, tmp_path, partial(built, WeightedSam), step, 4))


def test_a_wrapper_is_left_as_it_was(tmp_path):
    model, wrapper = built(Shrinking)
    step = Shrinking.step
    with layerscope.watch(model, wrapper, path=tmp_path, quiet=True):
        plain_step(model, wrapper, batch(0))
        for twin in (copy.deepcopy(wrapper), pickle.loads(pickle.dumps(wrapper))):
            twin.step()
    assert Shrinking.step is step
    assert len(layerscope.open_run(tmp_path).steps()) == 1


def test_a_wrapper_that_raises_costs_no_later_step(tmp_path):
    model, wrapper = built(Shrinking)
    with layerscope.watch(model, wrapper, path=tmp_path, quiet=True) as rec:
        with pytest.raises(ZeroDivisionError):
            wrapper.step(lambda: 1 / 0)
        truth = train(model, wrapper, plain_step, 3, log=rec.log)
    assert_updates_from(0, layerscope.open_run(tmp_path), truth)


def test_lost_micro_batches_are_still_found_inside_a_wrapper(tmp_path):
    def forgetful(model, optimizer, data):
        for _ in range(2):
            optimizer.zero_grad()
            (loss := loss_of(model, data)).backward()
        optimizer.step()
        return loss.item()

    run, _ = record("watch", tmp_path, partial(built, Lookahead), forgetful)
    assert "loop_order" in dict(alarms(run))


def test_gradients_of_two_tasks_that_are_combined_by_hand_are_not_lost(tmp_path):
    def surgery(model, optimizer, data):
        loss, kept = loss_of(model, data), []
        for share in (0.25, 0.75):
            optimizer.zero_grad()
            (share * loss).backward(retain_graph=True)
            kept.append([weight.grad for weight in model.parameters()])
        for weight, first, second in zip(model.parameters(), *kept, strict=True):
            weight.grad = first + second
        optimizer.step()
        return loss.item()

    assert_faithful(*record("watch", tmp_path, partial(built, Lookahead), surgery))


def test_a_wrapper_gets_its_gradients_back_when_an_update_is_skipped(tmp_path):
    class Needy(Shrinking):
        def step(self):
            self.base.step()
            assert all(weight.grad is not None for weight in self.param_groups[0]["params"])

    model, wrapper = built(Needy)
    with layerscope.watch(model, wrapper, path=tmp_path, quiet=True, on_non_finite="skip"):
        for factor in (1, torch.nan, 1):
            plain_step(model, wrapper, (batch(0)[0] * factor, batch(0)[1]))
    assert layerscope.open_run(tmp_path).steps()["skipped"].tolist() == [False, True, False]
    assert model[0].weight.isfinite().all()


def test_a_scheduler_is_no_optimizer(tmp_path):
    model, optimizer = built(lambda inner: inner)
    with pytest.raises(layerscope.LayerscopeError, match="not StepLR"):
        layerscope.watch(model, optim.lr_scheduler.StepLR(optimizer, 1), path=tmp_path)


class Module(lightning.LightningModule):
    def __init__(self, wrap):
        super().__init__()
        self.wrap, self.truth = wrap, Truth()
        for name, layer in small_model().named_children():
            self.add_module(name, layer)

    def forward(self, x):
        return nn.Sequential(*self.children())(x)

    def configure_optimizers(self):
        return self.wrap(optim.SGD(self.parameters(), 0.2))

    def training_step(self, data):
        loss = loss_of(self, data)
        if len(self.truth.losses) < len(self.truth.before):
            self.truth.losses.append(loss.item())
        return loss

    def on_train_batch_start(self, *_):
        self.truth.before.append(weights_of(self))

    def on_train_batch_end(self, *_):
        self.truth.after.append(weights_of(self))


class Fused(Module):
    """Hooks make its updates, so the trainer's count stays at 0."""

    def __init__(self):
        super().__init__(lambda inner: inner)
        self.automatic_optimization = False
        for weight in self.parameters():
            weight.register_post_accumulate_grad_hook(self.descend)

    @staticmethod
    def descend(weight):
        weight.data -= 0.2 * weight.grad
        weight.grad = None

    def training_step(self, data):
        self.manual_backward(super().training_step(data))


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [Lookahead, Uninitialised, Sam, None])
def test_under_lightning(tmp_path, wrap):
    module = Module(wrap) if wrap else Fused()
    trainer = lightning.Trainer(
        max_epochs=1,
        callbacks=[LightningCallback(path=tmp_path, quiet=True)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, torch.utils.data.DataLoader(list(map(batch, range(12))), batch_size=None))
    applied = by_name(module, trainer.optimizers[0].applied) if wrap is Sam else None
    assert_faithful(layerscope.open_run(tmp_path), module.truth, applied)


@pytest.mark.slow
def test_the_real_libraries():
    run_tests_with("stacks", "tests/record/torch/optimizer_libraries.py", HF_HUB_OFFLINE="1")
