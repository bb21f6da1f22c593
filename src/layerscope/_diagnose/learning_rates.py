"""The learning rates of a run, how far they move the weights, and the rate to advise instead."""

from typing import Any

import numpy as np

from layerscope._diagnose.grid import Floats
from layerscope._diagnose.history import RunHistory
from layerscope._diagnose.loss_progress import has_fallen
from layerscope._diagnose.onsets import across, typical

# At a sound rate, a first step changes the matrices by about this share of their size,
_SOUND_RATIO = 0.02
# and could take at most this share off the loss, if it led straight downhill.
_SOUND_REACH = 0.3


def learning_rate(history: RunHistory, parameter: str) -> Floats:
    """Return a parameter's learning rate at each step, or NaN if that is not known."""
    state = history.model.state(parameter, int(history.steps[-1]))
    rates = np.full(len(history.steps), np.nan)
    if first := history.facts.get("lr"):
        rates = first.at(history.steps)
    # Groups have curves of their own only from when there are several.
    if own := history.facts.get(f"lr/{state.get('optimizer')}/{state.get('group')}"):
        rates = np.where(history.steps >= own.steps[0], own.at(history.steps), rates)
    return rates


def is_warming_up(rates: Floats) -> bool:
    return bool(rates[-1] > 1.15 * rates[len(rates) * 3 // 4 - 1])


def optimizer_of(history: RunHistory, parameter: str) -> tuple[str, dict[str, Any]]:
    """Return the lower-case type of a parameter's optimizer, and its group's first settings."""
    state = history.model.state(parameter, int(history.steps[-1]))
    optimizers, number = history.meta.get("optimizers") or (), state.get("optimizer")
    if number is None or number >= len(optimizers):
        return "", {}
    groups = optimizers[number].get("groups") or [{}]
    group = groups[min(state.get("group") or 0, len(groups) - 1)]
    return str(optimizers[number].get("type")).lower(), group


def update_ratios(history: RunHistory) -> tuple[list[str], Floats]:
    """Return the matrices, and their updates over their weights."""
    updates, weights = history.need("update", 2), history.need("weight")
    rows = history.model.matrix_rows(updates.names)
    rows = rows or list(range(len(updates)))
    names = [updates.names[row] for row in rows]
    return names, updates.rms[rows] / _sizes(weights.aligned(weights.rms, names))


def _sizes(rms: Floats) -> Floats:
    # A matrix that starts at zero is held against the others' size, not its own.
    sizes: Floats = np.fmax(rms, 0.2 * across(np.where(rms > 0, rms, np.nan)))
    return sizes


def goes_uphill(history: RunHistory) -> bool:
    """Tell whether the loss climbs evenly under steps that are too small to overshoot.

    Such steps are aimed the wrong way, and no other rate would help.
    """
    values = history.loss.values
    if len(values) < 20:
        return False
    levels = np.array([np.median(part) for part in np.array_split(values, 5)])
    climbs = (np.diff(levels) > 0.05 * np.ptp(levels)).all() and levels[-1] > 3 * abs(values[0])
    return bool(climbs and np.nanmax(across(update_ratios(history)[1]), initial=0) < 0.15)


def _excess(history: RunHistory, parameter: str, rates: Floats) -> Floats:
    """Return how many times too large each step is, for the weights that share these rates."""
    updates, grads, weights = (history.grid(kind) for kind in ("update", "grad", "weight"))
    last, model = int(history.steps[-1]), history.model
    state = model.state(parameter, last)
    names = [name for name in updates.names if model.state(name, last) == state]
    kind, settings = optimizer_of(history, parameter)
    pushes, moves = grads.aligned(grads.norm, names), updates.aligned(updates.norm, names)
    if kind == "sgd" and len(grads):
        # Its steps grow with the gradient and the momentum, and rounding hides the tiniest.
        moves = 2.5 * pushes * rates / np.sqrt(max(1 - settings.get("momentum", 0), 0.01))
    elif "adagrad" in kind or "rmsprop" in kind:
        moves = moves / 5  # Their first steps are far larger than those that follow.
    roots = np.sqrt(weights.aligned(weights.count, names))
    rows = model.matrix_rows(names) or slice(None)
    ratio = across((moves / roots)[rows] / _sizes(weights.aligned(weights.rms, names)[rows]))
    excess: Floats = ratio / _SOUND_RATIO
    if len(history.loss.steps) and history.loss.values.min() > 0:
        reach = np.nansum(moves * pushes, 0) / history.loss.at(history.steps)
        excess = np.fmax(excess, reach / _SOUND_REACH)
    return excess


def rate_advice(history: RunHistory, parameter: str, onset: int, lower: bool) -> str:
    """Advise a lower or a higher learning rate for a parameter's group.

    ``onset`` is the index of the step from which the rate does harm.
    """
    rates = learning_rate(history, parameter)
    is_known = bool(np.nanmax(rates, initial=0) > 0)
    rates = rates if is_known else np.ones(len(rates))
    peak = float(rates[onset:].max())
    # Later steps are no guide, since the fault has changed the gradients by then.
    sound = rates / _excess(history, parameter, rates)
    usable = np.flatnonzero(np.isfinite(sound) & (sound > 0))
    chosen = [*usable[:1], *usable[usable <= onset][-1:]] if lower else usable[:1]
    advised = float(min(sound[chosen], default=peak / 10 if lower else peak * 10))
    earlier = typical(rates[max(onset - 8, 0) : onset])
    if lower and 3 * earlier < peak and has_fallen(history.loss, 0.1, stop=history.steps[onset]):
        advised = earlier
    advised = min(advised, peak / 3) if lower else max(advised, peak * 3)
    if not is_known:
        verb, factor = ("Divide", 1 / advised) if lower else ("Multiply", advised)
        return f"{verb} the learning rate by {float(f'{factor:.1g}'):,.0f}."
    which = "peak " if rates[onset:].min() < 0.9 * peak else ""
    has_groups = any(name.startswith("lr/") for name in history.facts)
    whose = f" of the group that holds {parameter!r}" if has_groups else ""
    verb = "Lower" if lower else "Raise"
    return f"{verb} the {which}learning rate{whose} from {peak:.2g} to {advised:.1g}."
