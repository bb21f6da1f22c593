"""Cuts a range of steps into buckets that nest, so that coarse ones can be made from fine ones."""

from typing import Any, NamedTuple

import numpy as np


class Buckets(NamedTuple):
    """``first`` is a multiple of ``stride``. Only the last bucket can be short."""

    first: int
    last: int
    stride: int

    @classmethod
    def over(cls, first: int, last: int, width: int, unit: int = 1) -> "Buckets":
        """Return at most ``width`` whole buckets, each ``unit`` times a power of two long."""
        stride = unit
        while last // stride - first // stride >= width:
            stride *= 2
        return cls(first - first % stride, last - last % stride + stride - 1, stride)

    @property
    def size(self) -> int:
        return (self.last - self.first) // self.stride + 1

    def describe(self) -> dict[str, Any]:
        starts = self.first + self.stride * np.arange(self.size)
        return {**self._asdict(), "starts": starts.tolist()}
