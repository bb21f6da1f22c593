"""Reads the header of a binary file, and refuses any length that leads past the file's end."""

import os
import struct
from pathlib import Path
from typing import IO, Any

from layerscope._files.checks import MAX_HEADER_BYTES, damaged


class Cursor:
    """A position in an open file. ``order`` is the byte order, as `struct` spells it."""

    def __init__(self, file: IO[bytes], path: Path, order: str) -> None:
        self.path, self.order, self.at = path, order, 0
        self.size = os.fstat(file.fileno()).st_size
        self._file = file

    def need(self, nbytes: int) -> None:
        """Refuse the file unless it has this many more bytes."""
        if nbytes > self.size - self.at:
            raise damaged(self.path, f"it has {self.size:,} bytes, and claims {self.at + nbytes:,}")

    def skip(self, nbytes: int) -> None:
        """Move on without reading."""
        self.need(nbytes)
        self.at += nbytes

    def take(self, nbytes: int) -> bytes:
        """Read the next bytes."""
        self._file.seek(self.at)
        self.skip(nbytes)
        return self._file.read(nbytes)

    def text(self, nbytes: int) -> str:
        """Read a name or other text."""
        if nbytes > MAX_HEADER_BYTES:
            raise damaged(self.path, f"it claims a text of {nbytes:,} bytes")
        return self.take(nbytes).decode(errors="backslashreplace")

    def number(self, code: str) -> Any:
        """Read one number, of the type that `struct` knows by this code."""
        return struct.unpack(self.order + code, self.take(struct.calcsize(self.order + code)))[0]
