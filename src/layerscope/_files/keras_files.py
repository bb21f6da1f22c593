"""Reads the weights in Keras and other HDF5 files, without building or running any model."""

import io
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from layerscope._errors import FormatError
from layerscope._files.checks import (
    MAX_HEADER_BYTES,
    check_expansion,
    check_fits,
    checked_info,
    damaged,
    open_archive,
    reporting_damage,
)
from layerscope._files.keras_names import DatasetNames
from layerscope._files.safetensors_files import parse_json
from layerscope._files.source import (
    STRAY_BYTES,
    Array,
    TensorInfo,
    TensorSource,
    dtype_named,
    is_numeric,
    keys_by_name,
    native_dtype,
)
from layerscope._util.optional import import_optional

# What h5py raises for a damaged file, besides the usual errors.
_HDF5_FAULTS = (KeyError, TypeError, OverflowError)
_WEIGHTS, _CONFIG, _METADATA = "model.weights.h5", "config.json", "metadata.json"


def read_hdf5(path: Path) -> TensorSource:
    """Open a ``.weights.h5`` file, the one in an unzipped ``.keras``, or any other HDF5 file."""
    folder, contents = path.parent, {path: _Slice(path)}
    if path.name != _WEIGHTS or not all((folder / f).is_file() for f in (_CONFIG, _METADATA)):
        return Hdf5Source(path, contents)
    _check_config_size((folder / _CONFIG).stat().st_size, folder)
    config = parse_json((folder / _CONFIG).read_bytes(), folder / _CONFIG)
    assets = (file for file in sorted((folder / "assets").rglob("*")) if file.is_file())
    return Hdf5Source(path, contents, config, [f.relative_to(folder).as_posix() for f in assets])


def read_keras_shards(index: Path, shards: Mapping[Path, Iterable[str]]) -> TensorSource:
    """Open sharded Keras weights. ``shards`` has the groups that the index puts in each file."""
    source = Hdf5Source(index, {path: _Slice(path) for path in shards})
    for path, groups in shards.items():
        held = {key.rpartition("/")[0] for key in source.datasets_in[path]}
        if lacking := [group for group in groups if group.strip("/") not in held]:
            raise damaged(path, f"it lacks {lacking[0]!r}, which the index puts there")
    return source


def read_keras(path: Path) -> TensorSource:
    """Open the HDF5 file of weights inside a ``.keras`` archive, without unpacking it."""
    with open_archive(path) as archive, reporting_damage(path):
        entries = [member.filename for member in archive.infolist() if not member.is_dir()]
        if _WEIGHTS not in entries:
            raise FormatError(f"{path} has no {_WEIGHTS}. Save the model again, with its defaults.")
        if len(set(entries)) < len(entries):
            raise damaged(path, "two of its members have the same name")
        _check_config_size(archive.getinfo(_CONFIG).file_size, path)
        config = parse_json(archive.read(_CONFIG), path)
        others = [name for name in entries if name not in (_WEIGHTS, _CONFIG, _METADATA)]
        return Hdf5Source(path, {path: _weights_in(archive, path)}, config, others)


def _check_config_size(size: int, path: Path) -> None:
    if size > MAX_HEADER_BYTES:
        raise FormatError(f"{path} has a {_CONFIG} of over {MAX_HEADER_BYTES:,} bytes.")


def _weights_in(archive: zipfile.ZipFile, path: Path) -> io.BytesIO | io.RawIOBase:
    member = archive.getinfo(_WEIGHTS)
    if member.compress_type != zipfile.ZIP_STORED:
        check_fits(member.file_size, _WEIGHTS, path)
        return io.BytesIO(archive.read(member))
    # HDF5 has no checksums of its own, and reading to the end checks the archive's.
    with archive.open(member) as weights:
        while weights.read(1 << 20):
            pass
    with path.open("rb") as file:
        # The lengths of the name and extra field that end the member's header.
        file.seek(member.header_offset + 26)
        lengths = np.frombuffer(file.read(4), "<u2").tolist()
        return _Slice(path, file.tell() + sum(lengths), member.file_size)


class _Slice(io.RawIOBase):
    """A range of a file's bytes, as a file of its own.

    Seeking in a zip member would read all that lies before the new place. A whole file is read
    this way too, since HDF5 would keep Keras from saving to a path that it has open itself.
    """

    def __init__(self, path: Path, start: int = 0, size: int | None = None) -> None:
        self._file = path.open("rb")
        self._start, self._at = start, 0
        self._size = path.stat().st_size if size is None else size

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._at)
        count = self._file.readinto(memoryview(buffer)[: max(self._size - self._at, 0)])
        self._at += count
        return count

    def close(self) -> None:
        self._file.close()
        super().close()


class Hdf5Source(TensorSource):
    """The numbers in an HDF5 file or in its shards, under the names that they have in a run.

    ``others`` are the files that were saved with the weights. An attribute that holds numbers is
    the tensor ``path@attribute``.

    Attributes:
        records: What the file says of each tensor.
        is_legacy: Whether the file lists its layers, as Keras did before version 3.
        guessed: The names in which a layer's position stands for its name.
        datasets_in: The keys of each shard's datasets.
    """

    def __init__(
        self,
        path: Path,
        contents: Mapping[Path, io.BytesIO | io.RawIOBase],
        config: Any = None,
        others: Iterable[str] = (),
    ) -> None:
        self._h5py = import_optional("h5py", "keras", "Keras files")
        self._path = path
        self._depend_on(*dict.fromkeys([path, *contents]))
        # For each key, its file's root, its object's path, and the attribute if it is one.
        self._places: dict[str, tuple[Any, str, str | None]] = {}
        self._stored: dict[str, TensorInfo] = {}
        self._groups: dict[str, dict[str, Any]] = {}
        self._skipped = {name: "text" for name in others if name.endswith((".txt", ".json"))}
        self._unread = {
            name: "it is a file beside the weights, which may hold more"
            for name in others
            if name not in self._skipped
        }
        self.datasets_in = {file: self._scan(file, content) for file, content in contents.items()}
        held = sum(file.stat().st_size for file in contents)
        check_expansion(held, sum(info.nbytes for info in self._stored.values()), path)

        with reporting_damage(path, *_HDF5_FAULTS):
            if isinstance(text := self._groups[""].get("model_config"), str | bytes):
                config = parse_json(text.encode() if isinstance(text, str) else text, path)
            dtypes = {key: info.dtype for key, info in self._stored.items()}
            naming = DatasetNames(self._groups, dtypes, config)
            named = {key: naming.of(key) for key in self._stored}
        self._keys = keys_by_name({key: found.name for key, found in named.items()})
        self.is_legacy = naming.is_legacy
        self.records = {name: named[key].record for name, key in self._keys.items()}
        self.guessed = {name for name, key in self._keys.items() if named[key].guessed}
        infos = {name: self._stored[key] for name, key in self._keys.items()}
        aliases = {key: name for name, key in self._keys.items() if key != name}
        super().__init__(str(path), infos, aliases, self._skipped, self._unread)

    def _read(self, name: str) -> Array:
        info = self.info(name)
        check_fits(info.nbytes, name, self._path)
        root, key, attribute = self._places[self._keys[name]]
        with reporting_damage(self._path, *_HDF5_FAULTS):
            values = np.asarray(root[key][...] if attribute is None else root[key].attrs[attribute])
        return values.view(info.dtype) if values.dtype.kind == "V" else values

    def _scan(self, file: Path, content: io.BytesIO | io.RawIOBase) -> list[str]:
        """Account for every object, attribute and byte of one file. Return its datasets' keys."""
        datasets = []
        with reporting_damage(file, *_HDF5_FAULTS):
            root = self._h5py.File(content, "r")
            for key, item in self._objects(root):
                texts = {}
                for name in item.attrs:
                    stored = item.attrs.get_id(name)
                    if self._h5py.check_string_dtype(stored.dtype):
                        texts[name] = item.attrs[name]
                    elif stored.shape is not None and 0 not in stored.shape:
                        self._add(f"{key}@{name}", (root, key or "/", name), stored, stored.dtype)
                if isinstance(item, self._h5py.Group):
                    self._groups.setdefault(key, {}).update(texts)
                elif isinstance(item, self._h5py.Dataset):
                    datasets.append(key)
                    self._add(key, (root, key, None), item, _dtype_of(item, texts))
            if (spare := _bytes_past_the_end(content)) > 0:
                self._unread[STRAY_BYTES] = f"{spare:,} bytes follow the data in {file.name}"
        return datasets

    def _add(
        self, key: str, place: tuple[Any, str, str | None], item: Any, dtype: np.dtype[Any]
    ) -> None:
        if self._places.setdefault(key, place) is not place:
            raise damaged(self._path, f"it holds {key!r} twice")
        if item.shape is None:
            self._skipped[key] = "empty"
        elif is_numeric(dtype):
            self._stored[key] = checked_info(item.shape, native_dtype(dtype), key, self._path)
        elif self._h5py.check_string_dtype(dtype):
            self._skipped[key] = "text"
        else:
            self._unread[key] = f"its type, {dtype}, is no plain number"

    def _objects(self, root: Any) -> Iterator[tuple[str, Any]]:
        """Yield every group and dataset with its key, and refuse any that lies in another file."""
        keys: list[str] = []
        root.visit_links(keys.append)
        for key in keys:
            if isinstance(root.get(key, getlink=True), self._h5py.ExternalLink):
                raise self._points_elsewhere(key)
        yield "", root
        for key in keys:
            item = root[key]
            if isinstance(item, self._h5py.Dataset) and (item.external or item.is_virtual):
                raise self._points_elsewhere(key)
            yield key, item

    def _points_elsewhere(self, key: str) -> FormatError:
        return FormatError(
            f"{key!r} in {self._path} points into another file, which layerscope does not follow. "
            "Save the weights in one file."
        )


def _bytes_past_the_end(content: io.BytesIO | io.RawIOBase) -> int:
    """Count the bytes after the end that the superblock gives, which is its third address."""
    content.seek(0)
    head = content.read(128) or b""
    width, first = (head[13], 24 + 4 * head[8]) if head[8] < 2 else (head[9], 12)
    end = int.from_bytes(head[first + 2 * width : first + 3 * width], "little")
    return content.seek(0, io.SEEK_END) - end


def _dtype_of(dataset: Any, texts: Mapping[str, Any]) -> np.dtype[Any]:
    """Return a dataset's real dtype.

    Keras stores bfloat16 as two raw bytes, and only its newer format puts the name beside them.
    """
    stored: np.dtype[Any] = dataset.dtype
    is_raw = stored.kind == "V" and stored.names is None and stored.subdtype is None
    meant = dtype_named(str(texts.get("dtype", "bfloat16"))) if is_raw else None
    return meant if meant is not None and meant.itemsize == stored.itemsize else stored
