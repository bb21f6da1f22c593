"""Pairs the layers and weights of two models, and lists what each pair holds differently."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from layerscope._compare.models import layouts, noise
from layerscope._compare.models.formats import QuantisedWeight
from layerscope._compare.models.layouts import AxisLayout, Shape
from layerscope._compare.models.runner import ModelLayer, Runner, is_float
from layerscope._files.source import Array
from layerscope._frameworks.name_matching import Rename, pair_names
from layerscope._util.text import listed

# What the frameworks call the same weight or setting.
_SYNONYMS = {
    "weight": ("kernel", "embedding", "embeddings", "gamma", "scale", "weight_ih_l0"),
    "bias": ("beta",),
    "mean": ("running_mean", "moving_mean"),
    "var": ("running_var", "moving_variance"),
    "recurrent_kernel": ("weight_hh_l0",),
    "epsilon": ("eps",),
}
_ROLES = {name: role for role, names in _SYNONYMS.items() for name in names}
# Weights further apart than this were not copied, but converted or mistaken.
_SAME_WEIGHT = 0.1

# A layer's name, and "input" or "activation".
_EdgeName = tuple[str, str]


class LayerPairs(NamedTuple):
    """Which layer of the reference each of the target's stands for.

    Attributes:
        layers: The reference's path for each of the target's.
        edges: Likewise for their inputs and outputs. These differ from ``layers`` where only one
            model has its activation function inside a layer.
        named_weights: The weights that are paired by their whole names, or by ``rename``.
        notes: How the names were matched.
    """

    layers: dict[str, str]
    edges: dict[_EdgeName, _EdgeName]
    named_weights: dict[str, str]
    notes: list[str]


def pair_layers(
    runners: tuple[Runner, Runner], parents: tuple[set[str], set[str]], rename: Rename
) -> LayerPairs:
    """Pair layers by their names, or their weights' names. ``parents`` are those that call any."""
    ours, theirs = (
        [name for name, layer in runner.layers.items() if name and not layer.fused]
        for runner in runners
    )
    layers, notes = max(
        _pair_paths(ours, theirs, rename),
        _pair_paths(_inside_wrappers(ours), _inside_wrappers(theirs), rename),
        key=lambda found: len(found[0]),
    )
    notes = notes if layers else []
    layers = {"": "", **layers}
    # `rename` may speak of weights only.
    target, reference = (runner.weights for runner in runners)
    named_weights = _pair_paths(target, reference, rename)[0]
    for name, twin in named_weights.items():
        one, other = target[name].layer, reference[twin].layer
        if one in ours and other in theirs and other not in layers.values():
            layers.setdefault(one, other)
    edges = {}
    for pair in layers.items():
        after = [r.layers.get(f"{name}/activation") for name, r in zip(pair, runners, strict=True)]
        fused = [layer is not None and layer.fused for layer in after]
        # For each side, the first and last layer of each stretch that has a counterpart.
        spans = [[(name, name)] for name in pair]
        for side in (side for side in (0, 1) if fused[side]):
            name, other = pair[side], pair[1 - side]
            last = f"{name}/activation"
            if all(fused):
                spans[side].append((last, last))
            elif not any(weight.layer == other for weight in runners[1 - side].weights.values()):
                # The counterpart is a block that includes the activation, or is that alone.
                spans[side] = [(name if other in parents[1 - side] else last, last)]
        for (first, last), (their_first, their_last) in zip(*spans, strict=True):
            edges[first, "input"] = their_first, "input"
            edges[last, "activation"] = their_last, "activation"
    return LayerPairs(layers, edges, named_weights, notes)


class WeightPairs:
    """Pairs the weights within paired layers, and compares their values and the layers' settings.

    ``channels`` are the possible counts of channels in a kernel's flattened axis.

    Attributes:
        copied: For each of the target's weights that has about the values of its counterpart, the
            counterpart's name and the layout between them. Only their gradients are comparable.
        differences: For each of the target's layers, phrases for what it holds that is no mere
            cast of the reference's.
        rounded_buffers: The target's constant buffers that lost digits in a cast, with the
            reference's names for them.
    """

    def __init__(
        self, target: Runner, reference: Runner, pairs: LayerPairs, channels: Collection[int]
    ) -> None:
        self._target, self._reference, self._channels = target, reference, channels
        self.copied: dict[str, tuple[str, AxisLayout]] = {}
        self.differences: dict[str, list[str]] = {}
        self.rounded_buffers: dict[str, str] = {}
        self._rearranged: list[str] = []
        ours, theirs = _by_layer(target), _by_layer(reference)
        twins: dict[str, str] = {}
        for path, other in pairs.layers.items():
            mine, its = ours.get(path, {}), theirs.get(other, {})
            twins |= {mine[one]: its[another] for one, another in _pair_by_role(mine, its)}
            self.differences[path] = [
                *_different_settings(target.layers[path], reference.layers[other]),
                *_lone_bias(mine, its),
            ]
        for name, twin in (twins | pairs.named_weights).items():
            # Running statistics are learned, and so are rightly cast along with the weights.
            learned = "var" in map(_role, theirs[reference.weights[twin].layer])
            if difference := self._compare(name, twin, learned):
                self.differences.setdefault(target.weights[name].layer, []).append(difference)

    def notes(self) -> list[str]:
        """Tell the user which weights had to be rearranged to line up."""
        lead = "lined up weights with another name or a transposed layout"
        return [f"{lead}: {listed(self._rearranged)}"] if self._rearranged else []

    def _compare(self, name: str, twin: str, learned: bool) -> str | None:
        """Find the layout between two weights, and return a phrase for how they differ, if so."""
        target, reference = self._target, self._reference
        weight, other = target.weights[name], reference.weights[twin]
        ours, theirs = target.weight_values(name), reference.weight_values(twin)
        dtypes = target.weight_dtype(name), reference.weight_dtype(twin)
        if is_float(dtypes[0]) != is_float(dtypes[1]):
            return None  # One is quantised, with its scale kept elsewhere.
        is_table = "embedding" in weight.own_name or "embedding" in other.own_name
        usual = _usual_axes(target, reference, theirs.ndim, is_table)
        layout = AxisLayout(theirs.shape, theirs.shape, usual, ours.shape)
        fits = tuple(theirs.shape[axis] for axis in usual) == ours.shape
        wrong = _count_different(ours, layout.to_target(theirs), dtypes) if fits else None
        its = f"its {weight.own_name}"
        if wrong != 0:
            options = layouts.candidates(theirs.shape, ours.shape, self._channels)
            best = layouts.closest(options, ours, theirs, usual) if is_float(dtypes[0]) else None
            if best is not None and best[0] <= _SAME_WEIGHT:
                layout = best[1]
                wrong = _count_different(ours, layout.to_target(theirs), dtypes)
            elif wrong is None:
                return f"{its} is {ours.shape}, and the reference's {theirs.shape}"
            else:
                return _wrong_values(its, wrong, ours.size)
        if is_float(dtypes[0]):
            self.copied[name] = twin, layout
        if ours.shape == theirs.shape == layout.split and layout.axes != usual:
            return f"{its} needs transposing to match the reference's"
        if layout.reorders or weight.own_name != other.own_name:
            self._rearranged.append(name)
        if wrong:
            return _wrong_values(its, wrong, ours.size)
        was_cast = not (other.trainable or learned) and noise.coarsest(dtypes).name != dtypes[1]
        if was_cast and not np.array_equal(ours, layout.to_target(theirs), equal_nan=True):
            self.rounded_buffers[name] = twin
        return None


def float_twin(
    weight: QuantisedWeight, target: Runner, reference: Runner, pairs: LayerPairs
) -> tuple[str, Shape] | None:
    """Return the reference's name for a quantised weight, and the order of axes that aligns it."""
    if (path := pairs.layers.get(weight.layer)) is None:
        return None
    found = [
        name
        for name, other in reference.weights.items()
        if _role(other.own_name) == _role(weight.own_name) and len(other.tensor.shape) > 1
        # A fused float layer, such as `ConvReLU2d`, has the weight in its first child.
        if {path, f"{path}.0"} & set(other.layers) and is_float(reference.weight_dtype(name))
    ]
    if not found:
        return None
    other = reference.weights[found[0]]
    is_table = "embedding" in weight.own_name or "embedding" in other.own_name
    return found[0], _usual_axes(target, reference, len(other.tensor.shape), is_table)


def _pair_paths(
    ours: Collection[str], theirs: Collection[str], rename: Rename
) -> tuple[dict[str, str], list[str]]:
    """Pair names whether they are joined by dots or by slashes. Return the pairs, and notes."""
    target, reference = ({_dotted(name): name for name in side} for side in (ours, theirs))
    spellings, function = reference | target, rename
    if callable(function):
        rename = lambda name: _dotted(function(spellings[name]))  # noqa: E731
    elif isinstance(rename, Mapping):
        rename = {_dotted(old): _dotted(new) for old, new in rename.items()}
    found = pair_names(target, reference, rename)
    return {target[one]: reference[other] for one, other in found.pairs}, found.notes


def _dotted(name: str | None) -> str:
    # What is no name is left for `pair_names` to refuse.
    return name.replace("/", ".") if isinstance(name, str) else name  # type: ignore[return-value]


def _inside_wrappers(paths: list[str]) -> list[str]:
    """Drop the outer layers that only hold all the others."""
    while len(paths) > 1 and all(is_inside(path, paths[0]) for path in paths[1:]):
        paths = paths[1:]
    return paths


def is_inside(path: str, parent: str) -> bool:
    """Tell whether a layer's path lies below another's."""
    return not parent or path.startswith((f"{parent}.", f"{parent}/"))


def _by_layer(runner: Runner) -> dict[str, dict[str, str]]:
    """Return each weight's whole name, by its layer and its own name."""
    layers: dict[str, dict[str, str]] = {}
    for name, weight in runner.weights.items():
        layers.setdefault(weight.layer, {})[weight.own_name] = name
    return layers


def _role(name: str) -> str:
    return _ROLES.get(name, name)


def _pair_by_role(ours: Collection[str], theirs: Collection[str]) -> Iterator[tuple[str, str]]:
    """Pair equal names, and then the rest by their synonyms."""
    left = {_role(name): name for name in theirs if name not in ours}
    for name in ours:
        if name in theirs:
            yield name, name
        elif _role(name) in left:
            yield name, left.pop(_role(name))


def _different_settings(ours: ModelLayer, theirs: ModelLayer) -> Iterator[str]:
    for name, other_name in _pair_by_role(ours.settings, theirs.settings):
        if (value := ours.settings[name]) != (other := theirs.settings[other_name]):
            yield f"its {name} is {value!r:.40}, and the reference's {other!r:.40}"


def _lone_bias(ours: Iterable[str], theirs: Iterable[str]) -> Iterator[str]:
    has_bias = [any("bias" in _role(name) for name in names) for names in (ours, theirs)]
    has_weight = ["weight" in map(_role, names) for names in (ours, theirs)]
    if all(has_weight) and has_bias[0] != has_bias[1]:
        yield f"only the {'target' if has_bias[0] else 'reference'} has a bias here"


def _wrong_values(its: str, wrong: int, size: int) -> str:
    return f"{its} is not the reference's, at {wrong:,} of {size:,} values"


def _count_different(ours: Array, theirs: Array, dtypes: tuple[str, str]) -> int:
    """Count the values that are more than one step of the coarser dtype apart."""
    if not is_float(dtypes[0]):
        return int(np.count_nonzero(ours != theirs))
    coarser = noise.coarsest(dtypes)
    ours, theirs = (
        values if dtype == coarser.name else noise.rounded(values, coarser.name)
        for values, dtype in zip((ours, theirs), dtypes, strict=True)
    )
    if np.array_equal(ours, theirs):
        return 0
    close = np.isclose(ours, theirs, rtol=coarser.eps, atol=coarser.smallest, equal_nan=True)
    return int(np.count_nonzero(~close))


def _usual_axes(target: Runner, reference: Runner, rank: int, is_table: bool) -> Shape:
    """Return the order of axes that turns a kernel of the reference's into one of the target's."""
    if is_table or rank < 2 or target.outputs_first == reference.outputs_first:
        return tuple(range(rank))
    if reference.outputs_first:
        return (*range(2, rank), 1, 0)
    return (rank - 1, rank - 2, *range(rank - 2))
