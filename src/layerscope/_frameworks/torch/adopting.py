"""A watcher that is given its models, and finds their optimizers by itself."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any
from weakref import WeakValueDictionary

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from layerscope._frameworks.patches import precede
from layerscope._frameworks.torch.compiled.support import admit_global_hooks
from layerscope._frameworks.torch.growing import GrowingWatcher
from layerscope._frameworks.torch.layers import LayerProbe
from layerscope._frameworks.torch.optimizers import parameters_of
from layerscope._frameworks.torch.surroundings import Surroundings, innermost
from layerscope._record.plan import Plan
from layerscope._record.session import Phase, Session


class AdoptingWatcher(GrowingWatcher):
    """It must know of an optimizer before its first step, to tell micro-batches from steps."""

    def __init__(
        self, session: Session, models: Mapping[str, nn.Module], optimizers: Sequence[Optimizer]
    ) -> None:
        existing = Surroundings(None).optimizers_of(models.values())
        super().__init__(session, models, list(dict.fromkeys([*optimizers, *existing])))
        self._created: WeakValueDictionary[int, Optimizer] = WeakValueDictionary()
        on_step = session.boundary.guard("an optimizer", self._on_any_step)

        def before_step(
            optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
        ) -> None:
            if not is_dynamo_compiling():
                on_step(optimizer, any(map(callable, (*args[1:2], kwargs.get("closure")))))

        def on_creation(optimizer: Optimizer, /, *_: Any, **__: Any) -> None:
            self._created[id(optimizer)] = optimizer

        self._undo = ExitStack()
        admit_global_hooks([before_step], self._undo)
        self._undo.enter_context(register_optimizer_step_pre_hook(before_step))
        self._undo.callback(precede(Optimizer, "__init__", on_creation))

    def count_step(self) -> None:
        """End a step that no optimizer will. Before any call, observe what the step begins with."""
        if self._session.phase is Phase.IDLE:
            self._session.open_step()
        elif self._session.phase is Phase.OPEN and self._first_entry and not self._optimizers:
            super().count_step()

    def end_complete_step(self) -> None:
        """Do not wait for the next forward pass, which may never come."""
        if self._session.phase is Phase.COMPLETE:
            self._session.end_step()

    def detach(self) -> None:
        self._undo.close()
        super().detach()

    def _is_inference(self) -> bool:
        return not (self._optimizers or self._has_seen_gradients)

    def _enter(
        self, probe: LayerProbe, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Plan | None:
        while self._created:
            self._adopt(innermost(self._created.popitem()[1]))
        return super()._enter(probe, args, kwargs)

    def _on_any_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        if innermost(optimizer) is optimizer:
            self._adopt(optimizer)
        self.before_step(optimizer, has_closure)

    def _adopt(self, optimizer: Optimizer) -> None:
        # One whose constructor raised has no groups.
        if self.follows(optimizer) or not vars(optimizer).get("param_groups"):
            return
        if any(map(self.holds, parameters_of(optimizer).values())):
            self.admit(optimizer)
