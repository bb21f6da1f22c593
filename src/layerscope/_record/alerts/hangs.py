"""The watchdog, a thread that notices a step that is stuck and writes that into the run.

It costs the training nothing, since it only reads the step's timer and, once that has stood still,
the threads' stacks.
"""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

from layerscope._record.alerts import stacks
from layerscope._record.alerts.relay import RankRelay
from layerscope._record.steps import OPEN
from layerscope._stats import layout

if TYPE_CHECKING:
    from layerscope._record.session import Session

HANG_SECONDS = 30.0
_TICKS = 60
# A hang lasts this many times as long as any phase of the latest steps. The first step has none to
# go by, and may be slow for good reasons, such as a search for the fastest kernels.
_TIMES_USUAL, _USUAL_STEPS, _FIRST_STEP_FACTOR = 5, 200, 10
# For this many ticks the same call must stay on the stack. A rank that may only be waiting takes
# longer, so that the one that it waits for is heard first.
_CONFIRMING_TICKS, _WAITING_TICKS = 2, 8
_JOIN_SECONDS = 1.0
# What a Keras or JAX step is doing, by the kind of the latest tensor that it has sent.
_PHASES = {"activation_grad": "backward", "input_grad": "backward"}
_PHASES |= {"grad": "optimizer", "update": "optimizer"}
_SHARED_ROWS = 8
_SIZES = [layout.COUNT, layout.MEAN, layout.NORM]


class Watchdog:
    """Looks at a session a few times in `HANG_SECONDS`, without keeping it alive.

    It writes a ``hang`` event when a step is stuck, and another when that step has gone on.
    ``on_report`` is given each hang, and on rank 0 also what other ranks have left in the relay.
    """

    def __init__(
        self,
        session: "Session",
        rank: int,
        relay: RankRelay | None,
        on_report: Callable[..., None],
    ) -> None:
        self._session, self._journal = weakref.ref(session), session.journal
        self._rank, self._relay, self._on_report = rank, relay, on_report
        self._progress: object = None
        self._step = session.step
        # How long nothing has moved, and how much of that has had no excuse.
        self._still = self._stuck = 0.0
        # The latest phases that outlasted a tick, as their steps and seconds.
        self._lengths: deque[tuple[int, float]] = deque(maxlen=10 * _USUAL_STEPS)
        self._call: FrameType | None = None
        self._confirmed = self._busy = 0
        self._hang: dict[str, Any] | None = None
        self._hung_step = 0
        self._closed = threading.Event()
        self._try_look = session.boundary.sibling().guard("hangs", self._look)
        self._thread = threading.Thread(target=self._run, name="layerscope-watchdog", daemon=True)
        self._thread.start()

    def close(self, step: int) -> None:
        """End the thread. ``step`` is the first step that has not been completed."""
        self._closed.set()
        # Python aborts if a thread comes back from PyTorch's C++ while the interpreter ends.
        if threading.current_thread() is not self._thread:
            self._thread.join(_JOIN_SECONDS)
        self._call = None
        self._note_end(step)

    def _run(self) -> None:
        before = time.monotonic()
        while not self._closed.wait(tick := HANG_SECONDS / _TICKS):
            now = time.monotonic()
            # A tick that came very late shows that the process was suspended.
            self._try_look(now - before if now - before < 10 * tick else tick)
            before = now

    def _look(self, seconds: float) -> None:
        if self._relay and self._rank == 0:
            for report in self._relay.take():
                self._on_report(**report)
        if (session := self._session()) is None:
            return
        steps, timer = session.steps, session.timer
        self._note_end(steps.upcoming)
        self._still = self._still + seconds if steps.number == self._step else 0.0
        if (progress := (steps.number, timer.lapped_at)) != self._progress:
            if self._stuck:
                self._lengths.append((self._step, self._stuck))
            self._progress, self._step = progress, steps.number
            self._start_over()
            # Validation moves the timer on, and another rank may be waiting for its end.
            self._say_busy()
            return
        phase = timer.phase
        is_running = phase is not None if timer.knows_phases else steps.state is OPEN
        stack = stacks.stack_in(phase) if is_running and session.boundary.open else None
        if stack is None or stack.is_excused:
            self._start_over()
            self._say_busy()
        elif self._is_waiting_for_busy_rank(stack):
            self._start_over()
        else:
            self._stuck += seconds
            if self._hang:
                self._hang["seconds"] = max(self._hang["seconds"], round(self._stuck, 1))
            elif self._stuck > self._limit(steps.first) and self._is_confirmed(stack):
                self._report(session, phase, stack)

    def _start_over(self) -> None:
        self._stuck, self._call, self._confirmed = 0.0, None, 0

    def _say_busy(self) -> None:
        if self._relay and self._still > HANG_SECONDS / 4 and not stacks.is_in_collective():
            self._relay.count_busy(True)

    def _is_waiting_for_busy_rank(self, stack: stacks.Stack) -> bool:
        if not (self._relay and self._stuck > HANG_SECONDS / 2 and stack.may_wait_for_ranks):
            return False
        before, self._busy = self._busy, self._relay.count_busy(False)
        return self._busy != before

    def _limit(self, first: int) -> float:
        """Return for how many seconds the current phase may last."""
        if self._step == first:
            return _FIRST_STEP_FACTOR * HANG_SECONDS
        since = max(self._step - _USUAL_STEPS, min(first + 1, self._step - 1))
        usual = max((seconds for step, seconds in self._lengths if step >= since), default=0.0)
        return max(HANG_SECONDS, _TIMES_USUAL * usual)

    def _is_confirmed(self, stack: stacks.Stack) -> bool:
        """Tell whether one and the same call has been running at the latest ticks."""
        call = stack.frames[stack.depth]
        self._call, self._confirmed = call, self._confirmed + 1 if call is self._call else 0
        is_waiting = self._relay and stack.may_wait_for_ranks
        return self._confirmed >= (_WAITING_TICKS if is_waiting else _CONFIRMING_TICKS)

    def _report(self, session: "Session", phase: str | None, stack: stacks.Stack) -> None:
        kind, latest = _latest_tensor(session)
        phase = phase or (kind and _PHASES.get(kind, "forward"))
        layer = stack.layer(session.watcher.path_of)
        if layer is None and phase == "backward" and kind == "activation_grad":
            layer = latest  # Its output's gradient has come, and nothing has come out of it.
        self._call, self._hung_step = None, self._step
        self._hang = hang = {
            "rank": self._rank,
            "phase": phase,
            "layer": layer,
            "after": latest if layer is None and kind == "activation" else None,
            "at": stack.line(),
            "waiting": bool(self._relay and stack.may_wait_for_ranks),
            "seconds": round(self._stuck, 1),
            "ended": False,
        }
        self._journal.event(self._step, "hang", **hang)
        session.flusher.hurry()
        self._on_report(step=self._step, rank=self._rank, hang=dict(hang))

    def _note_end(self, upcoming: int) -> None:
        if (hang := self._hang) and upcoming > self._hung_step:
            self._hang = None
            self._journal.event(self._hung_step, "hang", **hang | {"ended": True})


def _latest_tensor(session: "Session") -> tuple[str | None, str | None]:
    """Return the kind and the layer of the latest tensor of the current step, if it has any."""
    rows = session.row_buffer.last_rows(session.step, _SHARED_ROWS)
    if not rows:
        return None, None
    # A layer and those around it may have the same output, and then the innermost is meant.
    same = [row for row in rows if (row[_SIZES] == rows[0][_SIZES]).all()] or rows[:1]
    found = [session.series_by_number[int(row[layout.SERIES])] for row in same]
    around = [s for s in found if s.kind == found[0].kind and s.layer.startswith(found[0].layer)]
    return found[0].kind, max((series.layer for series in around), key=len)
