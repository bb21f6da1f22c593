"""Writes a run: one segment for each flush, merged and thinned in the background."""

import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from layerscope._errors import StorageError
from layerscope._store import manifest, opening, parquet, planning
from layerscope._store.columns import concatenate, sort_rows, to_arrow, to_numpy
from layerscope._store.compaction import rewrite
from layerscope._store.folder import open_folder
from layerscope._store.jobs import ALONE, Job
from layerscope._store.planning import Written
from layerscope._store.reduction import digests
from layerscope._store.segments import Origin, Segment
from layerscope._store.tables import SCHEMAS, TableName

_RETRY_SECONDS = 5.0
# Space held back, so that a run on a full disk can still say what it lost.
_RESERVE = ".reserve"
_RESERVE_BYTES = 1 << 18


class RunWriter:
    """Creates or resumes a run, and appends to its tables.

    ``on_error`` hears of failures in compaction and in ``close``, possibly on another thread.
    """

    def __init__(
        self,
        path: str,
        *,
        meta: dict[str, Any],
        max_bytes: int,
        on_error: Callable[[Exception], None],
        job: Job = ALONE,
        storage_options: Mapping[str, Any] | None = None,
        resume: bool = False,
        start_step: int | None = None,
    ) -> None:
        self.folder = open_folder(path, storage_options)
        self.path = self.folder.path
        self._claim, attempt, self.start_step, self.meta, created = opening.begin(
            self.folder, meta, resume, start_step, job
        )
        self._claim.keep(attempt, on_error)
        self.origin = Origin(attempt, job.rank)
        self.world_size = job.size
        # Every run has a rank that leads, even one that rank 0 does not write to.
        self.leads = created or job.rank == 0
        self.resumed = attempt > 0
        if not self.folder.remote and self.leads:
            with suppress(OSError):
                self.folder.write(_RESERVE, os.urandom(_RESERVE_BYTES))
        self._run_bytes, self._max_bytes = max_bytes, max_bytes // job.size
        self._is_over_cap = False
        self._on_error = on_error
        self._process = os.getpid()
        self._flushes = dict.fromkeys(SCHEMAS, 0)
        # `append` only adds at the end, and compaction only replaces earlier items.
        self._files: dict[TableName, list[Written]] = {table: [] for table in SCHEMAS}
        self._replaced: list[Segment] = []
        # Earlier attempts' statistics count against the cap. Their rows are counted only then.
        self._earlier_sizes: dict[Segment, int] = {}
        self._adopted: list[Written] = []
        if self.resumed:
            self._attempt(self._find_earlier_files)
        # Failed writes, which an object store may have carried out all the same.
        self._doubtful: set[Segment] = set()
        self._thin_above = self._max_bytes
        self._digested: set[Segment] = set()
        self._appending = threading.Lock()
        self._appended = threading.Event()
        self._closing = threading.Event()
        self._thread = threading.Thread(
            target=self._compact_until_closed, name="layerscope-compaction", daemon=True
        )
        self._thread.start()

    def append(self, table: TableName, rows: pa.Table) -> None:
        """Write rows as one segment. After an OSError, the run is as it was."""
        if len(rows) == 0:
            return
        with self._appending:
            if self._closing.is_set():
                raise StorageError(f"The run at {self.path} is closed.")
            flush = self._flushes[table]
            batch = self._complete(table, rows, flush)
            steps = to_numpy(batch["step"])
            segment = Segment(table, self.origin, flush, flush, int(steps.min()), int(steps.max()))
            for stray in [other for other in self._doubtful if other.table == table]:
                self.folder.delete(stray.name)
                self._doubtful.remove(stray)
            self._doubtful.add(segment)
            with self.folder.create(segment.name) as sink:
                with parquet.open_writer(sink, table) as writer:
                    writer.write_batch(batch, parquet.ROW_GROUP_ROWS)
                size = sink.tell()
            self._doubtful.remove(segment)
            self._flushes[table] += 1
            files = self._files[table]
            files.append(Written(segment, len(batch), size))
            files[-1].held = batch if len(batch) <= planning.MOST_HELD_ROWS else None
            for file in files[-2 * planning.FAN_IN : 1 - 2 * planning.FAN_IN]:
                file.held = None
        self._appended.set()

    def release_reserve(self) -> None:
        if not self.folder.remote:
            self._attempt(lambda: self.folder.delete(_RESERVE))

    def close(self, status: str = "finished") -> None:
        """Compact what is left and record the status. Starts no thread, so it works at exit."""
        if os.getpid() != self._process:
            return
        with self._appending:
            if self._closing.is_set():
                return
            self._closing.set()
        self._appended.set()
        try:
            self._finish(status)
        finally:
            self._claim.release()

    def _find_earlier_files(self) -> None:
        self._earlier_sizes, self._replaced = opening.earlier_files(self.folder, self.origin)

    def _finish(self, status: str) -> None:
        self._thread.join()
        self.release_reserve()
        # Before merging too, while recent steps are apart and can be spared.
        self._attempt(self._apply_cap)
        self._attempt(self._merge_tails)
        self._attempt(self._apply_cap)
        self._attempt(self._write_digests)
        flushes: dict[str, int] = dict(self._flushes.items())
        self._attempt(lambda: manifest.write_status(self.folder, self.origin, status, flushes))

    def _complete(self, table: TableName, rows: pa.Table, flush: int) -> pa.RecordBatch:
        """Return the rows as they are stored."""
        schema = SCHEMAS[table]
        if not rows.schema.equals(schema):
            rows = rows.select(schema.names).cast(schema)
        batch = sort_rows(concatenate(rows.to_batches()), parquet.SORT_LABELS[table])
        added = [to_arrow(np.full(len(rows), value, np.int32)) for value in (*self.origin, flush)]
        return pa.RecordBatch.from_arrays([*batch.columns, *added], schema=parquet.STORED[table])

    def _compact_until_closed(self) -> None:
        while self._appended.wait():
            self._appended.clear()
            if self._closing.is_set():
                return
            if not self._attempt(self._compact):
                self._closing.wait(_RETRY_SECONDS)
                self._appended.set()

    def _attempt(self, work: Callable[[], None]) -> bool:
        try:
            work()
        except (OSError, MemoryError, pa.ArrowException) as error:
            self._on_error(error)
            return False
        return True

    def _compact(self) -> None:
        self._delete_replaced()
        if self._stats_bytes() > self._thin_above:
            self._apply_cap()
        for files in self._files.values():
            if (group := planning.next_merge(files[:])) and not self._closing.is_set():
                self._replace(group)
                self._appended.set()
        self._write_digests()

    def _write_digests(self) -> None:
        if self.world_size > 1:
            return  # One rank's rows cannot stand for the merged ones.
        for segment in sorted(planning.worth_digests(self._files["stats"][:]) - self._digested):
            digests.write(self.folder, segment)
            self._digested.add(segment)

    def _merge_tails(self) -> None:
        self._delete_replaced()
        for files in self._files.values():
            while group := planning.closing_merge(files):
                self._replace(group)

    def _stats_bytes(self) -> int:
        known = sum(file.size for file in self._adopted + self._files["stats"])
        return known + sum(self._earlier_sizes.values())

    def _apply_cap(self) -> None:
        if self.world_size > 1 and self._stats_bytes() > self._max_bytes:
            # Ranks that do not record need no share.
            sharing = [o for o in manifest.joined(self.folder) if o.attempt == self.origin.attempt]
            self._max_bytes = self._run_bytes // max(len(sharing), 1)
            self._thin_above = max(self._thin_above, self._max_bytes)
        while (size := self._stats_bytes()) > self._max_bytes:
            for segment, stored in list(self._earlier_sizes.items()):
                self._adopted.append(opening.adopt(self.folder, segment, stored))
                del self._earlier_sizes[segment]
            plan = planning.thinning(self._adopted + self._files["stats"], self._max_bytes)
            for group, stride in plan:
                self._replace(group, stride)
            if not plan:
                self._report_over_cap(size)
                return

    def _report_over_cap(self, size: int) -> None:
        first_time, self._is_over_cap = not self._is_over_cap, True
        # Trying again at every flush would rewrite the same rows for nothing.
        self._thin_above = size + size // 4
        if first_time:
            share = "this rank's share of " * (self.world_size > 1)
            self._on_error(
                StorageError(
                    f"The statistics take {size:,} bytes, over {share}max_bytes="
                    f"{self._run_bytes:,}, and only extremes and non-finite rows are left, which "
                    "are never dropped. Raise max_bytes, or record fewer layers."
                )
            )

    def _replace(self, group: list[Written], stride: int = 1) -> None:
        try:
            successor = rewrite(self.folder, group, stride)
        finally:
            pa.default_memory_pool().release_unused()
        own = successor.segment.origin == self.origin
        files = self._files[successor.segment.table] if own else self._adopted
        start = files.index(group[0])
        files[start : start + len(group)] = [successor]
        self._replaced += [file.segment for file in group]
        self._delete_replaced()
        if stride > 1:
            digests.delete(self.folder, [file.segment for file in group])

    def _delete_replaced(self) -> None:
        while self._replaced:
            self.folder.delete(self._replaced[-1].name)
            self._replaced.pop()
