"""Summarises dense and sparse TensorFlow tensors inside a graph, with TensorFlow's own operations.

The result is the packed vector of `_stats.packing`, which the host turns into a row. A sparse
tensor costs in proportion to the values that it stores, not to its shape.
"""

from functools import lru_cache
from math import prod
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from layerscope._record import glances
from layerscope._record.series import TensorSeries
from layerscope._stats import layout as at
from layerscope._stats import packing
from layerscope._stats.layout import PACKED_FIELDS
from layerscope._stats.sampling import POINTS, sample_positions
from layerscope._stats.schema import SAMPLE, WHOLE

# TensorFlow's operations under the NumPy names that `packing.pack` calls.
_AS_NUMPY = SimpleNamespace(
    abs=tf.abs,
    any=tf.reduce_any,
    astype=tf.cast,
    clip=tf.clip_by_value,
    concatenate=lambda parts: tf.concat(parts, 0),
    int32=tf.int32,
    isfinite=tf.math.is_finite,
    isinf=tf.math.is_inf,
    isnan=tf.math.is_nan,
    max=tf.reduce_max,
    maximum=tf.maximum,
    min=tf.reduce_min,
    minimum=tf.minimum,
    reshape=tf.reshape,
    sqrt=tf.sqrt,
    stack=tf.stack,
    sum=tf.reduce_sum,
    take=tf.gather,
    where=tf.where,
)


def is_numeric(dtype: Any) -> bool:
    return bool(dtype.is_floating or dtype.is_integer or dtype.is_bool or dtype.is_complex)


def dense(tensor: Any) -> Any:
    """Return any kind of tensor as a dense one. For a ragged tensor, that is its flat values."""
    if isinstance(tensor, tf.RaggedTensor):
        return tensor.flat_values
    if isinstance(tensor, tf.SparseTensor):
        return tf.scatter_nd(tensor.indices, tensor.values, tensor.dense_shape)
    if isinstance(tensor, tf.IndexedSlices):
        return tf.math.unsorted_segment_sum(tensor.values, tensor.indices, tensor.dense_shape[0])
    return tf.convert_to_tensor(tensor)


def widened(tensor: Any) -> Any:
    """Return the values as float32, or as float64 if float32 would round them.

    Complex numbers become their magnitudes.
    """
    tensor = tf.abs(tensor) if tensor.dtype.is_complex else tensor
    narrow = tensor.dtype.size < 4 or tensor.dtype == tf.float32
    return tf.cast(tensor, tf.float32 if narrow else tf.float64)


def glance(target: TensorSeries, tensor: Any) -> Any:
    """Return the glance of a dense tensor or of `SparseRows`."""
    values = tensor.values if isinstance(tensor, SparseRows) else tensor
    return glances.glance(_AS_NUMPY, target, widened(values))


def shape_of(tensor: Any) -> tuple[int | None, ...]:
    """Return the static shape, treating a tensor of unknown rank as a vector."""
    return (None,) if tensor.shape.rank is None else tuple(tensor.shape)


def pack(tensor: Any, unit_axis: int | None) -> Any:
    """Return the packed summary of a dense tensor that has its features on ``unit_axis``."""
    values = widened(tensor)
    if tensor.shape.rank is None:
        values = tf.reshape(values, [-1])
    if tf.executing_eagerly():
        return _pack(values, unit_axis)
    return _traced_pack(shape_of(values), values.dtype, unit_axis)(values)


@lru_cache(maxsize=256)
def _traced_pack(shape: tuple[int | None, ...], dtype: Any, unit_axis: int | None) -> Any:
    """Return a cached concrete function that packs tensors of one shape and dtype.

    Tracing is slow, and many of a model's tensors have the same shape.
    """
    function = tf.function(lambda values: _pack(values, unit_axis), autograph=False)
    with tf.init_scope():
        return function.get_concrete_function(tf.TensorSpec(shape, dtype))


def _pack(values: Any, unit_axis: int | None) -> Any:
    count = values.shape.num_elements()
    if count:
        return packing.pack(_AS_NUMPY, values, unit_axis)
    length = PACKED_FIELDS + len(packing.watched_units(shape_of(values), unit_axis)) + WHOLE
    if count == 0:
        return tf.zeros(length, values.dtype)
    size = tf.size(values, tf.int64)
    return tf.cond(
        size > 0,
        lambda: packing.pack(_AS_NUMPY, values, unit_axis, _sample_positions(size)),
        lambda: tf.zeros(length, values.dtype),
    )


def _sample_positions(count: Any) -> Any:
    """Return what `sample_positions` does, for a count that is known only when the graph runs."""
    index = np.arange(WHOLE)
    scattered = tf.cast(POINTS[:WHOLE] * (tf.cast(count, tf.float64) / SAMPLE), tf.int64)
    return tf.minimum(tf.where(count <= WHOLE, index, scattered), count - 1)


class SparseRows(NamedTuple):
    """The stored rows of an ``IndexedSlices``, or the stored elements of a ``SparseTensor``."""

    values: Any
    # Sorted if they are to be packed. The rows of a repeated index, after the first, are zeros.
    indices: Any
    shape: Any
    known_shape: tuple[int, ...]

    def tensors(self) -> tuple[Any, Any, Any]:
        return self.values, self.indices, self.shape


def sparse_rows(tensor: Any, packs: bool) -> SparseRows | None:
    """Return the stored rows of a sparse tensor, with those of equal index added together.

    Returns None for a dense tensor, and if ``packs`` is true also for one whose shape is not
    static.
    """
    if not isinstance(tensor, tf.IndexedSlices | tf.SparseTensor) or tensor.dense_shape is None:
        return None
    shape, indices = tf.cast(tensor.dense_shape, tf.int64), tf.cast(tensor.indices, tf.int64)
    if isinstance(tensor, tf.SparseTensor):
        strides = tf.math.cumprod(shape, exclusive=True, reverse=True)
        indices = tf.reduce_sum(indices * strides, 1)
    values = tensor.values
    values = tf.cast(values, tf.int32) if values.dtype.is_bool else values
    if not packs:
        indices, segments = tf.unique(indices)
        return SparseRows(
            tf.math.unsorted_segment_sum(values, segments, tf.size(indices)), indices, shape, ()
        )
    known = tf.get_static_value(tensor.dense_shape)
    if known is None or not known.all() or values.shape.rank is None:
        return None
    known = tuple(known.tolist())
    row = known[1:] if isinstance(tensor, tf.IndexedSlices) else ()
    return SparseRows(
        *_sum_duplicates(values, indices, row, prod(known) // prod(row)), shape, known
    )


def _sum_duplicates(values: Any, indices: Any, row: tuple[int, ...], most: int) -> tuple[Any, Any]:
    """Add up the rows that share an index, using only static shapes, as XLA requires."""
    # Append a row of zeros, so that there is always at least one row.
    values = tf.concat([tf.reshape(values, (-1, *row)), tf.zeros((1, *row), values.dtype)], 0)
    indices = tf.concat([indices, tf.zeros(1, tf.int64)], 0)
    order = tf.argsort(indices)
    indices = tf.gather(indices, order)
    segments = tf.cumsum(tf.concat([[0], tf.cast(indices[1:] != indices[:-1], tf.int32)], 0))
    count = tf.minimum(tf.size(indices), min(most, 2**31 - 1))
    sums = tf.math.unsorted_segment_sum(tf.gather(values, order), segments, count)
    # Unused segments get the last index.
    return sums, tf.minimum(tf.math.unsorted_segment_min(indices, segments, count), indices[-1])


def pack_sparse(rows: SparseRows) -> Any:
    """Return the packed summary of the stored values, with a sample drawn from the whole tensor."""
    values = widened(rows.values)
    width = prod(rows.known_shape[1:]) if values.shape.rank > 1 else 1
    indices, columns = np.divmod(sample_positions(prod(rows.known_shape)), width)
    slots = tf.searchsorted(rows.indices, indices, out_type=tf.int64)
    slots = tf.minimum(slots, tf.size(rows.indices, tf.int64) - 1)
    found = tf.gather(tf.reshape(values, [-1]), slots * width + columns)
    sample = tf.where(tf.gather(rows.indices, slots) == indices, found, tf.zeros_like(found))
    return tf.concat([pack(values, None)[: at.PACKED_FIELDS], sample], 0)


def add_implied_zeros(packed: NDArray[Any], count: int) -> NDArray[np.float64]:
    """Extend a result of `pack_sparse` with zeros, so that it summarises ``count`` elements."""
    vector = packed.astype(np.float64)
    low, high, unit, centre, offset, square, magnitude = vector[: at.PACKED_COUNTS].tolist()
    digits = vector[at.PACKED_COUNTS : at.PACKED_FIELDS].astype(np.int64).reshape(4, 2)
    finite, zeros, nans, infs = (digits @ (at.COUNT_BASE, 1)).tolist()
    if not (added := count - finite - nans - infs):
        return vector
    share = finite / (finite + added)
    centre = centre if finite else 0.0
    # The offsets are from the centre, halved and in units. The centre moves to the new mean.
    shift, zero = (1 - share) * centre / 2 / unit, -share * centre / 2 / unit
    square = share * (square + 2 * shift * offset + shift**2) + (1 - share) * zero**2
    counts = finite + added, zeros + added, nans, infs
    vector[: at.PACKED_FIELDS] = [
        *(min(low, 0), max(high, 0), unit, share * centre, share * offset, square),
        share * magnitude,
        *(digit for number in counts for digit in divmod(number, at.COUNT_BASE)),
    ]
    return vector
