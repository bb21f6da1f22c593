"""Hears of each optimizer in the process, as it is made and as it steps."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from weakref import WeakValueDictionary

from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from layerscope._frameworks.patches import precede
from layerscope._frameworks.torch.compiled.support import admit_global_hooks
from layerscope._frameworks.torch.surroundings import innermost


class Created(WeakValueDictionary[int, Optimizer]):
    """Optimizers that have been made and not yet looked at."""

    def note(self, optimizer: Optimizer, /, *_: Any, **__: Any) -> None:
        self[id(optimizer)] = optimizer

    def take(self) -> list[Optimizer]:
        # One whose constructor raised has no groups.
        whole = [innermost(each) for each in self.values() if vars(each).get("param_groups")]
        self.clear()
        return whole


def listen_to_optimizers(
    on_creation: Callable[..., object],
    on_step: Callable[[Optimizer, bool], object],
    undo: ExitStack,
) -> None:
    """``on_step`` is called before a step, and told whether that has a closure."""

    def before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not is_dynamo_compiling():
            on_step(optimizer, any(map(callable, (*args[1:2], kwargs.get("closure")))))

    admit_global_hooks([before_step], undo)
    undo.enter_context(register_optimizer_step_pre_hook(before_step))
    undo.callback(precede(Optimizer, "__init__", on_creation))
