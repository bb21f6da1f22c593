"""`RunHistory`, the view of a run that the diagnosis rules work on."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from layerscope._diagnose.finding import CannotCheckError
from layerscope._diagnose.grid import COLUMNS, Floats, GridBuilder, StatsGrid, Steps
from layerscope._diagnose.light_steps import total_norms
from layerscope._diagnose.phrases import Phrase, term
from layerscope._diagnose.structure import RecordedModel
from layerscope._diagnose.wiring import Wiring
from layerscope._stats.signals import STRIDE
from layerscope._store.incidents import spike_steps
from layerscope._store.reader import RunReader
from layerscope._store.tables.catalog import read_catalog, role_of
from layerscope._store.tables.signals import SignalSeries, read_signals
from layerscope._util.arrow import to_numpy
from layerscope._util.loss_names import is_validation, loss_name, validation_loss_name

_MOST_STEPS = 2000
_MOST_SIGNAL_STEPS = 256
MOST_CELLS = 1_500_000
_KEPT_AT_EACH_END = 32
# Of a sampled run, the steps around this many changes and jumps are read whole.
_MOST_EVENTS = 8
_AROUND_EVENT = np.arange(-2, 10)
_JUMP = 3.0
_KINDS = ("weight", "grad", "update", "input", "activation", "activation_grad")
# Past the first of these that is not finite, every figure is a consequence.
_LASTING_KINDS = ("weight", "update")


class ScalarCurve(NamedTuple):
    """A scalar, such as the loss or the learning rate, at ascending steps."""

    steps: Steps
    values: Floats

    def between(self, first: float, stop: float) -> Floats:
        return self.values[np.searchsorted(self.steps, first) : np.searchsorted(self.steps, stop)]

    def at(self, steps: Steps) -> Floats:
        """Return the latest value at each step, or the first value before there was one."""
        return self.values[np.maximum(np.searchsorted(self.steps, steps, "right") - 1, 0)]


# By kind: when in a step it is observed, and whether that goes from the first stage to the last.
_PHASES = {
    "input": (1, 1),
    "activation": (1, 1),
    "activation_grad": (2, -1),
    "input_grad": (2, -1),
    "grad": (3, 1),
    "update": (4, 1),
}


class RunHistory:
    """A run's statistics, curves and model structure, read once and bounded in size.

    A long run is sampled. So that a brief fault is not missed, the sample has the steps at which a
    mode changed or the tensors' sizes jumped, and `look_closer` adds steps around the onsets that
    the rules find.

    Attributes:
        steps: The columns of every grid. They were recorded, the optimizer did not skip them, and
            the weights were still finite.
        model: The layers and parameters.
        wiring: The records of the loss, the data and the loop, and the probes' results.
        status, error: How the last attempt ended, as in ``Run.meta``.
        logged: The curves that the user logged, by name.
        loss_name: Which of them is the loss, if any.
        logged_loss, validation_loss: The whole curves of those two, if they were logged.
        facts: The curves that the recorder measured, such as "lr", by name.
        end: The first step with a non-finite weight or update, or infinity.
    """

    def __init__(self, reader: RunReader, most_cells: int = MOST_CELLS) -> None:
        self.reader = reader
        self.meta: dict[str, Any] = reader.manifest["meta"]
        ending = reader.attempts.describe()[-1]
        self.status, self.error = ending["status"], ending["error"]
        self.catalog = read_catalog(reader)
        self.model, self.wiring = (
            RecordedModel(self.catalog),
            Wiring(self.catalog, self.meta.get("framework")),
        )
        self.logged, self.facts = (_read_curves(reader, name) for name in ("user", "recorder"))
        self.loss_name = loss_name(self.logged)
        self.logged_loss, self.validation_loss = (
            self.logged[name] if name else None
            for name in (self.loss_name, validation_loss_name(self.logged))
        )
        self.recorded_steps, rows, self.non_finite_steps, jumps = _scan(reader)
        skipped = self.facts.get("skipped")
        self.skipped_steps = skipped.steps[skipped.values > 0] if skipped else np.zeros(0, np.int64)
        spoiled = [self.non_finite_steps[kind][:1] for kind in _LASTING_KINDS]
        self.end = float(np.concatenate(spoiled).astype(float).min(initial=np.inf))

        usable = np.setdiff1d(
            self.recorded_steps[self.recorded_steps < self.end], self.skipped_steps
        )
        for part in reader.thinned():
            inside = (usable >= part["first_step"]) & (usable <= part["last_step"])
            usable = usable[~inside | (usable % part["every"] == 0)]
        self.usable_steps = usable
        affordable = most_cells * len(self.recorded_steps) // max(rows, 1)
        self.steps = spread(usable, min(_MOST_STEPS, max(affordable, 3 * _KEPT_AT_EACH_END)))
        changes = {step for modes in self.catalog.training.values() for step, _ in modes}
        events = np.searchsorted(usable, [*sorted(changes)[:_MOST_EVENTS], *jumps])
        around = (events[:, None] + _AROUND_EVENT).ravel()
        self.steps = np.union1d(self.steps, usable[around[(around >= 0) & (around < len(usable))]])
        self._cells = GridBuilder()
        self._signals: dict[tuple[str, range | None], dict[str, SignalSeries]] = {}
        self._grids: dict[str, StatsGrid] = {}
        self._read(self.steps)

    def look_closer(self, onsets: Iterable[int]) -> bool:
        """Read the steps that sampling skipped just before each onset. Tell if there were any."""
        wanted = [np.zeros(0, np.int64)]
        for onset in onsets:
            earlier = self.steps[self.steps < onset][-1:]
            between = self.usable_steps[
                (self.usable_steps > earlier.max(initial=-1)) & (self.usable_steps < onset)
            ]
            wanted.append(spread(between, 4 * _KEPT_AT_EACH_END))
        added = np.setdiff1d(np.concatenate(wanted), self.steps)
        self._read(added)
        self.steps, self._grids = np.union1d(self.steps, added), {}
        return len(added) > 0

    def grid(self, kind: str) -> StatsGrid:
        """Return the statistics of one kind of tensor. The grid is empty if none was recorded."""
        if kind not in self._grids:
            names = [name for role, name in self.catalog.tensors if role == role_of(kind)]
            if role_of(kind) == "weight":
                names.sort(key=lambda name: self.model.place(self.model.layer_of(name)))
            order = {name: place for place, name in enumerate(names)}
            self._grids[kind] = self._cells.grid(kind, self.steps, order)
        return self._grids[kind]

    def need(self, kind: str, steps: int = 1) -> StatsGrid:
        """Return `grid`, or raise `CannotCheckError` if it is empty or has too few steps."""
        grid = self.grid(kind)
        if not len(grid):
            raise CannotCheckError(f"no {kind} statistics were recorded")
        if len(self.steps) < steps:
            raise CannotCheckError("too few steps were recorded")
        return grid

    def enough(self, steps: int) -> int:
        """Return how many of the latest recorded steps show a condition to last for ``steps``.

        Where they lie far apart, half as many will do, since they span far more of the run.
        """
        spanning = int((self.steps > self.steps.max(initial=0) - 2 * steps).sum())
        is_spaced = (np.diff(self.steps[-steps:]) > 1).any()
        return min(max(spanning, steps // 2), steps) if is_spaced else steps

    def signal(self, name: str, steps: range | None = None) -> dict[str, SignalSeries]:
        """Return a signal by layer: at every one of some steps, or else at a sample of all."""
        if (name, steps) not in self._signals:
            sample = spread(self.steps, _MOST_SIGNAL_STEPS)
            wanted = [*sample, *(sample - sample % STRIDE)] if steps is None else steps
            self._signals[name, steps] = read_signals(self.reader, name, steps=wanted)
        return self._signals[name, steps]

    @cached_property
    def loss(self) -> ScalarCurve:
        """The finite losses, which may be none. Those of skipped spikes are left out.

        So are the steps in which it mixes the losses of several optimizers.
        """
        steps, values = self.logged_loss or ScalarCurve(np.zeros(0, np.int64), np.zeros(0))
        kept = np.isfinite(values) & (steps <= self.end) & ~np.isin(steps, list(self.catalog.skips))
        kept &= ~np.isin(steps, self._mixed_steps)
        return ScalarCurve(steps[kept], values[kept])

    @cached_property
    def _mixed_steps(self) -> Steps:
        """The steps of those optimizers that train side by side, each on a loss of its own."""
        states = self.catalog.parameter_states.values()
        last = max((state.get("optimizer") or 0 for each in states for _, state in each), default=0)
        own = [curve.steps for n in range(last + 1) if (curve := self.logged.get(f"loss/{n}"))]
        mixed = [a for a, b in permutations(own, 2) if a[0] <= b[-1] and b[0] <= a[-1]]
        return np.concatenate([np.zeros(0, np.int64), *mixed])

    @cached_property
    def gradient_norm(self) -> ScalarCurve:
        """The whole gradient's norm at every step, for as long as a budget left steps out."""
        return ScalarCurve(*total_norms(self.reader))

    @cached_property
    def kept_spikes(self) -> set[int]:
        """The steps of the spikes that were kept as incidents."""
        return spike_steps(self.reader)

    @property
    def logs_validation(self) -> bool:
        """Whether the user logs a value that is named like a validation's, such as ``val_loss``."""
        return any(map(is_validation, self.logged))

    @property
    def layer_filters(self) -> list[str]:
        """The names of the options that left layers out of the recording."""
        options = self.meta.get("options", {})
        return [name for name in ("include", "exclude", "include_types") if options.get(name)]

    def need_loss(self, steps: int) -> ScalarCurve:
        """Return `loss`, or raise `CannotCheckError` if it has fewer than ``steps`` values."""
        if self.logged_loss is None:
            raise CannotCheckError("no loss was logged; call rec.log(loss=...)")
        if len(self.loss.steps) < steps and len(self._mixed_steps):
            raise CannotCheckError(
                "each optimizer has a loss of its own, and their sum says little"
            )
        if len(self.loss.steps) < steps:
            raise CannotCheckError("too few steps were recorded")
        return self.loss

    def phrase(self, *sentences: str | Phrase) -> str:
        """Join sentences of advice, with each `Phrase` in the terms of the run's framework."""
        framework = self.meta.get("framework")
        texts = (s if isinstance(s, str) else s.in_terms_of(framework) for s in sentences)
        return " ".join(filter(None, texts))

    def term(self, name: str) -> str:
        """Return the run's framework's name for one of PyTorch's operations or arguments."""
        return term(name, self.meta.get("framework"))

    def rows_at(self, step: int) -> list[dict[str, Any]]:
        """Return all of a step's rows, in the order observed."""
        columns = [*COLUMNS, "order", "nans", "infs", "min", "max"]
        rows: list[dict[str, Any]] = self.reader.read(columns=columns, steps=step).to_pylist()
        rows.sort(key=lambda row: row["order"])
        if self.catalog.stages:
            # Each rank numbers its own rows, so they are put in the order of one model.
            rows.sort(key=self._place_in_pipeline)
            rows = [row | {"order": order} for order, row in enumerate(rows)]
        return rows

    def _place_in_pipeline(self, row: dict[str, Any]) -> tuple[int, int]:
        phase, direction = _PHASES.get(row["kind"], (0, 1))
        return phase, direction * self.catalog.stage_of(row["layer"])

    def _read(self, steps: Steps) -> None:
        if len(steps):
            columns = [*COLUMNS, *(["parts", "missing_parts"] if self.reader.merges_ranks else [])]
            for batch in self.reader.batches(columns=columns, kinds=_KINDS, steps=steps.tolist()):
                self._cells.add(batch)


def spread(steps: Steps, most: int) -> Steps:
    """Return at most ``most`` steps: all those at both ends, and evenly spaced ones between."""
    if len(steps) <= most:
        return steps
    ends = _KEPT_AT_EACH_END
    middle = np.linspace(ends, len(steps) - ends - 1, most - 2 * ends).astype(np.int64)
    return np.unique(np.concatenate([steps[:ends], steps[middle], steps[-ends:]]))


def _scan(reader: RunReader) -> tuple[Steps, int, dict[str, Steps], Steps]:
    """Return the steps with statistics, the number of rows, each kind's non-finite steps, and the
    steps at which the tensors' sizes jump most.
    """
    nothing = np.zeros(0, np.int64)
    sizes, rows = [ScalarCurve(nothing, np.zeros(0))], 0
    spoiled: dict[str, Steps] = defaultdict(lambda: nothing)
    for batch in reader.batches(columns=["step", "kind", "nans", "infs", "abs_mean"]):
        steps = to_numpy(batch["step"])
        rows += len(steps)
        sizes.append(_totals([_changes(steps, batch)]))
        if len(sizes) > 64:
            sizes = [_totals(sizes)]
        bad = (to_numpy(batch["nans"]) | to_numpy(batch["infs"])) > 0
        for kind, members in _groups(batch["kind"]) if bad.any() else ():
            spoiled[kind] = np.union1d(spoiled[kind], steps[bad & members])
    steps, totals = _totals(sizes)
    largest = np.argsort(-totals)[:_MOST_EVENTS]
    usual = np.quantile(totals, 0.9) if len(totals) else 0
    return steps, rows, spoiled, steps[largest[totals[largest] > _JUMP * usual]]


def _changes(steps: Steps, batch: pa.RecordBatch) -> ScalarCurve:
    """Score each row by how unusual its tensor's change of size is, on a log scale."""
    changes = np.diff(np.log(to_numpy(batch["abs_mean"])), prepend=np.nan) ** 2
    gaps = np.diff(steps, prepend=steps[:1])
    changes = np.where((gaps > 0) & np.isfinite(changes), changes, 0)
    # Rows are sorted by tensor and then by step, so the steps go back where another one begins.
    tensor = np.cumsum(gaps < 0)
    usual = np.bincount(tensor, changes) / np.bincount(tensor)
    return ScalarCurve(steps, (changes / (usual[tensor] + 0.01)) ** 2)


def _totals(curves: list[ScalarCurve]) -> ScalarCurve:
    """Return the sum of the curves' values at each step."""
    steps, values = (np.concatenate(column) for column in zip(*curves, strict=True))
    distinct, place = np.unique(steps, return_inverse=True)
    return ScalarCurve(distinct, np.bincount(place, values).astype(np.float64))


def _groups(labels: pa.DictionaryArray) -> list[tuple[str, Any]]:
    indices = to_numpy(labels.indices)
    return [(labels.dictionary[int(i)].as_py(), indices == i) for i in np.unique(indices)]


def _read_curves(reader: RunReader, source: str) -> dict[str, ScalarCurve]:
    """Return the scalars that "user" or "recorder" logged, by name.

    Values that share a step, as those of micro-batches do, are averaged.
    """
    parts: dict[str, list[tuple[Steps, Floats]]] = defaultdict(list)
    for batch in reader.batches("scalars", columns=["step", "name", "value"], kinds=[source]):
        steps, values = to_numpy(batch["step"]), to_numpy(batch["value"])
        for name, members in _groups(batch["name"]):
            parts[name].append((steps[members], values[members]))
    curves = {}
    for name, found in parts.items():
        steps, values = (np.concatenate(column) for column in zip(*found, strict=True))
        distinct, place = np.unique(steps, return_inverse=True)
        curves[name] = ScalarCurve(distinct, np.bincount(place, values) / np.bincount(place))
    return curves
