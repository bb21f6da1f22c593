"""The one reader of a run's snapshots, live or finished."""

import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from layerscope._errors import FormatError, LayerscopeWarning, NotRecordedError, StorageError
from layerscope._store.reader import RunReader
from layerscope._store.tensors import cap_note, codecs, index, layout
from layerscope._store.tensors.backend import ARRAYS, index_file, open_for_reading
from layerscope._store.tensors.chunks import content_hash
from layerscope._store.tensors.index import Mark
from layerscope._store.tensors.layout import Shape, Stored
from layerscope._store.tensors.slicing import Places, gather
from layerscope._summary.formats import numpy_dtype

# What a step starts from. A resume at that step does not make these untrue.
_STATE_KINDS = pa.array(["weight", "buffer", "optimizer_state"])
_KEY = ["step", "kind", "name", "call"]


class Found(NamedTuple):
    mark: Mark
    call: int
    stored: Stored


class SnapshotReader:
    """Each query sees every snapshot committed before it began. An index is read only once."""

    def __init__(self, run_reader: RunReader, version: str | None = None) -> None:
        self._run, self._version = run_reader, version
        self.path = run_reader.path
        self._store = run_reader.manifest["meta"].get("options", {}).get("store", "zarr")
        self._backend = open_for_reading(run_reader.folder, self._store, version)
        self._marks: dict[str, Mark | None] = {}
        self._tables: dict[Mark, pa.Table] = {}
        self.damaged: dict[Mark, str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return SnapshotReader, (self._run, self._version)

    def rows(self, step: int | None = None) -> pa.Table:
        """Return the index rows in force, by step: one for each tensor and call."""
        tables = [table for _, table in self._visible(step)]
        if not tables:
            return index.SCHEMA.empty_table()
        table = pa.concat_tables(tables)
        numbered = table.select(_KEY).append_column("row", pa.array(np.arange(len(table))))
        last = numbered.group_by(_KEY).aggregate([("row", "max")])["row_max"]
        return table.take(np.sort(last.to_numpy()))

    def find(self, kind: str, name: str, step: int | None = None) -> list[Found]:
        """Return every call of a tensor, by step."""
        visible = self._visible(step)
        if not visible:
            return []
        table = pa.concat_tables(table for _, table in visible)
        # A lone surrogate is in no stored name, and Arrow would refuse it.
        text = name.encode(errors="backslashreplace").decode()
        wanted = pc.and_(pc.equal(table["kind"], kind), pc.equal(table["name"], text))
        ends = np.cumsum([len(table) for _, table in visible])
        sources = np.searchsorted(ends, np.flatnonzero(wanted.to_numpy()), side="right")
        marks = [visible[source][0] for source in sources]
        found = {
            (mark.step, entry.call): Found(mark, entry.call, entry.stored)
            for mark, entry in zip(marks, index.entries_of(table.filter(wanted)), strict=True)
        }
        return list(found.values())

    def read(self, found: Found, places: Sequence[Places]) -> NDArray[Any]:
        """Return a tensor's values at every combination of places."""
        stored = found.stored
        values = gather(stored, places, partial(self._read_chunk, found))
        values = values.view(numpy_dtype(stored.dtype))
        whole = values.shape == stored.shape and all(isinstance(axis, range) for axis in places)
        # A chunk's checksum cannot tell that it is a sound chunk of another tensor.
        if whole and content_hash(values) != stored.hash:
            raise self._damage(
                found, f"{ARRAYS}/{stored.array}", f"slot {stored.slot} holds other values"
            )
        return values

    def dropped_steps(self) -> list[int]:
        steps: list[int] = (cap_note.read(self._run.folder) or {}).get("steps", [])
        return steps

    def _visible(self, step: int | None) -> list[tuple[Mark, pa.Table]]:
        """Return the indexes in view, by step. Within a step, a later one wins."""
        marks = [mark for mark in self._list() if step in (None, mark.step)]
        marks.sort(key=lambda m: (m.step, m.origin.attempt, -m.origin.rank, m.sequence))
        cutoff_of = self._run.attempts.cutoffs()
        visible = []
        for mark in marks:
            cutoff = cutoff_of(mark.origin.attempt)
            if cutoff is not None and (cutoff == 0 or mark.step > cutoff):
                continue
            if (table := self._table(mark)) is not None:
                if mark.step == cutoff:
                    table = table.filter(pc.is_in(table["kind"], _STATE_KINDS))
                visible.append((mark, table))
        return visible

    def _list(self) -> list[Mark]:
        try:
            names = self._backend.index_names()
        except OSError as error:
            raise StorageError(f"Cannot list the snapshots at {self.path}: {error}") from error
        known = self._marks
        self._marks = {name: known.get(name) or index.parse_mark(name) for name in names}
        for name in known.keys() - self._marks.keys():
            if gone := known[name]:
                self._tables.pop(gone, None)
        return [mark for mark in self._marks.values() if mark]

    def _table(self, mark: Mark) -> pa.Table | None:
        if (table := self._tables.get(mark)) is not None:
            return table
        file = index_file(mark.name)
        try:
            table = self._tables[mark] = index.decode(mark, self._backend.read_index(mark.name))
        except FileNotFoundError:
            # The cap dropped it after the listing.
            return None
        except OSError as error:
            raise StorageError(f"Cannot read {self.path}/{file}: {error}") from error
        except ValueError as error:
            self.damaged[mark] = self._run.damaged[file] = str(error)
            warnings.warn(
                f"Cannot read {self.path}/{file}: {error}. The other snapshots were read.",
                LayerscopeWarning,
                stacklevel=2,
            )
        return table

    def _read_chunk(self, found: Found, position: Shape) -> NDArray[Any]:
        stored, dtype = found.stored, layout.zarr_dtype(found.stored.dtype)
        key = layout.chunk_key(stored.array, stored.slot, position, self._store)
        file = f"{ARRAYS}/{key}"
        try:
            data = codecs.decode(self._backend.read(key), stored.compression)
        except FileNotFoundError:
            if found.mark not in self._list():
                raise NotRecordedError(
                    f"The snapshot of step {found.mark.step} has just been dropped, to keep the "
                    "run under max_snapshot_bytes."
                ) from None
            raise self._damage(found, file, "it is missing") from None
        except (ValueError, RuntimeError) as error:
            raise self._damage(found, file, str(error)) from None
        except OSError as error:
            raise StorageError(f"Cannot read {self.path}/{file}: {error}") from error
        if len(data) != math.prod(stored.chunk_shape) * dtype.itemsize:
            raise self._damage(found, file, "it has the wrong size")
        return np.frombuffer(data, dtype).reshape(stored.chunk_shape)

    def _damage(self, found: Found, file: str, reason: str) -> FormatError:
        self._run.damaged[file] = reason
        return FormatError(
            f"{self.path}/{file}, part of the snapshot of step {found.mark.step}, is damaged: "
            f"{reason}. Restore it from a copy, or read another step."
        )
