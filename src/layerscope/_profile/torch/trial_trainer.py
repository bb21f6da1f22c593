"""Trains the user's model for a few steps, and then undoes them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from layerscope._errors import UsageError
from layerscope._frameworks.torch.trees import tensors_in
from layerscope._profile.torch.batch_adapter import (
    ModelWithLoss,
    RepeatedBatches,
    backward,
    check_optimizer,
    device_of,
    moved,
    synchronize,
)
from layerscope._profile.torch.device_asserts import CheckedArguments
from layerscope._profile.torch.op_counter import size_of
from layerscope._record.device_rows import is_device_path_forced
from layerscope._record.torch.trial_runs import copied_if_lazy, restored

_MOST_KEPT_BYTES = 1 << 29


class TrialTrainer:
    """A model, its loss, its optimizer and some batches, for trial trainings.

    Up to ``count`` batches are copied at once, so that every trial sees the same. Without an
    optimizer, AdamW is used. Take steps only inside ``undone_afterwards``.
    """

    def __init__(
        self, model: nn.Module, batches: Any, loss_fn: Any, optimizer: Any, count: int
    ) -> None:
        self.model, (loss_fn, optimizer) = copied_if_lazy(model, (loss_fn, optimizer))
        self.optimizer = _checked_optimizer(self.model, optimizer)
        self.device = device_of(self.model)
        self.task = ModelWithLoss(self.model, loss_fn)
        self._failed_batch: list[Any] = []
        with restored(batches):
            self.batches = _copy_batches(batches, count)
        if self.model is not model:
            with restored(), torch.no_grad():
                self.task.forward(self.on_device(self.batches[0]))

    @contextmanager
    def undone_afterwards(self) -> Iterator[None]:
        """Put the model in training mode, and undo all changes at the end of the block.

        Each such block therefore starts from the same weights, optimizer state and random numbers.
        """
        try:
            with restored(self.model, self.optimizer, self.task.loss_fn), torch.enable_grad():
                # A model that is training may keep some layers in evaluation mode on purpose.
                if not self.model.training:
                    self.model.train()
                yield
        except RuntimeError:
            self._check_device()
            raise
        if self._failed_batch:
            # Try the batch that raised on the original weights. If it raises again, the error is
            # not from a training that blew up, and the user has to see it.
            batch = self._failed_batch.pop()
            with self.undone_afterwards():
                self._checked_step(batch)

    def feed(self, steps: int) -> Iterator[Any]:
        """Return ``steps`` batches on the model's device, going round the kept ones."""
        return map(self.on_device, islice(cycle(self.batches), steps))

    def on_device(self, batch: Any) -> Any:
        """Return a copy of a batch on the model's device. A model may write to its input."""
        return moved(moved(batch, self.device), _copy)

    def step(self, batch: Any) -> float:
        """Take one training step, and return the loss before it."""
        self.optimizer.zero_grad()
        backward(loss := self.task(batch))
        self.optimizer.step()
        return float(loss.detach())

    def step_or_nan(self, batch: Any) -> float:
        """Take one training step, and return its loss, or NaN if it raises.

        Some losses and distributions raise once a training has blown up. ``undone_afterwards``
        checks that this was the cause.
        """
        try:
            return self._checked_step(batch)
        except torch.cuda.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError):
            self._check_device()
            self._failed_batch = [batch]
            return math.nan

    def has_loss(self) -> bool:
        """Return whether a loss can be computed, by ``loss_fn`` or by the model itself.

        A ``loss_fn`` that does not work raises an error.
        """
        with self.undone_afterwards():
            try:
                self.task(self.on_device(self.batches[0]))
            except UsageError:
                if self.task.loss_fn is not None:
                    raise
                return False
        return True

    def _checked_step(self, batch: Any) -> float:
        """As `step`, with an exception in place of the assertions that a GPU is known to fail."""
        on_device = self.device.type != "cpu" or is_device_path_forced()
        with CheckedArguments() if on_device else nullcontext():
            return self.step(batch)

    def _check_device(self) -> None:
        """Raise an error if a kernel has failed, since the device then refuses all further work."""
        try:
            synchronize(self.device)
        except RuntimeError as error:
            raise UsageError(
                f"A kernel failed on {self.device} during a trial training, so the weights could "
                "not be put back and this process can no longer use the device. Start again from "
                "your saved weights. With the model on the CPU, the same error is an exception."
            ) from error


def _checked_optimizer(model: nn.Module, optimizer: Optimizer | None) -> Optimizer:
    """Return the user's optimizer, or AdamW. Raise an error if nothing can be trained."""
    check_optimizer(optimizer, model)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    if not trained:
        raise UsageError("The model has nothing to train: it has no weights, or all are frozen.")
    return AdamW(trained) if optimizer is None else optimizer


def _copy_batches(batches: Any, count: int) -> list[Any]:
    """Return copies of up to ``count`` batches, from one pass and within a memory budget."""
    feed, kept, size = RepeatedBatches(batches, replay=False), [], 0
    # A loader may hand out one buffer again and again.
    for batch in islice(feed, count):
        if feed.length is not None or size > _MOST_KEPT_BYTES:
            break
        kept.append(moved(batch, _copy))
        size += size_of(tensors_in(kept[-1]))
    return kept


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()
