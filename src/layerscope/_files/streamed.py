"""Tensors that are decoded a piece at a time, and the `TensorSource` that holds them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from layerscope._files.checks import check_fits, damaged, reporting_damage
from layerscope._files.source import Array, TensorInfo, TensorSource, array_blocks, info_of, native

PIECE_ELEMENTS = 1 << 20


class Streamed(NamedTuple):
    """A tensor that is not read yet. ``pieces`` yields its values in C order, in flat arrays."""

    info: TensorInfo
    pieces: Callable[[], Iterable[Array]]

    @classmethod
    def of(cls, array: Array) -> "Streamed":
        """Wrap an array that is already in memory."""
        return cls(info_of(array), partial(array_blocks, array, PIECE_ELEMENTS))

    @classmethod
    def computed(cls, info: TensorInfo, compute: Callable[[], Array]) -> "Streamed":
        """Wrap a function that can only give the whole tensor."""

        def pieces() -> Iterator[Array]:
            check_fits(info.nbytes, "a tensor", "the file")
            return array_blocks(compute().reshape(info.shape), PIECE_ELEMENTS)

        return cls(info, pieces)

    def whole(self) -> Array:
        """Read all the values."""
        values, at = np.empty(self.info.size, self.info.dtype), 0
        for block in self.blocks(PIECE_ELEMENTS):
            values[at : at + block.size] = block
            at += block.size
        return values.reshape(self.info.shape)

    def blocks(self, elements: int) -> Iterator[Array]:
        """Yield the values ``elements`` at a time, whatever the sizes of the pieces."""
        held: list[Array] = []
        count = total = 0
        for piece in self.pieces():
            total += piece.size
            while piece.size:
                held.append(piece[: elements - count])
                piece, count = piece[elements - count :], count + held[-1].size
                if count == elements:
                    yield held[0] if len(held) == 1 else np.concatenate(held)
                    held, count = [], 0
        if total != self.info.size:
            raise ValueError(f"a tensor of {self.info.size:,} elements holds {total:,}")
        if held:
            yield np.concatenate(held)

    def transposed(self) -> "Streamed":
        """Return the tensor with its axes reversed."""
        info = TensorInfo(self.info.shape[::-1], self.info.dtype)
        return Streamed.computed(info, lambda: self.whole().T)


class StreamedSource(TensorSource):
    """The `Streamed` tensors at ``path``, whose values lie in ``files``."""

    def __init__(
        self,
        path: Path,
        files: Iterable[Path],
        tensors: Mapping[str, Streamed],
        aliases: Mapping[str, str] | None = None,
        skipped: Mapping[str, str] | None = None,
        unread: Mapping[str, str] | None = None,
    ) -> None:
        infos = {name: tensor.info for name, tensor in tensors.items()}
        super().__init__(str(path), infos, aliases, skipped, unread)
        self._depend_on(*files)
        self._path, self._tensors = path, tensors

    def _read(self, name: str) -> Array:
        check_fits(self.info(name).nbytes, name, self.description)
        with reporting_damage(self._path, IndexError):
            return self._tensors[name].whole()

    def _read_blocks(self, name: str, elements: int) -> Iterator[Array]:
        with reporting_damage(self._path, IndexError):
            yield from self._tensors[name].blocks(elements)


def file_pieces(
    path: Path, offset: int, nbytes: int, dtype: np.dtype[Any], piece: int = PIECE_ELEMENTS
) -> Callable[[], Iterator[Array]]:
    """Return a function that reads a range of a file as ``dtype``, ``piece`` elements at a time."""
    absolute, step = path.absolute(), piece * dtype.itemsize

    def pieces() -> Iterator[Array]:
        with absolute.open("rb") as file:
            file.seek(offset)
            for start in range(0, nbytes, step):
                yield native(np.frombuffer(file.read(min(step, nbytes - start)), dtype))

    return pieces


def add_tensor(tensors: dict[str, Streamed], name: str, tensor: Streamed, path: Path) -> None:
    """Add a tensor, unless it would hide another."""
    if name in tensors:
        raise damaged(path, f"two of its tensors are named {name!r:.80}")
    tensors[name] = tensor
