"""Picks the format from a path, and puts a file there only once it is whole."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from layerscope._errors import LayerscopeError, StorageError, UsageError
from layerscope._files.identify import Format
from layerscope._files.numpy_files import write_npy, write_npz
from layerscope._files.safetensors_files import write_safetensors
from layerscope._files.source import TensorSource
from layerscope._files.tensorflow_files import write_checkpoint
from layerscope._files.torch_files import write_torch

_WRITERS: dict[Format, Callable[[TensorSource, Path], None]] = {
    Format.NPY: write_npy,
    Format.NPZ: write_npz,
    Format.SAFETENSORS: write_safetensors,
    Format.TORCH: write_torch,
    Format.TENSORFLOW: write_checkpoint,
}


def destination(path: Path) -> tuple[Format, Path]:
    """Return the format to write, and the file that stands for the result."""
    if os.path.exists(path) and not path.is_file():
        raise UsageError(f"{path} is a folder or a device. Name a file, such as model.safetensors.")
    for format in _WRITERS:
        if path.suffix.lower() in format.suffixes:
            return format, path
    if not path.name.startswith(".") and re.fullmatch(r"(\.ckpt-\d+)?", path.suffix):
        return Format.TENSORFLOW, Path(f"{path}.index")
    raise UsageError(
        f"Cannot write {path}: the formats for writing are .safetensors, .npz, .npy, PyTorch's "
        ".pt, .pth, .bin and .ckpt, and TensorFlow's .index."
    )


def write(source: TensorSource, path: Path) -> None:
    format, path = destination(path)
    for name in source:
        if re.search("[\ud800-\udfff]", name):
            raise UsageError(f"The name {name!r} is not valid Unicode. Rename that tensor.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".layerscope-", dir=path.parent) as staging:
            main = Path(staging, path.name)
            _WRITERS[format](source, main)
            # A checkpoint's index goes last, since it is what readers look for.
            for file in sorted(Path(staging).iterdir(), key=lambda file: file == main):
                _publish(file, path.with_name(file.name))
    except LayerscopeError:
        raise
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror or error}.") from error


def _publish(file: Path, final: Path) -> None:
    with file.open("r+b") as written:
        os.fsync(written.fileno())
    if final.exists():
        shutil.copymode(final, file)
    file.replace(final)
