"""`layerscope.tap` in PyTorch: records a value as the output or input of a layer with no module."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from layerscope._frameworks.layer_filter import LayerFilter, LayerNames
from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.structure import Layer
from layerscope._frameworks.torch.trees import tensors_in
from layerscope._record.plan import StepPlan
from layerscope._record.steps import OPEN
from layerscope._record.torch.compiled import ops
from layerscope._record.torch.compiled.internals import leave_uncompiled
from layerscope._record.torch.compiled.relay import GraphRelay
from layerscope._record.torch.layers import CallState, LayerProbe
from layerscope._record.torch.registry import HookRegistry

_MOST_NAMES = 4096
_open: list[weakref.ref["TapRecorder"]] = []


class _TapProbe(LayerProbe):
    """The probe of one tapped name. Unlike a layer's, its calls never begin a step."""

    def __init__(self, name: str, kind: str, is_taken: bool, shared: CallState) -> None:
        module = nn.Identity()
        super().__init__(Layer(module, nn.Identity(), [name]), True, shared)
        self.takes_batch = kind == "input"
        # A module of that name has its own tensors.
        self._wrap: Callable[[Any], Any] = (lambda x: {"tap": x}) if is_taken else (lambda x: x)

    def after(self, module: nn.Module, args: tuple[Any, ...], *rest: Any) -> None:
        """Record the last of ``rest``, which is the tapped value."""
        shared, value = self._state, self._wrap(rest[-1])
        if get_ident() != shared.thread.ident and not internals.in_backward_pass():
            return
        plan = self._plan_between_calls() if shared.outermost is None else shared.plan
        if plan is None:
            return
        call = self.count_call(plan)
        if not self.takes_batch:
            self._take_outputs(plan, call, (), {}, value)
        elif plan.recorded:
            placed, named = ((), value) if isinstance(value, dict) else ((value,), {})
            self._take_inputs(plan, call, placed, named, True, "input_grad" in plan.wanted)

    def _plan_between_calls(self) -> StepPlan | None:
        """Return the plan for a tap outside the model, as in a loss, or None in validation."""
        shared, session = self._state, self._state.observer.session
        shared.recomputing = internals.in_backward_pass()
        if shared.passes.is_validating or not torch.is_grad_enabled():
            return None
        is_open = session.steps.state is OPEN
        return session.plan if is_open else session.plan_for(session.steps.upcoming)


class TapRecorder:
    """The taps of one recording."""

    def __init__(self, state: CallState, registry: HookRegistry, undo: ExitStack) -> None:
        self.state, self._registry, self._session = state, registry, state.observer.session
        self._relays: dict[tuple[str, str], GraphRelay | None] = {}
        self.take = self._session.boundary.guard_weakly("taps", self._take)
        self.relay_for = self._session.boundary.guard_weakly("taps", self._relay_for)
        _open.append(reference := weakref.ref(self))
        undo.callback(_open.remove, reference)

    def _take(self, name: str, kind: str, value: Any) -> None:
        if not internals.in_function_transform() and (relay := self._relay_for(name, kind)):
            probe, replicas = relay.probe, self.state.replicas
            after = probe.after if replicas is None else partial(replicas.run, probe, False)
            after(probe.layer.module, (), {}, value)

    def _relay_for(self, name: str, kind: str) -> GraphRelay | None:
        """Return what takes a name's values, or None if the options leave that name out."""
        session = self._session
        if (name, kind) in self._relays:
            return self._relays[name, kind]
        if len(self._relays) >= _MOST_NAMES:
            reason = f"only the first {_MOST_NAMES:,} names are recorded"
            session.journal.unobserved(session.step, "some taps", reason)
            return None
        relay = None
        if LayerFilter(session.options).chooses(LayerNames([name], ["tap"])):
            is_taken = any(
                name in layer.paths for layer in self._registry.structure.layers.values()
            )
            relay = GraphRelay(_TapProbe(name, kind, is_taken, self.state), self.state)
            if not is_taken:
                layer = {"layer": name, "type": "tap", "aliases": [], "parameters": 0, "leaf": True}
                session.journal.event(session.steps.upcoming, "layers", layers=[layer])
        self._relays[name, kind] = relay
        return relay


def _recorders() -> list[TapRecorder]:
    """Return the recorders whose model is running, or else all."""
    alive = [recorder for reference in _open if (recorder := reference())]
    return [each for each in alive if each.state.outermost is not None] or alive


def _key_number(name: str, kind: str) -> int:
    """Return the number under which a graph reports a tap. Dynamo calls this while it traces."""
    wanting = (each for each in reversed(_recorders()) if each.state.wants.can_trace)
    relay = next((each.relay_for(name, kind) for each in wanting), None)
    return 0 if relay is None else int(relay.probe.key_number)


def _take_eagerly(name: str, value: Any, kind: str) -> None:
    for recorder in _recorders() if _open and tensors_in(value) else ():
        recorder.take(name, kind, value)


def tap(name: str, value: Any, kind: str) -> None:
    """Record the PyTorch tensors in a value. This is the work of `layerscope.tap`."""
    if not is_dynamo_compiling():
        _take_eagerly(name, value, kind)
    elif number := _key_number(name, kind):
        ops.trace_tap(number, value)


ops.constant_while_tracing(_key_number)
leave_uncompiled(tap, traceable=True)
