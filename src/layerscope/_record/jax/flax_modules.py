"""Hooks the calls of Flax modules, both Linen and NNX, and finds each module's path in its model.

The hooks are on classes, because Flax's transformations create new instances in every trace.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from layerscope._frameworks.identify import is_a
from layerscope._frameworks.jax import trees
from layerscope._frameworks.patches import Undo, substitute
from layerscope._record.jax import features

# Called in place of a module's method, with the module, the bound method and the arguments.
Around = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class ModuleTree(Protocol):
    """The modules and weights of the model whose outermost call is running."""

    leaves: list[trees.Leaf]

    def path_of(self, module: Any, caller: trees.TreePath) -> trees.TreePath | None:
        """Return a module's path in the model, or None if it cannot be identified as a part of it.

        ``caller`` is the path of the module that is calling it.
        """


class _LinenTree:
    """The `ModuleTree` of a Linen model, whose modules know their paths from their scopes."""

    def __init__(self, module: Any) -> None:
        root = module.scope.root
        self._type, self._depth = type(module), len(root.path)
        variables = root.variables()
        self.leaves = trees.leaves_of({name: variables.get(name) for name in trees.COLLECTIONS})

    def path_of(self, module: Any, caller: trees.TreePath) -> trees.TreePath | None:
        if not is_a(module, "flax.linen", "Module"):
            return None
        path: trees.TreePath = module.scope.path[self._depth :]
        related = isinstance(module, self._type) or issubclass(self._type, type(module))
        # Any other module with an empty path is a separate model, applied from inside this one.
        return path if path or (related and not caller) else None


class _NnxTree:
    """The `ModuleTree` of an NNX model, whose modules are looked up by identity."""

    def __init__(self, module: Any) -> None:
        self.leaves = trees.leaves_of(module)
        self._members: dict[int, tuple[trees.TreePath, Any]] = {}
        self._add_members((), module)

    def path_of(self, module: Any, caller: trees.TreePath) -> trees.TreePath | None:
        if id(module) not in self._members:
            # This is a copy, such as `nnx.scan` and `nnx.remat` make. Match it by its class.
            alike = {
                path
                for path, member in self._members.values()
                if type(member) is type(module) and path[: len(caller)] == caller
            }
            depth = min(map(len, alike), default=0)
            nearest = [path for path in alike if len(path) == depth]
            if len(nearest) != 1:
                return None
            self._add_members(nearest[0], module)
        return self._members[id(module)][0]

    def _add_members(self, prefix: trees.TreePath, module: Any) -> None:
        self._members |= {id(m): ((*prefix, *path), m) for path, m in trees.nnx_modules(module)}


def module_tree_of(module: Any) -> ModuleTree:
    """Return the `ModuleTree` for an outermost call of this module."""
    return _NnxTree(module) if is_a(module, "flax.nnx", "Module") else _LinenTree(module)


def is_dropout(module: Any) -> bool:
    """Tell whether a module is one of Flax's dropout layers, with a rate above zero."""
    is_flaxs = is_a(module, "flax.linen", "Dropout") or is_a(module, "flax.nnx", "Dropout")
    return is_flaxs and isinstance(module.rate, float) and module.rate > 0


class FlaxHooks:
    """The patches on Flax's classes that route every module call through ``around``.

    For Linen, that is ``Module._call_wrapped_method`` (``flax/linen/module.py``). For NNX, it is
    the ``__call__`` of every subclass of ``Module``, and the public methods of the user's own
    subclasses.
    """

    def __init__(self, around: Around) -> None:
        self._around = around
        self._undos: dict[tuple[type, str], Undo] = {}

    def install(self) -> None:
        """Patch the classes that are loaded and not yet patched. A later call covers new ones."""
        if (linen := sys.modules.get("flax.linen")) and features.LINEN.works:
            self._replace(linen.Module, "_call_wrapped_method", self._for_linen)
        if nnx := sys.modules.get("flax.nnx"):
            for kind in set(_descendants(nnx.Module)):
                is_users = not kind.__module__.startswith("flax.")
                for name, method in list(vars(kind).items()):
                    called = name == "__call__" or (is_users and not name.startswith("_"))
                    if called and inspect.isfunction(method):
                        self._replace(kind, name, self._for_nnx)

    def remove(self) -> None:
        """Undo all the patches."""
        while self._undos:
            self._undos.popitem()[1]()

    def _replace(self, kind: type, name: str, hook: Callable[[Any], Any]) -> None:
        if (kind, name) not in self._undos:
            original = vars(kind)[name]
            hooked = functools.wraps(original)(hook(original))
            self._undos[kind, name] = substitute(kind, name, hooked)

    def _for_linen(self, original: Any) -> Any:
        def call(module: Any, method: Any, args: Any, kwargs: Any) -> Any:
            is_setup = getattr(method, "__name__", "") == "setup"
            if is_setup or module.scope is None or module.is_initializing():
                return original(module, method, args, kwargs)
            return self._around(
                module, lambda *given, **named: original(module, method, given, named), args, kwargs
            )

        return call

    def _for_nnx(self, original: Any) -> Any:
        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self._around(module, functools.partial(original, module), args, kwargs)

        return call


def _descendants(kind: type) -> Iterator[type]:
    child: type
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)
