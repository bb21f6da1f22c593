"""Reduces small tensors of one size together, where there is no kernel.

With PyTorch's operations, reducing a tensor takes about thirty launches, and copying it takes one.
So a small tensor is copied, and reduced later together with the others of its size.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.device_streams import DeviceStream
from layerscope._record.torch.device import elements, reductions
from layerscope._record.torch.device.elements import UnitLayout
from layerscope._record.torch.device.rows import DeviceRow
from layerscope._record.torch.device.transfer import StepTransfer

_MOST_COPIED_ELEMENTS = 1 << 20
_MOST_HELD_BYTES = 1 << 25


class _GroupKey(NamedTuple):
    """What tensors must have in common to be reduced together."""

    stream: DeviceStream
    dtype: torch.dtype
    size: int
    units: UnitLayout = UnitLayout()
    implied_zeros: int = 0
    is_change: bool = False


class _QueuedTensor(NamedTuple):
    """A flattened tensor that waits to be reduced with its group, and the row that it is for."""

    row: DeviceRow
    values: Tensor
    # For an update, the earlier sample that is subtracted from the values.
    before: Tensor


class GroupQueue:
    """The tensors of one transfer that wait to be reduced with others of their size."""

    def __init__(self, transfer: StepTransfer) -> None:
        self._transfer = transfer
        self._groups: dict[_GroupKey, list[_QueuedTensor]] = {}
        self._queued_bytes = 0

    def add(
        self,
        stream: DeviceStream,
        row: DeviceRow,
        values: Tensor,
        units: UnitLayout,
        zeros: int,
        is_still: bool,
    ) -> None:
        """Add a tensor, copied unless it ``is_still`` until `reduce`, or large and reduced now."""
        key = _GroupKey(stream, values.dtype, values.numel(), units, zeros)
        if is_still and values.is_contiguous():
            self._add(key, _QueuedTensor(row, values.view(-1), values), 0)
        elif key.size <= _MOST_COPIED_ELEMENTS:
            copy = values.clone(memory_format=torch.contiguous_format).view(-1)
            self._add(key, _QueuedTensor(row, copy, copy), copy.nbytes)
        else:
            self._reduce(key, [_QueuedTensor(row, values.reshape(-1), values)])

    def add_change(
        self, stream: DeviceStream, row: DeviceRow, before: Tensor, after: Tensor
    ) -> None:
        """Add the difference between two samples of a weight."""
        key = _GroupKey(stream, after.dtype, len(after), is_change=True)
        self._add(key, _QueuedTensor(row, after, before), 2 * after.nbytes)

    def reduce(self) -> None:
        """Reduce all groups."""
        # Empty the queue first, so that a failure leaves no tensor to be reduced after it changed.
        groups, self._groups, self._queued_bytes = self._groups, {}, 0
        while groups:
            self._reduce(*groups.popitem())

    def _add(self, key: _GroupKey, queued: _QueuedTensor, own_bytes: int) -> None:
        """Add a tensor to its group, and reduce once that is full or too much memory is held."""
        group = self._groups.setdefault(key, [])
        group.append(queued)
        self._queued_bytes += own_bytes
        if (len(group) + 1) * key.size > reductions.most_elements(queued.values):
            self._reduce(key, self._groups.pop(key))
        if self._queued_bytes > _MOST_HELD_BYTES:
            self.reduce()

    def _reduce(self, key: _GroupKey, group: list[_QueuedTensor]) -> None:
        transfer, stream = self._transfer, key.stream
        with internals.unseen_by_modes(), stream.timed(transfer.spans):
            rows = elements.stack([queued.values for queued in group])
            if key.is_change:
                rows = elements.widened(rows)
                rows = rows - elements.widened(elements.stack([queued.before for queued in group]))
            reduced = reductions.reduce_rows(stream, rows, key.units)
        transfer.add_reduced(stream, reduced, [queued.row for queued in group], key.implied_zeros)
