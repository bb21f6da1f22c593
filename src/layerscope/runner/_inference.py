"""Runs a model over a dataset without training it."""

from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from layerscope._errors import UnsupportedError, UsageError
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
            _Totals().add(self._metrics(network.forward(features, mode), features, labels), 1)
        self._first_state = [(state, state.numpy()) for state in network.random_state.values()]
        self._step = tf.function(self._run, input_signature=[dataset.element_spec], autograph=False)

    def outputs(self) -> Iterator[Any]:
        return (outputs for _, outputs, _ in self._results())

    def evaluate(self) -> dict[str, float]:
        totals = _Totals()
        for member in keras.tree.flatten(list(vars(self.network.model).values())):
            if isinstance(member, keras.Metric):
                member.reset_state()
        for batch, outputs, loss in self._results():
            totals.add({"loss": loss} | self._metrics(outputs, *split(batch)), int(size_of(batch)))
        return totals.finish()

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

    def _metrics(self, outputs: Any, features: Any, labels: Any) -> dict[str, Any]:
        found = self.network.model.build_eval_metric_ops(outputs, labels, features)
        if not isinstance(found, Mapping | None):
            kind = type(found).__name__
            raise UnsupportedError(f"build_eval_metric_ops must return a dict, not {kind}.")
        return {str(name): value for name, value in (found or {}).items()}


class _Totals:
    """Each metric over all the batches so far."""

    def __init__(self) -> None:
        # A Keras metric, or a sum and a count.
        self._totals: dict[str, Any] = {}

    def add(self, metrics: Mapping[str, Any], examples: int) -> None:
        for name, value in metrics.items():
            if isinstance(value, keras.Metric):
                total = self._totals.setdefault(name, value)
                if total is not value:  # It is made anew for each batch.
                    for kept, new in zip(total.variables, value.variables, strict=True):
                        kept.assign_add(new)
                continue
            array = np.asarray(value) if tf.is_tensor(value) or np.isscalar(value) else value
            if not isinstance(array, np.ndarray) or array.dtype.kind in "OSUc":
                raise UnsupportedError(
                    f"The metric {name!r} is {value!r:.60}. Return a tensor of numbers to average, "
                    "or a Keras metric that has been updated."
                )
            summed, count = array.astype(np.float64).sum(), array.size
            share = np.array([summed, count]) * (1 if array.ndim else examples)
            self._totals[name] = self._totals.get(name, 0) + share

    def finish(self) -> dict[str, float]:
        figures = {}
        for name, total in self._totals.items():
            with np.errstate(invalid="ignore"):
                result = total.result() if isinstance(total, keras.Metric) else total[0] / total[1]
            for path, leaf in keras.tree.flatten_with_path(result):
                for index, number in np.ndenumerate(np.asarray(leaf)):
                    figures["_".join(map(str, [name, *path, *index]))] = float(number)
        return figures
