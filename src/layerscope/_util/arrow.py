"""Converts between Arrow and NumPy, and sorts rows by their labels, without importing pandas.

``pa.array`` and ``pa.scalar`` import pandas, which a training process should not have to wait for.
Nothing on the write path calls them, or passes Arrow a bare Python or NumPy value.

A *label* column is a dictionary-encoded string column, such as a table's ``kind`` and ``name``.
"""

from collections.abc import Sequence, Sized
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

_NUMBERS = {
    pa.int32(): np.int32,
    pa.int64(): np.int64,
    pa.float32(): np.float32,
    pa.float64(): np.float64,
}


def to_arrow(values: NDArray[Any], arrow_type: pa.DataType | None = None) -> pa.Array:
    """Return a NumPy vector as an Arrow array of the given type, or else of its own type."""
    if arrow_type is None:
        arrow_type, data = pa.from_numpy_dtype(values.dtype), np.ascontiguousarray(values)
    elif arrow_type == pa.bool_():
        data = np.packbits(values != 0, bitorder="little")
    else:
        data = np.ascontiguousarray(values, _NUMBERS[arrow_type])
    return pa.Array.from_buffers(arrow_type, len(values), [None, pa.py_buffer(data)])


def to_strings(texts: Sequence[str]) -> pa.Array:
    """Return texts as an Arrow string array. What is not valid Unicode is escaped."""
    encoded = [text.encode(errors="backslashreplace") for text in texts]
    buffers = [None, _offsets(encoded), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(texts), buffers)


def to_labels(texts: Sequence[str]) -> pa.DictionaryArray:
    """Return texts as a label column, which is a dictionary-encoded string array."""
    return to_strings(texts).dictionary_encode()


def to_integer_lists(lists: Sequence[Sequence[int]]) -> pa.Array:
    """Return sequences of integers, such as shapes, as an Arrow array of lists of int64."""
    items = to_arrow(np.array([item for row in lists for item in row], np.int64))
    buffers = [None, _offsets(lists)]
    return pa.Array.from_buffers(pa.list_(pa.int64()), len(lists), buffers, children=[items])


def _offsets(rows: Sequence[Sized]) -> pa.Buffer:
    return pa.py_buffer(np.cumsum([0, *map(len, rows)], dtype=np.int32))


def take(source: Any, rows: NDArray[np.integer[Any]]) -> Any:
    """Return the given rows of an Arrow table, batch or array."""
    return source.take(to_arrow(rows, pa.int64()))


def to_numpy(column: pa.Array) -> NDArray[Any]:
    """Return a NumPy view of an Arrow array of numbers that has no nulls.

    The buffer is read directly, since DLPack would warn where NumPy is older than 2.1.
    """
    if column.null_count:
        raise ValueError("a column of numbers has missing values")
    signed = "i" if pa.types.is_signed_integer(column.type) else "u"
    kind, size = "f" if pa.types.is_floating(column.type) else signed, column.type.bit_width // 8
    memory = column.buffers()[1] or b""
    return np.frombuffer(memory, f"{kind}{size}", len(column), column.offset * size)


def values_of(table: pa.Table, name: str) -> NDArray[Any]:
    """Return a table's column, which has no nulls, as one NumPy array. Booleans become uint8."""
    column = table[name].cast(pa.uint8()) if table[name].type == pa.bool_() else table[name]
    chunks = column.chunks or [pa.nulls(0, column.type)]
    return np.concatenate([to_numpy(chunk) for chunk in chunks])


def concatenate(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    """Join record batches into one. At least one of them must have rows."""
    if len(batches) == 1:
        return batches[0]
    columns = [
        pa.concat_arrays(chunks)
        for chunks in zip(*(batch.columns for batch in batches), strict=True)
    ]
    return pa.RecordBatch.from_arrays(columns, schema=batches[0].schema)


def tidy_labels(column: pa.DictionaryArray) -> pa.DictionaryArray:
    """Return a label column with its dictionary sorted and rid of unused values.

    The column's indices then sort in the same order as its strings.
    """
    if column.null_count or len(column) == 0:
        return column
    indices = to_numpy(column.indices)
    used = np.zeros(len(column.dictionary), np.bool_)
    used[indices] = True
    words = column.dictionary
    buffers = tuple(None if buffer is None else buffer.to_pybytes() for buffer in words.buffers())
    values, ranks = _sorted_dictionary(words.type, buffers, words.offset, used.tobytes())
    return pa.DictionaryArray.from_arrays(to_arrow(ranks[indices]), values, safe=False)


# Cached, since successive flushes mostly have the same labels.
@lru_cache(maxsize=16)
def _sorted_dictionary(
    type: pa.DataType, buffers: tuple[bytes | None, ...], offset: int, used: bytes
) -> tuple[pa.Array, NDArray[np.int32]]:
    """Return a dictionary's used values, sorted, and the new index of each old entry.

    The dictionary comes as bytes, so that the result can be cached.
    """
    memory = [None if buffer is None else pa.py_buffer(buffer) for buffer in buffers]
    words = pa.Array.from_buffers(type, len(used), memory, offset=offset)
    chosen = np.flatnonzero(np.frombuffer(used, np.bool_))
    present = take(words, chosen)
    values = pc.unique(present)
    values = values.take(pc.sort_indices(values))
    ranks = np.zeros(len(used), np.int32)
    ranks[chosen] = to_numpy(pc.index_in(present, value_set=values))
    return values, ranks


def run_starts(*keys: NDArray[Any]) -> NDArray[np.intp]:
    """Return the first row of each run of rows that agree in all the keys."""
    changes = reduce(np.logical_or, (key[1:] != key[:-1] for key in keys))
    return np.append(0, np.flatnonzero(changes) + 1)


def label_ranks(batch: pa.RecordBatch, labels: Sequence[str]) -> NDArray[np.int64]:
    """Return one integer for each row, which is equal for rows with equal ``labels``.

    If the columns have been through `tidy_labels`, the integers also sort as the labels do.
    """
    ranks = np.zeros(len(batch), np.int64)
    for label in labels:
        column = batch[label]
        ranks = ranks * len(column.dictionary) + to_numpy(column.indices)
    return ranks


def label_runs(
    batch: pa.RecordBatch, labels: Sequence[str], also: Sequence[str] = ()
) -> tuple[list[tuple[Any, ...]], NDArray[np.int64]]:
    """Return the labels and the length of each run of consecutive rows with equal ``labels``.

    Each tuple ends with the columns in ``also``, taken from the run's first row.
    """
    starts = np.flatnonzero(np.diff(label_ranks(batch, labels), prepend=-1))
    firsts = take(batch.select([*labels, *also]), starts)
    columns = (column.dictionary_decode().to_pylist() for column in firsts.columns)
    return list(zip(*columns, strict=True)), np.diff(starts, append=len(batch))


def sort_rows(batch: pa.RecordBatch, labels: Sequence[str]) -> pa.RecordBatch:
    """Return a batch sorted stably by ``labels`` and then by step, with its label columns tidied.

    With no ``labels``, the rows keep their order.
    """
    columns = [
        tidy_labels(column) if pa.types.is_dictionary(column.type) else column
        for column in batch.columns
    ]
    batch = pa.RecordBatch.from_arrays(columns, schema=batch.schema)
    if not labels:
        return batch
    ranks = label_ranks(batch, labels)
    # NumPy sorts 16-bit integers by radix, several times faster.
    narrow = ranks.astype(np.min_scalar_type(ranks.max()))
    return take(batch, np.lexsort((to_numpy(batch["step"]), narrow)))
