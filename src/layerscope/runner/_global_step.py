"""The step counter that older models read through ``tf.compat.v1.train``, as for a schedule."""

from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf

_KEY = tf.compat.v1.GraphKeys.GLOBAL_STEP


@contextmanager
def own_global_step() -> Iterator[None]:
    counters = tf.compat.v1.get_collection_ref(_KEY)
    before, counters[:] = counters[:], [tf.Variable(0, False, name=_KEY, dtype=tf.int64)]
    try:
        yield
    finally:
        counters[:] = before


def set_global_step(step: int) -> None:
    tf.compat.v1.train.get_global_step().assign(step)
