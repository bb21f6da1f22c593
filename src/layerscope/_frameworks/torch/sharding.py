"""Access to sharded tensors and parameters on one rank, without talking to any other rank.

`local_part` gives this rank's shard of a DTensor and its position in the whole. `ParameterTables`
finds the parameters that ``fully_shard`` trains, even while it has swapped gathered copies into the
modules.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from layerscope._frameworks.identify import loaded_class
from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.distributed_internals import (
    UNREDUCED,
    FsdpParameter,
    fsdp_parameters,
    local_box,
    local_tensor,
    partitioner_of,
    sharded_modules,
    wait_for_collective,
)
from layerscope._frameworks.torch.partitions.fragments import (
    FragmentTable,
    any_fragments,
    fragment_tables,
    span_of,
)
from layerscope._frameworks.torch.partitions.fsdp import is_flattened


class ShardError(Exception):
    """Raised when this rank's values cannot be placed in the whole tensor. The message says why."""


class LocalShard(NamedTuple):
    """This rank's shard of a tensor: number ``part`` of ``parts``, at ``offset`` in the whole."""

    tensor: Tensor
    part: int
    parts: int
    offset: tuple[int, ...]
    full_shape: tuple[int, ...]
    # Whether this is the first of the ranks that hold this shard, and so the one that stores it.
    owner: bool


def is_dtensor(tensor: object) -> bool:
    return isinstance(tensor, loaded_class("torch.distributed.tensor", "DTensor"))


def is_split(tensor: Tensor | None) -> bool:
    """Return whether a tensor is a DTensor, or a parameter that another library has partitioned."""
    return tensor is not None and bool(
        is_dtensor(tensor) or partitioner_of(tensor) or span_of(tensor)
    )


def local_values(tensor: Tensor) -> Tensor:
    """Return the plain tensor that this rank holds, whether a shard, a replica or a partial sum."""
    return wait_for_collective(local_tensor(tensor) if is_dtensor(tensor) else tensor)


def local_part(tensor: Any) -> LocalShard:
    """Return this rank's shard of a tensor, which is all of it unless it is a DTensor.

    Raises `ShardError` if the shard's position is unknown.
    """
    if reason := partitioner_of(tensor):
        raise ShardError(reason)
    shape = tuple(tensor.shape)
    if not is_dtensor(tensor):
        first = not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0
        return LocalShard(wait_for_collective(tensor), 0, 1, (0,) * len(shape), shape, first)
    mesh, placements = tensor.device_mesh, tuple(tensor.placements)
    part, parts = part_of(mesh, placements)
    offset, owner = _position(shape, mesh, placements)
    return LocalShard(local_values(tensor), part, parts, offset, shape, owner)


def part_of(mesh: Any, placements: Sequence[Any]) -> tuple[int, int]:
    """Return the index of this rank's shard, and the number of distinct shards."""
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
    """Return the offset of this rank's shard, and whether this is the first rank to hold it."""
    copies = zip(mesh.get_coordinate(), placements, strict=True)
    owner = not any(place for place, placement in copies if placement.is_replicate())
    with torch.device("cpu"):
        return local_box(shape, mesh, placements)[1], owner


Table = Mapping[str, nn.Parameter | None]


class ShardedTable(Table):
    """A live view of a module's own parameters, which shows FSDP's sharded ones, not copies."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self.managed: dict[str, FsdpParameter] = {}

    def __getitem__(self, key: str) -> nn.Parameter | None:
        held = self._table[key]
        return self.managed[key].parameter if key in self.managed else held

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def __len__(self) -> int:
        return len(self._table)


class ParameterTables:
    """Looks up the parameters of the modules under some roots, seeing through ``fully_shard``.

    ``managed`` lists the parameters that FSDP manages. With ``fragments``, the stand-ins of
    `partitions` take the place of what DeepSpeed or FSDP1 has partitioned.
    """

    def __init__(self, *roots: nn.Module, fragments: bool = True) -> None:
        self._tables: dict[int, ShardedTable] = {}
        modules = {id(module): module for root in roots for module in root.modules()}
        self.managed = [
            managed for module in modules.values() for managed in fsdp_parameters(module)
        ]
        if outer := [module for module in sharded_modules() if id(module) not in modules]:
            # `fully_shard` on an enclosing module may manage some of these parameters.
            self.managed += [
                managed
                for module in outer
                if not modules.keys().isdisjoint(map(id, module.modules()))
                for managed in fsdp_parameters(module)
                if any(id(holder) in modules for holder, _ in managed.places)
            ]
        for managed in self.managed:
            for module, key in managed.places:
                table = ShardedTable(internals.own_parameters(module))
                self._tables.setdefault(id(module), table).managed[key] = managed
        self._partitioned: dict[int, FragmentTable] = {}
        if fragments and any_fragments():
            own = {key: internals.own_parameters(module) for key, module in modules.items()}
            self._partitioned = fragment_tables(own)
        self._places = [
            (modules[key], name, fragment)
            for key, table in self._partitioned.items()
            for name, fragment in table.fragments.items()
        ]
        self._originals = {id(fragment.original) for _, _, fragment in self._places}

    def stand_in_for(self, tensor: Tensor) -> Tensor | None:
        """Return the stand-in of a partitioned parameter, given what a layer computes with."""
        if not self._places:
            return None
        base = internals.view_base(tensor)
        if id(tensor) in self._originals or (base is not None and is_flattened(base)):
            for module, name, fragment in self._places:
                own = dict.get(internals.own_parameters(module), name)
                if own is tensor or vars(module).get(name) is tensor:
                    return fragment.stand_in
        return None

    def of(self, module: nn.Module) -> Table:
        """Return a live mapping of a module's own parameters, by name."""
        if id(module) in self._partitioned:
            return self._partitioned[id(module)]
        return self._tables.get(id(module)) or internals.own_parameters(module)

    def parameters(self, module: nn.Module) -> list[nn.Parameter]:
        """Return what ``module.parameters()`` does, but never one of FSDP's gathered copies."""
        if not (self._tables or self._partitioned):
            return list(module.parameters())
        found = (p for part in module.modules() for p in self.of(part).values() if p is not None)
        return list({id(parameter): parameter for parameter in found}.values())


def true_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Return a model's parameters as an optimizer sees them, even in the middle of an FSDP pass."""
    return ParameterTables(model).parameters(model)
