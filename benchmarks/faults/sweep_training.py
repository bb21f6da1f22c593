"""Draws an ordinary training run at random, and runs it."""

import math
import random
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn, optim

from benchmarks.faults.case import seed
from benchmarks.faults.sweep_models import BODIES, LOSSES, Net, examples, output_width

# Each with the range of its usual rates.
OPTIMIZERS = {
    "sgd": (optim.SGD, 0.03, 0.3),
    "momentum": (lambda groups, lr: optim.SGD(groups, lr, 0.9, weight_decay=1e-4), 0.01, 0.1),
    "adam": (optim.Adam, 1e-3, 1e-2),
    "adamw": (lambda groups, lr: optim.AdamW(groups, lr, (0.9, 0.95), 1e-8, 0.1), 1e-3, 1e-2),
    "rmsprop": (optim.RMSprop, 5e-4, 5e-3),
    "adagrad": (optim.Adagrad, 0.01, 0.06),
}
SCHEDULES = {
    "constant": lambda done: 1,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "warm_up": lambda done: min(done / 0.15, (1 - done) / 0.85),
    "stages": lambda done: 0.1 ** ((done > 0.5) + (done > 0.75)),
    "restarts": lambda done: (1 + math.cos(math.pi * (3 * done % 1))) / 2,
}
EVENTS = ("none", "unfreeze", "new_head", "rescale", "validate", "reweigh", "batch_size")
_MOST_DRAWS = 300


def between(rng, low, high):
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def draw(rng, **choices):
    """Return a plan. `choices` narrows what a setting is drawn from."""
    usual = {
        "body": list(BODIES),
        "act": ["relu", "relu", "relu", "gelu", "silu", "leaky", "tanh"],
        "functional": [False, True],
        "depth": [0, 1, 2],
        "width": [24, 32, 64],
        "norm": [False, False, True],
        "dropout": [False, True],
        "centred": [False, True],
        "task": ["ce", *LOSSES],
        "summed": [False, False, True],
        "optimizer": list(OPTIMIZERS),
        "schedule": ["constant", *SCHEDULES],
        "batch": [4, 8, 16, 32, 64, "full"],
        "steps": [30, 50, 50, 80, 80, 120, 200, 400],
        "autocast": [None, None, None, torch.bfloat16],
        "clip": [None, None, 1.0, 0.25],
        "parts": [1, 1, 1, 2],
        "event": EVENTS,
    }
    plan = SimpleNamespace(**{key: rng.choice(values) for key, values in (usual | choices).items()})
    if plan.body == "autoencoder":
        plan.task = rng.choice(["mse", "bce", "l1"])
    plan.rate = between(rng, *OPTIMIZERS[plan.optimizer][1:])
    plan.event_step = int(plan.steps * rng.uniform(0.3, 0.7))
    plan.seed = rng.randrange(2**31)
    return plan


def is_quick(plan):
    rows = 256 if plan.batch == "full" else plan.batch
    heavy = plan.body not in ("mlp", "autoencoder", "residual", "embeddings")
    slowdown = (2 if heavy else 1) * (2 if plan.autocast else 1)
    return plan.steps * plan.parts * (1 + rows / 64) * slowdown <= 500


def plans(name, **choices):
    rng = random.Random(f"{name}-{seed()}")
    for _ in range(_MOST_DRAWS):
        if is_quick(plan := draw(rng, **choices)):
            yield plan
    raise RuntimeError(f"none of {_MOST_DRAWS} draws suits {name}")


def learns(losses):
    """The loss falls by a quarter and beyond its noise, and never gets far above its start."""
    losses = np.array(losses)
    first, late = losses[:3].mean(), losses[-len(losses) // 5 :]
    gain = first - late.mean()
    clear = gain > max(0.25 * max(abs(first), abs(late.mean())), 2 * late.std())
    return bool(clear and losses.max() < losses[0] + 2 * gain)


class Training:
    """A fault is planted by changing attributes, at once or from `before_step`."""

    def __init__(self, plan):
        torch.manual_seed(plan.seed)
        self.plan, self.step, self.losses = plan, 0, []
        self.x, self.y = examples(plan)
        self.model = Net(plan, output_width(plan))
        self.batch = len(self.x) if plan.batch == "full" else plan.batch
        # Whoever sums the loss divides plain SGD's rate to match.
        self.weight = self.batch if plan.summed else 1
        self.rate = plan.rate / (self.weight if plan.optimizer in ("sgd", "momentum") else 1)
        self.groups, self.optimizer, self.clears = None, None, True
        self.before_step = self.after_backward = lambda: None
        self.spoil = lambda x, y: (x, y)

    def loss(self):
        plan = self.plan
        rows = slice(None) if plan.batch == "full" else torch.randint(len(self.x), (self.batch,))
        x, y = self.spoil(self.x[rows], self.y[rows])
        with torch.autocast("cpu", plan.autocast, enabled=plan.autocast is not None):
            out = self.model(x)
        return self.weight * LOSSES[plan.task](out.float(), y) / plan.parts

    @torch.no_grad()
    def benign_event(self):
        model, event = self.model, self.plan.event
        if event == "unfreeze":
            model.body.requires_grad_(True)
        elif event == "new_head":
            model.head = nn.Linear(model.head.in_features, model.head.out_features)
            self.optimizer.add_param_group({"params": model.head.parameters()})
        elif event == "rescale" and self.plan.act in ("relu", "leaky"):
            for weight in (model.norm or model.fc).parameters():
                weight.mul_(3)
            model.head.weight.div_(3)
        elif event == "validate":
            model.eval()(self.x[:200])
            model.train()
        elif event == "reweigh":
            self.weight *= 2
            # For these, twice the gradient is twice the step, which need not be harmless.
            self.rate /= 2 if self.plan.optimizer in ("sgd", "momentum", "adagrad") else 1
        elif event == "batch_size":
            self.batch *= 4

    def run(self, attach=None):
        """Train, and return the losses."""
        plan, model = self.plan, self.model
        model.body.requires_grad_(plan.event != "unfreeze")
        self.optimizer = OPTIMIZERS[plan.optimizer][0](self.groups or model.parameters(), self.rate)
        rec = attach and attach(model, self.optimizer)
        for self.step in range(plan.steps):
            if self.step == plan.event_step:
                self.benign_event()
            with torch.no_grad():
                self.before_step()
            rate = self.rate * SCHEDULES[plan.schedule](self.step / plan.steps)
            for group in self.optimizer.param_groups:
                group["lr"] = rate * group.get("share", 1)
            if self.clears:
                self.optimizer.zero_grad()
            total = 0.0
            for _ in range(plan.parts):
                loss = self.loss()
                loss.backward()
                total += loss.item()
            self.after_backward()
            if plan.clip:
                nn.utils.clip_grad_norm_(model.parameters(), plan.clip * max(self.weight, 1))
            self.optimizer.step()
            self.losses.append(total)
            if rec:
                rec.log(loss=total)
            if not math.isfinite(total):
                break
        return np.array(self.losses)
