"""Reads Flax's msgpack files, as ``flax/serialization.py`` defines them.

They are parsed here because the msgpack library copies each array, of up to 1 GiB, to get past it.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from layerscope._files.checks import checked_info, damaged
from layerscope._files.cursor import Cursor
from layerscope._files.leaves import MAX_DEPTH, MAX_ENTRIES, Unread
from layerscope._files.source import STRAY_BYTES, UNNAMED, dtype_named
from layerscope._files.streamed import Streamed, StreamedSource, add_tensor, file_pieces

# By a value's first byte, the `struct` code of the number or the length that follows.
_NUMBERS = dict(zip(range(0xCA, 0xD4), "fdBHIQbhiq", strict=True))
_BYTES = {0xC4: "B", 0xC5: "H", 0xC6: "I"}
_EXTENSIONS = {0xC7: "B", 0xC8: "H", 0xC9: "I"}
_TEXTS = {0xD9: "B", 0xDA: "H", 0xDB: "I"}
_LISTS = {0xDC: "H", 0xDD: "I"}
_MAPS = {0xDE: "H", 0xDF: "I"}
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
# Flax's types of extension.
_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3
_CHUNKED = "__msgpack_chunked_array__"


class _Bytes(NamedTuple):
    offset: int
    length: int


def is_msgpack(head: bytes) -> bool:
    """Look for a map whose first key is text or an index, or else for a lone array."""
    if len(head) < 8:
        return False
    if head[0] in _EXTENSIONS or head[0] == 0xD8:
        return bytes([_ARRAY, 0x93]) in head[:7]
    key = head[{0xDE: 3, 0xDF: 5}.get(head[0], 1)]
    is_map = 0x80 < head[0] < 0x90 or head[0] in _MAPS
    return is_map and (key < 0x20 or 0xA0 <= key < 0xC0 or key in _TEXTS)


def read_msgpack(path: Path) -> StreamedSource:
    """Open a Flax msgpack file. Names are the keys of its tree, joined with dots."""
    with path.open("rb") as file:
        cursor = Cursor(file, path, ">")
        tree = _Parser(cursor).value(0)
    tensors: dict[str, Streamed] = {}
    skipped, unread = {}, {}
    for name, value in _leaves(tree, (), path):
        if isinstance(value, Streamed):
            add_tensor(tensors, name, value, path)
        elif isinstance(value, int | float | complex):
            add_tensor(tensors, name, Streamed.of(np.asarray(value)), path)
        elif isinstance(value, _Bytes):
            unread[name] = f"it is {value.length:,} bytes of an unknown kind"
        elif isinstance(value, Unread):
            unread[name] = value.reason
        else:
            skipped[name] = "None" if value is None else "text"
    if cursor.at < cursor.size:
        unread[STRAY_BYTES] = f"{cursor.size - cursor.at:,} bytes follow the tree"
    return StreamedSource(path, [path], tensors, None, skipped, unread)


class _Parser:
    """Builds a file's tree, with each array left in the file."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor, self._entries = cursor, 0

    def value(self, depth: int) -> Any:
        cursor = self._cursor
        first = cursor.number("B")
        if first < 0x80 or first >= 0xE0:
            return first if first < 0x80 else first - 256
        if first in _CONSTANTS:
            return _CONSTANTS[first]
        if first in _NUMBERS:
            return cursor.number(_NUMBERS[first])
        if first < 0x90 or first in _MAPS:
            items = self._items(2 * self._length(first, _MAPS, first - 0x80), depth)
            tree = dict(zip(map(str, items[::2]), items[1::2], strict=True))
            if 2 * len(tree) < len(items):
                raise damaged(cursor.path, "a key occurs twice")
            return tree
        if first < 0xA0 or first in _LISTS:
            return self._items(self._length(first, _LISTS, first - 0x90), depth)
        if first < 0xC0 or first in _TEXTS:
            return cursor.text(self._length(first, _TEXTS, first - 0xA0))
        if first in _BYTES:
            cursor.skip(length := cursor.number(_BYTES[first]))
            return _Bytes(cursor.at - length, length)
        if first in _EXTENSIONS or 0xD4 <= first <= 0xD8:
            return self._extension(self._length(first, _EXTENSIONS, 1 << (first - 0xD4) % 8), depth)
        raise damaged(cursor.path, f"byte {cursor.at:,} is not msgpack")

    def _length(self, first: int, codes: dict[int, str], fixed: int) -> int:
        return self._cursor.number(codes[first]) if first in codes else fixed

    def _items(self, count: int, depth: int) -> list[Any]:
        self._cursor.need(count)
        self._entries += count
        if depth > MAX_DEPTH or self._entries > 2 * MAX_ENTRIES:
            limits = f"nested over {MAX_DEPTH} deep, or has over {MAX_ENTRIES:,} entries"
            raise damaged(self._cursor.path, f"it is {limits}")
        return [self.value(depth + 1) for _ in range(count)]

    def _extension(self, length: int, depth: int) -> Any:
        cursor, path = self._cursor, self._cursor.path
        kind = cursor.number("b")
        if kind not in (_ARRAY, _COMPLEX, _SCALAR):
            cursor.skip(length)
            return Unread(f"its msgpack extension type {kind} is unknown")
        end = cursor.at + length
        match self._items(1, depth)[0]:
            case [float(real), float(imaginary)] if cursor.at == end:
                return complex(real, imaginary)
            case [shape, str(name), _Bytes(offset, nbytes)] if cursor.at == end:
                if (dtype := dtype_named(name)) is None:
                    return Unread(f"its dtype {name:.40} is unknown")
                info = checked_info(shape, dtype, "an array", path)
                if info.nbytes != nbytes:
                    raise damaged(path, f"an array claims {info.nbytes:,} bytes in {nbytes:,}")
                return Streamed(info, file_pieces(path, offset, nbytes, dtype))
        raise damaged(path, "an array lacks a shape, a dtype or values")


def _leaves(tree: Any, keys: tuple[str, ...], path: Path) -> Iterator[tuple[str, Any]]:
    name = ".".join(keys) if keys else UNNAMED
    if isinstance(tree, dict) and _CHUNKED in tree:
        yield name, _joined(tree, name, path)
    elif isinstance(tree, dict | list):
        for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _leaves(child, (*keys, str(key)), path)
    else:
        yield name, tree


def _joined(tree: dict[str, Any], name: str, path: Path) -> Streamed | Unread:
    """Join the flat chunks into which Flax cuts an array of over 1 GiB."""
    match tree:
        case {"shape": dict(lengths), "chunks": dict(numbered)} if numbered and len(tree) == 3:
            shape = [lengths.get(str(axis)) for axis in range(len(lengths))]
            found = [numbered.get(str(number)) for number in range(len(numbered))]
            if isinstance(found[0], Unread):
                return found[0]
            chunks = [chunk for chunk in found if isinstance(chunk, Streamed)]
            if len(chunks) == len(found) and len({chunk.info.dtype for chunk in chunks}) == 1:
                info = checked_info(shape, chunks[0].info.dtype, name, path)
                if info.size == sum(chunk.info.size for chunk in chunks):
                    return Streamed(info, lambda: (p for chunk in chunks for p in chunk.pieces()))
    raise damaged(path, f"the chunks of {name!r:.80} do not make up its shape")
