"""Finds the tensors that a path stands for, and hands them to their format's reader."""

import re
from collections.abc import Callable
from pathlib import Path

from layerscope._errors import FormatError, NotFoundError, UsageError, did_you_mean
from layerscope._files.identify import Format, identify
from layerscope._files.keras_files import read_hdf5, read_keras
from layerscope._files.numpy_files import NpzSource, read_npy
from layerscope._files.safetensors_files import read_safetensors
from layerscope._files.shards import ShardedSource
from layerscope._files.source import TensorSource
from layerscope._files.tensorflow_files import CheckpointSource
from layerscope._files.torch_files import read_torch

_READERS: dict[Format, Callable[[Path], TensorSource]] = {
    Format.NPY: read_npy,
    Format.NPZ: NpzSource,
    Format.SAFETENSORS: read_safetensors,
    Format.TORCH: read_torch,
    Format.TENSORFLOW: CheckpointSource,
    Format.KERAS: read_keras,
    Format.HDF5: read_hdf5,
    Format.INDEX: lambda index: ShardedSource(index, _read_shard),
}
# What stands for a whole folder, best first.
_MAIN_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "*.safetensors.index.json",
    "pytorch_model.bin",
    "*.bin.index.json",
    "variables/variables.index",
    "*.safetensors",
    "*.index",
)
_SHARD = re.compile(r"-\d{5}-of-(?!00001)\d{5}\.")


def read(path: Path) -> TensorSource:
    file = _main_file(path) if path.is_dir() else _named_file(path)
    return _READERS[identify(file)](file)


def _read_shard(path: Path) -> TensorSource:
    if (found := identify(path)) not in (Format.SAFETENSORS, Format.TORCH):
        raise FormatError(f"The shard {path} is {found.phrase}, not safetensors or PyTorch.")
    return _READERS[found](path)


def _named_file(path: Path) -> Path:
    """A TensorFlow checkpoint goes by its prefix, or by any of its files."""
    if path.name == "saved_model.pb" and path.is_file():
        return _main_file(path.parent)
    prefix = re.sub(r"\.data-\d+-of-\d+$", "", str(path))
    if prefix == str(path) and path.is_file():
        return path
    if (index := Path(f"{prefix}.index")).is_file():
        return index
    if path.exists():
        problem = "is not a regular file" if prefix == str(path) else f"needs {index} beside it"
        raise UsageError(f"{path} {problem}.")
    siblings = [file.name for file in path.parent.glob("*")]
    raise NotFoundError(f"There is no file or run at {path}.{did_you_mean(path.name, siblings)}")


def _main_file(folder: Path) -> Path:
    for pattern in _MAIN_FILES:
        if pattern == "*.index" and (latest := _latest_checkpoint(folder)):
            return latest
        found = sorted(file for file in folder.glob(pattern) if file.is_file())
        if found and _SHARD.search(found[0].name):
            raise NotFoundError(f"{folder} holds shards, but not their .index.json. Download it.")
        if len(found) == 1:
            return found[0]
        if found:
            raise UsageError(f"{folder} holds {len(found)} models. Name one, such as {found[0]}.")
    suffixes = {suffix for format in Format for suffix in format.suffixes} - {".json"}
    others = sorted(file for file in folder.iterdir() if file.suffix in suffixes)
    hint = f" Name a file in it, such as {others[0]}." if others else ""
    raise NotFoundError(f"{folder} is not a run, a model's folder or a checkpoint's.{hint}")


def _latest_checkpoint(folder: Path) -> Path | None:
    """TensorFlow notes its latest checkpoint, often by a path from before the folder was moved."""
    if not (state := folder / "checkpoint").is_file():
        return None
    with state.open(errors="replace") as file:
        noted = re.search(r'^model_checkpoint_path: *"(.+)"', file.read(1 << 16), re.MULTILINE)
    if noted is None:
        return None
    # Bytes outside ASCII are written as octal escapes.
    spelled = noted[1].encode().decode("unicode_escape", "replace").encode("latin-1", "replace")
    return _named_file(folder / re.split(r"[/\\]", spelled.decode(errors="replace"))[-1])
