"""Turns nested settings into flat names and plain values, and says which are safe to store.

Nothing here calls a property or a resolver of the user's, and no error repeats a value.
"""

import argparse
import dataclasses
import numbers
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from itertools import islice
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from layerscope._frameworks.identify import loaded_class
from layerscope._frameworks.omegaconf import is_omegaconf, without_resolvers
from layerscope._record.device_rows import is_device_path_forced
from layerscope._store.hparams import Hparams

_MOST_VALUES, _MOST_LEVELS = 1000, 10
_LONGEST_NAME, _LONGEST_TEXT = 200, 1000
# Of what is found: a longer list or dict is data, such as class weights or a vocabulary.
_LONGEST_LIST, _LARGEST_DICT = 16, 200
_MOST_VISITS = 5000

# No absolute path or URL, since a script may offer the files that it finds as its choices.
_CHOICE = re.compile(r"(?![/\\~]|.*:[/\\]).{1,100}")
_KEY = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.ASCII)
# Tables of labels, whose keys come from the data, and what differs among the ranks of one job.
_NO_SETTING = re.compile(r"\w+(2|_to_)(id|idx|index)s?|local_rank")
_NAMED_TYPE = re.compile(r"(dtype|device)$", re.IGNORECASE)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# These match a name's words in lower case, joined by spaces.
_SECRET = re.compile(
    r"pass ?(word|wd|code|phrase)|secret|credential|api ?(key|token)|(auth|access) ?token"
    r"|\b(pin|pincode|pwd|otp|totp|auth|ssn|cvv|phone|account)\b"
    r"|\b(access|private|license|hub|hf) (key|token)|\b(token|key|pass)$"
)
_NO_SECRET = re.compile(
    r"\b(pad|bos|eos|unk|sep|cls|mask|blank|start|end|stop|per|max|min|num|n) token$"
    r"|\b(d|dim|rng|prng) key$"
)


class Choice(NamedTuple):
    """Text that is one of a fixed set, and so is safe to store."""

    text: str


def with_choices(values: Mapping[str, Any], choices: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values, with each text that is among its name's ``choices`` as a `Choice`."""

    def mark(value: Any, allowed: Collection[Any]) -> Any:
        if type(value) in (list, tuple):
            return [mark(member, allowed) for member in value]
        return Choice(value) if type(value) is str and value in allowed else value

    return {
        name: mark(value, choices[name]) if choices.get(name) else value
        for name, value in values.items()
    }


def is_record(value: Any) -> bool:
    """Tell whether a value is an object whose attributes are its data, such as a dataclass."""
    kinds = argparse.Namespace, SimpleNamespace, loaded_class("pydantic", "BaseModel")
    kind = type(value)
    return dataclasses.is_dataclass(kind) or issubclass(kind, kinds)


def checked(given: Any) -> Hparams:
    """Return the user's ``hparams`` as a flat dict, or raise a ValueError that says why not."""
    if not (isinstance(given, Mapping) or is_record(given)):
        raise ValueError("it should be a dict, a namespace, a dataclass or False")
    flat: Hparams = {}
    for path, leaf in _leaves(given, (), is_given=True):
        name = _encodable(".".join(path))
        if not name or len(name) > _LONGEST_NAME:
            raise ValueError(f"the name {name!r:.60} should have 1 to {_LONGEST_NAME} characters")
        if name in flat:
            raise ValueError(f"{name!r} is given twice")
        if len(flat) == _MOST_VALUES:
            raise ValueError(f"it has more than {_MOST_VALUES:,} values")
        value = _plain(leaf)
        if isinstance(value, type | FunctionType):
            value = value.__name__
        elif isinstance(value, os.PathLike) or _NAMED_TYPE.search(type(value).__name__):
            value = str(value)
        if isinstance(value, str | Choice):
            value = _encodable(value.text if isinstance(value, Choice) else value)
            if len(value) > _LONGEST_TEXT:
                raise ValueError(f"{name!r} is longer than {_LONGEST_TEXT:,} characters")
        elif not (value is None or _is_number(value)):
            raise ValueError(
                f"{name!r} is of the type {type(leaf).__name__}, and should be a number that fits "
                "in 64 bits, a boolean, text, None, or a list or dict of those"
            )
        flat[name] = value
    return flat


def shareable(found: Any) -> Hparams:
    """Return the numbers, booleans and choices in some settings, apart from any secret ones."""
    flat: Hparams = {}
    for path, leaf in islice(_leaves(found, (), is_given=False), _MOST_VISITS):
        if _is_on_device(leaf):
            continue
        name, value = ".".join(path), _plain(leaf)
        if not 0 < len(name) <= _LONGEST_NAME or (_is_secret(name) and type(value) is not bool):
            continue
        if _is_number(value):
            flat[name] = value
        elif isinstance(value, Choice) and _CHOICE.fullmatch(value.text):
            flat[name] = _encodable(value.text)
    return flat


def _leaves(value: Any, path: tuple[str, ...], is_given: bool) -> Iterator[tuple[Any, Any]]:
    """Yield the path and value of each leaf. In what was found, a skipped part counts as None."""
    if is_omegaconf(value):
        value = without_resolvers(value)
    members = _members(value)
    if members is None:
        yield path, value
    elif is_given:
        if len(path) == _MOST_LEVELS:
            raise ValueError(f"{path[0]!r:.60} is nested more than {_MOST_LEVELS} levels deep")
        for key, member in members:
            yield from _leaves(member, (*path, str(key)), is_given)
    else:
        most = _LARGEST_DICT if isinstance(value, Mapping) else _LONGEST_LIST
        is_data = path and not is_record(value) and len(value) > most
        yield path, None
        for key, member in () if is_data or len(path) == _MOST_LEVELS else members:
            name = str(key) if isinstance(key, str | int) else ""
            if _KEY.fullmatch(name) and not _NO_SETTING.fullmatch(name):
                yield from _leaves(member, (*path, name), is_given)


def _members(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return the names and values inside a value, or None if it is a leaf."""
    if isinstance(value, Choice | Enum):
        return None
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return zip(value._fields, value, strict=True)
    if isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim):
        return enumerate(value)
    return _fields(value).items() if is_record(value) else None


def _fields(record: Any) -> dict[str, Any]:
    """Return a record's attributes, with the text of each ``Literal`` field as a `Choice`."""
    choices: dict[str, Sequence[Any]] = {}
    values = dict(getattr(record, "__dict__", {}))
    hints: dict[str, Any] = {}
    if dataclasses.is_dataclass(record):
        fields = dataclasses.fields(record)
        values = values or {field.name: getattr(record, field.name, None) for field in fields}
        hints = {field.name: field.type for field in fields}
        choices = {field.name: field.metadata.get("choices", ()) for field in fields}
    elif isinstance(record, loaded_class("pydantic", "BaseModel")):
        hints = {name: field.annotation for name, field in type(record).model_fields.items()}
    for name, hint in hints.items():
        # As text, since evaluating a postponed annotation would run the user's code.
        for listed in re.findall(r"Literal\[(.*?)\]", str(hint)):
            choices[name] = [*choices.get(name, ()), *re.findall(r"""['"](.*?)['"]""", listed)]
    return with_choices(values, choices)


def _plain(value: Any) -> Any:
    """Return a number or a 0-dimensional tensor as Python's own, and an Enum as a `Choice`."""
    if isinstance(value, Enum):
        return Choice(value.value if isinstance(value.value, str) else str(value.name))
    if isinstance(value, bool | str | type | None):
        return value
    if hasattr(type(value), "shape") and getattr(value, "shape", None) == ():
        if getattr(value, "is_meta", False):
            return value
        is_single = "float32" in str(value.dtype)
        value = (value if hasattr(value, "item") else np.asarray(value)).item()
        # The shortest decimal that gives the same float32 is what the user wrote.
        return float(str(np.float32(value))) if is_single else value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return value


def _is_on_device(value: Any) -> bool:
    """Tell whether a value is a PyTorch tensor whose reading would wait for an accelerator."""
    is_tensor = isinstance(value, loaded_class("torch", "Tensor"))
    return is_tensor and (not value.is_cpu or is_device_path_forced())


def _is_number(value: Any) -> bool:
    return type(value) in (bool, float) or (type(value) is int and -(2**63) <= value < 2**64)


def _is_secret(name: str) -> bool:
    parts = (" ".join(_WORD.findall(part)).lower() for part in name.split("."))
    return any(_SECRET.search(_NO_SECRET.sub("", words)) for words in parts)


def _encodable(text: str) -> str:
    return str(text).encode(errors="replace").decode()
