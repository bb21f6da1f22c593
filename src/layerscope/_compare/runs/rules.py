"""Decides whether two tensors' statistics prove that the tensors differ by too much.

A tensor's mean and standard deviation are its lengths along and across the vector of ones. So two
tensors are at least as far apart, and at least as far from parallel, as those pairs of numbers.
"""

import math
from dataclasses import dataclass

import numpy as np

from layerscope._compare.runs.rows import FIGURES, Column, Columns
from layerscope._compare.tensors.chunks import coarser
from layerscope._compare.tensors.tolerance import Tolerance, noise_limit
from layerscope._stats.dtypes import numpy_dtype
from layerscope._util.text import counted

_COUNTS = ("count", "nans", "infs")
_SIZES = ("norm", "mean", "std", "abs_mean", "min", "max")
# Sums in float32 are good to about five digits.
_SUMMING_NOISE = 2e-5
# How fast runs in different dtypes may drift apart, and the relative error that is never allowed.
_DRIFT, _MOST_DRIFT = 0.4, 0.5
# A gradient that is zero in theory is all noise, so a small tensor is judged beside its kind.
_FLOORS = {"weight": 1.0, "buffer": 1.0, "optimizer_state": 1.0, "grad": 1.0}
_USUAL_FLOOR = 0.1


@dataclass
class RoundingAllowance:
    """How far two runs may differ because they compute in different dtypes.

    Attributes:
        name: The coarsest format that only one of the runs uses.
        noise: The relative error that rounding to it explains.
        since: The first step at which the runs' dtypes differ.
    """

    name: str = ""
    noise: float = 0.0
    since: float = math.inf

    def notice(self, one: str, other: str, step: int) -> None:
        """Take account of a tensor that has these two dtypes in the two runs at a step."""
        if one == other or not ("float" in one and "float" in other):
            return
        resolution = coarser(numpy_dtype(one), numpy_dtype(other))
        self.since = min(self.since, step)
        if noise_limit(resolution) > self.noise:
            self.name, self.noise = resolution.name, noise_limit(resolution)

    def limit(self, steps: Column, gradient: Column | bool) -> Column:
        """Return the relative error that is allowed at each step.

        Training carries each step's rounding into the next, so the limit grows like a random walk.
        """
        age = np.maximum(steps - self.since, 0)
        limits = np.minimum(2 * self.noise + _DRIFT * np.sqrt(self.noise * age), _MOST_DRIFT)
        # Rounding flips a share of ReLUs and maxima, and each flip is a whole error in a gradient.
        allowed: Column = np.where(gradient, np.sqrt(limits), limits)
        return allowed


def floor_share(kind: str) -> float:
    """Return the least size that a tensor is judged against, as a share of its whole kind's RMS."""
    # Adam turns noise into full steps, so updates are judged through the weights that they make.
    return math.inf if kind == "update" else _FLOORS.get(kind, _USUAL_FLOOR)


def unequal(target: Column, reference: Column) -> Column:
    """Mark where two columns differ. NaN equals NaN."""
    different: Column = (target != reference) & ((target == target) | (reference == reference))
    return different


@np.errstate(all="ignore")
def least_error(target: Columns, reference: Columns, floor: Column | float = 0.0) -> Column:
    """Return the least relative L2 error that tensors with these statistics can have."""
    distance = np.hypot(target["mean"] - reference["mean"], target["std"] - reference["std"])
    distance = np.maximum(distance, np.abs(target["abs_mean"] - reference["abs_mean"]))
    error = distance / np.maximum(np.hypot(reference["mean"], reference["std"]), floor)
    errors: Column = np.where(unequal(target["mean"], reference["mean"]) | (distance > 0), error, 0)
    return errors


def counts_differ(target: Columns, reference: Columns) -> Column:
    """Mark the rows that differ in their numbers of elements, NaNs or infinities."""
    different: Column = np.any([target[name] != reference[name] for name in _COUNTS], axis=0)
    return different


@np.errstate(all="ignore")
def past_tolerance(target: Columns, reference: Columns, tolerance: Tolerance) -> Column:
    """Mark the rows whose statistics prove that the tensors break the user's tolerance."""
    t, r = (side["mean"] + 1j * side["std"] for side in (target, reference))
    slack = _SUMMING_NOISE * np.abs(r)
    past = ~np.isfinite(t - r) & unequal(target["mean"], reference["mean"])
    if tolerance.similarity is not None:
        cosine, euclid = tolerance.similarity
        best = np.where((t == 0) != (r == 0), 0, np.cos(np.angle(t) - np.angle(r)))
        past |= best < cosine - _SUMMING_NOISE
        middle = np.abs(t + r) / 2 + 1e-7 / np.sqrt(reference["count"])
        apart = np.hypot(t.real - r.real, t.imag - r.imag) - slack
        past |= apart > (1 - euclid) * np.maximum(middle, (np.abs(t) + np.abs(r)) / 2)
    if tolerance.atol is not None:
        past |= np.abs(t - r) - slack > tolerance.atol + tolerance.rtol * np.abs(r)
        peak = np.maximum(np.abs(reference["min"]), np.abs(reference["max"]))
        for name in ("min", "max"):
            past |= np.abs(target[name] - reference[name]) > tolerance.atol + tolerance.rtol * peak
    flags: Column = past
    return flags


def describe_difference(target: dict[str, float], reference: dict[str, float]) -> str:
    """Word the statistic that tells most about how two rows differ, as "std is 2.1, not 2.0"."""
    different = [name for name in FIGURES if unequal(*np.array([target[name], reference[name]]))]
    size = math.hypot(reference["mean"], reference["std"]) or 1.0
    # The extremes differ most but say least about the cause, so they count for less.
    scales = {"norm": size * math.sqrt(reference["count"] or 1), "min": 8 * size, "max": 8 * size}

    def weight(name: str) -> float:
        if name not in _SIZES:
            return math.inf if name in _COUNTS else -1
        return abs(target[name] - reference[name]) / scales.get(name, size)

    name = max(different, key=weight)
    if name in _SIZES and reference["count"] == 1:
        return f"the value is {_contrast(target['mean'], reference['mean'])}"
    if name in _SIZES:
        return f"{name} is {_contrast(target[name], reference[name])}"
    noun = {"count": "element", "nans": "NaN", "infs": "infinite value", "zeros": "zero"}[name]
    return f"has {counted(int(target[name]), noun)}, not {reference[name]:,.0f}"


def _contrast(one: float, other: float) -> str:
    """Write two numbers with enough digits to tell them apart."""
    digits = next((n for n in range(5, 17) if f"{one:.{n}g}" != f"{other:.{n}g}"), 16) + 1
    return f"{one:.{digits}g}, not {other:.{digits}g}"
