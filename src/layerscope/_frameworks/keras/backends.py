"""What differs between the backends of Keras. Each loads only its own framework."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from numpy.typing import NDArray

from layerscope._errors import UnsupportedError
from layerscope._frameworks.keras import internals
from layerscope._record.metrics import numeric_array
from layerscope._record.receiver import Channel, Receiver

if TYPE_CHECKING:
    from layerscope._frameworks.keras.scene import Scene


class Backend:
    # Whether `train_step` is handed the variables' values, and returns the new ones.
    stateless = False

    def open_channel(self, receiver: Receiver) -> Channel:
        raise NotImplementedError

    def attach(self, scene: "Scene") -> None:
        """Add what the backend's hand-written loops need."""

    def is_training(self, keywords: Mapping[str, Any]) -> bool:
        """Tell whether a model's call in a hand-written loop is one that it learns from."""
        return keywords.get("training") is True

    def stands_aside(self) -> bool:
        """Tell whether what is running now has to be left alone."""
        return False

    def can_read(self, tensor: Any) -> bool:
        return True

    def value_of(self, variable: Any) -> Any:
        """Return its value at this point of a step, or None if that cannot be known."""
        scoped = internals.scoped_value(variable)
        return internals.stored_value(variable) if scoped is None and not self.stateless else scoped

    def to_array(self, tensor: Any) -> NDArray[Any]:
        return numeric_array(tensor)

    def threads(self) -> int:
        return 1

    def expect_steps(self, steps: int) -> None:
        """Say, before tracing, how many batches one call of the train function takes."""

    def opens_step(self) -> None:
        """Let a graph that cannot ask the host count the steps along with it."""

    def completes_step(self) -> None:
        """As `opens_step`."""


class _TensorFlow(Backend):
    def __init__(self) -> None:
        from layerscope._frameworks.tensorflow import channel, internals

        self._is_taped = internals.is_taped
        self._is_first_replica = channel.is_first_replica

    def open_channel(self, receiver: Receiver) -> Channel:
        from layerscope._frameworks.tensorflow.channel import TensorFlowChannel

        self._channel = TensorFlowChannel(receiver)
        return self._channel

    def attach(self, scene: "Scene") -> None:
        from layerscope._frameworks.tensorflow import loops

        loops.attach(scene)

    def is_training(self, keywords: Mapping[str, Any]) -> bool:
        return self._is_taped()

    def stands_aside(self) -> bool:
        return not self._is_first_replica()

    def expect_steps(self, steps: int) -> None:
        self._channel.expect_steps(steps)

    def opens_step(self) -> None:
        self._channel.opens_step()

    def completes_step(self) -> None:
        self._channel.completes_step()


class _Jax(Backend):
    stateless = True

    def __init__(self) -> None:
        import jax

        self._array = jax.Array

    def open_channel(self, receiver: Receiver) -> Channel:
        from layerscope._frameworks.jax.channel import JaxChannel

        return JaxChannel(receiver)

    def can_read(self, tensor: Any) -> bool:
        return isinstance(tensor, self._array | np.ndarray)


class _Torch(Backend):
    def __init__(self) -> None:
        import torch

        self._torch = torch

    def open_channel(self, receiver: Receiver) -> Channel:
        from layerscope._frameworks.keras.torch_channel import TorchChannel

        return TorchChannel(receiver)

    def is_training(self, keywords: Mapping[str, Any]) -> bool:
        """Gradients are on by default, so they alone do not tell."""
        return self._torch.is_grad_enabled() and super().is_training(keywords)

    def stands_aside(self) -> bool:
        return self._torch.compiler.is_compiling()

    def to_array(self, tensor: Any) -> NDArray[Any]:
        from layerscope._frameworks.torch.arrays import to_array

        return to_array(tensor) if self._torch.is_tensor(tensor) else numeric_array(tensor)

    def threads(self) -> int:
        return self._torch.get_num_threads()


def current_backend() -> Backend:
    name = keras.backend.backend()
    known = {"tensorflow": _TensorFlow, "jax": _Jax, "torch": _Torch}
    if name not in known:
        raise UnsupportedError(
            f"Keras's {name!r} backend cannot be watched. Set KERAS_BACKEND to one of "
            f"{', '.join(known)}."
        )
    return known[name]()
