"""Lists the weights of a Keras model for loading."""

from typing import Any

import numpy as np

from layerscope._errors import UsageError
from layerscope._files.dtypes import dtype_named
from layerscope._frameworks.weights import Weight


def weights_of(model: Any) -> list[Weight]:
    if not model.built or not model.weights:
        raise UsageError(f"{model.name} has no weights yet. Build it, or call it once, first.")
    names = [variable.path.removeprefix(f"{model.name}/") for variable in model.weights]
    if len(set(names)) < len(names):
        raise UsageError(
            f"Some weights of {model.name} share a path. Give its layers unique names."
        )
    return [
        Weight([name], tuple(v.shape), dtype_named(v.dtype) or np.dtype(v.dtype), v.assign)
        for name, v in zip(names, model.weights, strict=True)
    ]
