"""Writes an answer as JSON of a bounded size, and marks whatever it leaves out."""

import json
from itertools import islice
from typing import Any

from layerscope._util import strict_json

MOST_CHARACTERS = 16_000
MOST_ITEMS = 100
_LONGEST_TEXT = 600


def bounded_json(answer: dict[str, Any]) -> str:
    """Return an answer's JSON, with its lists, dicts and strings cut until it fits."""
    plain, most = strict_json.plain(answer), MOST_ITEMS
    while True:
        cut = {key: _cut(value, most) for key, value in plain.items()}
        text = json.dumps(cut, separators=(",", ":"), ensure_ascii=False)
        if len(text) <= MOST_CHARACTERS or not most:
            # A damaged name may hold half a surrogate pair, which UTF-8 cannot carry.
            return text.encode(errors="backslashreplace").decode()
        most = most * 3 // 4


def shortened(text: str, most: int = _LONGEST_TEXT) -> str:
    """Return a text with its middle left out, if it is too long."""
    return text if len(text) <= most else f"{text[: most // 2]}[...]{text[-most // 2 :]}"


def _cut(value: Any, most: int) -> Any:
    if isinstance(value, str):
        return shortened(value)
    if not isinstance(value, list | dict):
        return value
    more = [f"{len(value) - most} more left out"] if len(value) > most else []
    if isinstance(value, list):
        return [_cut(item, most) for item in value[:most]] + more
    kept = {shortened(key): _cut(item, most) for key, item in islice(value.items(), most)}
    return kept | ({"...": more[0]} if more else {})
