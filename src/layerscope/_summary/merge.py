"""Joins summaries of parts (calls, shards) into the summary of the whole."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from layerscope._summary import histogram

_ADDED = ("count", "zeros", "nans", "infs", "calls", "sample", "pinned")


def merge_rows(table: pa.Table, starts: NDArray[np.int64]) -> pa.Table:
    """Merge each stretch of rows that begins at one of ``starts`` into a single row.

    Columns that cannot be merged come from the stretch's first row that holds a NaN or an
    infinity, or else from its first row, so ``order`` keeps telling where trouble began.
    """
    group = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(table)))
    non_finite = table["nans"].to_numpy() + table["infs"].to_numpy()
    merged = table.take(np.lexsort((non_finite == 0, group))[starts])

    columns = {name: np.add.reduceat(table[name].to_numpy(), starts) for name in _ADDED}
    columns |= _merge_moments(table, table["count"].to_numpy() - non_finite, starts, group)
    columns["estimated"] = np.logical_or.reduceat(table["estimated"].to_numpy(), starts)
    for name in ("idle_units", "dead_units"):
        columns[name] = np.minimum.reduceat(table[name].to_numpy(), starts)
    cells = histogram.decode(table["histogram"])
    columns["histogram"] = histogram.encode(cells._replace(rows=group[cells.rows]), len(starts))

    for name, values in columns.items():
        field = table.schema.field(name)
        index = table.schema.get_field_index(name)
        merged = merged.set_column(index, field, pa.array(values).cast(field.type))
    return merged


def _merge_moments(
    table: pa.Table, finite: NDArray[np.int64], starts: NDArray[np.int64], group: NDArray[np.int64]
) -> dict[str, NDArray[np.float64]]:
    total = np.add.reduceat(finite, starts)
    share = finite / np.maximum(total, 1)[group]
    mean, std, abs_mean = (
        np.where(finite > 0, table[name].to_numpy(), 0.0) for name in ("mean", "std", "abs_mean")
    )
    whole_mean = np.add.reduceat(share * mean, starts)
    # hypot, since the squares of finite figures can overflow or underflow.
    spread = np.sqrt(share) * np.hypot(std, mean - whole_mean[group])
    undefined = np.where(total > 0, 0.0, np.nan)
    return {
        "mean": whole_mean + undefined,
        "std": np.hypot.reduceat(spread, starts) + undefined,
        "min": np.fmin.reduceat(table["min"].to_numpy(), starts),
        "max": np.fmax.reduceat(table["max"].to_numpy(), starts),
        "abs_mean": np.add.reduceat(share * abs_mean, starts) + undefined,
        "norm": np.hypot.reduceat(table["norm"].to_numpy(), starts),
    }
