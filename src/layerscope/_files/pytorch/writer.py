"""Writes PyTorch checkpoints."""

from pathlib import Path
from typing import Any

import numpy as np

from layerscope._errors import StorageError, UnsupportedError
from layerscope._files.source import TensorSource
from layerscope._util.optional import import_optional


def write_torch(source: TensorSource, path: Path) -> None:
    """Write tensors with ``torch.save``, as a flat dictionary in which tied tensors stay tied."""
    torch = import_optional("torch", "torch", "PyTorch files")
    tensors: dict[str, Any] = {}
    for name in source:
        shape, dtype = source.info(name)
        if not isinstance(torch_dtype := getattr(torch, dtype.name, None), torch.dtype) or (
            dtype.name.endswith(("int1", "int2", "int4"))  # PyTorch names these, but has no values.
        ):
            raise UnsupportedError(f"PyTorch cannot hold {name!r}, of {dtype}. Use .npz.")
        if (owner := source.aliases.get(name, name)) not in tensors:
            tensors[owner] = torch.empty(shape, dtype=torch_dtype, device="cpu")
            if tensors[owner].numel():
                memory = tensors[owner].reshape(-1).view(torch.uint8).numpy()
                np.copyto(memory.view(dtype).reshape(shape), source[name])
    try:
        with path.open("wb") as file:
            torch.save({name: tensors[source.aliases.get(name, name)] for name in source}, file)
    except RuntimeError as error:
        raise StorageError(f"PyTorch could not write {path.name}: {error}") from error
