"""Decides which tensor of one source is compared with which of the other."""

import re
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from layerscope._errors import UsageError, did_you_mean
from layerscope._files.selection import may_hold
from layerscope._files.source import TensorSource
from layerscope._frameworks.name_matching import Rename, pair_names
from layerscope._util.patterns import matcher
from layerscope._util.text import listed

_LAYER_NUMBER = re.compile(r"_\d+(?=/)")


class TensorPair(NamedTuple):
    """The names of the two tensors of one row. ``name`` is the reference's, where it has one."""

    name: str
    target: str | None
    reference: str | None


def pair_tensors(
    target: TensorSource, reference: TensorSource, rename: Rename
) -> tuple[list[TensorPair], list[str]]:
    """Pair both sides' names, also through tied tensors. Return the pairs, and notes."""
    t_names, r_names = (list(dict.fromkeys([*side, *side.aliases])) for side in (target, reference))
    matching = pair_names(t_names, r_names, rename)
    if not matching.pairs and (by_order := _pair_by_order(target, reference)):
        return by_order, ["one side's arrays have no names, so they were paired by their order"]
    pairs = _without_spellings(matching.pairs, target, reference)
    found = {r: TensorPair(r, t, r) for t, r in pairs}
    extra, tied = [], []
    # A file may keep one name of a tied tensor, and say nothing of the others.
    by_reference = {reference.aliases.get(r, r): t for t, r in pairs}
    by_target = {target.aliases.get(t, t): r for t, r in pairs}
    for name in [name for name in reference if name not in found]:
        found[name] = TensorPair(name, by_reference.get(reference.aliases.get(name, name)), name)
        tied += [name] * (found[name].target is not None)
    taken = {t for t, _ in pairs}
    for name in (name for name in target if name not in taken):
        extra.append(TensorPair(name, name, by_target.get(target.aliases.get(name, name))))
        tied += [name] * (extra[-1].reference is not None)
    notes = list(matching.notes)
    if tied:
        notes.append(f"matched {listed(tied, 1)} through tied tensors")
    return [*(found[name] for name in r_names if name in found), *extra], notes


def _without_spellings(
    pairs: list[tuple[str, str]], target: TensorSource, reference: TensorSource
) -> list[tuple[str, str]]:
    """Use a format's own spellings of names only to pair what the listed names do not."""
    ours, theirs = _spellings(target), _spellings(reference)
    if not (ours or theirs):
        return pairs
    by_key = [(ours[t], theirs[r]) for t, r in pairs if t in ours and r in theirs]
    kept = [(t, r) for t, r in pairs if t not in ours and r not in theirs]
    # Keras numbers unnamed layers anew in each copy of a model, so equal names meet by chance.
    is_whole = ({t for t, _ in by_key}, {r for _, r in by_key}) == ({*target}, {*reference})
    is_alike = all(_LAYER_NUMBER.sub("", t) == _LAYER_NUMBER.sub("", r) for t, r in by_key)
    if len(kept) < len(by_key) == len(target) == len(reference) and is_whole and is_alike:
        return by_key
    t_taken, r_taken = {t for t, _ in kept}, {r for _, r in kept}
    for t, r in pairs:
        t_listed, r_listed = ours.get(t, t), theirs.get(r, r)
        if t_listed not in t_taken or r_listed not in r_taken:
            kept.append((t_listed, r if r_listed in r_taken else r_listed))
            t_taken.add(t_listed)
            r_taken.add(r_listed)
    return kept


def _spellings(source: TensorSource) -> dict[str, str]:
    """Return the aliases that can only be looked up, each with its listed name."""
    own = set(source)
    return {alias: name for alias, name in source.aliases.items() if alias not in own}


def as_listed(patterns: Sequence[str], *sources: TensorSource) -> list[str]:
    """Replace each pattern that is a format's own spelling, and no side's name, by the name."""
    known = {alias: name for source in sources for alias, name in _spellings(source).items()}
    own = {name for source in sources for name in source}
    return [pattern if pattern in own else known.get(pattern, pattern) for pattern in patterns]


def pair_numbers(
    target: TensorSource, reference: TensorSource, rename: Rename
) -> tuple[list[TensorPair], list[TensorPair]]:
    """Pair the plain numbers that both sides have. Return the equal pairs, and the others."""
    ours, theirs = ([n for n in side._numbers if n not in side] for side in (target, reference))
    equal: list[TensorPair] = []
    unequal: list[TensorPair] = []
    for t, r in pair_names(ours, theirs, rename).pairs if ours and theirs else ():
        is_equal = np.array_equal(target._numbers[t], reference._numbers[r], equal_nan=True)
        (equal if is_equal else unequal).append(TensorPair(r, t, r))
    return equal, unequal


def _pair_by_order(target: TensorSource, reference: TensorSource) -> list[TensorPair]:
    """Pair a file of nameless arrays with the leaves of a tree, whose names the rows take."""
    if target._is_nameless and reference._tree_order:
        pairs = zip_longest(target, reference._tree_order)
        return [TensorPair(t if r is None else r, t, r) for t, r in pairs]
    if reference._is_nameless and target._tree_order:
        pairs = zip_longest(target._tree_order, reference)
        return [TensorPair(r if t is None else t, t, r) for t, r in pairs]
    return []


def select(
    entries: list[TensorPair], patterns: Sequence[str], unread: list[str]
) -> list[TensorPair]:
    """Keep the pairs that the user's patterns match. A pattern that matches none is an error."""
    known = {name for entry in entries for name in entry if name is not None}
    chosen: set[str] = set()
    for pattern in patterns:
        hits = set(filter(matcher([pattern]), known))
        if not hits and not any(may_hold(name, pattern) for name in unread):
            hint = did_you_mean(pattern, known) or " * and ? are wildcards."
            raise UsageError(f"No tensor on either side matches {pattern!r}.{hint}")
        chosen |= hits
    return [entry for entry in entries if not chosen.isdisjoint(entry)]
