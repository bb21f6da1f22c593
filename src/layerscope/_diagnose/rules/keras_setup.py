"""Mistakes in what ``compile``, ``fit`` and Keras's layers are given, most of which JAX shares."""

from collections.abc import Iterator
from math import ceil

import numpy as np

from layerscope._diagnose import phrases
from layerscope._diagnose.faults import Fault, graph_rule, warning
from layerscope._diagnose.finding import Finding
from layerscope._diagnose.graph import BINARY_LOSSES, CLASS_LOSSES, MOVES, REGRESSIONS, Graph
from layerscope._diagnose.history import RunHistory
from layerscope._diagnose.onsets import across, typical
from layerscope._diagnose.rules.schedules import rate_collapse
from layerscope._diagnose.wiring import average
from layerscope._util.text import listed

# Keras clips probabilities and takes their logarithm within the loss.
_WITHIN_LOSS = MOVES | {"log", "clamp"}
_REGRESS = "For a regression, end the model with a linear unit, and use mse_loss."
_SIGMOIDS = "Give each label a sigmoid, and use binary_crossentropy."


@graph_rule("target_mismatch")
def unsuited_targets(history: RunHistory, graph: Graph) -> Iterator[Fault]:
    """Find targets of another kind than the loss and the last activation are made for."""
    for loss in graph.named(*CLASS_LOSSES, *BINARY_LOSSES, *REGRESSIONS):
        # A third operand is a weight or a mask, which may leave any target out.
        if len(loss.inputs) != 2 or loss.record.get("reduction") == "none":
            continue
        scores, target = loss.inputs
        maker, name = scores.maker(_WITHIN_LOSS), f"{loss.record.get('keras', loss.name)}{loss.at}"
        least, most, whole = (target.value(figure) for figure in ("min", "max", "whole"))
        span, width = f"from {least:.3g} to {most:.3g}", scores.shape[-1] if scores.shape else 1
        is_sparse = loss.name in CLASS_LOSSES and len(target.shape) < len(scores.shape)
        continuous = f"{name} is a loss for classes, but the targets are continuous values, {span}."
        if is_sparse and whole == 0:
            yield Fault(loss, continuous, _REGRESS)
        elif is_sparse and width > 1 and whole == 1:
            is_negative = least < 0 and least != loss.record.get("ignore_index")
            if most >= width or is_negative:
                yield Fault(
                    loss,
                    f"The labels range {span}, but {name} has only the {width} classes from 0 to "
                    f"{width - 1}, so the others are out of range and cannot be learned.",
                    "Number the classes from 0, and give the last layer one unit for each.",
                )
        elif loss.name in BINARY_LOSSES and whole == 1 and 2 < most < 200 and width == 1:
            yield Fault(
                loss,
                f"{name} is for two classes, but the labels are of many classes, {span}.",
                history.phrase(phrases.ONE_UNIT_FOR_EACH_CLASS),
            )
        elif loss.name in BINARY_LOSSES and whole == 0 and most > 2 and width == 1:
            yield Fault(loss, continuous, _REGRESS)
        elif whole == 1 and (least, most) == (0, 1) and target.value("row_sum") > 1.1:
            if maker.name == "softmax" and maker.axis == len(maker.shape) - 1:
                cause = "the last softmax makes the labels compete, since its outputs sum to 1"
            elif loss.name == "nll_loss":
                cause = f"{name} expects one class for each example"
            else:
                continue
            count = target.value("row_sum")
            message = f"The targets are multi-label, with {count:.2g} labels in a row, but {cause}."
            yield Fault(maker, message, _SIGMOIDS)


@graph_rule("input_scale")
def rescaled_twice(history: RunHistory, graph: Graph) -> Iterator[Fault]:
    """Find images that are divided by 255 although they already lie between 0 and 1."""
    advice = "Rescale only once: either in the data pipeline, or in the model."
    for given in graph.named("input"):
        least, most = given.value("min"), given.value("max")
        if len(given.shape) == 4 and least >= 0 and 0.5 / 255 < most < 1.001 / 255:
            message = (
                f"The images reach only {most:.3g}, which is about 1/255, so they have been "
                "rescaled twice, and are too small to learn from."
            )
            yield Fault(given, message, advice)
    for layer in graph.named("rescaling"):
        given = layer.inputs[0].maker(frozenset({"resizing", "to"}))
        scale, size = layer.record.get("scale", 1), max(-given.value("min"), given.value("max"))
        if given.name == "input" and 1 / 257 < scale < 1 / 126 and 0 < size <= 1.001:
            message = (
                f"The inputs are rescaled twice: they reach only {size:.3g}, and the Rescaling "
                f"layer divides them by {1 / scale:.4g} again."
            )
            yield Fault(layer, message, advice)


def sorted_split(history: RunHistory) -> Iterator[Finding]:
    """Find a ``validation_split`` that takes other classes than training sees."""
    wiring = history.wiring
    series = wiring.targets()
    if not wiring.loop.get("fit", {}).get("validation_split") or len(series) != 1:
        return
    windows = series[0]
    is_plain = np.prod(windows[0]["shape"][1:]) == 1 and windows[0]["kind"] != "values"
    held = next(
        (w["validation"]["targets"] for w in wiring.windows if "targets" in w["validation"]), None
    )
    if not (is_plain and held and "top_share" in held and all("max" in w for w in windows)):
        return
    examples = held["batches"] * min(held["batch_sizes"][1], 64)
    is_unseen = held["min"] >= max(window["max"] for window in windows)
    is_narrow = held["entropy"] < 0.4 * average(windows, "entropy")
    if examples >= 32 and average(windows, "top_share") < 0.85 and (is_unseen or is_narrow):
        yield warning(
            "sorted_data",
            windows[0]["step"],
            "validation_split takes the end of the data without shuffling, and the data is sorted "
            f"by class: {held['top_share']:.0%} of the first validation labels are one class, "
            f"against {average(windows, 'top_share'):.0%} in training.",
            "Shuffle the inputs and labels together before fit.",
            "",
        )


def stale_trainable(history: RunHistory) -> Iterator[Finding]:
    """Find ``trainable`` changed without a new ``compile``."""
    stale = history.wiring.loop.get("stale_trainable")
    if stale and len(history.steps) and history.steps[-1] >= stale["step"]:
        layers = list(stale["layers"])
        effect = "stay frozen" if stale["layers"][layers[0]] else "go on training"
        yield warning(
            "stale_compile",
            stale["step"],
            f"trainable was changed for {listed(layers, 3)} after the step had been compiled, and "
            f"the model was not compiled again, so those weights {effect}.",
            "Call compile again after changing trainable.",
            layers[0],
        )


def lagging_statistics(history: RunHistory) -> Iterator[Finding]:
    """Find moving statistics that are still mostly their initial values when validation fails."""
    held_out, graphs, losses = history.validation_loss, history.wiring.graphs, history.loss.values
    if not (held_out and graphs and len(losses) >= 30) or history.status == "running":
        return
    steps, trained = len(losses), typical(losses[-max(len(losses) // 10, 5) :])
    # A model that overfits has validated better at some time.
    is_stuck = held_out.values.min() > max(2 * trained, 0.5 * typical(losses[:3])) and trained > 0
    for norm in graphs[0].named("batch_norm") if is_stuck else ():
        if (left := norm.record.get("decay", 0) ** steps) > 0.1:
            yield warning(
                "layer_setting",
                graphs[0].step,
                f"BatchNormalization has momentum={norm.record['decay']:g}, so after {steps:,} "
                f"steps its moving statistics are still {left:.0%} their initial values. "
                f"Validation uses them, and its loss is {held_out.values[-1]:.3g}, against "
                f"{trained:.3g} in training.",
                f"Lower its momentum to {0.9 if steps >= 60 else 0.7}.",
                norm.layer,
            )
            return


def schedule_in_epochs(history: RunHistory) -> Iterator[Finding]:
    """Find a schedule whose ``decay_steps`` was meant as a number of epochs."""
    loop = history.wiring.loop
    period = loop.get("scheduler", {}).get("decay_steps")
    epochs, rates = loop.get("fit", {}).get("epochs", 0), history.facts.get("lr")
    if not (period and rates and period <= epochs and any(rate_collapse(history))):
        return
    if (each := ceil(len(rates.steps) / epochs)) > 1:
        yield warning(
            "schedule",
            int(rates.steps[0]),
            f"The schedule has decay_steps={period:g}, which counts batches and not epochs, so the "
            f"learning rate has decayed to {rates.values[-1]:.3g} long before training ends.",
            "Multiply decay_steps by the number of batches in an epoch"
            + (f", {each:,}." if history.status == "finished" else "."),
        )


def strong_penalty(history: RunHistory) -> Iterator[Finding]:
    """Explain a lack of progress by a regularizer that has shrunk its weights to nothing."""
    weights, penalties = history.grid("weight"), history.wiring.loop.get("penalties", {})
    rows = [
        row
        for row, name in enumerate(weights.names)
        if weights.layers[row] in penalties and history.model.is_matrix(name)
    ]
    if not rows or len(history.steps) < 10:
        return
    if (left := across(weights.rms[rows] / weights.rms[rows, :1])[-1]) < 0.2:
        layer = weights.layers[rows[0]]
        factor = max(penalties[layer].get("l1", 0), penalties[layer].get("l2", 0))
        yield warning(
            "weight_decay",
            int(history.steps[0]),
            f"The {penalties[layer]['type']} regularizer{f' of {factor:g}' if factor else ''} is "
            f"too strong: its penalty has shrunk the weights to {left:.1%} of their size.",
            "Lower its factor to 1e-4.",
            layer,
        )
