"""The table of tensor file formats, and the detection of a file's format from its content.

To add a format, add a row to `FORMATS`. The package's docstring lists the steps.
"""

import re
import string
from collections.abc import Callable, Iterable
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from layerscope._errors import FormatError, NotFoundError
from layerscope._files.checks import MAX_HEADER_BYTES, damaged, open_archive
from layerscope._files.gguf_files import read_gguf
from layerscope._files.keras_files import read_hdf5, read_keras, read_keras_shards
from layerscope._files.msgpack_files import is_msgpack, read_msgpack
from layerscope._files.numpy_files import NPY_MAGIC, read_npy, read_npz, write_npy, write_npz
from layerscope._files.onnx_files.parsing import is_onnx
from layerscope._files.onnx_files.reading import read_onnx
from layerscope._files.pytorch.distributed import is_metadata, read_distributed
from layerscope._files.pytorch.exported import is_exported, read_exported
from layerscope._files.pytorch.saved import is_legacy, read_torch
from layerscope._files.pytorch.writer import write_torch
from layerscope._files.safetensors_files import parse_json, read_safetensors, write_safetensors
from layerscope._files.source import DelegatingSource, TensorSource
from layerscope._files.tensorflow_files import CheckpointSource, write_checkpoint

# The last bytes of a LevelDB table, which is what a TensorFlow checkpoint's index is.
_TABLE_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_LONGEST_JSON_LINE = 1 << 24
# A safetensors file begins with any four bytes, and then these.
_SAFETENSORS_START = b"\0\0\0\0{"
_TEXT = string.printable.encode()
_DOWNLOAD_AGAIN = "The download probably failed: fetch the file again."
# Files that are often mistaken for tensor files, by how they begin in lower case.
_OTHER_FILES = {
    (b"version https://git-lfs",): "a Git LFS pointer. Fetch the real file with `git lfs pull`.",
    (b"<!doctype", b"<html", b"<head", b"<body"): f"an HTML page. {_DOWNLOAD_AGAIN}",
    (b"<?xml", b"<error"): f"an XML document. {_DOWNLOAD_AGAIN}",
    (b"\x1f\x8b\x08",): "a gzip archive. Unpack it first.",
    (b"par1",): "a Parquet table, not a tensor file.",
}


def _read_shards(index: Path) -> TensorSource:
    """Open all the files that a JSON index names, as Hugging Face splits a model."""
    places = _weight_map(index)
    shards = {file: _read_shard(_locate(file, index)) for file in dict.fromkeys(places.values())}
    for name, file in places.items():
        if name not in shards[file] and name not in shards[file].unread:
            raise damaged(index.parent / file, f"it lacks {name!r}, which the index puts there")
    owners = {name: shards[file] for name, file in places.items() if name in shards[file]}
    aliases: dict[str, str] = {}
    skipped: dict[str, str] = {}
    unread = dict.fromkeys(_unlisted_shards(index, shards), "it is a shard that the index omits")
    for file, shard in shards.items():
        owners |= {name: shard for name in shard if name not in owners}
        aliases |= {a: name for a, name in shard.aliases.items() if owners.get(a, shard) is shard}
        for name in (name for name in shard if owners[name] is not shard):
            unread[f"{file}/{name}"] = "another shard has a tensor of this name"
        skipped |= shard.skipped
        unread |= shard.unread
    source = DelegatingSource(str(index), owners, aliases, skipped, unread)
    source._files = (index.absolute(), *(file for one in shards.values() for file in one._files))
    return source


def _unlisted_shards(index: Path, listed: Iterable[str]) -> list[str]:
    """Return the files beside an index that are numbered as one set with those that it names."""
    names = {Path(file).name for file in listed}
    number = re.compile(r"\d+(?=-of-\d+)")
    sets = {number.sub("", name) for name in names}
    beside = sorted(file.name for file in index.parent.iterdir())
    return [name for name in beside if name not in names and number.sub("", name) in sets]


def _unchecked_weight_map(index: Path) -> object:
    """Return whatever an index holds under ``weight_map``."""
    if index.stat().st_size > MAX_HEADER_BYTES:
        raise FormatError(f"{index} is over {MAX_HEADER_BYTES:,} bytes, too large for an index.")
    return parse_json(index.read_bytes(), index).get("weight_map")


def _weight_map(index: Path) -> dict[str, str]:
    """Return the file that the index gives for each tensor."""
    places = _unchecked_weight_map(index)
    if not (isinstance(places, dict) and all(isinstance(file, str) for file in places.values())):
        raise FormatError(
            f"{index} is JSON, but has no weight_map of tensor names to files. Name the model's "
            "folder, or its .index.json file."
        )
    # Transformers joins the keys of a Flax tree with slashes.
    return {
        name.replace("/", ".") if file.endswith(".msgpack") else name: file
        for name, file in places.items()
    }


def _read_keras_index(index: Path) -> TensorSource:
    """Open the files that a ``.weights.json`` names: one or several for each layer."""
    places = _unchecked_weight_map(index)
    if not isinstance(places, dict) or not places:
        raise damaged(index, "it has no weight_map")
    shards: dict[Path, list[str]] = {}
    for group, files in places.items():
        for file in files if isinstance(files, list) and files else [files]:
            shards.setdefault(_locate(str(file), index), []).append(group)
    return read_keras_shards(index, shards)


def _locate(file: str, index: Path) -> Path:
    """Return a shard's path, which must be inside the index's folder."""
    # Windows' rules cover both kinds of slash. Links are followed: the Hub's cache is made of them.
    spelled = PureWindowsPath(file)
    if spelled.anchor or ".." in spelled.parts:
        raise FormatError(f"{index} names the shard {file!r}, which is outside its folder.")
    if not (path := index.parent / file).is_file():
        raise NotFoundError(f"{index} names the shard {file!r}, which is missing. Download it.")
    return path


class FileSample(NamedTuple):
    """The parts of a file from which its format is recognised.

    Attributes:
        head: Its first 512 bytes.
        tail: Its last 8 bytes.
        members: The names inside it if it is a zip archive, or else None.
        after_json: The 8 bytes after its first line, if that begins as a JSON object does.
    """

    head: bytes
    tail: bytes
    members: list[str] | None
    after_json: bytes = b""

    @property
    def text(self) -> bytes:
        """The first bytes in lower case, without a byte order mark or leading white space."""
        return self.head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()

    def has_member(self, ending: str) -> bool:
        """Tell whether the file is a zip archive with a member whose name ends in this way."""
        return any(name.endswith(ending) for name in self.members or ())


class FileFormat(NamedTuple):
    """One format of tensor file: how to recognise it, read it and write it.

    Attributes:
        phrase: What error messages call such a file.
        suffixes: Its extensions in lower case, the usual one first.
        matches: Tells from a sample of a file whether it has this format.
        read: Opens a file, and reads no tensor yet where the format allows that.
        write: Writes tensors to a path, or None if the format is only read.
    """

    phrase: str
    suffixes: tuple[str, ...]
    matches: Callable[[FileSample], bool]
    read: Callable[[Path], TensorSource]
    write: Callable[[TensorSource, Path], None] | None = None


def _is_torch(file: FileSample) -> bool:
    if file.members is None:
        return is_legacy(file.head)
    return file.has_member("/data.pkl") and not is_exported(file.members)


def _is_safetensors(file: FileSample) -> bool:
    """Look for a length in binary, followed by a JSON object."""
    return file.head[8:9] == b"{" and not all(byte in _TEXT for byte in file.head[:8])


def _read_shard(path: Path) -> TensorSource:
    if (found := identify(path)).read not in (read_safetensors, read_torch, read_msgpack):
        raise FormatError(f"The shard {path} is {found.phrase}, not safetensors, PyTorch or Flax.")
    return found.read(path)


# Where a file or an extension fits several rows, the first counts.
FORMATS = (
    FileFormat(
        "an npy file",
        (".npy",),
        lambda file: file.head.startswith(NPY_MAGIC),
        read_npy,
        write_npy,
    ),
    FileFormat(
        "an Equinox file",
        (".eqx",),
        lambda file: (file.after_json or file.head).startswith(NPY_MAGIC),
        read_npy,
    ),
    FileFormat(
        "an HDF5 file",
        (".h5", ".hdf5"),
        lambda file: file.head.startswith(b"\x89HDF"),
        read_hdf5,
    ),
    FileFormat(
        "a PyTorch checkpoint",
        (".pt", ".pth", ".bin", ".ckpt"),
        _is_torch,
        read_torch,
        write_torch,
    ),
    # Other programs use the extension .pt2 too, so it promises nothing.
    FileFormat(
        "an exported PyTorch program",
        (".pt", ".pth", ".bin"),
        lambda file: is_exported(file.members or ()),
        read_exported,
    ),
    FileFormat(
        "a distributed checkpoint's metadata",
        (".metadata",),
        lambda file: is_metadata(file.head),
        read_distributed,
    ),
    FileFormat(
        "a Keras archive",
        (".keras",),
        lambda file: {"config.json", "metadata.json"} <= set(file.members or ()),
        read_keras,
    ),
    FileFormat(
        "an npz archive",
        (".npz",),
        lambda file: file.members == [] or file.has_member(".npy"),
        read_npz,
        write_npz,
    ),
    FileFormat(
        "a TensorFlow checkpoint",
        (".index", ".ckpt"),
        lambda file: file.tail == _TABLE_MAGIC,
        CheckpointSource,
        write_checkpoint,
    ),
    FileFormat("a GGUF file", (".gguf",), lambda file: file.head.startswith(b"GGUF"), read_gguf),
    FileFormat(
        "an ONNX model",
        (".onnx",),
        lambda file: is_onnx(file.head) and file.head[4:9] != _SAFETENSORS_START,
        read_onnx,
    ),
    FileFormat(
        "a Flax msgpack file",
        (".msgpack",),
        lambda file: is_msgpack(file.head) and file.head[4:9] != _SAFETENSORS_START,
        read_msgpack,
    ),
    FileFormat(
        "a safetensors file",
        (".safetensors",),
        _is_safetensors,
        read_safetensors,
        write_safetensors,
    ),
    FileFormat(
        "an index of Keras shards",
        (".json",),
        lambda file: bool(re.match(rb'(?s)\{.*"weight_map":\s*\{\s*"/', file.text)),
        _read_keras_index,
    ),
    FileFormat(
        "JSON text",
        (".json",),
        lambda file: file.text.startswith(b"{") and b"\0" not in file.head,
        _read_shards,
    ),
)
SUFFIXES = tuple(dict.fromkeys(suffix for format in FORMATS for suffix in format.suffixes))


def formats_named(path: Path) -> list[FileFormat]:
    """Return the formats that a path's extension can stand for."""
    return [format for format in FORMATS if path.suffix.lower() in format.suffixes]


def identify(path: Path) -> FileFormat:
    """Return a file's format, as its content shows it.

    A file is refused if it is no tensor file, or not of the format that its extension promises.
    """
    file, promised = _sample(path), formats_named(path)
    found = next((format for format in (*promised, *FORMATS) if format.matches(file)), None)
    if found is None:
        if what := _describe_other_file(file):
            raise FormatError(f"{path} is {what}")
        if promised:
            raise FormatError(
                f"{path} does not look like {promised[0].phrase}: it is damaged, cut short or "
                "something else. Copy or download it again."
            )
        known = ", ".join(SUFFIXES)
        raise FormatError(f"{path} is not a tensor file that layerscope reads ({known}).")
    if promised and found not in promised:
        # JSON under another extension is usually a server's error message.
        advice = _DOWNLOAD_AGAIN if ".json" in found.suffixes else f"Name it *{found.suffixes[0]}."
        raise FormatError(f"{path} is really {found.phrase}, not {promised[0].phrase}. {advice}")
    return found


def _sample(path: Path) -> FileSample:
    with path.open("rb") as file:
        head, after_json = file.read(512), b""
        if head.startswith((b'{"', b"{}")):
            file.seek(0)
            file.readline(_LONGEST_JSON_LINE)
            after_json = file.read(8)
        file.seek(max(path.stat().st_size - 8, 0))
        tail = file.read(8)
    if not head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return FileSample(head, tail, None, after_json)
    with open_archive(path) as archive:
        return FileSample(head, tail, archive.namelist())


def _describe_other_file(file: FileSample) -> str | None:
    """Say what a file of no known format is and what to do about it, if that can be told."""
    if not file.head:
        return "empty. Copy or download it again."
    if file.members:
        return f"a zip archive of other files, such as {file.members[0]!r}. Unpack it."
    for starts, what in _OTHER_FILES.items():
        if file.text.startswith(starts):
            return f"really {what}"
    if file.head[:2] in (b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5") and file.tail.endswith(b"."):
        return (
            "really a plain pickle, and reading that could run code. Write its tensors with "
            "layerscope.save or torch.save."
        )
    return None
