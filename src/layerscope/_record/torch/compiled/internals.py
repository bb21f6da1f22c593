"""Wraps the private API of Dynamo, AOTAutograd and inductor. Importing it loads none of them."""

import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from layerscope._frameworks.patches import substitute
from layerscope._frameworks.private_names import Feature, find
from layerscope._frameworks.torch.internals import in_function_transform

COMPILER = "torch._dynamo"
INDUCTOR = "torch._inductor.compile_fx"

# The functions that support.py patches. In these, Dynamo compiles a frame, asks whether a module
# has hooks, and hands a graph to its backend; AOTAutograd traces a graph for any backend; and
# inductor rewrites a whole graph.
COMPILE_FRAME = "torch._dynamo.convert_frame:_compile"
HAS_HOOKS = "torch._dynamo.utils:nnmodule_has_hooks"
HAND_OVER = "torch._dynamo.output_graph:OutputGraph.call_user_compiler"
TRACE_GRAPH = "torch._functorch._aot_autograd.graph_capture:_create_graph"
REWRITE_GRAPH = f"{INDUCTOR}:joint_graph_passes"

_FRAMES = "torch._C:_dynamo.eval_frame"
_INSIDE_GRAPHS = "the layers inside compiled graphs"
_STRATEGIES = Feature(
    "PyTorch",
    _INSIDE_GRAPHS,
    *(f"{_FRAMES}.{name}" for name in ("set_code_exec_strategy", "_FrameExecStrategy")),
    *(f"{_FRAMES}._FrameAction.{name}" for name in ("SKIP", "DEFAULT")),
)


def _handle() -> RemovableHandle:
    return RemovableHandle(OrderedDict())


_NUMBERS = Feature("PyTorch", _INSIDE_GRAPHS, "hooks_dict_ref", "extra_dict_ref", sample=_handle)
_EFFECTS = Feature(
    "PyTorch",
    _INSIDE_GRAPHS,
    *_STRATEGIES.names,
    *("torch.library:Library._register_effectful_op", "torch:Tag.cudagraph_unsafe"),
)
# What recording inside graphs needs. Asking whether it works loads Dynamo.
GRAPHS = Feature(
    "PyTorch",
    _INSIDE_GRAPHS,
    *_EFFECTS.names,
    "torch._library.effects:EffectType.ORDERED",
    "torch.fx.experimental.proxy_tensor:get_proxy_mode",
    "torch._dynamo:reset_code_caches",
    "torch._dynamo.config:skip_nnmodule_hook_guards",
    COMPILE_FRAME,
    "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx",
    "torch._functorch.config:unlift_effect_tokens",
    HAND_OVER,
    TRACE_GRAPH,
    HAS_HOOKS,
    "torch:_is_functional_tensor",
    *_NUMBERS.names,
    sample=_handle,
)
# What fusion.py needs, without which recording could change dropout's masks. Asking whether it
# works loads inductor.
FUSION = Feature(
    "PyTorch",
    _INSIDE_GRAPHS,
    REWRITE_GRAPH,
    "torch._inductor.pattern_matcher:stable_topological_sort",
    "torch.fx:GraphModule._register_replace_node_hook",
    "torch.fx:GraphModule._unregister_replace_node_hook",
)

# By module, the functions that scripting, tracing or exporting a model goes through.
CONVERTERS = {
    "torch.jit": ("trace_module",),
    "torch.jit._recursive": ("create_script_module",),
    "torch.jit._trace": ("_trace_impl", "_check_trace", "ONNXTracedModule.forward"),
    "torch.fx": ("Tracer.trace",),
    "torch.export": ("ExportedProgram.run_decompositions",),
    "torch.export._trace": ("_export",),
}
CONVERTING = Feature("PyTorch", "which calls only trace or export the model")

# The subgraphs that can hold our operations. Any other, such as a branch of `torch.cond`, refuses
# operations that have effects.
_OPEN_SUBGRAPHS = ("checkpoint",)
# The types of output that get a tangent. Any other is a view that is made again outside the graph.
_OWN_OUTPUTS = ("non_alias", "unsafe_view_alias", "custom_function_view")
_TANGENT = re.compile(r"tangents_\d+")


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
    """Tell Dynamo not to compile a function's own frame, and what to do with those it calls."""
    if _STRATEGIES.works:
        frames = find(_FRAMES)
        actions = frames._FrameAction
        strategy = frames._FrameExecStrategy(actions.SKIP, getattr(actions, callees))
        frames.set_code_exec_strategy(function.__code__, strategy)


def has_effects() -> bool:
    """Tell, without loading Dynamo, whether this PyTorch can keep our operations in a graph."""
    return _EFFECTS.works


def keep_in_order(library: torch.library.Library, name: str) -> None:
    """Declare that an operation has an ordered effect.

    The compiler then keeps it although nothing uses its result, and runs it once and in its place.
    """
    from torch._library.effects import EffectType

    library._register_effectful_op(f"{library.ns}::{name}", EffectType.ORDERED)


def never_recompute_latest() -> None:
    """Keep a checkpoint from running the operation that was just traced a second time."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    if (mode := get_proxy_mode()) is not None:
        for node in reversed(mode.tracer.graph.nodes):
            node.meta.pop("recompute", None)
            if "with_effects" in node.name or "layerscope" in str(node.target):
                break


def forget_compiled_code() -> None:
    """Drop all of Dynamo's compiled code, so that each function is compiled again when called."""
    torch._dynamo.reset_code_caches()


@contextmanager
def adjusted_settings() -> Iterator[None]:
    """Change the compiler's settings as our operations need, for one compilation.

    They cannot be set once and for all, since a setting holds only in its own thread.
    """
    with (
        # By default a graph assumes that a module without hooks never gets any.
        torch._dynamo.config.patch(skip_nnmodule_hook_guards=False),
        # Inductor sets this in compile_fx.py. Without it, other backends fail under DDP.
        torch._functorch.config.patch(unlift_effect_tokens=True),
    ):
        yield


def patch(name: str, wrap: Callable[[Any], Callable[..., Any]], undo: ExitStack) -> None:
    """Replace the function ``"module:attribute"`` by its wrapper, until ``undo`` is closed."""
    module, _, path = name.partition(":")
    holder, _, attribute = path.rpartition(".")
    original = attrgetter(path)(find(module))
    undo.callback(substitute(find(f"{module}:{holder}"), attribute, wrap(original)))


@contextmanager
def replacements_in(module: Any) -> Iterator[dict[Any, Any]]:
    """Yield a table that maps each node of a graph that gets replaced to its successor."""
    successors: dict[Any, Any] = {}
    by_name = {node.name: node for node in module.graph.nodes}

    def note(old: Any, new: str, user: Any) -> None:
        if new not in by_name:
            by_name.update((node.name, node) for node in module.graph.nodes)
        successors[old] = by_name.get(new)

    module._register_replace_node_hook(note)
    try:
        yield successors
    finally:
        module._unregister_replace_node_hook(note)


def sort_nodes(graph: Any) -> None:
    """Reorder a graph's nodes so that each comes after its inputs, moving as few as possible."""
    from torch._inductor.pattern_matcher import stable_topological_sort

    stable_topological_sort(graph)


def next_site() -> str:
    """Return a new name for a place in the graph that Dynamo is tracing.

    The name is empty where our operations cannot go: in an export, a `torch.func` transform, or a
    subgraph other than a checkpoint's.
    """
    from torch._dynamo.symbolic_convert import InstructionTranslator

    with GRAPHS.attempt():
        graph = InstructionTranslator.current_tx().output
        closed = any(
            not any(word in str(tracer.source_target) for word in _OPEN_SUBGRAPHS)
            for tracer in graph.tracers[1:]
        )
        if not (closed or graph.export or in_function_transform()) and FUSION.works:
            return str(next(notes_on(graph).setdefault("sites", count())))
    return ""


def calls_open(change: int) -> int:
    """Add ``change`` to the count of module calls open in the graph being traced, and return it."""
    notes = notes_on()
    notes["calls"] = depth = max(notes.get("calls", 0) + change, 0)
    return int(depth)


def notes_on(output: Any = None) -> dict[str, Any]:
    """Return our notes on one of Dynamo's `OutputGraph`s, by default the one being traced."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    graph = InstructionTranslator.current_tx().output if output is None else output
    notes: dict[str, Any] = vars(graph).setdefault("_layerscope_notes", {})
    return notes


def example_of(node: Any) -> Any:
    """Return the fake value of a node of Dynamo's graph."""
    return node.meta.get("example_value")


def modules_around(node: Any) -> dict[str, Any]:
    """Return the class of each module in whose call Dynamo made a node, by a key for that call."""
    return {key: kind for key, (_, kind) in node.meta.get("nn_module_stack", {}).items()}


def named_arguments(node: Any) -> dict[str, Any]:
    """Return the arguments that a node gives to an ATen operation, by name."""
    names = [argument.name for argument in node.target._schema.arguments]
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def is_real(tensor: Tensor) -> bool:
    """Tell whether a tensor has values, unlike the fake and functional ones of tracing."""
    return type(tensor) is Tensor and not torch._is_functional_tensor(tensor)


def call_of(node: Any) -> tuple[str, tuple[Any, ...]]:
    """Return the name and arguments of the operation of ours that a graph's node calls.

    The name is empty for any other node.
    """
    if node.op == "call_function":
        # An operation with an effect is called through another, after a token.
        for operation, start in ((node.target, 0), *((each, 2) for each in node.args[1:2])):
            if getattr(operation, "namespace", None) == "layerscope":
                return operation.__name__.partition(".")[0], node.args[start:]
    return "", ()


def running_graph() -> tuple[Any, tuple[Any, ...]]:
    """Return the autograd node and the arguments of the compiled graph that is running now.

    They are read from the frame of `CompiledFunction.forward`, in
    torch/_functorch/_aot_autograd/runtime_wrappers.py. The node is None if there is no such frame.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code.co_name == "forward" and "deduped_flat_tensor_args" in code.co_varnames:
            names = frame.f_locals
            return names.get("ctx"), names["deduped_flat_tensor_args"]
        frame = frame.f_back
    return None, ()


def graph_class(node: Any) -> Any:
    """Return the `CompiledFunction` class of an autograd node, or None if it is not a graph's.

    All calls of one compiled graph share it.
    """
    function = getattr(node, "_forward_cls", None)
    return function if getattr(function, "__name__", "") == "CompiledFunction" else None


def backward_graph(function: Any) -> tuple[Any, dict[Any, int]] | None:
    """Return a compiled function's backward graph, and the output that each tangent belongs to.

    The result is None where this PyTorch does not show them.
    """
    with suppress(AttributeError):
        lazy, facts = function._lazy_backward_info, function.metadata
        graph = (lazy.bw_module if hasattr(lazy, "bw_module") else lazy.bw_module_fn()).graph
        changed = [facts.input_info[index] for index in facts.mutated_inp_runtime_indices]
        has_tangent = [
            *(given.mutates_data and given.requires_grad for given in changed),
            *(
                result.output_type.name in _OWN_OUTPUTS
                and issubclass(result.raw_type, Tensor)
                and getattr(result, "requires_grad_for_backward", result.requires_grad)
                for result in facts.output_info
            ),
            *[True] * facts.num_intermediate_bases,
        ]
        outputs = [index for index, has in enumerate(has_tangent) if has]
        tangents = [
            node for node in graph.find_nodes(op="placeholder") if _TANGENT.fullmatch(node.name)
        ]
        # A tensor subclass may have several.
        if len(tangents) == len(outputs):
            return graph, dict(zip(tangents, outputs, strict=True))
    return None


def renumber_hook(handle: RemovableHandle) -> RemovableHandle:
    """Move a newly registered hook to the first free negative key of its module's hook table.

    PyTorch gives every hook a new key, and Dynamo compiles a graph for the keys that it saw. With
    the same key on every layer and in every step, identical layers share one graph, and a hook that
    is removed and added again causes no recompilation.
    """
    if not _NUMBERS.works:
        return handle
    tables: list[Any] = [table() for table in (handle.hooks_dict_ref, *handle.extra_dict_ref)]
    number = next(free for free in count(-1, -1) if free not in tables[0])
    for table in tables:
        if handle.id in table:
            table[number] = table.pop(handle.id)
    handle.id = number
    return handle


def global_hook_table() -> dict[int, Any]:
    """Return the table of the forward pre-hooks that all modules call."""
    table: dict[int, Any] = {}
    with CONVERTING.attempt():
        table = nn.modules.module._global_forward_pre_hooks
    return table
