"""Measures the time of a rank's own work in each step, so that a slow rank can be found."""

import functools
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from layerscope._frameworks.patches import substitute
from layerscope._frameworks.torch.distributed_internals import (
    blocking_calls,
)
from layerscope._record.session import Session


class _CollectiveWaits:
    """Adds up the seconds that the process spends waiting for collective operations."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a blocking function so that its time is added, once for nested calls."""

        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            offset = self.seconds - perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                self.seconds = offset + perf_counter()

        return timed


class ComputeTimer:
    """Records ``compute_seconds``: each step's time, without the waits for other ranks."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._began: float | None = None
        # DDP waits in C++, from its last gradient to the end of the backward pass.
        self._last_gradient: float | None = None
        self._on_gradient = session.boundary.guard_weakly("the step's time", self._note_gradient)
        self._hooks: list[RemovableHandle] = []
        self._waits = _CollectiveWaits()
        self._undos = [
            substitute(owner, name, self._waits.timed(getattr(owner, name)))
            for owner, name in blocking_calls()
        ]

    def follow(self, parameters: Sequence[Tensor]) -> None:
        """Hook the first and last trained parameter, one of which gets a pass's last gradient."""
        while self._hooks:
            self._hooks.pop().remove()
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        for parameter in trained[:1] + trained[1:][-1:]:
            self._hooks.append(parameter.register_post_accumulate_grad_hook(self._on_gradient))

    def note_forward(self) -> None:
        """Mark the start of a forward pass, and leave out the wait since the last backward pass."""
        if self._began is None:
            self._began = self._now()
        elif self._last_gradient is not None:
            self._began += self._now() - self._last_gradient
        self._last_gradient = None

    def note_step(self) -> None:
        """Record the time of the step that has ended, and start timing the next."""
        session, now = self._session, self._now()
        if self._began is not None and session.plan.recorded:
            seconds = (self._last_gradient or now) - self._began
            session.journal.scalar(session.step, "compute_seconds", seconds)
        self._began, self._last_gradient = now, None

    def detach(self) -> None:
        """Remove the hooks and the patches."""
        self.follow([])
        while self._undos:
            self._undos.pop()()

    def _note_gradient(self, _: Tensor) -> None:
        self._last_gradient = self._now()

    def _now(self) -> float:
        """Return the time on a clock that stands still during waits for collective operations."""
        return perf_counter() - self._waits.seconds
