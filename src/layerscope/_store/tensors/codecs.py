"""A chunk's bytes: compressed, then followed by their CRC-32C, as Zarr v3 lays them out."""

import gzip
import multiprocessing
from typing import Any

import google_crc32c
import numpy as np
from numcodecs import blosc, zstd
from numpy.typing import NDArray

from layerscope._store.tensors.settings import Compression

# With blosc's own, smaller blocks, real weights shrink less than half as much.
_BLOCK_BYTES = 1 << 20


def _prepare_blosc() -> None:
    # Blosc's shared context has threads that a fork loses, and is torn down at exit.
    blosc.use_threads = False
    # Its first call makes a multiprocessing lock. That settles the start method, and the user's
    # own `set_start_method` would then fail.
    if hasattr(blosc, "get_mutex"):  # Gone in numcodecs 0.17.
        chosen = multiprocessing.get_start_method(allow_none=True)
        blosc.get_mutex()
        multiprocessing.set_start_method(chosen, force=True)


_prepare_blosc()


def checksum(data: bytes) -> int:
    value: int = google_crc32c.value(data)
    return value


def describe(compression: Compression, item_bytes: int) -> list[dict[str, Any]]:
    """Return the ``codecs`` of an array's metadata."""
    codecs: list[dict[str, Any]] = [{"name": "bytes", "configuration": {"endian": "little"}}]
    family, _, inner = compression.algorithm.partition("_")
    configurations = {
        "blosc": {
            "cname": inner,
            "clevel": compression.level,
            "shuffle": "shuffle" if compression.shuffle else "noshuffle",
            "typesize": item_bytes,
            "blocksize": _BLOCK_BYTES,
        },
        "zstd": {"level": compression.level, "checksum": False},
        "gzip": {"level": compression.level},
    }
    if family in configurations:
        codecs.append({"name": family, "configuration": configurations[family]})
    return [*codecs, {"name": "crc32c"}]


def encode(values: NDArray[Any], compression: Compression) -> bytes:
    """Encode a flat, contiguous array."""
    family, _, inner = compression.algorithm.partition("_")
    data: bytes
    match family:
        case "blosc":
            shuffle = blosc.SHUFFLE if compression.shuffle else blosc.NOSHUFFLE
            data = blosc.compress(values, inner.encode(), compression.level, shuffle, _BLOCK_BYTES)
        case "zstd":
            data = zstd.compress(values, compression.level)
        case "gzip":
            data = gzip.compress(values.view(np.uint8).data, compression.level, mtime=0)
        case _:
            data = values.tobytes()
    return data + checksum(data).to_bytes(4, "little")


def verified(chunk: bytes) -> bytes:
    """Return a chunk without its checksum. Raises ValueError unless they agree."""
    data = chunk[:-4]
    if not data or checksum(data) != int.from_bytes(chunk[-4:], "little"):
        raise ValueError("its checksum does not match")
    return data


def decode(chunk: bytes, algorithm: str) -> bytes:
    """Check first: a decompressor may crash on damaged input."""
    data = verified(chunk)
    match algorithm.partition("_")[0]:
        case "blosc":
            data = blosc.decompress(data)
        case "zstd":
            data = zstd.decompress(data)
        case "gzip":
            data = gzip.decompress(data)
    return data
