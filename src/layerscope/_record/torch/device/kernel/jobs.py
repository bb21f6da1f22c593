"""A job for the kernel: where a tensor's elements lie, and how they are cut into parts."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from layerscope._record.torch.device.elements import UnitLayout
from layerscope._stats.dtypes import BFLOAT16, CODES, FLOAT16, FLOAT32
from layerscope._stats.layout import UPDATE_SAMPLE
from layerscope._stats.schema import MOST_UNITS, SAMPLE, WHOLE

# A job's output is float64: the ten `reductions._figures` and a count of the finite elements, the
# squared distance between two sketches, the histogram's sample, and a flag for each watched unit.
FIGURES, HEAD = 11, 12
LAUNCH_FIELDS, JOB_FIELDS = 5, 16
MOST_JOBS = 1024
# About four programs for each multiprocessor of a large GPU.
MOST_PARTS = 512
# The sums in the sketch of one part. A count of its non-finite elements follows them.
SKETCH = 1024
# The units that one program looks at.
UNITS_EACH = 64

_WARPS = 8
_USUAL_CODES = (FLOAT16, BFLOAT16, FLOAT32)
_AXES = 4
_SMALLEST_PART = 1 << 14
# A list has enough programs anyway, and longer parts keep its sketches small.
_LISTED_PARTS, _SMALLEST_LISTED, _LARGEST_LISTED = 32, 1 << 16, 1 << 20
_NO_AXES = (1, 1, 1, 0, 0, 0, 1)


class Variant(NamedTuple):
    """The kernel's constants. Each set of them is compiled once, and its jobs share a launch."""

    code: int
    # A tile has this many lanes of `run` neighbours. A longer run than 1 is one aligned load.
    run: int
    lanes: int
    is_strided: bool
    is_update: bool = False
    sketches: bool = False

    @property
    def options(self) -> dict[str, int]:
        """The options for Triton's compiler."""
        is_usual = self.code in _USUAL_CODES and self.run > 1
        if torch.version.hip or (is_usual and not (self.is_strided or self.sketches)):
            return {"num_warps": _WARPS}
        # Left to itself, NVIDIA's assembler spills registers to fit more programs at a time.
        return {"num_warps": _WARPS, "maxnreg": 255}


class Geometry(NamedTuple):
    """What a job has in common with those of all tensors of the same dtype and layout."""

    variant: Variant
    size: int
    # The elements in each part, and the number of parts.
    length: int
    parts: int
    axes: tuple[int, ...]


class Job:
    """One tensor for the kernel to read. It holds all the memory that the launch will touch.

    With ``any_layout``, it takes its format's slowest variant, which can read every tensor.

    Attributes:
        values: The tensor, or a copy if it has too many axes.
        geometry: How its elements are read.
        units: Where its units lie.
        out: The address of the output, which the caller sets.
        baseline: If set, a `new_baseline` in whose first row the update's sample is stored.
        sketch: If set, a `new_sketch` in which the weight's sketch is stored.
        is_update: Whether the output is that of the change since the baseline and the sketch were
            stored. The baseline's second row then gets the change of the sample.
        has_row: Whether the figures are wanted. Without them and a sketch, only samples are read.
    """

    __slots__ = (
        *("baseline", "geometry", "has_row", "is_update"),
        *("out", "sketch", "units", "values"),
    )

    def __init__(
        self, values: Tensor, units: UnitLayout, is_listed: bool, any_layout: bool = False
    ) -> None:
        strides = None if values.is_contiguous() and not any_layout else values.stride()
        is_aligned = values.data_ptr() % 16 == 0 and not any_layout
        geometry = _geometry(values.dtype, values.shape, strides, is_aligned, is_listed)
        if geometry is None:
            values = values.contiguous()
            geometry = _geometry(values.dtype, values.shape, None, True, is_listed)
        assert geometry is not None
        self.values, self.geometry, self.units = values, geometry, units
        self.out = 0
        self.baseline: Tensor | None = None
        self.sketch: Tensor | None = None
        self.is_update, self.has_row = False, True

    @property
    def variant(self) -> Variant:
        if self.baseline is None:
            return self.geometry.variant
        return Variant(*self.geometry.variant[:4], self.is_update, self.sketch is not None)

    @property
    def summarised(self) -> int:
        """The number of elements that the output describes."""
        return min(self.geometry.size, UPDATE_SAMPLE) if self.is_update else self.geometry.size

    @property
    def output_length(self) -> int:
        count = self.summarised
        return HEAD + (count if count <= WHOLE else SAMPLE) + min(self.units.number, MOST_UNITS)

    @property
    def parts(self) -> int:
        """The number of parts that are read whole."""
        reads_all = self.sketch is not None or (self.has_row and not self.is_update)
        return self.geometry.parts if reads_all else 0

    @property
    def programs(self) -> int:
        return 1 + -(-min(self.units.number, MOST_UNITS) // UNITS_EACH) + self.parts

    def fields(self) -> tuple[int, ...]:
        """Return the kernel's arguments from ``address`` on. A missing address is 0."""
        geometry, baseline, sketch = self.geometry, self.baseline, self.sketch
        return (
            *(self.values.data_ptr(), geometry.size, geometry.length, geometry.parts, self.out),
            0 if baseline is None else baseline.data_ptr(),
            0 if sketch is None else sketch.data_ptr(),
            *self.units,
            *geometry.axes,
        )

    def new_baseline(self) -> Tensor:
        real = torch.float32 if self.geometry.variant.code <= FLOAT32 else torch.float64
        return self.values.new_empty((2, min(self.geometry.size, UPDATE_SAMPLE)), dtype=real)

    def new_sketch(self) -> Tensor:
        return self.values.new_empty((self.geometry.parts, SKETCH + 1), dtype=torch.float64)


@lru_cache(maxsize=4096)
def _geometry(
    dtype: torch.dtype,
    shape: torch.Size,
    strides: tuple[int, ...] | None,
    is_aligned: bool,
    is_listed: bool,
) -> Geometry | None:
    """Return how to read a tensor that is not empty, or None if it has too many separate axes."""
    size, run, axes = shape.numel(), min(16 // dtype.itemsize, 8), list(_NO_AXES)
    if strides is not None:
        sizes, steps = _merged_axes(shape, strides)
        if len(sizes) > _AXES:
            return None
        is_aligned &= steps[-1] == 1 and not any(each % run for each in (sizes[-1], *steps[:-1]))
        spare = _AXES - len(sizes)
        axes = ([1] * spare + sizes)[1:] + [0] * spare + steps
    run, lanes = (run, 512) if is_aligned else (1, 1024)
    length = _SMALLEST_PART
    if is_listed:
        length = min(max(size // _LISTED_PARTS, _SMALLEST_LISTED), _LARGEST_LISTED)
    tiles, rest = divmod(size, run * lanes)
    each = max(length // (run * lanes), -(-tiles // (MOST_PARTS - 1)))
    variant = Variant(CODES[str(dtype).removeprefix("torch.")], run, lanes, strides is not None)
    return Geometry(variant, size, each * run * lanes, -(-tiles // each) + (rest > 0), tuple(axes))


def _merged_axes(shape: torch.Size, strides: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """Return the sizes and strides of as few axes as give the same elements in the same order."""
    sizes: list[int] = []
    steps: list[int] = []
    for size, stride in zip(shape, strides, strict=True):
        if sizes and steps[-1] == size * stride:
            sizes[-1], steps[-1] = sizes[-1] * size, stride
        elif size > 1:
            sizes.append(size)
            steps.append(stride)
    return sizes or [1], steps or [1]
