"""Reads and writes a run's hyperparameters, in files such as hparams/a000-r00000.json."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

from layerscope._store import manifest
from layerscope._store.filesystem.folder import Folder
from layerscope._store.tables.segments import Origin

Value = bool | int | float | str | None
Hparams = dict[str, Value]

_DIRECTORY = "hparams"
# JSON has no such numbers, so each is stored as {"float": "inf"}.
_NON_FINITE = ("nan", "inf", "-inf")


def write_hparams(
    folder: Folder, origin: Origin, given: Mapping[str, Value], found: Mapping[str, Value]
) -> None:
    """Store the values that the user gave and those that were found, replacing the writer's own."""
    content = {"given": _encoded(given), "found": _encoded(found)}
    folder.write(f"{_DIRECTORY}/{origin.name}.json", json.dumps(content, indent=2).encode())


def read_hparams(
    folder: Folder, last_attempt: int | None, on_damage: Callable[[str, Exception], None]
) -> Hparams:
    """Return the latest attempt's values, and those that the user gave only to earlier attempts.

    Of an attempt's ranks, the lowest counts.
    """
    origins = sorted(manifest.origins_in(folder, _DIRECTORY), reverse=True)
    lowest = {origin.attempt: origin for origin in origins}
    values: Hparams = {}
    is_latest = True
    for attempt, origin in lowest.items():
        if last_attempt is not None and attempt > last_attempt:
            continue
        name = f"{_DIRECTORY}/{origin.name}.json"
        try:
            content = json.loads(folder.read(name))
            for part in ("given", "found") if is_latest else ("given",):
                values |= {k: v for k, v in _decoded(content, part).items() if k not in values}
        except (OSError, ValueError, RecursionError) as error:
            on_damage(name, error)
        is_latest = False
    return values


def _encoded(values: Mapping[str, Value]) -> dict[str, Any]:
    return {
        name: {"float": str(x)} if isinstance(x, float) and not math.isfinite(x) else x
        for name, x in values.items()
    }


def _decoded(content: Any, part: str) -> Hparams:
    if not (isinstance(content, dict) and isinstance(content.get(part), dict)):
        raise ValueError(f"it has no {part!r}")
    values: Hparams = {}
    for name, value in content[part].items():
        if isinstance(value, dict) and value.get("float") in _NON_FINITE:
            values[name] = float(value["float"])
        elif not isinstance(value, dict | list):
            values[name] = value
    return values
