"""Lists a run's stored tensors, and shrinks a slice of one to a picture for the Tensors tab."""

import math
import re
from typing import Any

import numpy as np

from layerscope._errors import NotRecordedError, UsageError
from layerscope._query.buckets import to_float32
from layerscope._query.statistics import Array
from layerscope._render.shrink import shrink
from layerscope._store.snapshots.reader import SnapshotReader
from layerscope._store.snapshots.slicing import parse_index
from layerscope._util.text import counted

_MOST_CELLS = 256
_TILE_ELEMENTS = 4_000_000
_NUMBER = r"\s*(-?\d{1,15})?\s*"


def stored_steps(reader: SnapshotReader) -> dict[str, dict[str, list[int]]]:
    """Return the steps at which each tensor was stored, by kind and name."""
    steps: dict[str, dict[str, list[int]]] = {}
    columns = reader.rows().select(["kind", "name", "step"]).to_pydict()
    for kind, name, step in dict.fromkeys(zip(*columns.values(), strict=True)):
        steps.setdefault(kind, {}).setdefault(name, []).append(step)
    return steps


def picture(
    reader: SnapshotReader, kind: str, name: str, step: int | None, index: str | None
) -> dict[str, Any]:
    """Return a slice of a stored tensor as at most 256 by 256 cells, with its shape and extremes.

    ``index`` is text such as ``3,:,0:64``, and by default takes the last two axes. With no
    ``step``, the latest snapshot is shown. Of several calls, the first is shown.
    """
    if not (calls := reader.find(kind, name, step)):
        where = "" if step is None else f" at step {step}"
        raise NotRecordedError(f"No {kind} named {name!r:.200} is stored{where}.")
    found = min(calls, key=lambda item: (-item.mark.step, item.call))
    shape = found.stored.shape
    parts = index.split(",") if index and index.strip() else ["0"] * (len(shape) - 2)
    parts += [":"] * (len(shape) - len(parts))
    items = tuple(map(_parse_part, parts))
    _check_fit(items, shape)
    places, _ = parse_index(items, shape)
    axes = [axis for axis, item in enumerate(items) if isinstance(item, slice)]
    if len(axes) > 2:
        raise UsageError(f"An index may leave two axes free, and {index!r:.80} leaves {len(axes)}.")
    height, width = [1, 1, *(len(places[axis]) for axis in axes)][-2:]
    least, most = math.inf, -math.inf

    def read(*tile: slice) -> Array:
        nonlocal least, most
        wanted = list(places)
        for axis, span in zip(reversed(axes), reversed(tile), strict=False):
            wanted[axis] = places[axis][span]
        values = _real(reader.read(found, wanted)).reshape([s.stop - s.start for s in tile])
        finite = np.isfinite(values)
        least = min(least, float(values.min(initial=np.inf, where=finite)))
        most = max(most, float(values.max(initial=-np.inf, where=finite)))
        return values

    cells, block = shrink(read, (height, width), _MOST_CELLS, _TILE_ELEMENTS)
    return {
        "shape": list(shape),
        "dtype": found.stored.dtype,
        "step": found.mark.step,
        "index": ",".join(part.strip() for part in parts),
        # Along each axis: one position, or the start, stop and step of several.
        "places": [
            [place.start, place.stop, place.step] if axis in axes else place.start
            for axis, place in enumerate(places)
        ],
        "rows": cells.shape[0],
        "columns": cells.shape[1],
        "row_stride": block[0],
        "column_stride": block[1],
        "values": np.where(np.isfinite(cells), to_float32(cells), cells).astype(np.float32),
        "min": least if least <= most else None,
        "max": most if least <= most else None,
    }


def _check_fit(items: tuple[int | slice, ...], shape: tuple[int, ...]) -> None:
    """Refuse an index that does not fit a shape, in the terms in which it was typed."""
    if len(items) > len(shape):
        raise UsageError(
            f"The slice has {counted(len(items), 'part')}, which is too many for the shape "
            f"{list(shape)}. Give one for each axis."
        )
    for axis, (item, length) in enumerate(zip(items, shape, strict=True)):
        if isinstance(item, int) and not -length <= item < length:
            raise UsageError(
                f"{item} is outside axis {axis} of the shape {list(shape)}. "
                f"Give a number below {length}."
            )


def _parse_part(text: str) -> int | slice:
    """Parse one axis of an index: a number, or a range such as ``0:64``."""
    match = re.fullmatch(f"{_NUMBER}(?:(:){_NUMBER}(?::\\s*([1-9]\\d{{0,14}})?\\s*)?)?", text)
    if match is None or not (match[1] or match[2]):
        raise UsageError(f"{text!r:.40} is not a number or a range. An index is like 3,:,0:64.")
    if not match[2]:
        return int(match[1])
    return slice(*(int(end) if end else None for end in match.group(1, 3, 4)))


def _real(values: Array) -> Array:
    """Convert to float64, taking the magnitude of complex numbers."""
    with np.errstate(invalid="ignore"):
        return (np.abs(values) if values.dtype.kind == "c" else values).astype(np.float64)
