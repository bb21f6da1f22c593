"""Runs a model over a dataset without training it."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from layerscope._errors import UsageError
from layerscope.runner._metrics import Metrics
from layerscope.runner._model import EVAL, Mode
from layerscope.runner._network import Network, split
from layerscope.runner._replicas import size_of


def first_batch(dataset: Any, mode: str) -> Any:
    for batch in dataset:
        return batch
    raise UsageError(f"The {mode} input is empty. Is a batch larger than the data?")


class Inference:
    def __init__(self, network: Network, dataset: Any, mode: Mode, steps: int | None) -> None:
        if steps is None and dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise UsageError(f"The {mode} input never ends. Set runconfig.{mode}_steps.")
        self.network, self._mode = network, mode
        self._dataset = dataset if steps is None else dataset.take(steps)
        features, labels = split(first_batch(dataset, mode))
        network.build(features, labels, mode, with_loss=mode == EVAL)
        if mode == EVAL:  # A fault in the metrics shows now, and not after the training.
            self._metrics = Metrics(
                network.model, network.forward(features, mode), features, labels
            )
        self._first_state = [(state, state.numpy()) for state in network.random_state.values()]
        self._step = tf.function(self._run, input_signature=[dataset.element_spec], autograph=False)

    def outputs(self) -> Iterator[Any]:
        return (outputs for _, outputs, _ in self._results())

    def evaluate(self) -> dict[str, float]:
        self._metrics.reset()
        for batch, outputs, loss in self._results():
            self._metrics.add(loss, outputs, *split(batch), examples=int(size_of(batch)))
        return self._metrics.figures()

    def _results(self) -> Iterator[tuple[Any, Any, Any]]:
        # The same weights give the same figures, whatever was evaluated before.
        self.network.draws.begin(0)
        for state, value in self._first_state:
            state.assign(value)
        for batch in self._dataset:
            yield batch, *self._step(batch)

    def _run(self, batch: Any) -> tuple[Any, Any]:
        network, (features, labels) = self.network, split(batch)
        with network.draws.in_force():
            outputs = network.forward(features, self._mode)
            loss = network.loss(outputs, features, labels, EVAL) if self._mode == EVAL else None
        return outputs, loss
