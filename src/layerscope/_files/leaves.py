"""Opens containers, models and other objects, down to their leaves.

No part of a value is passed over. Each ends as a leaf, which may say why it has no tensor to give.
"""

import array
import datetime
import enum
import io
import logging
import os
import pickle
import re
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from layerscope._errors import FormatError, LayerscopeError
from layerscope._files.pytorch.in_memory import Decoded, torch_parts
from layerscope._files.source import UNNAMED, TensorSource
from layerscope._frameworks.identify import is_a, loaded_class

MAX_DEPTH = 64
MAX_ENTRIES = 1_000_000
NUMBERS = (bool, int, float, complex)
# Text, settings and code.
_NO_TENSORS = (
    *(type(None), str, os.PathLike, re.Pattern, enum.Enum, range, slice, np.dtype, logging.Logger),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo, np.ufunc, type),
    *(types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType),
)
_FRAMEWORK_SETTINGS = (
    *(("torch", name) for name in ("dtype", "device", "layout", "qscheme", "memory_format")),
    *(("jax", name) for name in ("custom_jvp", "custom_vjp", "Device")),
    *(("jax.sharding", name) for name in ("Sharding", "Mesh")),
    *(("tensorflow", name) for name in ("DType", "TensorShape", "TensorSpec")),
)
# What an object raises when it cannot give up its state.
_REFUSALS = (TypeError, ValueError, RuntimeError, AttributeError, LookupError, pickle.PickleError)
_HEAP_TYPE = 1 << 9


class Skipped(NamedTuple):
    """A leaf that is known to hold no tensor. ``numbers`` has Python's own, as an array."""

    what: str
    numbers: Any = None


class Unread(NamedTuple):
    """A leaf that may hold a tensor, which cannot be read."""

    reason: str


class Leaf(NamedTuple):
    """A tensor of any framework, a `Skipped` or an `Unread`, with its dotted name.

    Sorting by ``place`` gives the order of ``jax.tree.leaves``, which sorts each dict by its keys.
    """

    name: str
    value: Any
    place: tuple[int, ...]


# A value's parts with their keys. A part whose key is None takes its holder's name.
_Parts = list[tuple[Any, Any]]


def is_tensor(value: Any) -> bool:
    """Tell whether a value is an array or tensor of any framework."""
    return hasattr(type(value), "__array__")


def leaves(tree: Any, description: str, *, numbers: bool) -> Iterator[Leaf]:
    """Yield each leaf of a value. With ``numbers``, Python's own and lists of them are arrays."""
    entries = 0

    def walk(
        value: Any, keys: list[str], place: tuple[int, ...], holders: list[Any], numbers: bool
    ) -> Iterator[Leaf]:
        nonlocal entries
        parts: Any = Skipped("a reference to what contains it")
        if not any(value is holder for holder in holders):
            try:
                parts = _open(value, numbers)
            except (LayerscopeError, *_REFUSALS) as error:
                parts = Unread(f"opening this {type(value).__name__} failed ({error!s:.120})")
        if type(parts) is not list:
            yield Leaf(".".join(keys) if keys else UNNAMED, parts, place)
            return
        entries += len(parts)
        if len(holders) >= MAX_DEPTH or entries > MAX_ENTRIES:
            raise FormatError(
                f"Cannot read {description}: it is nested over {MAX_DEPTH} deep, or has over "
                f"{MAX_ENTRIES:,} entries."
            )
        # A model must match its checkpoint, in which numbers are not tensors.
        numbers = numbers and not (
            is_a(value, "torch.nn", "Module") or is_a(value, "torch", "ScriptObject")
        )
        for rank, (key, part) in zip(_ranks(value, len(parts)), parts, strict=True):
            inner = keys if key is None else [*keys, str(key)]
            yield from walk(part, inner, (*place, rank), [*holders, value], numbers)

    return walk(tree, [], (), [], numbers)


def _ranks(holder: Any, count: int) -> list[int]:
    """Return the place that JAX gives each of a holder's parts."""
    if type(holder) is not dict or len({type(key) for key in holder}) != 1:
        return list(range(count))
    keys = [key if isinstance(key, int) else str(key) for key in holder]
    ranks = {key: rank for rank, key in enumerate(sorted(keys))}
    return [ranks[key] for key in keys]


def _open(value: Any, numbers: bool) -> Any:
    """Return a value's `_Parts`, or else the leaf that it is."""
    if isinstance(value, Skipped | Unread | Decoded):
        return value
    if (parts := _model_parts(value)) is not None:
        return parts
    if is_tensor(value):
        return _tensor_parts(value)
    if isinstance(value, TensorSource):
        kinds = dict.fromkeys(value._numbers, "a plain number") | dict(value.skipped)
        skipped = [(name, Skipped(what, value._numbers.get(name))) for name, what in kinds.items()]
        unread = [(name, Unread(reason)) for name, reason in value.unread.items()]
        return [*value.items(), *skipped, *unread]
    if isinstance(value, Mapping):
        return [(str(key), part) for key, part in value.items()]
    if isinstance(value, NUMBERS) or holds_numbers(value):
        if not numbers:
            return _no_tensor(value)._replace(numbers=number_array(value))
        if (exact := number_array(value)) is not None:
            return exact
    if isinstance(value, list | tuple):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if isinstance(value, bytes | bytearray | memoryview | array.array | io.BytesIO):
        return np.asarray(memoryview(value.getvalue() if isinstance(value, io.BytesIO) else value))
    if _is_setting(value):
        return _no_tensor(value)
    if is_a(value, "jax", "ShapeDtypeStruct"):
        return Unread("it has no values yet")
    return _object_parts(value) or _no_tensor(value)


def _no_tensor(value: Any) -> Skipped:
    return Skipped(f"of type {type(value).__name__}")


def _is_setting(value: Any) -> bool:
    if isinstance(value, _NO_TENSORS) or any(is_a(value, *kind) for kind in _FRAMEWORK_SETTINGS):
        return True
    # A function inside a wrapper, such as `jax.jit`'s.
    return callable(value) and isinstance(getattr(value, "__wrapped__", None), types.FunctionType)


def holds_numbers(items: Any) -> bool:
    """Tell a list of numbers, or of such lists, from any other value."""
    level = [items]
    for _ in range(MAX_DEPTH):
        if not all(isinstance(row, list | tuple) and not hasattr(row, "_fields") for row in level):
            return level[0] is not items and all(isinstance(item, NUMBERS) for item in level)
        level = [item for row in {id(row): row for row in level}.values() for item in row]
        if not level:
            break
    return False


def number_array(value: Any) -> Any:
    """Return numbers as an array, or None for a list that no array holds exactly."""
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 64:
        return np.frombuffer(value.to_bytes(value.bit_length() // 8 + 1, signed=True), np.uint8)
    try:
        values = np.asarray(value)
    except ValueError:
        return None
    if values.dtype.kind == "f" and values.ndim and (abs(values) >= 2**53).any():
        return None if any(type(n) is int for n in np.asarray(value, object).flat) else values
    return None if values.dtype.hasobject else values


def _tensor_parts(value: Any) -> Any:
    """Return the parts of a tensor that is made of several, and any other tensor as it is."""
    if isinstance(value, loaded_class("numpy.ma", "MaskedArray")):
        return [("data", value.filled()), ("mask", np.ma.getmaskarray(value))]
    if isinstance(value, np.ndarray | np.void) and value.dtype.names:
        return [(field, value[field]) for field in value.dtype.names]
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return [(None, value.tolist())]
    if is_a(value, "torch", "Tensor") and value.is_nested:
        return list(enumerate(value.unbind()))
    if is_a(value, "torch", "Tensor"):
        return torch_parts(value)
    if is_a(value, "jax", "Array"):
        jax = sys.modules["jax"]
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            return jax.random.key_data(value)
    return value


def _model_parts(value: Any) -> _Parts | None:
    """Return a model's tensors under the names of its framework, or None for any other value."""
    if is_a(value, "keras", "Layer"):
        from layerscope._frameworks.keras.structure import ModelStructure

        return _variables(ModelStructure({"": value}))
    if is_a(value, "keras", "Optimizer") or is_a(value, "keras", "Metric"):
        return list(enumerate(value.variables))
    if is_a(value, "torch.nn", "Module"):
        # ZeRO-3 leaves an empty tensor in the place of each parameter.
        absent = {
            name: Unread("DeepSpeed has partitioned it; gather it first")
            for name, parameter in value.named_parameters(remove_duplicate=False)
            if getattr(parameter, "ds_numel", 0) and not parameter.numel()
        }
        return list((dict(value.state_dict()) | absent).items())
    if is_a(value, "tensorflow", "Module"):
        from layerscope._frameworks.keras.module_proxies import structure_of

        return _variables(structure_of(value))
    if is_a(value, "flax.nnx", "Variable") or is_a(value, "flax.core.meta", "AxisMetadata"):
        inner = sys.modules["jax"].tree.leaves(value)
        return [(None, inner[0] if len(inner) == 1 else inner)]
    if is_a(value, "flax.nnx", "Object"):
        return [(None, sys.modules["flax.nnx"].state(value))]
    if is_a(value, "flax.linen", "Module"):
        return [(None, _no_tensor(value) if value.scope is None else value.variables)]
    return None


def _variables(structure: Any) -> _Parts:
    return [(slot.names[0], slot.variable) for slot in structure.variables.values()]


def _object_parts(value: Any) -> _Parts:
    """Return the state of any other object: what it saves, or else all that it holds."""
    if is_a(value, "torch", "ScriptObject"):
        # The packed weights of quantised layers. See `_weight_bias` in torch.ao's rnn.py.
        return [(None, value.__getstate__()[0])]
    if callable(getattr(type(value), "state_dict", None)):
        return [(None, value.state_dict())]
    if (jax := sys.modules.get("jax")) and not jax.tree_util.all_leaves([value]):
        return _pytree_parts(value)
    if isinstance(value, set | frozenset):
        return [(None, sorted(value, key=repr))]
    if isinstance(value, types.SimpleNamespace) or _is_python_class(type(value)):
        return list(_attributes(value).items())
    # Only pickle's protocol reaches what compiled code holds. It raises where that has none.
    if isinstance(reduced := value.__reduce_ex__(2), str):
        return []
    kinds = zip(("args", "state", "items", "entries"), reduced[1:], strict=False)
    return [(key, list(part) if isinstance(part, Iterator) else part) for key, part in kinds]


def _pytree_parts(value: Any) -> _Parts:
    """Return a JAX pytree's children in JAX's order, and then any arrays in its static fields."""
    from layerscope._frameworks.jax.trees import key_name

    children = sys.modules["jax"].tree.leaves_with_path(
        value, lambda node: node is not value and type(node) not in (list, tuple, dict)
    )
    parts: _Parts = [(".".join(map(key_name, path)), child) for path, child in children]
    own, attributes = {key_name(path[0]) for path, _ in children}, _attributes(value)
    if own <= attributes.keys():
        for key in (key for key in attributes if key not in own):
            static = leaves({key: attributes[key]}, type(value).__name__, numbers=False)
            parts += [(leaf.name, leaf.value) for leaf in static if is_tensor(leaf.value)]
    return parts


def _is_python_class(kind: type) -> bool:
    """Tell whether a class and its bases keep all their state in attributes."""
    return all(
        base.__flags__ & _HEAP_TYPE
        and not isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        for base in kind.__mro__[:-1]
    )


def _attributes(value: Any) -> dict[str, Any]:
    """Return an object's attributes and slots, whatever its own ``__getstate__`` would hide."""
    state: Any = object.__getstate__(value)
    own, slots = state if isinstance(state, tuple) else (state, None)
    return {**(own or {}), **(slots or {})}
