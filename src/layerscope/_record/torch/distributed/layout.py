"""Works out which part of the global batch this rank has, and how the ranks split the model."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from layerscope._frameworks.torch.distributed_internals import (
    FsdpParameter,
    hides_placement,
    is_split_by_hand,
    spec_before_to_local,
)
from layerscope._frameworks.torch.sharding import ShardError, is_dtensor, part_of

_IN_DOUBT = (
    "no autograd graph shows whether tensor parallelism splits it or copies it, as in frozen or "
    "compiled layers, or after a collective operation by hand"
)


class UnknownPlacementError(ShardError):
    """Raised when this rank's values might be either a part of the tensor or a replica of it."""


class PartIndex(NamedTuple):
    """Says that this rank has part number ``part`` out of ``parts``."""

    part: int = 0
    parts: int = 1

    def then(self, inner: tuple[int, int]) -> "PartIndex":
        """Return the index after each part is split again and this rank takes piece ``inner``."""
        return PartIndex(self.part * inner[1] + inner[0], self.parts * inner[1])


class ParallelLayout(NamedTuple):
    """This rank's position in each kind of parallelism: data (``batch``), tensor and pipeline."""

    batch: PartIndex = PartIndex()
    # Its index among the tensor-parallel ranks, which work on the same part of the batch.
    model: PartIndex = PartIndex()
    # Whether all split weights are trained, so that their results have an autograd graph.
    traceable: bool = False
    # Its pipeline stage, if ranks may hold different weights under the same name.
    stage: PartIndex = PartIndex()
    # Whether some weights are tensor-parallel partitions without being DTensors, as in Megatron.
    split_by_hand: bool = False

    def of_plain(self, tensor: Tensor, is_batch: bool, in_graph: bool) -> PartIndex:
        """Return which part of a layer's input or output this rank has, when that is not a DTensor.

        Under tensor parallelism, the autograd graph is searched for the DTensors that it came from.
        Raises `ShardError` if that gives no answer.
        """
        if self.split_by_hand:
            raise UnknownPlacementError(_IN_DOUBT)
        if self.model.parts == 1 or is_batch:
            return self.batch
        if in_graph or not (tensor.grad_fn or torch.is_grad_enabled()):
            raise UnknownPlacementError(_IN_DOUBT)
        specs = list(specs_behind(tensor))
        known = [spec for spec in specs if spec is not None]
        if any(placement.is_partial() for spec in known for placement in spec.placements):
            raise ShardError("it is computed from a Partial DTensor")
        pieces = {part_of(spec.mesh, spec.placements) for spec in known}
        piece = max(pieces, key=lambda piece: piece[1], default=PartIndex())
        # It is a part if any source is split, but a replica only if all sources are known to be.
        if piece[1] == 1 and (len(known) < len(specs) or not (known or self.traceable)):
            raise UnknownPlacementError(_IN_DOUBT)
        return self.batch.then(piece)


def find_layout(
    world: PartIndex,
    parameters: Sequence[Any],
    managed: Iterable[FsdpParameter],
    ddp: Any,
    pipeline: Any = None,
) -> ParallelLayout:
    """Return this rank's layout, from the parameters' device meshes and from FSDP or DDP.

    ``pipeline`` is the process group of a pipeline whose stages have names of their own.
    """
    data_meshes = {id(entry.parameter): entry.data_mesh for entry in managed}
    # The size of each mesh dimension that splits the model, by how far apart its ranks are.
    splits: dict[int, int] = {}
    meshes = {(p.device_mesh, data_meshes.get(id(p))) for p in parameters if is_dtensor(p)}
    for mesh, data_mesh in meshes:
        splits |= _dimensions(mesh).items() - (_dimensions(data_mesh) if data_mesh else {}).items()
    batch, model = _divide(world, splits)
    # FSDP's mesh or DDP's group takes precedence, since other ranks may be other pipeline stages.
    if data_meshes:
        batch, mesh = PartIndex(), max(data_meshes.values(), key=lambda mesh: mesh.size())
        for place in zip(mesh.get_coordinate(), mesh.shape, strict=True):
            batch = batch.then(place)
    elif ddp is not None:
        batch = PartIndex(ddp.process_group.rank(), ddp.process_group.size())
    elif pipeline is not None:
        batch = _divide(world, splits | _group_dimension(pipeline))[0]
    traceable = all(p.requires_grad for p in parameters if is_dtensor(p))
    by_hand = any(is_split_by_hand(p) for p in parameters)
    stage = PartIndex()
    if batch.parts * model.parts < world.parts:
        # The ranks outside that mesh or group hold other weights.
        group = None if ddp is None else ddp.process_group
        shared = _dimensions(mesh) if data_meshes else _group_dimension(group)
        stage = _divide(world, splits | shared)[0]
    return ParallelLayout(batch, model, traceable, stage, by_hand)


def _divide(world: PartIndex, dimensions: dict[int, int]) -> tuple[PartIndex, PartIndex]:
    """Return this rank's index across some mesh dimensions, and its index along them.

    The first index counts the groups of ranks, and the second is the rank's position in its group.
    """
    across, along = world, PartIndex()
    for spacing, size in sorted(dimensions.items(), reverse=True):
        above, below = divmod(across.part, spacing * size)
        along = along.then((below // spacing, size))
        across = PartIndex(above * spacing + below % spacing, max(across.parts // size, 1))
    return across, along


def _group_dimension(group: Any) -> dict[int, int]:
    """Return a process group, or None, in the form that `_dimensions` gives."""
    ranks = [] if group is None else dist.get_process_group_ranks(group)
    return {abs(ranks[1] - ranks[0]): len(ranks)} if len(ranks) > 1 else {}


def _dimensions(mesh: Any) -> dict[int, int]:
    """Return the size of each dimension of a device mesh, keyed by the step between its ranks."""
    ranks = mesh.mesh
    return {
        abs(int(ranks.select(axis, 1).flatten()[0] - ranks.flatten()[0])): size
        for axis, size in enumerate(ranks.shape)
        if size > 1
    }


def specs_behind(tensor: Tensor) -> Iterator[Any]:
    """Yield the specs of the nearest DTensors behind a tensor, and None for each unknown one."""
    waiting, seen = [tensor.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if (spec := spec_before_to_local(node)) is not None or hides_placement(node):
            yield spec
        else:
            waiting += [earlier for earlier, _ in node.next_functions]
