"""Turns the hooked layers' calls into lines of the log, and into files."""

import os
from typing import Any
from weakref import WeakKeyDictionary, ref

from torch import nn

from layerscope._errors import UsageError
from layerscope._frameworks.torch.edges import Crossing, EdgeTracer
from layerscope._record.boundary import Boundary
from layerscope._record.journal import Journal
from layerscope.compat.nnmoduletools.module_debugger._folder import Folder, current_origin
from layerscope.compat.nnmoduletools.module_debugger._values import describe, flatten

_YES = ("1", "y", "yes", "t", "true", "on")
_NO = ("", "0", "n", "no", "f", "false", "off")


def is_saving() -> bool:
    word = os.environ.get("DBG_SAVE_ALL", "").strip().lower()
    if word not in (*_YES, *_NO):
        raise UsageError(f"DBG_SAVE_ALL is 1 to save tensors and 0 not to, but it is {word!r}.")
    return word in _YES


class _Warner(Boundary):
    """There is no run in which to note a gap."""

    def lose(self, what: str, error: Exception, *_: Any, **__: Any) -> None:
        reason = f"{type(error).__name__}: {error}"
        self.warn(
            f"{what} {type(error)}",
            f"layerscope could not dump {what} ({reason}). Training goes on without them.",
        )


class Tracing:
    def __init__(self) -> None:
        self.started: Folder | None = None
        self._tracer = EdgeTracer(self._note, _Warner(Journal(), int))
        self._names: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
        self._model: ref[nn.Module] | None = None

    @property
    def model(self) -> nn.Module | None:
        """The last one hooked that has parameters. ``apply`` ends with the whole model."""
        return None if self._model is None else self._model()

    def folder(self) -> Folder:
        if self.started is None:
            self.started = Folder(current_origin())
        return self.started

    def attach(self, module: nn.Module) -> None:
        is_saving()  # A bad setting fails here, rather than in a hook.
        # A model that is hooked for another device or topic is the other side of a comparison.
        if self.started is not None and self.started.origin != current_origin():
            self.started = None
        self.folder()
        self._tracer.attach(module)
        self._names.update({layer: name for name, layer in module.named_modules(prefix="model")})
        if next(module.parameters(), None) is not None:
            self._model = ref(module)

    def _note(self, crossing: Crossing) -> None:
        module, direction, entering, depth, values = crossing
        folder, name = self.folder(), self._names[module]
        title = f"{name} ({type(module).__name__}) {direction}"
        if direction == "backward":
            shown = {"grad_output" if entering else "grad_input": values}
        else:
            shown = {"args": values[:-1], "kwargs": values[-1]} if entering else {"output": values}
        if entering:
            shown["parameters"] = dict(module.named_parameters())
            folder.log(f"{title} start", depth)
        folder.log("- " + ", ".join(f"{k}: {describe(v)}" for k, v in shown.items()), depth)
        if is_saving():
            side = "input" if entering else "output"
            folder.write_result(flatten(values), f"{direction}_{side}_{name}", depth)
        if not entering:
            folder.log(f"{title} end", depth)


TRACING = Tracing()
