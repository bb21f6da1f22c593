"""The note in which a writer says which snapshots the size cap dropped."""

import json
from collections.abc import Collection
from typing import Any

from layerscope._store.folder import Folder
from layerscope._store.segments import Origin

_DIRECTORY = "thinned_snapshots"
_RULE = (
    "Drops the snapshot that leaves the smallest gap for its age, until the rest fit. "
    "Keeps the first, the latest and tagged ones."
)


def write(folder: Folder, origin: Origin, max_bytes: int, steps: Collection[int]) -> None:
    note = {"max_bytes": max_bytes, "rule": _RULE, "steps": sorted(steps)}
    name = f"{_DIRECTORY}/{origin.name}.json"
    folder.write(name, json.dumps(note).encode())


def read(folder: Folder) -> dict[str, Any] | None:
    """Return the latest cap, its rule and all the steps dropped; None if none were."""
    merged: dict[str, Any] | None = None
    steps: set[int] = set()
    for name in sorted(name for name in folder.list(_DIRECTORY) if name.endswith(".json")):
        try:
            note = json.loads(folder.read(f"{_DIRECTORY}/{name}"))
            steps.update(note["steps"])
        except (ValueError, KeyError, TypeError):
            note = {"damaged": f"{_DIRECTORY}/{name}"}
        merged = (merged or {}) | note | {"steps": sorted(steps)}
    return merged
