"""The ``layerscope convert`` command, which also turns a ParamLake store into a run."""

import os
from typing import Annotated, Any

import typer

from layerscope._cli.options import (
    AsJson,
    Exclude,
    Kind,
    Names,
    StorageOptions,
    parse_storage_options,
)
from layerscope._cli.output import print_json, print_stderr, print_view
from layerscope._errors import UsageError
from layerscope._util.text import counted, listed, printable

Source = Annotated[
    str,
    typer.Argument(
        metavar="SOURCE",
        help="A tensor file, a model's folder, RUN, RUN@STEP or a ParamLake store.",
    ),
]
Target = Annotated[
    str,
    typer.Argument(
        metavar="TARGET",
        help="A .safetensors, .npz, .npy, .pt or TensorFlow .index; for ParamLake, a new run.",
    ),
]


def convert(
    source: Source,
    target: Target,
    names: Names = None,
    exclude: Exclude = None,
    kind: Kind = None,
    as_json: AsJson = False,
    storage: StorageOptions = None,
) -> None:
    """Copy tensors into another format, bit for bit."""
    from layerscope._api.files import open_path
    from layerscope._files import read_write
    from layerscope._files.formats import SUFFIXES

    options = parse_storage_options(storage)
    if _is_paramlake(source, options):
        if names or exclude or kind or target.lower().endswith(SUFFIXES):
            raise UsageError(
                f"{source} is a ParamLake store, which converts whole, into a run. Give only a new "
                "folder as the target, and then convert that run's tensors."
            )
        _convert_paramlake(source, target, options, as_json)
        return
    found = open_path(source, kind=kind, storage_options=options)
    written = read_write.convert(found, target, names or [], exclude or [])
    infos = {name: written.info(name) for name in written}
    size = sum(info.nbytes for info in infos.values())
    if left_out := list(written.skipped):
        print_stderr(f"warning: Left out what is not a tensor: {listed(left_out, show=str)}.")
    if as_json:
        tensors = [
            {"name": name, "shape": list(info.shape), "dtype": info.dtype.name}
            for name, info in infos.items()
        ]
        result = {"source": source, "target": target, "bytes": size, "tensors": tensors}
        print_json(result | {"skipped": dict(written.skipped)})
    else:
        count = counted(len(infos), "tensor")
        print_view(printable(f"Wrote {count} ({size:,} bytes) to {target}"))


def _is_paramlake(source: str, options: dict[str, Any] | None) -> bool:
    if "://" not in source and not os.path.isdir(source):
        return False  # A plain file needs none of the store's heavy imports.
    from layerscope._store.filesystem.folder import open_folder
    from layerscope._store.paramlake.layouts import is_store

    return is_store(open_folder(source, options if "://" in source else None))


def _convert_paramlake(
    source: str, target: str, options: dict[str, Any] | None, as_json: bool
) -> None:
    from layerscope._record.convert_paramlake import convert_store

    contents = convert_store(source, target, options)
    if as_json:
        skipped = {key.name: reason for key, reason in contents.left_out.items()}
        print_json(
            {"source": source, "target": target, "steps": contents.epochs, "skipped": skipped}
        )
    else:
        counts = counted(len(contents.tensors), "tensor"), counted(len(contents.epochs), "epoch")
        print_view(printable(f"Wrote {' over '.join(counts)} to the run {target}"))
