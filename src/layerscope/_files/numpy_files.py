"""Reads and writes npy and npz files, and reads Equinox's, which are streams of npy arrays."""

import functools
import io
import itertools
import tokenize
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from layerscope._errors import FormatError, UsageError
from layerscope._files.checks import (
    MAX_HEADER_BYTES,
    check_fits,
    checked_info,
    damaged,
    open_archive,
    reporting_damage,
    stray_bytes,
)
from layerscope._files.raw import Extent, RawSource, write_values
from layerscope._files.source import (
    STRAY_BYTES,
    Array,
    TensorInfo,
    TensorSource,
    array_blocks,
    dtype_named,
    is_extended,
    is_numeric,
    is_text,
    native,
    native_dtype,
)

NPY_MAGIC = npy.MAGIC_PREFIX
_TEXT_FILES = (".json", ".md", ".txt", ".yaml", ".yml")
# NumPy refuses a header of more than 10,000 bytes, but only after it has read it all.
_HEADER_BYTES = 10_240
_READ_BYTES = 1 << 20
_MAX_NAME_BYTES = 65_000


def read_npy(path: Path) -> TensorSource:
    """Open a stream of npy arrays, which are named ``arr_0``, ``arr_1`` and so on.

    Most have one array. Equinox writes one for each leaf, and by custom a line of JSON before them.
    """
    size, arrays = path.stat().st_size, _Arrays()
    with path.open("rb") as file:
        if file.peek(1).startswith(b"{"):
            file.readline(MAX_HEADER_BYTES)
            arrays.skipped["(header)"] = "a line of JSON"
        for number in itertools.count():
            if (start := file.tell()) == size:
                break
            if file.read(len(NPY_MAGIC)) != NPY_MAGIC:
                arrays.unread[STRAY_BYTES] = f"the last {size - start:,} bytes are not an array"
                break
            file.seek(start)
            extent = _read_header(file, size - start, name := f"arr_{number}", path)
            arrays.add(name, extent._replace(offset=start + extent.offset))
            if extent.dtype.hasobject:
                arrays.unread[name] += ", so nothing after it is read either"
                break
            file.seek(start + extent.offset + extent.info.nbytes)
    if not arrays.extents:
        reasons = [*arrays.unread.values(), *(f"it is {what}" for what in arrays.skipped.values())]
        raise FormatError(f"{path} holds no array of numbers: {reasons[0]}.")
    source = _with_fields(RawSource(path, arrays.extents, None, arrays.skipped, arrays.unread))
    source._is_nameless = len(arrays.extents) > 1 or path.suffix.lower() == ".eqx"
    return source


def read_npz(path: Path) -> TensorSource:
    """Open an npz archive."""
    return _with_fields(_NpzSource(path))


class _Arrays:
    """A file's arrays, sorted into those that are read, skipped and left unread."""

    def __init__(self) -> None:
        self.extents: dict[str, Extent] = {}
        self.skipped: dict[str, str] = {}
        self.unread: dict[str, str] = {}

    def add(self, name: str, extent: Extent) -> None:
        if extent.dtype.hasobject:
            self.unread[name] = "it is an object array, and reading it would run pickled code"
        elif is_numeric(extent.dtype) or (extent.dtype.names and extent.dtype.itemsize):
            self.extents[name] = extent
        else:
            self.leave_out(name, extent.dtype)

    def leave_out(self, name: str, dtype: np.dtype[Any]) -> None:
        if is_text(dtype):
            self.skipped[name] = f"an array of {dtype}"
        else:
            self.unread[name] = "it holds raw bytes, of a type that only layerscope.save records"


class _FieldSource(TensorSource):
    """Another source's arrays, with each field of a structured one as a tensor ``name.field``."""

    def __init__(self, arrays: TensorSource) -> None:
        self._arrays, self._fields = arrays, dict[str, tuple[str, ...]]()
        infos, others = {}, _Arrays()
        pending: list[tuple[tuple[str, ...], tuple[int, ...], np.dtype[Any]]]
        pending = [((name,), *arrays.info(name)) for name in reversed(list(arrays))]
        while pending:
            keys, shape, dtype = pending.pop()
            name, shape, dtype = ".".join(keys), shape + dtype.shape, dtype.base
            if dtype.names:
                pending += [((*keys, key), shape, dtype[key]) for key in reversed(dtype.names)]
            elif not is_numeric(dtype):
                others.leave_out(name, dtype)
            elif name in infos:
                raise FormatError(f"{arrays.description} holds two arrays named {name!r}.")
            else:
                self._fields[name], infos[name] = keys, TensorInfo(shape, native_dtype(dtype))
        skipped, unread = {**arrays.skipped, **others.skipped}, {**arrays.unread, **others.unread}
        super().__init__(arrays.description, infos, None, skipped, unread)
        self._depend_on(*arrays._files)

    def _read(self, name: str) -> Array:
        array, *fields = self._fields[name]
        return functools.reduce(lambda whole, key: whole[key], fields, self._arrays._read(array))

    def _read_blocks(self, name: str, elements: int) -> Iterator[Array]:
        if len(self._fields[name]) > 1:
            return super()._read_blocks(name, elements)
        return self._arrays._read_blocks(name, elements)


def _with_fields(source: TensorSource) -> TensorSource:
    has_fields = any(source.info(name).dtype.names for name in source)
    return _FieldSource(source) if has_fields else source


class _NpzSource(TensorSource):
    """The arrays of an npz archive, which are unpacked a block at a time."""

    def __init__(self, path: Path) -> None:
        self._depend_on(path)
        self._path = path
        self._archive = open_archive(path)
        members: dict[str, zipfile.ZipInfo] = {}
        arrays = _Arrays()
        for member in (member for member in self._archive.infolist() if not member.is_dir()):
            name = member.filename.removesuffix(".npy")
            if members.setdefault(name, member) is not member:
                raise FormatError(f"{path} holds two arrays named {name!r}. Save it again.")
            with reporting_damage(path), self._archive.open(member) as file:
                if name != member.filename or file.read(len(NPY_MAGIC)) == NPY_MAGIC:
                    file.seek(0)
                    arrays.add(name, extent := _read_header(file, member.file_size, name, path))
                    rest = member.file_size - extent.offset - extent.info.nbytes
                    if rest and not extent.dtype.hasobject:
                        arrays.unread[f"{name} {STRAY_BYTES}"] = f"{rest:,} bytes follow the array"
                elif name.lower().endswith(_TEXT_FILES):
                    arrays.skipped[name] = "a text file"
                else:
                    arrays.unread[name] = "it is a file in the archive that is not an array"
        self._members = {name: (members[name], at) for name, at in arrays.extents.items()}
        infos = {name: extent.info for name, extent in arrays.extents.items()}
        unread = arrays.unread | stray_bytes(self._archive, path)
        super().__init__(str(path), infos, None, arrays.skipped, unread)

    def _read(self, name: str) -> Array:
        extent = self._members[name][1]
        check_fits(extent.info.nbytes, name, self._path)
        flat = next(self._stream(name, extent.info.size or 1), np.empty(0, extent.dtype))
        return flat.reshape(extent.shape, order=extent.order)

    def _read_blocks(self, name: str, elements: int) -> Iterator[Array]:
        if self._members[name][1].order == "F":
            return array_blocks(self._read(name), elements)
        return map(native, self._stream(name, elements))

    def _stream(self, name: str, elements: int) -> Iterator[Array]:
        """Yield an array's values as they are stored, in flat blocks."""
        member, extent = self._members[name]
        size = extent.info.size
        with reporting_damage(self._path), self._archive.open(member) as file:
            file.read(extent.offset)
            for start in range(0, size, elements):
                block = np.empty(min(elements, size - start) * extent.dtype.itemsize, np.uint8)
                for at in range(0, len(block), _READ_BYTES):
                    part = block[at : at + _READ_BYTES]
                    if len(data := file.read(len(part))) < len(part):
                        raise damaged(self._path, f"{name!r} ends early")
                    part.data[:] = data
                yield block.view(extent.dtype)


def write_npy(source: TensorSource, path: Path) -> None:
    """Write a source's only tensor as an npy file."""
    if len(source) != 1:
        raise UsageError(
            f"An npy file holds one tensor, not {len(source)}. Choose one, or write an .npz file."
        )
    with path.open("wb") as file:
        _write_array(source, next(iter(source)), file)


def write_npz(source: TensorSource, path: Path) -> None:
    """Write tensors as an uncompressed npz archive."""
    members = {name: zipfile.ZipInfo(f"{name}.npy") for name in source}
    for name, member in members.items():
        if member.filename != f"{name}.npy" or len(name.encode()) > _MAX_NAME_BYTES:
            raise UsageError(f"An npz file cannot hold the name {name!r:.80}. Use .safetensors.")
    with zipfile.ZipFile(path, "w") as archive:
        for name, member in members.items():
            with archive.open(member, "w", force_zip64=True) as file:
                _write_array(source, name, file)


def _write_array(source: TensorSource, name: str, file: IO[bytes]) -> None:
    shape, dtype = source.info(name)
    # The header cannot name such a type, but a record's one field can.
    descr = (
        np.dtype([(dtype.name, f"u{dtype.itemsize}")]).descr if is_extended(dtype) else dtype.str
    )
    npy.write_array_header_1_0(file, {"descr": descr, "fortran_order": False, "shape": shape})
    write_values(source, name, file)


def _read_header(file: IO[bytes], size: int, name: str, path: Path) -> Extent:
    """Parse and check the header of an npy file of ``size`` bytes, and return where its
    values lie.
    """
    head = io.BytesIO(file.read(_HEADER_BYTES))
    try:
        first_version = npy.read_magic(head) == (1, 0)
        read = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
        shape, fortran, dtype = read(head)
    except (ValueError, TypeError, LookupError, SyntaxError, tokenize.TokenError) as error:
        raise damaged(path, f"the header of {name!r} cannot be read ({error})") from error
    except (RecursionError, MemoryError) as error:
        raise damaged(path, f"the header of {name!r} is nested too deeply") from error
    claimed, held = checked_info(shape, dtype, name, path).nbytes, size - head.tell()
    if claimed > held and not dtype.hasobject:
        raise damaged(path, f"{name!r} claims {claimed:,} bytes, and has {held:,}")
    return Extent(head.tell(), shape, _true_dtype(dtype), "F" if fortran else "C")


def _true_dtype(stored: np.dtype[Any]) -> np.dtype[Any]:
    """Return the bfloat16 or float8 type that raw bytes or a one-field record stand for, if any."""
    if stored.kind != "V":
        return stored
    # NumPy itself writes bfloat16, and no other number, as two raw bytes.
    fields = ("bfloat16",) if stored.names is None else stored.names
    meant = dtype_named(fields[0]) if len(fields) == 1 and stored.isnative else None
    if meant is not None and is_extended(meant) and meant.itemsize == stored.itemsize:
        return meant
    return stored
