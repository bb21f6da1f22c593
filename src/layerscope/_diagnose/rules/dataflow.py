"""Faults in a step's flow of values: dropped results, self-comparisons and no non-linearity."""

from collections.abc import Iterator

from layerscope._diagnose.faults import Fault, graph_rule
from layerscope._diagnose.graph import MOVES, Graph
from layerscope._diagnose.history import RunHistory
from layerscope._diagnose.wiring import average

# People take these for operations in place, or forget to assign them.
_EASILY_DROPPED = frozenset(
    {"masked_fill", "clamp", "index_add", "index_fill", "scatter", "scatter_add", "normalize"}
    | {"relu", "gelu", "silu", "leaky_relu", "dropout", "layer_norm", "batch_norm"}
)
_MANY_NEIGHBOURS = 12
_AFFINE = MOVES | {"linear", "conv1d", "conv2d", "parameter", "dropout", "add"}


@graph_rule("dropped_result")
def dropped_result(history: RunHistory, graph: Graph) -> Iterator[Fault]:
    """Find an operation whose result is never used, while its input goes on without it."""
    for operation in graph.operations:
        if operation.name not in _EASILY_DROPPED or operation.users or not operation.has_gradient:
            continue
        source = operation.inputs[0]
        goes_on = any(
            user.place > operation.place and user in graph.trained for user in source.users
        )
        if goes_on and operation.layer is not None and source.name != "parameter":
            yield Fault(
                operation,
                f"The result of {operation.title}{operation.at} is discarded, so it has no effect: "
                "it does not work in place, and the code goes on with its input.",
                "Assign the result, and use it.",
            )


# At first, a teacher or a reference is rightly a copy of the model.
@graph_rule("self_comparison", at_end=True)
def self_comparison(history: RunHistory, graph: Graph) -> Iterator[Fault]:
    """Find a loss between two tensors that should differ, and that are the same."""
    pairs = [(each.operation, each.prediction, each.target) for each in graph.comparisons]
    for operation in graph.named("matmul", "cosine_similarity"):
        if operation.layer is None and len(operation.inputs) == 2:
            pairs.append((operation, *operation.inputs))  # type: ignore[arg-type]
    for operation, first, second in pairs:
        one, other = first.maker(), second.maker()
        is_by_example = one in graph.from_inputs and one.shape == other.shape and one.size > 8
        is_whole = first.size == one.size and second.size == other.size
        is_gram = one is other and operation.name in ("matmul", "cosine_similarity")
        if is_by_example and is_whole and not is_gram and one.equals(other):
            yield Fault(
                operation,
                f"{operation.title}{operation.at} compares a tensor with itself: its two sides, "
                "such as two views of an example, are identical, so the task is trivial.",
                "Compute the second side from the other view or the target.",
            )


@graph_rule("linear_model")
def linear_model(history: RunHistory, graph: Graph) -> Iterator[Fault]:
    """Find a stack of layers with no activation function, which is no more than one layer."""
    for output in graph.named("output")[:1]:
        inner = [
            op
            for op in output.maker(MOVES | {"sigmoid", "log_softmax"}).before()
            if op.layer is not None
        ]
        layers = [op for op in inner if op.name in ("linear", "conv1d", "conv2d")]
        if len(layers) < 2 or any(op.name not in _AFFINE for op in inner):
            continue
        # A narrow middle is a factorisation, or a linear autoencoder.
        last, first = layers[0], layers[-1]
        is_chained = first in last.before() and all(op in graph.trained for op in layers)
        if (
            is_chained
            and first.size > min(first.inputs[0].size, last.size)
            and first.size >= first.inputs[0].size
        ):
            yield Fault(
                first,
                f"The model's {len(layers)} layers have no activation function between them, so "
                "together they are linear, and can fit no non-linear relation.",
                "Put a non-linearity such as ReLU after each hidden layer.",
            )


@graph_rule("unnormalised_sum")
def summed_neighbours(history: RunHistory, graph: Graph) -> Iterator[Fault]:
    """Find a graph network that sums many neighbours, with nothing to undo the growth."""
    if any(
        "norm" in op.name or op.name in ("div", "softmax")
        for op in graph.used
        if op.layer is not None
    ):
        return
    for product in graph.named("matmul"):
        links, mean = product.inputs[0], product.inputs[0].value("mean")
        is_square = len(links.shape) > 1 and links.shape[-1] == links.shape[-2]
        is_binary = links.value("max") == 1 and abs(links.value("std") ** 2 - mean + mean**2) < 1e-4
        if is_square and is_binary and (degree := mean * links.shape[-1]) >= _MANY_NEIGHBOURS:
            yield Fault(
                product,
                f"The adjacency matrix{product.at} is not normalised by the degree, so each layer "
                f"sums about {degree:.0f} neighbours, and multiplies the features' size by as "
                "much.",
                "Divide it by the nodes' degrees.",
            )


@graph_rule("wrong_noise")
def wrong_noise(history: RunHistory, graph: Graph) -> Iterator[Fault]:
    """Find noise that should be normal and is uniform, or that is the same in every step."""
    advice = "Draw it with randn, not rand."
    for noise in graph.named("rand_like", "rand"):
        scaled = [user for user in noise.users if user.name == "mul" and user.has_gradient]
        if any(source.maker().name in ("exp", "softplus") for op in scaled for source in op.inputs):
            message = f"The noise of the sample{noise.at} is uniform from 0 to 1, and not Gaussian."
            yield Fault(noise, message, advice)
    inputs = next(iter(history.wiring.inputs().values()), [])
    for windows, (loss, *_) in zip(history.wiring.targets(), graph.comparisons, strict=False):
        is_like_input = bool(inputs) and windows[0]["shape"] == inputs[0]["shape"]
        if not (is_like_input and len(windows) > 1 and len(graph.named("input")) > 1):
            continue
        low, high, std = (average(windows, key) for key in ("min", "max", "std"))
        is_new = average(windows, "seen_before") == 0
        if is_new and 0 <= low < 0.01 and 0.99 < high <= 1 and abs(std - 12**-0.5) < 0.005:
            message = (
                f"The noise that the loss{loss.at} asks for is uniform from 0 to 1, not Gaussian."
            )
            yield Fault(loss, message, advice)
        elif (
            average(windows, "same_as_previous") > 0.9 > average(inputs, "same_as_previous") and std
        ):
            yield Fault(
                loss,
                f"The target of the loss{loss.at} is the same noise in every step, as when the "
                "random seed is reset each time, so the model learns it by heart.",
                "Seed the generator once, before the loop.",
            )
