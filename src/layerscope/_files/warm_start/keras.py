"""Lists the weights of a Keras model for loading, under the names that they have in a run."""

from typing import Any

import numpy as np

from layerscope._errors import UsageError
from layerscope._files.own_files.keras import default_named
from layerscope._files.source import dtype_named
from layerscope._files.warm_start.loading import AssignableWeight
from layerscope._frameworks.keras.structure import ModelStructure


def weights_of(model: Any) -> list[AssignableWeight]:
    """Return the variables of a Keras model, which must be built."""
    if not model.built or not model.weights:
        raise UsageError(f"{model.name} has no weights yet. Build it, or call it once, first.")
    structure = ModelStructure({"": model})
    made_up = default_named(structure)
    return [_weight(slot.names, slot.variable, made_up) for slot in structure.variables.values()]


def _weight(names: list[str], variable: Any, made_up: frozenset[str]) -> AssignableWeight:
    dtype = dtype_named(variable.dtype) or np.dtype(variable.dtype)
    return AssignableWeight(names, tuple(variable.shape), dtype, variable.assign, made_up)
