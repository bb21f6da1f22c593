"""What a framework has to supply so that its models can be compared.

A `TensorOps` module handles its tensors, and a `Runner` runs one model. The optional methods of
`Runner` make the comparison sharper where a framework allows them. Only PyTorch has them today.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import numpy as np

from layerscope._compare.models.formats import Grid, QuantisedWeight
from layerscope._files.source import Array
from layerscope._record import lifetime

# The positional and keyword arguments of a call.
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class ModelLayer(NamedTuple):
    """One layer of a compared model.

    Attributes:
        path: Its name, as in a recorded run. The model itself has the empty path.
        type: The name of its class.
        settings: Plain attributes, such as ``eps``, that its counterpart should share.
        training: Whether it runs in training mode.
        pools: Whether it sums over all positions, as batch normalisation does in training.
        fused: Whether this stands for the activation function built into the layer at ``path``.
    """

    path: str
    type: str
    settings: Mapping[str, Any] = MappingProxyType({})
    training: bool = False
    pools: bool = False
    fused: bool = False

    @property
    def name(self) -> str:
        """The path, extended for a fused activation so that it is unique."""
        return f"{self.path}/activation" if self.fused else self.path


class ModelWeight(NamedTuple):
    """One parameter or buffer of a compared model.

    Attributes:
        layers: The paths of the layers that hold it. A tied weight has several.
        own_name: Its name within the first of them, such as ``"bias"``.
        tensor: The framework's own tensor.
        trainable: Whether it is a parameter, frozen or not, rather than a buffer.
    """

    layers: tuple[str, ...]
    own_name: str
    tensor: Any
    trainable: bool

    @property
    def layer(self) -> str:
        """The path of the first layer that holds it."""
        return self.layers[0]


class TensorOps(Protocol):
    """The operations on one framework's tensors. A module of functions supplies them."""

    def leaves(self, value: Any) -> Iterable[tuple[str, Any]]:
        """List the tensors in nested containers, each with a suffix such as ``[0]``."""

    def replace(self, value: Any, new: Mapping[int, Any]) -> Any:
        """Swap tensors in nested containers. ``new`` is keyed by the old tensors' ``id``."""

    def dtype_name(self, tensor: Any) -> str:
        """Return NumPy's name for the tensor's dtype."""

    def read(self, tensor: Any) -> Array | None:
        """Return the values, perhaps as a view, or None if the tensor is being traced."""

    def make(self, array: Array) -> Any:
        """Return a tensor with a copy of the array's values."""

    def like(self, tensor: Any, model: Any) -> Any:
        """Convert to the dtype and device of another tensor, in a way that gradients pass."""

    def seed(self, tensor: Any, gradient: Array) -> Any:
        """Return a scalar whose gradient with respect to the tensor is this array."""

    def gradients(
        self, function: Callable[[list[Any]], Any], arrays: Sequence[Array]
    ) -> list[Array]:
        """Differentiate a function from tensors with these values to one number."""


class LayerListener(Protocol):
    """Is told of each call of a layer, and returns the arguments or results to go on with."""

    def enter(self, layer: ModelLayer, arguments: Arguments) -> Arguments: ...

    def leave(self, layer: ModelLayer, output: Any) -> Any: ...


class Runner(ABC):
    """Runs one model eagerly, reports its layers' calls, and leaves the model as it was.

    Attributes:
        model: The user's model.
        layers: Its layers by name. A layer that is not listed at first is added when it runs.
        weights: Its parameters and buffers by name.
        quantised: Its quantised weights, which are not among ``weights``.
        compute_dtypes: Formats that it has computed in without showing them, as under autocast.
        notes: What the user should know about how it was run.
    """

    tensors: TensorOps
    # Whether a kernel's first axis is that of its outputs, as in PyTorch.
    outputs_first = False
    # What the framework raises for an input of the wrong shape.
    shape_errors: tuple[type[Exception], ...]

    def __init__(self, model: Any) -> None:
        self.model = model
        self.layers = {"": ModelLayer("", type(model).__name__)}
        self.weights: dict[str, ModelWeight] = {}
        self.quantised: list[QuantisedWeight] = []
        self.compute_dtypes: set[str] = set()
        self.notes: list[str] = []

    @abstractmethod
    def run(self, arguments: Arguments, weights: Mapping[str, Any], listener: LayerListener) -> Any:
        """Call the model with these weights swapped in, and report each layer inside it."""

    def isolated(self) -> AbstractContextManager[object]:
        """Return the context for one `run` and its backward pass, which recorders do not see."""
        return lifetime.suspended()

    def own_arguments(self, arguments: Arguments) -> Arguments:
        """Return a copy of the inputs in this framework's tensors."""
        converted: Arguments = map_arrays(arguments, self.tensors.make)
        return converted

    def argument_names(self) -> list[str]:
        """Return the names of the model's positional arguments."""
        return parameter_names(self.model)

    def weight_values(self, name: str) -> Array:
        """Return a weight's values, which the caller must not change."""
        values = self.tensors.read(self.weights[name].tensor)
        assert values is not None
        return widened(values)

    def weight_dtype(self, name: str) -> str:
        """Return the name of a weight's dtype."""
        return self.tensors.dtype_name(self.weights[name].tensor)

    # The optional methods. Each default stands for "this framework cannot do that".

    def overwrite(self, tensor: Any, values: Array) -> bool:
        """Write into a tensor's own memory, and tell whether that was possible.

        Views, caches and residual sums then see the new values too. Otherwise the tensor is
        swapped for a new one, which only the next layer sees.
        """
        return False

    def is_constant(self, tensor: Any) -> bool:
        """Tell whether a tensor, such as a mask, is known to need no gradient."""
        return False

    def grid(self, tensor: Any) -> Grid | None:
        """Return the values that a tensor can hold, if it is quantised with a fixed scale."""
        return None

    def random_state(self) -> Any:
        """Return the random generator's state, from which the other model can draw its dropout."""
        return None

    def set_random_state(self, state: Any) -> None:  # noqa: B027
        """Go on from a state that `random_state` returned."""

    def rounding_every_step(self, dtype_name: str) -> AbstractContextManager[object]:
        """Return a context in which the result of every operation is rounded to this format."""
        return nullcontext()

    def summing_in_float32(self) -> AbstractContextManager[object]:
        """Return a context in which weights' gradients are added up in at least 32 bits."""
        return nullcontext()


def epsilon_setting(layer: Any) -> dict[str, float]:
    """Return a Keras or Flax layer's one setting that means the same in every framework."""
    epsilon = getattr(layer, "epsilon", None)
    return {"epsilon": epsilon} if isinstance(epsilon, float) else {}


def parameter_names(function: Any) -> list[str]:
    """Return the names of a function's parameters, or none if it has no signature."""
    try:
        return list(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return []


def is_float(dtype_name: str) -> bool:
    """Tell whether a dtype's name is that of a real floating-point format."""
    return dtype_name.startswith(("float", "bfloat"))


def widened(array: Array) -> Array:
    """Convert floats of under 32 bits to float32, in which NumPy can compute. This is exact."""
    return array.astype(np.float32) if is_float(array.dtype.name) and array.itemsize < 4 else array


def map_arrays(value: Any, function: Callable[[Array], Any]) -> Any:
    """Apply a function to each tensor in nested containers, of whatever framework, as an array."""
    if isinstance(value, Mapping):
        return {key: map_arrays(item, function) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [map_arrays(item, function) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.itemsize < 4 else value
    return function(widened(np.asarray(value))) if hasattr(value, "__array__") else value
