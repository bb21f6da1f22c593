"""Reads the extremes of the tensors that pass between layers, which show a NaN or an infinity."""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.device_streams import DeviceStream
from layerscope._frameworks.torch.trees import MOST_LEAVES, tensor_leaves
from layerscope._record.light_steps import Check, Passage
from layerscope._record.series import TensorSeries
from layerscope._record.torch.incidents.finiteness import float_values
from layerscope._record.torch.layers import CallState, LayerProbe

# How many floating-point tensors are checked of a model's own arguments, and of any output.
_OF_BATCH, _OF_OUTPUT = 8, 2
# A tensor that is this large, and this many times the size of all before it, would cost more than
# the rest together, as a language model's logits do. Only a share of it is read.
_LARGE_BYTES, _TIMES_LARGER, _SHARE_READ = 1 << 26, 6, 64
# The gradient that a block sends back has come through a matrix or a norm, which spreads a NaN over
# all features. So if it is large, only one feature in this many is read.
_LARGE_GRADIENT_BYTES, _FEATURES_READ = 1 << 24, 16


class _Seen(NamedTuple):
    """A tensor that has been checked in this call, to recognise it as the next layer's input."""

    tensor: weakref.ref[Tensor]
    version: int
    address: tuple[int, int]
    check: Check


class TensorChecks:
    """The `CallListener` of a light step. Each tensor is read once, and nothing waits for it.

    ``read`` is given each check, and the values whose extremes it needs.

    Attributes:
        blocks: The checked layers whose parts are not checked.
    """

    def __init__(self, shared: CallState, read: Callable[[Check, Tensor], None]) -> None:
        self._state, self._read = shared, read
        self._session = shared.observer.session
        self.blocks: set[str] = set()
        self._targets: dict[str, TensorSeries] = {}
        self._seen: dict[int, _Seen] = {}
        self._latest: _Seen | None = None
        self._largest = 0
        # Under a reentrant checkpoint, only the recomputation has gradients.
        self._is_reentrant = False

    def take_inputs(self, probe: LayerProbe, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Check a layer's first input, unless another layer has just returned it."""
        if not self._wants(probe):
            return
        is_batch, path = probe.takes_batch, probe.layer.path
        for tensor in _floats((args, kwargs), _OF_BATCH if is_batch else 1):
            check = self._earlier(tensor) or self._check(
                Check("batch" if is_batch else "input", path, Passage(), False), tensor
            )
            # A Sequential has no code of its own that could use the tensor.
            if type(probe.layer.module).forward is not nn.Sequential.forward:
                check.passage.takers.append(path)

    def take_outputs(self, probe: LayerProbe, output: Any) -> None:
        """Check a layer's output, unless it only passes on one that has been checked."""
        shared, path = self._state, probe.layer.path
        if not self._wants(probe):
            return
        for tensor in _floats(output, _OF_OUTPUT):
            check = self._earlier(tensor)
            # A compiled graph may have written new values into the same memory.
            if check is None or shared.in_graph:
                passage = check.passage if check and not probe.layer.leaf else Passage()
                check = self._check(Check("output", path, passage, False), tensor)
            check.passage.giver = path
            if probe.is_root and check.has_nan:
                shared.on_non_finite_output(output)

    def end_call(self) -> None:
        """Forget the tensors of the outermost call."""
        self._seen, self._latest, self._largest = {}, None, 0

    def _wants(self, probe: LayerProbe) -> bool:
        if not (torch.is_grad_enabled() or self._is_reentrant):
            self._is_reentrant = internals.in_custom_function()
        return probe.is_checked and (self._is_reentrant or not self._state.recomputing)

    def _earlier(self, tensor: Tensor) -> Check | None:
        """Return the check that a tensor has already had, if it has not changed since."""
        if self._state.in_graph:
            # A graph reports new objects each time, and reuses its memory soon.
            seen = self._latest
            return seen.check if seen and seen.address == _address(tensor) else None
        seen = self._seen.get(id(tensor))
        is_same = seen and seen.tensor() is tensor and seen.version == internals.version(tensor)
        return seen.check if seen and is_same else None

    def _check(self, check: Check, tensor: Tensor) -> Check:
        with internals.unseen_by_modes():
            values = float_values(tensor)
            if values is None or DeviceStream.of(values.device).is_capturing():
                return check
            size, largest = values.nbytes, self._largest
            check.is_partial = size > max(_LARGE_BYTES, _TIMES_LARGER * largest) and largest > 0
            self._largest = largest if check.is_partial else max(largest, size)
            if "activation" in self._session.plan.light and not self._state.recomputing:
                self._read(check, _part_to_read(values, check.is_partial))
        if not tensor.is_inference():
            address = _address(tensor) if self._state.in_graph else (0, 0)
            seen = _Seen(weakref.ref(tensor), internals.version(tensor), address, check)
            self._seen[id(tensor)] = self._latest = seen
        self._catch(check, tensor)
        return check

    def _catch(self, check: Check, tensor: Tensor) -> None:
        """Have a checked tensor's gradient checked too, if it will have one."""
        shared, plan = self._state, self._session.plan
        if "activation_grad" in plan.light and tensor.requires_grad and torch.is_grad_enabled():
            if (target := self._targets.get(check.layer)) is None:
                target = shared.observer.new_series("activation_grad", check.layer, check.layer)
                self._targets[check.layer] = target
            shared.gradients.catch(plan, target, partial(self._on_gradient, check), tensor)

    def _on_gradient(self, of: Check, gradient: Tensor) -> None:
        with internals.unseen_by_modes():
            if (values := float_values(gradient)) is not None:
                check = Check("gradient", of.layer, of.passage, of.is_partial)
                is_large = values.nbytes >= _LARGE_GRADIENT_BYTES and values.ndim > 1
                if is_large and not self.blocks.isdisjoint(of.passage.takers):
                    axis = 1 if values.ndim > 3 else -1
                    values = values.narrow(axis, 0, -(-values.shape[axis] // _FEATURES_READ))
                self._read(check, _part_to_read(values, of.is_partial))


def _floats(value: Any, most: int) -> Iterator[Tensor]:
    """Yield the first few floating-point tensors in a nested value."""
    leaves = (tensor for _, tensor in islice(tensor_leaves(value), MOST_LEAVES))
    return islice((t for t in leaves if t.is_floating_point() or t.is_complex()), most)


def _address(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.nbytes


def _part_to_read(values: Tensor, is_partial: bool) -> Tensor:
    """Return the values in the order of their memory, since a reduction copies any other."""
    if not values.is_contiguous():
        values = values.permute(sorted(range(values.ndim), key=values.stride, reverse=True))
    if is_partial and values.is_contiguous():
        return values.view(-1)[: values.numel() // _SHARE_READ]
    return values
