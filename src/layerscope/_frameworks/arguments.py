"""Reads the ``optimizer`` argument of ``watch``, which is alike in every framework."""

from collections.abc import Mapping, Sequence
from typing import Any

from layerscope._errors import UsageError


def listed(given: Any) -> list[Any]:
    """Return the optimizers of a list or a dict, the only one, or none."""
    if isinstance(given, Mapping):
        return list(given.values())
    # An optax optimizer is itself a tuple.
    if isinstance(given, list | tuple) and not hasattr(given, "update"):
        return list(given)
    return [] if given is None else [given]


def refuse_repeats(optimizers: Sequence[object]) -> None:
    if len(set(map(id, optimizers))) < len(optimizers):
        raise UsageError("The same optimizer is listed twice. List each once.")
