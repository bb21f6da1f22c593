"""Compiles the kernel's functions with Numba, and keeps the machine code between processes."""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.sigutils import normalize_signature

Function = TypeVar("Function", bound=Callable[..., Any])

# Left unset, fastmath would be inherited from whichever caller is compiled first.
_OPTIONS = {"error_model": "numpy", "fastmath": False, "no_rewrites": True}
_INTERNAL = {**_OPTIONS, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_UNUSABLE_FILE = (OSError, EOFError, pickle.UnpicklingError)


def compiled(function: Function) -> Function:
    """Compile a function that only other compiled code calls."""
    return cast(Function, numba.njit(**_INTERNAL)(function))


def vectorised(function: Function) -> Function:
    """Like `compiled`, but sums may be reordered. NaN and infinity keep their meaning."""
    options = {**_INTERNAL, "fastmath": {"reassoc", "contract"}}
    return cast(Function, numba.njit(**options)(function))


def entry_point(function: Callable[..., Any], signature: str) -> Callable[..., Any]:
    """Compile a function for Python to call, without Numba's dispatch on argument types."""
    dispatcher = numba.njit(nogil=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
    _attach_cache(dispatcher, function)
    return cast(Callable[..., Any], dispatcher.compile(signature))


def c_function(function: Callable[..., Any], signature: str) -> Any:
    """Compile a function for machine code to call at its ``address``, while the result lives."""
    callback = CFunc(function, normalize_signature(signature), {}, dict(_OPTIONS))
    _attach_cache(callback, function)
    callback.compile()
    return callback


class _Cache(FunctionCache):  # type: ignore[misc]
    """Numba's cache, but quicker to load, and a file that fails costs only a compilation."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba would first import its whole compiler and SciPy, which loading does not need.
        rtsys.initialize(context)
        try:
            return self._load_overload(signature, context)
        except _UNUSABLE_FILE:
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(*_UNUSABLE_FILE):
            super().save_overload(signature, result)


def _attach_cache(owner: Any, function: Callable[..., Any]) -> None:
    function.__qualname__ = f"{function.__name__}_{_build_digest()}"
    with suppress(RuntimeError, OSError):  # No cache folder can be written.
        owner._cache = _Cache(function)


@cache
def _build_digest() -> str:
    """Name the cache's files after everything that the machine code depends on.

    Numba only notices edits to a function's own file. It also lets unlike machines that share a
    folder, and compile at the same moment, overwrite each other's code.
    """
    machine = numba.__version__, cpu_target.target_context.codegen().magic_tuple()
    digest = hashlib.sha256(repr(machine).encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
