"""Picks the piece of each tensor that one rank of a distributed job stores in a snapshot."""

import gc
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from layerscope._frameworks.torch.distributed_internals import local_box, running_ddp
from layerscope._frameworks.torch.partitions.fragments import Span
from layerscope._frameworks.torch.sharding import (
    ShardError,
    is_dtensor,
    local_part,
)
from layerscope._frameworks.torch.structure import Structure
from layerscope._record.snapshots import RankPiece
from layerscope._record.torch.distributed.layout import (
    specs_behind,
)
from layerscope._record.torch.layers import LAYER_KINDS
from layerscope._stats.rows import Series

if TYPE_CHECKING:
    from layerscope._record.torch.distributed.observer import RankObserver

# The length, in a piece's full shape, of an axis that may or may not be the split one.
_UNKNOWN = -1
_WITHIN_A_ROW = "its flat partition does not consist of whole rows"


class _AxisSlice(NamedTuple):
    """This rank's range on an axis that tensor parallelism splits, and the axis's full length."""

    start: int
    length: int
    total: int


class SnapshotPieces:
    """Turns each tensor of a snapshot into this rank's `Piece` of it."""

    def __init__(self, observer: "RankObserver") -> None:
        self._observer, self._session = observer, observer.session
        # By kind and name of a plain tensor that came from a DTensor: its slice of each split axis.
        self._slices: dict[tuple[str, str], list[_AxisSlice | None]] = {}
        # By kind and name, where the tensors of stand-ins lie.
        self.spans: dict[tuple[str, str], Span] = {}
        self._structure = Structure({})
        self._is_spare: bool | None = None

    def follow(self, structure: Structure) -> None:
        """Switch to the models as they are now, since they may have been wrapped or sharded."""
        self._structure, self._is_spare = structure, None

    def trace(self, series: Series, tensor: Tensor) -> None:
        """Note how a layer's plain tensor is split, while its autograd graph still shows that."""
        found = {_slices_of(spec, tensor) for spec in specs_behind(tensor) if spec is not None}
        if len(found) == 1 and (slices := found.pop()):
            self._slices[series.kind, series.name] = list(slices)

    def piece_of(self, series: Series, tensor: Any) -> Any:
        """Return the piece of a tensor that this rank stores.

        Returns None if another rank stores the same values, or if their position is unknown.
        """
        if not isinstance(tensor, Tensor) or tensor.is_nested or is_lazy(tensor):
            return tensor
        if series.kind in self._observer.withheld:
            return None
        if series.kind == "custom":
            # Only this rank may have been asked to save it, and with values of its own.
            local = local_part(tensor)
            return RankPiece(local.tensor, local.offset, local.full_shape)
        span = self.spans.get((series.kind, series.name))
        if span and (span.parts > 1 or not span.in_order):
            return self._of_fragment(series, span, tensor)
        try:
            local = local_part(tensor)
        except ShardError as error:
            session = self._session
            session.journal.unobserved(session.step, f"{series.kind} {series.name!r}", str(error))
            return None
        layout, of_layer = self._observer.layout, series.kind in LAYER_KINDS
        batch = layout.batch if of_layer else layout.stage
        piece = RankPiece(local.tensor, local.offset, local.full_shape, *batch)
        if is_dtensor(tensor):
            return piece if local.owner else None
        if series.parts == 1:
            if self._is_spare is None:
                is_first = self._session.writer.origin.rank == 0
                self._is_spare = not is_first and _has_earlier_peer(self._structure)
            return piece._replace(spare=self._is_spare)
        if not of_layer:
            return piece._replace(part=series.part, parts=series.parts)
        if series.parts == batch.parts:
            return None if layout.model.part else piece
        return self._placed(series, piece)

    def _of_fragment(self, series: Series, span: Span, tensor: Tensor) -> RankPiece | None:
        """Return a fragment as a piece, which it can be only if it consists of whole rows."""
        if span.first_row is None:
            what, reason = f"snapshots of {series.kind} {series.name!r}", _WITHIN_A_ROW
            self._session.journal.unobserved(self._session.step, what, reason)
        if span.first_row is None or not span.length:
            return None
        offset = (span.first_row, *[0] * len(span.shape))[: len(span.shape)]
        return RankPiece(tensor, offset, span.shape, *self._observer.layout.stage)

    def _placed(self, series: Series, piece: RankPiece) -> RankPiece:
        """Return the piece at the place that `trace` found, or else with an unknown shape."""
        shape = piece.full_shape
        noted = self._slices.get((series.kind.removesuffix("_grad"), series.name), [])
        slices = [
            part or _AxisSlice(0, side, side) for part, side in zip(noted, shape, strict=False)
        ]
        if len(noted) != len(shape) or tuple(part.length for part in slices) != shape or not shape:
            return piece._replace(full_shape=(_UNKNOWN,) * max(len(shape), 1))
        offset, _, full_shape = zip(*slices, strict=True)
        return piece._replace(offset=offset, full_shape=full_shape)


def _has_earlier_peer(structure: Structure) -> bool:
    """Return whether a lower rank is known to hold the same layers, and not another stage's."""
    tensors: list[Any] = [slot.tensor for slot in structure.parameters.values()]
    meshes = {tensor.device_mesh for tensor in tensors if is_dtensor(tensor)}
    if any(any(mesh.get_coordinate() or ()) for mesh in meshes):
        return True
    # Outside a forward pass, the DDP wrapper of a model can be found only by searching the heap.
    wrappers = [ddp] if (ddp := running_ddp()) is not None else gc.get_objects()
    return any(
        wrapper.process_group.rank() > 0
        and any(id(parameter) in structure.parameters for parameter in wrapper.parameters())
        for wrapper in wrappers
        if issubclass(type(wrapper), DistributedDataParallel) and "process_group" in vars(wrapper)
    )


def _slices_of(spec: Any, tensor: Tensor) -> tuple[_AxisSlice | None, ...]:
    """Return this rank's slice of each axis, or ``()`` if the shard has been reshaped."""
    whole = tuple(spec.shape)
    shape, offset = local_box(whole, spec.mesh, spec.placements)
    if shape != tuple(tensor.shape):
        return ()
    split = {p.dim % len(whole) for p in spec.placements if not p.is_replicate()}
    sides = enumerate(zip(offset, shape, whole, strict=True))
    return tuple(_AxisSlice(*part) if axis in split else None for axis, part in sides)
