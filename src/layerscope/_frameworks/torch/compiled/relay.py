"""Hands what a running graph reports to a layer's probe, as if the layer had run uncompiled."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from layerscope._frameworks.torch.compiled import ops
from layerscope._frameworks.torch.compiled.ops import NO_TICKET, Site
from layerscope._frameworks.torch.gradients import Claim

if TYPE_CHECKING:
    from layerscope._frameworks.torch.layers import LayerProbe, Pass

# A checkpoint around the graph runs it again, and the backward pass gets that run's ticket.
_RECOMPUTED = -1
# With no optimizer each call is a step, so a gradient can come some steps after its call.
_STEPS_KEPT = 8

_numbers = count(1)


@dataclass(slots=True)
class _Awaited:
    claim: Claim
    has_come: bool = False


class Relay:
    def __init__(self, probe: "LayerProbe", shared: "Pass") -> None:
        self._probe, self._pass = probe, shared
        # By the tensor's label and the call's ticket, oldest first.
        self._awaited: dict[str, dict[int, _Awaited]] = {}
        guard = shared.observer.session.boundary.guard
        self.take_live = guard("activations", self._take_live)
        self.take = guard("activations", self._take)
        self.take_gradient = guard("activation gradients", self._take_gradient)
        number = next(_numbers)
        ops.receivers[number] = self
        with torch.inference_mode(False):
            self.key = torch.tensor([number], device="cpu")

    def _take_live(self, site: Site, tensors: Sequence[Tensor]) -> None:
        shared, probe, split = self._pass, self._probe, len(site.inputs)
        inputs = _nest(site.inputs, tensors[:split])
        shared.is_compiled = shared.in_graph = True
        try:
            if site.is_after:
                probe.after(probe.layer.module, (), inputs, _nest(site.outputs, tensors[split:]))
            else:
                probe.before(probe.layer.module, (), inputs)
        finally:
            shared.in_graph = False
        if site.is_partial:
            session = shared.observer.session
            what = f"some inputs or outputs of {probe.layer.path!r}"
            reason = "compiled code reports only plain, dense tensors, and 256 of a call at most"
            session.journal.unobserved(session.step, what, reason)

    def _take(self, site: Site, tensors: Sequence[Tensor]) -> int:
        shared = self._pass
        # Compiled code reuses its buffers without a trace, so the observer must not know them.
        tensors = [tensor.detach() for tensor in tensors]
        for index in site.differentiable:
            tensors[index].requires_grad_()
        is_seen = shared.plan is not None
        with torch.set_grad_enabled(site.grad_enabled), shared.gradients.claiming() as claims:
            self._take_live(site, tensors)
        if shared.survey is not None and site.flows and is_seen and not shared.recomputing:
            shared.survey.add_traced(self._probe.layer.path, site.flows)
        if not claims:
            return _RECOMPUTED if shared.recomputing else NO_TICKET
        ticket = next(_numbers)
        for index in site.differentiable:
            if claim := claims.get(id(tensors[index])):
                self._await(ops.label(site, index), ticket, claim)
        return ticket

    def _await(self, label: str, ticket: int, claim: Claim) -> None:
        awaited = self._awaited.setdefault(label, {})
        awaited[ticket] = _Awaited(claim)
        while (
            awaited[oldest := next(iter(awaited))].claim.plan.step < claim.plan.step - _STEPS_KEPT
        ):
            del awaited[oldest]

    def _take_gradient(self, ticket: int, label: str, gradient: Tensor | None) -> None:
        awaited, step = self._awaited.get(label, {}), self._pass.observer.session.step
        if ticket == _RECOMPUTED:
            # Gradients come in the reverse order of the calls.
            due = (x for x in reversed(awaited.values()) if x.claim.plan.step == step)
            found = next((x for x in due if not x.has_come), None)
        else:
            found = awaited.get(ticket)
        if found is not None:
            found.has_come = True
            self._pass.gradients.settle(found.claim, gradient)


def _nest(suffixes: Sequence[str], tensors: Sequence[Tensor]) -> Any:
    """Return something whose leaves have these suffixes."""
    if suffixes == [""]:
        return tensors[0]
    return {suffix[1:-1]: tensor for suffix, tensor in zip(suffixes, tensors, strict=True)}
