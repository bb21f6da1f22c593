"""Measures the direction of an update against its gradient, and of a gradient against the last."""

import torch
from torch import Tensor

from layerscope._record.session import Session
from layerscope._record.torch.optimizers import OptimizerProbe
from layerscope._record.torch.wiring.batches import is_plain


class Directions:
    """Writes the cosines of one small parameter's update and gradient, and of two gradients."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._chosen: tuple[object, Tensor | None] = None, None
        self._gradient: Tensor | None = None
        self._before: Tensor | None = None
        self._step = -2

    def before_update(self, probe: OptimizerProbe) -> None:
        if self._chosen[0] is not probe.parameters:
            trained = [p.parameter for p in probe.parameters if p.parameter.grad is not None]
            small = [p for p in trained[-8:] if is_plain(p) and 8 <= p.numel() <= 1 << 14]
            self._chosen = probe.parameters, small[-1] if small else None
            self._gradient = None
        parameter, step = self._chosen[1], self._session.steps.number
        if parameter is None or parameter.grad is None or not is_plain(parameter.grad):
            return
        gradient = parameter.grad.detach().flatten().to(torch.float32, copy=True)
        if self._gradient is not None and self._step == step - 1:
            self._write("gradient_cosine", gradient, self._gradient)
        self._gradient, self._before, self._step = gradient, parameter.detach().clone(), step

    def after_update(self) -> None:
        before, self._before, parameter = self._before, None, self._chosen[1]
        if before is not None and parameter is not None and self._gradient is not None:
            update = (parameter.detach() - before).flatten().float()
            self._write("update_cosine", update, self._gradient)

    def _write(self, name: str, first: Tensor, second: Tensor) -> None:
        self._session.scalar(name, torch.cosine_similarity(first, second, 0, 1e-30))
