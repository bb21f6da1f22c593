"""Gathers a run's hyperparameters from all sources, settles their clashes, and writes them."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from typing import Any, Literal, NamedTuple

from layerscope._record.boundary import ErrorBoundary
from layerscope._record.hparams import arguments, git, models
from layerscope._record.hparams.values import Choice, shareable
from layerscope._store.hparams import Hparams
from layerscope._store.writer import RunWriter

_MOST_OF_A_SOURCE = 300
_MOST_OPTIMIZERS = _MOST_GROUPS = 8
# The optimizer has the last word on these, since they say what the training really used.
_HEADLINE = ("lr", "optimizer")


class OptimizerSettings(NamedTuple):
    """An optimizer's name, if it has one, and each group's settings, with the base rate as lr."""

    name: str | None
    groups: list[dict[str, Any]]


class HparamGatherer:
    """The hyperparameters of one recording. It writes them whenever it learns of a change.

    Attributes:
        next_look: The step after which `look_again` is due. Looks get ever rarer.
    """

    def __init__(
        self, given: Hparams | Literal[False] | None, writer: RunWriter, boundary: ErrorBoundary
    ) -> None:
        self._given, self._writer = given or {}, writer
        self._is_on = given is not False and writer.is_leader
        self._guard = partial(boundary.guard, "hyperparameters")
        self._sources: dict[str, list[Hparams]] = {}
        self._optimizers: Hparams = {}
        self._written: str | None = None
        self.next_look = writer.start_step if self._is_on else math.inf

    def gather(
        self,
        framework: str,
        roots: Sequence[object],
        optimizers: Callable[[], Sequence[OptimizerSettings]],
    ) -> None:
        """Read every source as the recording starts. One that fails costs only its own values."""
        sources: dict[str, Callable[[], Iterable[Any]]] = {
            "args": arguments.script_settings,
            "lightning": partial(models.lightning_settings, roots),
            "random": partial(models.seeds, framework),
            "git": git.git_state,
            "config": partial(models.model_configs, roots),
        }
        if self._is_on:
            for label, source in sources.items():
                self._guard(self._read)(label, source)
            self._guard(self._read_optimizers)(optimizers)
            self._guard(self._write)()

    def look_again(self, step: int, optimizers: Callable[[], Sequence[OptimizerSettings]]) -> None:
        """Read the optimizers, since they and their schedules may be made after the start."""
        self.next_look = 2 * step - self._writer.start_step + 1
        self._guard(self._read_optimizers)(optimizers)
        self._guard(self._write)()

    def _read(self, label: str, source: Callable[[], Iterable[Any]]) -> None:
        found = self._sources[label] = []
        room = _MOST_OF_A_SOURCE
        for settings in source():
            found.append(dict(islice(shareable(settings).items(), room)))
            room -= len(found[-1])

    def _read_optimizers(self, optimizers: Callable[[], Sequence[OptimizerSettings]]) -> None:
        found: Hparams = {}
        for number, (name, groups) in enumerate(optimizers()[:_MOST_OPTIMIZERS], 1):
            label = f"optimizer{number}" if number > 1 else "optimizer"
            prefix = f"{label}." if number > 1 else ""
            first, *others = map(shareable, groups[:_MOST_GROUPS] or [{}])
            found |= shareable({label: Choice(name) if name else None})
            found |= {prefix + key: value for key, value in first.items()}
            for index, group in enumerate(others, 2):
                own = {key: value for key, value in group.items() if first.get(key) != value}
                found |= {f"{prefix}group{index}.{key}": value for key, value in own.items()}
        self._optimizers = dict(islice(found.items(), _MOST_OF_A_SOURCE)) or self._optimizers

    def _write(self) -> None:
        optimizer = self._optimizers
        found = {name: optimizer[name] for name in _HEADLINE if name in optimizer}
        ranked = {"args": [], "lightning": [], "optimizer": [optimizer]} | self._sources
        for label, parts in ranked.items():
            for name, value in (pair for part in parts for pair in part.items()):
                # A NaN is unequal to itself.
                if found.setdefault(name, value) != value and value == value:
                    found.setdefault(f"{label}.{name}", value)
        if "lr" not in found and "learning_rate" in found:
            found = {"lr": found["learning_rate"]} | found
        if repr(found) != self._written:
            self._written = repr(found)
            self._writer.set_hparams(self._given, found)
