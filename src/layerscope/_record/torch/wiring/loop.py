"""The loop record: the order of a PyTorch loop's events, and what happens to its optimizers.

A cycle is the events from one update to the next. Each distinct cycle is written with how often
it came, so a long run costs no more than a short one.
"""

import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer, lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from layerscope._frameworks.torch import internals
from layerscope._record.session import Session
from layerscope._record.torch.global_hooks import listen
from layerscope._record.torch.optimizers import OptimizerProbe
from layerscope._record.torch.passes import PassTracker
from layerscope._record.torch.registry import HookRegistry
from layerscope._record.torch.wrappers import is_built, parameters_of, unwrap_optimizer
from layerscope._record.wiring.samples import rounded
from layerscope._record.wiring.source_lines import calling_line

_SCHEDULERS = ("LRScheduler", "ReduceLROnPlateau", "CosineAnnealingWarmRestarts", "SequentialLR")
_LONGEST_CYCLE = 48
_MOST_CYCLES = 64
_MOST_REPORTS = 8
# The counts are written this often at first, and then whenever the run has grown by half.
_FIRST_REPORT = 8
_SCHEDULE_SETTINGS = ("T_max", "step_size", "gamma", "total_steps", "total_iters", "mode")


class _Event(NamedTuple):
    """One thing that the loop did, the optimizer or model that it did it to, and the line."""

    what: str
    whom: int | str | None
    at: str | None


class LoopRecord:
    """Listens to the calls that make up a training loop, and writes ``loop`` events.

    Its patches are process-wide, so it leaves out the calls that concern another training.
    """

    def __init__(
        self,
        session: Session,
        optimizers: list[OptimizerProbe],
        registry: HookRegistry,
        passes: PassTracker,
        undo: ExitStack,
    ) -> None:
        self._session, self._optimizers = session, optimizers
        self._registry, self._passes = registry, passes
        # What is settled at the next event: whether the latest backward pass reached the model,
        # and whether a new optimizer holds any of its parameters.
        self._reached_before: int | None = None
        self._created: tuple[weakref.ref[Optimizer], str | None] | None = None
        self._cycle: list[_Event] = []
        # By cycle: its first and last step, and how often it came.
        self._cycles: dict[tuple[_Event, ...], list[int]] = {}
        self._count, self._next_report = 0, _FIRST_REPORT
        self._settings: dict[str, Any] = {}
        # By optimizer: one of its parameters' states, and how many updates that has seen.
        self._states: dict[int, tuple[int, int]] = {}
        # By optimizer, the id of the parameter whose state was looked at first.
        self._first_held: dict[int, int] = {}
        self._lost_states = 0
        self._scheduler: Callable[[], Any] = lambda: None
        listeners: list[tuple[Any, str, Callable[..., None]]] = [
            (Optimizer, "zero_grad", self._on_zero_grad),
            (nn.Module, "zero_grad", self._on_zero_grad),
            (Optimizer, "__init__", self._on_new_optimizer),
            (nn.Module, "load_state_dict", self._on_load),
            (GradScaler, "unscale_", self._on_unscale),
            (DataLoader, "__iter__", self._on_new_epoch),
            (*internals.CLIPPING_ENTRY, self._on_clip),
            *((getattr(lr_scheduler, name), "step", self._on_scheduler) for name in _SCHEDULERS),
        ]
        for owner, name, method in listeners:
            listen(owner, name, session.boundary.guard_weakly("the loop", method), undo)

    def note(self, what: str, whom: int | str | None = None) -> None:
        """Add an event to the current cycle. One that repeats the latest is left out."""
        self._settle()
        if len(self._cycle) >= _LONGEST_CYCLE:
            self.end_cycle()
        event = _Event(what, whom, calling_line(sys._getframe(1)))
        if self._session.paused or (self._cycle and self._cycle[-1] == event):
            return
        self._cycle.append(event)
        if what == "backward":
            self._reached_before = self._passes.times_reached

    def _settle(self) -> None:
        """Decide whether the latest backward pass or new optimizer was the watched model's."""
        if self._reached_before == self._passes.times_reached:
            self._cycle[-1] = self._cycle[-1]._replace(what="other_backward")
        created, self._created, self._reached_before = self._created, None, None
        optimizer = created[0]() if created else None
        if created and optimizer is not None and self._trains_ours(optimizer):
            self._cycle.append(_Event("new_optimizer", None, created[1]))

    def _trains_ours(self, optimizer: Optimizer) -> bool:
        ours = self._registry.structure.parameters
        return is_built(optimizer) and any(key in ours for key in parameters_of(optimizer))

    def _name_of(self, module: nn.Module) -> str | None:
        layer = self._registry.structure.layers.get(id(module))
        return layer.path if layer else None

    def note_update(self, probe: OptimizerProbe) -> None:
        """Add an optimizer's update that is about to happen, and look at what it starts from."""
        number, optimizer = self._optimizers.index(probe), probe.optimizer
        self.note("step", number)
        held = next((p.parameter for p in probe.parameters if p.parameter.grad is not None), None)
        state = optimizer.state.get(held) if held is not None else None
        known, updates = self._states.get(number, (0, 0))
        # A parameter that gets no gradient in some steps has a count of its own.
        if held is not None and self._first_held.setdefault(number, id(held)) != id(held):
            return
        if held is None or (state is not None and id(state) == known):
            self._states[number] = known, updates + (held is not None)
            return
        # Only a state that was replaced is read, since its count may be on a device.
        count = 0 if not state else int(state.get("step", updates)) if known else updates
        if known and count < updates - 1 and self._lost_states < _MOST_REPORTS:
            self._lost_states += 1
            data = {"optimizer": number, "updates": updates, "state_updates": count}
            self._session.journal.event(self._session.step, "optimizer_reset", **data)
        self._states[number] = id(state) if state else 0, count + 1

    def end_cycle(self) -> None:
        self._settle()
        cycle, self._cycle, step = tuple(self._cycle), [], self._session.steps.number
        if known := self._cycles.get(cycle):
            known[1:] = step, known[2] + 1
        elif cycle and len(self._cycles) < _MOST_CYCLES:
            self._cycles[cycle] = [step, step, 1]
        self._count += 1
        if self._count >= self._next_report:
            self._next_report = max(self._count * 3 // 2, self._count + _FIRST_REPORT)
            self.write()

    def write(self) -> None:
        """Write all cycles so far, which replaces what was written before."""
        cycles = [
            {"events": events, "first_step": first, "last_step": last, "count": count}
            for events, (first, last, count) in self._cycles.items()
        ]
        optimizers = [_describe(probe.optimizer) for probe in self._optimizers]
        data = rounded({"cycles": cycles, "optimizers": optimizers, **self._settings})
        self._session.journal.event(self._session.steps.number, "loop", **data)

    def _number_of(self, optimizer: Any) -> int | None:
        inner = unwrap_optimizer(optimizer)
        return next((n for n, p in enumerate(self._optimizers) if p.optimizer is inner), None)

    def _on_zero_grad(self, owner: Any, *_: Any) -> None:
        whom = self._name_of(owner) if isinstance(owner, nn.Module) else self._number_of(owner)
        if whom is not None:
            self.note("zero_grad", whom)

    def _on_new_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        self._settle()
        self._created = weakref.ref(optimizer), calling_line(sys._getframe(1))

    def _on_load(self, module: nn.Module, *_: Any) -> None:
        if (name := self._name_of(module)) is not None:
            self.note("load", name)

    def _on_unscale(self, scaler: GradScaler, optimizer: Any = None) -> None:
        if scaler.is_enabled() and (number := self._number_of(optimizer)) is not None:
            self.note("unscale", number)

    def _on_new_epoch(self, loader: DataLoader[Any]) -> None:
        if not torch.is_grad_enabled():
            return
        self.note("new_epoch")
        if "loader" not in self._settings:
            # Asking a user's own sampler or data set for its length could run their code.
            data = loader.dataset
            is_known = isinstance(data, TensorDataset | list) and loader.batch_size
            is_whole = is_known and len(data) <= loader.batch_size  # type: ignore[arg-type,operator]
            self._settings["loader"] = {
                "batch_size": loader.batch_size,
                "workers": loader.num_workers,
                "one_batch": bool(is_whole),
            }

    def _on_clip(self, parameters: Any = None, limit: Any = None, *_: Any) -> None:
        # A generator that was used up arrives as an empty list.
        is_empty = isinstance(parameters, list) and not parameters
        ours = self._registry.structure.parameters
        if (
            isinstance(parameters, list)
            and parameters
            and not any(id(p) in ours for p in parameters)
        ):
            return
        self.note("clip_nothing" if is_empty else "clip")
        if isinstance(limit, int | float):
            self._settings["clip_limit"] = float(limit)

    def _on_scheduler(self, scheduler: Any, *_: Any) -> None:
        # Its constructor steps once too.
        if getattr(scheduler, "last_epoch", 0) < 0:
            return
        optimizer = unwrap_optimizer(getattr(scheduler, "optimizer", None))
        if not (isinstance(optimizer, Optimizer) and self._trains_ours(optimizer)):
            return
        self.note("scheduler", self._number_of(optimizer))
        if self._scheduler() is None:
            self._scheduler = weakref.ref(scheduler)
            own = {key: vars(scheduler).get(key) for key in _SCHEDULE_SETTINGS}
            plain = {
                key: value for key, value in own.items() if isinstance(value, int | float | str)
            }
            self._settings["scheduler"] = {"type": type(scheduler).__name__, **plain}


def _describe(optimizer: Optimizer) -> dict[str, Any]:
    """Return the first group's numeric settings, and how many parameters are listed twice."""
    listed = sum(len(group["params"]) for group in optimizer.param_groups)
    first = optimizer.param_groups[0].items() if optimizer.param_groups else ()
    settings = {str(key): value for key, value in first if isinstance(value, int | float)}
    twice = listed - len(parameters_of(optimizer))
    return {"type": type(optimizer).__name__, "listed_twice": twice, **settings}
