"""Follows the wrappers around the watched optimizers, such as Lookahead, SAM and Opacus's.

The inner optimizer has the probe, so a step is one of its updates, and the gradient is the one that
it receives. But the update ends only when the outermost wrapper returns, since that may go on to
move the weights.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial, wraps
from itertools import islice
from traceback import walk_stack
from types import FunctionType
from typing import Any

import torch

from layerscope._frameworks.patches import substitute
from layerscope._record.session import Session
from layerscope._record.torch.optimizers import OptimizerProbe
from layerscope._record.torch.wrappers import (
    is_trainers,
    is_wrapper_of,
    nesting,
    stepping_methods,
    workers_in,
)

_MOST_FRAMES = 24


class WrapperHooks:
    """Patches the wrappers' methods, which take no hooks unless ``Optimizer.__init__`` has run.

    ``on_partial_step`` is called when a wrapper has used gradients without making an update.
    """

    def __init__(
        self,
        session: Session,
        optimizers: Sequence[OptimizerProbe],
        on_partial_step: Callable[[], object],
        undo: ExitStack,
    ) -> None:
        self._optimizers, self._on_partial_step = optimizers, on_partial_step
        self._guard = session.boundary.guard_weakly
        # By id, each wrapper and the probes of the optimizers inside it.
        self._wrappers: dict[int, tuple[Any, list[OptimizerProbe]]] = {}
        self._patched: set[tuple[int, str]] = set()
        self._undo = undo.enter_context(ExitStack())
        undo.callback(self._wrappers.clear)

    def follow(self, candidates: Iterable[Any]) -> None:
        """Follow these objects, and those inside them, if they wrap a watched optimizer."""
        for candidate in candidates:
            for wrapper in (each for each, is_wrapper in nesting(candidate) if is_wrapper):
                for name in ("step", *stepping_methods(type(wrapper))):
                    if not name.startswith("__"):
                        self._follow(wrapper, name)

    def find_callers(self, probe: OptimizerProbe) -> None:
        """Follow the wrappers' methods, of any name, from which an optimizer is being stepped.

        If the outermost began before it was patched, the end of this update cannot be seen.
        """
        is_late = False
        for frame, _ in islice(walk_stack(sys._getframe()), _MOST_FRAMES):
            code, home = frame.f_code, str(frame.f_globals.get("__name__"))
            if home == __name__ and code.co_name == "method":
                is_late = False
            if code.co_varnames[:1] != ("self",) or home.startswith(("layerscope.", "torch.optim")):
                continue
            if is_wrapper_of(owner := frame.f_locals.get("self"), probe.optimizer):
                self._follow(owner, code.co_name)
                is_late |= id(owner) in self._wrappers
        probe.outlasts_hooks = is_late

    def forget(self, probe: OptimizerProbe) -> None:
        """Let go of the wrappers of an optimizer that is no longer watched."""
        for key, (_, probes) in list(self._wrappers.items()):
            probes[:] = [other for other in probes if other is not probe]
            if not probes:
                del self._wrappers[key]

    def _follow(self, wrapper: Any, name: str) -> None:
        kind: type = type(wrapper)
        inside = set(map(id, workers_in(wrapper)))
        probes = [probe for probe in self._optimizers if id(probe.optimizer) in inside]
        if not probes or is_trainers(kind):
            return
        self._wrappers[id(wrapper)] = wrapper, probes
        for probe in probes:
            probe.is_wrapped = True
        # A scheduler gives the instance a `step` of its own, which bypasses the class's.
        method = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
        for owner, original in ((kind, method), (wrapper, vars(wrapper).get(name))):
            is_due = isinstance(original, FunctionType) if owner is kind else callable(original)
            if is_due and (id(owner), name) not in self._patched:
                self._patched.add((id(owner), name))
                enter, leave = (self._guard("updates", x) for x in (self._enter, self._leave))
                key = None if owner is kind else id(wrapper)
                self._undo.callback(substitute(owner, name, _around(original, key, enter, leave)))

    def _enter(self, key: int, has_closure: bool) -> list[OptimizerProbe]:
        probes = self._wrappers[key][1] if key in self._wrappers else []
        for probe in probes:
            probe.enter_wrapper(has_closure)
        return list(probes)

    def _leave(self, probes: list[OptimizerProbe]) -> None:
        with ExitStack() as each:
            for probe in reversed(probes):
                each.callback(partial(probe.leave_wrapper, self._on_partial_step))


def _around(
    original: Any, key: int | None, enter: Callable[..., Any], leave: Callable[..., Any]
) -> Callable[..., Any]:
    """Return a method that reports its start and end. ``key`` is its object's id, if bound."""

    @wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        given = args if key else args[1:]
        probes = enter(key or id(args[0]), any(map(callable, (*given, *kwargs.values()))))
        try:
            return original(*args, **kwargs)
        finally:
            if probes:
                leave(probes)

    return method
