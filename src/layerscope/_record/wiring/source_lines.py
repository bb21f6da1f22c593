"""Finds the line of the user's code behind a call, and names it without any local folder."""

import os
import sys
from collections.abc import Iterable
from functools import cache, lru_cache
from pathlib import PurePath
from types import FrameType

_FRAMEWORKS = {
    *("torch", "keras", "tf_keras", "tensorflow"),
    *("jax", "jaxlib", "flax", "optax", "contextlib"),
}
# The demo's model stands for the user's code.
_DEMO = "layerscope._cli.demo"
_FIT = os.path.join("layerscope", "_record", "keras", "fit.py")


def is_users(frame: FrameType) -> bool:
    """Tell whether a frame runs code that is neither a framework's nor layerscope's."""
    return _is_users_module(frame.f_globals.get("__name__"))


def calling_line(frame: FrameType | None) -> str | None:
    """Return the innermost line of the user's at or around a frame, as in "train.py:12"."""
    while frame is not None and not is_users(frame):
        frame = frame.f_back
    return None if frame is None else line_name(frame.f_code.co_filename, frame.f_lineno)


def is_users_file(file: str) -> bool:
    """Tell whether a file is neither a framework's, nor layerscope's, nor Python's own."""
    return not file.startswith(("<frozen", *_library_folders(len(sys.modules))))


def first_users_line(lines: Iterable[tuple[str, int]]) -> str | None:
    """Return the first of a stack's files and lines, innermost first, that is the user's.

    The search ends where ``fit`` calls the step, since the line of ``fit`` tells nothing.
    """
    for file, line in lines:
        if file.endswith(_FIT):
            break
        if is_users_file(file):
            return line_name(file, line)
    return None


@lru_cache(maxsize=1)
def _library_folders(_modules: int) -> tuple[str, ...]:
    """Return the loaded frameworks' folders and files. More modules may mean more of them."""
    names = (*_FRAMEWORKS, "layerscope", "chex", "functools")
    files = filter(None, (getattr(sys.modules.get(name), "__file__", None) for name in names))
    return tuple(file.removesuffix("__init__.py") for file in files)


def line_name(file: str, line: int) -> str:
    """Return a file and a line as a run stores them."""
    return f"{_shareable(file)}:{line}"


@cache
def _is_users_module(name: object) -> bool:
    package = str(name).partition(".")[0]
    return str(name).startswith(_DEMO) if package == "layerscope" else package not in _FRAMEWORKS


@cache
def _shareable(file: str) -> str:
    """Return a file's path within its library or the working directory, or else only its name."""
    path, home = PurePath(file), PurePath(os.getcwd())
    if "site-packages" in path.parts:
        return "/".join(path.parts[path.parts.index("site-packages") + 1 :])
    # From a folder as high as /home, the path would hold the user's name.
    is_inside = path.is_relative_to(home) and len(home.parts) > 2
    return path.relative_to(home).as_posix() if is_inside else path.name
