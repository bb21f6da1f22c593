"""Compares two runs' snapshots element by element, wherever their hashes differ."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from layerscope._compare.result import ArrayPair
from layerscope._compare.runs import rules
from layerscope._compare.runs.rows import Column, ComparedRun, Label
from layerscope._compare.runs.statistics import only_in
from layerscope._compare.tensors.metrics import ErrorMetrics, measure
from layerscope._compare.tensors.tolerance import Tolerance, describe_element, judge
from layerscope._errors import NotRecordedError
from layerscope._stats.dtypes import numpy_dtype
from layerscope._store.snapshots import index
from layerscope._store.snapshots.assembly import WholeTensor
from layerscope._store.snapshots.reader import SnapshotReader


class SnapshotVerdict(NamedTuple):
    """The result for one stored tensor at one step and call."""

    label: Label
    step: int
    call: int
    status: str
    passed: bool
    reason: str
    rel_l2: float = 0.0


class ComparedSnapshots:
    """One run's snapshots, under the names that both runs share."""

    def __init__(self, side: ComparedRun, reader: SnapshotReader) -> None:
        self.side, self._reader = side, reader
        self._rows, self.incomplete = reader.whole_and_incomplete()
        # A kind that a rank has yet to finish would look like a model with fewer tensors.
        self._unfinished = {(item.step, item.kind) for item in self.incomplete if item.missing}
        self._steps = self._rows["step"].to_numpy()
        self.steps: set[int] = set(np.unique(self._steps).tolist())
        self.names: list[str] = self._rows["name"].unique().to_pylist()

    def at(self, step: int) -> dict[tuple[Label, int], index.IndexEntry]:
        """Return the index entries of a step's tensors, by label and call."""
        entries = index.entries_of(self._rows.take(np.flatnonzero(self._steps == step)))
        entries = [entry for entry in entries if (step, entry.kind) not in self._unfinished]
        labelled = ((self.side.label(entry.kind, entry.name), entry) for entry in entries)
        return {(label, entry.call): entry for label, entry in labelled if label}

    def read(self, step: int, entry: index.IndexEntry) -> Column:
        """Return the values of one stored tensor."""
        calls: list[WholeTensor] = self._reader.find(entry.kind, entry.name, step)
        if (found := next((item for item in calls if item.call == entry.call), None)) is None:
            raise NotRecordedError(f"The snapshot of step {step} has just been dropped. Try again.")
        return self._reader.read(found, [range(length) for length in found.stored.shape])


def array_pair(
    sides: list[ComparedSnapshots], label: Label, step: int, call: int
) -> ArrayPair | None:
    """Return both runs' values of a tensor for a picture, if both stored it in one shape."""
    target, reference = (side.at(step).get((label, call)) for side in sides)
    if target is None or reference is None or target.stored.shape != reference.stored.shape:
        return None
    return sides[0].read(step, target), sides[1].read(step, reference)


def compare_step(
    sides: list[ComparedSnapshots],
    step: int,
    tolerance: Tolerance,
    rounding: rules.RoundingAllowance,
) -> Iterator[SnapshotVerdict]:
    """Yield a verdict on each tensor in the two snapshots of one step.

    Only kinds that both hold are compared, since a run's last snapshot has no gradients.
    """
    target, reference = (side.at(step) for side in sides)
    kinds = {entry.kind for entry in target.values()} & {entry.kind for entry in reference.values()}
    measured: dict[tuple[Label, int], ErrorMetrics] = {}
    for key, entry in (target | reference).items():
        label, call = key
        if entry.kind not in kinds:
            continue
        if key not in target or key not in reference:
            status, reason = only_in(sides[key in reference].side)
            yield SnapshotVerdict(label, step, call, status, False, reason)
            continue
        one, other = target[key].stored, reference[key].stored
        rounding.notice(one.dtype, other.dtype, step)
        if one.shape != other.shape:
            yield SnapshotVerdict(
                label, step, call, "misshapen", False, f"shape {one.shape}, not {other.shape}"
            )
        elif one.hash == other.hash:
            yield SnapshotVerdict(label, step, call, "identical", True, "")
        else:
            pair = sides[0].read(step, target[key]), sides[1].read(step, reference[key])
            measured[key] = measure(*pair, rtol=tolerance.rtol, worst=1)

    floors = _floors(
        {key: m for key, m in measured.items() if "float" in reference[key].stored.dtype}
    )
    for key, metrics in measured.items():
        label, call = key
        dtypes = [numpy_dtype(side[key].stored.dtype) for side in (target, reference)]
        if tolerance or not metrics.different or metrics.non_finite_mismatches:
            passed, reason = judge(metrics, dtypes[0], dtypes[1], tolerance)
        else:
            # Elements part ways far sooner than their statistics do.
            limit = math.sqrt(rounding.limit(np.array(step), label[0].endswith("grad")))
            size = max(metrics.reference_rms, floors[label[0]])
            passed = step >= rounding.since and metrics.rms_error <= limit * size
            reason = f"differs in {metrics.different:,} of {metrics.count:,} elements"
            reason += "".join(f": {describe_element(element)}" for element in metrics.worst)
        status = "identical" if not metrics.different else "close" if passed else "different"
        yield SnapshotVerdict(label, step, call, status, passed, reason, metrics.rel_l2)


def _floors(measured: dict[tuple[Label, int], ErrorMetrics]) -> dict[str, float]:
    """Return for each kind the least size that a tensor's error is judged against."""
    groups = defaultdict(list)
    for ((kind, _), _), metrics in measured.items():
        groups[kind].append(metrics)
    floors = defaultdict(float)
    for kind, group in groups.items():
        norm = math.hypot(*(item.reference_rms * math.sqrt(item.count) for item in group))
        share = rules.floor_share(kind)
        count = sum(item.count for item in group) or 1
        floors[kind] = share if math.isinf(share) else share * norm / math.sqrt(count)
    return floors
