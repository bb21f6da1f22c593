"""Identifies what is recorded: one series for each kind of each tensor, through all steps.

A `Series` is the fixed label of such rows, such as the "grad" of "fc1.weight". A `TensorSeries`
adds what recording has to remember about it from one step to the next.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from layerscope._record.traced_passes import TracedPass
from layerscope._stats.row_buffer import UnitHistories, UpdateBaseline
from layerscope._stats.rows import Series
from layerscope._stats.updates.check import UpdateCheck

# A tensor that is not repeated by the next one this many times running is no longer remembered.
REUSE_TRIES = 2


@dataclass(eq=False, slots=True)
class TensorSeries:
    """One kind of one tensor, with the state that recording it needs, in any framework.

    Code that records a tensor is told the `TensorSeries` to record it under, as its ``target``.
    """

    series: Series
    # The axis along which a layer's units (features or channels) lie, to count the idle ones.
    unit_axis: int | None = None
    # The other names of a tensor that is shared.
    aliases: Sequence[str] = ()
    # Whether it gets statistics on every recorded step, whatever kinds the options choose.
    always: bool = False
    # For a gradient or an update, the series of the tensor itself. Set by `Receiver`.
    source: "TensorSeries | None" = None
    # For each call of the layer, how long each unit has been idle.
    histories: UnitHistories = field(default_factory=UnitHistories)
    # Whether the run has been told its shape and dtype.
    announced: bool = False

    # For an update: the step in which the weight was last remembered, either as a sample (the
    # baseline) or as a whole copy. The check is there while the sample is less than the weight.
    remembered_in: int = -1
    baseline: UpdateBaseline | None = None
    copy: Any = None
    check: UpdateCheck | None = None

    # In Keras and JAX: the step in which it last arrived, and how often it has in that step.
    step: int = -1
    calls: int = 0
    # In a result of `at`: the forward pass, and the series that keeps the state.
    site: TracedPass | None = None
    base: "TensorSeries | None" = None

    # In PyTorch: for a layer's input or output, the series of its gradient.
    gradient: "TensorSeries | None" = None
    # By a pipeline's micro-batch, the calls made in a reentrant checkpoint, whose gradients reach
    # the recomputed tensors.
    checkpointed_calls: dict[int, list[int]] = field(default_factory=dict)
    # How many more times its row is remembered, in case the next tensor is the same one.
    reuse_tries: int = REUSE_TRIES

    def at(self, site: TracedPass) -> "TensorSeries":
        """Return this series of a layer's tensor, tied to one traced forward pass."""
        shared = self.series, self.unit_axis, self.aliases, self.always, self.source, self.histories
        return TensorSeries(*shared, site=site, base=self)

    def keep_copy(self, weight: Any) -> None:
        """Drop the sampled baseline, and keep this copy of the weight, if any, in its place."""
        self.copy, self.baseline, self.check = weight, None, None

    def baseline_for(self, code: int, count: int) -> UpdateBaseline | None:
        """Return the baseline, if it was taken from a weight of this dtype code and size."""
        found = self.baseline
        return found if found and found.code == code and found.count == count else None


class SeriesRegistry:
    """All of a run's `Series`. It numbers them, since a row holds its series only as a number."""

    def __init__(self) -> None:
        # By number.
        self.entries: list[Series] = []
        self._by_name: dict[tuple[str, str, int, int, bool], Series] = {}
        self._by_layer: dict[str, Series] = {}
        self._lock = threading.Lock()

    def series(
        self,
        kind: str,
        name: str,
        layer: str,
        part: int = 0,
        parts: int = 1,
        is_validation: bool = False,
    ) -> Series:
        """Return the series with these labels, adding it if it is new. Any thread may call this."""
        found = self._by_name.get(key := (kind, name, part, parts, is_validation))
        if found is not None:
            return found
        with self._lock:
            if key not in self._by_name:
                labels = kind, storable(name), storable(layer), part, parts, is_validation
                self.entries.append(Series(len(self.entries), *labels))
                self._by_name[key] = self.entries[-1]
                if not is_validation:
                    self._by_layer.setdefault(layer, self.entries[-1])
            return self._by_name[key]

    def any_of(self, layer: str) -> Series | None:
        """Return one of a layer's series in training, or None if it has none."""
        return self._by_layer.get(layer)


def storable(text: str) -> str:
    """Return a name with "?" for what UTF-8 cannot hold, which would make a whole flush fail."""
    return text if text.isascii() else text.encode(errors="replace").decode()
