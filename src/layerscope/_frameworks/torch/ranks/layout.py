"""Works out which part of the global batch this rank has, and how its layers are split."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerscope._frameworks.torch.ranks.internals import Managed, spec_before_to_local
from layerscope._frameworks.torch.ranks.shards import ShardError, is_dtensor, part_of


class Part(NamedTuple):
    part: int = 0
    parts: int = 1

    def then(self, inner: tuple[int, int]) -> "Part":
        return Part(self.part * inner[1] + inner[0], self.parts * inner[1])


class Layout(NamedTuple):
    batch: Part = Part()
    # This rank's place among those that work on the same part of the batch.
    model: Part = Part()
    # Whether all split weights are trained, so that whatever comes from them has a graph.
    traceable: bool = False

    def of_plain(self, tensor: Tensor, is_batch: bool) -> Part:
        """Place a layer's input or output that is no DTensor, though it may come from one."""
        if self.model.parts == 1 or is_batch:
            return self.batch
        if (spec := spec_before_to_local(tensor.grad_fn)) is not None:
            return self.batch.then(part_of(spec.mesh, spec.placements))
        # In doubt it counts as a part, so that a shard is never taken for the whole.
        in_doubt = tensor.grad_fn is None and not (self.traceable and torch.is_grad_enabled())
        pieces = {self.model} if in_doubt else _pieces_behind(tensor)
        return self.batch.then(max(pieces, key=lambda piece: piece[1], default=Part()))


def find_layout(
    world: Part, parameters: Sequence[Any], managed: Iterable[Managed], ddp: Any
) -> Layout:
    data_meshes = {id(entry.parameter): entry.data_mesh for entry in managed}
    # The size of each mesh dimension that splits the model, by how far apart its ranks are.
    splits: dict[int, int] = {}
    meshes = {(p.device_mesh, data_meshes.get(id(p))) for p in parameters if is_dtensor(p)}
    for mesh, data_mesh in meshes:
        splits |= _dimensions(mesh).items() - (_dimensions(data_mesh) if data_mesh else {}).items()
    batch, model = world, Part()
    for spacing, size in sorted(splits.items(), reverse=True):
        above, below = divmod(batch.part, spacing * size)
        model = model.then((below // spacing, size))
        batch = Part(above * spacing + below % spacing, max(batch.parts // size, 1))
    # These know better, since other ranks may hold other stages of a pipeline.
    if data_meshes:
        batch, mesh = Part(), max(data_meshes.values(), key=lambda mesh: mesh.size())
        for place in zip(mesh.get_coordinate(), mesh.shape, strict=True):
            batch = batch.then(place)
    elif ddp is not None:
        batch = Part(ddp.process_group.rank(), ddp.process_group.size())
    return Layout(batch, model, all(p.requires_grad for p in parameters if is_dtensor(p)))


def _dimensions(mesh: Any) -> dict[int, int]:
    ranks = mesh.mesh
    return {
        abs(int(ranks.select(axis, 1).flatten()[0] - ranks.flatten()[0])): size
        for axis, size in enumerate(ranks.shape)
        if size > 1
    }


def specs_behind(tensor: Tensor) -> Iterator[Any]:
    """Describe the nearest DTensors that a tensor was computed from."""
    waiting, seen = [tensor.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if (spec := spec_before_to_local(node)) is None:
            waiting += [earlier for earlier, _ in node.next_functions]
        else:
            yield spec


def _pieces_behind(tensor: Tensor) -> set[tuple[int, int]]:
    specs = list(specs_behind(tensor))
    if any(placement.is_partial() for spec in specs for placement in spec.placements):
        raise ShardError("it is computed from a Partial DTensor")
    return {part_of(spec.mesh, spec.placements) for spec in specs}
