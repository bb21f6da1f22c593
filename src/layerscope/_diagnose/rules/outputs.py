"""Finds a last activation that does not suit the loss, such as a softmax before a cross-entropy."""

from collections.abc import Iterator

import numpy as np

from layerscope._diagnose.finding import Finding
from layerscope._diagnose.grid import Floats
from layerscope._diagnose.history import RunHistory
from layerscope._diagnose.onsets import typical
from layerscope._diagnose.phrases import ONE_UNIT, RAW_SCORES

_SOFTMAXES = {"Softmax", "LogSoftmax"}
# The names under which Keras's losses are among the operations that use an output.
_BINARY, _CATEGORICAL, _ON_LOGITS = "BinaryCrossentropy", "CategoricalCrossentropy", "WithLogits"

# A message and its advice.
_Fault = tuple[str, str]


def _outputs(history: RunHistory) -> list[int]:
    grid = history.grid("activation")
    return [row for row, layer in enumerate(grid.layers) if history.model.is_root(layer)]


def _losses(history: RunHistory, name: str) -> list[str]:
    return [op for op in history.model.flow(name, "ops") if _BINARY in op or _CATEGORICAL in op]


def _softmax_loss_steps(history: RunHistory, name: str) -> Floats:
    """Return 1 for each step whose gradient is that of a softmax cross-entropy, and else 0.

    That gradient sums to 0, and its sizes to 2 (1 - p), where -log p is the loss.
    """
    back = history.grid("activation_grad")
    if name not in back.index or not len(history.loss.steps):
        return np.zeros(0)
    row = back.index[name]
    expected = 2 * (1 - np.exp(-history.loss.at(history.steps)))
    fits = np.abs(back.abs_mean[row] * back.count[row] - expected) < 0.15 * expected
    balanced = np.abs(back.mean[row]) < 2e-3 * back.abs_mean[row]
    known = np.isin(history.steps, history.loss.steps) & ~np.isnan(back.mean[row])
    steps: Floats = (fits & balanced)[known].astype(np.float64)
    return steps


def classes(history: RunHistory) -> int | None:
    """Return how many classes the model chooses among, if it is plainly a classifier."""
    grid, rows = history.grid("activation"), _outputs(history)
    if len(rows) != 1:
        return None
    name, units = grid.names[rows[0]], typical(grid.units[rows[0]])
    losses = "".join(_losses(history, name))
    if _BINARY in losses:
        return 2
    chooses = _CATEGORICAL in losses or typical(_softmax_loss_steps(history, name)) == 1
    is_softmax = "softmax" in history.model.made_by(name, grid.layers[rows[0]])
    return int(units) if (chooses or is_softmax) and units > 1 else None


def _range(history: RunHistory, kind: str, name: str, step: int) -> tuple[float, float, int]:
    """Return a tensor's least and greatest value, and its size."""
    for row in history.rows_at(step):
        if (row["kind"], row["name"]) == (kind, name) and None not in (row["min"], row["max"]):
            return row["min"], row["max"], row["count"]
    return np.nan, np.nan, 0


def _has_sigmoid_in_loss(history: RunHistory, name: str, step: int) -> bool:
    """Tell whether the gradient at an output fits a loss that applies a sigmoid of its own.

    Such a loss's gradient is (sigmoid(output) - label) / count, for labels of 0 and 1.
    """
    low, high = 1 / (1 + np.exp(-np.array(_range(history, "activation", name, step)[:2])))
    least, most, count = _range(history, "activation_grad", name, step)
    return all(low - 0.005 < value < high + 0.005 for value in (least * count + 1, most * count))


def _follows_softmax(history: RunHistory, row: int) -> bool:
    model, grid = history.model, history.grid("activation")
    for name, layer in zip(grid.names[:row][::-1], grid.layers[:row][::-1], strict=True):
        uses = set(model.flow(name, "ops"))
        if model.made_by(name, layer) == "softmax" and uses and uses <= _SOFTMAXES:
            return True
        if model.has_parameters(layer) and not model.is_root(layer):
            break
    return False


def _one_unit(history: RunHistory, row: int, made_by: str) -> _Fault | None:
    """Check for a softmax or a categorical loss over a single unit."""
    grid = history.grid("activation")
    losses = _losses(history, grid.names[row])
    # Further outputs may be attention weights, which can rightly be over a single key.
    is_scored = losses or len(_outputs(history)) == 1
    # The mean of a softmax is 1 / units, but a fast kernel can round it to just under 1.
    if made_by == "softmax" and is_scored and typical(grid.mean[row]) > 0.99:
        return "The softmax is over a single unit, so the output is always 1.", ONE_UNIT
    if typical(grid.units[row]) == 1 and any(_CATEGORICAL in loss for loss in losses):
        return "A categorical cross-entropy over a single unit is always 0.", ONE_UNIT
    return None


def _not_probabilities(history: RunHistory, row: int, made_by: str) -> _Fault | None:
    """Check for raw scores that are given to a loss that takes probabilities."""
    name = history.grid("activation").names[row]
    losses = _losses(history, name)
    if not losses or _ON_LOGITS in "".join(losses) or made_by in ("softmax", "sigmoid"):
        return None
    first, last = (_range(history, "activation", name, step)[0] for step in history.steps[[0, -1]])
    lowest = np.fmin(first, last)
    if made_by != "relu" and not lowest < -0.01:
        return None
    found = "comes from a ReLU" if made_by == "relu" else f"goes down to {lowest:.3g}"
    return (
        f"The loss takes probabilities, but the output {found}. What it clips gets no gradient.",
        "End the model with a softmax or a sigmoid, "
        "or with no activation and give the loss from_logits=True.",
    )


def _not_logits(history: RunHistory, row: int, made_by: str) -> _Fault | None:
    """Check for a softmax, sigmoid or ReLU before a loss that takes raw scores."""
    name = history.grid("activation").names[row]
    fits = _softmax_loss_steps(history, name)
    # Unbounded outputs fit only at first, while the samples' losses are alike.
    has_softmax = len(fits) >= 5 and (fits[:5] if made_by == "relu" else fits).mean() > 0.9
    weak = "so the model can never be confident, and the loss stays high."
    if made_by in ("softmax", "logsoftmax") and _follows_softmax(history, row):
        return f"Softmax is applied twice in a row, {weak}", "Remove one of the two."
    if made_by in ("softmax", "sigmoid") and has_softmax:
        message = f"The loss applies its own softmax to the output of a {made_by}, {weak}"
        return message, RAW_SCORES.format(made_by)
    if made_by == "relu" and has_softmax:
        message = "The scores go through a ReLU, so a class whose score is negative cannot learn."
        return message, RAW_SCORES.format("ReLU")
    steps = history.steps[[0, len(history.steps) // 2, -1]]
    if made_by == "sigmoid" and all(_has_sigmoid_in_loss(history, name, step) for step in steps):
        message = f"The loss applies its own sigmoid to the output of a sigmoid, {weak}"
        return message, RAW_SCORES.format(made_by)
    return None


def _maker(history: RunHistory, row: int) -> str:
    """Return the innermost layer whose output the model hands on as its own."""
    grid = history.grid("activation")
    same = (grid.mean[:, 0] == grid.mean[row, 0]) & (grid.std[:, 0] == grid.std[row, 0])
    leaves = (grid.layers[other] for other in np.flatnonzero(same)[::-1])
    return next(filter(history.model.is_leaf, leaves), grid.layers[row])


def output_mismatch(history: RunHistory) -> Iterator[Finding]:
    """Find a model output whose last activation does not suit the loss."""
    grid, model = history.need("activation"), history.model
    # Whatever follows a model that is not trained is no loss of its own.
    if not (len(history.grid("grad")) or len(history.grid("activation_grad"))):
        return
    for row in _outputs(history):
        made_by = model.made_by(grid.names[row], grid.layers[row])
        for check in (_one_unit, _not_probabilities, _not_logits):
            if fault := check(history, row, made_by):
                yield Finding(
                    kind="output_mismatch",
                    severity="warning",
                    layer=_maker(history, row),
                    step=int(history.steps[0]),
                    message=fault[0],
                    evidence={
                        "output_mean": typical(grid.mean[row]),
                        "output_std": typical(grid.std[row]),
                    },
                    advice=fault[1],
                )
                return
