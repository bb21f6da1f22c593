"""Runs a model on a batch piece by piece, and joins the outputs so that the loss sees them whole.

The loss is then the one that a plain training computes, whether it sums, averages, ignores padding
or compares examples with each other, and a regulariser counts once.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf

from layerscope._errors import UnsupportedError
from layerscope._frameworks.tensorflow.internals import seeing_operations
from layerscope.runner import _internals as internals
from layerscope.runner._built_model import BuiltModel, split_batch
from layerscope.runner._model import EVAL, TRAIN, Mode
from layerscope.runner._replicas import batch_size_of, share_of

# Makes one value of the whole batch from the micro-batches' values and shares of the examples.
_Join = Callable[[Sequence[Any], Sequence[Any]], Any]
# Returns the outputs for some features, which are this share of the batch.
_Forward = Callable[[Any, Any], Any]


class MicroBatches:
    """The number of micro-batches, and the way to join each output and each added loss.

    Those ways are found by experiment on ``draft``, an instance of the model that is not trained.
    A model for which the pieces do not add up to the whole is refused.
    """

    def __init__(
        self, count: int, draft: BuiltModel, batch: Any, warn: Callable[[str], None]
    ) -> None:
        self._count, self._name = count, type(draft.model).__name__
        kind = keras.layers.BatchNormalization
        normalises = any(
            isinstance(each, kind) and each.trainable for each in draft.layers.values()
        )
        # Batch normalisation would turn a lone example into zeros.
        self._fewest = count * (2 if normalises else 1)
        self._joins: dict[Mode, list[_Join]] = {}
        try:
            with draft.randomness.active():
                self._try_out(draft, batch)
        except (ValueError, tf.errors.InvalidArgumentError) as error:
            self._refuse("it fails on a batch of another size", error)
        if normalises:
            warn(
                f"Batch normalisation takes the statistics of each of the {count} micro-batches. "
                "For those of the whole batch, set runconfig.micro_batches to 1."
            )

    def fit(self, batch: Any) -> bool:
        """Tell whether a batch has enough examples to be cut."""
        return int(batch_size_of(batch)) >= self._fewest

    def run(self, network: BuiltModel, forward: _Forward, batch: Any, mode: Mode = TRAIN) -> Any:
        """Return the outputs for a whole batch, and leave its added losses in the layers."""
        found, shares = [], []
        for number in range(self._count):
            piece, share = share_of(batch, number, self._count)
            found.append(_with_losses(network, forward(split_batch(piece)[0], share)))
            shares.append(share)
        columns = list(zip(*map(tf.nest.flatten, found), strict=True))
        if len(columns) != len(joins := self._joins[mode]):
            self._refuse("the number of its outputs and added losses changes from call to call")
        joined = [join(column, shares) for join, column in zip(joins, columns, strict=True)]
        outputs, losses = tf.nest.pack_sequence_as(found[0], joined)
        for layer, added in zip(network.layers.values(), losses, strict=True):
            internals.added_losses(layer)[:] = added
        for term, part in zip(tf.nest.flatten(losses), tf.nest.flatten(found[0][1]), strict=True):
            network.penalties.note_joined(term, part)
        return outputs

    def _try_out(self, draft: BuiltModel, batch: Any) -> None:
        """Find the joins by doubling the batch. Check them in evaluation, which has no dropout."""
        doubled = tf.nest.map_structure(_doubled, batch)
        for mode in (EVAL, TRAIN):
            once, twice = (
                tf.nest.flatten(_with_losses(draft, draft.forward(split_batch(each)[0], mode)))
                for each in (batch, doubled)
            )
            self._joins[mode] = [self._join_for(*pair) for pair in zip(once, twice, strict=True)]
        if not self.fit(batch):
            return
        self._refuse_kept_tensors(draft, batch)
        features, labels = split_batch(batch)

        def forward(inputs: Any, _: Any) -> Any:
            return draft.forward(inputs, EVAL)

        whole, again = (draft.loss(forward(features, 1), features, labels, EVAL) for _ in range(2))
        joined = draft.loss(self.run(draft, forward, batch, EVAL), features, labels, EVAL)
        is_coarse = any(each.compute_dtype.endswith("float16") for each in draft.layers.values())
        if whole == again and not np.isclose(joined, whole, 1e-2 if is_coarse else 1e-4, 1e-6):
            self._refuse(
                f"its loss is then {float(joined):.6g}, not {float(whole):.6g}, so build_model "
                "mixes the examples"
            )

    def _refuse_kept_tensors(self, draft: BuiltModel, batch: Any) -> None:
        """Refuse a loss that uses a tensor of one micro-batch, as one kept in an attribute is."""
        made: dict[int, Any] = {}
        used: list[Any] = []

        def forward(features: Any, _: Any) -> Any:
            given = set(map(id, tf.nest.flatten(features, expand_composites=True)))

            def follow(_: str, inputs: Any, attributes: Any, outputs: Any) -> None:
                if any(id(each) in given or id(each) in made for each in tf.nest.flatten(inputs)):
                    made.update((id(each), each) for each in outputs)

            with seeing_operations(follow):
                return draft.forward(features, TRAIN)

        outputs = self.run(draft, forward, batch)
        with seeing_operations(lambda _, inputs, *rest: used.extend(tf.nest.flatten(inputs))):
            draft.loss(outputs, *split_batch(batch), TRAIN)
        if made.keys() & set(map(id, used)) - set(map(id, tf.nest.flatten(outputs))):
            self._refuse("its loss uses a tensor that build_model computes and does not return")

    def _join_for(self, once: Any, twice: Any) -> _Join:
        """Return the join of a value, given it for a batch and for that batch twice over."""
        if isinstance(once, tf.RaggedTensor | tf.SparseTensor):
            return lambda values, _: _concatenated(values, 0)
        if not isinstance(once, tf.Tensor):
            return _first
        lengths = list(zip(once.shape, twice.shape, strict=True))
        axes = [axis for axis, (short, long) in enumerate(lengths) if short != long]
        if len(axes) == 1 and twice.shape[axes[0]] == 2 * once.shape[axes[0]]:
            return lambda values, _: _with_attributes(values, axes[0])
        if axes:
            self._refuse(f"its output of shape {once.shape} has no single axis of examples")
        if not (once.dtype.is_floating or once.dtype.is_integer):
            return _first
        before, after = (np.abs(np.asarray(value, np.float64)).sum() for value in (once, twice))
        if after > 1.5 * before:
            return lambda values, _: tf.add_n(list(values))
        return _mean if once.dtype.is_floating else _first

    def _refuse(self, reason: str, cause: Exception | None = None) -> NoReturn:
        raise UnsupportedError(
            f"{self._name} cannot run in {self._count} micro-batches: {reason}. "
            "Set runconfig.micro_batches to 1."
        ) from cause


def _with_losses(network: BuiltModel, outputs: Any) -> tuple[Any, list[list[Any]]]:
    """Return the outputs of the last forward pass, and the losses that each layer added in it."""
    return outputs, [list(internals.added_losses(layer)) for layer in network.layers.values()]


def _first(values: Sequence[Any], _: Sequence[Any]) -> Any:
    return values[0]


def _mean(values: Sequence[Any], shares: Sequence[Any]) -> Any:
    pairs = zip(values, shares, strict=True)
    return tf.add_n([value * tf.cast(share, value.dtype) for value, share in pairs])


def _doubled(part: Any) -> Any:
    return part if part is None or part.shape.rank == 0 else _concatenated([part, part], 0)


def _concatenated(values: Sequence[Any], axis: int) -> Any:
    if isinstance(values[0], tf.SparseTensor):
        return tf.sparse.concat(axis, list(values), expand_nonconcat_dims=True)
    return tf.concat(list(values), axis)


def _with_attributes(values: Sequence[Any], axis: int) -> Any:
    """Concatenate tensors, with the masks and logits that Keras's losses look for on them."""
    joined = _concatenated(values, axis)
    for name in ("_keras_mask", "_keras_logits"):
        if all(getattr(value, name, None) is not None for value in values):
            setattr(joined, name, _concatenated([getattr(value, name) for value in values], axis))
    return joined
