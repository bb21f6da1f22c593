"""`LayerRegistry`, which holds what a JAX recording knows of its model's layers and weights.

A JAX program has no model object to walk. The layers come from the paths of the weights, and from
the modules that are seen as a step is traced.
"""

from collections import Counter
from collections.abc import Iterable
from math import prod
from typing import Any

from layerscope._frameworks.jax.trees import Leaf, ParameterEntry, ParameterLayout, TreePath
from layerscope._frameworks.layer_filter import LayerFilter, LayerNames
from layerscope._record.jax.receiver import JaxReceiver
from layerscope._record.series import TensorSeries


class LayerRegistry:
    """The layers and weights of a JAX model that are known so far, and which the options choose."""

    def __init__(self, layout: ParameterLayout, receiver: JaxReceiver) -> None:
        self.layout, self.receiver = layout, receiver
        # Whether a pass under Flax's `DynamicScale` has been traced.
        self.has_loss_scaler = False
        self.filter = LayerFilter(receiver.session.options)
        self._types: dict[str, type | None] = {"": None}
        self._sizes: Counter[str] = Counter()
        # The names of the weights that a `shard_map` splits among the devices.
        self._split: set[str] = set()
        for entry in layout.entries.values():
            self.add(entry.layer)
            self._sizes[entry.layer] += prod(entry.shape) * (entry.kind == "weight")

    def add(self, layer: str, kind: type | None = None) -> None:
        """Register a layer by its path, with its class if that is known, and all its parents."""
        self._types[layer] = kind or self._types.get(layer)
        while (layer := layer.rpartition("/")[0]) not in self._types:
            self._types[layer] = None

    def candidates(self) -> list[LayerNames]:
        """Return every known layer in the form that the layer filter takes."""
        return [candidate(layer, kind) for layer, kind in self._types.items()]

    def chooses(self, layer: str) -> bool:
        """Tell whether the options select a layer."""
        return self.filter.chooses(candidate(layer, self._types.get(layer)))

    def chooses_leaf(self, prefix: TreePath, leaf: Leaf) -> bool:
        """Tell whether to record a weight: its layer is selected, and it is whole."""
        entry = self.layout.entry(prefix, leaf)
        return self.chooses(entry.layer) and not self.is_shard(entry, leaf)

    def is_shard(self, entry: ParameterEntry, leaf: Leaf) -> bool:
        """Tell whether a value is only one device's part of its weight."""
        return entry.name in self._split and leaf.value.shape != entry.shape

    def note_shards(self, prefix: TreePath, leaves: Iterable[Leaf]) -> None:
        """Mark as unobserved the weights that a ``shard_map`` splits, given their gradients in it.

        The statistics of a shard are not those of its weight.
        """
        for leaf in leaves:
            entry, shape = self.layout.entry(prefix, leaf), leaf.value.shape
            # `pmap` takes a leading axis of replicas away instead.
            if len(shape) == len(entry.shape) and shape != entry.shape:
                self._split.add(entry.name)
                what = f"the gradient and update of {entry.name!r}"
                reason = "inside a shard_map, each device has only a part of the weight"
                self.receiver.journal.unobserved(self.receiver.session.steps.number, what, reason)

    def tensor_series(self, kind: str, entry: ParameterEntry) -> TensorSeries:
        return self.receiver.tensor_series(kind, entry.name, entry.layer)

    def select(
        self, kind: str | None, prefix: TreePath, leaves: Iterable[Leaf]
    ) -> tuple[list[TensorSeries], list[Any]]:
        """Return the series and the values of the leaves to record.

        The series are of ``kind``, or with None, of each leaf's own kind.
        """
        chosen = [leaf for leaf in leaves if self.chooses_leaf(prefix, leaf)]
        targets = [
            self.tensor_series(kind or leaf.kind, self.layout.entry(prefix, leaf))
            for leaf in chosen
        ]
        return targets, [leaf.value for leaf in chosen]

    def publish(self, step: int) -> None:
        """Write the ``layers`` event for layers that are new or have changed."""
        parents = {layer.rpartition("/")[0] for layer in self._types if layer}
        records = [
            {
                "layer": layer,
                "type": kind.__name__ if kind else "",
                "aliases": [],
                "parameters": self._sizes[layer],
                "leaf": layer not in parents,
                "mode_matters": False,
            }
            for layer, kind in self._types.items()
        ]
        self.receiver.model_events.layers(step, records)
        self.receiver.glances.choose(filter(self.chooses, self._types))


def candidate(layer: str, kind: type | None) -> LayerNames:
    """Return a layer's path and class names, which the layer filter matches."""
    return LayerNames([layer], [base.__name__ for base in kind.__mro__] if kind else [""])
