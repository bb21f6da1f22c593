"""Reads Orbax checkpoints with TensorStore, the library in which Orbax stores arrays.

Orbax itself is not called, since it imports the handlers that a checkpoint names. Each TensorStore
spec is built here, for the local file driver, which refuses a key that leads out of its folder.
"""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from layerscope._files.checks import (
    MAX_HEADER_BYTES,
    check_confined,
    check_expansion,
    checked_info,
    damaged,
    reporting_damage,
)
from layerscope._files.msgpack_files import is_msgpack, read_msgpack
from layerscope._files.safetensors_files import parse_json
from layerscope._files.source import Array, TensorSource, dtype_named
from layerscope._files.streamed import PIECE_ELEMENTS, Streamed, StreamedSource, add_tensor
from layerscope._util.optional import import_optional

_TREE_MARKS = ("_METADATA", "manifest.ocdbt", "_sharding")
_DRIVERS = {".zarray": "zarr", "zarr.json": "zarr3"}
_BOOKKEEPING = re.compile(
    r"_METADATA|_CHECKPOINT_METADATA|_sharding|_strings\.json|commit_success\.txt|\.DS_Store"
    r"|orbax\.checkpoint|descriptor/.*|array_metadatas/process_\d+"
)
_DATABASE = re.compile(r"(ocdbt\.\w+/)*(manifest\.(ocdbt|\d+)|d/\w+)")
_STEP = re.compile(r"(.*_)?(\d+)")


def orbax_checkpoint(folder: Path) -> Path | None:
    """Return the folder if it is a checkpoint, or else the latest that Orbax or Flax put in it.

    A step that is still being written has a suffix, and so is not taken.
    """
    if (folder / "_CHECKPOINT_METADATA").is_file() or _is_tree(folder):
        return folder
    steps = [
        (int(step[2]), child)
        for child in folder.iterdir()
        if (step := _STEP.fullmatch(child.name))
        and (_holds_trees(child) if child.is_dir() else step[1] == "checkpoint_")
    ]
    if steps:
        return max(steps)[1]
    # Older versions do not mark a step's folder.
    return folder if _STEP.fullmatch(folder.name) and _holds_trees(folder) else None


def _is_tree(folder: Path) -> bool:
    if any(os.path.isfile(folder / mark) for mark in _TREE_MARKS):
        return True
    return os.path.isfile(folder / "checkpoint") and any(folder.glob("*/.zarray"))


def _holds_trees(folder: Path) -> bool:
    marked = os.path.isfile(folder / "_CHECKPOINT_METADATA")
    return marked or _is_tree(folder) or any(map(_is_tree, folder.iterdir()))


def read_orbax(folder: Path) -> TensorSource:
    """Open one checkpoint. Names are the keys of its trees, each after the name of its item."""
    with reporting_damage(folder):
        reader = _Reader(folder)
        reader.add_item(folder.absolute(), "")
    return StreamedSource(
        folder, reader.stamped, reader.tensors, reader.aliases, reader.skipped, reader.unread
    )


class _Reader:
    """Sorts everything in a checkpoint's folder into tensors, other values, and what is unread."""

    def __init__(self, folder: Path) -> None:
        self._library = import_optional("tensorstore", "orbax", "Orbax checkpoints")
        self._folder = folder
        self._files = _files_in(folder.absolute())
        self._stored_bytes = sum(file.stat().st_size for file in self._files)
        self._claimed_bytes = 0
        # Saving again rewrites these, and the chunks are too many to check at every read.
        self.stamped = [file for file in self._files if file.name in (*_TREE_MARKS, "checkpoint")]
        self.tensors: dict[str, Streamed] = {}
        self.aliases: dict[str, str] = {}
        self.skipped: dict[str, str] = {}
        self.unread: dict[str, str] = {}

    def add_item(self, folder: Path, prefix: str) -> None:
        if _is_tree(folder):
            self._add_tree(folder, prefix)
            return
        for child in sorted(folder.iterdir()):
            if not child.is_dir():
                self._add_file(folder, child.name, prefix)
            elif child.name != "descriptor":
                # A manager calls its only item "default".
                is_only = child.name == "default" and not prefix
                self.add_item(child, prefix if is_only else f"{prefix}{child.name}.")

    def _add_file(self, folder: Path, key: str, prefix: str) -> None:
        if _BOOKKEEPING.fullmatch(key):
            return
        with (path := folder / key).open("rb") as file:
            head = file.read(512)
        if key == "checkpoint" and is_msgpack(head):
            # Older versions keep small arrays here, and a placeholder for each of the others.
            small = read_msgpack(path)
            for name, tensor in small._tensors.items():
                add_tensor(self.tensors, prefix + name, tensor, path)
            self.unread |= {prefix + name: why for name, why in small.unread.items()}
        elif _is_json(path):
            self.skipped[prefix + key] = "JSON"
        else:
            self.unread[prefix + key] = "it is a file of an unknown kind"

    def _add_tree(self, folder: Path, prefix: str) -> None:
        record = folder / "_METADATA"
        metadata = parse_json(record.read_bytes(), record) if record.is_file() else {}
        files = [f.relative_to(folder).as_posix() for f in self._files if folder in f.parents]
        store: dict[str, Any] = {"driver": "file", "path": f"{folder}/"}
        keys, others = files, []
        if "manifest.ocdbt" in files:
            store = {"driver": "ocdbt", "base": store}
            keys = [
                key.decode() for key in self._library.KvStore.open(store).result().list().result()
            ]
            others = [file for file in files if not _DATABASE.fullmatch(file)]
        drivers = {
            name: _DRIVERS[leaf]
            for name, _, leaf in (key.rpartition("/") for key in sorted(keys))
            if name and leaf in _DRIVERS
        }
        for key in keys:
            if not any(parent.as_posix() in drivers for parent in Path(key).parents):
                if keys is files:
                    others.append(key)
                else:
                    self.unread[prefix + key] = "it belongs to no array"
        # Older versions leave out a chunk that is all zeros.
        complete = metadata.get("store_array_data_equal_to_fill_value") is True
        leaves = _leaves(metadata, record)
        names = _without_boxes([*drivers, *(name for name in leaves if name not in drivers)])
        for name, driver in drivers.items():
            spec = {"driver": driver, "kvstore": store, "path": name}
            self._add_array(prefix + names[name], spec | {"fill_missing_data_reads": not complete})
            # Nothing tells a box from a plain tree's own key "value".
            if name != names[name] and prefix + names[name] in self.tensors:
                self.aliases[prefix + name] = prefix + names[name]
        for key in others:
            self._add_file(folder, key, prefix)
        for name, leaf in leaves.items():
            if name in drivers or prefix + name in self.tensors:
                continue
            kind = str(leaf.get("value_type"))
            if kind in ("jax.Array", "np.ndarray", "scalar"):
                raise damaged(folder, f"it lists the array {name!r:.80}, and does not hold it")
            if kind == "string" or leaf.get("skip_deserialize"):
                self.skipped[prefix + names[name]] = "text" if kind == "string" else "empty"
            else:
                self.unread[prefix + names[name]] = f"its type {kind:.40} is unknown"

    def _add_array(self, name: str, spec: dict[str, Any]) -> None:
        try:
            array = self._library.open(spec, open=True, read=True).result()
        except ValueError as error:
            self.unread[name] = f"TensorStore cannot open it ({str(error).split(' [')[0]:.300})"
            return
        if (dtype := dtype_named(array.dtype.name)) is None:
            self.unread[name] = f"its dtype {array.dtype.name} is unknown"
            return
        info = checked_info(array.shape, dtype, name, self._folder)
        chunk: tuple[int, ...] = array.chunk_layout.read_chunk.shape or ()
        self._claimed_bytes += max(info.nbytes, math.prod(chunk) * dtype.itemsize)
        check_expansion(self._stored_bytes, self._claimed_bytes, self._folder)

        def pieces() -> Iterator[Array]:
            if not info.shape:
                yield array.read().result().reshape(-1)
            elif info.size:
                # A chunk is compressed as one, so reading less of it saves nothing.
                rows = chunk[0] * max(1, PIECE_ELEMENTS // (chunk[0] * math.prod(info.shape[1:])))
                for start in range(0, info.shape[0], rows):
                    yield array[start : min(start + rows, info.shape[0])].read().result().ravel()

        add_tensor(self.tensors, name, Streamed(info, pieces), self._folder)


def _files_in(folder: Path) -> list[Path]:
    """List a checkpoint's files, none of which may be a link to something else."""
    paths = sorted(folder.rglob("*"))
    anchor = next((p for p in paths if p.name.endswith("_METADATA")), folder / "_METADATA")
    for path in paths:
        if path.is_symlink() or not path.is_dir():
            check_confined(path, folder, anchor)
    return [path for path in paths if path.is_file()]


def _is_json(path: Path) -> bool:
    if path.stat().st_size > MAX_HEADER_BYTES:
        return False
    try:
        json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return False
    return True


def _leaves(metadata: dict[str, Any], path: Path) -> dict[str, dict[str, Any]]:
    """Return what the checkpoint's own record says of each leaf, by its name."""
    try:
        return {
            ".".join(str(key["key"]) for key in leaf["key_metadata"]): dict(leaf["value_metadata"])
            for leaf in metadata.get("tree_metadata", {}).values()
        }
    except (AttributeError, KeyError, TypeError) as error:
        raise damaged(path, "its record of the tree is malformed") from error


def _without_boxes(names: list[str]) -> dict[str, str]:
    """Shorten ``kernel.value``, as which an NNX variable is saved, to ``kernel``."""
    below = Counter(name[: dot.start()] for name in names for dot in re.finditer(r"\.|$", name))
    boxes = {name: name.removesuffix(".value") for name in names}
    return {name: box if below[box] == 1 else name for name, box in boxes.items()}
