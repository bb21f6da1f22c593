"""Evaluation and prediction: runs a model over a dataset, and adds up its metrics."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from layerscope._errors import UnsupportedError, UsageError
from layerscope.runner._built_model import BuiltModel, split_batch
from layerscope.runner._model import EVAL, Mode, Model
from layerscope.runner._replicas import batch_size_of
from layerscope.runner._strategies.placement import Placement


def first_batch(dataset: Any, mode: str) -> Any:
    """Return a dataset's first batch, or raise if it is empty."""
    for batch in dataset:
        return batch
    raise UsageError(f"The {mode} input is empty. Is a batch larger than the data?")


class Inference:
    """A model and a dataset, ready to be evaluated or to predict as often as needed."""

    def __init__(
        self,
        network: BuiltModel,
        dataset: Any,
        mode: Mode,
        steps: int | None,
        placement: Placement | None,
    ) -> None:
        if steps is None and dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise UsageError(f"The {mode} input never ends. Set runconfig.{mode}_steps.")
        self.network, self._mode = network, mode
        self._dataset = dataset if steps is None else dataset.take(steps)
        features, labels = split_batch(first_batch(dataset, mode))
        network.build(features, labels, mode, with_loss=mode == EVAL)
        if mode == EVAL:  # Try the metrics now, so that they cannot fail after the training.
            self._metrics = _EvalMetrics(
                network.model, network.forward(features, mode), features, labels
            )
        self._first_state = [(state, state.numpy()) for state in network.random_state.values()]
        run = partial(placement.infer, network, self._run) if placement else self._run
        self._step = tf.function(run, input_signature=[dataset.element_spec], autograph=False)

    def outputs(self) -> Iterator[Any]:
        """Yield the model's outputs for each batch."""
        return (outputs for _, outputs, _ in self._results())

    def evaluate(self) -> dict[str, float]:
        """Return the loss and the model's metrics over the dataset, by name."""
        self._metrics.reset()
        for batch, outputs, loss in self._results():
            self._metrics.add(
                loss, outputs, *split_batch(batch), examples=int(batch_size_of(batch))
            )
        return self._metrics.results()

    def _results(self) -> Iterator[tuple[Any, Any, Any]]:
        """Yield each batch with its outputs and loss."""
        # Reset the random state, so that the same weights always give the same metrics.
        self.network.randomness.begin(0)
        for state, value in self._first_state:
            state.assign(value)
        for batch in self._dataset:
            yield batch, *self._step(batch)

    def _run(self, batch: Any) -> tuple[Any, Any]:
        network, (features, labels) = self.network, split_batch(batch)
        with network.randomness.active():
            outputs = network.forward(features, self._mode)
            loss = network.loss(outputs, features, labels, EVAL) if self._mode == EVAL else None
        return outputs, loss


class _EvalMetrics:
    """The running totals of what ``build_eval_metric_ops`` returns for each batch."""

    def __init__(self, model: Model, outputs: Any, features: Any, labels: Any) -> None:
        """Try the model's metrics on a first batch, which is not counted."""
        self._build = model.build_eval_metric_ops
        arguments = inspect.signature(self._build).parameters.values()
        self._takes_features = len(arguments) != 2 or any(
            each.kind is each.VAR_POSITIONAL for each in arguments
        )
        returned = self._measure(outputs, features, labels)
        # The Keras metrics that keep their state from batch to batch.
        self._persistent = [
            each
            for each in [*_reachable_objects(model), *returned.values()]
            if isinstance(each, keras.Metric)
        ]
        # By name: a Keras metric, or a sum and a count.
        self._totals: dict[str, Any] = {}
        self._cumulative = self._find_cumulative(outputs, features, labels)

    def reset(self) -> None:
        self._totals.clear()
        for metric in self._persistent:
            metric.reset_state()

    def add(self, loss: Any, outputs: Any, features: Any, labels: Any, examples: int) -> None:
        """Add one batch. A scalar is the batch's mean, so it is weighted by ``examples``."""
        found = {"loss": np.asarray(loss)} | self._measure(outputs, features, labels)
        for name, value in found.items():
            if isinstance(value, keras.Metric):
                total = self._totals.setdefault(name, value)
                if total is not value:  # The model creates this metric anew for each batch.
                    for kept, new in zip(total.variables, value.variables, strict=True):
                        kept.assign_add(new)
            elif name in self._cumulative:
                self._totals[name] = value, 1
            else:
                summed, count = value.astype(np.float64).sum(), value.size
                share = np.array([summed, count]) * (1 if value.ndim else examples)
                self._totals[name] = self._totals.get(name, 0) + share

    def results(self) -> dict[str, float]:
        """Return each metric as a float. One with several values gets a name for each."""
        results = {}
        for name, total in self._totals.items():
            with np.errstate(invalid="ignore"):
                result = total.result() if isinstance(total, keras.Metric) else total[0] / total[1]
            for path, leaf in _leaves_of(result):
                for index, number in np.ndenumerate(np.asarray(leaf)):
                    results["_".join(map(str, [name, *path, *index]))] = float(number)
        return results

    def _measure(self, outputs: Any, features: Any, labels: Any) -> dict[str, Any]:
        found = self._build(outputs, labels, *[features] * self._takes_features)
        if not isinstance(found, Mapping | None):
            kind = type(found).__name__
            raise UnsupportedError(f"build_eval_metric_ops must return a dict, not {kind}.")
        return {str(name): _checked_metric(name, value) for name, value in (found or {}).items()}

    def _find_cumulative(self, *batch: Any) -> set[str]:
        """Return the names of values that already cover earlier batches, as ``result()`` does.

        These must not be averaged, which would give the first batches too much weight. They are
        found by experiment: such a value repeats after a reset, and changes when the Keras metrics
        are given other state.
        """
        if not self._persistent:
            return set()
        self.reset()
        first = self._measure(*batch)
        self.reset()
        again = self._measure(*batch)
        rng = np.random.default_rng(0)
        for metric in self._persistent:
            for variable in metric.variables:
                variable.assign(rng.uniform(100, 10_000, variable.shape).astype(variable.dtype))
        later = self._measure(*batch)
        return {
            name
            for name, value in first.items()
            if isinstance(value, np.ndarray)
            and np.array_equal(value, again.get(name, value), equal_nan=True)
            and not np.array_equal(value, later.get(name, value), equal_nan=True)
        }


def _leaves_of(result: Any, *path: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield the path and value of each leaf of a metric's result.

    Older Keras has no ``keras.tree.flatten_with_path``.
    """
    result = result._asdict() if hasattr(result, "_asdict") else result
    if isinstance(result, Mapping | list | tuple):
        for key, part in result.items() if isinstance(result, Mapping) else enumerate(result):
            yield from _leaves_of(part, *path, key)
    else:
        yield path, result


def _reachable_objects(model: Model) -> list[Any]:
    """Return the attributes of a model, of its classes and of their modules."""
    kinds = type(model).__mro__
    namespaces = [*kinds, *filter(None, (sys.modules.get(kind.__module__) for kind in kinds))]
    shared = [member for namespace in namespaces for member in vars(namespace).values()]
    return [*keras.tree.flatten(list(vars(model).values())), *shared]


def _checked_metric(name: str, value: Any) -> Any:
    """Return a Keras metric as it is, and a tensor as an array. Refuse anything else."""
    if isinstance(value, keras.Metric):
        return value
    array = np.asarray(value) if tf.is_tensor(value) or np.isscalar(value) else value
    if not isinstance(array, np.ndarray) or array.dtype.kind in "OSUc":
        raise UnsupportedError(
            f"The metric {name!r} is {value!r:.60}. Return a tensor of numbers to average, "
            "or a Keras metric that has been updated."
        )
    return array
