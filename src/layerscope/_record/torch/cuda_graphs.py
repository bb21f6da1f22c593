"""Records the steps that a CUDA graph replays, in which no hook runs.

While a graph is captured, no step is counted, and the hooks leave the kernel's launches for the
layers' tensors and the gradients in it. A replay then stands for the calls and updates that were
captured. The weights are read before it and the updates after it, outside the graph.
"""

import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch

from layerscope._frameworks.patches import Patches
from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.trees import MOST_LEAVES, tensor_leaves
from layerscope._record.plan import StepPlan
from layerscope._record.steps import OPEN
from layerscope._record.torch.device.captured import CapturedRows
from layerscope._record.torch.device.rows import DeviceRow
from layerscope._record.torch.layers import LAYER_KINDS, CallState, HookLevel, LayerProbe
from layerscope._record.torch.optimizers import OptimizerProbe

if TYPE_CHECKING:
    from layerscope._record.torch.watcher import TorchWatcher

_CAPTURED_KINDS = (*LAYER_KINDS, "grad")
_MAKE_GRAPHED = "make_graphed_callables"

# A graph goes on writing to this memory after its recorder has closed.
_memory: WeakKeyDictionary[Any, list[CapturedRows]] = WeakKeyDictionary()


@dataclass
class _Graph:
    """What happened while one graph was captured."""

    rows: CapturedRows
    # The first layer that was called in it.
    entry: LayerProbe | None = None
    # Each optimizer that stepped in it, with a loss scaler's flag for a skipped update.
    updates: list[tuple[OptimizerProbe, Any]] = field(default_factory=list)


class GraphRecords:
    """Follows the captures and replays of CUDA graphs for one watcher.

    Attributes:
        is_rehearsing: Whether the model's calls are no training: a capture, or its warm-up.
    """

    def __init__(self, watcher: "TorchWatcher", state: CallState, undo: ExitStack) -> None:
        self._watcher, self._state, self._session = watcher, state, watcher.session
        self._device = state.observer.device
        self.is_rehearsing = self._is_warming_up = False
        self._graphs: WeakKeyDictionary[Any, _Graph] = WeakKeyDictionary()
        self._capture: _Graph | None = None
        self._plan: StepPlan | None = None
        self._restore = ExitStack()
        # The step of the latest replay, and how many calls each series has had in it.
        self._step, self._calls = -1, Counter[int]()
        guard, patches = partial(self._session.boundary.guard_weakly, "a CUDA graph"), Patches()
        undo.callback(self._switch_off)
        undo.callback(patches.undo)
        graph, nothing = torch.cuda.CUDAGraph, lambda *_: None
        begin, end = guard(self._begin_capture), guard(self._end_capture)
        patches.wrap(graph, "capture_begin", partial(_between, begin, nothing, end))
        patches.wrap(graph, "capture_end", partial(_between, nothing, end, end))
        before, after = guard(self._before_replay), guard(self._after_replay)
        patches.wrap(graph, "replay", partial(_between, before, after, nothing))
        begin, end = guard(self._begin_warm_up), guard(self._end_warm_up)
        # The user's own modules may have imported the function by name.
        for module in list(sys.modules.values()):
            found = type(module) is type(sys) and vars(module).get(_MAKE_GRAPHED)
            if getattr(found, "__module__", None) == "torch.cuda.graphs":
                patches.wrap(module, _MAKE_GRAPHED, partial(_between, begin, end, end))

    def enter(self, probe: LayerProbe, inputs: Any, trains: bool) -> StepPlan | None:
        """Return the plan for an outermost call in a rehearsal."""
        if self._capture is None or not trains:
            return None
        self._capture.entry = self._capture.entry or probe
        leaves = islice(tensor_leaves(inputs), MOST_LEAVES)
        self._capture.rows.inputs += [tensor.detach() for _, tensor in leaves]
        return self._plan

    def _prepare_layers(self) -> None:
        # While an autograd graph lives, the parameters' gradients are accumulated on its stream.
        # A capture that had to wait for that stream would fail.
        self._watcher.end_survey()
        self._watcher.hook_all_layers()

    def _begin_warm_up(self, callables: Any) -> None:
        """Take the hooks off the modules for `make_graphed_callables`, which refuses any.

        Those modules' own calls stay outside the graph, where the hooks see them again.
        """
        self.is_rehearsing = self._is_warming_up = True
        self._prepare_layers()
        for module in callables if isinstance(callables, tuple) else (callables,):
            if probe := self._watcher.registry.layers.get(id(module)):
                probe.detach()

    def _end_warm_up(self, _: Any) -> None:
        self.is_rehearsing = self._is_warming_up = False
        for probe in self._watcher.registry.layers.values():
            probe.set_hooks(HookLevel.ALL)

    def _begin_capture(self, graph: Any) -> None:
        session, watcher, restore = self._session, self._watcher, self._restore
        self._graphs.pop(graph, None)
        self._capture = capture = _Graph(self._device.begin_capture())
        restore.callback(self._device.end_capture)
        _memory.setdefault(graph, []).append(capture.rows)
        self.is_rehearsing = True
        kinds = frozenset(kind for kind in _CAPTURED_KINDS if kind in session.options.kinds)
        self._plan = StepPlan(session.steps.upcoming, True, kinds)
        # A capture in the middle of a model's call, as a compiler makes, leaves that call alone.
        if self._state.outermost is not None or internals.in_backward_pass():
            return
        self._prepare_layers()
        gradients = self._state.gradients
        for owner, name, value in (
            (session, "plan", StepPlan(self._plan.step, False, kinds)),
            (gradients, "unscale", 1.0),
            *((probe, "latest_step", -1) for probe in watcher.registry.layers.values()),
            *((probe, "on_captured", self._see_update) for probe in watcher.optimizers),
        ):
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

    def _see_update(self, optimizer: OptimizerProbe) -> None:
        if self._capture is not None:
            self._capture.updates.append(
                (optimizer, getattr(optimizer.optimizer, "found_inf", None))
            )

    def _end_capture(self, graph: Any) -> None:
        capture, self._capture = self._capture, None
        self.is_rehearsing = self._is_warming_up
        self._restore.close()
        if capture is not None and (capture.entry or capture.updates or capture.rows.rows):
            self._graphs[graph] = capture

    def _before_replay(self, graph: Any) -> None:
        if (known := self._graphs.get(graph)) is None:
            if self._session.steps.state is not OPEN:
                self._device.ship()  # No step may ever end, and send what has been logged.
            return
        if known.entry is not None and self._state.outermost is None:
            self._watcher.enter_replay(known.entry)
        elif known.updates:
            self._session.steps.open()
        known.rows.switch(self._session.plan.recorded)

    def _after_replay(self, graph: Any) -> None:
        if (known := self._graphs.get(graph)) is None:
            return
        plan, optimizers = self._session.plan, self._watcher.optimizers
        if known.entry is not None and self._state.outermost is None:
            self._watcher.timer.end_call()
        if plan.recorded:
            if plan.step != self._step:
                self._step, self._calls = plan.step, Counter()
            self._device.add_replay(known.rows, partial(self._renew, plan, self._calls.copy()))
        for optimizer, overflow in known.updates:
            if optimizer in optimizers:
                optimizer.note_rates(optimizers.index(optimizer), len(optimizers) == 1)
                optimizer.finish_replayed(overflow)

    def _renew(self, plan: StepPlan, earlier: Counter[int], row: DeviceRow) -> DeviceRow | None:
        """Return a captured row as one of this step, whose calls follow the ``earlier`` ones."""
        series, scale = row.series, row.scale
        if series.kind not in plan.measured and series.kind != "input":
            return None
        call = earlier[series.index] + row.call
        self._calls[series.index] = max(self._calls[series.index], call + 1)
        # A loss scaler outside the graph scales the gradients that enter it.
        if series.kind.endswith("_grad") and not isinstance(scale, torch.Tensor):
            scale = self._state.gradients.unscale
        place = self._session.row_buffer.length
        return replace(row, step=plan.step, call=call, place=place, scale=scale)

    def _switch_off(self) -> None:
        for known in self._graphs.values():
            known.rows.switch(False)


def _between(
    before: Callable[[Any], None],
    after: Callable[[Any], None],
    on_failure: Callable[[Any], None],
    original: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Call a function between listeners, each of which is given its first argument."""
    subject = args[0] if args else kwargs.get("callables")
    before(subject)
    with ExitStack() as failing:
        failing.callback(on_failure, subject)
        result = original(*args, **kwargs)
        failing.pop_all()
    after(subject)
    return result
