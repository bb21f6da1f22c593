"""The error boundary: the one place that stops a failure of the recorder reaching the training.

Every function that a framework calls is wrapped by `ErrorBoundary.guard`. This file has the
package's only catch-all ``except``.
"""

import contextlib
import copy
import dis
import os
import re
import sys
import warnings
import weakref
from collections.abc import Callable
from time import perf_counter
from types import MethodType
from typing import Any, cast

from layerscope._errors import (
    LayerscopeError,
    LayerscopeWarning,
    NonFiniteError,
    SkipLimitError,
    TrainingStoppedError,
)
from layerscope._record.journal import Journal
from layerscope._record.os_signals import interrupts
from layerscope._record.os_signals.interrupts import waiting as _waiting_handlers

_RAISE = dis.opmap["RAISE_VARARGS"]
# Local paths are kept out of a run, since they would name the user and the machine's mounts.
_LOCAL_PATH = re.compile(r"(?<![\w:/])/[^\s:]+")


class ErrorBoundary:
    """Turns each failure of a guarded function into a gap in the run, and warns once of it.

    It also adds up the time spent in guarded functions, which is the recorder's overhead.

    Attributes:
        open: Whether guarded functions run. Once it is False, they do nothing.
        seconds: The total time spent in them.
    """

    def __init__(self, journal: Journal, current_step: Callable[[], int]) -> None:
        self.open = True
        self.seconds = 0.0
        self._journal = journal
        self._current_step = current_step
        self._warned: set[str] = set()

    def guard(self, what: str, function: Callable[..., Any]) -> "Guarded":
        """Wrap a function so that it cannot raise. ``what`` names what a failure would lose."""
        return Guarded(self, what, function)

    def guard_weakly(self, what: str, method: Callable[..., Any]) -> "Guarded":
        """Like `guard` for a bound method, but without keeping its object alive.

        It is for process-wide hooks, which would otherwise hold the model for ever.
        """
        # Unlike `weakref.WeakMethod`, this costs no Python call of its own.
        bound = cast(MethodType, method)
        owner, function = weakref.ref(bound.__self__), bound.__func__

        def call(*arguments: Any) -> Any:
            return None if (alive := owner()) is None else function(alive, *arguments)

        return Guarded(self, what, call)

    def sibling(self, current_step: Callable[[], int] | None = None) -> "ErrorBoundary":
        """Return a boundary with the same warnings and gaps, but its own `seconds` and `open`."""
        other = copy.copy(self)
        other._current_step = current_step or self._current_step
        return other

    def lose(
        self,
        what: str,
        error: Exception,
        steps: tuple[int, int] | None = None,
        topic: str | None = None,
    ) -> None:
        """Record a gap for ``what`` over a range of steps, by default the current one, and warn.

        Losses that share a ``topic`` share one warning.
        """
        first, last = steps or (self._current_step(),) * 2
        self._journal.gap(first, last, what, _shareable_reason(error))
        reason = _printable(f"{type(error).__name__}: {error}")
        self.warn(
            topic or what,
            f"layerscope could not record {what} at step {first} ({reason}). Training goes on, "
            "and run.meta['gaps'] lists what is missing.",
        )

    def warn(self, topic: str, message: str) -> None:
        """Issue a `LayerscopeWarning`, unless one on this topic has been issued already."""
        if topic in self._warned:
            return
        self._warned.add(topic)
        try:
            warnings.warn(message, LayerscopeWarning, stacklevel=2)
        except LayerscopeWarning:
            # Warnings have been made errors, and this one must still not end the training.
            print(f"LayerscopeWarning: {message}", file=sys.stderr)


class Guarded:
    """A function behind an `ErrorBoundary`, which is safe to hand to a framework as a hook.

    It returns None when it fails. Only the errors that the user's options ask for pass through.
    """

    __slots__ = ("__weakref__", "_boundary", "_function", "_what")

    def __init__(self, boundary: ErrorBoundary, what: str, function: Callable[..., Any]) -> None:
        self._boundary, self._what, self._function = boundary, what, function

    @interrupts.protect
    def __call__(self, *arguments: Any) -> Any:
        boundary = self._boundary
        if not boundary.open:
            return None
        # Set from its earlier value rather than added to, so that nested calls count once.
        offset = boundary.seconds - perf_counter()
        try:
            return self._function(*arguments)
        except (NonFiniteError, SkipLimitError, TrainingStoppedError):
            raise
        except Exception as error:  # noqa: BLE001
            boundary.lose(self._what, error)
            return None
        finally:
            boundary.seconds = offset + perf_counter()
            if _waiting_handlers:
                interrupts.run_waiting()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a standard-library no-op, in case a copy of a model takes our hooks."""
        return getattr, (contextlib.nullcontext(), "__exit__")


class QuietBoundary(ErrorBoundary):
    """A boundary around an experiment on the user's code, where a failure is only a result.

    Attributes:
        reason: What the latest failure was, in words that are safe to store.
    """

    def __init__(self) -> None:
        super().__init__(Journal(), int)
        self.reason: str | None = None

    def lose(self, what: str, error: Exception, *_: Any, **__: Any) -> None:
        self.reason = _shareable_reason(error)


# A frame with this code lies around everything that the recorder does in a hook.
GUARDED_CODE = Guarded.__call__.__code__


def _shareable_reason(error: Exception) -> str:
    """Return a description of an error that is safe to store in a run that may be shared.

    Its message is left out unless layerscope wrote it, since it may quote the user's data.
    """
    name = type(error).__name__
    if isinstance(error, OSError) and error.errno:
        return f"{name}: {os.strerror(error.errno)}"
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    home = trace.tb_frame.f_globals.get("__name__", "") if trace else __name__
    # In our own frames, a built-in such as `float` raises with the value in its message.
    is_raised = not trace or trace.tb_frame.f_code.co_code[trace.tb_lasti] == _RAISE
    if isinstance(error, LayerscopeError) or (home.startswith("layerscope.") and is_raised):
        return _printable(f"{name}: {_LOCAL_PATH.sub('<path>', str(error))}")
    return name


def _printable(text: str) -> str:
    return text[:500].encode(errors="replace").decode()
