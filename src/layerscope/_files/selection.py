"""Chooses among tensors and unread entries by the user's patterns."""

import re
from collections.abc import Callable, Iterable

from layerscope._util.patterns import matcher


def excluder(patterns: Iterable[str]) -> Callable[[str], bool]:
    """Return a function that tells whether a name, or what holds it, matches any pattern."""
    forms = [
        (pattern, *(f"{pattern.rstrip('./')}{mark}*" for mark in "./")) for pattern in patterns
    ]
    return matcher(form for some in forms for form in some)


def may_hold(entry: str, pattern: str) -> bool:
    """Tell whether a pattern could match an unread entry, or a tensor inside it."""
    start, *rest = re.split(r"[*?]", pattern, maxsplit=1)
    is_inside = start.startswith((f"{entry}.", f"{entry}/"))
    return is_inside or (entry.startswith(start) if rest else entry == start)
