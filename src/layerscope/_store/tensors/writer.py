"""Writes snapshots: chunks first, then the index that makes them visible."""

import math
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerscope._errors import LayerscopeWarning, UsageError
from layerscope._store.folder import Folder
from layerscope._store.segments import Origin
from layerscope._store.tensors import cap, cap_note, codecs, index, layout
from layerscope._store.tensors.backend import open_for_writing
from layerscope._store.tensors.cap_verdicts import Verdicts
from layerscope._store.tensors.chunks import content_hash, flat_blocks
from layerscope._store.tensors.index import Entry
from layerscope._store.tensors.layout import Place, Shape, Stored
from layerscope._store.tensors.settings import SnapshotSettings

__all__ = ["Entry", "SnapshotWriter"]

# How far back an identical tensor is looked for, which bounds memory and the wait at a resume.
_REMEMBERED_TENSORS = 1 << 16
_RESUMED_INDEXES = 256


@dataclass
class _Array:
    path: str
    # Slots in its metadata, and slots handed out.
    capacity: int = 0
    used: int = 0


class SnapshotWriter:
    """For one thread at a time. It starts none, so it works at exit. Failures are OSError."""

    def __init__(
        self,
        folder: Folder,
        origin: Origin,
        settings: SnapshotSettings,
        start_step: int,
        on_progress: Callable[[], None],
        world_size: int = 1,
    ) -> None:
        self._folder = folder
        self._origin = origin
        self._settings = settings
        self._start_step = start_step
        self._world_size = world_size
        self._on_progress = on_progress
        self._backend = open_for_writing(folder, origin, settings, start_step, world_size)
        self._groups: set[str] = set()
        self._arrays: dict[tuple[str, str, int, str, Shape], _Array] = {}
        self._sequence = 0
        # By hash: what this writer has written or checked, and what earlier attempts left.
        self._known: OrderedDict[str, Stored] = OrderedDict()
        self._inherited: dict[str, Stored] = {}
        self._must_inherit = origin.attempt > 0
        self._ledger = None if settings.max_bytes is None else cap.Ledger(world_size)
        self._verdicts = Verdicts(folder, origin.attempt) if world_size > 1 else None
        # The cap must spare what a commit may yet refer to.
        self._uncommitted: weakref.WeakSet[Entry] = weakref.WeakSet()
        self._dropped: set[int] = set()
        self._warned = False

    def put(
        self,
        step: int,
        kind: str,
        name: str,
        call: int,
        array: NDArray[Any],
        place: Place | None = None,
    ) -> Entry:
        """Write a tensor's values, unless the store has them. Only ``commit`` shows them."""
        try:
            name.encode()
        except UnicodeEncodeError:
            raise UsageError(f"The name {name!r} is not valid Unicode text.") from None
        if self._must_inherit:
            self._inherit()
        array = np.asarray(array)
        digest = content_hash(array)
        stored = self._known.get(digest) or self._adopt(digest)
        if stored is None:
            stored = self._write(kind, name, call, array, digest)
            if self._ledger:
                self._ledger.unused.add(stored)
        self._known[digest] = stored
        self._known.move_to_end(digest)
        if len(self._known) > _REMEMBERED_TENSORS:
            self._known.popitem(last=False)
        entry = Entry(kind, name, call, stored, place or Place.whole(array.shape))
        self._uncommitted.add(entry)
        return entry

    def commit(self, step: int, entries: Sequence[Entry], tag: str | None = None) -> None:
        """Make these entries appear, together or not at all."""
        if not entries and (tag is None or self._origin.rank):
            return
        rows = list({(entry.kind, entry.name, entry.call): entry for entry in entries}.values())
        mark, data = index.encode(self._origin, self._sequence, step, rows, tag)
        self._sequence += 1
        if self._ledger:
            self._ledger.hold(rows)
        self._backend.publish(mark.name, data, step, tag)
        self._on_progress()
        self._uncommitted.difference_update(entries)
        if self._ledger and self._settings.max_bytes is not None:
            self._ledger.add(mark, len(data), rows, tag is not None)
            self._thin(self._ledger, self._settings.max_bytes)

    def flush(self) -> None:
        self._backend.flush()

    def close(self) -> None:
        try:
            if self._verdicts and self._ledger and self._settings.max_bytes is not None:
                self._thin(self._ledger, self._settings.max_bytes)
        finally:
            self._backend.close()

    def _write(self, kind: str, name: str, call: int, values: NDArray[Any], digest: str) -> Stored:
        store, dtype = self._settings.store, values.dtype.name
        compression, chunk_bytes = self._settings.for_kind(kind)
        chunk_shape = layout.choose_chunk_shape(values.shape, values.itemsize, chunk_bytes)
        series = (kind, name, call, dtype, values.shape)
        if (array := self._arrays.get(series)) is None:
            array = self._arrays[series] = self._new_array(kind, name)
        stored = Stored(
            array.path,
            array.used,
            dtype,
            values.shape,
            chunk_shape,
            compression.algorithm,
            digest,
            stored_bytes=0,
        )
        if array.used == array.capacity:
            capacity = max(2 * array.capacity, 1)
            attributes = {"kind": kind, "name": name, "call": call}
            metadata = layout.array_metadata(stored, capacity, compression, attributes, store)
            self._backend.write(f"{array.path}/zarr.json", metadata)
            array.capacity = capacity
        # Taken even if a write fails, since that write may still land later.
        array.used += 1
        size = 0
        for position, block in flat_blocks(values, chunk_shape):
            if missing := math.prod(chunk_shape) - len(block):
                block = np.concatenate([block, np.zeros(missing, block.dtype)])
            chunk = codecs.encode(block, compression)
            self._backend.write(layout.chunk_key(array.path, stored.slot, position, store), chunk)
            size += len(chunk)
            self._on_progress()
        return stored._replace(stored_bytes=size)

    def _new_array(self, kind: str, name: str) -> _Array:
        writer = self._origin.name
        # In Icechunk, two ranks that both made the root would be in conflict.
        makes_root = self._origin.rank == 0 or self._settings.store == "zarr"
        for group in [""] * makes_root + [f"{writer}/", f"{writer}/{kind}/"]:
            if group not in self._groups:
                self._backend.write(f"{group}zarr.json", layout.GROUP_METADATA)
                self._groups.add(group)
        return _Array(f"{writer}/{kind}/{layout.array_label(len(self._arrays), name)}")

    def _inherit(self) -> None:
        """Learn what earlier attempts stored: this rank, and its share of any that are gone."""
        marks = [
            mark
            for mark in map(index.parse_mark, self._backend.index_names())
            if mark
            and mark.origin.attempt < self._origin.attempt
            and mark.origin.rank % self._world_size == self._origin.rank
        ]
        marks.sort(key=lambda mark: (abs(mark.step - self._start_step), -mark.origin.attempt))
        ledger = self._ledger and cap.Ledger(self._world_size)
        for mark in marks if ledger else marks[:_RESUMED_INDEXES]:
            try:
                data = self._backend.read_index(mark.name)
                table = index.decode(mark, data)
            except (FileNotFoundError, ValueError):
                # The reader reports it. Here it only means that there is less to share.
                continue
            entries, own = index.entries_of(table), mark.origin.rank == self._origin.rank
            if ledger:
                ledger.hold(entries, own)
                ledger.add(mark, len(data) * own, entries, any(table["tag"].to_pylist()))
            # Never another rank's data: that rank may come back, and delete it under the cap.
            if own and len(self._inherited) < _REMEMBERED_TENSORS:
                for entry in entries:
                    self._inherited.setdefault(entry.stored.hash, entry.stored)
            self._on_progress()
        self._ledger, self._must_inherit = ledger, False

    def _adopt(self, digest: str) -> Stored | None:
        """Return an earlier attempt's copy, if it came through whatever ended that attempt."""
        if (stored := self._inherited.pop(digest, None)) is None:
            return None
        try:
            for key in stored.chunk_keys(self._settings.store):
                codecs.verified(self._backend.read(key))
                self._on_progress()
        except (OSError, ValueError):
            return None
        return stored

    def _condemned(self, ledger: cap.Ledger, max_bytes: int) -> Iterator[cap.Snapshot]:
        """Yield each snapshot to drop, which the caller releases before it takes the next."""
        if (verdicts := self._verdicts) is None:
            while ledger.size > max_bytes and (snapshot := ledger.next_to_drop()):
                yield snapshot
            return
        verdicts.catch_up()
        yield from ledger.among(verdicts.condemned)
        while ledger.size > max_bytes:
            spared = verdicts.last_shared_step(ledger.model_steps(), self._backend.index_names())
            if (snapshot := ledger.next_to_drop(spared)) is None:
                return
            verdicts.propose(snapshot.key)
            yield from ledger.among(verdicts.condemned)

    def _thin(self, ledger: cap.Ledger, max_bytes: int) -> None:
        # The note, the indexes, then the data: a kill anywhere leaves every index whole.
        for snapshot in self._condemned(ledger, max_bytes):
            self._dropped.add(snapshot.key.step)
            cap_note.write(self._folder, self._origin, max_bytes, self._dropped)
            # Last commit first, so that a kill here leaves what an earlier kill could have.
            for mark in sorted(snapshot.indexes, reverse=True):
                self._backend.retract(mark.name)
            ledger.release(snapshot)
        for stored in ledger.unused - {entry.stored for entry in self._uncommitted}:
            for copies in (self._known, self._inherited):
                if copies.get(stored.hash) == stored:
                    del copies[stored.hash]
            for key in stored.chunk_keys(self._settings.store):
                self._backend.delete(key)
                self._on_progress()
            ledger.unused.remove(stored)
        if ledger.size > max_bytes and not self._warned and not ledger.next_to_drop():
            self._warned = True
            warnings.warn(
                f"The snapshots take {ledger.size:,} bytes, over max_snapshot_bytes="
                f"{max_bytes:,}. Only the first, the latest and tagged ones are left, which are "
                "never dropped. Raise the cap, or snapshot fewer kinds.",
                LayerscopeWarning,
                stacklevel=2,
            )
