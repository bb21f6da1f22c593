"""Reads the folders of ``torch.distributed.checkpoint``.

``.metadata`` is a pickle that lists each tensor's chunks, and where in the ranks' files each lies
as a ``torch.save`` file of its own. See metadata.py and filesystem.py in that package. A rank's
tensors may instead be in safetensors, which `HuggingFaceStorageWriter` saves with no ``.metadata``.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import product
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from layerscope._errors import FormatError, NotFoundError
from layerscope._files.leaves import Unread
from layerscope._files.pytorch.archives import Span, reading
from layerscope._files.pytorch.contents import Contents
from layerscope._files.pytorch.saved import load_saved, no_storage
from layerscope._files.pytorch.tensors import Stored, UnreadableError, form, integers
from layerscope._files.pytorch.unpickler import unpickle
from layerscope._files.safetensors_files import Header, parse_json, read_header
from layerscope._files.source import Array, TensorInfo, TensorSource

_SLAB_BYTES = 1 << 25
_MAX_SPLIT_AXES = 8
_Box = tuple[tuple[int, int], ...]  # A start and a stop for each axis.
_Chunk = Span | Stored  # A ``torch.save`` file, or a tensor in safetensors.
_RANK_FILE = re.compile(r"shard-\d+-model-\d+-of-\d+\.safetensors")


class _Entry(NamedTuple):
    """What one metadata file says of one name. Only a tensor has ``info``, and boxes with axes."""

    info: TensorInfo | None
    chunks: list[tuple[_Box, _Chunk]]


def is_metadata(head: bytes) -> bool:
    """Tell whether a file begins as a distributed checkpoint's metadata does."""
    start = head[:96]
    return start[:1] == b"\x80" and b"torch.distributed." in start and b"point.metadata" in start


def read_distributed(path: Path) -> TensorSource:
    """Open a distributed checkpoint by its metadata. A tensor is assembled when it is read."""
    # Ranks that save without collectives write one such file each.
    ranks = sorted(path.parent.glob("__*.metadata"), key=lambda file: (len(file.name), file.name))
    listings = ranks if path in ranks else [path]
    contents, files = Contents(path), _Files(path)
    entries: dict[str, dict[str, _Entry | Unread]] = {}
    with reading(path):
        for listing in listings:
            for name, entry in _entries(listing, files):
                entries.setdefault(name, {})[listing.stem.strip("_")] = entry
        for name, by_rank in entries.items():
            for label, entry in _joined(name, by_rank).items():
                contents.add(_value(label, entry, contents), label)
        for name, reason in files.leftovers():
            contents.add(Unread(reason), name)
        return contents.source(*listings, *(path.parent / name for name in files.spans))


def rank_files(folder: Path) -> list[Path]:
    """Return the files in which `HuggingFaceStorageWriter` leaves each rank's chunks."""
    return sorted(file for file in folder.iterdir() if _RANK_FILE.fullmatch(file.name))


def read_rank_files(files: Sequence[Path]) -> TensorSource:
    """Open such files as one checkpoint. They record where a chunk lies, but not in what shape."""
    contents = Contents(folder := files[0].parent)
    chunks: dict[str, list[tuple[_Box, Stored]]] = {}
    with reading(folder):
        for file in files:
            header = read_header(file)
            places = parse_json(header.metadata["DCP_SHARDING_INFO"].encode(), file)
            for name in header.entries:
                try:
                    chunk = _raw_chunk(file, header, name)
                except UnreadableError as error:
                    contents.add(Unread(str(error)), name)
                    continue
                corners = zip(
                    integers(places[name]["saved_offsets"]), chunk.info.shape, strict=True
                )
                chunks.setdefault(name, []).append((tuple((a, a + n) for a, n in corners), chunk))
        for name, own in chunks.items():
            axes = zip(*(box for box, _ in own), strict=True)
            shape = tuple(max(stop for _, stop in axis) for axis in axes)
            filled = [(box, chunk) for box, chunk in own if chunk.info.size]
            entry = _Entry(TensorInfo(shape, own[0][1].info.dtype), [*filled])
            contents.add(_value(name, entry, contents), name)
        return contents.source(*files)


def _raw_chunk(file: Path, header: Header, name: str) -> Stored:
    if not header.is_plain(name):
        raise UnreadableError("its dtype is not supported in a rank's safetensors")
    extent = header.extents[name]
    span = Span.of(file).part(extent.offset, extent.info.nbytes)
    return Stored(extent.info, lambda: span.array().view(extent.dtype).reshape(extent.shape), span)


class _Files:
    """The ranks' files, with the parts of each that the metadata has claimed."""

    def __init__(self, metadata: Path) -> None:
        self._metadata = metadata
        self.spans: dict[str, Span] = {}
        self._claims: dict[str, set[tuple[int, int]]] = {}
        self._header = cache(read_header)

    def claim(self, place: dict[str, Any], entry: str) -> _Chunk:
        """Return the chunk of an entry that a ``_StorageInfo`` points to."""
        name, (start, size) = place["relative_path"], integers([place["offset"], place["length"]])
        if name not in self.spans:
            if (spelled := PureWindowsPath(name)).anchor or ".." in spelled.parts:
                raise FormatError(f"{self._metadata} names {name!r}, which is outside its folder.")
            if not (file := self._metadata.parent / name).is_file():
                raise NotFoundError(f"{self._metadata} names {name!r}, which is missing. Copy it.")
            self.spans[name] = Span.of(file)
        file, claims = self._metadata.parent / name, self._claims.setdefault(name, set())
        with reading(file):
            span = self.spans[name].part(start, size)
            head = self.spans[name].part(start, self.spans[name].size - start).head(9)
        if head[4:] != b"\0\0\0\0{":
            claims.add((start, size))
            return span
        # In safetensors, each of a rank's tensors points to the header that they share.
        header = self._header(file, start)
        claims.add((start, 8 + int.from_bytes(head[:8], "little")))
        claims.add((header.extents[entry].offset, header.extents[entry].info.nbytes))
        return _raw_chunk(file, header, entry)

    def leftovers(self) -> Iterator[tuple[str, str]]:
        """Yield each file that has bytes which were not claimed, with a reason."""
        for file in sorted(self._metadata.parent.glob("*.distcp")):
            if file.name not in self.spans and file.stat().st_size:
                yield file.name, "the checkpoint's metadata does not name this file"
        for name, claims in self._claims.items():
            end = 0
            for start, size in sorted(claims):
                if start < end:
                    raise ValueError(f"it gives the same bytes of {name!r} to two entries")
                end = start + size
            if spare := self.spans[name].size - sum(size for _, size in claims):
                yield name, f"{spare:,} of its bytes belong to no entry"


def _entries(listing: Path, files: _Files) -> Iterator[tuple[str, _Entry | Unread]]:
    whole = Span.of(listing)
    with whole.open() as file:
        metadata = unpickle(file, whole.size, no_storage).attributes
    places = {}
    for index, place in metadata["storage_data"].items():
        offset = index.attributes.get("offset")
        key = _text(index.attributes["fqn"]), None if offset is None else integers(offset)
        places[key] = place.attributes
    for name, described in metadata["state_dict_metadata"].items():
        members, boxes = described.attributes, dict[_Box, Any]({(): None})
        if is_tensor := "chunks" in members:
            chunks = (chunk.attributes for chunk in members["chunks"])
            corners = ((integers(chunk["offsets"]), integers(chunk["sizes"])) for chunk in chunks)
            boxes = {
                tuple((a, a + n) for a, n in zip(start, sizes, strict=True)): start
                for start, sizes in corners
            }
        found = {box: places.get((_text(name), start)) for box, start in boxes.items()}
        try:
            spans = [(box, files.claim(place, name)) for box, place in found.items() if place]
            if any(place and place.get("transform_descriptors") for place in found.values()):
                raise UnreadableError("it was compressed or otherwise transformed as it was saved")
            info = None
            if is_tensor:
                state = members["properties"].state
                dtype = state["dtype"] if isinstance(state, dict) else state[0]
                if "float4" in dtype.name:
                    spans = [(_doubled(box), span) for box, span in spans]
                info = form(members["size"], dtype.name, listing)
            yield name, _Entry(info, [(box, span) for box, span in spans if all(_shape(box))])
        except UnreadableError as error:
            yield name, Unread(str(error))


def _text(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError("an entry's name is not text")
    return name


def _doubled(box: _Box) -> _Box:
    """Return the box of the float4 values in a box of bytes."""
    *leading, (start, stop) = box or ((0, 1),)
    return *leading, (2 * start, 2 * stop)


def _shape(box: _Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def _joined(name: str, by_rank: dict[str, _Entry | Unread]) -> dict[str, _Entry | Unread]:
    """Join the ranks' chunks of a tensor. If they are rather copies, each keeps a name."""
    first, *later = by_rank.values()
    sound = [entry for entry in by_rank.values() if isinstance(entry, _Entry)]
    if later and len(sound) == len(by_rank) and len({entry.info for entry in sound}) == 1:
        chunks = [chunk for entry in sound for chunk in entry.chunks]
        if len({box for box, _ in chunks}) == len(chunks):
            return {name: _Entry(sound[0].info, chunks)}
    return {name: first} | {f"{name}@rank{rank}": by_rank[rank] for rank in list(by_rank)[1:]}


def _value(name: str, entry: _Entry | Unread, contents: Contents) -> Any:
    if isinstance(entry, Unread):
        return entry
    if entry.info is None:
        if not entry.chunks or not isinstance(span := entry.chunks[0][1], Span):
            return Unread("the metadata does not say where it is")
        return load_saved(span, contents, name)
    if not _tiles([box for box, _ in entry.chunks], entry.info.shape):
        return Unread("its chunks leave a gap or overlap, so a rank's part may be missing")
    tensor = _Chunked(name, entry.info, entry.chunks, contents.path)
    # An expanded tensor is saved as it is, so a chunk can be larger than its bytes.
    held = sum(one.size if isinstance(one, Span) else one.info.nbytes for _, one in entry.chunks)
    repeats = max(0, entry.info.nbytes - 4 * held)
    return Stored(entry.info, tensor.read, tensor, repeats, tensor.blocks)


def _tiles(boxes: Sequence[_Box], shape: tuple[int, ...]) -> bool:
    """Tell whether boxes cover each element exactly once.

    They do if their corners, with alternating signs, cancel to those of the whole. That takes one
    pass, where trying each pair for an overlap would be slow for thousands of ranks.
    """
    whole = tuple((0, length) for length in shape)
    if any(len(box) != len(shape) for box in boxes) or not all(shape):
        return not boxes
    axes = [axis for axis, ends in enumerate(whole) if any(box[axis] != ends for box in boxes)]
    if len(axes) > _MAX_SPLIT_AXES:
        return False
    corners: Counter[tuple[int, ...]] = Counter()
    for box, weight in (*((box, 1) for box in boxes), (whole, -1)):
        for sides in product((0, 1), repeat=len(axes)):
            corner = tuple(box[axis][side] for axis, side in zip(axes, sides, strict=True))
            corners[corner] += -weight if sum(sides) % 2 else weight
    return not any(corners.values())


class _Chunked:
    """A tensor whose chunks tile it."""

    def __init__(
        self, name: str, info: TensorInfo, chunks: list[tuple[_Box, _Chunk]], path: Path
    ) -> None:
        self._name, self._info, self._chunks, self._path = name, info, chunks, path

    def read(self) -> Array:
        """Assemble the whole tensor."""
        return self._assemble(tuple((0, length) for length in self._info.shape), self._open)

    def blocks(self, elements: int) -> Iterator[Array]:
        """Yield flat blocks, and assemble only a slab of the tensor at a time."""
        opened, rest = cache(self._open), np.empty(0, self._info.dtype)
        for slab in map(partial(self._assemble, opened=opened), self._slabs()):
            flat = slab.reshape(-1)
            if rest.size:
                missing = elements - rest.size
                rest, flat = np.concatenate([rest, flat[:missing]]), flat[missing:]
                if rest.size < elements:
                    continue
                yield rest
            end = flat.size - flat.size % elements
            yield from (flat[start : start + elements] for start in range(0, end, elements))
            rest = flat[end:].copy()
        if rest.size:
            yield rest

    def _slabs(self) -> Iterator[_Box]:
        """Yield boxes of a bounded size, which follow each other in C order."""
        shape, most = self._info.shape, _SLAB_BYTES // self._info.dtype.itemsize
        whole = tuple((0, length) for length in shape)
        if self._info.size <= most:
            yield whole
            return
        axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most)
        step = most // math.prod(shape[axis + 1 :])
        for index in np.ndindex(shape[:axis]):
            for start in range(0, shape[axis], step):
                part = start, min(start + step, shape[axis])
                yield *((at, at + 1) for at in index), part, *whole[axis + 1 :]

    def _assemble(self, box: _Box, opened: Any) -> Array:
        values = np.empty(_shape(box), self._info.dtype)
        for chunk, span in self._chunks:
            both = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(box, chunk, strict=True))
            if all(start < stop for start, stop in both):
                values[_within(both, box)] = opened(chunk, span).read()[_within(both, chunk)]
        return values

    def _open(self, box: _Box, chunk: _Chunk) -> Stored:
        contents = Contents(self._path)
        contents.add(load_saved(chunk, contents) if isinstance(chunk, Span) else chunk, "chunk")
        tensor = contents.tensors.get("chunk")
        if tensor is None or tensor.info != (_shape(box), self._info.dtype):
            raise ValueError(f"a chunk of {self._name!r} is not the tensor that it is said to be")
        if contents.unread or len(contents.tensors) > 1:
            raise ValueError(f"a chunk of {self._name!r} holds more than one tensor")
        return tensor


def _within(box: _Box, outer: _Box) -> tuple[slice, ...]:
    return tuple(slice(a - at, b - at) for (a, b), (at, _) in zip(box, outer, strict=True))
