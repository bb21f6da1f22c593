"""Checks the PyTorch models and optimizers that were passed to ``watch``, before a run exists."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from layerscope._errors import LayerscopeError, UnsupportedError
from layerscope._frameworks.layer_filter import LayerFilter
from layerscope._frameworks.torch.arrays import prepare_formats
from layerscope._frameworks.torch.lomo import fused_optimizer
from layerscope._frameworks.torch.partitions.deepspeed import optimizer_of_engine
from layerscope._frameworks.torch.partitions.lookup import with_views
from layerscope._frameworks.torch.structure import Structure
from layerscope._record.adapters import optimizer_list, refuse_repeats
from layerscope._record.options import Options
from layerscope._record.session import Session
from layerscope._record.torch.distributed.pipeline import name_stages
from layerscope._record.torch.incidents.skipping import check_skipping
from layerscope._record.torch.loops import LoopPolicy
from layerscope._record.torch.watcher import TorchWatcher
from layerscope._record.torch.wrappers import workers_in


class TorchAdapter:
    """The `Adapter` for PyTorch. ``policy`` is the kind of loop, from `loops.py`."""

    def __init__(
        self,
        models: Mapping[str, nn.Module],
        optimizer: Any,
        options: Options,
        policy: type[LoopPolicy] = LoopPolicy,
    ) -> None:
        models = name_stages(models)
        self._models, self._policy = models, policy
        engines = [
            found for found in map(optimizer_of_engine, models.values()) if found is not None
        ]
        self._given = optimizer_list(optimizer) or engines
        self._optimizers = _as_optimizers(self._given)
        structure = Structure(models, fragments=True)
        LayerFilter(options).check([layer.candidate() for layer in structure.layers.values()])
        if options.skipping:
            check_skipping(
                options, structure, len(self._optimizers) if policy is LoopPolicy else None
            )
        if options.snapshot_every:
            prepare_formats(slot.tensor for slot in structure.parameters.values())
        weights = (slot.tensor for slot in structure.parameters.values())
        self._clips_in_hooks = fused_optimizer(weights) is not None
        self.roots: Sequence[object] = structure.roots

    def describe(self) -> dict[str, Any]:
        return {
            "framework": "torch",
            "grad": "before_clipping" if self._clips_in_hooks else "after_clipping",
            "framework_version": str(torch.__version__),
            "models": {
                name: type(root).__name__
                for name, root in zip(self._models, self.roots, strict=True)
            },
            "optimizers": [_describe(optimizer) for optimizer in self._optimizers],
        }

    def watch(self, session: Session) -> TorchWatcher:
        watcher = TorchWatcher(session, self._models, self._optimizers, self._policy)
        session.boundary.guard("an optimizer", watcher.wrappers.follow)(self._given)
        return watcher


def _as_optimizers(given: Any) -> list[Optimizer]:
    """Return the ``optimizer`` argument as a list without wrappers, or raise."""
    optimizers = [worker for item in optimizer_list(given) for worker in workers_in(item)]
    for item in optimizers:
        if not isinstance(item, Optimizer):
            raise UnsupportedError(
                "The optimizer must be a torch.optim.Optimizer or a list of them, not "
                f"{type(item).__name__}. Options, such as path, are given by keyword."
            )
    refuse_repeats(optimizers)
    for optimizer in optimizers:
        _check_takes_hooks(optimizer)
    return with_views(optimizers)


def why_unknown(optimizers: Sequence[Any]) -> str | None:
    """Return why the steps of a trainer's optimizers cannot be followed, or None if they can."""
    for optimizer in optimizers:
        try:
            _as_optimizers([optimizer])
        except LayerscopeError:
            return f"the optimizer {type(optimizer).__name__} takes none of PyTorch's hooks"
    return None


def _check_takes_hooks(optimizer: Optimizer) -> None:
    try:
        optimizer.register_step_pre_hook(lambda *_: None).remove()
    except AttributeError:
        raise UnsupportedError(
            f"The optimizer {type(optimizer).__name__} takes no hooks, since it never called "
            "Optimizer.__init__. Call that, or pass the optimizer that does its work."
        ) from None


def _describe(optimizer: Optimizer) -> dict[str, Any]:
    """Return an optimizer's class name, and each group's plain settings, for the run's metadata."""
    groups = [
        {str(key): value for key, value in group.items() if _is_setting(value)}
        for group in optimizer.param_groups
    ]
    return {"type": type(optimizer).__name__, "groups": groups}


def _is_setting(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_setting, value))
    return isinstance(value, int | float | str)
