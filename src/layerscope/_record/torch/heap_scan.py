"""Searches Python's heap and call stack for models and optimizers, and for their variable names."""

import gc
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import compress, islice
from traceback import walk_stack
from types import FrameType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.distributed_internals import sharded_inner
from layerscope._frameworks.torch.partitions.lookup import with_views
from layerscope._frameworks.torch.pipelining import stages_in
from layerscope._frameworks.torch.sharding import true_parameters
from layerscope._frameworks.torch.structure import unwrap
from layerscope._record.torch.wrappers import (
    is_built,
    looks_like_optimizer,
    parameters_of,
    parts_of,
    unwrap_optimizer,
)

# How many items of a list or dict are looked at for names.
_MOST_ITEMS = 64
_TRAINERS = ("transformers.trainer", "lightning.pytorch", "pytorch_lightning")


class HeapScan:
    """All PyTorch models and optimizers that exist at one moment, with their variables' names.

    It reads the whole heap, so it is made only when a new model turns up. Names come from the
    frames inside ``outermost``.

    Attributes:
        wrappers: The objects that may wrap an optimizer.
        trainer_step: The ``global_step`` of a Transformers or Lightning trainer, if one is running.
    """

    def __init__(self, outermost: FrameType | None) -> None:
        found = gc.get_objects()
        types = list(map(type, found))
        # By id, since a metaclass can make its classes unhashable.
        kinds = dict(zip(map(id, types), types, strict=True))
        steppers = {key for key, kind in kinds.items() if looks_like_optimizer(kind)}
        wanted = steppers | {key for key, kind in kinds.items() if issubclass(kind, nn.Module)}
        found = list(compress(found, map(wanted.__contains__, map(id, types))))
        # Some modules are still inside their constructor, or it raised.
        modules = [x for x in found if _is(x, nn.Module) and internals.is_initialised(x)]
        children = {id(child) for module in modules for child in module.children()}
        self._roots = [module for module in modules if id(module) not in children]
        self.wrappers = [x for x in found if id(type(x)) in steppers]
        self._wrapper_ids = set(map(id, self.wrappers))
        optimizers = with_views(
            x for x in self.wrappers if is_built(x) and unwrap_optimizer(x) is x
        )
        shares = [part for x in optimizers for part in (sharded_inner(x), *parts_of(x))]
        self._optimizers = [x for x in optimizers if x not in shares]
        self._names: dict[int, str] = {}
        # By optimizer, the position of its variable, which gives the order they were created in.
        self._positions: dict[int, int] = {}
        self.trainer_step: int | None = None
        for frame, _ in walk_stack(None):
            if frame is outermost:
                break
            self._read_names(frame)

    def name_of(self, model: nn.Module) -> str | None:
        """Return the name of a variable on the call stack that holds this model, if any does."""
        return self._names.get(id(model))

    def model_around(self, part: nn.Module | Tensor) -> nn.Module | None:
        """Return the whole model that a layer or parameter belongs to."""
        members = nn.Module.parameters if isinstance(part, Tensor) else nn.Module.modules
        owners = [unwrap(top) for top in self._roots if any(x is part for x in members(top))]
        return max(
            owners,
            key=lambda top: (id(top) in self._names, len(list(top.parameters()))),
            default=part if isinstance(part, nn.Module) else None,
        )

    def optimizers_of(self, models: Iterable[nn.Module]) -> list[Optimizer]:
        """Return the optimizers that hold any parameter of these models."""
        keys = {id(parameter) for model in models for parameter in true_parameters(model)}
        holders = [x for x in self._optimizers if not keys.isdisjoint(parameters_of(x))]
        return sorted(holders, key=lambda optimizer: self._positions.get(id(optimizer), 0))

    def models_in_training(self) -> list[nn.Module]:
        """Return the models that a variable on the call stack holds, and that have an optimizer."""
        named = {id(top): top for top in map(unwrap, self._roots) if id(top) in self._names}
        return [model for model in named.values() if self.optimizers_of([model])]

    def stages_beside(self, model: nn.Module) -> list[nn.Module]:
        """Return all this rank's stages of a pipeline, if the model is or holds one of them."""
        groups = [stage.group for stage in stages_in([model])]
        stages = stages_in(self._roots) if groups else []
        return [stage.module for stage in stages if stage.group in groups]

    def _read_names(self, frame: FrameType) -> None:
        """Note the names that one frame has for models and optimizers.

        Outer frames are read later, so the names in the user's own code win.
        """
        home = str(frame.f_globals.get("__name__"))
        if home.partition(".")[0] in ("torch", "layerscope"):
            return
        variables = {k: v for k, v in frame.f_globals.items() if k in frame.f_code.co_names}
        variables |= frame.f_locals
        if home.startswith(_TRAINERS):
            self._note_trainer(variables.get("self"))
        named = [pair for name, value in variables.items() for pair in _with_members(name, value)]
        for place, (name, value) in reversed(list(enumerate(named))):
            if id(value) in self._wrapper_ids:
                self._positions[id(unwrap_optimizer(value))] = place
            elif _is(value, nn.Module) and internals.is_initialised(value):
                known = self._names.get(id(unwrap(value)), "model")
                self._names[id(unwrap(value))] = known if name == "self" else name

    def _note_trainer(self, owner: Any) -> None:
        """Take ``trainer_step`` from a frame's ``self``, if that is a trainer."""
        for home in _TRAINERS:
            if _is(owner, getattr(sys.modules.get(home), "Trainer", ())):
                counter = owner.state if home == _TRAINERS[0] else owner
                self.trainer_step = counter.global_step


def _with_members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield a variable's name and value, then those of its items or attributes, one level deep."""
    yield name, value
    if _is(value, (list, tuple)):
        yield from ((f"{name}_{i}", item) for i, item in enumerate(islice(value, _MOST_ITEMS)))
    elif _is(value, dict):
        items = islice(dict.items(value), _MOST_ITEMS)
        yield from ((key if _is(key, str) else name, item) for key, item in items)
    elif not _is(value, (nn.Module, ModuleType, type)) and type(value).__dictoffset__:
        with suppress(AttributeError):
            yield from object.__getattribute__(value, "__dict__").items()


def _is(value: object, kind: Any) -> bool:
    """Like ``isinstance``, but without reading ``__class__``, which would load a lazy proxy."""
    return issubclass(type(value), kind)
