"""Every use of the private API of torch.distributed, and of the libraries built on it."""

import sys
from typing import Any

import torch.distributed as dist
from torch import Tensor

UNREDUCED = "it is a Partial DTensor, whose values only a collective operation could tell"


def default_store() -> Any:
    """Return the key-value store through which the ranks found each other."""
    return dist.distributed_c10d._get_default_store()


def local_tensor(dtensor: Any) -> Tensor:
    """Unlike ``to_local``, this adds nothing to the autograd graph."""
    local: Tensor = dtensor._local_tensor
    return local


def local_offset(shape: tuple[int, ...], mesh: Any, placements: Any) -> tuple[int, ...]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(shape, mesh, placements)[1]


def settled(tensor: Any) -> Tensor:
    """Return the result of the model's own collective, which its next operation would wait for."""
    home = sys.modules.get("torch.distributed._functional_collectives")
    pending = isinstance(tensor, getattr(home, "AsyncCollectiveTensor", ()))
    result: Tensor = tensor.trigger_wait() if pending else tensor
    return result


def partitioner_of(parameter: Tensor) -> str | None:
    """Say why a parameter that looks plain is only some unknown part of itself, if it is."""
    marks = vars(parameter)
    if "ds_id" in marks:
        return "DeepSpeed's ZeRO stage 3 keeps it in partitions"
    if marks.get("_fsdp_flattened") or marks.get("_is_flat_param"):
        return "FullyShardedDataParallel keeps it in flat partitions; fully_shard is supported"
    if marks.get("tensor_model_parallel"):
        return "it is a tensor-parallel partition, but no DTensor"
    return None
