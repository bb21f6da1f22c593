"""The JAX and PyTorch backends of the Keras recorder, and the choice of backend.

Each backend imports its framework only when it is created. TensorFlow's is in `tf_backend`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from layerscope._errors import UnsupportedError
from layerscope._frameworks.keras import internals
from layerscope._frameworks.private_names import Feature
from layerscope._record.keras.context import KerasBackend, KerasContext
from layerscope._record.keras.step_handler import KerasStepHandler
from layerscope._record.metrics import numeric_array
from layerscope._record.receiver import Channel
from layerscope._record.session import Session
from layerscope._record.wiring.nodes import Node


class _JaxBackend(KerasBackend):
    """Keras on JAX, where a step is a pure function of the variables' values."""

    stateless = True

    def __init__(self) -> None:
        import jax

        from layerscope._record.jax import exporting

        self._array, self._exporting = jax.Array, exporting
        self._clear_caches: Callable[[], None] = jax.clear_caches

    def needs(self) -> list[Feature]:
        from layerscope._record.jax import features

        features.rehearse()
        return [features.PROGRAMS]

    def open_channel(self, session: Session, handler: KerasStepHandler) -> Channel:
        from layerscope._record.jax.channel import JaxChannel

        self._channel = JaxChannel(handler, marks_openings=True)
        return self._channel

    def attach(self, context: KerasContext) -> None:
        context.undo.callback(self._exporting.exclude_from_exports(context.session))
        context.undo.callback(self._channel.attach())
        self.trace_again(context, "watch")

    def on_new_plan(self) -> None:
        self._channel.end_quiet()

    def opens_step(self) -> None:
        self._channel.opens_step()

    def completes_step(self) -> None:
        self._channel.completes_step()

    def ends_step(self, always: bool) -> None:
        self._channel.ends_step()

    def trace_again(self, context: KerasContext, event: str | None) -> None:
        if context.given:  # Otherwise `fit` trains, and `FitProbe` rebuilds its function.
            self._clear_caches()

    def must_not_record(self) -> bool:
        return self._exporting.is_exporting()

    def can_read(self, tensor: Any) -> bool:
        return isinstance(tensor, self._array | np.ndarray)

    def node_of(self, tensor: Any, known: Sequence[tuple[Any, Node]]) -> Node | None:
        from layerscope._record.jax import features, operations
        from layerscope._record.jax.internals import staged

        if not features.DATAFLOW.works or (end := staged(tensor)) is None:
            return None
        return operations.Converter({id(staged(each)): node for each, node in known}).node_of(end)


class _TorchBackend(KerasBackend):
    """Keras on PyTorch, where a step runs eagerly."""

    def __init__(self) -> None:
        import torch

        self._torch: Any = torch

    def open_channel(self, session: Session, handler: KerasStepHandler) -> Channel:
        from layerscope._record.keras.torch_channel import TorchChannel

        return TorchChannel(session, handler)

    def is_training(self, keywords: Mapping[str, Any]) -> bool:
        """Require ``training=True`` as well as gradients, since those are enabled by default."""
        return bool(self._torch.is_grad_enabled()) and super().is_training(keywords)

    def must_not_record(self) -> bool:
        return bool(self._torch.compiler.is_compiling() or self._torch.jit.is_tracing())

    def runs_in_caller(self) -> bool:
        return True

    def can_sample(self, tensor: Any) -> bool:
        is_dense = self._torch.is_tensor(tensor) and tensor.layout is self._torch.strided
        return is_dense or isinstance(tensor, np.ndarray)

    def dense(self, gradient: Any) -> Any:
        return gradient.to_dense()

    def run_aside(self, function: Callable[..., Any]) -> Callable[..., Any]:
        from layerscope._frameworks.torch.rng_autocast import random_state_kept

        def run(*args: Any) -> Any:
            with random_state_kept(), self._torch.no_grad():
                return function(*args)

        return run

    def to_array(self, tensor: Any) -> NDArray[Any]:
        from layerscope._frameworks.torch.arrays import to_array

        tensor = tensor.value if isinstance(tensor, internals.Variable) else tensor
        return to_array(tensor) if self._torch.is_tensor(tensor) else numeric_array(tensor)

    def threads(self) -> int:
        return int(self._torch.get_num_threads())


def current_backend() -> KerasBackend:
    """Return a new `KerasBackend` for the backend that Keras is using."""
    name = keras.backend.backend()
    if name == "tensorflow":
        from layerscope._record.keras.tf_backend import TensorFlowBackend

        return TensorFlowBackend()
    if name == "jax":
        return _JaxBackend()
    if name == "torch":
        return _TorchBackend()
    raise UnsupportedError(
        f"Keras's {name!r} backend cannot be watched. Set KERAS_BACKEND to one of "
        "tensorflow, jax, torch."
    )
