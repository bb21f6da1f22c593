"""The gradients that enter and leave one call of a layer.

They are what a full backward hook is given. But that hook forbids changes in place and regroups
sums, whereas these listen to the nodes that the graph has anyway. The one exception is a result
that needs a node of its own; the sum of three or more uses of it may then round differently.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.leaves import tensor_leaves
from layerscope._frameworks.torch.ranks.shards import local_values

Gradients = Sequence[Tensor | None]
# Makes a function safe for autograd to call.
Guard = Callable[[Callable[..., None]], Callable[..., None]]


class Side:
    """The gradients of a call's arguments or results. It holds no node, since nodes hold it."""

    def __init__(self, values: Sequence[Any] = (), *, zero_unused: bool = False) -> None:
        self._count = len(values)
        self._forms = {
            place: (local_values(value).shape, value.dtype)
            for place, value in enumerate(values)
            if zero_unused and _has_gradient(value)
        }
        self.found: dict[int, Tensor] = {}

    def add(self, place: int, gradient: Tensor) -> None:
        copy = local_values(gradient.detach()).to("cpu", copy=True)
        self.found[place] = self.found[place] + copy if place in self.found else copy

    def take(self) -> tuple[Tensor | None, ...]:
        found, self.found = self.found, {}
        for place, (shape, dtype) in self._forms.items():
            if found and place not in found:
                found[place] = torch.zeros(shape, dtype=dtype, device="cpu")
        return tuple(found.get(place) for place in range(self._count))


class _Window:
    """Where a view lies in its base. Changed in place, a view sends its gradient only there."""

    def __init__(self, view: Tensor, base: Tensor) -> None:
        self._base = base.shape, base.stride()
        self._view = view.shape, view.stride(), view.storage_offset() - base.storage_offset()
        # It shares the view's count of changes, and nothing of its graph.
        self._counter, self._version = view.detach(), internals.version(view)

    def was_changed(self) -> bool:
        return internals.version(self._counter) != self._version

    def cut(self, gradient: Tensor) -> Tensor:
        whole = gradient.new_empty_strided(*self._base).copy_(gradient.detach())
        return whole.as_strided(*self._view)


class EdgeGradients:
    """Made as a call begins. ``on_arrival`` is told of each gradient of a result."""

    def __init__(self, args: Sequence[Any], guard: Guard, on_arrival: Callable[[], None]) -> None:
        self.of_arguments, self.of_results = Side(args, zero_unused=True), Side()
        self._guard, self._on_arrival = guard, on_arrival
        self._arguments = {place: arg for place, arg in enumerate(args) if _has_gradient(arg)}
        self._edges = {place: _edge(arg) for place, arg in self._arguments.items()}
        self._bases = {
            place: (_edge(base), _Window(arg, base))
            for place, arg in self._arguments.items()
            if (base := _base_of(arg)) is not None
        }
        self._last_node_before = internals.latest_node_number()

    def finish(self, output: Any) -> Any:
        """Hook the call's graph, and return what the call should return."""
        try:
            given = output if isinstance(output, tuple) else (output,)
            several = sum(_has_gradient(tensor) for _, tensor in tensor_leaves(given)) > 1
            results = tuple(self._with_own_node(result, several) for result in given)
            self.of_results = Side(results)
            self._hook_users([results, list(self._arguments.values())])
            for place, result in enumerate(results):
                if _has_gradient(result):
                    self._hook_result(place, result, result is not given[place])
        finally:
            # A node's hook that led back to the node would never be freed.
            self._arguments, self._edges, self._bases = {}, {}, {}
        if all(new is old for new, old in zip(results, given, strict=True)):
            return output
        if not isinstance(output, tuple):
            return results[0]
        return getattr(output, "_make", type(output))(results)

    def _is_new(self, node: Any) -> bool:
        return bool(node and node.next_functions) and (
            internals.node_number(node) > self._last_node_before
        )

    def _with_own_node(self, result: Any, one_of_several: bool) -> Any:
        """A tensor that is only handed on, or feeds another result, has uses that do not count."""
        if not _has_gradient(result) or (self._is_new(result.grad_fn) and not one_of_several):
            return result
        return result.view_as(result) if result.layout is torch.strided else result

    def _hook_users(self, ends: Any) -> None:
        """Walk back through the call's own nodes, to those that feed an argument's gradient."""
        wanted: dict[tuple[Any, int], list[tuple[int, _Window | None]]] = {}
        for place, edge in self._edges.items():
            wanted.setdefault(edge, []).append((place, None))
        for place, (edge, window) in self._bases.items():
            if window.was_changed():
                wanted.setdefault(edge, []).append((place, window))
        pending = [tensor.grad_fn for _, tensor in tensor_leaves(ends)] if wanted else []
        seen = set()
        while pending:
            node: Any = pending.pop()
            if node in seen or not self._is_new(node):
                continue
            seen.add(node)
            for slot, edge in enumerate(node.next_functions):
                for target in wanted.get(edge, ()):
                    node.register_hook(self._guard(partial(self._on_use, slot, *target)))
                if edge not in wanted:
                    pending.append(edge[0])

    def _hook_result(self, place: int, result: Tensor, is_alias: bool) -> None:
        base = _base_of(result)
        window = None if base is None or base.grad_fn is None else _Window(result, base)
        node, slot = _edge(result)
        # The base of an alias has other users, so it is only a last resort.
        unless = None if is_alias else window
        node.register_prehook(self._guard(partial(self._on_result, place, slot, unless)))
        if base is not None and window is not None:
            # Arguments that the call only viewed: no node of its own would pass them a gradient.
            viewed = {
                at: _Window(arg, base)
                for at, arg in self._arguments.items()
                if (arg is base or _base_of(arg) is base) and not self._is_new(base.grad_fn)
            }
            node, slot = _edge(base)
            node.register_prehook(self._guard(partial(self._on_base, place, slot, window, viewed)))

    def _on_use(
        self, slot: int, place: int, window: _Window | None, sent: Gradients, _: Gradients
    ) -> None:
        if (gradient := sent[slot]) is not None:
            self.of_arguments.add(place, window.cut(gradient) if window else gradient)

    def _on_result(self, place: int, slot: int, unless: _Window | None, got: Gradients) -> None:
        if (gradient := got[slot]) is not None and not (unless and unless.was_changed()):
            self.of_results.add(place, gradient)
            self._on_arrival()

    def _on_base(
        self, place: int, slot: int, window: _Window, viewed: dict[int, _Window], got: Gradients
    ) -> None:
        gradient = got[slot]
        if gradient is None or not window.was_changed() or place in self.of_results.found:
            return
        self.of_results.add(place, window.cut(gradient))
        for at, argument in viewed.items():
            if at not in self.of_arguments.found:
                self.of_arguments.add(at, argument.cut(gradient))
        self._on_arrival()


def _has_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and not value.is_nested


def _edge(tensor: Tensor) -> tuple[Any, int]:
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def _base_of(tensor: Tensor) -> Tensor | None:
    base = internals.view_base(tensor)
    plain = base is not None and base.dtype == tensor.dtype and tensor.layout is torch.strided
    return base if plain and _has_gradient(base) else None
