"""Inert stand-ins for the objects that often sit beside the tensors in a PyTorch checkpoint.

The real classes are never called. Even NumPy's would trust a forged dtype with raw pointers.
"""

from collections import OrderedDict
from typing import Any

import numpy as np

from layerscope._files.source import Array


class Settings:
    """Any object whose contents are of no interest."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


class _Dictionary:
    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


class _Dtype:
    def __init__(self, code: str, *_: Any) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code


class _PickledArray:
    def __init__(self, *_: Any) -> None:
        self._state: tuple[Any, ...] = ()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._state = state

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        match self._state:
            case (_, shape, _Dtype(code=str(code)), fortran, bytes(data)):
                flat = np.frombuffer(data, np.dtype(code))
                return flat.reshape(shape, order="F" if fortran else "C")
        raise TypeError("it is an object array, not numbers.")


def _no_bytes() -> bytes:
    return b""


_SETTINGS = (
    "argparse.Namespace",
    "types.SimpleNamespace",
    *(f"builtins.{name}" for name in ("int", "float", "list", "dict", "range", "slice")),
    *(f"datetime.{name}" for name in ("date", "datetime", "timedelta", "timezone")),
    *(
        f"{module}.{name}Path"
        for module in ("pathlib", "pathlib._local")
        for name in ("Posix", "Windows", "PurePosix", "PureWindows")
    ),
    "numpy.ndarray",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
)
_DICTIONARIES = (
    "collections.defaultdict",
    "lightning.fabric.utilities.data.AttributeDict",
    "lightning.pytorch.utilities.parsing.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
    "pytorch_lightning.utilities.parsing.AttributeDict",
)
STAND_INS: list[tuple[Any, str]] = [
    *((Settings, name) for name in _SETTINGS),
    *((_Dictionary, name) for name in _DICTIONARIES),
    (_PickledArray, "numpy.core.multiarray._reconstruct"),
    (_PickledArray, "numpy._core.multiarray._reconstruct"),
    (_Dtype, "numpy.dtype"),
    (_no_bytes, "builtins.bytes"),
]
