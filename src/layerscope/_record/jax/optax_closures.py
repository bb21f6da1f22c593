"""Looks inside an optax optimizer, for its Adams and its clipping.

An optimizer is a nest of closures, and its state tells neither Adam's settings nor which gradient
Adam was given. So `WrappingCopier` copies the nest, with wrappers around those parts.
"""

import copy
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any, cast

from layerscope._frameworks.identify import is_a
from layerscope._frameworks.patches import Function

_ADAMS = ("scale_by_adam", "scale_by_amsgrad", "scale_by_radam")
_CLIPS = ("clip", "clip_by_global_norm", "clip_by_block_rms", "adaptive_grad_clip")
# What follows one of these is given updates, and no longer gradients.
_SCALINGS = ("scale", "trace", "ema")
# The optimizers whose settings can be read through `inject_hyperparams`.
_INJECTED_ADAMS = (*_ADAMS, "adam", "adamw", "amsgrad", "radam", "lamb")
# SAM's inner optimizer, whose moves are undone.
_UPHILL = "adv_optimizer"


class WrappingCopier:
    """Copies an optimizer's ``update``, with wrappers around its Adams and its gradients' clipping.

    Only optax's own functions are opened, and only what leads to a wrapper is copied. A wrapper is
    called with the original function and its arguments. ``around_flatten`` is for
    ``optax.flatten``, inside which the gradients are one vector.
    """

    def __init__(
        self, around_adam: Function, around_clip: Function, around_flatten: Function
    ) -> None:
        self._around_adam, self._around_clip = around_adam, around_clip
        self._around_flatten = around_flatten
        self._has_gradients = True
        self._open: set[int] = set()

    def copy_of(self, value: Any) -> Any:
        """Return a part of an optimizer with the wrappers, or itself if it needs none."""
        if id(value) in self._open:
            return value
        self._open.add(id(value))
        made = self._copy_of(value)
        self._open.remove(id(value))
        return made

    def _copy_of(self, value: Any) -> Any:
        if isinstance(value, FunctionType) and is_optaxs(value):
            return self._function(value)
        if isinstance(value, MethodType) and is_optaxs(value):
            owner = self.copy_of(value.__self__)
            return value if owner is value.__self__ else MethodType(value.__func__, owner)
        if isinstance(value, tuple) and getattr(value, "_fields", None) == ("init", "update"):
            update = self.copy_of(value[1])
            return value if update is value[1] else cast(Any, value)._replace(update=update)
        if isinstance(value, tuple | list):
            items = list(map(self.copy_of, value))
            return getattr(value, "_make", type(value))(items) if _differ(items, value) else value
        if isinstance(value, dict):
            # The branches of a partition run side by side, and those of a chain in turn.
            branches = {key: copy.copy(self) for key in value}
            items = [branch.copy_of(value[key]) for key, branch in branches.items()]
            self._has_gradients &= all(branch._has_gradients for branch in branches.values())
            return dict(zip(value, items, strict=True)) if _differ(items, value.values()) else value
        is_optimizer = is_optaxs(type(value)) and hasattr(value, "update")
        if is_optimizer and (attributes := self.copy_of(vars(value))) is not vars(value):
            value = copy.copy(value)
            vars(value).update(attributes)
        return value

    def _function(self, function: FunctionType) -> Any:
        maker, is_update = maker_of(function), function.__name__ == "update_fn"
        if is_update and maker in _CLIPS and self._has_gradients:
            return partial(self._around_clip, function)
        self._has_gradients &= not (is_update and maker.startswith(_SCALINGS))
        if is_update and maker in _ADAMS:
            return partial(self._around_adam, function)
        cells, enclosed = list(function.__closure__ or ()), enclosed_by(function)
        for index, name in enumerate(function.__code__.co_freevars):
            old = enclosed.get(name)
            if name == "inner_factory" and is_update:  # That of `inject_hyperparams`.
                cells[index] = CellType(partial(copy.copy(self)._made_by, enclosed[name]))
                self._has_gradients = False
            elif name != _UPHILL and (new := self.copy_of(old)) is not old:
                cells[index] = CellType(new)
        if not _differ(cells, function.__closure__ or ()):
            return function
        made = FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, tuple(cells)
        )
        made.__kwdefaults__ = function.__kwdefaults__
        is_flatten = maker == "flatten" and function.__name__.startswith("update")
        return partial(self._around_flatten, made) if is_flatten else made

    def _made_by(self, factory: Function, /, **settings: Any) -> Any:
        return copy.copy(self).copy_of(factory(**settings))


def transformation_of(optimizer: Any) -> Any:
    """Return the optax transformation of an ``nnx.Optimizer``, or any other optimizer itself."""
    return optimizer.tx if is_a(optimizer, "flax.nnx", "Optimizer") else optimizer


def adam_settings(optimizer: Any) -> list[dict[str, float]]:
    """Return one group with the ``eps`` and ``b2`` of an optimizer's Adams, if they all agree."""
    found = []
    for function in (part for part in parts_of(optimizer) if isinstance(part, FunctionType)):
        settings = enclosed_by(function)
        if getattr(settings.get("inner_factory"), "__name__", None) in _INJECTED_ADAMS:
            if "numeric_hps" in settings:
                found.append(settings["numeric_hps"] | settings.get("other_hps", {}))
        elif function.__name__ == "update_fn" and maker_of(function) in _ADAMS:
            found.append(settings)
    group = {}
    for name in ("eps", "b2"):
        values = [each.get(name) for each in found]
        if all(isinstance(value, int | float) for value in values) and len(set(values)) == 1:
            group[name] = float(found[0][name])
    return [group] if group else []


def parts_of(optimizer: Any) -> Iterator[Any]:
    """Yield the functions and objects of optax's that an optimizer holds, the outermost first."""
    return _parts_in([optimizer.init, optimizer.update], set())


def _parts_in(value: Any, seen: set[int]) -> Iterator[Any]:
    if id(value) in seen:
        return
    seen.add(id(value))
    members: Any = value if isinstance(value, tuple | list) else ()
    if isinstance(value, FunctionType) and is_optaxs(value):
        yield value
        members = [member for name, member in enclosed_by(value).items() if name != _UPHILL]
    elif isinstance(value, MethodType) and is_optaxs(value):
        yield value.__self__
        members = vars(value.__self__).values()
    elif isinstance(value, dict):
        members = value.values()
    for member in members:
        yield from _parts_in(member, seen)


def is_optaxs(value: Any) -> bool:
    """Tell whether optax defines a function or a class."""
    return str(value.__module__).startswith("optax.")


def maker_of(function: FunctionType) -> str:
    """Return the name of the outermost function in which a closure is defined."""
    return function.__code__.co_qualname.partition(".")[0]


def enclosed_by(function: FunctionType) -> dict[str, Any]:
    """Return the variables of a function's closure that have been given a value."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    found = {}
    for name, cell in cells:
        with suppress(ValueError):
            found[name] = cell.cell_contents
    return found


def _differ(new: Any, old: Any) -> bool:
    return any(a is not b for a, b in zip(new, old, strict=True))
