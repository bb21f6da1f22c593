"""Splits a PyTorch step's time into phases: data, forward, backward, optimizer and validation.

Hooks show when a model's call, a backward pass or an optimizer's step is running. The time between
two of them is given to a phase by what comes before and after it.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from time import perf_counter
from typing import Any

import torch

from layerscope._frameworks.patches import substitute
from layerscope._frameworks.torch import internals
from layerscope._record.session import Session
from layerscope._record.steps import OPEN
from layerscope._record.timing import Seconds, StepTimer
from layerscope._record.torch.compiled.internals import leave_alone_uncompiled, leave_uncompiled
from layerscope._record.torch.device.timeline import DeviceTimeline
from layerscope._store.tables.recorder_scalars import (
    BACKWARD,
    DATA,
    FORWARD,
    OPTIMIZER,
    RECORDER,
    UNSPLIT,
    VALIDATION,
)


class _LoaderTime(threading.local):
    """The total time that the current thread has spent inside data loaders."""

    seconds = 0.0


_fetching = _LoaderTime()
_PHASE_NAMES = {FORWARD: "forward", BACKWARD: "backward", OPTIMIZER: "optimizer"}


class PhaseTimer(StepTimer):
    """The `StepTimer` for PyTorch, which takes a lap whenever the phase changes.

    On an accelerator, the laps are also marked by device events, since the host runs ahead.
    """

    knows_phases = True

    def __init__(self, session: Session) -> None:
        super().__init__(session.boundary, session.journal, session.device_rows)
        self._session = session
        # The phase that a hook has shown to be running, and the latest that ended in this step.
        self._running: str | None = None
        self._ended: str | None = None
        self._sees_forward = self._in_backward = False
        self._fetched = _fetching.seconds
        self._loader_seconds: float | None = None
        self._device: torch.device | None = None
        self._timeline: DeviceTimeline | None = None
        self._lap_device = session.boundary.guard("the step's time", DeviceTimeline.lap)

    @property
    def phase(self) -> str | None:
        return _PHASE_NAMES.get(self._running or "")

    def attach(self, undo: ExitStack) -> None:
        """Wrap autograd's backward entry point and the data loader's iterator, process-wide."""
        for (owner, name), wrap in (
            (internals.BACKWARD_ENTRY, self._timed_backward),
            (internals.LOADER_ENTRY, _timed_fetch),
        ):
            if original := getattr(owner, name, None):
                leave_alone_uncompiled(timed := functools.wraps(original)(wrap(original)))
                undo.callback(substitute(owner, name, timed))

    def follow(self, device: torch.device) -> None:
        """Time the phases on this device, which does the model's work."""
        if device != self._device and internals.PHASES.works:
            self._device, self._timeline = device, DeviceTimeline.of(device)
            if self._timeline is not None and not self._timeline.has_events:
                reason = f"they cannot be timed on {device.type} without waiting for it"
                self._journal.unobserved(self._session.step, "the phases of a step", reason)

    def begin_forward(self) -> None:
        """Start the forward phase. The time before it was data, unless it followed another call."""
        self._sees_forward = True
        follows_on = self._ended == FORWARD and _fetching.seconds == self._fetched
        self._switch(FORWARD, FORWARD if follows_on else DATA)

    def begin_validation(self, in_train_mode: bool) -> None:
        """Start timing a call that is not trained on.

        In train mode within an open step it counts as forward, since it may be making a target or a
        sample from the batch.
        """
        if in_train_mode and self._session.steps.state is OPEN:
            self.begin_forward()
        else:
            after_batch = in_train_mode and self._ended != VALIDATION
            self._switch(VALIDATION, DATA if after_batch else VALIDATION)

    def count_validation_as_forward(self) -> None:
        """Move this step's validation time to forward, since that pass was trained on after all."""
        seconds = self._seconds
        seconds[FORWARD] = seconds.get(FORWARD, 0.0) + seconds.pop(VALIDATION, 0.0)

    def end_call(self) -> None:
        """End the forward or validation phase, as the outermost call returns."""
        if self._running in (FORWARD, VALIDATION):
            self._switch(None, self._running)

    def begin_update(self, has_closure: bool = False) -> None:
        """Start the optimizer phase, as its ``step`` begins or its closure returns."""
        self._switch(OPTIMIZER, DATA if has_closure else OPTIMIZER)

    def end_update(self) -> None:
        """End the optimizer phase, as its ``step`` returns or calls its closure."""
        self._switch(BACKWARD if self._in_backward else None, OPTIMIZER)

    def end_by_hand(self) -> None:
        """Take the last lap at ``rec.step()``. Work since the backward pass counts as optimizer."""
        self._switch(None, OPTIMIZER if self._ended == BACKWARD else self._ended or UNSPLIT)

    def finish(self, step: int) -> None:
        """Write a complete step's phases, or only its total where they cannot be told apart."""
        seconds, loader, self._ended = self._take(), self._loader_seconds, None
        self._loader_seconds = None if loader is None else 0.0
        if self._timeline is None and internals.PHASES.works:
            self._send(step, seconds, loader)
        elif self._timeline and (measure := self._timeline.take()) and self._device_rows.in_use:
            # `measure` waits for the device, so it runs on the thread that collects device rows.
            self._device_rows.after_rows(lambda: self._write_measured(step, measure(), loader))
        else:
            own = seconds.pop(RECORDER)
            self._send(step, {RECORDER: own, UNSPLIT: sum(seconds.values())})

    def _write_measured(self, step: int, seconds: Seconds, loader: float | None) -> None:
        self._device_rows.timed_step = step, sum(seconds.values())
        self._write(step, seconds, loader)

    def _switch(self, running: str | None, between: str) -> None:
        """Take a lap, and note that ``running`` is the phase from now on.

        The lap goes to the phase that was running, or to ``between`` if none was.
        """
        phase = self._ended = self._running or between
        self._running = running
        own = self.lap(phase)
        if self._timeline is not None:
            self._lap_device(self._timeline, phase, own)
        if (fetched := _fetching.seconds) != self._fetched:
            if phase == DATA:
                self._loader_seconds = (self._loader_seconds or 0) + max(fetched - self._fetched, 0)
            self._fetched = fetched

    def _begin_backward(self) -> bool:
        """Start the backward phase, and tell whether it did.

        A backward pass inside a forward pass, an optimizer or another backward pass counts as that.
        """
        if self._running or not self._boundary.open or torch.compiler.is_compiling():
            return False
        # A scripted model's calls cannot be seen.
        self._switch(BACKWARD, FORWARD if self._sees_forward else UNSPLIT)
        self._in_backward = True
        return True

    def _end_backward(self) -> None:
        self._in_backward = False
        self._switch(None, BACKWARD)

    def _timed_backward(self, backward: Callable[..., Any]) -> Callable[..., Any]:
        """Return autograd's backward function, wrapped so that it is timed."""
        # These need no guard, which would double their cost: only a device's events can fail.
        leave_uncompiled(PhaseTimer._begin_backward)
        leave_uncompiled(PhaseTimer._end_backward)

        # The patch belongs to the process, and must not keep the recording alive.
        reference = weakref.ref(self)

        def timed(*args: Any, **kwargs: Any) -> Any:
            timer = reference()
            began = timer is not None and timer._begin_backward()
            try:
                return backward(*args, **kwargs)
            finally:
                if timer is not None and began:
                    timer._end_backward()

        return timed


def _timed_fetch(fetch: Callable[..., Any]) -> Callable[..., Any]:
    """Return a data loader's ``__next__``, wrapped so that its time is added up."""

    def timed(iterator: Any) -> Any:
        # Set from its earlier value, so that nested loaders count once.
        offset = _fetching.seconds - perf_counter()
        try:
            return fetch(iterator)
        finally:
            _fetching.seconds = offset + perf_counter()

    return timed
