"""Says what to write in place of the calls of TensorFlow 1 that a ported model may still make."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from layerscope._errors import UnsupportedError

# By what TensorFlow or Keras says.
_ADVICE = {
    r"module 'tensorflow.*' has no attribute 'estimator'": (
        "uses tf.estimator, which TensorFlow has removed. In place of its ModeKeys, write "
        '"train", "eval" and "predict".'
    ),
    r"tf\.metrics\.\w+ is not supported when eager": (
        "uses tf.compat.v1.metrics, which need tf.estimator. Return a Keras metric, or a tensor "
        "to average, such as predictions == labels."
    ),
    r"has no attribute 'minimize'|Optimizer\.compute_gradients should be a function": (
        "differentiates the loss itself, which is the runner's job. Have build_train_ops return "
        "a Keras optimizer, such as keras.optimizers.Adam()."
    ),
}
_LIBRARIES = ("tensorflow", "keras")


@contextmanager
def explaining_old_calls() -> Iterator[None]:
    try:
        yield
    except (AttributeError, RuntimeError) as error:
        for pattern, advice in _ADVICE.items():
            if re.search(pattern, str(error)):
                *_, place = (
                    f"{frame.f_code.co_filename}:{line}"
                    for frame, line in traceback.walk_tb(error.__traceback__)
                    if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
                )
                raise UnsupportedError(f"{place} {advice}") from error
        raise
