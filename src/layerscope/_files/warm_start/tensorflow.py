"""Lists the variables of a ``tf.Module`` for loading, under the names that a run gives them."""

from typing import Any

import numpy as np

from layerscope._errors import UsageError
from layerscope._files.warm_start.loading import AssignableWeight
from layerscope._frameworks.keras.internals import stored_value
from layerscope._frameworks.keras.module_proxies import structure_of


def weights_of(module: Any) -> list[AssignableWeight]:
    """Return the variables of a ``tf.Module``, which must have been called once."""
    slots = structure_of(module).variables.values()
    if not slots:
        raise UsageError("The module has no variables yet. Call it once first.")
    variables = [stored_value(slot.variable) for slot in slots]
    return [
        AssignableWeight(slot.names, tuple(v.shape), np.dtype(v.dtype.as_numpy_dtype), v.assign)
        for slot, v in zip(slots, variables, strict=True)
    ]
