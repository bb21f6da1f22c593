"""Names the tensors in what a file's pickles describe, and presents them as a `TensorSource`."""

import re
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from layerscope._errors import FormatError, UsageError
from layerscope._files.checks import check_expansion, check_fits
from layerscope._files.leaves import (
    MAX_DEPTH,
    MAX_ENTRIES,
    NUMBERS,
    Skipped,
    Unread,
    holds_numbers,
    number_array,
)
from layerscope._files.pytorch.archives import reading
from layerscope._files.pytorch.objects import Parts, is_setting, open_object, type_name
from layerscope._files.pytorch.tensors import (
    Storage,
    Stored,
    UnreadableError,
    numpy_scalar,
    recognise,
)
from layerscope._files.pytorch.unpickler import Dictionary, Global, Unbuilt, attributes_in
from layerscope._files.source import UNNAMED, Array, TensorSource, array_blocks

_MAX_NUMBERS = 10_000_000
_HOLDERS = (dict, list, tuple, Unbuilt)
_TENSOR_CALLS = re.compile(r"\._rebuild_|^numpy\..*\.(_frombuffer|_reconstruct)$")
_Keys = tuple[str, ...]


class Contents:
    """Collects a file's entries under their dotted names.

    Mappings, lists and a module's own tensors are named wherever they occur, as in a state dict.
    Other objects often refer to each other, so within one outermost object, each gets only the
    shortest name that leads to it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tensors: dict[str, Stored] = {}
        self.skipped: dict[str, str] = {}
        self.unread: dict[str, str] = {}
        # Plain numbers are no tensors, but can be compared where the other side has them too.
        self.numbers: dict[str, Any] = {}
        # Each storage that a pickle has referred to, with the name under which it would be missed.
        self.storages: list[tuple[str, Storage]] = []
        self._entries = 0
        self._identities: set[Hashable] = set()
        # These hold the values too, so that no id is used again.
        self._seen: dict[int, Any] = {}
        self._barren: dict[int, Any] = {}
        self._numeric: dict[int, tuple[Any, bool]] = {}
        self._later: deque[tuple[_Keys, Any, bool]] = deque()

    def add(self, value: Any, *keys: str) -> None:
        """Add a tensor, a `Skipped`, an `Unread` or anything unpickled, under these keys."""
        self._check_size(self._entries + self._size(value, len(keys), {}), len(keys))
        self._add(keys, value)

    def source(self, *other_files: Path) -> TensorSource:
        """Return all that was added, once no storage is left out and no size is absurd."""
        for name, storage in self.storages:
            if not storage.is_used:
                self.unread[name] = "it is a storage that none of the tensors that were read uses"
        distinct = {tensor.identity: (name, tensor) for name, tensor in self.tensors.items()}
        for name, tensor in distinct.values():
            check_fits(tensor.repeats, name, self.path)
        size = sum(file.stat().st_size for file in (self.path, *other_files))
        check_expansion(size, sum(tensor.repeats for _, tensor in distinct.values()), self.path)
        return _Source(self, other_files)

    def _size(self, value: Any, depth: int, known: dict[int, int]) -> int:
        """Count the entries in nested containers. A short pickle can repeat them without end."""
        if not isinstance(value, dict | list | tuple) or self._holds_numbers(value):
            return 0
        if value and id(value) not in known:
            self._check_size(0, depth)
            parts = value.values() if isinstance(value, dict) else value
            known[id(value)] = sum(1 + self._size(part, depth + 1, known) for part in parts)
        return known.get(id(value), 0)

    def _check_size(self, entries: int, depth: int) -> None:
        if depth >= MAX_DEPTH or entries > MAX_ENTRIES:
            raise FormatError(
                f"Cannot read {self.path}: it contains itself, is nested over {MAX_DEPTH} deep, "
                f"or has over {MAX_ENTRIES:,} entries."
            )

    def _note_numbers(self, keys: _Keys, value: Any) -> None:
        if isinstance(value, NUMBERS) or self._holds_numbers(value):
            self.numbers[_name(keys)] = value
        elif isinstance(value, Skipped) and value.numbers is not None:
            self.numbers[_name(keys)] = value.numbers
        elif (scalar := numpy_scalar(value)) is not None:
            self.numbers[_name(keys)] = scalar

    def _add(self, keys: _Keys, value: Any) -> None:
        self._note_numbers(keys, value)
        if isinstance(value, Stored | Skipped | Unread) or not isinstance(value, _HOLDERS):
            self._leaf(keys, value)
        elif isinstance(value, Unbuilt):
            if not self._explore(keys, value, is_spare=False):
                self.skipped[_name(keys)] = f"of type {type_name(value)}"
        elif self._holds_numbers(value):
            self.skipped[_name(keys)] = f"of type {type_name(value)}"
        else:
            for inner, part in self._named(keys, _items(value)):
                self._add(inner, part)
            if isinstance(value, Dictionary) and value.state is not None:
                self._explore(keys, Unbuilt("", (), value.state), is_spare=True)

    def _leaf(self, keys: _Keys, value: Any) -> None:
        name = _name(keys)
        if isinstance(value, bytes):
            value = Stored.of(np.frombuffer(value, np.uint8), value)
        elif isinstance(value, Storage):
            self._visit(keys, value, is_spare=False)
            return
        if isinstance(value, Stored):
            # A mapping such as EasyDict has each item as an attribute too.
            if name in self.tensors and self.tensors[name].identity != value.identity:
                raise UsageError(f"Two tensors in {self.path} are named {name!r}. Rename one.")
            self.tensors[name] = value
            self._identities.add(value.identity)
        elif isinstance(value, Unread):
            self.unread[name] = value.reason
        else:
            what = value.what if isinstance(value, Skipped) else f"of type {type_name(value)}"
            self.skipped[name] = what

    def _explore(self, keys: _Keys, value: Unbuilt, *, is_spare: bool) -> bool:
        """Add all that an object leads to, nearest first, and tell whether there was anything."""
        before = len(self.tensors) + len(self.unread)
        self._seen = {id(value): value}
        self._visit(keys, value, is_spare=is_spare)
        while self._later:
            inner, part, spare = self._later.popleft()
            if isinstance(part, _HOLDERS) and id(part) in self._barren:
                continue
            self._visit(inner, part, is_spare=spare)
        is_barren = before == len(self.tensors) + len(self.unread)
        if is_barren and not is_spare:
            # Each node of a config refers to the whole, which need not be searched again.
            self._barren |= self._seen
        return not is_barren

    def _visit(self, keys: _Keys, value: Any, *, is_spare: bool) -> None:
        """Add one value within an object. A spare one is left out if it has a name already."""
        if isinstance(value, bytes | Stored | Unread):
            self._leaf(keys, value)
            return
        try:
            found = recognise(value, self.path) if isinstance(value, Unbuilt | Storage) else None
        except UnreadableError as error:
            self._leaf(keys, Unread(str(error)))
            return
        if found is None:
            parts = open_object(value) if isinstance(value, Unbuilt) else _parts_of(value)
        else:
            if found.tensor and not (is_spare and found.tensor.identity in self._identities):
                self._leaf(keys, found.tensor)
            if not found.parts:
                return
            parts = Parts(others=[(None, attributes_in(found.parts) or found.parts)])
        for inner, part in self._named(keys, parts.own):
            if isinstance(part, _HOLDERS):
                self._seen[id(part)] = part
            self._visit(inner, part, is_spare=is_spare)
        if len(keys) >= MAX_DEPTH - 1 and parts.others:
            self._leaf(keys, Unread(f"it is nested over {MAX_DEPTH} deep"))
            return
        for inner, part in self._named(keys, parts.others):
            self._note_numbers(inner, part)
            if self._is_new(part):
                self._later.append((inner, part, is_spare or parts.is_module))

    def _is_new(self, value: Any) -> bool:
        """Tell whether a value may lead to a tensor, and is not waiting or done already."""
        if not isinstance(value, _HOLDERS):
            return isinstance(value, Storage | bytes)
        if isinstance(value, Unbuilt) and _TENSOR_CALLS.search(value.name):
            return True  # A tied tensor gets each of its names.
        if id(value) in self._seen or is_setting(value) or self._holds_numbers(value):
            return False
        self._seen[id(value)] = value
        return True

    def _holds_numbers(self, value: Any) -> bool:
        if not isinstance(value, list | tuple):
            return False
        if id(value) not in self._numeric:
            self._numeric[id(value)] = value, holds_numbers(value)
        return self._numeric[id(value)][1]

    def _named(self, keys: _Keys, parts: Iterable[tuple[Any, Any]]) -> Iterator[tuple[_Keys, Any]]:
        """Yield parts with their keys, within limits of size. The key None adds nothing."""
        for key, part in parts:
            self._entries += 1
            self._check_size(self._entries, len(keys))
            yield keys if key is None else (*keys, f"{key!s:.1000}"), part


def _name(keys: _Keys) -> str:
    return ".".join(keys) if keys else UNNAMED


def _parts_of(value: Any) -> Parts:
    if not isinstance(value, dict | list | tuple):
        return Parts()
    state = value.state if isinstance(value, Dictionary) else None
    return Parts(others=[*_items(value), *([] if state is None else [(None, state)])])


def _items(holder: dict[Any, Any] | list[Any] | tuple[Any, ...]) -> Iterator[tuple[Any, Any]]:
    if not isinstance(holder, dict):
        yield from enumerate(holder)
        return
    for number, (key, value) in enumerate(holder.items()):
        if _is_plain(key):
            yield str(key), value
        else:
            yield from ((number, value), (f"{number}.key", key))


def _is_plain(key: Any) -> bool:
    if isinstance(key, tuple):
        return all(map(_is_plain, key))
    return key is None or isinstance(key, (*NUMBERS, str, bytes, Global))


def _number_arrays(numbers: dict[str, Any]) -> Iterator[tuple[str, Array]]:
    """Yield numbers as arrays. Repeated lists can stand for more than any memory holds."""
    room, waiting = _MAX_NUMBERS, deque(numbers.items())
    while waiting:
        name, value = waiting.popleft()
        size, row = 1, value
        while isinstance(row, list | tuple) and row and size <= room:
            size, row = size * len(row), row[0]
        if size > room:
            continue
        if (array := number_array(value)) is not None:
            room -= size
            yield name, array
        else:
            # Rows of unequal lengths are numbered, as they are in memory.
            room -= len(value) * _MAX_NUMBERS // MAX_ENTRIES
            waiting += ((f"{name}.{place}", part) for place, part in enumerate(value))


class _Source(TensorSource):
    """The tensors of a PyTorch file or folder, which are mapped from it when they are read."""

    def __init__(self, contents: Contents, other_files: tuple[Path, ...]) -> None:
        self._tensors = contents.tensors
        owners: dict[Hashable, str] = {}
        aliases = {
            name: owner
            for name, tensor in self._tensors.items()
            if tensor.info.size and (owner := owners.setdefault(tensor.identity, name)) != name
        }
        infos = {name: tensor.info for name, tensor in self._tensors.items()}
        super().__init__(str(contents.path), infos, aliases, contents.skipped, contents.unread)
        self._numbers = dict(_number_arrays(contents.numbers))
        self._depend_on(contents.path, *other_files)

    def _read(self, name: str) -> Array:
        check_fits(self.info(name).nbytes, name, self.description)
        with reading(self.description):
            values = self._tensors[name].read()
        # A view of the mapped file would crash the process if the file were saved over.
        return values if values.flags.writeable else values.copy()

    def _read_blocks(self, name: str, elements: int) -> Iterator[Array]:
        tensor = self._tensors[name]
        with reading(self.description):
            if tensor.blocks:
                yield from tensor.blocks(elements)
                return
            for block in array_blocks(tensor.read(), elements):
                yield block if block.flags.aligned else block.copy()
