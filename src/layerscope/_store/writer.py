"""`RunWriter`, which writes a run's tables: one segment for each flush, and a status at the end."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import pyarrow as pa

from layerscope._errors import StorageError
from layerscope._store import hparams, manifest, opening
from layerscope._store.checked_folder import CheckedFolder, WriterContext
from layerscope._store.filesystem.folder import open_folder
from layerscope._store.filesystem.reserve import DiskReserve
from layerscope._store.manifest import ALONE, Job
from layerscope._store.notices import GrowthMonitor
from layerscope._store.outbox.delivery import DELETE, WRITE
from layerscope._store.outbox.outbox import (
    TABLES,
    TENSORS,
    DirectOutbox,
    OutboxFolder,
    SpillingOutbox,
)
from layerscope._store.outbox.sending import send_to
from layerscope._store.outbox.spill import Operation
from layerscope._store.outbox.timeout_thread import TimeoutThread
from layerscope._store.tables import compaction_plan, parquet
from layerscope._store.tables.compaction_plan import SegmentFile
from layerscope._store.tables.compactor import Compactor, DigestWriter
from layerscope._store.tables.parquet import SCHEMAS, TableName
from layerscope._store.tables.segments import Origin, Segment
from layerscope._util.arrow import concatenate, sort_rows, to_arrow, to_numpy

# A file that holds disk space back. If another program fills the disk, deleting it makes room to
# record what was lost.
_PLACEHOLDER = ".reserve"
_PLACEHOLDER_BYTES = 1 << 18
# For each further rank, how long a check of the run's identity stands. That keeps a job of any
# size to about 200 checks a second.
_TRUSTED_SECONDS = 0.005
_BRIEF_SECONDS = 2.0


class RunWriter:
    """Creates or resumes a run, and appends rows to its tables.

    Args:
        path: The run's folder or URL.
        meta: What to store about the recording in the attempt's file.
        max_bytes: The cap on the statistics' size, or None.
        on_error: Called with each `Notice`, and with each failure that reaches no caller, possibly
            on another thread.
        job: This process's place in a distributed job.
        storage_options: The options and keys of an object store.
        resume: Whether to continue a run that is already there, as a new attempt.
        start_step: The attempt's first step. By default, the one after the last that is stored.
        spills: Whether what the store does not take at once waits on the local disk. If not, a
            write waits for the store, and its failure is raised.
        write_digest: Writes the digest of a large statistics segment. With None, the run gets no
            digests, and only reads more slowly.
    """

    def __init__(
        self,
        path: str,
        *,
        meta: dict[str, Any],
        max_bytes: int | None,
        on_error: Callable[[Exception], None],
        job: Job = ALONE,
        storage_options: Mapping[str, Any] | None = None,
        resume: bool = False,
        start_step: int | None = None,
        spills: bool = False,
        write_digest: DigestWriter | None = None,
    ) -> None:
        self._store = store = CheckedFolder(open_folder(path, storage_options), on_error)
        if resume:
            send_to(path, storage_options, on_error)
        self._claim, attempt, self.start_step, self.meta, created = opening.begin_attempt(
            store, meta, resume, start_step, job
        )
        with ExitStack() as on_failure:
            on_failure.callback(self._claim.release)
            identity = manifest.identity_of(store, attempt)
            store.bind(attempt, identity or "", _TRUSTED_SECONDS * (job.size - 1))
            on_failure.pop_all()
        self._claim.start_heartbeat(attempt, on_error)
        self.origin = origin = Origin(attempt, job.rank)
        self.world_size = job.size
        # A leader does the work that one rank does for all. Rank 0 may not be recording, so the
        # rank that created the attempt is a leader too.
        self.is_leader = created or job.rank == 0
        self.reserve, self.growth = DiskReserve(), GrowthMonitor(on_error)
        # The step of each snapshot index, by its sequence number. None if it was not written.
        self.snapshot_steps: list[int | None] = []
        if not store.remote and self.is_leader:
            with suppress(OSError):
                self.reserve.check(store.path, _PLACEHOLDER_BYTES)
                store.write(_PLACEHOLDER, os.urandom(_PLACEHOLDER_BYTES))
        kind = SpillingOutbox if spills else DirectOutbox
        self.outbox = kind(WriterContext(store, origin, job.size, self.reserve, on_error))
        self.folder = OutboxFolder(self.outbox)
        self._compactor = Compactor(
            self.outbox, max_bytes, self.growth, is_leader=self.is_leader, write_digest=write_digest
        )
        self._releaser = TimeoutThread("layerscope-release")
        self._on_error = on_error
        self._process = os.getpid()
        self._flushes = dict.fromkeys(SCHEMAS, 0)
        # Failed writes, which an object store may have carried out all the same.
        self._maybe_written: set[Segment] = set()
        self._tracks_failed_writes = store.remote and not spills
        self._appending = threading.Lock()
        self._is_closed = False

    @property
    def path(self) -> str:
        """The run's path, which changes if its folder is moved."""
        return self._store.path

    @property
    def active_at(self) -> float:
        """When a call to this writer last made progress, on the monotonic clock."""
        return max(self.outbox.active_at, self._compactor.active_at)

    def append(self, table: TableName, rows: pa.Table, *, essential: bool = False) -> None:
        """Write rows to a table as one segment. If this raises an OSError, the run is unchanged.

        ``essential`` rows are written even if they use up the disk's reserve.
        """
        if len(rows) == 0:
            return
        with self._appending:
            if self._is_closed:
                raise StorageError(f"The run at {self.path} is closed.")
            flush = self._flushes[table]
            batch = self._complete(table, rows, flush)
            steps = to_numpy(batch["step"])
            segment = Segment(table, self.origin, flush, flush, int(steps.min()), int(steps.max()))
            sink = pa.BufferOutputStream()
            with parquet.open_writer(sink, table) as writer:
                writer.write_batch(batch, parquet.ROW_GROUP_ROWS)
            self._put(segment, data := sink.getvalue().to_pybytes(), essential)
            self._flushes[table] += 1
            held = batch if len(batch) <= compaction_plan.MOST_HELD_ROWS else None
            self._compactor.add(SegmentFile(segment, len(batch), len(data), held=held))

    def set_hparams(self, given: hparams.Hparams, found: hparams.Hparams) -> None:
        """Store the attempt's hyperparameters, in place of any that this writer stored before."""
        with self._reporting():
            hparams.write_hparams(OutboxFolder(self.outbox, TABLES), self.origin, given, found)

    def release_reserve(self) -> None:
        """Delete the placeholder file, so that a full disk has room for the last writes."""
        if not self._store.remote:
            with self._reporting():
                self.outbox.put(TABLES, Operation(DELETE, _PLACEHOLDER))

    def close(
        self, status: str = "finished", error: str | None = None, seconds: float | None = None
    ) -> None:
        """Compact the last segments, write the status, and release the claim.

        With ``seconds``, compact nothing, and wait no longer than that for the store. This starts
        no thread, so it works while the interpreter exits. In a forked child, it does nothing.
        """
        if os.getpid() != self._process:
            return
        with self._appending:
            if self._is_closed:
                return
            self._is_closed = True
        deadline = math.inf if seconds is None else time.monotonic() + seconds
        with ExitStack() as afterwards:
            afterwards.callback(self._release, deadline)
            afterwards.callback(self.outbox.close)
            afterwards.callback(self._compactor.abandon)
            self._finish(status, error, deadline)

    def _put(self, segment: Segment, data: bytes, essential: bool) -> None:
        """Hand a segment to the outbox, after deleting what a failed write may have left."""
        for stray in [other for other in self._maybe_written if other.table == segment.table]:
            self._store.delete(stray.name)
            self._maybe_written.remove(stray)
        if self._tracks_failed_writes:
            self._maybe_written.add(segment)
        self.outbox.put(TABLES, Operation(WRITE, segment.name, data, {"essential": essential}))
        self._maybe_written.discard(segment)

    def _finish(self, status: str, error: str | None, deadline: float) -> None:
        """Send what is queued, finish compaction if there is time, and write the status last."""
        outbox, now = self.outbox, time.monotonic()
        self.release_reserve()
        outbox.drain(now + (deadline - now) / 2)
        if deadline == math.inf and (outbox.is_behind(TABLES) or not self._compactor.finish()):
            deadline = time.monotonic() + _BRIEF_SECONDS * (not outbox.is_behind())
        self._compactor.abandon()
        queue = TABLES
        if status in ("finished", "stopped") and outbox.is_behind(TENSORS):
            # A run that reads as finished must be whole, and `send` takes this queue last.
            queue = TENSORS
            outbox.stop()
        outbox.set_urgent(queue, deadline < math.inf)
        folder = OutboxFolder(outbox, queue)
        flushes: dict[str, int] = dict(self._flushes.items())
        with self._reporting():
            manifest.write_status(folder, self.origin, status, flushes, error, self.snapshot_steps)
        outbox.drain(deadline)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Pass an OSError to ``on_error`` in place of raising it."""
        try:
            yield
        except OSError as error:
            self._on_error(error)

    def _release(self, deadline: float) -> None:
        """Release the claim and the folder on another thread, since a hung mount blocks both."""

        def release() -> None:
            self._claim.release()
            self._store.release()

        with suppress(OSError):
            self._releaser.call(release, min(deadline - time.monotonic(), _BRIEF_SECONDS))
        self._releaser.stop()

    def _complete(self, table: TableName, rows: pa.Table, flush: int) -> pa.RecordBatch:
        """Return rows as they are stored: sorted, and with the attempt, rank and flush added."""
        schema = SCHEMAS[table]
        if not rows.schema.equals(schema):
            rows = rows.select(schema.names).cast(schema)
        batch = sort_rows(concatenate(rows.to_batches()), parquet.SORT_LABELS[table])
        added = [to_arrow(np.full(len(rows), value, np.int32)) for value in (*self.origin, flush)]
        return pa.RecordBatch.from_arrays([*batch.columns, *added], schema=parquet.STORED[table])
