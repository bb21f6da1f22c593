"""Reads, writes and converts tensor files of any format, given their paths.

A path may also be a model's folder or a checkpoint's prefix, which is resolved to a file here.
"""

import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import MappingProxyType

from layerscope._errors import (
    LayerscopeError,
    NotFoundError,
    NotRecordedError,
    StorageError,
    UnsupportedError,
    UsageError,
    did_you_mean,
)
from layerscope._files.formats import FORMATS, SUFFIXES, formats_named, identify
from layerscope._files.orbax_files import orbax_checkpoint, read_orbax
from layerscope._files.pytorch.distributed import rank_files, read_rank_files
from layerscope._files.selection import excluder, may_hold
from layerscope._files.source import DelegatingSource, TensorSource
from layerscope._util.locations import PathLike, path_text
from layerscope._util.output_files import replacing_files
from layerscope._util.patterns import matcher

# The files that can stand for a whole folder, in order of preference.
_MAIN_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "*.safetensors.index.json",
    "pytorch_model.bin",
    "*.bin.index.json",
    "variables/variables.index",
    "model.weights.h5",
    "*.weights.json",
    "*.safetensors",
    "adapter_model.bin",
    "*.index",
    "flax_model.msgpack",
    "flax_model.msgpack.index.json",
    "*.onnx",
    "*.gguf",
    ".metadata",
    "__0.metadata",
)
_SHARD = re.compile(r"-\d{5}-of-(?!00001)\d{5}\.(?!gguf)")
_LATER_GGUF_PART = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$")


def read_file(location: str) -> TensorSource:
    """Open a tensor file, a model's folder or a checkpoint's prefix."""
    path = Path(os.path.expanduser(location))
    try:
        if path.is_dir() and (files := rank_files(path)):
            source = read_rank_files(files)
        else:
            file = _main_file(path) if path.is_dir() else _named_file(path)
            source = read_orbax(file) if file.is_dir() else identify(file).read(file)
        if path.is_dir():
            source.unread = MappingProxyType(_other_weights(path, source) | dict(source.unread))
    except LayerscopeError:
        raise
    except OSError as error:
        raise StorageError(f"Cannot read {location}: {error.strerror or error}.") from error
    source._reopen = partial(read_file, os.path.abspath(path))
    return source


def write_file(source: TensorSource, location: PathLike) -> None:
    """Write tensors in the format that the extension names. The file appears only once whole."""
    path = _destination(location)
    write = next((format.write for format in formats_named(path) if format.write), None)
    if write is None:
        writable = dict.fromkeys(s for format in FORMATS if format.write for s in format.suffixes)
        raise UsageError(f"Cannot write {path}: the formats for writing are {', '.join(writable)}.")
    for name in source:
        if re.search("[\ud800-\udfff]", name):
            raise UsageError(f"The name {name!r} is not valid Unicode. Rename that tensor.")
    with replacing_files(path) as staged:
        write(source, staged)


def convert(
    source: TensorSource, target: str, names: Sequence[str], exclude: Sequence[str] = ()
) -> TensorSource:
    """Write the tensors that the names or globs choose, or else all, and return those."""
    file = _destination(target)
    if file.exists() and any(file.samefile(own) for own in source._files):
        raise UsageError(f"{target} is the source, or a part of it. Choose another target.")
    chosen = _subset(source, names, exclude) if names or exclude else source
    refuse_unread(chosen, "To copy the rest, add --exclude {!r}.")
    if not chosen:
        raise UsageError(f"There are no tensors to copy in {source.description}.")
    write_file(chosen, file)
    return chosen


def refuse_unread(source: TensorSource, advice: str) -> None:
    """Refuse to copy a source that has unread entries. ``advice`` is formatted with a name."""
    for name, reason in source.unread.items():
        more = f", nor can {len(source.unread) - 1:,} more" if len(source.unread) > 1 else ""
        raise UnsupportedError(
            f"{name!r} in {source.description} cannot be read ({reason}){more}. "
            + advice.format(name)
        )


def _subset(source: TensorSource, names: Sequence[str], exclude: Sequence[str]) -> TensorSource:
    """Return the tensors that the names or patterns choose, or else all, less those excluded."""
    chosen = {} if names else dict.fromkeys(source, source)
    unread = {} if names else dict(source.unread)
    for name in names:
        found = [name] if name in source else list(filter(matcher([name]), source))
        unread |= {entry: why for entry, why in source.unread.items() if may_hold(entry, name)}
        if not found and name not in unread:
            raise NotRecordedError(
                f"No tensor in {source.description} matches {name!r}.{did_you_mean(name, source)}"
            )
        chosen |= dict.fromkeys(found, source)
    is_excluded = excluder(exclude)
    chosen = {name: source for name in chosen if not is_excluded(name)}
    unread = {name: why for name, why in unread.items() if not is_excluded(name)}
    aliases = {alias: name for alias, name in source.aliases.items() if name in chosen}
    skipped = None if names else source.skipped
    return DelegatingSource(source.description, chosen, aliases, skipped, unread)


def _destination(location: PathLike) -> Path:
    """Return the file to write. A path with no extension is a TensorFlow checkpoint's prefix."""
    if "://" in (text := path_text(location)):
        raise UsageError(f"Tensor files are written to disk, not to {text}. Give a local path.")
    path = Path(os.path.expanduser(text))
    if os.path.exists(path) and not path.is_file():
        raise UsageError(f"{path} is a folder or a device. Name a file, such as model.safetensors.")
    is_prefix = not path.name.startswith(".") and re.fullmatch(r"(\.ckpt-\d+)?", path.suffix)
    return Path(f"{path}.index") if is_prefix else path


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
        found = [file for file in found if not _LATER_GGUF_PART.search(file.name)]
        if found and _SHARD.search(found[0].name):
            raise NotFoundError(f"{folder} holds shards, but not their .index.json. Download it.")
        if len(found) == 1:
            return found[0]
        if found:
            raise UsageError(f"{folder} holds {len(found)} models. Name one, such as {found[0]}.")
    if checkpoint := orbax_checkpoint(folder):
        return checkpoint
    suffixes = set(SUFFIXES) - {".json"}
    others = sorted(file for file in folder.iterdir() if file.suffix in suffixes)
    hint = f" Name a file in it, such as {others[0]}." if others else ""
    raise NotFoundError(f"{folder} is not a run, a model's folder or a checkpoint's.{hint}")


def _other_weights(folder: Path, source: TensorSource) -> dict[str, str]:
    """List a folder's safetensors files that its main file leaves out, such as a second head's.

    A trainer's checkpoints are other versions of the model, and no parts of it.
    """
    files = {*folder.glob("*.safetensors"), *folder.glob("*/*.safetensors")}
    others = (file.relative_to(folder) for file in files if file.absolute() not in source._files)
    return {
        file.as_posix(): "it is another file in the folder; name one file to leave the rest out"
        for file in sorted(others)
        if not file.parts[0].startswith((".", "checkpoint-"))
    }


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
