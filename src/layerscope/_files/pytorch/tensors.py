"""Recognises the pickled calls that stand for a tensor, and checks what they claim.

The calls' arguments are those of the functions of the same names in torch/_utils.py, and in
NumPy's ``multiarray`` and ``numeric``.
"""

import math
import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from layerscope._files.checks import check_fits, checked_info
from layerscope._files.float4 import float4_info, unpack_bits, unpack_float4
from layerscope._files.pytorch import decoding
from layerscope._files.pytorch.archives import Span
from layerscope._files.pytorch.unpickler import Global, Unbuilt, attributes_in
from layerscope._files.source import Array, TensorInfo, dtype_named, info_of, is_numeric

_STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "Bool": "bool",
    "QInt8": "int8",
    "QUInt8": "uint8",
    "QInt32": "int32",
    "QUInt4x2": "uint8",
    "QUInt2x4": "uint8",
    "Untyped": "uint8",
}
_PACKED_BITS = {"QUInt4x2": 4, "QUInt2x4": 2}
_FLOAT4 = "float4_e2m1fn_x2"
_NO_VALUES = "it has no values yet"
# Calls that would make a tensor, in a way that is not known here.
_OTHER_TENSORS = re.compile(
    r"torch\.(_utils\._rebuild\w+|[\w.]*Tensor|tensor|nn\.parameter\.Parameter)|numpy\.(as)?array"
)


class UnreadableError(Exception):
    """Raised for a tensor that is sound but cannot be read. The message is the reason."""


@dataclass(eq=False, slots=True)
class Storage:
    """The bytes behind one or more tensors.

    Attributes:
        kind: The first part of its class's name, such as ``Float``.
        count: The number of its elements.
        span: Its bytes, once they are found. None if it was saved from the meta device.
        is_used: Whether a tensor that was found is a view of it.
    """

    kind: str
    count: int
    span: Span | None = None
    is_big_endian: bool = False
    is_used: bool = False

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of its elements."""
        if (dtype := dtype_named(_STORAGES.get(self.kind, ""))) is None:
            raise ValueError(f"it has a storage of the unknown type {self.kind!r}")
        return dtype


class Stored(NamedTuple):
    """A tensor that has not been read yet.

    Attributes:
        read: Returns its values, perhaps as a read-only view of the file.
        identity: Is equal for tied tensors.
        repeats: The bytes by which it is larger than its storage, as an expanded tensor is.
        blocks: Yields its values in flat blocks, if that takes less memory than ``read``.
    """

    info: TensorInfo
    read: Callable[[], Array]
    identity: Hashable
    repeats: int = 0
    blocks: Callable[[int], Iterator[Array]] | None = None

    @classmethod
    def of(cls, array: Array, identity: Hashable) -> "Stored":
        """Wrap an array that is already in memory."""
        return cls(info_of(array), lambda: array, identity)


class Found(NamedTuple):
    """What a call stands for: a tensor, further values that go under its name, or both."""

    tensor: Stored | None
    parts: Any = None


def integers(values: Any) -> tuple[int, ...]:
    """Return a shape, strides or offsets, unless they are no such thing."""
    if not isinstance(values, tuple | list) or any(
        type(value) is not int or not 0 <= value < 1 << 63 for value in values
    ):
        raise ValueError("a tensor claims an impossible shape, stride or offset")
    return tuple(values)


def form(shape: Any, dtype: str, path: Path) -> TensorInfo:
    """Return the shape and dtype with which a tensor of one of PyTorch's dtypes is read."""
    if (name := dtype.removeprefix("torch.")) == _FLOAT4:
        return float4_info(form(shape, "uint8", path).shape)
    # PyTorch names integers of under 8 bits, but does not say how they are stored.
    if re.fullmatch(r"u?int[1-7]", name) or not (known := dtype_named(name)):
        raise UnreadableError(f"NumPy has no {name}")
    return checked_info(integers(shape), known, "a tensor", path)


def view(storage: Storage, offset: Any, shape: Any, strides: Any, dtype: str, path: Path) -> Stored:
    """Return a strided view of a storage, after checking that it lies within that."""
    storage.is_used = True
    if (span := storage.span) is None:
        raise UnreadableError(_NO_VALUES)
    info = form(shape, dtype, path)
    shape, strides, (offset,) = integers(shape), integers(strides), integers([offset])
    width, bits = info.dtype.itemsize, _PACKED_BITS.get(storage.kind, 8)
    reach = 1 + sum((length - 1) * step for length, step in zip(shape, strides, strict=True))
    offset, reach = (offset, reach) if info.size else (0, 0)
    if (offset + reach) * width * bits > span.size * 8:
        raise ValueError(f"a tensor of shape {shape} reaches past its {span.size:,} bytes")

    def read() -> Array:
        if bits < 8:
            data = unpack_bits(span.array(), bits)[offset : offset + reach]
        else:
            data = span.part(offset * width, reach * width).array()
        if storage.is_big_endian:
            data = data.view(f"u{width // 2 if info.dtype.kind == 'c' else width}").byteswap()
        steps = [step * width * (length > 1) for length, step in zip(shape, strides, strict=True)]
        values: Array = np.ndarray(shape, info.dtype, data, 0, steps if reach else None)
        return unpack_float4(values.view(np.uint8)) if dtype.endswith(_FLOAT4) else values

    repeats = max(0, math.prod(shape) - reach) * width
    return Stored(info, read, (storage, offset, shape, strides, dtype), repeats)


def recognise(value: Unbuilt | Storage, path: Path) -> Found | None:
    """Return what a value stands for if it is a tensor of any kind, or raise `UnreadableError`."""
    if isinstance(value, Storage):
        return Found(view(value, 0, [value.count], [1], value.dtype.name, path))
    match (
        value.name.removeprefix("torch._utils.").replace("numpy.core.", "numpy._core."),
        value.args,
    ):
        case "_rebuild_tensor" | "_rebuild_tensor_v2", (
            Storage() as storage,
            at,
            shape,
            steps,
            *rest,
        ):
            plain = view(storage, at, shape, steps, storage.dtype.name, path)
            return Found(_with_flags(plain, *rest[2:]))
        case "_rebuild_tensor_v3", (Storage() as storage, at, shape, steps, _, _, dtype, *rest):
            return Found(_with_flags(view(storage, at, shape, steps, dtype.name, path), *rest))
        case "_rebuild_parameter" | "torch.nn.parameter.Parameter", (Unbuilt() as data, *_):
            return recognise(data, path)
        case "torch.Tensor" | "torch.nn.parameter.Parameter", () if isinstance(value.state, tuple):
            # As `Tensor.__setstate__` takes them, from before PyTorch 0.4.
            if isinstance(value.state[0], Unbuilt):
                return recognise(value.state[0], path)
            return recognise(Unbuilt("_rebuild_tensor", value.state), path)
        case "_rebuild_parameter_with_state", (Unbuilt() as data, _, _, state):
            return Found(_plain(data, path), state)
        case "torch._tensor._rebuild_from_type_v2" | "torch._tensor._rebuild_from_type", args:
            return _subclass(path, *args)
        case "_rebuild_qtensor", (Storage() as storage, at, shape, steps, (_, *scheme), *_):
            codes = view(storage, at, shape, steps, storage.dtype.name, path)
            return Found(_quantised(value, codes, path, *scheme))
        case "_rebuild_sparse_tensor" | "_rebuild_sparse_csr_tensor", (Global(layout), data):
            return Found(_sparse(value, layout, data, path))
        case "_rebuild_nested_tensor", args:
            return Found(
                None, dict(zip(("values", "sizes", "strides", "offsets"), args, strict=True))
            )
        case "_rebuild_device_tensor_from_cpu_tensor" | "_rebuild_device_tensor_from_numpy", args:
            data = _plain(args[0], path)
            info = form(data.info.shape, args[1].name, path)
            return Found(Stored(info, lambda: data.read().astype(info.dtype), value, data.repeats))
        case "numpy._core.multiarray._reconstruct", _:
            match value.state:
                case (1, shape, Unbuilt() as dtype, is_fortran, content):
                    return _array(value, content, dtype, shape, "F" if is_fortran else "C")
            return Found(None, value.state)  # A subclass's own.
        case "numpy._core.numeric._frombuffer", args:
            return _array(value, *args)
    if value.name.endswith(("_meta_tensor_no_storage", "_fake_tensor", "UninitializedParameter")):
        raise UnreadableError(_NO_VALUES)
    if _OTHER_TENSORS.fullmatch(value.name):
        raise UnreadableError(f"it is made by {value.name}, in a way that is not known")
    return None


def _plain(value: Any, path: Path) -> Stored:
    """Return a tensor that is a part of another one."""
    found = recognise(value, path) if isinstance(value, Unbuilt) else None
    # Parts that had parts of their own could take exponential time.
    if found is None or found.tensor is None or "sparse" in value.name:
        raise ValueError("a part of a tensor is not a plain tensor")
    return found.tensor


def _with_flags(tensor: Stored, flags: Any = None) -> Stored:
    """Apply the conjugation and negation that PyTorch puts off until a tensor is used."""
    if not flags:
        return tensor
    conj, neg = bool(flags.get("conj")), bool(flags.get("neg"))

    def read() -> Array:
        values = tensor.read().conj() if conj else tensor.read()
        return np.asarray(-values if neg else values)

    return tensor._replace(read=read, identity=(tensor.identity, conj, neg))


def _subclass(path: Path, maker: Global, kind: Global, args: Any, state: Any) -> Found | None:
    """Return a tensor with attributes, or of a subclass, which may only wrap other tensors."""
    if maker.name != "torch._utils._rebuild_wrapper_subclass":
        if (found := recognise(Unbuilt(maker.name, args), path)) is None:
            raise UnreadableError(f"it is made by {maker.name}, in a way that is not known")
        return Found(found.tensor, state if found.parts is None else [found.parts, state])
    if not state or kind.name.endswith("FakeTensor"):
        raise UnreadableError(_NO_VALUES)
    members = attributes_in(state) or {}
    layout = decoding.torchao_layout(kind.name, members)
    if layout is None:
        return Found(None, state)
    info, (decode, names) = form(args[2], args[1].name, path), layout
    parts = {name: _plain(members[name], path) for name in names if members.get(name) is not None}

    def read() -> Array:
        return decode(info, members | {name: part.read() for name, part in parts.items()})

    rest = {name: member for name, member in members.items() if name not in parts}
    repeats = sum(part.repeats for part in parts.values())
    identity = kind, info, *(part.identity for part in parts.values())
    return Found(Stored(info, read, identity, repeats), rest)


def _quantised(
    call: Unbuilt, codes: Stored, path: Path, scale: Any, zero: Any, axis: int | None = None
) -> Stored:
    parts = [
        _plain(part, path) if isinstance(part, Unbuilt) else Stored.of(_numbers(part), None)
        for part in (scale, zero)
    ]
    expected = 1 if axis is None else codes.info.shape[axis]
    if any(part.info.size != expected for part in parts):
        raise ValueError("a quantised tensor's scales do not fit its shape")

    def read() -> Array:
        return decoding.affine(codes.read(), parts[0].read(), parts[1].read(), axis)

    return Stored(TensorInfo(codes.info.shape, np.dtype(np.float32)), read, call, codes.repeats)


def _numbers(value: Any) -> Array:
    return np.array([float(item) for item in (value if isinstance(value, list) else [value])])


def _sparse(call: Unbuilt, layout: str, data: Any, path: Path) -> Stored:
    count = 2 if layout == "torch.sparse_coo" else 3
    parts = [_plain(part, path) for part in data[:count]]
    info = checked_info(integers(data[count]), parts[-1].info.dtype, "a sparse tensor", path)
    check_fits(info.nbytes, "a sparse tensor", path)

    def read() -> Array:
        return decoding.dense(layout, info, *(part.read() for part in parts))

    return Stored(info, read, call, sum(part.repeats for part in parts))


def numpy_scalar(value: Any) -> Array | None:
    """Return the number that a value stands for if it is one of NumPy's, and otherwise None."""
    if isinstance(value, Unbuilt) and value.name.endswith("core.multiarray.scalar"):
        with suppress(UnreadableError):
            if tensor := _array(value, value.args[1], value.args[0], (), "C").tensor:
                return tensor.read()
    return None


def _numpy_dtype(pickled: Unbuilt) -> np.dtype[Any]:
    """Return a pickled dtype. NumPy's own unpickling would trust a forged one with pointers."""
    if pickled.name != "numpy.dtype":
        raise UnreadableError("it is an array of a type that is not known")
    code, order, fields = pickled.args[0], pickled.state[1], pickled.state[3]
    if isinstance(code, Global):
        dtype = dtype_named(code.name.rpartition(".")[2])
    elif isinstance(code, str) and re.fullmatch(r"[biufcSUMmO]\d*", code) and not fields:
        dtype = np.dtype("O" if code[0] == "O" else order + code)
    else:
        dtype = None
    if dtype is None:
        raise UnreadableError("it is an array of records, or of a type that is not known")
    return dtype


def _array(
    call: Unbuilt, content: Any, pickled: Unbuilt, shape: Any, order: Any, axes: Any = None
) -> Found:
    dtype = _numpy_dtype(pickled)
    if not is_numeric(dtype):
        return Found(None, content if dtype.hasobject else None)
    data = content.encode(errors="surrogateescape") if isinstance(content, str) else content
    flat = np.frombuffer(data, dtype)
    array = flat.reshape(integers(shape), order="F" if order == "F" else "C")
    return Found(Stored.of(array if axes is None else array.transpose(integers(axes)), call))
