"""The inner state of one recording, which connects a framework's watcher to the stored run.

`Recorder` is the user's handle on a `Session`.
"""

import math
import time
import weakref
import zlib
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from layerscope._diagnose.finding import Finding
from layerscope._errors import NonFiniteError
from layerscope._record.alerts.dispatch import Dispatcher
from layerscope._record.alerts.hangs import Watchdog
from layerscope._record.alerts.receivers import Log, is_logging_set_up, receivers_for
from layerscope._record.alerts.relay import RankRelay, RankReporter
from layerscope._record.alerts.stopping import Stopper
from layerscope._record.boundary import ErrorBoundary
from layerscope._record.budget import Budget, StepCost, Suspicion
from layerscope._record.destination import open_writer
from layerscope._record.device_rows import PendingDeviceRows
from layerscope._record.ending import FAILED, TERMINATED, Ending, MainProgram, ending_after
from layerscope._record.flusher import Flusher
from layerscope._record.hparams.gatherer import HparamGatherer
from layerscope._record.journal import Journal
from layerscope._record.live import LiveDiagnosis
from layerscope._record.metrics import Metric
from layerscope._record.options import Options
from layerscope._record.pace import Pace
from layerscope._record.plan import StepPlan, Tap
from layerscope._record.rank_agreement import RankAgreement
from layerscope._record.resources import ResourceSampler
from layerscope._record.series import SeriesRegistry, storable
from layerscope._record.snapshots import SnapshotTaker
from layerscope._record.steps import COMPLETE, StepCounter
from layerscope._record.timing import StepTimer
from layerscope._record.trackers.forwarding import Forwarding
from layerscope._record.watcher import Watcher
from layerscope._stats.row_buffer import RowBuffer
from layerscope._stats.rows import RowTableBuilder, Series, withdrawal_of
from layerscope._store.manifest import Job
from layerscope._util.loss_names import loss_name

# The defaults of the option `flush_seconds`.
_LOCAL_FLUSH_SECONDS = 2.0
_REMOTE_FLUSH_SECONDS = 60.0
# The longest that `flush` waits while the open step's rows must be held back.
_FLUSH_SECONDS = 30.0
# The default of the option `budget`, once a tensor has been seen on an accelerator.
_ACCELERATOR_BUDGET = 0.05
# While NaNs keep coming, the least time between two writes that they bring forward.
_HURRY_SECONDS = 2.0
_NO_KINDS = frozenset[str]()
_NO_VALUES = np.zeros(0, np.float32)


class Session:
    """One recording: its step counter, the plan of its current step, its buffers and its writer.

    A framework's `Watcher` reports steps to `steps`, and observes the tensors that `plan` asks for.
    Other code reads the attributes, and changes them only through the methods.

    Attributes:
        options: The checked options of ``watch``.
        steps: The step counter.
        plan: What to observe in the current step. It is empty before the step opens and in a pause.
        stride: The distance between recorded steps: ``every``, times the overhead budget's factor.
        suspicion: What is told of anything after which the budget should record steps in full.
        pace: What times the steps for the budget, if its work is inside a compiled program.
        paused: Whether the user has paused the observing of tensors.
        watcher: The framework's side of the recording.
        boundary: The error boundary that guards every hook.
        row_buffer: The rows of statistics that wait to be written.
        device_rows: The rows and numbers that are still on an accelerator.
        journal: The scalars and events that wait to be written.
        hparams: What finds and writes the hyperparameters.
        snapshots: What stores whole tensors.
        timer: What measures each step's time.
        flusher: The thread that hands the buffers to `writer`, once in ``flush_seconds``.
        writer: The writer of the stored run.
        stopper: What ends the training for ``stop_on``.
        models: The watched models.
        program: What tells how the program ended, for a session that nobody closes.
        ending: How the recording ended, once it has.
        is_closed_by_trainer: Whether a trainer's callback closes it, unless the training fails.
    """

    # While the session is open, the function that ends it if it becomes garbage.
    _on_garbage: Callable[["Session"], None] | None = None

    def __init__(
        self,
        path: str,
        options: Options,
        meta: dict[str, Any],
        job: Job,
        optimizer: Any = None,
        is_closed_by_trainer: bool = False,
    ) -> None:
        self.options = options
        self.journal = journal = Journal()
        self.boundary = ErrorBoundary(journal, lambda: journal.step)
        self.writer = open_writer(path, options, meta, job, self.boundary)
        self.hparams = HparamGatherer(options.hparams, self.writer, self.boundary)
        self.steps = StepCounter(self.writer.start_step, self)
        journal.step = self.step
        self.plan = StepPlan(self.step)
        self.stride = options.every
        self.paused = False
        self.models: list[object] = []
        self.program: MainProgram | None = None
        self.ending: Ending | None = None
        self.is_closed_by_trainer = is_closed_by_trainer
        self.row_buffer = RowBuffer()
        self.device_rows = PendingDeviceRows(self.row_buffer, self.boundary)
        self.timer = StepTimer(self.boundary, self.journal, self.device_rows)
        # For work that goes on while the recording is suspended, or on another thread.
        self._background = self.boundary.sibling()
        self._given_optimizer: Callable[[], Any] = lambda: optimizer
        self._wrapped_optimizer: Any = None
        self._only_step: int | None = None
        self._loss_name: str | None = None
        # The current step's plan from its start. Unlike `plan`, a pause does not replace it.
        self._started: StepPlan | None = None
        self._kinds = frozenset(options.kinds)
        self._metrics: dict[str, dict[str, Tap]] = {}
        self._registry = registry = SeriesRegistry()
        self.series, self.series_by_number = registry.series, registry.entries
        self.table_builder = RowTableBuilder(registry.entries, journal.gap)
        self.suspicion, self._job = Suspicion(), job
        self._budget: Budget | None = None
        self.pace: Pace | None = None
        # By step, whether a compiled program has been told to record it, and its stride after them.
        self._promised: dict[int, bool] = {}
        self._promised_stride = 1
        # The clocks that `_charge_budget` reads, as the step before left them.
        self._ended_at, self._spent_before = time.perf_counter(), 0.0
        self._background_before = 0.0
        self.catch_up = self.boundary.guard("the latest steps", lambda: self.watcher.catch_up())
        self._send_device_rows = self.boundary.guard("statistics", self.device_rows.end_step)
        self._set_watcher(Watcher())

        with ExitStack() as on_failure:
            on_failure.callback(self.writer.close, "failed")
            self.snapshots = SnapshotTaker(
                self.writer, options, self.boundary, lambda tensor: self.watcher.to_array(tensor)
            )
            on_failure.pop_all()
        usual = _REMOTE_FLUSH_SECONDS if self.writer.folder.remote else _LOCAL_FLUSH_SECONDS
        self.flush_seconds = flush_seconds = options.flush_seconds or usual
        self.stopper = Stopper(options.stop_on or (), self.writer, self.boundary)
        self._watchdog: Watchdog | None = None
        # Rank 0 tells the user. Other ranks only look for NaN and hangs, and tell rank 0.
        self._live: LiveDiagnosis | None = None
        self._rank_reporter = RankReporter(job.rank)
        receivers = receivers_for(options) if job.rank == 0 else []
        self._forwarding: Forwarding | None = None
        if job.rank == 0 and options.forward:
            last_findings = self.boundary.guard_weakly("live findings", self._last_findings)
            self._forwarding = Forwarding(options.forward, self.boundary, last_findings)
            receivers += self._forwarding.forwarders.values()
        is_awaited = bool(receivers or options.stop_on) or is_logging_set_up()
        if job.rank == 0 and (is_awaited or not options.quiet):
            alerts = Dispatcher(
                [*receivers, Log()], self.boundary, self.writer.path, lambda: journal.step
            )
            parts = self.writer, self.boundary, alerts, self.stopper
            self._live = LiveDiagnosis(*parts, options.quiet, is_awaited, self.suspicion.notice)
        listener = self._live or self._rank_reporter
        notice = self.boundary.sibling().guard("live findings", listener.notice)
        # A NaN is written at once if an alert waits for it. Only rank 0 has the receivers, so
        # the other ranks go by the options.
        is_wanted = is_awaited or options.webhook or options.on_finding or options.forward
        self._hurry_from = 0.0 if is_wanted else math.inf
        self._has_nan = False
        self.flusher = Flusher(
            self.writer,
            self.row_buffer,
            self.device_rows.arrivals,
            self.table_builder,
            self.journal,
            self.boundary,
            flush_seconds,
            self._forwarding.following(notice) if self._forwarding else notice,
        )
        self._resources = ResourceSampler(self.writer, self.snapshots, self.journal, self.boundary)

    def __del__(self) -> None:
        if self._on_garbage is not None:
            self._on_garbage(self)

    def attach(self, watch: Callable[["Session"], Watcher]) -> None:
        """Create the framework's watcher by calling ``watch``, and start using it.

        If that fails, the session is shut down, so that no thread and no claim on the path is left.
        """
        with ExitStack() as on_failure:
            on_failure.callback(self.shut_down, FAILED)
            on_failure.callback(self._resources.close)
            self._set_watcher(watch(self))
            on_failure.pop_all()
        if self.options.budget:
            self._start_budget(self.options.budget)
        self.timer = self.watcher.timer or self.timer
        self._wrapped_optimizer = self.watcher.wrapped_optimizer
        self.boundary.guard("the disk's reserve", self.flusher.read_announcements)()
        self._start_alerts()

    @property
    def step(self) -> int:
        """The number of the current step. Code that runs in every step reads `steps.number`."""
        return self.steps.number

    @property
    def optimizer(self) -> Any:
        """The optimizer to train with: the watcher's wrapper, or else the one that was given."""
        wrapper = self._wrapped_optimizer
        return self._given_optimizer() if wrapper is None else wrapper

    @property
    def is_open(self) -> bool:
        """Whether the session has been marked open, and nobody has begun to close it."""
        return self._on_garbage is not None

    def mark_open(self, on_garbage: Callable[["Session"], None]) -> None:
        """Count the session as open. ``on_garbage`` ends it if it is collected while still so."""
        self.program, self._on_garbage = MainProgram(), on_garbage

    def mark_closing(self) -> bool:
        """Stop counting the session as open, and tell whether it was."""
        on_garbage, self._on_garbage = self._on_garbage, None
        return on_garbage is not None

    def set_models(self, models: Iterable[object]) -> None:
        """Set the watched models, by which `lifetime.watchers_of` finds this session."""
        self.models = list(models)

    def record_only(self, step: int) -> None:
        """Give statistics to this step alone, until another is named. For recording by epoch."""
        self._only_step = step
        self._on_new_plan()

    def may_want(self, kind: str) -> bool:
        """Tell whether any step may observe this kind of tensor, as far as is known now."""
        return kind in self._kinds or self.may_tap(kind)

    def may_tap(self, kind: str) -> bool:
        """Tell whether a snapshot or a custom metric may need whole tensors of this kind."""
        stored = self.options.snapshot if self.options.snapshot_every else ()
        return kind in stored or kind in self._metrics

    def add_metric(self, kind: str, name: str, function: Callable[[Any], Any]) -> None:
        """Apply a user's function to each tensor of a kind, from the next step that opens."""

        def measure(tensor: Any) -> Any:
            return function(self.watcher.local_part(tensor))

        metric = Metric(name, measure, self.row_buffer, self.device_rows, self.series)
        self._metrics.setdefault(kind, {})[name] = self.boundary.guard(f"metric {name!r}", metric)
        self.boundary.guard("a metric", self.watcher.on_new_metric)()

    def plan_for(self, step: int) -> StepPlan:
        """Return what to observe in a step, given the stride, snapshots, metrics and any pause."""
        if self.paused:
            return StepPlan(step)
        taps = {kind: [tap] for kind, tap in self.snapshots.taps_for(step).items()}
        if self._only_step not in (None, step):
            return StepPlan(step, taps=taps)
        is_allowed = step % self.options.every == 0
        is_due = self._budget.is_full(step) if self._budget else is_allowed
        is_due = self._promised.get(step, is_due and step % self._promised_stride == 0)
        light = _NO_KINDS
        if is_allowed and (self.pace or self.stride > self.options.every):
            light = self.watcher.kinds_to_measure(step, self._kinds) & self.watcher.light_kinds
        if not (is_due or self.watcher.also_records(step)):
            return StepPlan(step, taps=taps, light=light)
        for kind, metrics in self._metrics.items():
            taps.setdefault(kind, []).extend(metrics.values())
        kinds = self.watcher.kinds_to_measure(step, self._kinds)
        # A full step has the gradients' norms too, so that their curves have no holes.
        return StepPlan(step, True, kinds, taps, light and light & {"grad"})

    def promise(self, count: int, until_needed: bool = False) -> list[StepPlan]:
        """Return the plans of the next steps, for a program that will run them without asking.

        The budget then keeps to them. With ``until_needed``, they end at the first step that is
        recorded or tapped, where the program asks again. Otherwise it goes on at the `stride`.
        """
        first, plans = self.steps.next_to_open, []
        self._promised, self._promised_stride = {}, 1
        self._prepare_budget(first)
        for step in range(first, first + count):
            plans.append(plan := self.plan_for(step))
            if until_needed and (plan.recorded or plan.taps):
                break
        self._promised = {plan.step: plan.recorded for plan in plans}
        self._promised_stride = 1 if until_needed else self.stride
        return plans

    def cancel_promise(self) -> None:
        """Let the budget record more steps, since the program will ask before its next one."""
        self._promised = {step: True for step, is_full in self._promised.items() if is_full}

    def snapshot_now(self, tag: str | None) -> int:
        """Take a snapshot for ``rec.snapshot()``, and return its step.

        The weights are stored now, and the other kinds as the upcoming step makes them.
        """
        step = self.steps.upcoming
        self.store_state(step, self.snapshots.state_kinds or ["weight", "buffer"], tag)
        self.snapshots.demand(step)
        self._on_new_plan()
        if self._started is not None and step == self.step and not self.paused:
            self._started.set_taps(self.plan_for(step).taps)
        return step

    def store_state(self, step: int, kinds: list[str], tag: str | None = None) -> None:
        """Store these kinds of weights and state as they are now, as a snapshot of their own."""

        def fill(tap: Tap) -> None:
            self.watcher.take_state(StepPlan(step, taps={kind: [tap] for kind in kinds}))

        self.snapshots.take_apart(step, fill, tag)

    def save(self, name: str, tensor: Any) -> None:
        """Store one whole tensor of the user's under the current step."""
        series = Series(-1, "custom", storable(name), "")
        self.snapshots.take_apart(self.step, lambda tap: tap(self.step, series, 0, tensor))

    def flush(self) -> None:
        """Write what has been recorded, apart from rows that may yet be withdrawn, and wait."""
        if self.watcher.prepare_flush():
            self.device_rows.arrivals.wait()
            self.flusher.write_ended(_FLUSH_SECONDS)
        else:
            self.flusher.flush()
        self.snapshots.commit(self.step - (self.steps.state is not COMPLETE))
        self.snapshots.flush(self.step)

    def record_late(self, kinds: set[str]) -> StepPlan:
        """Return a new plan for a step that ran during a pause, with only the given kinds.

        The caller names the kinds that can still be read after the step's work, such as the
        weights.
        """
        whole = self.plan_for(self.step)
        taps = {kind: whole.taps[kind] for kind in kinds & whole.taps.keys()}
        self.plan = self._started = StepPlan(
            self.step, whole.recorded, whole.measured & kinds, taps
        )
        if self.steps.state is COMPLETE and whole.recorded:
            self.device_rows.after_rows(partial(self.journal.scalar, self.step, "recorded", 1.0))
        return self.plan

    def withdraw(self, step: int, layer: str, calls: Iterable[int]) -> None:
        """Remove the rows of some calls of a layer from a step that is not complete.

        The layer's later calls in that step are renumbered.
        """
        if series := self._registry.any_of(layer):
            for call in calls:
                self.row_buffer.add_array(step, series, withdrawal_of(call), _NO_VALUES)

    def count_by_hand(self) -> None:
        """Complete a step for ``rec.step()``."""
        self.watcher.before_manual_step()
        self.steps.complete_by_hand()

    def scalar(self, name: str, value: Any) -> None:
        """Write one of the recorder's own numbers for the current step. It may be on a device."""
        self.device_rows.when_known(partial(self.journal.scalar, self.steps.number, name), value)

    @property
    def wants_signals(self) -> bool:
        """Whether signals are recorded, in the steps that get statistics."""
        return "signals" in self.options.records

    def log(self, step: int, name: str, *terms: Any) -> None:
        """Write a scalar of the user's: the sum of the terms, which may be on a device."""
        is_late = any(map(self.device_rows.holds, terms))
        self.device_rows.when_known(partial(self._log, step, name, is_late), *terms)

    def judge_loss(self, loss: float) -> None:
        """Show a step's loss to the budget, which looks closer after a spike or a NaN."""
        if self._budget:
            self.suspicion.judge_loss(loss)
        if not math.isfinite(loss):
            self.note_nan()

    def note_nan(self) -> None:
        """Note that this step's loss, or one of its gradients or updates, is not finite."""
        self._has_nan = True
        if self.steps.state is COMPLETE:
            self._hurry_nan()

    def notice_accelerator(self) -> None:
        """Turn on the default overhead budget for accelerators, unless the user chose a budget."""
        if self._budget is None and "budget" not in self.options.model_fields_set:
            self._start_budget(_ACCELERATOR_BUDGET)

    @property
    def has_budget(self) -> bool:
        """Whether there is an overhead budget, which is known before `attach` has started it."""
        return bool(self._budget or self.options.budget)

    def mark_pace(self, has_next_begun: bool = False) -> None:
        """Call `Pace.mark`. From the first call on, the budget goes by the `pace`."""
        if self._budget:
            self.pace = self.pace or Pace(self._budget, self.boundary, self.options.every)
            self.pace.mark(has_next_begun)

    # The next five methods are the `StepListener`, and only `steps` calls them.

    def on_open(self) -> bool:
        """Make the step's plan and have the watcher start on it, unless the session is paused."""
        if self._started is None and not self.paused:
            self.plan = self._started = self.plan_for(self.steps.number)
            self.journal.stride = self.stride
            if self.pace:
                self.pace.note_open(self.plan.recorded)
            self._start_step(self.plan)
        return self._started is not None

    def before_complete(self) -> None:
        """Have the watcher withdraw the passes that did not train."""
        self._complete_step()

    def on_complete(self) -> None:
        """Write the step's times, resource samples and flags, and let its rows be stored."""
        step = self.steps.number
        self._resources.complete_step(step)
        self.timer.finish(step)
        if step >= self.hparams.next_look:
            self.hparams.look_again(step, self.watcher.optimizer_settings)
        self.flusher.release()
        recorded = bool(self._started and self._started.recorded)
        if self.pace:
            self.pace.note_complete(step, recorded if self._started else None)
        write_flags = partial(self._write_flags, step, time.time(), recorded)
        self.device_rows.after_rows(write_flags, *self.steps.skips)
        if self.options.stop_on:
            self.stopper.complete_step(step)

    def before_end(self) -> None:
        """Have the watcher make its last observations of the step."""
        # A pause that came after the step's work must not cost it its updates.
        self._end_step(self._started or self.plan)

    def on_end(self) -> None:
        """Let the rest of the step be stored, and charge its cost to the overhead budget."""
        step = self.steps.number
        self.device_rows.after_rows(partial(self.journal.signals.release, step))
        if self._budget and not self.pace:
            self._charge_budget(self._budget, step)
        self._send_device_rows(step)
        self.flusher.release()
        self.snapshots.commit(step)
        if step + 1 not in self._promised:
            self._prepare_budget(step + 1)
        self.journal.step = step + 1
        self.plan, self._started = StepPlan(step + 1), None

    def set_paused(self, paused: bool) -> None:
        """Stop or restart the observing of tensors, also in the middle of a step."""
        self.paused = paused
        self.plan = StepPlan(self.step) if paused or self._started is None else self._started
        self._on_new_plan()

    def write_ended(self, deadline: float) -> None:
        """Write the steps that have ended, from any thread, whatever the training is doing."""
        guard = self._background.guard
        guard("a snapshot", self.snapshots.flush)(self.step, _seconds_until(deadline) / 2)
        guard("statistics", self.flusher.write_ended)(_seconds_until(deadline))

    def close(self, ending: Ending, deadline: float | None = None) -> None:
        """Wait for running steps, then call `stop_watching` and `shut_down`, even if one fails."""
        with ExitStack() as closing:
            closing.callback(lambda: self.shut_down(ending, deadline))
            closing.callback(lambda: self.stop_watching(ending))
            try:
                self.catch_up()
            except NonFiniteError as error:
                ending = ending_after(error)
                raise

    def stop_watching(self, ending: Ending) -> None:
        """End the last step, remove the hooks, and release the models and optimizers."""
        guard, self.ending = self.boundary.guard, ending
        began = self.steps.next_to_open > self.steps.first
        guard("the last step", self.steps.end_last)()
        self._resources.close()
        # A signal may have stopped the optimizer halfway through the weights.
        if ending != TERMINATED:
            guard("a snapshot", self._take_last_snapshot)()
        if not began:
            reason = "no training step took place while the recorder was open"
            self.journal.unobserved(self.step, "the whole model", reason)
        # The hooks come off even while the recording is suspended.
        self._background.guard("the end of the run", self.watcher.detach)()
        self.boundary.open = False
        self._release_models()

    def shut_down(self, ending: Ending, deadline: float | None = None) -> None:
        """Write what is left, and the run's status. Any thread may call it, even during a step."""

        def seconds_left(share: float = 1.0) -> float | None:
            return None if deadline is None else share * _seconds_until(deadline)

        guard, self.ending = self._background.guard, (ending := self.stopper.ending(ending))
        self.boundary.open = False
        self.stopper.close()
        if self._watchdog:
            self._watchdog.close(self.steps.upcoming)
        if self._live:
            self._live.stop()
        if self._budget:
            self._budget.close()
        # With a deadline, the snapshots must leave time for the status.
        guard("a snapshot", self.snapshots.close)(self.step, seconds_left(0.5))
        guard("the last steps", self.flusher.close)(*ending, seconds_left())
        if self._live:
            guard("live findings", self._live.summarise)(ending, seconds_left())
        if self._forwarding:
            guard("forwarding", self._forwarding.close)(seconds_left())
        self._background.open = False

    def _last_findings(self) -> list[Finding]:
        """Write and check the run now, for a tracker's run that is about to end."""
        self.catch_up()
        self.flush()
        return self._live.check_now() if self._live else []

    def _start_alerts(self) -> None:
        """Start the watchdog, and connect the ranks of a job."""
        job, relay, find_store = self._job, None, self.watcher.job_store
        if job.size > 1:
            name = self._name_in_job()
            relay = RankRelay(find_store, f"layerscope/{job.token}/alerts/{name}/")
            self._rank_reporter.relay = relay if job.rank else None
            if self.options.stop_on:
                agreement = RankAgreement(find_store, f"{name}-stop", job, self.boundary)
                self.stopper.agree_through(agreement, lambda: find_store() is not None)
        self._watchdog = Watchdog(self, job.rank, relay, (self._live or self._rank_reporter).report)

    def _name_in_job(self) -> str:
        """Return a name for this recording that is the same on all ranks."""
        return f"{zlib.crc32(self.writer.path.encode(errors='replace')):x}-{self.steps.first}"

    def _hurry_nan(self) -> None:
        """Have a complete step with a NaN written now, so that its alert does not wait."""
        self._has_nan = self.device_rows.has_nan = False
        is_first = (self._live or self._rank_reporter).nans.harm is None
        if is_first and (now := time.monotonic()) >= self._hurry_from:
            self._hurry_from = now + _HURRY_SECONDS
            self.flusher.hurry()

    def _start_budget(self, share: float) -> None:
        agreement, first = None, self.steps.first
        if self._job.size > 1:
            name = self._name_in_job()
            agreement = RankAgreement(self.watcher.job_store, name, self._job, self.boundary)
        self._budget = Budget(share, self.options.every, first, self.suspicion, agreement)

    def _prepare_budget(self, step: int) -> None:
        if self._budget:
            self._budget.prepare(step)
            self.stride = self._budget.stride

    def _charge_budget(self, budget: Budget, step: int) -> None:
        """Give the budget the times of a step that is ending, once the device's are known too."""
        now, spent, rows = time.perf_counter(), self.boundary.seconds, self.device_rows
        threads = self.flusher.cpu_seconds + rows.arrivals.cpu_seconds
        host = now - self._ended_at, spent - self._spent_before, threads - self._background_before
        self._ended_at, self._spent_before, self._background_before = now, spent, threads
        if self._started is None:
            return  # It passed in a pause.
        cost = StepCost(self._started.recorded, *host, is_async=rows.in_use)

        def account() -> None:
            timed, seconds = rows.timed_step
            whole = cost._replace(seconds=seconds, is_device_time=True) if timed == step else cost
            budget.account(step, whole._replace(device=rows.take_device_seconds()))

        rows.after_rows(account)

    def _set_watcher(self, watcher: Watcher) -> None:
        self.watcher, guard = watcher, self.boundary.guard
        self._start_step = guard("weights", watcher.start_step)
        self._complete_step = guard("activations", watcher.complete_step)
        self._end_step = guard("updates", watcher.end_step)
        self._on_new_plan = guard("the coming steps", watcher.on_new_plan)

    def _release_models(self) -> None:
        """Drop every reference to the user's objects, since a closed `Recorder` may live on."""
        self.device_rows.detach()
        self._given_optimizer = _weakly(self._given_optimizer())
        self._set_watcher(Watcher())
        self.program, self.models, self._metrics = None, [], {}
        self.plan, self._started = StepPlan(self.step), None
        self.snapshots.share = lambda _, tensor: tensor

    def _write_flags(self, step: int, ended: float, recorded: bool, *skips: float) -> None:
        """Write the scalars ``time``, ``recorded`` and ``skipped``, which list a step."""
        self.journal.signals.release(step)
        self.journal.scalar(step, "time", ended)
        self.journal.scalar(step, "recorded", float(recorded))
        self.journal.scalar(step, "skipped", float(any(skips)))
        if self._has_nan or self.device_rows.has_nan:
            self._hurry_nan()

    def _log(self, step: int, name: str, is_late: bool, first: float, *others: float) -> None:
        """Write a logged value once it is known, and report a loss that is not finite."""
        value = sum(others, first)
        self.journal.scalar(step, name, value, "user")
        if name != self._loss_name and name != loss_name([name, self._loss_name or name]):
            return
        self._loss_name = name
        self.judge_loss(value)
        if math.isfinite(value):
            return
        if not is_late and step == self.step:
            self.steps.note_bad_loss()
        elif is_late and (listener := self.device_rows.on_non_finite):
            listener(step, Series(-1, "loss", name, ""), math.isnan(value))

    def _take_last_snapshot(self) -> None:
        self.snapshots.commit(self.step)
        if self.options.snapshot_every and (kinds := self.snapshots.state_kinds):
            self.store_state(self.step, kinds)


def _weakly(given: Any) -> Callable[[], Any]:
    """Return a weak reference to an optimizer, or a function like one for a list of them."""
    if isinstance(given, list | tuple) and not hasattr(given, "_fields"):
        members, kind = [_weakly(member) for member in given], type(given)
        return lambda: kind(member() for member in members)
    return weakref.ref(given) if type(given).__weakrefoffset__ else lambda: None


def _seconds_until(deadline: float) -> float:
    # The margin is for the caller, which waits until the deadline and no longer.
    return max(deadline - time.monotonic() - 0.2, 0.05)
