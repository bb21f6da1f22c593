"""Observes parameters' gradients within the backward pass, where no optimizer will show them.

An update that is written by hand, or made in a hook, may clear a gradient before any other code
could see it.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from layerscope._frameworks.torch.distributed_internals import after_averaging
from layerscope._record.torch.parameters import ParameterProbe

if TYPE_CHECKING:
    from layerscope._record.torch.watcher import TorchWatcher


class GradientHooks:
    """The hooks on the parameters of a loop that has no optimizer.

    `BackwardUpdates` has hooks of its own, and gives their gradients to `take_used`.

    Attributes:
        has_seen_any: Whether any gradient has arrived, which shows that the model is trained.
    """

    def __init__(self, watcher: "TorchWatcher") -> None:
        self.has_seen_any = False
        self._watcher, self._session = watcher, watcher.session
        self._handles: dict[ParameterProbe, RemovableHandle] = {}
        boundary = self._session.boundary
        # The garbage collector cannot see a parameter's hooks, so they must not hold the model.
        self._on_accumulated = boundary.guard_weakly("gradients", self._note_accumulated)
        self._on_averaged = boundary.guard("gradients", self._take_accumulated)

    def hook(self) -> None:
        """Hook each trained parameter that no optimizer holds, unless it is hooked already."""
        for probe in self._watcher.registry.loose:
            if probe.parameter.requires_grad and probe not in self._handles:
                hook = partial(self._on_accumulated, weakref.ref(probe))
                self._handles[probe] = probe.parameter.register_post_accumulate_grad_hook(hook)

    def unhook(self) -> None:
        while self._handles:
            self._handles.popitem()[1].remove()

    def take_used(self, probe: ParameterProbe, call: int) -> None:
        """Observe a gradient that someone else's hook applies within the backward pass."""
        self.has_seen_any = finite = True
        watcher = self._watcher
        plan, unscale = self._session.plan, watcher.call_state.gradients.unscale
        if "grad" in plan.wanted:
            finite = probe.observe_gradient(plan, call, unscale)
        if "grad" in plan.light and call == 0:
            finite &= watcher.light.take_gradients([probe], unscale)
        if not finite:
            self._note_non_finite()
        watcher.nan_guard.before_hooked_update(probe.parameter)

    def _note_accumulated(self, reference: Callable[[], Any], _: Tensor) -> None:
        """Observe a parameter's new gradient now, or under DDP once the ranks have averaged it."""
        watcher = self._watcher
        if (probe := reference()) is None or watcher.backward.claims(probe):
            return
        if watcher.rank and watcher.rank.is_under_ddp:
            after_averaging(partial(self._on_averaged, probe))
        else:
            self._take_accumulated(probe)

    def _take_accumulated(self, probe: ParameterProbe) -> None:
        self.has_seen_any, watcher = True, self._watcher
        if not watcher.has_seen_call:
            # No forward pass was seen, and this is the last moment before the weights change.
            watcher.steps.open()
        plan, unscale = self._session.plan, watcher.call_state.gradients.unscale
        if "grad" in plan.wanted and not probe.take_gradient(plan, 0, unscale):
            self._note_non_finite()
        if "grad" in plan.light and not watcher.light.take_gradients([probe], unscale):
            self._note_non_finite()

    def _note_non_finite(self) -> None:
        self._session.note_nan()
        self._watcher.nan_guard.notice_non_finite_gradient()
