"""Turns the tensors that PyTorch's hooks see into rows, by the quickest way that each allows.

A contiguous CPU tensor takes the fast path: its address goes straight to the statistics kernel. A
tensor on an accelerator is summarised there. Any other is first copied into a plain block.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from layerscope._frameworks.torch import internals, memory
from layerscope._frameworks.torch.arrays import as_dense, host_array, to_array
from layerscope._frameworks.torch.device_streams import DeviceStream
from layerscope._frameworks.torch.partitions.fragments import span_of
from layerscope._frameworks.torch.quantised import quantised, real_form, real_values
from layerscope._frameworks.torch.raw_writes import RawWriteSearch
from layerscope._frameworks.torch.rng_autocast import random_state_kept
from layerscope._frameworks.torch.sharding import local_values
from layerscope._frameworks.torch.structure import Structure
from layerscope._record.metrics import as_number
from layerscope._record.plan import StepPlan
from layerscope._record.series import REUSE_TRIES, TensorSeries
from layerscope._record.session import Session
from layerscope._record.sink import TensorSink
from layerscope._record.snapshots import DeviceCopy
from layerscope._record.torch.device.summariser import DeviceSummariser, Scale
from layerscope._stats.rows import Series
from layerscope._stats.strides import is_inflated
from layerscope._stats.threads import threads_of

# Below this many elements, reading a tensor twice is cheaper than looking for a repeat.
_WORTH_REMEMBERING = 1 << 16

# The row that was added last, to recognise a repeat: what it was made from, its number, its series,
# its tensor with that one's version, and whether it was finite. A named tuple would cost a call.
_LatestRow = tuple[object, int, TensorSeries, weakref.ref[Tensor], int, bool]


class Observer(TensorSink):
    """The `TensorSink` of PyTorch. Hooks give their tensors to `observe`."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._buffer = session.row_buffer
        self._threads = threads_of(internals.NATIVE_LIBRARY)
        self._latest: _LatestRow | None = None
        self._raw_writes = RawWriteSearch()
        self.device = DeviceSummariser(session)
        # Picks the tensors for the fast path. It is replaced where none may take that path.
        self.locate_plain = _locate_none if self.device.forced else memory.locate_plain

    def locate_each(self, tensors: Sequence[Any]) -> Sequence[tuple[int, int, int] | None]:
        """Return the address, dtype code and count of each plain tensor, and None for any other."""
        if self.locate_plain is not _locate_none and (places := memory.locate_all_plain(tensors)):
            return places
        return [(plain := self.locate_plain(tensor)) and plain[:3] for tensor in tensors]

    def inverse(self, loss_scale: float | Tensor) -> Scale:
        """Return the factor that undoes a loss scale, or 1 if the scale has fallen to zero."""
        if not (isinstance(loss_scale, Tensor) and self.device.holds(loss_scale)):
            return 1 / number if (number := as_number(loss_scale)) > 0 else 1.0
        # The kernel needs the scale as a number, so from now on no tensor takes the fast path.
        self.locate_plain = _locate_none
        scale = self.device.copy_number(loss_scale, is_scale=True)
        return torch.where(scale > 0, scale, 1).reciprocal()

    def follow_thread_count(self) -> None:
        """Have the kernel use PyTorch's threads, as many as PyTorch is set to use now."""
        self._buffer.use_threads(self._threads, torch.get_num_threads())

    def check_for_raw_writes(self, structure: Structure) -> None:
        """Read every tensor anew from now on, if the models may change one without a trace."""
        modules = (layer.module for layer in structure.layers.values())
        if self.device.trusts_versions and self._raw_writes.finds_any(modules):
            self.device.trusts_versions = False

    def to_array(self, tensor: Tensor) -> NDArray[Any] | DeviceCopy:
        """Return a tensor's values for a snapshot: an array, or a copy to come from its device."""
        if not self.device.holds(tensor):
            return to_array(tensor)
        dense = as_dense(tensor)
        if DeviceStream.of(dense.device).is_capturing():
            raise memory.UnreadableError("it is part of a CUDA graph")
        return DeviceCopy(dense.nbytes, partial(_start_download, dense))

    def validation_series(
        self, kind: str, name: str, layer: str, unit_axis: int | None
    ) -> TensorSeries:
        """Return a new series for a tensor's rows in validation, labelled as in training."""
        target = self.new_series(kind, name, layer, unit_axis)
        part = target.series.part, target.series.parts
        target.series = self.session.series(kind, name, layer, *part, is_validation=True)
        return target

    def is_placed(self, target: TensorSeries) -> bool:
        """Tell whether it is known which part of a series' tensor this process holds."""
        return True

    def announce_tensor(self, step: int, target: TensorSeries, tensor: Tensor) -> None:
        """Tell the run a tensor's dtype, and its shape if it has a single one."""
        if tensor.is_nested or torch.nn.parameter.is_lazy(tensor):
            self.announce(step, target, None, memory.dtype_name(tensor))
        else:
            shape, dtype = real_form(tensor)
            whole = span.shape if (span := span_of(tensor)) else shape
            self.announce(step, target, list(whole), memory.dtype_name(dtype))

    def observe(
        self, plan: StepPlan, target: TensorSeries, call: int, tensor: Tensor, scale: Any = 1.0
    ) -> bool:
        """Record ``tensor`` times ``scale``. Return False if it is known not to be finite.

        The caller has checked that the plan wants it. This runs for every tensor of every recorded
        step, so the fast path calls nothing but `locate_plain` and the row buffer.
        """
        series = target.series
        try:
            if plan.taps and not self.run_taps(plan, target, call, tensor, scale):
                return True
            plain = self.locate_plain(tensor)
            if plain is None:
                return self._observe_general(plan, target, call, tensor, scale)
        except memory.UnreadableError as error:
            self.cannot_observe(plan, target, str(error))
            return True

        address, code, count, shape = plain
        axis = target.unit_axis
        if axis is None or len(shape) < 2:
            return self._buffer.add(plan.step, series, call, address, code, count, scale)
        stride = 1 if axis == -1 else prod(shape[2:])
        history, units = target.histories[call], shape[axis]
        buffer, step, latest = self._buffer, plan.step, self._latest
        if count < _WORTH_REMEMBERING or not (target.reuse_tries or latest):
            return buffer.add(
                step, series, call, address, code, count, scale, history, units, stride
            )

        # A child's output is often its parent's too, and then has the same gradient. Only the very
        # next row is a repeat: over longer spans, memory may change unknown to PyTorch.
        key = address, code, count, scale, units, stride, series.kind, series.is_validation
        row, self._latest = buffer.length, None
        if (
            latest
            and latest[0] == key
            and latest[1] == row - 1
            and self._repeat(step, series, call, latest)
        ):
            finite = latest[-1]
        else:
            finite = buffer.add(
                step, series, call, address, code, count, scale, history, units, stride
            )
        if target.reuse_tries and buffer.length == row + 1 and not tensor.is_inference():
            target.reuse_tries -= 1
            self._latest = key, row, target, weakref.ref(tensor), internals.version(tensor), finite
        return finite

    @contextmanager
    def _unscaled(self, tensor: Tensor, scale: Scale) -> Iterator[Tensor]:
        """Yield the detached tensor that the taps get, where they cannot disturb the training."""
        tensor = real_values(tensor)
        memory.check_readable(local_values(tensor))
        with (
            torch.no_grad(),
            torch.autocast(tensor.device.type, enabled=False),
            # A metric that samples must not shift the training's dropout masks.
            random_state_kept(),
        ):
            value = tensor.detach()
            if isinstance(scale, Tensor):
                scale = scale.to(value.device)
            if isinstance(scale, Tensor) or scale != 1:
                # In half precision, unscaling would round small gradients to zero.
                value = value.to(torch.promote_types(value.dtype, torch.float32)) * scale
            yield value

    def _observe_general(
        self, plan: StepPlan, target: TensorSeries, call: int, tensor: Tensor, scale: Any
    ) -> bool:
        """Add the row of a tensor that is on a device, quantised, sparse or not contiguous."""
        if type(tensor) not in memory.PLAIN and (found := quantised(tensor)):
            self.device.check_not_captured(tensor)
            with self.device.unbatched():
                return self._observe_general(plan, target, call, found.values(), scale)
        if self.device.holds(tensor) or isinstance(scale, Tensor):
            axis = target.unit_axis
            history = None if axis is None else target.histories[call]
            self.device.observe(plan.step, target.series, call, tensor, scale, axis, history)
            return True
        if memory.is_dense(tensor) and is_inflated(tensor.shape, tensor.stride()):
            with internals.unseen_by_modes():
                view = to_array(tensor)
            return self.add_array(plan.step, target, call, view, scale)
        dense, address, code, count = memory.locate(tensor)
        history, units, stride, implied = None, 0, 0, 0
        if memory.is_sparse(tensor):
            implied = tensor.numel() - count
        elif target.unit_axis is not None and dense.ndim > 1:
            history, units = target.histories[call], dense.size(target.unit_axis)
            stride = dense.stride(target.unit_axis) if units > 1 else 1
        elements = address, code, count, scale, history, units, stride, implied
        return self._buffer.add(plan.step, target.series, call, *elements)

    def _repeat(self, step: int, series: Series, call: int, latest: _LatestRow) -> bool:
        """Copy the latest row if its tensor is alive and unchanged, and tell whether it was."""
        if not self.device.trusts_versions:
            return False
        _, row, target, reference, version, _ = latest
        if (earlier := reference()) is None or internals.version(earlier) != version:
            return False
        target.reuse_tries = REUSE_TRIES
        return self._buffer.repeat(step, series, call, row)


def _start_download(tensor: Tensor) -> Callable[[], NDArray[Any]]:
    """Start a copy to pinned memory. Return a function that waits for it and gives the array."""
    host, wait = DeviceStream.of(tensor.device).download_aside(tensor)

    def arrived() -> NDArray[Any]:
        wait()
        return host_array(host)

    return arrived


def _locate_none(tensor: Tensor) -> tuple[int, int, int, torch.Size] | None:
    return None
