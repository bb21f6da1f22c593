"""Gradients that are far too large, far too small, or absent."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from layerscope._diagnose import phrases
from layerscope._diagnose.finding import Finding
from layerscope._diagnose.grid import Floats, Steps
from layerscope._diagnose.history import RunHistory, spread
from layerscope._diagnose.light_steps import norms_at
from layerscope._diagnose.loss_progress import has_fallen, reward_rises
from layerscope._diagnose.onsets import across, back_to_start, first_stretch, lasting, typical
from layerscope._diagnose.rules.connections import why_no_gradient
from layerscope._diagnose.weight_setup import AT_RANDOM, gains, is_probed_backbone, starts_at_zero
from layerscope._stats.signals import NORM_BEFORE_CLIP
from layerscope._util.text import counted

# How much larger or smaller than at the output a gradient may become on its way back.
_AMPLIFIED = 3e3
_ATTENUATED = 1e-4
_SURGE = 100.0
_MOST_NORMS = 4000
_STEPWISE = ("round", "floor", "ceil", "trunc", "sign", "sgn")


def _output_rows(history: RunHistory) -> list[int]:
    """Return the activation gradients that come straight from the loss."""
    grid, model = history.grid("activation_grad"), history.model
    rows = [row for row, layer in enumerate(grid.layers) if model.is_root(layer)]
    # A scalar output is the loss itself, whose gradient is always 1.
    rows = [row for row in rows if typical(grid.count[row]) > 1]
    return rows or [row for row in range(len(grid)) if typical(grid.count[row]) > 1][-1:]


def _leverage(history: RunHistory) -> tuple[Floats, Floats]:
    """Return how far the loss would move if each weight, and the output, changed by its own size.

    Unlike a gradient's norm, that stays the same when a layer or the loss is rescaled.
    """
    grads, weights = history.need("grad"), history.need("weight")
    of_weights = grads.norm * weights.aligned(weights.norm, grads.names)
    back, forth, rows = (
        history.grid("activation_grad"),
        history.grid("activation"),
        _output_rows(history),
    )
    sizes = forth.aligned(forth.norm, [back.names[row] for row in rows])
    reference = across(back.norm[rows] * sizes, 1)
    if len(history.loss.steps):
        reference = np.fmax(reference, np.abs(history.loss.at(history.steps)))
    # Clipping shrinks every gradient alike, which only the last layer's can tell.
    last = [layer for layer in forth.layers if history.model.has_parameters(layer)][-1:]
    of_last = across(of_weights[[layer in last for layer in grads.layers]], 1)
    total = total_norm(history)
    clipped = total > 0.999 * total.max(initial=0)
    if clipped.sum() >= 3:
        reference = np.where(clipped & (of_last > 0), np.fmin(reference, 30 * of_last), reference)
    return of_weights, reference


def total_norm(history: RunHistory) -> Floats:
    total: Floats = np.sqrt(np.nansum(history.grid("grad").norm.astype(np.float64) ** 2, 0))
    return total


def exploding_gradient(history: RunHistory) -> Iterator[Finding]:
    """Find a gradient that the backward pass amplifies, or that surges during training."""
    yield from list(_amplified(history)) or _surged(history)


def _amplified(history: RunHistory) -> Iterator[Finding]:
    """Find a gradient that grows hugely on its way back through the layers or the time steps."""
    grads = history.need("grad")
    leverage, reference = _leverage(history)
    ratios = leverage / reference
    worst = across(ratios, 1)
    known = np.isfinite(worst)
    # A large model has much leverage anyway. Less will do if the signal is itself seen to swell.
    back = history.grid("activation_grad")
    swells = across(back.norm, 1) > _AMPLIFIED * across(back.norm[_output_rows(history)], 1)
    amplified = worst > np.where(swells, _AMPLIFIED / 10, _AMPLIFIED)
    onset = first_stretch(amplified, known, min(5, max(int(known.sum()), 1)), 0.6)
    if onset is None:
        return
    onset = back_to_start(worst > _AMPLIFIED / 10, onset)
    window = slice(onset, onset + 10)
    row = int(np.nanargmax([typical(values[window]) for values in ratios]))
    yield Finding(
        kind="exploding_gradient",
        severity="error",
        layer=grads.layers[row],
        step=int(history.steps[onset]),
        message="The backward pass amplifies the gradient enormously on its way to "
        f"{grads.names[row]!r}.",
        evidence={
            "grad_norm": typical(grads.norm[row, window]),
            "amplification": typical(worst[window]),
        },
        advice=_against_amplifying(history, grads.layers[row], onset),
    )


def _against_amplifying(history: RunHistory, layer: str, onset: int) -> str:
    found = gains(history, onset)
    gain = (
        found.get(layer, 0)
        if history.model.is_recurrent(layer)
        else typical(np.array([*found.values()]))
    )
    which = f"the weights of {layer!r}" if history.model.is_recurrent(layer) else "the weights"
    if gain > 1.5 and onset == 0:
        return f"Initialise {which} {gain:.2g} times smaller, so that they keep a signal's size."
    if gain > 1.5:
        return f"Keep {which} from growing: they now scale a signal by {gain:.2g}."
    return "Put the layers in residual blocks that begin with a norm."


def _norm_at_every_step(history: RunHistory) -> tuple[Steps, Floats]:
    """Return the steps and norms of `total_norm`, with those of a budget's light steps."""
    at, values = history.gradient_norm
    is_sound = np.isfinite(values) & (at < history.end) & ~np.isin(at, history.skipped_steps)
    added = np.isin(at, spread(at[is_sound], _MOST_NORMS))
    steps, firsts = np.unique(np.append(history.steps, at[added]), return_index=True)
    return steps, np.append(total_norm(history), values[added])[firsts]


def _surged(history: RunHistory) -> Iterator[Finding]:
    """Find a gradient that rises far above its earlier size and stays, as the loss worsens."""
    grads = history.need("grad")
    steps, applied = _norm_at_every_step(history)
    total, unclipped = applied, history.facts.get(NORM_BEFORE_CLIP)
    if unclipped is not None:
        total = np.where(np.isin(steps, unclipped.steps), unclipped.at(steps), total)
    for index in (
        np.flatnonzero(total > _SURGE * np.quantile(total[:10], 0.8)) if len(total) > 5 else ()
    ):
        rise = back_to_start(total > 3 * np.quantile(total[: max(index // 2, 1)], 0.9), int(index))
        usual, after = np.quantile(total[: max(rise, 1)], 0.9), total[index : index + 5]
        onset = int(steps[rise])
        losses = (
            history.loss.between(0, onset),
            history.loss.between(onset, steps[index] + 5),
        )
        worsened = all(map(len, losses)) and losses[1].max() > losses[0].max()
        if rise < 3 or not usual or np.median(after) < _SURGE * usual or not worsened:
            continue
        if any(abs(onset - step) <= 1 for step in history.model.deliberate_changes()):
            return
        # A loss that is weighted anew jumps along with its gradient, and goes on falling.
        jump = losses[1][0] / losses[0][-1]
        in_step = jump > np.median(after) / usual / 5 and losses[1].max() < 2 * losses[1][0]
        if (in_step and has_fallen(history.loss, 0.1, onset)) or reward_rises(history):
            return
        if not (norms := norms_at(history.reader, int(steps[index]))):
            column = np.searchsorted(history.steps, steps[index])
            norms = dict(zip(grads.names, grads.norm[:, column].tolist(), strict=True))
        row = int(np.argmax(np.nan_to_num([norms.get(name, 0.0) for name in grads.names])))
        yield Finding(
            kind="exploding_gradient",
            severity="error",
            layer=grads.layers[row],
            step=onset,
            message=f"The gradient grows {np.median(after) / usual:,.0f}-fold, "
            f"most in {grads.names[row]!r}.",
            evidence={"usual_norm": float(usual), "norm": float(np.median(after))},
            advice=f"Clip the gradient's norm at {usual:.2g}, its usual size before."
            if total[index] < 2 * applied[index]
            else "Clipping hides that, but does not cure it. Halve the learning rate.",
        )
        return


def _is_faint_by_design(history: RunHistory, layer: str) -> bool:
    """Tell whether a tiny gain, or a later weight that starts at zero, explains a low gradient."""
    weights, back, model = history.grid("weight"), history.grid("activation_grad"), history.model
    multiplied = any("mul" in model.functional_uses(name) for name in back.names)
    for row, name in enumerate(weights.names):
        size, owner = weights.rms[row, 0], weights.layers[row]
        if name.endswith(("bias", "beta")) or "bias_" in name:
            continue
        is_gain = multiplied and not model.is_matrix(name) and size < 1e-3
        later = model.holds(owner, layer) or model.place(owner) > model.place(layer)
        if (size == 0 or is_gain) and later and weights.rms[row, -1] != size:
            return True
    return False


def vanishing_gradient(history: RunHistory) -> Iterator[Finding]:
    """Find early layers that get almost no gradient, while the last ones get a normal one."""
    grads, back = history.need("grad", 5), history.grid("activation_grad")
    rows = history.model.matrix_rows(grads.names)
    if len(rows) < 2:
        return
    strongest = across(grads.norm, 1)
    shares = grads.norm[rows] / strongest
    layers = [grads.layers[row] for row in rows]
    # Underflow ends in exact zeros, but zeros alone are a cut in the graph.
    faint = (shares < _ATTENUATED * 10) & (across(np.where(shares > 0, shares, np.nan), 0) < 1e-3)
    signals = back.aligned(back.norm, layers) / across(back.norm[_output_rows(history)], 1)
    weak = faint & np.where(np.isnan(signals), shares < _ATTENUATED, signals < _ATTENUATED * 3)
    # A side branch may rightly matter little, so it has to be far fainter.
    weak[1:] &= (signals[1:] > 0) & (signals[1:] < _ATTENUATED / 100)
    entries = history.model.entries(layers)
    for row in [0, *(row for row in range(1, len(rows)) if layers[row] in entries)]:
        known = ~np.isnan(shares[row]) & (strongest > 0)
        short = known.sum() < 25
        onset = lasting(weak[row], known, 5) if short else first_stretch(weak[row], known, 25)
        if onset is not None and not _is_faint_by_design(history, layers[row]):
            yield _vanished(history, layers[row:], shares[row:], onset)
            return


def _vanished(history: RunHistory, layers: list[str], shares: Floats, onset: int) -> Finding:
    window = slice(onset, onset + 25)
    barely_reached = [
        layer
        for layer, values in zip(layers, shares, strict=True)
        if typical(values[window]) < 1e-3
    ]
    return Finding(
        kind="vanishing_gradient",
        severity="warning",
        layer=layers[0],
        step=int(history.steps[onset]),
        message="The gradient fades on its way back, "
        f"and barely reaches the first {counted(len(barely_reached), 'layer')}.",
        evidence={
            "share_of_largest_gradient": typical(shares[0, window]),
            "layers": barely_reached,
        },
        advice=_against_fading(history, onset),
    )


def _against_fading(history: RunHistory, onset: int) -> str:
    model, outputs = history.model, history.grid("activation")
    sigmoids = sum(
        model.made_by(name, layer) == "sigmoid" or model.functional_uses(name) == ["sigmoid"]
        for name, layer in zip(outputs.names, outputs.layers, strict=True)
        if model.is_leaf(layer)
    )
    if sigmoids >= 3:
        return f"Replace the {sigmoids} sigmoids with ReLU: each passes at most a quarter of it."
    if 0 < (gain := typical(np.array([*gains(history, onset).values()]))) < 0.7:
        return f"Initialise the weights {1.4 / gain:.2g} times larger: each layer shrinks it."
    return "Add residual connections around the layers."


def no_gradient(history: RunHistory) -> Iterator[Finding]:
    """Find a trainable layer that gets no gradient, or only zeros, from some step to the end."""
    yield from list(_none_at_all(history)) or _some_without(history)


def _none_at_all(history: RunHistory) -> Iterator[Finding]:
    """Find an optimizer that steps while none of its weights has a gradient."""
    options, steps, model = history.meta.get("options", {}), history.steps, history.model
    is_whole = not history.layer_filters
    weights, grads = history.grid("weight"), history.grid("grad")
    stepping = history.facts.get("optimizer_seconds")
    if not (is_whole and stepping and "grad" in options.get("kinds", ()) and len(weights)):
        return
    if history.catalog.gaps or history.catalog.unobserved or history.reader.damaged:
        return
    held = [
        ~model.frozen(name, steps)
        for name in weights.names
        if model.has_optimizer(name, int(steps[-1]))
    ]
    known = np.isin(steps, stepping.steps[stepping.values > 0]) & np.any(held, 0)
    # Some optimizers need no gradients, and others have used them up before their step.
    still = np.isnan(grads.count).all(0) & ~(history.grid("update").norm > 0).any(0)
    onset = lasting(np.asarray(still), known, 5, 0.999)
    if onset is None:
        return
    reached = (history.grid("activation_grad").count[:, onset:] > 0).any()
    yield Finding(
        kind="no_gradient",
        severity="error",
        step=int(steps[onset]),
        message="The optimizer steps, but no weight has a gradient: "
        + (
            "they are cleared between backward and the step."
            if reached
            else "no backward pass reaches the model."
        ),
        evidence={"steps_without_gradient": int(steps[-1] - steps[onset]) + 1},
        advice=history.phrase(
            phrases.GRADIENTS_ARE_DROPPED if reached else phrases.NO_BACKWARD_PASS
        ),
    )


def _some_without(history: RunHistory) -> Iterator[Finding]:
    grads, model = history.need("grad", 5), history.model
    outputs, weights = history.grid("activation"), history.grid("weight")
    stepped = ~np.isnan(grads.count).all(0)
    others_learn = across(grads.norm, 1) > 0
    owned = defaultdict(list)
    for name in history.catalog.parameter_states:
        owned[model.layer_of(name)].append(name)

    cut_off: dict[str, int] = {}
    idle: dict[str, int] = {}
    for layer, names in owned.items():
        trainable = np.any([~model.frozen(name, history.steps) for name in names], 0)
        if len(weights):
            trainable &= ~np.isnan(weights.aligned(weights.count, names)).all(0)
        silent = (grads.aligned(grads.norm, names) > 0).sum(0) == 0
        known = trainable & stepped & (others_learn | (not others_learn.any()))
        onset = lasting(silent, known, min(int(stepped.sum()), 10), 0.999)
        last = int(history.steps[-1])
        if onset is None or not known[-10:].any():
            continue
        rows = [row for row, other in enumerate(outputs.layers) if other == layer]
        ran = not rows or (outputs.count[rows, onset:] > 0).any(0).mean() > 0.5
        held = any(model.has_optimizer(name, last) for name in names)
        meant = (held or not history.meta.get("optimizers")) and "pooler" not in layer
        excused = len(outputs) > 0 and _is_unchosen(history, layer)
        (cut_off if meant and ran and not excused else idle)[layer] = int(history.steps[onset])

    if {*cut_off.values()} == {history.steps[0]} and is_probed_backbone(history, cut_off):
        idle, cut_off = idle | cut_off, {}
    if cut_off:
        layer = max(
            cut_off, key=lambda other: (-cut_off[other], model.has_run(other), model.place(other))
        )
        if len(outputs) and not model.has_run(layer):
            why, advice = "it is never called", history.phrase(phrases.LAYER_NEVER_CALLED)
        elif _is_zero_with_the_next(history, layer):
            why, advice = "its weights and the next layer's are all zero", AT_RANDOM
        elif cut := why_no_gradient(history, layer):
            why, advice = cut
        elif not np.isnan(grads.aligned(grads.count, owned[layer])[:, -1]).all():
            why, advice = _why_zero(history, layer)
        else:
            why = "its output does not reach the loss"
            advice = history.phrase(phrases.GRADIENT_IS_CUT)
        yield Finding(
            kind="no_gradient",
            severity="warning",
            layer=layer,
            step=cut_off[layer],
            message=f"The layer is trainable but learns nothing: {why}.",
            evidence={
                "layers": list(cut_off),
                "steps_without_gradient": int(history.steps[-1]) - cut_off[layer] + 1,
            },
            advice=advice,
        )
    if idle:
        layer = min(idle, key=idle.__getitem__)
        yield Finding(
            kind="no_gradient",
            severity="info",
            layer=layer,
            step=idle[layer],
            message=f"Training leaves {counted(len(idle), 'trainable layer')} unused, "
            "and so without a gradient.",
            evidence={"layers": list(idle)},
            advice="If that is intended, freeze them.",
        )


def _why_zero(history: RunHistory, layer: str) -> tuple[str, str]:
    """Return why a layer's gradient is exactly zero although it reaches the loss, and advice."""
    model = history.model
    for name in (layer, *model.ancestors(layer)):
        for operation in (model.made_by(name, name), *map(str.lower, model.flow(name, "ops"))):
            if operation in _STEPWISE:
                return (
                    f"its output goes through {operation}, whose gradient is zero",
                    f"Pass the gradient straight through the {operation}.",
                )
    return (
        "its gradient is exactly zero",
        "Let the loss depend on its output: what follows the layer now ignores any change in it.",
    )


def _is_zero_with_the_next(history: RunHistory, layer: str) -> bool:
    """Tell whether this layer's matrix and the next, be it its own, both start at zero.

    One matrix may well start at zero, but two in a row keep each other there.
    """
    zero, weights = starts_at_zero(history), history.grid("weight")
    own = [
        row
        for row, name in enumerate(weights.names)
        if weights.layers[row] == layer and history.model.is_matrix(name)
    ]
    if len(own) > 1 and not weights.rms[own, 0].any():
        return True
    return any(this == layer and zero[this] and zero[after] for this, after in pairwise(zero))


def _is_unchosen(history: RunHistory, layer: str) -> bool:
    """Tell whether a layer belongs to one of several experts or heads, of which others are used."""
    model, grads, outputs = history.model, history.grid("grad"), history.grid("activation")
    # A list or dict of layers is never called itself.
    for container in (other for other in model.ancestors(layer) if not model.has_run(other)):
        rows = [row for row, other in enumerate(grads.layers) if model.holds(container, other)]
        used = grads.norm[rows] > 0
        if not used.any():
            continue
        # The others rest now and then, or get shares of the batch that vary.
        take_turns = ((used[:, 1:] & ~used[:, :-1]).sum(1) >= 2).any()
        if model.has_run(layer):
            return bool(take_turns)
        counts = outputs.aligned(outputs.count, {grads.layers[row] for row in rows})
        shares = counts / np.nansum(counts, 0)
        routed = (across(shares.T, 1) > 1.05 * across(shares.T, 0)).any()
        rested = np.isnan(grads.count[rows]).any()
        return model.type_of(container) == "ModuleDict" or bool(rested or routed)
    return False
