"""Writes a stream of Arrow tables as CSV, JSON Lines or Parquet, one table in memory at a time."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from layerscope._util import strict_json

# What a spreadsheet would take for a formula. Text that already looks escaped is escaped
# again, so that taking one apostrophe off always gives the original.
_FORMULA = r"^('*[=+\-@\t\r])"


def write(tables: Iterable[pa.Table], sink: BinaryIO, format: str) -> int:
    """Write the tables, of which there must be at least one, and return the number of rows."""
    rows = 0

    def prepared() -> Iterator[pa.Table]:
        nonlocal rows
        for table in tables:
            rows += len(table)
            yield _map_text(table, lambda column: column)

    _WRITERS[format](prepared(), sink)
    return rows


def _write_csv(tables: Iterator[pa.Table], sink: BinaryIO) -> None:
    for index, table in enumerate(tables):
        safe = _map_text(table, _escape_formulas).rename_columns(
            _escape_formulas(table.column_names).to_pylist()
        )
        # Through a buffer, so that a failed write raises Python's own error.
        buffer = pa.BufferOutputStream()
        pyarrow.csv.write_csv(safe, buffer, pyarrow.csv.WriteOptions(include_header=index == 0))
        sink.write(buffer.getvalue())


def _escape_formulas(text: pa.ChunkedArray | list[str]) -> pa.ChunkedArray:
    """Put an apostrophe before any text that a spreadsheet would run as a formula."""
    return pc.replace_substring_regex(text, _FORMULA, r"'\1")


def _write_jsonl(tables: Iterator[pa.Table], sink: BinaryIO) -> None:
    for table in filter(len, tables):
        pieces = []
        for index, name in enumerate(table.column_names):
            key = ("," if index else "{") + strict_json.dumps(name) + ":"
            pieces += [key, _json_values(table[name].combine_chunks()).fill_null("null")]
        lines = pc.binary_join_element_wise(*pieces, "}\n", "")
        sink.write("".join(lines.to_pylist()).encode())


def _json_values(column: pa.Array) -> pa.Array:
    """Return each value of a column as JSON text, without a Python call for each row."""
    if pa.types.is_integer(column.type) or pa.types.is_boolean(column.type):
        return column.cast(pa.string())
    if pa.types.is_floating(column.type):
        text = column.cast(pa.float64()).cast(pa.string())
        for spelling in ("nan", "inf", "-inf"):
            text = pc.if_else(pc.equal(text, spelling), strict_json.dumps(float(spelling)), text)
        return text
    labels = column.dictionary_encode()
    quoted = [strict_json.dumps(label) for label in labels.dictionary.to_pylist()]
    return pa.array(quoted, pa.string()).take(labels.indices)


def _write_parquet(tables: Iterator[pa.Table], sink: BinaryIO) -> None:
    first = next(tables)
    # Minima and maxima leave NaN out, and DuckDB then skips the rows that hold one.
    indexed = [field.name for field in first.schema if not pa.types.is_floating(field.type)]
    with pyarrow.parquet.ParquetWriter(
        sink, first.schema, compression="zstd", write_statistics=indexed
    ) as writer:
        for table in filter(len, itertools.chain([first], tables)):
            writer.write_table(table)


def _map_text(table: pa.Table, change: Callable[[pa.ChunkedArray], pa.ChunkedArray]) -> pa.Table:
    """Return the table with each text column cast to plain strings, and given to ``change``."""
    tests = (pa.types.is_dictionary, pa.types.is_string, pa.types.is_large_string)
    columns = [
        change(column.cast(pa.string())) if any(test(column.type) for test in tests) else column
        for column in table.columns
    ]
    return pa.table(columns, names=table.column_names)


_WRITERS = {"csv": _write_csv, "jsonl": _write_jsonl, "parquet": _write_parquet}
