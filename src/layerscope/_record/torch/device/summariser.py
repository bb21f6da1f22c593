"""The entry point for summarising tensors on their own device, without waiting for it."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.device_streams import DeviceStream, finish_copies, widest_real
from layerscope._frameworks.torch.memory import UnreadableError, is_dense, is_sparse
from layerscope._record.device_rows import is_device_path_forced
from layerscope._record.metrics import as_number
from layerscope._record.session import Session
from layerscope._record.torch.device import elements, reductions
from layerscope._record.torch.device.baselines import DeviceBaseline
from layerscope._record.torch.device.captured import CapturedRows
from layerscope._record.torch.device.groups import GroupQueue
from layerscope._record.torch.device.kernel import choice
from layerscope._record.torch.device.kernel.jobs import Job
from layerscope._record.torch.device.kernel.launcher import loaded_job
from layerscope._record.torch.device.rows import DeviceRow
from layerscope._record.torch.device.transfer import GradientNorms, StepTransfer
from layerscope._record.torch.device.updates import DeviceUpdateCheck, reduce_table
from layerscope._stats.layout import UPDATE_SAMPLE
from layerscope._stats.row_buffer import UnitHistory
from layerscope._stats.rows import Series
from layerscope._stats.strides import is_inflated

# The factor that undoes a loss scale: a float, or a device tensor that nothing will change.
Scale = float | Tensor

# A step with more rows or logged numbers than this takes several copies.
_MOST_ROWS, _MOST_ACTIONS = 4096, 512
# Up to this size, the kernel reads a broadcast view as it is. Of a larger one, only its memory.
_MOST_INFLATED = 1 << 28
_REPEATED_KINDS = frozenset({"activation", "activation_grad", "input", "input_grad"})
_IN_GRAPH = "it is part of a CUDA graph"
_NOT_LOADED = f"{_IN_GRAPH}, and no step before the capture had a tensor of its dtype and layout"


class DeviceSummariser:
    """Queues the reductions of one session's device tensors, and sends their results once a step.

    It may be called from any thread, since autograd has a thread for each device.
    """

    def __init__(self, session: Session) -> None:
        self.forced = is_device_path_forced()
        # From the latest rows that have arrived. Read it only in an action that follows them.
        self.gradient_norms: GradientNorms = {}
        # Whether a tensor with the same version has the same values, and so need not be read again.
        self.trusts_versions = True
        self._session = session
        self._lock = threading.RLock()
        self._transfer: StepTransfer | None = None
        self._groups: GroupQueue | None = None
        self._captured: CapturedRows | None = None
        self._in_batch = False
        # By name, for the weights that are too large to keep a full copy of.
        self._checks: dict[str, DeviceUpdateCheck] = {}
        session.device_rows.reader = self

    def holds(self, value: object) -> bool:
        """Return whether a value is a tensor to summarise here, and not on the host."""
        if not isinstance(value, Tensor):
            return False
        return self.forced if value.is_cpu else not value.is_meta

    @contextmanager
    def batch(self) -> Iterator[None]:
        """Promise that the tensors observed in this block do not change during it.

        The kernel then reads them all in one launch, and PyTorch's operations need no copies.
        """
        with self._lock:
            self._in_batch = True
            try:
                yield
            finally:
                self._in_batch = False
                self._reduce_queued()

    @contextmanager
    def unbatched(self) -> Iterator[None]:
        """Read this block's tensors at once, also in a `batch`, which would keep them alive."""
        with self._lock:
            was_in_batch, self._in_batch = self._in_batch, False
            try:
                yield
            finally:
                self._in_batch = was_in_batch

    def check_not_captured(self, tensor: Tensor) -> None:
        """Raise `UnreadableError` if work on this tensor would become part of a CUDA graph."""
        if self.holds(tensor):
            _usable_stream(tensor)

    def keep_latest(self, step: int, series: Series) -> DeviceRow | None:
        """Return the row that was queued last if it is this step's and series', for `repeat`."""
        rows = self._transfer.rows[-1:] if self._transfer else []
        return next((row for row in rows if (row.step, row.series) == (step, series)), None)

    def repeat(self, step: int, series: Series, original: DeviceRow) -> None:
        """Queue a row with the numbers of an earlier one, which costs the device nothing."""
        with self._lock:
            place = self._session.row_buffer.length
            row = DeviceRow(step, series, 0, place, original.dtype, same_as=original)
            self._open_transfer().rows.append(row)

    def observe(
        self,
        step: int,
        series: Series,
        call: int,
        tensor: Tensor,
        scale: Scale = 1.0,
        unit_axis: int | None = None,
        history: UnitHistory | None = None,
        review: Callable[..., None] | None = None,
    ) -> None:
        """Queue the summary of a tensor, which becomes a row once the step's transfer has arrived.

        ``scale`` undoes a loss scale, and ``review`` is called with the finished row.
        """
        with self._lock, internals.unseen_by_modes():
            stream = DeviceStream.of(tensor.device)
            captured = self._capture_of(stream, tensor)
            values, units = elements.elements_of(tensor, unit_axis)
            is_plain = is_dense(tensor)
            zeros = tensor.numel() - values.numel() if not is_plain and is_sparse(tensor) else 0
            if zeros and not values.numel():
                values, zeros = values.new_zeros(1), zeros - 1
            row = self._new_row(stream, step, series, call, values, captured)
            row.scale, row.history, row.review = scale, history, review
            if series.kind == "grad" and (check := self._checks.get(series.name)):
                row.review = check.evenness.note_gradient
            target, count = captured or self._open_transfer(), values.numel()
            if isinstance(scale, Tensor) and captured is None:
                self._open_transfer().add(DeviceStream.of(scale.device), scale)
            if not count:
                row.leave_empty()
                return
            job = None
            if captured:
                job = loaded_job(elements.reals(values) if values.is_complex() else values, units)
                if job is None:
                    raise UnreadableError(_NOT_LOADED)
            if is_plain and series.kind in _REPEATED_KINDS and self.trusts_versions:
                row.same_as = target.repeats.original_of(row, tensor, (stream, units))
                if row.same_as is not None:
                    return
            inflated = not values.is_contiguous() and is_inflated(values.shape, values.stride())
            if not job and self._has_kernel(stream) and not (inflated and count > _MOST_INFLATED):
                values = elements.reals(values) if values.is_complex() else values
                job = Job(values, units, self._in_batch)
            if job:
                target.jobs.add(stream, job, row, zeros)
                if not self._in_batch:
                    target.jobs.launch()
            elif inflated or count > reductions.most_elements(values):
                transfer = self._open_transfer()
                with stream.timed(transfer.spans):
                    reduced = reductions.reduce_in_chunks(stream, values, units)
                transfer.add_reduced(stream, reduced, [row], zeros)
            else:
                self._open_groups().add(
                    stream, row, values, units, zeros, self._in_batch and is_plain
                )

    def observe_table(
        self, step: int, series: Series, table: Tensor, rows: Tensor, review: Callable[..., None]
    ) -> None:
        """Queue an estimated summary of a large table, from these rows and a sample of the rest."""
        with self._lock, internals.unseen_by_modes():
            stream, table = _usable_stream(table), table.detach().reshape(len(table), -1)
            row, transfer = self._new_row(stream, step, series, 0, table), self._open_transfer()
            row.is_estimate, row.review = True, review
            with stream.timed(transfer.spans):
                reduced = reduce_table(stream, table, rows)
            transfer.add_reduced(stream, reduced, [row], 0)

    def remember(self, weight: Tensor, update: Series | None = None) -> DeviceBaseline:
        """Sample a dense weight before it changes, and return that baseline.

        With ``update``, a large weight also gets a check of whether its sample is representative.
        """
        with self._lock, internals.unseen_by_modes():
            stream, (values, _) = _usable_stream(weight), elements.elements_of(weight)
            transfer, check = self._open_transfer(), self._check_of(update, values)
            by_kernel = values.numel() > 0 and not values.is_complex() and self._has_kernel(stream)
            baseline = DeviceBaseline(transfer, stream, values, check, by_kernel)
            if not self._in_batch:
                transfer.jobs.launch()
            return baseline

    def see_gradient(self, weight: Tensor, baseline: DeviceBaseline, *gradients: Tensor) -> None:
        """Choose where to read a weight's update, by its dense gradient and any momentum.

        Call this just before the weight changes.
        """
        if baseline.check and baseline.check.evenness.is_uneven and not weight.is_complex():
            stream = _usable_stream(weight)
            with self._lock, internals.unseen_by_modes(), stream.timed(self._open_transfer().spans):
                flat = [elements.elements_of(each)[0].reshape(-1) for each in (weight, *gradients)]
                baseline.check.see_gradient(stream, *flat)
            self._sketch_late(stream, weight, baseline)

    def see_rows(self, weight: Tensor, baseline: DeviceBaseline, rows: Tensor) -> None:
        """Do as `see_gradient`, for the rows of a contiguous weight that a sparse one names."""
        if baseline.check is not None and not weight.is_complex():
            stream = _usable_stream(weight)
            with self._lock, internals.unseen_by_modes(), stream.timed(self._open_transfer().spans):
                baseline.check.see_rows(stream, weight.detach().view(len(weight), -1), rows)
            self._sketch_late(stream, weight, baseline)

    def observe_update(
        self, step: int, series: Series, call: int, weight: Tensor, baseline: DeviceBaseline
    ) -> None:
        """Queue the summary of a weight's change since its baseline, and renew the baseline."""
        with self._lock, internals.unseen_by_modes():
            stream, (values, _) = _usable_stream(weight), elements.elements_of(weight)
            if baseline.form != (values.device, values.dtype, count := values.numel()):
                return
            if baseline.geometry is not None and not self._has_kernel(stream):
                return  # The kernel has failed since, perhaps before it took the baseline.
            row = self._new_row(stream, step, series, call, values)
            if not count:
                row.leave_empty()
                return
            transfer, check = self._open_transfer(), baseline.check
            row.stands_for = count if count > UPDATE_SAMPLE else 0
            if baseline.geometry is None:
                groups = self._open_groups()
                sampled_change = baseline.renew_by_operations(transfer, stream, values, row, groups)
            else:
                sampled_change = baseline.renew_by_kernel(transfer, stream, values, row)
            if not self._in_batch:
                transfer.jobs.launch()
            if check is None:
                return
            with stream.timed(transfer.spans) if check.has_saved else nullcontext():
                measured = check.measure(
                    stream, values, sampled_change, baseline.sketch is not None
                )
            row.review, row.numbers = measured.judge, [*measured.numbers, *row.numbers]
            for number in measured.numbers:
                transfer.add(stream, number)
            if measured.reduced is not None:
                row.is_estimate, row.stands_for = True, 0
                transfer.add_reduced(stream, measured.reduced, [row], measured.implied_zeros)

    def add_number(self, step: int, series: Series, call: int, value: Tensor) -> None:
        """Queue the row of a single number on a device, such as the loss."""
        self.observe(step, series, call, self.copy_number(value))

    def copy_number(self, value: Tensor, is_scale: bool = False) -> Tensor:
        """Return a copy of a one-element tensor, still on its device.

        Only a loss scale may be copied in a CUDA graph, since its rows wait for a replay too.
        """
        if value.numel() != 1 or value.is_complex():
            raise TypeError(f"a {value.dtype} tensor of {value.numel()} elements is not a number")
        if not is_scale:
            _usable_stream(value)
        value = value.detach()
        if internals.has_own_dispatch(value):  # Only such a subclass can tell its own value.
            return torch.tensor(as_number(value), dtype=torch.float64, device="cpu")
        with internals.unseen_by_modes():
            dtype = widest_real(value.device)
            if dtype is torch.float32 and not value.is_floating_point():
                dtype = torch.int64  # A count of tokens is soon too large for float32.
            return value.reshape(()).to(dtype, copy=True)

    def defer(self, action: Callable[..., None], values: Sequence[Any]) -> None:
        """Have ``action`` called with these values as floats, once they have reached the host."""
        if self._captured is not None and any(map(self.holds, values)):
            what, reason = "numbers inside a CUDA graph", "they have no value until a replay"
            self._session.journal.unobserved(self._session.step, what, reason)
            return
        numbers = [self.copy_number(v) if self.holds(v) else as_number(v) for v in values]
        with self._lock:
            transfer = self._open_transfer()
            for number in numbers:
                if isinstance(number, Tensor):
                    transfer.add(DeviceStream.of(number.device), number)
            transfer.add_action(action, numbers)
            if transfer.actions >= _MOST_ACTIONS:
                self.ship()

    def when_arrived(self, action: Callable[[NDArray[Any]], None], values: Tensor) -> None:
        """Call ``action`` with a new tensor's values: now if it is on the host, and else later."""
        if not self.holds(values):
            action(values.numpy())
            return
        with self._lock:
            self._open_transfer().add_array_action(_usable_stream(values), action, values)

    def ship(self) -> None:
        """Reduce what is queued and start the copy to the host, except during a graph's capture."""
        with self._lock:
            if self._transfer is None or self._captured or self._transfer.is_capturing():
                return
            try:
                self._reduce_queued()
            finally:
                transfer, self._transfer, self._groups = self._transfer, None, None
                with internals.unseen_by_modes():
                    transfer.send()

    def begin_capture(self) -> CapturedRows:
        """Have the kernel's launches go into the CUDA graph whose capture is about to begin.

        A capture fails if another thread waits for an event meanwhile, as the recorder's threads do
        (see ``capture_error_mode`` in ``torch/cuda/graphs.py``). So this waits for them first.
        """
        self._session.device_rows.catch_up()
        finish_copies()
        index = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        device = torch.device("cpu") if index is None else torch.device("cuda", index)
        with self._lock, internals.unseen_by_modes():
            stream = DeviceStream.of(device)
            if launcher := choice.launcher_for(stream):
                self._session.boundary.guard("a CUDA graph", launcher.load_usual)()
            self._captured = CapturedRows(device, self._has_kernel(stream))
            return self._captured

    def end_capture(self) -> None:
        self._captured = None

    def add_replay(
        self, captured: CapturedRows, renew: Callable[[DeviceRow], DeviceRow | None]
    ) -> None:
        """Add the rows of a graph's replay, as `CapturedRows.add_replay` does."""
        with self._lock, internals.unseen_by_modes():
            if self._transfer is not None and len(self._transfer.rows) >= _MOST_ROWS:
                self.ship()
            captured.add_replay(self._open_transfer(), renew)

    def _capture_of(self, stream: DeviceStream, tensor: Tensor) -> CapturedRows | None:
        """Return the capture that a tensor is part of, if any, or raise if it cannot be read."""
        if not stream.is_capturing():
            return None
        captured = self._captured
        if captured is None or not is_dense(tensor) or captured.jobs.launcher_for(stream) is None:
            raise UnreadableError(_IN_GRAPH)
        return captured

    def _has_kernel(self, stream: DeviceStream) -> bool:
        """Tell whether the kernel reads this stream's tensors, and warn if it has failed."""
        if choice.launcher_for(stream) is not None:
            return True
        if failure := choice.failure_on(stream.device):
            self._session.boundary.warn(
                "the kernel",
                f"layerscope does without its Triton kernel on {stream.device}, since {failure}. "
                "PyTorch's operations give the same statistics, at a higher cost.",
            )
        return False

    def _check_of(self, update: Series | None, values: Tensor) -> DeviceUpdateCheck | None:
        """Return a large weight's check, prepared for a new update, or None if it needs none."""
        is_float = values.is_floating_point() or values.is_complex()
        if update is None or values.numel() <= UPDATE_SAMPLE or not is_float:
            return None
        if update.name not in self._checks:
            journal, what = self._session.journal, f"update {update.name!r}"
            note = partial(journal.unobserved, self._session.step, what)
            self._checks[update.name] = DeviceUpdateCheck(note)
        self._checks[update.name].begin()
        return self._checks[update.name]

    def _sketch_late(self, stream: DeviceStream, weight: Tensor, baseline: DeviceBaseline) -> None:
        """Sketch a weight that is about to change, if only its gradient has shown the need."""
        if baseline.sketch is None and baseline.check and baseline.check.has_saved_runs:
            with self._lock, internals.unseen_by_modes():
                transfer = self._open_transfer()
                baseline.take_sketch(transfer, stream, elements.elements_of(weight)[0])
                transfer.jobs.launch()

    def _open_transfer(self) -> StepTransfer:
        if self._transfer is None:
            self._transfer = StepTransfer(
                self._session.device_rows, self._session.step, self.gradient_norms
            )
        return self._transfer

    def _open_groups(self) -> GroupQueue:
        self._groups = self._groups or GroupQueue(self._open_transfer())
        return self._groups

    def _new_row(
        self,
        stream: DeviceStream,
        step: int,
        series: Series,
        call: int,
        values: Tensor,
        captured: CapturedRows | None = None,
    ) -> DeviceRow:
        if self._transfer is not None and len(self._transfer.rows) >= _MOST_ROWS:
            self.ship()
        if stream.device.type != "cpu":
            self._session.notice_accelerator()
        row = DeviceRow(
            step, series, call, self._session.row_buffer.length, elements.format_of(values)
        )
        (captured or self._open_transfer()).rows.append(row)
        return row

    def _reduce_queued(self) -> None:
        with internals.unseen_by_modes():
            try:
                if self._captured is not None:
                    self._captured.jobs.launch()
                if self._transfer is not None:
                    self._transfer.jobs.launch()
            finally:
                if self._groups is not None:
                    self._groups.reduce()


def _usable_stream(tensor: Tensor) -> DeviceStream:
    """Return the tensor's current stream, or raise if that is capturing a CUDA graph."""
    stream = DeviceStream.of(tensor.device)
    if stream.is_capturing():
        raise UnreadableError(_IN_GRAPH)
    return stream
