"""The figures of one part of a tensor, and the merging of all its parts.

They are those of `reductions._figures`. As in the CPU kernel, a part is summed as it is, and only
the rare one for which that is not accurate is read again: one with a NaN or an infinity, with
squares out of range, or with a spread that is small beside its mean.
"""

import triton
import triton.language as tl

from layerscope._record.torch.device.kernel import jobs
from layerscope._record.torch.device.kernel.reading import (
    FLOAT32,
    bits_at,
    decoded,
    offsets_of,
)

FIGURES = tl.constexpr(jobs.FIGURES)
MOST_PARTS = tl.constexpr(jobs.MOST_PARTS)
SKETCH = tl.constexpr(jobs.SKETCH)
# One reading finds the finite extremes, one the mean, and one corrects that mean's rounding.
_MOST_READINGS = tl.constexpr(4)
_RANGE = tl.constexpr(2.0**45)


@triton.jit
def _scan(
    address, start, stop, factor, centre, sketch, size1, size2, size3, step0, step1, step2, step3,
    CODE: tl.constexpr, RUN: tl.constexpr, LANES: tl.constexpr, IS_STRIDED: tl.constexpr,
    IS_CAREFUL: tl.constexpr, SKETCHES: tl.constexpr,
):  # fmt: skip
    """Read a range of elements, and return its figures from ``low`` on, without unit and centre.

    Unless it is careful, it takes whole tiles of finite elements for granted, a factor of 1 and a
    centre of 0. A lane's ``RUN`` elements are one load of one thread, which sums them by itself.
    If it sketches, it stores the range's randomly signed sums at ``sketch``.
    """
    pointer = bits_at(address, CODE, RUN > 1)
    columns = tl.arange(0, RUN)[None, :]
    offsets = tl.full([LANES], 0, factor.dtype)
    squares, magnitudes = offsets, offsets
    low, high = offsets + float("inf"), offsets - float("inf")
    nonzero = tl.full([LANES], 0, tl.int32)
    non_finite, nans = nonzero, nonzero
    signed = tl.full([LANES, RUN], 0, tl.float64)
    while start < stop:
        # These are multiples of RUN anyway, but the compiler widens a load only if it sees that.
        first = (start // RUN + tl.arange(0, LANES)) * RUN
        places = offsets_of(first, size1, size2, size3, step0, step1, step2, step3, IS_STRIDED)
        if IS_STRIDED:
            places = places // RUN * RUN
        if IS_CAREFUL:
            inside = first[:, None] + columns < stop
            values = decoded(tl.load(pointer + places[:, None] + columns, inside, other=0), CODE)
            finite = inside & (tl.abs(values) < float("inf"))
            low = tl.minimum(low, tl.min(tl.where(finite, values, float("inf")), 1))
            high = tl.maximum(high, tl.max(tl.where(finite, values, -float("inf")), 1))
            nonzero += tl.sum((inside & (values != 0)).to(tl.int32), 1)
            non_finite += tl.sum((inside != finite).to(tl.int32), 1)
            nans += tl.sum((inside & (values != values)).to(tl.int32), 1)
            values = tl.where(finite, values, 0.0)
            scaled = values * factor
            shifted = tl.where(finite, scaled - centre, 0.0)
        else:
            values = decoded(tl.load(pointer + places[:, None] + columns), CODE)
            low = tl.minimum(low, tl.min(values, 1))
            high = tl.maximum(high, tl.max(values, 1))
            nonzero += tl.sum((values != 0).to(tl.int32), 1)
            scaled, shifted = values, values
        offsets += tl.sum(shifted, 1)
        squares += tl.sum(shifted * shifted, 1)
        magnitudes += tl.sum(tl.abs(scaled), 1)
        if SKETCHES:
            # An element's sign depends on its index alone, whatever the run.
            signs = _hashed(first >> 3) >> (first & 7).to(tl.int32)
            is_negative = (signs[:, None] >> columns) & 1 != 0
            signed += tl.where(is_negative, -values, values).to(tl.float64)
        start += LANES * RUN
    if SKETCHES:
        folded = tl.sum(tl.reshape(signed, [LANES * RUN // SKETCH, SKETCH]), 0)
        tl.store(sketch + tl.arange(0, SKETCH), folded)
    counts = nonzero.to(tl.int64)
    if IS_CAREFUL:
        odd, not_numbers = tl.sum(non_finite.to(tl.int64), 0), tl.sum(nans.to(tl.int64), 0)
    else:
        odd, not_numbers = stop * 0, stop * 0
    return (
        tl.min(low, 0), tl.max(high, 0), tl.sum(offsets, 0), tl.sum(squares, 0),
        tl.sum(magnitudes, 0), tl.sum(counts, 0), odd, not_numbers,
    )  # fmt: skip


@triton.jit
def _hashed(index):
    """Return well-mixed bits that depend on an index alone."""
    bits = index.to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD
    bits = (bits ^ (bits >> 15)) * 0x735A2D97
    return (bits ^ (bits >> 15)).to(tl.int32, bitcast=True)


@triton.jit
def _unit_near(peak):
    """Return a power of two near a magnitude, and its reciprocal. Both are normal numbers."""
    if peak.dtype == tl.float32:
        exponent = tl.minimum(tl.maximum(peak.to(tl.int32, bitcast=True) >> 23, 1), 253)
        unit, factor = exponent << 23, (254 - exponent) << 23
    else:
        exponent = tl.minimum(tl.maximum(peak.to(tl.int64, bitcast=True) >> 52, 1), 2045)
        unit, factor = exponent << 52, (2046 - exponent) << 52
    return unit.to(peak.dtype, bitcast=True), factor.to(peak.dtype, bitcast=True)


@triton.jit
def _judged(low, high, factor, offsets, squares, finite):
    """Return the largest magnitude, whether the sums are in range, and whether they are good."""
    peak = tl.maximum(-low, high)
    in_range = (peak * factor < _RANGE) & (peak * factor * _RANGE > 1) & (offsets == offsets)
    # The mean is at most four deviations from the centre.
    is_centred = offsets * (offsets / tl.maximum(finite, 1).to(low.dtype)) * 17 <= squares * 16
    is_blank = (finite == 0) | ((peak == 0) & (offsets == 0))
    return peak, in_range, (in_range & is_centred) | is_blank


@triton.jit
def measure_part(
    address, start, stop, target, sketch, size1, size2, size3, step0, step1, step2, step3,
    CODE: tl.constexpr, RUN: tl.constexpr, LANES: tl.constexpr, IS_STRIDED: tl.constexpr,
    SKETCHES: tl.constexpr,
):  # fmt: skip
    """Store the figures of a range of elements at ``target``, and last their finite count."""
    one = tl.full([], 1, tl.float32 if CODE <= FLOAT32 else tl.float64)
    unit, factor, centre = one, one, one * 0
    is_whole = (stop - start) % (LANES * RUN) == 0
    low, high, offsets, squares, magnitudes, nonzero, non_finite, nans = _scan(
        address, start, tl.where(is_whole, stop, start), factor, centre, sketch,
        size1, size2, size3, step0, step1, step2, step3,
        CODE, RUN, LANES, IS_STRIDED, False, SKETCHES,
    )  # fmt: skip
    finite = stop - start
    peak, in_range, is_good = _judged(low, high, factor, offsets, squares, finite)
    readings = 0
    while (is_good == 0) & (readings < _MOST_READINGS):
        mean = tl.where(in_range, centre + offsets / finite.to(one.dtype), 0.0)
        mean = tl.where(in_range, tl.minimum(tl.maximum(mean, low * factor), high * factor), 0.0)
        is_known = (peak > 0) & (peak < float("inf"))
        new_unit, factor = _unit_near(tl.where(is_known, peak, one))
        centre, unit = tl.where(in_range, mean * (unit * factor), 0.0), new_unit
        # Small tiles keep this rare reading from taking the registers of the usual one.
        low, high, offsets, squares, magnitudes, nonzero, non_finite, nans = _scan(
            address, start, stop, factor, centre, sketch,
            size1, size2, size3, step0, step1, step2, step3,
            CODE, 1, SKETCH, IS_STRIDED, True, SKETCHES,
        )  # fmt: skip
        finite = stop - start - non_finite
        peak, in_range, is_good = _judged(low, high, factor, offsets, squares, finite)
        readings += 1
    if SKETCHES:
        tl.store(sketch + SKETCH, non_finite.to(tl.float64))
    # A part of zeros must not set the unit of the whole.
    unit = tl.where(peak > 0, unit, 0.0)
    _store(target, low, high, unit, centre, offsets, squares, magnitudes, nonzero, non_finite, nans)
    tl.store(target + (FIGURES - 1), finite.to(tl.float64))


@triton.jit
def _store(target, low, high, unit, centre, offsets, squares, magnitudes, nonzero, odd, nans):
    tl.store(target, low.to(tl.float64))
    tl.store(target + 1, high.to(tl.float64))
    tl.store(target + 2, unit.to(tl.float64))
    tl.store(target + 3, centre.to(tl.float64))
    tl.store(target + 4, offsets.to(tl.float64))
    tl.store(target + 5, squares.to(tl.float64))
    tl.store(target + 6, magnitudes.to(tl.float64))
    tl.store(target + 7, nonzero.to(tl.float64))
    tl.store(target + 8, odd.to(tl.float64))
    tl.store(target + 9, nans.to(tl.float64))


@triton.jit
def column_of(partials, parts, FIGURE: tl.constexpr, OTHER: tl.constexpr):
    """Return one figure of every part. Other programs wrote them, so no cache may answer."""
    index = tl.arange(0, MOST_PARTS)
    return tl.load(partials + index * FIGURES + FIGURE, index < parts, other=OTHER, volatile=True)


@triton.jit
def merge_parts(partials, parts, target):
    """Store the figures of all parts together. Their order is fixed, and so is the rounding."""
    low = tl.min(column_of(partials, parts, 0, float("inf")), 0)
    high = tl.max(column_of(partials, parts, 1, -float("inf")), 0)
    units, finite = column_of(partials, parts, 2, 0.0), column_of(partials, parts, 10, 0.0)
    unit, factor = _unit_near(tl.max(units, 0))
    ratios = units * factor
    centres = column_of(partials, parts, 3, 0.0) * ratios
    offsets = column_of(partials, parts, 4, 0.0) * ratios
    squares = column_of(partials, parts, 5, 0.0) * ratios * ratios
    total = tl.sum(finite, 0)
    centre = tl.sum(centres * finite + offsets, 0) / tl.maximum(total, 1.0)
    centre = tl.where(total > 0, tl.minimum(tl.maximum(centre, low * factor), high * factor), 0.0)
    shifts = centres - centre
    _store(
        target, low, high, unit, centre,
        tl.sum(offsets + finite * shifts, 0),
        tl.sum(squares + shifts * (2 * offsets + finite * shifts), 0),
        tl.sum(column_of(partials, parts, 6, 0.0) * ratios, 0),
        tl.sum(column_of(partials, parts, 7, 0.0), 0),
        tl.sum(column_of(partials, parts, 8, 0.0), 0),
        tl.sum(column_of(partials, parts, 9, 0.0), 0),
    )  # fmt: skip
