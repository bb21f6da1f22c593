"""Says where a NaN or infinity was made, and finds that for a light step, which has no rows."""

import math
from typing import Any, NamedTuple

from layerscope._diagnose import phrases
from layerscope._diagnose.history import RunHistory
from layerscope._diagnose.light_steps import norms_at, origins_at
from layerscope._diagnose.phrases import REPLAY, REPLAY_LOSS, Phrase
from layerscope._diagnose.structure import RecordedModel

Row = dict[str, Any]

BAD_BATCH = "Find this step's samples in the data, and drop or fill their missing values."
_BAD_LOSS = "Check the targets, and the loss for log(0) or a division by an empty count."
BAD_OPERATION = "Look there for a division by zero, the root or log of a negative, or an overflow."
BAD_PENALTY = "Check penalties on the weights, and clipping, which spreads one NaN to all."


class Attribution(NamedTuple):
    """Where a NaN or infinity was made, what to tell the user, and the row that shows it."""

    phase: str
    layer: str | None
    message: str
    # Sentences, for `RunHistory.phrase` to join.
    advice: list[str | Phrase]
    row: Row | None = None
    # For a light step, which has no rows: the ranks on which it began.
    ranks: tuple[int, ...] = ()


def made_in_loss() -> Attribution:
    """Return the source of a loss that is not finite although the model's output is."""
    message = "The model's output is finite, but the loss computed from it is not."
    return Attribution("loss", "", message, [_BAD_LOSS, REPLAY_LOSS])


def light_origin(history: RunHistory, step: int, loss_is_finite: bool | None) -> Attribution | None:
    """Return the source of a step's NaN or infinity, if that was a light step and shows one."""
    model, records = history.model, origins_at(history.reader, step)
    if not records:
        return None if step in history.recorded_steps else _from_norms(history, step, False)
    forward = _earliest(model, {r["rank"]: _forward(model, r["forward"]) for r in records}, 1)
    backward = _earliest(model, {r["rank"]: _backward(model, r["backward"]) for r in records}, -1)
    has_nan = any(r["forward"] and r["forward"]["nan"] for r in records)
    found: Attribution | None
    if forward and (has_nan or loss_is_finite is not True):
        found = forward
    elif loss_is_finite is False:
        found = made_in_loss()
    else:
        found = backward or _from_norms(history, step, True) or forward
    for layer in records[0]["partial"]:
        # What came after the layer may only have carried a value from the part that was not read.
        is_forward = found is forward and found is not None
        if found and not (is_forward and model.place(found.layer or "") <= model.place(layer)):
            doubt = f" Only part of the large output of {layer!r} was checked in this step."
            found = found._replace(message=found.message + doubt)
    return found


def _earliest(
    model: RecordedModel, by_rank: dict[int, Attribution | None], direction: int
) -> Attribution | None:
    """Return the source that a pass meets first, of those that the ranks saw, with its ranks."""
    found = [each for each in by_rank.values() if each]
    if not found:
        return None
    first = min(
        found,
        key=lambda a: (a.phase not in ("input", "loss"), direction * model.place(a.layer or "")),
    )
    return first._replace(ranks=tuple(rank for rank, each in by_rank.items() if each == first))


def _what(record: Row) -> str:
    return "a NaN" if record["nan"] else "an infinity"


def _caller(model: RecordedModel, layer: str) -> str:
    return next(filter(model.has_run, model.ancestors(layer)), model.root_of(layer))


def _forward(model: RecordedModel, record: Row | None) -> Attribution | None:
    """Return the source of the first tensor of the forward pass that was not finite."""
    if record is None:
        return None
    layer, what = record["layer"], _what(record)
    if record["of"] == "batch":
        message = f"The batch itself is bad: the model's input has {what}."
        return Attribution("input", "", message, [BAD_BATCH])
    if record["of"] == "input":
        message = f"Its own code makes {what}, and hands it to {layer!r}."
        layer = _caller(model, layer)
    else:
        message = f"Its output is the first in this step to hold {what}."
        message += " It was made there, or comes from its weights."
    message += " Later layers only carry it."
    return Attribution("forward", layer, message, [BAD_OPERATION, REPLAY])


def _backward(model: RecordedModel, record: Row | None) -> Attribution | None:
    """Return the source of the first bad gradient, which is the code that used its tensor."""
    if record is None:
        return None
    giver, takers, what = record["giver"], record["takers"], _what(record)
    if not takers and (giver is None or model.is_root(giver)):
        message = f"The forward pass is finite, but the loss's gradient at the output has {what}."
        return Attribution("loss", "", message, [phrases.BAD_DERIVATIVE_IN_LOSS, REPLAY_LOSS])
    layer = model.common_owner(takers) if takers else _caller(model, giver)
    to = "" if giver is None else f" to {giver!r}"
    message = f"The forward pass is finite. The gradient that it sends back{to} has {what}."
    return Attribution("backward", layer, message, [phrases.BAD_DERIVATIVE_IN_LAYER, REPLAY])


def _from_norms(history: RunHistory, step: int, was_checked: bool) -> Attribution | None:
    """Return the last layer whose parameters' gradients are not finite, if any is."""
    model, norms = history.model, norms_at(history.reader, step)
    bad = [name for name, norm in norms.items() if not math.isfinite(norm)]
    if not bad or (len(bad) == len(norms) and not was_checked):
        return None
    if len(bad) == len(norms) and len(set(map(model.layer_of, bad))) > 1:
        message = "Every gradient that was checked between layers is finite, but no parameter's is."
        return Attribution("backward", None, message, [BAD_PENALTY, REPLAY_LOSS])
    name = max(bad, key=lambda name: model.place(model.layer_of(name)))
    message = f"The gradient of {name!r} is not finite, while those of later layers are."
    advice: list[str | Phrase] = [phrases.BAD_DERIVATIVE_IN_LAYER, REPLAY]
    return Attribution("backward", model.layer_of(name), message, advice)
