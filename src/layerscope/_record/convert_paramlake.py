"""Converts a run that ParamLake wrote into a layerscope run, for ``layerscope convert``.

Each epoch becomes the step of that number, with a snapshot and statistics of every tensor.
"""

import math
import warnings
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from layerscope import __version__
from layerscope._errors import LayerscopeWarning, NotRecordedError, UsageError
from layerscope._query import digests
from layerscope._record.journal import Journal
from layerscope._record.options import parse_options
from layerscope._stats.row_buffer import RowBuffer
from layerscope._stats.rows import RowTableBuilder, Series
from layerscope._store.filesystem.folder import Folder, open_folder
from layerscope._store.paramlake import arrays, layouts
from layerscope._store.paramlake.layouts import CONVERTED, KINDS, ParamLakeRun, TensorKey
from layerscope._store.snapshots.writer import SnapshotWriter
from layerscope._store.writer import RunWriter


def convert_store(
    source: str, target: str, storage_options: Mapping[str, Any] | None
) -> ParamLakeRun:
    """Write a new run from a store's only run, or from ``STORE/RUN_ID``. Return what was read."""
    folder = open_folder(source, storage_options if "://" in source else None)
    destination = open_folder(target, storage_options if "://" in target else None)
    if f"{destination.path}/".startswith(f"{folder.path}/"):
        raise UsageError(f"{target} is the store, or lies in it. Choose a folder outside it.")
    contents = _read(folder)
    if not contents.epochs:
        raise NotRecordedError(f"{folder.path} holds no recorded epoch, so nothing was converted.")
    options = parse_options(None, {})
    meta = {
        "framework": "keras",
        "layerscope_version": __version__,
        "options": options.shareable(),
        CONVERTED: contents.attributes,
    }
    writer = RunWriter(
        destination.path,
        meta=meta,
        max_bytes=options.max_bytes,
        on_error=lambda error: warnings.warn(str(error), LayerscopeWarning, stacklevel=2),
        storage_options=destination.storage_options,
        write_digest=digests.write,
    )
    status = "failed"
    try:
        settings = options.snapshot_settings()
        snapshots = SnapshotWriter(writer.folder, writer.origin, settings, 0, lambda: None)
        with closing(snapshots):
            _copy(contents, writer, snapshots)
        status = "finished"
    finally:
        writer.close(status)
    return contents


def _read(folder: Folder) -> ParamLakeRun:
    """Return the one run in a folder, or raise an error that lists the runs to choose from."""
    entries = folder.list()
    if layouts.is_repository(entries):
        from layerscope._store.paramlake.repository import (
            ParamLakeRepository,  # An optional dependency.
        )

        repository = ParamLakeRepository(folder)
        history = repository.history("main")
        return repository.contents(history[0]["id"]) if history else ParamLakeRun({})
    if not layouts.is_run(entries):
        first, *others = ids = layouts.run_ids(folder)
        if others:
            raise UsageError(
                f"{folder.path} holds the runs {', '.join(ids)}. Convert one at a time, as in "
                f"{folder.path}/{first}."
            )
        folder = open_folder(f"{folder.path}/{first}", folder.storage_options)
    return arrays.read_contents(folder)


def _copy(contents: ParamLakeRun, writer: RunWriter, snapshots: SnapshotWriter) -> None:
    """Write each epoch's tensors, their statistics and the metrics."""
    series = {
        key: Series(index, KINDS[key.tensor_type], _tensor_name(key), key.layer)
        for index, key in enumerate(contents.tensors)
    }
    buffer, journal, table_builder = RowBuffer(), Journal(), RowTableBuilder(list(series.values()))
    _write_model_events(contents, series, journal)
    writer.append("events", journal.take_events())
    for epoch in contents.epochs:
        entries = []
        for key, tensor in contents.tensors.items():
            if epoch in tensor.epochs:
                values, own = tensor.read(epoch), series[key]
                buffer.add_array(epoch, own, 0, values)
                entries.append(snapshots.put(epoch, own.kind, own.name, 0, values))
        snapshots.commit(epoch, entries)
        journal.scalar(epoch, "recorded", float(bool(entries)))
        for name, by_epoch in contents.metrics.items():
            if epoch in by_epoch:
                journal.scalar(epoch, name, by_epoch[epoch], "user")
        writer.append("stats", table_builder.table(buffer.collect(buffer.length)))
        writer.append("scalars", journal.take_scalars())


def _write_model_events(
    contents: ParamLakeRun, series: Mapping[TensorKey, Series], journal: Journal
) -> None:
    """Add the events that describe the layers and tensors, and the gradients that were left out."""
    sizes = dict.fromkeys(contents.layers, 0)
    for key, own in series.items():
        if own.kind != "grad":
            tensor = contents.tensors[key]
            values = tensor.read(tensor.epochs[0])
            journal.tensor(0, own, list(values.shape), values.dtype.name, ())
            sizes[key.layer] += math.prod(values.shape) * (own.kind == "weight")
    layers = [
        {"layer": layer, "type": str(about.get("type", "")), "parameters": sizes[layer]}
        | {"aliases": [], "leaf": True, "mode_matters": False}
        for layer, about in contents.layers.items()
    ]
    journal.event(0, "layers", layers=layers)
    for key, reason in contents.left_out.items():
        journal.unobserved(0, f"the gradient of {key.name!r}", f"ParamLake misfiled it: {reason}")


def _tensor_name(key: TensorKey) -> str:
    """Return layerscope's name for one of ParamLake's tensors."""
    if key.tensor_type != "activations":
        return key.name
    return key.layer if key.tensor == "activation" else f"{key.layer}[{key.tensor}]"
