"""A training with any optimizer and way of stepping it, which notes what really happens in it."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn

import layerscope


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))


def batch(step, size=32):
    x = torch.randn(size, 6, generator=torch.Generator().manual_seed(step))
    return x, x[:, :3].argmax(1)


def loss_of(model, data):
    return nn.functional.cross_entropy(model(data[0]), data[1])


def weights_of(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def plain_step(model, optimizer, data):
    optimizer.zero_grad()
    (loss := loss_of(model, data)).backward()
    optimizer.step()
    return loss.item()


def raw_gradients(before, data):
    """Return the gradients of a fresh model that has these weights."""
    twin = small_model()
    twin.load_state_dict(before)
    loss_of(twin, data).backward()
    return {name: weight.grad for name, weight in twin.named_parameters()}


@dataclass
class Truth:
    before: list = field(default_factory=list)
    after: list = field(default_factory=list)
    losses: list = field(default_factory=list)


def train(model, optimizer, step, steps, between=None, log=None):
    truth = Truth()
    for number in range(steps):
        truth.before.append(weights_of(model))
        truth.losses.append(step(model, optimizer, batch(number)))
        truth.after.append(weights_of(model))
        if log:
            log(loss=truth.losses[-1])
        if between:
            between(model, optimizer, number)
    return truth


def record(way, path, build, step=plain_step, steps=40, between=None, **options):
    """Return a recorded run and its truth, having checked that recording changed nothing.

    ``build`` returns the model and its optimizer. ``way`` is "watch", "alone" or "track".
    """

    def whole():
        return train(*build(), step, steps, between)

    options |= {"path": path, "quiet": True}
    if way == "track":
        truth = layerscope.track(**options)(whole)()
    else:
        model, optimizer = build()
        with layerscope.watch(model, optimizer if way == "watch" else None, **options) as rec:
            truth = train(model, optimizer, step, steps, between, rec.log)
    for name, weight in whole().after[-1].items():
        assert torch.equal(weight, truth.after[-1][name])
    return layerscope.open_run(path), truth


def assert_norms(run, kind, tensors):
    """Check that a kind has exactly one row for each step and name, with that tensor's norm."""
    for name in tensors[0]:
        rows = run.stats(kind, name)
        assert rows["step"].tolist() == list(range(len(tensors))), (kind, name)
        wanted = [each[name].norm().item() for each in tensors]
        np.testing.assert_allclose(rows["norm"], wanted, rtol=2e-4, atol=1e-7, err_msg=name)


def scalar(run, name):
    scalars = run.scalars()
    return scalars[scalars["name"] == name].sort_values("step")


def alarms(run):
    return [(f.kind, f.message) for f in layerscope.diagnose(run) if f.severity != "info"]


def assert_faithful(run, truth, gradients=None):
    """Check the steps, updates, gradients and losses of a healthy run. Gradients default to raw."""
    steps = run.steps()
    assert steps["step"].tolist() == list(range(len(truth.before)))
    assert not steps["skipped"].any()
    pairs = zip(truth.before, truth.after, strict=True)
    assert_norms(run, "update", [{k: b[k] - a[k] for k in a} for a, b in pairs])
    if gradients is None:
        gradients = [raw_gradients(w, batch(step)) for step, w in enumerate(truth.before)]
    assert_norms(run, "grad", gradients)
    assert all(map(math.isfinite, truth.losses))
    np.testing.assert_allclose(scalar(run, "loss")["value"], truth.losses, rtol=1e-5)
    assert run.meta["gaps"] == []
    assert alarms(run) == []
