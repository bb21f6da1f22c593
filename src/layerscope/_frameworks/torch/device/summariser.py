"""Summarises tensors on their own device, without ever waiting for it."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerscope._frameworks.devices import is_forced
from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.device import elements, moments
from layerscope._frameworks.torch.device.elements import Units
from layerscope._frameworks.torch.device.lanes import Lane, widest_real
from layerscope._frameworks.torch.device.outbox import Outbox, Row
from layerscope._frameworks.torch.memory import UnreadableError, is_sparse
from layerscope._record.metrics import as_number
from layerscope._record.session import Session
from layerscope._summary.layout import UPDATE_SAMPLE
from layerscope._summary.packing import update_positions
from layerscope._summary.rows import Series
from layerscope._summary.sheet import UnitHistory

# What undoes a loss scale: a number, or one on a device that nothing will change.
Scale = float | Tensor

# Reducing a tensor takes about 35 launches. So a small one is copied, which takes one, and is
# reduced later together with the others of its size.
_MOST_COPIED_ELEMENTS = 1 << 20
_MOST_HELD_BYTES = 1 << 25
# A step with more rows than this takes several copies.
_MOST_ROWS = 4096


@dataclass(slots=True)
class DeviceBaseline:
    """The remembered sample of one weight, against which its update is measured."""

    sample: Tensor
    count: int


class _Form(NamedTuple):
    """What tensors must share to be reduced together."""

    lane: Lane
    dtype: torch.dtype
    size: int
    units: Units = Units()
    implied_zeros: int = 0
    is_change: bool = False


class _Held(NamedTuple):
    row: Row
    values: Tensor
    # Of an update, what is subtracted from the values.
    before: Tensor


class DevicePath:
    """May be called from any thread, as autograd has one for each device."""

    def __init__(self, session: Session) -> None:
        self.forced = is_forced()
        self._session = session
        self._lock = threading.RLock()
        self._outbox: Outbox | None = None
        self._groups: dict[_Form, list[_Held]] = {}
        self._held_bytes = 0
        self._in_batch = False
        session.late.courier = self

    def holds(self, value: object) -> bool:
        if not isinstance(value, Tensor):
            return False
        return self.forced if value.is_cpu else not value.is_meta

    @contextmanager
    def batch(self) -> Iterator[None]:
        """Within this, tensors stay as they are, and so need no copy."""
        with self._lock:
            self._in_batch = True
            try:
                yield
            finally:
                self._in_batch = False
                self._settle()

    def observe(
        self,
        step: int,
        series: Series,
        call: int,
        tensor: Tensor,
        scale: Scale = 1.0,
        unit_axis: int | None = None,
        history: UnitHistory | None = None,
    ) -> None:
        with self._lock, internals.unseen_by_modes():
            lane = _usable_lane(tensor)
            values, units = elements.elements_of(tensor, unit_axis)
            zeros = tensor.numel() - values.numel() if is_sparse(tensor) else 0
            if zeros and not values.numel():
                values, zeros = values.new_zeros(1), zeros - 1
            row = self._new_row(lane, step, series, call, values)
            row.scale, row.history = scale, history
            outbox, count = self._open(), values.numel()
            if isinstance(scale, Tensor):
                outbox.add(Lane.of(scale.device), scale)
            if not count:
                row.leave_empty()
            elif count > moments.most_elements(values):
                with lane.timed(outbox.spans):
                    reduced = moments.reduce_in_chunks(lane, values, units)
                outbox.add_reduced(lane, reduced, [row], zeros)
            else:
                self._queue(_Form(lane, values.dtype, count, units, zeros), row, values, tensor)

    def remember(self, weight: Tensor) -> DeviceBaseline:
        """Sample a dense weight before it changes."""
        with internals.unseen_by_modes():
            lane, (values, _) = _usable_lane(weight), elements.elements_of(weight)
            places = elements.positions(lane, update_positions, values.numel())
            return DeviceBaseline(elements.take(values, places), values.numel())

    def observe_update(
        self, step: int, series: Series, call: int, weight: Tensor, baseline: DeviceBaseline
    ) -> None:
        """Add the row for a weight's change since its baseline, which moves up to date."""
        before, after = baseline.sample, self.remember(weight).sample
        was = before.device, before.dtype, baseline.count
        if was != (after.device, after.dtype, weight.numel()):
            return
        baseline.sample, lane = after, Lane.of(after.device)
        with self._lock:
            row = self._new_row(lane, step, series, call, after)
            if not baseline.count:
                row.leave_empty()
                return
            row.stands_for = baseline.count if baseline.count > UPDATE_SAMPLE else 0
            form = _Form(lane, after.dtype, len(after), is_change=True)
            self._hold(form, _Held(row, after, before), 2 * after.nbytes)

    def add_number(self, step: int, series: Series, call: int, value: Tensor) -> None:
        self.observe(step, series, call, self.copy_number(value))

    def copy_number(self, value: Tensor) -> Tensor:
        """Return a tensor's one number as it is now, still on the device."""
        if value.numel() != 1 or value.is_complex():
            raise TypeError(f"a {value.dtype} tensor of {value.numel()} elements is not a number")
        _usable_lane(value)
        value = value.detach()
        if internals.has_own_dispatch(value):  # Only it knows what its value is.
            return torch.tensor(as_number(value), dtype=torch.float64, device="cpu")
        with internals.unseen_by_modes():
            return value.reshape(()).to(widest_real(value.device), copy=True)

    def defer(self, action: Callable[..., None], values: Sequence[Any]) -> None:
        numbers = [self.copy_number(v) if self.holds(v) else as_number(v) for v in values]
        with self._lock:
            outbox = self._open()
            for number in numbers:
                if isinstance(number, Tensor):
                    outbox.add(Lane.of(number.device), number)
            outbox.add_action(action, numbers)

    def ship(self) -> None:
        with self._lock:
            if self._outbox is None or self._outbox.is_capturing():
                return
            try:
                self._settle()
            finally:
                outbox, self._outbox = self._outbox, None
                with internals.unseen_by_modes():
                    outbox.send()

    def _open(self) -> Outbox:
        if self._outbox is None:
            self._outbox = Outbox(self._session.late, self._session.step)
        return self._outbox

    def _new_row(self, lane: Lane, step: int, series: Series, call: int, values: Tensor) -> Row:
        if self._outbox is not None and len(self._outbox.rows) >= _MOST_ROWS:
            self.ship()
        if lane.device.type != "cpu":
            self._session.notice_accelerator()
        row = Row(step, series, call, self._session.sheet.length, elements.format_of(values))
        self._open().rows.append(row)
        return row

    def _queue(self, form: _Form, row: Row, values: Tensor, tensor: Tensor) -> None:
        if self._in_batch and values.is_contiguous() and tensor.layout is torch.strided:
            self._hold(form, _Held(row, values.view(-1), values), 0)
        elif form.size <= _MOST_COPIED_ELEMENTS:
            copy = values.clone(memory_format=torch.contiguous_format).view(-1)
            self._hold(form, _Held(row, copy, copy), copy.nbytes)
        else:
            self._reduce(form, [_Held(row, values.reshape(-1), values)])

    def _hold(self, form: _Form, held: _Held, own_bytes: int) -> None:
        group = self._groups.setdefault(form, [])
        group.append(held)
        self._held_bytes += own_bytes
        if (len(group) + 1) * form.size > moments.most_elements(held.values):
            self._reduce(form, self._groups.pop(form))
        if self._held_bytes > _MOST_HELD_BYTES:
            self._settle()

    def _settle(self) -> None:
        # Emptied first: after a failure, nothing may be reduced once it could have changed.
        groups, self._groups, self._held_bytes = self._groups, {}, 0
        while groups:
            self._reduce(*groups.popitem())

    def _reduce(self, form: _Form, group: list[_Held]) -> None:
        outbox, lane = self._open(), form.lane
        with internals.unseen_by_modes(), lane.timed(outbox.spans):
            rows = elements.stack([held.values for held in group])
            if form.is_change:
                rows = elements.widened(rows)
                rows = rows - elements.widened(elements.stack([held.before for held in group]))
            reduced = moments.reduce_rows(lane, rows, form.units)
        outbox.add_reduced(lane, reduced, [held.row for held in group], form.implied_zeros)


def _usable_lane(tensor: Tensor) -> Lane:
    lane = Lane.of(tensor.device)
    if lane.is_capturing():
        raise UnreadableError("it is part of a CUDA graph")
    return lane
