"""The private API of PyTorch's eager mode. Tests notice a change in each part."""

from collections.abc import Callable
from contextlib import nullcontext
from operator import attrgetter
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import dataloader


def _private(name: str, fallback: object) -> Callable[[], Any]:
    return getattr(torch._C, name, lambda: fallback)


_graph_task = _private("_current_graph_task_id", -1)
_forward_gradients_enabled = _private("_is_fwd_grad_enabled", True)
in_function_transform: Callable[[], bool] = _private("_are_functorch_transforms_active", False)

view_base: Callable[[Tensor], Tensor | None] = attrgetter("_base")

NATIVE_LIBRARY: str | None = getattr(torch._C, "__file__", None)

# The owner and name of what every backward pass goes through, and of what every batch does.
BACKWARD_ENTRY: tuple[Any, str] = (
    torch.autograd,
    "_engine_run_backward" if hasattr(torch.autograd, "_engine_run_backward") else "backward",
)
LOADER_ENTRY: tuple[Any, str] = getattr(dataloader, "_BaseDataLoaderIter", None), "__next__"


def in_backward_pass() -> bool:
    """A forward pass that runs now is a checkpoint's recomputation."""
    return bool(_graph_task() != -1)


def in_custom_function() -> bool:
    """Tell a reentrant checkpoint's first pass, which has gradients off, from ``no_grad``."""
    return not _forward_gradients_enabled() and not torch.is_inference_mode_enabled()


def version(tensor: Tensor) -> int:
    """Return the count of in-place changes to a tensor's memory."""
    return tensor._version


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return a COO tensor's indices and values, among which a place may come more than once."""
    return tensor._indices(), tensor._values()


def loss_scale(scaler: Any) -> Tensor | float:
    """As `get_scale`, which waits for the device."""
    scale = getattr(scaler, "_scale", None)
    return scale.clone() if isinstance(scale, Tensor) else float(scaler.get_scale())


def has_own_dispatch(tensor: Tensor) -> bool:
    """Such a subclass (fake, distributed, quantised) need not hold its values in its own memory."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def own_children(module: nn.Module) -> dict[str, nn.Module | None]:
    """This and the next two are the module's live tables, which show later changes."""
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def is_initialised(module: nn.Module) -> bool:
    return "_modules" in vars(module)


def has_forward(module: nn.Module) -> bool:
    """Containers such as ModuleList have none, and never run."""
    return "forward" in vars(module) or getattr(type(module), "forward", None) is not _NO_FORWARD


def keywords_of_call(module: nn.Module) -> dict[str, Any]:
    """A global pre-hook gets no keyword arguments, but the frame that calls it has them."""
    for frame, _ in walk_stack(None):
        if frame.f_globals is vars(nn.modules.module) and frame.f_locals.get("self") is module:
            return dict(frame.f_locals.get("kwargs", {}))
    return {}


_NO_FORWARD = nn.Module.forward

DispatchMode = TorchDispatchMode
# A selective checkpoint counts the operations that it sees, so it must not see ours.
unseen_by_modes: Callable[[], Any] = _private("_DisableTorchDispatch", nullcontext())
running_node: Callable[[], Any] = _private("_current_autograd_node", None)


def latest_node_number() -> int:
    """Return the number of the autograd node that this thread made last."""
    return int(getattr(torch.autograd, "_get_sequence_nr", int)()) - 1


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def changes_arguments(operation: Any) -> bool:
    return bool(operation._schema.is_mutable)
