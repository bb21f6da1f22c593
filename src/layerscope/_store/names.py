"""Turns the kinds and names that a user asks for into the ones that are stored."""

from collections.abc import Iterable, Sequence

from layerscope._errors import UsageError, did_you_mean
from layerscope._patterns import is_pattern, matcher
from layerscope._store.events import Catalog, role_of
from layerscope._store.reader import RunReader
from layerscope._summary.schema import KINDS

# For each stored kind and name, the names under which its rows were asked for.
Matches = dict[tuple[str, str], list[str]]


def as_strings(value: str | Iterable[str], argument: str) -> list[str]:
    values = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(item, str) for item in values):
        raise UsageError(f"{argument} must be a string or a list of strings; got {value!r:.80}.")
    return [str(item) for item in values]


def parse_kinds(kind: str | Iterable[str] | None) -> list[str]:
    kinds = list(KINDS) if kind is None else as_strings(kind, "kind")
    for word in kinds:
        if word not in KINDS:
            raise UsageError(
                f"Unknown kind {word!r:.80}.{did_you_mean(word, KINDS)} "
                f"The kinds are {', '.join(KINDS)}."
            )
    return list(dict.fromkeys(kinds))


def match_names(
    reader: RunReader, catalog: Catalog, kinds: Sequence[str], asked: Sequence[str]
) -> Matches:
    """Resolve exact names, aliases and globs. A name that exists is never taken as a glob."""
    known: dict[tuple[str, str], list[str]] = {
        (kind, name): catalog.aliases(role, name)
        for role, name in catalog.tensors
        for kind in kinds
        if role_of(kind) == role
    }
    if any(map(is_pattern, asked)):
        known = {key: [] for key in reader.names(kinds)} | known
    owners = {(kind, alias): name for (kind, name), aliases in known.items() for alias in aliases}
    owners |= {(kind, name): name for kind, name in known}

    matches: Matches = {}
    for text in asked:
        if not is_pattern(text) or any((kind, text) in owners for kind in kinds):
            found = [((kind, owners.get((kind, text), text)), text) for kind in kinds]
        else:
            fits = matcher([text])
            found = [
                (key, shown)
                for key, aliases in known.items()
                if (shown := next(filter(fits, [key[1], *aliases]), None)) is not None
            ]
        for key, shown in found:
            if shown not in matches.setdefault(key, []):
                matches[key].append(shown)
    return matches
