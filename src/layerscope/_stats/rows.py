"""Turns the kernel's raw rows into a table of summaries, and joins those of calls and shards."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from layerscope._stats import histogram
from layerscope._stats import layout as at
from layerscope._stats.dtypes import FLOAT32, NAMES
from layerscope._stats.schema import CALLS_PER_REPLICA, LAST_CALL, SUMMARY_SCHEMA
from layerscope._util.arrow import take, to_arrow, to_labels, values_of

_COPIED = {
    "step": at.STEP,
    "count": at.COUNT,
    "mean": at.MEAN,
    "std": at.STD,
    "min": at.MIN,
    "max": at.MAX,
    "abs_mean": at.ABS_MEAN,
    "norm": at.NORM,
    "zeros": at.ZEROS,
    "nans": at.NANS,
    "infs": at.INFS,
    "estimated": at.ESTIMATED,
    "sample": at.SAMPLE,
    "pinned": at.PINNED,
    "units": at.UNITS,
    "idle_units": at.IDLE_UNITS,
    "dead_units": at.DEAD_UNITS,
}
_REMEMBERED_STEPS = 64
_CALL_KINDS = ("input", "input_grad", "activation", "activation_grad")

Numbers = NDArray[np.int64]
Mask = NDArray[np.bool_]

_ADDED = ("count", "zeros", "nans", "infs", "calls", "sample", "pinned")


class Series(NamedTuple):
    """The identity of a row: one kind of one tensor, such as the gradient of ``fc.weight``.

    ``index`` is its position in the run's list of series, and is what the kernel writes into a row.
    """

    index: int  # type: ignore[assignment]
    kind: str
    name: str
    layer: str
    part: int = 0
    parts: int = 1
    is_validation: bool = False


class RawRows(NamedTuple):
    """Rows as the kernel wrote them: the numeric fields, and all the histograms' bytes end
    to end.
    """

    fields: NDArray[np.float64]
    histogram_sizes: NDArray[np.int64]
    histograms: NDArray[np.uint8]

    def where(self, kept: Mask) -> "RawRows":
        """Return the rows that a mask keeps."""
        if kept.all():
            return self
        sizes = self.histogram_sizes
        return RawRows(self.fields[kept], sizes[kept], self.histograms[np.repeat(kept, sizes)])


class RowTableBuilder:
    """Converts the kernel's raw rows into Arrow tables with the `SUMMARY_SCHEMA`.

    One builder serves a whole recording, because a step's rows may be split over several tables and
    are numbered across them.
    """

    def __init__(
        self,
        series: Sequence[Series],
        on_gap: Callable[[int, int, str, str], None] = lambda *_: None,
    ) -> None:
        self._series, self._on_gap = series, on_gap
        # The last step of the previous table, and the keys of its rows. It may not have ended.
        self._open_step, self._open_keys = -1, np.zeros(0, np.int64)
        self._labels: dict[str, pa.Array] = {}
        self._labelled = 0
        self._rows_in_step: dict[int, int] = {}
        self._of_validation: RowTableBuilder | None = None

    def tables(self, batches: Sequence[RawRows]) -> tuple[pa.Table, pa.Table | None]:
        """Return the table of the training's rows, and that of validation's if there are any."""
        is_validation = np.array([each.is_validation for each in list(self._series)], np.bool_)
        masks = [is_validation[batch.fields[:, at.SERIES].astype(np.int64)] for batch in batches]
        if not any(mask.any() for mask in masks):
            return self.table(batches), None
        # With a builder of their own, they take no place in the order of a step's rows.
        self._of_validation = self._of_validation or RowTableBuilder(self._series)
        pairs = list(zip(batches, masks, strict=True))
        return (
            self.table([batch.where(~mask) for batch, mask in pairs]),
            self._of_validation.table([batch.where(mask) for batch, mask in pairs]),
        )

    def table(self, batches: Sequence[RawRows]) -> pa.Table:
        """Return the table for these raw rows, with one row for each call of each tensor."""
        if not any(len(batch.fields) for batch in batches):
            return SUMMARY_SCHEMA.empty_table()
        # Transposing a page at a time keeps it in the cache.
        fields = np.empty((at.ROW_FIELDS, sum(len(batch.fields) for batch in batches)))
        np.concatenate([batch.fields.T for batch in batches], axis=1, out=fields)
        step, series, call, code = (
            fields[field].astype(np.int64) for field in (at.STEP, at.SERIES, at.CALL, at.CODE)
        )
        replica = np.maximum(call, 0) // CALLS_PER_REPLICA
        call -= replica * CALLS_PER_REPLICA
        _drop_noise(fields, code <= FLOAT32)
        columns = {name: fields[field] for name, field in _COPIED.items()}
        kept = self._withdraw(step, series, call) if call.min() < 0 else None
        columns["call"] = np.clip(call, 0, LAST_CALL)
        columns["order"] = self._orders(step)
        columns["calls"] = np.ones(len(step))

        arrays = {
            name: to_arrow(values, SUMMARY_SCHEMA.field(name).type)
            for name, values in columns.items()
        }
        arrays |= {name: take(labels, series) for name, labels in self._current_labels().items()}
        arrays["dtype"] = take(to_labels(NAMES), code)
        arrays["histogram"] = _histogram_column(batches)
        table = pa.table([arrays[name] for name in SUMMARY_SCHEMA.names], schema=SUMMARY_SCHEMA)
        kept = self._without_repeats(step, series, call, kept)
        if kept is not None:
            chosen = np.flatnonzero(kept)
            table, step, series, call = take(table, chosen), step[kept], series[kept], call[kept]
            replica = replica[kept]
        if replica.any():
            table, first = _join_replicas(table, _call_keys(step, series, call), replica)
            step, series, call = step[first], series[first], call[first]
        return _one_row_per_call(table, step, series, call) if len(table) else table

    def _withdraw(self, step: Numbers, series: Numbers, call: Numbers) -> Mask:
        """Drop the layer calls that were cancelled, and return a mask of the rows to keep.

        A row with a negative call number cancels that call of its layer, for example because no
        backward pass reached it. The remaining calls are renumbered in place in ``call``.
        """
        known = list(self._series)
        layer = np.unique([each.layer for each in known], return_inverse=True)[1][series]
        kept = call >= 0
        of_calls = np.flatnonzero(~kept | np.array([_is_of_call(each) for each in known])[series])
        # Each layer's rows of each step, in the order in which they were observed.
        ranked = of_calls[np.lexsort((layer[of_calls], step[of_calls]))]
        starts = np.flatnonzero(np.diff(layer[ranked]) | np.diff(step[ranked])) + 1
        for rows in np.split(ranked, starts):
            calls = call[rows]
            if calls.min() >= 0:
                continue
            # A withdrawal acts on the rows before it, so that a call's number can be used again.
            last = np.full(max(calls.max(), withdrawal_of(calls.min())) + 1, -1)
            np.maximum.at(last, withdrawal_of(calls[calls < 0]), rows[calls < 0])
            withdrawn = (calls >= 0) & (rows < last[np.maximum(calls, 0)])
            kept[rows[withdrawn]] = False
            rows = rows[kept[rows]]
            unused = np.setdiff1d(calls[withdrawn], call[rows])
            call[rows] -= np.searchsorted(unused, call[rows])
        return kept

    def _without_repeats(
        self, step: Numbers, series: Numbers, call: Numbers, kept: Mask | None
    ) -> Mask | None:
        """Update the mask ``kept`` to drop the calls that an earlier table already holds.

        That happens when a tensor is observed again after a flush in the middle of its step.
        """
        single = (call < LAST_CALL) if kept is None else (call < LAST_CALL) & kept
        keys = series * LAST_CALL + call
        continued = np.flatnonzero(single & (step == self._open_step))
        if len(continued) and len(repeated := continued[np.isin(keys[continued], self._open_keys)]):
            kept = np.ones(len(step), np.bool_) if kept is None else kept
            kept[repeated] = False
            reason = "a flush in the middle of the step had already written their first values"
            self._on_gap(self._open_step, self._open_step, "tensors that were seen again", reason)
        last = int(step[-1])
        earlier = self._open_keys if last == self._open_step else self._open_keys[:0]
        self._open_step = last
        self._open_keys = np.concatenate([earlier, keys[single & (step == last)]])
        return kept

    def _current_labels(self) -> dict[str, pa.Array]:
        if self._labelled != len(self._series):
            known = list(self._series)
            self._labels = {
                name: to_labels([getattr(series, name) for series in known])
                for name in ("kind", "name", "layer")
            }
            for name in ("part", "parts"):
                numbers = np.array([getattr(series, name) for series in known])
                self._labels[name] = to_arrow(numbers, pa.int32())
            self._labelled = len(known)
        return self._labels

    def _orders(self, step: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return each row's position among all the rows of its step."""
        starts = np.flatnonzero(np.diff(step, prepend=-1))
        lengths = np.diff(starts, append=len(step))
        earlier = []
        for number, length in zip(step[starts].tolist(), lengths.tolist(), strict=True):
            earlier.append(self._rows_in_step.pop(number, 0))
            self._rows_in_step[number] = earlier[-1] + length
        self._rows_in_step = dict(list(self._rows_in_step.items())[-_REMEMBERED_STEPS:])
        orders: NDArray[np.int64] = np.repeat(np.array(earlier) - starts, lengths)
        return orders + np.arange(len(step))


def withdrawal_of(call: Any) -> Any:
    """Return the negative call number that marks ``call`` as cancelled. It is its own inverse."""
    return -1 - call


def _is_of_call(series: Series) -> bool:
    """Tell whether a series describes a layer's inputs or outputs, or their gradients.

    A custom metric has the kind that it measures in its name.
    """
    return (series.name.split("/")[1] if series.kind == "custom" else series.kind) in _CALL_KINDS


def _drop_noise(fields: NDArray[np.float64], single: NDArray[np.bool_]) -> None:
    """Round the statistics that were summed in float32 to its 24 bits, in place.

    The further bits are noise, and would not compress.
    """
    # Beside a small spread, the mean's further bits are real, and merging rows needs them.
    plain_mean = single & (np.abs(fields[at.MEAN]) / 16 < fields[at.STD])
    for field in (at.MEAN, at.STD, at.ABS_MEAN, at.NORM):
        bits = fields[field].view(np.int64)
        chosen = plain_mean if field == at.MEAN else single
        np.copyto(bits, bits + (1 << 28) >> 29 << 29, where=chosen)


def _histogram_column(batches: Sequence[RawRows]) -> pa.Array:
    sizes = np.concatenate([[0], *(batch.histogram_sizes for batch in batches)])
    data = np.concatenate([batch.histograms for batch in batches])
    buffers = [None, pa.py_buffer(np.cumsum(sizes, dtype=np.int32)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.binary(), len(sizes) - 1, buffers)


def _call_keys(step: Numbers, series: Numbers, call: Numbers) -> Numbers:
    """Return a number for each row that sorts by step, series and call."""
    keys: Numbers = ((step - step.min()) * (series.max() + 1) + series) * (call.max() + 1) + call
    return keys


def _join_replicas(table: pa.Table, keys: Numbers, replica: Numbers) -> tuple[pa.Table, Numbers]:
    """Merge the latest rows of each call's replicas. Also return where each call's first row was.

    That first row gives the ``order``, since one replica may be many layers ahead of another.
    """
    ranked = np.lexsort((replica, keys))
    ranked = ranked[np.append((np.diff(keys[ranked]) | np.diff(replica[ranked])) != 0, True)]
    starts = np.flatnonzero(np.diff(keys[ranked], prepend=-1))
    first, merged = np.minimum.reduceat(ranked, starts), merge_rows(take(table, ranked), starts)
    for name in ("order", "calls"):
        index = table.schema.get_field_index(name)
        column = to_arrow(values_of(table, name)[first], table.schema.field(name).type)
        merged = merged.set_column(index, table.schema.field(name), column)
    return take(merged, np.argsort(first)), np.sort(first)


def _one_row_per_call(
    table: pa.Table, step: NDArray[np.int64], series: NDArray[np.int64], call: NDArray[np.int64]
) -> pa.Table:
    """Keep the last row of a call that was observed again, and merge the calls from LAST_CALL on.

    A second backward pass through the same graph observes its gradients again.
    """
    key = _call_keys(step, series, call)
    ranked = np.argsort(key, kind="stable")
    kept = ranked[np.append(np.diff(key[ranked]) != 0, True)]
    late = kept[call[kept] >= LAST_CALL]
    if len(kept) == len(table) and not len(late):
        return table
    table_of_early = take(table, np.sort(kept[call[kept] < LAST_CALL]))
    if not len(late):
        return table_of_early
    starts = np.flatnonzero(np.diff(key[late] - call[late], prepend=-1))
    return pa.concat_tables([table_of_early, merge_rows(take(table, late), starts)])


def merge_rows(table: pa.Table, starts: NDArray[np.int64]) -> pa.Table:
    """Merge each stretch of rows that begins at one of ``starts`` into a single row.

    Columns that cannot be merged come from the stretch's first row that holds a NaN or an
    infinity, or else from its first row, so ``order`` keeps telling where trouble began.
    """
    if not len(table):
        return table
    group = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(table)))
    non_finite = values_of(table, "nans") + values_of(table, "infs")
    merged = take(table, np.lexsort((non_finite == 0, group))[starts])

    columns = {
        name: np.add.reduceat(values_of(table, name), starts, dtype=np.int64) for name in _ADDED
    }
    columns["pinned"] = np.minimum(columns["pinned"], np.iinfo(np.int32).max)
    with np.errstate(over="ignore"):  # A norm can truly be past float64's range.
        columns |= merge_moments(table, values_of(table, "count") - non_finite, starts, group)
    columns["estimated"] = np.logical_or.reduceat(values_of(table, "estimated"), starts)
    for name in ("idle_units", "dead_units"):
        columns[name] = np.minimum.reduceat(values_of(table, name), starts)
    cells = histogram.decode(table["histogram"])
    columns["histogram"] = histogram.encode(cells._replace(rows=group[cells.rows]), len(starts))

    for name, values in columns.items():
        field = table.schema.field(name)
        index = table.schema.get_field_index(name)
        column = values if name == "histogram" else to_arrow(values, field.type)
        merged = merged.set_column(index, field, column)
    return merged


def merge_moments(
    table: pa.Table, finite: NDArray[np.int64], starts: NDArray[np.int64], group: NDArray[np.int64]
) -> dict[str, NDArray[np.float64]]:
    """Return the mean, deviation, extremes and norm of each group of rows, by column name.

    ``finite`` is each row's number of finite elements, ``starts`` is each group's first row, and
    ``group`` is each row's group.
    """
    total = np.add.reduceat(finite, starts)
    share = finite / np.maximum(total, 1)[group]
    mean, std, abs_mean = (
        np.where(finite > 0, values_of(table, name), 0.0) for name in ("mean", "std", "abs_mean")
    )
    low = np.fmin.reduceat(values_of(table, "min"), starts)
    high = np.fmax.reduceat(values_of(table, "max"), starts)
    # Without the clip, rounding would give a constant a spread.
    whole_mean = np.fmin(np.fmax(np.add.reduceat(share * mean, starts), low), high)
    # hypot, since the squares of finite figures can overflow or underflow. So can a difference.
    weight = np.sqrt(share)
    spread = np.hypot(weight * std, 2 * weight * (mean / 2 - whole_mean[group] / 2))
    undefined = np.where(total > 0, 0.0, np.nan)
    return {
        "mean": whole_mean + undefined,
        "std": np.hypot.reduceat(spread, starts) + undefined,
        "min": low,
        "max": high,
        "abs_mean": np.add.reduceat(share * abs_mean, starts) + undefined,
        "norm": np.hypot.reduceat(values_of(table, "norm"), starts),
    }
