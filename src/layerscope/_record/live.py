"""Live diagnosis: checks a run in the background while it is recorded, and tells what is wrong."""

import dataclasses
import math
import shlex
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy.ma  # noqa: F401  Loaded now, since a fork could catch the thread in this import.
import pyarrow as pa

from layerscope._diagnose.engine import diagnose_run
from layerscope._diagnose.finding import Finding, headline, with_effects
from layerscope._diagnose.light_steps import origins_at
from layerscope._diagnose.rules import hangs
from layerscope._errors import LayerscopeError
from layerscope._record.alerts.dispatch import CLOSE_SECONDS, Dispatcher
from layerscope._record.alerts.nans import NanSpotter, plain_finding
from layerscope._record.alerts.receivers import is_logged_to_stderr
from layerscope._record.alerts.stopping import Stopper
from layerscope._record.boundary import ErrorBoundary
from layerscope._record.ending import Ending
from layerscope._store.filesystem.folder import Folder
from layerscope._store.outbox.outbox import TABLES, OutboxFolder
from layerscope._store.reader import RunReader
from layerscope._store.writer import RunWriter
from layerscope._system.limits import trim_heap

# The share of one core that the checks may use.
_CPU_SHARE = 0.002
# Early, since a fault in the set-up shows at once, and a short run is cheap to check.
_FIRST_CHECK_SECONDS = 5.0
# While someone waits for alerts, the checks may use more, and are never further apart than this.
_ALERT_CPU_SHARE = 0.05
_ALERT_FIRST_SECONDS, _ALERT_USUAL_SECONDS, _ALERT_MOST_SECONDS = 2.0, 60.0, 600.0
# How long a NaN's alert waits for a check to name the cause.
_NAN_SECONDS = 1.5
# Extra checks that a NaN sets off at once. There are several in case the first is a false lead.
_URGENT_CHECKS = 3
_MOST_ROWS_AT_CLOSE = 500_000
_MOST_SECONDS_AT_CLOSE, _ALERT_SECONDS_AT_CLOSE = 1.0, 10.0
# How long the last check waits for the other ranks' last rows.
_RANKS_SECONDS = 2.0
# How many times its limit the last check is waited for.
_OVERRUN = 3
# The user knows of these ends, or is told of their cause.
_EXPECTED_ERRORS = ("KeyboardInterrupt", "NonFiniteError")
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

    def __init__(
        self,
        folder: Folder,
        give_up: Callable[[], bool],
        rank: int | None,
        attempt: int | None = None,
    ) -> None:
        super().__init__(folder, rank=rank, attempt=attempt)
        self._give_up = give_up

    def batches(self, *args: Any, **kwargs: Any) -> Iterator[pa.RecordBatch]:
        for batch in super().batches(*args, **kwargs):
            if self._give_up():
                raise _AbandonedError
            yield batch

    def _report(self, *_: Any, **__: Any) -> None:
        """Stay silent about missing data, since the writer has already warned of it."""


class LiveDiagnosis:
    """A thread that diagnoses the stored rows from time to time, and passes on what is new.

    Findings go to the dispatcher and the stopper. Unless ``quiet``, each new error is printed too,
    and each warning that a signal gives. Checks grow rarer as the run grows, to stay within a small
    share of one core, which is larger if an alert ``is_awaited``. A NaN sets one off at once.

    Attributes:
        nans: What has looked for NaN in this rank's rows.
    """

    def __init__(
        self,
        writer: RunWriter,
        boundary: ErrorBoundary,
        alerts: Dispatcher,
        stopper: Stopper,
        quiet: bool,
        is_awaited: bool,
        on_new_finding: Callable[[], None],
    ) -> None:
        self._alerts, self._stopper, self._on_new_finding = alerts, stopper, on_new_finding
        self._quiet, self._is_awaited = quiet, is_awaited
        self._folder, self._ranks = writer.folder, writer.world_size
        self._attempt, self._start = writer.origin.attempt, writer.start_step
        self._rank = 0 if self._ranks > _MOST_MERGED_RANKS else None
        self._findings: list[Finding] = []
        self._printed: set[tuple[str, str | None]] = set()
        self._old_kinds: set[str] | None = None
        self._rows = 0
        self._has_news = False
        self.nans = NanSpotter()
        # The step of a NaN that was written, and that no check has looked at yet.
        self._suspect: int | None = None
        self._urgent_checks = _URGENT_CHECKS
        # The first NaN that did harm on any rank, and what tells of it if no check does in time.
        self._nan: Finding | None = None
        self._nan_timer: threading.Timer | None = None
        self._hung_step = -math.inf
        self._wake = threading.Event()
        self._requests: list[threading.Event] = []
        self._stopping = False
        self._closed = threading.Event()
        self._last_check_until = 0.0
        self._guard = boundary.sibling().guard
        run = self._guard("live findings", self._run)
        self._thread = threading.Thread(target=run, name="layerscope-live", daemon=True)
        self._thread.start()

    def notice(self, stats: pa.Table | None, scalars: pa.Table) -> None:
        """Take note of rows that have just been written, and wake the thread if they hold a NaN."""
        self._rows += len(scalars) + (len(stats) if stats else 0)
        self._has_news |= bool(stats or scalars)
        if self.nans.harm is not None:
            return
        suspect = self.nans.notice(stats, scalars)
        if self.nans.harm is not None:
            self.report(self.nans.harm, 0)
        elif suspect is not None and self._urgent_checks and self._suspect is None:
            self._suspect = suspect
            self._wake.set()

    def report(self, step: int, rank: int, hang: dict[str, Any] | None = None) -> None:
        """Take a rank's report of a hang, or else of a NaN that did harm. This does not wait."""
        if hang:
            # The ranks that wait for a stuck one are within a step of it.
            if step > self._hung_step + (self._ranks > 1):
                self._hung_step = step
                self._alerts.send(finding := hangs.describe(step, hang, self._ranks > 1))
                self._print(finding)
        elif self._nan is None:
            self._nan = plain_finding(step, rank if self._ranks > 1 else None)
            self._stopper.consider([self._nan])
            self._suspect, self._has_news = step, True
            self._wake.set()
            if not self._stopping:
                timer = threading.Timer(_NAN_SECONDS, self._guard("an alert", self._tell_nan))
                timer.name, timer.daemon, self._nan_timer = "layerscope-nan", True, timer
                with suppress(RuntimeError):  # The interpreter is exiting.
                    timer.start()

    def check_now(self) -> list[Finding]:
        """Wait for a check of what has been written, and return all the findings sent so far."""
        self._requests.append(done := threading.Event())
        self._wake.set()
        done.wait(_ALERT_SECONDS_AT_CLOSE)
        self._tell_nan()
        return list(self._alerts.published)

    def stop(self) -> None:
        """Begin no more checks, and give up the one in progress. This does not wait."""
        self._stopping = True
        self._wake.set()

    def summarise(self, ending: Ending, seconds: float | None = None) -> None:
        """Check a closed run once more, send what is new, and print its main findings.

        With ``seconds``, return within that time.
        """
        self.stop()
        began = time.monotonic()
        limit = _ALERT_SECONDS_AT_CLOSE if self._is_awaited else _MOST_SECONDS_AT_CLOSE
        # A check gives up only between two batches. A store that hangs never lets it.
        patience = limit + (_OVERRUN - 1) * _MOST_SECONDS_AT_CLOSE
        if seconds is not None:
            limit = patience = 0.7 * seconds * self._is_awaited
        is_small = self._rows * self._ranks <= _MOST_ROWS_AT_CLOSE
        if (is_small or self._is_awaited) and not self._folder.outbox.is_behind():
            self._last_check_until = began + limit
        self._closed.set()
        self._thread.join(patience)
        if self._nan_timer:
            self._nan_timer.cancel()
        if self._nan is None and (step := self.nans.harm_at_end) is not None:
            self._nan = plain_finding(step)
        self._tell_nan()
        if ending.status == "failed" and ending.error not in _EXPECTED_ERRORS:
            message = f"The training ended with {ending.error or 'an error'}."
            advice = "Read the traceback in the training's own output."
            crash = Finding(kind="crashed", severity="error", message=message, advice=advice)
            self._alerts.publish([crash] * self._is_awaited)
        self._alerts.close(CLOSE_SECONDS if seconds is None else began + seconds - time.monotonic())
        if not self._quiet:
            self._print_summary()

    def _print_summary(self) -> None:
        lines = [f"{finding.severity}: {headline(finding)}" for finding in self._findings]
        if self._nan and all(f.kind != "non_finite" for f in with_effects(self._findings)):
            lines.insert(0, f"error: {headline(self._nan)}")
        if len(lines) > _MOST_HEADLINES:
            lines[_MOST_HEADLINES:] = [f"and {len(lines) - _MOST_HEADLINES} more"]
        if lines:
            command = f"layerscope diagnose {shlex.quote(self._folder.path)}"
            print_to_stderr(
                "\n  ".join(["layerscope found:", *lines, f"For the details, run: {command}"])
            )

    def _run(self) -> None:
        began = time.monotonic()
        due = began + (_ALERT_FIRST_SECONDS if self._is_awaited else _FIRST_CHECK_SECONDS)
        while True:
            self._wake.wait(due - time.monotonic())
            self._wake.clear()
            if self._stopping:
                break
            before, requests = time.thread_time(), self._requests[:]
            if self._suspect is not None:
                self._urgent_checks = max(self._urgent_checks - 1, 0)
            if self._has_news and not self._is_behind():
                self._check()
                self._print_new_errors()
                _release_memory()
            for request in requests:
                self._requests.remove(request)
                request.set()
            now = time.monotonic()
            due = now + pause_after(time.thread_time() - before, now - began, self._is_awaited)
        self._closed.wait()
        if self._is_awaited and self._ranks > 1:
            self._wait_for_ranks()
        if (self._has_news or self._is_awaited) and not self._gives_up():
            self._check()

    def _is_behind(self) -> bool:
        """Tell whether rows are still on their way to the store, after a short wait for them."""
        if self._is_awaited:
            self._folder.outbox.flush(TABLES, time.monotonic() + _NAN_SECONDS)
        return self._folder.outbox.is_behind(TABLES)

    def _gives_up(self) -> bool:
        return self._stopping and time.monotonic() > self._last_check_until

    def _wait_for_ranks(self) -> None:
        now = time.monotonic()
        until = now + min(_RANKS_SECONDS, (self._last_check_until - now) / 3)
        with suppress(LayerscopeError, OSError):
            while time.monotonic() < until:
                if RunReader(self._folder).attempts.is_closed(self._attempt):
                    return
                time.sleep(_RANKS_SECONDS / 20)

    def _diagnose(self, attempt: int | None = None) -> list[Finding] | None:
        """Return the run's findings, or None if it cannot be read now."""
        # A check that began before the close has only part of the rows, and makes way for the last.
        is_last = self._stopping
        try:
            give_up = self._gives_up if is_last else lambda: self._stopping
            reader = _AbortableReader(self._folder, give_up, self._rank, attempt)
            findings = diagnose_run(reader, most_cells=_MOST_CELLS)
            reader.forget_footers()
        except (_AbandonedError, LayerscopeError, OSError):
            return None
        return findings

    def _check(self) -> None:
        """Diagnose the run once and pass the findings on. If it cannot be read, retry later."""
        suspect, self._has_news = self._suspect, False
        if (findings := self._diagnose()) is None:
            self._has_news = True
            return
        known = {finding.kind for finding in self._findings}
        # Whoever sees this output sees a crash's traceback too, which should stay the last word.
        self._findings = [f for f in findings if f.severity != "info" and f.kind != "crashed"]
        # The watchdog has told of each hang already.
        news = list(self._without_old([f for f in findings if f.kind not in ("hang", "crashed")]))
        self._stopper.consider(news)
        self._alerts.publish(news)
        if any(finding.kind not in known for finding in self._findings):
            self._on_new_finding()
        if suspect is not None:
            self._suspect = None

    def _tell_nan(self) -> None:
        """Send the NaN without its cause, unless a check has sent it, or an earlier attempt."""
        if (nan := self._nan) and not (nan.step == self._start and self._was_known(nan.kind)):
            self._alerts.publish([nan])

    def _without_old(self, findings: Sequence[Finding]) -> Iterator[Finding]:
        """Yield the findings, and their consequences, that an earlier attempt did not have."""
        for finding in findings:
            effects = tuple(self._without_old(finding.consequences))
            is_early = finding.step is None or finding.step < self._start
            if finding.severity != "info" and is_early and self._was_known(finding.kind):
                yield from (effect for effect in effects if effect.severity == "error")
            else:
                yield dataclasses.replace(finding, consequences=effects)

    def _was_known(self, kind: str) -> bool:
        """Tell whether a fault showed in the steps that a resume has kept. In doubt, it did."""
        if not (self._attempt and self._start):
            return False
        if self._old_kinds is None:
            if (findings := self._diagnose(self._attempt - 1)) is None:
                return True
            faults = (f for f in with_effects(findings) if f.severity != "info")
            self._old_kinds = {f.kind for f in faults if (f.step or 0) < self._start}
        return kind in self._old_kinds

    def _print_new_errors(self) -> None:
        for finding in self._findings:
            # A signal warns of harm that is still to come, and its worst layer may change.
            is_early = "signal" in finding.evidence
            key = finding.kind, None if is_early else finding.layer
            is_urgent = (finding.severity == "error" or is_early) and finding.kind != "hang"
            if is_urgent and key not in self._printed:
                self._printed.add(key)
                self._print(finding)

    def _print(self, finding: Finding) -> None:
        if not (self._quiet or is_logged_to_stderr(finding)):
            print_to_stderr(f"layerscope {finding}")


def pause_after(cost: float, age: float, is_awaited: bool) -> float:
    """Return the seconds until the next check, given the last one's and the recording's."""
    # Twice the last cost, since the run will have grown by the next check.
    if not is_awaited:
        return max(2 * cost / _CPU_SHARE, age / 4, 5 * _FIRST_CHECK_SECONDS)
    usual = min(max(age / 4, _ALERT_FIRST_SECONDS), _ALERT_USUAL_SECONDS)
    return min(max(2 * cost / _ALERT_CPU_SHARE, usual), _ALERT_MOST_SECONDS)


def _release_memory() -> None:
    """Return the memory that a check has freed to the operating system."""
    pa.default_memory_pool().release_unused()
    trim_heap()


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
