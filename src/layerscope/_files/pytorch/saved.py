"""Reads the files of ``torch.save`` and ``torch.jit.save``, which are pickles beside storages.

The layouts are those of `_save` and `_legacy_save` in torch/serialization.py.
"""

import re
from pathlib import Path
from typing import Any

from layerscope._files.leaves import Skipped, Unread
from layerscope._files.pytorch.archives import Archive, Span, reading
from layerscope._files.pytorch.contents import Contents
from layerscope._files.pytorch.tensors import Storage, integers
from layerscope._files.pytorch.unpickler import Global, unpickle
from layerscope._files.source import STRAY_BYTES, TensorSource

# The first value in the layout from before PyTorch 1.6: `MAGIC_NUMBER` in torch/serialization.py.
_MAGIC = 0x1950A86A20F9469CFC6C
_BOOKKEEPING = re.compile(
    r"(\.data/)?version|byteorder|\.format_version|\.storage_alignment|\.data/serialization_id|"
    r"archive_format|archive_version"
)
_SOURCE = re.compile(r"code/.*\.py")
_SCALE_AND_ZERO = re.compile(rb", (\d+\.\d*(?:e[-+]\d+)?|\d+e[-+]\d+), (-?\d+)[,)]")
_CODE = re.compile(r"code/.*\.py\.debug_pkl|bytecode\.pkl|mobile_debug_handles\.pkl")
_SAMPLE_INPUTS = re.compile(
    r"traced_inputs(\.pkl|/\d+)|data/sample_inputs/.*|serialized_example_inputs\.pt"
)
_TEXT_BYTES = 1 << 12
# Protocol 0 can refer to a storage only by text, and so has the printed tuple.
_PRINTED = re.compile(r"\('storage', <class '([\w.]+)'>, '(\w+)', '([\w:]+)', (\d+)(?:, None)?\)")


def is_legacy(head: bytes) -> bool:
    """Tell whether a file begins as those from before PyTorch 1.6 do, in any pickle protocol."""
    is_binary = head.startswith(b"\x80") and _MAGIC.to_bytes(10, "little") in head[:32]
    return is_binary or head.startswith(b"L%d" % _MAGIC)


def read_torch(path: Path) -> TensorSource:
    """Open a PyTorch checkpoint or a TorchScript archive."""
    contents = Contents(path)
    with reading(path):
        contents.add(load_saved(Span.of(path), contents))
        return contents.source()


def load_saved(span: Span, contents: Contents, *keys: str) -> Any:
    """Return what a file describes. Its other entries are added to ``contents``, under ``keys``."""
    if is_legacy(span.head(32)):
        return _load_legacy(span, contents, keys)
    archive = Archive(span, contents.path)
    tree = _load_member(archive, "data", contents, keys)
    if "constants.pkl" in archive:
        # A frozen module has its weights only here, and its code calls them by these names.
        for number, constant in enumerate(_load_member(archive, "constants", contents, keys)):
            contents.add(constant, *keys, "CONSTANTS", f"c{number}")
    add_leftovers(archive, contents, *keys)
    return tree


def add_leftovers(archive: Archive, contents: Contents, *keys: str) -> None:
    """Account for the members of an archive that its reader has not taken."""
    for name, reason in archive.stray.items():
        contents.add(Unread(reason), *keys, name)
    code = [archive.take(name) for name in archive.left() if _SOURCE.fullmatch(name)]
    if scales := [number for span in code for number in _scales_in(span)]:
        contents.add(Skipped("numbers in the program's code", scales), *keys, "code/scales")
    if code:
        contents.add(Skipped("the program's code"), *keys, "code/")
    for name in archive.left():
        if _CODE.fullmatch(name):
            contents.add(Skipped("the program's code"), *keys, "code/")
        elif _SAMPLE_INPUTS.fullmatch(name):
            contents.add(Skipped("the program's sample inputs"), *keys, name)
        elif _BOOKKEEPING.fullmatch(name):
            continue
        elif not re.search(r"(/|_)\d+$", name) and _is_text(archive.take(name)):
            contents.add(Skipped("text"), *keys, name)
        else:
            reason = "it is a member of the archive that no tensor refers to"
            contents.add(Unread(reason), *keys, name)


def _scales_in(code: Span) -> list[float]:
    """Return the scales and zero points that tracing or freezing has written into a program."""
    with code.open() as file:
        calls = (line for line in file if b"quantize" in line)
        return [float(n) for line in calls for pair in _SCALE_AND_ZERO.findall(line) for n in pair]


def _is_text(span: Span) -> bool:
    return not re.search(rb"[\0-\x08\x0e-\x1f]", span.head(_TEXT_BYTES))


def _storage(reference: Any, known: dict[str, Storage]) -> tuple[str, Storage, bool]:
    """Return the key and storage that a pickle refers to, and whether that has any values."""
    if isinstance(reference, str) and (printed := _PRINTED.fullmatch(reference)):
        reference = ("storage", Global(printed[1]), printed[2], printed[3], int(printed[4]))
    match reference:
        case ("storage", Global(name), str(key), str(device), int(count), *_):
            kind = name.rpartition(".")[2].removesuffix("Storage")
            storage = known.setdefault(key, Storage(kind, integers([count])[0]))
            # Only an empty storage may be saved under several types.
            if (storage.kind, storage.count) != (kind, count):
                if count:
                    raise ValueError(f"its storage {key!r} has two types or sizes")
                storage = Storage(kind, 0, Span.of(b""))
            return key, storage, device != "meta"
    raise ValueError("its pickle refers to something that is not a storage")


def _load_member(archive: Archive, folder: str, contents: Contents, keys: tuple[str, ...]) -> Any:
    storages: dict[str, Storage] = {}

    def persistent(reference: Any) -> Storage:
        key, storage, has_values = _storage(reference, storages)
        if has_values and storage.span is None:
            storage.span = archive.take(name := f"{folder}/{key}")
            storage.is_big_endian = archive.is_big_endian
            if storage.span.size // storage.dtype.itemsize != storage.count:
                claim = f"claims {storage.count:,} elements in {storage.span.size:,} bytes"
                raise ValueError(f"its storage {key!r} {claim}")
            contents.storages.append((".".join((*keys, name)), storage))
        return storage

    with archive.take(f"{folder}.pkl").open() as file:
        return unpickle(file, archive.size, persistent)


def _load_legacy(span: Span, contents: Contents, keys: tuple[str, ...]) -> Any:
    storages: dict[str, Storage] = {}
    views: list[tuple[Storage, Storage, int]] = []

    def persistent(reference: Any) -> Any:
        # A module's class comes with its source.
        if isinstance(reference, str) and (
            named := re.match(r"\('module', <class '(.*?)'", reference)
        ):
            return Global(named[1])
        if reference[0] == "module":
            return reference[1]
        whole = _storage(reference, storages)[1]
        if isinstance(reference, str) or reference[5] is None:
            return whole
        # Before PyTorch 0.4, a storage could be a part of another.
        start, count = integers(reference[5][1:])
        views.append((part := Storage(whole.kind, count), whole, start))
        return part

    with span.open() as file:
        *_, tree, order = (unpickle(file, span.size, persistent) for _ in range(5))
        position = file.tell()
        if not all(isinstance(key, str) for key in order) or sorted(order) != sorted(storages):
            raise ValueError("its list of storages does not fit its pickle")
        for number, key in enumerate(order):
            storage = storages[key]
            storage.span = span.part(position + 8, storage.count * storage.dtype.itemsize)
            file.seek(position)
            if int.from_bytes(file.read(8), "little") != storage.count:
                raise ValueError(f"its storage {key!r} does not have the size that it claims")
            position += 8 + storage.span.size
            contents.storages.append((".".join((*keys, f"data/{number}")), storage))
    for number, (part, whole, start) in enumerate(views):
        whole.is_used, width = True, whole.dtype.itemsize
        part.span = whole.span and whole.span.part(start * width, part.count * width)
        contents.storages.append((".".join((*keys, f"view/{number}")), part))
    if position < span.size:
        reason = f"{span.size - position:,} bytes follow the checkpoint"
        contents.add(Unread(reason), *keys, STRAY_BYTES)
    return tree


def no_storage(_: Any) -> Any:
    """Refuse a reference to a storage, in a pickle that stands alone."""
    raise ValueError("its pickle refers to something outside it")
