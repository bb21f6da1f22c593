"""The JAX watcher, which connects a program's optimizers and layers to a session."""

import copy
import gc
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from layerscope._frameworks.identify import is_a
from layerscope._frameworks.jax.trees import Leaf, TreePath, leaves_of
from layerscope._frameworks.patches import Function, Patches
from layerscope._record.adapters import check_features, keep_alive
from layerscope._record.glances import LIGHT_KINDS
from layerscope._record.hparams.gatherer import OptimizerSettings
from layerscope._record.jax import (
    exporting,
    features,
    internals,
    layers,
    optax_optimizer,
    optax_states,
)
from layerscope._record.jax.attention import AttentionProbes
from layerscope._record.jax.channel import CancellableMessage, JaxChannel
from layerscope._record.jax.loss_scale import LossScaleProbe
from layerscope._record.jax.optax_optimizer import OptimizerProbe
from layerscope._record.jax.optimizer_settings import describe_optimizer
from layerscope._record.jax.registry import LayerRegistry
from layerscope._record.jax.wiring import JaxWiring, StateChanges
from layerscope._record.metrics import numeric_array
from layerscope._record.plan import StepPlan
from layerscope._record.session import Session
from layerscope._record.watcher import Watcher
from layerscope._record.wiring.traced import TracedRecords


class JaxWatcher(Watcher):
    """Wraps the optimizers and marks the layers, so that a traced step sends its own tensors.

    Attributes:
        optimizers: What the user must train with, in the order given.
    """

    runs_many_steps = True
    light_kinds = LIGHT_KINDS

    def __init__(
        self,
        session: Session,
        registry: LayerRegistry,
        models: Sequence[Any],
        optimizers: Sequence[Any],
        current: Callable[[bool], list[Leaf]],
    ) -> None:
        """Wrap the optimizers, and install the process-wide patches.

        Args:
            session: The recording.
            registry: The known layers and weights.
            models: The NNX modules, if any, which keep the recording alive.
            optimizers: Optax transformations or ``nnx.Optimizer`` objects.
            current: Returns the weights as they are now, given whether there has been a step.
        """
        self._session, self._registry, self._current = session, registry, current
        describe = session.boundary.guard("hyperparameters", describe_optimizer)
        self._settings = list(filter(None, map(describe, optimizers)))
        session.steps.count_optimizer_steps()
        self._channel = JaxChannel(registry.receiver)
        self._layers = layers.LayerMarker(registry, self._channel)
        self._records = TracedRecords(registry.receiver)
        self._wiring = JaxWiring(registry, self._channel, self._records, self._layers)
        self._attention = AttentionProbes(registry, self._channel, self._layers)
        self._loss_scale = LossScaleProbe(registry, self._channel)
        self._probes: list[OptimizerProbe] = []
        self._filters_checked = False
        # The updates in the program being traced that may be those of a copy of the model.
        self._possible_copies: list[CancellableMessage] = []
        holders = [one for one in optimizers if is_a(one, "flax.nnx", "Optimizer")]
        with ExitStack() as undo:
            # What the user trains with, in the order given.
            self.optimizers = [
                self._wrap(optimizer, number, number == len(optimizers) - 1, undo)
                for number, optimizer in enumerate(optimizers)
            ]
            for owner in models or holders:
                undo.callback(keep_alive(owner, self))
            self._hook(undo)
            self._undo = undo.pop_all()

    def complete_step(self) -> None:
        self._registry.receiver.settle()
        self._records.complete_step()

    def end_step(self, plan: StepPlan) -> None:
        for probe in self._probes:
            probe.end_step()

    def optimizer_settings(self) -> list[OptimizerSettings]:
        return self._settings

    def take_state(self, plan: StepPlan) -> None:
        registry, session = self._registry, self._session
        sources: list[tuple[TreePath, list[Leaf]]] = [((), self._weights())]
        if not sources[0][1]:
            sources = [(probe.prefix, probe.progress.latest) for probe in self._probes]
        for prefix, leaves in sources:
            for target, value in zip(*registry.select(None, prefix, leaves), strict=True):
                for tap in plan.taps.get(target.series.kind, ()):
                    tap(plan.step, target.series, 0, value)
        if not any(leaves for _, leaves in sources):
            what = "the weights between steps"
            reason = "they are in your own variables; store them with rec.save"
            session.journal.unobserved(plan.step, what, reason)
            session.boundary.warn(what, f"layerscope's snapshot lacks {what}: {reason}.")

    def to_array(self, tensor: Any) -> NDArray[Any]:
        return numeric_array(np.asarray(tensor))

    def catch_up(self) -> None:
        self._registry.receiver.renew(self._session)
        self._channel.catch_up()

    def prepare_flush(self) -> bool:
        return self._registry.receiver.passes.are_undecided

    def on_new_metric(self) -> None:
        jax.clear_caches()

    def on_new_plan(self) -> None:
        self._channel.end_quiet()

    def detach(self) -> None:
        self._undo.close()
        self._registry.receiver.settle()
        self._records.close()
        self._describe()
        self._list_what_was_missed()
        for probe in self._probes:
            probe.progress.latest = []

    def _hook(self, undo: ExitStack) -> None:
        """Install the process-wide patches, none of which keeps the watcher alive."""
        session = self._session
        undo.callback(exporting.exclude_from_exports(session))
        undo.callback(self._channel.attach())
        undo.callback((patches := Patches()).undo)
        if optax := sys.modules.get("optax"):
            note = session.boundary.guard_weakly("updates", self._note_applied)
            patches.wrap(optax, "apply_updates", partial(_around_apply, note))
        if nnx := sys.modules.get("flax.nnx"):
            patches.wrap(nnx, "clone", optax_optimizer.around_clone)
        undo.callback(self._loss_scale.attach(patches))
        if self._records.wanted and check_features(session, features.LOSSES):
            self._wiring.attach(patches)
        if session.wants_signals and check_features(session, features.ATTENTION):
            # A set of patches holds one wrapper for each function, and the wiring has one of these.
            undo.callback((of_attention := Patches()).undo)
            self._attention.attach(of_attention)
        check_features(
            session, features.DATAFLOW, *[features.LINEN] * ("flax.linen" in sys.modules)
        )
        # A function that was traced earlier would go on running without our marks.
        jax.clear_caches()
        if layers.listening:
            # An earlier trial's recorder, which nothing holds, would take this model for its own.
            gc.collect()
        undo.callback(layers.stop_listening, self._layers)
        layers.listen(self._layers)

    def _wrap(self, optimizer: Any, number: int, is_last: bool, undo: ExitStack) -> Any:
        """Return what to train with: a new transformation, or the patched NNX optimizer."""
        is_holder = is_a(optimizer, "flax.nnx", "Optimizer")
        inner = optimizer.tx if is_holder else optimizer
        if optax_states.accumulator_of(inner):
            check_features(self._session, features.ACCUMULATION)
        probe = OptimizerProbe(
            inner, number, is_last, self._registry, self._channel, self._on_traced, self._weights
        )
        self._probes.append(probe)
        if "loop" in self._records.wanted:
            probe.progress.states = StateChanges(self._records, number)
        # JAX's caches keep the transformation of an nnx.Optimizer, long after its model.
        update = optax_optimizer.RecordingUpdate(probe, keeps_alive=not is_holder)
        undo.callback(update.release)
        if not is_holder:
            return update.optimizer()
        undo.callback(optax_optimizer.unwrap, optimizer)
        optimizer.tx = update.optimizer()
        return optimizer

    def _weights(self) -> list[Leaf]:
        return self._current(any(probe.progress.has_stepped for probe in self._probes))

    def _note_applied(self, params: Any, updates: Any) -> None:
        """Examine a call of ``optax.apply_updates``, as it is traced.

        Updates that come from no watched optimizer, for weights shaped like ours, may train a copy
        of the model. The passes before them are then withdrawn.
        """
        leaves = leaves_of(updates)
        if not leaves or any(probe.note_applied(params, leaves) for probe in self._probes):
            return
        weights = leaves_of(params)
        places = self._registry.layout.places_of(weights)
        # With tangents, this is the inner loop of a pass that is itself differentiated.
        if len(places) == 1 and not any(internals.has_tangent(leaf.value) for leaf in weights):
            [place] = places
            if any(place[: len(p.prefix)] == p.prefix[: len(place)] for p in self._probes):
                message = CancellableMessage()
                self._possible_copies += [message] * internals.is_tracing()
                self._channel.signal_if(message, partial(self._registry.receiver.disown, place))

    def _on_traced(self) -> None:
        """Describe the model once an optimizer's update has been traced, and check the filters."""
        # Those that share a program with rec.optimizer are part of its step, as in SAM.
        while self._possible_copies:
            self._possible_copies.pop().cancel()
        self._describe()
        if not self._filters_checked and self._probes[-1].frozen:
            self._filters_checked = True
            # Only now are the layers known that have no weights, and Linen's classes.
            check = self._session.boundary.guard("the chosen layers", self._registry.filter.check)
            check(self._registry.candidates())

    def _describe(self) -> None:
        """Write the events for the layers, the dataflow and the frozen parameters."""
        step, events = self._session.steps.upcoming, self._registry.receiver.model_events
        self._registry.publish(step)
        events.dataflow(step, copy.deepcopy(self._layers.dataflow.outputs))
        if self._probes[-1].frozen:
            entries = self._registry.layout.entries.values()
            loose: dict[str, Any] = {"frozen": True, "optimizer": None, "group": None}
            states = {entry.name: loose for entry in entries if entry.kind == "weight"}
            for number, probe in enumerate(self._probes):
                for name, frozen in probe.frozen.items():
                    if states.get(name, loose)["frozen"]:
                        states[name] = {"frozen": frozen, "optimizer": number, "group": 0}
            events.parameter_state(step, states)

    def _list_what_was_missed(self) -> None:
        """Note in the run what was never observed, and why."""
        session, seen = self._session, self._layers
        missed = {}
        for number, probe in enumerate(self._probes):
            if not (probe.progress.has_stepped or probe.frozen):
                what = f"the gradients and updates of optimizer {number}"
                missed[what] = "rec.optimizer.update was never called"
                if seen.trained:
                    message = f"layerscope missed {what}. Train with rec.optimizer in its place."
                    session.boundary.warn(what, message)
        if session.may_want("activation"):
            if not seen.has_seen_layers:
                missed["activations"] = (
                    "no Flax module with the watched weights ran, and layerscope.tap was not used"
                )
            for layer in sorted(seen.marked - seen.trained):
                missed[f"the activations of {layer!r}"] = "the layer was never differentiated"
        given = self._registry.receiver.has_seen_weights or any(p.has_params for p in self._probes)
        if session.may_want("weight") and not given:
            missed["weights"] = "they were not passed on, as in update(grads, state, params)"
        if session.wants_signals and features.ATTENTION.works:
            self._attention.list_unrecognised()
        for what, reason in missed.items():
            session.journal.unobserved(max(session.step - 1, 0), what, reason)


def _around_apply(note: Function, apply: Function, params: Any, updates: Any) -> Any:
    note(params, updates)
    return apply(params, updates)
