"""Judges quantised layers against the noise of their formats.

A layer has to meet three conditions, so that the format's noise cannot hide a fault:

1. Its decoded weights are the reference's, rounded to the format's steps.
2. It computes what the reference does with those weights, up to the rounding of its activations.
3. The format has not ruined it, as one outlier does to all that shares its scale.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from layerscope._compare.models import judge, noise
from layerscope._compare.models.alignment import Alignment
from layerscope._compare.models.formats import Grid, QuantisedWeight
from layerscope._compare.models.judge import Evidence, RowVerdict
from layerscope._compare.models.noise import Precision
from layerscope._compare.models.pairing import float_twin
from layerscope._compare.models.passes import Alter, Edge, PassKey, Values
from layerscope._compare.models.runner import is_float
from layerscope._files.source import Array
from layerscope._util.text import counted, layer_name

# In steps of the format. Rounding to the nearest stays within a half, and methods such as GPTQ
# move weights somewhat further.
_MOST_STEPS, _MOST_MEAN_STEPS, _MOST_OFFSET = 1.5, 0.75, 0.2
# A scale may itself be rounded to bfloat16.
_SCALE_ROUNDING = 0.006
_DEVIATIONS = 6
_MOST_INDEPENDENT = 256
_MOST_CLIPPED = 0.05
_NOISY_RUNS = 3


class _Coded(NamedTuple):
    """A quantised weight of the target's, and the name and order of axes of its float twin."""

    weight: QuantisedWeight
    twin: str
    axes: tuple[int, ...]


class Quantisation:
    """The quantised layers and tensors of a target. It is false if there are none.

    ``values`` are the reference's at each link, and ``precision`` is that of the float layers.

    Attributes:
        formats: The format of each quantised layer, by its path.
    """

    def __init__(self, alignment: Alignment, values: Values, precision: Precision) -> None:
        self._alignment, self._values, self._precision = alignment, values, precision
        self._reference, record = alignment.reference.trial, alignment.target.record
        target, reference = alignment.target.trial.runner, self._reference.runner
        self._coded: dict[str, list[_Coded]] = {}
        self._unjudged: dict[str, str] = {}
        self.formats: dict[str, str] = {}
        ran = {key.layer for key in record.edges}
        for weight in target.quantised:
            twin = float_twin(weight, target, reference, alignment.pairs)
            path = weight.layer
            # If a layer never runs, a parent uses its weights.
            while path and path not in ran:
                path = path[: max(path.rfind("."), path.rfind("/"), 0)]
            self.formats[path] = weight.format.name
            if weight.decode is None:
                self._unjudged[path] = "its quantised weight cannot be decoded"
            elif twin is None:
                self._unjudged[path] = "it is quantised, but the reference has no such float weight"
            else:
                self._coded.setdefault(path, []).append(_Coded(weight, *twin))
        theirs = {weight.layer for weight in reference.quantised}
        for path, other in alignment.pairs.layers.items():
            if other in theirs and path not in self.formats:
                self._unjudged[path] = "only the reference is quantised here, so swap the models"
        self._grids: dict[PassKey, Grid] = {
            link.key: grid
            for key, link in alignment.links.items()
            if (grid := record.edges[key.edge].grids.get(key.leaf))
            if alignment.reference.record.dtype(link.key) != record.dtype(key)
        }
        # One run serves many layers, but a tied weight can take only one's values at a time.
        self._rounds: dict[str, int] = {}
        taken: list[set[str]] = [set() for _ in self._coded]
        for path, coded in self._coded.items():
            twins = {one.twin for one in coded}
            self._rounds[path] = at = next(n for n, used in enumerate(taken) if not used & twins)
            taken[at] |= twins
        self._runs, self._fault = cache(self._run_round), cache(self._weight_fault)

    def __bool__(self) -> bool:
        return bool(self._coded or self._grids)

    def covers(self, path: str) -> bool:
        """Tell whether the tensors that a layer makes are judged here."""
        return path in self._coded or bool(self._grids)

    def hint(self, path: str) -> str:
        """Return a clause on why a layer that failed got no allowance for its format, if so."""
        return f"; {self._unjudged[path]}" if path in self._unjudged else ""

    def notes(self, blamed: set[str]) -> list[str]:
        """Say which formats were allowed for, and tell of wrong weights that no row shows."""
        names = [self.formats[path] for path in self._coded]
        parts = [
            f"{counted(names.count(name), 'layer')} in {name}" for name in dict.fromkeys(names)
        ]
        parts += [f"{counted(len(self._grids), 'tensor')} in 8 bits"] * bool(self._grids)
        notes = [f"the target is quantised, with {' and '.join(parts)}"] if parts else []
        return notes + [
            f"{layer_name(path)} differs, though no row fails for it: {fault}"
            for path in self._coded
            if path not in blamed and (fault := self._fault(path))
        ]

    def judge(
        self, key: PassKey, path: str, plain: Evidence, sample: Callable[[Values], Array]
    ) -> RowVerdict | None:
        """Judge a tensor that the layer at ``path`` made, whose key in the reference is ``key``.

        ``sample`` picks it from a run. Return None if the layer only handed on rounded values.
        """
        ours, theirs, grid = plain.target, plain.reference, self._grids.get(key)
        coded = self._coded.get(path, [])
        name = self.formats[path] if coded else "8-bit" if grid else self._precision.name
        error = relative_error(ours, theirs)
        if coded and (fault := self._fault(path)):
            return RowVerdict(False, f"adds an error of {error:.1%}: {fault}", math.inf)
        at = self._rounds.get(path)
        exact, *noisy = map(sample, self._runs(at))
        if not coded and np.array_equal(ours, exact):
            return None
        centre = exact
        if grid:
            centre, generator = grid.snapped(exact), np.random.default_rng(0)
            shifts = (grid.step * generator.uniform(-0.5, 0.5, exact.shape) for _ in noisy)
            noisy = [centre + (run - exact) + next(shifts) for run in noisy]
        evidence = plain._replace(reference=centre, noisy=noisy, stepwise=lambda: noisy[0])
        verdict = judge.judge(evidence, self._precision_in(at)._replace(name=name))
        if not verdict.passed:
            fused = "ReLU" in self._alignment.target.trial.runner.layers[path].type and coded
            advice = "; it is fused, so fuse the reference's modules too" if fused else ""
            return verdict._replace(reason=verdict.reason + advice)
        if not (coded or grid):
            return verdict
        if coded and (gain := _clear_gain(evidence)):
            reason = f"its result is {1 + gain:.3g} times the reference's, so a scale is wrong"
            return RowVerdict(False, reason, verdict.excess)
        if grid and (lost := relative_error(grid.clipped(exact), exact)) > _MOST_CLIPPED:
            cause = f"its quantised range clips {lost:.0%} of the result, so calibrate it again"
            return RowVerdict(False, cause, verdict.excess)
        bits = min([8, *(one.weight.format.bits for one in coded)])
        if (typical := _typical_error(ours, theirs)) > _most_error(bits) * _leeway(theirs):
            cause = "an outlier or a poor calibration has made its steps too coarse"
            reason = f"{name} quantisation adds an error of {typical:.0%}: {cause}"
            return RowVerdict(False, reason, verdict.excess)
        reason = f"an error of {error:.2%}, which {name} quantisation explains"
        return verdict._replace(reason=reason)

    def _precision_in(self, at: int | None) -> Precision:
        """Return the coarsest format in which the kernels of one round compute."""
        paths = [path for path in self._rounds if self._rounds[path] == at]
        names = [one.weight.format.computes_in for path in paths for one in self._coded[path]]
        return noise.coarsest([self._precision.name, *names])

    def _weight_fault(self, path: str) -> str:
        for weight, twin, axes in self._coded[path]:
            assert weight.decode is not None
            ours = weight.decode()
            theirs = self._reference.runner.weight_values(twin).transpose(axes)
            if fault := _weight_fault(ours, theirs, weight, self._precision):
                if ours.ndim == 2 and not _weight_fault(ours, theirs.T, weight, self._precision):
                    fault = "needs transposing to match the reference's"
                return f"its quantised {weight.own_name} ({weight.format.name}) {fault}"
        return ""

    def _run_round(self, at: int | None) -> list[Values]:
        """Run the reference with one round's decoded weights: exactly, and then with noise."""
        layers = {path: self._coded[path] for path in self._rounds if self._rounds[path] == at}
        decoded = {
            twin: weight.decode().transpose(np.argsort(axes))
            for path, coded in layers.items()
            for weight, twin, axes in coded
            if weight.decode is not None and not self._fault(path)
        }
        trial, pairs = self._reference._replace(substitutes=decoded), self._alignment.pairs.layers
        formats = {pairs.get(path): coded[0].weight.format for path, coded in layers.items()}
        record, generator = self._alignment.reference.record, np.random.default_rng(0)

        def run(alter: Alter | None) -> Values:
            found: Values = {}

            def steer(edge_key: PassKey, edge: Edge) -> dict[str, Array]:
                new = {}
                for leaf, array in edge.values.items():
                    known = self._values.get(key := edge_key._replace(leaf=leaf))
                    if known is None or known.shape != array.shape:
                        continue
                    if grid := self._grids.get(key):
                        known = grid.snapped(known)
                    elif alter and is_float(record.dtype(key)):
                        known = alter(known, record.dtype(key))
                        if key.kind == "input" and key.layer in formats:
                            known = formats[key.layer].disturbed(known, generator)
                    found[key], new[leaf] = array, known
                return new

            trial.forward(steer, alter)
            return found

        unit = self._precision_in(at).unit
        return [run(None), *(run(noise.Disturbance(unit, n)) for n in range(_NOISY_RUNS))]


@np.errstate(all="ignore")
def relative_error(ours: Array, theirs: Array) -> float:
    """Return the size of the difference as a share of the reference's, leaving out equal masks."""
    same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    same |= (ours <= noise.MASK) & (theirs <= noise.MASK)
    if same.all():
        return 0.0
    difference = np.linalg.norm(ours[~same].astype(np.float64) - theirs[~same])
    error = float(difference / np.linalg.norm(theirs[np.abs(theirs) < -noise.MASK].astype(float)))
    return math.inf if math.isnan(error) else error


def _clear_gain(evidence: Evidence) -> float:
    """Return the share by which a whole result is too large, or 0 if noise explains it.

    Noise averages out over a tensor and a wrong scale does not, so this finds far smaller faults.
    """
    centre = judge.difference(evidence.reference, np.zeros(()))
    if not (size := float(np.square(centre).sum())):
        return 0.0
    errors = [
        judge.difference(one, evidence.reference) for one in (evidence.target, *evidence.noisy)
    ]
    gain, *chance = (float((error * centre).sum()) / size for error in errors)
    squared = float(np.square(errors[0]).sum()) / size
    # Outputs share their inputs' errors, and tokens may repeat, so few errors are independent.
    spread = max(*map(abs, chance), math.sqrt(squared / min(centre.size, _MOST_INDEPENDENT)))
    return gain if abs(gain) > _SCALE_ROUNDING + 2 * squared + _DEVIATIONS * spread else 0.0


def _most_error(bits: float) -> float:
    """Return the relative error beyond which a format has ruined a layer's result."""
    return 0.12 if bits > 5 else 0.35 if bits > 3 else 0.7


def _leeway(values: Array) -> float:
    """Allow more to a layer with few outputs, which may all be small by chance."""
    width = values.shape[-1] if 0 < values.ndim < 4 else values.size / len(np.atleast_1d(values))
    return 1 + 4 / max(width, 1)


@np.errstate(all="ignore")
def _typical_error(ours: Array, theirs: Array) -> float:
    """Return the relative error of the whole, or the median row's or column's if that is larger.

    An outlier's own row or column would otherwise hide what it does to the others.
    """
    errors, sizes = judge.difference(ours, theirs) ** 2, judge.difference(theirs, np.zeros(())) ** 2
    found = [0.0]
    for axis in (None, 0, 1):
        error, size = (np.atleast_1d(squares.sum(axis)) for squares in (errors, sizes))
        if size.any():
            found.append(math.sqrt(np.median(error[size > 0] / size[size > 0])))
    return max(found)


@np.errstate(all="ignore")
def _weight_fault(ours: Array, theirs: Array, weight: QuantisedWeight, precision: Precision) -> str:
    """Say how a decoded weight differs from a sound rounding of the reference's, if it does."""
    if ours.shape != theirs.shape:
        return f"is {ours.shape}, and the reference's {theirs.shape}"
    if not np.isfinite(ours).all():
        return "has NaN or infinity"
    # Steps follow from the reference's values, so a wrong scale cannot excuse itself.
    steps = weight.peaks(theirs) * (weight.format.step + precision.eps)
    # Libraries put a floor under the scale of a block of zeros.
    steps = np.maximum(steps, max(0.05 * float(np.median(steps)), 1e-12))
    errors, theirs, steps = (a.reshape(len(ours), -1) for a in (ours - theirs, theirs, steps))
    far = errors / steps
    for axis, part in ((None, ""), (1, " in row {}"), (0, " in column {}")):
        size = np.atleast_1d(np.square(theirs).sum(axis))
        gain = (errors * theirs).sum(axis) / size
        # Rounding and clipping shrink a weight by about the square of its relative error.
        allowed = 2 * np.square(errors).sum(axis) / size + _SCALE_ROUNDING
        allowed += _DEVIATIONS * np.sqrt(np.square(theirs * steps).sum(axis) / 12) / size
        rest = np.square(errors - np.expand_dims(gain, axis or 0) * theirs).sum(axis) / size
        is_clear = (np.abs(gain) > 0.4) & (rest < (gain + 1) ** 2 / 10)
        is_clear &= np.square(far).mean(axis) > _MOST_MEAN_STEPS**2
        if (wrong := np.flatnonzero(((np.abs(gain) > allowed) & (rest < 0.1)) | is_clear)).size:
            where = part.format(wrong[0])
            return f"is {1 + gain[wrong[0]]:.3g} times the reference's{where}, so a scale is wrong"
    spread = max(math.sqrt(np.square(far).mean(axis).max()) for axis in (0, 1))
    if min(far.shape) < 16:
        spread = math.sqrt(np.square(far).mean(int(np.argmax(far.shape))).max())
    if spread > _MOST_MEAN_STEPS or np.abs(far).max() > _MOST_STEPS:
        return f"is not the reference's, by up to {np.abs(far).max():,.1f} steps"
    if abs(far.mean()) > _MOST_OFFSET + 2 / math.sqrt(far.size):
        return f"is shifted by {far.mean():.1f} steps, so a zero point or the rounding is wrong"
    if (used := theirs != 0).any():
        lost = np.median(np.abs(errors[used])) / np.median(np.abs(theirs[used]))
        if lost > min(_most_error(weight.format.bits) + 0.1, 0.9):
            return f"has a typical error of {lost:.0%}, since an outlier makes its steps too coarse"
    return ""
