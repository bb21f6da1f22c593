"""The samples that a Keras or JAX step sends to the host for the data and loss records.

They are cut out within the step, so that no data set is ever read, and little leaves a device.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from layerscope._record.wiring.data import Target
from layerscope._record.wiring.nodes import Node, Shape
from layerscope._record.wiring.operations import Operation
from layerscope._record.wiring.samples import Array, Sample, even_slices, sample_index

_MOST_SCORES, _MOST_ROWS = 1 << 14, 64
# With more classes than this, too few whole rows of scores would fit.
MOST_CLASSES = 2048
_LIKELY_LENGTH = 256

Index = tuple[slice, ...]


class Slot(NamedTuple):
    """The places in a message of one tensor's sample and, if that can vary, of its shape."""

    place: int
    shape: Shape
    dtype: str
    shape_place: int | None

    def read(self, arrays: Sequence[Array]) -> Sample:
        values = arrays[self.place]
        sides: Any = self.shape if self.shape_place is None else arrays[self.shape_place]
        wide = np.float32 if "float" in self.dtype else values.dtype
        return Sample(np.array(values, wide), tuple(map(int, sides)), self.dtype)


class LossCall(NamedTuple):
    """One call of a standard loss function.

    Attributes:
        function, kind, ignored: As in `Target`.
        target: The targets.
        scores, labels: The predictions, and the targets at the same places.
        form: What the scores of a choice among classes are: "logits" or "probabilities".
    """

    function: str
    kind: str
    ignored: float | None
    target: Slot
    scores: Slot | None
    labels: Slot | None
    form: str

    def read(self, arrays: Sequence[Array], with_prediction: bool) -> Target | None:
        """Return the call for the data record, or None if its targets are no plain classes."""
        target, prediction = self.target.read(arrays), None
        if self.scores and self.labels and with_prediction:
            scores, labels = self.scores.read(arrays), self.labels.read(arrays)
            if self.kind == "classes" and (indices := class_indices(labels)):
                prediction = scores._replace(values=self._of_right_class(scores.values, indices))
            elif self.kind != "classes" and scores.values.size == target.values.size:
                prediction = scores._replace(values=scores.values.reshape(target.values.shape))
        found = class_indices(target) if self.kind == "classes" else target
        return found and Target(self.function, self.kind, found, prediction, self.ignored)

    def _of_right_class(self, scores: Array, indices: Sample) -> Array:
        rows, labels = scores.reshape(-1, scores.shape[-1]), indices.values.ravel()
        with np.errstate(all="ignore"):
            weights = np.exp(rows - rows.max(1, keepdims=True)) if self.form == "logits" else rows
            own = weights[np.arange(len(rows)), labels.clip(0, rows.shape[1] - 1)]
            picked = np.log(np.maximum(own / weights.sum(1), 1e-7))
        return np.where(labels == self.ignored, np.nan, picked)


def class_indices(labels: Sample) -> Sample | None:
    """Return labels as one integer each, or None if they are not. Rows have the dtype "one-hot"."""
    values, shape = labels.values, labels.shape
    if labels.dtype == "one-hot":
        is_one_hot = (values.max(-1) > 0.5).all() and (np.abs(values.sum(-1) - 1) < 0.01).all()
        return Sample(values.argmax(-1), shape[:-1], "int64") if is_one_hot else None
    if len(shape) > 1 and shape[-1] == 1:
        values, shape = values[..., 0], shape[:-1]
    is_whole = values.dtype.kind != "f" or (values == np.round(values)).all()
    return Sample(values.astype(np.int64), shape, labels.dtype) if is_whole else None


class Contents:
    """What the arrays of one message mean. Compiled programs hold it, so it has no tensor.

    Attributes:
        graph: The step's operations, which are filled in by the end of its tracing.
        values: The operations whose results have been sampled.
        keys: The random operations, each with the places of what its key is made of.
    """

    def __init__(self, graph: list[Operation], is_validation: bool) -> None:
        self.graph, self.is_validation = graph, is_validation
        self.inputs: dict[str, Slot] = {}
        self.losses: list[LossCall] = []
        self.values: list[tuple[Operation, Slot]] = []
        self.keys: list[tuple[Operation, list[int]]] = []


class Message:
    """Cuts samples out of a step's tensors. ``measure`` returns a tensor's shape as a tensor."""

    def __init__(
        self,
        graph: list[Operation],
        measure: Callable[[Any], Any] = np.shape,
        is_validation: bool = False,
    ) -> None:
        self.contents = Contents(graph, is_validation)
        self.tensors: list[Any] = []
        self._measure = measure
        self._slots: dict[tuple[int, str], Slot] = {}

    def add_input(self, name: str, node: Node, tensor: Any) -> None:
        self.contents.inputs[name] = self.add_values(node, tensor)

    def add_values(self, node: Node, tensor: Any, index: Index | None = None) -> Slot:
        """Have a sample of a tensor give an operation its figures."""
        index = index or _index(node.shape, lambda s: sample_index(s, "float" not in node.dtype))
        slot = self.cut(node, tensor, index)
        self.contents.values.append((node.record, slot))
        return slot

    def add_key(self, node: Node, parts: Sequence[Any]) -> None:
        first = len(self.tensors)
        self.tensors += parts
        self.contents.keys.append((node.record, list(range(first, len(self.tensors)))))

    def add_loss(
        self,
        function: str,
        scores: tuple[Node, Any],
        target: tuple[Node, Any],
        is_scored: bool,
        ignored: float | None = None,
    ) -> None:
        """Sample the operands of a loss, each given as its node and its tensor.

        ``is_scored`` is false if weights or a mask make the plain loss meaningless.
        """
        shape, wanted = scores[0].shape, target[0].shape
        kind = _KINDS.get(function, "values")
        if kind == "classes":
            classes = shape[-1] or MOST_CLASSES + 1
            is_one_hot = len(wanted) == len(shape) and wanted[-1] != 1
            if classes > MOST_CLASSES:
                if not is_one_hot:
                    slot = self.add_values(*target, _label_index(wanted))
                    self.contents.losses.append(
                        LossCall(function, kind, ignored, slot, None, None, "")
                    )
                return
            index = row_index(shape[:-1], classes)
            guess, labels = self.add_values(*scores, index), self.cut(*target, index)
            slot = self.add_values(*target, index if is_one_hot else _label_index(wanted))
            if is_one_hot:
                slot = labels = labels._replace(dtype="one-hot")
        else:
            common = min(shape, wanted, key=len)
            index = _index(common, lambda sides: sample_index(sides, False))
            guess, slot = self.add_values(*scores, index), self.add_values(*target, index)
            labels = slot
        form = "logits" if function == "cross_entropy" else "probabilities"
        call = LossCall(function, kind, ignored, slot, guess if is_scored else None, labels, form)
        self.contents.losses.append(call)

    def cut(self, node: Node, tensor: Any, index: Index) -> Slot:
        """Add a part of a tensor to the message, unless it is in it already."""
        index = tuple(
            slice(None) if side and len(range(side)[part]) == side else part
            for side, part in zip(node.shape, index, strict=False)
        )
        key = id(tensor), repr(index)
        if key not in self._slots:
            place, varies = len(self.tensors), None in node.shape
            is_whole = all(part == slice(None) for part in index)
            self.tensors.append(tensor if is_whole else tensor[index])
            self.tensors += [self._measure(tensor)] if varies else []
            self._slots[key] = Slot(place, node.shape, node.dtype, place + 1 if varies else None)
        return self._slots[key]


_KINDS = {
    "cross_entropy": "classes",
    "nll_loss": "classes",
    "binary_cross_entropy": "binary",
    "binary_cross_entropy_with_logits": "logits",
}


def row_index(leading: Shape, width: int) -> Index:
    """Return the slices that pick some whole rows of scores."""
    return _index(leading, lambda sides: even_slices(sides, min(_MOST_SCORES // width, _MOST_ROWS)))


def _label_index(shape: Shape) -> Index:
    sides = shape[:-1] if len(shape) > 1 and shape[-1] == 1 else shape
    return _index(sides, lambda known: sample_index(known, True))


def _index(shape: Shape, pick: Callable[[tuple[int, ...]], Index]) -> Index:
    """Return what ``pick`` chooses, but along an axis of unknown length as many from its start."""
    likely = [side or (_LIKELY_LENGTH if axis else _MOST_ROWS) for axis, side in enumerate(shape)]
    parts = zip(shape, likely, pick(tuple(likely)), strict=True)
    return tuple(part if side else slice(len(range(guess)[part])) for side, guess, part in parts)
