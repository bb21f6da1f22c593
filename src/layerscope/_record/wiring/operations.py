"""The loss record, which writes a step's operations from the inputs to the loss as a graph.

An operation is a dict. The manual's page on the format lists its keys.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from layerscope._record.journal import Journal
from layerscope._record.wiring.samples import Array, Figures, rounded, value_figures

Operation = dict[str, Any]

# How many elements of an operation's result its figures come from.
SAMPLED_ELEMENTS = 1024
_MOST_WRITTEN = 3000
_GROWTH = 4


def next_traced(number: int) -> int:
    """Return the number of the step to trace after this one: 0, 2, 8, 32, 128 and so on."""
    return max(number * _GROWTH, 2)


def result_figures(samples: Sequence[Array]) -> list[Figures]:
    """Return the figures of samples of operations' results, which have kept their axes.

    A step has a thousand results but few shapes, so those of one shape are measured together.
    """
    alike = defaultdict(list)
    for place, values in enumerate(samples):
        alike[values.shape, values.dtype].append(place)
    found: dict[int, Figures] = {}
    for (shape, dtype), places in alike.items():
        stack = np.stack([samples[place] for place in places])
        with np.errstate(all="ignore"):
            figures = value_figures(stack.reshape(len(stack), -1))
            if dtype.kind == "f" and len(shape) > 1 and shape[0] > 1:
                spreads = stack.std(1, dtype=np.float64).reshape(len(stack), -1).mean(1)
                for each, spread in zip(figures, spreads.tolist(), strict=True):
                    each["spread"] = spread
            elif dtype.kind in "iu" and stack[0].size >= 16:
                for each, values in zip(figures, stack, strict=True):
                    each["top_share"] = np.unique(values, return_counts=True)[1].max() / values.size
        found.update(zip(places, rounded(figures), strict=True))
    return [found[place] for place in range(len(samples))]


def write_operations(journal: Journal, step: int, operations: Sequence[Operation]) -> None:
    """Write the ``operations`` event.

    Of too long a graph, it keeps the ends and what is outside the layers.
    """
    kept = list(range(len(operations)))
    if len(kept) > _MOST_WRITTEN:
        outside = [place for place in kept if "layer" not in operations[place]]
        third = _MOST_WRITTEN // 3
        kept = sorted({*kept[:third], *kept[-third:], *outside[-third:]})
    places = {old: new for new, old in enumerate(kept)}
    written = [
        operations[old] | {"in": [places.get(source) for source in operations[old]["in"]]}
        for old in kept
    ]
    journal.event(step, "operations", operations=written)
