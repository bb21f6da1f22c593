"""Tells what a file is from its first bytes, whatever its name says."""

import enum
import string
from pathlib import Path

from layerscope._errors import FormatError
from layerscope._files.archives import open_archive


class Format(enum.Enum):
    NPY = "an npy file", ".npy"
    NPZ = "an npz archive", ".npz"
    SAFETENSORS = "a safetensors file", ".safetensors"
    TORCH = "a PyTorch checkpoint", ".pt", ".pth", ".bin", ".ckpt"
    TENSORFLOW = "a TensorFlow checkpoint", ".index", ".ckpt"
    KERAS = "a Keras archive", ".keras"
    HDF5 = "an HDF5 file", ".h5", ".hdf5"
    INDEX = "JSON text", ".json"

    def __init__(self, phrase: str, *suffixes: str) -> None:
        self.phrase = phrase
        self.suffixes = suffixes


# The number that PyTorch's older format pickles first.
_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_TABLE_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_TEXT = string.printable.encode()
_DOWNLOAD_AGAIN = "The download probably failed: fetch the file again."
_IMPOSTORS = {
    (b"version https://git-lfs",): "a Git LFS pointer. Fetch the real file with `git lfs pull`.",
    (b"<!doctype", b"<html", b"<head", b"<body"): f"an HTML page. {_DOWNLOAD_AGAIN}",
    (b"<?xml", b"<error"): f"an XML document. {_DOWNLOAD_AGAIN}",
    (b"\x1f\x8b\x08",): "a gzip archive. Unpack it first.",
    (b"gguf",): "a GGUF file, which layerscope does not read.",
    (b"par1",): "a Parquet table, not a tensor file.",
}


def identify(path: Path) -> Format:
    """Refuse a file that is no tensor file, or not the kind that its extension promises."""
    promised = [format for format in Format if path.suffix.lower() in format.suffixes]
    found = _by_content(path)
    if found is None and promised:
        raise FormatError(
            f"{path} does not look like {promised[0].phrase}: it is damaged, cut short or "
            "something else. Copy or download it again."
        )
    if found is None:
        known = ", ".join(dict.fromkeys(suffix for format in Format for suffix in format.suffixes))
        raise FormatError(f"{path} is not a tensor file that layerscope reads ({known}).")
    if promised and found not in promised:
        advice = _DOWNLOAD_AGAIN if found is Format.INDEX else f"Name it *{found.suffixes[0]}."
        raise FormatError(f"{path} is really {found.phrase}, not {promised[0].phrase}. {advice}")
    return found


def _by_content(path: Path) -> Format | None:
    with path.open("rb") as file:
        head = file.read(512)
        file.seek(max(path.stat().st_size - 8, 0))
        tail = file.read(8)
    if not head:
        raise FormatError(f"{path} is empty. Copy or download it again.")
    if head.startswith(b"\x93NUMPY"):
        return Format.NPY
    if head.startswith(b"\x89HDF"):
        return Format.HDF5
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _archive_format(path)
    if head.startswith(b"\x80") and _TORCH_MAGIC in head[:32]:
        return Format.TORCH
    if tail == _TABLE_MAGIC:
        return Format.TENSORFLOW
    # A length in binary, and then a JSON object.
    if head[8:9] == b"{" and not all(byte in _TEXT for byte in head[:8]):
        return Format.SAFETENSORS
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for starts, what in _IMPOSTORS.items():
        if text.startswith(starts):
            raise FormatError(f"{path} is really {what}")
    if text.startswith(b"{") and b"\0" not in head:
        return Format.INDEX
    if head[0] == 0x80 and head[1:2] in (b"\2", b"\3", b"\4", b"\5") and tail.endswith(b"."):
        raise FormatError(
            f"{path} is really a plain pickle, and reading that could run code. Write its "
            "tensors with layerscope.save or torch.save."
        )
    return None


def _archive_format(path: Path) -> Format:
    with open_archive(path) as archive:
        names = archive.namelist()
    if any(name.endswith("/constants.pkl") for name in names):
        raise FormatError(f"{path} is a TorchScript program. Save the module's state_dict instead.")
    if any(name.endswith("/data.pkl") for name in names):
        return Format.TORCH
    if "config.json" in names and "metadata.json" in names:
        return Format.KERAS
    if not names or any(name.endswith(".npy") for name in names):
        return Format.NPZ
    raise FormatError(f"{path} is a zip archive of other files, such as {names[0]!r}. Unpack it.")
