"""The piece of a distributed tensor that this rank holds. Nothing here talks to another rank."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from layerscope._frameworks.torch.ranks.internals import (
    UNREDUCED,
    loaded_class,
    local_box,
    local_tensor,
    partitioner_of,
    settled,
)


class ShardError(Exception):
    """This rank's values are no piece of the tensor; the message says why."""


class Local(NamedTuple):
    tensor: Tensor
    part: int
    parts: int
    offset: tuple[int, ...]
    full_shape: tuple[int, ...]
    # Whether this rank is the one, of all that hold this part, that stores it.
    owner: bool


def is_dtensor(tensor: object) -> bool:
    return isinstance(tensor, loaded_class("torch.distributed.tensor", "DTensor"))


def is_split(tensor: Tensor | None) -> bool:
    return tensor is not None and (is_dtensor(tensor) or partitioner_of(tensor) is not None)


def local_values(tensor: Tensor) -> Tensor:
    """Return the numbers that are here, whatever they stand for."""
    return settled(local_tensor(tensor) if is_dtensor(tensor) else tensor)


def local_part(tensor: Any) -> Local:
    if reason := partitioner_of(tensor):
        raise ShardError(reason)
    shape = tuple(tensor.shape)
    if not is_dtensor(tensor):
        first = not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0
        return Local(settled(tensor), 0, 1, (0,) * len(shape), shape, first)
    mesh, placements = tensor.device_mesh, tuple(tensor.placements)
    part, parts = part_of(mesh, placements)
    offset, owner = _position(shape, mesh, placements)
    return Local(local_values(tensor), part, parts, offset, shape, owner)


def part_of(mesh: Any, placements: Sequence[Any]) -> tuple[int, int]:
    """Return which of how many different pieces this rank holds."""
    if (coordinate := mesh.get_coordinate()) is None:
        raise ShardError("it lies on other ranks")
    part, parts = 0, 1
    for place, size, placement in zip(coordinate, mesh.shape, placements, strict=True):
        if placement.is_partial() and size > 1:
            raise ShardError(UNREDUCED)
        if not placement.is_replicate():
            part, parts = part * size + place, parts * size
    return part, parts


@lru_cache(maxsize=4096)
def _position(
    shape: tuple[int, ...], mesh: Any, placements: tuple[Any, ...]
) -> tuple[tuple[int, ...], bool]:
    copies = zip(mesh.get_coordinate(), placements, strict=True)
    owner = not any(place for place, placement in copies if placement.is_replicate())
    with torch.device("cpu"):
        return local_box(shape, mesh, placements)[1], owner
