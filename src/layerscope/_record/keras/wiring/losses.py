"""The operations of one call of a Keras loss, in the form that PyTorch's losses have."""

from typing import Any

from layerscope._frameworks.keras import internals
from layerscope._record.keras.context import KerasBackend
from layerscope._record.keras.wiring.layer_graph import LayerGraph, dtype_of, shape_of
from layerscope._record.wiring.messages import Message
from layerscope._record.wiring.nodes import Node, Shape
from layerscope._record.wiring.source_lines import first_users_line

# By Keras's function, PyTorch's for probabilities or plain values, and PyTorch's for logits.
_FUNCTIONS = {
    "binary_crossentropy": ("binary_cross_entropy", "binary_cross_entropy_with_logits"),
    "categorical_crossentropy": ("nll_loss", "cross_entropy"),
    "sparse_categorical_crossentropy": ("nll_loss", "cross_entropy"),
    "mean_squared_error": ("mse_loss",) * 2,
    "mean_absolute_error": ("l1_loss",) * 2,
    "huber": ("huber_loss",) * 2,
}


def add_loss(
    backend: KerasBackend,
    graph: LayerGraph,
    message: Message,
    loss: Any,
    operands: tuple[Any, Any, Any],
    result: Any,
) -> None:
    """Add the call ``result = loss(*operands)`` to the graph, and its samples to the message."""
    y_true, y_pred, sample_weight = operands
    function, settings = internals.loss_function(loss)
    is_own = str(getattr(function, "__module__", "")).startswith(internals.OWN_MODULES)
    name = function.__name__ if is_own else None
    scores = graph.node_of(y_pred)
    # A custom `train_step` may compute its targets with a model.
    target = Node("constant", [], _merged(shape_of(y_true), scores.shape), dtype_of(y_true))
    is_weighted = sample_weight is not None or internals.has_mask(y_pred)
    is_last_axis = settings.get("axis", -1) in (-1, len(scores.shape) - 1)
    if name not in _FUNCTIONS or not (is_last_axis and scores.shape and target.shape):
        end = None if is_own else backend.node_of(result, [(y_true, target), (y_pred, scores)])
        code = getattr(function, "__code__", None)
        at = first_users_line([(code.co_filename, code.co_firstlineno)] if code else [])
        end = end or Node(name or "custom_loss", [scores, target], (), "float32", at=at)
        if not is_own and scores.shape and target.shape:
            message.add_values(scores, y_pred)
            message.add_values(target, y_true)
    else:
        takes_logits = bool(settings.get("from_logits")) and not backend.loss_uses_logits(y_pred)
        op = _FUNCTIONS[name][takes_logits]
        ignored = settings.get("ignore_class")
        is_scored = not (is_weighted or settings.get("label_smoothing"))
        message.add_loss(op, (scores, y_pred), (target, y_true), is_scored, ignored)
        inputs = _operands(name, op, scores, target)
        inputs += [Node("constant", [], (), "float32")] * is_weighted
        reduction = {"sum": "sum", "none": "none", None: "none"}.get(loss.reduction, "mean")
        end = Node(op, inputs, (), "float32", keras=name, reduction=reduction, ignore_index=ignored)
    graph.ends.append(Node("backward", [end], (), "float32", grad=False))


def _merged(shape: Shape, other: Shape) -> Shape:
    """Return a shape with the sides that it lacks taken from another, but for the batch's."""
    known = (None, *other[1:], *[None] * len(shape))
    return tuple(side or known[axis] for axis, side in enumerate(shape))


def _operands(name: str, op: str, scores: Node, target: Node) -> list[Node]:
    """Return a loss's operands as Keras goes on with them: see `LossFunctionWrapper.call`."""
    if op in ("nll_loss", "cross_entropy"):
        is_sparse = name.startswith("sparse")
        if is_sparse and len(target.shape) == len(scores.shape):
            target = target.then("squeeze", target.shape[:-1])
        elif not is_sparse and len(target.shape) < len(scores.shape):
            target = target.then("unsqueeze", (*target.shape, 1))
        if op == "nll_loss":
            scores = scores.then("clamp", min=1e-7).then("log")
        return [scores.as_rows(1), target.as_rows(int(not is_sparse))]
    pair = [scores, target]
    for high, low in ((0, 1), (1, 0)):
        if pair[high].shape[-1] == 1 and len(pair[high].shape) == len(pair[low].shape) + 1:
            if len(pair[low].shape) == 1:
                pair[low] = pair[low].then("unsqueeze", (*pair[low].shape, 1))
            else:
                pair[high] = pair[high].then("squeeze", pair[high].shape[:-1])
    # What only one of them knows of a side holds for both.
    if len(pair[0].shape) == len(pair[1].shape) and None in (*pair[0].shape, *pair[1].shape):
        for own, other in ((0, 1), (1, 0)):
            sides = zip(pair[own].shape, pair[other].shape, strict=True)
            if (known := tuple(a or b for a, b in sides)) != pair[own].shape:
                pair[own] = pair[own].then("flatten", known)
    return pair
