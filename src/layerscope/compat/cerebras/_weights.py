"""A checkpoint's variables, listed under TensorFlow's own keys."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from layerscope._api.files import load
from layerscope._files.source import Array

_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"


class GetWeights:
    """Reads a variable by its name, or iterates over pairs of a name and an array."""

    def __init__(self, ckpt_path: str | os.PathLike[str]) -> None:
        self._tensors = load(ckpt_path)
        keys = {name: key for key, name in self._tensors.aliases.items() if key.endswith(_VALUE)}
        self._keys = {name: keys.get(name, name) for name in self._tensors}

    @property
    def var_names(self) -> list[str]:
        """The names of the variables in the checkpoint."""
        return list(self._keys.values())

    def __getitem__(self, name: str) -> Array:
        return self._tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[tuple[str, Array]]:
        return ((name, self[name]) for name in self.var_names)

    def __len__(self) -> int:
        return len(self._keys)


class _WeightDict(dict[str, Array]):
    """Also answers to the shorter names that ``layerscope.load`` lists."""

    keys_by_name: Mapping[str, str]

    def __missing__(self, name: str) -> Array:
        if self.keys_by_name.get(name, name) == name:
            raise KeyError(name)
        return self[self.keys_by_name[name]]

    def __contains__(self, name: Any) -> bool:
        return super().__contains__(name) or super().__contains__(self.keys_by_name.get(name))


def get_weight_dict(ckpt_path: str | os.PathLike[str]) -> dict[str, Array]:
    """Read all the variables of a checkpoint, by name."""
    weights = GetWeights(ckpt_path)
    found = _WeightDict(iter(weights))
    found.keys_by_name = weights._keys
    return found
