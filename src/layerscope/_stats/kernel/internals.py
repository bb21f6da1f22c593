"""The uses of Numba's private API, all of which only shorten the kernel's start-up.

They follow numba/core/caching.py, ccallback.py and cpu.py. Where a name has gone, the kernel is
compiled through the public API in each process instead.
"""

import hashlib
import pickle
import pkgutil
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba

from layerscope._errors import LayerscopeWarning
from layerscope._stats.kernel.second_process import notice_compilation

# What a name that has gone raises, or a function whose arguments have changed.
_CHANGED = (ImportError, AttributeError, TypeError)
_UNUSABLE_FILE = (OSError, EOFError, pickle.UnpicklingError)

_has_warned = False


def switches(*names: str) -> dict[str, bool]:
    """Return ``{name: True}`` for each of these undocumented compiler options that Numba
    still has.
    """
    try:
        known = pkgutil.resolve_name("numba.core.cpu:CPUTargetOptions")
    except _CHANGED as error:
        _warn(error)
        return {}
    if unknown := [name for name in names if not hasattr(known, name)]:
        _warn(f"it has no option {unknown[0]}")
    return {name: True for name in names if name not in unknown}


def attach_cache(owner: Any, function: Callable[..., Any]) -> None:
    """Give a Numba dispatcher or callback a disk cache for its machine code."""
    try:
        function.__qualname__ = f"{function.__name__}_{_build_digest()}"
        _ = owner._cache  # Were it renamed, setting it would do nothing, and say nothing.
        with suppress(RuntimeError, OSError):  # No cache folder can be written.
            owner._cache = _cache_type()(function)
    except _CHANGED as error:
        _warn(error)


def cached_callback(function: Callable[..., Any], signature: str, options: dict[str, Any]) -> Any:
    """Compile a C callback as ``numba.cfunc`` does, but with our cache. Return None on failure."""
    try:
        types = pkgutil.resolve_name("numba.core.sigutils:normalize_signature")(signature)
        callback = pkgutil.resolve_name("numba.core.ccallback:CFunc")(function, types, {}, options)
        attach_cache(callback, function)
        callback.compile()
    except _CHANGED as error:
        _warn(error)
        return None
    return callback


@cache
def _cache_type() -> Any:
    """Return a subclass of Numba's `FunctionCache` that loads faster and survives damaged files."""
    from numba.core.caching import FunctionCache
    from numba.core.runtime import rtsys

    class Cache(FunctionCache):  # type: ignore[misc]
        """Numba's cache, but quicker to load, and a file that fails costs only a compilation."""

        def __init__(self, function: Callable[..., Any]) -> None:
            super().__init__(function)
            self.module = function.__module__

        def load_overload(self, signature: Any, context: Any) -> Any:
            try:
                # Numba would first import its whole compiler and SciPy, which loading can spare.
                rtsys.initialize(context)
                if (found := self._load_overload(signature, context)) is None:
                    notice_compilation(self.module)
                return found
            except _UNUSABLE_FILE:
                with suppress(OSError, *_CHANGED):
                    self.flush()
            except _CHANGED as error:
                _warn(error)
            return None

        def save_overload(self, signature: Any, result: Any) -> None:
            try:
                with suppress(*_UNUSABLE_FILE):
                    super().save_overload(signature, result)
            except _CHANGED as error:
                _warn(error)

    return Cache


@cache
def _build_digest() -> str:
    """Return a hash of all that the machine code depends on, for the names of the cache's files.

    Numba only notices edits to a function's own file. It also lets unlike machines that share a
    folder, and compile at the same moment, overwrite each other's code.
    """
    from numba.core.registry import cpu_target

    machine = numba.__version__, cpu_target.target_context.codegen().magic_tuple()
    digest = hashlib.sha256(repr(machine).encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def _warn(cause: Exception | str) -> None:
    global _has_warned
    if _has_warned:
        return
    _has_warned = True
    message = (
        f"layerscope may be slow to start, since Numba {numba.__version__} has changed what its "
        f"cache of machine code relies on ({cause}). What is recorded is the same. Use the newest "
        "layerscope, or an older Numba."
    )
    with suppress(LayerscopeWarning):  # A filter that makes errors of warnings must not stop it.
        warnings.warn(message, LayerscopeWarning, stacklevel=2)
