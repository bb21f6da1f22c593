"""Every use of the compilers' private API. Importing this does not load Dynamo."""

from collections.abc import Callable
from contextlib import ExitStack
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

COMPILER = "torch._dynamo"

# Any other subgraph, such as a branch of `torch.cond`, refuses operations that have effects.
_OPEN_SUBGRAPHS = ("checkpoint",)


def leave_uncompiled(function: Callable[..., Any], *, traceable: bool = False) -> None:
    """Have a function that is called between graphs run as written, with all that it calls.

    Unless it is ``traceable``, a call inside a graph ends that graph.
    """
    _skip_frames(function, callees="SKIP")
    if not traceable:
        vars(function)["_torchdynamo_disable"] = True


def leave_alone_uncompiled(wrapper: Callable[..., Any]) -> None:
    """Have a wrapper run as written, while what it wraps is compiled as it would be without it."""
    _skip_frames(wrapper, callees="DEFAULT")
    vars(wrapper)["_torchdynamo_disable"] = True


def _skip_frames(function: Callable[..., Any], callees: str) -> None:
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        actions = frames._FrameAction
        strategy = frames._FrameExecStrategy(actions.SKIP, getattr(actions, callees))
        frames.set_code_exec_strategy(function.__code__, strategy)


def has_effects() -> bool:
    """Tell whether this PyTorch can keep our operations in a graph."""
    can_order = hasattr(torch.library.Library, "_register_effectful_op")
    return can_order and hasattr(torch.Tag, "cudagraph_unsafe")


def keep_in_order(library: torch.library.Library, name: str) -> None:
    """Keep an operation that looks useless, in its place among the others, and run it once."""
    from torch._library.effects import EffectType

    library._register_effectful_op(f"{library.ns}::{name}", EffectType.ORDERED)


def never_recompute_latest() -> None:
    """Take the operation that was just traced out of the checkpoint around it, if there is one."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    if (mode := get_proxy_mode()) is not None:
        for node in reversed(mode.tracer.graph.nodes):
            node.meta.pop("recompute", None)
            if "with_effects" in node.name or "layerscope" in str(node.target):
                break


def forget_compiled_code() -> None:
    torch._dynamo.reset_code_caches()


def adjust_settings(undo: ExitStack) -> None:
    for config, name, value in (
        # By default a graph assumes that a module without hooks never gets any.
        (torch._dynamo.config, "skip_nnmodule_hook_guards", False),
        # Inductor does this anyway. Without it, other backends fail on effects under DDP.
        (torch._functorch.config, "unlift_effect_tokens", True),
    ):
        undo.callback(setattr, config, name, getattr(config, name))
        setattr(config, name, value)


def next_site() -> str:
    """Name a place in the graph that is being traced. The name is empty where nothing can go."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    graph = InstructionTranslator.current_tx().output
    closed = any(
        not any(word in str(tracer.source_target) for word in _OPEN_SUBGRAPHS)
        for tracer in graph.tracers[1:]
    )
    if closed or graph.export or torch._C._are_functorch_transforms_active():
        return ""
    return str(next(vars(graph).setdefault("_layerscope_sites", count())))


def calls_open(change: int) -> int:
    """Count the calls that have begun, and not ended, in the graph that is being traced."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    notes = vars(InstructionTranslator.current_tx().output)
    notes["_layerscope_calls"] = depth = max(notes.get("_layerscope_calls", 0) + change, 0)
    return int(depth)


def is_real(tensor: Tensor) -> bool:
    """Tell a plain tensor from the stand-ins that tracing uses."""
    return type(tensor) is Tensor and not torch._is_functional_tensor(tensor)


def renumber(handle: RemovableHandle) -> RemovableHandle:
    """Give a new hook the number that its like have. A graph is compiled for its hooks' numbers."""
    tables: list[Any] = [table() for table in (handle.hooks_dict_ref, *handle.extra_dict_ref)]
    number = next(free for free in count(-1, -1) if free not in tables[0])
    for table in tables:
        if handle.id in table:
            table[number] = table.pop(handle.id)
    handle.id = number
    return handle


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    return [module._forward_pre_hooks, module._forward_hooks]


def scripting_entry() -> tuple[Any, str]:
    """Return the owner and name of the function that scripting a module begins with."""
    return torch.jit._recursive, "create_script_module"
