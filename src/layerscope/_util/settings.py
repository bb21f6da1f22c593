"""Finds the hyperparameters in which runs differ, and formats their values."""

from collections.abc import Iterable, Mapping
from typing import Any

# The setting that most often explains a broken run.
_FIRST = "lr"


def names_in(settings: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return each name that any of the runs has, with the learning rate first."""
    names = dict.fromkeys(name for own in settings for name in own)
    return sorted(names, key=lambda name: name != _FIRST)


def differing(settings: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return the names whose values differ between runs, or that only some runs have.

    A run with no settings at all, such as one of format 1, tells nothing and is left out.
    """
    known = [own for own in settings if own]
    return [name for name in names_in(known) if len({_key(own.get(name)) for own in known}) > 1]


def setting_text(value: Any, digits: int | None = None) -> str:
    """Format a value, which is exact unless a float's significant ``digits`` are given."""
    if value is None:
        return "-"
    return f"{value:.{digits}g}" if digits and isinstance(value, float) else str(value)


def _key(value: Any) -> tuple[Any, ...]:
    """Return a key under which 1 equals 1.0 but not True, and NaN equals itself."""
    return (isinstance(value, bool), value) if value == value else ()
