"""Updates that hooks make within the backward pass."""

from functools import partial

import pytest
import torch
from torch import optim
from torch.distributed.optim import _apply_optimizer_in_backward

import layerscope
from tests.support.wrapped_training import (
    assert_faithful,
    assert_norms,
    batch,
    loss_of,
    plain_step,
    raw_gradients,
    record,
    small_model,
    weights_of,
)


def layerwise(held, set_to_none=True, period=1):
    model = small_model()
    inner = {weight: optim.Adam([weight], 0.01) for weight in model.parameters()}
    passes = dict.fromkeys(inner, 0)

    def apply(weight):
        passes[weight] += 1
        if passes[weight] % period == 0:
            inner[weight].step()
            inner[weight].zero_grad(set_to_none)

    for weight in inner:
        weight.register_post_accumulate_grad_hook(apply)
    if held == "inner":
        return model, list(inner.values())
    return model, optim.SGD(model.parameters() if held == "all" else [torch.zeros(1)], 0.0)


def by_hand():
    def apply(weight):
        weight.data -= 0.2 * weight.grad
        weight.grad = None

    model = small_model()
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(apply)
    return model, None


def torch_recipe():
    model = small_model()
    _apply_optimizer_in_backward(optim.SGD, model.parameters(), {"lr": 0.2})
    return model, None


def only_backward(model, _, data):
    (loss := loss_of(model, data)).backward()
    return loss.item()


@pytest.mark.slow
@pytest.mark.parametrize("way", ["watch", "track"])
@pytest.mark.parametrize(("held", "set_to_none"), [("all", True), ("all", False), ("none", True)])
def test_beside_an_idle_optimizer(tmp_path, way, held, set_to_none):
    run, truth = record(way, tmp_path, partial(layerwise, held, set_to_none), steps=20)
    assert_faithful(run, truth)
    assert run.steps()["lr"].tolist() == [0.01] * 20


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("way", ["watch", "alone", "track"])
@pytest.mark.parametrize("build", [partial(layerwise, "inner", False), by_hand, torch_recipe])
def test_with_no_call_of_step(tmp_path, way, build):
    assert_faithful(*record(way, tmp_path, build, only_backward, steps=20))


def test_gradients_accumulate_until_the_hook_applies_them(tmp_path):
    def in_halves(model, idle, data):
        halves = zip(data[0].chunk(2), data[1].chunk(2), strict=True)
        losses = [loss_of(model, half) / 2 for half in halves]
        for loss in losses:
            loss.backward()
        idle.step()
        return sum(losses).item()

    assert_faithful(*record("watch", tmp_path, partial(layerwise, "all", period=2), in_halves, 10))


def test_a_hook_that_only_looks_changes_no_row_and_ours_goes_again(tmp_path):
    counts = []

    def build():
        model = small_model()
        for weight in model.parameters():
            weight.register_post_accumulate_grad_hook(lambda _: None)
        return model, optim.SGD(model.parameters(), 0.2)

    def count(model, *_):
        counts.append(len(model[0].weight._post_accumulate_grad_hooks))

    assert_faithful(*record("watch", tmp_path, build, plain_step, 10, count))
    assert set(counts) == {1}


def test_a_hook_that_cannot_be_seen_costs_one_step_and_that_is_said(tmp_path):
    model = small_model()
    nodes = {p: p.view_as(p).grad_fn.next_functions[0][0] for p in model.parameters()}

    def apply(weight, *_):
        weight.data -= 0.2 * weight.grad
        weight.grad = None

    for weight, node in nodes.items():
        node.register_hook(partial(apply, weight))
    idle, before = optim.SGD(model.parameters(), 0.0), []
    with layerscope.watch(model, idle, path=tmp_path, quiet=True):
        for step in range(3):
            before.append(weights_of(model))
            plain_step(model, idle, batch(step))
    run = layerscope.open_run(tmp_path)
    wanted = [raw_gradients(before[step], batch(step))["0.bias"].norm().item() for step in (1, 2)]
    assert run.stats("grad", "0.bias")["norm"].tolist() == pytest.approx(wanted, rel=1e-4)
    assert [(gap["first_step"], gap["what"]) for gap in run.meta["gaps"]] == [(0, "gradients")]


def test_validation_stays_apart_although_no_optimizer_holds_the_weights(tmp_path):
    def validate(model, *_):
        with torch.no_grad():
            model.eval()(batch(99)[0])
        model.train()

    run, truth = record("watch", tmp_path, partial(layerwise, "none"), steps=4, between=validate)
    assert run.stats("activation", "2")["step"].tolist() == [0, 1, 2, 3]
    assert_norms(run, "weight", truth.before)


def test_a_nan_raises_before_a_hook_applies_it(tmp_path):
    model, idle = layerwise("all")
    with layerscope.watch(model, idle, path=tmp_path, quiet=True, on_non_finite="raise"):
        plain_step(model, idle, batch(0))
        with pytest.raises(layerscope.NonFiniteError):
            (loss_of(model, batch(1)) * torch.nan).backward()
    assert all(weight.isfinite().all() for weight in model.parameters())
