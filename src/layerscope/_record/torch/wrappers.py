"""Tells an optimizer that wraps another from one that does the work, by what it holds and calls."""

import inspect
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from layerscope._frameworks.torch.distributed_internals import sharded_inner
from layerscope._frameworks.torch.partitions.lookup import is_deepspeed_wrapper, known_view

# The wrappers of these packages only pass the call on, or have a probe of their own.
_TRAINERS = {"accelerate", "deepspeed", "lightning", "lightning_fabric", "pytorch_lightning"}
_MOST_HELD = 64
_DEEPEST = 8


def _by_class(test: Callable[[type], bool]) -> Callable[[type], bool]:
    """Return a test of classes that remembers its answers."""
    return lru_cache(256)(test)


def parameters_of(optimizer: Optimizer) -> dict[int, Tensor]:
    """Return an optimizer's parameters, by id."""
    return {id(member): member for group in optimizer.param_groups for member in group["params"]}


def unwrap_optimizer(optimizer: Any) -> Any:
    """Return the optimizer that does the work inside any wrappers, if there is just one."""
    if _works_alone(type(optimizer)):
        return known_view(optimizer)
    workers = workers_in(optimizer)
    return workers[0] if len(workers) == 1 else optimizer


def workers_in(optimizer: Any) -> list[Any]:
    """Return the optimizers that do the work inside an object, or else the object itself."""
    return [each for each, is_wrapper in nesting(optimizer) if not is_wrapper]


def nesting(optimizer: Any, outer: tuple[int, ...] = ()) -> Iterator[tuple[Any, bool]]:
    """Yield an object and the optimizers in it, from the outside in, and whether each wraps any."""
    optimizer, outer = known_view(optimizer), (*outer, id(optimizer))
    inner = [x for x in _wrapped_by(optimizer) if id(x) not in outer and len(outer) < _DEEPEST]
    yield optimizer, bool(inner)
    for each in inner:
        yield from nesting(each, outer)


def parts_of(optimizer: Any) -> list[Optimizer]:
    """Return the optimizers to which a working one hands shares of its own parameters."""
    parts = [] if _works_alone(type(optimizer)) else _held_by(optimizer)
    own = parameters_of(optimizer).keys() if parts else set()
    return [x for x in parts if is_built(x) and parameters_of(x).keys() <= own]


def is_built(optimizer: Any) -> bool:
    """Tell whether this is an `Optimizer` with groups, as one whose constructor raised is not."""
    return issubclass(type(optimizer), Optimizer) and bool(vars(optimizer).get("param_groups"))


def looks_like_optimizer(kind: type) -> bool:
    """Tell whether a class is an `Optimizer`, or has the methods of one."""
    if issubclass(kind, Optimizer):
        return True
    others = ("zero_grad", "param_groups", "__getattr__")
    return _defines(kind, "step") and _may_wrap(kind) and any(_defines(kind, x) for x in others)


def is_wrapper_of(holder: Any, optimizer: Optimizer) -> bool:
    """Tell whether an object whose method steps an optimizer is a wrapper, and no training loop."""
    if holder is optimizer or not any(x is optimizer for x in workers_in(holder)):
        return False
    has_model = any(issubclass(type(x), nn.Module) for x in _attributes(holder))
    return looks_like_optimizer(type(holder)) or not has_model


@_by_class
def is_trainers(kind: type) -> bool:
    """Tell whether a class is a trainer's wrapper, such as Accelerate's or Lightning's."""
    homes = (str(base.__module__).partition(".")[0] for base in kind.__mro__)
    return not _TRAINERS.isdisjoint(homes)


def _wrapped_by(holder: Any) -> list[Any]:
    """Return the optimizers and wrappers that an object passes its whole step on to."""
    kind: type = type(holder)
    if is_trainers(kind):
        may_wrap = issubclass(kind, Optimizer) or is_deepspeed_wrapper(holder)
        inner = getattr(holder, "optimizer", None) if may_wrap else None
        return [inner] if isinstance(inner, Optimizer) or _wrapped_by(inner) else []
    if _works_alone(kind) or not _may_wrap(kind) or sharded_inner(holder) is not None:
        return []
    held = _held_by(holder)
    if not (held and is_built(holder)):
        return held
    # One that has parameters of its own, or shares them out, is itself the optimizer to watch.
    own = parameters_of(holder).keys()
    whole = [x for x in held if not is_built(x) or own <= parameters_of(x).keys()]
    return whole if len(whole) == 1 else []


def _held_by(holder: Any) -> list[Any]:
    """Return what looks like an optimizer among an object's attributes, and in lists of them."""
    found: dict[int, Any] = {}
    for value in _attributes(holder):
        kind = type(value)
        members = value.values() if kind is dict else value if kind in (list, tuple) else [value]
        for member in islice(members, _MOST_HELD):
            if member is holder or not _is_optimizer_type(type(member)):
                break
            holds_one = any(_is_optimizer_type(type(x)) for x in _attributes(member))
            if holds_one or issubclass(type(member), Optimizer):
                found[id(member)] = member
    return list(found.values())


_is_optimizer_type = _by_class(looks_like_optimizer)


def _attributes(holder: Any) -> list[Any]:
    """Return the values of an object's own attributes, without running any of its code."""
    try:
        return list(object.__getattribute__(holder, "__dict__").values())
    except AttributeError:
        return []


def _may_wrap(kind: type) -> bool:
    return not issubclass(kind, nn.Module | LRScheduler | type)


def _defines(kind: type, name: str) -> bool:
    return any(name in vars(base) for base in kind.__mro__)


@_by_class
def _works_alone(kind: type) -> bool:
    """Tell whether a class is an `Optimizer` none of whose methods calls another one's ``step``."""
    if not issubclass(kind, Optimizer) or is_trainers(kind):
        return False
    return not stepping_methods(kind)


def stepping_methods(kind: type) -> list[str]:
    """Return the names of the methods, other than PyTorch's own, that may call a ``step``."""
    bases = (base for base in kind.__mro__ if not str(base.__module__).startswith("torch.optim."))
    return [
        name
        for base in bases
        for name, x in vars(base).items()
        if isinstance(x, FunctionType) and _names_step(getattr(inspect.unwrap(x), "__code__", None))
    ]


def _names_step(code: Any) -> bool:
    return isinstance(code, CodeType) and (
        "step" in code.co_names or any(map(_names_step, code.co_consts))
    )
