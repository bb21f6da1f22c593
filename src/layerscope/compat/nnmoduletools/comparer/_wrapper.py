"""One side of a comparison."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from layerscope._api.files import as_source
from layerscope._files.source import Array, TensorSource
from layerscope._files.values import is_tensor

Names = str | Iterable[str] | None


class NPZWrapper(Mapping[str, Array]):
    """The arrays of a tensor file or a dict. A lone array is named ``darray``."""

    def __init__(self, npz: Any, role: str = "darray") -> None:
        self.role = role
        if isinstance(npz, NPZWrapper):
            npz = npz._source
        self._source: TensorSource = as_source({"darray": npz} if is_tensor(npz) else npz)

    def info(self, tensor: Names = None) -> None:
        """Print the names and shapes."""
        for name in listed(tensor, self):
            print(f"tensor={name!r}, #shape {self._source.info(name).shape}")

    def __getitem__(self, name: str) -> Array:
        return self._source[name]

    def __contains__(self, name: object) -> bool:
        return name in self._source

    def __iter__(self) -> Iterator[str]:
        return iter(self._source)

    def __len__(self) -> int:
        return len(self._source)


def listed(tensor: Names, everything: Iterable[str]) -> list[str]:
    return [tensor] if isinstance(tensor, str) else list(everything if tensor is None else tensor)
