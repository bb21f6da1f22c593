"""Probes for Keras layers, which send each layer's inputs and outputs and the gradients of both."""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
from keras import ops

from layerscope._frameworks.keras import internals, keras_2
from layerscope._frameworks.keras.structure import LayerEntry, is_loop, mode_matters
from layerscope._frameworks.layer_filter import LayerNames
from layerscope._frameworks.patches import Function, Undo
from layerscope._record.adapters import check_features
from layerscope._record.keras.context import KerasContext, KerasPass, LayerCall
from layerscope._record.keras.wiring.layer_graph import LayerGraph, keys_of
from layerscope._record.nested import ContainerParts, TensorWalk
from layerscope._record.series import TensorSeries
from layerscope._record.traced_passes import TracedPass

_CHECKSUM_ELEMENTS = 64
_TAP_RECORD = {"type": "tap", "aliases": [], "parameters": 0, "leaf": True, "mode_matters": False}

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# The probes of all open recordings.
_listening: list[weakref.ref["LayerProbes"]] = []


def tap(name: str, value: Any, kind: str) -> Any:
    """Return a value that every open recording has seen. This is the work of `layerscope.tap`."""
    for reference in _listening[:]:
        if probes := reference():
            value = probes.tap(name, value, kind)
    return value


# Stops TensorFlow's AutoGraph, which rewrites every function that the user's own code calls.
vars(tap)["autograph_info__"] = None


class LayerProbes:
    """The wrappers around the ``call`` method of every layer in one recording.

    They record only in training passes. In ``fit``, `FitProbe` begins the pass. In a hand-written
    loop, the outermost layer call does, if the backend takes it for training.
    """

    def __init__(self, context: KerasContext) -> None:
        self._context = context
        # The paths of the layers that a training pass has called.
        self.have_run: set[str] = set()
        self._begin = context.guard("a step", self._begin_pass)
        self._end = context.guard("the model's layout", self._end_pass)
        self._before = context.guard("inputs", self._take_arguments)
        self._after = context.guard("activations", self._take_outputs)
        self._listen = context.guard("activations", self._listen_for_gradient)
        self._find_parts = context.guard("the model's layout", self._take_new_parts)
        self._add_call = context.guard("the loss", LayerGraph.add_call)
        self._intercepts = check_features(context.session, internals.MASKS)
        # Stands for all passes in threads that apply no optimizer. They are not recorded until a
        # backward pass has reached one of them.
        self._other_threads_pass = TracedPass()
        if check_features(context.session, internals.FUNCTIONS):
            for module, name in internals.nonlinearities():
                context.wrap_weakly(module, name, self._around_function, name)
            for module, name in internals.cross_entropies():
                context.wrap_weakly(module, name, self._around_loss, name)
        for base in keras_2.classes("layers.Layer"):
            context.wrap_weakly(base, "__call__", self._around_keras_2_call)

    def attach(self, layer: Any) -> None:
        """Wrap a layer's ``call``, and the method that replaces it once the layer is quantized."""
        patches, around = self._context.patches, partial(self._around, layer)
        if keras_2.is_layer(layer):
            # Its SavedModel needs a method there, and its copies take the layer's attributes.
            patches.wrap(layer, "call", around, as_method=True)
            patches.keep_out_of_copies(layer)
        else:
            for method in ("call", "quantized_call"):
                patches.wrap(layer, method, around)

    def listen_for_taps(self) -> Undo:
        """Have `tap` reach these probes, and return the function that ends that."""
        _listening.append(reference := weakref.ref(self))
        return partial(_listening.remove, reference)

    def tap(self, name: str, value: Any, kind: str) -> Any:
        """Send a value of `layerscope.tap`, and return it with its gradient intercepted."""
        context, thread_state = self._context, self._context.thread_state
        if not context.is_on() or thread_state.suppressed or internals.in_symbolic_scope():
            return value
        # The loss of a hand-written loop is outside any pass. The handler drops its tensors unless
        # a pass has opened the step.
        if thread_state.current is None and not context.backend.is_training({"training": True}):
            return value
        tapped = context.guard("activations", self._take_tapped)(name, value, kind)
        return value if tapped is None else tapped

    def _take_tapped(self, name: str, value: Any, kind: str) -> Any:
        context, current = self._context, self._context.thread_state.current
        entry = LayerEntry(SimpleNamespace(), [name], False, (0, 0, 0))
        if kind == "activation" and not context.filter.chooses(LayerNames([name], ["tap"])):
            return value
        is_taken = any(name == known.path for known in context.layers.values())
        site = context.thread_state.traced_pass or TracedPass()

        def send(part: str, tensor: Any) -> Any:
            if not is_taken:
                context.handler.tapped_layers[name] = {"layer": name, **_TAP_RECORD}
            passed_on = self._send(entry, site, kind, kind == "input", part, tensor)
            if current:
                current.dataflow.add_alias(tensor, passed_on)
            if current and current.graph:
                current.graph.add_alias(tensor, passed_on)
            return passed_on

        # A layer of that name has its own tensors.
        suffix = "[tap]" if is_taken else "[0]" if kind == "input" else ""
        return self._walk(entry, send).map(name + suffix, value)

    def _around_function(self, name: str, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Wrap an activation function of the backend, to note its use in the dataflow."""
        result, current = function(*args, **kwargs), self._context.thread_state.current
        if self._context.is_on() and args and current is not None:
            current.dataflow.add_function(name, args[0], result)
        return result

    def _around_loss(self, name: str, loss: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Wrap a cross-entropy, to note whether it takes an output as probabilities or as logits.

        Only a loss over the last axis is noted.
        """
        result, current = loss(*args, **kwargs), self._context.thread_state.current
        if not self._context.is_on() or current is None or len(args) != 2:
            return result
        is_last_axis = kwargs.get("axis", -1) in (-1, (getattr(args[1], "ndim", None) or 0) - 1)
        # A cross-entropy that is computed after the update is a metric, not the loss.
        if is_last_axis and not current.has_update:
            suffix = "_with_logits" if kwargs.get("from_logits") else ""
            current.dataflow.add_function(name + suffix, args[1], result)
        if self._context.backend.loss_uses_logits(args[1]) and not current.has_update:
            session = self._context.session
            for output in current.dataflow.names_of(args[1]):
                what = f"the cross-entropy's gradient at the output {output!r}"
                reason = "on TensorFlow, Keras computes it from the logits behind that output"
                session.journal.unobserved(session.step, what, reason)
        return result

    def _around_keras_2_call(self, call: Function, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Find a layer that its parent has made within ``call``, as Keras 2's attention does."""
        context, state = self._context, self._context.thread_state
        if state.current and state.calls and id(layer) not in context.layers and context.is_on():
            self._find_parts(state.current, state.calls[-1].layer)
        return call(layer, *args, **kwargs)

    def _take_new_parts(self, current: KerasPass, layer: Any) -> None:
        """Put probes on the parts of a layer that has just been built, and send its weights."""
        context = self._context
        entry = context.layers.get(id(layer))
        if entry and entry.part_counts != internals.part_counts(layer):
            context.refresh()
            context.send_variables(current)

    def _around(self, layer: Any, call: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Run a layer's ``call``: observed, unobserved, or as the start of a new pass."""
        context, thread_state = self._context, self._context.thread_state
        call = context.backend.as_called(layer, call)
        if not context.is_on() or thread_state.suppressed or internals.in_symbolic_scope():
            return call(*args, **kwargs)
        if thread_state.current is not None:
            return self._observe(thread_state.current, layer, call, args, kwargs)
        try:
            if not context.backend.is_training(kwargs):
                thread_state.suppressed = True
                return call(*args, **kwargs)
            if self._another_thread_trains():
                thread_state.suppressed = True
                outputs = call(*args, **kwargs)
                intercepted = self._listen(layer, outputs)
                return outputs if intercepted is None else intercepted
            current = thread_state.current = KerasPass()
            self._begin(current)
            outputs = self._observe(current, layer, call, args, kwargs)
            self._end(current)
            return outputs
        finally:
            thread_state.current, thread_state.suppressed = None, False

    def _observe(
        self, current: KerasPass, layer: Any, call: Function, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Run a layer's ``call`` inside a training pass, and send its arguments and outputs."""
        thread_state = self._context.thread_state
        enclosing = thread_state.traced_pass
        traced_pass = thread_state.traced_pass = enclosing or TracedPass()
        is_outermost = enclosing is None
        thread_state.calls.append(LayerCall(layer, traced_pass))
        try:
            taken = self._before(current, layer, traced_pass, is_outermost, args, kwargs)
            args, kwargs = taken or (args, kwargs)
            # The layers inside an RNN are not recorded: a row for each time step would cost more
            # than the training step, and say little.
            thread_state.suppressed = is_loop(layer)
            outputs = call(*args, **kwargs)
        finally:
            thread_state.suppressed, thread_state.traced_pass = False, enclosing
            thread_state.calls.pop()
        if keras_2.is_layer(layer):  # Its `call` may have made weights.
            self._find_parts(current, layer)
        observed = self._after(current, layer, traced_pass, is_outermost, outputs)
        observed = outputs if observed is None else observed
        if current.graph and (entry := self._context.layers.get(id(layer))):
            self._add_call(current.graph, entry, (args, kwargs), outputs, observed, is_outermost)
        return observed

    def _another_thread_trains(self) -> bool:
        """Return whether another thread is training, so that this one must not begin or end
        steps.
        """
        context, training_thread = self._context, self._context.training_thread
        if (
            training_thread in (None, threading.current_thread())
            or self._other_threads_pass.reached
        ):
            return False
        return (
            training_thread is not None
            and training_thread.is_alive()
            and context.backend.runs_in_caller()
        )

    def _listen_for_gradient(self, layer: Any, outputs: Any) -> Any:
        """Intercept the outputs of another thread's pass, to learn if a backward pass reaches them.

        Until one does, the passes of other threads are taken for validation and are not recorded.
        """
        context = self._context
        what = "the passes of other threads than the one that trains"
        reason = "they are taken for validation, until a backward pass has reached one"
        context.session.journal.unobserved(context.session.step, what, reason)
        entry = context.layers.get(id(layer))
        if entry is None or not self._intercepts:
            return outputs
        return self._walk(entry, partial(self._intercept, entry, self._other_threads_pass)).map(
            entry.path, outputs
        )

    def _begin_pass(self, current: KerasPass) -> None:
        """Signal the start of a model call in a hand-written loop, and send the weights."""
        context = self._context
        context.refresh()
        context.backend.opens_step()
        context.channel.signal(context.handler.begin_call, self._weight_checksum())
        if context.session.steps.counts_calls:
            context.backend.ends_step(True)
        context.send_variables(current)

    def _weight_checksum(self) -> Any:
        """Return a number that changes if other weights are swapped in between two passes.

        A loop may do that in order to validate an average of the weights.
        """
        context = self._context
        trained = [s.variable for s in context.variables if s.kind == "weight" and s.trainable]
        value = context.backend.value_of(trained[-1]) if trained else None
        if value is None or not context.optimizers:
            return 0.0
        sample = ops.reshape(ops.stop_gradient(ops.convert_to_tensor(value)), [-1])[
            :_CHECKSUM_ELEMENTS
        ]
        return ops.sum(ops.cast(sample, "float32"))

    def _end_pass(self, current: KerasPass) -> None:
        self._context.channel.signal(self._context.description_action(current))

    def _take_arguments(
        self,
        current: KerasPass,
        layer: Any,
        traced_pass: TracedPass,
        is_outermost: bool,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Arguments | None:
        """Send a layer's inputs, and return the arguments to call it with, or None for the
        originals.

        The model's own batch is always sent. The inputs of other layers are sent only on request.
        """
        context = self._context
        if id(layer) not in context.layers:
            return None
        self._take_new_parts(current, layer)
        entry = context.layers[id(layer)]
        self.have_run.add(entry.path)
        if entry.is_root or mode_matters(layer):
            training = kwargs.get("training", any(arg is True for arg in args))
            earlier = current.modes.get(entry.path, False)
            current.modes[entry.path] = earlier or not (training is None or training is False)

        is_batch, current.has_batch = entry.is_root or not current.has_batch, True
        # Masks are left out, because Keras adds those arguments itself.
        given = {key: value for key, value in kwargs.items() if not key.endswith("mask")}
        leaves = keras.tree.flatten((args, given))
        floats = [leaf for leaf in leaves if keras.ops.is_tensor(leaf) and _is_float(leaf)]
        if is_batch:
            current.dataflow.add_batch(floats)
        if is_outermost:
            context.thread_state.linker.note_inputs(traced_pass, floats)
        if id(layer) in context.chosen:
            current.dataflow.add_arguments(entry, floats)
        wanted = context.session.may_want("input") or context.session.may_want("input_grad")
        if not (is_batch or (wanted and id(layer) in context.chosen)):
            return None
        walk = self._walk(entry, partial(self._send, entry, traced_pass, "input", is_batch))
        return (
            tuple(walk.map(f"{entry.path}[{i}]", value) for i, value in enumerate(args)),
            kwargs | {key: walk.map(f"{entry.path}[{key}]", v) for key, v in given.items()},
        )

    def _take_outputs(
        self,
        current: KerasPass,
        layer: Any,
        traced_pass: TracedPass,
        is_outermost: bool,
        outputs: Any,
    ) -> Any:
        """Send a layer's outputs, and return them with their gradients intercepted."""
        if id(layer) not in self._context.chosen:
            return outputs
        entry, tensors = self._context.layers[id(layer)], []

        def send(name: str, tensor: Any) -> Any:
            tensors.append(
                passed_on := self._send(entry, traced_pass, "activation", False, name, tensor)
            )
            current.dataflow.add_output(entry, name, tensor, passed_on)
            return passed_on

        outputs = self._walk(entry, send).map(entry.path, outputs)
        if is_outermost:
            self._context.thread_state.linker.note_outputs(traced_pass, tensors)
        return outputs

    def _walk(self, entry: LayerEntry, change: Callable[[str, Any], Any]) -> TensorWalk:
        """Return a walker that applies ``change(name, tensor)`` to each tensor in a nested
        value.
        """
        return TensorWalk(self._context.handler, entry.path, self._is_readable, change, _parts_of)

    def _is_readable(self, name: str, value: Any) -> bool:
        """Return whether the value is a tensor that can be sent. A sparse one that cannot is
        noted.
        """
        context = self._context
        # `stateless_call` passes NumPy arrays to a layer without converting them.
        is_array = context.backend.stateless and isinstance(value, np.ndarray)
        if not (is_array or keras.ops.is_tensor(value)):
            return False
        if context.backend.can_read(value):
            return True
        reason = "it is sparse"
        context.session.journal.unobserved(context.session.step, f"the tensor {name!r}", reason)
        return False

    def _send(
        self,
        entry: LayerEntry,
        traced_pass: TracedPass,
        kind: str,
        always: bool,
        name: str,
        tensor: Any,
    ) -> Any:
        """Send one input or output, and return the tensor that the model should go on with."""
        context, session = self._context, self._context.session
        if always or session.may_want(kind):
            context.send([(self._series(entry, traced_pass, kind, name, tensor, always), tensor)])
        # An output is always intercepted, to learn whether a backward pass reaches it.
        if self._intercepts and (kind == "activation" or session.may_want("input_grad")):
            return self._intercept(entry, traced_pass, name, tensor, f"{kind}_grad")
        return tensor

    def _intercept(
        self,
        entry: LayerEntry,
        traced_pass: TracedPass,
        name: str,
        tensor: Any,
        kind: str = "activation_grad",
    ) -> Any:
        """Return an equal tensor, with the same Keras mask, whose gradient is sent when
        computed.
        """
        if not _is_float(tensor):
            return tensor
        target = self._series(entry, traced_pass, kind, name, tensor)
        passed_on = self._context.channel.intercept(target, tensor)
        if passed_on is not tensor:
            internals.copy_mask(tensor, passed_on)
        return passed_on

    def _series(
        self,
        entry: LayerEntry,
        traced_pass: TracedPass,
        kind: str,
        name: str,
        tensor: Any,
        always: bool = False,
    ) -> TensorSeries:
        axis = None if kind.startswith("input") else _unit_axis(entry.layer, tensor)
        aliases = [path + name.removeprefix(entry.path) for path in entry.paths[1:]]
        return self._context.handler.tensor_series(
            kind, name, entry.path, axis, aliases, always
        ).at(traced_pass)


def _parts_of(value: Any) -> ContainerParts | None:
    """Return all the leaves of a nested value with a way to rebuild it, or None for a leaf."""
    if not keras.tree.is_nested(value):
        return None
    items = list(zip(keys_of(value), keras.tree.flatten(value), strict=True))
    return ContainerParts(items, partial(keras.tree.pack_sequence_as, value))


def _is_float(tensor: Any) -> bool:
    return "float" in str(tensor.dtype)


def _unit_axis(layer: Any, tensor: Any) -> int:
    """Return the axis of a layer's output that holds its features or channels."""
    images = getattr(tensor, "ndim", None) in (4, 5)
    settings = keras_2.backend() if keras_2.is_layer(layer) else keras.config
    usual = settings.image_data_format() if images else None
    return 1 if vars(layer).get("data_format", usual) == "channels_first" else -1
