"""Reads the threads' stacks, to tell where a step is stuck and whether it has a reason.

A name in these tables matches a frame whose "module:function" begins with it. One that a new
version has changed matches nothing, and does no other harm.
"""

import sys
import threading
from collections.abc import Callable, Iterable
from traceback import walk_stack
from types import FrameType
from typing import NamedTuple

from layerscope._record.wiring.source_lines import is_users, line_name

# What is on the stack during each phase. None is for a Keras or JAX step, which has no hooks.
_INSIDE: dict[str | None, tuple[str, ...]] = {
    "forward": ("torch.nn.modules.module:_call_impl",),
    "backward": ("torch.autograd",),
    "optimizer": ("torch.optim", "deepspeed"),
    None: (
        *("keras.src.layers.layer:", "keras.src.optimizers", "jax._src", "torch.autograd"),
        *("tf_keras.src.engine.base_layer:", "tf_keras.src.optimizers"),
        *("tensorflow.python.eager.execute", "tensorflow.python.eager.context:call_function"),
        *("tensorflow.python.eager.backprop", "tensorflow.python.ops.script_ops"),
    ),
}
_COMPILING = (
    *("torch._dynamo.convert_frame", "torch._dynamo.compiled_autograd:end_capture"),
    *("torch._inductor.compile_fx:compile_fx", "torch._inductor.compile_fx:_compile_fx"),
    *("torch._inductor.codecache", "torch._inductor.async_compile", "torch.utils.cpp_extension"),
    "torch._inductor.runtime.triton_heuristics:autotune",
    *("torch.jit._trace", "torch.jit._script:script", "torch.jit._recursive"),
    *("triton.compiler", "triton.runtime.autotuner:_bench", "triton.runtime.build", "numba.core"),
    *("jax._src.compiler", "jax._src.interpreters.mlir:lower_jaxpr"),
    *("jax._src.interpreters.partial_eval:trace_to_jaxpr_dynamic", "jax._src.pjit:_infer_params"),
    *("jax._src.pjit:_trace_for_jit", "tensorflow.python.framework.func_graph"),
)
_SAVING = ("torch.serialization", "torch.distributed.checkpoint", "safetensors", "orbax")
_KERAS_ASIDE = (
    *("keras.src.saving", "tf_keras.src.saving"),
    *(f"tf_keras.src.engine.training:{method}" for method in ("evaluate", "predict", "test_")),
    *(
        f"keras.src.backend.{backend}.trainer:{method}"
        for backend in ("tensorflow", "jax", "torch")
        for method in ("evaluate", "predict", "test_")
    ),
)
# These count only within the phase, since a debugger or an import may run the whole program.
_PAUSING = (
    *("bdb:", "pdb:", "cmd:", "code:", "pydevd", "_pydevd", "debugpy", "IPython", "ipdb", "pudb"),
    *("importlib._bootstrap", "_frozen_importlib", "torch.distributed:breakpoint"),
)
_COLLECTIVE = ("torch.distributed", "torch.nn.parallel.distributed", "deepspeed.comm")


class Stack(NamedTuple):
    """The stack of a thread that is in a phase of a step.

    Attributes:
        frames: Its frames, innermost first.
        depth: The index of the outermost one that belongs to the phase.
    """

    frames: list[FrameType]
    depth: int

    @property
    def inner(self) -> list[FrameType]:
        """The frames within the phase."""
        return self.frames[: self.depth + 1]

    @property
    def is_excused(self) -> bool:
        """Whether it is compiling, saving, validating or at a debugger's prompt."""
        aside = _COMPILING + _SAVING + _KERAS_ASIDE
        return _any_in(self.frames, aside) or _any_in(self.inner, _PAUSING)

    @property
    def may_wait_for_ranks(self) -> bool:
        """Whether it is in a collective call, or in the native code of a backward pass."""
        return _any_in(self.frames[:1], (*_COLLECTIVE, "torch.autograd"))

    def line(self) -> str | None:
        """Return the innermost line of the user's, as in "train.py:12"."""
        frame = next(filter(_is_users, self.frames), None)
        return frame and line_name(frame.f_code.co_filename, frame.f_lineno)

    def layer(self, path_of: Callable[[object], str | None]) -> str | None:
        """Return the path of the innermost layer whose method is running."""
        # Reading `f_locals` keeps a frame's tensors alive, so this is left until a hang is sure.
        methods = (frame for frame in self.inner if frame.f_code.co_varnames[:1] == ("self",))
        paths = (path_of(frame.f_locals.get("self")) for frame in methods)
        return next((path for path in paths if path is not None), None)


def stack_in(phase: str | None) -> Stack | None:
    """Return the stack of the thread that is in a phase, or None if none is.

    Of several, one with an excuse comes first, and then one that is running the user's code.
    """
    found = []
    for frames in _stacks():
        if places := [n for n, frame in enumerate(frames) if _any_in([frame], _INSIDE[phase])]:
            found.append(Stack(frames, places[-1]))
    return max(found, key=lambda s: (s.is_excused, any(map(_is_users, s.inner))), default=None)


def is_in_collective() -> bool:
    """Tell whether a thread is waiting for the other ranks, as at a barrier."""
    return any(_any_in(frames[:1], _COLLECTIVE) for frames in _stacks())


def _stacks() -> list[list[FrameType]]:
    tops = sys._current_frames()
    # This very frame is among them, and would keep them all alive in a cycle.
    del tops[threading.get_ident()]
    return [[frame for frame, _ in walk_stack(top)] for top in tops.values()]


def _any_in(frames: Iterable[FrameType], names: tuple[str, ...]) -> bool:
    labels = (f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}" for frame in frames)
    return any(label.startswith(names) for label in labels)


def _is_users(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return is_users(frame) and package not in sys.stdlib_module_names
