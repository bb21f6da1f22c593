"""Finds gradients and updates that a narrow number format rounds away, and a failing loss scale."""

from collections.abc import Iterator

import numpy as np

from layerscope._diagnose import phrases
from layerscope._diagnose.finding import Finding
from layerscope._diagnose.history import RunHistory
from layerscope._diagnose.learning_rates import is_warming_up, learning_rate
from layerscope._diagnose.loss_progress import has_fallen
from layerscope._diagnose.onsets import across, first_stretch, lasting, typical
from layerscope._util.text import counted

# Sixteen times float16's smallest value: below it, under four bits are left.
_FLOAT16_FLOOR = 2.0**-20
_MOSTLY_LOST = 0.55


def precision_loss(history: RunHistory) -> Iterator[Finding]:
    """Find gradients that underflow float16, or updates too small to change a 16-bit weight."""
    yield from list(_underflow(history)) or list(_rounded_updates(history)) or _stuck_gains(history)


def _has_converged_by(history: RunHistory, step: int) -> bool:
    """Tell whether the loss has halved before a step, after which tiny gradients are no fault."""
    return has_fallen(history.loss, 0.5, stop=step)


def _underflow(history: RunHistory) -> Iterator[Finding]:
    back = history.grid("activation_grad")
    rows = [row for row, dtype in enumerate(back.dtypes) if dtype == "float16"]
    if not rows:
        return
    scale = history.facts["loss_scale"].at(history.steps) if "loss_scale" in history.facts else 1.0
    surviving = (
        np.where(back.zero_share[rows] < 1, back.abs_mean[rows] / (1 - back.zero_share[rows]), 0)
        * scale
    )
    surviving = np.where(np.isnan(back.count[rows]), np.nan, surviving)
    # A zero-initialised layer also sends back zeros, but beside gradients of a normal size.
    level = across(np.where(surviving > 0, surviving, np.nan))
    level = np.where(np.isnan(level), across(surviving, 1), level)
    known = ~np.isnan(level)
    onset = first_stretch(level < _FLOAT16_FLOOR, known, min(10, max(int(known.sum()), 1)))
    if onset is None or _has_converged_by(history, int(history.steps[onset])):
        return
    window = slice(onset, onset + 10)
    yield Finding(
        kind="precision_loss",
        severity="warning",
        step=int(history.steps[onset]),
        message="The gradients are too small for float16, and underflow to zero or a few bits.",
        evidence={
            "typical_gradient": typical(level[window]),
            "smallest_float16": 2.0**-24,
            "zero_share": typical(across(back.zero_share[rows])[window]),
        },
        advice=history.phrase(phrases.GRADIENT_UNDERFLOWS),
    )


def _rounded_updates(history: RunHistory) -> Iterator[Finding]:
    updates, grads = history.need("update", 5), history.need("grad")
    rows = [
        row
        for row, name in enumerate(updates.names)
        if updates.dtypes[row] not in ("float32", "float64")
        and history.model.is_matrix(name)
        and history.model.state(name, int(history.steps[-1])).get("optimizer", 0) is not None
    ]
    if not rows:
        return
    pushed = 1 - grads.aligned(grads.zero_share, [updates.names[row] for row in rows])
    lost = across(np.where(pushed > 0.1, 1 - (1 - updates.zero_share[rows]) / pushed, np.nan))
    onset = lasting(lost > _MOSTLY_LOST, ~np.isnan(lost), max(5, len(lost) // 2))
    if onset is None or _has_converged_by(history, int(history.steps[onset])):
        return
    # Adam's first steps are its largest, and hide a loss that was there from the start.
    onset = 0 if history.steps[onset] - history.steps[0] < 20 else onset
    dtype = updates.dtypes[rows[0]]
    yield Finding(
        kind="precision_loss",
        severity="warning",
        step=int(history.steps[onset]),
        message=f"{typical(lost[onset:]):.0%} of the updates are too small to change a {dtype} "
        "weight, and are lost.",
        evidence={"lost_share": typical(lost[onset:]), "dtype": dtype},
        advice=history.phrase(phrases.UPDATES_ROUNDED_AWAY),
    )


def _stuck_gains(history: RunHistory) -> Iterator[Finding]:
    """Find the gains of norm layers that stand still in 16 bits, while other weights move.

    Gains are near 1, where a format's numbers lie far wider apart than near a matrix's values.
    """
    updates, grads, weights = (history.need(kind) for kind in ("update", "grad", "weight"))
    model, last = history.model, int(history.steps[-1])
    known = (grads.aligned(grads.norm, updates.names) > 0) & (across(updates.norm, 1) > 0)
    sizes = weights.aligned(weights.rms, updates.names)[:, 0]
    gains = [
        row
        for row, name in enumerate(updates.names)
        if updates.dtypes[row] in ("bfloat16", "float16")
        and "norm" in model.type_of(updates.layers[row]).lower()
        and not name.endswith(("bias", "beta"))
        and sizes[row] > 0.1
        and known[row].sum() >= 20
        and model.has_optimizer(name, last)
    ]
    stuck = [row for row in gains if np.nanmean(updates.zero_share[row, known[row]]) > 0.999]
    if 2 * len(stuck) <= len(gains):
        return
    row = stuck[0]
    rates, dtype = learning_rate(history, updates.names[row]), updates.dtypes[row]
    if (rates == 0).all() or is_warming_up(rates):
        return
    gap = 2 ** np.floor(np.log2(sizes[row])) * (2.0**-7 if dtype == "bfloat16" else 2.0**-10)
    yield Finding(
        kind="precision_loss",
        severity="warning",
        layer=updates.layers[row],
        step=int(history.steps[np.argmax(known[row])]),
        message=f"The gains of {counted(len(stuck), 'norm layer')} get gradients but do not move: "
        f"near {sizes[row]:.2g}, {dtype} numbers are {gap:.1g} apart, so each update is rounded "
        "away.",
        evidence={"dtype": dtype, "layers": [updates.layers[row] for row in stuck]},
        advice=history.phrase(phrases.UPDATES_ROUNDED_AWAY),
    )


def loss_scale_collapse(history: RunHistory) -> Iterator[Finding]:
    """Find a loss scaler that keeps skipping steps until its scale falls below 1."""
    scale = history.facts.get("loss_scale")
    if scale is None or not (scale.values < 1).any():
        return
    low = int(np.argmax(scale.values < 1))
    peak = low - int(np.argmax(scale.values[low::-1]))
    if scale.values[peak] >= 256 and np.isin(scale.steps[low:], history.skipped_steps).sum() >= 3:
        yield Finding(
            kind="loss_scale_collapse",
            severity="warning",
            step=int(scale.steps[peak]),
            message="The loss scale has fallen below 1, so the gradients overflow even unscaled.",
            evidence={
                "scale_before": float(scale.values[peak]),
                "lowest_scale": float(scale.values.min()),
                "skipped_steps": len(history.skipped_steps),
            },
            advice="Compute in bfloat16, which has the range of float32 and needs no loss scale.",
        )
