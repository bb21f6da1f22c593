"""Compiles half of the kernel in a second process, which shortens the first run's wait.

The machine code comes back through Numba's cache. If that fails, it is compiled here after all.
"""

import importlib
import os
import subprocess
import sys
from contextlib import suppress
from types import ModuleType

_FIRST_HALF, _SECOND_HALF = (f"{__package__}.{name}" for name in ("entries", "filling"))
_PATIENCE_SECONDS = 60

_started: list[subprocess.Popen[bytes]] = []


def notice_compilation(module: str) -> None:
    """Start the second process, once, when a function of the first half is not in the cache."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # The executable of a frozen program is that program.
    if module != _FIRST_HALF or _started or cores == 1 or getattr(sys, "frozen", False):
        return
    command = [
        sys.executable,
        "-c",
        f"import sys; sys.path[:] = sys.argv[1:]; import {_SECOND_HALF}",
    ]
    nowhere = subprocess.DEVNULL
    with suppress(OSError):
        _started.append(
            subprocess.Popen(
                [*command, *map(str, sys.path)], stdin=nowhere, stdout=nowhere, stderr=nowhere
            )
        )


def second_half() -> ModuleType:
    """Return the module `filling`, after waiting for the process that compiles it."""
    for process in _started if _SECOND_HALF not in sys.modules else ():
        with suppress(subprocess.TimeoutExpired):
            process.wait(_PATIENCE_SECONDS)
    return importlib.import_module(_SECOND_HALF)
