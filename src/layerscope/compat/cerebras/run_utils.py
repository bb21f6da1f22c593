"""Cerebras's helpers for params, checkpoints and predictions."""

import enum
import os
import re
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from numpy.typing import NDArray

from layerscope import load, save
from layerscope.compat._bridge import (
    checkpoints,
    errors,
    import_tensorflow,
    local_path,
    predictions,
    settings,
    write_params,
)

__all__ = [
    "ExecutionMode",
    "GetWeights",
    "check_env",
    "create_warm_start_settings",
    "dict_to_checkpoint",
    "get_csconfig",
    "get_csrunconfig_dict",
    "get_execution_mode",
    "get_gpu_distribution_strategy",
    "get_input_checkpoint_steps",
    "get_params",
    "get_predict_directory",
    "get_weight_dict",
    "is_cs",
    "save_params",
    "save_predictions",
    "setup_environment",
    "update_input_checkpoint_steps",
    "update_params_from_args",
]
_PathLike = str | os.PathLike[str]
_ESTIMATOR_KEYS = (
    "keep_checkpoint_max",
    "log_step_count_steps",
    "save_checkpoints_steps",
    "save_summary_steps",
    "tf_random_seed",
)
# How the key of a variable ends in an object-based checkpoint.
_VALUE_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"


class ExecutionMode(enum.Enum):
    """Where a model runs. With layerscope it is always ``OutsideCerebras``.

    Examples:
        >>> from layerscope.compat.cerebras.run_utils import ExecutionMode
        >>> [mode.name for mode in ExecutionMode]
        ['WeightStreaming', 'Pipeline', 'OutsideCerebras']
    """

    WeightStreaming = 1
    Pipeline = 2
    OutsideCerebras = 3


class _WarmStartSettings(NamedTuple):
    """A checkpoint to start from, and a regular expression for the names to load from it."""

    ckpt_to_initialize_from: str
    vars_to_warm_start: str


def _runconfig(params: Mapping[str, Any]) -> Any:
    """Return the ``runconfig`` section, given either the whole params or that section itself."""
    return params.get("runconfig", params)


def get_execution_mode() -> ExecutionMode:
    """Tell where the model runs.

    Returns:
        Always ``ExecutionMode.OutsideCerebras``.

    Examples:
        >>> from layerscope.compat.cerebras import run_utils
        >>> run_utils.get_execution_mode().name
        'OutsideCerebras'
    """
    return ExecutionMode.OutsideCerebras


def is_cs(params: Mapping[str, Any]) -> bool:
    """Tell whether a Cerebras system is asked for.

    Args:
        params: The params, or their ``runconfig`` section.

    Returns:
        True if the key ``cs_ip`` or the environment variable ``K8S_CS_IP`` is set.

    Examples:
        >>> from layerscope.compat.cerebras import run_utils
        >>> run_utils.is_cs({"runconfig": {"mode": "train"}})
        False
    """
    return bool(_runconfig(params).get("cs_ip") or os.environ.get("K8S_CS_IP"))


def check_env(params: Mapping[str, Any]) -> None:
    """Raise an error if the runconfig or ``TF_CONFIG`` is invalid, or asks for Cerebras hardware.

    Args:
        params: The params, or their ``runconfig`` section.

    Examples:
        >>> from layerscope.compat.cerebras import run_utils
        >>> run_utils.check_env({"mode": "train", "max_steps": 100})
    """
    settings.check_runconfig(_runconfig(params))
    if is_cs(params):
        settings.refuse_hardware("The environment variable K8S_CS_IP")
    settings.read_worker_role()


def get_csconfig(params: Mapping[str, Any]) -> NoReturn:
    """Raise an error, since this configures Cerebras hardware.

    Args:
        params: Unused.

    Returns:
        Never.

    Examples:
        >>> from layerscope.compat.cerebras import run_utils
        >>> run_utils.get_csconfig({})
        Traceback (most recent call last):
        layerscope...UsageError: get_csconfig needs Cerebras hardware, ...
    """
    settings.refuse_hardware("get_csconfig")


def get_csrunconfig_dict(params: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the runconfig's seed, and its settings for summaries, checkpoints and the log.

    Args:
        params: The params, or their ``runconfig`` section.

    Returns:
        Those of these keys that are present, with their values.

    Examples:
        >>> from layerscope.compat.cerebras import run_utils
        >>> run_utils.get_csrunconfig_dict({"mode": "train", "tf_random_seed": 1})
        {'tf_random_seed': 1}
    """
    return {key: value for key, value in _runconfig(params).items() if key in _ESTIMATOR_KEYS}


def get_gpu_distribution_strategy(params: Mapping[str, Any]) -> Any:
    """Choose a ``tf.distribute`` strategy for all local devices, or the workers of ``TF_CONFIG``.

    Args:
        params: The params, or their ``runconfig`` section.

    Returns:
        The strategy that the runner trains with, or None if there is only one device.

    Examples:
        >>> from layerscope.compat.cerebras import run_utils
        >>> strategy = run_utils.get_gpu_distribution_strategy({"mode": "train"})
        >>> replicas = strategy.num_replicas_in_sync if strategy else 1
    """
    check_env(params)
    import_tensorflow()
    from layerscope.compat._bridge import choose_strategy

    strategy = choose_strategy(settings.read_worker_role())
    return strategy if strategy.num_replicas_in_sync > 1 else None


def setup_environment(params: Mapping[str, Any]) -> None:
    """Seed all random generators and make TensorFlow deterministic, if a seed is given.

    This lasts for the rest of the process.

    Args:
        params: The params, or their ``runconfig`` section. Only ``tf_random_seed`` is read.

    Examples:
        >>> from layerscope.compat.cerebras import run_utils
        >>> run_utils.setup_environment({"tf_random_seed": None})  # No seed, so nothing changes.
    """
    given = {"tf_random_seed": _runconfig(params).get("tf_random_seed")}
    if (seed := settings.check_runconfig(given).tf_random_seed) is not None:
        import_tensorflow().config.experimental.enable_op_determinism()
        from layerscope.compat._bridge import seed_everything

        seed_everything(seed)


def get_params(params_file: _PathLike) -> dict[str, Any]:
    """Read a params file.

    Args:
        params_file: The path of a YAML file.

    Returns:
        Its sections, with numbers and booleans converted as ``layerscope train`` converts them.

    Examples:
        >>> from pathlib import Path
        >>> from layerscope.compat.cerebras import run_utils
        >>> _ = Path("params.yaml").write_text("optimizer: {learning_rate: 1e-3}")
        >>> run_utils.get_params("params.yaml")
        {'optimizer': {'learning_rate': 0.001}}
    """
    params: dict[str, Any] = settings.plain_params(
        settings.typed_params(settings.read_params(params_file))
    )
    return params


def save_params(
    params: Mapping[str, Any], model_dir: _PathLike, fname: str = "params.yaml"
) -> None:
    """Write params as a YAML file, from which `get_params` returns the same values.

    An array is written as a list, and an object that YAML has no type for, such as a path, as text.

    Args:
        params: The sections to write.
        model_dir: The folder, which is created if necessary.
        fname: The file's name.

    Examples:
        >>> from layerscope.compat.cerebras import run_utils
        >>> run_utils.save_params({"model": {"width": 64}}, "model_dir")
        >>> run_utils.get_params("model_dir/params.yaml")
        {'model': {'width': 64}}
    """
    write_params(params, local_path(model_dir, "model_dir") / fname)


def update_params_from_args(args: Namespace | None, params: dict[str, Any]) -> None:
    """Copy command-line arguments into a runconfig, in place.

    An argument that is None keeps the runconfig's value. An ``eval_steps`` of 0 or less becomes
    None, which means the whole dataset.

    Args:
        args: The parsed arguments.
        params: The ``runconfig`` section.

    Examples:
        >>> from argparse import Namespace
        >>> from layerscope.compat.cerebras import run_utils
        >>> runconfig = {"mode": "train", "max_steps": 10}
        >>> run_utils.update_params_from_args(Namespace(mode=None, max_steps=50), runconfig)
        >>> runconfig
        {'mode': 'train', 'max_steps': 50}
    """
    for name, value in vars(args or Namespace()).items():
        if value is not None or name not in params:
            params[name] = value
    if isinstance(steps := params.get("eval_steps"), int) and steps <= 0:
        params["eval_steps"] = None


def create_warm_start_settings(
    runconfig_params: dict[str, Any], exclude_string: str | None = None
) -> _WarmStartSettings | None:
    """Set up a warm start from the runconfig's ``checkpoint_path``.

    Args:
        runconfig_params: The ``runconfig`` section. An exclusion is added to it as
            ``warm_start_exclude``, which is what the runner reads.
        exclude_string: Variables whose names contain this text are not loaded.

    Returns:
        An object with ``ckpt_to_initialize_from`` and ``vars_to_warm_start``, or None if there is
            no ``checkpoint_path``.

    Examples:
        >>> from layerscope.compat.cerebras import run_utils
        >>> runconfig = {"checkpoint_path": "base/model.ckpt-100"}
        >>> settings = run_utils.create_warm_start_settings(runconfig, "head")
        >>> runconfig["warm_start_exclude"]
        ['*head*']
    """
    if not (path := runconfig_params.get("checkpoint_path")):
        return None
    if not exclude_string:
        return _WarmStartSettings(path, ".*")
    runconfig_params["warm_start_exclude"] = [f"*{exclude_string}*"]
    return _WarmStartSettings(path, f"(?!.*{re.escape(exclude_string)}).*")


def dict_to_checkpoint(state_dict: Mapping[str, Any], checkpoint_name: _PathLike) -> str:
    """Write arrays as a TensorFlow checkpoint, and mark it as the latest in its folder.

    Args:
        state_dict: The arrays, by variable name.
        checkpoint_name: The checkpoint's path, without a suffix.

    Returns:
        That path.

    Examples:
        >>> import numpy as np
        >>> from layerscope.compat.cerebras import run_utils
        >>> run_utils.dict_to_checkpoint({"kernel": np.ones(2)}, "model_dir/model.ckpt")
        'model_dir/model.ckpt'
    """
    prefix = local_path(checkpoint_name, "checkpoint_name")
    save(state_dict, f"{prefix}.index")
    checkpoints.write_checkpoint_list(prefix.parent, [prefix.name])
    return str(prefix)


def get_input_checkpoint_steps(model_dir: _PathLike) -> int:
    """Find how many steps the latest checkpoint was trained for.

    Args:
        model_dir: The folder of the checkpoints.

    Returns:
        Its ``global_step``, or 0 if there is none.

    Examples:
        >>> from layerscope.compat.cerebras import run_utils
        >>> run_utils.get_input_checkpoint_steps("new_model_dir")
        0
    """
    if not Path(model_dir, "checkpoint").is_file():
        return 0
    weights = GetWeights(model_dir)
    return int(weights[checkpoints.STEP]) if checkpoints.STEP in weights else 0


def update_input_checkpoint_steps(params: dict[str, Any]) -> dict[str, Any]:
    """Set ``train_input.skip_steps`` to the number of steps already trained.

    This is for a training loop of your own. The runner skips those batches by itself.

    Args:
        params: The params, which are changed in place if their mode trains.

    Returns:
        The same params.

    Examples:
        >>> from layerscope.compat.cerebras import run_utils
        >>> params = {"runconfig": {"mode": "train", "model_dir": "new_model_dir"}}
        >>> run_utils.update_input_checkpoint_steps(params)["train_input"]
        {'skip_steps': 0}
    """
    runconfig = params["runconfig"]
    if runconfig.get("mode", "train").startswith("train"):
        steps = get_input_checkpoint_steps(runconfig["model_dir"])
        params.setdefault("train_input", {})["skip_steps"] = steps
    return params


def get_predict_directory(model_dir: _PathLike) -> str:
    """Find the folder of the predictions, and raise an error if there are none yet.

    Args:
        model_dir: The experiment's folder.

    Returns:
        The path of ``predict`` inside it.

    Examples:
        >>> from layerscope.compat.cerebras import run_utils
        >>> run_utils.save_predictions("model_dir", [{"label": 1}])
        >>> run_utils.get_predict_directory("model_dir")
        'model_dir/predict'
    """
    if not os.path.isdir(folder := os.path.join(model_dir, predictions.FOLDER)):
        raise errors.UsageError(f"{model_dir} has no predictions yet. Run the mode predict first.")
    return folder


def save_predictions(
    model_dir: _PathLike, outputs: Iterable[Any], name: str = "outputs.npz"
) -> None:
    """Write predictions as an npz file, with one stacked array for each key.

    A key whose shape varies is stored as ``KEY.values``, with ``KEY.row_lengths.0`` and so on for
    the axes that vary, as ``tf.RaggedTensor.from_nested_row_lengths`` takes them.

    Args:
        model_dir: The experiment's folder. The file goes into ``predict`` inside it.
        outputs: A dict of outputs for each example.
        name: The file's name. ``np.load`` reads it whatever its suffix.

    Examples:
        >>> import numpy as np
        >>> from layerscope.compat.cerebras import run_utils
        >>> run_utils.save_predictions("model_dir", [{"label": 1}, {"label": 7}])
        >>> with np.load("model_dir/predict/outputs.npz") as file:
        ...     file["label"]
        array([1, 7])
    """
    folder = local_path(model_dir, "model_dir") / predictions.FOLDER
    predictions.write_arrays(predictions.stacked(outputs), folder / name)


class GetWeights:
    """A lazy reader of a checkpoint's variables.

    Index it by a variable's name, or iterate over it for pairs of a name and an array.

    Args:
        ckpt_path: A checkpoint, or a folder whose latest checkpoint is meant.

    Examples:
        >>> import numpy as np
        >>> from layerscope.compat.cerebras import run_utils
        >>> path = run_utils.dict_to_checkpoint({"kernel": np.ones(2)}, "model_dir/model.ckpt")
        >>> weights = run_utils.GetWeights(path)
        >>> weights.var_names, weights["kernel"]
        (['kernel'], array([1., 1.]))
    """

    def __init__(self, ckpt_path: str | os.PathLike[str]) -> None:
        self._tensors = load(ckpt_path)
        keys = {
            name: key for key, name in self._tensors.aliases.items() if key.endswith(_VALUE_SUFFIX)
        }
        self._keys = {name: keys.get(name, name) for name in self._tensors}

    @property
    def var_names(self) -> list[str]:
        """The names of the variables, as TensorFlow lists them."""
        return list(self._keys.values())

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[tuple[str, NDArray[Any]]]:
        return ((name, self[name]) for name in self.var_names)

    def __len__(self) -> int:
        return len(self._keys)


class _WeightDict(dict[str, NDArray[Any]]):
    """Arrays by TensorFlow's keys. The shorter names of ``layerscope.load`` work too."""

    keys_by_name: Mapping[str, str]

    def __missing__(self, name: str) -> NDArray[Any]:
        if self.keys_by_name.get(name, name) == name:
            raise KeyError(name)
        return self[self.keys_by_name[name]]

    def __contains__(self, name: Any) -> bool:
        return super().__contains__(name) or super().__contains__(self.keys_by_name.get(name))


def get_weight_dict(ckpt_path: str | os.PathLike[str]) -> dict[str, NDArray[Any]]:
    """Read all the variables of a checkpoint.

    Args:
        ckpt_path: A checkpoint, or a folder whose latest checkpoint is meant.

    Returns:
        The arrays, by variable name.

    Examples:
        >>> import numpy as np
        >>> from layerscope.compat.cerebras import run_utils
        >>> path = run_utils.dict_to_checkpoint({"kernel": np.ones(2)}, "model_dir/model.ckpt")
        >>> run_utils.get_weight_dict(path)
        {'kernel': array([1., 1.])}
    """
    weights = GetWeights(ckpt_path)
    found = _WeightDict(iter(weights))
    found.keys_by_name = weights._keys
    return found
