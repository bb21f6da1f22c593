"""Makes instances of the user's model whose variables are where the execution strategy wants."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from layerscope._errors import UsageError
from layerscope.runner._built_model import BuiltModel, split_batch
from layerscope.runner._inference import first_batch
from layerscope.runner._model import PREDICT, TRAIN, Mode
from layerscope.runner._replicas import choose_strategy
from layerscope.runner._settings import WEIGHT_STREAMING, RunConfig, WorkerRole
from layerscope.runner._strategies.devices import host_and_devices
from layerscope.runner._strategies.micro_batches import MicroBatches
from layerscope.runner._strategies.pipeline import Pipeline
from layerscope.runner._strategies.placement import Placement
from layerscope.runner._strategies.streaming import WeightStreaming

# With s stages and m micro-batches, a stage idles for (s - 1) / (m + s - 1) of the step.
_MICRO_BATCHES_PER_STAGE = 2


class Prepared(NamedTuple):
    """An instance of the model, with what its execution strategy adds, if it has one."""

    network: BuiltModel
    placement: Placement | None = None
    micro_batches: MicroBatches | None = None


class ModelBuilder:
    """An experiment's execution strategy, or its lack of one, with the devices for that."""

    def __init__(self, config: RunConfig, role: WorkerRole, warn: Callable[[str], None]) -> None:
        self._config, self._role, self._warn = config, role, warn
        if config.execution_strategy and role.workers > 1:
            raise UsageError(
                f"The execution_strategy {config.execution_strategy} uses the devices of one "
                f"process, and TF_CONFIG has {role.workers} workers. Leave out one of the two."
            )
        if config.execution_strategy:
            self._host, self._devices = host_and_devices(config, warn)

    def replica_strategy(self) -> Any:
        """Return the ``tf.distribute`` strategy. Under an execution strategy it has one replica."""
        is_alone = self._config.execution_strategy
        return tf.distribute.get_strategy() if is_alone else choose_strategy(self._role)

    def prepare(
        self, instance: Callable[..., BuiltModel], dataset: Callable[[BuiltModel], Any], mode: Mode
    ) -> Prepared:
        """Return an instance for a mode. ``instance`` makes one, given a variable creator."""
        if not self._config.execution_strategy:
            return Prepared(instance())
        if self._config.execution_strategy == WEIGHT_STREAMING:
            streaming = WeightStreaming(self._host, self._devices, self._warn)
            return Prepared(instance(streaming.create_variable), streaming)
        pipeline = Pipeline(self._host, self._devices, self._warn)
        count = self._config.micro_batches or _MICRO_BATCHES_PER_STAGE * len(self._devices)
        micro_batches = None
        with tf.device(self._host):
            draft = instance(pipeline.create_draft_variable)
            batch = first_batch(dataset(draft), mode)
            features, labels = split_batch(batch)
            draft.build(features, labels, mode, with_loss=mode != PREDICT)
            pipeline.plan(draft, features, mode)
            if mode == TRAIN and count > 1:
                micro_batches = MicroBatches(count, draft, batch, self._warn)
        return Prepared(instance(pipeline.create_variable), pipeline, micro_batches)
