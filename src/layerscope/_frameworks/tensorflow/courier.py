"""Brings messages from a step to the host, in order: at once, by a callback, or by the ring."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from layerscope._errors import NonFiniteError
from layerscope._frameworks.tensorflow import internals
from layerscope._frameworks.tensorflow.ring import Ring
from layerscope._record.boundary import Boundary


class Courier:
    def __init__(self, boundary: Boundary) -> None:
        self.ring = Ring()
        self._boundary = boundary
        self._lock = threading.RLock()
        self._is_draining = False
        self._alarm: NonFiniteError | None = None

    def catch_up(self) -> None:
        self._drain()
        alarm, self._alarm = self._alarm, None
        if alarm:
            raise alarm

    def post(
        self, reader: Callable[..., None], values: Sequence[Any], packs: bool, vital: bool = False
    ) -> list[Any]:
        """Have the host call ``reader`` with these arrays. Return the operations that do so."""
        if tf.executing_eagerly():
            self._deliver(reader, values)
            return []
        if packs:
            self.ring.write(reader, values, vital)
            return []

        def arrive(_: Any, *arrived: Any) -> list[Any]:
            self._hold_alarm(self._deliver, reader, arrived)
            return []

        return [internals.call_host(arrive, [self.ring.cursor.handle, *values])]

    def _deliver(self, reader: Callable[..., None], values: Sequence[Any]) -> None:
        def deliver() -> None:
            with self._lock:
                self._drain()
                reader(*map(internals.view, values))

        self._boundary.guard("tensors", deliver)()

    def _drain(self) -> None:
        with self._lock:
            if not self.ring.in_use or self._is_draining:
                return
            self._is_draining = True
            try:
                with internals.eagerly(), internals.untaped():
                    for reader, arrays in self.ring.drain(self._note_overflow):
                        self._hold_alarm(reader, *arrays)
            finally:
                self._is_draining = False

    def _hold_alarm(self, function: Callable[..., None], *arguments: Any) -> None:
        """Raised inside a graph, it would become TensorFlow's error; in the ring, lose the rest."""
        try:
            function(*arguments)
        except NonFiniteError as error:
            self._alarm = self._alarm or error

    def _note_overflow(self, steps_lost: bool) -> None:
        what = "some steps, so later ones are numbered too low" if steps_lost else "some tensors"
        reason = "one call of a compiled function sent more than its buffer holds; it now grows"
        self._boundary.lose(what, OverflowError(reason))
