"""Leaves an update out: holds an optimizer still, puts buffers back, and has the ranks agree."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from datetime import timedelta
from itertools import count

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from layerscope._errors import UnsupportedError
from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.distributed_internals import default_store, partitioner_of
from layerscope._frameworks.torch.memory import is_dense
from layerscope._frameworks.torch.partitions.fragments import span_of
from layerscope._frameworks.torch.restoring import refill_later, stored_index
from layerscope._frameworks.torch.structure import Structure
from layerscope._record.options import Options
from layerscope._record.torch.distributed.job import current_job
from layerscope._record.torch.wrappers import parameters_of

# How long a rank waits in `watch` for the others to ask for skipping too.
_PATIENCE = timedelta(minutes=5)
_agreements = count()


def check_skipping(options: Options, structure: Structure, optimizers: int | None) -> None:
    """Raise `UnsupportedError` unless an update can be left out, and on all ranks alike.

    ``optimizers`` is their number, or None if they are found as the program runs.
    """
    internals.PHASES.require()
    asked = f'{options.skipping[0]}="skip"'
    if optimizers == 0:
        raise UnsupportedError(f"{asked} needs the optimizer: watch(model, optimizer, ...).")
    for slot in structure.parameters.values():
        if slot.tensor is not None and (why := partitioner_of(slot.tensor)):
            raise UnsupportedError(f"{asked} cannot hold back {slot.names[0]!r}, since {why}.")
        if slot.tensor is not None and span_of(slot.tensor):
            raise UnsupportedError(f"{asked} cannot hold back the updates of DeepSpeed or FSDP1.")
    if (job := current_job()).size < 2:
        return
    if not dist.is_initialized() or (store := default_store()) is None:
        raise UnsupportedError(
            f"With {asked} the ranks decide together, so call init_process_group before watch."
        )
    # A collective operation would hang, or pair up with the model's own, if a rank never joined it.
    own = repr((options.skipping, options.max_skips, optimizers))
    prefix = f"layerscope/{job.token}/skipping/{next(_agreements)}"
    store.set(f"{prefix}/{job.rank}", own)
    keys = [f"{prefix}/{rank}" for rank in range(job.size)]
    try:
        store.wait(keys, _PATIENCE)
        is_agreed = all(store.get(key).decode() == own for key in keys)
    except RuntimeError:
        is_agreed = False
    if not is_agreed:
        raise UnsupportedError(
            f"With {asked} the ranks decide together. Call watch on every rank, with the same "
            "on_spike, on_non_finite and max_skips, and the same number of optimizers."
        )


def device_of(optimizer: Optimizer) -> torch.device:
    """Return the device of an optimizer's first weight."""
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    return next((weight.device for weight in weights), torch.device("cpu"))


def sum_over_ranks(numbers: Sequence[float], optimizer: Optimizer) -> list[float]:
    """Return the sums of some numbers over all ranks. Each rank gets the same."""
    on_host = "cpu" in dist.get_backend_config()
    device = "cpu" if on_host else device_of(optimizer)
    total = torch.tensor(numbers, dtype=torch.float64, device=device)
    dist.all_reduce(total)
    return total.tolist()


def clear_gradients(optimizers: Iterable[Optimizer]) -> None:
    """Zero the gradients in place, since DDP or a CUDA graph may have its own hold on them."""
    for optimizer in optimizers:
        for parameter in parameters_of(optimizer).values():
            if parameter.grad is not None:
                parameter.grad.detach().zero_()


class HeldOptimizer:
    """An optimizer whose ``step`` is under way, and must change nothing.

    A hook cannot cancel the call. But an optimizer passes over a weight that has no gradient, as
    ``Optimizer.zero_grad`` documents, and what it counts by itself is put back afterwards.
    """

    def __init__(self, optimizer: Optimizer, had_state: bool) -> None:
        self._optimizer, self._undo = optimizer, ExitStack()
        if not had_state:  # L-BFGS makes its state before it calls the closure.
            self._undo.callback(optimizer.state.clear)
        for table in (optimizer.state, *optimizer.state.values(), *optimizer.param_groups):
            if isinstance(table, dict):
                refill_later(table, self._undo)
        self.hide_gradients()

    def hide_gradients(self) -> None:
        """Take the gradients away. Call it again whenever a closure has made new ones."""
        for parameter in parameters_of(self._optimizer).values():
            if parameter.grad is not None:
                self._undo.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = None

    def release(self) -> None:
        self._undo.close()


class BufferBackup:
    """A copy of the models' buffers, such as the running statistics of batch norm."""

    def __init__(self, structure: Structure) -> None:
        tables = (
            internals.own_buffers(part) for root in structure.roots for part in root.modules()
        )
        with internals.unseen_by_modes():
            self._copies = [
                (table, name, buffer, _memory(buffer).clone())
                for table in tables
                for name, buffer in table.items()
                if buffer is not None and not nn.parameter.is_lazy(buffer)
                if not buffer.is_inference()
            ]

    def restore(self) -> None:
        for table, name, buffer, copy in self._copies:
            table[name] = buffer
            # An observer of quantisation resizes its buffers in its first call.
            if _memory(buffer).shape == copy.shape:
                _memory(buffer).copy_(copy)
            else:
                buffer.data = copy.clone()


def _memory(buffer: Tensor) -> Tensor:
    """Return a buffer's values in a form that can be written to, unseen by autograd."""
    is_expanded = is_dense(buffer) and 0 in buffer.stride()
    return buffer.data[stored_index(buffer)] if is_expanded else buffer.data
