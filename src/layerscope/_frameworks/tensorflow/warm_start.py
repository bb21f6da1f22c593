"""Lists the variables of a ``tf.Module`` for loading, under the names that a run gives them."""

from typing import Any

import numpy as np

from layerscope._errors import UsageError
from layerscope._frameworks.keras.internals import stored_value
from layerscope._frameworks.keras.structure import Structure
from layerscope._frameworks.tensorflow.stand_ins import Cast
from layerscope._frameworks.weights import Weight


def structure_of(module: Any) -> Structure:
    cast = Cast(lambda layer, args, kwargs: layer.module(*args, **kwargs))
    return Structure({"": cast.of(module, "")})


def weights_of(module: Any) -> list[Weight]:
    slots = structure_of(module).slots.values()
    if not slots:
        raise UsageError("The module has no variables yet. Call it once first.")
    variables = [stored_value(slot.variable) for slot in slots]
    return [
        Weight(slot.names, tuple(v.shape), np.dtype(v.dtype.as_numpy_dtype), v.assign)
        for slot, v in zip(slots, variables, strict=True)
    ]
