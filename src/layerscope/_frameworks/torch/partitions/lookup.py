"""Finds the `PartitionedOptimizer` that shows an optimizer of DeepSpeed or FSDP1."""

import gc
from collections.abc import Iterable
from typing import Any
from weakref import WeakValueDictionary

from torch.optim import Optimizer

from layerscope._frameworks.torch.partitions import deepspeed, fsdp
from layerscope._frameworks.torch.partitions.optimizer import PartitionedOptimizer

# By the id of the real optimizer, which its view keeps alive.
_views: WeakValueDictionary[int, PartitionedOptimizer] = WeakValueDictionary()


def known_view(optimizer: Any) -> Any:
    """Return the view of an optimizer if a recording has one, and else the optimizer itself."""
    return _views.get(id(optimizer), optimizer)


def is_deepspeed_wrapper(optimizer: Any) -> bool:
    """Tell whether an object is one of DeepSpeed's optimizers, which are not PyTorch's."""
    return issubclass(type(optimizer), deepspeed.wrapper_class())


def with_views(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """Return the optimizers, with a view in place of each that updates flat partitions.

    Nothing leads from an optimizer to what wraps it, so this may search the heap.
    """
    found = list(map(known_view, optimizers))
    plain = [each for each in found if not isinstance(each, PartitionedOptimizer)]
    flattened = [each for each in plain if _holds_flattened(each)]
    of_deepspeed, of_fsdp = deepspeed.wrapper_class(), fsdp.wrapper_class() if flattened else ()
    if not (plain and (of_deepspeed or of_fsdp)):
        return found
    wrappers = [x for x in gc.get_objects() if issubclass(type(x), (of_deepspeed, of_fsdp))]
    modules = [x for x in wrappers if isinstance(x, of_fsdp) and "_modules" in vars(x)]
    made: list[PartitionedOptimizer] = [fsdp.FsdpPartitions(each, modules) for each in flattened]
    for wrapper in filter(is_deepspeed_wrapper, wrappers):
        is_ours = any(vars(wrapper).get("optimizer") is each for each in plain)
        if is_ours and not deepspeed.is_superseded(wrapper):
            made.append(deepspeed.DeepSpeedPartitions(wrapper))
    _views.update({id(view.inner): view for view in made})
    return list(map(known_view, found))


def _holds_flattened(optimizer: Optimizer) -> bool:
    groups = vars(optimizer).get("param_groups") or ()
    return any(fsdp.is_flattened(each) for group in groups for each in group["params"])
