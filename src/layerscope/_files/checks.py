"""Checks that protect every reader from damaged files, and from sizes that cannot be true.

They run before any memory is taken. Zip archives are opened here too, since npz, PyTorch and Keras
files all are such.
"""

import functools
import math
import os
import struct
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from layerscope._errors import FormatError, LayerscopeError, NotFoundError
from layerscope._files.source import STRAY_BYTES, TensorInfo

MAX_HEADER_BYTES = 100_000_000
_MAX_AXES = 32
# Deflate cannot shrink anything further than this.
_DEFLATE_RATIO = 1040
# A file that expands by more than this factor, and beyond this size, is taken for a zip bomb.
_BOMB_RATIO = 200
_BOMB_BYTES = 1 << 30


def damaged(path: Path | str, reason: object) -> FormatError:
    """Return the error for a file that is damaged or cut short."""
    return FormatError(
        f"{path} is damaged or cut short: {str(reason).rstrip('.'):.300}. Get a fresh copy."
    )


def checked_info(shape: Any, dtype: np.dtype[Any], name: str, path: Path) -> TensorInfo:
    """Return a tensor's shape and dtype, unless the shape that the file claims is impossible."""
    if not (
        isinstance(shape, list | tuple)
        and len(shape) <= _MAX_AXES
        and all(type(length) is int and length >= 0 for length in shape)
        and math.prod(filter(None, shape)) * dtype.itemsize < 1 << 62
    ):
        raise damaged(path, f"{name!r:.80} claims the impossible shape {shape!r:.80}")
    return TensorInfo(tuple(shape), dtype)


def check_fits(nbytes: int, name: str, where: Path | str) -> None:
    """Refuse a tensor that is larger than the memory of the machine or container."""
    if nbytes > _BOMB_BYTES and nbytes > _memory():
        raise FormatError(
            f"{name!r} in {where} would take {nbytes:,} bytes, and this machine or container has "
            f"{_memory():,}."
        )


def check_expansion(packed: int, unpacked: int, path: Path) -> None:
    """Refuse a compressed file that would expand to an absurd size."""
    if unpacked > _BOMB_BYTES and unpacked > _BOMB_RATIO * packed:
        raise FormatError(
            f"{path} would expand from {packed:,} to {unpacked:,} bytes. Past 1 GiB, the limit is "
            f"{_BOMB_RATIO} times the stored size. If the file is sound, save it uncompressed."
        )


def check_archive(archive: zipfile.ZipFile, path: Path, size: int | None = None) -> None:
    """Refuse a zip archive that is encrypted, repeats a name, or claims more than it can hold.

    ``size`` is the archive's, if that is not the whole file.
    """
    size, members = size or path.stat().st_size, archive.infolist()
    ratios = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: _DEFLATE_RATIO}
    for name, uses in Counter(member.filename for member in members).items():
        if uses > 1:
            raise FormatError(f"{path} holds {uses} entries named {name!r}. Save it again.")
    for member in members:
        if member.flag_bits & 1 or member.compress_type not in ratios:
            raise FormatError(
                f"{path} is encrypted, or compressed with something other than deflate. "
                "Pack it again as a plain zip archive."
            )
        if member.file_size > ratios[member.compress_type] * member.compress_size:
            claim = f"claims {member.file_size:,} bytes, and holds {member.compress_size:,}"
            raise damaged(path, f"{member.filename!r} {claim}")
    if sum(member.compress_size for member in members) > size:
        raise damaged(path, f"its members claim more than its {size:,} bytes")
    check_expansion(size, sum(member.file_size for member in members), path)


def stray_bytes(
    archive: zipfile.ZipFile, path: Path, part: IO[bytes] | None = None
) -> dict[str, str]:
    """Return an entry for ``unread`` if a zip archive has bytes outside its members.

    Saving twice to one open file does that, and leaves only the last save listed. ``part`` has the
    archive's bytes if they are not the whole file, and is closed.
    """
    stray = {STRAY_BYTES: "the archive has bytes that belong to none of its members"}
    end = slack = 0
    with reporting_damage(path, struct.error), part or path.open("rb") as file:
        for member in sorted(archive.infolist(), key=lambda member: member.header_offset):
            if member.header_offset > end + slack:
                return stray
            # A member's header ends with the lengths of its name and of its extra field.
            file.seek(member.header_offset + 26)
            end = sum(struct.unpack("<HH", file.read(4))) + file.tell() + member.compress_size
            # This flag means that the member's sizes follow it.
            slack = 24 if member.flag_bits & 8 else 0
        file.seek(end)
        is_listed_next = (b"PK\1\2" if end else b"PK\5\6") in file.read(slack + 4)
        file.seek(-22 - len(archive.comment), 2)
        return {} if is_listed_next and file.read(4) == b"PK\5\6" else stray


@functools.cache
def _memory() -> int:
    from layerscope._system.limits import ResourceLimits  # Loads psutil, which few files need.

    return ResourceLimits().memory_bytes


_FAULTS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError)


@contextmanager
def reporting_damage(path: Path, *also: type[Exception]) -> Iterator[None]:
    """Turn the errors that libraries raise for a damaged file, and ``also`` these, into ours."""
    faults = _FAULTS + also
    try:
        yield
    except LayerscopeError:
        raise
    except faults as error:
        # TensorFlow's errors keep their plain text in `message`.
        raise damaged(path, getattr(error, "message", str(error)) or "it ends early") from error


def open_archive(path: Path) -> zipfile.ZipFile:
    """Open a zip archive, and check its list of members."""
    with reporting_damage(path):
        if not zipfile.is_zipfile(path):
            raise damaged(path, "the list of contents at the archive's end is missing")
        archive = zipfile.ZipFile(path)
    check_archive(archive, path)
    return archive


def check_confined(file: Path, folder: Path, main: Path) -> None:
    """Refuse a part of a model that is missing, or is not a plain file within the model's folder.

    In the Hugging Face cache every file is a link, so a link may also lead to where the model's
    ``main`` file really is.
    """
    real, home = Path(os.path.realpath(file)), Path(os.path.realpath(main)).parent
    named_within = Path(os.path.abspath(file)).is_relative_to(os.path.abspath(folder))
    if not (named_within and (real.is_relative_to(folder.resolve()) or real.parent == home)):
        raise FormatError(f"{main} needs {file}, which leads outside its folder. Copy it there.")
    if not real.is_file():
        raise NotFoundError(f"{main} needs {file}, which is missing or is not a plain file.")
