"""Reads and writes safetensors files.

The format is simple, and is parsed here because the library's NumPy reader (as of 0.8.0) has
neither bfloat16 nor float8.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from layerscope._errors import UnsupportedError, UsageError
from layerscope._files.checks import MAX_HEADER_BYTES, checked_info, damaged
from layerscope._files.float4 import Float4Source, float4_dtype
from layerscope._files.raw import Extent, RawSource, write_values
from layerscope._files.source import TensorInfo, TensorSource, dtype_named

_METADATA = "__metadata__"
_FLOAT4 = "F4"
_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_CODES = {name: code for code, name in _DTYPES.items()}


class Header(NamedTuple):
    """What a safetensors file says of itself, and where each of its tensors lies."""

    entries: dict[str, Any]
    metadata: Any
    extents: dict[str, Extent]

    def is_plain(self, name: str) -> bool:
        """Tell whether a tensor's extent has its own dtype, and is not just its bytes."""
        return _dtype(self.entries[name]["dtype"]) is not None


def read_header(path: Path, start: int = 0) -> Header:
    """Read the header at ``start``, and check that its tensors fill the rest of the file."""
    size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(start)
        length = int.from_bytes(file.read(8), "little")
        if length > min(size - start - 8, MAX_HEADER_BYTES):
            raise damaged(path, f"it has {size:,} bytes, and its header claims {length:,}")
        header = parse_json(file.read(length), path)
    metadata = header.pop(_METADATA, None)
    end = start + 8 + length
    extents = {name: _extent(name, entry, end, path) for name, entry in header.items()}
    extents = dict(sorted(extents.items(), key=lambda item: (item[1].offset, item[1].info.nbytes)))
    for name, extent in extents.items():
        if extent.offset != end:
            raise damaged(path, f"{name!r} does not start where the tensor before it ends")
        end += extent.info.nbytes
    if end != size:
        raise damaged(path, f"it has {size:,} bytes, and its tensors claim {end:,}")
    return Header(header, metadata, extents)


def read_safetensors(path: Path) -> TensorSource:
    """Open a safetensors file."""
    header, metadata, extents = read_header(path)
    unread = {
        name: f"its dtype {entry['dtype']!r:.40} is not supported"
        for name, entry in header.items()
        if _dtype(entry["dtype"]) is None and entry["dtype"] != _FLOAT4
    }
    listed = {name: extents[name] for name in header if name not in unread}
    # `safetensors.torch.save_model` stores a tied tensor once, and notes its other names here.
    aliases = {
        alias: name
        for alias, name in (metadata.items() if isinstance(metadata, dict) else ())
        if isinstance(name, str) and name in listed and alias not in header and alias != "format"
    }
    tied = {alias: listed[name] for alias, name in aliases.items()}
    source = RawSource(path, listed | tied, aliases, unread=unread)
    packed = {
        name: _float4_info(name, entry["shape"], source.info(name).size, path)
        for name in source
        if (entry := header[aliases.get(name, name)])["dtype"] == _FLOAT4
    }
    return Float4Source(source, packed) if packed else source


def _float4_info(name: str, shape: Any, nbytes: int, path: Path) -> TensorInfo:
    info = checked_info(shape, float4_dtype(), name, path)
    if info.size != 2 * nbytes:
        raise damaged(path, f"{name!r} claims {info.size:,} float4 values in {nbytes:,} bytes")
    return info


def write_safetensors(source: TensorSource, path: Path) -> None:
    """Write tensors as a safetensors file, a block at a time."""
    if _METADATA in source:
        raise UsageError(f"safetensors reserves the name {_METADATA!r}. Rename that tensor.")
    # With the widest elements first, every tensor is aligned.
    names = sorted(source, key=lambda name: -source.info(name).dtype.itemsize)
    entries, end = {}, 0
    for name in names:
        info = source.info(name)
        if info.dtype.name not in _CODES:
            raise UnsupportedError(f"safetensors cannot hold {name!r}, of {info.dtype}. Use .npz.")
        span = [end, end := end + info.nbytes]
        entries[name] = {
            "dtype": _CODES[info.dtype.name],
            "shape": info.shape,
            "data_offsets": span,
        }
    # Some versions of Transformers refuse a file without this note.
    header = {_METADATA: {"format": "pt"}} | {name: entries[name] for name in source}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            write_values(source, name, file)


def parse_json(text: bytes, path: Path) -> dict[str, Any]:
    """Parse a file's JSON header or index, which must be an object with no repeated name."""
    try:
        parsed = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"its list of tensors is not valid JSON ({error})") from error
    if not isinstance(parsed, dict):
        raise damaged(path, "its list of tensors is not a JSON object")
    return parsed


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(unique := dict(pairs)) < len(pairs):
        raise ValueError("a name occurs twice")
    return unique


def _dtype(code: str) -> np.dtype[Any] | None:
    return dtype_named(_DTYPES.get(code, ""))


def _extent(name: str, entry: Any, base: int, path: Path) -> Extent:
    match entry:
        case {"dtype": str(code), "shape": shape, "data_offsets": [int(start), int(stop)]}:
            if (dtype := _dtype(code)) is None:
                # Whether it is packed or left unread, its bytes have to fit between the others'.
                shape, dtype = [stop - start], np.dtype(np.uint8)
            info = checked_info(shape, dtype, name, path)
            if info.nbytes != stop - start:
                raise damaged(path, f"{name!r} claims {info.nbytes:,} bytes in {stop - start:,}")
            return Extent(base + start, info.shape, dtype)
    raise damaged(path, f"the entry {name!r:.80} lacks a dtype, a shape or offsets")
