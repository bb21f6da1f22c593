"""Training on several devices and workers: the strategy, and each replica's share of a batch."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import tensorflow as tf

from layerscope._errors import UsageError
from layerscope.runner._settings import WorkerRole


class _ReplicaCountOverride(threading.local):
    """A flag, for each thread, that makes the strategy report a single replica."""

    alone = False


_override = _ReplicaCountOverride()


@contextmanager
def as_single_replica() -> Iterator[None]:
    """Make the strategy report one replica while the user's loss is computed.

    Keras's losses divide by the number of replicas (``scale_loss_for_distribution`` in
    keras/src/losses/loss.py) and ``tf.reduce_mean`` does not, so no single factor would correct
    both.
    """
    _override.alone = True
    try:
        yield
    finally:
        _override.alone = False


class _OverridableReplicaCount:
    """A mixin that makes a strategy obey `as_single_replica`."""

    extended: Any

    @property
    def num_replicas_in_sync(self) -> int:
        return 1 if _override.alone else int(super().num_replicas_in_sync)  # type: ignore[misc]


class _MirroredStrategy(_OverridableReplicaCount, tf.distribute.MirroredStrategy):  # type: ignore[misc]
    """The strategy for several devices of one process."""


class _MultiWorkerStrategy(_OverridableReplicaCount, tf.distribute.MultiWorkerMirroredStrategy):  # type: ignore[misc]
    """The strategy for the workers of ``TF_CONFIG``."""


# The logical CPUs that `split_cpu` has made. They are for an execution strategy, not for replicas.
_own_cpus: list[Any] = []


def split_cpu(count: int) -> None:
    """Split the CPU into logical devices, unless there are GPUs or the devices are settled."""
    cpu = tf.config.list_physical_devices("CPU")[0]
    if tf.config.get_visible_devices("GPU") or tf.config.get_logical_device_configuration(cpu):
        return
    parts = [tf.config.LogicalDeviceConfiguration()] * count
    with suppress(RuntimeError):  # TensorFlow has already started.
        tf.config.set_logical_device_configuration(cpu, parts)
        _own_cpus.extend(parts)


# A second strategy in one process would number its collective operations as the first did.
@functools.cache
def choose_strategy(place: WorkerRole) -> Any:
    """Return the ``tf.distribute`` strategy for the workers, or else for all local devices."""
    if place.workers > 1:
        try:
            return _MultiWorkerStrategy()
        except RuntimeError as error:
            raise UsageError(
                f"The workers of TF_CONFIG cannot be joined: {error}. Make no tensors or layers "
                "before the training starts, as at the top of the model's module."
            ) from error
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    is_several = len(devices) > 1 and not _own_cpus
    return _MirroredStrategy(devices) if is_several else tf.distribute.get_strategy()


def all_gather(strategy: Any, number: int) -> list[int]:
    """Return every replica's number, the chief's first. This also waits for all workers."""
    if not isinstance(strategy, _MultiWorkerStrategy):
        return [number]
    own = strategy.experimental_distribute_values_from_function(
        lambda _: tf.constant([number], tf.int64)
    )
    return [int(each) for each in strategy.gather(own, axis=0).numpy()]


def batch_size_of(batch: Any) -> Any:
    """Return the number of examples in a batch: 1 if no part of it has a first axis."""
    for part in tf.nest.flatten(batch):
        if part is not None and part.shape.rank != 0:
            return part.nrows(tf.int32) if isinstance(part, tf.RaggedTensor) else tf.shape(part)[0]
    return tf.constant(1)


def share_of(batch: Any, replica: int, replicas: int) -> tuple[Any, Any]:
    """Return a replica's part of a batch, and the fraction of the examples that it holds."""
    if replicas == 1:
        return batch, tf.constant(1.0)
    size = batch_size_of(batch)
    start, stop = (-(-size * edge // replicas) for edge in (replica, replica + 1))
    weight = tf.cast((stop - start) / size, tf.float32)
    # The mean of no examples is NaN, so a replica that has none borrows one, at no weight.
    start = tf.minimum(start, size - 1)
    stop = tf.maximum(stop, start + 1)

    def cut(part: Any) -> Any:
        if part is None or part.shape.rank == 0:
            return part
        if isinstance(part, tf.SparseTensor):
            shape = part.dense_shape
            first, count = (tf.cast([edge], tf.int64) for edge in (start, stop - start))
            corner = tf.concat([first, tf.zeros_like(shape[1:])], 0)
            return tf.sparse.slice(part, corner, tf.concat([count, shape[1:]], 0))
        piece = part[start:stop]
        length = part.shape[0] if isinstance(part, tf.Tensor) and part.shape.rank else None
        if length and length % replicas == 0:
            piece.set_shape([length // replicas, *part.shape[1:]])
        return piece

    return tf.nest.map_structure(cut, batch), weight
