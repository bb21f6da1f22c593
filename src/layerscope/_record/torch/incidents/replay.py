"""Runs an incident's calls again, and under `NanTracer` finds the source of a NaN or infinity."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from layerscope._errors import UnsupportedError, UsageError
from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.quantised import quantised
from layerscope._frameworks.torch.restoring import refill_later
from layerscope._frameworks.torch.rng_autocast import RandomState, accelerators_of, autocast_as
from layerscope._frameworks.torch.structure import Structure
from layerscope._frameworks.torch.trees import tensor_leaves
from layerscope._record.torch.incidents.arguments import decode_argument
from layerscope._record.torch.incidents.loss_terms import OUTPUT, POWER, apply_loss, follow
from layerscope._record.torch.incidents.nan_tracer import (
    CodeLocation,
    NanSource,
    NanTracer,
    NonFinite,
    worst_value,
)
from layerscope._record.torch.incidents.values import bytes_of, copy_of, from_stored
from layerscope._record.torch.trial_runs import off_the_record
from layerscope._store.incidents import StoredIncident

LossFunction = Callable[[Any], Any]
# The description of one saved call.
Call = dict[str, Any]

_CANNOT = "The step cannot be replayed, since"
_SAME_MODEL = "Pass the model, or the dict of models, that was watched."


@contextmanager
def replaying(incident: StoredIncident, models: Mapping[str, nn.Module]) -> Iterator["Replayer"]:
    """Give the models the incident's weights for the length of a block, and yield the replayer.

    The models, their gradients and the random state are left as they were.
    """
    structure = Structure(models)
    with off_the_record(eager=False), _incident_weights(structure, incident):
        yield Replayer(incident, structure)


def find_source(
    incident: StoredIncident, replay: "Replayer", loss_fn: LossFunction | None
) -> NanSource | None:
    """Replay the incident, and return the source of its value, or None if all stays finite."""
    # A call that no backward pass reached may be validation, and so is tried last.
    calls = sorted(incident.calls, key=lambda call: not call.get("reached", True))
    # In a chain of models, only the last one's output goes into the loss.
    last = ([call for call in calls if call.get("reached", True)] or calls)[-1]["layer"]
    from_loss = missing = None
    for call in calls:
        try:
            source = replay.run(call, loss_fn if call["layer"] == last else None)
        except _MissingInputError as error:
            missing = missing or error
            continue
        if source is not None and (source.phase != "loss" or source.operation):
            return source
        # This call was only sent a bad gradient, which a later call may have made.
        from_loss = from_loss or source
    if missing is not None:
        raise missing
    return from_loss


class _MissingInputError(UnsupportedError):
    """Raised when a call cannot be replayed, because an input was not saved as the model got it."""


class Replayer:
    """Replays the saved calls of one incident on a model that has been given its weights."""

    def __init__(self, incident: StoredIncident, structure: Structure) -> None:
        self._incident = incident
        layers = structure.layers.values()
        self._modules = {path: layer.module for layer in layers for path in layer.paths}
        self._tracer = NanTracer({id(layer.module): layer.path for layer in layers})
        self._weights = [s.tensor for s in structure.parameters.values() if s.tensor is not None]
        self._device = self._weights[0].device if self._weights else torch.device("cpu")
        self._inputs: list[Tensor] = []
        for slot in (*structure.parameters.values(), *structure.buffers.values()):
            if slot.tensor is not None:
                self._tracer.declare(slot.tensor, "weights", slot.names[0], slot.layers[0].path)

    @property
    def trained(self) -> int:
        """How many of the results of `gradients` are those of weights."""
        return sum(weight.requires_grad for weight in self._weights)

    def prepare(
        self, call: Call, edit: Callable[[Any], Any] = lambda value: value
    ) -> tuple[list[Any], dict[str, Any]]:
        """Set the layers' modes for a call, and return its arguments. ``edit`` gets each tensor."""
        if unknown := {call["layer"], *call["training"]} - self._modules.keys():
            raise UsageError(f"The model has no layer {min(unknown)!r}. {_SAME_MODEL}")
        for path, training in call["training"].items():
            self._modules[path].training = training
        self._inputs = []

        def decode(node: Any) -> Any:
            return decode_argument(node, lambda leaf: edit(self._load(leaf)))

        with torch.enable_grad():
            return list(map(decode, call["args"])), {
                k: decode(v) for k, v in call["kwargs"].items()
            }

    def forward(
        self, call: Call, args: list[Any], kwargs: dict[str, Any], traced: bool = False
    ) -> Any:
        """Run a call's forward pass with its random state and autocast, and return the output."""
        states = {name: self._incident.array(key) for name, key in call["random"].items()}
        RandomState.from_arrays(states, accelerators_of(self._weights)).restore()
        with self._autocast(call), self._tracer if traced else nullcontext():
            return self._modules[call["layer"]](*args, **kwargs)

    def tensors_of(self, term: dict[str, Any], device: torch.device) -> dict[str, Tensor]:
        """Return the targets and other tensors of a term of the loss."""
        keys = term["tensors"].items()
        return {name: from_stored(self._incident.value(key), device) for name, key in keys}

    def saved_gradients(self, call: Call, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the gradients that the loss sent to a call's outputs in training."""
        keys = call.get("gradient_samples", {}) | call["gradients"]
        sent = {
            suffix: from_stored(self._incident.value(key), outputs[suffix].device)
            for suffix, key in keys.items()
            if suffix in outputs and outputs[suffix].requires_grad
        }
        for suffix in sent.keys() - call["gradients"].keys():
            sample, output = sent[suffix], outputs[suffix]
            repeated = sample.repeat(-(-output.numel() // len(sample)))
            sent[suffix] = repeated[: output.numel()].view(output.shape)
        # DataParallel gathers its replicas' single numbers, such as a loss, into a vector.
        return {k: g.sum() if g.ndim and not outputs[k].ndim else g for k, g in sent.items()}

    def gradients(self, roots: Sequence[Tensor], sent: Sequence[Tensor]) -> Sequence[Tensor | None]:
        """Run the backward pass from ``roots``, and return the weights' and inputs' gradients."""
        leaves = [*(weight for weight in self._weights if weight.requires_grad), *self._inputs]
        if not (roots and all(root.requires_grad for root in roots) and leaves):
            return ()
        with torch.autograd.set_multithreading_enabled(False):
            if not _has_reentrant_checkpoint(roots):
                # Unlike `backward`, this sets no `.grad` and runs no hook that steps an optimizer.
                return torch.autograd.grad(roots, leaves, sent, allow_unused=True)
            for leaf in leaves:
                leaf.grad = None
            torch.autograd.backward(roots, sent)
        return [leaf.grad for leaf in leaves]

    def run(self, call: Call, loss_fn: LossFunction | None) -> NanSource | None:
        """Replay one call forward and backward, and return the source of any non-finite value."""
        tracer, (args, kwargs) = self._tracer, self.prepare(call)
        for suffix, tensor in tensor_leaves(dict(enumerate(args)) | kwargs):
            tracer.declare(tensor, "input", f"the input {call['layer']}{suffix}", call["layer"])
        with torch.set_grad_enabled(call["grad_enabled"]):
            tracer.phase = "forward"
            output = self.forward(call, args, kwargs, traced=True)
            tracer.phase, outputs = "loss", dict(tensor_leaves(output))
            if loss_fn is None:
                return self._in_saved_loss(call, outputs) or self._without_loss(call, outputs)
            with self._autocast(call), tracer:
                loss = loss_fn(output)
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                raise UnsupportedError("loss_fn(output) must return a tensor of one element.")
            scale = self._incident.description["loss_scale"]
            return (
                tracer.blame([loss])
                or self._backward([loss], [torch.full_like(loss, scale, dtype=torch.float32)])
                or tracer.blame(t for t in outputs.values() if worst_value(t) is NonFinite.NAN)
            )

    def _autocast(self, call: Call) -> AbstractContextManager[None]:
        return autocast_as(call["autocast"], self._device.type)

    def _in_saved_loss(self, call: Call, outputs: dict[str, Tensor]) -> NanSource | None:
        """Compute the saved terms of the loss, and return the source of a non-finite one."""
        for term in call.get("losses", ()):
            if term["function"] == OUTPUT or (output := outputs.get(term["output"])) is None:
                continue
            tensors = self.tensors_of(term, output.device)
            # A target that was worked out from the output holds the output's NaNs too.
            if not worst_value(output):
                self._tracer.declare(tensors["target"], "input", "the targets", "")
            elif term["function"] == POWER:
                continue
            with self._tracer:
                operand = follow(term["path"], output)
                loss = apply_loss(term["function"], term["settings"], tensors, operand)
            if (source := self._tracer.blame([loss])) and not source.is_mask:
                # The line would be our own.
                is_ours = source.phase == "loss"
                return source._replace(location=CodeLocation("")) if is_ours else source
        return None

    def _without_loss(self, call: Call, outputs: dict[str, Tensor]) -> NanSource | None:
        """Finish a call's replay without ``loss_fn``, from the saved gradients of its outputs."""
        sent = self.saved_gradients(call, outputs)
        loss_was_bad = self._incident.cause == "loss" or any(map(worst_value, sent.values()))
        least = NonFinite.MINUS_INFINITY if loss_was_bad else NonFinite.NAN
        source = self._tracer.blame(t for t in outputs.values() if worst_value(t) >= least)
        if source is not None and not source.is_mask:
            return source
        for suffix, gradient in sent.items():
            self._tracer.declare(gradient, "loss", "the gradient that it sent back", "")
            outputs[suffix].register_hook(partial(_substitute, gradient))
        found = self._backward([outputs[suffix] for suffix in sent], list(sent.values()))
        if found is None and self._incident.cause == "loss":
            return NanSource("loss", NonFinite.NAN, CodeLocation(""), None, "its value")
        return found

    def _backward(self, roots: Sequence[Tensor], gradients: Sequence[Tensor]) -> NanSource | None:
        """Run the backward pass, and return the source of any non-finite gradient."""
        self._tracer.phase = "backward"
        with self._tracer:
            results = self.gradients(roots, gradients)
        return self._tracer.blame(result for result in results if result is not None)

    def _load(self, node: dict[str, Any]) -> Any:
        """Return the tensor or array for a node of the saved arguments."""
        if node["is"] == "missing":
            raise _MissingInputError(
                f"{_CANNOT} the incident lacks {node['what']}. incident.inputs has the rest."
            )
        if node.get("changed"):
            raise _MissingInputError(
                f"{_CANNOT} an input was changed in place, and was too large to copy beforehand. "
                "To have it copied, train with an incident_bytes that is larger than the batch."
            )
        if node["is"] == "array":
            return self._incident.array(node["key"])
        device = "cpu" if node.get("on_cpu", True) else self._device
        tensor = from_stored(self._incident.value(node["key"]), device)
        tensor = tensor.to_sparse() if node.get("sparse") else tensor
        if node.get("requires_grad"):
            self._inputs.append(tensor.requires_grad_())
            # A clone lets the model change its input in place, which a leaf forbids. An expanded
            # tensor cannot be changed in place anyway, and its clone would be large.
            return (
                tensor.clone() if bytes_of(tensor) >= tensor.numel() * tensor.itemsize else tensor
            )
        return tensor


def _substitute(kept: Tensor, arrived: Tensor) -> Tensor:
    """A hook that replaces an output's gradient with the saved one.

    The saved gradient already includes what one output receives through another, so nothing is
    added. If both are non-finite, the new one stays, since the tracer knows its source.
    """
    return arrived if worst_value(arrived) and worst_value(kept) else kept


def _has_reentrant_checkpoint(roots: Sequence[Tensor]) -> bool:
    """Return whether the graph has a reentrant checkpoint, which ``autograd.grad`` refuses.

    See ``CheckpointFunction`` in ``torch/utils/checkpoint.py``.
    """
    waiting, seen = [root.grad_fn for root in roots], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            if node.name() == "CheckpointFunctionBackward":
                return True
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return False


@contextmanager
def _incident_weights(structure: Structure, incident: StoredIncident) -> Iterator[None]:
    """Give the model the incident's weights for the length of a block, and then restore it.

    A tensor that was not saved is replaced by a copy, so the model's own memory is never written
    to. A quantised weight, which no forward pass writes to, stays as it is.
    """
    slots = [*structure.parameters.values(), *structure.buffers.values()]
    if absent := incident.state.keys() - {name for slot in slots for name in slot.names}:
        raise UsageError(f"The model has no tensor {min(absent)!r}. {_SAME_MODEL}")
    with ExitStack() as undo:
        for layer in structure.layers.values():
            for table in (vars(layer.module), internals.own_buffers(layer.module)):
                if isinstance(table, dict):
                    refill_later(table, undo)
        for slot in slots:
            if (tensor := slot.tensor) is None or quantised(tensor):
                continue
            if is_lazy(tensor):
                raise UsageError("The model has lazy layers. Call it once before the replay.")
            key = next(filter(None, map(incident.state.get, slot.names)), None)
            stored = None if key is None else incident.value(key)
            values = (
                copy_of(tensor.detach()) if stored is None else from_stored(stored, tensor.device)
            )
            if values.shape != tensor.shape and id(tensor) in structure.parameters:
                raise UsageError(
                    f"{slot.names[0]!r} has the shape {tuple(tensor.shape)}, but had "
                    f"{tuple(values.shape)}. {_SAME_MODEL}"
                )
            if tensor.is_leaf and tensor.layout is torch.strided:
                undo.callback(setattr, tensor, "grad", tensor.grad)
                undo.callback(setattr, tensor, "data", tensor.data)
                undo.callback(setattr, tensor, "grad", None)
                tensor.grad, tensor.data = None, values
        yield
