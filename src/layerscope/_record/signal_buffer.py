"""`SignalBuffer`, which combines a step's signals and holds them until they are written."""

import threading
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from layerscope._stats.signals import SIGNALS
from layerscope._store.tables.parquet import NO_INDEX, SIGNAL_SCHEMA


@dataclass(slots=True)
class _Measured:
    """One signal of one layer in one step: a value for each index from ``first`` on."""

    values: list[float]
    weight: float
    first: int


class SignalBuffer:
    """The signals of the steps that have not been written. Any thread may add to it."""

    def __init__(self) -> None:
        self._steps: dict[int, dict[tuple[str, str], _Measured]] = {}
        self._released = -1
        self._lock = threading.Lock()

    def add(
        self,
        step: int,
        name: str,
        layer: str,
        values: ArrayLike,
        weight: float = 1.0,
        first: int = 0,
    ) -> None:
        """Add one value, or one for each head or expert from the index ``first`` on.

        Several calls of a layer in a step are combined, each by its ``weight``, such as its
        number of tokens. A call with another number of values than the first one is left out.
        """
        new = [values] if type(values) is float else np.asarray(values, float).ravel().tolist()
        with self._lock:
            own = self._steps.setdefault(step, {})
            if (known := own.get((name, layer))) is None:
                own[name, layer] = _Measured(new, weight, first)
            elif len(known.values) == len(new):
                share = weight / (known.weight + weight)
                known.values = _combine(name, np.array(known.values), np.array(new), share).tolist()
                known.weight += weight

    def add_each(self, step: int, name: str, layers: list[str], values: list[float]) -> None:
        """Add one value for each of many layers. It replaces any that the step already has."""
        pairs = zip(layers, values, strict=True)
        new = {(name, layer): _Measured([value], 1.0, 0) for layer, value in pairs}
        with self._lock:
            self._steps.setdefault(step, {}).update(new)

    def release(self, step: int) -> None:
        """Let the steps up to this one be written, since nothing more will be added to them."""
        self._released = max(self._released, step)

    def take(self) -> pa.Table | None:
        """Remove the released steps and return their rows, or None if there are none."""
        with self._lock:
            due = {s: self._steps.pop(s) for s in list(self._steps) if s <= self._released}
        entries = [(step, *key, each) for step, own in due.items() for key, each in own.items()]
        if not entries:
            return None
        # `zip(*entries)` would make an iterator for each, and so bring on a garbage collection.
        columns: list[Any] = [[entry[at] for entry in entries] for at in range(4)]
        steps, names, layers, measured = columns
        sizes = np.array([len(each.values) for each in measured])
        firsts = [
            each.first if SIGNALS[name].index else NO_INDEX
            for name, each in zip(names, measured, strict=True)
        ]
        owners = np.repeat(np.arange(len(sizes)), sizes)
        indices = np.arange(len(owners)) + (firsts - np.cumsum(sizes) + sizes)[owners]
        with np.errstate(over="ignore"):
            values = np.array([value for each in measured for value in each.values], np.float32)
        labels = (pa.array(each).dictionary_encode().take(owners) for each in (names, layers))
        columns = [np.array(steps)[owners], *labels, indices, values]
        return pa.table(columns, names=SIGNAL_SCHEMA.names).cast(SIGNAL_SCHEMA)


def _combine(
    name: str, old: NDArray[np.float64], new: NDArray[np.float64], share: float
) -> NDArray[np.float64]:
    """Return two calls' values as one. ``share`` is the weight of the new one."""
    with np.errstate(all="ignore"):
        if SIGNALS[name].combined_by == "max":
            return np.maximum(old, new)
        if SIGNALS[name].combined_by == "rms":
            return np.sqrt((1 - share) * old**2 + share * new**2)
        return (1 - share) * old + share * new
