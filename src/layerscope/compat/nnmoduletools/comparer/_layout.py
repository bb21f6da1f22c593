"""Lays a tensor out as the comparer draws it: a grid of channels, each H by W."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerscope._errors import UsageError
from layerscope._files.source import Array

PADDING = -1


@dataclass(frozen=True)
class Layout:
    slices: Sequence[Any] | None = None
    index: tuple[int, int] | None = None
    # None chooses as many as make the grid twice as wide as it is high.
    c_columns: int | None = -1
    resize_hw: Any = None
    transpose_hw: bool = False
    mix_axis: Sequence[int] | None = None

    def places(self, shape: tuple[int, ...]) -> Array:
        """Return a matrix with each cell's place in the flat tensor, or else ``PADDING``."""
        places = np.arange(math.prod(shape)).reshape(shape or (1,))
        try:
            places = places[tuple(map(_as_slice, self.slices or ()))]
            return self._tile(self._channels(places)) if places.size else places.reshape(0, 0)
        except (IndexError, TypeError, ValueError, ZeroDivisionError) as error:
            usual = vars(Layout())
            given = (f"{k}={v!r}" for k, v in vars(self).items() if v != usual[k])
            raise UsageError(
                f"A tensor of shape {shape} cannot be laid out with {', '.join(given)}: {error}."
            ) from error

    def _channels(self, places: Array) -> Array:
        """Return N, C, H and W. Further axes join C."""
        shape = places.shape
        if axes := list(self.mix_axis or ()):
            if axes != list(range(len(shape)))[axes[0] : axes[0] + len(axes)]:
                raise ValueError("the axes to mix must be neighbours")
            shape = places.reshape(*shape[: axes[0]], -1, *shape[axes[-1] + 1 :]).shape
        shape = (1,) * (4 - len(shape)) + shape
        places = places.reshape(shape[0], -1, *shape[-2:])
        if self.transpose_hw:
            places = places.swapaxes(2, 3)
        samples, channels, height, width = places.shape
        height, width = _resized(height, width, self.resize_hw)
        flat = _padded(places.reshape(samples, channels, -1), 2, height * width)
        return flat.reshape(samples, channels, height, width)

    def _tile(self, places: Array) -> Array:
        samples, channels, height, width = places.shape
        columns = self.c_columns
        if columns is None:
            columns = round(math.sqrt(2 * samples * channels * height / width)) or 1
        columns = channels if columns == -1 else min(columns, channels)
        places = _padded(places, 1, math.ceil(channels / columns) * columns)
        grid = places.reshape(-1, columns, height, width)
        if self.index is not None:
            row, column = self.index
            return np.asarray(grid[row, column])
        return grid.swapaxes(1, 2).reshape(-1, columns * width)


def _as_slice(given: Any) -> slice | None:
    """A number keeps its axis, -1 is the whole axis, and None adds one."""
    if given is None or isinstance(given, slice):
        return given
    if isinstance(given, list | tuple):
        return slice(*given)
    return slice(None) if given == -1 else slice(given, given + 1)


def _resized(height: int, width: int, wanted: Any) -> tuple[int, int]:
    size, word = height * width, wanted.lower() if isinstance(wanted, str) else None
    if wanted is None or word == "none":
        return height, width
    if word in ("rectangle", "auto"):
        width = next(side for side in range(math.isqrt(size), 0, -1) if size % side == 0)
        return size // width, width
    if word not in (None, "square"):
        raise ValueError("the ways to resize are none, rectangle, auto and square")
    height, width = (-1, -1) if word else (wanted, -1) if isinstance(wanted, int) else wanted
    if height == width == -1:
        height = width = math.isqrt(size - 1) + 1
    height = math.ceil(size / width) if height == -1 else height
    width = math.ceil(size / height) if width == -1 else width
    if height * width < size:
        raise ValueError(f"a channel has {size:,} elements")
    return height, width


def _padded(places: Array, axis: int, length: int) -> Array:
    widths = [(0, (length - size) * (at == axis)) for at, size in enumerate(places.shape)]
    return np.pad(places, widths, constant_values=PADDING)
