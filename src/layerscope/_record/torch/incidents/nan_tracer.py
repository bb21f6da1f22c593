"""Follows each NaN and infinity in a replay back to the operation that made it."""

import enum
import math
import os
import sys
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

import layerscope
from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.quantised import quantised
from layerscope._frameworks.torch.trees import tensors_in
from layerscope._record.torch.incidents.finiteness import float_values

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(layerscope.__file__) + os.sep
_REPLAY = os.path.join(os.path.dirname(__file__), "replay.py")


class NonFinite(enum.IntEnum):
    """The kinds of non-finite value, from the least to the most serious."""

    NONE = 0
    MINUS_INFINITY = 1
    INFINITY = 2
    NAN = 3


class CodeLocation(NamedTuple):
    """The layer and the source line at which an operation ran, as far as they are known."""

    layer: str | None = None
    file: str | None = None
    line: int | None = None


class NanSource(NamedTuple):
    """The origin of a non-finite value: an operation, or a tensor that held it from the start."""

    phase: str
    worst_value: NonFinite
    location: CodeLocation
    operation: str | None = None
    tensor: str | None = None
    # Whether it is an infinity that was put there on purpose, as in an attention mask.
    is_mask: bool = False


def worst_value(tensor: Tensor) -> NonFinite:
    """Return the most serious kind of non-finite value in a tensor."""
    values = float_values(tensor)
    if values is None or values.isfinite().all():
        return NonFinite.NONE
    if values.isnan().any():
        return NonFinite.NAN
    return NonFinite.INFINITY if values.isposinf().any() else NonFinite.MINUS_INFINITY


class NanTracer(internals.DispatchMode):
    """A dispatch mode that sees every operation, and tracks the source of each non-finite tensor.

    A non-finite result inherits the source of a non-finite input. If there is none, the operation
    itself is the source. ``layers`` maps the id of each module to its path.
    """

    def __init__(self, layers: Mapping[int, str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.phase = "forward"
        self._layers = layers
        self._sources = WeakIdKeyDictionary()
        # By the memory of each quantised weight, its worst value. Views of it show only its codes.
        self._quantised = WeakIdKeyDictionary()
        # The order in which non-finite weights were first used. The earliest gets the blame.
        self._uses: dict[NanSource, int] = {}
        # Autograd numbers its nodes in order. These map those numbers to forward locations.
        self._numbers: list[int] = []
        self._locations: list[CodeLocation] = []

    def declare(self, tensor: Tensor, phase: str, name: str, layer: str | None) -> None:
        """Register a tensor from before the replay, so that it is named if it is already bad."""
        if quantised(tensor):
            self._quantised[_memory(tensor)] = worst_value(tensor)
        if (found := worst_value(tensor)) and (values := float_values(tensor)) is not None:
            if phase == "input":
                is_mask = bool((values.isinf() | (values == 0)).all() and values.isfinite().any())
            else:
                is_mask = phase == "weights" and found is NonFinite.MINUS_INFINITY
            source = NanSource(phase, found, CodeLocation(layer), None, name, is_mask)
            self._sources[_memory(tensor)] = source

    def blame(self, tensors: Iterable[Tensor]) -> NanSource | None:
        """Return the likeliest source of these tensors' non-finite values, if they have any."""
        ranked = []
        for tensor in tensors:
            known = self._quantised.get(_memory(tensor)) if self._quantised else None
            if found := worst_value(tensor) if known is None else known:
                source = self._sources.get(_memory(tensor))
                if source is None:
                    is_mask = found is NonFinite.MINUS_INFINITY or (
                        found is NonFinite.INFINITY and tensor.numel() == 1
                    )
                    name = "a tensor from outside the model, such as the targets"
                    source = NanSource("input", found, self._location(), None, name, is_mask)
                # Weights and buffers rank last, since the value being traced may have reached them.
                made = source.phase != "weights"
                use = 0 if made else self._uses.setdefault(source, len(self._uses))
                ranked.append(((not source.is_mask, made, -use, found), source))
        return max(ranked, key=lambda pair: pair[0])[1] if ranked else None

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        number = internals.latest_node_number()
        if not self._numbers or number > self._numbers[-1]:
            location = self._location()
            if location.layer is None:  # As in a checkpoint's recomputation.
                location = location._replace(
                    layer=self._location_of(internals.running_node()).layer
                )
            self._numbers.append(number)
            self._locations.append(location)
        name = func.overloadpacket.__name__
        if func.is_view:
            return func(*args, **kwargs)
        in_place = internals.changes_arguments(func)
        # A tensor that is overwritten completely does not pass its old values on.
        read = args[1:] if name in ("copy_", "fill_") else args
        inputs = tensors_in((read, {k: v for k, v in kwargs.items() if k != "out"}))
        inherited = self.blame(inputs) if in_place else None
        result = func(*args, **kwargs)
        if "empty" in name:
            # Uninitialised memory may hold NaNs, which must not be taken for a result.
            return result.zero_() if isinstance(result, Tensor) else result
        for output in tensors_in(args[0] if result is None and in_place else result):
            if found := worst_value(output):
                source = inherited if in_place else self.blame(inputs)
                if source is None or (source.is_mask and found is NonFinite.NAN):
                    source = self._new_source(name, found, (*args, *kwargs.values()))
                self._sources[_memory(output)] = source
        return result

    def _new_source(self, operation: str, found: NonFinite, arguments: Iterable[Any]) -> NanSource:
        """Return a source for the running operation, which made a non-finite value itself."""
        is_mask = found is not NonFinite.NAN and any(
            isinstance(argument, float) and math.isinf(argument) for argument in arguments
        )
        location, node = self._location(), internals.running_node()
        if node is not None and location.layer is None:
            operation = node.name().rpartition("::")[2]
            made_at = self._location_of(node)
            # The `backward` of a custom autograd function has source lines of its own.
            location = location._replace(layer=made_at.layer) if location.file else made_at
        return NanSource(self.phase, found, location, operation, None, is_mask)

    def _location_of(self, node: Any) -> CodeLocation:
        """Return the location of the forward operation that created an autograd node."""
        place = 0 if node is None else bisect_right(self._numbers, internals.node_number(node))
        return self._locations[place - 1] if place else CodeLocation()

    def _location(self) -> CodeLocation:
        """Return the innermost running layer, and the innermost line of the user's code."""
        layer = own = builtin = None
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and (file := frame.f_code.co_filename) != _REPLAY:
            if own is None and not file.startswith((_TORCH, _OURS)):
                own = file, frame.f_lineno
            if layer is None and frame.f_code.co_varnames[:1] == ("self",):
                layer = self._layers.get(id(frame.f_locals.get("self")))
                builtin = None if layer is None else (file, frame.f_lineno)
            if own and layer is not None:
                break
            frame = frame.f_back
        return CodeLocation(layer, *(own or builtin or (None, None)))


def _memory(tensor: Tensor) -> object:
    """Return the object under which a tensor's source is kept: its storage, which views share."""
    plain = tensor.layout is torch.strided and not tensor.is_nested
    return tensor.untyped_storage() if plain else tensor
