"""Which element types count as tensors."""

import importlib
from typing import Any

import numpy as np


def is_extended(dtype: np.dtype[Any]) -> bool:
    """Tell whether the type comes from ml_dtypes."""
    return dtype.type.__module__.startswith("ml_dtypes")


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" or is_extended(dtype)


def dtype_named(name: str) -> np.dtype[Any] | None:
    """Return the numeric type that NumPy or ml_dtypes knows by this name, if there is one."""
    if not name.startswith(("bool", "int", "uint", "float", "bfloat", "complex")):
        return None
    # Importing ml_dtypes takes most of a second.
    scalar = np.sctypeDict.get(name) or getattr(importlib.import_module("ml_dtypes"), name, None)
    return np.dtype(scalar) if isinstance(scalar, type) and issubclass(scalar, np.generic) else None
