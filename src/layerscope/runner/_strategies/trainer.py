"""The training step under an execution strategy."""

from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

from layerscope._frameworks.keras.internals import stored_value
from layerscope._record.keras.optimizers import nested_optimizers
from layerscope.runner._built_model import BuiltModel, split_batch
from layerscope.runner._model import TRAIN
from layerscope.runner._strategies.micro_batches import MicroBatches
from layerscope.runner._strategies.placement import Placement
from layerscope.runner._trainer import Trainer, require_gradients


class PlacedTrainer(Trainer):
    """A `Trainer` of one replica, whose operations an execution strategy spreads over devices."""

    def __init__(
        self,
        network: BuiltModel,
        batch: Any,
        placement: Placement,
        micro_batches: MicroBatches | None,
    ) -> None:
        self._placement, self._micro_batches = placement, micro_batches
        super().__init__(network, batch)

    def _make_optimizer(self, loss: Any) -> Any:
        # Keras puts a weight's own state beside that weight, so this places only the counters.
        with tf.device(self._placement.host):
            optimizer = super()._make_optimizer(loss)
        for member in nested_optimizers(optimizer):
            vars(member)["update_step"] = partial(_beside_weight, member.update_step)
        return optimizer

    def _trace(self, signature: list[Any]) -> Any:
        trace = partial(tf.function, input_signature=signature, autograph=False)
        whole = trace(lambda *arguments: self._on_devices(None, *arguments))
        cut = trace(lambda *arguments: self._on_devices(self._micro_batches, *arguments))

        def run(batch: Any, *rest: Any) -> Any:
            fits = self._micro_batches is not None and self._micro_batches.fit(batch)
            return (cut if fits else whole)(batch, *rest)

        return run

    def _on_devices(
        self, pieces: MicroBatches | None, batch: Any, position: Any, stopping: Any
    ) -> Any:
        """Train on one batch. Return its loss, and whether to stop."""
        network, (features, labels) = self.network, split_batch(batch)

        def forward(inputs: Any, share: Any) -> Any:
            # In a scope of its own, each micro-batch gives its summaries the same names.
            with tf.name_scope("pass"), self.summaries.collecting(share):
                return network.module(inputs, training=True)

        network.randomness.begin(position)
        with self._placement.tracing(network, batch) as graph:
            # The tape only tells the recorder that this pass trains.
            with tf.GradientTape(watch_accessed_variables=False):
                with network.randomness.active():
                    outputs = (
                        pieces.run(network, forward, batch) if pieces else forward(features, 1)
                    )
                    with self.summaries.collecting(1):
                        loss = network.loss(outputs, features, labels, TRAIN)
                scaled = self.optimizer.scale_loss(loss)
            gradients = graph.gradients(scaled, [_stored(each) for each in self._trainable])
        require_gradients(gradients)
        with self._placement.updating(graph):
            self.optimizer.apply(gradients, self._trainable)
        return tf.stack([loss, stopping])


def _stored(variable: Any) -> Any:
    return variable if isinstance(variable, tf.Variable) else stored_value(variable)


def _beside_weight(update: Callable[..., Any], gradient: Any, weight: Any, *rest: Any) -> Any:
    """Update a weight on its own device, even inside the branch of a loss scaler."""
    with tf.device(_stored(weight).device):
        return update(gradient, weight, *rest)
