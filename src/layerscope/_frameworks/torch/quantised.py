"""Recognises quantised tensors, and decodes them into the values that they stand for.

bitsandbytes keeps its codes in an ordinary parameter, whose dtype and shape say nothing of the
weight. torchao and others use a tensor subclass, which has the weight's shape but no memory.

To add a format, have `quantised` return a `Quantised` for it. Every reader of weights asks there.
"""

import copy
import ctypes
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from layerscope._frameworks.private_names import Feature
from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.memory import PLAIN, UnreadableError, stored_elements

_DECODE_4BIT = "bitsandbytes.functional:dequantize_4bit"
_UNPACK = "bitsandbytes.functional:_convert_weight_packed_for_cpu_inverse"
# These are checked only once a weight of bitsandbytes is found, so they never import it.
_FOUR_BITS = Feature("bitsandbytes", "the values of 4-bit weights", _DECODE_4BIT)
_CPU_LAYOUT = Feature("bitsandbytes", "the values of weights laid out for the CPU", _UNPACK)

# The methods by which subclasses decode themselves. NF4Tensor's `dequantize` is something else.
_DECODERS = ("get_original_weight", "to_original_precision", "dequantize")
# These classes of torchao have no such method, since only their kernels know their layouts.
_KERNEL_LAYOUTS = ("Int4", "IntxOpaque", "Float8Opaque")
_IDENTITY_ROWS = 512
# What the layers of Transformers and compressed-tensors call the scale beside an 8-bit weight.
_SCALES = ("weight_scale", "weight_scale_inv")
# What a library's decoder raises for a layout, a device or a shard that it cannot handle.
_REFUSALS = (RuntimeError, AssertionError, AttributeError, LookupError, TypeError, ValueError)
# The sizes of the blocks that share a scale in an 8-bit optimizer's state, now and formerly.
_STATE_BLOCKS = (256, 2048)
_BYTES_COMPARED = 256


@dataclass(slots=True)
class Quantised:
    """A tensor that is stored as codes.

    Attributes:
        parts: The tensors that hold the codes and their scales.
        form: The shape and dtype of its values, or None if only decoding can tell.
    """

    parts: tuple[Tensor, ...]
    form: tuple[tuple[int, ...], torch.dtype] | None
    _decode: Callable[[], Tensor]

    def values(self) -> Tensor:
        """Return the values in a plain tensor on the same device, or raise `UnreadableError`."""
        stored = self.parts[0]
        if stored.is_meta:
            raise UnreadableError("it is on the meta device, and has no values")
        try:
            with torch.no_grad(), torch.autocast(stored.device.type, enabled=False):
                values = self._decode()
                values = values if self.form is None else values.reshape(self.form[0])
        except _REFUSALS as error:
            reason = f"it is quantised, and decoding it raised {type(error).__name__}"
            raise UnreadableError(reason) from None
        if not isinstance(values, Tensor) or internals.has_own_dispatch(values):
            raise UnreadableError(f"a {type(stored).__name__} does not decode into a plain tensor")
        return values.detach().as_subclass(Tensor)

    def fingerprint(self) -> list[object]:
        """Return something that differs once the tensor has changed, without waiting for it."""
        return list(map(_fingerprint, self.parts))


def quantised(tensor: Tensor, owner: nn.Module | None = None) -> Quantised | None:
    """Return how to decode a tensor, or None if it is not quantised.

    ``owner`` is the layer of a parameter. Some layers keep their weight's scales themselves.
    """
    if type(tensor) not in PLAIN:
        if (state := getattr(tensor, "quant_state", None)) is not None:
            return _four_bit(tensor, state)
        if tensor.dtype is torch.int8 and hasattr(tensor, "SCB"):
            return _eight_bit(tensor, owner)
        if found := _subclass(tensor):
            return found
    return None if owner is None else _held_by_layer(tensor, owner)


def real_values(tensor: Tensor) -> Tensor:
    """Return a quantised tensor's values, and any other tensor as it is."""
    return found.values() if (found := quantised(tensor)) else tensor


def real_form(
    tensor: Tensor, owner: nn.Module | None = None
) -> tuple[tuple[int, ...], torch.dtype]:
    """Return the shape and dtype of the values that a tensor stands for."""
    if found := quantised(tensor, owner):
        try:
            return found.form or _form(found.values())
        except UnreadableError:
            pass
    return _form(tensor)


def real_count(tensor: Tensor, owner: nn.Module | None = None) -> int:
    """Return the number of values that a tensor stands for."""
    return prod(real_form(tensor, owner)[0]) if quantised(tensor, owner) else tensor.numel()


def decoded_state(state: Mapping[str, Any]) -> tuple[Mapping[str, Any], dict[str, Quantised]]:
    """Split a parameter's optimizer state into its usual part and the moments of bitsandbytes.

    Those are the ones that are 8-bit or paged. The tables and scales of their codes are left out.
    """
    usual = dict(state)
    moments: dict[str, Quantised] = {}
    for number in "12":
        codes = state.get(key := f"state{number}")
        if isinstance(codes, Tensor) and (is_paged(codes) or f"qmap{number}" in state):
            del usual[key]
            table, scales = (usual.pop(name + number, None) for name in ("qmap", "absmax"))
            decode = partial(_decode_moment, codes, table, scales)
            moments[key] = Quantised((codes,), (tuple(codes.shape), torch.float32), decode)
    return usual, moments


def is_paged(tensor: Tensor) -> bool:
    """Tell whether a tensor is in memory that a GPU shares, though it passes for a CPU tensor."""
    return bool(getattr(tensor, "is_paged", False))


def _form(tensor: Tensor) -> tuple[tuple[int, ...], torch.dtype]:
    return tuple(tensor.shape), tensor.dtype


def _fingerprint(part: Tensor) -> object:
    version = None if part.is_inference() else internals.version(part)
    if internals.has_own_dispatch(part) or part.layout is not torch.strided:
        return version
    # A write through `.data` leaves the version as it was, but shows in the bytes.
    is_at_hand = part.is_cpu and part.is_contiguous() and part.untyped_storage().size()
    length = min(part.nbytes, _BYTES_COMPARED) if is_at_hand else 0
    return version, part.data_ptr(), ctypes.string_at(part.data_ptr(), length) if length else None


def _held_by_layer(tensor: Tensor, owner: nn.Module) -> Quantised | None:
    """Recognise a parameter that only its layer knows to be quantised."""
    members, own = vars(owner), internals.own_parameters(owner)
    if "weight" in own and own["weight"] is tensor:
        # FSDP replaces the parameter. See `fix_4bit_weight_quant_state_from_module`.
        if (state := members.get("quant_state")) is not None:
            return _four_bit(tensor, state)
        if tensor.itemsize == 1 and any(getattr(owner, name, None) is not None for name in _SCALES):
            return _undecodable(tensor, "it is quantised, with a scale that only its layer applies")
    # See `replace_parameter_4bit` in bitsandbytes/nn/parametrize.py.
    if tensor.dtype is torch.uint8:
        for chain in getattr(owner, "parametrizations", {}).values():
            if getattr(chain, "original", None) is tensor and hasattr(chain[0], "quant_state"):
                return _four_bit(tensor, chain[0].quant_state)
    return None


def _undecodable(tensor: Tensor, reason: str) -> Quantised:
    return Quantised((tensor,), _form(tensor), partial(_refuse, reason))


def _refuse(reason: str) -> Tensor:
    raise UnreadableError(reason)


def _four_bit(tensor: Tensor, state: Any) -> Quantised:
    if getattr(state, "shape", None) is None or not hasattr(state, "absmax"):
        return _undecodable(tensor, "it is quantised in a format that is not known")
    form = tuple(state.shape), state.dtype
    return Quantised((tensor, state.absmax), form, partial(_decode_four_bit, tensor, state))


def _decode_four_bit(tensor: Tensor, state: Any) -> Tensor:
    if internals.has_own_dispatch(tensor) or 2 * tensor.nbytes < prod(state.shape):
        raise UnreadableError("it is quantised, and this rank has only a part of its codes")
    # The library's kernel takes bare addresses, so a wrong one would end the process.
    codes = stored_elements(tensor.data)
    if codes.device != state.absmax.device:
        raise UnreadableError("it is quantised, and its scales are on another device")
    if getattr(state, "packing_format_for_cpu", False):
        # Evaluation rearranges the weight on some processors. The library's way back changes the
        # state and rounds the scales again, so it gets a copy, and only its codes are used.
        if not _CPU_LAYOUT.works:
            raise UnreadableError(_CPU_LAYOUT.reason)
        state = copy.copy(state)
        state.original_nested, state.absmax = False, state.absmax.T.reshape(-1).float()
        codes, state = _CPU_LAYOUT.need(_UNPACK)(codes, state)
    if not _FOUR_BITS.works:
        raise UnreadableError(_FOUR_BITS.reason)
    values: Tensor = _FOUR_BITS.need(_DECODE_4BIT)(codes.reshape(-1, 1), state)
    return values


def _eight_bit(tensor: Tensor, owner: nn.Module | None) -> Quantised:
    # The first forward pass moves the scales to the layer: see `Linear8bitLt.init_8bit_state`.
    holders = tensor, getattr(owner, "state", None)
    for scales in (getattr(holder, "SCB", None) for holder in holders):
        if scales is not None:
            decode = partial(_decode_eight_bit, tensor, scales)
            return Quantised((tensor, scales), (tuple(tensor.shape), torch.float32), decode)
    return _undecodable(tensor, "it is quantised, and its scales were not found")


def _decode_eight_bit(tensor: Tensor, scales: Tensor) -> Tensor:
    return tensor.data.float().mul_(scales.reshape(-1, 1) / 127)


def _subclass(tensor: Tensor) -> Quantised | None:
    """Recognise a subclass that can decode itself, or be decoded by its own kernel."""
    kind = type(tensor)
    name = next(
        (n for n in _DECODERS if getattr(kind, n, None) is not getattr(Tensor, n, None)), ""
    )
    if name:
        decode = getattr(tensor, name)
    elif kind.__module__.startswith("torchao.") and kind.__name__.startswith(_KERNEL_LAYOUTS):
        decode = partial(_times_identity, tensor)
    else:
        return None
    inner = (value for value in vars(tensor).values() if isinstance(value, Tensor))
    is_whole = internals.has_own_dispatch(tensor) and tensor.is_floating_point()
    return Quantised((tensor, *inner), _form(tensor) if is_whole else None, decode)


def _times_identity(weight: Tensor) -> Tensor:
    """Return a matrix as its own kernel sees it, by giving that each unit vector."""
    _, width = weight.shape
    values = torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)
    places = torch.arange(width, device=weight.device)
    for start in range(0, width, _IDENTITY_ROWS):
        part = slice(start, start + _IDENTITY_ROWS)
        units = (places[part, None] == places).to(weight.dtype)
        values[:, part] = nn.functional.linear(units, weight).T
    return values


def _decode_moment(codes: Tensor, table: Tensor | None, scales: Tensor | None) -> Tensor:
    if is_paged(codes):
        raise UnreadableError("it is paged, so reading it would take its pages from the device")
    if table is not None and scales is not None:
        # AdEMAMix stacks two moments, each with its own blocks.
        scales = scales.reshape(-1, scales.shape[-1])
        values = table[codes.reshape(len(scales), -1).int()]
        for block in _STATE_BLOCKS:
            if -(-values.shape[1] // block) == scales.shape[1]:
                return values.mul_(scales.repeat_interleave(block, 1)[:, : values.shape[1]])
    raise UnreadableError("it is quantised in a format that is not known")
