"""Wraps JAX's private API, for ordered calls to the host and for what a tracer knows.

Import it only where `features.PROGRAMS` works, which lists its names. JAX's public callbacks would
copy every tensor, and would share their order with the user's own callbacks.

On the CPU, JAX runs a program that has a host callback in the foreground. A handler written for
XLA's C interface would avoid that, but saves less than the noise of benchmarks/overhead_jax.py.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import CodeType, SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax._src import ad_util, callback, core, effects, ffi, mesh, sharding_impls
from jax._src.interpreters import ad, mlir, partial_eval
from jax.extend import source_info_util
from jax.extend.mlir.dialects import sdy, stablehlo

from layerscope._frameworks.private_names import find
from layerscope._record.os_signals import interrupts

_HostAction = Callable[..., int | None]
# The target that `jax._src.buffer_callback` lowers to on the CPU.
_BUFFER_CALLBACK = "xla_buffer_python_cpu_callback"
_FUNCTIONS_FILE = find("jax._src.nn.functions:__file__")
_OPTAX_LOSSES = os.path.join("optax", "losses", "")
# The function through which `grad` and `value_and_grad` run the forward pass.
VJP = find("jax._src.api"), "vjp"
# What `jax.nn`'s functions call in turn, and so also where they were imported by name.
_FUNCTIONS = find("jax._src.nn.functions")
ATTENTION = _FUNCTIONS, "_dot_product_attention_xla"
SOFTMAXES = [(_FUNCTIONS, "_softmax"), (_FUNCTIONS, "_softmax_deprecated")]
_SCOPE = find("jax._src.source_info_util:Scope")


class _RecordingEffect(effects.Effect):
    """The effect of our messages, which keeps JAX from dropping them as dead code."""


class _OrderedEffect(_RecordingEffect):
    """The effect that keeps our messages in order.

    It has a token of its own, so that the user's ordered callbacks never wait for ours.
    """


RECORDING = _OrderedEffect()
# A program compiled ahead of time is given its token only if it also has an unordered effect. See
# `MeshExecutable.create_cpp_call` in jax/_src/interpreters/pxla.py.
EFFECTS = frozenset({RECORDING, _RecordingEffect()})
effects.ordered_effects.add_type(_OrderedEffect)
effects.shardable_ordered_effects.add_type(_OrderedEffect)
for _allowed in (
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.remat_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.partial_eval_kept_effects,
):
    _allowed.add_type(_RecordingEffect)


class TrainingPrimitive(core.Primitive):
    """A primitive that calls its parameter ``in_training`` when it is differentiated.

    A JVP rule would not do. JAX skips it where no operand has a tangent, as for the batch: see
    `JVPTrace.process_primitive` in jax/_src/interpreters/ad.py.
    """

    multiple_results = True

    def bind_with_trace(self, trace: Any, args: Any, avals: Any, params: Any, /) -> Any:
        if not isinstance(trace, ad.JVPTrace | ad.LinearizeTrace):
            return core.Primitive.bind_with_trace(self, trace, args, avals, params)
        with core.set_current_trace(trace):
            return params["in_training"](*args)


def is_tracing() -> bool:
    """Tell whether this code runs under any JAX transformation, such as `jit` or `grad`."""
    return core.trace_ctx.trace is not core.eval_trace


def named_scopes() -> str:
    """Return the names of the running `jax.named_scope` blocks, joined as a path."""
    stack = source_info_util.current_name_stack().stack
    return "/".join(each.name for each in stack if isinstance(each, _SCOPE))


def has_tangent(value: Any) -> bool:
    """Tell whether a value depends on what is being differentiated."""
    differentiated = isinstance(value, ad.JVPTracer | ad.LinearizeTracer)
    return differentiated and not isinstance(value.tangent, ad_util.Zero)


def staged(value: Any) -> Any:
    """Return the tracer that stands for a value in the program being compiled, if any."""
    while not isinstance(value, partial_eval.DynamicJaxprTracer):
        if not isinstance(value, core.Tracer):
            return None
        value = getattr(value, "primal" if hasattr(value, "primal") else "val", None)
    return value


def origin(tracer: Any) -> tuple[Any, Sequence[Any]]:
    """Return the equation that made a `staged` tracer, or None, and that equation's operands."""
    return tracer.parent, tracer.parent.in_tracers if tracer.parent else ()


def operation_name(equation: Any) -> str:
    """Name the function of `jax.nn` that an equation is part of, or else its own operation."""
    traceback = equation.source_info.traceback
    for code in reversed(traceback.raw_frames()[0] if traceback else ()):
        if code.co_filename == _FUNCTIONS_FILE and code.co_name in vars(jax.nn):
            return str(code.co_name)
    if called := equation.params.get("call_jaxpr"):
        return str(getattr(called, "jaxpr", called).debug_info.func_name)
    return str(equation.params.get("name") or equation.primitive.name)


def frames(equation: Any) -> list[tuple[CodeType, int]]:
    """Return the stack that made an equation, innermost first, as code and instruction."""
    traceback = equation.source_info.traceback
    return list(zip(*traceback.raw_frames(), strict=True)) if traceback else []


def line_of(code: CodeType, instruction: int) -> int:
    lines = (line for start, end, line in code.co_lines() if start <= instruction < end)
    return next(lines, None) or code.co_firstlineno


def library_call(equation: Any) -> tuple[str | None, object]:
    """Name the outermost function of `jax.nn` or optax's losses that an equation is part of.

    The second result is the same for all equations of one call.
    """
    stack = frames(equation)
    for depth in reversed(range(len(stack))):
        file, name = stack[depth][0].co_filename, stack[depth][0].co_name
        if (file == _FUNCTIONS_FILE and name in vars(jax.nn)) or _OPTAX_LOSSES in file:
            return name, stack[depth + 1 :]
    return None, None


def _called(equation: Any) -> Any:
    is_call = equation.primitive.name in ("jit", "checkpoint", "remat2", "closed_call")
    program = equation.params.get("jaxpr", equation.params.get("call_jaxpr")) if is_call else None
    return getattr(program, "jaxpr", program)


def called_file(equation: Any) -> str | None:
    """Return the file of the function that an equation of `jit` or `checkpoint` calls."""
    program = _called(equation)
    return None if program is None else program.debug_info.func_filename


def reduced_axes(equation: Any) -> tuple[int, ...]:
    """Return the axes of an equation's reduction, or of the first in the function that it calls."""
    if program := _called(equation):
        return next(filter(None, map(reduced_axes, program.eqns)), ())
    is_reduction = equation.primitive.name.startswith("reduce_")
    return tuple(map(int, equation.params.get("axes", ()))) if is_reduction else ()


def literal(tracer: Any) -> float | None:
    """Return the number that a tracer stands for, if that is written into the program."""
    is_number = isinstance(tracer.val, core.Literal) and not tracer.aval.shape
    return float(np.real(tracer.val.val)) if is_number else None


def result_number(tracer: Any) -> int:
    """Return which of its equation's results a tracer is."""
    return [variable is tracer.val for variable in tracer.parent.outvars].index(True)


def inlined(equation: Any) -> list[Any]:
    """Return stand-ins for the tracers that a called function's results were, inside it."""
    program = _called(equation)
    values = dict(zip(program.invars, equation.in_tracers, strict=True))

    def read(atom: Any, parent: Any = None) -> Any:
        known = None if isinstance(atom, core.Literal) else values.get(atom)
        return SimpleNamespace(aval=atom.aval, val=atom, parent=parent) if known is None else known

    for inner in program.eqns:
        kept = {key: getattr(inner, key) for key in ("primitive", "params", "source_info")}
        parent = SimpleNamespace(
            in_tracers=[*map(read, inner.invars)], outvars=inner.outvars, **kept
        )
        values.update({variable: read(variable, parent) for variable in inner.outvars})
    return list(map(read, program.outvars))


def is_current(value: Any) -> bool:
    """Tell whether a value is a tracer of the very program that is being compiled."""
    is_staged = isinstance(value, partial_eval.DynamicJaxprTracer)
    return is_staged and value._trace is core.trace_ctx.trace


def keep_out_of_recomputation(primitive: core.Primitive) -> None:
    """Keep a primitive from running again when `jax.checkpoint` recomputes the forward pass.

    The rule is used by `_partial_eval_jaxpr_custom_cached` in
    jax/_src/interpreters/partial_eval.py.
    """

    def split(saveable: Any, unknown: Any, recomputed: Any, equation: Any) -> Any:
        if not any(unknown):
            return equation, None, [], [], []
        saved = [v for v, there in zip(equation.invars, recomputed, strict=True) if not there]
        return None, equation, [], [], saved

    partial_eval.partial_eval_jaxpr_custom_rules[primitive] = split


def lower_message(
    ctx: Any,
    *operands: Any,
    message: Callable[..., None],
    unseen: Callable[[str, str], None],
    **_: Any,
) -> Any:
    """Lower `primitives.emit`, by tracing its ``message`` on the operands.

    Only now do they have the shapes that `vmap` gave them. ``unseen`` is told what a `shard_map` or
    `pmap` hides.
    """
    place = ctx.module_context.axis_context
    if isinstance(place, sharding_impls.SPMDAxisContext):
        if place.manual_axes != frozenset(place.mesh.axis_names):
            reason = "JAX cannot call the host where only some of a mesh's axes are manual"
            unseen("the tensors inside a shard_map", reason)
            ctx.set_tokens_out(ctx.tokens_in)
            return []
        if place.mesh.size > 1:
            reason = "under pmap and shard_map, the first device's tensors are recorded"
            unseen("what the other devices hold", reason)

    def send(*tensors: Any) -> list[Any]:
        message(*tensors)
        return []

    return lower_plainly(ctx, send, operands)


def lower_plainly(ctx: Any, function: Callable[..., list[Any]], operands: Sequence[Any]) -> Any:
    """Lower a function that sends messages, as the rule of a primitive with these operands."""
    # Without their shardings, which would forbid the reshaping that a summary needs.
    plain = ctx.replace(avals_in=[core.ShapedArray(a.shape, a.dtype) for a in ctx.avals_in])
    with mesh.use_abstract_mesh(mesh.empty_abstract_mesh):
        results = mlir.lower_fun(function)(plain, *operands)
    ctx.set_tokens_out(plain.tokens_out)
    return results


def tell_host(action: _HostAction, *tensors: Any) -> None:
    """Have the program call ``action`` on the host, with the tensors as NumPy arrays.

    The arrays may be XLA's own memory, and are valid only until ``action`` returns.
    """
    _host_p.bind(*tensors, action=action, answers=False)


def ask_host(action: _HostAction) -> Any:
    """Have the program call ``action`` on the host, and return its int32 result, 0 for None."""
    return _host_p.bind(action=action, answers=True)[0]


def wait_for_programs(of_other_threads: bool) -> None:
    """Return once the programs that this thread, or any thread, has started have finished."""
    jax.effects_barrier()
    # The barrier knows only this thread's tokens. They are empty arrays, which any thread can find.
    for array in jax.live_arrays() if of_other_threads else ():
        if array.shape == (0,) and array.dtype == np.bool_:
            with suppress(RuntimeError):  # It was deleted, or its program's caller gets the error.
                array.block_until_ready()


def _run(action: _HostAction, answers: bool, is_first: bool, arrays: Sequence[Any]) -> list[Any]:
    """Call a host action, on the first device only, and return its answer as a callback must."""
    answer = action(*map(np.asarray, arrays)) if is_first else 0
    return [np.int32(answer or 0)] * answers


def _call_now(*tensors: Any, action: _HostAction, answers: bool) -> list[Any]:
    """Run a host call outside any program, after those of the programs that are still running."""
    jax.effects_barrier()
    return _run(action, answers, True, tensors)


def _lower_call(ctx: Any, *operands: Any, action: _HostAction, answers: bool) -> Any:
    """Lower a host call to a callback that takes our effect's token and passes it on."""
    module, avals = ctx.module_context, list(ctx.avals_in)
    on_each_device = isinstance(module.axis_context, sharding_impls.SPMDAxisContext)
    if on_each_device:
        operands = (stablehlo.partition_id(), *operands)
        avals.insert(0, core.ShapedArray((), np.dtype(np.uint32)))

    @interrupts.protect
    def arrive(*arrays: Any) -> list[Any]:
        is_first = not (on_each_device and np.asarray(arrays[0]))
        return _run(action, answers, is_first, arrays[on_each_device:])

    @interrupts.protect
    def arrive_in_place(context: Any, token: Any, *buffers: Any) -> None:
        arrive(*buffers[:-1])  # The last is the token going out.

    token = ctx.tokens_in.get(RECORDING)
    results: Sequence[Any] = []
    is_alone = not on_each_device and getattr(module.axis_context, "num_devices", 1) == 1
    if answers or not is_alone or list(module.platforms) != ["cpu"]:
        results, token, _ = callback.emit_python_callback(
            ctx.replace(avals_in=avals),
            arrive,
            token,
            list(operands),
            avals,
            ctx.avals_out,
            has_side_effect=True,
            sharding=callback._callback_op_sharding(module.axis_context, None, ctx.avals_out),
        )
        if answers and not on_each_device and jax.__version_info__ < (0, 10, 2):
            _give_token_a_device(results[0])
    else:
        # Unlike the usual callback, this one does not copy its operands. XLA cannot partition it.
        module.add_host_callback(arrive_in_place)
        index = len(module.host_callbacks) - 1
        build = ffi.build_ffi_lowering_function(_BUFFER_CALLBACK, has_side_effect=True)
        typed = ctx.replace(avals_in=[core.abstract_token, *avals], avals_out=[core.abstract_token])
        call = build(typed, token, *operands, index=np.uint64(index))
        [token] = call.results
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({RECORDING: token})))
    return results


def _give_token_a_device(result: Any) -> None:
    """Give a callback's token the same sharding as its answer.

    `emit_python_callback` (jax/_src/callback.py) of JAX 0.10.0 and 0.10.1 replicates the token over
    the mesh, which XLA refuses.
    """
    call = result.owner
    if call.operation.name == "stablehlo.custom_call" and "sdy.sharding" in call.attributes:
        *_, answer = sdy.TensorShardingPerValueAttr(call.attributes["sdy.sharding"]).shardings
        call.attributes["sdy.sharding"] = sdy.TensorShardingPerValueAttr.get([answer, answer])


_host_p = core.Primitive("layerscope_host")
_host_p.multiple_results = True
_host_p.def_impl(_call_now)
_host_p.def_effectful_abstract_eval(
    lambda *_, answers, **params: (
        [core.ShapedArray((), np.dtype(np.int32))] * answers,
        set(EFFECTS),
    )
)
mlir.register_lowering(_host_p, _lower_call, cacheable=False)
