"""The `Channel` for Keras on PyTorch, where a step runs eagerly and no transport is needed."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from layerscope._frameworks.torch.arrays import to_array
from layerscope._frameworks.torch.memory import dtype_name
from layerscope._record.receiver import DeviceTensor, Receiver
from layerscope._record.series import TensorSeries
from layerscope._record.session import Session
from layerscope._record.torch.device.baselines import DeviceBaseline
from layerscope._record.torch.device.summariser import DeviceSummariser
from layerscope._record.torch.incidents.finiteness import float_values
from layerscope._stats.layout import UPDATE_SAMPLE
from layerscope._stats.row_buffer import UnitHistory


class TorchChannel:
    """Hands each tensor straight to the `Receiver`, or has its accelerator summarise it.

    `Channel` describes the public methods.
    """

    def __init__(self, session: Session, receiver: Receiver) -> None:
        self._receiver = receiver
        self._device = DeviceSummariser(session)
        # Several threads may send, since until the first update it is not known which one trains.
        self._lock = threading.RLock()
        self._baselines: dict[TensorSeries, DeviceBaseline] = {}
        # The summaries that have not been read, each with its action.
        self._summaries: list[tuple[Callable[..., None], Tensor]] = []
        # The glances that have not been read either.
        self._glances: list[tuple[TensorSeries, tuple[Tensor, Tensor]]] = []
        guard = session.boundary.guard
        self._on_gradient = session.boundary.guard_weakly("a tensor", self._take_gradient)
        self._take = guard("a tensor", self._take_tensor)
        self._act = guard("a step", self._call)
        self._remember = guard("updates", self._remember_weights)
        self._take_changes = guard("updates", self._take_updates)

    def send(self, targets: Sequence[TensorSeries], tensors: Sequence[Any]) -> None:
        for target, tensor in zip(targets, tensors, strict=True):
            if self._receiver.wants(target):
                self._take(target, tensor)

    def intercept(self, target: TensorSeries, tensor: Any) -> Any:
        # A hook on a leaf would outlive the step. Reading grad_fn also refreshes a stale view.
        if tensor.grad_fn is not None and self._receiver.awaits(target):
            tensor.register_hook(partial(self._on_gradient, target))
        return tensor

    def send_updates(
        self,
        targets: Sequence[TensorSeries],
        weights: Sequence[Any],
        gradients: Sequence[Any],
        change: Callable[[], Sequence[Any]],
    ) -> None:
        self._remember(targets, weights, gradients)
        self._take_changes(targets, change())

    def signal(self, action: Callable[..., None], *scalars: Any) -> None:
        self._act(action, scalars)

    def show(self, action: Callable[..., None], *tensors: Any) -> None:
        with self._lock:
            action(*[to_array(each) if torch.is_tensor(each) else each for each in tensors])

    def summarise(
        self,
        action: Callable[..., None],
        compute: Callable[..., Any],
        *tensors: Any,
        is_light: bool = False,
    ) -> None:
        # It is read with the next signal, which has to wait for the device anyway.
        plan = self._receiver.session.plan
        if plan.recorded or (is_light and plan.light):
            with self._lock, torch.no_grad():
                take = self._receiver.boundary.guard("signals", action)
                self._summaries.append((take, compute(*tensors)))

    def catch_up(self) -> None:
        """Do nothing, since all that a step sends has been handled by its last signal."""

    def _call(self, action: Callable[..., None], scalars: Sequence[Any]) -> None:
        with self._lock:
            self._read_glances()
            summaries, self._summaries = self._summaries, []
            for take, summary in summaries:
                take(to_array(summary))
            action(*[value.item() if torch.is_tensor(value) else value for value in scalars])

    def _take_gradient(self, target: TensorSeries, gradient: Tensor | None) -> None:
        if self._receiver.note_backward(target) and self._receiver.wants(target):
            self._take_tensor(target, gradient)

    def _take_tensor(self, target: TensorSeries, tensor: Tensor | None) -> None:
        if tensor is None:
            return
        receiver = self._receiver
        needs_more = receiver.needs_more_than_glance(target)
        is_glanced = receiver.glances.wants(receiver.session.plan, target)
        if is_glanced and (not needs_more or self._stays_on_device(target, tensor)):
            self._glance(target, tensor)
        if not needs_more:
            return

        def summarise(step: int, call: int, scale: float, seen: UnitHistory) -> None:
            axis = target.unit_axis if tensor.is_floating_point() else None
            self._device.observe(step, target.series, call, tensor, scale, axis, seen)

        value = (
            _device_tensor(tensor, summarise)
            if self._stays_on_device(target, tensor)
            else to_array(tensor)
        )
        with self._lock:
            self._receiver.take(target, value)

    def _glance(self, target: TensorSeries, tensor: Tensor) -> None:
        """Start a tensor's glance on its device. It is read with the next signal."""
        values = float_values(tensor.coalesce() if tensor.is_sparse else tensor)
        if values is None or not values.numel():
            return
        with self._lock, torch.no_grad():
            if target.series.kind == "grad":
                wide = torch.promote_types(values.dtype, torch.float32)
                norm = torch.linalg.vector_norm(values, dtype=wide)
                self._glances.append((target, (norm, norm)))
            else:
                self._glances.append((target, torch.aminmax(values)))

    def _read_glances(self) -> None:
        if self._glances:
            (targets, pairs), self._glances = zip(*self._glances, strict=True), []
            device = pairs[0][0].device
            numbers = torch.stack([number.to(device) for pair in pairs for number in pair])
            self._receiver.take_glances(targets, numbers.view(-1, 2).cpu())

    def _stays_on_device(self, target: TensorSeries, tensor: Tensor) -> bool:
        """Tell whether a tensor is summarised on its device. A tap needs all of it on the host."""
        is_tapped = target.series.kind in self._receiver.session.plan.taps
        return self._device.holds(tensor) and not is_tapped

    def _remember_weights(
        self, targets: Sequence[TensorSeries], weights: Sequence[Tensor], gradients: Sequence[Any]
    ) -> None:
        self._baselines.clear()
        for target, weight, gradient in zip(targets, weights, gradients, strict=True):
            if not self._receiver.wants(target):
                continue
            is_large = weight.numel() > UPDATE_SAMPLE
            guides = is_large and torch.is_tensor(gradient) and not gradient.is_sparse
            if self._stays_on_device(target, weight):
                baseline = self._baselines[target] = self._device.remember(weight, target.series)
                if guides:
                    self._device.see_gradient(weight, baseline, gradient)
            else:
                guide = to_array(gradient) if guides else None
                self._receiver.remember(target, to_array(weight), guide)

    def _take_updates(self, targets: Sequence[TensorSeries], weights: Sequence[Tensor]) -> None:
        for target, weight in zip(targets, weights, strict=True):
            if target in self._baselines:
                summarise = partial(self._summarise_update, target, weight)
                self._receiver.take(target, _device_tensor(weight, summarise))
            elif self._receiver.wants(target) and not self._stays_on_device(target, weight):
                self._receiver.take_change(target, to_array(weight))

    def _summarise_update(
        self, target: TensorSeries, weight: Tensor, step: int, call: int, *_: Any
    ) -> None:
        self._device.observe_update(step, target.series, call, weight, self._baselines.pop(target))


def _device_tensor(tensor: Tensor, summarise: Callable[..., None]) -> DeviceTensor:
    return DeviceTensor(dtype_name(tensor), tuple(tensor.shape), summarise)
