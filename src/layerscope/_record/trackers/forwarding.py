"""The option ``forward``: sends findings and curves into the user's own run in a tracker."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import pyarrow as pa

from layerscope._diagnose.finding import Finding
from layerscope._record.alerts.dispatch import CLOSE_SECONDS, Alert
from layerscope._record.boundary import ErrorBoundary
from layerscope._record.trackers.calls import FORWARDING_THREAD, Call, TrackerCalls
from layerscope._record.trackers.curves import CurveSampler, Point
from layerscope._record.trackers.destinations import DESTINATIONS, Destination

_LastFindings = Callable[[], Sequence[Finding] | None]
_OnWritten = Callable[[pa.Table | None, pa.Table], None]

_MOST_WAITING = 200
# How often a run is looked for, while there is something to send and no run to send it to.
_LOOK_SECONDS = 1.0


class Forwarder:
    """The queue and the thread of one tracker, and an `AlertReceiver`.

    What is queued waits until the program has a run. It goes to that run until the program ends it
    and begins another.
    """

    def __init__(self, destination: Destination, boundary: ErrorBoundary) -> None:
        self.name, self._destination, self._boundary = destination.title, destination, boundary
        self._what = f"what is forwarded to {self.name}"
        self._points: deque[Point] = deque(maxlen=_MOST_WAITING)
        self._findings: deque[Finding] = deque(maxlen=_MOST_WAITING)
        self._queued: deque[Finding] = deque(maxlen=_MOST_WAITING)
        self._run: Any = boundary.guard(self._what, destination.run_at_start)()
        self._ended: Any = None
        self._has_ended = self._is_closing = self._is_writing = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._work, name=FORWARDING_THREAD, daemon=True)
        self._thread.start()

    def send(self, alert: Alert) -> None:
        """Queue an alert's finding."""
        self.put(findings=[alert.finding])

    def put(self, points: Iterable[Point] = (), findings: Iterable[Finding] = ()) -> None:
        """Queue points and findings. The oldest are dropped if too many wait."""
        with self._changed:
            self._points += points
            # The last findings before a run's end come both directly and as alerts.
            news = [new for new in findings if all(new is not old for old in self._queued)]
            self._findings += news
            self._queued += news
            self._changed.notify_all()

    def notice(self, call: Call, last_findings: _LastFindings) -> None:
        """Follow the program's run. Before that closes, wait for what is on its way there."""
        if call.ends and self._was_ended(call.run):
            return
        if not (self._adopt(call.run) and call.ends) or self._has_ended:
            return
        if (late := self._destination.after_end(call.run)) is None:
            self.put(findings=last_findings() or ())
        with self._changed:
            if late is not call.run:
                self._changed.wait_for(self._is_idle, CLOSE_SECONDS)
            self._run, self._ended, self._has_ended = late, call.run, True

    def end(self) -> None:
        """Have the thread stop once it has sent what it can."""
        with self._changed:
            self._is_closing = True
            self._changed.notify_all()

    def join(self, deadline: float) -> None:
        """Wait for the thread to stop, and warn of what it could not send."""
        self._thread.join(max(deadline - time.monotonic(), 0))
        if self._thread.is_alive():
            problem = f"has stopped waiting for {self.name}, which may lack the last of the run"
        elif (self._points or self._findings) and not self._has_ended:
            start = self._destination.start
            problem = f"has forwarded nothing to {self.name}, since the program did not {start}"
        elif self._findings:
            problem = f"could not forward its last findings, since the {self.name} run had finished"
        else:
            return
        self._boundary.warn(self._what, f"layerscope {problem}.")

    def _adopt(self, run: Any) -> bool:
        """Take up a run if there is none under way, and tell whether it is the one written to."""
        with self._changed:
            if self._run is not None and self._destination.is_same(run, self._run):
                return True
            if self._run is not None and not self._has_ended:
                return False
            self._run, self._has_ended = run, False
            self._changed.notify_all()
            return True

    def _was_ended(self, run: Any) -> bool:
        return self._has_ended and self._destination.is_same(run, self._ended)

    def _can_write(self) -> bool:
        return bool(self._points or self._findings) and self._run is not None

    def _is_idle(self) -> bool:
        return not (self._is_writing or self._can_write())

    def _work(self) -> None:
        guard = self._boundary.sibling().guard
        look = guard(self._what, self._destination.active_run)
        write = guard(self._what, self._destination.write)
        while True:
            is_last = self._is_closing
            found = look() if self._run is None or self._has_ended else None
            # A run that is ending may still be the active one.
            if found is not None and not self._was_ended(found):
                self._adopt(found)
            with self._changed:
                if not self._can_write():
                    if is_last:
                        return
                    if not self._is_closing:
                        self._changed.wait(
                            _LOOK_SECONDS if self._points or self._findings else None
                        )
                    continue
                run, points, findings = self._run, list(self._points), list(self._findings)
                self._points.clear()
                self._findings.clear()
                self._is_writing = True
            write(run, points, findings)
            with self._changed:
                self._is_writing = False
                self._changed.notify_all()


class Forwarding:
    """A recording's forwarders, with the patches that find the program's runs. Only rank 0 has one.

    ``last_findings`` writes what has been recorded, and returns the findings so far.
    """

    def __init__(
        self,
        trackers: Iterable[str],
        boundary: ErrorBoundary,
        last_findings: _LastFindings,
    ) -> None:
        boundary = boundary.sibling()
        self.forwarders = {
            name: Forwarder(DESTINATIONS[name](), boundary) for name in dict.fromkeys(trackers)
        }
        self._sampler, self._last_findings = CurveSampler(), last_findings
        self._send_curves = boundary.sibling().guard("the forwarded curves", self._put_points)
        self._undo = ExitStack()
        TrackerCalls(self._on_call, boundary, self._undo)

    def following(self, listener: _OnWritten) -> _OnWritten:
        """Return a listener for the `Flusher` that queues the curves, and then calls this one."""

        def on_written(stats: pa.Table | None, scalars: pa.Table) -> None:
            self._send_curves(stats)
            listener(stats, scalars)

        return on_written

    def close(self, seconds: float | None) -> None:
        """Remove the patches, and wait at most this long for the rest to go out."""
        self._undo.close()
        deadline = time.monotonic() + (seconds or CLOSE_SECONDS)
        for forwarder in self.forwarders.values():
            forwarder.end()
        for forwarder in self.forwarders.values():
            forwarder.join(deadline)

    def _put_points(self, stats: pa.Table | None) -> None:
        if stats and (points := self._sampler.points(stats)):
            for forwarder in self.forwarders.values():
                forwarder.put(points)

    def _on_call(self, call: Call) -> None:
        if call.run is not None and (forwarder := self.forwarders.get(call.tracker)):
            forwarder.notice(call, self._last_findings)
