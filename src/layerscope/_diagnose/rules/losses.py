"""Faults that show in the loss curve: spikes, divergence and overfitting."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from layerscope._diagnose.finding import Finding
from layerscope._diagnose.grid import Floats
from layerscope._diagnose.history import RunHistory
from layerscope._diagnose.learning_rates import goes_uphill, rate_advice, update_ratios
from layerscope._diagnose.loss_progress import loss_should_fall, noise_of, progress
from layerscope._diagnose.onsets import across, back_to_start, lasting, typical
from layerscope._diagnose.phrases import kept_samples

_WINDOW = 40
_SIGMAS = 8.0
_RATIO_SIGMAS = 6.5
# One element's share of the squared gradient. A confident wrong class splits it over two.
_ONE_SAMPLE = 0.4


def _is_spike(history: RunHistory, index: int, gained: float) -> tuple[float, float] | None:
    """Return the level before a spike and its height, if it stands far above the loss's own noise.

    A ratio to the level alone would not do: near zero, any hard batch triples the loss.
    """
    values = history.loss.values
    before = values[max(index - _WINDOW, 0) : index]
    level = float(np.median(before[-10:]))
    height = float(values[index : index + 5].max()) - level
    ahead = values[index:][: 3 * _WINDOW]
    back_down = np.flatnonzero(ahead[int(np.argmax(ahead[:5])) :] < level + 0.3 * height)
    if not len(back_down) and len(ahead) > 10:
        return None  # A new level, not a spike.
    after = ahead[back_down[0] + 5 :][:_WINDOW] if len(back_down) else ahead[:0]
    jumps = np.concatenate([np.diff(before), np.diff(after)])
    noise = max(noise_of(before[-20:]), 1.05 * float(np.median(np.abs(jumps))))
    # The same bad batch, met again, is no part of the noise.
    jumps = np.where(np.abs(jumps - height) < 0.25 * height, 0, jumps)
    # Heavy tails show as other large jumps nearby. One or two more spikes are allowed for.
    rival = float(np.sort(jumps)[-min(1 + len(jumps) // 25, len(jumps))])
    size = max(gained, abs(level))
    abrupt = level + height - before[-1] > 0.7 * height
    stands_out = height > max(_SIGMAS * noise, 3 * rival, 0.15 * size)
    is_huge = height > max(2 * size, 4 * float(jumps.max()))
    rare = not _is_often_as_high(before, level, height)
    outlier = is_huge or _is_outlier_by_ratio(np.concatenate([before, after]), level, height)
    if abrupt and stands_out and rare and outlier:
        return level, height
    # One hard batch can set a fit back a little too, but then the loss jumps before the weights.
    if abrupt and _undoes_a_fit(before, ahead, gained):
        is_vast = np.median(ahead[:5]) > 100 * level
        is_first = values[index - 1] <= before[:-1].max()
        if is_vast or (is_first and _did_weights_jump(history, int(history.loss.steps[index]))):
            return level, height
    return None


def _undoes_a_fit(before: Floats, ahead: Floats, gained: float) -> bool:
    """Tell whether a very low loss rises many times over for some steps."""
    if len(before) < 20 or len(ahead) < 5 or before.min() <= 0:
        return False
    lasts = np.median(ahead[:5]) > max(5 * np.median(before), 1.5 * before.max())
    return bool(lasts and ahead[:5].max() > max(4 * before.max(), 0.02 * gained))


def _is_often_as_high(before: Floats, level: float, height: float) -> bool:
    """Tell whether the loss has often been this high, as when several tasks take turns."""
    since_low = before[int(np.argmax(before < level + 0.2 * height)) :]
    return bool(np.mean(since_low > level + 0.4 * height) > 0.2)


def _is_outlier_by_ratio(around: Floats, level: float, height: float) -> bool:
    """Tell whether a spike also stands out on a log scale.

    A positive loss that a few samples dominate is noisy by factors, not by amounts.
    """
    if around.min() <= 0:
        return True
    return bool(np.log1p(height / level) > _RATIO_SIGMAS * noise_of(np.log(around)))


def _find_spikes(history: RunHistory) -> list[tuple[int, float, float]]:
    """Return each spike's index, the level before it, and its height."""
    values = history.loss.values
    level = pd.Series(values).rolling(10).median().shift().to_numpy()
    noise = (
        pd.Series(np.abs(np.diff(values, prepend=values[0])))
        .rolling(20, 9)
        .median()
        .shift()
        .to_numpy()
    )
    raised = values - level > 4 * noise
    candidates = np.flatnonzero(raised)
    candidates = np.sort(candidates[np.argsort((level - values)[candidates])[:200]])
    start = float(np.median(values[:3]))
    spikes: list[tuple[int, float, float]] = []
    for index in candidates.tolist():
        if spikes and index - spikes[-1][0] < 10:
            continue
        spike = _is_spike(history, index, start - level[index])
        if spike and values[index] - spike[0] > 0.2 * spike[1]:
            spikes.append((back_to_start(raised, index), *spike))
    return spikes


def _is_new_task(history: RunHistory, index: int, level: float, height: float) -> bool:
    """Tell whether a jump in the loss looks like new data, targets or terms, and so is no fault.

    Those are learned bit by bit, while a bad batch ends all at once. Harm to the weights heals
    slowly too, but then the weights show it.
    """
    excess = history.loss.values[index : index + _WINDOW] - level
    high = int(np.argmax(np.append(excess, 0) < 0.25 * height))
    kept = excess[1 : high + 1] / excess[: len(excess) - 1][:high]
    gradual = high >= 3 and kept.min() > 0.35 and excess[0] > 0.6 * height
    # A loss that is weighted anew stays up, and its noise grows with it.
    lifted = len(excess) >= 15 and excess[:20].min() > 0 and height < 3 * abs(level)
    lifted = lifted and np.median(excess[10:20]) > 0.15 * height
    step = int(history.loss.steps[index])
    lifted = lifted or (height < 3 * abs(level) and _has_gradient_risen(history, step))
    return bool(gradual or lifted) and not _did_weights_jump(history, step)


def _has_gradient_risen(history: RunHistory, step: int) -> bool:
    """Tell whether the output's gradient stays larger after a step, as under a rescaled loss."""
    back = history.grid("activation_grad")
    norms = across(back.norm[[history.model.is_root(layer) for layer in back.layers]], 1)
    now = int(np.searchsorted(history.steps, step))
    before, after = norms[max(now - 10, 0) : now], norms[now + 5 : now + 25]
    return len(after) >= 10 and typical(after) > 1.4 * typical(before)


def _did_weights_jump(history: RunHistory, step: int) -> bool:
    """Tell whether the weights moved unusually far just before a step, or were changed by hand."""
    updates, weights = history.grid("update"), history.grid("weight")
    now = int(np.searchsorted(history.steps, step))
    held = [history.model.has_optimizer(name, step) for name in updates.names]
    if not any(held) or not 4 <= now < len(history.steps):
        return False
    moves = across(updates.norm[held, max(now - 20, 0) : now])
    sizes = weights.aligned(weights.norm, updates.names)[held]
    # A weight's norm cannot change by more than its updates, unless something else changed it.
    allowed = 2 * (history.steps[now] - history.steps[now - 1]) * updates.norm[held, now - 1]
    changed_by_hand = np.abs(sizes[:, now] - sizes[:, now - 1]) > allowed + 0.01 * sizes[:, now]
    return bool(moves[-3:].max() > 3 * moves[:-3].max() or (changed_by_hand & (allowed > 0)).any())


def _target_refreshes(history: RunHistory) -> set[int]:
    """Return the steps that follow an occasional change of weights that no optimizer holds.

    That is how a target network is refreshed in reinforcement learning.
    """
    updates, last = history.grid("update"), int(history.recorded_steps.max(initial=0))
    outside = [not history.model.has_optimizer(name, last) for name in updates.names]
    moved = np.asarray((updates.norm[outside] > 0).any(0))
    if 2 * moved.sum() >= len(history.steps):
        return set()
    refreshes = set((history.steps[moved] + 1).tolist())
    # A change between two recorded steps may have come in any step between them.
    weights, steps = history.grid("weight"), history.steps
    loose = [not history.model.has_optimizer(name, last) for name in weights.names]
    changed = (np.abs(np.diff(weights.norm[loose])) > 0).any(0) & (np.diff(steps) > 1)
    for index in np.flatnonzero(changed & ~moved[:-1]):
        refreshes.update(range(steps[index] + 1, steps[index + 1] + 1))
    return refreshes


def _follows_restart(history: RunHistory, step: int) -> bool:
    """Tell whether the learning rate has just jumped back up, as in a warm restart."""
    rates = history.facts.get("lr")
    if rates is None:
        return False
    earlier, lately = rates.between(0, step - 5), rates.between(step - 5, step + 1)
    return len(lately) > 1 and 2 * lately[:-1].min() < lately[-1] <= 1.1 * earlier.max(initial=0)


def _is_passing_rise(history: RunHistory, index: int, level: float, height: float) -> bool:
    """Tell whether the loss swells a little over several steps, and then falls below its old level.

    Parts of a model that chase each other do that, such as an encoder and its codebook.
    """
    ahead = history.loss.values[index : index + _WINDOW]
    is_smooth = np.diff(ahead[:6], prepend=level).max() < 0.35 * height
    is_gain = ahead.max() < 4 * level and np.median(ahead[-5:]) < 0.75 * level
    step = int(history.loss.steps[index])
    return bool(is_smooth and is_gain) and not _did_weights_jump(history, step)


def _are_epoch_starts(history: RunHistory, spikes: list[tuple[int, float, float]]) -> bool:
    """Tell whether spikes come at fixed intervals and stay far below an untrained model's loss.

    A state that is reset does that. A batch with wrong targets would reach that loss.
    """
    gaps = np.diff([history.loss.steps[index] for index, _, _ in spikes])
    is_low = all(level + height < 0.5 * history.loss.values[0] for _, level, height in spikes)
    return len(gaps) >= 2 and is_low and not (gaps % gaps.min()).any()


def _is_one_hard_sample(history: RunHistory, index: int, level: float, height: float) -> bool:
    """Tell whether a single sample accounts for a spike, which is normal in heavy-tailed data."""
    if height > 50 * abs(level) and height > 2 * abs(history.loss.values[0]):
        return False  # No tail is that long: the sample is corrupt.
    shares = [
        max(-row["min"], row["max"]) ** 2 / (row["count"] * (row["mean"] ** 2 + row["std"] ** 2))
        for row in history.rows_at(int(history.loss.steps[index]))
        if row["kind"] == "activation_grad"
        and history.model.is_root(row["layer"])
        and row["count"] >= 4 * (row["units"] or 1)
        and (row["std"] or 0) > 0
    ]
    return max(shares, default=0) > _ONE_SAMPLE


def loss_spike(history: RunHistory) -> Iterator[Finding]:
    """Find a sudden jump in the loss, far beyond its noise. A harmless one is only noted."""
    steps = history.need_loss(15).steps
    spikes = _find_spikes(history)
    changes = history.model.deliberate_changes() | _target_refreshes(history)
    expected = [
        spike
        for spike in spikes
        if any(0 <= steps[spike[0]] - step <= 2 for step in changes)
        or _follows_restart(history, int(steps[spike[0]]))
        or _is_new_task(history, *spike)
        or _is_passing_rise(history, *spike)
    ]
    faults = [spike for spike in spikes if spike not in expected]
    # Only a few are read, since each costs a look into the store.
    if (
        not loss_should_fall(history)
        or _are_epoch_starts(history, faults)
        or (len(faults) <= 5 and all(_is_one_hard_sample(history, *spike) for spike in faults))
    ):
        expected, faults = spikes, []
    if not spikes:
        return
    index, before, height = (faults or expected)[0]
    step = int(steps[index])
    evidence = {
        "loss_before": before,
        "loss_peak": before + height,
        "steps": [int(steps[s[0]]) for s in faults or expected],
    }
    why, advice = (
        " Neither the inputs' size nor the weights changed unusually.",
        "Correct the targets of that step's batch.",
    )
    if _did_weights_jump(history, step):
        why = " The weights moved unusually far just before."
        advice = f"Go back to the weights and the optimizer's state from before step {step - 3}."
    elif not (len(history.grid("update")) and step in history.steps):
        why, advice = "", "Record that step with the default options, to see what changed in it."
    inputs = history.grid("input")
    for row, name in enumerate(inputs.names):
        size = inputs.rms[row, history.steps == step]
        if len(size) and size[0] > 5 * typical(inputs.rms[row]) > 0:
            evidence["input_times_usual"] = float(size[0]) / typical(inputs.rms[row])
            why = f" Its input {name} is {evidence['input_times_usual']:,.0f} times the usual size."
            advice = "Drop or rescale the outliers in that step's batch."
    if not faults:
        advice = "That is to be expected, if it recovers."
    # The onset may lie a little before the step that stood out in training.
    if kept := [other for other in sorted(history.kept_spikes) if step <= other < step + 5]:
        evidence["incident_step"] = kept[0]
        advice += f" {kept_samples(kept[0])}"
    yield Finding(
        kind="loss_spike",
        severity="warning" if faults else "info",
        step=step,
        message=f"The loss jumps from {before:.3g} to {before + height:.3g}, "
        + (
            f"far beyond its usual noise.{why}"
            if faults
            else "as on one hard sample, or when the model, its task or its rate is changed."
        ),
        evidence=evidence,
        advice=advice,
    )


def divergence(history: RunHistory) -> Iterator[Finding]:
    """Find a loss that climbs and ends far above where it began, as when its sign is wrong."""
    loss = history.need_loss(15)
    overall = progress(loss) if loss_should_fall(history) else None
    # A bootstrapped loss grows with the values that are learned, but not without bound.
    if overall and history.wiring.is_bootstrapped and overall.end < 100 * abs(overall.start):
        return
    if overall is None or overall.end - overall.start < max(
        2 * abs(overall.start), 6 * overall.error
    ):
        return
    onset = lasting(
        loss.values > overall.start + 0.5 * abs(overall.start), np.isfinite(loss.values), 10
    )
    late = None if onset is None else progress(loss, loss.steps[onset] + 2)
    # A loss that was rescaled, or gained a term, jumps once and then falls again.
    if onset is not None and late is not None and late.end > late.start + abs(late.start):
        yield Finding(
            kind="divergence",
            severity="warning",
            step=int(loss.steps[onset]),
            message=f"The loss climbs from {overall.start:.3g} to {overall.end:.3g}.",
            evidence={"loss_start": overall.start, "loss_end": overall.end},
            advice=_against_divergence(history, int(loss.steps[onset])),
        )


def _against_divergence(history: RunHistory, step: int) -> str:
    """Advise a lower rate if the steps are large, since small ones climb only if they aim to."""
    if len(history.grid("update")) and len(history.grid("weight")) and len(history.steps) > 1:
        names, ratios = update_ratios(history)
        index = min(int(np.searchsorted(history.steps, step)), len(history.steps) - 1)
        if typical(across(ratios)[index : index + 10]) > 0.05 and not goes_uphill(history):
            return rate_advice(history, names[0], index, lower=True)
    return "Reverse the sign of what is minimised: the steps lead steadily uphill."


def overfitting(history: RunHistory) -> Iterator[Finding]:
    """Note a validation loss that rises while the training loss still falls."""
    held_out = history.validation_loss
    if held_out is None or not np.isfinite(held_out.values).all():
        return
    best = int(np.argmin(held_out.values))
    lowest, since = float(held_out.values[best]), held_out.values[best + 1 :]
    training = progress(history.loss, held_out.steps[best])
    worse = len(since) >= 3 and since[-3:].min() - lowest > max(0.1 * abs(lowest), noise_of(since))
    if worse and training and training.beyond_noise(0.05):
        yield Finding(
            kind="overfitting",
            severity="info",
            step=int(held_out.steps[best]),
            message="The validation loss rises while the training loss goes on falling.",
            evidence={"best_validation_loss": lowest, "last_validation_loss": float(since[-1])},
            advice=f"Use the weights from step {held_out.steps[best]}.",
        )
