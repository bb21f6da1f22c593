"""Decodes one row group of a segment."""

import pyarrow as pa
import pyarrow.parquet as pq

from layerscope._store import parquet
from layerscope._store.segments import Segment
from layerscope._store.selection import Bounds


def bounds_of(group: pq.RowGroupMetaData, segment: Segment) -> Bounds:
    bounds = {}
    for name in ("step", *parquet.SORT_LABELS[segment.table]):
        statistics = group.column(parquet.STORED[segment.table].get_field_index(name)).statistics
        if statistics is not None and statistics.has_min_max:
            bounds[name] = (statistics.min, statistics.max)
    return bounds


def read_group(
    reader: pq.ParquetFile, group: int, columns: list[str], length: int, threads: bool
) -> dict[str, pa.Array]:
    """Decode a row group's first ``length`` rows."""
    if not columns:
        return {}
    threads = threads and len(columns) > 3
    if length < reader.metadata.row_group(group).num_rows:
        table = pa.table(next(reader.iter_batches(length, [group], columns, threads), {}))
    else:
        table = reader.read_row_group(group, columns, use_threads=threads)
    # Checksums cover a page's values but not its header.
    if len(table) != length:
        raise ValueError("rows are missing")
    return {
        name: _trimmed(column.chunk(0) if column.num_chunks == 1 else column.combine_chunks())
        for name, column in zip(table.column_names, table.columns, strict=True)
    }


def _trimmed(column: pa.Array) -> pa.Array:
    """A decoded dictionary sits in a block of a megabyte, which even one row would keep alive."""
    if not isinstance(column, pa.DictionaryArray):
        return column
    labels = pa.concat_arrays([column.dictionary])
    return pa.DictionaryArray.from_arrays(column.indices, labels, safe=False)
