"""Notices gradients that are left over from an earlier update, for lack of ``zero_grad``."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.sharding import local_values
from layerscope._record.session import Session
from layerscope._record.torch.parameters import ParameterProbe


class StaleGradientCheck:
    """Detects a missing ``zero_grad``, and writes the scalar ``stale_gradient``.

    It hooks two small parameters, one near each end of the model, and looks whether ``.grad`` still
    holds an old gradient when a new one arrives.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._on_arrival = session.boundary.guard_weakly("gradients", self._note_arrival)
        self._handles: list[RemovableHandle] = []
        self._candidates: list[ParameterProbe] = []
        # For each probed parameter that got a gradient since the optimizer's last step, by id:
        # whether `.grad` was non-zero each time that a new gradient arrived.
        self._found_old: dict[int, bool | Tensor] = {}

    def write_result(self, parameters: list[ParameterProbe]) -> None:
        """Write whether old gradients were kept, if known. Call it as the optimizer steps."""
        found, self._found_old = self._found_old, {}
        if parameters is not self._candidates:
            self._choose(parameters)
        if found:
            write = partial(
                self._session.journal.scalar, self._session.steps.number, "stale_gradient"
            )
            self._session.device_rows.when_known(
                lambda *old: write(float(any(old))), *found.values()
            )

    def detach(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _choose(self, parameters: list[ParameterProbe]) -> None:
        """Move the hooks to the smallest of the first and of the last eight trained parameters."""
        self.detach()
        self._candidates = parameters
        trained = [p.parameter for p in parameters if p.parameter.requires_grad]
        trained = [p for p in trained if p.grad is not None and local_values(p).numel()]
        for end in (trained[:8], trained[:-9:-1]) if trained else ():
            # Not a scalar where there is a choice, since one number is too easily zero.
            chosen = min(end, key=lambda parameter: (parameter.numel() < 2, parameter.numel()))
            # The garbage collector cannot see a parameter's hooks, so they must hold it weakly.
            hook = partial(self._on_arrival, weakref.ref(chosen))
            self._handles.append(chosen.register_hook(hook))

    def _note_arrival(self, reference: Callable[[], Any], _: Tensor) -> None:
        """Note whether ``.grad`` is non-zero, just before a new gradient is added to it."""
        parameter = reference()
        earlier, held = self._found_old.get(id(parameter), True), parameter.grad
        if earlier is False or held is None:
            self._found_old[id(parameter)] = False
            return
        held = local_values(held)
        found = (internals.sparse_parts(held)[1] if held.is_sparse else held).any()
        is_late = self._session.device_rows.holds(found)
        self._found_old[id(parameter)] = found & earlier if is_late else bool(found)
