"""Notices gradients that were not cleared between two steps of an optimizer."""

from functools import partial

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from layerscope._frameworks.torch.parameters import ParameterProbe
from layerscope._record.session import Session


class ClearingCheck:
    """Watches two small parameters, one near each end, as gradients arrive for them."""

    def __init__(self, session: Session) -> None:
        self._on_arrival = session.boundary.guard("gradients", self._note_arrival)
        self._handles: list[RemovableHandle] = []
        self._candidates: list[ParameterProbe] = []
        # By parameter, for those that got a gradient since the optimizer's last step.
        self._found_clear: dict[int, bool] = {}

    def take_verdict(self, parameters: list[ParameterProbe]) -> bool | None:
        """Call as the optimizer steps. Return whether old gradients were kept; None if unknown."""
        found, self._found_clear = self._found_clear, {}
        if parameters is not self._candidates:
            self._choose(parameters)
        return not all(found.values()) if found else None

    def detach(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _choose(self, parameters: list[ParameterProbe]) -> None:
        self.detach()
        self._candidates = parameters
        trained = [p.parameter for p in parameters if p.parameter.requires_grad]
        trained = [parameter for parameter in trained if parameter.grad is not None]
        for end in (trained[:8], trained[:-9:-1]) if trained else ():
            # Not a scalar where there is a choice, since one number is too easily zero.
            chosen = min(end, key=lambda parameter: (parameter.numel() < 2, parameter.numel()))
            self._handles.append(chosen.register_hook(partial(self._on_arrival, chosen)))

    def _note_arrival(self, parameter: Tensor, _: Tensor) -> None:
        """This runs before the new gradient is added to what the parameter holds."""
        if not self._found_clear.get(id(parameter)):
            held = parameter.grad
            if held is not None and held.is_sparse:
                held = held.coalesce().values()
            self._found_clear[id(parameter)] = held is None or not held.any()
