"""Operands that do not suit their loss function, as the traced steps show them."""

from collections.abc import Iterator
from math import inf

from layerscope._diagnose.faults import Fault, graph_rule
from layerscope._diagnose.graph import BINARY_LOSSES, CLASS_LOSSES, LOSSES, MOVES, Graph, Operation
from layerscope._diagnose.history import RunHistory
from layerscope._diagnose.phrases import ONE_UNIT, RAW_SCORES

# A temperature or a dropout leaves probabilities what they are.
_KEEPS_KIND = MOVES | {"div", "dropout"}
_RANGES = {"sigmoid": (0, 1), "softmax": (0, 1), "tanh": (-1, 1), "relu": (0, inf)}


@graph_rule("output_mismatch")
def loss_input(history: RunHistory, graph: Graph) -> Iterator[Fault]:
    """Find a prediction that is not what its loss expects: logits, probabilities or their logs."""
    yield from _single_class(graph)
    yield from _squashed_twice(graph)
    yield from _not_logarithms(graph)
    yield from _out_of_reach(graph)
    yield from _contrastive_scores(graph)
    yield from _overlap_of_logits(graph)


def _single_class(graph: Graph) -> Iterator[Fault]:
    for operation in graph.named("softmax", "log_softmax"):
        if operation.axis_size == 1 and operation.is_last and operation.size > 1:
            message = f"The softmax{operation.at} is over a single unit, so the output is always 1."
            yield Fault(operation, message, ONE_UNIT)
    for loss in graph.named("cross_entropy"):
        if loss.inputs[0].shape[1:2] == (1,):
            message = f"{loss.title}{loss.at} is over a single unit, so it is always 0."
            yield Fault(loss, message, ONE_UNIT)


def _squashed_twice(graph: Graph) -> Iterator[Fault]:
    """Check for an activation before a function that has a softmax or a sigmoid of its own."""
    own = {
        **dict.fromkeys(("cross_entropy", "softmax", "log_softmax"), "softmax"),
        **dict.fromkeys(("binary_cross_entropy_with_logits", "sigmoid", "log_sigmoid"), "sigmoid"),
    }
    for operation in graph.named(*own):
        maker = operation.inputs[0].maker(_KEEPS_KIND) if operation.inputs else operation
        is_last = operation.is_last or operation.size == 1
        if not (is_last and operation.has_gradient) or maker is operation:
            continue
        function, given = own[operation.name], operation.inputs[0]
        is_sharpened = given.value("max") > 1.5
        if maker.name in ("softmax", "sigmoid") and not is_sharpened:
            again = f"With {function} twice" if function == maker.name else "With both"
            yield Fault(
                maker if operation.layer is None or operation.name in LOSSES else operation,
                f"{operation.title}{operation.at} expects logits and applies its own {function}, "
                f"but gets the probabilities of the {maker.title}{maker.at}. {again}, the model "
                "can never be confident.",
                RAW_SCORES.format(maker.name),
            )
        elif maker.name in ("relu", "tanh") and operation.name != "softmax" and not is_sharpened:
            harm = "can never be negative" if maker.name == "relu" else "stay within -1 and 1"
            name = "ReLU" if maker.name == "relu" else "tanh"
            yield Fault(
                maker,
                f"The logits go through a {name}{maker.at} before {operation.title}, so they "
                f"{harm}.",
                RAW_SCORES.format(name),
            )


def _not_logarithms(graph: Graph) -> Iterator[Fault]:
    """Check the losses that take log-probabilities, or plain ones."""
    for loss in graph.named("nll_loss", "kl_div", "ctc_loss"):
        given, target = loss.inputs[0], loss.inputs[1]
        maker = given.maker()
        if given.value("max") > 1e-3 or maker.name in ("softmax", "sigmoid"):
            is_probability = maker.name in ("softmax", "sigmoid")
            what = f"the probabilities of the {maker.title}" if is_probability else "raw logits"
            yield Fault(
                maker if is_probability else loss,
                f"{loss.title}{loss.at} expects log-probabilities, but gets {what}.",
                f"Use log_softmax in place of the {maker.title}{maker.at}."
                if is_probability
                else f"Apply log_softmax first, or use {loss.term('cross_entropy')}.",
            )
        elif loss.name == "kl_div" and target.value("min") < -1e-3:
            if not loss.record.get("log_target") or target.value("max") > 1e-3:
                yield Fault(
                    loss,
                    f"kl_div{loss.at} expects probabilities as its target, but gets logits or "
                    f"log-probabilities, which go down to {target.value('min'):.3g}.",
                    "Give it the target's softmax, or its log_softmax with log_target=True.",
                )
        elif loss.name == "kl_div" and loss.record.get("log_target") and target.value("max") > 1e-3:
            message = f"kl_div{loss.at} has log_target=True, but its target holds probabilities."
            yield Fault(loss, message, "Leave log_target out.")


def _out_of_reach(graph: Graph) -> Iterator[Fault]:
    """Check that a regression's last activation can give the values that its targets have."""
    for operation, prediction, target in graph.comparisons:
        maker = prediction.maker()
        low, high = _RANGES.get(maker.name, (-inf, inf))
        least, most = target.value("min"), target.value("max")
        margin = 0.2 * (most - least)
        if (least < low - margin or most > high + margin) and not target.has_gradient:
            reach = "below 0" if maker.name == "relu" else f"outside {low} to {high}"
            yield Fault(
                maker,
                f"The output comes from a {maker.title}{maker.at}, which cannot go {reach}, but "
                f"the targets of {operation.title} range from {least:.3g} to {most:.3g}.",
                f"Remove the last {maker.title}, so that the output is linear.",
            )


def _contrastive_scores(graph: Graph) -> Iterator[Fault]:
    """Check the table of similarities that a contrastive loss takes for logits."""
    for loss in graph.named("cross_entropy"):
        scores = loss.inputs[0]
        table = scores.maker(MOVES | {"div", "mul"})
        if table.name not in ("matmul", "cosine_similarity") or len(table.inputs) < 2:
            continue
        sides = [side.maker() for side in table.inputs[:2]]
        is_cosine = table.name != "matmul" or all(side.name == "normalize" for side in sides)
        is_learned = any(op.name == "parameter" for op in scores.before(3) if op.size == 1)
        if sides[0] is sides[1] and table.shape == scores.shape:
            yield Fault(
                table,
                f"The similarities{table.at} compare each example with itself, and that diagonal "
                "is not masked, so it always has the highest score in the contrastive loss.",
                "Fill the diagonal with -inf before the cross-entropy.",
            )
        elif (
            is_cosine
            and not is_learned
            and -1.01 < scores.value("min") < scores.value("max") < 1.01
        ):
            yield Fault(
                loss,
                f"{loss.title}{loss.at} gets cosine similarities as logits. They stay within -1 "
                "and 1, so its softmax is always nearly flat.",
                "Divide them by a temperature, such as 0.1.",
            )


@graph_rule("target_mismatch")
def loss_target(history: RunHistory, graph: Graph) -> Iterator[Fault]:
    """Find a target that is not what its loss expects, or that has swapped with the prediction."""
    yield from _ignored_class(graph)
    for loss in graph.named("cross_entropy", *BINARY_LOSSES):
        if len(loss.inputs) < 2:
            continue
        scores, target = loss.inputs[:2]
        least, most = target.value("min"), target.value("max")
        if target.has_gradient and not scores.has_gradient:
            yield Fault(
                loss,
                f"The arguments of {loss.title}{loss.at} are swapped: the model's output is passed "
                "as the target.",
                "Pass the prediction first, and the target second.",
            )
        elif scores.shape != target.shape:
            continue
        elif least < -1e-3 or most > 1.001:
            yield Fault(
                loss,
                f"{loss.title}{loss.at} expects targets between 0 and 1, but the labels range from "
                f"{least:.3g} to {most:.3g}.",
                _target_advice(loss, target),
            )
        elif loss.name == "cross_entropy" and len(target.shape) == 2 and target.size <= 1024:
            total = target.value("mean") * target.shape[1]
            if total > 1.25:
                yield Fault(
                    loss,
                    f"{loss.title}{loss.at} expects one class for each example, but the targets "
                    f"are multi-label: a row sums to {total:.2g}, and the softmax makes them "
                    "compete.",
                    f"Use {loss.term('binary_cross_entropy_with_logits')}, with a sigmoid for "
                    "each label.",
                )


def _target_advice(loss: Operation, target: Operation) -> str:
    least, most = target.value("min"), target.value("max")
    if 200 < most <= 255:
        return "Divide the targets by 255."
    if (least, most) == (-1, 1):
        return "Map the labels -1 and 1 to 0 and 1."
    if loss.name == "cross_entropy":
        return "Give it class indices as integers, or the softmax of the target scores."
    return "Scale the targets to lie between 0 and 1."


def _ignored_class(graph: Graph) -> Iterator[Fault]:
    losses = graph.named(*CLASS_LOSSES)
    # A decoder that is run token by token has many such calls, and rightly ignores its padding.
    for loss in losses if len(losses) <= 3 else ():
        (scores, target), ignored = loss.inputs[:2], loss.record.get("ignore_index", -1)
        is_by_example = target.shape == (graph.batch_size,) and len(scores.shape) == 2
        if (
            is_by_example
            and 0 <= ignored < scores.shape[1] <= 20
            and target.value("min") <= ignored
        ):
            yield Fault(
                loss,
                f"{loss.title}{loss.at} has {loss.term('ignore_index')}={ignored}, which is a "
                "real class here, so that class is never learned.",
                "Leave that argument out.",
            )


def _overlap_of_logits(graph: Graph) -> Iterator[Fault]:
    """Check that a Dice or Jaccard loss multiplies its mask by probabilities."""
    for ratio in graph.named("div"):
        is_ratio = len(ratio.inputs) == 2 and all(op.has_gradient for op in ratio.inputs)
        total = ratio.inputs[0].comes_from("sum", depth=3) if is_ratio else None
        product = total.inputs[0] if total and ratio.layer is None else None
        if not (product and product.name == "mul" and len(product.inputs) == 2):
            continue
        mask, scores = sorted(product.inputs, key=lambda op: op.has_gradient)
        is_mask = not mask.has_gradient and (mask.value("min"), mask.value("max")) == (0, 1)
        is_summed = any(user.name in ("sum", "add") for user in scores.users)
        if is_mask and is_summed and scores.maker().name in ("conv2d", "conv3d", "linear"):
            yield Fault(
                ratio,
                f"The Dice or IoU loss{ratio.at} expects probabilities, but gets raw logits.",
                "Apply a sigmoid to them first.",
            )
