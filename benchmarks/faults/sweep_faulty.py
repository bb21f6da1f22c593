"""Each kind of fault, planted at a random strength in drawn runs that learn without it.

A planter may return a test of whether its fault took. That is tried on a run with no recorder,
and a draw that fails it is passed over.
"""

import math
import random
from functools import partial

import numpy as np
import torch
from torch import nn

from benchmarks.faults.case import CASES, Case
from benchmarks.faults.sweep_models import BODIES
from benchmarks.faults.sweep_training import Training, between, learns, plans

FLOAT_INPUT = [body for body in BODIES if body != "embeddings"]
DENSE = ["mlp", "residual", "autoencoder"]


def planted(name, plant, onset, choices, attach):
    def prepare(plan):
        training = Training(plan)
        return training, plant(training, onset, random.Random(plan.seed))

    for plan in plans(name, **{"steps": [onset + 40, onset + 60], "event": ["none"]} | choices):
        if learns(Training(plan).run()):
            trial, took = prepare(plan)
            if took is None or took(trial.run()):
                prepare(plan)[0].run(attach)
                return


def fault(*kinds, layers=(), onsets=(0, 20, 45), within=3, **choices):
    def register(plant):
        for index, onset in enumerate(onsets):
            name = f"drawn_{plant.__name__}_{index}"
            run = partial(planted, name, plant, onset, choices)
            CASES.append(Case(name, "sweep", kinds, layers, (onset, onset + within), run))
        return plant

    return register


def at(t, onset, change):
    t.before_step = lambda: t.step == onset and change()


def others(t):
    return [weight for name, weight in t.model.named_parameters() if not name.startswith("fc.")]


def fc_output(t):
    return t.model.fc(t.model.body(t.x[:64]))


def insert_stack(t, depth, act, std=None):
    """Put layers before `fc`. Return a list that fills with their gain on the gradient."""
    width = t.plan.width
    layers = [nn.Linear(width, width) for _ in range(depth)]
    for layer in layers if std else ():
        nn.init.normal_(layer.weight, std=std / math.sqrt(width))
    t.model.extra = nn.Sequential(*(part for layer in layers for part in (layer, act())))
    gains = []
    t.after_backward = lambda: gains.append(
        float(layers[0].weight.grad.norm() / t.model.fc.weight.grad.norm())
    )
    return gains


@fault("non_finite", layers=("fc",), onsets=(7, 33), within=0)
def nan_output(t, onset, rng):
    bad = rng.choice([math.nan, math.inf])

    def spoil(_, __, out):
        return out.index_fill(1, torch.tensor(0), bad) if t.step >= onset else out

    t.model.fc.register_forward_hook(spoil)
    return lambda losses: not np.isfinite(losses[-1])


@fault("non_finite", layers=("",), onsets=(18,), within=0, body=FLOAT_INPUT)
def nan_input(t, onset, rng):
    pixel = torch.tensor(rng.randrange(64))
    t.spoil = lambda x, y: (x.index_fill(1, pixel, math.nan) if t.step == onset else x, y)


@fault("exploding_gradient", onsets=(0, 0, 0), within=5, steps=[30])
def chaotic_stack(t, onset, rng):
    gains = insert_stack(t, rng.randint(20, 30), nn.Tanh, rng.uniform(3.5, 5))
    return lambda _: np.median(gains[:5]) > 1e3


@fault("vanishing_gradient", onsets=(0, 0, 0), within=5, steps=[40])
def fading_stack(t, onset, rng):
    gains = insert_stack(t, rng.randint(6, 12), nn.Sigmoid)
    return lambda _: np.median(gains) < 1e-4


@fault("dead_units", layers=("fc", "act"), act=["relu"], norm=[False])
def negative_bias(t, onset, rng):
    count, depth = int(t.plan.width * rng.uniform(0.7, 1.05)), between(rng, 5, 50)
    at(t, onset, lambda: t.model.fc.bias[:count].fill_(-depth))
    return lambda _: (fc_output(t).amax(0) <= 0).float().mean() > 0.65


@fault("saturated_units", layers=("fc", "act"), act=["tanh", "sigmoid"], norm=[False])
def wide_weights(t, onset, rng):
    size = between(rng, 15, 80)
    at(t, onset, lambda: t.model.fc.weight.mul_(size / fc_output(t).std()))
    return lambda _: (fc_output(t).abs() > 4).float().mean() > 0.75


@fault("no_gradient", layers=("fc",))
def detached(t, onset, rng):
    t.model.fc.register_forward_hook(lambda _, __, out: out.detach() if t.step >= onset else out)


@fault("not_updated", layers=("fc",), onsets=(0, 0))
def left_out(t, onset, rng):
    t.groups = others(t)


@fault("not_updated", layers=("fc",), onsets=(25,))
def rate_zeroed(t, onset, rng):
    t.groups = [{"params": others(t)}, {"params": t.model.fc.parameters()}]
    at(t, onset, lambda: t.optimizer.param_groups[1].update(share=0))


@fault("update_too_large", within=5)
def rate_raised(t, onset, rng):
    rate = t.rate * between(rng, 50, 1000)
    at(t, onset, lambda: setattr(t, "rate", rate))
    return lambda losses: not learns(losses) and not losses.max() < losses[0] + abs(losses[0])


@fault("update_too_small", onsets=(0, 0, 0), within=10)
def rate_lowered(t, onset, rng):
    t.rate /= between(rng, 1e3, 1e5)


@fault("gradient_not_cleared")
def not_cleared(t, onset, rng):
    at(t, onset, lambda: setattr(t, "clears", False))


@fault("precision_loss", onsets=(0, 0), within=10, body=DENSE, autocast=[None])
def bfloat16_weights(t, onset, rng):
    t.model.bfloat16()
    t.x, t.rate = t.x.bfloat16(), t.rate / between(rng, 10, 100)
    weight, before, kept = t.model.fc.weight, torch.empty(0), []

    def compare():
        if len(before):
            kept.append(float((weight == before)[weight.grad != 0].float().mean()))
        before.resize_(weight.shape).copy_(weight)

    t.before_step = compare
    return lambda _: np.median(kept[:10]) > 0.8


@fault("precision_loss", onsets=(0,), within=5, body=DENSE, autocast=[torch.float16])
def float16_underflow(t, onset, rng):
    t.weight, zeros = between(rng, 1e-6, 1e-4), []
    t.after_backward = lambda: zeros.append(float((t.model.fc.weight.grad == 0).float().mean()))
    return lambda _: np.median(zeros[:10]) > 0.6


@fault("loss_spike", onsets=(40, 60, 90), within=0, batch=[32, 64, "full"])
def wrong_targets(t, onset, rng):
    stop = onset + rng.randint(1, 3)
    t.spoil = lambda x, y: (x, y.roll(1, 0) if onset <= t.step < stop else y)

    def took(losses):
        before = losses[onset - 15 : onset]
        return losses[onset] - before.mean() > max(10 * before.std(), 0.7 * abs(before.mean()))

    return took


@fault("activation_growth", layers=("fc",), onsets=(0, 15, 30), within=40, norm=[True])
def inflating(t, onset, rng):
    factor = between(rng, 100, 1e4) ** (1 / (t.plan.steps - onset))
    t.before_step = lambda: t.step >= onset and [w.mul_(factor) for w in t.model.fc.parameters()]


@fault("wrong_mode", dropout=[True])
def left_in_eval(t, onset, rng):
    at(t, onset, t.model.eval)


@fault("input_scale", body=FLOAT_INPUT, onsets=(0, 0, 30))
def unscaled_input(t, onset, rng):
    factor = between(rng, 100, 3000)
    at(t, onset, lambda: setattr(t, "x", t.x * factor))
