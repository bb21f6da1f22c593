"""Saves and restores the random generators and the autocast settings.

Besides its arguments and weights, these are what a forward pass depends on, so a replay or a
comparison needs them to repeat a pass exactly.
"""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.arrays import to_array


def accelerators_of(tensors: Iterable[Tensor | None]) -> list[torch.device]:
    """Return the accelerators that some tensors are on, in the order of their first use."""
    devices = dict.fromkeys(tensor.device for tensor in tensors if tensor is not None)
    return [device for device in devices if device.type not in ("cpu", "meta")]


class RandomState(NamedTuple):
    """The state of PyTorch's global random generators, and optionally of Python's and NumPy's.

    Each accelerator has a generator of its own, and a model need not be on the current one.
    """

    cpu: Tensor
    accelerators: Mapping[torch.device, Tensor]
    python: tuple[Any, ...] | None = None
    numpy: Any = None

    @classmethod
    def now(
        cls, only_torch: bool = False, devices: Sequence[torch.device] | None = None
    ) -> "RandomState":
        """Return the current state, of these accelerators or else of all that may be in use.

        ``only_torch`` skips Python's and NumPy's, which are slow to copy.
        """
        cpu = torch.default_generator.get_state()
        states = {
            device: torch.get_device_module(device).get_rng_state(device)
            for device in (_started_accelerators() if devices is None else devices)
        }
        if only_torch:
            return cls(cpu, states)
        return cls(cpu, states, random.getstate(), np.random.get_state(legacy=False))

    @classmethod
    def from_arrays(
        cls, arrays: Mapping[str, NDArray[Any]], devices: Sequence[torch.device]
    ) -> "RandomState":
        """Rebuild a state from the result of `arrays`, for a model that is now on ``devices``.

        What this process cannot use is left out.
        """
        names = _names_for(devices).items()
        states = {
            device: torch.from_numpy(arrays[name]) for device, name in names if name in arrays
        }
        state = cls(torch.from_numpy(arrays["cpu"]), states)
        if "python" in arrays:
            version = random.Random.VERSION
            state = state._replace(python=(version, tuple(arrays["python"].tolist()), None))
        if "numpy" in arrays and cls.now().numpy["bit_generator"] == "MT19937":
            *key, position, has_gauss, gauss = arrays["numpy"].tolist()
            words = np.array(key, np.uint32)
            state = state._replace(numpy=("MT19937", words, int(position), int(has_gauss), gauss))
        return state

    def arrays(self, devices: Sequence[torch.device]) -> dict[str, NDArray[Any]]:
        """Return the state for a model on ``devices`` as named arrays, which need no pickle."""
        arrays = {"cpu": to_array(self.cpu)}
        for device, name in _names_for(devices).items():
            if device in self.accelerators:
                arrays[name] = to_array(self.accelerators[device])
        if self.python is not None:
            arrays["python"] = np.array(self.python[1], np.uint32)
        if self.numpy is not None and self.numpy["bit_generator"] == "MT19937":
            inner = self.numpy["state"]
            rest = inner["pos"], self.numpy["has_gauss"], self.numpy["gauss"]
            arrays["numpy"] = np.concatenate([inner["key"], rest], dtype=np.float64)
        return arrays

    def has_moved_outside_torch(self) -> bool:
        """Return whether Python's or NumPy's generator has been used since this state was taken."""
        with internals.unseen_by_modes():
            then, now = self.arrays(()), self.now(devices=()).arrays(())
        return any(not np.array_equal(then[k], now[k]) for k in then.keys() & {"python", "numpy"})

    def restore(self) -> None:
        """Set the global generators to this state."""
        torch.set_rng_state(self.cpu)
        for device, state in self.accelerators.items():
            torch.get_device_module(device).set_rng_state(state, device)
        if self.python is not None:
            random.setstate(self.python)
        if self.numpy is not None:
            np.random.set_state(self.numpy)


def _started_accelerators() -> list[torch.device]:
    """Return every device of the kinds that PyTorch has started.

    A generator's state is on the host, so reading it makes no context on an unused GPU.
    """
    return [
        torch.device(kind, index)
        for kind, module in (("cuda", torch.cuda), ("xpu", torch.xpu))
        if module.is_initialized()
        for index in range(module.device_count())
    ] + [torch.device("mps", 0)] * torch.backends.mps.is_available()


def _names_for(devices: Sequence[torch.device]) -> dict[torch.device, str]:
    """Name a model's accelerators by their order, so that it can be replayed on others.

    A model with no tensor on any is taken to use the current GPU.
    """
    if not devices and torch.cuda.is_initialized():
        devices = [torch.device("cuda", torch.cuda.current_device())]
    return {d: f"{d.type}/{place}" if place else d.type for place, d in enumerate(devices)}


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Put PyTorch's generators back after the block, on the CPU and on every accelerator."""
    state = RandomState.now(only_torch=True)
    try:
        yield
    finally:
        state.restore()


def autocast_state() -> dict[str, str]:
    """Return the autocast dtype of each device type on which autocast is enabled."""
    return {
        device: str(torch.get_autocast_dtype(device))
        for device in ("cpu", "cuda", "xpu", "mps")
        if torch.is_autocast_enabled(device)
    }


@contextmanager
def autocast_as(state: Mapping[str, str], device: str) -> Iterator[None]:
    """Apply a saved `autocast_state` on this device type, even if it was saved on another."""
    name = state.get(device) or next(iter(state.values()), None)
    dtype = torch.float16 if name == str(torch.float16) else torch.bfloat16
    with torch.autocast(device, dtype, enabled=name is not None, cache_enabled=False):
        yield
