"""Faults of reinforcement learning's two usual losses: the bootstrapped target and the policy's."""

from collections.abc import Iterator

from layerscope._diagnose.faults import Fault, graph_rule
from layerscope._diagnose.graph import MOVES, Graph, Operation, is_log_probability
from layerscope._diagnose.history import RunHistory
from layerscope._diagnose.rules.loss_terms import signed_parts

_EXTREMES = {"min": -1, "minimum": -1, "max": 1, "maximum": 1}


@graph_rule("target_not_detached")
def target_not_detached(history: RunHistory, graph: Graph) -> Iterator[Fault]:
    """Find a bootstrapped target or an advantage through which the gradient flows."""
    for (operation, prediction, target), output in graph.bootstraps:
        own = prediction.comes_from("output")
        is_same_model = own is not None and own.record["model"] == output.record["model"]
        has_reward = not all(source.has_gradient for source in target.maker().inputs)
        if target.has_gradient and is_same_model and has_reward and output in graph.trained:
            yield Fault(
                target,
                f"The bootstrapped target{target.at} is not detached, so the gradient of "
                f"{operation.title} flows through it, and pulls the target towards the prediction.",
                f"Apply {target.term('detach()')} to the target.",
            )
    for product in graph.named("mul"):
        makers = [
            source.maker(MOVES | {"neg", "gather", "sum", "div"}) for source in product.inputs
        ]
        if len(makers) != 2 or not all(maker in graph.trained for maker in makers):
            continue
        for log, weight in (makers, makers[::-1]):
            is_difference = weight.name == "sub" and not is_log_probability(weight)
            is_advantage = is_difference and not all(op.has_gradient for op in weight.inputs)
            if is_log_probability(log) and is_advantage and len(weight.inputs) == 2:
                yield Fault(
                    product,
                    f"The advantage in the policy loss{product.at} is not detached, so that loss's "
                    "gradient flows into the value estimate, and corrupts the critic.",
                    f"Apply {product.term('detach()')} to the advantage there.",
                )


@graph_rule("bootstrap")
def bootstrap(history: RunHistory, graph: Graph) -> Iterator[Fault]:
    """Find a bootstrapped target with an inverted mask, or that bypasses its target network."""
    for (_, prediction, target), output in graph.bootstraps:
        for product in _products(target, output):
            masks = [op for op in product.inputs if not op.comes_from("output", depth=8)]
            if any(
                op.value("min") == 0 < op.value("mean") < 0.25 * op.value("max") for op in masks
            ):
                yield Fault(
                    product,
                    f"The terminal mask{product.at} is inverted: it keeps the next state's value "
                    "only where an episode is done, and drops it everywhere else.",
                    "Multiply by 1 - done.",
                )
        own = prediction.comes_from("output")
        given = [op.comes_from("input") for op in (prediction, output)]
        if given[0] and given[1] and given[0].equals(given[1]):
            yield Fault(
                output,
                f"The bootstrapped target{target.at} is computed from the same state as the "
                "prediction, and not from the next state.",
                "Give that call the next states.",
                output.record["model"],
            )
        idle = [name for name in _uncalled_models(history) if "target" in name.lower()]
        if own and idle and output.record["model"] == own.record["model"]:
            yield Fault(
                target,
                f"The target{target.at} takes the next state's value from the online network's own "
                f"output, and the target network {idle[0]!r} is never called.",
                f"Compute that value with {idle[0]!r}.",
            )


def _products(target: Operation, output: Operation) -> list[Operation]:
    """Return the multiplications on the way from a model's output to a target."""
    between = [op for op in target.before(6) if op.name == "mul" and op.layer is None]
    return [op for op in between if output in op.before(8) and len(op.inputs) == 2]


def _uncalled_models(history: RunHistory) -> list[str]:
    called = [str(event.whom) for cycle in history.wiring.cycles for event in cycle.events]
    names = history.meta.get("models", ()) if called else ()
    return [name for name in names if not any(history.model.holds(name, one) for one in called)]


@graph_rule("policy_loss")
def clipped_objective(history: RunHistory, graph: Graph) -> Iterator[Fault]:
    """Find a clipped policy loss whose ratio is upside down, or that takes the wrong bound."""
    for loss in graph.losses:
        for operation, sign, _ in signed_parts(loss, stops_at=frozenset(_EXTREMES)):
            clip = operation.comes_from("clamp", depth=3) if operation.name in _EXTREMES else None
            if clip is None or len(operation.inputs) != 2 or not _is_about_one(clip):
                continue
            ratio = clip.inputs[0].maker()
            difference = ratio.inputs[0].maker() if ratio.name == "exp" else ratio
            if sign != _EXTREMES[operation.name]:
                yield Fault(
                    operation,
                    f"The clipped objective{operation.at} has the wrong sign around its "
                    f"{operation.title}: it takes the better of its two terms, so the clipping "
                    "limits nothing.",
                    "Minimise -min(ratio * advantage, clipped * advantage).",
                )
            elif difference.name in ("sub", "div") and len(difference.inputs) == 2:
                yield from _ratio_faults(difference, is_log=ratio.name == "exp")


@graph_rule("policy_loss")
def unused_critic(history: RunHistory, graph: Graph) -> Iterator[Fault]:
    """Find a policy loss that is weighted by the very returns that a critic is trained on."""
    returns = {comparison.target.maker() for comparison in graph.comparisons}
    for product in graph.named("mul"):
        makers = [op.maker(MOVES | {"neg", "gather", "sum", "detach"}) for op in product.inputs]
        if any(map(is_log_probability, makers)) and not returns.isdisjoint(makers):
            yield Fault(
                product,
                f"The policy loss{product.at} is weighted by the returns alone. A critic is "
                "trained on them, but its values are not used as a baseline.",
                "Weight it by the advantage: the returns minus the detached values.",
            )


def _is_about_one(clamp: Operation) -> bool:
    named = [clamp.record[key] for key in ("min", "max") if key in clamp.record]
    limits = [*clamp.record.get("numbers", ()), *named]
    return len(limits) == 2 and 0.4 < limits[0] < 1 < limits[1] < 1.6


def _ratio_faults(difference: Operation, is_log: bool) -> Iterator[Fault]:
    new, old = difference.inputs
    if old.has_gradient and new.has_gradient:
        yield Fault(
            difference,
            f"The old log-probabilities in the ratio{difference.at} are not detached, so they "
            "follow the policy, and their gradient cancels the new ones'.",
            "Store them once, under no_grad, when the actions are taken.",
        )
    elif old.has_gradient:
        message = f"The policy ratio{difference.at} is inverted: it is the old over the new."
        yield Fault(difference, message, "Swap the two, as in (new - old).exp().")
    elif difference.name == "div" and not is_log and new.value("max") < 0:
        message = f"The policy ratio{difference.at} divides log-probabilities, not probabilities."
        yield Fault(difference, message, "Use (new - old).exp().")
