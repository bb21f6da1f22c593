"""Live diagnosis: checks a run in the background while it is recorded, and prints what is wrong."""

import math
import shlex
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import numpy.ma  # Loaded now, since a fork could catch the thread halfway through the import.
import pyarrow as pa
import pyarrow.compute as pc

from layerscope._diagnose.engine import diagnose_run
from layerscope._diagnose.finding import Finding, headline
from layerscope._diagnose.light_steps import origins_at
from layerscope._errors import LayerscopeError
from layerscope._record.boundary import ErrorBoundary
from layerscope._store.filesystem.folder import Folder
from layerscope._store.outbox.outbox import TABLES, OutboxFolder
from layerscope._store.reader import RunReader
from layerscope._system.limits import trim_heap
from layerscope._util.arrow import values_of
from layerscope._util.loss_names import loss_name

# The share of one core that the checks may use.
_CPU_SHARE = 0.002
# Early, since a fault in the set-up shows at once, and a short run is cheap to check.
_FIRST_CHECK_SECONDS = 5.0
# Extra checks that a NaN sets off at once. There are several in case the first is a false lead.
_URGENT_CHECKS = 3
_MOST_ROWS_AT_CLOSE = 500_000
_MOST_SECONDS_AT_CLOSE = 1.0
# How many times its limit the last check is waited for.
_OVERRUN = 3
_ANSWER_SECONDS = 10.0
_MOST_HEADLINES = 3
# Fewer steps are sampled than by `diagnose`, so that the memory of the training stays flat.
_MOST_CELLS = 100_000
# In a larger job, rank 0 looks only at its own rows.
_MOST_MERGED_RANKS = 16


class _AbandonedError(Exception):
    """Raised inside a check that has been told to give up."""


class _AbortableReader(RunReader):
    """A run reader that raises `_AbandonedError` between two batches once ``give_up`` is true."""

    # Each of Arrow's threads would take a core from the training, and keep a heap of its own.
    uses_threads = False

    def __init__(self, folder: Folder, give_up: Callable[[], bool], rank: int | None) -> None:
        super().__init__(folder, rank=rank)
        self._give_up = give_up

    def batches(self, *args: Any, **kwargs: Any) -> Iterator[pa.RecordBatch]:
        for batch in super().batches(*args, **kwargs):
            if self._give_up():
                raise _AbandonedError
            yield batch

    def _report(self, *_: Any, **__: Any) -> None:
        """Stay silent about missing data, since the writer has already warned of it."""


class LiveDiagnosis:
    """A thread that diagnoses the stored rows from time to time, and prints what is urgent.

    That is each new error, and each warning that a signal gives.
    Checks grow rarer as the run grows, to stay within a small share of one core. A NaN sets one off
    at once.
    """

    def __init__(
        self,
        folder: OutboxFolder,
        boundary: ErrorBoundary,
        world_size: int = 1,
        on_new_finding: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_new_finding = on_new_finding
        self._folder, self._ranks = folder, world_size
        self._rank = 0 if world_size > _MOST_MERGED_RANKS else None
        self._findings: list[Finding] = []
        self._printed: set[tuple[str, str | None]] = set()
        self._rows = 0
        self._has_news = False
        # The step of a NaN that was written, and that no check has looked at yet.
        self._suspect: int | None = None
        self._urgent_checks = _URGENT_CHECKS
        self._wake = threading.Event()
        self._stopping = False
        self._closed = threading.Event()
        self._last_check_until = 0.0
        run = boundary.sibling().guard("live findings", self._run)
        self._thread = threading.Thread(target=run, name="layerscope-live", daemon=True)
        self._thread.start()

    def notice(self, stats: pa.Table | None, scalars: pa.Table) -> None:
        """Take note of rows that have just been written, and wake the thread if they hold a NaN."""
        self._rows += len(scalars) + (len(stats) if stats else 0)
        self._has_news |= bool(stats or scalars)
        if self._urgent_checks and self._suspect is None:
            self._suspect = _first_non_finite_step(stats, scalars)
            if self._suspect is not None:
                self._wake.set()

    def stop(self) -> None:
        """Begin no more checks, and give up the one in progress. This does not wait."""
        self._stopping = True
        self._wake.set()

    def summarise(self, seconds: float = _MOST_SECONDS_AT_CLOSE) -> None:
        """Print the main findings of a closed run, after a last check of at most ``seconds``."""
        self.stop()
        if self._rows * self._ranks <= _MOST_ROWS_AT_CLOSE and not self._folder.outbox.is_behind():
            self._last_check_until = time.monotonic() + seconds
        self._closed.set()
        # A check gives up only between two batches. A store that hangs never lets it.
        self._thread.join(_OVERRUN * seconds)
        lines = [f"{finding.severity}: {headline(finding)}" for finding in self._findings]
        if self._suspect is not None and all(f.kind != "non_finite" for f in self._findings):
            lines.insert(0, f"error: non_finite from step {self._suspect}")
        if len(lines) > _MOST_HEADLINES:
            lines[_MOST_HEADLINES:] = [f"and {len(lines) - _MOST_HEADLINES} more"]
        if lines:
            command = f"layerscope diagnose {shlex.quote(self._folder.path)}"
            print_to_stderr(
                "\n  ".join(["layerscope found:", *lines, f"For the details, run: {command}"])
            )

    def _run(self) -> None:
        began = time.monotonic()
        due = began + _FIRST_CHECK_SECONDS
        while True:
            self._wake.wait(due - time.monotonic())
            self._wake.clear()
            if self._stopping:
                break
            before = time.thread_time()
            if self._suspect is not None:
                self._urgent_checks = max(self._urgent_checks - 1, 0)
            if self._has_news and not self._folder.outbox.is_behind(TABLES):
                self._check(lambda: self._stopping)
                self._print_new_errors()
                _release_memory()
            now = time.monotonic()
            # Twice the last cost, since the run will have grown by the next check.
            affordable = 2 * (time.thread_time() - before) / _CPU_SHARE
            due = now + max(affordable, (now - began) / 4, 5 * _FIRST_CHECK_SECONDS)
        self._closed.wait()
        if self._has_news and time.monotonic() < self._last_check_until:
            self._check(lambda: time.monotonic() > self._last_check_until)

    def _check(self, give_up: Callable[[], bool]) -> None:
        """Diagnose the run once and keep the findings. If it cannot be read, retry later."""
        suspect, self._has_news = self._suspect, False
        try:
            reader = _AbortableReader(self._folder, give_up, self._rank)
            findings = diagnose_run(reader, most_cells=_MOST_CELLS)
            reader.forget_footers()
        except (_AbandonedError, LayerscopeError, OSError):
            self._has_news = True
            return
        known = {finding.kind for finding in self._findings}
        # Whoever sees this output sees a crash's traceback too, which should stay the last word.
        self._findings = [f for f in findings if f.severity != "info" and f.kind != "crashed"]
        if any(finding.kind not in known for finding in self._findings):
            self._on_new_finding()
        if suspect is not None:
            self._suspect = None

    def _print_new_errors(self) -> None:
        for finding in self._findings:
            if finding.kind == "non_finite":
                self._urgent_checks = 0
            # A signal warns of harm that is still to come, and its worst layer may change.
            is_early = "signal" in finding.evidence
            key = finding.kind, None if is_early else finding.layer
            if (finding.severity == "error" or is_early) and key not in self._printed:
                self._printed.add(key)
                print_to_stderr(f"layerscope {finding}")


def _release_memory() -> None:
    """Return the memory that a check has freed to the operating system."""
    pa.default_memory_pool().release_unused()
    trim_heap()


def _first_non_finite_step(stats: pa.Table | None, scalars: pa.Table) -> int | None:
    """Return the first step with a non-finite loss, weight, update or applied gradient."""
    steps = []
    if scalars and (odd := np.flatnonzero(~np.isfinite(values_of(scalars, "value")))).size:
        loss = loss_name(scalars["name"].unique().to_pylist())
        steps = [row["step"] for row in scalars.take(odd).to_pylist() if row["name"] == loss]
    if stats and (bad := np.flatnonzero(values_of(stats, "nans") + values_of(stats, "infs"))).size:
        skips = scalars.filter(pc.equal(scalars["name"].cast(pa.string()), "skipped")).to_pylist()
        skipped = [row["step"] for row in skips if row["value"]]
        rows = stats.select(["step", "kind"]).take(bad)
        at, kinds = rows["step"].to_numpy(), rows["kind"].cast(pa.string()).to_numpy()
        applied = (kinds == "grad") & ~np.isin(at, skipped)
        steps += at[applied | (kinds == "update") | (kinds == "weight")].tolist()
    return min(steps, default=None)


def first_nan(folder: OutboxFolder, step: int, rank: int | None = None) -> str | None:
    """Return words for the first tensor that held a NaN in a written step, or None if unknown."""
    columns = ["kind", "name", "nans", "order"]
    if folder.outbox.is_behind(TABLES):
        return None

    def read() -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        reader = _AbortableReader(folder, bool, rank)
        return reader.read(columns=columns, steps=step).to_pylist(), origins_at(reader, step)

    try:
        rows, origins = folder.call_with_timeout(read, _ANSWER_SECONDS)
    except OSError:
        return None
    for origin in origins:
        if origin["rank"] == (rank or 0) and (found := origin["forward"]) and found["nan"]:
            return f"the {'activation' if found['of'] == 'output' else 'input'} {found['layer']!r}"
    row = min(rows, key=lambda row: row["order"] if row["nans"] else math.inf, default=None)
    return f"the {row['kind']} {row['name']!r}" if row and row["nans"] else None


def print_to_stderr(text: str) -> None:
    """Print a line on stderr, if there still is one."""
    with suppress(OSError, ValueError):
        if sys.stderr is not None:
            sys.stderr.write(text + "\n")
            sys.stderr.flush()
