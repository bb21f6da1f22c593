"""How snapshots are stored."""

from dataclasses import dataclass

from layerscope._errors import UsageError, did_you_mean

STORES = ("zarr", "icechunk")
# Only codecs of the Zarr v3 specification, so that any Zarr reader can decode them.
ALGORITHMS = (
    *("blosc_zstd", "blosc_lz4", "blosc_lz4hc", "blosc_zlib", "blosc_blosclz"),
    *("zstd", "gzip", "none"),
)
MAX_CHUNK_BYTES = 1 << 30


@dataclass(frozen=True)
class Compression:
    algorithm: str = "blosc_zstd"
    level: int = 1
    # Groups the bytes of equal significance. Only the blosc algorithms can.
    shuffle: bool = True

    def __post_init__(self) -> None:
        if self.algorithm not in ALGORITHMS:
            raise UsageError(
                f"Unknown compression {self.algorithm!r}."
                f"{did_you_mean(str(self.algorithm), ALGORITHMS)} "
                f"The algorithms are {', '.join(ALGORITHMS)}."
            )
        highest = 22 if self.algorithm == "zstd" else 9
        if not 0 <= self.level <= highest:
            raise UsageError(
                f"The level of {self.algorithm} must be from 0 to {highest}; got {self.level}."
            )


@dataclass(frozen=True)
class SnapshotSettings:
    """A gradient setting of None means the same as for the other kinds."""

    store: str = "zarr"
    compression: Compression = Compression()
    gradient_compression: Compression | None = None
    chunk_bytes: int = 4 << 20
    gradient_chunk_bytes: int | None = None
    max_bytes: int | None = None
    commit_every: int = 1
    branch: str = "main"
    tag_snapshots: bool = False

    def __post_init__(self) -> None:
        for option in ("chunk_bytes", "gradient_chunk_bytes"):
            size = getattr(self, option)
            if size is not None and not 1 <= size <= MAX_CHUNK_BYTES:
                raise UsageError(f"{option} must be from 1 to {MAX_CHUNK_BYTES:,}; got {size:,}.")

    def for_kind(self, kind: str) -> tuple[Compression, int]:
        """Return the compression and the chunk size of a kind."""
        if not kind.endswith("grad"):
            return self.compression, self.chunk_bytes
        return (
            self.gradient_compression or self.compression,
            self.gradient_chunk_bytes or self.chunk_bytes,
        )
