"""`WiringRecords`, which keeps the loss, data and loop records of a PyTorch run, and its probes."""

import sys
import weakref
from contextlib import ExitStack
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from layerscope._frameworks.patches import call_before
from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.trees import map_tensors, tensor_leaves, tensors_in
from layerscope._record.adapters import check_features
from layerscope._record.journal import Journal
from layerscope._record.session import Session
from layerscope._record.steps import OPEN
from layerscope._record.torch.function_mode import MODES, ReportingMode, would_fuse
from layerscope._record.torch.layers import CallState, LayerProbe
from layerscope._record.torch.optimizers import OptimizerProbe
from layerscope._record.torch.registry import HookRegistry
from layerscope._record.torch.wiring import batches
from layerscope._record.torch.wiring.directions import Directions
from layerscope._record.torch.wiring.loop import LoopRecord
from layerscope._record.torch.wiring.loss_probes import LossReplay
from layerscope._record.torch.wiring.probed_copy import ModelCall, probe_model
from layerscope._record.torch.wiring.tracer import Tracer
from layerscope._record.torch.wrappers import parameters_of
from layerscope._record.wiring.data import DataRecord
from layerscope._record.wiring.operations import (
    SAMPLED_ELEMENTS,
    Operation,
    next_traced,
    result_figures,
    write_operations,
)
from layerscope._record.wiring.samples import even_slices, rounded
from layerscope._record.wiring.source_lines import calling_line

_MOST_INPUTS = 6
# A trace ends after so many backward passes, as those of micro-batches are all alike.
_MOST_BACKWARD_PASSES = 3
_MOST_IDLE_CALLS = 4
_PREDICTION_STRIDE = 4
_MOST_PROBED_MODELS = 3
# Probes are left out of the early traces after the first, where they would show nothing new.
_SECOND_PROBE = 32

Arguments = dict[int | str, Any]


class _Trace:
    """One traced step: its graph, and with probes on, the calls and the loss to run again."""

    def __init__(self, session: Session, registry: HookRegistry, has_probes: bool) -> None:
        self.step = session.steps.upcoming
        self.backward_passes = 0
        self.is_training = False
        self.has_probes = has_probes
        self.calls: dict[str, ModelCall] = {}
        self.replay = LossReplay()
        self.tracer = Tracer(registry.structure, _sample, self._keep if has_probes else None)
        self.mode = ReportingMode(session.boundary.guard_weakly("the loss", self.tracer.add))
        # What the autograd graph told, in case the step cannot be traced.
        self.from_autograd: list[dict[str, Any]] = []

    def _keep(self, places: list[int], call: Any) -> None:
        self.replay.keep(self.tracer, places, call)


class WiringRecords:
    """Passes the watcher's events on to the records that the option ``records`` asks for."""

    def __init__(
        self,
        state: CallState,
        registry: HookRegistry,
        optimizers: list[OptimizerProbe],
        undo: ExitStack,
    ) -> None:
        self._session = session = state.observer.session
        self._state, self._registry, self._optimizers = state, registry, optimizers
        wanted = session.options.records
        self._data = None
        if "data" in wanted:
            self._data = DataRecord(session.journal, session.device_rows.after_rows)
        self._loop = None
        if "loop" in wanted:
            self._loop = LoopRecord(session, optimizers, registry, state.passes, undo)
        self._directions = Directions(session)
        self._traces = "loss" in wanted or session.options.probe
        self._trace: _Trace | None = None
        self._next_traced = self._probed = self._idle_calls = 0
        self._rows = 0
        self._given: weakref.ref[Tensor] | None = None
        self._has_loss_nodes = True
        self._is_due = True
        self._in_pipeline = self._has_several_stages = False
        guard = session.boundary.guard_weakly
        self.on_call = guard("the data", self._on_call)
        self.on_output = guard("the loss", self._on_output)
        self.before_update = guard("the loop", self._before_update)
        self.after_update = guard("the loop", self._after_update)
        self.on_partial_step = guard("the loop", self._on_partial_step)
        self.complete_step = guard("the data", self._complete_step)
        self.on_backward = on_backward = guard("the loss", self._on_backward)

        def listen(tensors: Any = None, *_: Any, **__: Any) -> None:
            if not torch.compiler.is_compiling():
                on_backward(tensors)

        undo.callback(call_before(torch.autograd, "backward", listen))
        undo.callback(self._close)

    def follow_pipeline(self, has_loss: bool, has_several_stages: bool) -> None:
        """Keep to what a rank of a pipeline can tell. Only that of the last stage sees the loss."""
        self._in_pipeline, self._has_several_stages = True, has_several_stages
        self._traces &= has_loss

    def probe_again(self) -> None:
        """With probes on, run them on the next step that begins, since a model has joined."""
        if self._session.options.probe:
            self._next_traced = self._probed = 0

    def _on_call(
        self, probe: LayerProbe, args: tuple[Any, ...], kwargs: dict[str, Any], role: str
    ) -> None:
        """Note an outermost call. Its ``role`` is "train", "frozen", "no_grad" or "validation"."""
        if self._session.paused:
            return
        path, steps = probe.layer.path, self._session.steps
        if self._loop and not self._state.in_graph:
            # Monte Carlo dropout calls the model on one input again and again.
            first = args[0] if role == "no_grad" and args and isinstance(args[0], Tensor) else None
            is_again = first is not None and self._given is not None and self._given() is first
            self._given = None if first is None else weakref.ref(first)
            self._loop.note("again" if is_again else "forward" if role == "train" else role, path)
        trace = None if would_fuse(probe.layer.module) else self._follow_trace(role)
        is_sampled = self._data is not None and self._is_due and role in ("train", "validation")
        if not (trace or is_sampled):
            return
        arguments: Arguments = dict(enumerate(args)) | kwargs
        leaves = islice(tensor_leaves(arguments), _MOST_INPUTS)
        inputs = {path + suffix: tensor for suffix, tensor in leaves}
        if is_sampled and not probe.is_later_stage:
            self._sample_inputs(steps.number, inputs, role == "train")
        if trace:
            trace.tracer.add_call(path, inputs)
            is_new = path not in trace.calls and len(trace.calls) < _MOST_PROBED_MODELS
            if trace.has_probes and role == "train" and is_new:
                copied = map_tensors(arguments, lambda tensor: tensor.detach().clone())
                trace.calls[path] = ModelCall(path, probe.layer.module, copied)

    def _sample_inputs(self, step: int, inputs: dict[str, Tensor], is_training: bool) -> None:
        data, began = self._data, perf_counter()
        assert data is not None
        for place, (name, tensor) in enumerate(inputs.items()):
            # What another model has computed is no data.
            if tensor.grad_fn is not None or not (tensor.ndim and batches.is_plain(tensor)):
                continue
            if not is_training:
                if data.wants_validation(name):
                    data.add_validation(name, batches.sample_of(tensor))
            elif not data.has_input(step, name):
                data.add_input(step, name, batches.sample_of(tensor))
                self._rows = self._rows or (0 if place else len(tensor))
        data.seconds += perf_counter() - began

    def _follow_trace(self, role: str) -> _Trace | None:
        """Begin, resume or end the trace as a model is called, and return it if it is on."""
        trace, steps = self._trace, self._session.steps
        if trace and (trace.tracer.is_full or trace.backward_passes >= _MOST_BACKWARD_PASSES):
            self._end_trace()
            return None
        number = steps.upcoming - steps.first
        # Calls that make a step's targets come before it opens. Many such calls are no part of it.
        self._idle_calls = 0 if role == "train" else self._idle_calls + 1
        if self._idle_calls > _MOST_IDLE_CALLS and not (trace and trace.is_training):
            if trace:
                trace.mode.turn_off()
            self._trace = None
            return None
        if trace is None:
            if not (self._traces and number >= self._next_traced):
                return None
            has_probes = self._session.options.probe and (
                not self._probed or number >= _SECOND_PROBE
            )
            trace = self._trace = _Trace(self._session, self._registry, has_probes)
            trace.tracer.held.update(*(parameters_of(one.optimizer) for one in self._optimizers))
        if role == "train":
            trace.is_training, self._next_traced = True, next_traced(number)
        trace.mode.met_compiled |= self._state.is_compiled
        return trace if check_features(self._session, MODES) and trace.mode.turn_on() else None

    def _on_output(self, probe: LayerProbe, output: Any) -> None:
        trace = self._trace
        if trace and not trace.mode.met_compiled and not trace.tracer.is_full:
            places = trace.tracer.add_output(probe.layer.path, tensors_in(output)[:64])
            if trace.calls and not trace.replay.outputs:
                trace.replay.start(places)

    def _on_backward(self, tensors: Any) -> None:
        # A reentrant checkpoint calls `backward` too.
        if internals.in_backward_pass() or self._session.paused:
            return
        if self._loop:
            self._loop.note("backward")
        losses, trace, step = tensors_in(tensors), self._trace, self._session.steps.number
        if self._in_pipeline and not (losses := [loss for loss in losses if loss.numel() == 1]):
            return  # An earlier stage is given the gradients of its outputs.
        began = perf_counter()
        reads_targets = self._data is not None and self._is_due and self._has_loss_nodes
        nodes = batches.loss_nodes(losses) if trace or reads_targets else []
        if trace:
            # A loss that is written by hand has no such nodes, and is not searched again.
            self._has_loss_nodes = bool(nodes) or (trace.backward_passes > 0 and reads_targets)
            trace.backward_passes += 1
            line = calling_line(sys._getframe())
            trace.tracer.add_backward(losses, line)
            trace.replay.finish(trace.tracer.place_of(losses[0]) if losses else None)
            trace.from_autograd = trace.from_autograd or batches.operations_of(nodes, line)
        if self._data and self._is_due and nodes and self._session.steps.state is OPEN:
            with_predictions = step % _PREDICTION_STRIDE == 0
            with internals.unseen_by_modes():
                targets = list(batches.read_targets(nodes, self._rows, with_predictions))
            self._data.add_targets(step, targets)
            self._data.seconds += perf_counter() - began

    def _before_update(self, optimizer: OptimizerProbe) -> None:
        if self._trace:
            self._trace.mode.turn_off()
        if self._loop and not self._session.paused:
            self._loop.note_update(optimizer)
            is_due = self._is_due and self._session.plan.recorded and self._data is not None
            if is_due and optimizer is self._optimizers[0] and self._session.step % 16 < 2:
                self._directions.before_update(optimizer)

    def _on_partial_step(self) -> None:
        if self._loop:
            self._loop.note("partial_step")

    def _after_update(self) -> None:
        self._directions.after_update()

    def _complete_step(self) -> None:
        self._rows = 0
        if self._trace:
            self._end_trace()
        if self._loop:
            self._loop.end_cycle()
        if self._data:
            self._data.end_step()
            self._is_due = self._data.is_due

    def _end_trace(self, runs_probes: bool = True) -> None:
        trace, self._trace = self._trace, None
        assert trace is not None
        trace.mode.turn_off()
        if not trace.is_training:
            return
        journal, tracer = self._session.journal, trace.tracer
        reason = None
        if trace.mode.met_compiled:
            reason = "the step runs compiled code; layerscope preflight runs it uncompiled"
        elif self._state.replicas:
            reason = "the model's own operations run in replicas' threads"
        elif self._has_several_stages:
            reason = "the operations of a rank's stages are interleaved"
        if reason:
            journal.unobserved(trace.step, "most operations of the loss", reason)
        if "loss" in self._session.options.records:
            is_whole = MODES.works and not reason
            found = (tracer.operations, tracer.samples) if is_whole else (trace.from_autograd, {})
            self._session.device_rows.after_rows(partial(_write_trace, journal, trace.step, *found))
        if trace.has_probes and runs_probes:
            self._run_probes(trace)

    def _run_probes(self, trace: _Trace) -> None:
        write = partial(self._session.journal.event, trace.step, "probes")
        if not trace.calls:
            reason = "the step could not be traced, as when it is compiled"
            write(model="", results=[{"probe": "all", "skipped": reason}])
        for number, call in enumerate(trace.calls.values()):
            replay = trace.replay if number == self._probed == 0 else None
            write(model=call.path, results=rounded(probe_model(call, replay)))
        self._probed += 1

    def _close(self) -> None:
        if self._trace:
            self._end_trace(runs_probes=False)
        if self._loop:
            self._loop.end_cycle()
            self._loop.write()
        if self._data:
            self._data.close_window(max(self._session.step - 1, 0))


def _write_trace(
    journal: Journal, step: int, operations: list[Operation], samples: dict[int, Any]
) -> None:
    """Write a trace with the figures of its samples, which may wait for a device."""
    arrived = [sample() if callable(sample) else sample for sample in samples.values()]
    for place, figures in zip(samples, result_figures(arrived), strict=True):
        operations[place]["values"] = figures
    if operations:
        write_operations(journal, step, operations)


def _sample(tensor: Tensor) -> Any:
    if not batches.is_plain(tensor):
        return None
    return batches.copy_part(tensor, even_slices(tuple(tensor.shape), SAMPLED_ELEMENTS))
