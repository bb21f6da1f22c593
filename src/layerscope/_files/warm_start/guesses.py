"""Refuses a pairing of names that could put one layer's weights into another."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from layerscope._errors import UsageError
from layerscope._frameworks.name_matching import Rename, is_wrapper, split_number
from layerscope._util.text import listed

_ADVICE = "Pair the layers with rename, or pass rename=lambda name: name if equal names are right."


def refuse_guesses(
    partners: Mapping[str, str],
    ours: Iterable[str],
    theirs: Iterable[str],
    rename: Rename,
    default_named: Collection[str],
    by_position: Collection[str],
) -> None:
    """Raise unless the names settle every pair that ``rename`` does not speak for.

    ``partners`` maps the model's names, ``ours``, to the source's. ``default_named`` are the paths
    of the layers that Keras numbered, and ``by_position`` the source's names that its file lacks.
    """
    if callable(rename):
        return

    def is_open(name: str) -> bool:
        return not any(
            name == old or name.startswith((f"{old}.", f"{old}/")) or old[-1:] in "./"
            for pair in (rename or {}).items()
            for old in pair
            if name.startswith(old)
        )

    partners = {a: b for a, b in partners.items() if is_open(a) and is_open(b)}
    ours, theirs = list(filter(is_open, ours)), list(filter(is_open, theirs))
    if unnamed := [name for name in partners.values() if name in by_position]:
        raise UsageError(
            "Nothing was loaded: the file does not name its layers, and has other layers than the "
            f"model, so {unnamed[0]!r} may be another layer's. {_ADVICE}"
        )
    _check_numbering(partners, ours, theirs, default_named)
    _check_prefix(partners, ours, theirs)


def _check_numbering(
    partners: Mapping[str, str], ours: list[str], theirs: list[str], default_named: Collection[str]
) -> None:
    """Keras numbers layers as a process creates them, so ``dense_1`` may be any dense layer."""
    if not default_named:
        return
    our_families, their_families = _families(ours), _families(theirs)
    for own, other in partners.items():
        a, b = own.split("/"), other.split("/")
        for up in range(2, min(len(a), len(b)) + 1):
            if "/".join(a[: len(a) - up + 1]) not in default_named:
                continue
            stem = split_number(a[-up])[0]
            here, there = our_families[(*a[:-up], stem)], their_families[(*b[:-up], stem)]
            if here != there:
                raise UsageError(
                    f"Nothing was loaded: the model has the layers {listed(sorted(here))} and the "
                    f"source has {listed(sorted(there))}. Keras made up these names, so {a[-up]!r} "
                    f"may be another layer there. List the layers that only one side has in "
                    f"exclude. {_ADVICE}"
                )


def _families(names: list[str]) -> dict[tuple[str, ...], set[str]]:
    """Group the layers in these names that have one parent, and differ only in their number."""
    families = defaultdict(set)
    for name in names:
        parts = name.split("/")
        for depth, part in enumerate(parts[:-1]):
            families[(*parts[:depth], split_number(part)[0])].add(part)
    return families


def _check_prefix(partners: Mapping[str, str], ours: list[str], theirs: list[str]) -> None:
    """Where one side's layer was taken for all of the other, no part of that may fit as well."""
    for pairs, names in (partners.items(), theirs), (((b, a) for a, b in partners.items()), ours):
        shorter = {short: long.removesuffix(short) for long, short in pairs if long.endswith(short)}
        if all(map(is_wrapper, shorter.values())):
            continue
        first, known = next(iter(shorter)), set(names)
        for rival in (name.removesuffix(first) for name in names if name.endswith(first)):
            if re.search(r"[./]$", rival) and all(rival + short in known for short in shorter):
                raise UsageError(
                    f"Nothing was loaded: {shorter[first] + first!r} could be either {first!r} or "
                    f"{rival + first!r}. Pair the layers with rename."
                )
