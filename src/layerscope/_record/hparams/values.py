"""Turns nested settings into flat names and plain values."""

import dataclasses
import numbers
import os
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

from layerscope._store.hparams import Hparams

MOST_VALUES = 1000
MOST_NAME_CHARACTERS = 200
MOST_TEXT_CHARACTERS = 1000
MOST_LEVELS = 10


def checked(given: Any) -> Hparams:
    """Return the user's ``hparams`` as a flat dict, or raise a ValueError that says what is wrong."""
    if not isinstance(given, Mapping):
        raise ValueError("it should be a dict")
    flat: Hparams = {}
    for name, value in _leaves(given, ()):
        if name in flat:
            raise ValueError(f"{name!r} is given twice")
        if len(flat) == MOST_VALUES:
            raise ValueError(f"it has more than {MOST_VALUES:,} values")
        flat[name] = value
    return flat


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    name = ".".join(path)
    if len(path) > MOST_LEVELS or len(name) > MOST_NAME_CHARACTERS:
        raise ValueError(f"{name!r:.80} is nested too deeply, or too long a name")
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = vars(value)
    if isinstance(value, Mapping | list | tuple):
        for key, member in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(member, (*path, str(key)))
    elif isinstance(value, Enum):
        yield name, value.name
    elif value is None or isinstance(value, bool):
        yield name, value
    elif isinstance(value, str | os.PathLike):
        yield name, str(value)[:MOST_TEXT_CHARACTERS]
    elif isinstance(value, numbers.Real):
        yield name, int(value) if isinstance(value, numbers.Integral) else float(value)
    else:
        raise ValueError(f"{name!r} is a {type(value).__name__}. Give a number, a boolean or text")
