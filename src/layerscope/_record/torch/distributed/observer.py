"""Records one rank's rows, each labelled with the part of the tensor that it covers."""

from collections.abc import Sequence
from typing import Any

from layerscope._frameworks.torch.memory import PLAIN
from layerscope._frameworks.torch.partitions.fragments import Span, span_of
from layerscope._frameworks.torch.sharding import (
    ShardError,
    is_dtensor,
    local_values,
    part_of,
)
from layerscope._record.plan import StepPlan
from layerscope._record.series import TensorSeries, storable
from layerscope._record.session import Session
from layerscope._record.torch.compiled.relay import GraphRelay
from layerscope._record.torch.distributed.layout import (
    ParallelLayout,
    PartIndex,
    UnknownPlacementError,
)
from layerscope._record.torch.distributed.snapshot_pieces import SnapshotPieces
from layerscope._record.torch.layers import LAYER_KINDS
from layerscope._record.torch.observer import Observer

_PARAMETER_KINDS = ("weight", "grad", "update")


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
