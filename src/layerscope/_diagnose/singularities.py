"""Finds, among a layer's or a loss's traced operations, the one that made a NaN or an infinity."""

from collections.abc import Iterator
from typing import NamedTuple

from layerscope._diagnose.graph import MOVES, Graph, Operation
from layerscope._diagnose.history import RunHistory

# Below this, a constant rounds to zero in float16.
_SMALLEST_HALF = 6e-8
# float32 ends at exp(88), and scores that have come this far keep growing.
_LARGE_EXPONENT = 30


class Singularity(NamedTuple):
    """An operation that is undefined for some values, what happens there, and the cure."""

    operation: Operation
    what: str
    advice: str


def find_singularity(
    history: RunHistory, step: int, layer: str | None, is_backward: bool
) -> Singularity | None:
    """Return the unguarded operation in a layer, or with None in the loss, that fits best.

    If the step itself was traced, that is the one whose result was the first to go bad.
    """
    graphs = history.wiring.graphs
    graph = next((g for g in reversed(graphs) if g.step <= step), graphs[0] if graphs else None)
    if graph is None:
        return None
    own = [op for op in graph.used if op.layer == layer and op.inputs]
    found = list(_in_backward(own, graph) if is_backward else _in_forward(own))
    is_seen = graph.step == step and not is_backward
    spoiled = [each for each in found if is_seen and _makes_bad_values(each.operation)]
    return next(iter(spoiled or found), None)


def _makes_bad_values(operation: Operation) -> bool:
    is_bad = operation.value("nans") > 0 or operation.value("infs") > 0
    return is_bad and not any(source.value("nans") > 0 for source in operation.inputs)


def _is_guarded(operand: Operation) -> bool:
    """Tell whether a value has been kept away from zero, by an epsilon or a clamp."""
    maker = operand.maker(MOVES | {"sqrt"})
    least = _SMALLEST_HALF if maker.record.get("dtype") == "float16" else 0
    floor = maker.record.get("min", maker.number)
    is_kept_off = maker.name in ("add", "clamp", "clamp_min") and (floor or 0) > least
    return is_kept_off or (maker.name in ("exp", "softplus", "parameter") and operand.size == 1)


def _closest(operations: list[Operation], *names: str, operand: int = 0) -> list[Operation]:
    """Return the unguarded operations of these names, those whose operand was nearest 0 first."""
    named = [op for op in operations if op.name in names and len(op.inputs) > operand]
    unguarded = [op for op in named if not _is_guarded(op.inputs[operand])]
    return sorted(unguarded, key=lambda op: abs(op.inputs[operand].value("min")))


def _in_forward(operations: list[Operation]) -> Iterator[Singularity]:
    for op in operations:
        is_softmax = op.name == "exp" and {"sum", "div"} <= {user.name for user in op.readers()}
        if is_softmax and op.inputs[0].maker().name not in ("sub", "neg", "clamp", "tanh"):
            what = "overflows, in a softmax that does not subtract the maximum first"
            yield Singularity(op, what, "Use softmax or log_softmax, which are stable.")
        masked = op.inputs[0].comes_from("masked_fill", "where", depth=2)
        if op.name in ("softmax", "log_softmax") and masked and (masked.number or 0) < -1e30:
            what = "gets a row that is entirely masked with -inf, whose softmax is 0/0"
            yield Singularity(op, what, "Leave one position of each row unmasked.")
        elif op.name == "multi_head_attention_forward" and _has_mask(op):
            what = "gets a sequence whose keys are all masked, so its softmax is 0/0"
            yield Singularity(op, what, "Leave one position of each sequence unmasked.")
    for op in operations:
        if op.name == "mean" and op.size == 1 and (picked := _masked_selection(op)):
            what = f"is 0/0 when the mask{picked.at} selects nothing, and the selection is empty"
            yield Singularity(op, what, "Divide the sum by the count, clamped to at least 1.")
    for op in operations:
        if op.name == "exp" and (
            op.inputs[0].value("max") > _LARGE_EXPONENT or op.value("infs") > 0
        ):
            yield _overflow(op)
    for op in _closest(operations, "log", "log2", "log10"):
        yield _bad_logarithm(op)
    for op in operations:
        if op.name in ("acos", "arccos", "asin", "atanh") and not _is_inside_one(op):
            what = "gets a value that rounding has put at or just beyond -1 or 1"
            yield Singularity(op, what, "Clamp its input to within 1e-6 of -1 and 1.")
    for op in _closest(operations, "div", operand=1):
        yield _bad_division(op)
    for op in _closest(operations, "sqrt", "rsqrt") + _fractional_powers(operations):
        if (
            op.inputs[0].maker().name not in ("pow", "square", "var", "abs")
            and not op.inputs[0].value("min") > 1e-3
        ):
            what = "takes the square root of a negative number, or divides by the root of 0"
            yield Singularity(op, what, "Clamp its input to at least 1e-12.")
    for op in operations:
        if op.name == "exp" and op.inputs[0].maker().name not in ("clamp", "log_softmax"):
            yield _overflow(op)
        elif op.name in ("std", "var"):
            what = "is taken over a single value, which gives 0/0"
            yield Singularity(op, what, "Pass correction=0, or skip batches of one.")


def _masked_selection(mean: Operation) -> Operation | None:
    """Return the operation just before a mean that picks elements by a boolean mask, if any."""
    picks = (op for op in mean.before(3) if op.name in ("getitem", "masked_select"))
    return next((op for op in picks if op.inputs[-1].record.get("dtype") == "bool"), None)


def _overflow(exponential: Operation) -> Singularity:
    return Singularity(exponential, "overflows to infinity", "Subtract the maximum from its input.")


def _has_mask(operation: Operation) -> bool:
    return any(op.value("infs") > 0 or op.record.get("dtype") == "bool" for op in operation.inputs)


def _is_inside_one(operation: Operation) -> bool:
    maker = operation.inputs[0].maker()
    limits = [*maker.record.get("numbers", ()), maker.record.get("max", 0)]
    return maker.name == "clamp" and max(map(abs, limits)) < 1


def _fractional_powers(operations: list[Operation]) -> list[Operation]:
    return [
        op for op in _closest(operations, "pow") if (op.number or 0) % 1 and (op.number or 0) < 1
    ]


def _bad_logarithm(operation: Operation) -> Singularity:
    maker = operation.inputs[0].maker(MOVES | {"rsub", "gather", "add"})
    if maker.name in ("softmax", "sigmoid"):
        stable = "log_softmax" if maker.name == "softmax" else operation.term("logsigmoid")
        what = (
            f"takes log(0), once the {maker.title} saturates and a probability underflows to zero"
        )
        return Singularity(operation, what, f"Use {stable} on the logits, which is stable.")
    what = "takes log(0), or the log of a negative number"
    return Singularity(operation, what, "Clamp its input to at least 1e-8.")


def _bad_division(operation: Operation) -> Singularity:
    divisor = operation.inputs[1].maker()
    if divisor.name in ("sum", "count_nonzero") and not divisor.has_gradient:
        what = "divides by zero, 0/0, on an empty count, as when every label or token is masked"
        return Singularity(operation, what, "Clamp the count to at least 1.")
    what = f"divides by zero, where its {divisor.title} is 0 and has no epsilon"
    return Singularity(operation, what, "Add an epsilon such as 1e-6 to the denominator.")


def _in_backward(operations: list[Operation], graph: Graph) -> Iterator[Singularity]:
    live = [operation for operation in operations if operation in graph.trained]
    for op in _closest(live, "sqrt") + _fractional_powers(live):
        what = "has an infinite derivative at zero, so a root of exactly 0 gives a NaN gradient"
        yield Singularity(op, what, "Add an epsilon such as 1e-8 inside the root.")
    for op in live:
        if op.name in ("acos", "arccos", "asin") and not _is_inside_one(op):
            what = "has an infinite derivative at -1 and 1"
            yield Singularity(op, what, "Clamp its input to within 1e-6 of -1 and 1.")
    for op in live:
        if op.name in ("where", "masked_fill", "nan_to_num") and (
            risky := op.comes_from("log", "div", "sqrt", "exp", "pow", depth=3)
        ):
            what = (
                f"hides a NaN of the {risky.title} before it, but its gradient still passes it on"
            )
            yield Singularity(op, what, f"Make the input of the {risky.title} safe before it runs.")
        elif op.name in ("atan2", "std"):
            what = "has no derivative where its inputs are all zero, or all equal"
            yield Singularity(op, what, "Add an epsilon such as 1e-8 to its input.")
    yield from _in_forward(live)
