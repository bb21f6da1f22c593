"""Measures whether the loss is falling. Losses may be negative, so only differences are used."""

import re
from typing import NamedTuple

import numpy as np

from layerscope._diagnose.grid import Floats
from layerscope._diagnose.history import RunHistory, ScalarCurve

_REWARD = re.compile(r"reward|(^|[^a-z])returns?($|[^a-z])|ep_rew", re.IGNORECASE)
_NOT_A_LEVEL = re.compile(r"std|var|loss", re.IGNORECASE)
_ADVERSARY = re.compile(r"discriminator|critic|^(d|disc|net_?d)(_loss)?$|^loss_d$", re.IGNORECASE)


class LossProgress(NamedTuple):
    """The typical loss at the start and at the end of a range of steps."""

    start: float
    end: float
    # The standard error of their difference.
    error: float

    @property
    def size(self) -> float:
        return max(abs(self.start), abs(self.end), 1e-30)

    @property
    def gain(self) -> float:
        """The fall of the loss, as a share of its size."""
        return (self.start - self.end) / self.size

    def beyond_noise(self, share: float) -> bool:
        """Tell whether the loss fell by more than both ``share`` of its size and its noise."""
        return self.start - self.end > max(share * self.size, 3 * self.error)


def noise_of(values: Floats) -> float:
    """Estimate the spread from step to step, unmoved by trends and spikes."""
    return 1.05 * float(np.median(np.abs(np.diff(values)))) if len(values) > 1 else 0.0


def has_fallen(loss: ScalarCurve, share: float, first: float = 0, stop: float = np.inf) -> bool:
    """Tell if the loss fell by this share of its size between these steps, and beyond its noise."""
    found = progress(loss, first, stop)
    return found is not None and found.beyond_noise(share)


def progress(loss: ScalarCurve, first: float = 0, stop: float = np.inf) -> LossProgress | None:
    """Return the loss's progress between these steps, or None if there are too few values."""
    values = loss.between(first, stop)
    if len(values) < 4:
        return None
    head, tail = min(max(len(values) // 10, 2), 5), max(len(values) // 5, 2)
    error = 1.25 * noise_of(values) * np.sqrt(1 / head + 1 / tail)
    return LossProgress(
        float(np.median(values[:head])), float(np.median(values[-tail:])), float(error)
    )


def _rewards(history: RunHistory) -> list[ScalarCurve]:
    curves = history.logged.items()
    return [c for name, c in curves if _REWARD.search(name) and not _NOT_A_LEVEL.search(name)]


def reward_falls(history: RunHistory) -> bool:
    return any(has_fallen(curve, 0.1) for curve in _rewards(history))


def reward_rises(history: RunHistory) -> bool:
    """Tell whether a logged reward or return has risen, so that the training works."""
    return any(has_fallen(ScalarCurve(steps, -values), 0.05) for steps, values in _rewards(history))


def loss_should_fall(history: RunHistory) -> bool:
    """Tell whether the loss measures progress, which that of a policy or of a GAN does not.

    A policy's loss starts at zero or swings about it, since its advantages are centred.
    """
    values = history.loss.values
    if any(graph.is_policy_loss for graph in history.wiring.graphs):
        return False
    if len(values) >= 15:
        swings = np.mean(np.diff(values > 0)) > 0.15
        if swings or abs(values[0]) < min(1e-5, 0.01 * np.median(np.abs(values[:15]))):
            return False
    names = [*history.logged, *(layer for layer in history.catalog.layers if "." not in layer)]
    return not (any(map(_ADVERSARY.search, names)) or reward_rises(history))
