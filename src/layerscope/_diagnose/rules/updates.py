"""Updates that are absent, far too large or far too small."""

from collections.abc import Iterator

import numpy as np

from layerscope._diagnose import phrases
from layerscope._diagnose.finding import Finding
from layerscope._diagnose.grid import Floats
from layerscope._diagnose.history import RunHistory
from layerscope._diagnose.learning_rates import (
    goes_uphill,
    is_warming_up,
    learning_rate,
    optimizer_of,
    rate_advice,
    update_ratios,
)
from layerscope._diagnose.loss_progress import (
    has_fallen,
    loss_should_fall,
    noise_of,
    progress,
    reward_rises,
)
from layerscope._diagnose.onsets import across, back_to_start, first_stretch, lasting, typical
from layerscope._diagnose.weight_setup import frozen_layers, is_probed_backbone
from layerscope._stats.layout import UPDATE_SAMPLE

# Shares of a weight's size that one step changes. Alone they prove nothing: the loss must agree.
_LARGE = 0.05
_REWRITTEN = 0.5
_TINY = 1e-4
# Weights that start smaller than this are meant to grow.
_SMALLEST_START = 0.02
_TOO_HIGH = "The learning rate is too high. "
_FLOAT16_ADAM = (
    "The rate is not at fault: in float16, Adam's squared gradients round to zero, and it divides "
    "by them."
)


def not_updated(history: RunHistory) -> Iterator[Finding]:
    """Find a parameter that gets gradients and yet never changes."""
    if _is_all_frozen(history):
        yield Finding(
            kind="not_updated",
            severity="error",
            step=int(history.loss.steps[0]),
            message="Every weight is frozen, so training changes nothing.",
            evidence={"frozen_layers": list(frozen_layers(history))},
            advice="Set trainable = True on the layers that should learn, and compile again.",
        )
        return
    if history.meta.get("optimizers") and "time" not in history.facts:
        yield from _never_stepped(history)
        return
    updates, grads, model = history.need("update", 3), history.need("grad"), history.model
    pushed = grads.aligned(grads.norm, updates.names) > 0
    sparse = grads.aligned(grads.zero_share, updates.names) > 0.9
    stuck: dict[str, tuple[int, str]] = {}
    for row, name in enumerate(updates.names):
        known = pushed[row] & ~np.isnan(updates.norm[row])
        onset = lasting(updates.norm[row] == 0, known, min(10, len(history.steps)), 0.999)
        if onset is None or not known[-10:].any():
            continue
        rates = learning_rate(history, name)
        if not model.has_optimizer(name, int(history.steps[-1])):
            stuck[name] = onset, "outside" if history.meta.get("optimizers") else "unmoved"
        elif typical(rates[onset:]) == 0:
            if len(rates) - onset > len(rates) // 4:  # A schedule may well end at zero.
                stuck[name] = back_to_start(rates == 0, onset + 1), "zero rate"
        elif typical(updates.count[row]) > UPDATE_SAMPLE and sparse[row, onset:].any():
            continue  # The update's sample can miss the few rows that change.
        # An update too small for its weight's precision is another rule's matter.
        elif updates.dtypes[row] in ("float32", "float64") and _should_move(history, name, rates):
            stuck[name] = onset, "unmoved"
    left_out = all(onset == 0 and cause == "outside" for onset, cause in stuck.values())
    if not stuck or (left_out and is_probed_backbone(history, {*map(model.layer_of, stuck)})):
        return
    name = min(stuck, key=lambda other: stuck[other][0])
    onset, cause = stuck[name]
    why, advice = {
        "outside": (
            "it is in no optimizer",
            history.phrase(phrases.NOT_IN_OPTIMIZER),
        ),
        "zero rate": (
            "its learning rate is 0",
            "Stretch the schedule over the whole training: it has reached 0 too soon."
            if learning_rate(history, name)[:onset].any()
            else "Give its group a learning rate above 0.",
        ),
        "unmoved": (
            "nothing changes it",
            "Apply the optimizer's update to this very tensor.",
        ),
    }[cause]
    everything = len(stuck) == pushed.any(1).sum()
    yield Finding(
        kind="not_updated",
        severity="error" if everything else "warning",
        layer=None if everything else model.layer_of(name),
        step=int(history.steps[onset]),
        message=f"{name!r} gets gradients but never moves: {why}.",
        evidence={
            "grad_norm": typical(grads.norm[grads.index[name], onset:]),
            "parameters": list(stuck),
        },
        advice=advice,
    )


def _is_all_frozen(history: RunHistory) -> bool:
    """Tell whether a Keras model is fitted with every weight frozen, which Keras allows.

    A frozen model that gradients pass through serves another one, and is not meant.
    """
    frozen = frozen_layers(history)
    is_whole = not history.layer_filters
    is_fitted = history.meta.get("framework") == "keras" and bool(history.meta.get("optimizers"))
    is_idle = not (len(history.grid("grad")) or len(history.grid("activation_grad")))
    is_stuck = len(history.loss.steps) >= 15 and not has_fallen(history.loss, 0.02)
    return is_whole and is_fitted and is_idle and is_stuck and set(frozen.values()) == {True}


def _should_move(history: RunHistory, name: str, rates: Floats) -> bool:
    """Tell whether a weight's gradient and learning rate are large enough to change it."""
    grads, weights = history.grid("grad"), history.grid("weight")
    push = rates * np.fmin(grads.rms[grads.index[name]], 1)
    return typical((push / weights.aligned(weights.rms, [name])[0])[-10:]) > 1e-6


def _never_stepped(history: RunHistory) -> Iterator[Finding]:
    rows = history.rows_at(int(history.recorded_steps[0])) if len(history.recorded_steps) else []
    roots = [
        r for r in rows if r["kind"] == "activation_grad" and history.model.is_root(r["layer"])
    ]
    if len(history.steps) and any(row["call"] >= 7 for row in roots):
        yield Finding(
            kind="not_updated",
            severity="warning",
            step=int(history.recorded_steps[0]),
            message="Gradients are computed again and again, "
            "but the watched optimizer has never stepped.",
            evidence={"optimizer_steps": 0},
            advice=history.phrase(phrases.OPTIMIZER_NEVER_STEPS),
        )


def _loss_suffers(history: RunHistory, index: int, stop: int, ratios: Floats, raised: bool) -> bool:
    """Tell if the loss is the worse for the large updates that begin at this index."""
    loss, step = history.loss, int(history.steps[index])
    before, after = loss.between(step - 20, step + 1), loss.between(step + 1, stop)
    if not len(before) or not len(after):
        return False
    start, level = float(loss.values[0]), float(np.median(before[-5:]))
    if index > 3 and not raised and before[-1] - level > 0.5 * (after.max() - level):
        return False  # The loss jumped first, so the large step is its consequence.
    size = max(abs(start), abs(level), start - float(loss.values.min()), 1e-30)
    rise = (float(after.max()) - level - 3 * noise_of(before)) / size
    stretch = max(len(loss.values) // 5, 1)
    final = float(np.median(loss.values[-stretch:]))
    failed = final > level - 0.1 * size
    # What spoils the loss after it has recovered is another fault.
    later = loss.between(step + 1, np.inf)
    stretches = np.array_split(later, max(2 * len(later) // max(stretch, 20), 1))
    best = min(final, *(float(np.median(part)) for part in stretches))
    # The first steps of a layer that is new, or newly trained, need only do no lasting harm.
    is_new = index > 3 and not {step, step + 1}.isdisjoint(history.model.deliberate_changes())
    lost = best > level + (0.1 if is_new else -0.1) * size
    lost &= best > start - 0.95 * size  # A loss that is all but gone has no further to fall.
    window = ratios[:, index : min(index + 10, int(np.searchsorted(history.steps, stop - 1)))]
    usual_ratio, worst = (float(np.nanmax(across(window, q), initial=0)) for q in (0.5, 1))
    # A lone matrix, such as a soft prompt, is often meant to be written afresh.
    settled = len(ratios) > 1 and len(loss.between(step, np.inf)) >= 20
    stuck = usual_ratio > _REWRITTEN and failed
    # A ruined network still learns how common each class is, but little more.
    is_ruined = len(ratios) > 3 and usual_ratio > 4 * _REWRITTEN and final > level - 0.5 * size
    is_extreme = usual_ratio > 2 * _REWRITTEN or worst > 10 * _REWRITTEN
    if not loss_should_fall(history):
        # Nothing shows the harm here, so the steps must leave no doubt.
        return settled and usual_ratio > 2 * _REWRITTEN and not reward_rises(history)
    # Batches differ most while the loss is high, so a rise on the way to a good fit is their noise.
    converges = best < level - 0.75 * size
    if converges and not raised and rise <= 10 and (len(ratios) == 1 or not is_extreme):
        return False
    # A linear model cannot be ruined, and one batch's loss may be many times another's.
    if len(ratios) == 1 and not raised and (len(later) < 20 or final < level + 0.5 * size):
        return rise > 30
    return (
        (settled and (stuck or is_ruined))
        or rise > 10
        or (rise > 0.5 and (lost or raised or is_extreme))
    )


def update_too_large(history: RunHistory) -> Iterator[Finding]:
    """Find optimizer steps so large that the loss gets worse for them, or stays high."""
    if not goes_uphill(history):
        yield from list(_sudden_harm(history)) or _outgrown(history)


def _outgrown(history: RunHistory) -> Iterator[Finding]:
    """Find steps that are large beside the first weights, while the loss stays high.

    Under a warm-up the loss never jumps. The weights just grow until the steps are small beside
    them, and what they were set up with is lost.
    """
    names, _ = update_ratios(history)
    updates, weights, loss = history.grid("update"), history.grid("weight"), history.need_loss(2)
    sizes = weights.aligned(weights.rms, names)
    first = np.fmax(sizes[:, :1], _SMALLEST_START)
    ratio, growth = across(updates.aligned(updates.rms, names) / first), across(sizes / first)
    onset = first_stretch(ratio > 4 * _LARGE, ~np.isnan(ratio), 5)
    overall = progress(loss)
    if onset is None or overall is None or len(names) <= 3 or len(loss.steps) < 20:
        return
    outputs = across(history.grid("activation").rms, 1)
    swollen = history.steps[outputs > 100 * max(outputs[0], 1)]
    stalled = len(swollen) > 10 and not has_fallen(loss, 0.1, swollen[0])
    rewritten = np.nanmax(ratio) > _REWRITTEN and np.nanmax(growth) > 10
    if not (stalled or rewritten) or overall.gain > 0.5 or not loss_should_fall(history):
        return
    rates = learning_rate(history, names[0])
    yield Finding(
        kind="update_too_large",
        severity="error",
        step=int(history.steps[onset]),
        message=f"{_TOO_HIGH}One step changes the weights by up to {np.nanmax(ratio):.0%} of their "
        f"first size. They grow {np.nanmax(growth):,.0f}-fold, and the loss stays at "
        f"{overall.end:.3g}.",
        evidence={
            "update_ratio": float(np.nanmax(ratio)),
            "lr": float(rates.max()),
            "loss_start": overall.start,
            "loss_end": overall.end,
        },
        advice=rate_advice(history, names[0], 0, lower=True),
    )


def _sudden_harm(history: RunHistory) -> Iterator[Finding]:
    names, ratios = update_ratios(history)
    loss = history.need_loss(2)
    usual, largest = across(ratios), across(ratios, 1)
    # Over a quiet past, even a moderate step is out of all proportion.
    calm = np.array([typical(usual[max(i - 10, 0) : i]) for i in range(len(usual))])
    suspect = (
        (usual > _LARGE) | (largest > _REWRITTEN) | ((usual > 15 * calm) & (usual > _LARGE / 5))
    )
    jumped = np.append(False, usual[1:] > 5 * usual[:-1])
    for index in np.flatnonzero(suspect & (jumped | ~np.append(False, suspect[:-1])))[:20]:
        step, row = int(history.steps[index]), int(np.argmax(np.nan_to_num(ratios[:, index])))
        rates = learning_rate(history, names[row])
        leaps = np.append(False, (rates[1:] > 5 * rates[:-1]) & (rates[:-1] > 0))
        raised = bool(leaps[index])
        restarted = raised and rates[index] <= 1.1 * rates[:index].max()
        easing = index > 3 and usual[index] < calm[index] and largest[index] < _REWRITTEN
        # What follows a later leap of the rate is that leap's doing.
        stop = history.steps[index + 3 :][leaps[index + 3 :]].min(initial=step + 20) + 1
        if restarted or easing or not _loss_suffers(history, index, stop, ratios, raised):
            continue
        # A divergence builds up before its steps are large.
        growing = np.append(np.diff(usual) > 0.1 * usual[:-1], False)
        onset = index if raised else back_to_start(growing, index)
        if 0 < onset < index:
            onset += 1  # The step from which they grow is itself still sound.
        factor = 10 if usual[index] < _LARGE else 100
        alone = len(names) > 2 and largest[index] > factor * usual[index]
        ratio = float(largest[index] if alone else usual[index])
        is_rounding = _has_moment_underflowed(history, names[row], index, rates)
        yield Finding(
            kind="update_too_large",
            severity="error",
            layer=history.model.layer_of(names[row]) if alone else None,
            step=int(history.steps[onset]),
            message=("" if is_rounding else _TOO_HIGH)
            + f"One step changes the weights by {ratio:.0%} of their size, and the loss suffers.",
            evidence={
                "update_ratio": ratio,
                "lr": float(rates[index]),
                "loss_before": typical(loss.between(step - 20, step + 1)[-5:]),
                "loss_peak": float(loss.between(step + 1, step + 21).max()),
            },
            advice=history.phrase(_FLOAT16_ADAM, phrases.KEEP_WEIGHTS_WIDE)
            if is_rounding
            else rate_advice(history, names[row], onset, lower=True),
        )
        return


def _has_moment_underflowed(history: RunHistory, parameter: str, index: int, rates: Floats) -> bool:
    """Tell whether Adam's squared gradients have underflowed in a float16 weight.

    Sound Adam moves an element by about the learning rate at most, whatever the gradient's size.
    """
    updates = history.grid("update")
    row = updates.index[parameter]
    return (
        updates.dtypes[row] == "float16"
        and "adam" in optimizer_of(history, parameter)[0]
        and bool(updates.rms[row, index] > 10 * rates[index])
    )


def update_too_small(history: RunHistory) -> Iterator[Finding]:
    """Find optimizer steps too small for the model, or one of its layers, to learn."""
    yield from list(_all_too_slow(history)) or _one_group_too_slow(history)


def _one_group_too_slow(history: RunHistory) -> Iterator[Finding]:
    """Find a layer whose learning rate is so far below the others' that it stands still."""
    names, ratios = update_ratios(history)
    rates = np.array([learning_rate(history, name) for name in names])
    slow = (rates > 0) & (rates < 3e-4 * across(rates, 1)) & (ratios < _TINY / 20)
    for row in np.flatnonzero(slow.any(1)):
        onset = lasting(slow[row], ~np.isnan(ratios[row]), max(20, len(history.steps) // 2))
        if onset is not None and not is_warming_up(rates[row]):
            ratio = typical(ratios[row, onset:])
            yield Finding(
                kind="update_too_small",
                severity="warning",
                layer=history.model.layer_of(names[row]),
                step=int(history.steps[onset]),
                message=f"A step changes {names[row]!r} by {ratio:.1g} of its size, "
                "at a rate far below the other layers'.",
                evidence={"update_ratio": ratio, "lr": typical(rates[row, onset:])},
                advice=f"Raise its group's learning rate from {typical(rates[row, onset:]):.2g} "
                f"to {np.nanmax(rates):.2g}, that of the others.",
            )
            return


def _has_collapsed(rates: Floats, onset: int, gain: float) -> bool:
    """Tell whether the learning rate fell further or faster than a normal schedule lowers it.

    A schedule lowers it in stages, by a few powers of ten, once much has been learned.
    """
    left = typical(rates[onset:]) / np.nanmax(rates[: onset + 1], initial=0)
    at_once = (rates[1:] < 0.005 * rates[:-1]).any()
    return bool(left < 1e-3 and gain < 0.9 and (at_once or left < 2e-5 or gain < 0.3))


def _all_too_slow(history: RunHistory) -> Iterator[Finding]:
    """Find updates too small to lower the loss even if they pointed straight downhill."""
    names, ratios = update_ratios(history)
    updates, grads, loss = history.need("update", 10), history.need("grad"), history.need_loss(15)
    ratio = across(ratios, 0.9)
    reach = np.nansum(updates.norm * grads.aligned(grads.norm, updates.names), 0)
    size = np.maximum(np.abs(loss.at(history.steps)), noise_of(loss.values))
    rates = learning_rate(history, names[0])
    known = ~np.isnan(ratio) & (across(grads.norm, 1) > 0)
    onset = lasting((ratio < _TINY) & (reach < 1e-4 * size), known, max(10, len(ratio) * 2 // 5))
    if onset is None or is_warming_up(rates):
        return
    step = int(history.steps[onset])
    since, until = progress(loss, step), progress(loss, 0, step)
    if since is None or since.beyond_noise(0.02) or reward_rises(history):
        return
    # Having converged is no fault. A rate that collapsed long before the end is.
    if until and until.beyond_noise(0.02) and not _has_collapsed(rates, onset, until.gain):
        return
    why, advice = _why_too_slow(history, names[0], onset)
    yield Finding(
        kind="update_too_small",
        severity="warning",
        step=step,
        message=f"A step changes the weights by {typical(ratio[onset:]):.1g} of their size, "
        f"and the loss stays put.{why}",
        evidence={
            "update_ratio": typical(ratio[onset:]),
            "lr": typical(rates[onset:]),
            "loss_start": since.start,
            "loss_end": since.end,
        },
        advice=advice,
    )


def _why_too_slow(history: RunHistory, parameter: str, onset: int) -> tuple[str, str]:
    """Return a sentence on what keeps the steps small, if it is not just the rate, and advice."""
    rates, grads = learning_rate(history, parameter), history.grid("grad")
    peak, now = float(rates.max()), typical(rates[onset:])
    if now < 0.01 * peak:
        return (
            f" The learning rate has fallen from {peak:.2g} to {rates[onset]:.2g} by then.",
            "Stretch the schedule over the whole training, counted in the unit that advances it: "
            "batches or epochs.",
        )
    kind, settings = optimizer_of(history, parameter)
    eps, size = settings.get("eps", settings.get("epsilon")), typical(across(grads.rms)[onset:])
    total = np.sqrt(np.nansum(grads.norm[:, onset:].astype(np.float64) ** 2, 0))
    is_damped = isinstance(eps, float) and eps > 30 * size
    is_clipped = np.quantile(total, 0.1) > 0.99 * total.max()
    if is_clipped and 0 < total.max() < 0.01 and (is_damped or kind == "sgd"):
        return (
            f" The gradient's norm is {total.max():.2g} at every step, so it is clipped to that.",
            "Clip the gradient's norm at 1, after any loss scale has been taken out.",
        )
    if is_damped and kind != "adadelta":
        return (
            f" The optimizer's epsilon of {eps:.1g} swamps gradients of {size:.1g}.",
            f"Lower the optimizer's epsilon to {size / 100:.1g}.",
        )
    return "", rate_advice(history, parameter, onset, lower=False)
