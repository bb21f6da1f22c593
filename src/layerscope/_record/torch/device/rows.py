"""A row whose numbers are still on a device, and the recognition of a tensor that has one."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from layerscope._frameworks.torch import internals
from layerscope._stats import layout as at
from layerscope._stats.row_buffer import UnitHistory
from layerscope._stats.rows import Series

_NO_ELEMENTS = np.zeros(at.PACKED_FIELDS)


@dataclass(slots=True)
class DeviceRow:
    """A row whose numbers are still on a device. If its reduction fails, ``vector`` stays None."""

    step: int
    series: Series
    call: int
    # The length of the host's row buffer when this tensor was observed, which keeps the order.
    place: int
    dtype: str
    scale: float | Tensor = 1.0
    history: UnitHistory | None = None
    # If only a sample was reduced, the number of elements that it represents.
    stands_for: int = 0
    units: int = 0
    vector: NDArray[np.float64] | None = None
    is_estimate: bool = False
    # Called with the finished row's fields and the values of `numbers`.
    review: Callable[..., None] | None = None
    numbers: Sequence[Tensor | float] = ()
    # An earlier row of the same tensor, whose vector this one takes.
    same_as: "DeviceRow | None" = None

    def leave_empty(self) -> None:
        """Make this the row of a tensor with no elements."""
        self.vector = _NO_ELEMENTS


class Repeats:
    """Recognises a tensor that has just been read, as a child's output is often its parent's too.

    It knows only the tensors of the latest layer that had any read. Over longer spans, memory may
    change unknown to PyTorch.
    """

    def __init__(self) -> None:
        self._owner: tuple[Any, ...] = ()
        self._known: dict[tuple[Any, ...], tuple[weakref.ref[Tensor], DeviceRow]] = {}

    def original_of(self, row: DeviceRow, tensor: Tensor, form: Any) -> DeviceRow | None:
        """Return the earlier row of a dense tensor, or else note ``row`` as its own.

        ``form`` is whatever else has to be the same.
        """
        if tensor.is_inference():
            self._known.clear()
            return None
        # Views share their base's count of changes. Other tensors on the same memory may not.
        base = tensor if (whole := internals.view_base(tensor)) is None else whole
        layout = tensor.numel() if tensor.is_contiguous() else (tensor.shape, tensor.stride())
        memory = tensor.data_ptr(), tensor.dtype, layout, internals.version(tensor)
        key = row.series.kind, memory, tensor.is_neg(), form
        known = self._known.get(key)
        if known and known[0]() is base and known[1].series.layer != row.series.layer:
            return known[1]
        if (owner := (row.series.kind, row.series.layer, row.call)) != self._owner:
            self._owner, self._known = owner, {}
        self._known[key] = weakref.ref(base), row
        return None
