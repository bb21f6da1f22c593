"""Hooks on a PyTorch optimizer, which observe the gradients it receives and its updates."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from layerscope._frameworks.torch.distributed_internals import sharded_inner
from layerscope._record.metrics import as_number
from layerscope._record.steps import COMPLETE
from layerscope._record.torch.batched_stats import ParameterBatcher
from layerscope._record.torch.hidden_hooks import HiddenHooks
from layerscope._record.torch.observer import Observer
from layerscope._record.torch.parameters import ParameterProbe
from layerscope._record.torch.stale_gradients import StaleGradientCheck
from layerscope._record.torch.timing import PhaseTimer
from layerscope._record.torch.wrappers import parameters_of

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class OptimizerProbe:
    """The hooks before and after one optimizer's ``step``.

    In each step it calls ``on_gradients`` once the gradients are final, observes them, calls
    ``before_update``, and after the update observes that and calls ``on_stepped``.

    Attributes:
        optimizer: The optimizer.
        parameters: The probes of its parameters, which `HookRegistry` keeps up to date.
        frozen: Those of them that needed no gradient as the step began.
        call: Which of its updates within the run's step this is, from 0.
        skipped: Whether its latest update was withheld, by a loss scaler or as the options ask.
        evaluations: How often its closure has returned in that update.
        had_state: Whether it had any state as that update began.
        gradients_finite: False if a NaN or infinity was recorded in its latest gradients.
        updates_finite: The same for its latest updates.
        updates: How many updates it has made that were not withheld.
        was_called: Whether its ``step`` has ever been called, which LOMO's is not.
        is_wrapped: Whether a wrapper around it is followed.
        outlasts_hooks: Whether its update goes on in a wrapper whose return will not be seen.
        is_displaced: Whether the weights have been moved for a second pass, as SAM does.
        taken_early: The parameters whose gradients a hook has used up, and which are recorded.
        on_return: What is told when its ``step`` returns to a wrapper, before the update ends.
        on_captured: While a CUDA graph is captured, what is told of an update in it.
        hides_gradients: Whether its parameters show their gradients only during an update.
    """

    hides_gradients = False

    def __init__(
        self,
        optimizer: Optimizer,
        observer: Observer,
        timer: PhaseTimer,
        on_gradients: Callable[["OptimizerProbe"], None],
        before_update: Callable[["OptimizerProbe"], None],
        on_stepped: Callable[["OptimizerProbe"], None],
    ) -> None:
        self.optimizer, self._observer, session = optimizer, observer, observer.session
        self.parameters: list[ParameterProbe] = []
        self.frozen: list[ParameterProbe] = []
        self.call = self.evaluations = self.updates = 0
        self.skipped = self.had_state = False
        self.was_called = self.is_wrapped = self.outlasts_hooks = self.is_displaced = False
        self.taken_early: set[ParameterProbe] = set()
        self.on_return: Callable[[], None] | None = None
        self.gradients_finite = self.updates_finite = True
        self.on_captured: Callable[[OptimizerProbe], None] | None = None
        self._session, self._on_gradients, self._on_stepped = session, on_gradients, on_stepped
        self._timer = timer
        self._step = -1
        self._claimed: list[ParameterProbe] | None = None
        # A subclass that calls `super().step()` fires the hooks twice, since
        # `Optimizer._patch_step_function` wraps each class's `step`.
        self._depth = 0
        self._in_closure = False
        # How many wrappers' methods are running, whether the outermost has a closure, whether it
        # has called `step`, and whether that update waits for it to return.
        self._wrapper_depth = 0
        self._wrapper_has_closure = self._wrapper_has_called = self._awaits_wrapper = False
        self._gradients_due = False
        self._stepped_under_scaler = False
        self._batches = ParameterBatcher(observer)
        self._clearing = StaleGradientCheck(session)
        guard = session.boundary.guard
        self._try_gradients = guard("gradients", self._take_gradients)
        self._before_update = guard("the check for NaN", before_update)
        self._on_closure = guard("the step's time", timer.end_update)
        self._after_closure = guard("the step's time", timer.begin_update)
        self._hidden = HiddenHooks()
        self._handles = [
            self._hidden.add(optimizer.register_step_pre_hook(guard("gradients", self._before))),
            self._hidden.add(optimizer.register_step_post_hook(guard("updates", self._after))),
        ]

    @property
    def has_stepped(self) -> bool:
        """Whether the optimizer has stepped at all since it was hooked."""
        return self._step >= 0

    @property
    def has_begun(self) -> bool:
        """Whether the optimizer has begun an update in the run's current step."""
        return self._step == self._session.steps.number

    @property
    def is_stepping(self) -> bool:
        """Whether the optimizer's ``step`` is running, or a wrapper is ending its update."""
        return self._depth > 0 or self._awaits_wrapper

    @property
    def is_evaluating_again(self) -> bool:
        """Whether it is having the loss computed once more, as L-BFGS and SAM do."""
        return self.is_displaced or (self._in_closure and not self._gradients_due)

    def follow_weights(self) -> None:
        """Make its parameters show the present weights, if they are only views of those."""

    def states(self) -> AbstractContextManager[Mapping[Tensor, Any]]:
        """Return a context that gives this rank's optimizer state, by parameter."""
        return nullcontext((sharded_inner(self.optimizer) or self.optimizer).state)

    def layer_shares(self) -> dict[str, float]:
        """Return this rank's share of each layer that is split unevenly, where 1 is even."""
        return {}

    def abandon_step(self) -> None:
        """Forget the ``step`` in progress, which an exception is about to leave."""
        self._depth, self._in_closure, self._awaits_wrapper = 0, False, False

    def detach(self) -> None:
        self._clearing.detach()
        for handle in self._handles:
            handle.remove()
        self._hidden.release()

    def notice_forward(self) -> None:
        """Reset the hooks' state at a forward pass, in case the last ``step`` raised halfway."""
        if not self._in_closure:
            self._depth = 0
        # What runs the model without having been given a closure is a loop, and no wrapper.
        if self._awaits_wrapper and not self._wrapper_has_closure:
            self._finish()

    def enter_wrapper(self, has_closure: bool) -> None:
        """Note that a wrapper's method begins, which may call ``step``."""
        self._wrapper_depth += 1
        if self._wrapper_depth == 1:
            self._wrapper_has_closure, self._wrapper_has_called = has_closure, False
            self._stepped_under_scaler = True

    def leave_wrapper(self, on_partial_step: Callable[[], object]) -> None:
        """End the update as the outermost wrapper returns, or report that it has made none."""
        self._wrapper_depth -= 1
        if self._wrapper_depth == 0 and self._awaits_wrapper:
            self._finish()
        elif self._wrapper_depth == 0 and not self._wrapper_has_called:
            on_partial_step()

    def claim_parameters(self, probes: Mapping[int, ParameterProbe]) -> None:
        """Observe all of the optimizer's parameters, also those that another optimizer holds.

        The registry gives a shared parameter to only one of them, whenever it rebuilds the lists.
        """
        if self.parameters is not self._claimed:
            held = [probes[key] for key in parameters_of(self.optimizer) if key in probes]
            self.parameters = self._claimed = held

    def note_rates(self, number: int, is_alone: bool) -> None:
        """Record the learning rates. ``number`` is its place among the optimizers."""
        groups = self.optimizer.param_groups
        for index, group in enumerate(groups):
            if (rate := group.get("lr")) is None:
                continue
            if number == index == 0:
                self._session.scalar("lr", rate)
            if len(groups) > 1 or not is_alone:
                self._session.scalar(f"lr/{number}/{index}", rate)

    def unscale(self) -> float | Tensor:
        """Return the factor that undoes a loss scale, which a fused optimizer's gradients keep."""
        scale = getattr(self.optimizer, "grad_scale", None)
        return 1.0 if scale is None else self._observer.inverse(scale)

    def before_scaler_step(self) -> None:
        self._stepped_under_scaler = False

    def after_scaler_step(self) -> None:
        """Count a skipped update, if ``GradScaler.step`` did not call the optimizer."""
        if not self._stepped_under_scaler:
            self._begin()
            self.skip()
            self._finish()

    def finish_replayed(self, overflow: Tensor | None) -> None:
        """Observe an update that a CUDA graph has made. ``overflow`` tells if it was withheld."""
        self._begin()
        self._gradients_due = False
        if overflow is not None:
            self._session.steps.skip_update(overflow)
        self._finish()

    def finish_uncalled(self, is_withheld: bool) -> None:
        """Observe an update that the optimizer's hooks have made in the backward pass."""
        # As with a closure, the time since the latest pass is not the optimizer's.
        self._begin(has_closure=True)
        self.skipped = is_withheld
        self._finish()

    def skip(self) -> None:
        """Note that the current update is withheld."""
        self.skipped = True
        self._session.steps.skip_update()

    def _before(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """Observe the gradients before ``step``, or wrap the closure that will compute them."""
        self._depth += 1
        if self._depth > 1 or self._awaits_wrapper:
            return args, kwargs
        self._stepped_under_scaler = self._wrapper_has_called = self.was_called = True
        if self.on_captured is not None:
            self.on_captured(self)
            self._observe_gradients(self.parameters, 0)
            return args, kwargs
        named, placed = callable(kwargs.get("closure")), len(args) > 1 and callable(args[1])
        self._begin(named or placed)
        # A fused optimizer is called even on overflow, and skips the update by itself:
        # `GradScaler.step` gives it the attributes `found_inf` and `grad_scale`.
        overflow = getattr(self.optimizer, "found_inf", None)
        options = self._session.options
        waits = options.on_non_finite == "raise" or options.skipping
        if self._session.device_rows.holds(overflow) and not waits:
            self._session.steps.skip_update(overflow)
        elif overflow is not None and as_number(overflow):
            self.skip()
        if named:
            return args, kwargs | {"closure": self._wrap_closure(kwargs["closure"])}
        if placed:
            return (args[0], self._wrap_closure(args[1]), *args[2:]), kwargs
        self._try_gradients()
        self._before_update(self)
        return args, kwargs

    def _after(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._depth = max(self._depth - 1, 0)
        if self._depth or self.on_captured is not None:
            return
        if not self._wrapper_depth:
            self._finish()
            return
        self._awaits_wrapper = True
        if self.on_return is not None:
            self.on_return()

    def _wrap_closure(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """Return the closure, wrapped so that the gradients are observed after its first call."""

        def wrapped(*args: Any, **kwargs: Any) -> Any:
            self._in_closure = True
            self._on_closure()
            try:
                loss = closure(*args, **kwargs)
            finally:
                self._in_closure = False
            self._after_closure()
            self.evaluations += 1
            self._try_gradients()
            self._before_update(self)
            return loss

        return wrapped

    def _begin(self, has_closure: bool = False) -> None:
        """Start an update, opening the run's step if need be."""
        self._timer.begin_update(has_closure)
        session = self._session
        # After the last listed optimizer, the others may still take their turn in its step.
        if session.steps.state is not COMPLETE or self._step == session.steps.number:
            session.steps.open()
        self.call = self.call + 1 if self._step == session.steps.number else 0
        self._step, self._gradients_due = session.steps.number, True
        self.skipped, self.gradients_finite, self.updates_finite = False, True, True
        self.evaluations, self.had_state = 0, bool(self.optimizer.state)

    def _take_gradients(self) -> None:
        """Observe the gradients, once for each update, and prepare to measure the update."""
        if not self._gradients_due:
            return
        self._gradients_due = False
        self._on_gradients(self)
        self._clearing.write_result(self.parameters)
        plan = self._session.plan
        if plan.recorded:
            for probe in self.frozen:
                probe.notice_thaw(plan)
        probes = self.parameters
        if self.taken_early:
            probes = [probe for probe in probes if probe not in self.taken_early]
        self._observe_gradients(probes, self.call)
        self._batches.prepare_updates(probes, plan, self.optimizer.state)

    def _observe_gradients(self, probes: list[ParameterProbe], call: int) -> None:
        plan = self._session.plan
        if "grad" in plan.wanted:
            unscale = self.unscale()
            self.gradients_finite &= self._batches.take_gradients(probes, plan, call, unscale)

    def _finish(self) -> None:
        """Observe the update, and tell the watcher even if that fails."""
        self._awaits_wrapper = self.is_displaced = False
        try:
            self._timer.end_update()
            self._take_gradients()
            plan = self._session.plan
            if "update" in plan.wanted and self.outlasts_hooks:
                what = f"the first update of {type(self.optimizer).__name__}"
                reason = "the wrapper around it was found too late to see that update end"
                self._session.journal.unobserved(plan.step, what, reason)
            elif "update" in plan.wanted:
                self.updates_finite &= self._batches.take_updates(self.parameters, plan, self.call)
        finally:
            self.outlasts_hooks = False
            self.updates += not self.skipped
            if not (self.skipped or (self.gradients_finite and self.updates_finite)):
                self._session.note_nan()
            self._on_stepped(self)
