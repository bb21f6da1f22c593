"""Runs the target beside the reference's record, and links the tensors that correspond.

Two PyTorch models share their conventions, so their tensors are linked by name. Other frameworks
order arguments and axes in their own ways, so there the values decide.
"""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from layerscope._compare.models import layouts, noise
from layerscope._compare.models.layouts import AxisLayout, Shape
from layerscope._compare.models.padding import Padding
from layerscope._compare.models.pairing import LayerPairs, pair_layers
from layerscope._compare.models.passes import INPUT, OUTPUT, Edge, PassKey, PassRecord, Trial
from layerscope._compare.models.runner import Arguments, Runner, map_arrays
from layerscope._errors import UsageError
from layerscope._files.source import Array
from layerscope._frameworks.name_matching import Rename
from layerscope._util.text import listed

# Tensors within this relative distance are taken to mean the same thing.
_ALIKE = 0.05
_MOVES = ("", "from first to last", "from last to first")

# A distance and the layout that gives it, or None if the shapes cannot be reconciled.
_Fit = tuple[float, AxisLayout] | None
# A suffix in the target, its counterpart in the reference, and how well they fit.
_Matches = Iterator[tuple[str, str, _Fit]]


class Link(NamedTuple):
    """The reference's counterpart of one of the target's tensors.

    Attributes:
        key: Where it is in the reference.
        layout: How to arrange it like the target's, or None if the two do not fit together.
        distance: How far apart they are, as a share of their size.
    """

    key: PassKey
    layout: AxisLayout | None
    distance: float


class RecordedTrial(NamedTuple):
    """A trial with its forward pass. ``move`` says how the inputs' channels were moved, if so."""

    trial: Trial
    record: PassRecord
    move: str = ""


class Alignment:
    """Runs the target once, and hands it the reference's values at each tensor that it can link.

    Where ``padding`` marks a part of a tensor of the reference's, the target keeps its own values.
    If they reach a real token after all, that token's row shows it.

    Attributes:
        target: The target's trial, and what it made before each replacement.
        reference: The reference's trial, and its undisturbed pass.
        pairs: The paired layers.
        by_name: Whether tensors are linked by name, rather than by their values.
        links: The counterpart of each of the target's tensors, in the order of execution.
        given: The values that the target was handed, in its own layout.
        routed: The edges that were not linked, since other padding may have taken other routes
            through them, each with the reference's.
        channels: The lengths of feature maps' axes, any of which may count their channels.
    """

    def __init__(
        self,
        target: RecordedTrial,
        reference: RecordedTrial,
        pairs: LayerPairs,
        by_name: bool,
        padding: Padding | None = None,
    ) -> None:
        self.pairs, self.by_name, self._padding = pairs, by_name, padding
        self.routed: dict[PassKey, PassKey] = {}
        self._padding_differs = False
        self.links: dict[PassKey, Link] = {}
        self.given: dict[PassKey, Array] = {}
        self.channels = {
            length
            for edge in reference.record.edges.values()
            for value in edge.values.values()
            if value.ndim > 2 and not by_name
            for length in (value.shape[1], value.shape[-1])
        }
        self._spatial = _has_kernels(target.trial.runner, reference.trial.runner)
        self._latest_axes: dict[int, Shape] = {}
        states, ours = reference.record.random_states, {b: a for a, b in pairs.edges.items()}
        self.reference = reference._replace(trial=reference.trial._replace(random_states=states))
        trial = target.trial._replace(
            random_states={
                PassKey(edge[0], key.call, edge[1]): state
                for key, state in states.items()
                if (edge := ours.get((key.layer, key.kind)))
            }
        )
        self.target = RecordedTrial(trial, trial.forward(self._steer), target.move)

    def padding(self, key: PassKey) -> Array | None:
        """Return where one of the reference's tensors is masked out, if anywhere."""
        return self._padding.at(key) if self._padding else None

    def misfit(self) -> float:
        """Return the summed distances of the links that are far apart."""
        return sum(link.distance for link in self.links.values() if link.distance > _ALIKE)

    def notes(self) -> list[str]:
        """Tell the user which layouts were lined up, and which layers have no counterpart."""
        notes = list(self.pairs.notes)
        moved = {
            key.layer: None
            for key, link in self.links.items()
            if link.layout and link.layout.reorders and key.edge != INPUT
        }
        if moved:
            names = listed(list(moved))
            notes.append(f"lined up layouts, such as channels first and last, at {names}")
        if self.routed:
            names = listed(list(dict.fromkeys(key.layer for key in self.routed)))
            notes.append(
                f"tensors at {names} may mix padding with real tokens, and count as the parent's"
            )
        edges = self.pairs.edges
        sides = ("target", self.target, edges), ("reference", self.reference, edges.values())
        for side, (_, record, move), paired in sides:
            if move:
                notes.append(f"moved the inputs' channels {move} for the {side}")
            known = record.parents | {name for name, _ in paired}
            ran = {key.layer: None for key, edge in record.edges.items() if not edge.layer.fused}
            if alone := [name for name in ran if name not in known]:
                advice = "such layers are judged with their parent, unless rename pairs them"
                notes.append(f"only the {side} has {listed(alone)}; {advice}")
        return notes

    def _steer(self, key: PassKey, edge: Edge) -> dict[str, Array]:
        """Link the tensors at one of the target's edges, and return the reference's for them."""
        paired = self.pairs.edges.get((key.layer, key.kind))
        other = paired and PassKey(paired[0], key.call, paired[1])
        if not other or other not in self.reference.record.edges:
            return {}
        theirs = self.reference.record.edges[other].values
        match = self._match_names if self.by_name or key == OUTPUT else self._match_values
        new, differs = {}, []
        for leaf, twin, fit in match(key, edge.values, theirs):
            is_routed = self._padding and self._padding.may_be_routed(other._replace(leaf=twin))
            if is_routed and self._padding_differs:
                self.routed[key] = other
                continue
            distance, layout = fit or (1.0, None)
            own = key._replace(leaf=leaf)
            self.links[own] = Link(other._replace(leaf=twin), layout, distance)
            if layout is not None:
                values = layout.to_target(theirs[twin])
                if (padded := self.padding(other._replace(leaf=twin))) is not None:
                    values = np.where(layout.to_target(padded), edge.values[leaf], values)
                    differs.append(not np.array_equal(values, layout.to_target(theirs[twin])))
                new[leaf] = self.given[own] = noise.clamped(values, edge.dtypes[leaf])
                self._latest_axes[len(layout.reference)] = layout.axes
        self._padding_differs = any(differs) if differs else self._padding_differs
        return new

    def _match_names(
        self, key: PassKey, ours: dict[str, Array], theirs: dict[str, Array]
    ) -> _Matches:
        """Match tensors with the same suffix.

        Results are matched by position if one model returns a tuple and the other a dict. An
        argument that does not fit is passed over, since only the layer's result has to agree.
        """
        named = [(leaf, leaf) for leaf in ours if leaf in theirs]
        for leaf, twin in (
            named if named or key.kind == "input" else zip(ours, theirs, strict=False)
        ):
            fit = self._fit(ours[leaf], theirs[twin], final=key == OUTPUT)
            if fit or key.kind != "input":
                yield leaf, twin, fit

    def _match_values(
        self, key: PassKey, ours: dict[str, Array], theirs: dict[str, Array]
    ) -> _Matches:
        """Match the closest tensors first, since frameworks order them differently and add some.

        A layer's first argument is taken to be its data. Any other might be a mask or a state that
        means something else on each side, so it is matched only with values that are alike.
        """
        first = next(iter(ours))
        fits = [
            (leaf, twin, fit)
            for leaf, twin in product(ours, theirs)
            if (fit := self._fit(ours[leaf], theirs[twin], final=False))
            if key.kind != "input" or leaf == first or fit[0] <= _ALIKE
        ]
        if not fits and key.kind != "input":
            yield first, next(iter(theirs)), None
        while fits:
            yield (best := min(fits, key=lambda entry: entry[2][0]))
            fits = [entry for entry in fits if entry[0] != best[0] and entry[1] != best[1]]

    def _fit(self, ours: Array, theirs: Array, final: bool) -> _Fit:
        """Find the layout in which the reference's tensor is closest to the target's."""
        if self.by_name:
            fits = ours.shape == theirs.shape and (ours.dtype.kind == "f") == (
                theirs.dtype.kind == "f"
            )
            return (0.0, layouts.unchanged(ours.shape)) if fits else None
        options = list(layouts.candidates(theirs.shape, ours.shape, self.channels))
        if final:
            # No later layer can show that another order was meant, so only channels may move.
            moved = self._spatial or ours.shape != theirs.shape
            moves = layouts.channel_moves(theirs.ndim) if moved else []
            options = [
                layout
                for layout in options
                if (layout.axes in moves and ours.ndim == theirs.ndim)
                or (not layout.reorders and ours.squeeze().shape == theirs.squeeze().shape)
            ]
        # Rows never trade places with a flattened axis unless the values say so.
        expected = self._latest_axes.get(theirs.ndim, ()) if theirs.ndim > 2 else ()
        return layouts.closest(options, ours, theirs, expected)


def align(
    target: Runner, reference: Runner, inputs: Arguments, rename: Rename, by_name: bool
) -> Alignment:
    """Run both models, and link their tensors.

    Unless ``by_name``, each model is tried with the inputs' channels at either end, and the way
    in which they agree best is kept.
    """
    if by_name:
        trial = Trial(reference, inputs, all_dtypes=True)
        theirs = [RecordedTrial(trial, trial.forward())]
        ours = [RecordedTrial(trial._replace(runner=target), PassRecord())]
    else:
        spatial = _has_kernels(target, reference)
        theirs, ours = (_accepted(runner, inputs, spatial) for runner in (reference, target))
    parents = ours[0].record.parents, theirs[0].record.parents
    pairs = pair_layers((target, reference), parents, rename)
    names = [list(runner.layers)[1:] for runner in (target, reference)]
    # Frameworks name their layers so differently that this is surely a forgotten `rename`.
    if not by_name and all(names) and len(pairs.layers) == 1:
        raise UsageError(
            f"The models have no layer in common. The target has {listed(names[0])}, and the "
            f"reference has {listed(names[1])}. Pair them with rename={{{names[0][0]!r}: ...}}."
        )
    best = None
    for other, one in product(theirs, ours):
        found = Alignment(one, other, pairs, by_name)
        if best is None or found.misfit() < best.misfit() - 0.5:
            best = found
        if not best.misfit():
            break
    assert best is not None
    return best


def _accepted(runner: Runner, inputs: Arguments, spatial: bool) -> list[RecordedTrial]:
    """Run the model on each layout of the inputs that it accepts."""
    ranks: set[int] = set()
    map_arrays(inputs, lambda array: ranks.add(array.ndim * (array.dtype.kind == "f")))
    rank = max(ranks, default=0)
    runs, errors = [], []
    for move, axes in zip(_MOVES, [(), *layouts.channel_moves(rank)], strict=False):
        trial = Trial(runner, map_arrays(inputs, partial(_moved, axes)), all_dtypes=False)
        try:
            runs.append(RecordedTrial(trial, trial.forward(), move))
        except runner.shape_errors as error:
            errors.append(error)
        if runs and not (spatial or rank > 3):
            break
    if not runs:
        raise errors[0]
    return runs


def _moved(axes: Shape, array: Array) -> Array:
    return array.transpose(axes) if array.dtype.kind == "f" and array.ndim == len(axes) else array


def _has_kernels(*runners: Runner) -> bool:
    """Tell whether a model has convolutions, to judge by weights of more than two axes."""
    return any(len(w.tensor.shape) > 2 for runner in runners for w in runner.weights.values())
