"""The private API of ``torch.distributed`` and Megatron. DeepSpeed and FSDP1 are in partitions/.

DDP is DistributedDataParallel, and FSDP is ``fully_shard``. Classes are taken from ``sys.modules``
where possible, since importing DTensor or FSDP is slow.
"""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from layerscope._frameworks.identify import loaded_class
from layerscope._frameworks.private_names import Feature, find

Shape = tuple[int, ...]

UNREDUCED = "it is a Partial DTensor, whose values only a collective operation could tell"


_QUEUE = "torch.autograd:Variable._execution_engine.queue_callback"
_COLLECTIVES = "torch.distributed._functional_collectives"
_SHARDED_MODULES = "torch.distributed._composable_state:_module_state_mapping"

AVERAGING = Feature(
    "PyTorch",
    "weights, gradients and updates in a job of several ranks",
    *(_QUEUE, "torch.nn.parallel:DistributedDataParallel._active_ddp_module"),
)
WAITS = Feature("PyTorch", "each rank's compute_seconds", "torch.distributed:_broadcast_coalesced")
# Checking this feature imports DTensor and FSDP, so it is done only for a sharded model.
SHARDS = Feature(
    "PyTorch",
    "the tensors of a sharded model",
    "torch.distributed.tensor:DTensor._local_tensor",
    "torch.distributed.tensor._utils:compute_local_shape_and_global_offset",
    f"{_COLLECTIVES}:AsyncCollectiveTensor.trigger_wait",
    "torch.distributed.fsdp:FSDPModule._get_fsdp_state",
    _SHARDED_MODULES,
)

_queue_callback = AVERAGING.need(_QUEUE)
# The nodes of PyTorch's own autograd functions that return their arguments unchanged.
_PASSING = tuple(
    f"{name}Backward"
    for name in (
        *("RegisterPreBackwardFunction", "RegisterPostBackwardFunction"),
        *("BackwardHookFunction", "_DDPSink"),
    )
)


def default_store() -> Any:
    """Return the key-value store of the default process group, or None if it is inaccessible."""
    return find("torch.distributed.distributed_c10d:_get_default_store", lambda: None)()


def local_tensor(dtensor: Any) -> Tensor:
    """Return this rank's shard of a DTensor. Unlike ``to_local``, this adds no autograd node."""
    local: Tensor = dtensor._local_tensor
    return local


def local_box(shape: Shape, mesh: Any, placements: Any) -> tuple[Shape, Shape]:
    """Return the shape of this rank's shard of a tensor, and its offset in the whole."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(shape, mesh, placements)


def wait_for_collective(tensor: Any) -> Tensor:
    """Return the result of an ``AsyncCollectiveTensor``, or any other tensor as it is.

    The collective is the model's own, and its next operation would wait for it anyway.
    """
    pending = isinstance(tensor, loaded_class(_COLLECTIVES, "AsyncCollectiveTensor"))
    result: Tensor = tensor.trigger_wait() if pending else tensor
    return result


def partitioner_of(parameter: Tensor) -> str | None:
    """Return why a plain-looking parameter holds only an unknown part of its values, or None."""
    marks = vars(parameter)
    if "ds_id" in marks or "_hp_mapping" in marks:
        return "DeepSpeed's ZeRO keeps it in partitions, and no watched optimizer shows this rank's"
    if marks.get("_fsdp_flattened") or marks.get("_is_flat_param"):
        return "FSDP1 keeps it in flat partitions, and no watched optimizer shows this rank's"
    if is_split_by_hand(parameter):
        return "it is a tensor-parallel partition, but no DTensor"
    return None


def is_split_by_hand(parameter: Tensor) -> bool:
    """Return whether the parameter carries Megatron's mark of a tensor-parallel partition."""
    return bool(vars(parameter).get("tensor_model_parallel"))


def sharded_inner(optimizer: Any) -> Any:
    """Return the local optimizer inside a ZeroRedundancyOptimizer, or None for any other."""
    zero = loaded_class("torch.distributed.optim", "ZeroRedundancyOptimizer")
    return getattr(optimizer, "optim", None) if isinstance(optimizer, zero) else None


def running_ddp() -> Any:
    """Return the DDP wrapper whose forward pass is running, or None."""
    return getattr(nn.parallel.DistributedDataParallel, "_active_ddp_module", None)


def after_averaging(action: Callable[[], None]) -> None:
    """Call ``action`` at the end of this backward pass, after DDP has averaged the gradients.

    DDP finishes in a callback of the autograd engine. A callback that is queued from within another
    runs after all that were queued during the pass.
    """
    _queue_callback(lambda: _queue_callback(action))


def ignored_by(ddp: Any) -> set[int]:
    """Return the ids of the parameters whose gradients DDP does not average."""
    names = ()
    with AVERAGING.attempt():
        names = ddp.parameters_to_ignore
    return {id(parameter) for name, parameter in ddp.module.named_parameters() if name in names}


def spec_before_to_local(node: Any) -> Any:
    """Return the DTensor spec (mesh and placements) behind a ``to_local`` node, or else None.

    See ``_ToTorchTensor`` in ``torch/distributed/tensor/_api.py``.
    """
    if node.name() == "_ToTorchTensorBackward":
        with SHARDS.attempt():
            return node.dtensor_spec
    return None


def hides_placement(node: Any) -> bool:
    """Return whether an autograd node may hide a collective operation, or layers that are split.

    That is assumed of every autograd function written in Python, which includes compiled graphs,
    reentrant checkpoints and most collectives.
    """
    name = node.name()
    if isinstance(node, BackwardCFunction):
        return name not in _PASSING
    return any(word in name for word in ("NotImplemented", "AllGather", "Reduce", "AllToAll"))


def blocking_calls() -> list[tuple[Any, str]]:
    """Return the owner and name of each function in which Python waits for a collective."""
    return [(dist.Work, "wait"), (dist, "_broadcast_coalesced")]


def is_fully_sharded(module: nn.Module) -> bool:
    """Return whether ``fully_shard`` has been applied to the module."""
    return isinstance(module, loaded_class("torch.distributed.fsdp", "FSDPModule"))


class FsdpParameter:
    """A parameter that ``fully_shard`` manages, and the module attributes that hold it.

    During a pass, FSDP puts a gathered copy into those attributes. See ``FSDPParam`` in
    ``torch/distributed/fsdp/_fully_shard/_fsdp_param.py``.
    """

    def __init__(self, entry: Any) -> None:
        self._entry = entry
        info = entry._module_info
        modules, keys = (info.module, *info.shared_modules), (info.param_name,)
        self.places = list(zip(modules, (*keys, *info.shared_param_names), strict=True))
        self.data_mesh = entry.mesh_info.mesh

    @property
    def parameter(self) -> nn.Parameter:
        """The sharded parameter, which is the one that the optimizer updates."""
        parameter: nn.Parameter = self._entry.sharded_param
        return parameter


def fsdp_parameters(module: Any) -> list[FsdpParameter]:
    """Return the parameters that this module's own ``fully_shard`` call manages, if any."""
    if is_fully_sharded(module) and SHARDS.works:
        with SHARDS.attempt():
            state = module._get_fsdp_state()
            groups = vars(state).get("_fsdp_param_groups")
            groups = [state._fsdp_param_group] if groups is None else groups
            found = [
                FsdpParameter(entry) for group in groups if group for entry in group.fsdp_params
            ]
            return [managed for managed in found if managed.parameter is not None]
    return []


def sharded_modules() -> list[nn.Module]:
    """Return every module in the process that ``fully_shard`` was called on."""
    if not loaded_class("torch.distributed.fsdp", "FSDPModule"):
        return []
    return [module for module in list(find(_SHARDED_MODULES, ())) if is_fully_sharded(module)]
