"""ParamLake's options, and their translation to the options of ``watch``."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict

from layerscope.compat._bridge import (
    ALGORITHMS,
    Folder,
    Options,
    configs,
    errors,
    open_folder,
    parse_options,
)

# An interval in steps that is never reached, since the epoch callback asks for snapshots itself.
_NEVER = 2**60
_SCHEMES = {"s3": "s3", "gcs": "gs", "azure": "az"}
_PLACES = ("local", *_SCHEMES)
_BLOSC = {"blosc": "blosc_lz4"} | {n: f"blosc_{n}" for n in ("lz4", "lz4hc", "zlib", "blosclz")}


def _folder_name(name: str) -> str:
    """Check that a ``run_id`` can be the name of a folder."""
    if re.search(r"[/\\\0]|^\.", name):
        raise ValueError("it names a folder, so it may hold no slash and not begin with a dot")
    return name


class _ConfigSection(BaseModel):
    """A group of ParamLake's options, which refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class _GradientsSection(_ConfigSection):
    """The option ``gradients``. Gradients are captured only automatically, and in one way."""

    enabled: bool = True
    auto_tracking: bool = True
    track_method: Annotated[
        str, configs.one_of("method", ["auto", "train_step", "optimizer", "callback"])
    ] = "auto"


class _CompressionSection(_ConfigSection):
    """The option ``compression``."""

    algorithm: Annotated[str, configs.one_of("algorithm", [*ALGORITHMS, *_BLOSC])] | None = (
        "blosc_zstd"
    )
    level: configs.Whole = 3
    shuffle: bool = True

    def watch_option(self) -> dict[str, Any]:
        """Return the same setting as ``watch`` takes it."""
        algorithm = _BLOSC.get(self.algorithm or "", self.algorithm or "none")
        return {"algorithm": algorithm, "level": min(self.level, 9), "shuffle": self.shuffle}


class _GradientCompressionSection(_CompressionSection):
    """The option ``gradient_compression``, whose default level is higher."""

    level: configs.Whole = 5


class _ChunkingSection(_ConfigSection):
    """The option ``chunking``. Only the two sizes have an effect."""

    time_dimension: Any = None
    spatial_dimensions: Any = None
    target_chunk_size: configs.Bytes = 1 << 20
    gradient_chunk_size: configs.Bytes = 1 << 19


class _IcechunkSection(_ConfigSection):
    """The option ``icechunk``. Its frequency counts epochs."""

    commit_frequency: configs.Whole = 10
    tag_snapshots: bool = False
    verbose: bool = False


class ParamLakeConfig(_ConfigSection):
    """All of ParamLake's options. The fields of type ``Any`` are accepted, and have no effect."""

    output_path: configs.PathText | None = None
    run_id: Annotated[str, AfterValidator(_folder_name)] | None = None
    capture_frequency: configs.Count = 1
    capture_weights: bool = True
    capture_non_trainable: bool = True
    capture_gradients: bool = True
    capture_activations: bool = False
    gradients: _GradientsSection = _GradientsSection()
    activations: Any = None
    include_layers: configs.Patterns | None = None
    exclude_layers: configs.Patterns | None = None
    include_types: configs.Types | None = None

    compression: Annotated[_CompressionSection, configs.shorthand_for("algorithm")] = (
        _CompressionSection()
    )
    gradient_compression: Annotated[
        _GradientCompressionSection, configs.shorthand_for("algorithm")
    ] = _GradientCompressionSection()
    chunking: _ChunkingSection = _ChunkingSection()

    # ParamLake's manual and its code swap the meanings of these two, so each takes both sets.
    storage_backend: Annotated[str, configs.one_of("backend", ["zarr", "icechunk", *_PLACES])] = (
        "zarr"
    )
    storage_type: Annotated[str, configs.one_of("type", [*_PLACES, "zarr", "icechunk"])] = "zarr"
    bucket: str | None = None
    prefix: str | None = None
    region: str | None = None
    endpoint_url: str | None = None
    account: str | None = None
    container: str | None = None
    create_repo: bool = False
    icechunk: _IcechunkSection = _IcechunkSection()

    verbose: bool = False
    async_writes: bool = False
    adaptive_collection: bool = False
    buffer_size: Any = None
    memory_threshold: Any = None
    memory_check_interval: Any = None

    @property
    def is_versioned(self) -> bool:
        """Whether the tensors go into an Icechunk repository."""
        return "icechunk" in (self.storage_backend, self.storage_type)

    @property
    def state_kinds(self) -> list[str]:
        """The kinds of tensor that are stored at the end of a captured epoch."""
        return ["weight"] * self.capture_weights + ["buffer"] * self.capture_non_trainable

    def open_store(self) -> Folder:
        """Open the folder or the cloud prefix that holds the runs."""
        chosen = [word for word in (self.storage_type, self.storage_backend) if word in _SCHEMES]
        if not chosen and self.bucket and self.is_versioned and self.storage_type != "local":
            chosen = ["s3"]
        settings = {
            "s3": {"region": self.region, "endpoint": self.endpoint_url},
            "az": {"account_name": self.account, "endpoint": self.endpoint_url},
        }
        if not chosen:
            path = self.output_path or "paramlake_data.zarr"
            scheme, is_url, _ = path.partition("://")
            return open_folder(path, settings.get(scheme) if is_url else None)
        scheme = _SCHEMES[chosen[0]]
        needed = "container" if scheme == "az" else "bucket"
        if not (bucket := getattr(self, needed)):
            raise errors.UsageError(f"Storage on {chosen[0]} needs the option {needed}.")
        return open_folder(f"{scheme}://{bucket}/{self.prefix or ''}", settings.get(scheme))

    def watch_options(self) -> Options:
        """Return the options for ``watch``, apart from the path and the layer filters."""
        is_tracked = self.gradients.enabled and self.gradients.auto_tracking
        in_step = ["grad"] * (self.capture_gradients and is_tracked)
        in_step += ["activation"] * self.capture_activations
        options = {
            "kinds": self.state_kinds + in_step,
            "snapshot": in_step,
            "snapshot_every": _NEVER,
            "budget": None,
            "quiet": not self.verbose,
            "compression": self.compression.watch_option(),
            "gradient_compression": self.gradient_compression.watch_option(),
            "chunk_bytes": _within_limits(self.chunking.target_chunk_size),
            "gradient_chunk_bytes": _within_limits(self.chunking.gradient_chunk_size),
        }
        versioned = {"store": "icechunk", "commit_every": _NEVER} if self.is_versioned else {}
        return parse_options(options, versioned)


def parse_config(config: object, keywords: Mapping[str, Any]) -> ParamLakeConfig:
    """Return the checked options of a dict or a YAML file, overridden by the keywords.

    A keyword that is a section overrides only the keys that it has.
    """
    merged = dict(configs.given_options(config))
    for key, value in keywords.items():
        both = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = {**merged[key], **value} if both else value
    return configs.validate(ParamLakeConfig, merged, config=config, keywords=keywords)


def _within_limits(chunk_bytes: int) -> int:
    """Clamp a chunk size to the range that ``watch`` accepts."""
    return min(max(chunk_bytes, 1 << 10), 1 << 28)
