"""Turns TrainSense's input shapes and batches into those that ``layerscope.profile`` takes."""

from collections.abc import Callable, Iterator, Mapping
from itertools import tee
from typing import Any

import torch
from torch import Tensor, nn

from layerscope._frameworks.torch.profiling import feeding

Loss = Callable[..., Any]
TargetMaker = Callable[[Tensor], Tensor]
# As TrainSense's default, this stands for whatever the model takes.
ANY_DTYPE = torch.float32


def made_up_input(model: nn.Module, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    batch = feeding.made_up_batch(model, shape)
    if dtype == ANY_DTYPE:
        return batch
    if batch.is_floating_point() and not (dtype.is_floating_point or dtype.is_complex):
        # Zeros and ones are valid for any table that the model may look them up in.
        batch = batch > 0
    return batch.to(dtype)


def training_inputs(
    model: nn.Module, loader: Any, criterion: Loss, make: TargetMaker | None, dtype: torch.dtype
) -> tuple["_Pairs", Loss]:
    """Return the batches and the loss, which makes targets up if the first batch has none."""
    loader, ahead = tee(loader) if isinstance(loader, Iterator) else (loader, loader)
    first = next(iter(feeding.Feed(ahead, replay=False)))
    if not (isinstance(first, Mapping) or (isinstance(first, tuple | list) and len(first) > 1)):
        criterion = _WithoutTargets(criterion, make)
    return _Pairs(model, loader, dtype), criterion


class _Pairs:
    """To TrainSense, a batch's first item is the input and its second the target."""

    def __init__(self, model: nn.Module, loader: Any, dtype: torch.dtype) -> None:
        self._loader = [loader] if feeding.is_one_batch(loader) else loader
        self._chosen = dtype != ANY_DTYPE
        self._dtype = made_up_input(model, (1,), dtype).dtype

    def __iter__(self) -> Iterator[Any]:
        for batch in self._loader:
            if isinstance(batch, tuple | list):
                yield (*map(self._cast, batch[:1]), *batch[1:2])
            else:
                yield self._cast(batch)

    def _cast(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        # Other integers are token numbers.
        measured = value.is_floating_point() or value.dtype == torch.uint8
        casts = self._chosen or (measured and self._dtype.is_floating_point)
        return value.to(self._dtype) if casts else value


class _WithoutTargets(nn.Module):
    """A module, so that profiling leaves a criterion with state as it was."""

    def __init__(self, criterion: Loss, make: TargetMaker | None) -> None:
        super().__init__()
        self._criterion, self._make = criterion, make

    def forward(self, output: Tensor) -> Any:
        if self._make is not None:
            target = self._make(output.detach()).to(output.device)
        elif isinstance(self._criterion, nn.CrossEntropyLoss | nn.NLLLoss):
            target = output.argmax(min(1, output.ndim - 1))
        else:
            target = torch.zeros_like(output)
        return self._criterion(output, target)
