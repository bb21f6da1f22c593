"""Wraps the private API of eager PyTorch, and lists which feature needs which name.

If a PyTorch version lacks a name, its `Feature` is off and the rest goes on working.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import count
from operator import attrgetter
from traceback import walk_stack
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from layerscope._frameworks.private_names import Feature, find

_GRAPH_TASK = "torch._C:_current_graph_task_id"
_FORWARD_GRADIENTS = "torch._C:_is_fwd_grad_enabled"
_TRANSFORMS = "torch._C:_are_functorch_transforms_active"
_NO_DISPATCH = "torch._C:_DisableTorchDispatch"
_DISPATCH_MODE = "torch.utils._python_dispatch:TorchDispatchMode"
_RUNNING_NODE = "torch._C:_current_autograd_node"
_NEXT_NODE = "torch.autograd:_get_sequence_nr"
_LOADER = "torch.utils.data.dataloader:_BaseDataLoaderIter"

TABLES = Feature(
    "PyTorch",
    "the model's layers, parameters and buffers",
    *("_modules", "_parameters", "_buffers"),
    sample=nn.Module,
)
# Without these no layer gets a hook. A hook could not tell a checkpoint's recomputation from a new
# pass, or a view's gradient from its base's, and it would keep the model from being scripted.
LAYERS = Feature(
    "PyTorch",
    "the layers' inputs, activations and their gradients",
    *(_GRAPH_TASK, _FORWARD_GRADIENTS, _TRANSFORMS, _NO_DISPATCH, _RUNNING_NODE),
    *("torch:Tensor._version", "torch:Tensor._base", "_forward_pre_hooks", "_forward_hooks"),
    "torch.jit._recursive:create_script_module",
    sample=nn.Module,
)
PHASES = Feature(
    "PyTorch", "the phases of a step", "torch.autograd:_engine_run_backward", f"{_LOADER}.__next__"
)
OPERATIONS = Feature(
    "PyTorch",
    "single operations, such as the one that made a NaN",
    *(_DISPATCH_MODE, _RUNNING_NODE, _NEXT_NODE),
)
LOADER_INDICES = Feature(
    "PyTorch",
    "the samples' indices in the data set",
    f"{_LOADER}.__next__",
    f"{_LOADER}._next_index",
)
REPLICAS = Feature(
    "PyTorch", "the replicas of DataParallel", "torch.nn:Module._replicate_for_data_parallel"
)
NORMS = Feature("PyTorch", "the gradients' norms between full steps", "torch:_foreach_norm")
GRADIENT_HOOKS = Feature(
    "PyTorch",
    "the gradients that hooks apply in the backward pass",
    "torch:Tensor._backward_hooks",
    "torch:Tensor._post_accumulate_grad_hooks",
)
# What every recording needs.
FEATURES = (TABLES, LAYERS, PHASES, OPERATIONS)

# The defaults only serve to find and count steps while `LAYERS` is off.
# The number of the running backward pass, or -1 if there is none.
backward_pass_number: Callable[[], int] = find(_GRAPH_TASK, lambda: -1)
_forward_gradients_enabled: Callable[[], bool] = find(_FORWARD_GRADIENTS, lambda: True)
in_function_transform: Callable[[], bool] = find(_TRANSFORMS, lambda: False)
# A context that hides operations from dispatch modes. A selective checkpoint counts those that it
# sees (`_CachingTorchDispatchMode` in torch/utils/checkpoint.py), so it must not see ours.
unseen_by_modes: Callable[[], Any] = find(_NO_DISPATCH, nullcontext)
dispatch_modes: Callable[[], int] = find("torch._C:_len_torch_dispatch_stack", lambda: 1)
without_function_modes: Callable[[], Any] = find("torch._C:DisableTorchFunction", nullcontext)

# The tensor that a view is a view of, and the autograd node whose backward function is running.
view_base: Callable[[Tensor], Tensor | None] = attrgetter("_base")
running_node: Callable[[], Any] = OPERATIONS.need(_RUNNING_NODE)
norms_of: Callable[..., list[Tensor]] = NORMS.need("torch:_foreach_norm")
_next_node_number: Callable[[], int] = OPERATIONS.need(_NEXT_NODE)
_has_versions = hasattr(Tensor, "_version")
_new_versions = count()
_has_raw_parts = hasattr(Tensor, "_indices") and hasattr(Tensor, "_values")

# The file of PyTorch's extension module, through which the kernel finds PyTorch's OpenMP.
NATIVE_LIBRARY: str | None = find("torch._C:__file__")

# As owner and attribute name: the function that runs every backward pass, and the one that fetches
# every batch of a DataLoader. Both are patched to time the phases of a step.
BACKWARD_ENTRY: tuple[Any, str] = torch.autograd, "_engine_run_backward"
LOADER_ENTRY: tuple[Any, str] = find(_LOADER), "__next__"
# The function that draws the indices of each batch.
INDEX_ENTRY: tuple[Any, str] = find(_LOADER), "_next_index"
# The function that makes each of DataParallel's shallow copies of a module.
REPLICA_ENTRY: tuple[Any, str] = nn.Module, "_replicate_for_data_parallel"
# `clip_grad_norm_` is often imported by name, so patches go on the function that it calls.
CLIPPING_ENTRY: tuple[Any, str] = find("torch.nn.utils.clip_grad"), "_clip_grads_with_norm_"


class _MissingMode:
    """Replaces `TorchDispatchMode` as a base class if PyTorch lacks it, and raises when used."""

    def __init__(self) -> None:
        OPERATIONS.require()


if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode

    DispatchMode = TorchDispatchMode
else:
    DispatchMode = find(_DISPATCH_MODE, _MissingMode)


def in_backward_pass() -> bool:
    """Tell whether autograd is running. A forward pass at such a time is a checkpoint's."""
    return bool(backward_pass_number() != -1)


def in_custom_function() -> bool:
    """Tell whether this is the forward pass of a `torch.autograd.Function`.

    A reentrant checkpoint runs its first pass in one (`CheckpointFunction` in
    torch/utils/checkpoint.py), with gradients off. Unlike ``no_grad``, it turns forward-mode
    gradients off too.
    """
    return not _forward_gradients_enabled() and not torch.is_inference_mode_enabled()


def version(tensor: Tensor) -> int:
    """Return the count of in-place changes to a tensor's memory.

    Where PyTorch keeps none, each call gives a new number, so that no tensor passes for unchanged.
    """
    return tensor._version if _has_versions else next(_new_versions)


def gradient_hooks(parameter: Tensor) -> list[Any]:
    """Return the hooks that run as a parameter's gradient is computed, and once it is stored."""
    if not GRADIENT_HOOKS.works:
        return []
    tables: Any = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
    return [hook for table in tables if table for hook in table.values()]


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """Return a module's tables of pre-hooks and of forward hooks."""
    return [getattr(module, name, {}) for name in ("_forward_pre_hooks", "_forward_hooks")]


def has_optimizer_in_backward(parameter: Tensor) -> bool:
    """Tell whether ``torch.distributed.optim`` has given a parameter an optimizer of its own."""
    return "_in_backward_optimizers" in vars(parameter)


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return a COO tensor's indices and values, among which a place may come more than once."""
    if _has_raw_parts:
        return tensor._indices(), tensor._values()
    coalesced = tensor.detach().coalesce()
    return coalesced.indices(), coalesced.values()


def loss_scale(scaler: Any) -> Tensor | float:
    """Return a `GradScaler`'s scale without waiting for its device, as `get_scale` would."""
    scale = getattr(scaler, "_scale", None)
    return scale.clone() if isinstance(scale, Tensor) else float(scaler.get_scale())


def has_own_dispatch(tensor: Tensor) -> bool:
    """Tell whether a tensor's class defines ``__torch_dispatch__``.

    Such a tensor (fake, distributed or quantised) need not hold its values in its own memory.
    """
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def own_children(module: nn.Module) -> dict[str, nn.Module | None]:
    """Return the module's own table of children, which also shows later changes."""
    return module._modules if TABLES.works else {}


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """Return the module's own table of parameters, which also shows later changes."""
    return module._parameters if TABLES.works else {}


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the module's own table of buffers, which also shows later changes."""
    return module._buffers if TABLES.works else {}


def is_initialised(module: nn.Module) -> bool:
    """Tell whether `nn.Module.__init__` has run for this module."""
    return "_modules" in vars(module)


def has_forward(module: nn.Module) -> bool:
    """Tell whether a module can be called. Containers such as `nn.ModuleList` cannot."""
    return "forward" in vars(module) or getattr(type(module), "forward", None) is not _NO_FORWARD


def keywords_of_call(module: nn.Module) -> dict[str, Any]:
    """Return the keyword arguments of the module's call in progress.

    A global pre-hook is not given them, so they are read from the frame of `Module._call_impl`.
    """
    for frame, _ in walk_stack(None):
        if frame.f_globals is vars(nn.modules.module) and frame.f_locals.get("self") is module:
            return dict(frame.f_locals.get("kwargs", {}))
    return {}


def running_modules() -> Iterator[Any]:
    """Yield the modules whose calls are in progress in this thread, from the innermost one."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals is vars(nn.modules.module):
            yield frame.f_locals.get("self")
        frame = frame.f_back


_NO_FORWARD = nn.Module.forward


def latest_node_number() -> int:
    """Return the number of the autograd node that this thread made last."""
    return _next_node_number() - 1


def node_number(node: Any) -> int:
    """Return an autograd node's number. A thread numbers its nodes in the order of making."""
    with OPERATIONS.insist():
        return int(node._sequence_nr())


def saved_tensor(node: Any, name: str) -> Tensor | None:
    """Return a tensor that an autograd node has saved, or None if that could have an effect.

    Unpacking runs the user's hooks, and within a checkpoint the whole forward pass.
    """
    try:
        is_plain = getattr(node, f"_raw_saved_{name}").unpack_hook is None
        return getattr(node, f"_saved_{name}") if is_plain else None
    except (AttributeError, RuntimeError):
        return None  # It was freed or overwritten, which `backward` itself will report.


def saved_setting(node: Any, name: str) -> Any:
    """Return a number or several that an autograd node has saved. PyTorch gives them unsigned."""
    value = getattr(node, f"_saved_{name}")
    return list(map(_signed, value)) if type(value) is tuple else _signed(value)


def _signed(value: Any) -> Any:
    return value - (1 << 64) if type(value) is int and value >= 1 << 63 else value


def result_shape(node: Any) -> list[int] | None:
    """Return the shape of what an autograd node's forward operation made, if that is known."""
    try:
        return list(node._input_metadata[0].shape)
    except (AttributeError, RuntimeError):
        return None


def batch_numbers(iterator: Any) -> tuple[int, int] | None:
    """Return the numbers of the batch that a loader is asking for, and of its latest one.

    None means that its batches come in no known order. See ``_MultiProcessingDataLoaderIter`` in
    torch/utils/data/dataloader.py.
    """
    members = vars(iterator)
    if not members.get("_num_workers", 1):
        return 0, 0
    if members.get("_in_order", True) and {"_send_idx", "_rcvd_idx"} <= members.keys():
        return members["_send_idx"], members["_rcvd_idx"] - 1
    return None


def changes_arguments(operation: Any) -> bool:
    """Tell whether an ATen operation writes to one of its arguments."""
    with OPERATIONS.insist():
        return bool(operation._schema.is_mutable)
