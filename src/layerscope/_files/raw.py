"""Reads and writes tensors that lie in a file as plain bytes, as in npy and safetensors."""

import mmap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import numpy as np

from layerscope._files.checks import check_fits
from layerscope._files.source import (
    Array,
    TensorInfo,
    TensorSource,
    array_blocks,
    native,
    native_dtype,
)

_WRITE_BYTES = 1 << 24
# Mapping a small tensor costs more than reading it.
_MAP_FROM_BYTES = 1 << 18
# Mapped pages count as the process's memory, so only this much is mapped at a time.
_WINDOW_BYTES = 1 << 26


class Extent(NamedTuple):
    """Where and how one tensor's bytes lie in a file."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]  # In the file's byte order.
    order: Literal["C", "F"] = "C"

    @property
    def info(self) -> TensorInfo:
        """The shape and dtype that the tensor has once it is read."""
        return TensorInfo(self.shape, native_dtype(self.dtype))


class RawSource(TensorSource):
    """The tensors at known offsets in one file. Large ones are read through memory maps."""

    def __init__(
        self,
        path: Path,
        extents: Mapping[str, Extent],
        aliases: Mapping[str, str] | None = None,
        skipped: Mapping[str, str] | None = None,
        unread: Mapping[str, str] | None = None,
    ) -> None:
        infos = {name: at.info for name, at in extents.items()}
        super().__init__(str(path), infos, aliases, skipped, unread)
        self._depend_on(path)
        self._extents = extents

    def _read(self, name: str) -> Array:
        extent = self._extents[name]
        check_fits(extent.info.nbytes, name, self.description)
        with self._files[0].open("rb") as file:
            file.seek(extent.offset)
            data = np.fromfile(file, np.uint8, extent.info.nbytes)
        return data.view(extent.dtype).reshape(extent.shape, order=extent.order)

    def _read_blocks(self, name: str, elements: int) -> Iterator[Array]:
        extent = self._extents[name]
        size, width = extent.info.size, extent.dtype.itemsize
        if size * width < _MAP_FROM_BYTES:
            yield from array_blocks(self._read(name), elements)
        elif extent.order == "F":
            whole = self._map(extent.offset, size, extent.dtype).reshape(extent.shape, order="F")
            yield from map(_aligned, array_blocks(whole, elements))
        else:
            span = elements * max(1, _WINDOW_BYTES // (elements * width))
            for start in range(0, size, span):
                count = min(span, size - start)
                window = self._map(extent.offset + start * width, count, extent.dtype)
                for at in range(0, count, elements):
                    yield _aligned(native(window[at : at + elements]))

    def _map(self, offset: int, count: int, dtype: np.dtype[Any]) -> Array:
        self._check_unchanged()
        lead, nbytes = offset % mmap.ALLOCATIONGRANULARITY, count * dtype.itemsize
        with self._files[0].open("rb") as file:
            pages = mmap.mmap(
                file.fileno(), lead + nbytes, access=mmap.ACCESS_READ, offset=offset - lead
            )
        return np.frombuffer(pages, np.uint8, nbytes, lead).view(dtype)


def write_values(source: TensorSource, name: str, file: IO[bytes]) -> None:
    """Write a tensor's bytes in C order, a block at a time."""
    for block in source._blocks(name, _WRITE_BYTES // source.info(name).dtype.itemsize):
        file.write(block.view(np.uint8).data)


def _aligned(block: Array) -> Array:
    return block if block.flags.aligned else block.copy()
