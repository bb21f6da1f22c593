"""Puts arrays and records into strict JSON."""

import base64
import json
import math
from typing import Any

from layerscope._store.reduction.statistics import Array
from layerscope._view import strict_json


def numbers(values: Array) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in values.tolist()]


def packed(values: Array, dtype: str) -> str:
    return base64.b64encode(values.astype(dtype, copy=False).tobytes()).decode()


def plain(record: dict[str, Any]) -> dict[str, Any]:
    """Return only what JSON holds, with words in place of non-finite numbers."""
    result: dict[str, Any] = json.loads(strict_json.dumps(record))
    return result
