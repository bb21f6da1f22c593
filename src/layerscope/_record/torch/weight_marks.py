"""A small copy of some weights, which later tells whether anything has moved them."""

from collections.abc import Iterable
from contextlib import suppress

import torch
from torch import Tensor

from layerscope._frameworks.torch import internals, memory
from layerscope._frameworks.torch.sharding import local_values
from layerscope._record.torch.parameters import ParameterProbe

_AT_EACH_END = 4
_ELEMENTS = 256


class WeightMarks:
    """The first elements of the first and the last few trained weights.

    A tensor's version would not do, since a change through ``.data`` leaves it as it is.
    """

    def __init__(self, probes: Iterable[ParameterProbe]) -> None:
        trained = [probe.parameter for probe in probes if probe.parameter.requires_grad]
        self._weights = trained[:_AT_EACH_END] + trained[_AT_EACH_END:][-_AT_EACH_END:]
        self._marks = self._read()

    def have_moved(self) -> bool:
        """Tell whether any of the elements has changed. On an accelerator, this waits for it."""
        with internals.unseen_by_modes():
            return not all(map(torch.equal, self._read(), self._marks))

    def have_no_gradients(self) -> bool:
        return all(weight.grad is None for weight in self._weights)

    def _read(self) -> list[Tensor]:
        marks = []
        for part in filter(memory.is_dense, map(local_values, self._weights)):
            with suppress(memory.UnreadableError), internals.unseen_by_modes():
                memory.check_readable(part)
                marks.append(part.detach().flatten()[:_ELEMENTS].clone())
        return marks
