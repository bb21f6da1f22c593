"""Encodes a call's nested arguments as JSON, and decodes them, without pickle.

A plain value stays as it is. Anything else becomes a "node": a dict whose ``"is"`` gives its form,
such as "list", "dict", "record", "tensor" or "missing". This module does not import PyTorch.
"""

import dataclasses
import sys
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

_PLAIN = frozenset({type(None), bool, int, float, str})
_NUMBERS = _PLAIN - {str}
_ITEM_BYTES = 32
_DEEPEST = 12


@dataclasses.dataclass(frozen=True)
class NotKept:
    """A placeholder for an argument that could not be saved. ``what`` describes it."""

    what: str


def encode_argument(value: Any, keep: Callable[[Any], Any], depth: int = 0) -> Any:
    """Return a value as JSON data, going into its containers and dataclasses.

    ``keep`` is called with anything else, such as a tensor, and returns the node for it.
    """
    kind = type(value)
    if kind in _PLAIN:
        return value
    if depth > _DEEPEST:
        return {"is": "missing", "what": "a value nested too deeply"}
    depth += 1
    if isinstance(value, tuple | list):
        form = "tuple" if isinstance(value, tuple) else "list"
        plain = _PLAIN.issuperset(map(type, value))
        items = list(value) if plain else [encode_argument(item, keep, depth) for item in value]
    elif isinstance(value, Mapping):
        form = "dict"
        items = [
            [encode_argument(k, keep, depth), encode_argument(v, keep, depth)]
            for k, v in value.items()
        ]
    elif kind is SimpleNamespace or dataclasses.is_dataclass(kind):
        form = "record"
        names = vars(value) if kind is SimpleNamespace else _field_names(kind)
        items = [[name, encode_argument(getattr(value, name, None), keep, depth)] for name in names]
    elif isinstance(value, np.number | np.bool_) and type(value.item()) in _PLAIN:
        return value.item()
    else:
        return keep(value)
    return {"is": form, "items": items, "module": kind.__module__, "class": kind.__qualname__}


def encoded_size(node: Any) -> int:
    """Return roughly how many bytes the plain values in a node take."""
    if type(node) is str:
        return len(node)
    items = node.get("items", ()) if type(node) is dict else node if type(node) is list else ()
    if not items or _NUMBERS.issuperset(map(type, items)):
        return _ITEM_BYTES * len(items)
    return _ITEM_BYTES * len(items) + sum(map(encoded_size, items))


def missing_in(node: Any) -> Iterator[str]:
    """Yield the description of each value that could not be saved, in a node or a list of nodes."""
    if type(node) is list:
        for item in node:
            yield from missing_in(item)
    elif type(node) is dict:
        yield from [node["what"]] if node["is"] == "missing" else missing_in(node.get("items"))


def decode_argument(node: Any, load: Callable[[dict[str, Any]], Any]) -> Any:
    """Rebuild a value from its JSON data.

    ``load`` is called with each node that ``keep`` made, and with each that stands for a missing
    value.
    """
    if not isinstance(node, dict):
        return node
    if "items" not in node:
        return load(node)
    kind = _loaded_class(node["module"], node["class"])
    if node["is"] == "list":
        return [decode_argument(item, load) for item in node["items"]]
    if node["is"] == "tuple":
        named = issubclass(kind, tuple) and hasattr(kind, "_fields")
        return tuple.__new__(
            kind if named else tuple, [decode_argument(item, load) for item in node["items"]]
        )
    items = {decode_argument(key, load): decode_argument(item, load) for key, item in node["items"]}
    if node["is"] == "dict":
        return _as_mapping(kind, items)
    if not dataclasses.is_dataclass(kind):
        return SimpleNamespace(**items)
    record: Any = object.__new__(cast(type, kind))
    for name in _field_names(kind):
        object.__setattr__(record, name, items.get(name))
    return record


def _field_names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def _as_mapping(kind: type, items: dict[Any, Any]) -> Any:
    """Return the items in their original class of mapping if possible, and else in a dict."""
    try:
        return kind(items) if issubclass(kind, dict | UserDict) else items
    except TypeError:
        return items


def _loaded_class(module: str, name: str) -> Any:
    """Return the class with this name if its module is already imported, or else ``object``.

    Nothing is imported here, because a file must not be able to choose which code runs.
    """
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else object
