"""Reduces tensors with PyTorch's operations on the device, and finishes on the host.

Small tensors of one size are reduced together as the rows of a matrix, and a large one in chunks.
This is for devices without the kernel, so it uses only operations that Apple's MPS has too.
"""

from collections.abc import Iterable, Sequence
from math import inf
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.linalg import vector_norm

from layerscope._frameworks.torch.device_streams import DeviceStream
from layerscope._frameworks.torch.memory import BITS
from layerscope._record.torch.device import elements
from layerscope._record.torch.device.elements import UnitLayout
from layerscope._record.torch.device.kernel.choice import launcher_for
from layerscope._stats.dtypes import CODES, FLOAT32
from layerscope._stats.layout import COUNT_BASE
from layerscope._stats.sampling import sample_positions, scattered
from layerscope._stats.schema import WHOLE

# A reduction needs at most four blocks of this size, and float32 can count one's elements exactly.
CHUNK_BYTES = 1 << 25
# From this index on, the results of `_figures` are sums over a chunk's elements.
_FIRST_SUM = 4
_EXPONENT_BITS = {4: 0x7F80_0000, 8: 0x7FF0_0000_0000_0000}


class DeviceReduction(NamedTuple):
    """The reduced values of some tensors of one size, with a row for each, still on the device.

    ``sizes`` are the numbers of elements in the chunks that each tensor was cut into.
    """

    sizes: list[int]
    # The `_figures` of the chunks, the sample and, if there are units, whether each was active.
    parts: list[Tensor]
    # The number of elements in each unit.
    per_unit: int
    # For each chunk, how many of the tensor's elements one of its own represents. None means one.
    times: list[float] | None = None


def most_elements(values: Tensor) -> int:
    """Return how many elements of this dtype are reduced at a time."""
    narrow = CODES[elements.format_of(values)] <= FLOAT32
    return CHUNK_BYTES // max(values.itemsize, 4 if narrow else 8)


def reduce_rows(stream: DeviceStream, rows: Tensor, units: UnitLayout) -> DeviceReduction:
    """Reduce a matrix in which each row is one flattened tensor."""
    rows, count = elements.floats(rows), rows.size(1)
    if count <= WHOLE:
        sample = rows.clone()
    else:
        sample = rows.index_select(1, elements.positions(stream, sample_positions, count))
    parts = [_figures(rows)[:, None], elements.reals(sample)]
    if units.number:
        parts.append(rows[:, elements.unit_positions(stream, count, units)].ne(0).any(2))
    return DeviceReduction([count], parts, count // (units.number or count))


def reduce_in_chunks(stream: DeviceStream, values: Tensor, units: UnitLayout) -> DeviceReduction:
    """Reduce one large tensor, a chunk at a time."""

    def at(places: Tensor) -> Tensor:
        return elements.reals(elements.take(values, places))[None]

    count = values.numel()
    sizes, times, figures = _chunk_figures(stream, elements.distinct(stream, values))
    parts = [figures, at(elements.positions(stream, sample_positions, count))]
    if units.number:
        parts.append(at(elements.unit_positions(stream, count, units)).ne(0).any(2))
    return DeviceReduction(sizes, parts, count // (units.number or count), times)


def reduce_strata(
    stream: DeviceStream, chosen: Tensor, sample: Tensor, count: int
) -> DeviceReduction:
    """Estimate the reduction of ``count`` elements, from a chosen part and a sample of the rest."""
    picks = len(sample_positions(count))
    own = round(picks * len(chosen) / count)
    shown = [
        values[elements.positions(stream, scattered, number, len(values))]
        for values, number in ((chosen, own), (sample, picks - own))
        if number
    ]
    pieces = (chosen, 1.0), (sample, (count - len(chosen)) / max(len(sample), 1))
    sizes, times, figures = _chunk_figures(stream, (piece for piece in pieces if len(piece[0])))
    return DeviceReduction(sizes, [figures, elements.reals(torch.cat(shown))[None]], 1, times)


def _chunk_figures(
    stream: DeviceStream, pieces: Iterable[tuple[Tensor, float]]
) -> tuple[list[int], list[float], Tensor]:
    """Return the size, the weight and the `_figures` of each chunk of these weighted pieces."""
    sizes, times, figures, launcher = [], [], [], launcher_for(stream)
    for values, repeats in pieces:
        for chunk in elements.chunks(values, most_elements(values)):
            sizes.append(chunk.numel())
            times.append(repeats)
            chunk = elements.floats(chunk)
            figures.append(launcher.figures(chunk) if launcher else _figures(chunk.reshape(1, -1)))
    return sizes, times, torch.stack(figures, 1)


def _figures(rows: Tensor) -> Tensor:
    """Return ten numbers for each row of a float matrix, in at least float32.

    They are the minimum, the maximum, a scale, a centre, the sums of the offsets from that centre,
    of their squares and of the magnitudes, and the counts of non-zero, non-finite and NaN elements.
    What needs no rounding is done in the matrix's own format, which moves fewer bytes.
    """
    real = torch.promote_types(rows.dtype, torch.float32)
    work = torch.nan_to_num(rows, -inf, -inf, -inf)
    high = work.amax(1, True).to(real)
    low = torch.nan_to_num(rows, inf, inf, inf, out=work).amin(1, True).to(real)
    nonzero = vector_norm(rows, 0, 1, True, dtype=real)
    non_finite = work.eq_(inf).sum(1, True, dtype=real)
    nans = torch.ne(rows, rows, out=work).sum(1, True, dtype=real)
    work = work if rows.dtype is real else torch.empty_like(rows, dtype=real)

    # Dividing by a power of two near the largest magnitude is exact, and keeps squares in range.
    bits = torch.maximum(low.abs(), high.abs()).view(BITS[real.itemsize])
    unit = (bits & _EXPONENT_BITS[real.itemsize]).view(real).clamp_(min=torch.finfo(real).tiny)
    total = torch.div(rows, unit, out=work).nan_to_num_(0, 0, 0).sum(1, True)
    magnitudes = work.abs_().sum(1, True)
    # Summing offsets from a first guess at the mean keeps a small spread from cancelling.
    centre = (total / (rows.size(1) - non_finite)).clamp_(low / unit, high / unit)
    offsets = torch.addcdiv(-centre, rows, unit, out=work).nan_to_num_(0, 0, 0).sum(1, True)
    squares = work.square_().sum(1, True)
    sums = centre, offsets, squares, magnitudes
    return torch.cat([low, high, unit, *sums, nonzero, non_finite, nans], 1)


def packed_vectors(
    reduced: DeviceReduction, parts: Sequence[NDArray[Any]], implied_zeros: int = 0
) -> NDArray[np.float64]:
    """Merge the chunks on the host in float64, into the vectors that `packing.pack` would give.

    ``parts`` are the host's copies of ``reduced.parts``.
    """
    figures, sample, *active = parts
    figures, sizes = figures.astype(np.float64), np.array(reduced.sizes)
    if reduced.times is not None:
        figures[:, :, _FIRST_SUM:] *= np.array(reduced.times)[:, None]
        sizes = sizes * np.array(reduced.times)
    if implied_zeros:
        figures = np.pad(figures, ((0, 0), (0, 1), (0, 0)))
        sample = _among_zeros(sample, int(sizes.sum()), implied_zeros)
        sizes = np.append(sizes, implied_zeros)
    low, high, *_, nonzero, non_finite, nans = by_figure = figures.transpose(2, 0, 1)
    finite = sizes - non_finite
    units, centres, offsets, squares, magnitudes = np.where(finite > 0, by_figure[2:7], 0)

    unit = np.maximum(units.max(1, keepdims=True), np.finfo(np.float64).tiny)
    with np.errstate(under="ignore"):
        ratios = units / unit
        centres, offsets, squares = centres * ratios, offsets * ratios, squares * ratios**2
        centre = np.take_along_axis(centres, finite.argmax(1, keepdims=True), 1)
        shifts = centres - centre
        # The packed format stores the offsets halved.
        sums = (
            (offsets + finite * shifts) / 2,
            (squares + 2 * shifts * offsets + finite * shifts**2) / 4,
            magnitudes * ratios,
        )
        means = [part.sum(1) / np.maximum(finite.sum(1), 1) for part in sums]
        head = [low.min(1), high.max(1), unit, centre * unit, *means]
    counts = [part.sum(1).round() for part in (sizes - nonzero, nans, non_finite - nans)]
    counts.insert(0, round(sizes.sum()) - counts[1] - counts[2])
    digits = [digit for count in counts for digit in np.divmod(count, COUNT_BASE)]
    # If the tensor has too few zeros to fill a unit, none is dead, whatever the probes found.
    flags = [each | (counts[1][:, None] < reduced.per_unit) for each in active]
    return np.column_stack([*head, *digits, *flags, sample])


def _among_zeros(sample: NDArray[Any], stored: int, zeros: int) -> NDArray[Any]:
    """Turn a sample of a sparse tensor's stored elements into a sample of all its elements."""
    picks = len(sample_positions(stored + zeros))
    kept = min(-(-picks * stored // (stored + zeros)), sample.shape[1])
    return np.pad(sample[:, scattered(kept, sample.shape[1])], ((0, 0), (0, picks - kept)))
