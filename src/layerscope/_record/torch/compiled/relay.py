"""Passes the tensors that a running graph reports to the hooks of the layer's probe."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor

from layerscope._frameworks.torch.readings import Reading
from layerscope._record.torch.compiled import gradient_checks, internals, ops
from layerscope._record.torch.compiled.ops import NO_TICKET, HookSite
from layerscope._record.torch.layer_gradients import GradientRequest
from layerscope._record.torch.layers import CallState, LayerProbe

# A checkpoint around the graph runs it again, and the backward pass gets that run's ticket.
_RECOMPUTED = -1
# With no optimizer each call is a step, so a gradient can come some steps after its call.
_STEPS_KEPT = 8

_FUSED = (
    "the compiler never computes it, as inside fused attention, and to record it would change "
    "the dropout masks or the memory that training needs"
)

_tickets = count(1)


@dataclass(slots=True)
class _PendingGradient:
    """A gradient that a graph has been asked for, and whether it has come."""

    request: GradientRequest
    has_come: bool = False


class GraphRelay:
    """The `GraphListener` of one layer. It calls the `LayerProbe` as if the layer ran eagerly.

    The backward graph reports gradients apart from their calls. So each call gets a ticket, a
    number that the graph hands back with that call's gradients.
    """

    # Whether a graph is handing over tensors, which then have no history in autograd.
    is_reporting = False

    def __init__(self, probe: LayerProbe, shared: CallState) -> None:
        self.probe, self._state = probe, shared
        # By the tensor's label and the call's ticket, oldest first.
        self._pending: dict[str, dict[int, _PendingGradient]] = {}
        guard = shared.observer.session.boundary.guard
        self.take_live = guard("activations", self._take_live)
        self.take = guard("activations", self._take)
        self.take_gradient = guard("activation gradients", self._take_gradient)
        self._before_backward = guard("activation gradients", gradient_checks.note_arrivals)
        ops.listeners[probe.key_number] = self

    def _take_live(self, site: HookSite, tensors: Sequence[Tensor]) -> None:
        """Call the probe's pre-hook or forward hook with a site's tensors."""
        shared, probe, split = self._state, self.probe, len(site.inputs)
        if site.reading:
            self._take_reading(site, tensors)
            return
        inputs, outputs = _nest(site.inputs, tensors, 0, site.fused), None
        if site.is_after:
            outputs = _nest(site.outputs, tensors, split, site.fused)
        shared.is_compiled = shared.in_graph = True
        try:
            if site.is_after:
                checks = shared.recomputation_listener
                # A light step needs the inputs of a leaf, which has no pre-hook in a graph.
                if checks and checks is shared.listener and probe.layer.leaf:
                    checks.take_inputs(probe, (), inputs)
                probe.after(probe.layer.module, (), inputs, outputs)
            else:
                probe.before(probe.layer.module, (), inputs)
        finally:
            shared.in_graph = False
        if site.fused:
            self._list_fused(site)
        if site.is_partial:
            session = shared.observer.session
            what = f"some inputs or outputs of {probe.layer.path!r}"
            reason = "compiled code reports only plain, dense tensors, and 256 of a call at most"
            session.journal.unobserved(session.step, what, reason)

    def _take_reading(self, site: HookSite, tensors: Sequence[Tensor]) -> None:
        """Have the signals of a site's attention or routing measured."""
        if (signals := self._state.signals) is None:
            return
        if site.fused:
            signals.list_unobserved(self.probe, _FUSED)
            return
        named = dict(zip(site.inputs, tensors, strict=True))
        reading = Reading(site.reading["form"], named, site.reading)
        if site.reading["borrowed"]:
            signals.report(reading, None)
        else:
            signals.take(self.probe, reading)

    def _list_fused(self, site: HookSite) -> None:
        """List in the run, as unobserved, the site's tensors that the compiler never computes."""
        session, path = self._state.observer.session, self.probe.layer.path
        for index in site.fused:
            if index >= len(site.inputs):
                kind, suffix = "activation", site.outputs[index - len(site.inputs)]
            else:
                kind, suffix = "input", site.inputs[index]
            for name in (kind, f"{kind}_grad"):
                if self.probe.chosen and session.may_want(name):
                    session.journal.unobserved(session.step, f"{name} {path + suffix!r}", _FUSED)

    def _take(self, site: HookSite, tensors: Sequence[Tensor]) -> int:
        """Record the tensors of a running graph, and return the ticket for their gradients."""
        shared = self._state
        # Compiled code reuses its buffers without counting a change. New tensor objects keep the
        # observer from taking one for a tensor that it has just read.
        tensors = [tensor.detach() for tensor in tensors]
        for index in site.differentiable:
            if index not in site.fused:
                tensors[index].requires_grad_()
        for index in site.incoming:
            # The graph knows only its own uses of an argument, and autograd knows them all.
            tensors[index] = _graph_argument(tensors[index])
        is_seen = shared.plan is not None
        GraphRelay.is_reporting = True
        try:
            with (
                torch.set_grad_enabled(site.grad_enabled),
                shared.gradients.collecting_requests() as requests,
            ):
                self._take_live(site, tensors)
        finally:
            GraphRelay.is_reporting = False
        if shared.survey is not None and site.flows and is_seen and not shared.recomputing:
            shared.survey.add_traced(self.probe.layer.path, site.flows)
        if not requests:
            return _RECOMPUTED if shared.recomputing else NO_TICKET
        ticket = next(_tickets)
        gradient_checks.watch_graph(internals.running_graph()[0], self._before_backward)
        for index in site.differentiable:
            if request := requests.get(id(tensors[index])):
                self._expect(ops.label(site, index), ticket, request)
        return ticket

    def _expect(self, label: str, ticket: int, request: GradientRequest) -> None:
        """Keep a request until its gradient comes, and drop those that are too old to get one."""
        pending = self._pending.setdefault(label, {})
        pending[ticket] = _PendingGradient(request)
        while (
            pending[oldest := next(iter(pending))].request.plan.step
            < request.plan.step - _STEPS_KEPT
        ):
            del pending[oldest]

    def _take_gradient(
        self, ticket: int, place: str, label: str, gradient: Tensor | None, is_fused: bool
    ) -> None:
        """Record a gradient under the request that its ticket names, unless it would mislead."""
        pending, step = self._pending.get(label, {}), self._state.observer.session.steps.number
        if ticket == _RECOMPUTED:
            # Gradients come in the reverse order of the calls.
            due = (x for x in reversed(pending.values()) if x.request.plan.step == step)
            found = next((x for x in due if not x.has_come), None)
        else:
            found = pending.get(ticket)
        if found is None:
            return
        found.has_come, request = True, found.request
        reason = (
            _FUSED if is_fused else gradient_checks.reason_to_drop_inside(place, label, gradient)
        )
        if reason is None:
            self._state.gradients.deliver(request, gradient)
        elif reason != gradient_checks.UNREACHED:
            self._state.observer.cannot_observe(request.plan, request.target, reason)


def _graph_argument(tensor: Tensor) -> Tensor:
    """Return the running graph's argument that has these values, with its place in autograd."""
    for given in internals.running_graph()[1]:
        if type(given) is Tensor and given.grad_fn is not None and given.is_set_to(tensor):
            return given
    return tensor


def _nest(suffixes: Sequence[str], tensors: Sequence[Tensor], start: int, fused: list[int]) -> Any:
    """Rebuild a hook's inputs or output, so that `tensor_leaves` gives these suffixes again.

    The leaves are the tensors from index ``start`` on, without the ``fused`` ones.
    """
    if suffixes == [""]:
        return None if start in fused else tensors[start]
    places = enumerate(suffixes, start)
    return {suffix[1:-1]: tensors[index] for index, suffix in places if index not in fused}
