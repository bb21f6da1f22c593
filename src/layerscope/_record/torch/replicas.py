"""Records the replicas of ``nn.DataParallel``, each in its own thread, as one call of the model.

A replica is a shallow copy of a module, so it has the module's hooks. Once one has been made, all
hooks pass through `Replicas.run`, one at a time. That gives a replica's calls to copies of the
layers' probes, whose rows carry the replica's number. `RowTableBuilder` joins those rows.
"""

import copy
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from threading import get_ident
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from layerscope._frameworks.patches import Patches
from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.structure import unwrap
from layerscope._record.adapters import check_features
from layerscope._record.plan import StepPlan, Tap
from layerscope._record.torch.layers import CallState, LayerProbe, has_failed
from layerscope._record.torch.registry import HookRegistry
from layerscope._stats.rows import Series
from layerscope._stats.schema import CALLS_PER_REPLICA


class _Group:
    """The replicas that share one batch, and what they have done in their call."""

    def __init__(self, is_recorded: bool) -> None:
        self.is_recorded, self.maker = is_recorded, threading.current_thread()
        # By the id of a module, how many replicas of it there are.
        self.made: Counter[int] = Counter()
        self.has_run = False
        # By thread: the number of its replica, and the modules whose calls are in progress.
        self.running: dict[threading.Thread, tuple[int, list[nn.Module]]] = {}
        self.returned = 0
        # For each layer, the numbers that its calls have in the step.
        self.calls: dict[LayerProbe, list[int]] = defaultdict(list)
        self.made_calls: Counter[tuple[LayerProbe, int]] = Counter()
        self.plan: StepPlan | None = None
        # The layer whose outermost call stands for those of the replicas, while that is open.
        self.entry: LayerProbe | None = None
        # The wrapper that ends that call. Without one, the last replica to return does.
        self.wrapper: nn.Module | None = None
        self.bad_outputs: list[Any] = []
        self.has_failed = False

    def count_call(self, probe: LayerProbe, replica: int, plan: StepPlan) -> int:
        """Return the number for the rows of a replica's new call of a layer."""
        numbers, earlier = self.calls[probe], self.made_calls[probe, replica]
        self.made_calls[probe, replica] += 1
        if earlier == len(numbers):
            numbers.append(probe.count_call(plan))
        return numbers[earlier] + replica * CALLS_PER_REPLICA


class Replicas:
    """Follows the replicas of the watched models, and runs the hooks that they call."""

    def __init__(self, shared: CallState, registry: HookRegistry, undo: ExitStack) -> None:
        self._state, self._registry = shared, registry
        self._session = session = shared.observer.session
        self._lock = threading.RLock()
        # For each replica of a layer, its group and its number there.
        self._places: WeakKeyDictionary[nn.Module, tuple[_Group, int]] = WeakKeyDictionary()
        # The latest group that each thread has made, and the latest that is recorded.
        self._made_by: WeakKeyDictionary[threading.Thread, _Group] = WeakKeyDictionary()
        self._latest = _Group(False)
        # By the replica's number: its own state, and its copy of each probe.
        self._copies: dict[int, tuple[CallState, dict[LayerProbe, LayerProbe]]] = {}
        # The tensors that the taps wait for, by step, series and call, and then by replica.
        self._pieces: dict[tuple[int, Series, int], dict[int, Tensor]] = defaultdict(dict)
        self._run = session.boundary.guard("activations", self._run_locked)
        if check_features(session, internals.REPLICAS):
            guard = partial(session.boundary.guard_weakly, "the replicas of DataParallel")
            listeners = guard(self._on_copy), guard(self._on_scatter), guard(self._on_gather)
            undo.callback(_listen(*listeners))

    def run(self, probe: LayerProbe, is_before: bool, *arguments: Any) -> None:
        """Run one of a probe's two hooks, for a replica or for the module itself."""
        with self._lock, internals.without_function_modes():
            self._run(probe, is_before, *arguments)

    def complete_step(self) -> None:
        """List the tensors that the taps never got, since some replica did not compute them."""
        while self._pieces:
            self._list_unjoined(self._pieces.popitem()[0][1])

    def _on_scatter(self, wrapper: nn.DataParallel[Any], args: Any, kwargs: Any) -> None:
        """Begin the outermost call while the wrapper still has the whole batch."""
        probe = self._registry.layers.get(id(unwrap(wrapper)))
        if probe is None or len(wrapper.device_ids) < 2:
            return
        with self._lock:
            group = self._new_group(probe)
            if group.is_recorded and type(wrapper).gather is nn.DataParallel.gather:
                group.wrapper = wrapper
                # A call of the wrapper itself is over once it gets here again.
                if self._state.outermost in (None, probe):
                    self._begin(group, probe, tuple(args), kwargs or {})

    def _on_gather(self, wrapper: nn.Module, output: Any) -> None:
        with self._lock:
            if (group := self._made_by.get(threading.current_thread())) and (
                group.wrapper is wrapper
            ):
                self._end(group, output)

    def _on_copy(self, module: nn.Module, replica: nn.Module) -> None:
        if (probe := self._registry.layers.get(id(module))) is None:
            return
        with self._lock:
            group = self._made_by.get(threading.current_thread())
            if group is None or (
                group.has_run and not any(t.is_alive() and t != group.maker for t in group.running)
            ):
                group = self._new_group(probe)
            self._places[replica] = group, group.made[id(module)]
            group.made[id(module)] += 1

    def _new_group(self, probe: LayerProbe) -> _Group:
        shared = self._state
        if shared.replicas is None:
            shared.route_through(self)
            self._list("attention and router signals", "their layers run in replicas' threads")
        is_recorded = get_ident() == shared.thread.ident or shared.admits(probe)
        group = self._made_by[threading.current_thread()] = _Group(is_recorded)
        if is_recorded:
            self._end(self._latest, None)
            self._latest = group
        return group

    def _begin(self, group: _Group, probe: LayerProbe, args: Any, kwargs: Any) -> None:
        shared = self._state
        group.entry, group.has_failed = probe, False
        shared.begin_call(probe, args, kwargs)
        if shared.forward is not None:
            shared.forward.thread = group.maker

    def _end(self, group: _Group, output: Any) -> None:
        """End the outermost call of a group, if it has one. Its replicas may be called again."""
        shared, probe = self._state, group.entry
        bad, group.bad_outputs = group.bad_outputs, []
        group.entry, group.wrapper, group.plan, group.returned = None, None, None, 0
        group.calls.clear()
        group.made_calls.clear()
        if probe is not None and shared.outermost is probe:
            shared.end_call(
                probe, () if group.has_failed else ({}, () if output is None else output)
            )
        if bad:
            shared.on_non_finite_output(bad)

    def _run_locked(
        self, probe: LayerProbe, is_before: bool, module: nn.Module, *rest: Any
    ) -> None:
        shared, thread, group = self._state, threading.current_thread(), self._latest
        # A module that has no replica may still be called from within one.
        if thread not in group.running:
            if module not in self._places:
                if thread is group.maker and not group.running:
                    self._end(group, None)  # Some of its replicas were never called, or raised.
                (probe.before if is_before else probe.after)(module, *rest)
                return
            group, number = self._places[module]
            group.has_run = True
            if internals.in_backward_pass():
                self._recompute(group, number, probe, is_before, module, *rest)
                return
            if not group.is_recorded:
                return
            if group is not self._latest:
                self._end(self._latest, None)
                self._latest = group
            group.running[thread] = number, []
            if shared.outermost is None:
                self._begin_without_batch(group, probe)
        number, modules = group.running[thread]
        if is_before:
            modules.append(module)
        elif modules and modules[-1] is module:
            modules.pop()
        try:
            if shared.plan is not None or shared.listener is not None:
                group.plan = group.plan or self._joining(group, probe, shared.plan)
                self._call_copy(group, number, probe, group.plan, is_before, module, *rest)
        finally:
            if not modules:
                del group.running[thread]
                self._on_return(group, probe, rest[1:])

    def _begin_without_batch(self, group: _Group, probe: LayerProbe) -> None:
        reason = "replicas were called without a DataParallel that shows the whole batch"
        self._list("the inputs of the data record and of incidents", reason)
        self._state.lacks_batch = True
        try:
            self._begin(group, probe, (), {})
        finally:
            self._state.lacks_batch = False

    def _on_return(self, group: _Group, probe: LayerProbe, results: tuple[Any, ...]) -> None:
        """Note the end of a replica's call, given its keyword arguments and its output."""
        shared = self._state
        if has_failed(results):
            group.has_failed, group.wrapper = True, None
        if group.entry is not probe:
            return
        if group.wrapper is None and shared.forward is not None and not has_failed(results):
            shared.passes.track(shared.forward, results[1])
        group.returned += 1
        if group.wrapper is None and group.returned >= group.made[id(probe.layer.module)]:
            self._end(group, None)

    def _recompute(self, group: _Group, number: int, probe: LayerProbe, *hook: Any) -> None:
        """Run a hook in a checkpoint's recomputation, which only gradients come from."""
        shared = self._state
        earlier = shared.recomputing, shared.listener
        shared.recomputing, shared.listener = True, shared.recomputation_listener
        try:
            plan = self._joining(group, probe, self._session.plan)
            self._call_copy(group, number, probe, plan if group.is_recorded else None, *hook)
        finally:
            shared.recomputing, shared.listener = earlier

    def _call_copy(
        self,
        group: _Group,
        number: int,
        probe: LayerProbe,
        plan: StepPlan | None,
        is_before: bool,
        *arguments: Any,
    ) -> None:
        """Run a hook on a replica's copy of a probe, as an inner call of the outermost one."""
        shared = self._state
        if number not in self._copies:
            state = copy.copy(shared)
            state.thread, state.signals, state.on_layer_end = copy.copy(shared.thread), None, None
            self._copies[number] = state, {}
        state, probes = self._copies[number]
        if probe not in probes:
            probes[probe] = probe.copy_for(state, number)
        state.thread.ident, state.outermost, state.plan = get_ident(), probe, plan
        state.listener, state.forward = shared.listener, shared.forward
        state.recomputing, state.survey = shared.recomputing, None if number else shared.survey
        state.on_non_finite_output = group.bad_outputs.append
        twin = probes[probe]
        twin.follow(
            probe, _no_call if state.recomputing else partial(group.count_call, probe, number)
        )
        (twin.before if is_before else twin.after)(*arguments)

    def _joining(self, group: _Group, probe: LayerProbe, plan: StepPlan | None) -> StepPlan | None:
        """Return a plan whose taps get the whole batch's tensors."""
        if plan is None or not plan.taps:
            return plan
        count = group.made[id(probe.layer.module)]
        taps = {kind: [partial(self._join, count, taps)] for kind, taps in plan.taps.items()}
        return replace(plan, taps=taps)

    def _join(
        self, count: int, taps: Sequence[Tap], step: int, series: Series, call: int, piece: Tensor
    ) -> None:
        """Keep one replica's tensor, and call the taps once all ``count`` have come."""
        number, call = divmod(call, CALLS_PER_REPLICA)
        with self._lock:
            # Copied, since the next layer may work in place.
            (found := self._pieces[step, series, call])[number] = torch.atleast_1d(piece).clone()
            if len(found) < count:
                return
            del self._pieces[step, series, call]
        pieces = [found[number] for number in sorted(found)]
        if len({piece.shape[1:] for piece in pieces}) > 1:
            self._list_unjoined(series)
            return
        whole = torch.cat([piece.to(pieces[0].device) for piece in pieces])
        for tap in taps:
            tap(step, series, call, whole)

    def _list_unjoined(self, series: Series) -> None:
        what = f"snapshots and metrics of {series.kind} {series.name!r}"
        self._list(what, "the replicas' tensors do not join along the first axis")

    def _list(self, what: str, reason: str) -> None:
        self._session.journal.unobserved(self._session.step, what, reason)


def _no_call(plan: StepPlan) -> int:
    return 0


def _listen(
    on_copy: Callable[..., None], on_scatter: Callable[..., None], on_gather: Callable[..., None]
) -> Callable[[], None]:
    """Report each new replica, and each batch that a wrapper splits or joins. Return the undo."""

    def replicate(original: Any, module: nn.Module) -> Any:
        on_copy(module, replica := original(module))
        return replica

    def scatter(original: Any, wrapper: Any, /, inputs: Any, kwargs: Any, *a: Any, **k: Any) -> Any:
        if not is_dynamo_compiling():
            on_scatter(wrapper, inputs, kwargs)
        return original(wrapper, inputs, kwargs, *a, **k)

    def gather(original: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = original(wrapper, *args, **kwargs)
        if not is_dynamo_compiling():
            on_gather(wrapper, output)
        return output

    patches = Patches()
    patches.wrap(*internals.REPLICA_ENTRY, replicate)
    patches.wrap(nn.DataParallel, "scatter", scatter)
    patches.wrap(nn.DataParallel, "gather", gather)
    return patches.undo
