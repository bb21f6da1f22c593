"""Presents tensors that are already in memory, of any framework, as a `TensorSource`."""

import sys
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from layerscope._errors import UnsupportedError, UsageError
from layerscope._files.checks import check_fits
from layerscope._files.leaves import Skipped, Unread, is_tensor, leaves
from layerscope._files.pytorch.in_memory import Decoded, as_saved
from layerscope._files.source import (
    Array,
    TensorInfo,
    TensorSource,
    dtype_named,
    info_of,
    is_numeric,
    is_text,
)
from layerscope._frameworks.identify import is_a


class InMemorySource(TensorSource):
    """The tensors in nested mappings, lists, models and objects, named by keys joined with dots.

    A tensor on a device is copied to the host only when it is read. With ``numbers``, Python's own
    numbers and lists of them count as tensors.
    """

    def __init__(self, tree: Any, description: str, *, numbers: bool) -> None:
        self._values: dict[str, Any] = {}
        self._numbers: dict[str, Array] = {}
        infos, aliases, skipped, unread, places = {}, {}, {}, {}, {}
        owners: dict[Hashable, str] = {}
        for name, value, place in leaves(tree, description, numbers=numbers):
            value = _as_numpy(value) if is_tensor(value) and not _is_torch(value) else value
            info = _torch_info(value) if _is_torch(value) else _array_info(value)
            if isinstance(info, Skipped):
                skipped[name] = info.what
                if info.numbers is not None:
                    self._numbers[name] = info.numbers
            elif isinstance(info, Unread):
                unread[name] = info.reason
            elif name in infos:
                raise UsageError(f"Two tensors in {description} are named {name!r}. Rename one.")
            else:
                check_fits(info.nbytes, name, description)
                self._values[name], infos[name], places[name] = value, info, place
                if info.size and (owner := owners.setdefault(_memory_key(value), name)) != name:
                    aliases[name] = owner
        super().__init__(description, infos, aliases, skipped, unread)
        self._tree_order = sorted(places, key=places.__getitem__)

    def in_parts(self) -> "InMemorySource | None":
        """Return the same with the parts of each tensor that only its library decodes, if any."""
        wrappers = {n: v.tensor for n, v in self._values.items() if isinstance(v, Decoded)}
        split = {n: parts for n, one in wrappers.items() if (parts := as_saved(one)) is not one}
        if not split:
            return None
        whole = {n: v for n, v in self._values.items() if n.rpartition(".")[0] not in split}
        skipped = {n: Skipped(what, self._numbers.get(n)) for n, what in self.skipped.items()}
        unread = {name: Unread(reason) for name, reason in self.unread.items()}
        return InMemorySource(whole | split | skipped | unread, self.description, numbers=False)

    def _read(self, name: str) -> Array:
        if isinstance(value := self._values[name], Decoded):
            return value.read()
        return _torch_array(value, self.info(name)) if _is_torch(value) else value


def source_of_value(value: Any) -> TensorSource:
    """Return the tensors of a model, of nested mappings and objects, or a single tensor."""
    if isinstance(value, Mapping | list | tuple):
        return InMemorySource(value, "the mapping", numbers=True)
    if is_tensor(value):
        return InMemorySource(value, "the array", numbers=True)
    if not isinstance(value, int | float | complex | bytes):
        source = InMemorySource(value, type(value).__name__, numbers=True)
        if source or source.unread or not source.skipped:
            return source
    raise UnsupportedError(
        f"Expected a path, a run, a model or a mapping of tensors; got {type(value).__name__}."
    )


def _as_numpy(value: Any) -> Any:
    """Convert a tensor that is not PyTorch's to an array, or say why that fails."""
    try:
        # A Keras variable may wrap a tensor that NumPy cannot read.
        if is_a(value, "keras", "Variable") and _is_torch(value := value.value):
            return value
        # TensorFlow's `__array__` fails on a bfloat16 scalar.
        return np.asarray(value.numpy() if hasattr(value, "numpy") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        return Unread(str(error).rstrip("."))


def _array_info(value: Array | Decoded | Skipped | Unread) -> TensorInfo | Skipped | Unread:
    if isinstance(value, Decoded):
        return value.info
    if isinstance(value, Skipped | Unread):
        return value
    if is_numeric(value.dtype):
        return info_of(value)
    if is_text(value.dtype):
        return Skipped(f"an array of {value.dtype}")
    kind = "an object array" if value.dtype.hasobject else f"an array of {value.dtype}"
    return Unread(f"it is {kind}, not numbers")


def _is_torch(value: Any) -> bool:
    return is_a(value, "torch", "Tensor")


def _torch_info(tensor: Any) -> TensorInfo | Unread:
    torch = sys.modules["torch"]
    dtype_name = str(tensor.dtype).removeprefix("torch.")
    dtype = dtype_named("float32" if tensor.is_quantized else dtype_name)
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        reason = "it has no values yet"
    elif tensor.is_nested or hasattr(tensor, "__tensor_flatten__"):
        reason = "it is nested, sharded or wrapped; pass a plain tensor"
    elif dtype is None:
        reason = f"NumPy has no {dtype_name}"
    else:
        return TensorInfo(tuple(tensor.shape), dtype)
    return Unread(reason)


def _torch_array(tensor: Any, info: TensorInfo) -> Array:
    torch = sys.modules["torch"]
    tensor = tensor.detach().cpu()
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    elif tensor.is_quantized:
        tensor = tensor.dequantize()
    tensor = tensor.as_subclass(torch.Tensor).resolve_conj().resolve_neg()
    if tensor.itemsize <= 8:
        tensor = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}"))
    # Unlike DLPack, `Tensor.numpy` would forbid the tensor's storage ever to be resized.
    return np.from_dlpack(tensor).view(info.dtype)


def _memory_key(value: Any) -> Hashable:
    """Return a key that is equal for tied tensors, which are the same view of the same memory."""
    if isinstance(value, Decoded):
        return id(value.tensor)
    if not _is_torch(value):
        return value.ctypes.data, value.shape, value.strides, value.dtype
    if value.layout is not sys.modules["torch"].strided or value.is_quantized:
        return id(value)
    view = value.shape, value.stride(), value.dtype, value.is_conj(), value.is_neg()
    return value.device, value.data_ptr(), view
