"""A snapshot's index: the Parquet file that commits it, and says where each tensor is."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from layerscope._store.columns import to_arrow
from layerscope._store.segments import Origin
from layerscope._store.tensors.codecs import checksum
from layerscope._store.tensors.layout import Stored, writer_name

_SHAPE = pa.list_(pa.int64())
SCHEMA = pa.schema(
    {
        "step": pa.int64(),
        "kind": pa.string(),
        "name": pa.string(),
        "call": pa.int64(),
        "array": pa.string(),
        "slot": pa.int64(),
        "dtype": pa.string(),
        "shape": _SHAPE,
        "chunk_shape": _SHAPE,
        "compression": pa.string(),
        "hash": pa.string(),
        "stored_bytes": pa.int64(),
        "offset": _SHAPE,
        "full_shape": _SHAPE,
        "tag": pa.string(),
        "attempt": pa.int64(),
        "rank": pa.int64(),
        "sequence": pa.int64(),
    }
)
_NAME = re.compile(r"a(\d+)-r(\d+)-n(\d+)-s(\d+)-x([0-9a-f]{8})")


@dataclass(frozen=True, eq=False)
class Entry:
    """A tensor whose values are written, and that a commit will make visible."""

    kind: str
    name: str
    call: int
    stored: Stored


class Mark(NamedTuple):
    """What an index's name says."""

    origin: Origin
    sequence: int
    step: int
    # Of the whole file: Parquet's own checksums leave its headers and footer out.
    checksum: int

    @property
    def name(self) -> str:
        return f"{writer_name(self.origin)}-n{self.sequence:08d}-s{self.step}-x{self.checksum:08x}"


def parse_mark(name: str) -> Mark | None:
    if (match := _NAME.fullmatch(name)) is None:
        return None
    attempt, rank, sequence, step = map(int, match.groups()[:4])
    mark = Mark(Origin(attempt, rank), sequence, step, int(match[5], 16))
    return mark if mark.name == name else None


def encode(
    origin: Origin, sequence: int, step: int, entries: Sequence[Entry], tag: str | None
) -> tuple[Mark, bytes]:
    shared = {"step": step, "tag": tag or "", "sequence": sequence, **origin._asdict()}
    rows = [
        {"kind": entry.kind, "name": entry.name, "call": entry.call}
        | {"offset": (0,) * len(entry.stored.shape), "full_shape": entry.stored.shape}
        | entry.stored._asdict()
        | shared
        for entry in entries
    ]
    columns = [_column([row[field.name] for row in rows], field.type) for field in SCHEMA]
    sink = pa.BufferOutputStream()
    pq.write_table(
        pa.Table.from_arrays(columns, schema=SCHEMA),
        sink,
        compression="zstd",
        use_dictionary=False,
        write_statistics=["step"],
        store_schema=False,
    )
    data: bytes = sink.getvalue().to_pybytes()
    return Mark(origin, sequence, step, checksum(data)), data


def decode(mark: Mark, data: bytes) -> pa.Table:
    """Raises ValueError if the file is damaged."""
    if checksum(data) != mark.checksum:
        raise ValueError("its checksum does not match")
    return pq.ParquetFile(pa.BufferReader(data)).read(SCHEMA.names, use_threads=False)


def entries_of(table: pa.Table) -> list[Entry]:
    entries = []
    for row in table.select(["kind", "name", "call", *Stored._fields]).to_pylist():
        row["shape"], row["chunk_shape"] = tuple(row["shape"]), tuple(row["chunk_shape"])
        entries.append(Entry(row.pop("kind"), row.pop("name"), row.pop("call"), Stored(**row)))
    return entries


def _column(values: list[Any], kind: pa.DataType) -> pa.Array:
    """Like ``pa.array``, which would import pandas."""
    if kind == pa.int64():
        return to_arrow(np.array(values, np.int64))
    if kind == pa.string():
        values = [value.encode() for value in values]
    offsets = pa.py_buffer(np.cumsum([0, *map(len, values)], dtype=np.int32))
    if kind == pa.string():
        text = pa.py_buffer(b"".join(values))
        return pa.Array.from_buffers(kind, len(values), [None, offsets, text])
    items = _column(list(chain.from_iterable(values)), pa.int64())
    return pa.Array.from_buffers(kind, len(values), [None, offsets], children=[items])
