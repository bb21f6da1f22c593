"""Finds the git commit of the user's code, and whether its tracked files have changed."""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from layerscope._record.hparams.program import main_file
from layerscope._record.hparams.values import Choice

_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_SECONDS = 2.0


def git_state() -> Iterator[dict[str, Any]]:
    """Yield the state of the repository around the script, or else the working directory."""
    with suppress(OSError, ValueError):
        start = Path(main_file() or ".").resolve()
        root = next((x for x in (start, *start.parents) if (x / ".git").exists()), None)
        if root and _COMMIT.fullmatch(commit := _head(root)):
            yield {"git_commit": Choice(commit), "git_dirty": _is_dirty(root)}


def _head(root: Path) -> str:
    """Return what HEAD points to. This reads the files, since many containers have no git."""
    own = root / ".git"
    if own.is_file():  # A worktree or a submodule.
        own = root / _read(own).removeprefix("gitdir: ")
    head = _read(own / "HEAD")
    if not head.startswith("ref: "):
        return head
    branch, common = head.removeprefix("ref: "), own / _read(own / "commondir")
    if loose := _read(common / branch):
        return loose
    packed = (line.partition(" ") for line in _read(common / "packed-refs").splitlines())
    return next((commit for commit, _, name in packed if name == branch), "")


def _read(file: Path) -> str:
    return file.read_text(errors="replace").strip() if file.is_file() else ""


def _is_dirty(root: Path) -> bool | None:
    """Tell whether a tracked file differs from the commit, or return None if git cannot say.

    A repository's config can have ``git status`` run programs: a file monitor, filters, a hook
    when the index is written, a fetch of missing objects, and the same in submodules. All are off.
    """
    if (names := _git(root, "config", "--list", "--name-only", "-z")) is None:
        return None
    filters = {name for name in names.split("\0") if name.startswith("filter.")}
    if any("=" in name for name in filters):  # `-c` could not name it.
        return None
    off = [word for name in filters for word in ("-c", f"{name}=")]
    status = ["status", "--porcelain", "--untracked-files=no", "--ignore-submodules=all"]
    changes = _git(root, *off, *status)
    return None if changes is None else bool(changes)


def _git(root: Path, *words: str) -> str | None:
    inherited = {name: x for name, x in os.environ.items() if not name.startswith("GIT_")}
    with suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(
            ["git", "-C", root, "--no-optional-locks", "-c", "core.fsmonitor=", *words],
            env=inherited | {"GIT_ALLOW_PROTOCOL": "", "GIT_NO_LAZY_FETCH": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS,
            check=True,
        )
        return os.fsdecode(done.stdout)
    return None
