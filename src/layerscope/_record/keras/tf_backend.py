"""The TensorFlow backend of the Keras recorder, including what hand-written loops need.

A ``tf.function`` that was traced before ``watch`` has no probes in it, so its traces are discarded
and it is traced again. That is not done if it would change the training: a seeded operation such as
``tf.random.normal`` keeps a counter in its trace, so a new trace would repeat its numbers (see the
documentation of ``tf.random.set_seed``).
"""

import gc
import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from layerscope._frameworks.keras import keras_2
from layerscope._frameworks.keras.internals import OWN_MODULES
from layerscope._frameworks.patches import Function, Patches
from layerscope._frameworks.private_names import Feature
from layerscope._frameworks.tensorflow import internals
from layerscope._record.adapters import check_features
from layerscope._record.boundary import ErrorBoundary
from layerscope._record.keras.context import KerasBackend, KerasContext
from layerscope._record.keras.step_handler import KerasStepHandler
from layerscope._record.receiver import Channel
from layerscope._record.session import Session
from layerscope._record.tensorflow import operations, summaries
from layerscope._record.tensorflow.channel import TensorFlowChannel, is_first_replica
from layerscope._record.wiring.nodes import Node


class TensorFlowBackend(KerasBackend):
    """Keras on TensorFlow, where a step runs eagerly, as a graph, or compiled by XLA."""

    def needs(self) -> list[Feature]:
        internals.rehearse()
        return [internals.GRAPHS]

    def open_channel(self, session: Session, handler: KerasStepHandler) -> Channel:
        self._channel = TensorFlowChannel(handler, handler.count_lost_steps)
        return self._channel

    def attach(self, context: KerasContext) -> None:
        session = context.session
        context.guard("functions that were traced earlier", self.trace_again)(context, "watch")
        check_features(session, internals.EARLIER_TRACES)
        # These patches are process-wide, so they must not keep the context alive.
        context.undo.callback((patches := Patches()).undo)
        if check_features(session, internals.SEPARATE_TRACES):
            # One tf.function may serve both training and validation. Its traces under a
            # GradientTape are cached separately, and only those record anything.
            key = partial(_key_under_tape, session.boundary, object())
            patches.wrap(*internals.TRACE_CONTEXT, partial(internals.keyed, key))
        if check_features(session, internals.SIGNATURES):
            patches.wrap(*internals.SIGNATURE, _around_signature)
        if not context.optimizers:
            send = context.guard("gradients", partial(_send_gradients, weakref.ref(context)))
            patches.wrap(tf.GradientTape, "gradient", partial(_around_gradient, send))

    def trace_again(self, context: KerasContext, event: str | None) -> None:
        if internals.EARLIER_TRACES.works:
            with internals.EARLIER_TRACES.attempt():
                _forget_training_traces(context, event)

    def has_seeded_trace(self, function: Any) -> bool:
        if internals.EARLIER_TRACES.works:
            with internals.EARLIER_TRACES.attempt():
                owners = internals.functions_among(_enclosed_by(function))
                traces = (trace for owner in owners for trace in internals.traces_of(owner))
                return any(map(_draws_from_a_seed, traces))
        return False

    def loss_uses_logits(self, output: Any) -> bool:
        # See `_get_logits` in keras/src/backend/tensorflow/ops/nn.py.
        return hasattr(output, "_keras_logits")

    def as_called(self, layer: Any, call: Function) -> Function:
        if keras_2.uses_autograph(layer):
            call = internals.converted(call, by_default=True)
        return call

    def is_training(self, keywords: Mapping[str, Any]) -> bool:
        return internals.is_taped()

    def must_not_record(self) -> bool:
        return not is_first_replica() or internals.is_saving()

    def runs_in_caller(self) -> bool:
        return bool(tf.executing_eagerly() and not tf.distribute.has_strategy())

    def can_sample(self, tensor: Any) -> bool:
        is_dense = isinstance(tensor, tf.Tensor) and tensor.shape.rank is not None
        return is_dense or isinstance(tensor, np.ndarray)

    def dense(self, gradient: Any) -> Any:
        return summaries.dense(gradient)

    def stored_values(self, gradient: Any) -> Any:
        rows = summaries.sparse_rows(gradient, internals.is_under_xla())
        return self.dense(gradient) if rows is None else rows.values

    def has_replicas(self) -> bool:
        return bool(tf.distribute.get_strategy().num_replicas_in_sync > 1)

    def measure(self, tensor: Any) -> Any:
        return tf.shape(tensor)

    def node_of(self, tensor: Any, known: Sequence[tuple[Any, Node]]) -> Node | None:
        return None if tf.executing_eagerly() else operations.node_of(tensor, known)

    def run_aside(self, function: Callable[..., Any]) -> Callable[..., Any]:
        # A graph's random operations have counters of their own.
        aside: Callable[..., Any] = tf.function(function, autograph=False)
        return aside

    def expect_steps(self, steps: Any) -> None:
        # In Keras 2 it is a variable.
        self._channel.expect_steps(int(steps.numpy() if keras_2.is_variable(steps) else steps or 1))

    def opens_step(self) -> None:
        self._channel.opens_step()

    def completes_step(self) -> None:
        self._channel.completes_step()

    def ends_step(self, always: bool) -> None:
        self._channel.ends_step(always)


def _nodes_of(trace: Any) -> list[Any]:
    """Return the graph nodes of a concrete function and of all the functions that it calls."""
    graph = trace.graph.as_graph_def()
    return [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]


def _forget_training_traces(context: KerasContext, event: str | None) -> None:
    """Clear the cache of each ``tf.function`` that trains the models, or warn if it is seeded."""
    variables = [context.backend.value_of(entry.variable) for entry in context.variables]
    handles = {id(part.handle) for v in variables for part in getattr(v, "values", [v])}
    for function in internals.functions_among(gc.get_objects()):
        traces = [
            trace
            for trace in internals.traces_of(function)
            if not handles.isdisjoint(map(id, trace.graph.external_captures))
            and _trains(trace, handles)
        ]
        if not any(map(_draws_from_a_seed, traces)):
            if traces:
                internals.forget_traces(function)
        # `FitProbe` has already warned about Keras's own train function.
        elif event and not (function.__module__ or "").startswith(OWN_MODULES):
            context.warn_of_stale_trace(f"the tf.function {function.name!r}", event)


def _trains(trace: Any, handles: set[int]) -> bool:
    """Return whether a trace computes gradients or changes one of these variables.

    All other traces are kept, because a SavedModel is made from them.
    """
    taped = any("gradient_tape/" in operation.name for operation in trace.graph.get_operations())
    return taped or not handles.isdisjoint(map(id, internals.changed_by(trace)))


def _draws_from_a_seed(trace: Any) -> bool:
    """Return whether a trace has a stateful random operation with a seed."""
    return any(
        "seed2" in node.attr and (node.attr["seed"].i or node.attr["seed2"].i)
        for node in _nodes_of(trace)
    )


def _enclosed_by(function: Any) -> list[Any]:
    """Return a function and the objects in its closure, recursively."""
    found, seen = [function], {id(function)}
    for value in found:
        for cell in (value.__closure__ or ()) if inspect.isfunction(value) else ():
            with suppress(ValueError):  # The cell is empty.
                if id(cell.cell_contents) not in seen:
                    seen.add(id(cell.cell_contents))
                    found.append(cell.cell_contents)
    return found


def _key_under_tape(boundary: ErrorBoundary, mark: object) -> object:
    """Return an addition to the cache key of a trace under a ``GradientTape``, or else None."""
    return mark if boundary.open and internals.is_taped() else None


def _around_signature(get_signature: Function, function: Any) -> Any:
    """Replace a signature that is about to be saved, if it has probes, with a trace that has
    none.
    """
    if isinstance(function, tf.types.experimental.ConcreteFunction) and _has_probes(function):
        for owner in internals.functions_among(gc.get_objects()):
            if any(trace is function for trace in internals.traces_of(owner)):
                is_fixed = owner.input_signature is not None
                args, kwargs = ((), {}) if is_fixed else function.structured_input_signature
                return get_signature(owner.get_concrete_function(*args, **kwargs))
    return get_signature(function)


def _has_probes(trace: Any) -> bool:
    return any("layerscope" in node.name for node in _nodes_of(trace))


def _around_gradient(
    send: Function,
    gradient: Function,
    tape: Any,
    /,
    target: Any,
    sources: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Wrap ``GradientTape.gradient``, to record its results when no optimizer is being watched."""
    found = gradient(tape, target, sources, *args, **kwargs)
    send(sources, found)
    return found


def _send_gradients(reference: weakref.ref[KerasContext], sources: Any, gradients: Any) -> None:
    """Send those of a tape's gradients that belong to recorded variables."""
    if (context := reference()) is None:
        return
    # Under a strategy, a tape has only one replica's share of the gradients.
    if context.optimizers or tf.distribute.has_strategy() or not context.session.may_want("grad"):
        return
    pairs = zip(
        map(context.entry_of, tf.nest.flatten(sources)), tf.nest.flatten(gradients), strict=True
    )
    found = [
        (context.tensor_series("grad", entry), grad)
        for entry, grad in pairs
        if entry and grad is not None
    ]
    if found:
        context.send(found)
        context.handler.has_updated = True
        reason = "no optimizer was given to watch"
        context.session.journal.unobserved(context.session.step, "the updates", reason)
