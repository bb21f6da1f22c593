"""Chooses the layers whose tensors a light step checks: all of a small model, or its blocks."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

# A model with more layers than this, not counting those that hold others, is checked by block.
_MOST_LEAVES = 32
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def checked_modules(model: nn.Module) -> set[int]:
    """Return the ids of the modules to check in a model."""
    modules = list(model.modules())
    if sum(next(module.children(), None) is None for module in modules) > _MOST_LEAVES:
        # Dropout makes no NaN.
        modules = [each for each in _down_to_blocks(model) if not isinstance(each, nn.Dropout)]
    return set(map(id, modules))


def _down_to_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield a module and its parts, but not the parts of a block.

    A block is one of several of its type in a container, or else holds no container itself.
    """
    yield module
    children = list(module.children())
    types = Counter(map(type, children)) if isinstance(module, _CONTAINERS) else Counter()
    for child in children:
        is_repeated = types[type(child)] > 1 and not isinstance(child, _CONTAINERS[1:])
        if is_repeated or not any(isinstance(part, _CONTAINERS) for part in child.modules()):
            yield child
        else:
            yield from _down_to_blocks(child)
