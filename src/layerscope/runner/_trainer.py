"""The training step: forward pass, gradients and update, on every replica."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from layerscope._errors import UnsupportedError, UsageError
from layerscope.runner import _internals as internals
from layerscope.runner._built_model import BuiltModel, split_batch
from layerscope.runner._model import TRAIN
from layerscope.runner._randomness import seeds_by_replica
from layerscope.runner._replicas import as_single_replica, share_of
from layerscope.runner._summaries import Summaries


class Trainer:
    """A model's optimizer, and the compiled function that takes a training step with it."""

    def __init__(self, network: BuiltModel, batch: Any) -> None:
        self.network, self._strategy = network, network.strategy
        self._replicas = self._strategy.num_replicas_in_sync
        loss = network.build(*split_batch(share_of(batch, 0, self._replicas)[0]), TRAIN)
        self.summaries = Summaries(self._strategy)
        self._trainable = network.trainable
        if not self._trainable:
            raise UsageError("The model has nothing to train. Keep its layers in attributes.")
        with self._strategy.scope(), internals.keras_globals(object_name_uids=None):
            self.optimizer = self._make_optimizer(loss)
        internals.skip_gradient_all_reduce(self.optimizer, self._strategy.num_replicas_in_sync)

    @property
    def state(self) -> dict[str, Any]:
        """Every variable that the next step depends on, by its name in a checkpoint."""
        found, counts = self.network.variables | self.network.random_state, Counter[str]()
        for variable in self.optimizer.variables:
            # The learning rate is not saved, so that a resumed training can be given another.
            if variable.name != "learning_rate":
                repeats = counts[variable.name]
                counts[variable.name] += 1
                found[f"optimizer/{variable.name}" + f"_{repeats}" * (repeats > 0)] = variable.value
        return found

    def steps_in(self, dataset: Any) -> Iterator[tuple[Any, ...]]:
        """Yield each step's batches: several if the optimizer accumulates gradients."""
        inner = getattr(self.optimizer, "inner_optimizer", self.optimizer)
        return zip(*[iter(dataset)] * (inner.gradient_accumulation_steps or 1), strict=False)

    def compile(self, spec: Any) -> Callable[[Sequence[Any], int, bool], tuple[float, bool]]:
        """Return the function that takes one step.

        It is given the step's batches, its number, and whether this worker wants to stop. It
        returns the loss, and whether any worker wants to stop.
        """
        # One trace serves all batches. Another, made after a resume, might round differently.
        signature = [spec, tf.TensorSpec((), tf.int64), tf.TensorSpec((), tf.float32)]
        traced = tf.function(self._on_batch, input_signature=signature, autograph=False)

        def step(batches: Sequence[Any], number: int, stopping: bool) -> tuple[float, bool]:
            results = [
                traced(batch, np.int64(position), np.float32(stopping)).numpy()
                for position, batch in enumerate(batches, number * len(batches))
            ]
            loss, stops = np.mean(results, axis=0).tolist()
            return loss, stops > 0

        return step

    def _make_optimizer(self, loss: Any) -> Any:
        """Return the user's optimizer, built, and with loss scaling under mixed precision."""
        optimizer = self.network.model.build_train_ops(loss)
        if not isinstance(optimizer, keras.optimizers.Optimizer):
            raise UnsupportedError(
                "build_train_ops must return a Keras optimizer, such as keras.optimizers.Adam(), "
                f"not {type(optimizer).__name__}. The runner applies the gradients."
            )
        scales = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        if self.network.model.mixed_precision and not (scales or optimizer.loss_scale_factor):
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        if not optimizer.built:
            optimizer.build(self._trainable)
        return optimizer

    def _on_batch(self, batch: Any, position: Any, stopping: Any) -> Any:
        """Train on one batch. Return its loss, and how many replicas want to stop."""
        self.network.randomness.begin(position)
        if self._replicas == 1:
            return self._on_replica(batch, tf.constant(1.0), 0, stopping)

        def share(context: Any) -> tuple[Any, ...]:
            replica = context.replica_id_in_sync_group
            return (*share_of(batch, replica, self._replicas), tf.constant(replica))

        shares = self._strategy.experimental_distribute_values_from_function(share)
        with seeds_by_replica(), internals.losses_by_thread(self.network.layers.values()):
            results = self._strategy.run(self._on_replica, (*shares, stopping))
        return self._strategy.reduce("SUM", results, axis=None)

    def _on_replica(self, batch: Any, weight: Any, replica: Any, stopping: Any) -> Any:
        """Train on one replica's share of a batch, whose loss has this weight in the whole."""
        network, (features, labels) = self.network, split_batch(batch)
        with tf.GradientTape() as tape:
            with (
                as_single_replica(),
                network.randomness.active(replica),
                self.summaries.collecting(weight),
            ):
                outputs = network.module(features, training=True)
                loss = network.loss(outputs, features, labels, TRAIN) * weight
            scaled = self.optimizer.scale_loss(loss)
        gradients = tape.gradient(scaled, self._trainable)
        if all(gradient is None for gradient in gradients):
            raise UsageError("The total loss does not depend on any trainable variable.")
        # Sum the gradients here. Keras sums them only after clipping and the check for overflow
        # (`_backend_update_step` in keras/src/backend/tensorflow/optimizer.py), so each replica
        # would decide both from its own share of the batch.
        if self._replicas > 1:
            present = [gradient for gradient in gradients if gradient is not None]
            summed = iter(tf.distribute.get_replica_context().all_reduce("SUM", present))
            gradients = [None if gradient is None else next(summed) for gradient in gradients]
        self.optimizer.apply(gradients, self._trainable)
        return tf.stack([loss, stopping])
