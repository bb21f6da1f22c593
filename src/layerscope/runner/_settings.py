"""Reads and checks an experiment's settings: the params, their overrides and ``TF_CONFIG``.

Nothing here loads TensorFlow, so that a mistake in the params is reported at once.
"""

import datetime
import difflib
import json
import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, NamedTuple, NoReturn

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from layerscope._errors import (
    LayerscopeWarning,
    NotRecordedError,
    UnsupportedError,
    UsageError,
    did_you_mean,
)
from layerscope._record.hparams.values import shareable
from layerscope._record.options import parse_options
from layerscope._util import config as configs

MODES = ("train", "eval", "eval_all", "train_and_eval", "predict")
CEREBRAS_STRATEGIES = ("pipeline", "weight_streaming")
_SECTIONS = ("train_input", "eval_input", "predict_input", "model", "optimizer", "runconfig")
_MOST_HPARAMS = 300
_RECORDING = "recording"
_TF_CONFIG_EXAMPLE = (
    '{"cluster": {"worker": ["a:1234", "b:1234"]}, "task": {"type": "worker", "index": 0}}'
)
# Under these keys a value such as 2024 or "no" is a name, and stays text.
_TEXT_KEYS = re.compile(r"(?:.*_)?(?:dir|path|file|name|version)")
# Params may hold a vocabulary or the names of all classes.
_LIMITS = configs.SizeLimits(megabytes=50, values=1_000_000, levels=100)
_YAML_SCALARS = (bool, int, float, type(None), bytes, datetime.date, datetime.datetime)


class ParamsSection(dict[Any, Any]):
    """A section of the params as the user's code gets it: a dict that explains a missing key."""

    path = ""

    def __missing__(self, key: Any) -> Any:
        hint = did_you_mean(str(key), map(str, self))
        what = f"{self.path}.{key}" if self.path else f"section {key!r}"
        raise NotRecordedError(f"The params have no {what}, which the model reads.{hint} Add it.")


ParamsSource = Mapping[str, Any] | str | os.PathLike[str]


def _local_folder(path: str) -> str:
    """Check that ``model_dir`` can be a local folder, and expand its ``~``."""
    if "://" in path or "\0" in path or not path.strip():
        raise ValueError("it should be a folder on this machine")
    folder = Path(os.path.expanduser(path))
    if any(os.path.exists(part) and not part.is_dir() for part in [folder, *folder.parents]):
        raise ValueError("a file is in the way of that folder")
    return str(folder)


class RunConfig(BaseModel):
    """The checked ``runconfig`` section. The manual explains each key."""

    model_config = ConfigDict(extra="ignore", frozen=True, protected_namespaces=())

    mode: Annotated[str, configs.one_of("mode", MODES)] = "train"
    model_dir: Annotated[configs.PathText, AfterValidator(_local_folder)] = "model_dir"
    max_steps: configs.Count | None = None
    eval_steps: configs.Whole | None = None
    eval_frequency: configs.Count | None = None
    predict_steps: configs.Count | None = None
    save_summary_steps: configs.Whole = 1
    save_checkpoints_steps: configs.Whole = 1000
    keep_checkpoint_max: configs.Whole = 5
    log_step_count_steps: configs.Whole = 100
    tf_random_seed: Annotated[configs.Whole, Field(lt=2**32)] | None = None
    checkpoint_path: configs.PathText | None = None
    warm_start_exclude: configs.Patterns | None = None
    warm_start_rename: dict[str, str] | None = None
    cs_ip: str | None = None
    execution_strategy: Annotated[str, configs.one_of("strategy", CEREBRAS_STRATEGIES)] | None = (
        None
    )

    @property
    def trains(self) -> bool:
        return self.mode.startswith("train")

    @property
    def evaluates(self) -> bool:
        return "eval" in self.mode


@dataclass(frozen=True)
class ExperimentSettings:
    """Everything that the params and their overrides say about one experiment.

    Attributes:
        params: All sections, as the user's code gets them.
        config: The checked ``runconfig`` section.
        recording: The options to pass to ``watch``.
        file: The params file, or None if the params were a dict.
    """

    params: ParamsSection
    config: RunConfig
    recording: dict[str, Any]
    file: Path | None


def read_params(file: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the sections of a params file, before `typed_params` has converted their text."""
    return configs.read_config(file, keep_empty=True, limits=_LIMITS)


def resolve_settings(source: ParamsSource, overrides: Mapping[str, Any]) -> ExperimentSettings:
    """Read the params, apply the overrides, and refuse settings that cannot work."""
    file = None
    if isinstance(source, str | os.PathLike):
        file = Path(os.path.expanduser(source))
        source = read_params(source)
    if not isinstance(source, Mapping):
        raise UnsupportedError(
            f"params must be a dict or the path of a YAML file, not {type(source).__name__}."
        )
    given = dict(source)
    for name, value in overrides.items():
        if "." not in name and name not in RunConfig.model_fields:
            hint = did_you_mean(name, RunConfig.model_fields) or " Write section.key."
            raise UsageError(f"There is no runconfig key {name!r} to override.{hint}")
        given = _overridden(given, name.split(".") if "." in name else ["runconfig", name], value)
    for name in given.keys() & {*_SECTIONS, _RECORDING}:
        given[name] = {} if given[name] is None else given[name]
        if not isinstance(given[name], Mapping):
            raise UsageError(
                f"The section {name} must hold indented lines of 'key: value', "
                f"not {given[name]!r:.80}."
            )
    _require_section(given, "runconfig", "says what to do")
    config = check_runconfig(given["runconfig"])
    if config.trains:
        _require_section(given, "train_input", f"the mode {config.mode} needs")
        if config.max_steps is None:
            raise UsageError(f"The mode {config.mode} needs runconfig.max_steps. Add it.")
    if config.evaluates:
        _require_section(given, "eval_input", f"the mode {config.mode} needs")
    params = typed_params(given)
    params["runconfig"].update(config.model_dump(mode="json"))
    if _RECORDING in given:
        params[_RECORDING] = given[_RECORDING]
    return ExperimentSettings(params, config, _watch_options(params, config), file)


def check_runconfig(section: Mapping[str, Any]) -> RunConfig:
    """Return the checked ``runconfig`` section.

    An unknown key only draws a warning, since params written for other runners have many. One that
    is close to a known key is refused as a typo.
    """
    given = {key: value for key, value in section.items() if value is not None and value != ""}
    if (strategy := str(given.get("execution_strategy")).lower()) in CEREBRAS_STRATEGIES:
        refuse_hardware(f"The execution_strategy {strategy}")
    if given.get("cs_ip"):
        refuse_hardware("cs_ip")
    unknown = [str(key) for key in given if key not in RunConfig.model_fields]
    for key in unknown:
        if close := difflib.get_close_matches(key.lower(), list(RunConfig.model_fields), 1, 0.85):
            raise UsageError(f"There is no runconfig key {key!r}. Did you mean {close[0]!r}?")
    config = configs.validate(RunConfig, given, prefix="runconfig.")
    if unknown:
        message = f"The runner does nothing with runconfig's {', '.join(unknown)}."
        warnings.warn(message, LayerscopeWarning, stacklevel=2)
    return config


def refuse_hardware(what: str) -> NoReturn:
    """Raise the error for a feature that needs Cerebras hardware."""
    raise UsageError(
        f"{what} needs Cerebras hardware, which layerscope cannot drive. "
        "Leave it out to run on this machine's CPUs or GPUs."
    )


def _require_section(params: Mapping[str, Any], section: str, why: str) -> None:
    if section not in params:
        strays = [str(name) for name in params if name not in _SECTIONS]
        close = difflib.get_close_matches(section, strays, 1)
        hint = f"Is {close[0]!r} meant to be it?" if close else "Add it."
        raise UsageError(f"The params have no section {section!r}, which {why}. {hint}")


def _overridden(params: Mapping[str, Any], keys: list[str], value: Any) -> dict[str, Any]:
    """Return a copy of nested params in which the value at this path of keys is replaced."""
    key, *rest = keys
    if not rest:
        return {**params, key: value}
    inner = {} if params.get(key) is None else params[key]
    if not isinstance(inner, Mapping):
        raise UsageError(f"Cannot set {'.'.join(keys)}, since {key} is {inner!r:.80}.")
    return {**params, key: _overridden(inner, rest, value)}


def _watch_options(params: Mapping[str, Any], config: RunConfig) -> dict[str, Any]:
    """Return the options for ``watch``, from the runconfig and the ``recording`` section."""
    section = params.get(_RECORDING, {})
    if taken := section.keys() & {"resume", "start_step"}:
        raise UsageError(f"The runner sets recording.{min(taken)} itself. Leave it out.")
    options: dict[str, Any] = {"path": os.path.join(config.model_dir, "run")}
    if config.save_summary_steps:
        options["every"] = config.save_summary_steps
    else:
        options["every"] = config.max_steps or 1
    options |= {name: value for name, value in section.items() if value is not None}
    own = parse_options(None, options | {"hparams": typed_params(options.get("hparams"))}).hparams
    options["hparams"] = own
    if own is not False:
        sections = {name: value for name, value in params.items() if name != _RECORDING}
        options["hparams"] = dict(islice(shareable(sections).items(), _MOST_HPARAMS)) | (own or {})
    return options


def typed_params(value: Any, path: str = "", guess: bool = True) -> Any:
    """Return a copy of nested params, with text converted to numbers and booleans.

    Params that have been converted once are copied without ``guess``, so that their text stays.
    """
    if isinstance(value, Mapping):
        section = ParamsSection(
            (
                typed_key(key) if guess else key,
                typed_params(member, f"{path}.{key}" if path else str(key), guess),
            )
            for key, member in value.items()
        )
        section.path = path
        return section
    if type(value) in (list, tuple):
        return type(value)(typed_params(member, path, guess) for member in value)
    if type(value) is set:
        return set(map(typed_key, value)) if guess else set(value)
    if isinstance(value, configs.TaggedText):
        return str(value)
    if not (guess and isinstance(value, str)):
        return value
    is_name = _TEXT_KEYS.fullmatch(path.rpartition(".")[2])
    if is_name and value.strip().lower() not in ("true", "false"):
        return value
    return configs.guess_value(value)


def typed_key(key: Any) -> Any:
    """Return a key of the params, as a whole number if it spells one."""
    if isinstance(key, configs.TaggedText):
        return str(key)
    if type(key) is tuple:
        return tuple(map(typed_key, key))
    return int(key) if isinstance(key, str) and re.fullmatch(r"0|-?[1-9][0-9]{0,17}", key) else key


def tagged_params(value: Any) -> Any:
    """Return a copy of converted params, whose text `typed_params` will leave as it is."""
    if isinstance(value, Mapping):
        return {tagged_params(key): tagged_params(member) for key, member in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(tagged_params, value))
    return configs.TaggedText(value) if type(value) is str else value


def flat_params(params: Mapping[Any, Any], path: str = "") -> dict[str, Any]:
    """Return nested params as one dict, with keys such as ``"section.key"``."""
    found: dict[str, Any] = {}
    for key, value in params.items():
        if isinstance(value, Mapping):
            found |= flat_params(value, f"{path}{key}.")
        else:
            found[f"{path}{key}"] = value
    return found


def plain_params(value: Any) -> Any:
    """Return a copy of nested params that holds only the types that YAML can write."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {plain_params(key): plain_params(member) for key, member in value.items()}
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return kind(map(plain_params, value))
    return value if type(value) in _YAML_SCALARS else str(value)


class WorkerRole(NamedTuple):
    """The number of workers in the cluster, and whether this process is the one that writes."""

    workers: int = 1
    is_chief: bool = True


def read_worker_role() -> WorkerRole:
    """Return this process's role, from the environment variable ``TF_CONFIG``."""
    try:
        config = json.loads(os.environ.get("TF_CONFIG", "").strip() or "{}")
        cluster = config.get("cluster") or {}
        others = sorted(cluster.keys() - {"chief", "worker"})
        if not cluster:
            return WorkerRole()
        kind, index = config["task"]["type"], int(config["task"].get("index", 0))
        listed = all(isinstance(addresses, list) for addresses in cluster.values())
        is_member = listed and 0 <= index < len(cluster[kind])
    except (ValueError, LookupError, TypeError, AttributeError):
        is_member = False
    if not is_member:
        raise UsageError(
            f"TF_CONFIG must be JSON with a cluster and one of its tasks: {_TF_CONFIG_EXAMPLE}"
        )
    if others:
        raise UsageError(f"TF_CONFIG has a {others[0]!r} job. Use only 'chief' and 'worker'.")
    leader = "chief" if cluster.get("chief") else "worker"
    return WorkerRole(sum(map(len, cluster.values())), (kind, index) == (leader, 0))
