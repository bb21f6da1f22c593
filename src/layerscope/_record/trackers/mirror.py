"""Keeps in the run the scalars that a tracked program sends to its trainer or its trackers."""

import numbers
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from layerscope._record.boundary import ErrorBoundary
from layerscope._record.series import storable
from layerscope._record.session import Session
from layerscope._record.steps import IDLE
from layerscope._record.trackers.calls import Call, TrackerCalls
from layerscope._record.trackers.trainers import TrainerCalls

_RESERVED = re.compile(r"step|loss(/\d+)?")
# A program may put a counter into its names.
_MOST_NAMES = 1000
# Lightning's TensorBoardLogger writes -1 under this name, to make room for a metric.
_PLACEHOLDER = "hp_metric"


def unreserved(name: str) -> str:
    """Return the name for a trainer's or tracker's scalar. A run has its own loss and step."""
    return f"logged_{name}" if _RESERVED.fullmatch(name) else name


class ScalarMirror:
    """Writes each number that the program logs under the step that the training has reached.

    A tracker's own step is ignored, since it may count epochs, samples, tokens or calls. The values
    go straight to the journal, because an average that is NaN says nothing of the current step.
    """

    def __init__(self) -> None:
        self._session: Session | None = None
        # The latest of each value that came while there was no run, such as a first validation's.
        self._early: dict[str, float] = {}
        # By name: the name in the run, the latest step, and who sent it in that step, unless early.
        self._known: dict[str, tuple[str, int, str]] = {}

    def listen(
        self,
        guard: Callable[[Callable[..., object]], Callable[..., None]],
        boundary: ErrorBoundary,
        undo: ExitStack,
    ) -> None:
        """Listen to the program until ``undo`` is closed. ``guard`` wraps the listeners."""
        trainers = TrainerCalls(guard(partial(self._keep, "trainer")), boundary, undo)
        TrackerCalls(guard(partial(self._on_call, trainers)), boundary, undo)
        undo.callback(setattr, self, "_session", None)

    def follow(self, session: Session) -> None:
        """Write to this run from now on."""
        self._session, self._known, early, self._early = session, {}, self._early, {}
        self._keep("", early)

    def _on_call(self, trainers: TrainerCalls, call: Call) -> None:
        values = call.values.items()
        self._keep(call.tracker, {k: x for k, x in values if not trainers.is_repeat(str(k), x)})

    def _keep(self, sender: str, values: Mapping[str, Any]) -> None:
        session = self._session if self._session and self._session.is_open else None
        for name, value in values.items():
            if name == _PLACEHOLDER or (number := _number(value, session)) is None:
                continue
            if session:
                self._write(session, sender, storable(str(name)), number)
            elif name in self._early or len(self._early) < _MOST_NAMES:
                self._early[name] = number

    def _write(self, session: Session, sender: str, name: str, number: Any) -> None:
        steps, journal = session.steps, session.journal
        step = max(steps.number - (steps.state is IDLE), steps.first)
        if name in self._known:
            stored, latest, first_sender = self._known[name]
            if latest == step and first_sender not in (sender, ""):
                return  # The program sends the same to several trackers.
        elif len(self._known) < _MOST_NAMES:
            stored = f"logged_{name}" if name in journal.user_names else unreserved(name)
        else:
            reason = f"only the first {_MOST_NAMES} names are kept"
            journal.unobserved(step, "some of the trackers' scalars", reason)
            return
        self._known[name] = stored, step, sender
        session.device_rows.when_known(partial(journal.scalar, step, stored, source="user"), number)


def _number(value: Any, session: Session | None) -> Any:
    """Return a value as a float, or as a tensor that the session can read without waiting.

    Return None if it is not a single number, or is on another device.
    """
    torch, tf = sys.modules.get("torch"), sys.modules.get("tensorflow")
    if torch and type(value) in (torch.Tensor, torch.nn.Parameter):
        if value.numel() != 1 or value.is_complex() or value.layout != torch.strided:
            return None
        if session and session.device_rows.holds(value):
            return value
        value = value.item() if value.is_cpu else None
    elif tf and isinstance(value, tf.Tensor | tf.Variable) and tf.executing_eagerly():
        value = value.numpy() if "CPU" in value.device and value.shape.num_elements() == 1 else None
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return None
    return None if isinstance(value, int) and abs(value) > sys.float_info.max else float(value)
