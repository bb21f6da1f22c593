"""Learning-rate schedules that are stepped too often, too rarely or by the wrong signal."""

from collections.abc import Iterator

import numpy as np

from layerscope._diagnose.faults import warning
from layerscope._diagnose.finding import Finding
from layerscope._diagnose.history import RunHistory, ScalarCurve
from layerscope._diagnose.loss_progress import has_fallen, progress
from layerscope._diagnose.onsets import typical

_LEAST_STEPS = 50
_COLLAPSED = 0.01
_PER_EPOCH = "Call scheduler.step() once for each epoch, or count its period in steps."


def _scheduler_line(history: RunHistory) -> str | None:
    events = (cycle.find("scheduler") for cycle in history.wiring.cycles)
    return next((event.line for event in events if event), None)


def rate_collapse(history: RunHistory) -> Iterator[Finding]:
    """Find a rate that has all but vanished early in the run, with much still to learn."""
    rates = history.facts.get("lr")
    if rates is None or len(rates.steps) < _LEAST_STEPS:
        return
    steps, values = rates
    peak = int(values.argmax())
    alive = np.flatnonzero(values > _COLLAPSED * values[peak])
    if not len(alive) or alive[-1] > 0.55 * len(values):
        return
    gone = int(steps[alive[-1] + 1])
    before, overall = progress(history.loss, 0, gone), progress(history.loss)
    if overall is None or overall.gain > 0.9 or (before and has_fallen(history.loss, 0.3, gone)):
        return
    line = _scheduler_line(history)
    is_each_step = history.wiring.times("scheduler") > 0.8 * len(steps)
    why = f" scheduler.step() at {line} is called after every batch." if is_each_step else ""
    fell = int(steps[peak + np.argmax(values[peak:] < 0.1 * values[peak])])
    # Stages that end low are a choice. A rate of 0 means that the schedule has run out.
    if fell - steps[0] > 0.25 * len(steps) and values[-1] > 0:
        return
    yield warning(
        "update_too_small",
        fell,
        f"The learning rate has decayed from {values[peak]:.3g} to under 1% of that by step "
        f"{gone}, and the other {steps[-1] - gone:,} steps learn next to nothing.{why}",
        _PER_EPOCH
        if is_each_step
        else f"Stretch the schedule's decay over all {len(steps):,} steps.",
        lr=float(values[-1]),
        source=line,
    )


def schedule(history: RunHistory) -> Iterator[Finding]:
    """Find a scheduler whose steps do not fit what it counts, or what it is shown."""
    rates, optimizers = history.facts.get("lr"), history.wiring.optimizers
    if rates is None or len(rates.steps) < _LEAST_STEPS or len(optimizers) != 1:
        return
    for check in (_overrun, _held_back, _cut_while_improving):
        if fault := check(history, rates):
            step, message, advice = fault
            yield warning("schedule", step, message, advice, source=_scheduler_line(history))
            return


def _overrun(history: RunHistory, rates: ScalarCurve) -> tuple[int, str, str] | None:
    scheduler, calls = history.wiring.loop.get("scheduler", {}), history.wiring.times("scheduler")
    period = scheduler.get("T_max")
    if scheduler.get("type") != "CosineAnnealingLR" or not period or calls < 2 * period:
        return None
    is_each_step = calls > 0.8 * len(rates.steps)
    return (
        int(rates.steps[0]),
        f"The cosine schedule has T_max={period}, but scheduler.step() was called {calls:,} times"
        f"{', after every batch' if is_each_step else ''}, so the learning rate swings up and down "
        "instead of decaying.",
        _PER_EPOCH if is_each_step else f"Set T_max to {calls:,}.",
    )


def _held_back(history: RunHistory, rates: ScalarCurve) -> tuple[int, str, str] | None:
    """Check for a scheduler that is stepped too rarely to get through its warm-up, or never."""
    wiring, first = history.wiring, int(rates.steps[0])
    settings, calls = wiring.optimizers[0], wiring.times("scheduler")
    aim, highest = settings.get("max_lr", settings.get("initial_lr")), rates.values.max()
    is_constant = highest == rates.values.min()
    events = [event for cycle in wiring.cycles for event in cycle.events]
    if is_constant and calls and all(e.whom is None for e in events if e.what == "scheduler"):
        return (
            first,
            "The scheduler steps another optimizer than the one that trains, whose learning rate "
            f"stays at {highest:.3g}.",
            "Create the scheduler from the optimizer that you train with.",
        )
    if aim is None or history.status != "finished" or 2 * calls > len(rates.steps):
        return None
    if is_constant and not calls:
        return (
            first,
            "A scheduler was created, but scheduler.step() is never called, so the learning rate "
            f"stays at {highest:.3g}.",
            "Call scheduler.step() after optimizer.step().",
        )
    if highest < 0.5 * aim and rates.values[-1] == highest:
        return (
            first,
            f"The schedule counts batches, but scheduler.step() was called only {calls:,} times in "
            f"{len(rates.steps):,} steps, once for each epoch. So the warm-up never ends: the rate "
            f"reaches {highest:.3g} of {aim:.3g}.",
            "Call scheduler.step() after every optimizer.step().",
        )
    return None


def _cut_while_improving(history: RunHistory, rates: ScalarCurve) -> tuple[int, str, str] | None:
    scheduler = history.wiring.loop.get("scheduler", {})
    cuts = rates.steps[1:][np.diff(rates.values) < 0]
    if scheduler.get("type") != "ReduceLROnPlateau" or len(cuts) < 2:
        return None
    watched = history.validation_loss or history.loss
    until = watched.between(0, cuts[0])
    is_improving = len(until) >= 3 and typical(until[-max(len(until) // 3, 1) :]) < 0.9 * typical(
        until[len(until) // 3 : -max(len(until) // 3, 1)]
    )
    if not is_improving:
        return None
    other = "max" if scheduler.get("mode") == "min" else "min"
    is_each_step = history.wiring.times("scheduler") > 0.8 * len(rates.steps)
    return (
        int(cuts[0]),
        f"ReduceLROnPlateau, with mode={scheduler.get('mode')!r}, cuts the learning rate while the "
        "loss is still improving"
        + (", since it is stepped after every batch." if is_each_step else "."),
        "Step it once for each epoch, with the validation loss."
        if is_each_step
        else f"Set mode={other!r}, to match the metric that you give it.",
    )


def ascent(history: RunHistory) -> Iterator[Finding]:
    """Find updates that go up the gradient, and so raise the loss."""
    cosines, overall = history.facts.get("update_cosine"), progress(history.loss)
    if cosines is None or len(cosines.steps) < 2 or overall is None or overall.gain > 0:
        return
    if np.quantile(cosines.values, 0.25) > 0.3:
        is_asked = any(settings.get("maximize") for settings in history.wiring.optimizers)
        yield warning(
            "loss_sign",
            int(cosines.steps[0]),
            "The updates have the wrong sign: they go up the gradient, so they maximise the loss.",
            "Remove maximize=True." if is_asked else "Subtract the gradient, with a positive rate.",
            cosine=typical(cosines.values),
        )
