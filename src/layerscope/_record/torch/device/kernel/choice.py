"""Decides whether a device's tensors are read by the kernel, or by PyTorch's operations.

The kernel is used only after it has passed `self_check` on that kind of device. The check has a
process of its own, since an illegal access would end the training's CUDA context.
"""

import hashlib
import os
import subprocess
import sys
import threading
from contextlib import suppress
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path

import torch

from layerscope._frameworks.torch.device_streams import DeviceStream
from layerscope._record.torch.device.kernel.launcher import Launcher
from layerscope._store.filesystem.folder import make_private_folder, private_folder
from layerscope._util.atomic_write import atomic_write

PASSED = "passed"
# The check's exit status if the device had no room for another process. That is not remembered.
NO_ROOM = 75
_PATIENCE_SECONDS = 300
_CHECK = f"{__package__}.self_check"

_lock = threading.Lock()
_launchers: dict[DeviceStream, Launcher | None] = {}
# By device: `PASSED`, why the kernel failed, or None where it was not tried.
_verdicts: dict[torch.device, str | None] = {}


def launcher_for(stream: DeviceStream) -> Launcher | None:
    """Return the launcher of a stream, or None if its device does without the kernel."""
    if stream not in _launchers:
        with _lock:
            if stream.device not in _verdicts:
                _verdicts[stream.device] = _verdict(stream.device)
            _launchers[stream] = Launcher(stream) if _verdicts[stream.device] == PASSED else None
    return _launchers[stream]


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
    with suppress(OSError):
        verdict = file.read_text()
        return verdict if verdict == PASSED else f"{verdict}; to check again, delete {file}"
    verdict, is_final = _run_check(device)
    if is_final:
        with suppress(OSError):
            make_private_folder("kernel-checks")
            with atomic_write(file) as temporary:
                Path(temporary).write_text(verdict)
    return verdict


def _name_for(device: torch.device, triton: ModuleSpec) -> str:
    """Return a name that changes with the kernel's code, PyTorch, Triton and the kind of device."""
    kind: object = device.type
    if device.type == "cuda":
        kind = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
    # Triton's first file holds its version, and reading that is far quicker than importing it.
    files = Path(str(triton.origin)), *sorted(Path(__file__).parent.glob("*.py"))
    facts = torch.__version__, kind, [file.read_bytes() for file in files]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _run_check(device: torch.device) -> tuple[str, bool]:
    """Return the check's verdict, and whether another try would give the same."""
    command = [sys.executable, "-m", _CHECK, str(device)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))}
    try:
        done = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PATIENCE_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"its check could not be run ({type(error).__name__})", False
    if done.returncode == 0 and PASSED in done.stdout.split():
        return PASSED, True
    last = done.stderr.strip().rpartition("\n")[2][:300]
    # An interrupt, a termination or a kill says nothing about the kernel.
    is_final = done.returncode not in (NO_ROOM, -2, -9, -15)
    return f"its check failed ({last or f'exit status {done.returncode}'})", is_final
