"""Reads GGUF files, and dequantises their tensors with the gguf library.

The header is parsed here because the library's reader (as of 0.19) gives up on the whole file at
one unknown type, and builds several arrays for each word of the vocabulary.
"""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from layerscope._errors import FormatError, NotFoundError
from layerscope._files.checks import checked_info, damaged
from layerscope._files.cursor import Cursor
from layerscope._files.gguf_names import original_tensors
from layerscope._files.source import STRAY_BYTES, TensorSource, dtype_named
from layerscope._files.streamed import (
    PIECE_ELEMENTS,
    Streamed,
    StreamedSource,
    add_tensor,
    file_pieces,
)
from layerscope._util.optional import import_optional

# The `struct` code for each type of metadata that is a number.
_NUMBERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
_TEXT, _LIST = 8, 9
_MAX_ENTRIES = 1_000_000
_MAX_LISTED = 10_000_000
_MAX_DEPTH = 8
_PLAIN_TYPES = {0: "float32", 1: "float16", 28: "float64", 30: "bfloat16"}
_PLAIN_TYPES |= {24: "int8", 25: "int16", 26: "int32", 27: "int64"}
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


class _Entry(NamedTuple):
    name: str
    shape: list[int]
    type: int
    offset: int


class _Part(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, Streamed]
    unread: dict[str, str]
    entries: int


def read_gguf(path: Path) -> TensorSource:
    """Open a GGUF file. Any part of a split model stands for the whole."""
    named = _read_part(path)
    files = _files(path, named.metadata.get("split.count", 0))
    parts = [named if file == path else _read_part(file) for file in files]
    tensors: dict[str, Streamed] = {}
    for number, (file, part) in enumerate(zip(files, parts, strict=True)):
        if part.metadata.get("split.no", number) != number:
            raise damaged(file, f"it is not part {number + 1} of its model")
        for name, tensor in part.tensors.items():
            add_tensor(tensors, name, tensor, file)
    metadata, count = parts[0].metadata, sum(part.entries for part in parts)
    if (expected := metadata.get("split.tensors.count", count)) != count:
        raise damaged(path, f"its parts hold {count:,} tensors of {expected!r:.20}")
    skipped = {key: "metadata" for key in metadata if key not in tensors}
    unread = {name: why for part in parts for name, why in part.unread.items()}
    source = StreamedSource(path, files, tensors, None, skipped, unread)
    if original := original_tensors(tensors, metadata):
        source._original = StreamedSource(path, files, original)
    return source


def _files(path: Path, count: Any) -> list[Path]:
    if count in (0, 1):
        return [path]
    if not (named := _PART.fullmatch(path.name)) or int(named[2]) != count:
        raise FormatError(
            f"{path} is one of {count!r:.20} parts, and its name does not lead to the others. "
            "Name them as in model-00001-of-00003.gguf."
        )
    files = [path.with_name(f"{named[1]}-{n + 1:05}-of-{named[2]}.gguf") for n in range(int(count))]
    if missing := next((file for file in files if not file.is_file()), None):
        raise NotFoundError(f"{path} needs the part {missing.name}, which is missing. Download it.")
    return files


def _read_part(path: Path) -> _Part:
    with path.open("rb") as file:
        cursor = Cursor(file, path, "<")
        metadata, entries = _header(cursor)
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment <= 0:
        raise damaged(path, f"it claims the alignment {alignment!r:.40}")
    base = cursor.at + -cursor.at % alignment
    found: dict[str, Streamed] = {}
    unread = {}
    # Where the last tensor ends, or None if its type does not tell.
    end: int | None = cursor.at
    for entry in sorted(entries, key=lambda entry: (entry.offset, all(entry.shape))):
        start = base + entry.offset
        if end is not None and start < end:
            raise damaged(path, f"{entry.name!r:.80} overlaps the tensor before it")
        if end is not None and start - end >= alignment:
            unread[STRAY_BYTES] = f"no tensor claims {start - end:,} bytes"
        tensor, nbytes = _tensor(entry, start, cursor)
        cursor.need(start + (nbytes or 0) - cursor.at)
        end = None if nbytes is None else start + nbytes
        if isinstance(tensor, str):
            unread[entry.name] = tensor
        else:
            add_tensor(found, entry.name, tensor, path)
    # Some writers do not pad the last tensor.
    if end is not None and end != cursor.size:
        cursor.need(end + -end % alignment - cursor.at)
        if cursor.size - end >= alignment:
            unread[STRAY_BYTES] = f"no tensor claims {cursor.size - end:,} bytes"
    return _Part(metadata, found, unread, len(entries))


def _header(cursor: Cursor) -> tuple[dict[str, Any], list[_Entry]]:
    magic, version = cursor.take(4), cursor.take(4)
    if version[0] == 0:
        cursor.order, version = ">", version[::-1]
    if magic != b"GGUF" or version not in (b"\2\0\0\0", b"\3\0\0\0"):
        raise FormatError(f"{cursor.path} is not a GGUF file of version 2 or 3. Convert it again.")
    tensors, keys = cursor.number("Q"), cursor.number("Q")
    if tensors + keys > min(_MAX_ENTRIES, cursor.size):
        raise damaged(cursor.path, f"it claims {tensors:,} tensors and {keys:,} settings")
    metadata = {}
    for _ in range(keys):
        key = cursor.text(cursor.number("Q"))
        metadata[key] = _value(cursor, cursor.number("I"), 0)
    entries = []
    for _ in range(tensors):
        name, axes = cursor.text(cursor.number("Q")), cursor.number("I")
        if axes > 32:
            raise damaged(cursor.path, f"{name!r:.80} claims {axes:,} axes")
        shape = [cursor.number("Q") for _ in range(axes)][::-1]
        entries.append(_Entry(name, shape, cursor.number("I"), cursor.number("Q")))
    return metadata, entries


def _value(cursor: Cursor, kind: int, depth: int) -> Any:
    """Read a number or text. A list, such as the vocabulary, is passed over."""
    if kind in _NUMBERS:
        return cursor.number(_NUMBERS[kind])
    if kind == _TEXT:
        return cursor.text(cursor.number("Q"))
    if kind != _LIST or depth > _MAX_DEPTH:
        raise damaged(cursor.path, f"its metadata is unreadable at byte {cursor.at:,}")
    kind, count = cursor.number("I"), cursor.number("Q")
    if kind in _NUMBERS:
        cursor.skip(count * np.dtype(_NUMBERS[kind]).itemsize)
    elif count > _MAX_LISTED:
        raise damaged(cursor.path, f"its metadata claims a list of {count:,} items")
    else:
        for _ in range(count):
            _value(cursor, kind, depth + 1)
    return None


def _tensor(entry: _Entry, start: int, cursor: Cursor) -> tuple[Streamed | str, int | None]:
    """Return a tensor or the reason why it cannot be read, and its size in the file if known."""
    path, plain = cursor.path, dtype_named(_PLAIN_TYPES.get(entry.type, ""))
    info = checked_info(entry.shape, plain or np.dtype("float32"), entry.name, path)
    if plain is not None:
        if cursor.order == "<":
            return Streamed(info, file_pieces(path, start, info.nbytes, plain)), info.nbytes
        words = file_pieces(path, start, info.nbytes, np.dtype(f">u{plain.itemsize}"))
        return Streamed(info, lambda: (piece.view(plain) for piece in words())), info.nbytes
    gguf = import_optional("gguf", "gguf", "Quantised GGUF tensors")
    if entry.type not in gguf.GGML_QUANT_SIZES:
        return f"its type {entry.type} is unknown to the installed gguf", None
    kind = gguf.GGMLQuantizationType(entry.type)
    elements, width = gguf.GGML_QUANT_SIZES[kind]
    if math.prod(info.shape[-1:]) % elements:
        raise damaged(path, f"the rows of {entry.name!r:.80} are not whole blocks of {kind.name}")
    nbytes = info.size // elements * width
    if cursor.order == ">":
        return f"it is {kind.name} in big-endian order", nbytes
    try:
        gguf.dequantize(np.zeros(width, np.uint8), kind)
    except NotImplementedError:
        return f"the installed gguf cannot dequantise {kind.name}", nbytes
    packed = file_pieces(path, start, nbytes, np.dtype("u1"), PIECE_ELEMENTS // elements * width)
    dequantise = np.errstate(all="ignore")(gguf.dequantize)
    return Streamed(info, lambda: (dequantise(piece, kind) for piece in packed())), nbytes
