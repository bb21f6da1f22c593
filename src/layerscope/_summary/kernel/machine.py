"""What the kernel needs below Python's level: pointers, stack memory, atomics and a cache.

Tensors arrive as plain addresses, since handing Numba an array costs more than summarising a
small one.
"""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

Pointer: TypeAlias = Any
Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"nogil": True, "error_model": "numpy"}
_INTERNAL = {**_OPTIONS, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def compiled(function: Function) -> Function:
    """Compile a function that only other compiled code calls."""
    return cast(Function, numba.njit(**_INTERNAL)(function))


def vectorised(function: Function) -> Function:
    """Like `compiled`, but sums may be reordered. NaN and infinity keep their meaning."""
    return cast(Function, numba.njit(fastmath={"reassoc", "contract"}, **_INTERNAL)(function))


def entry_point(function: Callable[..., Any], signature: str) -> Callable[..., Any]:
    """Compile a function for Python to call, without Numba's dispatch on argument types."""
    dispatcher = _cached(lambda on: numba.njit(cache=on, **_OPTIONS), function)
    return cast(Callable[..., Any], dispatcher.compile(signature))


def c_callback(function: Callable[[int], None]) -> Any:
    """Compile a ``void (*)(void *)`` for a thread pool to call."""
    return _cached(lambda on: numba.cfunc("void(intp)", cache=on, error_model="numpy"), function)


def _cached(decorator: Callable[[bool], Any], function: Callable[..., Any]) -> Any:
    # Numba only notices edits to the function's own file; the name makes it notice the others.
    function.__qualname__ = f"{function.__name__}_{_source_digest()}"
    try:
        return decorator(True)(function)
    except (RuntimeError, OSError):  # No cache folder can be written.
        return decorator(False)(function)


@cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def _pointer(_: Any, address: Any, element: Any) -> Any:
    """``pointer(address, np.float32)``: view an address, or another pointer, as typed memory."""
    result = types.CPointer(element.instance_type)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        convert = builder.inttoptr if isinstance(address, types.Integer) else builder.bitcast
        return convert(arguments[0], context.get_value_type(result))

    return result(address, element), generate


def _address_of(_: Any, memory: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.ptrtoint(arguments[0], context.get_value_type(types.intp))

    return types.intp(memory), generate


def _on_stack(_: Any, length: Any, element: Any) -> Any:
    """``on_stack(64, np.float32)``: uninitialised memory that lives until the caller returns."""
    if not isinstance(length, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        item = context.get_data_type(element.instance_type)
        memory = cgutils.alloca_once(builder, item, size=length.literal_value)
        memory.align = 64
        return memory

    return types.CPointer(element.instance_type)(length, element), generate


def _take_ticket(_: Any, counter: Any) -> Any:
    """Add one to ``counter[0]`` atomically, and return what it held."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", arguments[0], ir.IntType(64)(1), "monotonic")

    return types.int64(counter), generate


def _run_team(_: Any, launcher: Any, worker: Any, job: Any, threads: Any) -> Any:
    """Call ``launcher(worker, job, threads, 0)``, the signature of ``GOMP_parallel``."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        word, half = ir.IntType(64), ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [word, word, half, half])
        function = builder.inttoptr(arguments[0], function_type.as_pointer())
        builder.call(function, [*arguments[1:3], builder.trunc(arguments[3], half), half(0)])

    return types.void(types.int64, types.int64, types.int64, types.int64), generate


pointer: Callable[[Any, type], Pointer] = intrinsic(_pointer)
address_of: Callable[[Pointer], int] = intrinsic(_address_of)
on_stack: Callable[[int, type], Pointer] = intrinsic(prefer_literal=True)(_on_stack)
take_ticket: Callable[[Pointer], int] = intrinsic(_take_ticket)
run_team: Callable[[int, int, int, int], None] = intrinsic(_run_team)
