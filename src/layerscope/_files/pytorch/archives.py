"""Finds the bytes of a zip archive's members, also where the archive lies within another file."""

import functools
import io
import mmap
import struct
import zipfile
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from layerscope._files.checks import check_archive, check_fits, reporting_damage, stray_bytes
from layerscope._files.source import Array

# Mapping a few bytes costs more than reading them.
_MAP_FROM_BYTES = 1 << 18
_LOCAL_HEADER = struct.Struct("<4s22xHH")


def reading(path: Path | str) -> AbstractContextManager[None]:
    """Report as damage whatever values of the wrong kind make a reader trip over."""
    faults = TypeError, LookupError, AttributeError, ArithmeticError, MemoryError, struct.error
    return reporting_damage(Path(path), *faults)


class Span(NamedTuple):
    """A run of bytes that is read only when it is needed.

    Attributes:
        home: The file that it is in, or a function that returns the bytes that it is in.
        start: Where it begins there.
        size: Its length.
    """

    home: Path | Callable[[], bytes]
    start: int
    size: int

    @classmethod
    def of(cls, whole: Path | bytes) -> "Span":
        """Return the whole of a file, or of some bytes."""
        if isinstance(whole, Path):
            return cls(whole.absolute(), 0, whole.stat().st_size)
        return cls(lambda: whole, 0, len(whole))

    def part(self, start: int, size: int) -> "Span":
        """Return some of the bytes, which must all be there."""
        if not 0 <= start <= start + size <= self.size:
            raise ValueError(f"it claims bytes up to {start + size:,} of {self.size:,}")
        return Span(self.home, self.start + start, size)

    def array(self) -> Array:
        """Return the bytes as a read-only array. Many bytes of a file are mapped, not read."""
        if not isinstance(self.home, Path):
            return np.frombuffer(self.home(), np.uint8, self.size, self.start)
        with self.home.open("rb", buffering=0) as file:
            if self.size < _MAP_FROM_BYTES:
                file.seek(self.start)
                return np.frombuffer(file.read(self.size), np.uint8, self.size)
            lead = self.start % mmap.ALLOCATIONGRANULARITY
            pages = mmap.mmap(
                file.fileno(), lead + self.size, access=mmap.ACCESS_READ, offset=self.start - lead
            )
        return np.frombuffer(pages, np.uint8, self.size, lead)

    def head(self, count: int) -> bytes:
        """Return the first bytes, or all if there are fewer."""
        return self.part(0, min(count, self.size)).array().tobytes()

    def open(self) -> IO[bytes]:
        """Return the bytes as a file of their own."""
        home = self.home
        whole = home.open("rb", buffering=0) if isinstance(home, Path) else io.BytesIO(home())
        return io.BufferedReader(_Window(whole, self))


class _Window(io.RawIOBase):
    """A span of an open file, as a file."""

    def __init__(self, whole: IO[bytes], span: Span) -> None:
        self._whole, self._span, self._position = whole, span, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        if (position := offset + (0, self._position, self._span.size)[whence]) < 0:
            raise OSError("it points to before its start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        self._whole.seek(self._span.start + self._position)
        data = self._whole.read(max(0, min(len(buffer), self._span.size - self._position)))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._whole.close()
        super().close()


class Archive:
    """A zip archive, which notes the members that were taken so that none is overlooked.

    PyTorch puts all members into one folder of any name. The names here are without it.
    """

    def __init__(self, span: Span, path: Path) -> None:
        self.path, self.size = path, span.size
        self._members: dict[str, Span] = {}
        self._taken: set[str] = set()
        # Many tensors in a row may be views of one member.
        inflate = functools.lru_cache(maxsize=1)(functools.partial(_inflate, path))
        with span.open() as file, zipfile.ZipFile(file) as archive:
            check_archive(archive, path, span.size)
            members = archive.infolist()
            self.stray = stray_bytes(archive, path, span.open())
            root = members[0].filename.partition("/")[0] + "/"
            root = root if all(member.filename.startswith(root) for member in members) else ""
            for member in (member for member in members if not member.is_dir()):
                file.seek(member.header_offset)
                magic, *lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
                name = member.filename.removeprefix(root)
                if magic != b"PK\3\4":
                    raise ValueError(f"its member {name!r} is not where it is said to be")
                stored = span.part(file.tell() + sum(lengths), member.compress_size)
                if member.compress_type != zipfile.ZIP_STORED:
                    unpack = functools.partial(inflate, stored, member.file_size, name)
                    stored = Span(unpack, 0, member.file_size)
                self._members[name] = stored

    def __contains__(self, name: str) -> bool:
        return name in self._members

    def take(self, name: str) -> Span:
        """Return a member, which is then accounted for."""
        if name not in self:
            raise ValueError(f"its member {name!r} is missing")
        self._taken.add(name)
        return self._members[name]

    def left(self) -> list[str]:
        """Return the names of the members that have not been taken."""
        return [name for name in self._members if name not in self._taken]

    @functools.cached_property
    def is_big_endian(self) -> bool:
        """Whether the archive says that its tensors have their highest bytes first."""
        return "byteorder" in self and self.take("byteorder").head(8) == b"big"


def _inflate(path: Path, packed: Span, size: int, name: str) -> bytes:
    check_fits(size, name, path)
    data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed.array().data, size + 1)
    if len(data) != size:
        raise ValueError(f"its member {name!r} does not have the size that it claims")
    return data
