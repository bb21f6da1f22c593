"""Describes the quantised weights of torch.ao, torchao and bitsandbytes for a comparison."""

import re
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from layerscope._compare.models.formats import Format, QuantisedWeight, integers
from layerscope._files.source import Array
from layerscope._frameworks.torch import packed_layers
from layerscope._frameworks.torch.arrays import to_array
from layerscope._frameworks.torch.memory import UnreadableError, dtype_name
from layerscope._frameworks.torch.quantised import Quantised, quantised

# The codes of NF4 and FP4 are uneven. No value is further from one than 0.17 of its block's peak.
_UNEVEN_STEP = 0.2


def quantised_weights(path: str, module: nn.Module) -> Iterator[QuantisedWeight]:
    """Yield the quantised weights that a layer itself holds."""
    for name, weight in packed_layers.packed_weights(module).items():
        if weight.ndim > 1:
            block: tuple[int, ...] = ()
            if packed_layers.has_channel_scales(weight):
                block = tuple(int(at == weight.q_per_channel_axis()) for at in range(weight.ndim))
            decode = partial(to_array, weight)
            yield QuantisedWeight(path, name, _packed_format(weight, module), block, decode)
    for name, weight in module.named_parameters(recurse=False):
        if found := quantised(weight, module):
            decoder = partial(_decoded, found, getattr(weight, "act_pre_scale", None))
            try:
                decoder()
            except UnreadableError:
                yield QuantisedWeight(path, name, Format("an unknown format", 0, 0), (), None)
            else:
                yield QuantisedWeight(path, name, *_format_and_block(weight, module), decoder)


def _decoded(weight: Quantised, input_scales: Tensor | None) -> Array:
    values = weight.values().float()
    # AWQ and SmoothQuant move a factor from the weight to the layer's input.
    return to_array(values if input_scales is None else values * input_scales)


def _packed_format(weight: Tensor, module: nn.Module) -> Format:
    if not weight.is_quantized:
        return Format("float16", 16, torch.finfo(torch.float16).eps)
    # A dynamic layer gives its inputs only 7 bits, so that the kernel's sums cannot overflow.
    is_dynamic = any(".dynamic." in kind.__module__ for kind in type(module).__mro__)
    found = integers(packed_layers.packed_bits(weight))
    return found._replace(input_step=integers(7).step * is_dynamic, per_token=False)


def _format_and_block(weight: Tensor, module: nn.Module) -> tuple[Format, tuple[int, ...]]:
    state = getattr(weight, "quant_state", None) or getattr(module, "quant_state", None)
    if state is not None:
        return Format(state.quant_type, 4, _UNEVEN_STEP, computes_in="bfloat16"), (state.blocksize,)
    if hasattr(weight, "SCB"):
        return integers(8)._replace(input_step=integers(8).step, computes_in="float16"), (1, 0)
    kind, codes = type(weight).__name__, getattr(weight, "qdata", weight)
    stored = str(getattr(weight, "target_dtype", "")) + kind.lower()
    if codes.is_floating_point() and codes.itemsize == 1:
        found = Format(dtype_name(codes), 8, torch.finfo(codes.dtype).eps)
        # It errs about as much as an integer with a few bits more than its fraction has.
        found = found._replace(bits=6 if found.step < 0.2 else 5)
    elif bits := re.search(r"int(\d)", stored):
        found = integers(int(bits[1]))
    elif "nf4" in stored:
        found = Format("nf4", 4, _UNEVEN_STEP)
    elif "fp4" in stored or "float4" in str(getattr(weight, "elem_dtype", "")):
        found = Format("fp4", 4, 1 / 3)
    else:
        found = integers(8)  # An unknown format gets the least allowance.
    inputs = getattr(weight, "act_quant_kwargs", None)
    if inputs or getattr(weight, "activation_quantization", None):
        is_whole = (
            "PerTensor" in str(inputs) or getattr(weight, "act_quant_scale", None) is not None
        )
        step = integers(8).step if found.name.startswith("int") else found.step / 4
        found = found._replace(input_step=step, per_token=not is_whole)
    block = getattr(weight, "block_size", ())
    return found, (block,) if isinstance(block, int) else tuple(max(size, 0) for size in block)
