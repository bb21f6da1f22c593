"""The graph of one traced step's operations, and the questions that rules ask of it."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from math import nan, prod
from typing import Any, NamedTuple

from layerscope._diagnose.phrases import term

# These move, pick or convert values without changing them.
MOVES = frozenset(
    {"view", "reshape", "view_as", "reshape_as", "squeeze", "unsqueeze", "flatten", "unflatten"}
    | {"transpose", "permute", "t", "T", "mT", "movedim", "contiguous", "clone", "expand"}
    | {"to", "float", "double", "half", "bfloat16", "type", "type_as", "cpu", "cuda"}
    | {"getitem", "broadcast_tensors", "input", "output"}
)
_PICKS = MOVES | {"gather", "add", "clamp", "div"}
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
REGRESSIONS = frozenset({"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"})
CLASS_LOSSES = frozenset({"cross_entropy", "nll_loss"})
BINARY_LOSSES = frozenset({"binary_cross_entropy", "binary_cross_entropy_with_logits"})
LOSSES = REGRESSIONS | CLASS_LOSSES | BINARY_LOSSES | {"kl_div"}
_TWO_OPERANDS = LOSSES | {"ctc_loss", "matmul", "scaled_dot_product_attention"}
_SOURCES = frozenset({"constant", "parameter", "buffer", "leaf", "input"})
_UNKNOWN = {"op": "constant", "in": ()}


class Operation:
    """One operation of a traced step. ``record`` is its entry in the ``operations`` event."""

    def __init__(self, record: dict[str, Any], place: int, framework: str | None) -> None:
        self.record, self.place = record, place
        # Gives the framework's own name for one of PyTorch's operations or arguments.
        self.term = partial(term, framework=framework)
        self.name: str = record["op"]
        self.shape = tuple(record.get("shape", ()))
        self.has_gradient = bool(record.get("grad"))
        self.layer: str | None = record.get("layer")
        self.axis: int | None = record.get("axis")
        self.inputs: list[Operation] = []
        self.users: list[Operation] = []

    @property
    def size(self) -> int:
        return int(prod(self.shape))

    @property
    def is_real(self) -> bool:
        return "float" in self.record.get("dtype", "float32")

    @property
    def is_last(self) -> bool:
        """Whether it makes a model's output, or runs outside the model, as a loss does."""
        return self.layer is None or any(user.name == "output" for user in self.users)

    @property
    def title(self) -> str:
        """Its name in the words of the run's framework."""
        return self.term(self.name)

    @property
    def dim(self) -> str:
        """The word for its axis, which is "dim" in PyTorch."""
        return self.term("dim")

    @property
    def at(self) -> str:
        """Words for its source line, to follow its name: " at train.py:12", or nothing."""
        return f" at {line}" if (line := self.record.get("at")) else ""

    @property
    def axis_size(self) -> int | None:
        """The length of the axis along which it works."""
        shape = self.inputs[0].shape if self.inputs else self.shape
        return shape[self.axis] if self.axis is not None and self.axis < len(shape) else None

    @property
    def number(self) -> float | None:
        """Its first plain argument, such as the 2 of ``x / 2``."""
        return next(iter(self.record.get("numbers", ())), None)

    def value(self, figure: str) -> float:
        """Return a figure of its result, such as "min", or NaN if that is unknown."""
        found = self.record.get("values", {}).get(figure)
        return nan if found is None else float(found)

    def equals(self, other: "Operation") -> bool:
        """Tell whether its result has the same figures as another's, by more than chance."""
        figures = self.record.get("values", {})
        # One-hot rows have the same moments whatever they say, but not the same spread.
        is_same = self.shape == other.shape and figures == other.record.get("values")
        return is_same and self.value("std") > 0

    def maker(self, through: frozenset[str] = MOVES) -> "Operation":
        """Return the operation that made its values, before they were only moved."""
        operation = self
        while operation.name in through and operation.inputs:
            operation = operation.inputs[0]
        return operation

    def readers(self) -> list["Operation"]:
        """Return the operations that use its values, also after those were only moved."""
        moved = _reach([self], lambda op: [user for user in op.users if user.name in MOVES])
        return [user for op in moved for user in op.users if user.name not in MOVES]

    def before(self, depth: int = 10**9) -> list["Operation"]:
        """Return itself and what it was computed from, nearest first."""
        return _reach([self], lambda operation: operation.inputs, depth)

    def comes_from(self, *names: str, depth: int = 10**9) -> "Operation | None":
        """Return the nearest operation before it with one of these names."""
        return next((other for other in self.before(depth) if other.name in names), None)


class Comparison(NamedTuple):
    """A prediction, its target, and the regression loss or squared difference of the two."""

    operation: Operation
    prediction: Operation
    target: Operation


class Term(NamedTuple):
    """A number that is added into the loss, with its factor."""

    operation: Operation
    factor: float


class Graph:
    """The operations of one traced step, in order."""

    def __init__(self, step: int, records: list[dict[str, Any]], framework: str | None) -> None:
        self.step = step
        self.operations = [
            Operation(record, place, framework) for place, record in enumerate(records)
        ]
        for operation in self.operations:
            sources = operation.record["in"]
            if operation.name == "broadcast_tensors":
                sources = sources[operation.record.get("result", 0) :][:1]
            # What a long graph has left out, and what was never seen, is an unknown constant.
            least = 2 if operation.name in _TWO_OPERANDS else operation.name not in _SOURCES
            for source in [*sources, *[None] * (least - len(sources))]:
                given = Operation(_UNKNOWN, -1, None) if source is None else self.operations[source]
                operation.inputs.append(given)
                given.users.append(operation)

    @cached_property
    def losses(self) -> list[Operation]:
        """What ``backward`` was called on."""
        return [op.inputs[0] for op in self.operations if op.name == "backward" and op.inputs]

    @cached_property
    def used(self) -> list[Operation]:
        """The operations whose values reach a loss, in order."""
        return sorted(_reach(self.losses, lambda op: op.inputs), key=lambda op: op.place)

    @cached_property
    def trained(self) -> set[Operation]:
        """The operations that any loss's gradient reaches."""
        return self.gradient_path(self.losses)

    def gradient_path(self, losses: list[Operation]) -> set[Operation]:
        """Return the operations that these losses' gradients reach."""

        def sources(operation: Operation) -> Iterable[Operation]:
            # Within a custom function, only the results show that they have a gradient.
            is_open = operation.record.get("custom")
            return (op for op in operation.inputs if op.has_gradient or is_open)

        return set(_reach([loss for loss in losses if loss.has_gradient], sources))

    @cached_property
    def from_inputs(self) -> set[Operation]:
        """The operations that depend on what a model was given."""
        given = [operation for operation in self.operations if operation.name == "input"]
        return set(_reach(given, lambda operation: operation.users))

    @cached_property
    def batch_size(self) -> int | None:
        """The length of the first input's first axis."""
        return next(
            (op.shape[0] for op in self.operations if op.name == "input" and op.shape), None
        )

    def named(self, *names: str) -> list[Operation]:
        """Return the operations with these names whose values reach a loss."""
        return [operation for operation in self.used if operation.name in names]

    @cached_property
    def comparisons(self) -> list[Comparison]:
        """Each regression, be it a loss function's or written by hand."""
        found = []
        for operation in self.named(*REGRESSIONS, "sub"):
            is_squared = any(user.name in ("pow", "square", "abs") for user in operation.users)
            is_loss = operation.name != "sub" or (is_squared and operation.layer is None)
            if is_loss and len(operation.inputs) >= 2 and operation.has_gradient:
                pair = sorted(operation.inputs[:2], key=_distance_to_model)
                found.append(Comparison(operation, *pair))
        return found

    @cached_property
    def bootstraps(self) -> list[tuple[Comparison, Operation]]:
        """The regressions whose target adds a reward to a model's output, with that output."""
        found = []
        for comparison in self.comparisons:
            joined = comparison.target.maker(MOVES | {"detach", "data"})
            # An action that was drawn from a model's output does not carry its value.
            values = _reach([joined], lambda op: (x for x in op.inputs if x.is_real), 8)
            output = next((op for op in values if op.name == "output"), None)
            own = comparison.prediction.comes_from("output", depth=6)
            is_joined = joined.name in ("add", "where") and joined.layer is None
            if is_joined and output and own and output is not own and len(joined.inputs) > 1:
                found.append((comparison, output))
        return found

    @cached_property
    def is_policy_loss(self) -> bool:
        """Whether the loss weights the log-probabilities of sampled actions, or compares them with
        those of a reference.
        """
        logs = [op for op in self.used if is_log_probability(op) or op.name == "cross_entropy"]
        logs = [op for op in logs if op.name != "log_sigmoid"]
        is_sampled = any(op.name == "multinomial" for op in self.used)
        is_compared = any(not op.has_gradient and op.comes_from("output") for op in logs)
        is_ranked = is_compared and bool(self.named("log_sigmoid"))
        return any(op.has_gradient for op in logs) and (is_sampled or is_ranked)

    def terms(self, loss: Operation, factor: float = 1.0) -> Iterator[Term]:
        """Yield the numbers whose weighted sum a loss is."""
        pending = [Term(loss, factor)]
        while pending:
            operation, factor = found = pending.pop()
            inputs, name, number = operation.inputs, operation.name, operation.number
            is_scalar = bool(inputs) and all(source.size == 1 for source in inputs)
            if name == "mul" and len(inputs) == 2 and is_scalar and not inputs[1].inputs:
                pending.append(Term(inputs[0], factor))  # A loss scale.
            elif not is_scalar and not (
                name in ("sum", "mean") and inputs[:1] and _is_stack(inputs[0])
            ):
                yield found
            elif name in ("add", "sub", "stack"):
                signs = [1, -1] if name == "sub" else [1] * len(inputs)
                pending += [
                    Term(op, factor * sign) for op, sign in zip(inputs, signs, strict=False)
                ]
            elif name in ("neg", "rsub"):
                pending.append(Term(inputs[0], -factor))
            elif name in ("mul", "div") and len(inputs) == 1 and number is not None:
                scale = number if name == "mul" or not number else 1 / number
                pending.append(Term(inputs[0], factor * scale))
            elif name in MOVES or name in ("sum", "mean"):
                pending.append(Term(inputs[0], factor))
            else:
                yield found


def is_log_probability(operation: Operation) -> bool:
    is_normalised = operation.name == "sub" and operation.inputs[-1].name == "logsumexp"
    picked = operation.inputs[0].maker(_PICKS) if operation.name == "log" else operation
    is_log = operation.name == "log" and picked.name == "softmax"
    return is_normalised or is_log or operation.name in ("log_softmax", "log_sigmoid")


def _is_stack(operation: Operation) -> bool:
    return operation.name == "stack" and all(source.size == 1 for source in operation.inputs)


def _distance_to_model(operation: Operation) -> tuple[bool, int]:
    """Order a prediction before its target, which has no gradient or is further from a model."""
    earlier = operation.before(8)
    steps = next((n for n, other in enumerate(earlier) if other.name == "output"), len(earlier))
    return not operation.has_gradient, steps


def _reach(
    starts: Iterable[Operation],
    neighbours: Callable[[Operation], Iterable[Operation]],
    depth: int = 10**9,
) -> list[Operation]:
    """Return the operations within some steps of the starts, nearest first."""
    found = dict.fromkeys(starts)
    level = list(found)
    while level and depth > 0:
        level = [*{near: 0 for op in level for near in neighbours(op) if near not in found}]
        found.update(dict.fromkeys(level))
        depth -= 1
    return list(found)
