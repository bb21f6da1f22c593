"""The copy of a PyTorch model on which the probes run, and the checks that a copy is safe."""

import copy
from collections.abc import Iterator
from itertools import chain
from time import perf_counter
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.rng_autocast import RandomState
from layerscope._frameworks.torch.structure import Structure
from layerscope._frameworks.torch.trees import map_tensors, tensor_leaves, tensors_in
from layerscope._record.boundary import Guarded, QuietBoundary
from layerscope._record.torch.function_mode import ReportingMode
from layerscope._record.torch.trial_runs import off_the_record
from layerscope._record.torch.wiring.batches import is_plain
from layerscope._record.torch.wiring.loss_probes import LossReplay, run_loss_probes, widened
from layerscope._record.torch.wiring.tracer import Tracer
from layerscope._record.wiring.operations import Operation
from layerscope._record.wiring.probes import Inputs, run_probes, thinned
from layerscope._record.wiring.samples import Array, Figures
from layerscope._system.limits import ResourceLimits

# The copy, its gradients and a pass's activations, as a multiple of the weights in float32.
_MEMORY_FACTOR = 4
_MOST_TRACED_BYTES = 1 << 28
# If a pass takes longer than this, the probes use only a few examples.
_SLOW_SECONDS = 0.15
_FEW_EXAMPLES = 2
# Hooks of these libraries act only on the module that they are given.
_HARMLESS_HOOKS = ("torch", "transformers", "peft")
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class ModelCall(NamedTuple):
    """One real call of a model: its path, the module, and a copy of its arguments."""

    path: str
    module: nn.Module
    arguments: dict[int | str, Any]


def probe_model(call: ModelCall, replay: LossReplay | None) -> list[Figures]:
    """Run the probes on a copy of a model, and return their results or why there are none.

    The probes of the loss are run only if there is a ``replay``.
    """
    if reason := _obstacle(call):
        return [{"probe": "all", "skipped": reason}]
    results: list[Figures] = []

    def attempt(probes: str) -> None:
        boundary = QuietBoundary()
        boundary.guard(probes, lambda: results.extend(_run(probes, call, replay)))()
        if boundary.reason:
            results.append({"probe": probes, "skipped": f"the copy raised {boundary.reason}"})

    device = next(call.module.parameters(), torch.empty(0)).device
    with (
        off_the_record(),
        torch.autocast(device.type, enabled=False),
        np.errstate(all="ignore"),
    ):
        attempt("outputs")
        if replay is not None:
            attempt("descent")
    return results


def _run(probes: str, call: ModelCall, replay: LossReplay | None) -> Iterator[Figures]:
    subject = ProbedCopy(call)
    if replay is None or probes == "outputs":
        subject.prepare_outputs()
        yield from run_probes(subject)
    elif replay.loss is None:
        yield {"probe": probes, "skipped": "the loss does not come from one call of the model"}
    else:
        with torch.enable_grad():
            yield from run_loss_probes(
                subject.model, lambda: replay(subject.call(subject.inputs, "train"))
            )


def _obstacle(call: ModelCall) -> str | None:
    """Return why a copy of the model would be unsafe or too large, if it would."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return "a copy could call on the other ranks of the job"
    for module in call.module.modules():
        if isinstance(module, torch.jit.ScriptModule):
            return "the model is scripted"
        hooks = [hook for table in internals.hook_tables(module) for hook in table.values()]
        if not all(map(_is_harmless, hooks)):
            return "the model has hooks, which a copy would call too"
        own = vars(module).get("_original_forward", vars(module).get("forward"))
        if own is not None and not (isinstance(own, MethodType) and own.__self__ is module):
            return "a layer's forward was replaced, and a copy would call the original"
    tensors = [*call.module.parameters(), *call.module.buffers()]
    if not all(is_plain(tensor) or not tensor.numel() for tensor in call.module.parameters()):
        return "the model's weights are sharded, quantised or not loaded"
    needed = _MEMORY_FACTOR * 4 * sum(tensor.numel() for tensor in tensors)
    device = tensors[0].device if tensors else torch.device("cpu")
    on_gpu = device.type == "cuda"
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else ResourceLimits().available_bytes()
    return None if needed < free / 2 else "a copy of the model would not fit in the free memory"


def _is_harmless(hook: Any) -> bool:
    home = hook.__module__ if isinstance(hook, FunctionType) else type(hook).__module__
    is_own_method = isinstance(hook, MethodType) and isinstance(hook.__self__, nn.Module)
    return isinstance(hook, Guarded) or is_own_method or home.partition(".")[0] in _HARMLESS_HOOKS


class ProbedCopy:
    """The `ProbedModel` for PyTorch."""

    def __init__(self, call: ModelCall) -> None:
        self.model = _copied(call.module)
        self._path = call.path
        self._arguments = map_tensors(call.arguments, widened)
        self._tensors = {
            call.path + suffix: tensor
            for suffix, tensor in tensor_leaves(self._arguments)
            if is_plain(tensor)
        }
        self.inputs: Inputs = {name: _array(tensor) for name, tensor in self._tensors.items()}
        self._random = RandomState.now()
        self._modes = [(module, module.training) for module in self.model.modules()]

    def prepare_outputs(self) -> None:
        """Randomise all-zero weights, which would hide the inputs, and shorten a slow batch."""
        with torch.no_grad():
            for name, parameter in self.model.named_parameters():
                if "bias" not in name and parameter.is_floating_point() and not parameter.any():
                    parameter.normal_(std=0.02)
        began = perf_counter()
        self.outputs(self.inputs)
        sizes = {len(given) for given in self.inputs.values() if given.ndim}
        if perf_counter() - began > _SLOW_SECONDS and len(sizes) == 1:
            self.inputs = {k: v[:_FEW_EXAMPLES] if v.ndim else v for k, v in self.inputs.items()}

    def call(self, inputs: Inputs, mode: str) -> list[Tensor]:
        """Call the copy with other values for its tensors, and return all those that it gives."""
        fresh = {
            id(tensor): torch.tensor(inputs[name], device=tensor.device, dtype=tensor.dtype)
            for name, tensor in self._tensors.items()
        }
        arguments = map_tensors(self._arguments, lambda tensor: fresh.get(id(tensor), tensor))
        self.model.train(mode == "train")
        for module, was_training in self._modes:
            if mode == "train" or (mode == "batch statistics" and isinstance(module, _BATCH_NORMS)):
                module.training = was_training
        if mode != "again":
            self._random.restore()
        positional = [value for key, value in arguments.items() if isinstance(key, int)]
        named = {key: value for key, value in arguments.items() if isinstance(key, str)}
        return tensors_in(self.model(*positional, **named))

    def outputs(self, inputs: Inputs, mode: str = "eval") -> list[Array]:
        with torch.no_grad():
            given = [t for t in self.call(inputs, mode) if t.is_floating_point() and is_plain(t)]
        return [_array(thinned(tensor, inputs)) for tensor in given]

    def trace(self, inputs: Inputs, mode: str = "eval") -> list[tuple[Operation, Array | None]]:
        kept = 0

        def sample(tensor: Tensor) -> Array | None:
            nonlocal kept
            is_weight = isinstance(tensor, nn.Parameter)
            if is_weight or kept > _MOST_TRACED_BYTES or not is_plain(tensor):
                return None
            kept += (array := _array(thinned(tensor, inputs))).nbytes
            return array

        tracer = Tracer(Structure({self._path: self.model}), sample, skips_hooks=False)
        reporting = ReportingMode(tracer.add, keeps_fusion=False)
        try:
            with torch.no_grad():
                reporting.turn_on()
                self.call(inputs, mode)
        finally:
            reporting.turn_off()
        return [(each, tracer.samples.get(place)) for place, each in enumerate(tracer.operations)]


def _array(tensor: Tensor) -> Array:
    return np.array(np.from_dlpack(widened(tensor.detach()).cpu().contiguous()))


def _copied(model: nn.Module) -> nn.Module:
    """Return a deep copy in float32, whose batch norms never change their running statistics."""
    # A tensor that a layer has kept from its last pass is part of a graph, and cannot be copied.
    kept = chain.from_iterable(
        tensors_in([*vars(module).values(), *internals.own_buffers(module).values()])
        for module in model.modules()
    )
    memo = {id(tensor): tensor.detach().clone() for tensor in kept if not tensor.is_leaf}
    copied = copy.deepcopy(model, memo)
    for module in copied.modules():
        # Accelerate's wrapper for mixed precision would call the original model.
        if "_original_forward" in vars(module):
            vars(module).pop("forward", None)
        if isinstance(module, _BATCH_NORMS):
            module.momentum = 0.0
    is_narrow = any(p.is_floating_point() and p.itemsize < 4 for p in copied.parameters())
    return copied.float() if is_narrow else copied
