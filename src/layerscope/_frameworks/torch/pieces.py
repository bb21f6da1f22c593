"""Which values of a tensor this rank puts in a snapshot."""

from typing import Any

import torch
from torch import Tensor

from layerscope._frameworks.torch.shards import ShardError, is_dtensor, local_part
from layerscope._record.session import Session
from layerscope._record.snapshots import Piece
from layerscope._summary.rows import Series


def own_piece(session: Session, series: Series, tensor: Any) -> Any:
    """Return None where another rank stores the same values, or where there are none to store."""
    if not isinstance(tensor, Tensor) or tensor.is_nested or torch.nn.parameter.is_lazy(tensor):
        return tensor
    # Only this rank may have been asked to save it, and with values of its own.
    saved = series.kind == "custom"
    try:
        local = local_part(tensor)
    except ShardError as error:
        if saved:
            raise
        session.journal.unobserved(session.step, f"{series.kind} {series.name!r}", str(error))
        return None
    piece = Piece(local.tensor, local.offset, local.full_shape)
    if saved:
        return piece
    if is_dtensor(tensor):
        return piece if local.owner else None
    if series.parts > 1:
        return piece._replace(part=series.part, parts=series.parts)
    return piece._replace(spare=session.writer.origin.rank > 0)
