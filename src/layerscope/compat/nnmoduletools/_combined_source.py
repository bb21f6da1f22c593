"""Presents tensors from several sources as one source, under new names and shapes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray

from layerscope.compat._bridge import TensorInfo, TensorSource


class LazyTensor(NamedTuple):
    """A reference to one tensor of a source, with the shape in which to read it.

    ``open`` returns the source. It is called for each read, so that thousands of files are never
    open at once.
    """

    open: Callable[[], TensorSource]
    name: str
    info: TensorInfo


class CombinedSource(TensorSource):
    """A tensor source whose tensors are read from other sources when they are asked for."""

    def __init__(
        self,
        description: str,
        parts: Mapping[str, LazyTensor],
        unread: Mapping[str, str] | None = None,
    ) -> None:
        infos = {name: part.info for name, part in parts.items()}
        super().__init__(description, infos, unread=unread)
        self._parts = parts

    def _read(self, name: str) -> NDArray[Any]:
        part = self._parts[name]
        return part.open()[part.name].reshape(part.info.shape)


def lazy_tensor(
    source: TensorSource, name: str, shape: tuple[int, ...] | None = None
) -> LazyTensor:
    """Return a reference to a tensor of an open source, in another shape if one is given."""
    info = source.info(name)
    return LazyTensor(lambda: source, name, info if shape is None else info._replace(shape=shape))
