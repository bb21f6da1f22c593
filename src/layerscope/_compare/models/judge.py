"""The pass rule: decides whether rounding explains the error that one piece of a model adds.

Each piece starts from the reference's values, so its error is its own. Sound code errs about as
much as its result moves when its inputs and weights move by a rounding error. The reference is
rerun with such disturbances, and the target's error is measured in multiples of that noise.

A tensor passes up to 4 times the noise. It passes up to 16 times if the reference's own code loses
about as much when every step of it is rounded.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from layerscope._compare.models.noise import Precision
from layerscope._compare.tensors.chunks import MASKED_BELOW
from layerscope._files.source import Array

_MARGIN = 4.0
# Code that rounds between many steps, such as a GELU written out by hand, may lose this much if
# the reference's own code does. Beyond it, the code is unfit for the format.
_WIDEST_MARGIN = 16.0
# Past this length, a sum's own errors outgrow its sensitivity, with the root of the length.
_SHORT_SUM = 512
_NARROW_SUM_WEIGHT = 32
_MOST_NARROW_TERMS = 131_072


class Evidence(NamedTuple):
    """One tensor as each run made it. The functions cost more runs, and are called only in doubt.

    Attributes:
        target: The target's tensor, in the reference's layout.
        reference: The reference's tensor.
        noisy: The reference's from rounded inputs and weights, and then from disturbed ones.
        terms: The length of the longest sum behind a value, if that sum gathers rounding errors.
        stepwise: Returns the reference's with every operation rounded.
        rounded_buffers: A phrase for the buffers behind it that the target has rounded, if any.
        with_exact_buffers: Returns ``noisy`` as it is when those buffers are left exact.
        with_wide_sums: For a weight's gradient, returns the target's as if summed in float32.
    """

    target: Array
    reference: Array
    noisy: Sequence[Array]
    terms: int
    stepwise: Callable[[], Array]
    rounded_buffers: str
    with_exact_buffers: Callable[[], Sequence[Array]]
    with_wide_sums: Callable[[], Array] | None


class RowVerdict(NamedTuple):
    """Whether a tensor passes and why. ``excess`` is its error as a multiple of rounding noise."""

    passed: bool
    reason: str
    excess: float = math.nan


def judge(evidence: Evidence, precision: Precision) -> RowVerdict:
    """Apply the pass rule to a tensor that has the reference's shape, but not its values."""
    if evidence.reference.dtype.kind != "f":
        return _judge_integers(evidence, precision)
    verdict = _judge_floats(evidence, precision)
    if verdict.passed and evidence.rounded_buffers:
        return _judge_with_exact_buffers(verdict, evidence, precision)
    if not verdict.passed and evidence.with_wide_sums and precision.is_narrow:
        # A long sum in a narrow format stalls, once each term is too small to move it.
        again = _judge_floats(evidence._replace(target=evidence.with_wide_sums()), precision)
        if again.passed:
            cause = f"once PyTorch's sum over the batch is done in float32, not {precision.name}"
            return again._replace(reason=f"{again.reason}, {cause}")
    return verdict


def narrow_terms(positions: int) -> int:
    """Return `Evidence.terms` for a weight's gradient in a format of under 32 bits.

    Such a gradient may be added up in the narrow format itself, whose unit has no room for sums.
    """
    return min(positions * _NARROW_SUM_WEIGHT, _MOST_NARROW_TERMS)


def _judge_floats(evidence: Evidence, precision: Precision) -> RowVerdict:
    if verdict := _non_finite(evidence.target, evidence.reference, precision):
        return verdict
    noise = _noise(evidence, precision)
    excess = _measure(evidence, noise)
    size = _size(excess, precision)
    if excess <= _MARGIN:
        return RowVerdict(True, size, excess)
    own = _excess(evidence.stepwise(), evidence.noisy[0], noise)
    if excess > 2 * own:
        return RowVerdict(False, f"adds an error of {size}", excess)
    if excess <= _WIDEST_MARGIN:
        return RowVerdict(True, f"{size}, which rounding between its steps explains", excess)
    advice = f"its steps cancel or underflow in {precision.name}, so do them in a wider format"
    return RowVerdict(False, f"adds an error of {size}: {advice}", excess)


def _judge_integers(evidence: Evidence, precision: Precision) -> RowVerdict:
    """Judge indices or flags, which may flip where the values behind them nearly tie."""
    wrong = np.count_nonzero(evidence.target != evidence.reference)
    samples = (*evidence.noisy, evidence.stepwise())
    flips = max(np.count_nonzero(sample != evidence.reference) for sample in samples)
    if wrong <= _MARGIN * flips:
        return RowVerdict(True, f"{wrong} values flip, as they do under {precision.name} rounding")
    return RowVerdict(False, f"{wrong} of {evidence.reference.size} values differ")


def _judge_with_exact_buffers(
    passed: RowVerdict, evidence: Evidence, precision: Precision
) -> RowVerdict:
    """Judge a tensor again, by runs that left exact the buffers which the target has rounded.

    Rounding a constant can cost far more than a rounding error: a rotary frequency's error is
    multiplied by the position.
    """
    exact = evidence._replace(noisy=evidence.with_exact_buffers())
    excess = _measure(exact, _noise(exact, precision))
    if excess <= max(_WIDEST_MARGIN, _MARGIN * passed.excess):
        return passed
    cause = (
        f"it comes from casting {evidence.rounded_buffers}, "
        "for which the target needs the reference's dtype"
    )
    return RowVerdict(False, f"adds an error of {_size(excess, precision)}: {cause}", excess)


def _size(excess: float, precision: Precision) -> str:
    return f"{excess:,.1f} times {precision.name} rounding noise"


def _non_finite(target: Array, reference: Array, precision: Precision) -> RowVerdict | None:
    """Return a failure if the two sides disagree about a NaN or an infinity."""
    odd = ~(np.isfinite(target) & np.isfinite(reference))
    ours, theirs = target[odd], reference[odd]
    differ = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
    if not differ.any():
        return None
    ours, theirs = ours[differ], theirs[differ]
    side = "reference" if np.isfinite(ours).all() else "target"
    reason = f"NaN or infinity in the {side} only, at {len(ours)} of {target.size} values"
    if side == "target" and (np.abs(theirs) > precision.largest).any():
        reason += f": the values overflow {precision.name}"
    return RowVerdict(False, reason, math.inf)


def _measure(evidence: Evidence, noise: Array) -> float:
    """Return the target's error as a multiple of the noise."""
    # A target may round everything on the way in, or, as under autocast, only some of it.
    centres = evidence.reference, evidence.noisy[0]
    return min(_excess(evidence.target, centre, noise) for centre in centres)


@np.errstate(all="ignore")
def _noise(evidence: Evidence, precision: Precision) -> Array:
    """Estimate each element's noise, so that a few huge values neither hide nor raise an alarm."""
    samples = evidence.noisy
    reference = difference(evidence.reference, np.zeros(()))
    noise = np.abs(reference) * (precision.unit / 2)
    for sample in samples:
        noise = np.hypot(noise, difference(sample, evidence.reference) / math.sqrt(len(samples)))
    noise *= math.sqrt(max(evidence.terms / _SHORT_SUM, 1))
    # Neither masked scores nor rows of zeros, such as padding, say anything of the usual level.
    own, noise = noise, np.where(reference <= MASKED_BELOW, 0.0, noise)
    used = noise.any(axis=1) if noise.any() else slice(None)
    noise += max(precision.smallest, 1e-300)
    # So few samples can be small by chance, so no element gets less than its row and column do.
    columns = np.ones(())
    for _ in range(3):
        # Each round takes more of a huge column's weight out of the rows' levels.
        rows = (noise / np.maximum(columns / 4, 1.0)).mean(axis=1, keepdims=True)
        rows = np.maximum(rows, np.median(rows[used]) / 2)
        columns = np.maximum((noise / rows).mean(axis=0, keepdims=True), 1.0)
    return np.asarray(np.maximum(np.maximum(own, noise), rows * columns))


@np.errstate(all="ignore")
def _excess(values: Array, centre: Array, noise: Array) -> float:
    """Return how many times the noise two tensors are apart.

    It is the worst of the whole, each row, each column and each element. Small groups scatter
    more by chance, so they are allowed more.
    """
    squares = np.square(difference(values, centre) / noise)
    height, width = squares.shape
    return max(
        math.sqrt(squares.mean()) / (1 + 4 / math.pow(squares.size, 0.75)),
        math.sqrt(squares.mean(axis=1).max()) / (3 + 20 / math.sqrt(width)),
        math.sqrt(squares.mean(axis=0).max()) / (3 + 20 / math.sqrt(height)),
        math.sqrt(squares.max()) / 23,
    )


def difference(first: Array, second: Array) -> Array:
    """Return the finite differences as a matrix, whose rows are tokens or feature maps."""
    found = np.atleast_2d(np.subtract(first, second, dtype=np.float64))
    found[~np.isfinite(found)] = 0.0
    shape = found.shape
    return found.reshape(-1, math.prod(shape[2:]) if len(shape) > 3 else shape[-1])
