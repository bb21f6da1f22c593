"""Monkey patches for the functions of other libraries and of the user's objects, with an undo.

Several recorders may patch the same function and close in any order. `when_imported` delays a patch
until the user has imported the library.
"""

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import FunctionType, MethodType, ModuleType
from typing import Any

Function = Callable[..., Any]
Undo = Callable[[], None]

_UNDONE, _LISTENING = "_layerscope_undone", "_layerscope_listening"
_REPLACED = "_layerscope_replaced"


def call_before(owner: Any, name: str, listener: Callable[..., object]) -> Undo:
    """Patch ``owner.name`` so that ``listener`` is called first, with the same arguments.

    Returns the function that removes the patch.
    """
    original, listeners = getattr(owner, name), [listener]

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        for notify in listeners:
            notify(*args, **kwargs)
        return original(*args, **kwargs)

    vars(patched)[_LISTENING] = id(patched)
    restore = substitute(owner, name, patched)

    def undo() -> None:
        listeners.clear()
        restore()

    return undo


def without_listeners(function: Any) -> Any:
    """Return the function below any patches that `call_before` has put on it."""
    while isinstance(function, FunctionType) and vars(function).get(_LISTENING) == id(function):
        function = vars(function)["__wrapped__"]
    return function


def substitute(owner: Any, name: str, patched: Function) -> Undo:
    """Set ``owner.name`` to ``patched``, and return the function that restores the original.

    If another patch has been put on top in the meantime, ``patched`` stays in the chain until that
    one is undone too. So it must be harmless when called after its own undo.
    """
    replaced = vars(owner).get(name)

    def undo() -> None:
        # The mark includes the id, because `functools.wraps` copies it to wrappers of this one.
        vars(patched)[_UNDONE] = id(patched), replaced
        # Remove undone patches from the top. One that is under a live patch has to stay.
        top = vars(owner).get(name)
        while (mark := getattr(top, "__dict__", {}).get(_UNDONE)) and mark[0] == id(top):
            _put(owner, name, top := mark[1])

    _put(owner, name, patched)
    return undo


def _put(owner: Any, name: str, value: Any) -> None:
    """Set an attribute, or delete it if the value is None.

    For an instance this writes to ``__dict__`` directly, because Keras's ``Layer.__setattr__``
    would track the wrapper and save it with the model.
    """
    if not isinstance(owner, type):
        if value is None:
            del vars(owner)[name]
        else:
            vars(owner)[name] = value
    elif value is None:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


class Patches:
    """A set of function wrappers that are removed together."""

    def __init__(self) -> None:
        self._active = True
        self._undos: dict[tuple[int, str], Undo] = {}

    def wrap(self, owner: Any, name: str, around: Function, as_method: bool = False) -> None:
        """Make each call of ``owner.name(...)`` a call of ``around(original, ...)``.

        An earlier wrapper of this set on the same attribute is replaced. With ``as_method``, the
        wrapper of an instance's method is a bound method too, for code that tells the two apart.
        """
        if undo_earlier := self._undos.pop((id(owner), name), None):
            undo_earlier()
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs) if self._active else original(*args, **kwargs)

        # Keras reads the signature of `call`, and the second mark stops TensorFlow's AutoGraph from
        # rewriting the recorder.
        vars(wrapper).update(__signature__=inspect.signature(original), autograph_info__=None)
        replaced = vars(owner).get(name)
        is_method = as_method and (replaced is None or inspect.ismethod(replaced))
        patched = _bound(wrapper, owner) if is_method else wrapper
        vars(patched)[_REPLACED] = id(patched), replaced
        self._undos[id(owner), name] = substitute(owner, name, patched)

    def keep_out_of_copies(self, owner: Any) -> None:
        """Leave all wrappers out of the pickles and deep copies of an object's attributes.

        A copy that had them would call the methods of the original.
        """

        def state(original: Function) -> Any:
            return _unwrapped(found) if isinstance(found := original(), dict) else found

        def deep_copy(original: Function, memo: Any) -> Any:
            made = original(memo)
            attributes: dict[str, Any] = made.__dict__
            kept = _unwrapped(attributes)
            attributes.clear()
            attributes.update(kept)
            return made

        self.wrap(owner, "__getstate__", state)
        if hasattr(owner, "__deepcopy__"):
            self.wrap(owner, "__deepcopy__", deep_copy)

    def undo(self) -> None:
        """Remove all the wrappers. Any that is still referenced just calls the original from now
        on.
        """
        self._active = False
        while self._undos:
            self._undos.popitem()[1]()


def _bound(function: Function, owner: Any) -> Function:
    """Return a function as a bound method of an object, with the same arguments."""

    @functools.wraps(function)
    def method(_: Any, /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    signature = inspect.signature(function)
    given = list(signature.parameters.values())
    kind = min([inspect.Parameter.POSITIONAL_OR_KEYWORD, *(each.kind for each in given)])
    vars(method)["__signature__"] = signature.replace(
        parameters=[inspect.Parameter("self", kind), *given]
    )
    return MethodType(method, owner)


def _unwrapped(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return an object's attributes as they would be without the wrappers of any `Patches`."""
    kept = {}
    for name, given in attributes.items():
        value = given
        while inspect.isroutine(value) and getattr(value, _REPLACED, [0])[0] == id(value):
            value = getattr(value, _REPLACED)[1]
        if value is not None or given is None:
            kept[name] = value
    return kept


def when_imported(name: str, action: Callable[[], object]) -> Undo:
    """Call ``action`` once the module has been imported, or at once if it already is.

    Returns the function that cancels the wait.
    """
    finder = _Finder(name, action)
    if sys.modules.get(name) is None:
        sys.meta_path.insert(0, finder)
    else:
        action()
    return finder.remove


class _Finder:
    """An import hook on ``sys.meta_path`` that calls an action after one module has been
    imported.
    """

    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self._name, self._action = name, action
        self._searching = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        """Return the module's real spec with its loader wrapped, or None for any other module."""
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec, self._on_loaded)  # type: ignore[assignment]
        return spec

    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def _on_loaded(self) -> None:
        if self in sys.meta_path:
            self.remove()
            self._action()


class _Loader:
    """A wrapper around a module's loader that calls a function after the module's code has run.

    It puts the real loader back first, so the module keeps no trace of it.
    """

    def __init__(self, spec: ModuleSpec, on_loaded: Callable[[], None]) -> None:
        self._spec, self._on_loaded = spec, on_loaded
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._on_loaded()
