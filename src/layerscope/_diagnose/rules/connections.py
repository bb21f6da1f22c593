"""Gradients that do not go where they should: cut paths, stray parameters and collapse."""

from collections.abc import Iterator

from layerscope._diagnose.faults import Fault, graph_rule, warning
from layerscope._diagnose.finding import Finding
from layerscope._diagnose.graph import Graph, Operation
from layerscope._diagnose.history import RunHistory
from layerscope._util.text import counted

_CALLS = {"detach": "detach()", "data": ".data", "item": ".item()", "numpy": ".numpy()"}
_COPIES = ("tensor", "as_tensor", "float", "tolist", "array")
# Their gradient is zero everywhere.
_STEPS = ("round", "sign", "floor", "ceil", "trunc")
_LEAST_COLLAPSE_STEP = 30


def _has_no_slope(operation: Operation) -> bool:
    return operation.name in _STEPS or (operation.name == "mul" and operation.number == 0)


def _cuts(operations: list[Operation]) -> Iterator[Operation]:
    for operation in operations:
        is_fed = any(source.has_gradient for source in operation.inputs)
        is_closed = not operation.has_gradient or _has_no_slope(operation)
        # These take only a shape or a gradient from their tensor.
        is_unrelated = (
            operation.name == "grad" or "like" in operation.name or "new_" in operation.name[:4]
        )
        if is_fed and is_closed and not (is_unrelated or operation.record.get("custom")):
            yield operation


def _explain(cut: Operation) -> tuple[str, str]:
    """Return words for what cuts a gradient, and the change that restores it."""
    if cut.record.get("no_grad"):
        return f"runs under no_grad{cut.at}", "Move it out of the no_grad block."
    if cut.name == "mul" and cut.number == 0:
        return f"is multiplied by zero{cut.at}", "Give that coefficient a value above 0."
    if cut.name in _CALLS:
        call = cut.term(_CALLS[cut.name])
        return f"is detached from the graph by {call}{cut.at}", f"Remove the {call} there."
    if cut.name in _COPIES:
        words = f"is copied into a new tensor{cut.at}, which detaches it from the graph"
        return words, "Use the tensor itself there, and torch.stack to join several."
    words = f"goes through {cut.title}{cut.at}, which is not differentiable"
    return words, f"Compute the loss from the values before the {cut.title}."


def why_no_gradient(history: RunHistory, layer: str) -> tuple[str, str] | None:
    """Return words for the operation that keeps the gradient from a layer, and the advice."""
    for graph in reversed(history.wiring.graphs):
        own = {
            operation
            for operation in graph.operations
            if operation.name == "parameter" and operation.record.get("owner") == layer
        }
        # A copy through NumPy leaves no link, so an unused cut is the next best.
        for cut in (*_cuts(graph.used), *_cuts(graph.operations)):
            is_possible = _has_no_slope(cut) or own.isdisjoint(graph.trained)
            if is_possible and not own.isdisjoint(cut.before()):
                words, advice = _explain(cut)
                return f"{'it' if cut.record.get('no_grad') else 'its output'} {words}", advice
    return None


@graph_rule("no_gradient")
def detached_loss(history: RunHistory, graph: Graph) -> Iterator[Fault]:
    """Find a loss, or a term of it, that was computed from the model but has no gradient."""
    for loss in graph.losses:
        reached = [op for op in loss.before() if op in graph.trained]
        # A custom function may fill its result through a view or a kernel, which leaves no link.
        is_linked = any(
            op.has_gradient and (op.name in ("parameter", "constant") or op.record.get("custom"))
            for op in reached
        )
        if not is_linked and len(graph.operations) > len(reached) + 1:
            cut = next(_cuts(loss.before()), None) or next(_cuts(graph.operations[::-1]), None)
            if cut is not None:
                words, advice = _explain(cut)
                message = f"No gradient reaches any weight: the loss {words}."
                yield Fault(cut, message, advice)
        for term, factor in graph.terms(loss):
            cut = None if term.has_gradient or not factor else next(_cuts(term.before()), None)
            # A loss minus its own detached value is a way to shift it.
            if cut and not (cut.inputs[0].size == 1 and cut.inputs[0] in graph.trained):
                words, advice = _explain(cut)
                message = f"One term of the loss has no gradient, and so no effect: it {words}."
                yield Fault(cut, message, advice, _layer_without_gradient(cut, graph))


def _layer_without_gradient(cut: Operation, graph: Graph) -> str | None:
    """Return the last layer before a cut, if that leaves it with no gradient at all."""
    weight = cut.comes_from("parameter")
    return None if weight is None or weight in graph.trained else weight.record.get("owner")


def stray_parameters(history: RunHistory) -> Iterator[Finding]:
    """Find weights that the loss depends on, but that belong to no watched model."""
    graphs = history.wiring.graphs
    strays = [[op for op in graph.used if _is_stray(op, graph)] for graph in graphs]
    if not any(strays):
        return
    graph, found = next(pair for pair in zip(graphs, strays, strict=True) if pair[1])
    stray = next((op for op in found if op.layer is not None), found[0])
    use, holder = stray.users[0], stray.record.get("holder")
    later = [op for op in strays[-1] if (op.shape, op.layer) == (stray.shape, stray.layer)]
    is_repeated = strays[-1] is not found and bool(later)
    is_still = is_repeated and any(
        op.record.get("values") == stray.record.get("values") for op in later
    )
    layer, many = stray.layer, counted(len(found), "weight")
    if stray.record.get("held") or (is_repeated and not is_still and holder):
        return
    if holder and holder["type"] in ("list", "tuple", "dict"):
        container = "nn.ModuleDict" if holder["type"] == "dict" else "nn.ModuleList"
        layer = f"{layer}.{holder['attribute']}".lstrip(".")
        message = (
            f"The attribute {holder['attribute']!r} is a plain {holder['type']}, so what it holds "
            f"is not registered. The model uses {many} from it{use.at} that no optimizer trains."
        )
        advice = f"Make it an {container}, or an nn.ParameterList for bare parameters."
    elif holder:
        message = (
            f"The attribute {holder['attribute']!r} requires a gradient{use.at}, but is not "
            "registered as a parameter, so it is in no optimizer and is never trained."
        )
        advice = "Wrap it in nn.Parameter, as the last thing that you do to it."
    elif layer is not None and is_repeated and not is_still:
        message = (
            f"A layer is created inside forward{use.at}, so it gets new random weights in every "
            "call. They are not registered, and no optimizer trains them."
        )
        advice = "Create the layer once, in __init__."
    elif is_still and (layer is not None or len(found) <= 2):
        message = (
            f"The loss depends on {many}{use.at} that belong to no watched model, are in no "
            "optimizer, and never change."
        )
        advice = "Add them to the optimizer, or set requires_grad=False if they should stay."
    else:
        return
    yield warning(
        "unregistered_parameter", graph.step, message, advice, layer, source=use.record.get("at")
    )


def _is_stray(operation: Operation, graph: Graph) -> bool:
    is_unknown = operation.name == "parameter" and "name" not in operation.record
    is_kept = operation.name == "leaf" and "holder" in operation.record
    return (is_unknown or is_kept) and operation in graph.trained and bool(operation.users)


def collapse(history: RunHistory) -> Iterator[Finding]:
    """Find embeddings that have become the same for every example, in a loss that compares them."""
    graphs = history.wiring.graphs
    if not graphs or graphs[-1].step - graphs[0].step < _LEAST_COLLAPSE_STEP:
        return
    graph = graphs[-1]
    outputs = [op for op in graph.named("output") if len(op.shape) == 2 and min(op.shape) >= 4]
    compared = [
        *graph.named("cosine_similarity", "normalize"),
        *(c.operation for c in graph.comparisons),
    ]
    is_fixed = any(not c.target.comes_from("output") for c in graph.comparisons)
    if len(outputs) < 2 or not compared or is_fixed or graph.bootstraps:
        return
    sizes = [(op.value("mean") ** 2 + op.value("std") ** 2) ** 0.5 for op in outputs]
    first = [op.value("spread") for op in graphs[0].named("output") if op.shape == outputs[0].shape]
    shares = [
        op.value("spread") / max(size, 1e-30) for op, size in zip(outputs, sizes, strict=True)
    ]
    has_shrunk = bool(first) and all(op.value("spread") < 0.05 * min(first) for op in outputs)
    if not (min(shares) < 0.03 or has_shrunk):
        return
    is_stopped = any(not op.has_gradient for op in graph.named("detach", "output", "data"))
    use = compared[-1]
    yield warning(
        "collapse",
        graphs[0].step,
        f"The embeddings have collapsed to nearly the same vector for every example. The loss"
        f"{use.at} rewards that, since "
        + (
            "nothing pushes different examples apart."
            if is_stopped
            else "the gradient flows through both branches, with no stop-gradient on the target."
        ),
        "Add a predictor to the trained branch, or a term with negative examples."
        if is_stopped
        else f"Apply {use.term('detach()')} to the target branch.",
        spread=min(shares),
        source=use.record.get("at"),
    )
