"""Finds dead and saturated units: features or channels that no longer respond to their input."""

from collections.abc import Iterator

import numpy as np

from layerscope._diagnose.finding import Finding
from layerscope._diagnose.grid import Floats, StatsGrid
from layerscope._diagnose.history import RunHistory
from layerscope._diagnose.learning_rates import rate_advice
from layerscope._diagnose.loss_progress import has_fallen, loss_should_fall, reward_falls
from layerscope._diagnose.onsets import back_to_start, first_stretch, lasting, typical
from layerscope._diagnose.weight_setup import AT_RANDOM, starts_at_zero
from layerscope._stats.sampling import PROBES_PER_UNIT
from layerscope._stats.schema import DEAD_AFTER

_RECTIFIERS = ("relu", "gelu", "threshold", "clampmin", "hardswish", "silu", "mish")
# A healthy ReLU layer often loses a third of its units, and slowly even more than half.
_MOSTLY_DEAD = 0.8
_ALL_DEAD = 0.95
_SUDDENLY_DEAD = 0.4
# Below this input, a smooth rectifier is as good as off, though its output is not zero.
_FAR_OFF = -6.0
# No tensor has this name.
_UNSEEN = "/"
# A squashing function's mean slope, as a share of its steepest.
_FLAT = 0.15
_DRIFTED_FLAT = 0.03


def _is_rectifier(operation: str) -> bool:
    return any(word in operation.lower() for word in _RECTIFIERS)


def _is_trained_through(history: RunHistory, name: str) -> bool:
    """Tell whether gradients pass through an activation. A frozen part is not judged."""
    back = history.grid("activation_grad")
    return name in back.index or not len(back)


def _rectified(history: RunHistory) -> Iterator[tuple[StatsGrid, int]]:
    """Yield each rectifier's output, or for a functional one the gradient that it lets through."""
    model, forth, back = (
        history.model,
        history.need("activation", 8),
        history.grid("activation_grad"),
    )
    for row, (name, layer) in enumerate(zip(forth.names, forth.layers, strict=True)):
        after = model.functional_uses(name)
        if _is_rectifier(model.made_by(name, layer)) and _is_trained_through(history, name):
            yield forth, row
        elif name in back.index and after and all(map(_is_rectifier, after)):
            yield back, back.index[name]


def _is_fused(history: RunHistory, layer: str) -> bool:
    """Tell whether a layer applies its activation function itself, as Keras's layers can."""
    return history.meta.get("framework") != "torch" and history.model.has_parameters(layer)


def _is_sparse(grid: StatsGrid, row: int, onset: int) -> bool:
    """Tell whether units look idle only because each fires rarely, as sparse features do.

    Then those that were seen to fire did so only once or twice, and they take turns.
    """
    read = np.fmin(grid.count[row] / grid.units[row], PROBES_PER_UNIT)
    firings = (
        read * (1 - grid.zero_share[row]) / np.fmax(1 - grid.idle_share[row], 1 / grid.units[row])
    )
    dead = grid.dead_share[row, onset:]
    dead = dead[~np.isnan(dead)]
    return 0 < typical(firings[-8:]) < 2.5 and (len(dead) <= DEAD_AFTER or dead[-1] < _MOSTLY_DEAD)


def _death(history: RunHistory, grid: StatsGrid, row: int) -> tuple[int, float, float] | None:
    """Return the step at which a rectifier's units died, their share, and the share before."""
    forth, idle = history.grid("activation"), grid.idle_share[row]
    source = history.model.feeder(grid.layers[row]) if grid is forth else grid.names[row]
    if grid is forth and _is_fused(history, grid.layers[row]):
        source = _UNSEEN  # What the rectifier is given never leaves the layer.
    mean, std = (forth.aligned(values, [source])[0] for values in (forth.mean, forth.std))
    if grid is not forth:
        # No gradient at all says nothing about this layer, unless its input is negative too.
        idle = np.where((idle < 1) | (mean < -std), idle, np.nan)
    idle = np.where(mean + 2 * std < _FAR_OFF, 1, idle)
    known = ~np.isnan(idle)
    final, first = typical(idle[known][-8:]), typical(idle[known][:1])
    # By chance, half of a deep layer's units may be off, but its input is then centred on zero.
    pushed_off = typical((mean / np.fmax(std, 1))[known][-8:]) < -0.9
    # With few samples for each unit, a sparse layer looks idle without being dead.
    # An expert is given only some of the samples, and in many steps hardly any.
    samples = grid.count[row] / grid.units[row]
    few = typical(samples) < 8 or 10 * np.sum(samples < 0.25 * typical(samples)) > known.sum()
    if not final >= 0.5 or (few and final < _ALL_DEAD and not (pushed_off and typical(mean) < -3)):
        return None
    least = min(history.enough(16), int(known.sum()))
    onset = lasting(idle >= (final + min(first, final - 0.2)) / 2, known, least)
    if onset is None or _is_sparse(grid, row, onset):
        return None
    step = int(history.steps[onset])
    before = typical(idle[max(onset - 4, 0) : onset - 1]) if onset > 1 else first
    # Units that come back after a step or two were only idle.
    jump = min(typical(idle[onset : onset + 3]), final) - before if onset > 3 else 0
    sudden = jump >= _SUDDENLY_DEAD
    pruned = step in history.model.deliberate_changes() and onset > 0 and not pushed_off
    from_start = onset == 0 and (pushed_off or (final >= 0.7 and not typical(mean / std) > -0.5))
    # A model that learns well as it sheds units, and keeps some, has had more than it needs.
    spare = final < _ALL_DEAD and has_fallen(history.loss, 0.5)
    # A policy often needs only a few units, and its loss does not tell how it fares.
    spare |= final < 1 and not loss_should_fall(history) and not reward_falls(history)
    spare &= jump < _SUDDENLY_DEAD / 2
    dead = ((final >= _MOSTLY_DEAD and not spare) or sudden or from_start) and not pruned
    return (step, final, before) if dead else None


def dead_units(history: RunHistory) -> Iterator[Finding]:
    """Find a ReLU or the like whose units are mostly off for every sample."""
    found: list[tuple[int, float, int, str, float]] = []
    for grid, row in _rectified(history):
        if death := _death(history, grid, row):
            step, share, before = death
            found.append((step, -share, len(found), grid.layers[row], before))
    if found:
        step, share, _, layer, before = min(
            found, key=lambda item: (item[0], round(item[1], 1), item[2])
        )
        why, advice = _why_dead(history, layer, step)
        yield Finding(
            kind="dead_units",
            severity="warning",
            layer=layer,
            step=step,
            message=f"{-share:.0%} of its units are dead: they are off for every sample, "
            f"so they pass no gradient.{why}",
            evidence={
                "dead_share": -share,
                "share_before": before,
                "layers": [f[3] for f in found],
            },
            advice=advice,
        )


def _why_dead(history: RunHistory, layer: str, step: int) -> tuple[str, str]:
    """Return a sentence on what turned a layer's units off, if that shows, and advice."""
    model, weights, updates = history.model, history.grid("weight"), history.grid("update")
    source = layer if model.has_parameters(layer) else model.feeder(layer)
    index = int(np.searchsorted(history.steps, step))
    if index == 0 and starts_at_zero(history).get(source):
        return f" The weights of {source!r} are all zero from the start.", AT_RANDOM
    own = [row for row, other in enumerate(weights.layers) if other == source]
    names, lately = [weights.names[row] for row in own], slice(max(index - 3, 0), index)
    ratios = updates.aligned(updates.rms, names)[:, lately] / weights.rms[own, lately]
    for name, ratio in zip(names, ratios, strict=True):
        if model.is_matrix(name) and (ratio > 0.1).any():
            why = f" Just before, one step changed {name!r} by {np.nanmax(ratio):.0%} of its size."
            return why, rate_advice(history, name, index, lower=True)
    for name, mean in zip(names, weights.mean[own, index], strict=True):
        if name.endswith(("bias", "beta")) and mean < -0.5:
            return f" The mean of {name!r} is {mean:.2g}.", f"Set {name!r} to zero."
    return "", "Use LeakyReLU there, which passes a gradient while it is off."


def _slope_before(mean: Floats, std: Floats) -> Floats:
    """Return the mean slope of tanh over normal inputs, by matching it with a bell curve."""
    spread = 2 / np.pi + std**2
    slope: Floats = np.sqrt(2 / np.pi / spread) * np.exp(-(mean**2) / (2 * spread))
    return slope


def _is_confidently_wrong(history: RunHistory, slope: Floats) -> bool:
    """Tell whether an output sigmoid is saturated from the start, while the loss stays high.

    Saturation that comes later is only the confidence that training aims for.
    """
    wrong = typical(history.loss.values) > 0.1 and not has_fallen(history.loss, 0.2)
    return wrong and typical(slope[:10]) < _DRIFTED_FLAT / 3


def _slopes(history: RunHistory) -> Iterator[tuple[str, str, Floats]]:
    """Yield each squashing layer, its function, and its mean slope by step (1 is the steepest)."""
    model, grid = history.model, history.need("activation", 3)
    for row, (name, layer) in enumerate(zip(grid.names, grid.layers, strict=True)):
        mean, std, square = grid.mean[row], grid.std[row], grid.rms[row] ** 2
        made_by, after = model.made_by(name, layer), model.functional_uses(name)
        hidden = any(
            model.has_parameters(other)
            for other in grid.layers[row + 1 :]
            if not model.holds(other, layer) and model.root_of(other) == model.root_of(layer)
        )
        if not _is_trained_through(history, name):
            continue
        if not hidden:
            if made_by == "sigmoid" and _is_confidently_wrong(history, 4 * (mean - square)):
                yield layer, "sigmoid", 4 * (mean - square)
            continue
        is_rnn = model.type_of(layer) in ("RNN", "RNNCell", "GRU", "GRUCell", "SimpleRNN")
        if made_by in ("tanh", "hardtanh") or is_rnn:
            if typical(square) <= 1 and model.type_of(layer) != "ReLU6":
                yield layer, "tanh", 1 - square
        elif made_by in ("sigmoid", "hardsigmoid"):
            is_gate = "Mul" in model.flow(name, "ops")
            yield layer, "gate" if is_gate else "sigmoid", 4 * (mean - square)
        # Sharp attention in a model that learns well has found what it looks for.
        elif made_by == "softmax" and not has_fallen(history.loss, 0.75):
            yield layer, "softmax", np.where(mean < 0.3, 1 - square / mean, np.nan)
        elif after in (["tanh"], ["sigmoid"]):
            scale = 1 if after == ["tanh"] else 0.5
            yield layer, after[0], _slope_before(scale * mean, scale * std)


def saturated_units(history: RunHistory) -> Iterator[Finding]:
    """Find a tanh, sigmoid or softmax that sits at its limits, and passes almost no gradient."""
    found = []
    for layer, function, slope in _slopes(history):
        known = ~np.isnan(slope)
        length = min(history.enough(10), int(known.sum()))
        # A gate is often set to start nearly shut, or nearly open.
        flat = _DRIFTED_FLAT / 2 if function == "gate" and slope[0] < _FLAT else _FLAT
        onset = first_stretch(slope < flat, known, length) if length else None
        if onset is None:
            continue
        sudden = onset <= 3 or typical(slope[max(onset - 5, 0) : onset]) > 2 * _FLAT
        if not sudden:
            deep = lasting(slope < _DRIFTED_FLAT, known, history.enough(10))
            if deep is None:
                continue
            onset = back_to_start(slope < _FLAT, deep)
        found.append(
            (int(history.steps[onset]), typical(slope[onset : onset + 10]), layer, function)
        )
    if found:
        step, slope_then, layer, function = min(found, key=lambda item: item[0])
        yield Finding(
            kind="saturated_units",
            severity="warning",
            layer=layer,
            step=step,
            message=f"The {function} is pinned at its limits, "
            f"and passes {slope_then:.1%} of the gradient that it could.",
            evidence={"mean_slope": slope_then, "layers": [item[2] for item in found]},
            advice=_against_saturation(history, layer, step),
        )


def _against_saturation(history: RunHistory, layer: str, step: int) -> str:
    outputs, model = history.grid("activation"), history.model
    source = layer if model.has_parameters(layer) else model.feeder(layer)
    index = int(np.searchsorted(history.steps, step))
    # A layer that squashes its own output never shows a size above 1.
    if source and (size := outputs.aligned(outputs.rms, [source])[0, index]) > 2:
        return f"Divide the output of {source!r} by {size:.0f}, so that its size is about 1."
    return "Normalise what goes into it, so that its size is about 1."
