"""Hands each finding once to every receiver, on threads that the training never waits for."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from queue import SimpleQueue
from typing import NamedTuple, Protocol

from layerscope._diagnose.finding import Finding
from layerscope._record.boundary import ErrorBoundary

_MOST_WAITING = 100
CLOSE_SECONDS = 5.0


class Alert(NamedTuple):
    """A finding on its way out, with the run's path and the step that the training has reached."""

    finding: Finding
    path: str
    step: int


class AlertReceiver(Protocol):
    """A destination of alerts.

    Attributes:
        name: What a warning calls it, such as "the webhook". It holds no secret.
    """

    name: str

    def send(self, alert: Alert) -> None:
        """Deliver an alert. This runs on the receiver's own thread, and may block or raise."""


class _ReceiverQueue:
    """One receiver's bounded queue, and the thread that empties it."""

    def __init__(self, receiver: AlertReceiver, boundary: ErrorBoundary) -> None:
        self._what, self._boundary = f"an alert to {receiver.name}", boundary
        self._send = boundary.sibling().guard(self._what, receiver.send)
        self._queue: SimpleQueue[Alert | None] = SimpleQueue()
        # Started now, since from Python 3.12 on no thread can start at exit.
        self._thread = threading.Thread(target=self._run, name="layerscope-alerts", daemon=True)
        self._thread.start()

    def put(self, alert: Alert) -> None:
        if self._queue.qsize() < _MOST_WAITING:
            self._queue.put(alert)

    def end(self) -> None:
        self._queue.put(None)

    def wait(self, deadline: float) -> None:
        if threading.current_thread() is self._thread:
            return  # The receiver itself is closing the recorder.
        self._thread.join(max(deadline - time.monotonic(), 0))
        if self._thread.is_alive():
            message = f"layerscope has stopped waiting for {self._what}, which may be lost."
            self._boundary.warn(self._what, message)

    def _run(self) -> None:
        while alert := self._queue.get():
            self._send(alert)


class Dispatcher:
    """Sends each finding above info to all receivers, once. Only rank 0 has one.

    A finding is known by its kind, since its onset, layers and wording drift as the run grows.
    """

    def __init__(
        self,
        receivers: Sequence[AlertReceiver],
        boundary: ErrorBoundary,
        path: str,
        current_step: Callable[[], int],
    ) -> None:
        self._queues = [_ReceiverQueue(receiver, boundary) for receiver in receivers]
        self._path, self._current_step = path, current_step
        self._told: set[str] = set()
        self.published: list[Finding] = []
        self._lock = threading.Lock()

    def publish(self, findings: Iterable[Finding]) -> list[Finding]:
        """Queue the findings that are new, and return them. Any thread may call this."""
        with self._lock:
            news = [new for finding in findings for new in self._news_in(finding)]
            self.published += news
        for finding in news:
            self.send(finding)
        return news

    def send(self, finding: Finding) -> None:
        """Queue a finding, even if one of its kind has gone out."""
        for queue in self._queues:
            queue.put(Alert(finding, self._path, self._current_step()))

    def close(self, seconds: float = CLOSE_SECONDS) -> None:
        """Wait for the queued alerts to go out, for at most this long in all."""
        deadline = time.monotonic() + seconds
        for queue in self._queues:
            queue.end()
        for queue in self._queues:
            queue.wait(deadline)

    def _news_in(self, finding: Finding) -> Iterator[Finding]:
        if finding.severity == "info":
            return
        is_new = _key(finding) not in self._told
        if is_new:
            self._told.add(_key(finding))
            yield finding
        for effect in finding.consequences:
            # A new finding lists its effects. Of the later ones, only an error is worth an alert.
            is_grave = effect.severity == "error" and (effect.kind == "non_finite" or not is_new)
            is_told = effect.severity == "info" or _key(effect) in self._told
            if not is_told and (is_new or is_grave):
                self._told.add(_key(effect))
                if is_grave:
                    yield effect


def _key(finding: Finding) -> str:
    # The warning of a NaN whose update was skipped must not stand for one that does harm later.
    is_skipped = finding.kind == "non_finite" and finding.severity != "error"
    return "skipped" * is_skipped + finding.kind
