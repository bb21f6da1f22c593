"""Layers that are set up wrongly: frozen at random, never updated, or with harmful settings."""

from collections.abc import Iterator

import numpy as np

from layerscope._diagnose.faults import Fault, graph_rule, warning
from layerscope._diagnose.finding import Finding
from layerscope._diagnose.graph import Graph
from layerscope._diagnose.history import RunHistory
from layerscope._diagnose.onsets import across, typical
from layerscope._diagnose.rules.gradients import total_norm
from layerscope._diagnose.weight_setup import AT_RANDOM, frozen_layers, is_untrained

_LEAST_STALE_STEPS = 100
_FOLLOWERS = ("ema", "momentum", "average")
_REFERENCES = ("ref", "old", "prior", "frozen", "base", "init")


@graph_rule("layer_setting")
def layer_setting(history: RunHistory, graph: Graph) -> Iterator[Fault]:
    """Find a dropout or a batch norm whose number was meant for another convention."""
    for operation in graph.used:
        record = operation.record
        if "dropout" in operation.name and record.get("training") and record.get("p", 0) >= 0.8:
            yield Fault(
                operation,
                f"The dropout{operation.at} has {operation.term('p')}={record['p']}, which is the "
                "share that is dropped, and not the keep probability.",
                f"Use {operation.term('p')}={1 - record['p']:.2g}.",
            )
        elif operation.name == "batch_norm" and record.get("eps", 0) >= 0.1:
            yield Fault(
                operation,
                f"The batch norm has eps={record['eps']}, which swamps the variance. Its second "
                "argument is eps, and not the momentum.",
                "Pass the momentum by keyword, and leave eps as it is.",
            )
        elif operation.name == "batch_norm" and 0.8 <= record.get("momentum", 0) < 1:
            yield Fault(
                operation,
                f"The batch norm has momentum={record['momentum']}. In PyTorch that is the weight "
                "of the newest batch, so the running statistics are those of the last batch alone.",
                f"Use momentum={1 - record['momentum']:.2g}.",
            )


@graph_rule("wrong_mode")
def noisy_teacher(history: RunHistory, graph: Graph) -> Iterator[Fault]:
    """Find a fixed teacher or reference model that runs with its dropout on."""
    last = history.wiring.graphs[-1]
    trained = {op.record.get("name") for op in graph.named("parameter") if op in graph.trained}
    for dropout in graph.named("dropout") if graph is not last else ():
        is_on = dropout.record.get("training") and dropout.record.get("p", 0) > 0
        weight = (
            dropout.comes_from("parameter") if is_on and dropout.record.get("no_grad") else None
        )
        if (
            weight is None
            or (weight.record.get("name") or 0) in trained
            or weight.record.get("held")
        ):
            continue
        # A moving average is often left in train mode on purpose.
        if any(
            op.record.get("values") == weight.record.get("values") for op in last.named("parameter")
        ):
            yield Fault(
                dropout,
                f"A frozen model{dropout.at} runs in train mode, so its dropout is on and makes "
                "its outputs noisy.",
                "Call eval() on it, and keep it out of model.train().",
            )


def same_weights(history: RunHistory) -> Iterator[Finding]:
    """Find hidden layers whose weights all start with one value, so their units stay alike."""
    weights = history.grid("weight")
    rows = history.model.matrix_rows(weights.names)
    alike = [row for row in rows if weights.std[row, 0] < 1e-6 * abs(weights.mean[row, 0])]
    if len(alike) > 1 and 2 * len(alike) > len(rows):
        yield warning(
            "initialisation",
            int(history.steps[0]),
            f"The weights are initialised to the same value, {weights.mean[alike[0], 0]:.3g}, so "
            "nothing breaks the symmetry between a layer's units, and they all learn alike.",
            AT_RANDOM,
            weights.layers[alike[0]],
        )


@graph_rule("initialisation")
def confident_start(history: RunHistory, graph: Graph) -> Iterator[Fault]:
    """Explain trouble by a model whose first scores are huge, and so confidently wrong."""
    losses = graph.named("cross_entropy", "binary_cross_entropy_with_logits", "log_sigmoid")
    for loss in losses if graph is history.wiring.graphs[0] else ():
        table = loss.inputs[0].comes_from("embedding")
        if (size := loss.inputs[0].value("std")) > 4 and table and table.value("std") > 0.8:
            yield Fault(
                table,
                f"The embeddings are initialised too large, with the default deviation of 1, so "
                f"the first logits have a deviation of {size:.3g} and saturate the loss.",
                "Initialise them with a deviation of 0.02.",
            )


def frozen_head(history: RunHistory) -> Iterator[Finding]:
    """Find a last layer that is frozen although it was never trained."""
    weights, frozen = history.grid("weight"), frozen_layers(history)
    matrices = [name for name in weights.names if history.model.is_matrix(name)]
    if len(matrices) < 2 or len(history.meta.get("models", ())) > 1 or all(frozen.values()):
        return
    layer = history.model.layer_of(matrices[-1])
    is_adapted = any(history.model.holds(layer, other) for other in frozen if not frozen[other])
    is_head = history.model.has_run(layer) and not any(
        history.model.place(other) > history.model.place(layer) for other in frozen
    )
    trains_matrices = any(not frozen.get(history.model.layer_of(name)) for name in matrices)
    # Adapters may well steer a frozen model.
    is_steered = is_adapted or (trains_matrices and sum(frozen.values()) > 1)
    if frozen.get(layer) and is_head and not is_steered and is_untrained(history, matrices[-1]):
        yield warning(
            "not_updated",
            history.catalog.parameter_states[matrices[-1]][-1][0],
            f"The last layer is frozen, with {history.term('requires_grad=False')}, but it still "
            "has its random initial weights.",
            "Unfreeze it.",
            layer,
        )


def _untrained_copies(history: RunHistory) -> Iterator[tuple[str, str, list[tuple[str, str]]]]:
    """Yield each untrained model with the same weights' names as a trained one, and those pairs."""
    weights, last = history.grid("weight"), int(history.steps[-1])
    groups: dict[str, dict[str, str]] = {}
    for name in weights.names:
        prefix, _, rest = name.replace("/", ".").partition(".")
        groups.setdefault(prefix, {})[rest] = name
    is_held = {
        prefix: any(history.model.has_optimizer(name, last) for name in names.values())
        for prefix, names in groups.items()
    }
    for follower in (prefix for prefix in groups if not is_held[prefix]):
        for leader in (prefix for prefix in groups if is_held[prefix]):
            own, theirs = groups[follower], groups[leader]
            pairs = [(own[key], theirs[key]) for key in own if key in theirs]
            sizes = [weights.count[[weights.index[name] for name in pair], 0] for pair in pairs]
            if len(pairs) == len(own) > 1 and all(one == other for one, other in sizes):
                yield follower, leader, pairs
                break


def stale_target(history: RunHistory) -> Iterator[Finding]:
    """Find a target network or a moving average that follows its model never, or at once."""
    weights = history.grid("weight")
    if len(history.steps) < 20 or not history.meta.get("optimizers"):
        return
    for follower, leader, pairs in _untrained_copies(history):
        own, theirs = (weights.aligned(weights.rms, names) for names in zip(*pairs, strict=True))
        is_bootstrap = any(
            output.record["model"] == follower
            for graph in history.wiring.graphs
            for _, output in graph.bootstraps
        )
        began_alike = bool((own[:, 0] == theirs[:, 0]).all())
        is_new_teacher = began_alike and any(is_untrained(history, name) for name, _ in pairs)
        is_meant = is_bootstrap or any(word in follower.lower() for word in _FOLLOWERS)
        is_meant |= is_new_teacher and not any(word in follower.lower() for word in _REFERENCES)
        count, step = int(history.steps[-1] - history.steps[0]) + 1, int(history.steps[0])
        moves = np.abs(np.diff(theirs))
        if not is_meant or not np.nansum(moves):
            continue
        if (own == own[:, :1]).all() and count >= _LEAST_STALE_STEPS:
            loads = (c.find("load") for c in history.wiring.cycles)
            load = next((event for event in loads if event and event.whom == follower), None)
            why = (
                f" load_state_dict{load.at} gives it the weights that it already has."
                if load
                else ""
            )
            yield warning(
                "stale_target",
                step,
                f"The target network {follower!r} is never updated: its weights have not changed "
                f"in {count:,} steps, while {leader!r} has moved on.{why}",
                f"Copy or average the weights of {leader!r} into it, in place.",
                follower,
            )
        elif typical((np.abs(own - theirs)[:, 1:] / moves).ravel()) < 0.15:
            yield warning(
                "stale_target",
                step,
                f"The target network {follower!r} does not lag: it is a copy of {leader!r} after "
                "every step, as when the two factors of its moving average are swapped.",
                "Weight its own old value by the decay, such as 0.99, and the new one by the rest.",
                follower,
            )


def strong_regularisation(history: RunHistory) -> Iterator[Finding]:
    """Explain a lack of progress by a weight decay or a clipping that overwhelms the gradient."""
    optimizers, weights = history.wiring.optimizers, history.grid("weight")
    if len(optimizers) != 1 or len(history.steps) < 10 or not len(weights):
        return
    step, decay = int(history.steps[0]), optimizers[0].get("weight_decay", 0)
    rows = history.model.matrix_rows(weights.names)
    left = across(weights.rms[rows] / weights.rms[rows, :1])[-1]
    limit = history.wiring.loop.get("clip_limit", np.inf)
    total = total_norm(history)
    if decay and left < 0.4:
        is_coupled = (history.meta.get("framework"), optimizers[0]["type"]) == ("torch", "Adam")
        yield warning(
            "weight_decay",
            step,
            f"The weight decay of {decay:g} overwhelms the gradient: it has shrunk the weights to "
            f"{left:.1%} of their size.",
            "Use AdamW, whose decay is decoupled." if is_coupled else "Lower weight_decay to 1e-4.",
        )
    elif optimizers[0]["type"] == "SGD" and limit < 0.05 and typical(total) > 0.99 * limit:
        yield warning(
            "update_too_small",
            step,
            f"The gradient is clipped to a norm of {limit:g} in most steps, which makes them tiny.",
            "Raise the clipping's limit to 1.",
        )
