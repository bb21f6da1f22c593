"""What a JAX recording knows of its model, and the receiver of its tensors on the host.

A JAX program has no model object to walk. The layers come from the paths of the weights, and from
the modules that are seen as a step is traced.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from math import prod
from typing import Any

from numpy.typing import NDArray

from layerscope._frameworks.jax.trees import Leaf, ParameterEntry, ParameterLayout, TreePath
from layerscope._frameworks.layer_filter import LayerFilter, LayerNames
from layerscope._record.receiver import Receiver, Value
from layerscope._record.series import TensorSeries
from layerscope._record.traced_passes import TracedPass

_ONCE_A_STEP = ("weight", "buffer")
_SCALED = ("activation_grad", "input_grad")


class JaxReceiver(Receiver):
    """The `Receiver` for JAX, where any tensor that arrives is training work and opens the step.

    Attributes:
        has_seen_weights: Whether a model or an optimizer has ever sent weights.
    """

    has_seen_weights = False
    # The latest step in which a copy of the model was trained.
    _shared_step = -1
    _is_in_scaled_pass = False
    # The latest loss scale, and the latest step whose gradients a scaler rejected.
    _loss_scale, _rejected_step = 1.0, -1

    @property
    def is_undone(self) -> bool:
        """Whether a loss scaler has told the loop to throw away this step's update."""
        return self._rejected_step == self.session.steps.number

    def begin_scaled_pass(self, scale: NDArray[Any]) -> None:
        """Note a pass's loss scale. A new one after a rejection tells that the step is over."""
        earlier, self._loss_scale = self._loss_scale, float(scale.flat[0])
        # The loop may have left out the call of the optimizer, which would have ended the step.
        if self.is_undone and not 1 < self._loss_scale == earlier:
            self.session.steps.complete()
        self.open_step()
        self._is_in_scaled_pass = True
        self.journal.scalar(self.session.step, "loss_scale", self._loss_scale)

    def note_verdict(self, is_finite: NDArray[Any]) -> None:
        """Note whether gradients that were made under a loss scale are finite."""
        self._is_in_scaled_pass = False
        if not is_finite.all():
            self._rejected_step = self.session.steps.number
            self.session.steps.skip_update()

    def wants(self, target: TensorSeries) -> bool:
        """Open the step, and tell whether to record this tensor. Weights count once in a step."""
        session, kind = self.session, target.series.kind
        # An update may be seen as it is applied, after its step is complete.
        if kind != "update":
            session.steps.open()
        elif self.is_undone:
            return False
        self.has_seen_weights |= kind == "weight"
        # Both the model and the optimizer send the weights, since either may be without them.
        if kind in _ONCE_A_STEP and (target.base or target).step == session.steps.number:
            return (
                bool(target.base)
                and self._shared_step == session.steps.number
                and super().wants(target)
            )
        return super().wants(target)

    def take(
        self, target: TensorSeries, value: Value, unscale: float = 1.0, shape: Any = None
    ) -> bool:
        """Record a tensor. A weight from the optimizer may replace one that a pass has sent."""
        if target.base and not target.site:
            if not self.wants(target):
                return True
            target = target.base
            target.step = -1
        if target.series.kind in _SCALED and self._is_in_scaled_pass and self._loss_scale:
            unscale /= self._loss_scale
        return super().take(target, value, unscale, shape)

    def take_change(self, update: TensorSeries, weight: NDArray[Any]) -> bool:
        return self.is_undone or super().take_change(update, weight)

    def overruling(self, target: TensorSeries) -> TensorSeries:
        """Return the series under which the optimizer sends a weight.

        Its value wins over the forward pass's, since a pass may have run on a copy of the model.
        """
        return replace(target, base=target)

    def take_attention(self, layer: str, site: TracedPass, summary: Any) -> None:
        self.open_step()
        super().take_attention(layer, site, summary)

    def open_step(self) -> None:
        self.session.steps.open()

    def disown(self, part: TreePath) -> None:
        """Withdraw the latest passes of a part of the model, since they trained a copy of it."""
        if self.passes.disown(part):
            self._shared_step = self.session.steps.number
            self.forget_state()
            what = "passes whose gradients were applied without rec.optimizer"
            self.journal.unobserved(self._shared_step, what, "they are taken for those of a copy")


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
