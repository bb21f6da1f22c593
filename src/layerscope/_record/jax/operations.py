"""Turns the part of a traced JAX program that leads to a loss into nodes, with PyTorch's names.

The equations that one call of a function of `jax.nn` or of optax's losses has made become one node.
"""

from collections.abc import Mapping
from math import isfinite, prod
from typing import Any, NamedTuple

import jax
import numpy as np

from layerscope._record.jax import internals
from layerscope._record.wiring.nodes import Node, in_order
from layerscope._record.wiring.source_lines import first_users_line, is_users_file

_NAMES = {
    **{f"reduce_{name}": name for name in ("sum", "max", "min")},
    **dict.fromkeys(("convert_element_type", "copy", "pvary", "sharding_constraint"), "to"),
    **dict.fromkeys(("slice", "dynamic_slice", "gather", "take"), "getitem"),
    **dict.fromkeys(("l2_loss", "squared_error"), "mse_loss"),
    **dict.fromkeys(("softmax_cross_entropy", "safe_softmax_cross_entropy"), "cross_entropy"),
    "softmax_cross_entropy_with_integer_labels": "cross_entropy",
    "sigmoid_binary_cross_entropy": "binary_cross_entropy_with_logits",
    "broadcast_in_dim": "unsqueeze",
    "clip": "clamp",
    "concatenate": "cat",
    "conv_general_dilated": "conv",
    "dot_general": "matmul",
    "integer_pow": "pow",
    "logistic": "sigmoid",
    "max": "maximum",
    "min": "minimum",
    "select_n": "where",
    "stop_gradient": "detach",
    "take_along_axis": "gather",
}
_BINARY = frozenset({"add", "sub", "mul", "div", "maximum", "minimum", "pow"})
LOSSES = frozenset({"cross_entropy", "binary_cross_entropy_with_logits", "mse_loss", "huber_loss"})


class _Call(NamedTuple):
    """What made a value: the function's name, its operands, and its equations, the last first."""

    name: str
    operands: list[Any]
    equations: list[Any]


class Converter:
    """Makes the nodes behind a value. ``known`` has those at which to stop, by a tracer's id.

    Attributes:
        values: The value of each node that it has made.
    """

    def __init__(self, known: Mapping[int, Node]) -> None:
        self.values: dict[Node, Any] = {}
        self._nodes = dict(known)
        self._calls: dict[int, _Call | None] = {}
        self._inlined: dict[int, list[Any]] = {}

    def node_of(self, end: Any) -> Node:
        end = self._resolved(end)
        for value in in_order([end], self._operands):
            if id(value) not in self._nodes:
                self._nodes[id(value)] = node = self._convert(value)
                self.values.setdefault(node, value)
        return self._nodes[id(end)]

    def _operands(self, value: Any) -> list[Any]:
        if id(value) in self._nodes:
            return []
        call = self._calls[id(value)] = self._call_of(value)
        return call.operands if call else []

    def _resolved(self, value: Any) -> Any:
        """Return a value, or if a jitted function of the user's returned it, the one inside."""
        while id(value) not in self._nodes and (equation := internals.origin(value)[0]):
            if equation.primitive.name.startswith("layerscope"):
                value = internals.origin(value)[1][internals.result_number(value)]
            elif is_users_file(internals.called_file(equation) or jax.__file__):
                if id(equation) not in self._inlined:
                    self._inlined[id(equation)] = internals.inlined(equation)
                value = self._inlined[id(equation)][internals.result_number(value)]
            else:
                break
        return value

    def _call_of(self, value: Any) -> _Call | None:
        equation, operands = internals.origin(value)
        if equation is None:
            return None
        name, site = internals.library_call(equation)
        if name is None:
            name = internals.operation_name(equation).strip("_")
            own = [self._before_promotion(each, equation) for each in operands]
            is_promoted = _NAMES.get(name, name) in _BINARY and None not in own
            return _Call(name, [*map(self._resolved, own if is_promoted else operands)], [equation])

        def is_inside(each: Any) -> bool:
            maker = None if id(each) in self._nodes else internals.origin(each)[0]
            return maker is not None and internals.library_call(maker)[1] == site

        met = in_order([value], lambda each: internals.origin(each)[1] if is_inside(each) else ())
        outside = [self._resolved(each) for each in met if not is_inside(each) and each.aval.shape]
        return _Call(name, outside, [internals.origin(v)[0] for v in met[::-1] if is_inside(v)])

    def _before_promotion(self, operand: Any, user: Any) -> Any:
        """Return an operand without the leading axes that NumPy's broadcasting has given it.

        Return None if the same call has given it others, as `vmap` does.
        """
        equation, sources = internals.origin(operand)
        is_own = equation and equation.primitive.name == "broadcast_in_dim"
        if not (is_own and internals.frames(equation) == internals.frames(user)):
            return operand
        old, new = sources[0].aval.shape, operand.aval.shape
        return sources[0] if new == (1,) * (len(new) - len(old)) + old else None

    def _convert(self, value: Any) -> Node:
        shape, dtype, call = value.aval.shape, str(value.aval.dtype), self._calls[id(value)]
        if call is None:
            return Node("constant", [], shape, dtype)
        op, equation = _NAMES.get(call.name, call.name), call.equations[0]
        frames = internals.frames(equation)
        settings: dict[str, Any] = {
            "at": first_users_line((c.co_filename, internals.line_of(c, i)) for c, i in frames)
        }
        constants = [internals.literal(operand) for operand in call.operands]
        pairs = zip(call.operands, constants, strict=True)
        inputs = [self._nodes[id(operand)] for operand, number in pairs if number is None]
        numbers = [n if isfinite(n) else np.sign(n) * 1e38 for n in constants if n is not None]
        numbers += [equation.params["y"]] if call.name == "integer_pow" else []
        if numbers and (op in _BINARY or op in ("where", "clamp")):
            settings["numbers"] = [float(number) for number in numbers if number == number]
            op = f"r{op}" if op in ("sub", "div") and constants[0] is not None else op
            op = {"maximum": "clamp_min", "minimum": "clamp_max"}.get(op, op)
        if op in ("softmax", "log_softmax", "sum", "max", "min", *LOSSES):
            axes = next(filter(None, map(internals.reduced_axes, call.equations)), ())
            settings["axis"] = axes[0] if len(axes) == 1 else None
        if op == "div" and len(inputs) == 1 and _is_sum_of(inputs[0], numbers):
            axis = inputs[0].record.get("axis")
            return Node("mean", inputs[0].inputs, shape, dtype, at=settings["at"], axis=axis)
        if op == "mul" and len(inputs) == 2 and inputs[0] is inputs[1]:
            op, inputs = "square", inputs[:1]
        if op == "matmul" and not _is_plain_product(equation, call.operands[0]):
            op = "einsum"
        if op == "one_hot":
            settings["values"] = {"min": 0, "max": 1}
        if op in LOSSES:
            inputs.sort(key=lambda node: not node.has_gradient)
            settings["reduction"] = "none"
            op = op if _is_standard(op, inputs, settings.pop("axis")) else "optax_loss"
        return Node(op, inputs, shape, dtype, **settings)


def _is_plain_product(equation: Any, first: Any) -> bool:
    """Tell whether a ``dot_general`` sums over its first operand's last axis, as `matmul` does."""
    (axes, _), _ = equation.params.get("dimension_numbers", (((), ()), ()))
    return tuple(axes) == (len(first.aval.shape) - 1,)


def _is_sum_of(node: Node, numbers: list[Any]) -> bool:
    """Tell whether a node sums as many values as it is then divided by."""
    if node.op != "sum" or not node.inputs:
        return False
    before, after = (prod(side or 1 for side in each.shape) for each in (node.inputs[0], node))
    return numbers == [before // after]


def _is_standard(op: str, inputs: list[Node], axis: int | None) -> bool:
    """Tell whether a loss has only a prediction and a target, and any classes in its last axis."""
    if len(inputs) != 2:
        return False
    return op != "cross_entropy" or axis == len(inputs[0].shape) - 1
