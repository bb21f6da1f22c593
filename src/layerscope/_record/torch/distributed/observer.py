"""Decides what one rank of a distributed job records: its rows, and its pieces of a snapshot."""

import gc
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from layerscope._frameworks.torch.distributed_internals import local_box, running_ddp
from layerscope._frameworks.torch.memory import PLAIN
from layerscope._frameworks.torch.partitions.fragments import Span, span_of
from layerscope._frameworks.torch.sharding import (
    ShardError,
    is_dtensor,
    local_part,
    local_values,
    part_of,
)
from layerscope._frameworks.torch.structure import Structure
from layerscope._record.plan import StepPlan
from layerscope._record.series import TensorSeries, storable
from layerscope._record.session import Session
from layerscope._record.snapshots import RankPiece
from layerscope._record.torch.compiled.relay import GraphRelay
from layerscope._record.torch.distributed.layout import (
    ParallelLayout,
    PartIndex,
    UnknownPlacementError,
    specs_behind,
)
from layerscope._record.torch.layers import LAYER_KINDS
from layerscope._record.torch.observer import Observer
from layerscope._stats.rows import Series

_PARAMETER_KINDS = ("weight", "grad", "update")

# The length, in a piece's full shape, of an axis that may or may not be the split one.
_UNKNOWN = -1
_WITHIN_A_ROW = "its flat partition does not consist of whole rows"


class RankObserver(Observer):
    """Records only the values that this rank holds, labelled with the part of the tensor they are.

    The reader merges the parts of a tensor, and counts replicas once. A tensor whose part cannot be
    told is listed as unobserved. Nothing here talks to another rank.
    """

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.layout = ParallelLayout(
            PartIndex(session.writer.origin.rank, session.writer.world_size)
        )
        # The layers whose arguments are the model's own inputs.
        self.entries: set[str] = set()
        # By kind and name: which part of the whole a plain tensor is, or why that is not known.
        self._places: dict[tuple[str, str], PartIndex | str] = {}
        self._unplaced: dict[TensorSeries, str] = {}
        # Tensors that could be either parts or replicas, each with the reason. They get no
        # statistics, but snapshots keep every rank's.
        self._in_doubt: dict[tuple[str, str], str] = {}
        # The kinds that are left out, since this PyTorch lacks a private name needed to place them.
        self.withheld: frozenset[str] = frozenset()
        self._of_parameters: dict[tuple[str, str], TensorSeries] = {}
        self.pieces = SnapshotPieces(self)
        session.snapshots.share = self.pieces.piece_of

    def new_series(
        self,
        kind: str,
        name: str,
        layer: str,
        unit_axis: int | None = None,
        aliases: Sequence[str] = (),
    ) -> TensorSeries:
        """Return a new series, labelled with the part that this rank is expected to hold."""
        # A gradient's series is made after its tensor was announced, and is the same part.
        usual = self.layout.batch if kind in LAYER_KINDS else self.layout.stage
        place = self._places.get((kind.removesuffix("_grad"), name), usual)
        part = usual if isinstance(place, str) else place
        target = TensorSeries(self.session.series(kind, name, layer, *part), unit_axis, aliases)
        if isinstance(place, str):
            self._unplaced[target] = place
        if kind in (*_PARAMETER_KINDS, "buffer"):
            self._of_parameters[kind, storable(name)] = target
        return target

    def validation_series(
        self, kind: str, name: str, layer: str, unit_axis: int | None
    ) -> TensorSeries:
        target = super().validation_series(kind, name, layer, unit_axis)
        is_split = self.layout.split_by_hand or self.layout.model.parts > 1
        if is_split and (kind, name) not in self._places:
            self._unplaced[target] = "training has not shown which part of it each rank has"
        return target

    def is_placed(self, target: TensorSeries) -> bool:
        return target not in self._unplaced and target.series.kind not in self.withheld

    def set_apart(self, name: str) -> None:
        """Label a parameter that the ranks do not keep equal as this rank's own part."""
        for kind in _PARAMETER_KINDS:
            self._relabel(self._of_parameters[kind, storable(name)], self.layout.batch)

    def set_stage(self) -> None:
        """Label the weights and buffers that are known so far as this pipeline stage's part."""
        for target in self._of_parameters.values():
            if target.series.parts == 1:
                self._relabel(target, self.layout.stage)

    def announce_tensor(self, step: int, target: TensorSeries, tensor: Any) -> None:
        """Announce a tensor, and work out which part of the whole this rank has."""
        super().announce_tensor(step, target, tensor)
        series = target.series
        key = series.kind, series.name
        try:
            if span := span_of(tensor):
                self._place_fragment(target, span)
            elif is_dtensor(tensor):
                if series.kind == "weight":
                    # Updates are measured in the shard's own memory, and never pass `observe`.
                    self._place(self._of_parameters["update", series.name], tensor)
            elif series.kind in LAYER_KINDS:
                is_batch = series.kind == "input" and series.layer in self.entries
                try:
                    part = self.layout.of_plain(tensor, is_batch, GraphRelay.is_reporting)
                except UnknownPlacementError as error:
                    part = self.layout.batch.then(self.layout.model)
                    for kind in (series.kind, f"{series.kind}_grad"):
                        self._in_doubt[kind, series.name] = str(error)
                self._places[key] = part
                self._relabel(target, part)
                if part != self.layout.batch:
                    self.pieces.trace(series, tensor)
        except ShardError as error:
            self._places[key] = self._unplaced[target] = str(error)

    def observe(
        self, plan: StepPlan, target: TensorSeries, call: int, tensor: Any, scale: Any = 1.0
    ) -> bool:
        """Record this rank's values of a tensor, unless its part cannot be told."""
        if self._unplaced and (reason := self._unplaced.get(target)):
            self.cannot_observe(plan, target, reason)
            return True
        if self.withheld and target.series.kind in self.withheld:
            return True
        if self._in_doubt and (
            reason := self._in_doubt.get((target.series.kind, target.series.name))
        ):
            self.cannot_observe(plan, target, reason)
            self.run_taps(plan, target, call, local_values(tensor), scale)
            return True
        if type(tensor) in PLAIN:
            return super().observe(plan, target, call, tensor, scale)
        if not is_dtensor(tensor):
            return super().observe(plan, target, call, local_values(tensor), scale)
        try:
            self._place(target, tensor)
        except ShardError as error:
            self.cannot_observe(plan, target, str(error))
            return True
        if plan.taps:
            # A snapshot needs the DTensor, which knows where the shard lies in the whole.
            if not self.run_taps(plan, target, call, tensor, scale):
                return True
            plan = StepPlan(plan.step, plan.recorded, plan.measured)
        return super().observe(plan, target, call, local_values(tensor), scale)

    def _place(self, target: TensorSeries, dtensor: Any) -> None:
        """Label a series with the part that a DTensor's mesh and placements give this rank."""
        outer = self.layout.batch if target.series.kind in LAYER_KINDS else self.layout.stage
        self._relabel(target, outer.then(part_of(dtensor.device_mesh, dtensor.placements)))

    def _place_fragment(self, target: TensorSeries, span: Span) -> None:
        """Label a stand-in's series, which for a weight include its gradient's and its update's."""
        kind, name = target.series.kind, target.series.name
        targets = [target]
        if kind == "weight":
            targets = [self._of_parameters[each, name] for each in _PARAMETER_KINDS]
        for each in targets:
            self._relabel(each, self.layout.stage.then((span.part, span.parts)))
            self.pieces.spans[each.series.kind, name] = span

    def _relabel(self, target: TensorSeries, part: PartIndex) -> None:
        series = target.series
        if (series.part, series.parts) != part:
            labels = series.kind, series.name, series.layer
            target.series = self.session.series(*labels, *part, series.is_validation)


class _AxisSlice(NamedTuple):
    """This rank's range on an axis that tensor parallelism splits, and the axis's full length."""

    start: int
    length: int
    total: int


class SnapshotPieces:
    """Turns each tensor of a snapshot into this rank's `Piece` of it."""

    def __init__(self, observer: RankObserver) -> None:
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
        """Return the piece with the offset and full shape that `trace` found, or with an unknown
        shape.
        """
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
    """Return whether a lower rank is known to hold the same layers, unlike another pipeline
    stage.
    """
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
