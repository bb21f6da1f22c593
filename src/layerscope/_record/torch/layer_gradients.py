"""Catches the gradients of layers' inputs and outputs, without changing the backward pass.

The hooks go on the tensors' autograd nodes. A module's full backward hook would add nodes to the
graph, and forbid changing the module's output in place.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.memory import is_packed
from layerscope._record.plan import StepPlan
from layerscope._record.series import TensorSeries
from layerscope._record.torch.compiled import gradient_checks
from layerscope._record.torch.observer import Observer

# The number of the layer's call that a gradient belongs to. Under a reentrant checkpoint it is a
# stack of such numbers, from which each gradient takes the latest. In a light step it is a
# function, which is given the gradient in place of the `Observer`.
CallNumber = int | list[int] | Callable[[Tensor], None]

_NOTHING = torch.empty(0, device="cpu")
_CHANGED_SLICE = "it is a slice of a larger tensor that was later changed in place"


class GradientRequest(NamedTuple):
    """Says under which step, series and call to record a gradient from a compiled graph."""

    plan: StepPlan
    target: TensorSeries
    call: CallNumber
    on_arrival: Callable[[], None] | None = None


class GradientCatcher:
    """Hooks the autograd graph so that the gradients of chosen tensors reach the `Observer`."""

    def __init__(self, observer: Observer) -> None:
        # What a gradient is multiplied by to undo a loss scaler.
        self.unscale: float | Tensor = 1.0
        # Returns the function that tells the current forward pass that a gradient has reached it.
        self.on_request: Callable[[], Callable[[], None]] | None = None
        self._observer = observer
        guard = observer.session.boundary.guard
        self._on_node = guard("activation gradients", self._take)
        self._on_leaf = guard("activation gradients", self._take_from_leaf)
        self._on_base = guard("activation gradients", self._take_from_base)
        self._taken: set[tuple[TensorSeries, int]] = set()
        self._leaf_hooks: list[RemovableHandle] = []
        self._requests: dict[int, GradientRequest] | None = None

    def catch(self, plan: StepPlan, target: TensorSeries, call: CallNumber, tensor: Tensor) -> None:
        """Have the gradient of ``tensor`` recorded when the backward pass computes it."""
        # Reading grad_fn also refreshes a stale view, which it would be fatal to hook.
        node = tensor.grad_fn
        if node is None:
            if self._requests is None:
                hook = partial(self._on_leaf, plan, target, call)
                self._leaf_hooks.append(tensor.register_hook(hook))
            else:
                on_arrival = self.on_request() if self.on_request else None
                self._requests[id(tensor)] = GradientRequest(plan, target, call, on_arrival)
            return
        # The node, unlike the tensor, stays as it is when a later layer works in place.
        node.register_prehook(partial(self._on_node, plan, target, call, tensor.output_nr))
        base = internals.view_base(tensor)
        if base is not None and base.grad_fn is not None and not tensor.is_nested:
            hook = partial(self._on_base, plan, target, call, _ViewState(tensor, base))
            base.grad_fn.register_prehook(hook)

    def catch_linear(
        self, plan: StepPlan, target: TensorSeries, call: CallNumber, output: Tensor
    ) -> None:
        """Do as `catch`, more quickly, for the output of an `nn.Linear`.

        If that output is a view, nothing else views its base, so the base's gradient will do.
        """
        base = internals.view_base(output)
        whole = output if base is None else base
        node = whole.grad_fn
        # Someone else's hook may have returned a leaf or a slice instead.
        if node is None or (base is not None and base.nbytes != output.nbytes):
            self.catch(plan, target, call, output)
        else:
            node.register_prehook(partial(self._on_node, plan, target, call, whole.output_nr))

    @contextmanager
    def collecting_requests(self) -> Iterator[dict[int, GradientRequest]]:
        """Have `catch` fill a dict of requests, by the tensor's `id`, instead of hooking leaves.

        The tensors that a compiled graph reports are leaves, whose gradients the graph reports
        later.
        """
        self._requests = {}
        try:
            yield self._requests
        finally:
            self._requests = None

    def deliver(self, request: GradientRequest, gradient: Tensor | None) -> None:
        """Record a gradient that a compiled graph reports. None means that it cannot be had."""
        if request.on_arrival is not None:
            request.on_arrival()
        if gradient is None:
            self._observer.cannot_observe(request.plan, request.target, _CHANGED_SLICE)
        else:
            self._take(request.plan, request.target, request.call, 0, [gradient.detach()])

    def take_first_only(self) -> None:
        """Record only the first gradient that reaches each call's tensor, from now on.

        The second half of a pipeline's split backward pass visits nodes again, with a part of their
        gradient or twice it: see ``stage_backward_weight`` in torch/distributed/pipelining.
        """
        self._on_node = self._observer.session.boundary.guard("activation gradients", self._first)

    def _first(self, plan: StepPlan, target: TensorSeries, call: CallNumber, *rest: Any) -> None:
        if isinstance(call, int):
            if (target, call) in self._taken:
                return
            self._taken.add((target, call))
        self._take(plan, target, call, *rest)

    def release(self) -> None:
        """Remove the hooks on leaves, which outlive the step's graph."""
        self._taken.clear()
        while self._leaf_hooks:
            self._leaf_hooks.pop().remove()

    def _take(
        self,
        plan: StepPlan,
        target: TensorSeries,
        call: CallNumber,
        index: int,
        gradients: Sequence[Tensor | None],
    ) -> None:
        """Record one of the gradients that an autograd node is given, unless it would mislead."""
        may_be_filler = len(gradients) > 1 or gradient_checks.has_filled
        if may_be_filler and (reason := gradient_checks.reason_to_drop_outside(index, gradients)):
            self._observer.cannot_observe(plan, target, reason)
            return
        gradient = gradients[index]
        if gradient is None:
            return
        if isinstance(call, int):
            self._observer.observe(plan, target, call, gradient, self.unscale)
        elif callable(call):
            call(gradient)
        elif call:
            self._observer.observe(plan, target, call.pop(), gradient, self.unscale)

    def _take_from_leaf(
        self, plan: StepPlan, target: TensorSeries, call: CallNumber, gradient: Tensor
    ) -> None:
        self._take(plan, target, call, 0, [gradient])

    def _take_from_base(
        self,
        plan: StepPlan,
        target: TensorSeries,
        call: CallNumber,
        view: "_ViewState",
        gradients: Sequence[Tensor | None],
    ) -> None:
        """Record a view's gradient from that of its base, if the view was changed in place.

        The gradient of such a view bypasses the view's own node.
        """
        gradient = gradients[view.base_index]
        if gradient is None or not view.was_changed():
            return
        if view.whole:
            self._take(plan, target, call, 0, [view.arrange(gradient)])
        else:
            self._observer.cannot_observe(plan, target, _CHANGED_SLICE)


def catch_while_tracing(tensor: Tensor, send: Callable[[Tensor | None], None]) -> None:
    """Have ``send`` called with a tensor's gradient while a backward graph is being traced.

    It is `GradientCatcher.catch` for a graph being compiled. None stands for a gradient that cannot
    be had.
    """
    node, base = tensor.grad_fn, internals.view_base(tensor)

    def on_own(index: int, gradients: Sequence[Tensor | None]) -> None:
        if gradients[index] is not None:
            send(gradients[index])

    # Sizes may be symbols, and to compare them has a price. So they wait until it is needed.
    def on_base(base: Tensor, index: int, version: int, gradients: Sequence[Tensor | None]) -> None:
        if (gradient := gradients[index]) is not None and internals.version(tensor) != version:
            view = _ViewState(tensor, base)
            send(view.arrange(gradient) if view.whole else None)

    if node is None:
        tensor.register_hook(lambda gradient: on_own(0, [gradient]))
        return
    node.register_prehook(partial(on_own, tensor.output_nr))
    if base is not None and base.grad_fn is not None:
        hook = partial(on_base, base, base.output_nr, internals.version(tensor))
        base.grad_fn.register_prehook(hook)


class _ViewState:
    """The layout and version of a view, kept for the backward pass without the view's memory."""

    __slots__ = ("_counter", "_layout", "_version", "base_index", "whole")

    def __init__(self, view: Tensor, base: Tensor) -> None:
        self.base_index: int = base.output_nr
        strided = view.layout is torch.strided
        self.whole = (
            strided
            and view.numel() == base.numel()
            and view.dtype == base.dtype
            and (view.is_contiguous() or is_packed(view))
        )
        self._layout = (view.shape, view.stride()) if self.whole and base.is_contiguous() else None
        self._version = internals.version(view)
        # A detached tensor shares the version counter, and keeps it when given other data.
        self._counter = view.detach()
        if strided and type(view) is Tensor and not internals.in_function_transform():
            self._counter.data = _NOTHING if view.is_cpu else view.new_empty(0)

    def was_changed(self) -> bool:
        return internals.version(self._counter) != self._version

    def arrange(self, gradient: Tensor) -> Tensor:
        """Return the base's gradient in the shape of the view."""
        if self._layout is None:
            return gradient
        return gradient.detach().contiguous().as_strided(*self._layout)
