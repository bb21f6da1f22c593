"""Describes PyTorch optimizers for a run's hyperparameters, with the rates that the user chose."""

from collections.abc import Iterable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim import Optimizer

from layerscope._frameworks.torch.partitions.optimizer import PartitionedOptimizer
from layerscope._record.hparams.gatherer import OptimizerSettings
from layerscope._record.hparams.values import shareable

# What schedulers keep in a group, the best guide to the chosen rate first. OneCycleLR has both.
_CHOSEN_RATES = ("max_lr", "initial_lr")
_NO_SETTINGS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable", "step"}


class OptimizerDescriber:
    """Remembers each optimizer's settings as it first saw them, since schedules change them."""

    def __init__(self) -> None:
        self._groups: WeakKeyDictionary[Optimizer, list[_Group]] = WeakKeyDictionary()

    def describe(self, optimizers: Iterable[Optimizer]) -> list[OptimizerSettings]:
        """Return the settings of the optimizers, by all that has been seen of them so far."""
        found = []
        for optimizer in optimizers:
            real = optimizer.inner if isinstance(optimizer, PartitionedOptimizer) else optimizer
            groups, default = real.param_groups, getattr(real, "defaults", {}).get("lr")
            if optimizer not in self._groups:
                self._groups[optimizer] = list(map(_Group, groups))
            pairs = zip(self._groups[optimizer], groups, strict=False)
            settings = [known.settings(group, default) for known, group in pairs]
            found.append(OptimizerSettings(type(optimizer).__name__, settings))
        return found


class _Group:
    """One parameter group's first settings, and the highest rate that it was seen to have."""

    def __init__(self, group: Mapping[str, Any]) -> None:
        self._first: dict[str, Any] = shareable(
            {name: value for name, value in group.items() if name not in _NO_SETTINGS}
        )
        self._highest: Any = self._first.get("lr", 0.0)

    def settings(self, group: Mapping[str, Any], default: Any) -> dict[str, Any]:
        """Return the first settings with the base rate. ``default`` is the constructor's rate."""
        # Tensors are read only the first time, since that waits for their device.
        now = {name: value for name, value in group.items() if isinstance(value, float)}
        self._highest = max(self._highest, now.get("lr", 0.0))
        known = now | self._first
        rate = next((known[name] for name in _CHOSEN_RATES if name in known), None)
        if rate is None:
            rate = self._first.get("lr")
            # The loop sets the rate itself, and had begun its warm-up before the first look.
            if rate is not None and self._highest > rate:
                is_peak = isinstance(default, float) and default * (1 + 1e-6) >= self._highest
                rate = default if is_peak else None
        return {k: v for k, v in self._first.items() if k not in _CHOSEN_RATES} | {"lr": rate}
