"""The kernel's entry points, which Python calls through `RowBuffer`.

``page`` is the address of the buffer's header. Each function but `remember` writes row number
``index`` of the current page.
"""

import numpy as np

from layerscope._stats import layout as at
from layerscope._stats.dtypes import FLOAT32, FLOAT64
from layerscope._stats.kernel.compiler import compiled, entry_point
from layerscope._stats.kernel.elements import (
    as_doubles,
    as_singles,
    copy_bytes,
    item_size,
    scattered,
)
from layerscope._stats.kernel.intrinsics import pointer, prefetch
from layerscope._stats.kernel.row_fields import fill_row, new_row, scale_up
from layerscope._stats.kernel.sampled import (
    track_units,
)
from layerscope._stats.schema import MOST_UNITS

_CACHE_LINE = 64
_RUNS_AHEAD = 16


def _summarize(
    page: int,
    index: int,
    step: int,
    series: int,
    call: int,
    address: int,
    code: int,
    stored: int,
    count: int,
    scale: float,
    units: int,
    unit_stride: int,
    streaks: int,
    with_pinned: bool,
) -> bool:
    """Summarise ``stored`` elements and ``count - stored`` zeros. Return whether all are finite."""
    header = pointer(page, np.int64)
    row = new_row(header, index, step, series, call)
    fill_row(header, row, address, code, stored, count, scale, with_pinned)
    # An empty call says nothing about its units, and a layout that does not fit cannot be read.
    if min(units, unit_stride) > 0 and 0 < stored == count and count % (units * unit_stride) == 0:
        row[at.UNITS] = min(units, MOST_UNITS)
        row[at.IDLE_UNITS], row[at.DEAD_UNITS] = track_units(
            address, code, count, int(row[at.ZEROS]), units, unit_stride, pointer(streaks, np.uint8)
        )
    return bool(row[at.NANS] + row[at.INFS] == 0)


def _repeat(page: int, index: int, step: int, series: int, call: int, original: int) -> None:
    """Copy the page's row number ``original`` into a new row with another step, series and call."""
    header = pointer(page, np.int64)
    source = pointer(header[at.ROWS] + 8 * at.ROW_FIELDS * original, np.float64)
    row = new_row(header, index, step, series, call)
    for field in range(at.CODE, at.HISTOGRAM_END):
        row[field] = source[field]
    start = int(source[at.HISTOGRAM_END - at.ROW_FIELDS]) if original else 0
    length = int(source[at.HISTOGRAM_END]) - start
    histograms = header[at.HISTOGRAMS]
    copy_bytes(histograms + start, histograms + int(row[at.HISTOGRAM_END]), length)
    row[at.HISTOGRAM_END] += length


@compiled
def _copy_update_sample(address: int, code: int, count: int, target: int) -> None:
    """Copy the elements through which a weight's update is measured to ``target``."""
    size = item_size(code)
    if count <= at.UPDATE_SAMPLE:
        copy_bytes(address, target, count * size)
        return
    runs, length = at.UPDATE_SAMPLE // at.UPDATE_RUN, at.UPDATE_RUN * size
    stretch = count // at.UPDATE_RUN / runs
    for run in range(runs):
        # The processor cannot guess where the next run lies, and would wait for each in turn.
        coming = address + scattered(min(run + _RUNS_AHEAD, runs - 1), stretch) * length
        for offset in range(0, length, _CACHE_LINE):
            prefetch(coming + offset)
        copy_bytes(address + scattered(run, stretch) * length, target + run * length, length)


def _remember(address: int, code: int, count: int, memory: int) -> None:
    """Save a weight's update sample in ``memory``, for `summarize_update` to measure from."""
    _copy_update_sample(address, code, count, memory)


def _summarize_update(
    page: int,
    index: int,
    step: int,
    series: int,
    call: int,
    address: int,
    code: int,
    count: int,
    memory: int,
) -> bool:
    """Summarise a weight's change since the sample in ``memory``, and refresh that sample."""
    header = pointer(page, np.int64)
    picks, scratch = min(count, at.UPDATE_SAMPLE), header[at.SCRATCH]
    spare = scratch + 8 * at.UPDATE_SAMPLE
    if code <= FLOAT32:
        change = pointer(scratch, np.float32)
        before = as_singles(memory, code, picks, change)
        for i in range(picks):
            change[i] = before[i]
        _copy_update_sample(address, code, count, memory)
        after = as_singles(memory, code, picks, pointer(spare, np.float32))
        for i in range(picks):
            change[i] = after[i] - change[i]
    else:
        wide_change = pointer(scratch, np.float64)
        wide_before = as_doubles(memory, code, picks, wide_change)
        for i in range(picks):
            wide_change[i] = wide_before[i]
        _copy_update_sample(address, code, count, memory)
        wide_after = as_doubles(memory, code, picks, pointer(spare, np.float64))
        for i in range(picks):
            wide_change[i] = wide_after[i] - wide_change[i]

    row = new_row(header, index, step, series, call)
    change_code = FLOAT32 if code <= FLOAT32 else FLOAT64
    fill_row(header, row, scratch, change_code, picks, picks, 1.0, False)
    row[at.CODE] = code
    scale_up(row, picks, count)
    return bool(row[at.NANS] + row[at.INFS] == 0)


_one_update = compiled(_summarize_update)


def _summarize_batch(
    page: int, index: int, step: int, call: int, jobs: int, length: int, scale: float, updates: bool
) -> bool:
    """Write one row for each of ``length`` jobs, from row ``index`` on.

    A job that is not an update, and names a baseline, also refreshes that baseline.
    """
    header, finite = pointer(page, np.int64), True
    for number in range(length):
        job = pointer(jobs + 8 * at.JOB_FIELDS * number, np.int64)
        series, address, code = job[at.JOB_SERIES], job[at.JOB_ADDRESS], job[at.JOB_CODE]
        count, memory, row = job[at.JOB_COUNT], job[at.JOB_MEMORY], index + number
        if updates:
            finite &= _one_update(page, row, step, series, call, address, code, count, memory)
            continue
        fields = new_row(header, row, step, series, call)
        fill_row(header, fields, address, code, count, count, scale, False)
        finite &= fields[at.NANS] + fields[at.INFS] == 0
        if memory:
            _copy_update_sample(address, code, count, memory)
    return finite


summarize_batch = entry_point(_summarize_batch, "b1(i8, i8, i8, i8, i8, i8, f8, b1)")
summarize = entry_point(_summarize, "b1(i8, i8, i8, i8, i8, i8, i8, i8, i8, f8, i8, i8, i8, b1)")
repeat = entry_point(_repeat, "void(i8, i8, i8, i8, i8, i8)")
remember = entry_point(_remember, "void(i8, i8, i8, i8)")
summarize_update = entry_point(_summarize_update, "b1(i8, i8, i8, i8, i8, i8, i8, i8, i8)")
