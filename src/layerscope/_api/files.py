"""``load``, ``save`` and ``warm_start``, which read and write tensor files."""

import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from layerscope._errors import LayerscopeWarning, UnsupportedError, UsageError
from layerscope._files.in_memory import source_of_value
from layerscope._files.read_write import read_file, refuse_unread, write_file
from layerscope._files.source import TensorSource, describe_unread
from layerscope._files.warm_start.loading import WarmStart, load_weights
from layerscope._frameworks.identify import is_a
from layerscope._frameworks.name_matching import Rename
from layerscope._util.locations import PathLike, is_run, path_text, split_step


def load(
    path: PathLike,
    *,
    step: int | None = None,
    kind: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> TensorSource:
    """Open a tensor file, a model's folder or a run's snapshot, as a lazy mapping of arrays.

    It reads NumPy, safetensors, PyTorch, TensorFlow, Keras, Orbax, Flax msgpack, ONNX and GGUF
    files, and runs no code from them.
    PyTorch's include distributed checkpoints, TorchScript and ``.pt2`` archives.

    Args:
        path: A file, a model's or checkpoint's folder, or a run's folder or URL.
            ``"runs/a@100"`` is short for ``step=100``.
        step: The step of a run's snapshot. The default is the latest.
        kind: The kind of tensor in a run's snapshot, such as ``"grad"``. The default is the
            weights and buffers.
        storage_options: Settings and credentials for a run at a URL.

    Returns:
        A read-only mapping of names to NumPy arrays, which reads each when it is asked for.
        Entries that cannot be read give a warning, and are listed in its ``unread``.

    Examples:
        >>> layerscope.save({"head": {"bias": [1.0, 2.0]}}, "model.npz")
        >>> tensors = layerscope.load("model.npz")
        >>> tensors.info("head.bias").shape
        (2,)
        >>> tensors["head.bias"]
        array([1., 2.])
    """
    source = open_path(path, step, kind, storage_options)
    if source.unread:
        message = f"load {describe_unread(source)}. See .unread."
        warnings.warn(message, LayerscopeWarning, stacklevel=2)
    return source


def open_path(
    path: PathLike,
    step: int | None = None,
    kind: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> TensorSource:
    """Do as `load` does, for a caller that reports the unread entries itself."""
    location, named_step = split_step(path_text(path))
    if named_step is not None and step not in (None, named_step):
        raise UsageError(f"{path} names step {named_step}, and step={step} another. Give one.")
    step = step if named_step is None else named_step
    if is_run(location):
        from layerscope._api.run import open_run  # Files need none of the store's heavy imports.

        return _snapshot(open_run(location, storage_options=storage_options), step, kind)
    source = read_file(location)
    if step is not None or kind is not None:
        raise UsageError(f"{location} is not a run, so it has no steps or kinds to choose from.")
    return source


def save(tensors: Any, path: PathLike) -> None:
    """Write tensors, bit for bit, in the format that the path's extension names.

    An existing file is replaced only once the new one is whole.

    Args:
        tensors: A mapping of any framework's tensors, a model, a train state, or what `load`
            returned. The keys of nested mappings and lists are joined with dots.
        path: A local file: ``.safetensors``, ``.npz``, ``.npy``, PyTorch's ``.pt``, ``.pth``,
            ``.bin`` or ``.ckpt``, or TensorFlow's ``.index``.

    Examples:
        >>> layerscope.save({"scale": [0.5, 2.0]}, "model.safetensors")
        >>> list(layerscope.load("model.safetensors"))
        ['scale']
    """
    if isinstance(tensors, str | os.PathLike):
        raise UsageError("save takes the tensors first, and then the path.")
    source = as_source(tensors)
    refuse_unread(source, "To save the rest, take it out, or pass dict() of what load returned.")
    # A model or another object always has settings, which nobody expects to be saved.
    if source.skipped and source is not tensors and isinstance(tensors, Mapping | list | tuple):
        name, what = next(iter(source.skipped.items()))
        raise UnsupportedError(f"Only tensors can be saved, and {name!r} is {what}. Leave it out.")
    write_file(source, path)


def as_source(value: Any) -> TensorSource:
    """Return the tensors of a path, a run, a model, a tensor, or nested mappings and lists."""
    if isinstance(value, TensorSource):
        return value
    if isinstance(value, str | os.PathLike):
        return open_path(value)
    return _snapshot(value, None, None) if is_open_run(value) else source_of_value(value)


def is_open_run(value: Any) -> bool:
    """Tell whether a value is a `Run`, without importing the store."""
    return is_a(value, "layerscope._api.run", "Run")


def _snapshot(run: Any, step: int | None, kind: str | None) -> TensorSource:
    from layerscope._api.run import source_of
    from layerscope._query.snapshot_source import SnapshotSource

    return SnapshotSource(source_of(run), step, kind)


def warm_start(
    model: Any, source: Any, *, exclude: str | Iterable[str] | None = None, rename: Rename = None
) -> WarmStart:
    """Copy weights into a PyTorch, Keras or TensorFlow model from a file, run, model or mapping.

    Values are converted to the model's dtypes. If a shape differs, a value does not fit, the
    pairing of layers would be a guess, or there is nothing to load, this raises an error and the
    model is unchanged.

    Args:
        model: A PyTorch module, a Keras 3 model or a ``tf.Module``.
        source: Any path that `load` reads, a `Run` (its latest snapshot), another model, or a
            mapping of tensors.
        exclude: Patterns, with ``*`` and ``?``, for weights or layers to leave alone.
        rename: Turns the model's names into the source's: a dict of names or prefixes, or a
            function.

    Returns:
        A report of the names that were loaded, skipped, missing and unused.

    Examples:
        >>> import torch
        >>> model = torch.nn.Linear(2, 1)
        >>> report = layerscope.warm_start(model, {"weight": [[1.0, 2.0]]})
        >>> report.loaded, report.missing
        (['weight'], ['bias'])
    """
    return load_weights(model, as_source(source), exclude, rename)
