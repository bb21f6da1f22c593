"""A local run whose links and stored paths cannot lead out of the folder that is served."""

import os

import pyarrow as pa

from layerscope._errors import StorageError
from layerscope._store.folder import LocalFolder

_OUTSIDE = "it leads outside the folder that is served"


def is_inside(path: str, root: str) -> bool:
    """``root`` has no links in it."""
    return os.path.join(os.path.realpath(path), "").startswith(os.path.join(root, ""))


class ConfinedFolder(LocalFolder):
    def __init__(self, path: str, root: str) -> None:
        super().__init__(path)
        self._root = root

    def list(self, directory: str = "") -> dict[str, int]:
        return super().list(self._checked(directory))

    def open(self, name: str) -> pa.NativeFile:
        return super().open(self._checked(name))

    def read(self, name: str) -> bytes:
        return super().read(self._checked(name))

    def check_tree(self, directory: str) -> None:
        """Check the files that another library opens by itself."""
        for parent, folders, files in os.walk(os.path.join(self.path, directory)):
            for path in (parent, *(os.path.join(parent, name) for name in folders + files)):
                if os.path.islink(path) and not is_inside(path, self._root):
                    raise StorageError(f"Cannot read {path}: {_OUTSIDE}.")

    def _checked(self, name: str) -> str:
        if not is_inside(os.path.join(self.path, name), self._root):
            raise PermissionError(_OUTSIDE)
        return name
