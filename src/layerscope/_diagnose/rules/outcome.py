"""How a run turned out: it crashed, it trained no step, or it learned nothing."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from layerscope._diagnose.finding import Finding
from layerscope._diagnose.history import RunHistory
from layerscope._diagnose.loss_progress import loss_should_fall, progress
from layerscope._diagnose.rules.outputs import classes
from layerscope._diagnose.weight_setup import (
    AT_RANDOM,
    frozen_layers,
    is_untrained,
    starts_at_zero,
    were_trained_before,
)
from layerscope._diagnose.wiring import Figures, average
from layerscope._util.text import listed

_LEAST_STEPS = 100
_NEAR_CHANCE = 0.05
_PREFLIGHT = (
    "Run layerscope preflight on the script, or pass probe=True, to test the model's wiring."
)


def crashed(history: RunHistory) -> Iterator[Finding]:
    """Find a run that an exception, a signal or ``stop_on`` ended, or that has not one step."""
    steps = history.facts["time"].steps if "time" in history.facts else history.steps[:0]
    end = int(steps[-1]) + 1 if len(steps) else None
    if history.status == "failed":
        what = f"with {history.error}" if history.error else "with an error"
        yield Finding(
            kind="crashed",
            severity="error",
            step=end,
            message=f"The training ended {what}, after {len(steps):,} steps.",
            evidence={"error": history.error} if history.error else {},
            advice="Read the traceback in the training's own output.",
        )
    elif history.status == "interrupted" and not history.error:
        yield Finding(
            kind="crashed",
            severity="error",
            step=end,
            message=f"The process was killed or crashed, after {len(steps):,} steps.",
            advice="Look in the job's or the kernel's log for why, such as a lack of memory.",
        )
    elif history.status == "interrupted":
        yield Finding(
            kind="interrupted",
            severity="info",
            step=end,
            message=f"The process was stopped by {history.error}, after {len(steps):,} steps.",
            advice="If nobody cancelled the job, look in its log for a time limit or a preemption.",
        )
    elif history.status == "stopped":
        cause = history.error or "a finding"
        yield Finding(
            kind="interrupted",
            severity="info",
            step=end,
            message=f"stop_on ended the training because of {cause}, after {len(steps):,} steps.",
            evidence={"stop_on": history.error} if history.error else {},
            advice="Mend that fault, or leave its kind out of stop_on.",
        )
    elif history.status == "finished" and not len(steps) and not len(history.recorded_steps):
        yield Finding(
            kind="no_steps",
            severity="error",
            message="The run ended without a single training step.",
            advice="Train the watched model while the recorder is open.",
        )


def _is_supervised(history: RunHistory) -> bool:
    """Tell whether the loss should fall, as those of GANs and reinforcement learning need not."""
    return (
        len(history.meta.get("optimizers", ())) <= 1
        and loss_should_fall(history)
        and not history.wiring.is_bootstrapped
    )


def _at_chance(history: RunHistory) -> str | None:
    """Return words for a model that does no better than one that ignores its input."""
    if series := history.wiring.targets():
        scored = [[window for window in windows if "baseline" in window] for windows in series]
        words = [_no_better_than_constant(history, windows, len(series) == 1) for windows in scored]
        return words[0] if all(words) else None
    overall, count = progress(history.loss), classes(history)
    if overall and count and abs(overall.end / np.log(count) - 1) < _NEAR_CHANCE:
        return (
            f"The loss ends at {overall.end:.3g}, "
            f"and guessing among {count:,} classes gives {np.log(count):.3g}."
        )
    return None


def _no_better_than_constant(
    history: RunHistory, windows: list[Figures], is_whole_loss: bool
) -> str | None:
    # With a large vocabulary, learning how common each token is takes hundreds of steps.
    patience = min(max((window.get("classes", 0) for window in windows), default=0) / 10, 1000)
    if len(windows) < 3 or windows[-1]["step"] < patience:
        return None
    ends = windows[-1:] if windows[-1]["batches"] >= 32 else windows[-2:]
    loss, baseline = average(ends, "loss"), average(ends, "baseline")
    constant = f"always giving the same answer has {baseline:.3g}."
    held_out = history.validation_loss if is_whole_loss else None
    if held_out and len(held_out.values) > 3 and windows[0]["kind"] != "values":
        best, first = held_out.values.min(), history.loss.values[:1]
        # The logged losses must be on the scale of the one that the data record saw.
        is_comparable = len(first) and 0.7 < first[0] / max(windows[0].get("loss", 0), 1e-9) < 1.5
        if is_comparable and best > (1 - _NEAR_CHANCE / 2) * baseline and loss < 1.1 * baseline:
            return (
                "The model has learned nothing that carries over: its validation loss is never "
                f"below {best:.3g}, and {constant}"
            )
    steps = history.loss.steps
    late = progress(history.loss, steps[len(steps) // 2]) if len(steps) else None
    is_falling = late is not None and late.beyond_noise(0.05)
    # A slow learner passes the level of guessing on its way down.
    latest, levels = (
        np.array([average([w], k) for w in windows[-3:]]) for k in ("loss", "baseline")
    )
    if np.ptp(levels) > 0.1 * baseline:
        latest /= levels  # A rare class makes both vary from window to window.
    is_passing = (latest[1:] < 0.99 * latest[:-1]).all()
    if is_falling or is_passing or not loss > (1 - _NEAR_CHANCE) * baseline > 0:
        return None
    return (
        f"The model has learned nothing from its input: its loss ends at {loss:.3g}, and {constant}"
    )


def plateau(history: RunHistory) -> Iterator[Finding]:
    """Find a run that has clearly learned nothing, and note a loss that does not fall."""
    overall = progress(history.loss)
    steps = history.facts["time"].steps if "time" in history.facts else history.loss.steps
    # A run that goes on may yet leave the plateau on which many begin.
    goes_on = history.status == "running" or history.reader.last_step is not None
    if len(steps) < _LEAST_STEPS * (3 if goes_on else 1):
        return
    message = _at_chance(history)
    is_clear = message is not None
    if message is None:
        if overall is None or len(history.loss.steps) < _LEAST_STEPS or overall.beyond_noise(0.01):
            return
        message = "The loss has not fallen by more than its noise."
        # A model that was trained before may rightly stay where it is.
        is_new = any(is_untrained(history, name) for name in history.grid("weight").names)
        is_steady = overall.error < 0.03 * overall.size and history.loss.values.min() > 0
        is_clear = is_new and is_steady and not history.wiring.targets()
    evidence: dict[str, Any] = {}
    if overall:
        evidence = {"loss_start": overall.start, "loss_end": overall.end}
    yield Finding(
        kind="plateau",
        severity="warning" if is_clear and _is_supervised(history) else "info",
        step=int(steps[0]),
        message=message,
        evidence=evidence,
        advice=_advice(history, evidence),
    )


def _advice(history: RunHistory, evidence: dict[str, Any]) -> str:
    zero, layers = starts_at_zero(history), frozen_layers(history)
    if 2 * sum(zero.values()) > max(len(zero), 2):
        return f"Most layers start at zero, so their units all learn alike. {AT_RANDOM}"
    if frozen := [layer for layer in layers if layers[layer]]:
        evidence["frozen_layers"] = frozen
        if were_trained_before(history, frozen):
            return f"Unfreeze {listed(frozen, 3)}: what they were trained on does not carry over."
        return (
            f"Unfreeze {listed(frozen, 3)}: they are frozen at random weights, so any pretrained "
            "weights were not loaded, or were initialised again."
        )
    if not history.wiring.probes and history.meta.get("framework") != "jax":
        return _PREFLIGHT
    if any(not result["holds"] for result in history.wiring.results("fit")):
        return "A copy of the model cannot even fit one batch, so look at its last layers."
    return "The model's wiring shows no fault, so look at some inputs beside their labels."
