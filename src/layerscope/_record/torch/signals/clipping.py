"""Records the gradient's norm before clipping, which the gradients' own rows cannot show."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from math import hypot, prod
from typing import Any

import torch
from torch import Tensor, nn

from layerscope._frameworks.identify import loaded_class
from layerscope._frameworks.patches import Patches
from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.device_streams import DeviceStream
from layerscope._frameworks.torch.memory import is_dense
from layerscope._frameworks.torch.sharding import is_dtensor, local_values
from layerscope._record.session import Session
from layerscope._record.torch.global_hooks import listen
from layerscope._record.torch.registry import HookRegistry
from layerscope._stats.signals import NORM_BEFORE_CLIP

# Wrappers of models with a method that clips across the ranks, and returns the whole norm.
_CLIPPING_MODELS = (
    ("torch.distributed.fsdp", "FullyShardedDataParallel", "clip_grad_norm_"),
    ("deepspeed", "DeepSpeedEngine", "clip_fp32_gradients"),
)


class ClippingRecord:
    """Listens to ``clip_grad_norm_`` and ``clip_grad_value_``, and writes the norm of each step.

    Attributes:
        norms: The norm of each set of weights that this step has clipped, by the id of its first
            one. They may be on a device. If a set is clipped again, its first norm stays.
    """

    def __init__(self, session: Session, registry: HookRegistry, undo: ExitStack) -> None:
        self._session, self._registry = session, registry
        self.norms: dict[int, Tensor] = {}
        guard: Callable[..., Any] = session.boundary.guard_weakly
        listen(*internals.CLIPPING_ENTRY, guard("the gradient's norm", self._on_norm), undo)
        listen(
            torch.nn.utils, "clip_grad_value_", guard("the gradient's norm", self._on_value), undo
        )
        on_model = guard("the gradient's norm", self._on_model)

        def clip(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
            norm = original(model, *args, **kwargs)
            on_model(model, norm, args[1] if len(args) > 1 else kwargs.get("norm_type", 2))
            return norm

        undo.callback((patches := Patches()).undo)
        for module, name, method in _CLIPPING_MODELS:
            if hasattr(owner := loaded_class(module, name), method):
                patches.wrap(owner, method, clip)

    def complete_step(self) -> None:
        """Write the norm of all that the step has clipped."""
        norms, self.norms = self.norms, {}
        if norms and self._session.wants_signals and not self._session.paused:
            journal, step = self._session.journal, self._session.step
            self._session.device_rows.when_known(
                lambda *parts: journal.scalar(step, NORM_BEFORE_CLIP, hypot(*parts)),
                *norms.values(),
            )

    def _on_norm(self, parameters: Any = None, _: Any = None, norm: Any = None, *__: Any) -> None:
        # A generator is left alone, since reading it would use it up.
        given = [parameters] if isinstance(parameters, Tensor) else parameters
        if isinstance(norm, Tensor) and isinstance(given, list | tuple):
            self.note(given, norm)

    def _on_model(self, model: nn.Module, norm: Any, norm_type: Any) -> None:
        layers = self._registry.structure.layers
        is_ours = any(id(module) in layers for module in model.modules())
        if is_ours and isinstance(norm, Tensor) and float(norm_type) == 2:
            self.norms.setdefault(id(model), norm.detach().clone())

    def _on_value(self, *_: Any) -> None:
        """Measure the gradients of the watched weights, which are about to be clamped."""
        weights = [probe.parameter for probe in self._registry.parameters.values()]
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        if self._session.plan.recorded and gradients and not self.norms:
            dense = [each for each in gradients if is_dense(local_values(each))]
            self.note(weights, torch.nn.utils.get_total_norm(dense))

    def note(self, weights: Iterable[Tensor], norm: Tensor) -> None:
        """Keep the norm that the gradients of some weights had before they were clipped."""
        if DeviceStream.of(norm.device).is_capturing():
            return
        ours = self._registry.structure.parameters
        first = next((id(weight) for weight in weights if id(weight) in ours), None)
        if first is not None and first not in self.norms and (own := _own_share(norm)) is not None:
            self.norms[first] = own


def _own_share(norm: Any) -> Tensor | None:
    """Return a copy of a norm, such that the root mean square over the ranks is the whole norm.

    Under FSDP each rank has the norm of its shard, and the whole would take a collective operation.
    """
    local = local_values(norm).detach()
    if not is_dtensor(norm):
        return local.clone()
    places = zip(norm.placements, norm.device_mesh.shape, strict=True)
    partial = [(place, size) for place, size in places if place.is_partial()]
    if any(getattr(place, "norm_type", None) != 2 for place, _ in partial):
        return None
    share: Tensor = local * prod(size for _, size in partial) ** 0.5
    return share
