"""Decides whether a measured difference passes."""

import math
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from typing import Any

from layerscope._compare.tensors.chunks import Resolution, coarser
from layerscope._compare.tensors.metrics import ErrorMetrics, WorstElement
from layerscope._errors import UsageError


@dataclass(frozen=True)
class Tolerance:
    """The user's limits, all of which must hold. With none it is false, and the dtypes decide.

    ``similarity`` is the least cosine and euclid. ``atol`` and ``rtol`` bound each element's error.
    """

    similarity: tuple[float, float] | None = None
    atol: float | None = None
    rtol: float = 0.0

    def __bool__(self) -> bool:
        return self.similarity is not None or self.atol is not None


# No limits of the user's: rounding in the dtypes decides.
BY_DTYPE = Tolerance()


def parse_tolerance(value: Any, atol: float | None = None, rtol: float | None = None) -> Tolerance:
    """Check the user's limits. ``value`` is None, ``(cosine, euclid)`` or ``"cosine,euclid"``."""
    similarity = None if value is None else _similarity(value)
    if atol is None and rtol is None:
        return Tolerance(similarity)
    return Tolerance(similarity, _limit("atol", atol), _limit("rtol", rtol))


def judge(
    metrics: ErrorMetrics,
    target_dtype: Any,
    reference_dtype: Any,
    tolerance: Tolerance | None = None,
) -> tuple[bool, str]:
    """Return whether a measured pair of tensors passes, and why.

    ``metrics`` must have been measured with the tolerance's ``rtol``.
    """
    if not metrics.different:
        return True, "identical"
    if metrics.non_finite_mismatches:
        where = f"{metrics.non_finite_mismatches:,} of {metrics.count:,} elements"
        return False, f"NaN or Inf differs in {where}{_example(metrics)}"
    if tolerance:
        fault = _past_tolerance(metrics, tolerance)
        return not fault, fault or "within the tolerance"
    resolution = coarser(target_dtype, reference_dtype)
    fault = _past_rounding(metrics, resolution)
    return not fault, fault or f"within {resolution.name} rounding"


def noise_limit(resolution: Resolution) -> float:
    """Return the relative L2 error that rounding explains: a third of the digits may be lost."""
    return resolution.eps / 2 if _only_stores(resolution) else float(resolution.eps ** (2 / 3))


def _only_stores(resolution: Resolution) -> bool:
    """Tell the formats of a byte or less. Nothing is computed in them, so no noise builds up."""
    return resolution.eps > 0.01


def passing_change(tolerance: Tolerance, resolution: Resolution, size: float, count: int) -> float:
    """Return about the largest change that passes in one element of a tensor.

    ``size`` is the tensor's root mean square, which the element is taken to have too.
    """
    norm = size * math.sqrt(count)
    if not tolerance and _only_stores(resolution):
        return resolution.eps * size
    if not tolerance:
        limit = noise_limit(resolution)
        return max(min(limit * norm, min(8 * limit, 0.35) * 2 * size), resolution.eps * size)
    limits = [math.inf if tolerance.atol is None else tolerance.atol + tolerance.rtol * size]
    if tolerance.similarity is not None:
        cosine, euclid = tolerance.similarity
        # Among many elements, a change to one is at right angles to the tensor.
        limits += [norm * math.tan(math.acos(cosine))] if cosine > 0 else []
        limits += (
            [norm * (1 - euclid) / math.sqrt(1 - (1 - euclid) ** 2 / 4)] if euclid > -1 else []
        )
    return min(limits)


def passing_similarity(cosine: float, euclid: float) -> str:
    """Return a ``tolerance`` that these figures pass, with two digits of each distance from 1."""
    return ",".join(_rounded_down(value) for value in (cosine, euclid))


def passing_limit(error: float) -> float:
    """Return an ``atol`` that this error passes, by rounding it up to two digits."""
    return float(Context(2, ROUND_CEILING).create_decimal(repr(float(error))))


def describe_element(element: WorstElement) -> str:
    """Word one wrong element, as "[0, 3] is 1.5, not 1.25"."""
    place = f"[{', '.join(map(str, element.position))}]" if element.position else "the value"
    values = element.target, element.reference
    texts = [str(value) if isinstance(value, int) else f"{value:.6g}" for value in values]
    if texts[0] == texts[1]:
        texts = [str(value) for value in values]
    return f"{place} is {texts[0]}, not {texts[1]}"


def _rounded_down(value: float) -> str:
    if value == 1 or not -10 < value < 1:
        return f"{-passing_limit(-value):g}"
    last_digit = Decimal(1).scaleb(min(Decimal(1 - value).adjusted() - 1, -2))
    return str(Decimal(repr(float(value))).quantize(last_digit, ROUND_FLOOR, Context(40)))


def _past_tolerance(metrics: ErrorMetrics, tolerance: Tolerance) -> str:
    """Return which of the user's limits are broken, in words, or an empty string."""
    faults = []
    if tolerance.similarity is not None:
        figures = {"cosine": metrics.cosine, "euclid": metrics.euclid}
        for (name, value), least in zip(figures.items(), tolerance.similarity, strict=True):
            if not value >= least:
                faults.append(f"{name} {_rounded_down(value)} is below {least}")
    if tolerance.atol is not None and metrics.needed_atol > tolerance.atol:
        needed = passing_limit(metrics.needed_atol)
        beside = f" with rtol {tolerance.rtol:g}" if tolerance.rtol else ""
        faults.append(f"needs atol {needed:g}{beside}, not {tolerance.atol:g}")
    return "; ".join(faults)


def _past_rounding(metrics: ErrorMetrics, resolution: Resolution) -> str:
    """Return why rounding does not explain the difference, or an empty string if it does."""
    if not resolution.eps:
        share = f"{metrics.different:,} of {metrics.count:,}"
        return f"{resolution.name} must be equal, but differs in {share}{_example(metrics)}"
    if metrics.ulp <= 0.5:
        return ""
    if _only_stores(resolution) and metrics.ulp >= 1:
        return f"some elements are a step of {resolution.name} or more apart{_example(metrics)}"
    limit = noise_limit(resolution)
    # One step in each of a few elements is noise, even in a format whose step is past the limit.
    noisy = metrics.rms_error > limit * metrics.reference_rms + resolution.tiny / 2
    if noisy and (metrics.ulp > 1 or metrics.different > 16):
        if not metrics.reference_rms:
            return f"the reference is all zeros{_example(metrics)}"
        fault = f"relative error {metrics.rel_l2:.3g}; {resolution.name} explains {limit:.2g}"
        stands_out = metrics.worst and metrics.max_abs > 20 * metrics.rms_error
        return f"{fault}; {describe_element(metrics.worst[0])}" if stands_out else fault
    if metrics.ulp > 1 and metrics.local_error > min(8 * limit, 0.35):
        return f"some elements are far past {resolution.name} rounding{_example(metrics)}"
    return ""


def _example(metrics: ErrorMetrics) -> str:
    return f": {describe_element(metrics.worst[0])}" if metrics.worst else ""


def _similarity(value: Any) -> tuple[float, float]:
    try:
        cosine, euclid = map(float, value.split(",") if isinstance(value, str) else value)
    except (TypeError, ValueError):
        cosine = euclid = math.nan
    if not (-1 <= cosine <= 1 and euclid <= 1):
        raise UsageError(
            "The tolerance is the least cosine and euclid similarity, each at most 1, as in "
            f"0.99,0.90; got {value!r}. For a limit on each element, use atol or rtol."
        )
    return cosine, euclid


def _limit(name: str, value: Any) -> float:
    try:
        limit = 0.0 if value is None else float(value)
    except (TypeError, ValueError):
        limit = math.nan
    if not limit >= 0:
        raise UsageError(f"{name} must be a number, 0 or more; got {value!r}.")
    return limit
