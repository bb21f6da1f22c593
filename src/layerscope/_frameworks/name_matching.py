"""Pairs the layer or tensor names of two models, files or runs.

The user's ``rename`` is applied first. Prefixes that wrappers add, such as ``module.`` and
``_orig_mod.``, are then ignored wherever that pairs more names.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import product
from typing import NamedTuple, TypeAlias

from layerscope._errors import UsageError

Rename: TypeAlias = Mapping[str, str] | Callable[[str], str | None] | None
# Each name as it is spelled for matching, by the name that its side really uses.
_Spellings: TypeAlias = dict[str, str]

# The attributes in which torch.compile, checkpointing and FSDP keep the module that they wrap. They
# can turn up anywhere in a name.
WRAPPER_ATTRIBUTES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
# Prefixes that never mean a layer: DataParallel's, and the usual keys of a checkpoint.
_CONTAINERS = ("module", "state_dict", "model_state_dict")
# "model" is often a wrapper too, but may be a real layer.
_WRAPPERS = (*_CONTAINERS, "model")
_SEPARATOR = re.compile(r"[./]")
# What TensorFlow and Keras files have beside a model's names, and never under its prefix: their own
# keys for the same tensors, and the states of random generators.
_BESIDE = re.compile(r"(/\.ATTRIBUTES/VARIABLE_VALUE|(^|/)vars/\d+|/seed_generator_state)$")


class NamePairs(NamedTuple):
    """The result of `pair_names`.

    ``pairs`` are (target's name, reference's name), in the reference's order. ``notes`` tell the
    user which prefixes were ignored.
    """

    pairs: list[tuple[str, str]]
    only_target: list[str]
    only_reference: list[str]
    notes: list[str]


def pair_names(
    target_names: Iterable[str], reference_names: Iterable[str], rename: Rename = None
) -> NamePairs:
    """Pair the target's names with the reference's, each at most once.

    A name with two possible partners gets neither. ``rename`` is meant for the target's names, but
    is applied to the reference's if that pairs more.
    """
    target, reference = ({name: name for name in side} for side in (target_names, reference_names))
    if rename is None:
        return _match(target, reference)
    function = _as_function(rename)
    forward, backward = _renamed(target, function), _renamed(reference, function)
    found = _match(forward, reference)
    if len((reverse := _match(target, backward)).pairs) > len(found.pairs):
        found, forward = reverse, backward
        found.notes.append("rename was applied to the reference's names, where it matches more")
    elif forward == target:
        found.notes.append("rename changed none of the target's names")
    for spelling, uses in Counter(forward.values()).items():
        if uses > 1:
            first, second, *_ = (name for name in forward if forward[name] == spelling)
            raise UsageError(f"rename gives both {first!r} and {second!r} the name {spelling!r}.")
    return found


def is_wrapper(prefix: str) -> bool:
    """Tell whether a prefix consists only of the parts that wrappers add."""
    return set(_SEPARATOR.split(prefix)[:-1]) <= {*_WRAPPERS, *WRAPPER_ATTRIBUTES}


def split_number(name: str) -> tuple[str, int]:
    """Split a layer's name such as ``dense_2`` into its stem and its number, which is else 0."""
    found = re.fullmatch(r"(.*)_(\d{1,9})", name)
    return (found[1], int(found[2])) if found else (name, 0)


def _as_function(rename: Rename) -> Callable[[str], str | None]:
    """Turn ``rename`` into a function. A dict replaces the longest prefix that it lists."""
    if callable(rename):
        return rename
    if not isinstance(rename, Mapping) or not all(
        isinstance(text, str) for pair in rename.items() for text in pair
    ):
        raise UsageError("rename takes a dict of names or prefixes, or a function of a name.")

    def apply(name: str) -> str:
        # Prefixes end at a separator, so that "layer1" leaves "layer10" alone.
        cuts = [cut for found in re.finditer(r"[./\[_]", name) for cut in found.span()]
        for cut in (len(name), *reversed(cuts), 0):
            old, rest = name[:cut], name[cut:]
            if old in rename and not (old and rest.startswith("_")):
                return rename[old] + rest if rename[old] else rest.lstrip("./")
        return name

    def apply_within_wrappers(name: str) -> str:
        for prefix in _wrapper_chains(name, (*_WRAPPERS, *WRAPPER_ATTRIBUTES)):
            if (new := apply(name[len(prefix) :])) != name[len(prefix) :]:
                return prefix + new
        return name

    return apply_within_wrappers


def _renamed(names: _Spellings, function: Callable[[str], str | None]) -> _Spellings:
    renamed = {}
    for name in names:
        try:
            new = function(name)
        except LookupError:  # A table of one side's names is also asked about the other's.
            new = None
        if not isinstance(new, str | None):
            raise UsageError(f"rename must return a name, but gave {new!r} for {name!r}.")
        renamed[name] = name if new is None else new
    return renamed


def _match(target: _Spellings, reference: _Spellings) -> NamePairs:
    """Pair names as they are spelled, and without wrappers' prefixes if some are left over."""
    partners = _pair(target, reference)
    notes: list[str] = []
    if len(partners) < max(len(target), len(reference)):
        t, r = _without(target, WRAPPER_ATTRIBUTES), _without(reference, WRAPPER_ATTRIBUTES)
        stripped, dropped = _pair_by_prefix(t, r)
        if len(stripped) > len(partners):
            partners, notes = stripped, dropped
        # DataParallel can also wrap one part of a model.
        taken = set(partners.values())
        inner = _pair(_without(t, ("module",)), _without(r, ("module",)))
        partners |= {a: b for a, b in inner.items() if a not in partners and b not in taken}
    taken = set(partners.values())
    return NamePairs(
        [(partners[name], name) for name in reference if name in partners],
        [name for name in target if name not in taken],
        [name for name in reference if name not in partners],
        notes,
    )


def _pair_by_prefix(target: _Spellings, reference: _Spellings) -> tuple[dict[str, str], list[str]]:
    """Drop from each side the one prefix that pairs the most names. Return the pairs, and notes."""
    options = {
        (t, r): _pair(_stripped(target, t), _stripped(reference, r))
        for t, r in product(_prefixes(target), _prefixes(reference))
        if _may_drop(t, r)
    }
    ranks = {
        (t, r): (len(pairs), _all_have(target, t) and _all_have(reference, r))
        for (t, r), pairs in options.items()
    }
    top = max(ranks.values())
    leaders = [option for option in options if ranks[option] == top]
    t, r = min(leaders, key=lambda option: len("".join(option)))
    best = options[t, r]
    if any(options[leader] != best for leader in leaders):
        return options["", ""], []
    dropped = {"target": t, "reference": r}
    return best, [f"ignored the {side}'s prefix {text!r}" for side, text in dropped.items() if text]


def _all_have(names: _Spellings, prefix: str) -> bool:
    return all(spelling.startswith(prefix) for spelling in names.values())


def _may_drop(one: str, other: str) -> bool:
    """Tell whether these two prefixes may be ignored together.

    Only one of them may name a real layer, so that "encoder." never stands for "decoder.".
    """
    parts = [set(_SEPARATOR.split(prefix)[:-1]) for prefix in (one, other)]
    wrappers_only = all(side <= set(_WRAPPERS) for side in parts)
    return wrappers_only or any(side <= set(_CONTAINERS) for side in parts)


def _prefixes(names: _Spellings) -> list[str]:
    """List the prefixes worth dropping: chains of wrappers, and what all names in one share."""
    own = [name for name in names.values() if not _BESIDE.search(name)] or list(names.values())
    chains = {chain for name in own for chain in _wrapper_chains(name, _WRAPPERS)}
    found = {"", *chains}
    for chain in chains:
        within = [name for name in own if name.startswith(chain)]
        first, last = min(within), max(within)
        starts = (first[: separator.end()] for separator in _SEPARATOR.finditer(first))
        found.update(filter(last.startswith, starts))
    return sorted(found)


def _wrapper_chains(name: str, wrappers: tuple[str, ...]) -> list[str]:
    """Return each prefix of a name that consists of wrappers only, the empty one included."""
    chains = [""]
    for separator in _SEPARATOR.finditer(name):
        if name[len(chains[-1]) : separator.start()] not in wrappers:
            break
        chains.append(name[: separator.end()])
    return chains


def _stripped(names: _Spellings, prefix: str) -> _Spellings:
    return {name: spelling.removeprefix(prefix) for name, spelling in names.items()}


def _without(names: _Spellings, parts: tuple[str, ...]) -> _Spellings:
    """Remove these parts from anywhere in the dotted names."""
    return {
        name: ".".join(part for part in spelling.split(".") if part not in parts)
        for name, spelling in names.items()
    }


def _pair(target: _Spellings, reference: _Spellings) -> dict[str, str]:
    """Map the reference's names to the target's, where a spelling is unique on both sides."""
    t, r = _unique(target), _unique(reference)
    return {name: t[spelling] for spelling, name in r.items() if spelling in t}


def _unique(names: _Spellings) -> dict[str, str]:
    uses = Counter(names.values())
    return {spelling: name for name, spelling in names.items() if uses[spelling] == 1}
