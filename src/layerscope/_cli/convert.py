"""``layerscope convert``"""

from typing import Annotated

import typer

from layerscope._cli.options import AsJson, Kind, StorageOptions, parse_storage_options
from layerscope._cli.output import print_json, print_view, tell
from layerscope._text import counted, listed, printable

Source = Annotated[
    str, typer.Argument(metavar="SOURCE", help="A tensor file, a model's folder, RUN or RUN@STEP.")
]
Target = Annotated[
    str,
    typer.Argument(metavar="TARGET", help="A .safetensors, .npz, .npy, .pt or TensorFlow .index."),
]
Names = Annotated[
    list[str] | None,
    typer.Argument(metavar="[NAME]...", help="Only these tensors. * and ? are wildcards."),
]


def convert(
    source: Source,
    target: Target,
    names: Names = None,
    kind: Kind = None,
    as_json: AsJson = False,
    storage: StorageOptions = None,
) -> None:
    """Copy tensors into another format, bit for bit."""
    from layerscope._api import files

    found = files.load(source, kind=kind, storage_options=parse_storage_options(storage))
    written = files.convert(found, target, names or [])
    infos = {name: written.info(name) for name in written}
    size = sum(info.nbytes for info in infos.values())
    if left_out := list(written.skipped):
        tell(f"warning: Left out what is not a tensor: {listed(left_out, show=str)}.")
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
