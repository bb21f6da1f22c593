"""Saves the state of PyTorch models and optimizers, and puts it back afterwards.

Profiles, searches, comparisons and replays all run the user's own objects, and must leave them as
they found them.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from layerscope._errors import UsageError
from layerscope._frameworks.private_names import Feature
from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.memory import is_dense
from layerscope._frameworks.torch.quantised import quantised

_KEEP_VERSION = "torch.autograd.grad_mode:_unsafe_preserve_version_counter"
_RESTORING = Feature("PyTorch", "profiles and summaries", _KEEP_VERSION)
_CONTAINERS = (dict, OrderedDict, defaultdict, list, set, deque)


@contextmanager
def preserved(*things: object, values: bool = True) -> Iterator[None]:
    """Undo what the block does to these modules, optimizers and data loaders' generators.

    Attributes, modes, hooks, gradients and tensors' values all come back. Inside the block,
    gradients start as None. ``values=False`` copies no tensor, for a block that writes to none.
    """
    with ExitStack() as stack:
        saver = _StateSaver(stack, values)
        for thing in things:
            if isinstance(thing, DataLoader):
                # Only its generators are saved, since its data set may be large.
                samplers = thing.sampler, getattr(thing.batch_sampler, "sampler", None)
                saver.save(tuple(getattr(one, "generator", None) for one in (thing, *samplers)))
            elif isinstance(thing, nn.Module | Optimizer):
                saver.save(thing)
        for device in saver.devices:
            if device.type not in ("cpu", "meta"):
                stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        yield


def refill_later(container: Any, stack: ExitStack) -> None:
    """Have the stack restore a dict, list or set to its present contents when it closes.

    The container is refilled in place, since other objects may refer to it.
    """
    # `copy.copy` would leave out a recorder's hooks.
    contents = dict(container) if isinstance(container, dict) else list(container)
    stack.callback(_refill, container, contents)


def stored_index(tensor: Tensor) -> tuple[slice, ...]:
    """Return the index that drops an expanded tensor's repeats, so that it can be written to."""
    return tuple(slice(None if stride else 1) for stride in tensor.stride())


class _StateSaver:
    """Walks an object's attributes, and adds to a stack the callbacks that restore each."""

    def __init__(self, stack: ExitStack, values: bool) -> None:
        self._stack, self._values = stack, values
        self._seen: dict[int, object] = {}
        self.devices: set[torch.device] = set()

    def save(self, value: Any) -> None:
        """Save a value, and all the tensors, modules, generators and containers inside it."""
        holder = isinstance(value, Tensor | torch.Generator | nn.Module | Optimizer | tuple)
        if not (holder or type(value) in _CONTAINERS) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self._save_tensor(value)
        elif isinstance(value, torch.Generator):
            self._stack.callback(value.set_state, value.get_state())
        elif isinstance(value, torch.jit.ScriptModule):
            self._save_script(value)
        elif isinstance(value, nn.Module | Optimizer):
            self.save(vars(value))
        else:
            if not isinstance(value, tuple):
                refill_later(value, self._stack)
            for item in list(value.values() if isinstance(value, dict) else value):
                self.save(item)

    def _save_script(self, module: nn.Module) -> None:
        """Save a TorchScript module, whose mode and tensors are held outside Python."""
        if hasattr(module, "training"):
            self._stack.callback(setattr, module, "training", module.training)
        tables: list[Any] = [internals.own_parameters(module), internals.own_buffers(module)]
        for table in tables:
            for key, tensor in table.items():
                self._stack.callback(table.__setitem__, key, tensor)
                self.save(tensor)
        self.save(tuple(module.children()))

    def _save_tensor(self, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor) or (tensor.is_meta and self._values):
            raise UsageError("Some of the model's weights have no values. Run or load it first.")
        self.devices.add(tensor.device)
        if hasattr(tensor, "quant_state") or hasattr(tensor, "SCB"):
            # A forward pass of bitsandbytes may lay the codes out anew, and moves their scales.
            self._stack.callback(setattr, tensor, "data", tensor.data)
            for holder in (tensor, getattr(tensor, "quant_state", None)):
                refill_later(getattr(holder, "__dict__", {}), self._stack)
        if tensor.is_inference():  # Nothing outside inference mode can change it.
            return
        if tensor.is_leaf:
            self._stack.callback(setattr, tensor, "grad", tensor.grad)
            self._stack.callback(setattr, tensor, "requires_grad", tensor.requires_grad)
            tensor.grad = None
        is_wrapper = internals.has_own_dispatch(tensor) and not tensor.requires_grad
        if is_wrapper and (found := quantised(tensor)):
            # Such a class may be unable to copy itself, but its codes and scales are plain.
            self.save(found.parts[1:])
        elif self._values:
            # Autograd must not see the writes, or a graph that still waits for its backward pass
            # would refuse the weights.
            self._stack.enter_context(_RESTORING.need(_KEEP_VERSION)(tensor))
            memory = tensor.data
            # The copy is on the host, to leave the accelerator's memory as training would find it.
            saved = _unexpanded(memory).to("cpu", copy=True)
            self._stack.callback(_put_back, tensor, memory, saved)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(contents)


def _put_back(tensor: Tensor, memory: Tensor, saved: Tensor) -> None:
    _unexpanded(memory).copy_(saved)
    tensor.data = memory


def _unexpanded(tensor: Tensor) -> Tensor:
    return tensor[stored_index(tensor)] if is_dense(tensor) and 0 in tensor.stride() else tensor
