"""The package's errors and warnings, and helpers for their messages.

Each error also derives from the built-in exception that fits its cause.
"""

import difflib
import operator
from bisect import bisect_left
from collections.abc import Iterable
from contextlib import suppress
from typing import Any


class LayerscopeError(Exception):
    """The base class of every error that a user can cause. The message names the cause and the fix.

    Examples:
        >>> try:
        ...     layerscope.open_run("no-such-run")
        ... except layerscope.LayerscopeError as error:
        ...     print(isinstance(error, FileNotFoundError))
        True
    """


class LayerscopeWarning(UserWarning):
    """The warning that something could not be recorded or read, while the rest goes on.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", layerscope.LayerscopeWarning)
        ...     run = layerscope.open_run(example_run)  # Would raise if a file were damaged.
    """


class UsageError(LayerscopeError, ValueError):
    """An option or argument has a value that cannot work."""


class UnsupportedError(LayerscopeError, TypeError):
    """An object is not of a type that layerscope can handle."""


class NotRecordedError(LayerscopeError, KeyError):
    """The run does not hold what was asked for."""

    def __str__(self) -> str:
        # KeyError would wrap the message in quotes.
        return str(self.args[0])


class NotFoundError(LayerscopeError, FileNotFoundError):
    """There is no run or file at the path."""


class RunExistsError(LayerscopeError, FileExistsError):
    """The path already holds a run, or other files."""


class StorageError(LayerscopeError, OSError):
    """The path cannot be read or written."""


class DeniedError(StorageError, PermissionError):
    """The store works, and refuses this request."""


class FormatError(LayerscopeError, ValueError):
    """Stored data is damaged, or in a format that this version cannot read."""


class MissingPackageError(LayerscopeError, ImportError):
    """An optional package is needed, and is not installed."""


class NonFiniteError(LayerscopeError, FloatingPointError):
    """Raised under ``on_non_finite="raise"``, when a NaN or infinity is about to reach the weights.

    Examples:
        >>> import torch
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> try:
        ...     with layerscope.watch(model, optimizer, on_non_finite="raise", quiet=True):
        ...         model(torch.full((1, 2), torch.nan)).sum().backward()
        ...         optimizer.step()
        ... except layerscope.NonFiniteError:
        ...     print("The weights are finite:", bool(model.weight.isfinite().all()))
        The weights are finite: True
    """


class SkipLimitError(LayerscopeError, RuntimeError):
    """Raised by ``optimizer.step()`` once ``max_skips`` updates in a row have been skipped.

    Examples:
        >>> import torch
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> try:
        ...     with layerscope.watch(model, optimizer, on_non_finite="skip", quiet=True):
        ...         for step in range(100):
        ...             model(torch.full((1, 2), torch.nan)).sum().backward()
        ...             optimizer.step()
        ... except layerscope.SkipLimitError:
        ...     print("Stopped at step", step)
        Stopped at step 19
    """


class TrainingStoppedError(LayerscopeError, RuntimeError):
    """Raised between two steps of a loop of your own, at a finding that ``stop_on`` names.

    Examples:
        >>> import torch
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> try:
        ...     with layerscope.watch(model, optimizer, stop_on="error", quiet=True) as rec:
        ...         while True:
        ...             model(torch.full((1, 2), torch.nan)).sum().backward()
        ...             optimizer.step()
        ... except layerscope.TrainingStoppedError:
        ...     print(layerscope.open_run(rec.path).meta["status"])
        stopped
    """


class UnhealthyError(LayerscopeError, AssertionError):
    """A run did not pass `assert_healthy`, because of the `Finding` objects in ``findings``."""

    findings: list[Any]


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence naming the closest choice, with a leading space, or nothing."""
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def nearest(steps: Iterable[int], step: int) -> str:
    """Name the steps on either side of a missing one, as in "10 and 20"."""
    ordered = sorted(set(steps))
    after = bisect_left(ordered, step)
    return " and ".join(map(str, ordered[max(after - 1, 0) : after + 1]))


def whole_number(value: Any, argument: str) -> int:
    """Return an argument as an int. True and False are refused, as surely a mistake."""
    if not isinstance(value, bool):
        with suppress(TypeError):
            return operator.index(value)
    raise UsageError(f"{argument} must be a whole number; got {value!r:.80}.")
