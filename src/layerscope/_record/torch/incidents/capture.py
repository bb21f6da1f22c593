"""Holds what is needed to run the current step again, within a bound on memory.

Inputs are copied for as long as they fit. When they no longer do, the gradients so far are checked:
calls that proved harmless are dropped, and those at fault stay until the step ends. An input that
still does not fit is held by its call's autograd graph until the backward pass ends, and that call
is checked then. The inputs and targets of a few ordinary steps stay longer, if they are small, so
that a replay can try other batches.
"""

import ctypes
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.device_streams import DeviceStream
from layerscope._frameworks.torch.memory import locate_plain
from layerscope._frameworks.torch.rng_autocast import RandomState, autocast_state
from layerscope._frameworks.torch.structure import Structure
from layerscope._frameworks.torch.trees import MOST_LEAVES, tensor_leaves
from layerscope._record.session import Session
from layerscope._record.spike_detector import Spike
from layerscope._record.torch.device.elements import take
from layerscope._record.torch.incidents.arguments import encode_argument, encoded_size
from layerscope._record.torch.incidents.finiteness import float_values, non_finite
from layerscope._record.torch.incidents.loss_terms import POWER, LossTerm, Output, find_terms
from layerscope._record.torch.incidents.values import (
    RawCopy,
    Value,
    WeakInput,
    bytes_of,
    copy_of,
    is_storable,
)
from layerscope._record.torch.layers import LayerProbe
from layerscope._stats.layout import UPDATE_SAMPLE

_DEFAULT_HELD_BYTES = 64 * 10**6
_MOST_PLAIN_BYTES = 1 << 20
_MOST_CALLS = 1024
# To read the whole gradient of a language model's logits would double a light step's cost on a GPU.
# It has come through a softmax, which spreads a NaN over its row, so a part of each row will do.
_HUGE_BYTES, _MANY_CLASSES, _CLASSES_READ = 1 << 27, 8192, 64
_LARGE_PRIME = 2_654_435_761
# Where `forward` is called directly, each inner layer is an outermost call.
_MOST_LAYER_CALLS = 8
# Python's and NumPy's generators are slow to copy, and few models use them. So until a model is
# seen to do so, they are saved only on the first few calls, and then once in each period.
_GENERATOR_TRIALS = 3
_GENERATOR_PERIOD = 251
# A loss's operand of up to this size is held as it is. A larger one is summed by sample at once.
_MOST_OPERAND_BYTES = 1 << 17
# So many ordinary steps are held, one in each period, if each takes no more than that share.
_EARLIER_STEPS, _EARLIER_PERIOD, _EARLIER_SHARE = 2, 4, 1 / 8
_ONE = torch.from_numpy(np.ones((), np.float32))


class GraphAttachment:
    """An object that only a call's autograd graph holds, through the hooks on its outputs.

    The inputs in ``values`` are therefore freed as soon as the user drops the graph.
    """

    __slots__ = ("__weakref__", "call", "values")

    def __init__(self, call: "CapturedCall") -> None:
        self.call = weakref.ref(call)
        self.values: list[Value | None] = []


@dataclass(slots=True, eq=False, weakref_slot=True)
class CapturedCall:
    """One outermost call of the model, with its inputs, random state and output gradients."""

    random: RandomState
    # The `training` flag of each layer.
    modes: list[bool]
    # The number of backward passes that had ended before the call.
    micro_batch: int
    description: dict[str, Any] = field(default_factory=dict)
    # Copied and uncopied inputs, by key. A reference comes with its node in the description.
    inputs: dict[str, Value | RawCopy] = field(default_factory=dict)
    references: dict[str, tuple[WeakInput, dict[str, Any]]] = field(default_factory=dict)
    # By output: its gradient, or a sample if that was too large to keep.
    gradients: dict[str, Tensor] = field(default_factory=dict)
    samples: dict[str, Tensor] = field(default_factory=dict)
    # The scalars from which the backward passes that reached this call began.
    losses: list[Tensor] = field(default_factory=list)
    terms: list[LossTerm] = field(default_factory=list)
    # The inverse of the loss scale of those passes, and the number of the update that they are for.
    unscale: float | Tensor = 1.0
    update: int | None = None
    # Whether an input was made by something that is trained.
    is_fed: bool = False
    size: int = 0
    # None unless the output has a graph.
    attachment: weakref.ref[GraphAttachment] | None = None
    has_returned: bool = False
    # Whether a backward pass has reached its output.
    is_reached: bool = False
    # Whether its graph is still there for another backward pass.
    is_retained: bool = False
    # Whether the weights' gradients have been checked since it was reached.
    is_checked: bool = False
    has_changed_input: bool = False
    # What was not finite after it: "output", "loss" or "gradient".
    fault: str | None = None

    @property
    def graph(self) -> GraphAttachment | None:
        """The attachment of the call's autograd graph, or None if there is no graph now."""
        return None if self.attachment is None else self.attachment()

    @property
    def is_finished(self) -> bool:
        """Whether the call can be dropped: it proved harmless, or no backward pass can reach it."""
        if self.fault or not self.has_returned:
            return False
        if self.is_reached:
            return self.is_checked and not (self.is_retained and self.graph)
        return self.graph is None

    def hold_inputs(self) -> None:
        """Have the autograd graph keep alive the inputs that were too large to copy."""
        if (attachment := self.graph) is not None:
            attachment.values = [reference.find() for reference, _ in self.references.values()]

    def release_inputs(self) -> None:
        """Undo `hold_inputs`."""
        if (attachment := self.graph) is not None:
            attachment.values = []

    def secure_inputs(self, by_copy: bool) -> None:
        """Keep the uncopied inputs that still exist, and note any that have changed since.

        With ``by_copy`` they are copied to the CPU, and otherwise only referenced.
        """
        for key, (reference, node) in list(self.references.items()):
            if (value := reference.find()) is None:
                continue
            if reference.has_changed(value):
                node["changed"] = self.has_changed_input = True
            self.inputs[key] = copy_of(value, "cpu") if by_copy else value
            if by_copy:
                del self.references[key]

    def empty(self) -> None:
        """Drop all the tensors that the call holds."""
        self.release_inputs()
        self.attachment, self.size, self.terms = None, 0, []
        for kept in (self.inputs, self.references, self.gradients, self.samples, self.losses):
            kept.clear()


@dataclass(slots=True)
class CapturedStep:
    """The captured calls of one step, and notes for the user on what is missing."""

    calls: list[CapturedCall] = field(default_factory=list)
    notes: dict[str, None] = field(default_factory=dict)
    # The bytes held by the calls that are not blamed. Only these count against the bound.
    size: int = 0
    has_seen_call: bool = False
    # The result of the latest check.
    has_bad_gradients: bool = False
    # The spikes that wait to be saved: the number of the update, and whether that is skipped.
    spikes: list[tuple[int, Spike, bool]] = field(default_factory=list)
    # False once it is known to hold a fault, or to lack some of its calls.
    is_ordinary: bool = True

    def note(self, text: str) -> None:
        """Add a sentence to the incident's notes, unless it is there already."""
        self.notes[text] = None

    def drop(self, calls: Iterable[CapturedCall]) -> None:
        """Remove these calls and free their memory."""
        gone = set(calls)
        self.calls = [call for call in self.calls if call not in gone]
        for call in gone:
            self.size -= 0 if call.fault else call.size
            call.empty()

    def has_fault(self, fault: str) -> bool:
        return any(call.fault == fault for call in self.calls)

    def blame(self, calls: list[CapturedCall], fault: str) -> None:
        """Mark calls as being at fault, so that they and their inputs stay until the step ends."""
        # The loop may be about to overwrite an uncopied input, so it is copied now. That is done
        # only for a single call, since many large copies could exhaust the memory.
        by_copy = sum(bool(call.references) for call in calls) == 1
        for call in calls:
            if call.fault is None:
                call.fault, self.size = fault, self.size - call.size
                call.secure_inputs(by_copy)

    def drop_blamed(self, fault: str) -> None:
        """Drop the calls that were blamed for a fault which has since gone away."""
        self.drop(call for call in self.calls if call.fault == fault)


class StepCapture:
    """Captures the model's calls in the current step, as they are made.

    ``has_bad_gradients()`` checks the weights' gradients. ``free_earlier(room)`` shrinks what is
    held of earlier steps to at most that many bytes, and returns their new size.

    Attributes:
        step: The current step.
        earlier: Some recent steps that were ordinary.
    """

    def __init__(
        self,
        session: Session,
        has_bad_gradients: Callable[[], bool],
        free_earlier: Callable[[int], int],
    ) -> None:
        self.step = CapturedStep()
        self.earlier: deque[CapturedStep] = deque(maxlen=_EARLIER_STEPS)
        self._session = session
        self._has_bad_gradients, self._free_earlier = has_bad_gradients, free_earlier
        self._given_bytes = session.options.incident_bytes
        self._most_bytes = self._given_bytes or _DEFAULT_HELD_BYTES
        self._earlier_bytes = self._ordinary_bytes = self._gradient_bytes = 0
        self._keys = (f"input{number}" for number in count())
        # The calls that the backward pass in progress has reached.
        self._reached: list[CapturedCall] = []
        self._micro_batch = self._layer_calls = self._calls_so_far = 0
        self._update = self._ordinary_steps = 0
        self._has_references = self._draws_outside_torch = self._needs_outputs = False
        # The key under which an autograd node's metadata say which outputs it made.
        self._mark = f"layerscope/{id(self)}"
        self._on_factor = session.boundary.guard_weakly("the incident", self._keep_factor)
        self._on_gradient = session.boundary.guard_weakly("the incident", self._keep_gradient)

    def add_call(
        self, structure: Structure, probe: LayerProbe, args: Any, kwargs: dict[str, Any]
    ) -> bool:
        """Capture an outermost call as it begins, and return whether it was captured."""
        step = self.step
        if step.calls:
            self._end_earlier_calls()
        step.has_seen_call = True
        self._layer_calls += not probe.is_root
        if not probe.is_root and self._layer_calls > _MOST_LAYER_CALLS:
            step.note("More layers were called by themselves than were kept.")
            return False
        modes = [layer.module.training for layer in structure.layers.values()]
        trial = self._calls_so_far < _GENERATOR_TRIALS or not self._calls_so_far % _GENERATOR_PERIOD
        self._calls_so_far += 1
        random = RandomState.now(only_torch=not (trial or self._draws_outside_torch))
        call = CapturedCall(random, modes, self._micro_batch)
        step.calls.append(call)
        call.description = {
            "layer": probe.layer.path,
            "args": [self._encode(call, arg) for arg in args],
            "kwargs": {name: self._encode(call, arg) for name, arg in kwargs.items()},
            "autocast": autocast_state(),
            "grad_enabled": torch.is_grad_enabled(),
        }
        return True

    def add_output(self, output: Any) -> None:
        """Hook the output of the latest call, to capture the gradients that reach it."""
        if not self.step.calls or (call := self.step.calls[-1]).has_returned:
            return
        if call.random.python is not None and not self._draws_outside_torch:
            self._draws_outside_torch = call.random.has_moved_outside_torch()
        # The gradients cannot be checked during the backward pass, so room is made now.
        self._make_room(self._gradient_bytes)
        call.has_returned, attachment = True, GraphAttachment(call)
        leaves = (("", output),) if type(output) is Tensor else tensor_leaves(output)
        for suffix, tensor in islice(leaves, MOST_LEAVES):
            if (node := tensor.grad_fn) is not None:
                call.attachment = weakref.ref(attachment)
                node.register_prehook(
                    partial(self._on_gradient, attachment, suffix, tensor.output_nr)
                )
                is_needed = self._needs_outputs or tensor.numel() == 1
                value = tensor.detach() if is_needed and _is_small(tensor) else None
                marks = cast(Any, node).metadata.setdefault(self._mark, {})
                marks[tensor.output_nr] = Output(attachment.call, suffix, value)
        if call.references:
            with internals.unseen_by_modes():
                call.hold_inputs()

    def add_losses(self, roots: Any) -> None:
        """Capture the terms of the losses from which a backward pass is about to begin."""
        calls = self.step.calls
        losses = [root for root in roots if type(root) is Tensor and not root.is_meta]
        if not (calls and losses):
            return
        if not losses[0].is_cpu and DeviceStream.of(losses[0].device).is_capturing():
            return
        with internals.unseen_by_modes():
            for node, number, term, owner in find_terms(losses, self._output_of):
                call = calls[-1] if owner is None else owner.call()
                if not (call in calls and self._keep_term(call, term)):
                    continue
                # The usual loss is one small term, whose factor is known without a hook.
                if node is losses[0].grad_fn and losses[0].ndim == 0 and _is_small(term.operand):
                    term.tensors["factor"] = _ONE
                else:
                    node.register_prehook(partial(self._on_factor, weakref.ref(term), number))

    def end_update(self) -> int:
        """Return the number of the update that the backward passes so far are for, and go on."""
        self._update += 1
        return self._update - 1

    def remember(self, step: CapturedStep) -> None:
        """Hold an ordinary step that has ended as one of `earlier`, if it is its turn and small."""
        self._ordinary_steps += 1
        if self._ordinary_steps % _EARLIER_PERIOD or not step.is_ordinary:
            return
        step.calls = [call for call in step.calls if call.terms and not call.references]
        for call in step.calls:
            call.size -= sum(map(bytes_of, call.gradients.values()))
            call.gradients, call.samples = {}, {}
        step.size = sum(call.size for call in step.calls)
        if step.calls and step.size <= _EARLIER_SHARE * self._most_bytes:
            self.earlier.append(step)
            self._ordinary_bytes = sum(each.size for each in self.earlier)

    def drop_unfinished_call(self) -> None:
        """Drop the latest call if it never returned, as after an exception."""
        if self.step.calls and not self.step.calls[-1].has_returned:
            self.step.drop(self.step.calls[-1:])

    def blame_output(self) -> None:
        """Blame the latest call for a NaN in its output. Call this just after `add_output`."""
        self.step.blame(self.step.calls[-1:], "output")

    def blame_logged_loss(self) -> None:
        """Blame the latest micro-batch for a non-finite logged loss, if no call is blamed yet."""
        step = self.step
        if self._session.steps.loss_is_bad and step.calls and not step.has_fault("loss"):
            self._check()
            if not any(call.fault for call in step.calls):
                with internals.unseen_by_modes():
                    step.blame(
                        [c for c in step.calls if c.micro_batch == step.calls[-1].micro_batch],
                        "loss",
                    )

    def end_backward(
        self, roots: Any, retains_graph: bool, failed: bool, unscale: float | Tensor
    ) -> None:
        """Handle the end of a backward pass that began at ``roots``, which ends a micro-batch.

        If the pass raised, as when memory runs out, that micro-batch is dropped at once.
        """
        reached, self._reached = self._reached, []
        if failed:
            given_up = (
                c for c in self.step.calls if c in reached or c.micro_batch == self._micro_batch
            )
            self.step.drop(call for call in given_up if not call.fault)
        elif not reached:
            return
        self._micro_batch, self._layer_calls = self._micro_batch + 1, 0
        if failed:
            return
        losses = [r.detach() for r in roots if isinstance(r, Tensor) and r.numel() == 1]
        for call in reached:
            call.losses += losses
            call.is_retained, call.unscale, call.update = retains_graph, unscale, self._update
        if self._has_references and not retains_graph:
            self._check()
            for call in reached:
                call.release_inputs()

    def end_step(self, is_held: bool = False) -> CapturedStep:
        """Return the captured step, and start on the next.

        ``is_held`` says that the caller keeps the step, so that its size still counts against the
        bound.
        """
        step, self.step = self.step, CapturedStep()
        if self._has_references:
            for call in step.calls:
                call.release_inputs()
        self._earlier_bytes += step.size if is_held else 0
        self._reached, self._layer_calls, self._has_references = [], 0, False
        return step

    def _end_earlier_calls(self) -> None:
        """Check and release what the earlier calls hold, before another call is captured."""
        self.drop_unfinished_call()  # As after Ctrl-C, for which no hook is called.
        self.blame_logged_loss()
        step = self.step
        if self._has_references:
            self._check()
            for call in step.calls:
                call.release_inputs()
        if len(step.calls) >= _MOST_CALLS:
            self._drop_finished_calls()
        if len(step.calls) >= _MOST_CALLS:
            step.note("The step had more outermost calls than were kept.")
            step.drop(call for call in step.calls[: _MOST_CALLS // 4] if not call.fault)

    def _make_room(self, size: int) -> bool:
        """Free memory if necessary, and return whether this many more bytes fit."""
        if self._fits(size):
            return True
        if size > self._most_bytes:
            return False
        self._earlier_bytes = self._free_earlier(self._most_bytes - self.step.size - size)
        if not self._fits(size):
            self._drop_finished_calls(spare=True)
        if not self._fits(size):
            self.earlier.clear()
            self._ordinary_bytes = 0
        if not self._fits(size):
            self._drop_finished_calls()
        return self._fits(size)

    def _fits(self, size: int) -> bool:
        held = self._earlier_bytes + self._ordinary_bytes + self.step.size
        return held + size <= self._most_bytes

    def _drop_finished_calls(self, spare: bool = False) -> None:
        """Drop the calls that did no harm. ``spare`` keeps the likeliest cause of a spike."""
        self._check()
        harmless = [call for call in self.step.calls if call.is_finished]
        if spare and (scored := [call for call in harmless if call.terms and call.losses]):
            with internals.unseen_by_modes():
                worst = max(scored, key=lambda call: call.losses[-1].item())
            harmless.remove(worst)
        if harmless:
            self.step.is_ordinary = False
            self.step.note("Other calls of the step, which did not begin the fault, were let go.")
            self.step.drop(harmless)

    def _check(self) -> None:
        """Check the losses and gradients, and blame the calls reached since the last check."""
        step = self.step
        due = [call for call in step.calls if call.is_reached and not call.is_checked]
        if not due:
            return
        for call in due:
            call.is_checked = True
        with internals.unseen_by_modes():
            losses = {(call, i): loss for call in due for i, loss in enumerate(call.losses)}
            if not step.has_fault("loss") and (bad := non_finite(losses)):
                step.blame(_behind_bad_loss(due, bad[0][0]), "loss")
            were_bad, step.has_bad_gradients = step.has_bad_gradients, self._has_bad_gradients()
            if were_bad and not step.has_bad_gradients:
                step.drop_blamed("gradient")  # The user has cleared them.
            elif step.has_bad_gradients and not were_bad and not any(map(_explains_gradients, due)):
                step.blame(due, "gradient")

    def _encode(self, call: CapturedCall, value: Any) -> Any:
        """Return the JSON node of one argument, and copy or reference the tensors in it."""
        # A fast path for the usual argument: a small plain tensor.
        if type(value) is Tensor and not value.requires_grad and (plain := locate_plain(value)):
            size = value.nbytes
            if size <= _MOST_PLAIN_BYTES and self._make_room(size):
                self._charge(call, size)
                key = next(self._keys)
                call.inputs[key] = RawCopy(ctypes.string_at(plain[0], size), plain[1], plain[3])
                return {"is": "tensor", "key": key}
        with internals.unseen_by_modes():
            node = encode_argument(value, partial(self._keep, call))
        if size := encoded_size(node):
            self._make_room(size)
            self._charge(call, size)
        return node

    def _keep(self, call: CapturedCall, value: Any) -> dict[str, Any]:
        """Copy a tensor or array if it fits, or else reference it weakly, and return its node."""
        is_array = isinstance(value, np.ndarray) and value.dtype.kind in "biufcSU"
        if not (is_array or (isinstance(value, Tensor) and is_storable(value))):
            return {"is": "missing", "what": f"an argument of the type {type(value).__name__}"}
        size, key = bytes_of(value), next(self._keys)
        if self._given_bytes is not None and size > self._given_bytes:
            return {"is": "missing", "what": "an input that did not fit in incident_bytes"}
        node: dict[str, Any] = {"is": "array" if is_array else "tensor", "key": key}
        if not is_array:
            node |= {"requires_grad": value.requires_grad, "on_cpu": value.is_cpu}
            call.is_fed |= value.grad_fn is not None
        if self._make_room(size):
            call.inputs[key] = copy_of(value if is_array else value.detach())
            self._charge(call, size)
        else:
            call.references[key], self._has_references = (WeakInput(value), node), True
        return node

    def _charge(self, call: CapturedCall, size: int) -> None:
        """Count this many bytes against a call and against the bound."""
        call.size += size
        self.step.size += 0 if call.fault else size

    def _output_of(self, node: Any, number: int) -> Output | None:
        marks: dict[int, Output] | None = node.metadata.get(self._mark)
        return marks.get(number) if marks else None

    def _keep_term(self, call: CapturedCall, term: LossTerm) -> bool:
        """Add a term to its call with copies of its targets, and tell whether those fit."""
        assert term.operand is not None
        size = sum([tensor.nbytes for tensor in term.tensors.values()])
        if term.function == POWER or term.settings.get("reduction") == "none":
            # Each element has a factor, and a difference has a target that is worked out later.
            size += 2 * term.tensors.get("target", term.operand).nbytes
            self._needs_outputs |= term.function == POWER
        size += term.operand.nbytes if _is_small(term.operand) else 0
        if not self._fits(size + self._gradient_bytes):
            return False
        self._charge(call, size)
        for name, tensor in term.tensors.items():
            tensor = tensor.detach() if tensor.requires_grad else tensor
            term.tensors[name] = (
                tensor.clone() if tensor.numel() < UPDATE_SAMPLE else copy_of(tensor)
            )
        call.terms.append(term)
        return True

    def _keep_factor(self, reference: Callable[[], Any], number: int, gradients: Any) -> None:
        """Capture the gradient that reaches a term. This is the hook."""
        term, factor = reference(), gradients[number]
        if term is None or factor is None or term.operand is None or "factor" in term.tensors:
            return
        term.tensors["factor"] = factor.detach() if factor.requires_grad else factor
        if not _is_small(term.operand):
            with internals.unseen_by_modes(), torch.no_grad():
                term.add_up()

    def _keep_gradient(
        self, attachment: GraphAttachment, suffix: str, index: int, gradients: Any
    ) -> None:
        """The hook that captures an output's gradient, or a sample of one that does not fit."""
        call, gradient = attachment.call(), gradients[index]
        if gradient is None or call is None or call not in self.step.calls:
            return
        if call not in self._reached:
            self._reached.append(call)
            call.is_reached, call.is_checked, self._gradient_bytes = True, False, 0
            if call.references:
                with internals.unseen_by_modes():
                    call.hold_inputs()
        if not is_storable(gradient):
            return
        if (earlier := call.gradients.pop(suffix, None)) is not None:
            self._charge(call, -bytes_of(earlier))
        size = bytes_of(gradient)
        self._gradient_bytes += size if size <= self._most_bytes else 0
        if self._fits(size):
            self._charge(call, size)
            gradient = gradient.detach() if gradient.requires_grad else gradient
            # A view would keep its whole base tensor alive.
            if gradient.layout is torch.strided and gradient.untyped_storage().nbytes() > size:
                with internals.unseen_by_modes():
                    gradient = copy_of(gradient)
            call.gradients[suffix] = gradient
        elif gradient.layout is torch.strided and gradient.numel():
            with internals.unseen_by_modes():
                call.samples[suffix] = _sample_of(gradient)


def _is_small(tensor: Any) -> bool:
    """Tell whether holding a tensor as it is costs little, counting any that it is a view of."""
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return bool(is_plain and tensor.untyped_storage().nbytes() <= _MOST_OPERAND_BYTES)


def _explains_gradients(call: CapturedCall) -> bool:
    """Return whether a call that is already blamed was also sent a non-finite gradient."""
    return call.fault is not None and bool(non_finite(call.gradients | call.samples))


def _behind_bad_loss(calls: list[CapturedCall], first: CapturedCall) -> list[CapturedCall]:
    """Return the calls to blame for the non-finite loss of ``first``.

    Among all that share that loss, those that were sent a non-finite gradient are preferred.
    """
    sharing = [
        call for call in calls if any(mine is loss for mine in call.losses for loss in first.losses)
    ]
    with_bad_gradient = [call for call in sharing if non_finite(call.gradients | call.samples)]
    return with_bad_gradient or sharing


def _sample_of(gradient: Tensor) -> Tensor:
    """Return a gradient's largest magnitude, which shows any NaN, and then some elements."""
    gradient, total = gradient.detach(), gradient.numel()
    places = torch.arange(min(total, UPDATE_SAMPLE), device=gradient.device) * _LARGE_PRIME % total
    values = float_values(gradient)
    is_huge = values is not None and not values.is_cpu and values.nbytes >= _HUGE_BYTES
    if values is not None and is_huge and values.size(-1) >= _MANY_CLASSES:
        values = values[..., : values.size(-1) // _CLASSES_READ]
    peak = torch.linalg.vector_norm(gradient if values is None else values, torch.inf)
    return torch.cat([peak.to(gradient.dtype)[None], take(gradient, places)])
