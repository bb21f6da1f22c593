"""Reads from the autograd graph what happens to each layer's output.

That shows the functional operations between layers, which no module hook sees.
"""

import re
from typing import Any

from torch import Tensor

_MOST_VISITS = 200_000
_MOST_LISTED = 16
# These move or convert values without changing what they mean.
_TRANSPARENT = re.compile(
    r"(Unsafe)?View|Reshape(Alias)?|T|Transpose|Permute|(Uns|S)queeze|Expand|Clone|ToCopy|Alias"
)


class Survey:
    """Is shown each output in the order of execution."""

    def __init__(self) -> None:
        self.outputs: dict[str, dict[str, Any]] = {}
        self._names: dict[tuple[Any, int], list[str]] = {}
        self._visits = 0

    def add(self, name: str, layer: str, tensor: Tensor) -> None:
        node = tensor.grad_fn
        if node is None or self._visits > _MOST_VISITS:
            return
        self.outputs.setdefault(name, {"op": _operation(node), "ops": [], "feeds": [], "into": []})
        names = self._names.setdefault((node, tensor.output_nr), [])
        names.append(name)
        if len(names) == 1:
            self._trace_back(node, layer)

    def add_argument(self, layer: str, tensor: Tensor) -> None:
        """Note the outputs that a layer was handed as they were."""
        for name in self._names.get((tensor.grad_fn, tensor.output_nr), ()):
            _note(self.outputs[name]["into"], layer)

    def _trace_back(self, start: Any, layer: str) -> None:
        """Walk to the nearest earlier outputs, noting the operation that consumed each."""
        pending: list[tuple[Any, str | None]] = [(start, None)]
        seen = {start}
        while pending:
            node, consumer = pending.pop()
            self._visits += 1
            operation = _operation(node)
            if not _TRANSPARENT.fullmatch(operation):
                consumer = operation
            for edge in node.next_functions:
                if edge in self._names:
                    for name in self._names[edge]:
                        _note(self.outputs[name]["ops"], consumer)
                        _note(self.outputs[name]["feeds"], layer)
                elif edge[0] is not None and edge[0] not in seen:
                    seen.add(edge[0])
                    pending.append((edge[0], consumer))


def _operation(node: Any) -> str:
    return re.sub(r"Backward\d*$", "", node.name().rpartition("::")[2])


def _note(items: list[str], item: str | None) -> None:
    if item is not None and item not in items and len(items) < _MOST_LISTED:
        items.append(item)
