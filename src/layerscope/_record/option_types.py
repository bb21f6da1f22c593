"""The types of option values. Each also takes the text that a config file holds."""

import os
from collections.abc import Iterable, Mapping
from decimal import Decimal, InvalidOperation
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, TypeAdapter, ValidationError

from layerscope._errors import did_you_mean
from layerscope._summary.schema import KINDS


def one_of(noun: str, choices: Iterable[str]) -> AfterValidator:
    known = list(choices)

    def check(word: str) -> str:
        if word.lower() not in known:
            hint = did_you_mean(word[:80], known) or f" Choose from {', '.join(known)}."
            raise ValueError(f"there is no such {noun}.{hint}")
        return word.lower()

    return AfterValidator(check)


def _as_tuple(value: object) -> object:
    if isinstance(value, str | type):
        return (value,)
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, Mapping) else value


def _as_words(value: object) -> object:
    return tuple(value.replace(",", " ").split()) if isinstance(value, str) else _as_tuple(value)


def _class_name(value: object) -> object:
    return value.__name__ if isinstance(value, type) else value


def _not_a_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _whole_number(value: object) -> object:
    """Read text such as ``1e3`` and ``10_000``."""
    if isinstance(value, str):
        try:
            number = Decimal(value)
        except InvalidOperation:
            return value
        if number.is_finite() and number.adjusted() < 19 and number == int(number):
            return int(number)
    return _not_a_bool(value)


def _byte_count(value: object) -> object:
    value = _whole_number(value)
    if not isinstance(value, str):
        return value
    try:
        if value.replace(".", "", 1).rstrip("kKmMgGtTiIbB ").isdigit() and value[-1] in "bB":
            return int(TypeAdapter(ByteSize).validate_python(value))
    except (ValidationError, OverflowError):
        pass
    raise ValueError("it should be a number of bytes, or a size such as '500 MB' or '2 GiB'")


def _as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Whole = Annotated[int, Field(ge=0, lt=2**62), BeforeValidator(_whole_number)]
Count = Annotated[int, Field(ge=1, lt=2**62), BeforeValidator(_whole_number)]
Bytes = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_byte_count)]
BytesOrZero = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_byte_count)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_a_bool)]
PathText = Annotated[str, BeforeValidator(_as_text)]
Patterns = Annotated[tuple[str, ...], BeforeValidator(_as_tuple)]
Types = Annotated[
    tuple[Annotated[str, BeforeValidator(_class_name)], ...], BeforeValidator(_as_words)
]
Kinds = Annotated[tuple[Annotated[str, one_of("kind", KINDS)], ...], BeforeValidator(_as_words)]
