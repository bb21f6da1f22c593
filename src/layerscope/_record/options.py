"""The options of ``watch``, ``track`` and the callbacks: their types, defaults and checks.

To add an option, give it a field in ``Options``, a line in ``WatchOptions`` and a line in the
docstring of ``watch``. A test fails until all three agree.
"""

import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Iterable, Mapping
from importlib.util import find_spec
from typing import Annotated, Any, Literal, Self, TypedDict, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    field_validator,
    model_validator,
)

from layerscope._diagnose.finding import Finding
from layerscope._diagnose.kinds import FINDING_KINDS
from layerscope._errors import MissingPackageError
from layerscope._record.alerts.webhook import read_url
from layerscope._record.hparams import values as hparam_values
from layerscope._stats.schema import KINDS
from layerscope._store.snapshots.settings import ALGORITHMS, Compression, SnapshotSettings
from layerscope._util import config as configs

_Function = TypeVar("_Function", bound=Callable[..., Any])

_OPTIONAL_KINDS = ("input", "input_grad", "optimizer_state")
_ICECHUNK_ONLY = ("commit_every", "branch", "tag_snapshots")
_RECORDS = ("loss", "data", "loop", "signals")
_SECRETS = ("storage_options", "webhook")
# A hang never stops a training, and the other kinds show only once it has ended.
_UNSTOPPABLE = ("hang", "crashed", "interrupted", "no_steps", "not_checked")
# For each tracker, the packages of which one is needed to forward to it.
_TRACKERS = {
    "wandb": ("wandb",),
    "mlflow": ("mlflow",),
    "tensorboard": ("tensorboard", "tensorboardX"),
}
_DEFAULTS = SnapshotSettings()


class _FrozenModel(BaseModel):
    """A pydantic model that is immutable, and refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class _CompressionOptions(_FrozenModel):
    """The value of ``compression`` or ``gradient_compression``."""

    algorithm: Annotated[str, configs.one_of("algorithm", ALGORITHMS)] = (
        _DEFAULTS.compression.algorithm
    )
    level: Annotated[configs.Whole, Field(le=9)] = _DEFAULTS.compression.level
    shuffle: bool = _DEFAULTS.compression.shuffle


def _can_stop(word: str) -> str:
    if word in _UNSTOPPABLE:
        raise ValueError("a finding of that kind never stops a training")
    return word


def _import_function(value: object) -> object:
    """Return the function that a text such as "my_module:notify" names, as a config gives it."""
    if inspect.iscoroutinefunction(value):
        raise ValueError("it should be a plain function, since nothing would await it")
    try:
        return pkgutil.resolve_name(value) if isinstance(value, str) else value
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"it should be a function, or 'module:function' ({error})") from None


_Reason = Annotated[str, configs.one_of("kind or severity", ["error", "warning", *FINDING_KINDS])]
StopReasons = configs.Words[Annotated[_Reason, AfterValidator(_can_stop)]]
Listener = Annotated[Callable[[Finding], object], BeforeValidator(_import_function)]
Codec = Annotated[_CompressionOptions, configs.shorthand_for("algorithm")]
Kinds = configs.Words[Annotated[str, configs.one_of("kind", KINDS)]]
Records = configs.Words[Annotated[str, configs.one_of("record", _RECORDS)]]
ChunkBytes = Annotated[configs.Bytes, Field(ge=1 << 10, le=1 << 28)]


class Options(_FrozenModel):
    """The checked options of one recording. The docstring of ``watch`` explains each."""

    path: configs.PathText | None = None
    storage_options: dict[str, Any] | None = Field(default=None, repr=False)
    resume: bool = False
    start_step: configs.Whole | None = None
    hparams: dict[str, Any] | Literal[False] | None = None

    every: configs.Count = 1
    records: Records = _RECORDS
    probe: bool = False
    kinds: Kinds = tuple(kind for kind in KINDS if kind not in _OPTIONAL_KINDS)
    include: configs.Patterns | None = None
    exclude: configs.Patterns | None = None
    include_types: configs.Types | None = None
    budget: Annotated[configs.Positive, Field(lt=1)] | None = None
    flush_seconds: configs.Positive | None = None
    max_bytes: configs.Bytes | None = None

    on_non_finite: Annotated[str, configs.one_of("choice", ["record", "raise", "skip"])] = "record"
    on_spike: Annotated[str, configs.one_of("choice", ["record", "skip"])] = "record"
    max_skips: configs.Count = 20
    incident_bytes: configs.BytesOrZero | None = None
    quiet: bool = False
    on_finding: Listener | None = None
    webhook: Annotated[SecretStr, BeforeValidator(read_url)] | None = None
    stop_on: StopReasons | None = None
    forward: configs.Words[Annotated[str, configs.one_of("tracker", _TRACKERS)]] = ()

    snapshot_every: configs.Count | None = None
    snapshot: Kinds = ("weight", "buffer", "grad")
    snapshot_memory: Annotated[configs.Bytes, Field(ge=1 << 10)] = 10**9
    max_snapshot_bytes: configs.Bytes | None = None
    compression: Codec = _CompressionOptions()
    gradient_compression: Codec | None = None
    chunk_bytes: ChunkBytes = _DEFAULTS.chunk_bytes
    gradient_chunk_bytes: ChunkBytes | None = None

    store: Annotated[str, configs.one_of("store", ["zarr", "icechunk"])] = _DEFAULTS.store
    commit_every: configs.Count = _DEFAULTS.commit_every
    branch: Annotated[str, Field(min_length=1, max_length=200)] = _DEFAULTS.branch
    tag_snapshots: bool = _DEFAULTS.tag_snapshots

    @field_validator("hparams", mode="before")
    @classmethod
    def _flatten(cls, given: Any) -> Any:
        if isinstance(given, str):
            given = configs.guess_value(given)
        return given if given is None or given is False else hparam_values.checked(given)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.resume and self.path is None:
            raise ValueError("resume needs the path of the run to continue")
        if self.store == "icechunk" and self.max_snapshot_bytes:
            raise ValueError("max_snapshot_bytes needs store='zarr', since Icechunk keeps history")
        for name in _ICECHUNK_ONLY:
            if self.store != "icechunk" and getattr(self, name) != getattr(_DEFAULTS, name):
                raise ValueError(f"{name} needs store='icechunk'")
        return self

    @property
    def skipping(self) -> tuple[str, ...]:
        """The names of the options that ask for updates to be skipped."""
        choices = {"on_spike": self.on_spike, "on_non_finite": self.on_non_finite}
        return tuple(name for name, choice in choices.items() if choice == "skip")

    def shareable(self) -> dict[str, Any]:
        """Return the options to store in the run: all but the path, secrets and functions."""
        return self.model_dump(exclude={"path", "hparams", "on_finding", *_SECRETS})

    def snapshot_settings(self) -> SnapshotSettings:
        """Return the options that the snapshot store needs."""
        gradients = self.gradient_compression
        return SnapshotSettings(
            store=self.store,
            compression=Compression(**self.compression.model_dump()),
            gradient_compression=Compression(**gradients.model_dump()) if gradients else None,
            chunk_bytes=self.chunk_bytes,
            gradient_chunk_bytes=self.gradient_chunk_bytes,
            max_bytes=self.max_snapshot_bytes,
            commit_every=self.commit_every,
            branch=self.branch,
            tag_snapshots=self.tag_snapshots,
        )


class WatchOptions(TypedDict, total=False):
    """The keywords of ``Options``, in the form that editors and type checkers understand.

    A function declares them as ``**options: Unpack[WatchOptions]``. Unlike parameters with
    defaults, this tells which options the caller passed, and only those override a config file.
    """

    storage_options: Mapping[str, Any] | None
    resume: bool
    start_step: int | None
    hparams: Any
    every: int | str
    records: str | Iterable[str]
    probe: bool
    kinds: str | Iterable[str]
    include: str | Iterable[str] | None
    exclude: str | Iterable[str] | None
    include_types: str | type | Iterable[str | type] | None
    budget: float | None
    flush_seconds: float | None
    max_bytes: int | str | None
    on_non_finite: str
    on_spike: str
    max_skips: int
    incident_bytes: int | str | None
    quiet: bool
    on_finding: Callable[[Finding], object] | str | None
    webhook: str | None
    stop_on: str | Iterable[str] | None
    forward: str | Iterable[str]
    snapshot_every: int | str | None
    snapshot: str | Iterable[str]
    snapshot_memory: int | str
    max_snapshot_bytes: int | str | None
    compression: str | Mapping[str, Any]
    gradient_compression: str | Mapping[str, Any] | None
    chunk_bytes: int | str
    gradient_chunk_bytes: int | str | None
    store: str
    commit_every: int
    branch: str
    tag_snapshots: bool


def show_options(function: _Function) -> _Function:
    """Make ``help`` and ``inspect.signature`` list each option in place of ``**options``.

    This only sets ``__signature__``. The function itself still receives ``**options``.
    """
    signature, defaults = inspect.signature(function), Options().model_dump()
    own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    keyword = inspect.Parameter.KEYWORD_ONLY
    options = [
        inspect.Parameter(name, keyword, default=defaults[name], annotation=annotation)
        for name, annotation in WatchOptions.__annotations__.items()
    ]
    vars(function)["__signature__"] = signature.replace(parameters=own + options)
    return function


def parse_options(config: object, keywords: Mapping[str, Any], path: object = None) -> Options:
    """Return the checked options of a config (a dict or a YAML file). Keywords and path win."""
    keywords = keywords if path is None else {**keywords, "path": path}
    values = dict(configs.given_options(config))
    if isinstance(config, str | os.PathLike) and "hparams" in values:
        values["hparams"] = _typed(values["hparams"])
    values |= keywords
    secrets = [*_SECRETS, "hparams"]
    options = configs.validate(Options, values, config=config, keywords=keywords, secrets=secrets)
    for tracker in options.forward:
        if not any(sys.modules.get(name) or find_spec(name) for name in _TRACKERS[tracker]):
            raise MissingPackageError(
                f"forward={tracker!r} needs {tracker}. Install it with: pip install {tracker}"
            )
    return options


def _typed(value: Any) -> Any:
    """Return a part of a YAML file with its numbers and booleans, which were read as text."""
    if isinstance(value, dict):
        return {key: _typed(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(_typed, value))
    return configs.guess_value(value) if isinstance(value, str) else value
