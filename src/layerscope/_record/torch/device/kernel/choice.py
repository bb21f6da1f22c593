"""Decides whether a device's tensors are read by the kernel, or by PyTorch's operations.

The kernel is used only after it has passed `self_check` on that kind of device. The check has a
process of its own, since an illegal access would end the training's CUDA context.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path

import torch

from layerscope._frameworks.torch.device_streams import DeviceStream
from layerscope._record.torch.device.kernel.launcher import Launcher
from layerscope._store.filesystem.folder import make_private_folder, private_folder
from layerscope._util.atomic_write import atomic_write

if sys.platform != "win32":
    import fcntl

PASSED = "passed"
# The check's exit status if the device had no room for another process. That is not remembered.
NO_ROOM = 75
_PATIENCE_SECONDS, _POLL_SECONDS = 300, 0.2
_SHORTAGES = ("out of memory", "No space left", "quota exceeded")
_CHECK = f"{__package__}.self_check"

_lock = threading.Lock()
_launchers: dict[DeviceStream, Launcher | None] = {}
# By device: `PASSED`, why the kernel failed, or None where it was not tried.
_verdicts: dict[torch.device, str | None] = {}


def launcher_for(stream: DeviceStream) -> Launcher | None:
    """Return the launcher of a stream, or None if its device does without the kernel."""
    try:
        return _launchers[stream]
    except KeyError:
        pass
    with _lock:
        if stream.device not in _verdicts:
            _verdicts[stream.device] = _verdict(stream.device)
        has_passed = _verdicts[stream.device] == PASSED
        return _launchers.setdefault(stream, Launcher(stream) if has_passed else None)


def failure_on(device: torch.device) -> str | None:
    """Return why the kernel is not used on a device, if it was tried there and failed."""
    verdict = _verdicts.get(device)
    return None if verdict == PASSED else verdict


def give_up(device: torch.device, reason: str) -> None:
    """Use PyTorch's operations on a device for the rest of this process."""
    with _lock:
        _verdicts[device] = reason
        _launchers.clear()


def _verdict(device: torch.device) -> str | None:
    # Triton's interpreter runs the kernel on the host's memory, which only tests ask for.
    wanted = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
    if device.type != wanted or os.environ.get("LAYERSCOPE_TRITON") == "0":
        return None
    if (triton := find_spec("triton")) is None or triton.origin is None:
        return None
    if "tensorflow" in sys.modules and "triton" not in sys.modules:
        return "loading Triton after TensorFlow can crash the process, so import triton first"
    file = private_folder("kernel-checks") / _name_for(device, triton)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    with ExitStack() as stack:
        if not os.path.exists(file):
            stack.enter_context(_after_other_checks(deadline))
        with suppress(OSError):
            verdict = file.read_text()
            return verdict if verdict == PASSED else f"{verdict}; to check again, delete {file}"
        verdict, is_final = _run_check(device, deadline - time.monotonic())
        if is_final:
            with suppress(OSError), atomic_write(file) as temporary:
                Path(temporary).write_text(verdict)
    return verdict


@contextmanager
def _after_other_checks(deadline: float) -> Iterator[None]:
    """Wait for a check that another rank is running, or else have the others wait for this block.

    Those that have waited go on together, so a check that leaves no verdict forms no queue.
    """
    with ExitStack() as stack:
        with suppress(OSError):
            folder = make_private_folder("kernel-checks")
            if sys.platform != "win32":
                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                kind = fcntl.LOCK_EX
                while time.monotonic() < deadline:
                    with suppress(BlockingIOError):
                        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
                        break
                    kind = fcntl.LOCK_SH
                    time.sleep(_POLL_SECONDS)
        yield


def _name_for(device: torch.device, triton: ModuleSpec) -> str:
    """Return a name that changes with the kernel's code, PyTorch, Triton and the kind of device."""
    kind: object = device.type
    if device.type == "cuda":
        kind = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
    # Triton's first file holds its version, and reading that is far quicker than importing it.
    files = Path(str(triton.origin)), *sorted(Path(__file__).parent.glob("*.py"))
    # Triton needs a C compiler, which the user may install after a failure.
    has_compiler = any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
    facts = torch.__version__, kind, has_compiler, [file.read_bytes() for file in files]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _run_check(device: torch.device, seconds: float) -> tuple[str, bool]:
    """Return the check's verdict, and whether another try would give the same."""
    if getattr(sys, "frozen", False) or not sys.executable:
        return "this program has no Python to run its check with", False
    # Without -P, a file in the working folder could stand in for a module.
    command = [sys.executable, "-P", "-m", _CHECK, str(device)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    try:
        done = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"its check could not be run ({type(error).__name__})", False
    if done.returncode == 0 and PASSED in done.stdout.split():
        return PASSED, True
    last = done.stderr.strip().rpartition("\n")[2][:300]
    # A hang-up, an interrupt, a kill or a termination says nothing about the kernel.
    is_final = done.returncode not in (NO_ROOM, -1, -2, -9, -15)
    is_final &= not any(words in done.stderr for words in _SHORTAGES)
    return f"its check failed ({last or f'exit status {done.returncode}'})", is_final
