"""`TensorSource`, the form in which every file, snapshot and model presents its tensors.

The helpers for dtypes and for cutting arrays into blocks, which all readers share, are here too.
"""

import importlib
import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerscope._errors import NotRecordedError, StorageError, UnsupportedError, did_you_mean
from layerscope._util.text import listed

Array = NDArray[Any]

# What a tensor without a name is called, as in `numpy.savez`.
UNNAMED = "arr_0"
# The name in `unread` for a part of a file that belongs to no entry.
STRAY_BYTES = "(stray bytes)"


class TensorInfo(NamedTuple):
    """A tensor's shape and dtype, as `TensorSource.info` returns them.

    Attributes:
        shape: The length of each axis.
        dtype: The NumPy dtype, in this machine's byte order.

    Examples:
        >>> layerscope.save({"w": [[1.0, 2.0]]}, "w.npz")
        >>> info = layerscope.load("w.npz").info("w")
        >>> info.shape, info.size, info.nbytes
        ((1, 2), 2, 16)
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]  # In native byte order.

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The number of bytes that the elements take."""
        return self.size * self.dtype.itemsize


class TensorSource(Mapping[str, Array]):
    """A read-only mapping of names to arrays, each read when it is asked for. `load` returns one.

    Attributes:
        description: Where the tensors come from.
        aliases: For a tensor's other names, the one under which its values are stored. Tied tensors
            are listed under each of their names; a format's own spellings of a name can only be
            looked up.
        skipped: For each entry that is known to hold no tensor, such as text, what it is.
        unread: For each entry that may hold a tensor but cannot be read, the reason. `compare` does
            not pass until these are excluded.

    Examples:
        >>> layerscope.save({"w": [1.0, 2.0]}, "w.npz")
        >>> tensors = layerscope.load("w.npz")
        >>> list(tensors), tensors["w"]
        (['w'], array([1., 2.]))
    """

    # The files that the tensors come from, and below, each one's size and time when it was opened.
    _files: tuple[Path, ...] = ()
    # Opens the same tensors in another process, where they are not in this one's memory.
    _reopen: "Callable[[], TensorSource] | None" = None
    # For an export, the same tensors as the exported model had them. See exports.py.
    _original: "TensorSource | None" = None
    _stamps: tuple[tuple[int, int] | None, ...] | None = None
    # A file that has only an order, and no names, is paired with a tree's leaves in JAX's order.
    _is_nameless = False
    _tree_order: Sequence[str] = ()
    # The skipped entries that are plain numbers, such as an optimizer's rate.
    _numbers: Mapping[str, Array] = MappingProxyType({})

    def __init__(
        self,
        description: str,
        infos: Mapping[str, TensorInfo],
        aliases: Mapping[str, str] | None = None,
        skipped: Mapping[str, str] | None = None,
        unread: Mapping[str, str] | None = None,
    ) -> None:
        self.description = description
        self.aliases: Mapping[str, str] = MappingProxyType(dict(aliases or {}))
        self.skipped: Mapping[str, str] = MappingProxyType(dict(skipped or {}))
        self.unread: Mapping[str, str] = MappingProxyType(dict(unread or {}))
        self._infos = infos

    @abstractmethod
    def _read(self, name: str) -> Array:
        """Read one tensor, in any byte order and memory layout. Each format defines this."""

    def _read_blocks(self, name: str, elements: int) -> Iterator[Array]:
        """Read one tensor in flat blocks. A format that can stream overrides this."""
        return array_blocks(self._read(name), elements)

    def info(self, name: str) -> TensorInfo:
        """Return a tensor's shape and dtype, without reading its values.

        Args:
            name: The tensor's name, or one of its aliases.

        Returns:
            Its shape, dtype and size.
        """
        return self._infos[self._listed(name)]

    def _blocks(self, name: str, elements: int) -> Iterator[Array]:
        """Yield a tensor's values, flat and in C order, ``elements`` at a time.

        A block may be read-only, and is valid until the next. An empty tensor has no blocks.
        """
        self._check_unchanged()
        return self._read_blocks(self._listed(name), elements)

    def __getitem__(self, name: str) -> Array:
        self._check_unchanged()
        return native(self._read(self._listed(name)))

    def __contains__(self, name: object) -> bool:
        return name in self._infos or name in self.aliases

    def __iter__(self) -> Iterator[str]:
        return iter(self._infos)

    def __len__(self) -> int:
        return len(self._infos)

    def __repr__(self) -> str:
        unread = f", and {len(self.unread):,} unread" if self.unread else ""
        return f"<{len(self)} tensor{'' if len(self) == 1 else 's'} in {self.description}{unread}>"

    def _depend_on(self, *files: Path) -> None:
        """Refuse to read once any of these files has changed, rather than give wrong values."""
        self._files = tuple(file.absolute() for file in files)
        self._stamps = tuple(map(_stamp, self._files))

    def _check_unchanged(self) -> None:
        if self._stamps is not None and self._stamps != tuple(map(_stamp, self._files)):
            raise StorageError(
                f"{self.description} has changed or gone since it was opened. Load it again."
            )

    def _listed(self, name: str) -> str:
        """Return the listed name that a name or alias stands for, or say why there is none."""
        if name in self._infos:
            return name
        if name in self.aliases:
            return self.aliases[name]
        if name in self.unread:
            raise UnsupportedError(
                f"{name!r} in {self.description} cannot be read: {self.unread[name]}."
            )
        if name in self.skipped:
            raise NotRecordedError(
                f"{name!r} in {self.description} is not a tensor: it is {self.skipped[name]}."
            )
        hint = did_you_mean(str(name), self._infos)
        raise NotRecordedError(f"There is no tensor {name!r} in {self.description}.{hint}")


class MappingSource(TensorSource):
    """A flat mapping of NumPy arrays that are already in memory."""

    def __init__(
        self, mapping: Mapping[str, Array], aliases: Mapping[str, str] | None = None
    ) -> None:
        self._arrays = {name: np.asarray(value) for name, value in mapping.items()}
        infos = {name: info_of(array) for name, array in self._arrays.items()}
        super().__init__("a mapping", infos, aliases)

    def _read(self, name: str) -> Array:
        return self._arrays[name]


class DelegatingSource(TensorSource):
    """Tensors of other sources: some of one's, or all of several. ``owners`` has each one's."""

    def __init__(
        self,
        description: str,
        owners: Mapping[str, TensorSource],
        aliases: Mapping[str, str],
        skipped: Mapping[str, str] | None = None,
        unread: Mapping[str, str] | None = None,
    ) -> None:
        infos = {name: owner.info(name) for name, owner in owners.items()}
        super().__init__(description, infos, aliases, skipped, unread)
        self._owners = owners

    def _read(self, name: str) -> Array:
        return self._owners[name][name]

    def _read_blocks(self, name: str, elements: int) -> Iterator[Array]:
        return self._owners[name]._blocks(name, elements)


def describe_unread(source: TensorSource, names: Sequence[str] = ()) -> str:
    """Word a source's unread entries, or some of them, as "could not read 'a' (why) in FILE"."""
    entries = [f"{name!r} ({source.unread[name]})" for name in names or source.unread]
    return f"could not read {listed(entries, 3, str)} in {source.description}"


def keys_by_name(names: Mapping[str, str]) -> dict[str, str]:
    """Invert a map from a file's keys to readable names. Where names collide, the keys stay."""
    uses = Counter([*names.values(), *(key for key in names if names[key] != key)])
    return {name if uses[name] == 1 else key: key for key, name in names.items()}


def _stamp(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns


def native_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return a dtype in this machine's byte order."""
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def info_of(array: Array) -> TensorInfo:
    """Return an array's shape and dtype."""
    return TensorInfo(array.shape, native_dtype(array.dtype))


def native(array: Array) -> Array:
    """Return an array in this machine's byte order. Swapping bytes keeps each NaN's payload."""
    return array if array.dtype.isnative else array.byteswap().view(native_dtype(array.dtype))


def array_blocks(array: Array, elements: int) -> Iterator[Array]:
    """Cut an array of any layout into flat blocks, and never copy the whole of it."""
    for start in range(0, array.size, elements):
        yield native(_flat_range(array, start, min(start + elements, array.size)))


def _flat_range(array: Array, start: int, stop: int) -> Array:
    """Return a range of an array's elements in C order, copying only those."""
    if array.flags.c_contiguous or array.ndim == 1:
        return np.ascontiguousarray(array.reshape(-1)[start:stop])
    row = array.size // len(array)
    first, last = start // row, (stop - 1) // row
    if first == last:
        return _flat_range(array[first], start - first * row, stop - first * row)
    head = _flat_range(array[first], start - first * row, row)
    tail = _flat_range(array[last], 0, stop - last * row)
    return np.concatenate([head, array[first + 1 : last].reshape(-1), tail], dtype=array.dtype)


def is_extended(dtype: np.dtype[Any]) -> bool:
    """Tell whether a dtype comes from ml_dtypes, as bfloat16 and float8 do."""
    return dtype.type.__module__.startswith("ml_dtypes")


def is_numeric(dtype: np.dtype[Any]) -> bool:
    """Tell whether a dtype holds numbers or booleans, and so counts as a tensor's."""
    return dtype.kind in "biufc" or is_extended(dtype)


def is_text(dtype: np.dtype[Any]) -> bool:
    """Tell whether a dtype holds text or times, and so is known not to be a tensor's."""
    return dtype.kind in "USTMm"


def dtype_named(name: str) -> np.dtype[Any] | None:
    """Return the numeric type that NumPy or ml_dtypes knows by this name, if there is one."""
    if not name.startswith(("bool", "int", "uint", "float", "bfloat", "complex")):
        return None
    # Importing ml_dtypes takes most of a second.
    scalar = np.sctypeDict.get(name) or getattr(importlib.import_module("ml_dtypes"), name, None)
    return np.dtype(scalar) if isinstance(scalar, type) and issubclass(scalar, np.generic) else None
