"""The command line of a Cerebras ``run.py``, which here trains on this machine."""

import argparse
import inspect
import logging
import os
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

from layerscope.compat._bridge import UserCode, errors, execute, settings
from layerscope.compat.cerebras import run_utils
from layerscope.runner import Result

__all__ = [
    "ExecutionStrategy",
    "get_debug_args",
    "get_debug_mgr_args",
    "parse_args_and_params",
    "run_appliance",
    "setup_logging",
    "update_debug_args_from_stack_params",
]

_Params = dict[str, Any]
_SHORT_FLAGS = {"mode": ["-m"], "model_dir": ["-o"]}


class ExecutionStrategy:
    """The names of the two ways in which Cerebras hardware runs a model.

    Examples:
        >>> from layerscope.compat.cerebras.appliance_utils import ExecutionStrategy
        >>> ExecutionStrategy.strategies()
        ['pipeline', 'weight_streaming']
    """

    pipeline = "pipeline"
    weight_streaming = "weight_streaming"

    @classmethod
    def strategies(cls) -> list[str]:
        """List the strategies.

        Returns:
            The name of each.
        """
        return list(settings.CEREBRAS_STRATEGIES)

    @classmethod
    def as_appliance_key(cls, key: str) -> run_utils.ExecutionMode:
        """Look up a strategy by name.

        Args:
            key: ``"pipeline"`` or ``"weight_streaming"``.

        Returns:
            The matching member of ``ExecutionMode``.
        """
        if key not in settings.CEREBRAS_STRATEGIES:
            raise errors.UsageError(
                f"There is no strategy {key!r}. Choose from {cls.strategies()}."
            )
        modes = run_utils.ExecutionMode
        return modes.Pipeline if key == cls.pipeline else modes.WeightStreaming


def parse_args_and_params(
    run_dir: str, set_default_params: Callable[[_Params], object] | None = None
) -> _Params:
    """Read the params file that the command line names, and apply the other flags to it.

    The flags are ``--params``, and one for each runconfig key.

    Args:
        run_dir: The folder in which ``model_dir`` lies, unless the params or a flag name one.
        set_default_params: A function that fills in defaults, in place or by returning a new dict.

    Returns:
        The params.

    Examples:
        >>> from unittest import mock
        >>> from layerscope.compat.cerebras import appliance_utils, run_utils
        >>> run_utils.save_params({"runconfig": {"max_steps": 10}}, ".")
        >>> with mock.patch("sys.argv", ["run.py", "-p", "params.yaml", "--max_steps", "50"]):
        ...     appliance_utils.parse_args_and_params("runs")
        {'runconfig': {'max_steps': 50, 'model_dir': 'runs/model_dir'}}
    """
    parser = argparse.ArgumentParser()
    parser.add_argument("-p", "--params", required=True, help="A YAML file.")
    for key in settings.RunConfig.model_fields:
        if key != "warm_start_rename":
            parser.add_argument(*_SHORT_FLAGS.get(key, ()), f"--{key}", help=f"runconfig.{key}")
    flags = {key: value for key, value in vars(parser.parse_args()).items() if value is not None}
    params = run_utils.get_params(flags.pop("params"))
    runconfig = params["runconfig"] = params.get("runconfig") or {}
    run_utils.update_params_from_args(argparse.Namespace(**settings.typed_params(flags)), runconfig)
    if not runconfig.get("model_dir"):
        runconfig["model_dir"] = os.path.join(run_dir, "model_dir")
    if set_default_params:
        returned = set_default_params(params)
        return returned if isinstance(returned, dict) else params
    return params


def run_appliance(
    model_fn: Callable[..., Any],
    train_input_fn: Callable[..., Any] | None,
    eval_input_fn: Callable[..., Any] | None,
    supported_strategies: Sequence[str],
    default_params_fn: Callable[[_Params], object] | None = None,
    stack_params_fn: Callable[[_Params], _Params] | None = None,
    enable_cs_summaries: bool = False,
) -> Result:
    """Run the experiment that the command line describes, as ``layerscope train`` does.

    Args:
        model_fn: A subclass of ``TFBaseModel``, or a function from the params to a model.
        train_input_fn: A function from the params to the training dataset.
        eval_input_fn: A function from the params to the evaluation dataset.
        supported_strategies: Names from `ExecutionStrategy`. They are only checked.
        default_params_fn: A function that fills in defaults, in place or by returning a new dict.
        stack_params_fn: Ignored, since it configures Cerebras hardware.
        enable_cs_summaries: Ignored, for the same reason.

    Returns:
        The paths and metrics of what the experiment made.

    Examples:
        >>> from layerscope.compat.cerebras.appliance_utils import run_appliance
        >>> def main(model_class, train_input_fn, eval_input_fn):
        ...     # Started as: python run.py --params params.yaml --mode train
        ...     return run_appliance(model_class, train_input_fn, eval_input_fn, ["pipeline"])
    """
    for strategy in supported_strategies:
        ExecutionStrategy.as_appliance_key(strategy)
    if not isinstance(model_fn, type) and "labels" in inspect.signature(model_fn).parameters:
        raise errors.UnsupportedError(
            "A model_fn(features, labels, mode, params) needs tf.estimator, which TensorFlow has "
            "removed. Pass the subclass of TFBaseModel instead."
        )
    params = parse_args_and_params(os.path.dirname(os.path.abspath(sys.argv[0])), default_params_fn)
    if "skip_steps" in (params.get("train_input") or {}):
        params["train_input"]["skip_steps"] = 0  # The runner finds the place in the input itself.
    resolved = settings.resolve_settings(settings.tagged_params(params), {})
    if run_utils.is_cs(params):
        settings.refuse_hardware("The environment variable K8S_CS_IP")
    inputs = SimpleNamespace(train_input_fn=train_input_fn, eval_input_fn=eval_input_fn)
    return execute(UserCode(model_fn, [inputs]), resolved, settings.read_worker_role())


def setup_logging(level: str, logging_dir: str | None = None) -> None:
    """Set the level of Python's logging, and copy its messages to a file.

    Args:
        level: The name of a level, such as ``"INFO"``.
        logging_dir: The folder for ``run.log``, or None for no file.

    Examples:
        >>> from layerscope.compat.cerebras.appliance_utils import setup_logging
        >>> setup_logging("WARNING")
    """
    levels = logging.getLevelNamesMapping()
    if (number := levels.get(str(level).upper())) is None:
        raise errors.UsageError(
            f"There is no logging level {level!r}. Choose from {', '.join(levels)}."
        )
    logging.basicConfig()
    root = logging.getLogger()
    root.setLevel(number)
    logging.getLogger("tensorflow").setLevel(number)
    if logging_dir:
        os.makedirs(logging_dir, exist_ok=True)
        file = os.path.abspath(os.path.join(logging_dir, "run.log"))
        if all(getattr(handler, "baseFilename", None) != file for handler in root.handlers):
            handler = logging.FileHandler(file, encoding="utf-8")
            handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
            root.addHandler(handler)


def get_debug_args(debug_args_path: str | None, debug_ini_path: str | None) -> NoReturn:
    """Raise an error, since debug arguments configure Cerebras hardware.

    Args:
        debug_args_path: Unused.
        debug_ini_path: Unused.

    Returns:
        Never.

    Examples:
        >>> from layerscope.compat.cerebras.appliance_utils import get_debug_args
        >>> get_debug_args(None, None)
        Traceback (most recent call last):
        layerscope...UsageError: get_debug_args needs Cerebras hardware, ...
    """
    settings.refuse_hardware("get_debug_args")


def get_debug_mgr_args(debug_ini_fp: Any, debug_args: Any) -> NoReturn:
    """Raise an error, since debug arguments configure Cerebras hardware.

    Args:
        debug_ini_fp: Unused.
        debug_args: Unused.

    Returns:
        Never.

    Examples:
        >>> from layerscope.compat.cerebras.appliance_utils import get_debug_mgr_args
        >>> get_debug_mgr_args(None, None)
        Traceback (most recent call last):
        layerscope...UsageError: get_debug_mgr_args needs Cerebras hardware, ...
    """
    settings.refuse_hardware("get_debug_mgr_args")


def update_debug_args_from_stack_params(
    debug_args: Any, stack_params_fn: Callable[[_Params], _Params], params: _Params
) -> NoReturn:
    """Raise an error, since debug arguments configure Cerebras hardware.

    Args:
        debug_args: Unused.
        stack_params_fn: Unused.
        params: Unused.

    Returns:
        Never.

    Examples:
        >>> from layerscope.compat.cerebras import appliance_utils
        >>> appliance_utils.update_debug_args_from_stack_params(None, dict, {})
        Traceback (most recent call last):
        layerscope...UsageError: update_debug_args_from_stack_params needs Cerebras hardware, ...
    """
    settings.refuse_hardware("update_debug_args_from_stack_params")
