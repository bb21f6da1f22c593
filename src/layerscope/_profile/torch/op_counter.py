"""Counts the FLOPs and the memory of a step, operator by operator.

It looks only at shapes, so it works on fake tensors too.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.packed_layers import packed_bytes, packed_weights
from layerscope._frameworks.torch.quantised import quantised
from layerscope._frameworks.torch.structure import Layer
from layerscope._frameworks.torch.trees import tensors_in
from layerscope._profile.torch.flops import count_flops
from layerscope._profile.torch.internals import calls_through, operator_family


def size_of(tensors: Iterable[Tensor]) -> int:
    """Return the bytes of these tensors. One that is listed twice counts once."""
    return sum(_bytes(tensor) for tensor in {id(tensor): tensor for tensor in tensors}.values())


def weight_bytes(model: nn.Module) -> int:
    """Return the bytes of a model's weights and buffers, with quantised ones as they are stored."""
    held, packed = [], 0
    for module in model.modules():
        packed += sum(map(packed_bytes, packed_weights(module).values()))
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            held += _stored_parts(tensor, module)
    return size_of(held) + packed


def _stored_parts(tensor: Tensor, owner: nn.Module | None = None) -> list[Tensor]:
    """Return a tensor itself, or else the codes and scales that it is stored as."""
    if (found := quantised(tensor, owner)) is None:
        return [tensor]
    parts = [] if internals.has_own_dispatch(tensor) else [tensor]
    # bitsandbytes may quantise the scales in turn.
    if (nested := getattr(getattr(tensor, "quant_state", None), "state2", None)) is not None:
        parts.append(nested.absmax)
    return parts + [inner for part in found.parts[1:] for inner in _stored_parts(part)]


def _bytes(tensor: Tensor) -> int:
    if tensor.is_sparse:
        return sum(map(_bytes, internals.sparse_parts(tensor)))
    return tensor.numel() * tensor.element_size()


class OpCounter(internals.DispatchMode):
    """A dispatch mode that sees every operator, and adds up FLOPs and allocated memory.

    Attributes:
        live: The bytes of the tensors that were made in this mode and still exist.
        peak: The highest that ``live`` has been, with operators' scratch memory.
        flops: The floating-point operations so far.
    """

    def __init__(self, layers: Sequence[Layer]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live = self.peak = self.flops = 0
        self._layers = layers
        self._stack: list[Layer | None] = [None]
        self._flops: Counter[Layer | None] = Counter()
        self._held: Counter[Layer | None] = Counter()
        self._calls: Counter[Layer] = Counter()
        self._outputs: dict[Layer, tuple[tuple[int, ...], int]] = {}

    @contextmanager
    def by_layer(self) -> Iterator[None]:
        """Within the block, also count each operator under the layer that runs it."""
        with ExitStack() as stack:
            # The fast path of TransformerEncoderLayer.forward (torch/nn/modules/transformer.py)
            # runs a whole layer as one operator, which would hide the layers inside it.
            fast = torch.backends.mha.get_fastpath_enabled()
            stack.callback(torch.backends.mha.set_fastpath_enabled, fast)
            torch.backends.mha.set_fastpath_enabled(False)
            for layer in self._layers:
                stack.enter_context(calls_through(layer.module, partial(self._call, layer)))
            yield

    def held_by_layers(self) -> bool:
        """Return whether any tensor that a layer made is still alive."""
        return any(self._held[layer] for layer in self._layers)

    def rows(self) -> list[dict[str, Any]]:
        """Return each layer's calls, output, held activations and FLOPs.

        Call it between the forward and the backward pass, while the activations are held.
        """
        return [
            {
                "calls": self._calls[layer],
                "output_shape": self._outputs.get(layer, (None, 0))[0],
                "output_bytes": self._outputs.get(layer, (None, 0))[1],
                "activation_bytes": self._held[layer],
                "flops": self._flops[layer],
            }
            for layer in self._layers
        ]

    def _call(self, layer: Layer, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a layer's forward call, and note its first output's shape and size."""
        self._stack.append(layer)
        try:
            output = call(*args, **kwargs)
        finally:
            self._stack.pop()
        self._calls[layer] += 1
        tensors = [tensor for tensor in tensors_in(output) if not tensor.is_nested]
        if tensors:
            # Scalars are skipped, since a model may return its loss first.
            first = next((tensor for tensor in tensors if tensor.ndim), tensors[0])
            self._outputs.setdefault(layer, (tuple(first.shape), size_of(tensors)))
        return output

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        out = func(*args, **kwargs)
        results = tensors_in(out)
        if not results:
            return out
        owner = self._stack[-1]
        flops = count_flops(func, args, kwargs, out, owner.module if owner else None)
        self.flops += flops
        self._flops[owner] += flops
        name = getattr(operator_family(func), "__name__", "")
        known = {id(storage): storage for storage in _storages(tensors_in((args, kwargs)))}
        for storage in _storages(results):
            if id(storage) not in known:
                known[id(storage)] = storage
                self._track_storage(storage, storage.nbytes(), owner)
        if name == "mkldnn_rnn_layer" and args[-1] and out[3] is not None and not out[3].numel():
            self._track_storage(
                out[3].untyped_storage(), _lstm_workspace_bytes(args[0], out[0]), owner
            )
        self.peak = max(self.peak, self.live + _scratch_bytes(name, args, results))
        return out

    def _track_storage(self, storage: torch.UntypedStorage, size: int, owner: Layer | None) -> None:
        """Count a new storage's bytes until it is freed."""
        self._add_bytes(size, owner)
        weakref.finalize(storage, self._add_bytes, -size, owner)

    def _add_bytes(self, size: int, owner: Layer | None) -> None:
        self.live += size
        self._held[owner] += size


def _storages(tensors: Iterable[Tensor]) -> Iterator[torch.UntypedStorage]:
    """Yield the storage of each dense tensor. Views of one tensor share theirs."""
    return (tensor.untyped_storage() for tensor in tensors if tensor.layout is torch.strided)


def _lstm_workspace_bytes(inputs: Tensor, outputs: Tensor) -> int:
    """Return the size of the workspace that oneDNN's LSTM keeps for the backward pass.

    On fake tensors, ``mkldnn_rnn_layer`` in torch/_meta_registrations.py returns an empty one. The
    real one has six tables of states and their gradients, both for the layer and for its input, and
    then the four gates and the hidden state.
    """
    steps, batch, hidden = outputs.shape
    widest = max(hidden, inputs.shape[-1])
    return int(batch * (12 * (steps + 1) * widest + 5 * steps * hidden) * outputs.element_size())


def _scratch_bytes(name: str, args: Any, results: list[Tensor]) -> int:
    """Return the memory that an operator uses inside itself, where that is known to be large.

    A convolution on the CPU works on copies of its tensors, in a layout of its own.
    """
    if name not in ("convolution", "convolution_backward") or results[0].device.type != "cpu":
        return 0
    return max(size_of(tensors_in(args)), size_of(results))
