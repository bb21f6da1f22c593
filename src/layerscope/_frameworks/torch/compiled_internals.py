"""Every use of the compilers' private API. Only `leave_uncompiled` works before Dynamo is loaded."""

from collections.abc import Callable
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

COMPILER = "torch._dynamo"

# Any other subgraph, such as a branch of `torch.cond`, refuses operations that have effects.
_OPEN_SUBGRAPHS = ("checkpoint",)


def leave_uncompiled(function: Callable[..., Any], *, traceable: bool = False) -> None:
    """Have a function that is called between graphs run as written, with all that it calls.

    Unless it is ``traceable``, a call inside a graph ends that graph.
    """
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    if not traceable:
        vars(function)["_torchdynamo_disable"] = True


def keep_in_order(library: torch.library.Library, name: str) -> None:
    """Keep an operation that looks useless, in its place among the others, and run it once."""
    from torch._library.effects import EffectType

    library._register_effectful_op(f"{library.ns}::{name}", EffectType.ORDERED)


def forget_compiled_code() -> None:
    torch._dynamo.reset_code_caches()


def skip_hook_guards(skip: bool) -> bool:
    """Set whether new graphs assume that a module without hooks gets none. Return the old value."""
    config = torch._dynamo.config
    before, config.skip_nnmodule_hook_guards = config.skip_nnmodule_hook_guards, skip
    return bool(before)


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


def is_real(tensor: Tensor) -> bool:
    """Tell a plain tensor from the stand-ins that tracing uses."""
    return type(tensor) is Tensor and not torch._is_functional_tensor(tensor)


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    return [module._forward_pre_hooks, module._forward_hooks]


def scripting_entry() -> tuple[Any, str]:
    """Return the owner and name of the function that scripting a module begins with."""
    return torch.jit._recursive, "create_script_module"
