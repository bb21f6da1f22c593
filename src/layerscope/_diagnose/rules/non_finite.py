"""Finds where the first NaN or infinity that did harm was made."""

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from layerscope._diagnose import phrases
from layerscope._diagnose.finding import Finding
from layerscope._diagnose.grid import Steps
from layerscope._diagnose.history import RunHistory
from layerscope._diagnose.nan_origins import (
    BAD_BATCH,
    BAD_OPERATION,
    BAD_PENALTY,
    Attribution,
    Row,
    light_origin,
    made_in_loss,
)
from layerscope._diagnose.phrases import REPLAY, REPLAY_LOSS, Phrase
from layerscope._diagnose.singularities import Singularity, find_singularity
from layerscope._diagnose.structure import RecordedModel
from layerscope._diagnose.withheld import Withheld, series_of
from layerscope._store.tables.missing_ranks import name_ranks
from layerscope._util.text import counted

# Autograd's names for operations whose derivative is infinite or undefined somewhere.
_SINGULAR = (
    "sqrt",
    "pow",
    "div",
    "log",
    "norm",
    "acos",
    "asin",
    "atan",
    "exp",
    "std",
    "reciprocal",
)

_IGNORED_LABEL = -100
_NO_LABEL_LEFT = "Drop the samples that have no label left, as when truncation cuts off an answer."
_HALF_OVERFLOW = (
    "float16 ends at 65,504, and exp passes that at 11.1. Use float32 or bfloat16 here."
)
_OVERFLOWS = (_HALF_OVERFLOW, phrases.GRADIENT_OVERFLOWS)


def non_finite(history: RunHistory) -> Iterator[Finding]:
    """Find the first NaN or infinity that harmed the training, and the layer that made it."""
    withheld = Withheld(history)
    if (step := _first_harm(history, withheld)) is None:
        return
    long_series = withheld.long_series()
    # A guard that gives up lets through what began with its first skip.
    before = [each for each in series_of(withheld.caught) if each[-1] == step - 1]
    if step in long_series or (before and step - 1 in withheld.non_finite):
        series = long_series if step in long_series else before[0]
        found = explain_series(history, series)
        yield dataclasses.replace(
            found,
            message=f"{found.message} {_what_was_skipped(history, series, withheld.last)}",
            evidence=found.evidence | {"skipped_steps": len(series)},
        )
        return
    found = explain_non_finite(history, step)
    if found.evidence["phase"] == "weights" and step - 1 in withheld.non_finite:
        advice = f"The loss scaler rejected step {step - 1}. Keep the old weights in such a step."
        found = dataclasses.replace(found, advice=advice)
    yield found


def explain_series(history: RunHistory, series: Steps) -> Finding:
    """Return the finding for the first of some steps that share the cause of their NaN.

    If that step was not recorded, or may only have overflowed at its loss scale, a later one tells.
    """
    found = explain_non_finite(history, int(series[0]))
    phase, later = found.evidence["phase"], np.intersect1d(series[1:], history.recorded_steps)
    is_scaled = "loss_scale" in history.facts and np.isfinite(found.evidence.get("loss", 0))
    if len(later) and (phase == "unknown" or is_scaled):
        other = explain_non_finite(history, int(later[-1 if is_scaled else 0]))
        if phase == "unknown" or other.evidence["phase"] in ("backward", "loss"):
            return dataclasses.replace(other, step=found.step)
    return found


def _what_was_skipped(history: RunHistory, series: Steps, last: int) -> str:
    skips = counted(len(series), "update")
    if series[-1] == last:
        return (
            f"From then on every update was skipped, {len(series):,} in all, so nothing is learnt."
        )
    if history.end == series[-1] + 1:
        return f"The optimizer skipped {skips}, and then let it into the weights."
    return f"That had {skips} in a row skipped."


def explain_non_finite(history: RunHistory, step: int) -> Finding:
    """Return the finding that says where a step's NaN or infinity was made."""
    rows = history.rows_at(step)
    earlier = history.recorded_steps[history.recorded_steps < step][-1:]
    sound = np.setdiff1d(history.recorded_steps, history.skipped_steps)
    before = history.rows_at(int(sound[sound < step][-1])) if (sound < step).any() else []
    loss = history.logged_loss.between(step, step + 1) if history.logged_loss else np.zeros(0)
    loss_is_finite = bool(np.isfinite(loss).all()) if len(loss) else None
    unseen = step - int(earlier[0]) > 1 if len(earlier) else False
    origin = light_origin(history, step, loss_is_finite) or _find_origin(
        history.model, rows, before, loss_is_finite, unseen
    )

    evidence: dict[str, Any] = {"phase": origin.phase}
    if step in _steps_without_labels(history) and origin.phase in ("loss", "forward"):
        message = " Every label of that batch is ignored, so the mean loss is 0/0."
        origin = origin._replace(message=origin.message + message, advice=[_NO_LABEL_LEFT])
    elif found := _singularity(history, step, origin):
        operation, what, advice = found
        message = f"{origin.message} There, {operation.title}{operation.at} {what}."
        origin = origin._replace(message=message, advice=[advice, *origin.advice[1:]])
        evidence |= {"operation": operation.name, "source": operation.record.get("at")}
    if origin.row is not None:
        evidence |= {"tensor": origin.row["name"], "kind": origin.row["kind"]}
        evidence |= {name: origin.row[name] for name in ("nans", "infs", "count", "dtype")}
    if len(loss):
        evidence["loss"] = float(loss[0])
    if rows:
        evidence["carriers"] = len({(row["kind"], row["name"]) for row in rows if _is_bad(row)})
    message = origin.message
    if origin.phase == "weights" and loss_is_finite:
        message += _when_it_reaches_the_loss(history, step)
    if history.reader.merges_ranks:
        ranks, sentence = _ranks_at_fault(history, step, origin)
        evidence |= {"rank": ranks[0] if ranks else None} | ({"ranks": ranks} if ranks[1:] else {})
        message += sentence
    return Finding(
        kind="non_finite",
        severity="error",
        layer=origin.layer,
        step=step,
        message=message,
        evidence=evidence,
        advice=history.phrase(*origin.advice),
    )


def _steps_without_labels(history: RunHistory) -> set[int]:
    windows = (window for series in history.wiring.targets() for window in series)
    return {step for window in windows for step in window.get("empty_steps", ())}


def _singularity(history: RunHistory, step: int, origin: Attribution) -> Singularity | None:
    """Return the operation that made the value, unless an overflow of float16 explains it."""
    row = origin.row or {}
    if origin.phase not in ("forward", "loss", "backward") or origin.advice[0] in _OVERFLOWS:
        return None
    is_backward = row.get("kind") in ("activation_grad", "grad") or origin.phase == "backward"
    return find_singularity(
        history, step, None if origin.phase == "loss" else origin.layer, is_backward
    )


def _when_it_reaches_the_loss(history: RunHistory, step: int) -> str:
    """Return a sentence on when a bad weight first spoils the loss, or "".

    A bad row of an embedding lies unnoticed until a batch holds its token.
    """
    loss = history.logged[history.loss_name or "loss"]
    later = loss.steps[(loss.steps > step) & ~np.isfinite(loss.values)]
    return f" The loss stays finite until step {later[0]}." if len(later) else ""


def _ranks_at_fault(history: RunHistory, step: int, origin: Attribution) -> tuple[list[int], str]:
    """Return the ranks on which it began, if that can be told, and a sentence that says so."""
    read = partial(history.reader.read, steps=step, merged=False)
    if origin.ranks and len(origin.ranks) < history.reader.attempts.world_size():
        return list(origin.ranks), f" It began on {name_ranks(list(origin.ranks))}."
    if row := origin.row:
        columns = ["rank", "call", "parts", "nans", "infs"]
        rows = read(columns=columns, kinds=[row["kind"]], names=[row["name"]]).to_pylist()
        rows = [other for other in rows if other["call"] == row["call"]]
        bad = {other["rank"] for other in rows if other["nans" if row["nans"] else "infs"]}
    elif origin.phase == "loss":
        rows = read(
            "scalars",
            columns=["rank", "value"],
            kinds=["user"],
            names=[history.loss_name or "loss"],
        ).to_pylist()
        bad = {other["rank"] for other in rows if not np.isfinite(other["value"])}
    else:
        return [], ""
    everywhere = bad == {other["rank"] for other in rows}
    if row and row["kind"] == "grad" and (everywhere or rows[0]["parts"] > 1):
        return [], " Gradients are averaged over the ranks, which hides the rank that made it."
    if everywhere:
        return [], " It shows at once on every rank that recorded it."
    return sorted(bad), f" It began on {name_ranks(sorted(bad))}."


def _first_harm(history: RunHistory, withheld: Withheld) -> int | None:
    """Return the first step at which a NaN or infinity reached the loss, a gradient or a weight.

    Values that never reach one of those, such as a mask's, do no harm. Nor do those that a
    guard has caught, until it skips one step after another.
    """
    found, left_out = history.non_finite_steps, [*history.catalog.skips, *withheld.caught]
    applied = np.setdiff1d(history.recorded_steps, left_out)
    steps = [found["update"], found["weight"], np.setdiff1d(found["grad"], history.skipped_steps)]
    at, norms = history.gradient_norm
    # The norm of finite values can overflow too, but then no NaN follows.
    is_bad = np.isnan(norms) | (np.isinf(norms) & np.append(np.isnan(norms[1:]), False))
    steps.append(np.setdiff1d(at[is_bad], history.skipped_steps))
    if loss := history.logged_loss:
        steps.append(loss.steps[~np.isfinite(loss.values)])
    elif len(suspects := np.intersect1d(found["activation"], applied)):
        # With no loss to go by, a NaN in the model's output stands in for it.
        for step in (int(suspects[0]), *np.setdiff1d(suspects, suspects + 1)[1:8].tolist()):
            outputs = [r for r in history.rows_at(step) if r["kind"] == "activation"]
            if any(row["nans"] and history.model.is_root(row["layer"]) for row in outputs):
                steps.append(np.array([step]))
                break
    others = np.setdiff1d(np.concatenate(steps[2:]), left_out)
    harmful = np.concatenate([steps[0], steps[1], others, withheld.long_series()[:1]])
    return int(harmful.min()) if len(harmful) else None


def _is_bad(row: Row) -> bool:
    return bool(row["nans"] or row["infs"])


def _values(row: Row) -> str:
    what = "NaN" if row["nans"] else "infinite"
    number = row["nans"] or row["infs"]
    return f"{number:,} of {row['count']:,} values {'is' if number == 1 else 'are'} {what}"


def _find_origin(
    model: RecordedModel,
    rows: list[Row],
    before: list[Row],
    loss_is_finite: bool | None,
    unseen: bool,
) -> Attribution:
    """Work out from one step's ``rows`` in which phase and layer its NaN or infinity was made.

    ``before`` holds the previous recorded step's rows, and ``unseen`` says that steps lie between.
    """
    habitual = {(row["kind"], row["name"], bool(row["nans"])) for row in before if _is_bad(row)}
    bad = [
        r for r in rows if _is_bad(r) and (r["kind"], r["name"], bool(r["nans"])) not in habitual
    ]
    first = {row["kind"]: row for row in reversed(bad)}
    if not rows or (unseen and "weight" in first):
        message = "A NaN or infinity arose on a step for which no statistics were recorded."
        return Attribution("unknown", None, message, ["Run it again with on_non_finite='raise'."])
    if row := first.get("weight"):
        message = f"In {row['name']!r}, {_values(row)} before the step began."
        advice = "Check the checkpoint or initialiser, and code that changes weights between steps."
        return Attribution("weights", row["layer"], message, [advice], row)

    outputs = [r for r in rows if r["kind"] == "activation" and model.is_root(r["layer"])]
    reached_output = any(map(_is_bad, outputs)) or not outputs
    forward = _forward_origin(model, rows, bad, has_history=bool(before))
    if forward and (loss_is_finite is False or (loss_is_finite is None and reached_output)):
        return forward
    if loss_is_finite is False:
        return made_in_loss()
    if forward and forward.row and (forward.row["nans"] or _is_rectified(model, forward.row)):
        return forward  # Masked out of the loss, it still spoils the gradients: 0 times NaN is NaN.
    if origin := _backward_origin(model, rows, first):
        return origin
    return (
        _optimizer_origin(bad)
        or forward
        or Attribution("unknown", None, "A tensor is not finite.", [REPLAY])
    )


def _forward_origin(
    model: RecordedModel, rows: list[Row], bad: list[Row], has_history: bool
) -> Attribution | None:
    """Return the source of the first bad buffer, input or activation that is not a mask, if any."""
    outputs = [row for row in rows if row["kind"] == "activation"]
    for row in bad:
        following = next((r for r in outputs if r["order"] > row["order"]), None)
        if row["kind"] == "buffer" and row["nans"]:
            message = f"In the buffer {row['name']!r}, {_values(row)} before the step began."
            advice = "Look for a bad batch in validation, or in a checkpoint that was loaded."
            return Attribution("weights", row["layer"], message, [advice], row)
        is_batch = row["kind"] == "input" and (
            model.takes_batch(row["layer"]) or row is _first_input(rows, outputs)
        )
        if not (is_batch or row["kind"] == "activation"):
            continue
        # Infinities that the next layer absorbs, or that stand among zeros alone, are a mask.
        absorbed = following is not None and not _is_bad(following)
        may_be_mask = not (row["nans"] or _is_rectified(model, row))
        if may_be_mask and (row["zeros"] + row["infs"] == row["count"] > row["infs"]):
            continue
        if may_be_mask and absorbed and not (is_batch and has_history):
            continue
        if is_batch:
            message = (
                f"The batch itself is bad: in the model's input {row['name']}, {_values(row)}."
            )
            return Attribution("input", "", message, [BAD_BATCH], row)
        return _blame_forward(model, rows, bad, row)
    return None


def _is_rectified(model: RecordedModel, row: Row) -> bool:
    """Tell whether a row is the output of a layer with a built-in ReLU.

    When that overflows, it has infinities among zeros as a mask has, but is a real fault.
    """
    is_fused = row["kind"] == "activation" and model.has_parameters(row["layer"])
    return is_fused and model.made_by(row["name"], row["layer"]) == "relu"


def _first_input(rows: list[Row], outputs: list[Row]) -> Row | None:
    """Return the first layer's input, which is the batch where `forward` is called directly."""
    row = next((row for row in rows if row["kind"] == "input"), None)
    return row if row and outputs and row["order"] < outputs[0]["order"] else None


def _blame_forward(
    model: RecordedModel, rows: list[Row], bad: list[Row], output: Row
) -> Attribution:
    """Return the source of a bad output: the innermost layer around it whose inputs were sound."""

    def was_handed_it(layer: str) -> bool:
        inputs = [row for row in bad if row["kind"] == "input" and row["layer"] == layer]
        return any(row["nans"] or row["zeros"] + row["infs"] < row["count"] for row in inputs)

    layer = output["layer"]
    around = [layer, *filter(model.has_run, model.ancestors(layer))]
    maker = next((other for other in around if not was_handed_it(other)), around[-1])
    if maker == layer and model.is_root(layer) and not model.is_leaf(layer):
        if output["count"] == 1 and "loss" in output["name"].removeprefix(layer):
            return _blame_own_loss(rows, output)
        message = f"The model's own code, not a layer, makes an output where {_values(output)}."
    elif maker == layer:
        message = f"Its inputs are sound, but in its output {_values(output)}."
    else:
        message = (
            f"Its own code makes the value, and hands it to {layer!r}, where {_values(output)}."
        )
    inputs = [row for row in rows if row["kind"] == "input" and row["layer"] == layer]
    if any(row["dtype"] == "float16" for row in (output, *inputs)):
        advice = _HALF_OVERFLOW
    elif any(row["infs"] and not row["nans"] for row in inputs) and maker == layer:
        advice = "Check for a row that is masked entirely, whose softmax is 0/0."
    else:
        advice = BAD_OPERATION
    return Attribution(
        "forward", maker, f"{message} Later layers only carry it.", [advice, REPLAY], output
    )


def _blame_own_loss(rows: list[Row], loss: Row) -> Attribution:
    """Return the source for a model that computes a bad loss itself, as Hugging Face's can."""
    message = f"The model's layers are finite, but its output {loss['name']} is not."
    advice = "Check the labels, and the loss for log(0) or a division by an empty count."
    inputs = (row for row in rows if row["kind"] == "input" and row["layer"] == loss["layer"])
    for row in inputs:
        if row["call"] == loss["call"] and row["min"] == row["max"] == _IGNORED_LABEL:
            message += f" Every value of the input {row['name']} is -100, so it averages nothing."
            advice = _NO_LABEL_LEFT
            break
    return Attribution("forward", loss["layer"], message, [advice, REPLAY], loss)


def _backward_origin(
    model: RecordedModel, rows: list[Row], first: dict[str, Row]
) -> Attribution | None:
    """Return the source of the first bad gradient in a step with a finite forward pass, if any."""
    advice: str | Phrase = phrases.BAD_DERIVATIVE_IN_LAYER
    if row := first.get("activation_grad"):
        sound = [r for r in rows if r["kind"] == "activation_grad" and r["order"] < row["order"]]
        if all(model.is_root(r["layer"]) for r in sound) and not model.flow(row["name"], "feeds"):
            message = f"The loss is finite, but in its gradient at the output {_values(row)}."
            return Attribution(
                "loss", "", message, [phrases.BAD_DERIVATIVE_IN_LOSS, REPLAY_LOSS], row
            )
        message = (
            f"The forward pass is finite. In the gradient that it sends back to {row['name']!r}, "
        )
        if row["dtype"] == "float16" and not row["nans"]:
            advice = phrases.GRADIENT_OVERFLOWS
        layer = _consumer(model, row, sound)
        return Attribution("backward", layer, f"{message}{_values(row)}.", [advice, REPLAY], row)
    if row := first.get("grad"):
        spoiled = {r["layer"] for r in rows if r["kind"] == "grad" and _is_bad(r)}
        layer = max(spoiled, key=model.place)
        row = next(r for r in rows if r["kind"] == "grad" and r["layer"] == layer and _is_bad(r))
        everywhere = len(spoiled) > 1 and all(_is_bad(r) for r in rows if r["kind"] == "grad")
        if everywhere and any(r["kind"] == "activation_grad" for r in rows):
            message = "Every activation's gradient is finite, but no parameter's is."
            return Attribution("backward", None, message, [BAD_PENALTY, REPLAY_LOSS], row)
        message = (
            f"The forward pass is finite, but in the gradient of {row['name']!r} {_values(row)}."
        )
        return Attribution("backward", layer, message, [advice, REPLAY], row)
    return None


def _consumer(model: RecordedModel, row: Row, sound: list[Row]) -> str:
    """Return the layer whose code used an output, and so computed its gradient."""
    takers, fed = model.flow(row["name"], "into"), model.flow(row["name"], "feeds")
    if not fed:
        return str(sound[-1]["layer"]) if sound else ""
    singular = any(
        word in op.lower() for op in model.flow(row["name"], "ops") for word in _SINGULAR
    )
    if takers and (set(fed) <= set(takers) or not singular or not model.is_leaf(takers[0])):
        return takers[0]
    inside = [taker for taker in takers if all(model.holds(taker, other) for other in fed)]
    if inside:
        return inside[0]
    owner = model.common_owner([row["layer"], *fed])
    return owner if owner != row["layer"] else model.common_owner(fed)


def _optimizer_origin(bad: list[Row]) -> Attribution | None:
    """Return the source of a bad update that finite gradients led to, if any."""
    updates = [row for row in bad if row["kind"] == "update"]
    if not updates:
        return None
    row = updates[0]
    message = f"The gradients are finite, but in the update of {row['name']!r} {_values(row)}."
    if others := len({other["name"] for other in updates}) - 1:
        message += f" It is the same for {counted(others, 'other parameter')}."
    advice: list[str | Phrase] = [
        "Check the learning rate and eps, and any optimizer state that was loaded."
    ]
    if row["dtype"] == "float16":
        advice = [
            "In float16, Adam's eps of 1e-8 rounds to zero, and so does a small squared gradient.",
            phrases.KEEP_WEIGHTS_WIDE,
        ]
    return Attribution("optimizer", row["layer"], message, advice, row)
