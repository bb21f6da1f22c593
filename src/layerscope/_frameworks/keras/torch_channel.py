"""The channel of the torch backend, where a step runs eagerly and every tensor is at hand."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from layerscope._frameworks.torch.arrays import to_array
from layerscope._record.metrics import as_number
from layerscope._record.receiver import Port, Receiver


class TorchChannel:
    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver
        guard = receiver.session.boundary.guard
        self._take = guard("a tensor", self._take_tensor)
        self._act = guard("a step", _act)
        self._remember = guard("updates", partial(self._show_weights, receiver.remember))
        self._take_changes = guard("updates", partial(self._show_weights, receiver.take_change))

    def send(self, ports: Sequence[Port], tensors: Sequence[Any], unscale: Any = None) -> None:
        for port, tensor in zip(ports, tensors, strict=True):
            if self._receiver.wants(port):
                self._take(port, unscale, tensor)

    def intercept(self, port: Port, tensor: Any, unscale: Any = None) -> Any:
        # A hook on a leaf would outlive the step. Reading grad_fn also refreshes a stale view.
        if tensor.grad_fn is not None and self._receiver.wants(port):
            tensor.register_hook(partial(self._take, port, unscale))
        return tensor

    def send_updates(
        self, ports: Sequence[Port], weights: Sequence[Any], change: Callable[[], Sequence[Any]]
    ) -> None:
        self._remember(ports, weights)
        self._take_changes(ports, change())

    def signal(self, action: Callable[..., None], *scalars: Any) -> None:
        self._act(action, scalars)

    def catch_up(self) -> None:
        """Nothing is ever behind."""

    def _take_tensor(self, port: Port, unscale: Any, tensor: Tensor | None) -> None:
        if tensor is not None:
            self._receiver.take(port, to_array(tensor), as_number(unscale or 1.0))

    def _show_weights(
        self, show: Callable[[Port, Any], Any], ports: Sequence[Port], weights: Sequence[Tensor]
    ) -> None:
        for port, weight in zip(ports, weights, strict=True):
            if self._receiver.wants(port):
                show(port, to_array(weight))


def _act(action: Callable[..., None], scalars: Sequence[Any]) -> None:
    action(*[value.item() if torch.is_tensor(value) else value for value in scalars])
