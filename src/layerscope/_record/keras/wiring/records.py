"""`KerasWiring`, which gathers the loss, data and loop records of ``fit``, within its step."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import keras
import numpy as np

from layerscope._frameworks.keras import internals, keras_2
from layerscope._frameworks.keras.structure import VariableEntry
from layerscope._frameworks.patches import Function
from layerscope._record.keras.context import KerasContext, KerasPass
from layerscope._record.keras.optimizers import nested_optimizers
from layerscope._record.keras.wiring.layer_graph import LayerGraph, dtype_of, keys_of, shape_of
from layerscope._record.keras.wiring.losses import add_loss
from layerscope._record.keras.wiring.probed_state import Probes
from layerscope._record.wiring.messages import MOST_CLASSES, Message, row_index
from layerscope._record.wiring.nodes import Node, numbered
from layerscope._record.wiring.samples import Figures
from layerscope._record.wiring.traced import VALIDATION_TARGETS, TracedRecords

_MOST_INPUTS = 6
_MOST_LOSSES = 8
_FIT_SETTINGS = ("epochs", "shuffle", "validation_split")


class KerasWiring:
    """The wrappers on losses and ``test_step``, and what `FitProbe` calls around ``train_step``.

    Attributes:
        records: The host's side.
        probes: What runs the probes, if they are on.
    """

    def __init__(self, context: KerasContext) -> None:
        self._context = context
        self.records = TracedRecords(context.handler)
        self.probes = Probes(context) if context.session.options.probe else None
        # Whether each weight was trainable when the step was compiled, by its id.
        self._trainable: dict[int, bool] = {}
        self._on_loss = context.guard("the loss", self._add_loss)
        self._on_validation = context.guard("the data", self._sample_validation)
        for base in internals.classes("losses.Loss"):
            context.wrap_weakly(base, "__call__", self._around_loss)

    def attach(self, model: Any) -> None:
        if "data" in self.records.wanted:
            context = self._context
            context.patches.wrap(model, "test_step", partial(self._around_test, model))
            self._rebuild_test_function(model)
            context.after_undo.callback(self._rebuild_test_function, model)

    def begin_batch(
        self, model: Any, current: KerasPass, data: Any, fit: Callable[[], Mapping[str, Any]]
    ) -> None:
        """Sample a training batch. ``fit`` returns the local variables of the running ``fit``."""
        context, records = self._context, self.records
        is_eager = context.backend.runs_in_caller()
        x = _unpacked(data)[0]
        if self.probes:
            self.probes.sample(x, is_eager)
        is_traced = records.is_traced or not is_eager
        if is_traced and "loop" in records.wanted:
            self._note_settings(fit(), is_eager)
        if not records.wanted & {"data", "loss"} or (is_eager and not records.is_due):
            return
        graph = current.graph = LayerGraph(is_traced)
        message = Message(graph.operations, context.backend.measure)
        for name, node, tensor in self._inputs(model, x):
            message.add_input(name, graph.add(tensor, node), tensor)
        records.send(message, context.channel.show)

    def end_batch(self, current: KerasPass) -> None:
        if current.graph and current.graph.follows_layers:
            current.graph.operations += numbered(current.graph.ends)

    def check_trainable(self) -> None:
        """Note the layers that were frozen or unfrozen, as the compiled step is used again."""
        changed = {
            entry.layer: entry.trainable
            for entry in (self._context.variables if self._trainable else ())
            if self._trainable.get(id(entry.variable)) not in (None, entry.trainable)
        }
        if changed:
            self._context.session.catch_up()
            step = self._context.session.steps.upcoming
            self.records.note(stale_trainable={"step": step, "layers": changed})
            self._trainable = {}

    def _inputs(self, model: Any, x: Any) -> Iterator[tuple[str, Node, Any]]:
        """Yield the name, the node and the tensor of each input that has values by example."""
        path = self._context.layers[id(model)].path
        pairs = zip(keys_of([x]), keras.tree.flatten([x]), strict=True)
        for key, tensor in [pair for pair in pairs if self._is_batch(pair[1])][:_MOST_INPUTS]:
            name, form = f"{path}[{key}]", (shape_of(tensor), dtype_of(tensor))
            yield name, Node("input", [], *form, name=name, model=path), tensor

    def _is_batch(self, tensor: Any) -> bool:
        if not self._context.backend.can_sample(tensor) or 0 in shape_of(tensor):
            return False
        is_real = dtype_of(tensor).startswith(("float", "bfloat", "int", "uint", "bool"))
        return is_real and bool(shape_of(tensor))

    def _around_loss(self, call: Function, loss: Any, /, *args: Any, **kwargs: Any) -> Any:
        current = self._context.thread_state.current
        graph = current.graph if current and not current.has_update else None
        # A loss that is computed after the update is a metric.
        if graph is None or graph.in_loss or internals.in_symbolic_scope():
            return call(loss, *args, **kwargs)
        graph.in_loss = True
        try:
            result = call(loss, *args, **kwargs)
        finally:
            graph.in_loss = False
        given = dict(zip(("y_true", "y_pred", "sample_weight"), args, strict=False)) | kwargs
        self._on_loss(graph, loss, given, result)
        return result

    def _add_loss(self, graph: LayerGraph, loss: Any, given: dict[str, Any], result: Any) -> None:
        context = self._context
        operands = given.get("y_true"), given.get("y_pred"), given.get("sample_weight")
        if all(map(self._is_batch, operands[:2])) and len(graph.ends) < _MOST_LOSSES:
            message = Message(graph.operations, context.backend.measure)
            add_loss(context.backend, graph, message, loss, operands, result)
            self.records.send(message, context.channel.show)

    def _rebuild_test_function(self, model: Any) -> None:
        function = model.test_function
        if function is not None and not self._context.backend.has_seeded_trace(function):
            model.make_test_function(force=True)

    def _around_test(self, model: Any, step: Function, /, *args: Any, **kwargs: Any) -> Any:
        if args and self._context.is_on():
            self._on_validation(model, args[-1])
        return step(*args, **kwargs)

    def _sample_validation(self, model: Any, data: Any) -> None:
        context, (x, y) = self._context, _unpacked(data)
        message = Message([], context.backend.measure, is_validation=True)
        for name, node, tensor in self._inputs(model, x):
            message.add_input(name, node, tensor)
        if self._is_batch(y) and len(shape := shape_of(y)) <= 2:
            width = shape[1] if len(shape) == 2 else 1
            if width and width <= MOST_CLASSES:
                node = Node("constant", [], shape, dtype_of(y) if width == 1 else "one-hot")
                slot = message.cut(node, y, row_index(shape[:1], width))
                message.contents.inputs[VALIDATION_TARGETS] = slot
        self.records.send(message, context.channel.show)

    def _note_settings(self, fit: Mapping[str, Any], is_eager: bool) -> None:
        context = self._context
        workers = [list(nested_optimizers(optimizer))[-1] for optimizer in context.optimizers]
        settings: Figures = {
            "optimizers": [_describe(worker) | {"listed_twice": 0} for worker in workers],
            "fit": {key: fit[key] for key in _FIT_SETTINGS if _is_number(fit.get(key))},
            "penalties": {
                entry.layer: _describe(penalty)
                for entry in context.variables
                if entry.kind == "weight" and (penalty := _regularizer_of(entry)) is not None
            },
        }
        schedule = internals.rate_of(workers[0]) if workers else None
        if internals.is_keras(schedule, "optimizers.schedules.LearningRateSchedule"):
            settings["scheduler"] = _describe(schedule)
        self.records.note(**settings)
        if not is_eager:
            self._trainable = {id(e.variable): e.trainable for e in context.variables}


def _unpacked(data: Any) -> tuple[Any, Any]:
    """Return a batch's inputs and targets. A custom step may take batches of any form."""
    is_usual = isinstance(data, tuple | list) and 0 < len(data) <= 3
    return (data[0], data[1] if len(data) > 1 else None) if is_usual else (data, None)


def _regularizer_of(entry: VariableEntry) -> Any:
    """Return a weight's regularizer or None. Keras 2 keeps it in the layer."""
    if not keras_2.is_variable(entry.variable):
        return getattr(entry.variable, "regularizer", None)
    name = internals.variable_name(entry.variable)
    return getattr(entry.owners[0].layer, f"{name}_regularizer", None)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _describe(part: Any) -> Figures:
    """Return the type and the numeric settings of an optimizer, a schedule or a regularizer."""
    own = (getattr(part, "__dict__", {}) | keras_2.settings_of(part)).items()
    # Keras 2's regularizers hold their factors as arrays.
    plain = ((k, v.item() if isinstance(v, np.ndarray) and not v.ndim else v) for k, v in own)
    settings = {key: value for key, value in plain if _is_number(value) and key[0] != "_"}
    settings.pop("built", None)
    return settings | {"type": type(part).__name__}
