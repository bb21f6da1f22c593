"""Joins an ONNX model's quantised weights with their scales and zero points.

A weight whose parts do not fit together is left as it is stored, and so are the parts.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from layerscope._files.source import Array, TensorInfo
from layerscope._files.streamed import Streamed

_FLOAT = np.dtype("float32")


class _Use(NamedTuple):
    """The names of a quantised weight's parts, and the axis along which its scale varies."""

    weight: str
    scale: str
    zero: str
    axis: int


def dequantised(tensors: Mapping[str, Streamed], nodes: Sequence[Any]) -> dict[str, Streamed]:
    """Return the tensors with each quantised weight in float32, and without its other parts."""
    gathered = {o: n.input[0] for n in nodes if n.op_type == "Gather" for o in n.output if n.input}
    joined: dict[str, Streamed] = {}
    parts: set[str] = set()
    for node in nodes:
        settings = {attribute.name: attribute.i for attribute in node.attribute}
        use = _use(node, settings, gathered)
        if use is None or use.weight in joined or not {*filter(None, use[:3])} <= tensors.keys():
            continue
        weight, scale, zero = map(tensors.get, use[:3])
        if weight is None or scale is None:
            continue
        if node.op_type == "MatMulNBits":
            tensor = _unpacked(weight, scale, zero, settings)
        elif use.weight in node.input or scale.info.size == 1:
            tensor = _scaled(weight, scale, zero, use.axis, settings.get("block_size", 0))
        else:
            continue
        if tensor is not None:
            joined[use.weight] = tensor
            parts |= {use.scale, use.zero}
    return {name: tensor for name, tensor in tensors.items() if name not in parts} | joined


def _use(node: Any, settings: Mapping[str, int], gathered: Mapping[str, str]) -> _Use | None:
    inputs = [*node.input, *[""] * 6]
    axis = 0 if "Conv" in node.op_type else -1
    match node.op_type:
        case "DequantizeLinear":
            # An embedding's rows are gathered first, and only those are scaled.
            weight = gathered.get(inputs[0], inputs[0])
            return _Use(weight, inputs[1], inputs[2], settings.get("axis", 1))
        case "QLinearMatMul" | "QLinearConv":
            return _Use(inputs[3], inputs[4], inputs[5], axis)
        case "MatMulInteger" | "ConvInteger":
            # These take no scale. ONNX Runtime's quantiser names it after the weight.
            return _Use(inputs[1], inputs[1].removesuffix("_quantized") + "_scale", inputs[3], axis)
        case "DynamicQuantizeMatMul":
            return _Use(inputs[1], inputs[2], inputs[3], axis)
        case "MatMulNBits" if not inputs[4]:
            return _Use(inputs[1], inputs[2], inputs[3], axis)
    return None


def _scaled(
    weight: Streamed, scale: Streamed, zero: Streamed | None, axis: int, block: int
) -> Streamed | None:
    """Apply one scale to the whole weight, or one to each slice or block along an axis."""
    shape = weight.info.shape
    if zero is not None and zero.info.size != scale.info.size:
        return None
    spread = [1] * len(shape)
    if scale.info.size != 1:
        if not -len(shape) <= axis < len(shape) or block < 0:
            return None
        spread = list(shape) if block else spread
        spread[axis] = -(-shape[axis] // (block or 1))
        if scale.info.shape != (tuple(spread) if block else (shape[axis],)):
            return None

    def expanded(part: Streamed) -> Array:
        values = part.whole().astype(_FLOAT).reshape(spread)
        is_blocked = block and values.size != 1
        return values.take(np.arange(shape[axis]) // block, axis) if is_blocked else values

    @np.errstate(all="ignore")
    def compute() -> Array:
        values = weight.whole().astype(_FLOAT)
        values -= 0 if zero is None else expanded(zero)
        values *= expanded(scale)
        return values

    return Streamed.computed(TensorInfo(shape, _FLOAT), compute)


def _unpacked(
    weight: Streamed, scale: Streamed, zero: Streamed | None, settings: Mapping[str, int]
) -> Streamed | None:
    """Decode the weight of ONNX Runtime's ``MatMulNBits``, into the layout of a ``MatMul``'s."""
    inputs, outputs, block = (settings.get(key, 0) for key in ("K", "N", "block_size"))
    if (bits := settings.get("bits", 4)) not in (2, 4, 8) or min(inputs, outputs, block) <= 0:
        return None
    blocks = -(-inputs // block)
    if weight.info.shape != (outputs, blocks, block * bits // 8) or weight.info.dtype != np.uint8:
        return None
    if scale.info.size != outputs * blocks:
        return None

    def fields(part: Streamed) -> Array:
        shifts = np.arange(0, 8, bits, dtype=np.uint8)
        return (part.whole()[..., None] >> shifts & (1 << bits) - 1).reshape(outputs, -1)

    @np.errstate(all="ignore")
    def compute() -> Array:
        values = fields(weight).reshape(outputs, blocks, block).astype(_FLOAT)
        if zero is None:
            values -= 1 << bits - 1
        else:
            zeros = fields(zero) if zero.info.dtype == np.uint8 else zero.whole()
            values -= zeros.reshape(outputs, -1)[:, :blocks, None]
        values *= scale.whole().reshape(outputs, blocks, 1)
        return values.reshape(outputs, -1)[:, :inputs].T

    return Streamed.computed(TensorInfo((inputs, outputs), _FLOAT), compute)
