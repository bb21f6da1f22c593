"""The threads on which the kernel reads large tensors."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import NamedTuple


class Team(NamedTuple):
    """``launcher`` is the address of a C function with the signature of ``GOMP_parallel``."""

    launcher: int
    # The element count from which sharing the work beats doing it alone.
    worthwhile_from: int


def team_of(library: str | None) -> Team:
    """Return the OpenMP pool that a loaded library uses, or else a pool of our own.

    A framework's own threads are awake between its operations and hold the tensor in their
    caches, whereas other threads would have to compete with them for the cores.
    """
    if library is not None and (launcher := getattr(ctypes.CDLL(library), "GOMP_parallel", None)):
        return Team(_address(launcher), 1 << 16)
    return Team(_address(_launch_on_own_pool), 1 << 22)


def _address(function: "ctypes._CFuncPtr") -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


_Worker = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@cache
def _own_pool(process: int) -> ThreadPoolExecutor:
    """One pool a process, since a forked child inherits no threads."""
    return ThreadPoolExecutor(thread_name_prefix="layerscope-kernel")


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
def _launch_on_own_pool(worker: int, job: int, threads: int, flags: int) -> None:
    work, helpers = _Worker(worker), []
    try:
        for _ in range(threads - 1):
            helpers.append(_own_pool(os.getpid()).submit(work, job))
    except RuntimeError:
        pass  # The interpreter is exiting; this thread takes every seat.
    finally:
        work(job)
        wait(helpers)
