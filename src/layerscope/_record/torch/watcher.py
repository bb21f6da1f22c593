"""The PyTorch watcher, which turns the events of a training loop into steps and observations.

There is one watcher for every kind of loop. What differs between them is in `loops.py`.
"""

import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.jit import is_tracing  # type: ignore[attr-defined]
from torch.optim import Optimizer

from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.partitions.optimizer import PartitionedOptimizer
from layerscope._frameworks.torch.sharding import local_values, true_parameters
from layerscope._record.adapters import check_features
from layerscope._record.hparams.gatherer import OptimizerSettings
from layerscope._record.metrics import numeric_array
from layerscope._record.plan import StepPlan
from layerscope._record.session import Session
from layerscope._record.snapshots import DeviceCopy
from layerscope._record.steps import OPEN
from layerscope._record.torch import global_hooks
from layerscope._record.torch.backward_loss import BackwardLoss
from layerscope._record.torch.backward_updates import BackwardUpdates
from layerscope._record.torch.compiled.internals import has_effects
from layerscope._record.torch.compiled.support import CompilerSupport
from layerscope._record.torch.cuda_graphs import GraphRecords
from layerscope._record.torch.dataflow import Dataflow
from layerscope._record.torch.distributed.job import job_store
from layerscope._record.torch.distributed.observer import RankObserver
from layerscope._record.torch.distributed.partitions import (
    PartitionListeners,
    follow_partitions,
    probe_partitions,
)
from layerscope._record.torch.distributed.pipeline import PipelineFinder, PipelineRecords
from layerscope._record.torch.distributed.rank import RankTracker, in_job, note_late_group
from layerscope._record.torch.gradient_hooks import GradientHooks
from layerscope._record.torch.incidents.backward import listen_to_backward
from layerscope._record.torch.incidents.nan_guard import NanGuard
from layerscope._record.torch.incidents.spike_guard import SpikeGuard
from layerscope._record.torch.layers import LAYER_KINDS, CallState, HookLevel, LayerProbe
from layerscope._record.torch.light.recorder import LightRecorder
from layerscope._record.torch.loops import LoopPolicy
from layerscope._record.torch.observer import Observer
from layerscope._record.torch.optimizer_settings import OptimizerDescriber
from layerscope._record.torch.optimizers import OptimizerProbe
from layerscope._record.torch.passes import ForwardPass, PassTracker
from layerscope._record.torch.registry import HookRegistry
from layerscope._record.torch.replicas import Replicas
from layerscope._record.torch.second_passes import SecondPasses
from layerscope._record.torch.signals.clipping import ClippingRecord
from layerscope._record.torch.signals.records import SignalRecords
from layerscope._record.torch.taps import TapRecorder
from layerscope._record.torch.timing import PhaseTimer
from layerscope._record.torch.validation import ValidationRecorder
from layerscope._record.torch.wiring.records import WiringRecords
from layerscope._record.torch.wrapper_hooks import WrapperHooks
from layerscope._record.torch.wrappers import parameters_of, unwrap_optimizer
from layerscope._record.watcher import Watcher

# Up to this stride, idle hooks cost less than removing and restoring them.
_KEEP_HOOKS_STRIDE = 2


class TorchWatcher(Watcher):
    """Hooks PyTorch models and optimizers, and reports their steps to the step counter.

    `_enter` is called at each outermost call of a model, and opens the step. `_on_stepped` is
    called after each optimizer's update, and completes the step if the policy says so.

    An entry is a layer that the user's code calls directly, which is usually just the model itself.

    Attributes:
        session: The recording.
        steps: Its step counter.
        policy: The policy for this kind of loop.
        models: The watched models, by name.
        optimizers: The probes on the watched optimizers, in order.
        registry: The probes on the layers and parameters.
        call_state: The state of the call in progress, which the layers' probes share.
        passes: The current step's forward passes.
        clipping: What knows the gradient's norm before clipping.
        timer: The timer of the step's phases.
        loss: What takes the loss from ``backward``, if the policy asks for that.
        wrappers: What follows the wrappers around the optimizers.
        backward: What observes the updates that are made within the backward pass.
        gradient_hooks: What observes the gradients that no optimizer's ``step`` will show.
        light: What measures the light steps.
        nan_guard: What looks for the first harmful NaN.
        wiring: The records of the loss, the data and the loop.
        rank: What follows this rank's share of a job, if there is a job.
        pipeline: What follows the pipeline that runs the models, if one does.
    """

    timer: PhaseTimer
    nan_guard: NanGuard
    rank: RankTracker | None = None
    pipeline: PipelineRecords | None = None
    light_kinds = frozenset({"grad", "activation", "activation_grad"})
    job_store = staticmethod(job_store)

    def __init__(
        self,
        session: Session,
        models: Mapping[str, nn.Module],
        optimizers: Sequence[Optimizer],
        policy: type[LoopPolicy],
    ) -> None:
        self.session, self.steps, self.models = session, session.steps, dict(models)
        optimizers = list(dict.fromkeys([*optimizers, *policy.find_optimizers(models.values())]))
        check_features(session, *internals.FEATURES)
        self._observer = (RankObserver if in_job(session) else Observer)(session)
        self.timer = PhaseTimer(session)
        self.passes = PassTracker(session, self._resume_in_eval_mode)
        self.call_state = CallState(
            self._observer,
            self.passes,
            self._enter,
            self._leave,
            self._on_non_finite_output,
            lambda: self.nan_guard.on_call_failed(),
            self._is_inference,
        )
        self._hook_level: HookLevel | None = None
        # The first layer that the user's code called in this step.
        self._first_entry: LayerProbe | None = None
        # Whether the last step showed which layers the user's code calls.
        self._entries_known = False
        self._dataflow_due = True
        self._trained_in_train_mode = True
        # Whether the latest step began in eval mode and went on in train mode, as one does that
        # looks for adversarial inputs first. The later mode is then the one that is recorded.
        self._changes_mode = False
        self._loss_scale: float | Tensor | None = None
        self.gradient_hooks = GradientHooks(self)
        self.optimizers: list[OptimizerProbe] = []
        self._describer = OptimizerDescriber()
        self.loss: BackwardLoss | None = None

        # Process-wide hooks, and hooks that the garbage collector cannot see, must not keep the
        # model alive.
        guard = session.boundary.guard_weakly
        # Each hook is removed again even if removing another fails, or if the set-up does.
        with ExitStack() as undo:
            undo.callback(self._unhook_optimizers)
            self.backward = BackwardUpdates(self)
            self.optimizers.extend(map(self._new_probe, optimizers))
            self._choose_what_counts()
            self.registry = HookRegistry(self.models, self.optimizers, self.call_state)
            undo.callback(self._unhook_models)
            self._validation = ValidationRecorder(
                self.call_state, self.registry, lambda: self._hook_level, policy.marks_validation
            )
            self.light = LightRecorder(self.call_state, self.registry)
            self._set_hooks(HookLevel.ALL)
            if not optimizers:
                self.gradient_hooks.hook()
            self.nan_guard = NanGuard(self.registry, self.optimizers, self.call_state, undo)
            undo.callback(self.nan_guard.detach)
            if session.options.incident_bytes != 0 or session.options.skipping:
                undo.callback(listen_to_backward(guard("the check for spikes", self._on_backward)))
            undo.callback(
                global_hooks.listen_to_scalers(
                    guard("the loss scale", self._on_scaled),
                    guard("the loss scale", self._before_scaler_step),
                    guard("a skipped step", self._after_scaler_step),
                )
            )
            self._graphs = GraphRecords(self, self.call_state, undo)
            self._compilers = CompilerSupport(self.call_state)
            undo.callback(self._compilers.detach)
            self.timer.attach(undo)
            if isinstance(self._observer, RankObserver):
                self.rank = RankTracker(self._observer, self.registry)
                undo.callback(self.rank.detach)
            if policy.reads_loss:
                self.loss = BackwardLoss(self.call_state, self.optimizers)
                undo.callback(self.loss.detach)
            self.wiring = WiringRecords(self.call_state, self.registry, self.optimizers, undo)
            self.clipping = ClippingRecord(session, self.registry, undo)
            self._signals = SignalRecords(self.call_state, self.registry, undo)
            # Their hooks hold these parts only weakly, so the watcher keeps each one.
            self._taps = TapRecorder(self.call_state, self.registry, undo)
            self._replicas = Replicas(self.call_state, self.registry, undo)
            self._spike_guard = SpikeGuard(
                self.registry, self.optimizers, self.call_state, self.clipping, self.nan_guard
            )
            if self.rank:
                self._pipeline_finder = PipelineFinder(self, undo)
            self.wrappers = WrapperHooks(
                session, self.optimizers, self.wiring.on_partial_step, undo
            )
            self._second_passes = SecondPasses(
                session, self.optimizers, self.wiring.on_partial_step, undo
            )
            undo.callback(self.backward.detach)
            self.backward.look()
            self.policy = policy(self, undo)
            self._detaching = undo.pop_all()

    @property
    def is_evaluating(self) -> bool:
        """Whether the trained models are in another mode than the one that they are trained in."""
        return self.registry.any_trained_model_in_train_mode() != self._trained_in_train_mode

    @property
    def has_seen_call(self) -> bool:
        """Whether a model has been called in the current step."""
        return self._first_entry is not None

    def start_step(self, plan: StepPlan) -> None:
        """Follow changes to the models, set the hooks for the plan, and observe the weights."""
        registry = self.registry
        self.call_state.gradients.unscale, self._loss_scale = 1.0, None
        follow_partitions(self)
        if plan.wanted or plan.recorded:
            self._observer.follow_thread_count()
            self._compilers.follow_wants()
            changed_mode, self._changes_mode = self._changes_mode, False
            if registry.refresh(plan.step, notes_modes=not changed_mode):
                self._hook_level, self._dataflow_due = None, True
            self._trained_in_train_mode = registry.any_trained_model_in_train_mode()
            if first := next(iter(registry.parameters.values()), None):
                self.timer.follow(first.parameter.device)
            if self.rank:
                self.rank.start_step()
            elif self._dataflow_due:
                note_late_group(self.session)
        needed = not LAYER_KINDS.isdisjoint(plan.wanted)
        looks_for_hooks = plan.step >= self.backward.next_look
        if looks_for_hooks:
            self.backward.look()
        if looks_for_hooks or (needed and self._dataflow_due):
            self._observer.check_for_raw_writes(registry.structure)
        if plan.light:
            self.light.start_step(plan)
        idle = not (plan.recorded or plan.light) and self.session.stride <= _KEEP_HOOKS_STRIDE
        if not (idle and self._entries_known):
            self._set_hooks(self._hooks_for(plan))
        if needed and self._dataflow_due:
            self.call_state.survey, self._dataflow_due = Dataflow(), False
        if not self.optimizers:
            self.gradient_hooks.hook()
            self.nan_guard.start_step()
        if plan.wanted:
            registry.take_state(plan)

    def complete_step(self) -> None:
        self.passes.complete_step()
        if self.call_state.replicas:
            self._replicas.complete_step()
        self.wiring.complete_step()
        if self.light.has_results:
            self.light.report(self.nan_guard.is_scaled, list(self.clipping.norms.values()))
        self.clipping.complete_step()
        self._signals.complete_step()
        self._spike_guard.complete_step()

    def end_step(self, plan: StepPlan) -> None:
        """Log the loss, and observe the updates of parameters that no optimizer holds."""
        self.policy.end_step()
        if self.loss:
            if not self.optimizers:
                self.loss.use()
            self.loss.log()
        self.passes.withdraw_validation()
        if self.light.has_results:
            self.light.report(self.nan_guard.is_scaled, [])
        self.nan_guard.end_step()
        self.end_survey()
        self.call_state.gradients.release()
        self._entries_known, self._first_entry = self._first_entry is not None, None
        if "update" in plan.wanted:
            for probe in self.registry.loose:
                probe.take_update(plan, 0)
        if self.backward.is_active or self.backward.taken:
            self.backward.end_step(plan)
        if "update" in plan.taps:
            for probe in self.registry.parameters.values():
                probe.forget()

    def take_state(self, plan: StepPlan) -> None:
        follow_partitions(self)
        if self.registry.refresh(plan.step):
            self._hook_level, self._dataflow_due = None, True
        self.registry.take_state(plan)

    def to_array(self, tensor: Any) -> NDArray[Any] | DeviceCopy:
        is_tensor = isinstance(tensor, Tensor)
        return self._observer.to_array(tensor) if is_tensor else numeric_array(tensor)

    def catch_up(self) -> None:
        if not self.session.is_open:
            self.backward.complete_step()

    def before_manual_step(self) -> None:
        self.timer.end_by_hand()

    def also_records(self, step: int) -> bool:
        return self.policy.also_records(step)

    def kinds_to_measure(self, step: int, kinds: frozenset[str]) -> frozenset[str]:
        narrow = self.rank.narrow if self.rank else None
        return narrow(step, kinds) if narrow else kinds

    def path_of(self, layer: object) -> str | None:
        found = self.registry.structure.layers.get(id(layer))
        return found.path if found else None

    def local_part(self, tensor: Any) -> Any:
        return local_values(tensor) if self.rank else tensor

    def optimizer_settings(self) -> list[OptimizerSettings]:
        return self._describer.describe(probe.optimizer for probe in self.optimizers)

    def prepare_flush(self) -> bool:
        return self.passes.prepare_flush()

    def detach(self) -> None:
        with self._detaching:
            self.passes.withdraw_validation()
        self.registry.list_unused()

    # What the watcher's parts, and `track`'s search for models, may ask and change.

    def holds(self, part: object) -> bool:
        """Tell whether a layer or a parameter belongs to a watched model."""
        structure = self.registry.structure
        return id(part) in structure.layers or id(part) in structure.parameters

    def probes_of(self, stepped: Any) -> list[OptimizerProbe]:
        """Return the probes on an optimizer, which may be inside a wrapper."""
        inner = unwrap_optimizer(stepped)
        return [probe for probe in self.optimizers if probe.optimizer is inner]

    def join_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Observe a call of a module that began before the module had our hooks."""
        if probe := self.registry.layers.get(id(module)):
            probe.join_call(args, kwargs)

    def hook_all_layers(self) -> None:
        """Give every layer both its hooks, until the next step or call sets them anew."""
        self._set_hooks(HookLevel.ALL)

    def end_survey(self) -> None:
        """Write which layer feeds which, if that is being traced, and release the traced graph."""
        dataflow, self.call_state.survey = self.call_state.survey, None
        if dataflow is not None and dataflow.outputs:
            self.session.journal.event(self.steps.number, "dataflow", outputs=dataflow.outputs)

    def enter_replay(self, entry: LayerProbe) -> None:
        """Open the step for a call of a model that a CUDA graph is about to replay."""
        if self._first_entry is not None:
            self.steps.complete_call()
        self.timer.begin_forward()
        self.steps.open()
        self._first_entry = self._first_entry or entry

    def add_optimizer(self, optimizer: Optimizer) -> OptimizerProbe:
        """Start watching one more optimizer, and return its probe."""
        if not self.optimizers:
            self._unhook_gradients()
            # So far the updates were written by hand, and the latest loss is that of such a step.
            if self.loss and self.loss.unused and self.steps.number > self.steps.first:
                self.loss.use()
                self.steps.complete()
        self.optimizers.append(probe := self._new_probe(optimizer))
        self._choose_what_counts()
        self._rescan()
        return probe

    def remove_optimizer(self, probe: OptimizerProbe) -> None:
        """Stop watching an optimizer, so that its state can be freed."""
        self._forget_optimizer(probe)
        self._rescan()

    def replace_optimizer(self, probe: OptimizerProbe, optimizer: Optimizer) -> None:
        """Watch another optimizer in the place of one."""
        place = self.optimizers.index(probe)
        self._forget_optimizer(probe)
        self.optimizers.insert(place, self._new_probe(optimizer))
        self._choose_what_counts()
        self._rescan()

    def note_backward_update(self, retired: Sequence[OptimizerProbe]) -> None:
        """Act on a backward pass that made updates, and drop the optimizers that stepped in it."""
        self.wiring.on_partial_step()
        self._spike_guard.stop_skipping()
        self._choose_what_counts()
        for probe in retired:
            self._forget_optimizer(probe)
        if retired:
            self._rescan()

    def unscale_by(self, scale: float, skips_overflows: bool = True) -> None:
        """Note the loss scale of an optimizer that scales the loss by itself."""
        self.call_state.gradients.unscale, self._loss_scale = 1 / scale, scale
        if skips_overflows:
            self.nan_guard.notice_scaler()

    def change_models(self, added: Mapping[str, nn.Module], dropped: Iterable[str]) -> None:
        """Add models and drop others, by name. Optimizers with no model left are dropped too."""
        if dropped := list(dropped):
            if self.steps.upcoming > self.steps.number:
                self.steps.end()
            self._unhook_gradients()
        for name in dropped:
            del self.models[name]
        self.models.update(added)
        if any(p.requires_grad for model in added.values() for p in true_parameters(model)):
            self.wiring.probe_again()
        known = set(self.registry.parameters.values())
        kept = {id(p) for model in self.models.values() for p in true_parameters(model)}
        for probe in list(self.optimizers):
            if kept.isdisjoint(parameters_of(probe.optimizer)):
                self._forget_optimizer(probe)
        self._rescan()
        if self.steps.state is OPEN:
            fresh = [probe for probe in self.registry.parameters.values() if probe not in known]
            self.registry.batches.take_values(fresh, self.session.plan)
        if not self.optimizers:
            self.gradient_hooks.hook()

    def _forget_optimizer(self, probe: OptimizerProbe) -> None:
        probe.detach()
        self.optimizers.remove(probe)
        self.policy.forget(probe)
        self.wrappers.forget(probe)
        self.nan_guard.forget(probe)
        self._spike_guard.forget(probe)
        self._choose_what_counts()

    def _unhook_optimizers(self) -> None:
        for optimizer in self.optimizers:
            optimizer.detach()

    def _unhook_gradients(self) -> None:
        self.gradient_hooks.unhook()
        self.nan_guard.unhook()

    def _unhook_models(self) -> None:
        self.call_state.gradients.release()
        self.gradient_hooks.unhook()
        for probe in self.registry.layers.values():
            probe.detach()

    def _new_probe(self, optimizer: Optimizer) -> OptimizerProbe:
        listeners = self._on_gradients, self._before_update, self._on_stepped
        probe: OptimizerProbe
        if isinstance(optimizer, PartitionedOptimizer):
            more = PartitionListeners(
                self._take_gradient_norms,
                lambda probe: self._signals.after_update(probe),
                self.unscale_by,
                lambda weights, norm: self.clipping.note(weights, norm),
            )
            probe = probe_partitions(more, optimizer, self._observer, self.timer, *listeners)
        else:
            probe = OptimizerProbe(optimizer, self._observer, self.timer, *listeners)
        probe.taken_early = self.backward.taken
        probe.on_return = lambda: self._spike_guard.release()  # It is made after the first probes.
        return probe

    def _choose_what_counts(self) -> None:
        """Have the optimizers complete the steps, or with none, the calls of the model."""
        if self.optimizers or self.backward.is_active:
            self.steps.count_optimizer_steps()
        else:
            self.steps.count_model_calls()

    def _rescan(self) -> None:
        """Place the probes anew, after a change of the models or optimizers."""
        self.registry.scan_models(self.steps.upcoming)
        self._hook_level, self._dataflow_due = None, True
        self._set_hooks(HookLevel.ALL)

    # Calls of the models.

    def _enter(
        self, probe: LayerProbe, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> StepPlan | None:
        """Classify an outermost call, open the step if it trains, and return its plan.

        None means that nothing is observed in the call.
        """
        session = self.session
        self._signals.abandon_call()
        if self._graphs.is_rehearsing:
            trains = torch.is_grad_enabled() or self._is_inference()
            return self._graphs.enter(probe, (args, kwargs), trains)
        pipeline, is_evaluation = self.pipeline, False
        if pipeline is not None and (call := pipeline.classify()):
            if call.micro_batch is None:
                return None  # The schedule infers shapes, from tensors that hold no data.
            is_evaluation = not call.trains
        self.policy.before_call(probe)
        if is_tracing() or torch.compiler.is_compiling():
            return None
        if internals.in_function_transform():
            reason = "their tensors have no memory of their own"
            session.journal.unobserved(session.step, "calls under torch.func transforms", reason)
            return None
        trains = not is_evaluation and (torch.is_grad_enabled() or self._is_checkpointed(args))
        if not (trains or self._is_inference()):
            self.wiring.on_call(probe, args, kwargs, self._role_without_gradients(probe))
            return self._enter_without_gradients(probe)

        if not probe.is_entry:
            self._make_entry(probe)
        passes, in_train_mode = self.passes, self.registry.any_trained_model_in_train_mode()
        if passes.is_validation(in_train_mode):
            self.wiring.on_call(probe, args, kwargs, "validation")
            return self._enter_validation(probe)
        if passes.is_validating:
            passes.is_validating = False
            passes.withdraw_validation()
        for optimizer in self.optimizers:
            optimizer.notice_forward()
        whole = probe.is_root and len(self.registry.structure.roots) == 1
        if self._first_entry is not None and (whole or probe is self._first_entry):
            self.end_survey()
            if pipeline is None or not pipeline.continues_batch(probe):
                self.steps.complete_call()
        session.stopper.check()
        self.timer.begin_forward()
        self.steps.open()
        if pipeline is not None:
            pipeline.on_pass()
        if in_train_mode and not self._trained_in_train_mode and session.plan.recorded:
            self._trained_in_train_mode = self._changes_mode = True
            self.registry.note_modes(session.step)
        if self._first_entry is None:
            self._first_entry, probe.takes_batch = probe, not probe.is_later_stage
        self.call_state.follow(forward := passes.begin(probe, in_train_mode))
        self.policy.on_pass(forward)
        if self.rank:
            self.rank.note_forward(probe.layer.path)
        if not (self.call_state.in_graph or self.call_state.lacks_batch):
            # A compiled graph reports only the call's tensors, which is too little to replay it.
            self.nan_guard.on_call(probe, args, kwargs)
            self._spike_guard.on_call(args, kwargs)
        self.wiring.on_call(probe, args, kwargs, "train")
        self._signals.on_call()
        if session.plan.light:
            self.light.on_call(session.plan)
        return self._plan_if_needed(session.plan)

    def _leave(self, probe: LayerProbe, output: Any) -> None:
        if self._graphs.is_rehearsing:
            return
        self.timer.end_call()
        self.wiring.on_output(probe, output)
        self._signals.on_output(probe, output)

    def _role_without_gradients(self, probe: LayerProbe) -> str:
        """Return what a call under ``no_grad`` is, in the words of `WiringRecords.on_call`."""
        if self.registry.is_trained(probe.layer.module) is False:
            return "frozen"
        return "no_grad" if probe.layer.module.training else "validation"

    def _enter_validation(self, probe: LayerProbe) -> StepPlan | None:
        """Begin a pass in eval mode with gradients on. It opens a step only if trained on."""
        session = self.session
        self.timer.begin_validation(False)
        forward, is_recorded = self.passes.begin_validation(probe)
        self.call_state.follow(forward)
        self.policy.on_pass(forward)
        plan = None
        if is_recorded:
            opened = self.steps.state is OPEN and forward.step == session.step
            whole = session.plan if opened else session.plan_for(forward.step)
            plan = self._plan_if_needed(StepPlan(whole.step, whole.recorded, whole.measured))
        self._validation.begin_call(probe, True)
        return plan

    def _resume_in_eval_mode(self, forward: ForwardPass) -> None:
        """Open the step of a pass that was taken for validation, as its backward pass begins."""
        gradients = self.call_state.gradients
        unscale = gradients.unscale
        self._validation.withdraw(only_with_gradients=True)
        self.steps.complete_call()
        self.steps.open()
        gradients.unscale, self._first_entry = unscale, self._first_entry or forward.entry
        self.timer.count_validation_as_forward()
        if not forward.calls:
            self._note_missed_passes()

    def _note_missed_passes(self) -> None:
        """Record a gap for the activations of a training pass that was taken for validation."""
        session = self.session
        if not LAYER_KINDS.isdisjoint(session.plan.measured):
            reason = "the training went on in eval mode, which was taken for validation"
            session.journal.gap(session.step, session.step, "activations", reason)

    def _on_non_finite_output(self, output: Any) -> None:
        if not self.passes.is_validating:
            self.nan_guard.notice_non_finite_output(output)

    def _review_passes(self) -> None:
        """Correct earlier guesses about the step's passes, now that its backward passes are over.

        It runs before any weight is changed.
        """
        passes, plan = self.passes, self.session.plan
        if not passes.any_was_reached:
            # No thread that was followed has trained, so this is the one that does.
            self.call_state.thread.follow_caller()
            passes.trainers.add(threading.current_thread())
            if passes.is_validating and not passes.any_has_begun:
                passes.accept_eval_mode()
                self._note_missed_passes()
        elif passes.began_with_validation() and sum(o.has_begun for o in self.optimizers) == 1:
            # The validation may have run on other weights, such as a moving average. Read again.
            self.registry.batches.take_values(self.registry.parameters.values(), plan)

    def _is_checkpointed(self, args: tuple[Any, ...]) -> bool:
        """Tell whether a gradient-free call is the first pass of a reentrant checkpoint."""
        return internals.in_custom_function() and (
            self.steps.state is OPEN
            or any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
        )

    def _is_inference(self) -> bool:
        """Tell whether calls without gradients count as steps, because nothing is being trained."""
        is_training = self.optimizers or self.gradient_hooks.has_seen_any
        return self.policy.records_inference and not is_training

    def _enter_without_gradients(self, probe: LayerProbe) -> StepPlan | None:
        """Return the plan for a call under ``no_grad``.

        Validation gets none, since it is recorded apart. A frozen teacher or backbone that is
        called during training gets the step's plan.
        """
        session, registry = self.session, self.registry
        frozen = registry.is_trained(probe.layer.module) is False
        if frozen and not self.is_evaluating:
            self.timer.begin_forward()
            if not probe.is_entry:
                self._make_entry(probe)
            opened = self.steps.state is OPEN
            return self._plan_if_needed(
                session.plan if opened else session.plan_for(self.steps.upcoming)
            )
        self.timer.begin_validation(probe.layer.module.training)
        fused, is_evaluating = self._validation.fused_layers, self.is_evaluating
        if fused and is_evaluating and not (probe.is_entry or id(probe.layer.module) in fused):
            self._make_entry(probe)  # Only an entry keeps the hook that ends this call.
        if fused and probe.is_entry:
            self._set_hooks(HookLevel.ENTRIES)
        self._validation.begin_call(probe, is_evaluating)
        return None

    def _plan_if_needed(self, plan: StepPlan) -> StepPlan | None:
        """Set the hooks for a call and return the plan, or None if there is nothing to observe."""
        if not LAYER_KINDS.isdisjoint(plan.wanted):
            self._set_hooks(self._hooks_for(plan))
            return plan
        if plan.light and not plan.recorded:
            self._set_hooks(self._hooks_for(plan))
        return plan if plan.recorded else None

    def _hooks_for(self, plan: StepPlan) -> HookLevel:
        """Return the lowest level of module hooks that can observe what a plan wants."""
        if not self._entries_known or "input" in plan.wanted or "input_grad" in plan.wanted:
            return HookLevel.ALL
        if not LAYER_KINDS.isdisjoint(plan.wanted):
            return HookLevel.OUTPUTS
        if not LAYER_KINDS.isdisjoint(plan.light):
            return HookLevel.CHECKS
        return HookLevel.SIGNALS if plan.recorded else HookLevel.ENTRIES

    def _set_hooks(self, hooks: HookLevel) -> None:
        if self.call_state.is_compiled:
            hooks = HookLevel.ALL  # Any change of hooks would cause a recompilation.
        if hooks is not self._hook_level:
            self._hook_level = hooks
            for probe in self.registry.layers.values():
                probe.set_hooks(hooks)

    def _make_entry(self, probe: LayerProbe) -> None:
        probe.is_entry = True
        probe.set_hooks(HookLevel.ALL)

    def _on_backward(
        self, roots: Any, retains: bool, accumulates: bool, failed: bool | None
    ) -> None:
        if self._graphs.is_rehearsing:
            return
        self.nan_guard.on_backward(roots, retains, accumulates, failed)
        if accumulates and failed is None:
            self._spike_guard.before_backward()
        elif accumulates and not failed:
            self._spike_guard.after_backward(roots)

    # Steps of the optimizers.

    def _on_gradients(self, optimizer: OptimizerProbe) -> None:
        """Make the observations that are due just before an optimizer uses its gradients."""
        session, plan, backward = self.session, self.session.plan, self.backward
        if not optimizer.updates:
            self.wrappers.find_callers(optimizer)
        if backward.on_trial or not optimizer.updates:
            backward.review(optimizer)
        if self.loss:
            self.loss.use(optimizer)
        if self.pipeline:
            self.pipeline.before_update()
        self.end_survey()
        if self.registry.has_lazy_parameters and plan.wanted:
            self.registry.take_lazy_parameters(plan)
        if optimizer.call == 0:
            self._review_passes()
            if not (backward.is_active and backward.is_idle(optimizer)):
                optimizer.note_rates(self.optimizers.index(optimizer), len(self.optimizers) == 1)
        if self.registry.loose and "grad" in plan.wanted and self.policy.completes_step(optimizer):
            for probe in backward.untaken(self.registry.loose):
                probe.take_gradient(plan, 0, self.call_state.gradients.unscale)
        unseen = self._first_entry is None and internals.LAYERS.works
        if unseen and not LAYER_KINDS.isdisjoint(plan.wanted):
            reason = "no layer was seen to run in them, as in a scripted or traced model"
            reason += "" if has_effects() else ", or one compiled by a PyTorch this old"
            session.journal.unobserved(session.step, "the activations of some steps", reason)
        if self.policy.shares_parameters and len(self.optimizers) > 1:
            optimizer.claim_parameters(self.registry.parameters)
        if "grad" in plan.light and optimizer.call == 0:
            self._take_gradient_norms(optimizer)
            if self.registry.loose and self.policy.completes_step(optimizer):
                probes = backward.untaken(self.registry.loose)
                self.light.take_gradients(probes, self.call_state.gradients.unscale)

    def _take_gradient_norms(self, optimizer: OptimizerProbe) -> None:
        if "grad" in self.session.plan.light and optimizer.call == 0:
            unscale, probes = optimizer.unscale(), self.backward.untaken(optimizer.parameters)
            optimizer.gradients_finite &= self.light.take_gradients(probes, unscale)

    def _before_update(self, optimizer: OptimizerProbe) -> None:
        self.wiring.before_update(optimizer)
        self.nan_guard.before_update(optimizer)
        self._spike_guard.before_update(optimizer)

    def _on_stepped(self, optimizer: OptimizerProbe) -> None:
        """Complete the step after an update if the policy says so, then check for NaN."""
        self._spike_guard.end_update(optimizer)
        self.wiring.after_update()
        self._signals.after_update(optimizer)
        self.policy.on_update(optimizer)
        if self.policy.completes_step(optimizer):
            # With one optimizer the sum is known now, and the step's end may be long in coming.
            if self.loss and len(self.optimizers) == 1:
                self.loss.log()
            if self._loss_scale is not None:
                self.session.scalar("loss_scale", self._loss_scale)
            if self.rank:
                self.rank.note_step()
            self.steps.complete()
        self.nan_guard.after_update(optimizer)
        self._spike_guard.check_progress(optimizer)
        if self.policy.ends_at_once:
            self.steps.end()
        self.session.stopper.check()

    def _on_scaled(self, scaler: GradScaler) -> None:
        """Note the loss scale, so that the gradients of activations can be recorded unscaled."""
        self.call_state.gradients.unscale = self._observer.inverse(internals.loss_scale(scaler))
        self.nan_guard.notice_scaler()

    def _before_scaler_step(self, scaler: GradScaler, stepped: Any) -> None:
        self.policy.before_scaler_step(unwrap_optimizer(stepped))
        for optimizer in self.probes_of(stepped):
            self._loss_scale = internals.loss_scale(scaler)
            optimizer.before_scaler_step()

    def _after_scaler_step(self, scaler: GradScaler, stepped: Any) -> None:
        for optimizer in self.probes_of(stepped):
            optimizer.after_scaler_step()
