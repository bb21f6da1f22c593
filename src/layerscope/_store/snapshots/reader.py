"""`SnapshotReader`, the one reader of a run's snapshots, for live and finished runs."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from layerscope._errors import FormatError, LayerscopeWarning, NotRecordedError, StorageError
from layerscope._stats.dtypes import numpy_dtype
from layerscope._store.manifest import store_of
from layerscope._store.reader import RunReader
from layerscope._store.snapshots import assembly, index, size_cap, zarr_format
from layerscope._store.snapshots.assembly import IncompleteTensor, Row, StoredPiece, WholeTensor
from layerscope._store.snapshots.backend import ARRAYS, ReadableBackend, index_file
from layerscope._store.snapshots.index import IndexEntry, IndexName
from layerscope._store.snapshots.slicing import Places, gather, within
from layerscope._store.snapshots.stores import open_for_reading
from layerscope._store.snapshots.zarr_format import Shape, ShardPlacement, content_hash

# The state that a step starts from, which stays visible when a resume repeats that step.
_STATE_KINDS = pa.array(["weight", "buffer", "optimizer_state"])
_KEY = ["step", "kind", "name", "call"]


class _Assembled(NamedTuple):
    """The tensors of one step, after the ranks' pieces have been put together."""

    # Each index, and how many of its rows were in view.
    sources: list[tuple[IndexName, int]]
    whole: pa.Table
    unfinished: list[IncompleteTensor]


class SnapshotReader:
    """Lists the tensors in a run's snapshots, and reads their values.

    Each query sees every snapshot that was published before the query began. Each index is read
    once and cached. Values are checked against their checksums and, when read whole, their hash.
    """

    def __init__(self, run_reader: RunReader, version: str | None = None) -> None:
        self._run, self._version = run_reader, version
        self.path = run_reader.path
        self._marks: dict[str, IndexName | None] = {}
        self._tables: dict[IndexName, pa.Table] = {}
        self._assembled: dict[int, _Assembled] = {}
        self.damaged: dict[IndexName, str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return SnapshotReader, (self._run, self._version)

    @cached_property
    def _store(self) -> str:
        return store_of(self._run.manifest)

    @cached_property
    def _backend(self) -> ReadableBackend:
        """The backend, opened at the first query, since a Dask scheduler also unpickles readers."""
        return open_for_reading(self._run.folder, self._store, self._version)

    @property
    def rank(self) -> int | None:
        """The rank whose own pieces are shown in place of whole tensors, if any."""
        return self._run.rank

    def rows(self, step: int | None = None) -> pa.Table:
        """Return an index row for each whole tensor and call, of one step or of all, by step."""
        return self.whole_and_incomplete(step)[0]

    def whole_and_incomplete(
        self, step: int | None = None
    ) -> tuple[pa.Table, list[IncompleteTensor]]:
        """Return `rows`, and the tensors that cannot be joined, from one listing of the run."""
        groups = groupby(self._visible(step), lambda item: item[0].step)
        steps = [self._assemble(number, list(visible)) for number, visible in groups]
        if not steps:
            return index.SCHEMA.empty_table(), []
        table = pa.concat_tables(done.whole for done in steps)
        numbered = table.select(_KEY).append_column("row", pa.array(np.arange(len(table))))
        last = numbered.group_by(_KEY).aggregate([("row", "max")])["row_max"]
        lacking = [item for done in steps for item in done.unfinished]
        return table.take(np.sort(last.to_numpy())), lacking

    def find(self, kind: str, name: str, step: int | None = None) -> list[WholeTensor]:
        """Return every whole call of a tensor, at one step or at all, ordered by step."""
        tensors = assembly.assemble_all(self._in_view(self._named(kind, name, step))).values()
        return [item for item in tensors if isinstance(item, WholeTensor)]

    def unfinished(self, kind: str, name: str) -> list[IncompleteTensor]:
        """Return the calls of a tensor that have stored pieces, but that `find` leaves out."""
        rows = self._named(kind, name, None)
        shown = assembly.assemble_all(self._in_view(rows))
        reason = f"rank {self.rank} stored no piece of it. Of equal shards, only one is stored"
        return [
            item
            for key in assembly.assemble_all(rows)
            if isinstance(item := shown.get(key, IncompleteTensor(*key, reason)), IncompleteTensor)
        ]

    def read(self, found: WholeTensor, places: Sequence[Places]) -> NDArray[Any]:
        """Return a tensor's values at every combination of the positions in ``places``."""
        stored = found.stored
        if found.rivals:
            warnings.warn(
                f"Ranks {found.mark.origin.rank} and {found.rivals[0]} saved different values "
                f"under one name at step {found.mark.step}. These are the former's; open the run "
                f"with rank={found.rivals[0]} for the latter's.",
                LayerscopeWarning,
                stacklevel=2,
            )
        if stored.array:
            return self._read_piece(StoredPiece(found.mark, (), stored), places)
        values = np.empty([len(axis) for axis in places], numpy_dtype(stored.dtype))
        for piece in found.pieces:
            # A piece with no axes is one element of the vector that the ranks' scalars make up.
            spans = list(map(within, places, piece.offset, piece.stored.shape or (1,)))
            if all(len(own) for own, _ in spans):
                wanted = [own for own, _ in spans][: len(piece.stored.shape)]
                values[tuple(target for _, target in spans)] = self._read_piece(piece, wanted)
        return values

    def refuse_lost(self, step: int | None) -> None:
        """Raise FormatError if a snapshot that may be this step's, or with None any, was lost."""
        for loss in self._run.lost_snapshots():
            if step is None or loss.first_step <= step <= loss.last_step:
                raise FormatError(loss.explain(self.path))

    def dropped_steps(self) -> list[int]:
        """Return the steps whose snapshots the size cap has dropped."""
        steps: list[int] = (size_cap.read_drop_notes(self._run.folder) or {}).get("steps", [])
        return steps

    def _assemble(self, step: int, visible: list[tuple[IndexName, pa.Table]]) -> _Assembled:
        """Put one step's tensors together from its indexes, and cache them until those change."""
        sources = [(mark, len(table)) for mark, table in visible]
        if not any(mark.origin.rank or _has_pieces(table) for mark, table in visible):
            return _Assembled(sources, pa.concat_tables(table for _, table in visible), [])
        if step not in self._assembled or self._assembled[step].sources != sources:
            rows = [(mark, entry) for mark, table in visible for entry in index.entries_of(table)]
            tags = {mark: table["tag"][0].as_py() for mark, table in visible if len(table)}
            whole, unfinished = [], []
            for key, item in assembly.assemble_all(self._in_view(rows)).items():
                if isinstance(item, WholeTensor):
                    entry = IndexEntry(
                        *key[1:], item.stored, ShardPlacement.whole(item.stored.shape)
                    )
                    whole.append((item.mark, entry, tags[item.mark]))
                else:
                    unfinished.append(item)
            self._assembled[step] = _Assembled(sources, index.table_of(whole), unfinished)
        return self._assembled[step]

    def _named(self, kind: str, name: str, step: int | None) -> list[Row]:
        """Return the visible index rows of one kind and name."""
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
        return list(zip(marks, index.entries_of(table.filter(wanted)), strict=True))

    def _in_view(self, rows: list[Row]) -> list[Row]:
        """Return index rows as the chosen rank sees them, or unchanged if no rank was chosen.

        A rank sees its own pieces as whole tensors, and the one stored copy of what all ranks hold.
        """
        if self.rank is None:
            return rows
        own = [
            (mark, replace(entry, place=ShardPlacement.whole(entry.stored.shape)))
            for mark, entry in rows
            if mark.origin.rank == self.rank
        ]
        held = set(map(_identity, own))
        replicas = (row for row in rows if row[1].is_whole and row[1].kind != "custom")
        return own + [row for row in replicas if _identity(row) not in held]

    def _read_piece(self, piece: StoredPiece, places: Sequence[Places]) -> NDArray[Any]:
        stored = piece.stored
        values = gather(stored, places, partial(self._read_chunk, piece))
        values = values.view(numpy_dtype(stored.dtype))
        whole = values.shape == stored.shape and all(isinstance(axis, range) for axis in places)
        # A checksum would not notice an intact chunk that belongs to another tensor.
        if whole and content_hash(values) != stored.hash:
            raise self._damage(
                piece, f"{ARRAYS}/{stored.array}", f"slot {stored.slot} holds other values"
            )
        return values

    def _visible(self, step: int | None) -> list[tuple[IndexName, pa.Table]]:
        """Return the name and table of each index in view, by step. In a step, a later one wins."""
        if step is None:
            self._run.lost_snapshots()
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

    def _list(self) -> list[IndexName]:
        """List the indexes, and drop the cached tables of those that are gone."""
        backend = self._backend
        try:
            names = backend.index_names()
        except OSError as error:
            raise StorageError(f"Cannot list the snapshots at {self.path}: {error}") from error
        known = self._marks
        self._marks = {name: known.get(name) or index.parse_index_name(name) for name in names}
        for name in known.keys() - self._marks.keys():
            if gone := known[name]:
                self._tables.pop(gone, None)
                self._assembled.pop(gone.step, None)
        return [mark for mark in self._marks.values() if mark]

    def _table(self, mark: IndexName) -> pa.Table | None:
        """Return an index's table, or None if the file is gone or damaged."""
        if (table := self._tables.get(mark)) is not None:
            return table
        file = index_file(mark.name)
        try:
            table = self._tables[mark] = index.decode(mark, self._backend.read_index(mark.name))
        except FileNotFoundError:
            # The cap dropped it after the listing, unless a commit names it.
            if self._store == "icechunk":
                self.damaged[mark] = "it is missing"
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

    def _read_chunk(self, piece: StoredPiece, position: Shape) -> NDArray[Any]:
        stored, dtype = piece.stored, zarr_format.zarr_dtype(piece.stored.dtype)
        key = zarr_format.chunk_key(stored.array, stored.slot, position, self._store)
        file, backend = f"{ARRAYS}/{key}", self._backend
        try:
            data = zarr_format.decode_chunk(backend.read(key), stored.compression)
        except FileNotFoundError:
            if piece.mark not in self._list():
                raise NotRecordedError(
                    f"The snapshot of step {piece.mark.step} has just been dropped, to keep the "
                    "run under max_snapshot_bytes."
                ) from None
            raise self._damage(piece, file, "it is missing") from None
        except (ValueError, RuntimeError) as error:
            raise self._damage(piece, file, str(error)) from None
        except OSError as error:
            raise StorageError(f"Cannot read {self.path}/{file}: {error}") from error
        if len(data) != math.prod(stored.chunk_shape) * dtype.itemsize:
            raise self._damage(piece, file, "it has the wrong size")
        return np.frombuffer(data, dtype).reshape(stored.chunk_shape)

    def _damage(self, piece: StoredPiece, file: str, reason: str) -> FormatError:
        """Note a damaged file in the run's reader, and return the error to raise."""
        self._run.damaged[file] = reason
        return FormatError(
            f"{self.path}/{file}, part of the snapshot of step {piece.mark.step}, is damaged: "
            f"{reason}. Restore it from a copy, or read another step."
        )


def _has_pieces(table: pa.Table) -> bool:
    """Tell whether any row of an index is only a piece of a tensor."""
    return len(table) > 0 and (
        pc.max(table["parts"]).as_py() > 1 or not table["shape"].equals(table["full_shape"])
    )


def _identity(row: Row) -> tuple[object, ...]:
    mark, entry = row
    return mark.origin.attempt, mark.step, entry.kind, entry.name, entry.call
