"""Tells whether a model's code may change a tensor without raising the tensor's version.

A write through ``.data``, through NumPy or by a kernel of the model's own does that. Nothing in the
tensor shows it afterwards, so the code is searched instead.
"""

import inspect
from collections.abc import Iterable, Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn
from torch.autograd import Function

from layerscope._frameworks.torch import internals

_RAW_ACCESS = frozenset({"data", "data_ptr", "numpy", "untyped_storage"})
_TRUSTED = frozenset({"layerscope", "torch"})
# How many calls deep the search goes from a `forward` or a hook.
_DEEPEST = 3


class RawWriteSearch:
    """A search of layers' ``forward`` methods and hooks, and of what those refer to by name."""

    def __init__(self) -> None:
        # Each function's code with the class that it was searched for, and how deep.
        self._searched: set[tuple[CodeType, int, int]] = set()

    def finds_any(self, modules: Iterable[nn.Module]) -> bool:
        """Tell whether any code that has not been searched before may make such a write."""
        for module in modules:
            hooks = [hook for table in internals.hook_tables(module) for hook in table.values()]
            # A `forward` on the instance usually wraps that of the class.
            forwards = vars(module).get("forward"), _member(type(module), "forward")
            if any(self._search(start, module, _DEEPEST) for start in (*forwards, *hooks)):
                return True
        return False

    def _search(self, value: Any, owner: Any, depth: int) -> bool:
        """Search a callable, in whose code ``self`` is ``owner`` unless it is bound to another."""
        if not callable(value):
            return False
        kind = type(value)
        if kind is partial:
            return self._search(value.func, owner, depth)
        if kind is MethodType:
            return self._search(value.__func__, value.__self__, depth)
        if kind is staticmethod:
            return self._search(value.__func__, owner, depth)
        if issubclass(kind, type):
            return issubclass(value, Function) and not _is_trusted(value)
        if kind is not FunctionType:
            call = None if issubclass(kind, nn.Module) else _member(kind, "__call__")
            return type(call) is FunctionType and self._search(call, value, depth)
        function = inspect.unwrap(value)
        if type(function) is not FunctionType or _is_trusted(function):
            return False
        if (key := (function.__code__, id(type(owner)), depth)) in self._searched:
            return False
        self._searched.add(key)
        names = set(_names_in(function.__code__))
        if not _RAW_ACCESS.isdisjoint(names):
            return True
        others = _referred_to(function, owner, names) if depth else ()
        return any(self._search(other, owner, depth - 1) for other in others)


def _referred_to(function: FunctionType, owner: Any, names: set[str]) -> Iterator[Any]:
    """Yield what some names may stand for: globals, members of global modules, and of ``self``."""
    found = [function.__globals__.get(name) for name in names]
    yield from found
    for package in (x for x in found if type(x) is ModuleType and x.__name__ != "torch"):
        yield from map(vars(package).get, names)
    for name in names:
        yield _member(owner, name)
        # All the classes, since a method may call that of its base.
        yield from (vars(base).get(name) for base in type(owner).__mro__)


def _member(owner: Any, name: str) -> Any:
    return inspect.getattr_static(owner, name, None)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _is_trusted(value: Any) -> bool:
    return str(value.__module__).partition(".")[0] in _TRUSTED
