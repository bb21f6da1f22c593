"""The state that all the Keras probes share, and the interface that each backend implements."""

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from layerscope._frameworks.keras import internals, keras_2
from layerscope._frameworks.keras.structure import (
    LayerEntry,
    ModelStructure,
    VariableEntry,
    optimizers_in,
)
from layerscope._frameworks.layer_filter import LayerFilter
from layerscope._frameworks.patches import Function, Patches
from layerscope._frameworks.private_names import Feature
from layerscope._record.adapters import check_features
from layerscope._record.keras.dataflow import Dataflow
from layerscope._record.keras.step_handler import KerasStepHandler, ModelDescription
from layerscope._record.keras.wiring.layer_graph import LayerGraph
from layerscope._record.metrics import numeric_array
from layerscope._record.receiver import Channel
from layerscope._record.series import TensorSeries
from layerscope._record.session import Session
from layerscope._record.traced_passes import PassLinker, TracedPass
from layerscope._record.wiring.nodes import Node


class KerasBackend:
    """What the Keras probes need to know or do differently on TensorFlow, JAX and PyTorch.

    The defaults suit a backend that needs nothing special.
    """

    # Whether `train_step` takes the variables' values as arguments and returns the new ones.
    stateless = False

    def needs(self) -> list[Feature]:
        """Return the private features without which nothing can be recorded on this backend."""
        return []

    def open_channel(self, session: Session, handler: KerasStepHandler) -> Channel:
        """Return the channel that carries tensors and signals from a step to the handler."""
        raise NotImplementedError

    def attach(self, context: "KerasContext") -> None:
        """Install whatever else is needed to record a hand-written training loop."""

    def trace_again(self, context: "KerasContext", event: str | None) -> None:
        """Discard the compiled steps of hand-written loops, so that they are traced with the
        probes.

        ``event`` names what added the probes, such as "watch", for the warning about a step that
        cannot be traced again. With None there is no warning.
        """

    def has_seeded_trace(self, function: Any) -> bool:
        """Return whether tracing this train function again would restart its random numbers."""
        return False

    def loss_uses_logits(self, output: Any) -> bool:
        """Return whether a cross-entropy would skip this output and use the logits behind it."""
        return False

    def as_called(self, layer: Any, call: Function) -> Function:
        """Return a layer's ``call`` in the form in which Keras would run it without a wrapper."""
        return call

    def is_training(self, keywords: Mapping[str, Any]) -> bool:
        """Return whether a model call in a hand-written loop, with these keywords, is for
        training.
        """
        return keywords.get("training") is True

    def must_not_record(self) -> bool:
        """Return whether the probes must do nothing at present, as while the model is exported."""
        return False

    def runs_in_caller(self) -> bool:
        """Return whether operations run eagerly in the calling thread, and not in a graph or
        replica.
        """
        return False

    def can_read(self, tensor: Any) -> bool:
        """Return whether the channel can carry this kind of tensor."""
        return True

    def can_sample(self, tensor: Any) -> bool:
        """Return whether a value is a dense tensor, which can be sliced."""
        return isinstance(tensor, np.ndarray) or (
            keras.ops.is_tensor(tensor) and self.can_read(tensor)
        )

    def dense(self, gradient: Any) -> Any:
        """Return a gradient, which may be sparse, as a dense tensor."""
        return gradient

    def stored_values(self, gradient: Any) -> Any:
        """Return a dense tensor with all of a gradient's elements that may not be zero."""
        return self.dense(gradient)

    def has_replicas(self) -> bool:
        """Return whether the running code has only one replica's share of the batch."""
        return False

    def measure(self, tensor: Any) -> Any:
        """Return a tensor's shape as a tensor, where that is not known until the step runs."""
        return np.array(tensor.shape)

    def node_of(self, tensor: Any, known: Sequence[tuple[Any, Node]]) -> Node | None:
        """Return the operations that made a tensor from the ``known`` ones, if a trace has them."""
        return None

    def run_aside(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function that runs another without using up the backend's random numbers."""
        return function

    def value_of(self, variable: Any) -> Any:
        """Return a variable's value at this point of the step, or None if that cannot be known."""
        scoped = internals.scoped_value(variable)
        return internals.stored_value(variable) if scoped is None and not self.stateless else scoped

    def to_array(self, tensor: Any) -> NDArray[Any]:
        """Return a tensor, variable or number as a NumPy array."""
        return numeric_array(tensor.value if isinstance(tensor, internals.Variable) else tensor)

    def threads(self) -> int:
        """Return the number of threads that may be used to summarise a tensor."""
        return 1

    def expect_steps(self, steps: int) -> None:
        """Declare, before tracing, how many batches one call of the train function processes."""

    def on_new_plan(self) -> None:
        """As `Watcher.on_new_plan`."""

    def opens_step(self) -> None:
        """Mark the point in a traced step at which the handler opens a step.

        With `completes_step` and `ends_step`, this lets a graph that cannot call Python keep its
        own count of steps.
        """

    def completes_step(self) -> None:
        """Mark the point in a traced step after which the step is due to end."""

    def ends_step(self, always: bool) -> None:
        """Mark the point just after the signal that can end a step.

        That signal ends one only after `completes_step`, or in any case if ``always`` is true.
        """


@dataclass
class KerasPass:
    """What has been seen so far in one ``train_step``, or one model call in a hand-written loop."""

    dataflow: Dataflow = field(default_factory=Dataflow)
    # By layer path: whether the layer was called with `training=True`.
    modes: dict[str, bool] = field(default_factory=dict)
    # The ids of the variables that have been sent.
    sent: set[int] = field(default_factory=set)
    # Only in a `train_step` whose wiring is recorded.
    graph: LayerGraph | None = None
    has_batch: bool = False
    has_update: bool = False
    # By id: a value that a loss tracker's `result` returned, and the tracker's name.
    results: dict[int, tuple[Any, str]] = field(default_factory=dict)


@dataclass
class LayerCall:
    """A running call of a layer in a training pass."""

    layer: Any
    site: TracedPass
    # The shape of its latest product, if that was batched, and whether it ends in rows and columns.
    product: tuple[tuple[int | None, ...], bool] | None = None


class _ThreadState(threading.local):
    """Where one thread currently is in the model's code.

    It is per thread because others may call the same layers, to load data or for another replica.
    """

    current: KerasPass | None = None
    # Whether layer calls are left unrecorded, as in validation or inside an RNN.
    suppressed = False
    in_update = False
    # The pass that the outermost running layer call began.
    traced_pass: TracedPass | None = None

    def __init__(self) -> None:
        self.linker = PassLinker()
        # The outermost comes first.
        self.calls: list[LayerCall] = []


class KerasContext:
    """The state that the probes of one Keras recording share.

    It knows the models' layers, variables and optimizers, and has the channel and the patches.
    ``given`` are the optimizers that were passed to ``watch``. Closing ``undo`` removes all probes.
    """

    def __init__(
        self,
        session: Session,
        models: Mapping[str, Any],
        given: Sequence[Any],
        backend: KerasBackend,
    ) -> None:
        self.session, self.backend = session, backend
        self.handler = KerasStepHandler(session, backend.threads())
        self.channel = backend.open_channel(session, self.handler)
        self.thread_state = _ThreadState()
        # The wrappers on the models keep this context alive. The outer ones, on anything else,
        # do not.
        self.patches, self.outer_patches = Patches(), Patches()
        # Callbacks to run after the wrappers have been removed.
        self.after_undo = ExitStack()
        self.undo = ExitStack()
        for undo in (self.after_undo.close, self.patches.undo, self.outer_patches.undo):
            self.undo.callback(undo)
        # The thread that last applied an optimizer.
        self.training_thread: threading.Thread | None = None
        self.guard = session.boundary.guard
        self.models, self.given = models, given
        self.layers: dict[int, LayerEntry] = {}
        # The ids of the layers that pass the filter, and the variables of those layers.
        self.chosen: set[int] = set()
        self.variables: list[VariableEntry] = []
        self.optimizers: list[Any] = []
        # Listeners that are called with each layer or optimizer when it is first seen.
        self.on_layer: list[Callable[[Any], object]] = []
        self.on_optimizer: list[Callable[[Any], object]] = []
        self.filter = LayerFilter(session.options)
        self._entries_by_variable: dict[int, VariableEntry] = {}
        self._seen: dict[int, Any] = {}
        self._optimizer_numbers: dict[str, int] = {}
        self._fingerprint: object = None
        self._description = ModelDescription([], {})

    def is_on(self) -> bool:
        """Return whether the probes should record what is running now."""
        return not self.backend.must_not_record() and self.session.boundary.open

    def wrap_weakly(self, owner: Any, name: str, method: Function, *leading: Any) -> None:
        """Wrap ``owner.name`` with a bound method, without keeping that method's object alive.

        This is for an owner that may outlive the models, such as a Python module or an optimizer.
        The method is called as ``method(*leading, original, *args, **kwargs)``.
        """
        reference = weakref.WeakMethod(method)

        def around(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            if (alive := reference()) is None:
                return original(*args, **kwargs)
            return alive(*leading, original, *args, **kwargs)

        self.outer_patches.wrap(owner, name, around)

    def refresh(self) -> None:
        """Scan the models again, and put probes on any new layers and optimizers."""
        structure = ModelStructure(self.models)
        fingerprint = list(structure.layers), list(structure.variables)
        if fingerprint != self._fingerprint:
            self._fingerprint = fingerprint
            self._use_structure(structure)
            self.handler.glances.choose(self.layers[identity].path for identity in self.chosen)
        for identity, entry in structure.layers.items():
            self.layers[identity].part_counts = entry.part_counts
        found = filter(self._can_record, [*self.given, *optimizers_in(structure)])
        self.optimizers = list({id(optimizer): optimizer for optimizer in found}.values())
        self._announce_new(self.optimizers, self.on_optimizer)
        if self.optimizers:
            self.session.steps.count_optimizer_steps()

    def entry_of(self, variable: Any) -> VariableEntry | None:
        """Return the entry of a recorded variable, given the variable or its backend tensor, or
        None.
        """
        return self._entries_by_variable.get(id(variable))

    def tensor_series(self, kind: str, entry: VariableEntry) -> TensorSeries:
        """Return the series for one kind of tensor of a variable, such as its gradient."""
        return self.handler.tensor_series(
            kind, entry.names[0], entry.layer, aliases=entry.names[1:]
        )

    def send_variables(
        self, current: KerasPass, value_of: Callable[[Any], Any] | None = None
    ) -> None:
        """Send the weights and buffers that this pass has not sent yet."""
        value_of = value_of or self.backend.value_of
        kinds = set(filter(self.session.may_want, ("weight", "buffer")))
        pairs = []
        for entry in self.variables:
            due = entry.kind in kinds and id(entry.variable) not in current.sent
            if due and (value := value_of(entry.variable)) is not None:
                current.sent.add(id(entry.variable))
                pairs.append((self.tensor_series(entry.kind, entry), value))
        self.send(pairs)

    def send(self, pairs: Sequence[tuple[TensorSeries, Any]]) -> None:
        """Send tensors through the channel, each paired with its series."""
        if pairs:
            self.channel.send([target for target, _ in pairs], [tensor for _, tensor in pairs])

    def assign_optimizer(self, number: int, entries: Iterable[VariableEntry]) -> None:
        """Remember that the optimizer with this number trains these variables."""
        self._optimizer_numbers.update({entry.names[0]: number for entry in entries})

    def warn_of_stale_trace(self, function: str, event: str) -> None:
        """Warn that a function is not recorded, because it was traced before ``event`` added
        probes.
        """
        session = self.session
        reason = f"it was traced before {event}, and a new trace would restart its random numbers"
        session.journal.unobserved(session.step, function, reason)
        advice = "Start recording before its first call, or make the function anew."
        session.boundary.warn(
            function, f"layerscope cannot see into {function}: {reason}. {advice}"
        )

    def description_action(self, current: KerasPass) -> Callable[[], None]:
        """Return the action that records the layers, modes and dataflow seen in a pass.

        The handler calls it each time the step runs.
        """
        states = {}
        for entry in self.variables:
            if entry.kind == "weight":
                # Which optimizer trains a weight is known only once that one has been applied.
                number = self._optimizer_numbers.get(entry.names[0], 0 if self.optimizers else None)
                frozen, group = not entry.trainable, None if number is None else 0
                states[entry.names[0]] = {"frozen": frozen, "optimizer": number, "group": group}
        if states != self._description.states:
            self._description = ModelDescription(self._description.layers, states)
        return partial(
            self.handler.describe, self._description, current.modes, current.dataflow.outputs
        )

    def _can_record(self, optimizer: Any) -> bool:
        """Return whether the private names needed for this optimizer exist, and warn if they do
        not.
        """
        if keras_2.is_optimizer(optimizer):
            return check_features(self.session, keras_2.OPTIMIZERS)
        scales = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        return check_features(
            self.session, internals.OPTIMIZERS, *[internals.LOSS_SCALING] * scales
        )

    def _use_structure(self, structure: ModelStructure) -> None:
        """Switch to a new list of layers and variables, and apply the layer filter to it."""
        self.layers = layers = structure.layers
        self.chosen = {key for key in layers if self.filter.chooses(layers[key].candidate())}
        self.variables = [
            entry
            for entry in structure.variables.values()
            if any(id(owner.layer) in self.chosen for owner in entry.owners)
        ]
        self._entries_by_variable = {id(entry.variable): entry for entry in self.variables}
        if not self.backend.stateless:
            self._entries_by_variable |= {
                id(internals.stored_value(entry.variable)): entry for entry in self.variables
            }
        self._description = ModelDescription([entry.describe() for entry in layers.values()], {})
        self._announce_new([entry.layer for entry in layers.values()], self.on_layer)

    def _announce_new(
        self, parts: Iterable[Any], listeners: Iterable[Callable[[Any], object]]
    ) -> None:
        """Call the listeners with each of these objects that has not been seen before."""
        for part in parts:
            if id(part) not in self._seen:
                self._seen[id(part)] = part
                for listener in listeners:
                    listener(part)
