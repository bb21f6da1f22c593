"""The half of the kernel that fills a row with figures, from a tensor or from a packed summary.

`entries` calls `filler` and `worker` only through their addresses, so `second_process` can compile
the two halves at the same time.
"""

import math

import numpy as np

from layerscope._stats import layout as at
from layerscope._stats.dtypes import FLOAT64
from layerscope._stats.kernel.compiler import c_function, compiled, entry_point
from layerscope._stats.kernel.intrinsics import (
    Pointer,
    on_stack,
    pointer,
)
from layerscope._stats.kernel.moments import Moments, merged, tensor_moments, work
from layerscope._stats.kernel.row_fields import new_row, scale_up
from layerscope._stats.kernel.sampled import (
    count_pinned,
    extend_streak,
    sample_length,
    sample_values,
    write_histogram,
)
from layerscope._stats.schema import WHOLE

# The column has 32 bits, and implied zeros can be more.
_MOST_PINNED = 2**31 - 1


def _fill(job_address: int) -> None:
    """Do the work of `fill_row`, whose arguments are at this address."""
    job = pointer(job_address, np.int64)
    header, row = pointer(job[0], np.int64), pointer(job[1], np.float64)
    address, code, stored, count, with_pinned = job[2], job[3], job[4], job[5], job[6] != 0
    scale = pointer(job, np.float64)[7]
    threads = header[at.THREADS] if stored >= header[at.THREADED_FROM] else 1
    found = tensor_moments(address, code, stored, header[at.LAUNCHER], header[at.WORKER], threads)
    if count > stored:
        implied = float(count - stored)
        found = merged(found, Moments(implied, 0.0, 0.0, 0.0, 0.0, 0.0, implied, 0.0, 0.0))
    _write_moments(row, found, code, count, scale)
    picks = sample_length(stored)
    more_zeros = count - stored if picks == stored else int((count - stored) * (picks / stored))
    values = sample_values(address, code, stored, scale, on_stack(WHOLE, np.float32))
    _write_sample(header, row, values, picks, more_zeros, with_pinned)


@compiled
def _write_moments(row: Pointer, found: Moments, code: int, count: int, scale: float) -> None:
    """Write a tensor's exact statistics into its row, multiplied by ``scale``."""
    factor = scale if found.finite else math.nan
    row[at.CODE], row[at.COUNT] = code, count
    row[at.MEAN], row[at.STD] = found.mean * factor, found.std * factor
    row[at.MIN], row[at.MAX] = found.low * factor, found.high * factor
    row[at.ABS_MEAN] = found.abs_mean * factor
    row[at.NORM] = math.hypot(found.mean, found.std) * scale * math.sqrt(found.finite)
    row[at.ZEROS], row[at.NANS], row[at.INFS] = found.zeros, found.nans, found.infs
    row[at.ESTIMATED] = row[at.UNITS] = row[at.IDLE_UNITS] = row[at.DEAD_UNITS] = 0


@compiled
def _write_sample(
    header: Pointer,
    row: Pointer,
    values: Pointer,
    picks: int,
    more_zeros: int,
    with_pinned: bool,
) -> None:
    """Write the histogram of the sampled ``values``, and how many of them lie at the extremes."""
    target = pointer(header[at.HISTOGRAMS] + int(row[at.HISTOGRAM_END]), np.uint8)
    row[at.HISTOGRAM_END] += write_histogram(values, picks, more_zeros, target)
    row[at.SAMPLE] = picks + more_zeros
    row[at.PINNED] = 0
    if with_pinned:
        pinned = count_pinned(values, picks, more_zeros, row[at.MIN], row[at.MAX])
        row[at.PINNED] = min(pinned, _MOST_PINNED)


@compiled
def _packed_count(packed: Pointer, number: int) -> float:
    first = at.PACKED_COUNTS + 2 * number
    return float(packed[first] * at.COUNT_BASE + packed[first + 1])


def _unpack(
    page: int,
    index: int,
    step: int,
    series: int,
    call: int,
    address: int,
    code: int,
    stands_for: int,
    scale: float,
    units: int,
    streaks: int,
    with_pinned: bool,
) -> bool:
    """Fill a row from a packed summary in float64 (see `packing`)."""
    header, packed = pointer(page, np.int64), pointer(address, np.float64)
    row = new_row(header, index, step, series, call)
    finite, zeros = _packed_count(packed, 0), _packed_count(packed, 1)
    nans, infs = _packed_count(packed, 2), _packed_count(packed, 3)
    unit, offset = packed[at.PACKED_UNIT], packed[at.PACKED_MEAN_OFFSET]
    mean = packed[at.PACKED_CENTRE] + 2 * offset * unit if finite else 0.0
    std = 2 * math.sqrt(max(packed[at.PACKED_SQUARED_OFFSET] - offset * offset, 0.0)) * unit
    size = packed[at.PACKED_ABS_MEAN] * unit
    low, high = packed[at.PACKED_MIN], packed[at.PACKED_MAX]
    count = int(finite + nans + infs)
    found = Moments(finite, mean, std, size, low, high, zeros, nans, infs)
    _write_moments(row, found, code, count, scale)

    picks, sample = sample_length(count), address + 8 * (at.PACKED_FIELDS + units)
    # As plain constants, these would make Numba compile the two functions a second time.
    wide, none = int(np.int64(FLOAT64)), int(np.int64(0))
    values = sample_values(sample, wide, picks, scale, on_stack(WHOLE, np.float32))
    _write_sample(header, row, values, picks, none, with_pinned)
    for i in range(units if count else 0):
        active = packed[at.PACKED_FIELDS + i] != 0
        row[at.UNITS], row[at.IDLE_UNITS] = units, row[at.IDLE_UNITS] + (not active)
        row[at.DEAD_UNITS] += extend_streak(pointer(streaks, np.uint8), i, active)
    scale_up(row, count, stands_for)
    return bool(nans + infs == 0)


unpack = entry_point(_unpack, "b1(i8, i8, i8, i8, i8, i8, i8, i8, f8, i8, i8, b1)")
worker = c_function(work, "void(intp)")
filler = c_function(_fill, "void(intp)")
