"""Describes an optax optimizer for a run's hyperparameters, from what its closures hold."""

from types import FunctionType
from typing import Any

from layerscope._record.hparams.gatherer import OptimizerSettings
from layerscope._record.jax.optax_closures import (
    enclosed_by,
    is_optaxs,
    maker_of,
    parts_of,
    transformation_of,
)

# By the function that makes a transformation: its variables, and their names in a run.
_ADAM = {"b1": "b1", "b2": "b2", "eps": "eps"}
_SETTINGS = {
    "scale_by_adam": _ADAM,
    "scale_by_amsgrad": _ADAM,
    "scale_by_radam": _ADAM,
    "scale_by_lion": _ADAM,
    "trace": {"decay": "momentum", "nesterov": "nesterov"},
    "add_decayed_weights": {"weight_decay": "weight_decay"},
    "clip_by_global_norm": {"max_norm": "max_grad_norm"},
}
# Optax has no classes, so an optimizer is known by its transformations, apart from the rate.
_NAMES = {
    (): "sgd",
    ("scale_by_adam",): "adam",
    ("scale_by_adam", "add_decayed_weights"): "adamw",
    ("scale_by_adam", "add_decayed_weights", "scale_by_trust_ratio"): "lamb",
    ("scale_by_amsgrad",): "amsgrad",
    ("scale_by_lion", "add_decayed_weights"): "lion",
    ("scale_by_radam",): "radam",
    ("scale_by_rms",): "rmsprop",
    ("scale_by_rss",): "adagrad",
}
_NEUTRAL = ("chain", "identity", "with_extra", "clip", "masked", "trace", "apply_if", "zero_nans")
# The variables in which schedules keep their highest rate, or the schedules that they join.
_PEAKS = ("value", "init_value", "end_value", "schedules")
_PLAIN_SCHEDULES = ("constant", "polynomial", "cosine_decay", "exponential_decay", "join")


def describe_optimizer(optimizer: Any) -> OptimizerSettings:
    """Return what is certain of an optimizer. A setting on which its parts differ is left out."""
    found: list[tuple[str, Any]] = []
    makers, name = [], None
    for part in parts_of(transformation_of(optimizer)):
        if not (isinstance(part, FunctionType) and part.__name__ == "update_fn"):
            continue
        maker, held = maker_of(part), enclosed_by(part)
        if maker == "inject_hyperparams":
            name = held["inner_factory"].__name__ if "inner_factory" in held else None
            given = held.get("numeric_hps", {}) | held.get("sched_hps", {})
            found += [(key, value) for key, value in given.items() if key != "learning_rate"]
            found.append(("lr", _peak(given.get("learning_rate"))))
        elif maker == "scale":
            size = _peak(held.get("step_size"))
            # A step of -1 only turns the sign, unless there is no other.
            found.append(("lr" if size != -1 else "sign", None if size is None else abs(size)))
        elif maker == "scale_by_schedule":
            found.append(("lr", _peak(held.get("step_size_fn"))))
        else:
            found += [(new, held.get(old)) for old, new in _SETTINGS.get(maker, {}).items()]
            makers += [] if maker.startswith(_NEUTRAL) else [maker]
    settings = dict(found)
    if (sign := settings.pop("sign", None)) is not None:
        settings.setdefault("lr", sign)
    for key, value in found:
        if key in settings and repr(settings[key]) != repr(value):
            settings[key] = None
    return OptimizerSettings(name or (_NAMES.get(tuple(makers)) if found else None), [settings])


def _peak(rate: Any) -> float | None:
    """Return a rate, or the highest of one of optax's usual schedules. None is ever called."""
    if isinstance(rate, int | float):
        return float(rate)
    rate = getattr(rate, "schedule_fn", rate)  # As `inject_hyperparams` wraps it.
    if isinstance(rate, list | tuple):
        members = list(rate)
    elif not (isinstance(rate, FunctionType) and is_optaxs(rate)):
        return None
    elif maker_of(rate) == "scale_by_learning_rate":
        members = [enclosed_by(rate).get("learning_rate")]
    elif maker_of(rate).startswith(_PLAIN_SCHEDULES):
        members = [x for name, x in enclosed_by(rate).items() if name in _PEAKS and x is not None]
    else:
        return None
    peaks = [peak for peak in map(_peak, members) if peak is not None]
    return max(peaks) if peaks and len(peaks) == len(members) else None
