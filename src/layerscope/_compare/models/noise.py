"""Number formats, and the ways to round and disturb values that show what rounding can do."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import ml_dtypes
import numpy as np

from layerscope._compare.models.runner import is_float
from layerscope._files.source import Array

# Values from here down are attention masks, which are exact in every format.
MASK = -1e9
# Narrow formats mostly add up in fp32. Wide ones add up in themselves, in any order, so their
# rounding error counts this many times.
_ROOM_FOR_SUMS = 4
# The count of random numbers that a disturbance repeats. It is a prime, so that the repeats do not
# line up with any tensor's rows.
_PATTERN = 100_003


class Precision(NamedTuple):
    """A floating-point format.

    Attributes:
        name: The dtype's name.
        eps: The gap between 1 and the next value.
        unit: The relative error to expect from one rounding.
        smallest: The smallest positive value.
        largest: The largest finite value.
    """

    name: str
    eps: float
    unit: float
    smallest: float
    largest: float

    @property
    def is_narrow(self) -> bool:
        """Whether the format has fewer than 32 bits."""
        return self.name not in ("float32", "float64")


@cache
def precision_of(dtype_name: str) -> Precision:
    """Describe the floating-point format with this name."""
    limits = ml_dtypes.finfo(np.dtype(dtype_name))
    eps = float(limits.eps)
    unit = eps / 2 * (_ROOM_FOR_SUMS if limits.bits >= 32 else 1)
    return Precision(dtype_name, eps, unit, float(limits.tiny) * eps, float(limits.max))


def coarsest(dtype_names: Iterable[str]) -> Precision:
    """Return the least precise floating-point format among these dtypes, or else float32."""
    precisions = [precision_of(name) for name in sorted(set(dtype_names)) if is_float(name)]
    return max(precisions, key=lambda precision: precision.unit, default=precision_of("float32"))


def clamped(array: Array, dtype_name: str) -> Array:
    """Raise finite values to the lowest of a format, so that a mask does not become ``-inf``."""
    if not (array.dtype.kind == "f" and is_float(dtype_name) and array.size):
        return array
    lowest = -precision_of(dtype_name).largest
    if not float(np.fmin.reduce(array, axis=None)) < lowest:
        return array
    return np.where(np.isfinite(array), np.maximum(array, array.dtype.type(lowest)), array)


@np.errstate(over="ignore", invalid="ignore")
def rounded(array: Array, dtype_name: str) -> Array:
    """Round to a format, but keep the array's dtype. Values too large for the format are kept."""
    if array.dtype.kind != "f" or array.dtype.name == dtype_name or not is_float(dtype_name):
        return array
    result = clamped(array, dtype_name).astype(dtype_name).astype(array.dtype)
    np.copyto(result, array, where=~np.isfinite(result))
    return result


class Disturbance:
    """Multiplies each value of an array by one plus a random number the size of a rounding error.

    Ones and very low values are left exact, since they are usually masks.
    """

    def __init__(self, unit: float, seed: int) -> None:
        self._unit = unit
        self._generator = np.random.default_rng(seed)
        # Drawing a number for every weight of a large model would take longer than running it.
        self._pattern = self._generator.standard_normal(_PATTERN)

    @np.errstate(over="ignore")
    def __call__(self, array: Array, dtype_name: str) -> Array:
        # Anything smaller would be rounded away again in the model's own dtype.
        size = max(self._unit, precision_of(dtype_name).eps) / 2
        draws = np.roll(self._pattern, self._generator.integers(_PATTERN))[: array.size]
        result = np.resize((1 + size * draws).astype(array.dtype), array.shape)
        result *= array
        np.copyto(result, array, where=(array == 1) | (array <= MASK))
        return result
