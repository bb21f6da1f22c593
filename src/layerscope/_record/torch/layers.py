"""The module hooks that record layers' inputs and outputs, and ask for their gradients.

Each layer has a `LayerProbe`, whose `before` and `after` are its hooks. They share one `CallState`,
which asks the watcher for a plan whenever the user's code calls a model.
"""

import copy
import enum
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from threading import get_ident
from traceback import walk_stack
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.structure import Layer
from layerscope._frameworks.torch.trees import DEEPEST, MOST_LEAVES, tensor_leaves
from layerscope._record.boundary import Guarded
from layerscope._record.plan import StepPlan
from layerscope._record.series import TensorSeries
from layerscope._record.torch.compiled.ops import TraceSettings, new_key, trace_hook
from layerscope._record.torch.dataflow import Dataflow
from layerscope._record.torch.hidden_hooks import HiddenHooks
from layerscope._record.torch.layer_gradients import GradientCatcher
from layerscope._record.torch.observer import Observer
from layerscope._record.torch.passes import ForwardPass, PassTracker, TrainingThread
from layerscope._stats.schema import CALLS_PER_REPLICA

if TYPE_CHECKING:
    from layerscope._record.torch.replicas import Replicas
    from layerscope._record.torch.signals.records import SignalRecords

# The kinds that module hooks record.
LAYER_KINDS = frozenset({"input", "input_grad", "activation", "activation_grad"})

# The layers whose units are known to lie along axis 1, and along the last axis.
_CHANNELS_FIRST = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d, nn.GroupNorm),
)
_FEATURES_LAST = (nn.Linear, nn.Bilinear, nn.Embedding, nn.LayerNorm, nn.RNNBase)


class HookLevel(enum.Enum):
    """Which module hooks a step needs. Each hook costs time, even when it does nothing."""

    # Only on the entries, which are the layers that the user's code calls itself.
    ENTRIES = enum.auto()
    # Also on the layers that a light step checks. The levels below do not include this one.
    CHECKS = enum.auto()
    # Also on the layers that have signals.
    SIGNALS = enum.auto()
    # Also those that see every layer's outputs.
    OUTPUTS = enum.auto()
    # Also those that see every layer's inputs.
    ALL = enum.auto()


class CallListener(Protocol):
    """What is shown the tensors of a call that no plan covers, such as one of validation."""

    def take_inputs(
        self, probe: "LayerProbe", args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None: ...

    def take_outputs(self, probe: "LayerProbe", output: Any) -> None: ...

    def end_call(self) -> None: ...


_call_guarded = Guarded.__call__


class ModuleHook(Guarded):
    """A module hook that runs inside the error boundary.

    When Dynamo traces it, it leaves an operation in the graph instead: see compiled/ops.py.
    """

    __slots__ = ("_is_before", "_is_leaf", "_is_root", "_key", "_probe", "_state", "_wants")

    def __init__(self, shared: "CallState", probe: "LayerProbe", is_before: bool) -> None:
        what, function = ("inputs", probe.before) if is_before else ("activations", probe.after)
        super().__init__(shared.observer.session.boundary, what, function)
        self._key, self._state, self._wants = probe.key, shared, shared.wants
        self._is_root, self._is_leaf = probe.is_root, probe.layer.leaf
        self._probe, self._is_before = probe, is_before

    def __call__(self, *arguments: Any) -> None:
        if is_dynamo_compiling():
            trace_hook(self._key, self._wants, self._is_root, self._is_leaf, arguments)
        elif self._state.is_direct:
            _call_guarded(self, *arguments)
        elif self._state.replicas is not None:
            self._state.replicas.run(self._probe, self._is_before, *arguments)
        else:
            # The signals' function mode is on, and would slow each of our own calls of PyTorch.
            with internals.without_function_modes():
                _call_guarded(self, *arguments)


class CallState:
    """The state of the outermost module call in progress, which all layers' probes share."""

    def __init__(
        self,
        observer: Observer,
        passes: PassTracker,
        enter: Callable[["LayerProbe", tuple[Any, ...], dict[str, Any]], StepPlan | None],
        leave: Callable[["LayerProbe", Any], None],
        on_non_finite_output: Callable[[Any], None],
        on_failure: Callable[[], None],
        is_inference: Callable[[], bool],
    ) -> None:
        self.observer = observer
        self.gradients = GradientCatcher(observer)
        # Called as an outermost call begins and ends. `enter` returns its plan, or None to skip it.
        self.enter, self.leave = enter, leave
        self.on_non_finite_output, self.on_failure = on_non_finite_output, on_failure
        self.passes, self._is_inference = passes, is_inference
        self.thread = TrainingThread(observer.session, lambda: passes.trainers)
        # The latest outermost call, if gradients are enabled in it.
        self.forward: ForwardPass | None = None
        # If set, this is called with the output of the outermost call in progress.
        self.on_output: Callable[[Any], None] | None = None
        self.outermost: LayerProbe | None = None
        # How many times over the outermost layer has called itself.
        self.recursion = 0
        # What to record in the call in progress. None between calls, and in one that is skipped.
        self.plan: StepPlan | None = None
        # Set while the call in progress is recorded as a batch of validation, or is checked in a
        # light step. A checkpoint's recomputation gets the second.
        self.listener: CallListener | None = None
        self.recomputation_listener: CallListener | None = None
        # Whether the call is a checkpoint's recomputation, in the backward pass.
        self.recomputing = False
        # In a pipeline, the micro-batch whose forward or backward pass is running.
        self.micro_batch = 0
        # Set in the steps in which the operations between layers are looked for.
        self.survey: Dataflow | None = None
        # The unit axis of the latest layer of a known type. Activation functions inherit it.
        self.unit_axis: int | None = None
        # Set if signals are recorded. While their mode is on, each call's end is reported.
        self.signals: SignalRecords | None = None
        self.on_layer_end: Callable[[LayerProbe], None] | None = None
        self.wants = TraceSettings()
        # Whether a compiled graph has ever reported a layer, and whether one is doing so now.
        self.is_compiled = self.in_graph = False
        # Set once a layer has had replicas. If one of them begins a call, it lacks the whole batch.
        self.replicas: Replicas | None = None
        self.lacks_batch = False
        # Whether the hooks have neither replicas nor a function mode to attend to.
        self.is_direct = True

    def report_ends(self, on_layer_end: Callable[["LayerProbe"], None] | None) -> None:
        """Set `on_layer_end` as the signals' mode is turned on, or clear it."""
        self.on_layer_end = on_layer_end
        self.is_direct = on_layer_end is None and self.replicas is None

    def route_through(self, replicas: "Replicas") -> None:
        """Have every module hook run by `Replicas.run` from now on."""
        self.replicas, self.is_direct = replicas, False

    def admits(self, probe: "LayerProbe") -> bool:
        """Tell whether to record a call made by another thread than the one known to train."""
        # Autograd has threads of its own for accelerators, in which checkpoints are recomputed.
        if internals.in_backward_pass():
            return True
        if not self.thread.admit(probe.is_entry, self.plan is not None, self._is_inference()):
            return False
        self.outermost = self.plan = None
        return True

    def follow(self, forward: ForwardPass | None) -> None:
        """Set the forward pass that the coming calls, and their gradients, belong to."""
        self.forward = forward
        self.gradients.on_request = partial(self.passes.listener, forward) if forward else None

    def begin_call(
        self, probe: "LayerProbe", args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """Begin an outermost call, and find its plan."""
        self.outermost, self.plan, self.recursion = probe, None, 0
        self.on_output = self.forward = self.gradients.on_request = self.listener = None
        self.recomputing = internals.in_backward_pass()
        if self.recomputing:
            self.plan, self.listener = self.observer.session.plan, self.recomputation_listener
        else:
            self.plan = self.enter(probe, args, kwargs)

    def end_call(self, probe: "LayerProbe", results: tuple[Any, ...]) -> None:
        """End the outermost call, given its keyword arguments and its output."""
        listener = self.listener
        self.outermost = self.plan = self.listener = None
        if listener is not None:
            listener.end_call()
        self.leave(probe, results[1] if len(results) == 2 else None)
        if has_failed(results):
            if self.forward is not None:
                self.forward.is_tracked = True  # The call failed, so no gradient can come.
            self.on_failure()
            return
        if self.forward is not None:
            self.passes.track(self.forward, results[1])
        if self.on_output is not None:
            self.on_output(results[1])


class LayerProbe:
    """The pre-hook and the forward hook of one layer, and the series of its tensors.

    A model's root has one even if the options have not ``chosen`` it, in order to see its calls.
    """

    # In a copy for one of DataParallel's replicas, what is added to the numbers of its calls.
    call_offset = 0

    def __init__(self, layer: Layer, chosen: bool, shared: CallState) -> None:
        self.layer, self.chosen = layer, chosen
        self.is_root = layer.module is layer.root
        # Whether the user's code has called it directly. Such calls are what opens a step.
        self.is_entry = self.is_root
        # Whether its arguments are the model's own inputs.
        self.takes_batch = self.is_root
        # Whether it is a pipeline's stage that is given the outputs of another.
        self.is_later_stage = False
        self.has_run = False
        # Whether attention or routing has been seen in a layer of its type.
        self.has_signals = False
        # Whether light steps check its tensors.
        self.is_checked = False
        self._state = shared
        # The step of its latest recorded call, and that call's number in it.
        self.latest_step = self._call = -1
        # The numbers of the calls that have begun and not ended; several if it calls itself.
        self._open_calls: list[int] = []
        # By the suffix that names a tensor's place in the call, which is empty for a lone one.
        self._outputs: dict[str, TensorSeries] = {}
        self._inputs: dict[str, TensorSeries] = {}
        self._is_linear = type(layer.module) is nn.Linear and "forward" not in vars(layer.module)
        self._before_hook: RemovableHandle | None = None
        self._after_hook: RemovableHandle | None = None
        self._hidden = HiddenHooks()
        # Names this probe to the operations that its hooks leave in a compiled graph.
        self.key_number, self.key = new_key()

    def copy_for(self, state: CallState, replica: int) -> "LayerProbe":
        """Return a probe for one of the layer's replicas, with its own calls and series."""
        twin = copy.copy(self)
        twin._state, twin.call_offset = state, replica * CALLS_PER_REPLICA
        twin._open_calls, twin._outputs, twin._inputs = [], {}, {}
        return twin

    def follow(self, original: "LayerProbe", count_call: Callable[[StepPlan], int]) -> None:
        """Bring a replica's probe up to date, and say how its calls are numbered."""
        self.takes_batch, self.is_checked = original.takes_batch, original.is_checked
        vars(self)["count_call"] = count_call

    def set_hooks(self, hooks: HookLevel) -> None:
        """Install or remove the layer's two hooks, so that it has only those that ``hooks`` needs.

        An entry always has both, as has a layer with signals.
        For outputs alone, a layer without children needs no pre-hook.
        """
        special = self.is_checked if hooks is HookLevel.CHECKS else self.has_signals
        always = self.is_entry or (special and hooks is not HookLevel.ENTRIES)
        after = always or hooks in (HookLevel.OUTPUTS, HookLevel.ALL)
        before = always or hooks is HookLevel.ALL or (after and not self.layer.leaf)
        self._install(before, after)

    def add_signal_hooks(self) -> None:
        """Have both hooks in recorded steps, since the signals are measured between them."""
        self.has_signals = True
        self._install(True, True)

    def detach(self) -> None:
        """Remove the hooks for good."""
        self._install(False, False)
        self._hidden.release()

    def forget_call(self, step: int) -> None:
        """Give back the latest call's number, since that call's rows have been withdrawn."""
        if self.latest_step == step:
            self._call -= 1

    def join_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Run the pre-hook for a call that had begun before the hooks were installed."""
        if self._before_hook is not None:
            self.before(self.layer.module, args, kwargs)

    def unit_axis_of(self, suffix: str, tensor: Tensor) -> int | None:
        """Return the axis of an output's units: the one known from training, or else a guess."""
        if known := self._outputs.get(suffix):
            return known.unit_axis
        if not tensor.is_floating_point() or tensor.is_nested:
            return None
        return self._own_axis or self._state.unit_axis or (1 if tensor.ndim > 3 else -1)

    @property
    def _own_axis(self) -> int | None:
        """The axis of the units, if the layer's type tells it."""
        if isinstance(self.layer.module, _CHANNELS_FIRST):
            return 1
        return -1 if isinstance(self.layer.module, _FEATURES_LAST) else None

    def _install(self, before: bool, after: bool) -> None:
        module = self.layer.module
        if before and self._before_hook is None:
            hook = ModuleHook(self._state, self, True)
            self._before_hook = self._hidden.add(
                module.register_forward_pre_hook(hook, with_kwargs=True)
            )
        elif not before and self._before_hook is not None:
            self._before_hook.remove()
            self._before_hook = None
        if after and self._after_hook is None:
            hook = ModuleHook(self._state, self, False)
            self._after_hook = self._hidden.add(
                module.register_forward_hook(hook, with_kwargs=True, always_call=True)
            )
        elif not after and self._after_hook is not None:
            self._after_hook.remove()
            self._after_hook = None

    def before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The pre-hook. It begins an outermost call if none is running, and records the inputs."""
        shared = self._state
        if get_ident() != shared.thread.ident and not shared.admits(self):
            return
        if shared.outermost is self and _is_running(module):
            shared.recursion += 1
        # Otherwise a probe that is still outermost was interrupted, since Ctrl-C skips `after`.
        elif shared.outermost is None or shared.outermost is self:
            shared.begin_call(self, args, kwargs)
        if shared.listener is not None:
            shared.listener.take_inputs(self, args, kwargs)
        plan = shared.plan
        if plan is None:
            return
        self._open_calls.append(call := self.count_call(plan))
        wanted = plan.wanted if self.chosen else ()
        values = "input" in wanted or (self.takes_batch and plan.recorded)
        if values or "input_grad" in wanted:
            self._take_inputs(plan, call, args, kwargs, values, "input_grad" in wanted)
        if (signals := shared.signals) and (self.has_signals or signals.is_searching):
            signals.enter(self)

    def after(self, module: nn.Module, args: tuple[Any, ...], *rest: Any) -> None:
        """The forward hook. It ends the outermost call if this is it, and records the outputs.

        ``rest`` is the keyword arguments and the output.
        """
        shared = self._state
        if get_ident() != shared.thread.ident:
            # If there is a pre-hook, it has already refused this call.
            is_alone = self._before_hook is None or shared.in_graph
            if not (internals.in_backward_pass() or (is_alone and shared.admits(self))):
                return
        if (
            shared.outermost is None
            and (self._before_hook is None or shared.in_graph)
            and len(rest) == 2
        ):
            self.before(module, args, rest[0])  # A leaf with no pre-hook, called directly.
        if shared.on_layer_end is not None:
            shared.on_layer_end(self)
        if shared.listener is not None and len(rest) == 2:
            shared.listener.take_outputs(self, rest[1])
        plan = shared.plan
        if shared.outermost is self:
            if shared.recursion:
                shared.recursion -= 1
            else:
                shared.end_call(self, rest)
        if plan is None:
            return
        call = self._open_calls.pop() if self._open_calls else self.count_call(plan)
        # After an exception, PyTorch leaves the keyword arguments out.
        if not self.chosen or len(rest) != 2:
            return
        kwargs, output = rest
        values, gradients = "activation" in plan.wanted, "activation_grad" in plan.wanted
        if shared.survey is None and type(output) is Tensor and (target := self._outputs.get("")):
            finite = self._take(plan, target, call, output, values, gradients)
        else:
            finite = not (values or gradients) or self._take_outputs(
                plan, call, args, kwargs, output
            )
        if finite:
            return
        if self.is_root:
            if shared.forward is not None:
                shared.forward.is_spoiled = True
            shared.on_non_finite_output(output)
        if not (self.takes_batch or "input" in plan.measured):
            # The inputs tell whether this layer made the NaN or only passed it on.
            self._take_inputs(
                StepPlan(plan.step, True, plan.measured), call, args, kwargs, True, False
            )

    def _take_outputs(
        self, plan: StepPlan, call: int, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> bool:
        """Record each tensor in a nested output. Return False if one is not finite."""
        dataflow = None if self._state.recomputing else self._state.survey
        if dataflow is not None:
            for _, tensor in self._leaves(plan, (args, kwargs)):
                dataflow.add_argument(self.layer.path, tensor)
        values, gradients = "activation" in plan.wanted, "activation_grad" in plan.wanted
        finite = True
        for suffix, tensor in self._leaves(plan, output):
            target = self._outputs.get(suffix) or self._new_output(plan, suffix, tensor)
            finite &= self._take(plan, target, call, tensor, values, gradients)
            if dataflow is not None:
                dataflow.add(target.series.name, self.layer.path, tensor)
        return finite

    def count_call(self, plan: StepPlan) -> int:
        """Return the number of a new call of the layer in this step. A recomputation is not new."""
        shared = self._state
        if not shared.recomputing:
            if self.latest_step != plan.step:
                self.latest_step, self._call, self.has_run = plan.step, -1, True
            self._call += 1
            if shared.forward is not None:
                shared.forward.calls.append((self, self._call))
        return self._call

    def _take(
        self,
        plan: StepPlan,
        target: TensorSeries,
        call: int,
        tensor: Tensor,
        value: bool,
        gradient: bool,
    ) -> bool:
        """Record one tensor's value and ask for its gradient, each if its flag says so.

        Return False if the value is not finite.
        """
        shared = self._state
        if shared.recomputing:
            calls = target.checkpointed_calls.get(shared.micro_batch)
            if target.gradient and calls and tensor.requires_grad:
                shared.gradients.catch(plan, target.gradient, calls, tensor)
            return True
        if gradient and target.gradient:
            if tensor.requires_grad and torch.is_grad_enabled():
                # A tap needs the gradient in the output's own shape.
                quick = self._is_linear and not plan.taps and target.unit_axis == -1
                catch = shared.gradients.catch_linear if quick else shared.gradients.catch
                catch(plan, target.gradient, call, tensor)
            elif internals.in_custom_function():
                if call == self.call_offset:
                    target.checkpointed_calls.clear()
                target.checkpointed_calls.setdefault(shared.micro_batch, []).append(call)
        return not value or shared.observer.observe(plan, target, call, tensor)

    def _take_inputs(
        self,
        plan: StepPlan,
        call: int,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        values: bool,
        gradients: bool,
    ) -> None:
        for suffix, tensor in self._leaves(plan, dict(enumerate(args)) | kwargs):
            target = self._inputs.get(suffix)
            if target is None:
                target = self._inputs[suffix] = self._new_series(
                    plan, "input", suffix, tensor, None
                )
            target.always = self.takes_batch
            self._take(plan, target, call, tensor, values, gradients)

    def _leaves(self, plan: StepPlan, value: Any) -> Iterator[tuple[str, Tensor]]:
        """Yield a call's tensors up to the limits, and list in the run any that lie beyond them."""
        too_deep: list[object] = []
        leaves = tensor_leaves(value, too_deep=too_deep)
        yield from islice(leaves, MOST_LEAVES)
        if next(leaves, None) is not None:
            reason = f"only the first {MOST_LEAVES} tensors of a call are recorded"
        elif too_deep:
            reason = f"only tensors that are nested up to {DEEPEST} deep are recorded"
        else:
            return
        what = f"some inputs or outputs of {self.layer.path!r}"
        self._state.observer.session.journal.unobserved(plan.step, what, reason)

    def _new_output(self, plan: StepPlan, suffix: str, tensor: Tensor) -> TensorSeries:
        """Make the series of an output that is seen for the first time, guessing its unit axis."""
        self._state.unit_axis = self._own_axis or self._state.unit_axis
        axis = self.unit_axis_of(suffix, tensor)
        target = self._outputs[suffix] = self._new_series(plan, "activation", suffix, tensor, axis)
        return target

    def _new_series(
        self, plan: StepPlan, kind: str, suffix: str, tensor: Tensor, unit_axis: int | None
    ) -> TensorSeries:
        """Make and announce the series of an input or output, with that of its gradient."""
        observer, path = self._state.observer, self.layer.path
        target = observer.new_series(kind, path + suffix, path, unit_axis)
        observer.announce_tensor(plan.step, target, tensor)
        target.gradient = observer.new_series(f"{kind}_grad", path + suffix, path, unit_axis)
        return target


def has_failed(results: tuple[Any, ...]) -> bool:
    """Tell whether a call raised, from the keyword arguments and output that its hook was given."""
    # While it handles an exception, PyTorch passes no output, and some versions no keywords.
    return len(results) != 2 or (results[1] is None and sys.exc_info()[0] is not None)


def _is_running(module: nn.Module) -> bool:
    """Tell whether the module's `forward` is on this thread's stack."""
    return any(
        frame.f_code.co_name == "forward" and frame.f_locals.get("self") is module
        for frame, _ in walk_stack(None)
    )
