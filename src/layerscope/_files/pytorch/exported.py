"""Reads the weights and constants in the ``.pt2`` archives of ``torch.export.save``.

Earlier layouts hold one ``torch.save`` file for the weights and one for the constants. The present
one has a member for each storage, and lists the tensors in JSON. See `load` in
torch/export/__init__.py, and torch/export/pt2_archive/_package.py.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from layerscope._files.checks import MAX_HEADER_BYTES
from layerscope._files.leaves import Unread
from layerscope._files.pytorch.archives import Archive, Span, reading
from layerscope._files.pytorch.contents import Contents
from layerscope._files.pytorch.saved import add_leftovers, load_saved, no_storage
from layerscope._files.pytorch.tensors import Storage, Stored, UnreadableError, view
from layerscope._files.pytorch.unpickler import unpickle
from layerscope._files.safetensors_files import parse_json
from layerscope._files.source import TensorSource

_TABLE = re.compile(
    r"serialized_(?:state_dict|constants)\.(?:pt|json)|"
    r"data/(?:weights|constants)/(?P<model>[^/]+?)"
    r"(?:\.pt|(?P<listed>_(?:weights|constants)_config\.json))"
)
# `ScalarType` and `Layout` in torch/_export/serde/schema.py.
_DTYPES = {
    **dict(
        enumerate(["uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"], 1)
    ),
    **dict(enumerate(["complex32", "complex64", "complex128", "bool", "bfloat16"], 9)),
    **dict(enumerate(["uint16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"], 28)),
    **dict(enumerate(["float8_e5m2fnuz", "float8_e8m0fnu", "uint32", "uint64"], 32)),
}
_STRIDED = 7


def is_exported(members: Sequence[str]) -> bool:
    """Tell from the names in a zip archive whether it is a ``.pt2`` archive."""
    marks = ("archive_format", "serialized_exported_program.json")
    return any(name.rpartition("/")[2] in marks for name in members)


def read_exported(path: Path) -> TensorSource:
    """Open a ``.pt2`` archive. If it has several programs, each name begins with its program's."""
    contents = Contents(path)
    with reading(path):
        archive = Archive(Span.of(path), path)
        tables = [found for name in archive.left() if (found := _TABLE.fullmatch(name))]
        has_several = len({table["model"] for table in tables}) > 1
        for table in tables:
            keys = [table["model"] or ""] if has_several else []
            if table["listed"]:
                _add_listed(archive, table[0], contents, keys)
            elif (span := archive.take(table[0])).size:
                contents.add(load_saved(span, contents, table[0]), *keys)
        add_leftovers(archive, contents)
        return contents.source()


def _add_listed(archive: Archive, table: str, contents: Contents, keys: list[str]) -> None:
    storages: dict[str, Storage] = {}
    listing = parse_json(archive.take(table).head(MAX_HEADER_BYTES), archive.path)
    for name, entry in listing["config"].items():
        span = archive.take(member := f"{table.rpartition('/')[0]}/{entry['path_name']}")
        if not entry["use_pickle"]:
            storage = Storage("Untyped", span.size, span, archive.is_big_endian)
            value = _raw(storages.setdefault(member, storage), entry["tensor_meta"], archive.path)
        elif entry["path_name"].startswith("opaque_obj_"):
            with span.open() as file:
                value = unpickle(file, archive.size, no_storage)
        else:
            value = load_saved(span, contents, *keys, name)
        contents.add(value, *keys, name)


def _raw(storage: Storage, meta: dict[str, Any], path: Path) -> Stored | Unread:
    shape, strides, (offset,) = (
        [number.get("as_int") for number in numbers]
        for numbers in (meta["sizes"], meta["strides"], [meta["storage_offset"]])
    )
    # PyTorch writes no bytes for a fake tensor, and loads it as zeros.
    if not storage.count and 0 not in shape:
        return Unread("it has no values yet")
    if meta["layout"] != _STRIDED or meta["dtype"] not in _DTYPES:
        return Unread("its layout or dtype is not known")
    try:
        return view(storage, offset, shape, strides, _DTYPES[meta["dtype"]], path)
    except UnreadableError as error:
        return Unread(str(error))
