"""Which values of a tensor one rank puts in a snapshot, and where they lie in the whole."""

from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy

from layerscope._frameworks.torch.layers import LAYER_KINDS
from layerscope._frameworks.torch.ranks.internals import local_box
from layerscope._frameworks.torch.ranks.layout import Part, specs_behind
from layerscope._frameworks.torch.shards import ShardError, is_dtensor, local_part
from layerscope._record.snapshots import Piece
from layerscope._summary.rows import Series

if TYPE_CHECKING:
    from layerscope._frameworks.torch.ranks.observer import RankObserver


# In a piece's full shape, for an axis that may or may not be the one that is split.
_UNKNOWN = -1


class _Cut(NamedTuple):
    """This rank's stretch of an axis that tensor parallelism splits."""

    start: int
    length: int
    total: int


class Pieces:
    def __init__(self, observer: "RankObserver") -> None:
        self._observer, self._session = observer, observer.session
        # For each axis of a plain tensor that was taken out of a DTensor; None if it is not split.
        self._cuts: dict[tuple[str, str], list[_Cut | None]] = {}

    def trace(self, series: Series, tensor: Tensor) -> None:
        """Note how a layer's plain tensor is split, while it still has its autograd graph."""
        found = {_cuts_of(spec, tensor) for spec in specs_behind(tensor)}
        if len(found) == 1 and (cuts := found.pop()):
            self._cuts[series.kind, series.name] = list(cuts)

    def own(self, series: Series, tensor: Any) -> Any:
        """Return None where another rank stores the same values, or there are none to store."""
        if not isinstance(tensor, Tensor) or tensor.is_nested or is_lazy(tensor):
            return tensor
        if series.kind == "custom":
            # Only this rank may have been asked to save it, and with values of its own.
            local = local_part(tensor)
            return Piece(local.tensor, local.offset, local.full_shape)
        try:
            local = local_part(tensor)
        except ShardError as error:
            session = self._session
            session.journal.unobserved(session.step, f"{series.kind} {series.name!r}", str(error))
            return None
        layout, of_layer = self._observer.layout, series.kind in LAYER_KINDS
        batch = layout.batch if of_layer else Part()
        piece = Piece(local.tensor, local.offset, local.full_shape, *batch)
        if is_dtensor(tensor):
            return piece if local.owner else None
        if series.parts == 1:
            return piece._replace(spare=self._session.writer.origin.rank > 0)
        if not of_layer:
            return piece._replace(part=series.part, parts=series.parts)
        if series.parts == batch.parts:
            return None if layout.model.part else piece
        return self._placed(series, piece)

    def _placed(self, series: Series, piece: Piece) -> Piece:
        shape = piece.full_shape
        noted = self._cuts.get((series.kind.removesuffix("_grad"), series.name), [])
        cuts = [cut or _Cut(0, side, side) for cut, side in zip(noted, shape, strict=False)]
        if len(noted) != len(shape) or tuple(cut.length for cut in cuts) != shape or not shape:
            return piece._replace(full_shape=(_UNKNOWN,) * max(len(shape), 1))
        offset, _, full_shape = zip(*cuts, strict=True)
        return piece._replace(offset=offset, full_shape=full_shape)


def _cuts_of(spec: Any, tensor: Tensor) -> tuple[_Cut | None, ...]:
    """Return nothing unless the tensor still has the shape of this rank's shard."""
    whole = tuple(spec.shape)
    shape, offset = local_box(whole, spec.mesh, spec.placements)
    if shape != tuple(tensor.shape):
        return ()
    split = {p.dim % len(whole) for p in spec.placements if not p.is_replicate()}
    sides = enumerate(zip(offset, shape, whole, strict=True))
    return tuple(_Cut(*cut) if axis in split else None for axis, cut in sides)
