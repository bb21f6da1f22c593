"""Faults in how the loss is put together: the signs, the reductions and the sum of its terms."""

from collections.abc import Iterator
from math import prod

from layerscope._diagnose.faults import Fault, graph_rule
from layerscope._diagnose.graph import LOSSES, MOVES, Graph, Operation, is_log_probability
from layerscope._diagnose.history import RunHistory
from layerscope._diagnose.loss_progress import reward_falls
from layerscope._diagnose.onsets import across

_KEEPS_SIGN = MOVES | {"sum", "mean", "gather", "stack", "cat", "add", "clamp", "min", "minimum"}
_MOST_VISITS = 2000
# These scale each step by the gradient's own size, so a factor on the loss changes nothing.
_PLAIN_OPTIMIZERS = ("SGD", "ASGD")


def signed_parts(
    loss: Operation, stops_at: frozenset[str] = frozenset()
) -> Iterator[tuple[Operation, int, bool]]:
    """Yield each operation that the loss is linear in, with its sign, and whether it is weighted
    by numbers of both signs, as by advantages.
    """
    pending, visits = [(loss, 1, False)], 0
    while pending and (visits := visits + 1) < _MOST_VISITS:
        operation, sign, is_mixed = found = pending.pop()
        live = [source for source in operation.inputs if source.has_gradient]
        name = operation.name
        if is_log_probability(operation) or not live or name in stops_at:
            yield found
        elif name in ("neg", "rsub"):
            pending.append((live[0], -sign, is_mixed))
        elif name == "sub":
            pending += [(op, sign if op is operation.inputs[0] else -sign, is_mixed) for op in live]
        elif (
            name in ("mul", "div")
            and len(live) == 1
            and (name == "mul" or live[0] is operation.inputs[0])
        ):
            others = [source for source in operation.inputs if source is not live[0]]
            flips = (operation.number or 0) < 0
            is_plain = all(other.value("min") >= 0 for other in others)
            pending.append((live[0], -sign if flips else sign, is_mixed or not is_plain))
        elif name in _KEEPS_SIGN:
            pending += [(source, sign, is_mixed) for source in live]
        else:
            yield found


def _is_entropy(operation: Operation) -> bool:
    """Tell whether an operation is p times log p, which is the entropy's negative."""
    makers = [source.maker(MOVES | {"clamp"}) for source in operation.inputs]
    is_pair = operation.name == "mul" and len(makers) == 2 and all(m.has_gradient for m in makers)
    return (
        is_pair
        and any(map(is_log_probability, makers))
        and any(maker.name in ("softmax", "exp") for maker in makers)
    )


@graph_rule("loss_sign")
def loss_sign(history: RunHistory, graph: Graph) -> Iterator[Fault]:
    """Find a loss that is minimised with the wrong sign."""
    for loss in graph.losses:
        parts = list(signed_parts(loss))
        logs = [(op, sign, mixed) for op, sign, mixed in parts if is_log_probability(op)]
        is_alone = len(history.meta.get("optimizers", ())) <= 1
        if is_alone and parts and all(op.name in LOSSES and s < 0 and not m for op, s, m in parts):
            yield Fault(
                parts[0][0],
                f"{parts[0][0].title}{parts[0][0].at} enters the loss with a negative sign, so "
                "training maximises it.",
                "Remove the minus sign.",
            )
        elif logs and all(sign > 0 for _, sign, _ in logs):
            is_plain = is_alone and len(logs) == len(parts) and not any(m for *_, m in logs)
            if is_plain or reward_falls(history):
                yield Fault(
                    loss,
                    f"The loss{loss.at} has the wrong sign: it minimises the log-probability that "
                    "it should maximise, so training makes the right choices less likely.",
                    "Negate it.",
                )
        is_policy = any(mixed for *_, mixed in parts)
        for operation, sign, mixed in parts if is_policy else ():
            if _is_entropy(operation) and sign < 0 and not mixed:
                yield Fault(
                    loss,
                    f"The entropy bonus has the wrong sign: the loss{loss.at} adds the entropy, so "
                    "the policy is pushed to stop exploring.",
                    "Subtract the entropy from the loss.",
                )


@graph_rule("loss_sign")
def divergence_sign(history: RunHistory, graph: Graph) -> Iterator[Fault]:
    """Find a VAE's KL divergence that enters the loss as a negative number, which it never is."""
    terms = list(graph.terms(graph.losses[0]))
    for term, factor in terms if len(terms) > 1 else ():
        parts = term.before(7)
        has_one = any(op.name in ("add", "sub") and op.number == 1 for op in parts)
        names = {op.name for op in parts if op.layer == term.layer}
        is_gaussian = has_one and "exp" in names and not names.isdisjoint(("pow", "square"))
        if is_gaussian and graph.named("randn_like") and factor * term.value("mean") < -1e-3:
            yield Fault(
                term,
                f"The KL term{term.at} has the wrong sign: it is negative, so training maximises "
                "the divergence from the prior.",
                "Negate it.",
            )


@graph_rule("loss_reduction")
def loss_reduction(history: RunHistory, graph: Graph) -> Iterator[Fault]:
    """Find terms of one loss that are reduced in different ways, so that one drowns the other."""
    for loss in graph.losses:
        terms = [t for t in graph.terms(loss) if t.operation in graph.from_inputs and t.factor]
        means = [t for t in terms if _reduction(t.operation) == "mean"]
        for operation, factor in terms if len(terms) > 1 else ():
            source = operation.inputs[0] if operation.inputs else operation
            is_summed = _reduction(operation) == "sum" and source.shape[:1] == (graph.batch_size,)
            if (
                is_summed
                and means
                and abs(factor) >= 0.4 * abs(means[0].factor)
                and source.size > 32
            ):
                yield Fault(
                    operation,
                    f"One term of the loss is summed over {source.size:,} values{operation.at}, "
                    f"while {means[0].operation.title}{means[0].operation.at} is averaged, so the "
                    "sum outweighs it by that factor.",
                    "Use the same reduction for both: sum over the features, and average over the "
                    "batch.",
                )
            elif (
                operation.name == "kl_div" and _reduction(operation) == "mean" and abs(factor) < 50
            ):
                yield Fault(
                    operation,
                    f"kl_div{operation.at} has reduction='mean', which also divides by the "
                    f"{prod(source.shape[-1:]):,} classes, so the term is that many times too "
                    "small.",
                    "Use reduction='batchmean'.",
                )


@graph_rule("weight_decay", at_end=True)
def heavy_penalty(history: RunHistory, graph: Graph) -> Iterator[Fault]:
    """Find a penalty on the weights that shrinks them, while the rest of the loss stays put."""
    first, weights = history.wiring.graphs[0], history.grid("weight")
    if graph.step - first.step < 30 or not len(weights):
        return
    before, after = (list(each.terms(each.losses[0])) for each in (first, graph))
    penalties = [op for op, _ in after if op.has_gradient and not op.comes_from("input")]
    fits = [
        (abs(old.value("mean")), abs(new.value("mean")))
        for (old, _), (new, _) in zip(before, after, strict=False)
        if new.has_gradient and new not in penalties
    ]
    left = across(weights.rms / weights.rms[:, :1])[-1]
    if penalties and fits and left < 0.5 and all(new > 0.9 * old > 0 for old, new in fits):
        yield Fault(
            penalties[0],
            f"The regularisation penalty{penalties[0].at} outweighs the rest of the loss: it has "
            f"shrunk the weights to {left:.1%} of their size, while the other terms have not "
            "fallen.",
            "Lower the penalty's factor a hundredfold.",
        )


def _reduction(operation: Operation) -> str | None:
    if operation.name in LOSSES:
        return str(operation.record.get("reduction", "mean"))
    return operation.name if operation.name in ("mean", "sum") else None


@graph_rule("loss_reduction")
def unaveraged_loss(history: RunHistory, graph: Graph) -> Iterator[Fault]:
    """Explain too large a step by losses that are summed, over micro-batches or over a batch."""
    optimizers = history.wiring.optimizers
    if len(optimizers) != 1 or optimizers[0]["type"] not in _PLAIN_OPTIMIZERS:
        return
    loss = graph.losses[0]
    terms = [term for term in graph.terms(loss) if abs(term.factor) >= 1]
    cycles = history.wiring.cycles
    passes = sum(event.what == "backward" for event in cycles[0].events) if cycles else 0
    # A pipeline's schedule averages the micro-batches itself, after their backward passes.
    passes = 1 if history.catalog.stages else passes
    if terms and passes > 1 and len({each.record.get("at") for each in graph.losses}) == 1:
        yield Fault(
            loss,
            f"The losses{loss.at} of {passes} micro-batches are summed, not averaged, so each step "
            f"is {passes} times as large as that of one batch.",
            f"Divide the loss by {passes} before backward.",
        )
    for operation, _ in terms:
        if _reduction(operation) == "sum" and operation in graph.from_inputs:
            count = operation.inputs[0].shape[0] if operation.inputs[0].shape else 1
            yield Fault(
                operation,
                f"The loss{operation.at} is summed over {count:,} examples, not averaged, so the "
                "gradient is that many times as large.",
                "Use the mean as its reduction.",
            )
