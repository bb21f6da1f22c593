"""Looks at the user's running code: its files, and the configs in its variables.

A script usually reads its settings long before it calls ``watch``, so they are looked for where it
keeps them.
"""

import argparse
import inspect
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from dis import get_instructions
from functools import cache
from itertools import pairwise
from traceback import walk_stack
from types import FrameType
from typing import Any

from layerscope._frameworks.identify import loaded_class
from layerscope._frameworks.omegaconf import is_omegaconf
from layerscope._record.hparams.values import is_record

_WATCH = "layerscope._api.watch"
# These run the user's code, and have configs of their own. They may be installed anywhere.
_LAUNCHERS = {"hydra", "torch", "keras", "transformers", "lightning", "pytorch_lightning"}
_CONFIG_CLASS = re.compile(r"(Config|Cfg|Args|Arguments|Options|[Hh](yper)?[Pp]aram\w*)$")
_CONFIG_NAME = re.compile(r"(^|_)(config|cfg|conf|hparams|hyperparams|hyperparameters)$", re.I)
_RECORD_NAME = re.compile(r"(^|_)(args|opts?|options|settings|flags)$", re.I)


def is_users_file(file: object) -> bool:
    """Tell whether a file is the user's own, and not part of Python or of an installed library."""
    if not isinstance(file, str) or file.startswith(("<frozen", *_library_folders())):
        return False
    return not {"site-packages", "dist-packages"} & set(file.split(os.sep))


def main_file() -> str | None:
    """Return the file of the script that is running, unless that is a library's."""
    file = getattr(sys.modules.get("__main__"), "__file__", None)
    return file if is_users_file(file) else None


def variables() -> Iterator[tuple[str, Any]]:
    """Yield the variables of the user's running functions, innermost first, and then the globals.

    A library counts as the user's code if it is the program, or if it called ``watch`` itself.
    """
    main = getattr(sys.modules.get("__main__"), "__dict__", {})
    # Without this frame, or the list would be in a cycle that keeps the variables alive.
    frames = [frame for frame, _ in walk_stack(sys._getframe(1))]
    own = {_package(outer) for inner, outer in pairwise(frames) if _module(inner) == _WATCH}
    own = (own | {str(main.get("__package__")).partition(".")[0]}) - {"layerscope"}
    scopes = {}
    for frame in frames:
        is_users = _package(frame) not in _LAUNCHERS and is_users_file(frame.f_code.co_filename)
        if is_users or frame.f_globals is main or _package(frame) in own:
            scopes[id(frame.f_globals)] = frame.f_globals
            yield from _locals_of(frame).items()
        elif _module(frame) == "transformers.trainer":
            yield "trainer", _locals_of(frame).get("self")
    for scope in (scopes | {id(main): main}).values():
        yield from list(scope.items())


def configs_among(found: list[tuple[str, Any]]) -> list[Any]:
    """Return the configs in some variables, and in the attributes of a ``self`` or a trainer."""
    configs = {}
    for name, value in found:
        holds = name in ("self", "trainer") and not isinstance(value, type)
        for label, item in [(name, value), *(attributes_of(value).items() if holds else ())]:
            # A model's config is stored under a prefix, and only if that model is watched.
            if is_config(str(label), item) and not is_model_config(item):
                configs[id(item)] = item
    return list(configs.values())


def is_config(name: str, value: Any) -> bool:
    """Tell from a variable's name and type whether it holds settings."""
    # Not `isinstance`, which asks a lazy proxy for its class and so sets it off.
    kind = type(value)
    if name.startswith("_"):
        return False
    if issubclass(kind, argparse.Namespace) or is_omegaconf(value):
        return True
    if is_record(value):
        named = _CONFIG_NAME.search(name) or _RECORD_NAME.search(name)
        return bool(named or _CONFIG_CLASS.search(kind.__name__))
    return issubclass(kind, dict) and bool(_CONFIG_NAME.search(name))


def is_model_config(value: Any) -> bool:
    """Tell whether a value is the config of a Transformers model."""
    home = "transformers.configuration_utils"
    kinds = loaded_class(home, "PreTrainedConfig") or loaded_class(home, "PretrainedConfig")
    return issubclass(type(value), kinds)


def attributes_of(value: Any) -> dict[str, Any]:
    """Return a copy of an object's own attributes, without calling its ``__getattr__``."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


def _locals_of(frame: FrameType) -> dict[str, Any]:
    """Return a function's variables, and leave the function as it was.

    Before Python 3.13, ``f_locals`` refills the dict that the function's ``locals()`` returns. That
    dict then keeps each value alive until the function ends (PEP 667).
    """
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    if sys.version_info >= (3, 13):
        return dict(frame.f_locals)
    if "locals" in code.co_names and any(
        (each.opname, each.argval) == ("LOAD_GLOBAL", "locals") for each in get_instructions(code)
    ):
        return {}
    snapshot = frame.f_locals
    found = dict(snapshot)
    # A debugger writes the dict back into the variables.
    if frame.f_trace is None:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return found


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _package(frame: FrameType) -> str:
    return _module(frame).partition(".")[0]


@cache
def _library_folders() -> tuple[str, ...]:
    ours = os.path.dirname(str(sys.modules["layerscope"].__file__))
    folders = [ours, sysconfig.get_path("stdlib"), sysconfig.get_path("scripts")]
    return tuple(folder + os.sep for folder in folders)
