"""Reads the text of a params file as the numbers and switches that it stands for."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from layerscope._errors import NotRecordedError, did_you_mean

# A leading zero, as in "007", marks a name.
_WHOLE = r"(?:0|[1-9][0-9]{0,30}|[1-9][0-9]{0,2}(?:_[0-9]{3}){1,9})"
_INTEGER = re.compile(rf"[-+]?{_WHOLE}(?:[eE]\+?(?:0?[0-9]|1[0-7]))?")
_DECIMAL = re.compile(rf"[-+]?(?:{_WHOLE}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{{1,3}})?")
_WORDS = {
    **dict.fromkeys(["true", "yes", "on"], True),
    **dict.fromkeys(["false", "no", "off"], False),
    ".inf": math.inf,
    "-.inf": -math.inf,
    ".nan": math.nan,
}
_NAMES_TEXT = re.compile(r"(?:.*_)?(?:dir|path|file|name|version)")


class Section(dict[Any, Any]):
    """A dict whose KeyError says what the params lack."""

    place = ""

    def __missing__(self, key: Any) -> Any:
        hint = did_you_mean(str(key), map(str, self))
        what = f"{self.place}.{key}" if self.place else f"section {key!r}"
        raise NotRecordedError(f"The params have no {what}, which the model reads.{hint} Add it.")


def typed(value: Any, place: str = "") -> Any:
    """Return a copy of nested params, with numbers and switches in place of their text."""
    if isinstance(value, Mapping):
        section = Section(
            (_typed_key(key), typed(member, f"{place}.{key}" if place else str(key)))
            for key, member in value.items()
        )
        section.place = place
        return section
    if type(value) in (list, tuple):
        return type(value)(typed(member, place) for member in value)
    if not isinstance(value, str):
        return value
    text = value.strip()
    if text.lower() in ("true", "false"):
        return _WORDS[text.lower()]
    if _NAMES_TEXT.fullmatch(place.rpartition(".")[2]):
        return value
    if _INTEGER.fullmatch(text):
        return int(Decimal(text))
    if _DECIMAL.fullmatch(text) and math.isfinite(number := float(text)):
        return number
    return _WORDS.get(text.lower(), value)


def _typed_key(key: Any) -> Any:
    return int(key) if isinstance(key, str) and re.fullmatch(r"0|-?[1-9][0-9]{0,17}", key) else key


def flattened(params: Mapping[Any, Any], place: str = "") -> dict[str, Any]:
    """Map each ``section.key`` to its value."""
    found: dict[str, Any] = {}
    for key, value in params.items():
        if isinstance(value, Mapping):
            found |= flattened(value, f"{place}{key}.")
        else:
            found[f"{place}{key}"] = value
    return found


def plain(value: Any) -> Any:
    """Return a copy that holds only what YAML can."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {plain(key): plain(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [plain(member) for member in value]
    return value if type(value) in (bool, int, float, type(None)) else str(value)
