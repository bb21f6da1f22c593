"""`RunSearch`, which finds the runs under a folder or URL."""

import json
import os
import posixpath
import warnings
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

from layerscope._errors import LayerscopeWarning, NotFoundError
from layerscope._store.filesystem.folder import Folder, LocalFolder, open_folder
from layerscope._store.manifest import MANIFEST

ROOT_ID = "."
# Enough for Hydra's multirun/DATE/TIME/JOB/layerscope-runs/RUN.
_DEPTH = 6
# Of folders that are not runs.
_MOST_FOLDERS = 5000
_SKIPPED = ("node_modules", "__pycache__", "site-packages")
_RUN_FOLDERS = frozenset({"stats", "scalars", "events", "status", "hparams"})


class RunSearch:
    """The runs under a folder or URL, which may itself be a run, or not exist yet.

    A run's id is its path within that folder.

    Attributes:
        root: The folder that is searched.
        path: Its absolute path, or its URL.
    """

    def __init__(
        self, path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None
    ) -> None:
        self.root = open_folder(path, storage_options)
        self.path = self.root.path
        self._remote_folders = {ROOT_ID: self.root}

    def find(self) -> list[str]:
        """Return the ids of the runs, searching breadth first to a limited depth."""
        found, pending, budget = [], deque([""]), _MOST_FOLDERS
        while pending and budget:
            directory = pending.popleft()
            names, inner = self._look_in(directory)
            if self._is_run(directory, names):
                found.append(directory or ROOT_ID)
                continue
            budget -= 1
            if not directory or directory.count("/") + 1 < _DEPTH:
                wanted = (name for name in inner if name[:1] not in "." and name not in _SKIPPED)
                pending.extend(posixpath.join(directory, name) for name in sorted(wanted))
        if pending:
            warnings.warn(
                f"The search for runs in {self.path} ended after {_MOST_FOLDERS:,} folders, so "
                "some may be missing. Give a folder that is closer to them.",
                LayerscopeWarning,
                stacklevel=2,
            )
        return found

    def check(self, may_be_absent: bool = False) -> None:
        """Raise an error if the path is a file, or a local folder that does not exist."""
        if self.root.is_file():
            problem = "is a file"
        elif not (may_be_absent or self.root.remote or os.path.isdir(self.path)):
            problem = "does not exist"
        else:
            return
        raise NotFoundError(f"{self.path} {problem}. Give a run's folder, or one that holds runs.")

    def name(self, run: str) -> str:
        """Return the name to show for a run's id."""
        return posixpath.basename(self.path.replace("\\", "/")) or run if run == ROOT_ID else run

    def location(self, run: str) -> str:
        """Return the absolute path or the URL of a run's id."""
        if self.root.remote:
            return self.path if run == ROOT_ID else f"{self.path}/{run}"
        return os.path.normpath(os.path.join(self.path, run))

    def folder(self, run: str) -> Folder:
        """Return the folder of a run's id."""
        if not self.root.remote:
            return LocalFolder(self.location(run))
        if run not in self._remote_folders:
            self._remote_folders[run] = open_folder(self.location(run), self.root.storage_options)
        return self._remote_folders[run]

    def enters(self, entry: os.DirEntry[str]) -> bool:
        """Tell whether the search looks into a local folder.

        It skips a link to another place under the root, such as "latest", or a run would count
        twice.
        """
        return not entry.is_symlink() or not is_inside(entry.path, os.path.realpath(self.path))

    def _look_in(self, directory: str) -> tuple[Collection[str], list[str]]:
        """Return the names of all that a directory holds, and of the folders to search."""
        if self.root.remote:
            sizes = self.root.list(directory)
            return sizes, [name for name, size in sizes.items() if not size]
        try:
            with os.scandir(os.path.join(self.path, directory)) as listing:
                entries = list(listing)
        except PermissionError:
            message = f"Cannot search {self.location(directory)} for runs: permission denied."
            warnings.warn(message, LayerscopeWarning, stacklevel=3)
            return (), []
        except OSError:
            return (), []
        inner = [entry.name for entry in entries if _is_folder(entry) and self.enters(entry)]
        return {entry.name for entry in entries}, inner

    def _is_run(self, directory: str, names: Collection[str]) -> bool:
        """Tell whether a directory with these entries is a run, even one that cannot be read."""
        own = _RUN_FOLDERS.intersection(names)
        if MANIFEST not in names:
            return len(own) >= 3
        if own:
            return True
        # Other tools, such as Sacred, write a run.json too.
        try:
            content = json.loads(self.folder(directory or ROOT_ID).read(MANIFEST))
        except (OSError, ValueError, RecursionError):
            return True
        return isinstance(content, dict) and "format_version" in content


def is_inside(path: str, root: str) -> bool:
    """Whether a path, with its links followed, lies within ``root``, which must have no links."""
    return os.path.join(os.path.realpath(path), "").startswith(os.path.join(root, ""))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    # DirEntry.is_dir raises for a link that loops or may not be followed.
    return os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()
