"""Makes a training repeatable and resumable.

Every random number follows from the seed and the step, or from state that a checkpoint holds.
"""

import math
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from layerscope._errors import LayerscopeWarning
from layerscope._frameworks.tensorflow.internals import HiddenVariable
from layerscope.runner import _internals as internals

_UNIFORM, _LOG_UNIFORM = "UniformCandidateSampler", "LogUniformCandidateSampler"


# Each step has a range of counter values of its own for its random operations.
_DRAWS_IN_A_STEP = 2**32
# Layers are often given seeds that are neighbours, so those of replicas lie far apart.
_SEEDS_OF_A_REPLICA = 1_000_003

# The stateless form of each random operation. It takes a seed, a dtype and the operation's inputs.
_STATELESS: dict[str, Callable[..., Any]] = {
    "RandomUniform": lambda seed, dtype, shape: tf.random.stateless_uniform(
        shape, seed, dtype=dtype
    ),
    "RandomUniformInt": lambda seed, dtype, shape, low, high: tf.random.stateless_uniform(
        shape, seed, low, high, dtype
    ),
    "RandomStandardNormal": lambda seed, dtype, shape: tf.random.stateless_normal(
        shape, seed, dtype=dtype
    ),
    "TruncatedNormal": lambda seed, dtype, shape: tf.random.stateless_truncated_normal(
        shape, seed, dtype=dtype
    ),
    "Multinomial": lambda seed, dtype, logits, count: tf.random.stateless_categorical(
        logits, count, seed, dtype
    ),
    "RandomShuffle": lambda seed, _, value: tf.random.experimental.stateless_shuffle(value, seed),
    "RandomGamma": lambda seed, dtype, shape, alpha: tf.random.stateless_gamma(
        _sample_shape(shape, alpha), seed, alpha, dtype=dtype
    ),
    "RandomPoissonV2": lambda seed, dtype, shape, rate: tf.random.stateless_poisson(
        _sample_shape(shape, rate), seed, rate, dtype
    ),
}


def _sample_shape(shape: Any, parameter: Any) -> Any:
    """Return the shape of a draw: that of the samples, followed by that of the parameter."""
    return tf.concat([shape, tf.shape(parameter, shape.dtype)], 0)


@contextmanager
def isolated_global_state(deterministic: bool) -> Iterator[None]:
    """Restore the random generators, dtype policy and determinism setting when the context ends."""
    python, numpy, policy = random.getstate(), np.random.get_state(), keras.config.dtype_policy()
    internals.warn_of_missing_names()
    try:
        with (
            internals.restoring_seed_and_determinism(),
            internals.keras_globals(global_random_seed=None, global_seed_generator=None),
            internals.global_generator(None),
        ):
            if deterministic:
                tf.config.experimental.enable_op_determinism()
            yield
    finally:
        keras.config.set_dtype_policy(policy)
        np.random.set_state(numpy)
        random.setstate(python)


def seed_everything(seed: int) -> None:
    """Seed the global generators of Python, NumPy, TensorFlow and Keras."""
    keras.utils.set_random_seed(seed)
    tf.random.set_global_generator(tf.random.Generator.from_seed(seed))


@contextmanager
def seeds_by_replica() -> Iterator[None]:
    """Give each replica its own seeds inside the context.

    A seed generator's state is mirrored (``SeedGenerator.next`` in
    keras/src/random/seed_generator.py), so every replica would otherwise drop the same units.
    """
    original = keras.random.SeedGenerator.next

    def next_seed(generator: Any, *args: Any, **kwargs: Any) -> Any:
        seed = original(generator, *args, **kwargs)
        if (context := tf.distribute.get_replica_context()) is None:
            return seed
        shift = tf.cast(context.replica_id_in_sync_group, seed.dtype) * _SEEDS_OF_A_REPLICA
        return tf.bitwise.bitwise_xor(seed, tf.stack([shift, tf.zeros_like(shift)]))

    keras.random.SeedGenerator.next = next_seed
    try:
        yield
    finally:
        keras.random.SeedGenerator.next = original


class ModelRandomness:
    """A model's random state outside its layers: the global generators and random operations.

    An operation such as ``tf.nn.dropout`` keeps its state inside TensorFlow's kernel, where no
    checkpoint can reach it. So each is replaced during tracing by a stateless one, seeded from the
    step.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        # The types of the random operations whose state no checkpoint holds.
        self.unsaved: set[str] = set()
        self._count = HiddenVariable(tf.int64, ())
        self._keras = keras.random.SeedGenerator(seed)
        self._tensorflow = tf.random.Generator.from_seed(seed + 2**32)
        self.variables = {
            "random/keras": self._keras.state.value,
            "random/tensorflow": self._tensorflow.state,
        }

    def begin(self, step: Any) -> None:
        """Set the counter of random operations to the start of this step's range."""
        self._count.assign(step * _DRAWS_IN_A_STEP)

    @contextmanager
    def active(self, replica: Any = 0) -> Iterator[None]:
        """Make the code inside the context draw from this state."""
        with (
            internals.keras_globals(global_seed_generator=self._keras),
            internals.global_generator(self._tensorflow),
            internals.replacing_operations(partial(self._make_stateless, replica)),
        ):
            yield

    def _make_stateless(self, replica: Any, operation: Any) -> Sequence[Any] | None:
        """Return stateless replacements for a random operation's outputs, or None to keep them."""
        if operation.type == "RngReadAndSkip" and tf.is_tensor(replica):
            # A tf.random.Generator made outside the strategy has the same state on every worker.
            shift = tf.cast(replica, tf.int64) * _SEEDS_OF_A_REPLICA
            state = operation.outputs[0]
            return [state + tf.one_hot(1, tf.size(state), shift, tf.zeros_like(shift))]
        if operation.type not in _STATELESS and not _is_candidate_sampler(operation):
            if "seed2" in operation.node_def.attr:
                self.unsaved.add(operation.type)
                message = (
                    f"No checkpoint can hold the random state of {operation.type}, so a resumed "
                    "training will differ from an uninterrupted one."
                )
                warnings.warn(message, LayerscopeWarning, stacklevel=1)
            return None
        count = self._count.read()
        self._count.assign(count + 1)
        seed = tf.stack([tf.cast(replica, tf.int64) * 2**32 + self._seed, count])
        if draw := _STATELESS.get(operation.type):
            drawn = [draw(seed, operation.outputs[0].dtype, *operation.inputs)]
        else:
            drawn = _sample_candidates(seed, operation)
        for tensor, original in zip(drawn, operation.outputs, strict=True):
            tensor.set_shape(original.shape)
        return drawn


def _is_candidate_sampler(operation: Any) -> bool:
    """Tell whether this is one of the samplers behind ``tf.nn.nce_loss`` that can be replaced.

    The unigram samplers cannot be, since they read a file or learn from earlier batches.
    """
    return operation.type in (_UNIFORM, _LOG_UNIFORM)


def _sample_candidates(seed: Any, operation: Any) -> list[Any]:
    """Compute a candidate sampler's three outputs from a seed.

    They are the sampled classes, the expected counts of the true classes, and those of the sampled
    ones, as in ``tf.random.log_uniform_candidate_sampler``.
    """
    wanted, classes, unique = map(operation.get_attr, ("num_sampled", "range_max", "unique"))
    is_uniform, span = operation.type == _UNIFORM, math.log1p(classes)

    def sample(count: Any) -> Any:
        own = tf.random.experimental.stateless_fold_in(seed, tf.cast(count, seed.dtype))
        share = tf.random.stateless_uniform([count], own, dtype=tf.float64)
        value = share * classes if is_uniform else tf.math.expm1(share * span)
        return tf.minimum(tf.cast(value, tf.int64), classes - 1)

    found, tries = sample(tf.constant(wanted)), tf.constant(wanted, tf.float64)
    if unique:
        # With too few classes the loop ends early, and the step fails as with TensorFlow's sampler.
        [found] = tf.while_loop(
            lambda drawn: tf.size(tf.unique(drawn).y) < min(wanted, classes),
            lambda drawn: [tf.concat([drawn, sample(2 * tf.size(drawn))], 0)],
            [found],
            shape_invariants=[tf.TensorShape([None])],
        )
        distinct, places = tf.unique(found)
        found = tf.ensure_shape(distinct[:wanted], [wanted])
        tries = tf.cast(tf.where(tf.equal(places, wanted - 1))[0, 0] + 1, tf.float64)

    def expected(chosen: Any) -> Any:
        number = tf.cast(chosen, tf.float64)
        rank = tf.math.log1p(1 / (number + 1)) / span
        chance = tf.ones_like(number) / classes if is_uniform else rank
        at_least_once = -tf.math.expm1(tries * tf.math.log1p(-chance))
        return tf.cast(tf.where(tries > wanted, at_least_once, chance * wanted), tf.float32)

    return [found, expected(operation.inputs[0]), expected(found)]
