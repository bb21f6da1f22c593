"""Keeps ``torch.compile`` and TorchScript working with a watched model."""

import functools
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any, cast

from torch import nn

from layerscope._frameworks.patches import Undo, substitute, when_imported
from layerscope._frameworks.torch.compiled import internals, ops
from layerscope._frameworks.torch.compiled.internals import COMPILER, leave_uncompiled
from layerscope._frameworks.torch.layers import LAYER_KINDS, ModuleHook, Pass
from layerscope._record.boundary import Guarded
from layerscope._record.recorder import Recorder

# Tracing the recorder's own code would compile it anew for each step.
leave_uncompiled(ModuleHook.__call__, traceable=True)
leave_uncompiled(Guarded.__call__)
for _name in ("log", "mark", "save", "snapshot", "pause", "resume", "step", "flush"):
    leave_uncompiled(getattr(Recorder, _name))


class Compilers:
    """One recorder's arrangements with the compilers."""

    # How many recorders are open, and how to undo what they share.
    _users = 0
    _shared = ExitStack()

    def __init__(self, shared: Pass) -> None:
        self._pass, self._session = shared, shared.observer.session
        self.follow_wants()
        if not Compilers._users:
            Compilers._shared.callback(_script_without_hooks())
        Compilers._users += 1
        prepare = self._session.boundary.guard("compiled layers", self._prepare)
        self._stop_waiting = when_imported(COMPILER, prepare)

    def follow_wants(self) -> None:
        session, wants = self._session, self._pass.wants
        kinds = {k for k in LAYER_KINDS if session.may_want(k) or k in session.options.snapshot}
        wants.tensors = bool(kinds)
        wants.inputs = "input" in kinds or "input_grad" in kinds
        wants.input_gradients = "input_grad" in kinds
        wants.output_gradients = "activation_grad" in kinds

    def detach(self) -> None:
        self._stop_waiting()
        Compilers._users -= 1
        if not Compilers._users:
            Compilers._shared.close()
        if self._pass.is_compiled:
            # Graphs with our hooks would count towards the limit on recompiling.
            internals.forget_compiled_code()

    def _prepare(self) -> None:
        # Every optimizer loads the compiler, so one that is too old is no reason yet to warn.
        if not internals.has_effects():
            return
        ops.define()
        internals.adjust_settings(Compilers._shared)
        self._pass.wants.can_trace = True
        # What was compiled so far, also for another model of the class, ignores new hooks.
        internals.forget_compiled_code()


def admit_global_hooks(hooks: Iterable[Callable[..., None]], undo: ExitStack) -> None:
    """Let hooks that do nothing while they are traced run between graphs, with no warning."""
    for hook in hooks:
        leave_uncompiled(hook, traceable=True)
    warnings.filterwarnings(
        "ignore", r"Using `torch.compile\(module\)` when there are global hooks"
    )
    undo.callback(_remove_filter, warnings.filters[0])


def _remove_filter(entry: Any) -> None:
    with suppress(ValueError):
        cast(list[Any], warnings.filters).remove(entry)


def _script_without_hooks() -> Undo:
    """TorchScript would try to compile our hooks, and fail."""
    owner, name = internals.scripting_entry()
    original = getattr(owner, name)

    @functools.wraps(original)
    def script(model: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as restore:
            for module in model.modules() if isinstance(model, nn.Module) else ():
                for table in internals.hook_tables(module):
                    _set_aside(table, restore)
            return original(model, *args, **kwargs)

    return substitute(owner, name, script)


def _set_aside(table: dict[int, Any], restore: ExitStack) -> None:
    hooks = dict(table)
    if ours := [key for key, hook in hooks.items() if isinstance(hook, ModuleHook)]:
        # Refilled from empty, since the hooks run in the table's order.
        restore.callback(table.update, hooks)
        restore.callback(table.clear)
        for key in ours:
            del table[key]
