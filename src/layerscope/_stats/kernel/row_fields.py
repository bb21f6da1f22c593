"""The steps of writing a row that several entry points share."""

import math

import numpy as np

from layerscope._stats import layout as at
from layerscope._stats.kernel.compiler import compiled
from layerscope._stats.kernel.intrinsics import (
    Pointer,
    address_of,
    on_stack,
    pointer,
    run_alone,
)


@compiled
def new_row(header: Pointer, index: int, step: int, series: int, call: int) -> Pointer:
    """Return a pointer to row ``index``, with its step, series and call filled in."""
    row = pointer(header[at.ROWS] + 8 * at.ROW_FIELDS * index, np.float64)
    row[at.HISTOGRAM_END] = row[at.HISTOGRAM_END - at.ROW_FIELDS] if index else 0
    row[at.STEP], row[at.SERIES], row[at.CALL] = step, series, call
    return row


@compiled
def fill_row(
    header: Pointer,
    row: Pointer,
    address: int,
    code: int,
    stored: int,
    count: int,
    scale: float,
    with_pinned: bool,
) -> None:
    """Fill a row with the statistics and histogram of ``stored`` elements, padded with zeros to
    ``count``.

    `filling.filler` does the work. It is called through its address, since Numba would otherwise
    compile it again for every caller.
    """
    job = on_stack(8, np.int64)
    job[0], job[1], job[2], job[3] = address_of(header), address_of(row), address, code
    job[4], job[5], job[6] = stored, count, with_pinned
    pointer(job, np.float64)[7] = scale
    run_alone(header[at.FILLER], address_of(job))


@compiled
def scale_up(row: Pointer, picks: int, count: int) -> None:
    """Turn the row of a sample of ``picks`` elements into an estimate for ``count`` elements."""
    if picks < count:
        row[at.COUNT], row[at.ESTIMATED] = count, 1
        row[at.NORM] *= math.sqrt(count / picks)
        for field in (at.ZEROS, at.NANS, at.INFS):
            row[field] = math.floor(row[field] * count / picks)
