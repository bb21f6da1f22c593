"""The data record, which writes counts about the inputs and targets for each window of steps.

Samples are only kept until their window closes, and the hashes that find repeats stay in memory.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from operator import call
from time import perf_counter
from typing import NamedTuple

import numpy as np

from layerscope._record.journal import Journal
from layerscope._record.wiring import relations
from layerscope._record.wiring.samples import Array, Figures, Sample, describe, rounded, row_hashes

_FIRST_WINDOW, _LONGEST_WINDOW = 8, 64
_MOST_TENSORS = 8
_MOST_VALIDATION_BATCHES = 8
_MOST_REMEMBERED = 20_000
# So many steps are always examined. After them, the record keeps to a share of the time.
_ALWAYS_EXAMINED = 320
_TIME_SHARE = 0.004
# From then on, a window that is like the last one written is left out, unless the run has grown
# by this factor since.
_GROWTH = 1.25
_NEIGHBOUR_WINDOWS = 5
_BLOCK_BYTES = 16 << 20

# A sample, or a function that waits for one that is on its way from a device.
Pending = Sample | Callable[[], Sample]


class Target(NamedTuple):
    """What one call of a loss function was given.

    Attributes:
        loss: The function's name, as PyTorch has it.
        kind: What the prediction holds: see `relations.skill`.
        sample: The targets.
        prediction: The predictions at the same places, on some steps.
        ignored: The label that the loss leaves out.
    """

    loss: str
    kind: str
    sample: Pending
    prediction: Pending | None = None
    ignored: float | None = None


@dataclass
class _Batch:
    """The samples of one step, by the name of the input, and by the number of the loss."""

    inputs: dict[str, Pending] = field(default_factory=dict)
    targets: list[Target] = field(default_factory=list)


@dataclass
class _Memory:
    """The hashes of one tensor's examples so far."""

    seen: set[int] = field(default_factory=set)
    previous: bytes = b""

    def repeats(self, samples: list[Sample]) -> Figures:
        """Return how often examples and batches come again, and remember these."""
        distinct, same, again = [], [], []
        for hashes in map(row_hashes, samples):
            own = set(hashes.tolist())
            distinct.append(len(own) / len(hashes))
            again.append(len(own & self.seen) / len(own))
            if self.previous:
                same.append(hashes.tobytes() == self.previous)
            self.previous = hashes.tobytes()
            if len(self.seen) < _MOST_REMEMBERED:
                self.seen |= own
        return {
            "distinct": np.mean(distinct),
            "same_as_previous": np.mean(same or [False]),
            "seen_before": np.mean(again),
            "examples": len(self.seen),
        }

    def overlap(self, samples: list[Sample]) -> float:
        """Return the share of these examples that has been seen."""
        own = set(np.concatenate([row_hashes(sample) for sample in samples]).tolist())
        return len(own & self.seen) / len(own)


class DataRecord:
    """Collects samples of each step's inputs and targets, and writes ``data`` events of counts.

    Args:
        journal: Where the events go.
        once_arrived: Runs a function once the samples so far have come from their device, which
            may be later and on another thread.

    Attributes:
        seconds: The time that examining steps has taken. A caller adds that of its sampling.
    """

    def __init__(
        self, journal: Journal, once_arrived: Callable[[Callable[[], None]], None] = call
    ) -> None:
        self.seconds = 0.0
        self._journal, self._once_arrived = journal, once_arrived
        self._counted = 0
        self._window: dict[int, _Batch] = {}
        self._validation: dict[str, list[Pending]] = defaultdict(list)
        self._memories: dict[str, _Memory] = defaultdict(_Memory)
        # For the hash of each example, that of its first target.
        self._labels: dict[int, int] = {}
        self._block = np.empty(_BLOCK_BYTES, np.uint8)
        self._examined = self._windows = self._used = 0
        self._resume_at = self._began = 0.0
        self._written: tuple[int, object] = 0, None

    @property
    def is_due(self) -> bool:
        """Whether to examine the current step. Tiny steps are examined only in stretches."""
        return perf_counter() >= self._resume_at

    def has_input(self, step: int, name: str) -> bool:
        """Tell whether this input is already known for a step, or there is no room for it."""
        inputs = self._window[step].inputs if step in self._window else {}
        return name in inputs or len(inputs) >= _MOST_TENSORS

    def add_input(self, step: int, name: str, sample: Pending) -> None:
        self._batch(step).inputs[name] = self._kept(sample)

    def add_targets(self, step: int, targets: list[Target]) -> None:
        """Add the targets of a step's first loss. Those of later micro-batches are left out."""
        batch = self._batch(step)
        batch.targets = batch.targets or [
            target._replace(
                sample=self._kept(target.sample),
                prediction=target.prediction and self._kept(target.prediction),
            )
            for target in targets
        ]

    def wants_validation(self, name: str) -> bool:
        """Tell whether the window has room for another validation batch of this input."""
        if name not in self._validation:
            return len(self._validation) < _MOST_TENSORS
        return len(self._validation[name]) < _MOST_VALIDATION_BATCHES

    def add_validation(self, name: str, sample: Pending) -> None:
        self._validation[name].append(self._kept(sample))

    def end_step(self) -> None:
        """Close the window if it is full."""
        if len(self._window) >= min(max(self._examined, _FIRST_WINDOW), _LONGEST_WINDOW):
            self.close_window()

    def close_window(self, step: int = 0) -> None:
        """Write the counts of the batches so far. ``step`` dates a window with only validation."""
        window, self._window, self._used = self._window, {}, 0
        validation, self._validation = self._validation, defaultdict(list)
        if not (window or validation):
            return
        self._examined, self._windows = self._examined + len(window), self._windows + 1
        self._once_arrived(partial(self._count_window, window, validation, step))
        if self._counted < self._windows:
            self._block = np.empty(_BLOCK_BYTES, np.uint8)  # The old one is still to be read.

    def _count_window(
        self, window: dict[int, _Batch], validation: dict[str, list[Pending]], step: int
    ) -> None:
        began = perf_counter()
        with np.errstate(all="ignore"):
            figures = self._count(window)
            figures["validation"] = {
                name: self._count_validation(name, [_arrived(sample) for sample in samples])
                for name, samples in validation.items()
            }
        self._counted += 1
        self._write(min(window, default=step), max(window, default=step), rounded(figures))
        self.seconds += perf_counter() - began
        if self._examined >= _ALWAYS_EXAMINED:
            self._resume_at = self._began + self.seconds / _TIME_SHARE
        self.seconds = 0.0

    def _kept(self, sample: Pending) -> Pending:
        """Return a sample moved into the window's one block of memory, if that has room.

        Left where they were made, samples would keep the allocator from reusing the large freed
        blocks around them.
        """
        if not isinstance(sample, Sample) or self._used + sample.values.nbytes > _BLOCK_BYTES:
            return sample
        kept: Array = np.ndarray(sample.values.shape, sample.values.dtype, self._block, self._used)
        kept[...] = sample.values
        self._used += -(-kept.nbytes // 8) * 8
        return sample._replace(values=kept)

    def _batch(self, step: int) -> _Batch:
        if not self._window:
            self._began = perf_counter()
        return self._window.get(step) or self._window.setdefault(step, _Batch())

    def _count(self, batches: dict[int, _Batch]) -> Figures:
        given: dict[str, dict[int, Sample]] = defaultdict(dict)
        wanted: dict[tuple[int, str], dict[int, Target]] = defaultdict(dict)
        for place, batch in batches.items():
            for name, sample in batch.inputs.items():
                given[name][place] = _arrived(sample)
            for number, target in enumerate(batch.targets):
                wanted[number, target.loss][place] = target
        inputs = {
            name: describe(own := list(samples.values())) | self._memories[name].repeats(own)
            for name, samples in given.items()
        }
        targets = [self._count_target(key[0], calls, given) for key, calls in wanted.items()]
        return {"inputs": inputs, "targets": targets}

    def _count_target(
        self, number: int, calls: dict[int, Target], given: dict[str, dict[int, Sample]]
    ) -> Figures:
        samples = {place: _arrived(call.sample) for place, call in calls.items()}
        loss, kind, _, _, ignored = next(iter(calls.values()))
        figures = describe(own := list(samples.values()), ignored)
        figures |= self._memories[f"target {number}"].repeats(own)
        figures |= {"function": loss, "kind": kind, "inputs": {}}
        if empty := [step for step, each in samples.items() if (each.values == ignored).all()]:
            figures["empty_steps"] = empty
        scored: list[tuple[Array, Sample]] = [
            (_arrived(call.prediction).values, samples[place])
            for place, call in calls.items()
            if call.prediction is not None
        ]
        if scored:
            figures |= relations.skill(kind, scored, figures)
        for rank, (name, inputs) in enumerate(given.items()):
            pairs = [
                (inputs[place], sample) for place, sample in samples.items() if place in inputs
            ]
            if not pairs:
                continue
            related: Figures = figures["inputs"].setdefault(name, {})
            if pairs[0][0].values.dtype.kind in "iu":
                related |= relations.shift(pairs, ignored) if kind == "classes" else {}
            elif self._counted < _NEIGHBOUR_WINDOWS:
                related |= relations.dependence(pairs, kind == "classes")
                related |= relations.series_shift(pairs) if kind == "values" else {}
            if number == rank == 0 and "classes" in figures:
                related |= self._relabelled(pairs)
        return figures

    def _relabelled(self, pairs: list[relations.Pair]) -> Figures:
        """Return how many examples came again, and the share of them with another target."""
        again = changed = 0
        for given, wanted in pairs:
            if given.shape[0] != wanted.shape[0] or len(given.values) != len(wanted.values):
                continue
            hashes = zip(row_hashes(given).tolist(), row_hashes(wanted).tolist(), strict=True)
            for example, label in hashes:
                if (known := self._labels.get(example)) is not None:
                    again, changed = again + 1, changed + (known != label)
                elif len(self._labels) < _MOST_REMEMBERED:
                    self._labels[example] = label
        return {"repeats": again, "relabelled": changed / again} if again else {}

    def _count_validation(self, name: str, samples: list[Sample]) -> Figures:
        memory = self._memories.get(name)
        return describe(samples) | ({"in_training": memory.overlap(samples)} if memory else {})

    def _write(self, first: int, last: int, figures: Figures) -> None:
        tensors = [*figures["inputs"].values(), *figures["targets"]]
        outline = [_outline(tensor) for tensor in tensors]
        examined, earlier = self._written
        is_due = self._examined <= _ALWAYS_EXAMINED or self._examined >= _GROWTH * examined
        if is_due or outline != earlier:
            self._written = self._examined, outline
            self._journal.event(first, "data", last_step=last, **figures)


def _arrived(sample: Pending) -> Sample:
    return sample if isinstance(sample, Sample) else sample()


def _outline(tensor: Figures) -> object:
    """Return a coarse view of a tensor's figures, which changes only if its data clearly does."""
    shares = [round(2 * (tensor.get(key) or 0)) for key in ("blank", "ignored", "distinct")]
    size = np.frexp(tensor.get("std") or 0)[1] // 3
    return (
        shares,
        size,
        "nans" in tensor,
        tensor.get("empty_steps"),
        tensor["same_as_previous"] > 0.5,
    )
