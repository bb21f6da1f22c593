"""The options of ``watch``, checked before anything is recorded."""

import os
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
)

from layerscope._errors import UsageError, did_you_mean
from layerscope._summary.schema import KINDS

_OPTIONAL_KINDS = ("input", "input_grad", "optimizer_state")


def _as_tuple(value: object) -> object:
    if isinstance(value, str | type):
        return (value,)
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, Mapping) else value


def _class_name(value: object) -> object:
    return value.__name__ if isinstance(value, type) else value


def _not_a_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _known_kind(kind: str) -> str:
    if kind not in KINDS:
        hint = did_you_mean(kind, KINDS) or f" The kinds are {', '.join(KINDS)}."
        raise ValueError(f"there is no kind {kind!r}.{hint}")
    return kind


def _as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Count = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_not_a_bool)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_a_bool)]
Patterns = Annotated[tuple[str, ...], BeforeValidator(_as_tuple)]
Types = Annotated[
    tuple[Annotated[str, BeforeValidator(_class_name)], ...], BeforeValidator(_as_tuple)
]
Kinds = Annotated[
    tuple[Annotated[str, AfterValidator(_known_kind)], ...], BeforeValidator(_as_tuple)
]


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    path: Annotated[str | None, BeforeValidator(_as_text)] = None
    every: Count = 1
    kinds: Kinds = tuple(kind for kind in KINDS if kind not in _OPTIONAL_KINDS)
    include: Patterns | None = None
    exclude: Patterns | None = None
    include_types: Types | None = None
    budget: Annotated[Positive, Field(lt=1)] | None = None
    flush_seconds: Positive | None = None
    max_bytes: Count = 10**10


def parse_options(given: Mapping[str, Any]) -> Options:
    try:
        return Options.model_validate(dict(given))
    except ValidationError as error:
        problems = dict.fromkeys(_explain(problem) for problem in error.errors()[:5])
        raise UsageError(" ".join(problems)) from None


def _explain(problem: Mapping[str, Any]) -> str:
    name = str(problem["loc"][0])
    if problem["type"] in ("extra_forbidden", "invalid_key"):
        known = Options.model_fields
        hint = did_you_mean(name, known) or f" The options are {', '.join(known)}."
        return f"There is no option {name!r}.{hint}"
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    ending = "" if reason.endswith((".", "?")) else "."
    return f"The option {name} cannot be {problem['input']!r:.80}: {reason}{ending}"
