"""Reads the configs of OmegaConf and Hydra, without running their resolvers."""

import re
import sys
from typing import Any

from layerscope._frameworks.identify import loaded_class
from layerscope._frameworks.private_names import Feature

_ROOT = Feature("OmegaConf", "the references between a config's values")
_REFERENCE = re.compile(r"\$\{(\.*)([\w.-]+)\}")
_MOST_HOPS = 10


def is_omegaconf(value: Any) -> bool:
    """Tell whether a value is a ``DictConfig`` or a ``ListConfig``."""
    return issubclass(type(value), loaded_class("omegaconf", "Container"))


def without_resolvers(config: Any) -> Any:
    """Return a config as dicts and lists, in which only ``${other.key}`` is resolved.

    Any other interpolation stays text, since a resolver may read the environment or run code.
    """
    to_container = sys.modules["omegaconf"].OmegaConf.to_container
    own = to_container(config, resolve=False)
    root = None
    with _ROOT.attempt():
        whole = config._get_root()
        root = own if whole is config else to_container(whole, resolve=False)
    return _resolved(own, [], root)


def _resolved(value: Any, parents: list[Any], root: Any) -> Any:
    if isinstance(value, dict):
        return {key: _resolved(item, [*parents, value], root) for key, item in value.items()}
    if isinstance(value, list):
        return [_resolved(item, [*parents, value], root) for item in value]
    target = value
    for _ in range(_MOST_HOPS):
        if not (isinstance(target, str) and (match := _REFERENCE.fullmatch(target))):
            break
        up = len(match[1])
        if up > len(parents):
            return value
        *parents, target = parents[: len(parents) - up + 1] if up else [root]
        for key in match[2].split("."):
            if not (isinstance(target, dict) and key in target):
                return value
            parents, target = [*parents, target], target[key]
    return value if target is value or isinstance(target, dict | str) else target
