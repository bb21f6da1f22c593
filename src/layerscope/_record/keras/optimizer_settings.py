"""Describes a Keras optimizer for a run's hyperparameters."""

import sys
from typing import Any

import keras

from layerscope._frameworks.keras import internals, keras_2
from layerscope._frameworks.private_names import Feature
from layerscope._record.hparams.gatherer import OptimizerSettings

# The public `learning_rate` is a schedule's present value, and `get_config` fails for many.
_SCHEDULE = Feature("Keras", "the base learning rate")
# Where schedules keep their rates. The last three are usual in hand-written ones.
_RATES = ("initial_learning_rate", "warmup_target", "values", "peak_lr", "max_lr", "base_lr")


def describe_optimizer(optimizer: Any) -> OptimizerSettings:
    """Return an optimizer's class, its numeric settings, and its base or peak rate."""
    worker = getattr(optimizer, "inner_optimizer", optimizer)
    rate = None
    with _SCHEDULE.attempt():
        rate = _base_rate(internals.rate_of(worker))
    return OptimizerSettings(type(worker).__name__, [{"lr": rate} | numeric_settings(worker)])


def numeric_settings(optimizer: Any) -> dict[str, Any]:
    """Return an optimizer's public attributes that are numbers or booleans."""
    kept_aside = keras_2.settings_of(optimizer)
    kept_aside.pop("learning_rate", None)
    return {
        name: value
        for name, value in (vars(optimizer) | kept_aside).items()
        if isinstance(value, int | float) and not name.startswith("_") and name != "built"
    }


def _base_rate(rate: Any) -> Any:
    if isinstance(rate, int | float):
        return rate
    if isinstance(rate, keras.Variable) or keras_2.is_variable(rate):
        is_traced = keras.backend.backend() == "tensorflow" and (
            not sys.modules["tensorflow"].executing_eagerly()
        )
        return None if is_traced else rate.numpy()
    kept = [getattr(rate, "__dict__", {}).get(name) for name in _RATES]
    rates = [x for each in kept for x in (each if isinstance(each, list | tuple) else [each])]
    return max((x for x in rates if isinstance(x, int | float)), default=None)
