"""Collects a step's results on its devices, and brings them to the host in one copy per device."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from layerscope._frameworks.torch.device_streams import (
    DeviceStream,
    EventPair,
    copy_stream_after,
    seconds_in,
)
from layerscope._frameworks.torch.memory import dtype_name
from layerscope._record.device_rows import PendingDeviceRows
from layerscope._record.torch.device.kernel.choice import launcher_for
from layerscope._record.torch.device.kernel.queue import JobQueue
from layerscope._record.torch.device.reductions import DeviceReduction, packed_vectors
from layerscope._record.torch.device.rows import DeviceRow, Repeats
from layerscope._stats import layout as at
from layerscope._stats.packing import Packed
from layerscope._stats.row_buffer import RowBuffer, UnitHistory
from layerscope._stats.rows import Series

GradientNorms = dict[Series, tuple[int, float]]

_NO_HISTORY = UnitHistory()
_NAN_DIGITS = slice(at.PACKED_COUNTS + 4, at.PACKED_COUNTS + 6)


class StepTransfer:
    """The device tensors of one step, on their way to becoming rows on the host.

    It keeps the tensors until the copy has arrived, so that no stream can reuse their memory. The
    step and norm of each gradient's first row go into ``norms``.
    """

    def __init__(self, pending: PendingDeviceRows, step: int, norms: GradientNorms) -> None:
        self._norms = norms
        self.rows: list[DeviceRow] = []
        self.spans: list[EventPair] = []
        self.untimed_seconds = 0.0
        self.jobs, self.repeats = JobQueue(launcher_for, self.spans), Repeats()
        self._pending, self._step_rows = pending, pending.open(step)
        self._tensors: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
        self._streams: dict[torch.device, set[DeviceStream]] = defaultdict(set)
        self._reductions: list[tuple[DeviceReduction, Sequence[DeviceRow], int]] = []
        self._copies: list[tuple[torch.device, Tensor, Callable[[], None]]] = []
        self._arrived: dict[int, NDArray[Any]] = {}

    @property
    def actions(self) -> int:
        """The number of actions that wait for the copy."""
        return len(self._step_rows.actions)

    def is_capturing(self) -> bool:
        """Return whether any of the devices is capturing a CUDA graph."""
        devices = {*self._streams, *(block.stream.device for block in self.jobs.blocks)}
        return any(DeviceStream.of(device).is_capturing() for device in devices)

    def add(self, stream: DeviceStream, tensor: Tensor) -> None:
        """Include a contiguous tensor in the copy. Nothing may change it afterwards."""
        self._tensors[stream.device][id(tensor)] = tensor
        self._streams[stream.device].add(stream)

    def add_reduced(
        self, stream: DeviceStream, reduced: DeviceReduction, rows: Sequence[DeviceRow], zeros: int
    ) -> None:
        """Include a reduction for these rows. ``zeros`` counts a sparse tensor's implied zeros."""
        for part in reduced.parts:
            self.add(stream, part)
        self._reductions.append((reduced, rows, zeros))

    def add_action(self, action: Callable[..., None], numbers: Sequence[float | Tensor]) -> None:
        """Have ``action`` called with these numbers once they arrive. Also `add` their tensors."""
        self._step_rows.actions.append(partial(self._act, action, numbers))

    def add_array_action(
        self, stream: DeviceStream, action: Callable[[NDArray[Any]], None], tensor: Tensor
    ) -> None:
        """`add` a tensor, and have ``action`` called with its values once they arrive."""
        self.add(stream, tensor)
        self._step_rows.actions.append(lambda: action(self._arrived[id(tensor)]))

    def send(self) -> None:
        """Start one copy to the host for each device, and queue the step to be finished later."""
        try:
            for block in self.jobs.blocks:
                block.memory = block.memory[: block.used]
                self.add(block.stream, block.memory)
            for device, tensors in self._tensors.items():
                stream = copy_stream_after(device, self._streams[device])
                with stream.entered():
                    pieces = [tensor.reshape(-1).view(torch.uint8) for tensor in tensors.values()]
                    self._copies.append((device, *stream.download(torch.cat(pieces))))
        finally:
            # Also after a failure, since the host's own rows and the step's entry wait for this.
            self._pending.send(self._step_rows, self._make_rows)

    def _make_rows(self, buffer: RowBuffer) -> None:
        """Wait for the copies, and add the finished rows to a row buffer."""
        self._read_copies()
        if self.spans or self.untimed_seconds:
            seconds = seconds_in(self.spans) + self.untimed_seconds
            self._pending.charge(self._step_rows.step, seconds)
        for block in self.jobs.blocks:
            block.finish_rows(self._arrived[id(block.memory)])
        # These come second, since a better estimate of an update replaces the kernel's.
        for reduced, rows, zeros in self._reductions:
            parts = [self._arrived[id(part)] for part in reduced.parts]
            for row, vector in zip(rows, packed_vectors(reduced, parts, zeros), strict=True):
                row.vector, row.units = vector, sum(flags.shape[1] for flags in parts[2:])
        for row in self.rows:
            if row.same_as is not None:
                row.vector, row.units = row.same_as.vector, row.same_as.units
            if row.vector is None:
                continue
            packed = Packed(row.vector, row.dtype, (), row.units, row.stands_for)
            scale, history = self._number(row.scale), row.history or _NO_HISTORY
            numbers = [self._number(number) for number in row.numbers]
            with buffer.lock:
                finite = buffer.add_packed(row.step, row.series, row.call, packed, scale, history)
                if row.series.kind == "grad" and row.call == 0:
                    fields = buffer.latest()
                    spoilt = math.nan if fields[at.NANS] else math.inf
                    self._norms[row.series] = row.step, float(fields[at.NORM]) if finite else spoilt
                if row.is_estimate:
                    buffer.latest()[at.ESTIMATED] = 1
                if row.review is not None:
                    row.review(buffer.latest(), *numbers)
            finite = finite and not any(map(math.isnan, numbers))
            self._step_rows.places.append(row.place)
            if not finite and row.series.kind in ("grad", "update"):
                self._pending.has_nan = True
            listener = None if row.series.is_validation else self._pending.on_non_finite
            if not finite and listener:
                listener(row.step, row.series, bool(row.vector[_NAN_DIGITS].any()))

    def _read_copies(self) -> None:
        """Wait for each copy, and split its bytes into one array for each tensor."""
        for device, host, wait in self._copies:
            wait()
            memory, start = host.numpy(), 0
            for key, tensor in self._tensors[device].items():
                piece, start = memory[start : start + tensor.nbytes], start + tensor.nbytes
                self._arrived[key] = piece.view(dtype_name(tensor)).reshape(tensor.shape)

    def _act(self, action: Callable[..., None], numbers: Sequence[float | Tensor]) -> None:
        action(*map(self._number, numbers))

    def _number(self, value: float | Tensor) -> float:
        return float(self._arrived[id(value)].item()) if isinstance(value, Tensor) else value
