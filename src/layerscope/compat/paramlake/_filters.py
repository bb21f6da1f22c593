"""ParamLake picks a layer by its own name or class, with all that lies inside it."""

import warnings
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from layerscope._errors import LayerscopeWarning
from layerscope._frameworks.keras.structure import Structure
from layerscope._patterns import matcher
from layerscope.compat.paramlake._config import Config


def layer_filters(config: Config, model: Any) -> dict[str, tuple[str, ...] | None]:
    """Return the patterns on paths that ``watch`` takes as ``include`` and ``exclude``."""
    places = [place for place in Structure({"": model}).places.values() if not place.is_root]

    def by_name(patterns: Sequence[str]) -> tuple[str, ...]:
        # The patterns themselves stay, for layers that the model makes when it is built.
        found = [place.layer.name for place in places if _matches(place.layer.name, patterns)]
        return _with_parts(start + name for name in (*patterns, *found) for start in ("", "*/"))

    include = by_name(config.include_layers) if config.include_layers else None
    if config.include_types:
        is_named = matcher(include or ["*"])
        include = _with_parts(
            place.path
            for place in places
            if _matches(type(place.layer).__name__, config.include_types) and is_named(place.path)
        )
    exclude = by_name(config.exclude_layers or ())
    is_in, is_out = matcher(["*"] if include is None else include), matcher(exclude)
    if places and not any(is_in(place.path) and not is_out(place.path) for place in places):
        warnings.warn(
            "include_layers, exclude_layers and include_types leave no layer to record. The model "
            f"has {', '.join(repr(place.path) for place in places[:6])}.",
            LayerscopeWarning,
            stacklevel=2,
        )
    return {"include": include, "exclude": exclude}


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _with_parts(paths: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(path + end for path in paths for end in ("", "/*")))
