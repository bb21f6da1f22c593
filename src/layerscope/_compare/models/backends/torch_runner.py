"""Runs a PyTorch model for a comparison, on copies of its weights and inputs."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from layerscope._compare.models.backends import torch_tensors
from layerscope._compare.models.backends.torch_formats import quantised_weights
from layerscope._compare.models.formats import Grid
from layerscope._compare.models.runner import (
    Arguments,
    LayerListener,
    ModelLayer,
    ModelWeight,
    Runner,
    parameter_names,
    widened,
)
from layerscope._errors import UnsupportedError, UsageError
from layerscope._files.source import Array
from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.memory import is_dense
from layerscope._frameworks.torch.quantised import quantised
from layerscope._frameworks.torch.restoring import stored_index
from layerscope._frameworks.torch.rng_autocast import RandomState, accelerators_of, autocast_state
from layerscope._frameworks.torch.structure import Layer, Structure
from layerscope._frameworks.torch.trees import map_leaves, tensors_in
from layerscope._record.torch.trial_runs import restored

# How far into an input's attributes to look for tensors.
_DEEPEST = 8

_DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)
# The kernels that, on the CPU, add up a weight's gradient in the weight's own dtype.
_BATCH_SUMS = (
    *("native_layer_norm_backward", "native_batch_norm_backward", "native_group_norm_backward"),
    *("convolution_backward", "embedding_dense_backward"),
)


class TorchRunner(Runner):
    """Runs an ``nn.Module`` in the mode that it is in, or with ``evaluate`` for inference.

    With ``backward``, parameters require gradients in every pass. Some modules, such as
    ``nn.TransformerEncoder``, would otherwise run other code forward than they do backward.
    """

    tensors = torch_tensors
    outputs_first = True
    shape_errors = (RuntimeError, ValueError, AssertionError)

    def __init__(self, model: nn.Module, side: str, evaluate: bool, backward: bool) -> None:
        held = (*model.parameters(), *model.buffers())
        if any(nn.parameter.is_lazy(tensor) or tensor.is_meta for tensor in held):
            raise UsageError(f"Some of the {side}'s weights have no values. Run or load it first.")
        structure = Structure({"": model})
        super().__init__(structure.roots[0])
        self._evaluate, self._backward = evaluate, backward
        self._devices = accelerators_of(held)
        self._modules = {layer.path: layer.module for layer in structure.layers.values()}
        self.layers = {
            layer.path: _describe(layer, evaluate) for layer in structure.layers.values()
        }
        for slot in (*structure.parameters.values(), *structure.buffers.values()):
            if slot.tensor is None or quantised(slot.tensor, slot.layers[0].module):
                continue
            if torch_tensors.is_plain(slot.tensor):
                name, paths = slot.names[0], tuple({layer.path: 0 for layer in slot.layers})
                trainable = isinstance(slot.tensor, nn.Parameter)
                own_name = name.removeprefix(f"{paths[0]}.")
                self.weights[name] = ModelWeight(paths, own_name, slot.tensor, trainable)
        for path, module in self._modules.items():
            self.quantised += quantised_weights(path, module)
        kinds = {layer.type for layer in structure.layers.values() if layer.module.training}
        if evaluate and any("Dropout" in kind or "BatchNorm" in kind for kind in kinds):
            self.notes.append(f"the {side} ran in evaluation mode")
        if any(hasattr(module, "_orig_mod") for module in model.modules()):
            self.notes.append("compiled modules ran uncompiled")
        # During a pass: the tables that hold each of the user's tensors, by the tensor's `id`, and
        # the callbacks that undo `overwrite`.
        self._holders: dict[int, list[tuple[Any, str]]] = {}
        self._undo = ExitStack()

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Give the model copies of all its tensors for one pass, and then undo every change."""
        with restored(self.model, values=False), torch.enable_grad(), self._undo:
            originals, self._holders = {}, defaultdict(list)
            for module in self.model.modules():
                tables: list[Any] = [
                    internals.own_parameters(module),
                    internals.own_buffers(module),
                ]
                if not isinstance(module, torch.jit.ScriptModule):
                    tables.append(vars(module))
                for table in tables:
                    for key, tensor in table.items():
                        # A copy of quantised codes would lose their scales.
                        if isinstance(tensor, Tensor) and not quantised(tensor):
                            originals[id(tensor)] = tensor
                            self._holders[id(tensor)].append((table, key))
            for tensor in originals.values():
                self._swap(tensor, tensor.detach().clone())
            if self._evaluate:
                self.model.eval()
            yield

    def own_arguments(self, arguments: Arguments) -> Arguments:
        """Return a deep copy of the inputs, on the model's device and in its dtype."""
        held = (*(weight.tensor for weight in self.weights.values()), *self.model.parameters())
        floats = (tensor for tensor in held if tensor.is_floating_point())
        like = next((weight for weight in floats if weight.itemsize > 1), None)
        converted: Arguments = map_leaves(arguments, _as_tensor)
        copies: dict[int, Any] = {}
        for tensor in _held_tensors(converted, set(), 0):
            own = tensor.detach().clone()
            if like is not None and own.is_floating_point():
                own = _cast(own, like.dtype)
            copies[id(tensor)] = own if like is None else own.to(like.device)
        try:
            return copy.deepcopy(converted, copies)
        except (TypeError, RuntimeError) as error:
            raise UnsupportedError(
                f"Each run needs its own copy of the inputs, and they cannot be copied ({error}). "
                "Pass tensors, or containers of them."
            ) from error

    def run(self, arguments: Arguments, weights: Mapping[str, Any], listener: LayerListener) -> Any:
        for name, tensor in weights.items():
            self._swap(self.weights[name].tensor, tensor)
        hooks = _LayerHooks(listener, self.compute_dtypes)
        hooks.note_autocast()
        with ExitStack() as stack:
            for path, module in self._modules.items():
                if path and not isinstance(module, torch.jit.ScriptModule):
                    enter = partial(hooks.enter, self.layers[path])
                    leave = partial(hooks.leave, self.layers[path])
                    stack.enter_context(
                        module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
                    )
                    stack.enter_context(module.register_forward_hook(leave))
            if any(layer.training for layer in self.layers.values()):
                stack.enter_context(SameDropout())
            return self.model(*arguments[0], **arguments[1])

    def overwrite(self, tensor: Tensor, values: Array) -> bool:
        if tensor.is_inference() or tensor.is_quantized:
            return False
        with internals.unseen_by_modes():
            # Writing through `data` leaves autograd's version counter alone.
            once = stored_index(tensor)
            memory, new = tensor.data[once], torch_tensors.make(values)[once].to(tensor)
            if not memory.equal(new):
                # The memory may belong to something that outlives the pass.
                self._undo.callback(memory.copy_, memory.clone())
                memory.copy_(new)
        return True

    def is_constant(self, tensor: Tensor) -> bool:
        return not tensor.requires_grad

    def argument_names(self) -> list[str]:
        return parameter_names(self.model.forward)

    def grid(self, tensor: Tensor) -> Grid | None:
        if not tensor.is_quantized:
            return None
        codes, step, zero = torch.iinfo(tensor.dtype), tensor.q_scale(), tensor.q_zero_point()
        return Grid(step, (codes.min - zero) * step, (codes.max - zero) * step)

    def random_state(self) -> dict[str, Array]:
        return RandomState.now(True, self._devices).arrays(self._devices)

    def set_random_state(self, state: dict[str, Array]) -> None:
        RandomState.from_arrays(state, self._devices).restore()

    def rounding_every_step(self, dtype_name: str) -> AbstractContextManager[object]:
        return EveryStepRounded(getattr(torch, dtype_name))

    def summing_in_float32(self) -> AbstractContextManager[object]:
        return WideSums()  # type: ignore[no-untyped-call]

    def _swap(self, original: Tensor, new: Tensor) -> None:
        """Put a tensor wherever the model holds the original, as a parameter if that is one."""
        if isinstance(original, nn.Parameter) and not new.requires_grad:
            new = nn.Parameter(new, self._backward and is_dense(new) and new.is_floating_point())
        for table, key in self._holders[id(original)]:
            table[key] = new


class _LayerHooks:
    """The forward hooks of one pass, which report each call to the listener.

    The listener may swap a layer's argument for a copy. If the layer changes that in place, the
    change is passed on to the original, which the caller may still use.
    """

    def __init__(self, listener: LayerListener, compute_dtypes: set[str]) -> None:
        self._listener, self._compute_dtypes = listener, compute_dtypes
        # By the layer's path: each swapped argument, its copy, and the copy's version.
        self._swapped: dict[str, list[tuple[Tensor, Tensor, int]]] = {}

    def note_autocast(self) -> None:
        self._compute_dtypes.update(n.removeprefix("torch.") for n in autocast_state().values())

    def enter(self, layer: ModelLayer, _: nn.Module, args: Any, kwargs: Any) -> Arguments:
        self.note_autocast()
        arguments = self._listener.enter(layer, (args, kwargs))
        self._swapped[layer.path] = [
            (old, new, internals.version(new)) for old, new in _swaps((args, kwargs), arguments)
        ]
        return arguments

    def leave(self, layer: ModelLayer, _: nn.Module, args: Any, output: Any) -> Any:
        result = self._listener.leave(layer, output)
        successors = {id(old): new for old, new in _swaps(output, result)}
        for original, given, version in self._swapped.pop(layer.path, ()):
            if internals.version(given) != version and original.grad_fn is not None:
                original.copy_(successors.get(id(given), given))
        return result


def _swaps(before: Any, after: Any) -> list[tuple[Tensor, Tensor]]:
    pairs = zip(tensors_in(before), tensors_in(after), strict=True)
    return [(old, new) for old, new in pairs if old is not new]


def _describe(layer: Layer, evaluate: bool) -> ModelLayer:
    module = layer.module
    # A parent's text attributes are mostly labels, such as the path that it was loaded from.
    kinds = (int, float, str) if layer.leaf else (int, float)
    settings = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, kinds) and not name.startswith("_") and name != "training"
        # Of these, only the epsilon means the same in another framework.
        if not evaluate or name in ("eps", "epsilon")
    }
    training = module.training and not evaluate
    pools = isinstance(module, nn.GroupNorm) or (training and hasattr(module, "running_var"))
    return ModelLayer(layer.path, layer.type, settings, training, pools)


def _as_tensor(value: Any) -> Any:
    """Convert an array of NumPy's or another framework's, and leave anything else."""
    if isinstance(value, Tensor | np.generic) or not hasattr(value, "__array__"):
        return value
    array = widened(np.array(value))
    # Other frameworks' indices have 32 bits, which many of PyTorch's functions refuse.
    array = array.astype(np.int64) if array.dtype == np.int32 else array
    return torch.from_numpy(array) if array.dtype.kind in "biufc" else value


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert floats, but keep a mask's lowest finite value finite."""
    lowest = torch.finfo(dtype).min
    if lowest > torch.finfo(tensor.dtype).min and is_dense(tensor):
        tensor = torch.where(tensor.isfinite(), tensor.clamp(min=lowest), tensor)
    return tensor.to(dtype)


def _held_tensors(value: Any, seen: set[int], depth: int) -> Iterator[Tensor]:
    """Yield the tensors in containers and in objects' attributes, as in a cache of keys."""
    if id(value) in seen or depth > _DEEPEST or isinstance(value, type):
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        yield value
        return
    items = list(getattr(value, "__dict__", {}).values())
    if isinstance(value, Mapping | tuple | list):
        items += value.values() if isinstance(value, Mapping) else value
    for item in items:
        yield from _held_tensors(item, seen, depth + 1)


class EveryStepRounded(internals.DispatchMode):
    """Rounds the result of each operation, as running in a narrower format would."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._dtype = dtype

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.is_view or internals.changes_arguments(func):
            return result
        return tuple(map(self._round, result)) if type(result) is tuple else self._round(result)

    def _round(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_floating_point() and is_dense(value):
            return value.to(self._dtype).to(value.dtype)
        return value


class WideSums(internals.DispatchMode):
    """Runs in fp32 those of PyTorch's kernels that add up a weight's gradient over the batch."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ in _BATCH_SUMS:
            # Autograd rounds the results to the narrow format again.
            args = [a.float() if _is_narrow(a) else a for a in args]
        return func(*args, **(kwargs or {}))


def _is_narrow(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.itemsize < 4


class SameDropout(TorchFunctionMode):
    """Draws dropout masks in one way, whatever the tensor's device, dtype and layout."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _DROPOUTS or not kwargs.get("training") or not is_dense(args[0]):
            return func(*args, **kwargs)
        (tensor,) = args
        ones = torch.ones(tensor.shape, dtype=torch.float32, device="cpu")
        mask = func(ones, **kwargs).to(tensor.device)
        dropped = (tensor * mask).to(tensor.dtype)
        return tensor.copy_(dropped) if kwargs.get("inplace") else dropped
