"""Collects what a model gives to ``tf.summary.scalar`` in a training step, for the run."""

import inspect
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from layerscope._errors import UsageError
from layerscope.runner import _internals as internals

_MOST_SCALARS = 4096
# The runner's own scalar, and an argument of `Recorder.log`.
_TAKEN_NAMES = ("loss", "step")


class _Collector(threading.local):
    """The function that takes the scalars of this thread's replica, during a training step."""

    add: Callable[[str, Any], None] | None = None


_collector = _Collector()


@contextmanager
def intercepting_summaries() -> Iterator[None]:
    """Send scalar summaries to the `Summaries` that is collecting, if any, inside the context."""
    modules = {tf.summary, tf.compat.v2.summary, tf.compat.v1.summary}
    originals = {module: module.scalar for module in modules}
    for module, original in originals.items():
        module.scalar = _intercepted(original, is_v1=module is tf.compat.v1.summary)
    try:
        yield
    finally:
        for module, original in originals.items():
            module.scalar = original


def _intercepted(original: Callable[..., Any], is_v1: bool) -> Any:
    def scalar(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        if _collector.add:
            name = "/".join(filter(None, [given.get("family"), given["name"]]))
            _collector.add(name, given["tensor" if is_v1 else "data"])
        if internals.has_summary_writer():
            return original(*args, **kwargs)
        # With no writer, the original warns, or fails where TensorBoard is not installed.
        return tf.constant(b"" if is_v1 else False)

    return tf.autograph.experimental.do_not_convert(scalar)


class Summaries:
    """The scalar summaries of a step, averaged over its examples on all replicas.

    They are added up in a variable, which also works in the model's branches and loops.
    """

    def __init__(self, strategy: Any) -> None:
        self._rows: dict[tuple[str, str], int] = {}
        with strategy.scope():
            self._weight = _replica_variable(())
            # In each row, a weighted sum and the sum of the weights.
            self._totals = _replica_variable((_MOST_SCALARS, 2))

    @contextmanager
    def collecting(self, weight: Any) -> Iterator[None]:
        """Collect from a share of a batch that has this weight in the whole."""
        self._weight.assign(tf.cast(weight, tf.float64))
        outer = tf.get_current_name_scope()

        def add(name: str, value: Any) -> None:
            scope = tf.get_current_name_scope().removeprefix(outer).strip("/")
            row = self._rows.setdefault((scope, name), len(self._rows))
            if row >= _MOST_SCALARS:
                raise UsageError(f"The model has over {_MOST_SCALARS} summaries. Write fewer.")
            share = self._weight * tf.cast(internals.summary_condition(), tf.float64)
            number = tf.stop_gradient(tf.reshape(tf.cast(value, tf.float64), ()))
            pair = tf.stack([tf.math.multiply_no_nan(number, share), share])
            self._totals.assign_add(tf.scatter_nd([[row]], [pair], self._totals.shape))

        _collector.add = add
        try:
            yield
        finally:
            _collector.add = None

    def take(self) -> dict[str, float]:
        """Return the scalars since the last call, by name. Every worker must call this."""
        if not self._rows:
            return {}
        totals = self._totals.numpy()
        self._totals.assign(tf.zeros_like(totals))
        found, uses = {}, Counter(name for _, name in self._rows)
        for (scope, name), (total, weight) in zip(self._rows, totals, strict=False):
            # Keras numbers its scopes anew in each graph, so they only tell namesakes apart.
            tag = f"{scope}/{name}" if scope and uses[name] > 1 else name
            if weight:
                found[f"summary/{tag}" if tag in _TAKEN_NAMES else tag] = float(total / weight)
        return found


def _replica_variable(shape: tuple[int, ...]) -> Any:
    """Return a variable of which each replica has its own, and which reads as their sum."""
    return tf.Variable(
        tf.zeros(shape, tf.float64),
        trainable=False,
        synchronization=tf.VariableSynchronization.ON_READ,
        aggregation=tf.VariableAggregation.SUM,
    )
