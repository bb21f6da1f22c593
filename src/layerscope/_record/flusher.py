"""The background thread that moves buffered rows, scalars and events to the run's writer."""

import json
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import NamedTuple

import pyarrow as pa

from layerscope._record.boundary import ErrorBoundary
from layerscope._record.device_rows import DeviceRowCollector
from layerscope._record.journal import Journal
from layerscope._record.live import print_to_stderr
from layerscope._stats.layout import STEP
from layerscope._stats.row_buffer import RowBuffer
from layerscope._stats.rows import RowTableBuilder
from layerscope._store.filesystem.reserve import ReserveError
from layerscope._store.outbox.outbox import TABLES
from layerscope._store.tables.parquet import EVENT_SCHEMA, TableName
from layerscope._store.writer import RunWriter

# Rows that wait take about 250 bytes each, and so do the scalars of one `release`.
_EARLY_FLUSH_ROWS = 65_536
_MOST_WAITING_ROWS = 4 * _EARLY_FLUSH_ROWS
STORAGE_TOPIC = "storage"
# The thread never waits for a remote store, so a long lack of progress means that the local disk
# has hung. After the first time surplus rows are dropped; after the second, `flush` and `close`
# stop waiting.
_STUCK_SECONDS = 10.0
_HUNG_SECONDS = 30.0
# The share of a caller's time that the thread may use, so that it is done before the caller is.
_THREAD_SHARE = 0.9
# Events say what is missing, so they may use the disk's reserve: this many times in this period.
_FORCED_WRITES, _FORCED_SECONDS = 4, 600.0


class _Request(NamedTuple):
    """Work for the flush thread, with the event that it sets when that is done."""

    work: Callable[[], None]
    done: threading.Event


class Flusher:
    """Writes the session's buffers every few seconds, and when they grow large or on request.

    Its own thread does all the writing, so that any other thread can give up waiting for it. After
    each write it calls ``on_written`` with the statistics and scalars written.

    Attributes:
        cpu_seconds: The CPU time that the thread has used.
    """

    def __init__(
        self,
        writer: RunWriter,
        row_buffer: RowBuffer,
        device_rows: DeviceRowCollector,
        table_builder: RowTableBuilder,
        journal: Journal,
        boundary: ErrorBoundary,
        flush_seconds: float,
        on_written: Callable[[pa.Table | None, pa.Table], None] | None,
    ) -> None:
        self._on_written = on_written
        self.cpu_seconds = 0.0
        self._writer, self._row_buffer, self._journal = writer, row_buffer, journal
        # A boundary of its own, so that this thread's time is not charged to the training's.
        self._boundary = boundary.sibling()
        self._device_rows = device_rows
        self._table_builder = table_builder
        self._released = self._releases = 0
        # pyarrow imports pandas when it first makes an array. On the thread, a DataLoader's fork
        # could catch that import halfway, and leave its lock held in the child.
        self._no_events = EVENT_SCHEMA.empty_table()
        self._unwritten_events: list[pa.Table] = []
        self._parameters: dict[str, int] = {}
        self._collecting = threading.Lock()
        self._requests: SimpleQueue[_Request | None] = SimpleQueue()
        self._is_woken = self._is_closing = self._is_closed = self._has_lost = False
        self._forced_events: deque[float] = deque([-math.inf] * _FORCED_WRITES, _FORCED_WRITES)
        self._busy_since = math.inf
        self._reported: str | None = None
        # A quarter of `flush_seconds` is left for the writing itself.
        self._period = min(0.75 * flush_seconds, threading.TIMEOUT_MAX)
        self._due = time.monotonic() + self._period
        self._thread = threading.Thread(target=self._run, name="layerscope-flush", daemon=True)
        self._thread.start()

    def release(self) -> None:
        """Mark the rows so far as final, so that the thread may write them. This never waits.

        If many rows are waiting, the thread is woken. If it is stuck as well, they are dropped.
        """
        self._released = self._row_buffer.length
        self._releases += 1
        waiting = (
            self._released - self._row_buffer.collected + self._device_rows.waiting + self._releases
        )
        if waiting <= _EARLY_FLUSH_ROWS:
            return
        if not self._is_woken:
            self._is_woken = True
            self._writer.outbox.set_urgent(TABLES)
            self._requests.put(None)
        if waiting > _MOST_WAITING_ROWS and self._stuck_seconds() > _STUCK_SECONDS:
            self._drop_waiting()

    def hurry(self) -> None:
        """Have the thread write what is final now, and not at its usual time. This never waits."""
        self._requests.put(None)

    def read_announcements(self) -> None:
        """Take the journal's events for writing, and learn the model's size from them.

        The writer needs the size to leave room on the disk for the user's checkpoints.
        """
        with self._collecting:
            events = self._journal.take_events()
            self._unwritten_events += [events] if len(events) else []
        for event, data in zip(events["type"].to_pylist(), events["data"], strict=True):
            if event == "layers":
                layers = json.loads(data.as_py())["layers"]
                self._parameters |= {layer["layer"]: layer.get("parameters", 0) for layer in layers}
                self._writer.reserve.parameters = sum(self._parameters.values())

    def flush(self) -> None:
        """Write all that was observed, and wait for the store while it makes progress."""
        self._device_rows.catch_up()
        self._released = self._row_buffer.length
        if self._run_on_thread("statistics", self._write):
            self._writer.outbox.flush(TABLES)

    def write_ended(self, seconds: float) -> None:
        """Write the steps that have ended, from any thread, and wait no longer than this."""
        deadline = time.monotonic() + seconds
        self._writer.outbox.set_urgent(TABLES)
        self._run_on_thread("statistics", lambda: self._write(hurried=True), deadline)
        self._writer.outbox.flush(TABLES, deadline)
        self._report_unsent()

    def close(self, status: str, error: str | None = None, seconds: float | None = None) -> None:
        """Write what is left and the run's status, and end the thread.

        With ``seconds``, return within that time, and merge no files.
        """
        began, limit = time.monotonic(), math.inf if seconds is None else seconds
        if seconds is not None:
            self._writer.outbox.set_urgent(TABLES)

        def finish() -> None:
            self._is_closed = True
            try:
                self._writer.outbox.set_urgent(TABLES, seconds is not None)
                self._writer.release_reserve()
                self._write(hurried=seconds is not None)
                self._write_events()
            finally:
                left = began + _THREAD_SHARE * limit - time.monotonic()
                self._device_rows.close()
                self._writer.close(status, error, None if seconds is None else left)

        try:
            if seconds is None:
                self._device_rows.catch_up()
        finally:
            self._released = self._row_buffer.length
            if self._run_on_thread("the last steps", finish, began + limit, closes=True):
                self._thread.join(1.0)
            self._report_unsent()

    def _run_on_thread(
        self, what: str, work: Callable[[], None], deadline: float = math.inf, closes: bool = False
    ) -> bool:
        """Have the flush thread do some work, and return whether it finished in time."""
        if self._is_closing:
            return False
        self._is_closing = closes
        done = threading.Event()
        self._requests.put(_Request(self._boundary.guard(what, work), done))
        while not done.is_set():
            left = min(deadline - time.monotonic(), _HUNG_SECONDS - self._stuck_seconds())
            if left <= 0 or not self._thread.is_alive():
                return done.is_set()
            done.wait(min(left, 1.0))
        return True

    def _stuck_seconds(self) -> float:
        """Return for how long the thread has been busy without any progress."""
        return max(time.monotonic() - max(self._busy_since, self._writer.active_at), 0.0)

    def _report_unsent(self) -> None:
        """Print which data has not reached the store, unless that was printed already."""
        if (message := self._writer.outbox.unsent()) and message != self._reported:
            self._reported = message
            print_to_stderr(message)

    def _run(self) -> None:
        write = self._boundary.guard("statistics", self._write)
        while not self._is_closed:
            try:
                request = self._requests.get(timeout=max(self._due - time.monotonic(), 0))
            except Empty:
                request = None
            self._busy_since = time.monotonic()
            if request:
                request.work()
                request.done.set()
            else:
                if self._row_buffer.length - self._released > _MOST_WAITING_ROWS:
                    # One step alone must not fill the memory.
                    self._released = self._row_buffer.length
                write()
            self._busy_since = math.inf
            self.cpu_seconds = time.thread_time()

    def _write(self, hurried: bool = False) -> None:
        """Write the events, the released statistics and the scalars, in that order."""
        self._due = time.monotonic() + self._period
        self._writer.outbox.set_urgent(TABLES, hurried or self._is_woken)
        with self._collecting:
            self._is_woken, self._releases = False, 0
            # Scalars list a step in the run. They are taken first and written last, so that a
            # reader never sees a listed step whose statistics are missing.
            scalars, signals = self._journal.take_scalars(), self._journal.signals.take()
            batches = self._device_rows.collect(self._released)
        self._write_events()
        stats, validation = self._table_builder.tables(batches) if batches else (None, None)
        if stats is not None:
            self._append("stats", "statistics", stats)
        if validation is not None:
            self._append("validation", "validation", validation)
        if signals is not None:
            self._append("signals", "signals", signals)
        self._append("scalars", "scalars", scalars)
        if self._has_lost:
            self._write_events()
        if self._on_written is not None:
            self._on_written(stats, scalars)

    def _drop_waiting(self) -> None:
        """Discard the waiting rows and record a gap, to bound memory while the thread is stuck."""
        if not self._collecting.acquire(blocking=False):
            return
        try:
            self._releases = 0
            scalars = self._journal.take_scalars()["step"].to_numpy()
            signals = self._journal.signals.take()
            rows = [batch.fields[:, STEP] for batch in self._device_rows.collect(self._released)]
        finally:
            self._collecting.release()
        error = TimeoutError("neither the store nor the local disk answers")
        measured = [] if signals is None else [signals["step"].to_numpy()]
        for what, parts in (("statistics", rows), ("signals", measured), ("scalars", [scalars])):
            if ends := [
                int(end) for part in parts if len(part) for end in (part.min(), part.max())
            ]:
                self._boundary.lose(what, error, (min(ends), max(ends)), STORAGE_TOPIC)

    def _append(self, table: TableName, what: str, rows: pa.Table) -> None:
        try:
            self._writer.append(table, rows)
        except OSError as error:
            self._has_lost, steps = True, rows["step"].to_numpy()
            self._boundary.lose(what, error, (int(steps.min()), int(steps.max())), STORAGE_TOPIC)

    def _write_events(self) -> None:
        """Write the waiting events.

        If that fails they are kept for the next try, since they are few and explain what is
        missing.
        """
        self.read_announcements()
        self._has_lost, taken = False, self._unwritten_events[:]
        if not taken:
            return
        try:
            self._append_events(pa.concat_tables([self._no_events, *taken]))
        except ReserveError:
            pass
        except OSError as error:
            self._boundary.warn(
                STORAGE_TOPIC,
                f"layerscope cannot write to {self._writer.path} ({error}). Training goes on, "
                "and run.meta['gaps'] will list what is missing.",
            )
        else:
            del self._unwritten_events[: len(taken)]

    def _append_events(self, events: pa.Table) -> None:
        """Append events to the run. On a nearly full disk, a few writes may use its reserve."""
        try:
            self._writer.append("events", events, essential=self._is_closed)
        except ReserveError:
            if time.monotonic() - self._forced_events[0] < _FORCED_SECONDS:
                raise
            self._forced_events.append(time.monotonic())
            self._writer.append("events", events, essential=True)
