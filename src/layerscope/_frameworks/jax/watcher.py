"""Joins the optimizers and the layers of a JAX program to a session."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from layerscope._frameworks.jax import layers
from layerscope._frameworks.jax.channel import JaxChannel
from layerscope._frameworks.jax.inventory import Inventory
from layerscope._frameworks.jax.optimizer import OptimizerProbe
from layerscope._frameworks.jax.trees import Leaf, Path, is_a
from layerscope._record.metrics import numeric_array
from layerscope._record.plan import Plan


class JaxWatcher:
    def __init__(
        self,
        inventory: Inventory,
        optimizers: Sequence[Any],
        current: Callable[[bool], list[Leaf]],
    ) -> None:
        """``current`` is told whether there has been a step, and gives the values, if it can."""
        self._inventory, self._current = inventory, current
        self._session = inventory.receiver.session
        self._channel = JaxChannel(inventory.receiver, runs_ahead=True)
        self._layers = layers.Layers(inventory, self._channel)
        self._probes: list[OptimizerProbe] = []
        self._holders: list[tuple[Any, OptimizerProbe]] = []
        self._filters_checked = False
        # What the user trains with, in the order given.
        self.optimizers = [
            self._wrap(optimizer, number, number == len(optimizers) - 1)
            for number, optimizer in enumerate(optimizers)
        ]
        layers.listen(self._layers)
        # A function that was traced earlier would go on running without our marks.
        jax.clear_caches()
        self._session.on_new_metric = self._trace_again

    def start_step(self, plan: Plan) -> None:
        """The step sends its weights itself."""

    def end_step(self, plan: Plan) -> None:
        """The step has sent its updates itself."""

    def take_state(self, plan: Plan) -> None:
        inventory, session = self._inventory, self._session
        has_stepped = any(probe.has_stepped for probe in self._probes)
        sources: list[tuple[Path, list[Leaf]]] = [((), self._current(has_stepped))]
        if not sources[0][1]:
            sources = [(probe.prefix, probe.latest) for probe in self._probes]
        for prefix, leaves in sources:
            for port, value in zip(*inventory.select(None, prefix, leaves), strict=True):
                for tap in plan.taps.get(port.series.kind, ()):
                    tap(plan.step, port.series, 0, value)
        if not any(leaves for _, leaves in sources):
            what = "the weights between steps"
            reason = "they are in your own variables; store them with rec.save"
            session.journal.unobserved(plan.step, what, reason)
            session.boundary.warn(what, f"layerscope's snapshot lacks {what}: {reason}.")

    def to_array(self, tensor: Any) -> NDArray[Any]:
        return numeric_array(np.asarray(tensor))

    def catch_up(self) -> None:
        self._channel.catch_up()

    def count_step(self) -> None:
        """There is always an optimizer."""

    def detach(self) -> None:
        layers.stop_listening(self._layers)
        for holder, probe in self._holders:
            if holder.tx is probe.wrapped:
                holder.tx = probe.original
        self._describe()
        self._list_what_was_missed()

    def _trace_again(self) -> None:
        if self._session.boundary.open:
            jax.clear_caches()

    def _wrap(self, optimizer: Any, number: int, is_last: bool) -> Any:
        is_holder = is_a(optimizer, "flax.nnx", "Optimizer")
        inner = optimizer.tx if is_holder else optimizer
        probe = OptimizerProbe(
            inner, number, is_last, self._inventory, self._channel, self._on_traced
        )
        self._probes.append(probe)
        if not is_holder:
            return probe.wrapped
        optimizer.tx = probe.wrapped
        self._holders.append((optimizer, probe))
        return optimizer

    def _on_traced(self) -> None:
        self._describe()
        if not self._filters_checked and self._probes[-1].frozen:
            self._filters_checked = True
            # Only now are the layers known that have no weights, and Linen's classes.
            check = self._session.boundary.guard("the chosen layers", self._inventory.filter.check)
            check(self._inventory.candidates())

    def _describe(self) -> None:
        step, census = self._session.upcoming_step, self._inventory.receiver.census
        self._inventory.publish(step)
        census.dataflow(step, copy.deepcopy(self._layers.survey.outputs))
        if self._probes[-1].frozen:
            entries = self._inventory.layout.entries.values()
            loose: dict[str, Any] = {"frozen": True, "optimizer": None, "group": None}
            states = {entry.name: loose for entry in entries if entry.kind == "weight"}
            for number, probe in enumerate(self._probes):
                for name, frozen in probe.frozen.items():
                    if states.get(name, loose)["frozen"]:
                        states[name] = {"frozen": frozen, "optimizer": number, "group": 0}
            census.parameter_state(step, states)

    def _list_what_was_missed(self) -> None:
        session, seen = self._session, self._layers
        missed = {}
        for number, probe in enumerate(self._probes):
            if not (probe.has_stepped or probe.frozen):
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
        given = self._inventory.receiver.has_seen_weights or any(p.has_params for p in self._probes)
        if session.may_want("weight") and not given:
            missed["weights"] = "they were not passed on, as in update(grads, state, params)"
        for what, reason in missed.items():
            session.journal.unobserved(max(session.step - 1, 0), what, reason)
