"""Turns a block of two tensors into chunk rows, by the quickest means that is exact."""

from concurrent.futures import Executor
from itertools import pairwise

import numpy as np

from layerscope._compare.chunks import CHUNK, MASKED_BELOW, ROW, Array, chunk_rows, is_long_integer
from layerscope._compare.resolution import Resolution
from layerscope._limits import thread_count
from layerscope._summary.formats import CODES

THREADS = thread_count(8)
# In chunks. Below the first, loading Numba would take longer than NumPy does.
_KERNEL_FROM = 8
_LEAST_SHARE = 64
_NUMPY_BATCH = 16


def scan(
    target: Array, reference: Array, resolution: Resolution, rtol: float, pool: Executor
) -> Array:
    """Return a row for each chunk of two flat arrays. The last chunk may be short."""
    whole, rest = divmod(len(target), CHUNK)
    rows = np.zeros(whole + bool(rest), ROW)
    t, r = (values[: whole * CHUNK].reshape(whole, CHUNK) for values in (target, reference))
    if whole >= _KERNEL_FROM and _kernel_reads(t) and _kernel_reads(r):
        _run_kernel(t, r, rows, resolution, rtol, pool)
    left = np.flatnonzero(rows["finite"][:whole] == 0)
    for start in range(0, len(left), _NUMPY_BATCH):
        batch = left[start : start + _NUMPY_BATCH]
        rows[batch] = chunk_rows(t[batch], r[batch], resolution, rtol)
    if rest:
        rows[whole:] = chunk_rows(target[None, -rest:], reference[None, -rest:], resolution, rtol)
    return rows


def _kernel_reads(values: Array) -> bool:
    return values.dtype.name in CODES and not is_long_integer(values.dtype)


def _run_kernel(
    target: Array,
    reference: Array,
    rows: Array,
    resolution: Resolution,
    rtol: float,
    pool: Executor,
) -> None:
    from layerscope._compare.kernel import fill_rows

    def fill(start: int, stop: int) -> None:
        t, r = (
            np.require(values[start:stop], values.dtype.newbyteorder("="), ["C", "A"])
            for values in (target, reference)
        )
        sides = t.ctypes.data, CODES[t.dtype.name], r.ctypes.data, CODES[r.dtype.name]
        output = rows[start:].ctypes.data, ROW.itemsize
        fill_rows(*sides, *t.shape, *output, resolution.eps, resolution.tiny, rtol, MASKED_BELOW)

    shares = max(1, min(THREADS, len(target) // _LEAST_SHARE))
    own, *others = pairwise(len(target) * share // shares for share in range(shares + 1))
    helpers = [pool.submit(fill, *span) for span in others]
    fill(*own)
    for helper in helpers:
        helper.result()
