"""Gathers the loss, data and loop records of a JAX step, while `jax.grad` is traced under `jit`.

A program does not say which of its values are the model, the inputs or the targets. Its shape does:
the model is all that leads to the last use of a weight on data, and it starts from the inputs.
"""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from operator import mul
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layerscope._frameworks.jax.trees import is_numeric, leaves_of
from layerscope._frameworks.patches import Function, Patches
from layerscope._record.jax import exporting, internals
from layerscope._record.jax.channel import JaxChannel
from layerscope._record.jax.layers import LayerMarker
from layerscope._record.jax.operations import LOSSES, Converter
from layerscope._record.jax.optax_states import counts_in
from layerscope._record.jax.registry import LayerRegistry
from layerscope._record.wiring.messages import Message
from layerscope._record.wiring.nodes import Node, in_order, numbered
from layerscope._record.wiring.operations import Operation
from layerscope._record.wiring.samples import Array
from layerscope._record.wiring.traced import TracedRecords

_MOVES = frozenset({"to", "reshape", "transpose", "squeeze", "unsqueeze"})
# What turns data into labels, and what indexing does to an index before it is used.
_LABELLING = _MOVES | {"getitem", "one_hot"}
_INDEXING = _MOVES | {"where", "add", "lt"}
_REDUCING = _MOVES | {"sum", "mean", "neg"}
_PRODUCTS = ("linear", "matmul", "einsum", "conv")
_RANDOM = ("bernoulli", "normal", "uniform", "randint", "gumbel", "truncated_normal")
_SCALINGS = ("scale.<locals>", "scale_by_schedule.<locals>")
_MOST_SAMPLED = 4
_DIGESTED = 64


class JaxWiring:
    """Reads the forward pass of each gradient that is taken of the watched weights."""

    def __init__(
        self,
        registry: LayerRegistry,
        channel: JaxChannel,
        records: TracedRecords,
        marker: LayerMarker,
    ) -> None:
        self._registry, self._channel = registry, channel
        self._records, self._marker = records, marker
        self._dropouts: dict[str, bool] = {}

    def attach(self, patches: Patches) -> None:
        guard = self._registry.receiver.boundary.guard_weakly
        listeners = guard("the loss", self._before), guard("the loss", self._after)
        patches.wrap(*internals.VJP, partial(_around_vjp, *listeners))

    def _before(self) -> None:
        self._marker.dropouts.clear()

    def _after(self, primals: tuple[Any, ...], loss: Any) -> None:
        if not internals.is_current(loss) or loss.shape or exporting.is_exporting():
            return
        if not (weights := self._weights(primals)):
            return
        for layer, is_on in self._marker.dropouts.items():
            self._dropouts[layer] = is_on or self._dropouts.get(layer, False)
            self._records.note(dropout=dict(self._dropouts))
        converter, graph = Converter(weights), list[Operation]()
        step = _Step(converter.node_of(loss), converter.values, Message(graph))
        step.find_model()
        if self._records.wanted & {"data", "loss"}:
            step.sample_inputs()
            step.sample_targets()
        if "loop" in self._records.wanted:
            step.sample_keys()
        graph += numbered([step.finish()])
        self._records.send(step.message, self._channel.show)

    def _weights(self, primals: tuple[Any, ...]) -> dict[int, Node]:
        """Return the nodes of what is differentiated by id, or none unless it is all watched."""
        layout, found = self._registry.layout, {}
        for primal in primals:
            leaves = leaves_of(primal)
            places = layout.places_of(leaves)
            if not layout.could_hold(leaves):
                return {}
            for leaf in leaves:
                known = (*(places or [()])[0], *leaf.address) in layout.entries
                entry = layout.entry(places[0], leaf) if places and known else None
                names = {"name": entry.name, "owner": entry.layer} if entry else {"name": ""}
                shape, dtype = leaf.value.shape, str(leaf.value.dtype)
                found[id(leaf.value)] = Node("parameter", [], shape, dtype, **names)
        return found


def _around_vjp(
    before: Function, after: Function, vjp: Function, /, *args: Any, **kwargs: Any
) -> Any:
    before()
    result = vjp(*args, **kwargs)
    after(args[1:], result[0])
    return result


class _Step:
    """The nodes of one loss, and the message of their samples."""

    def __init__(self, loss: Node, values: dict[Node, Any], message: Message) -> None:
        self.message, self._loss, self._values = message, loss, values
        self._nodes: list[Node] = in_order([loss], lambda node: node.inputs)
        self._users: dict[Node, list[Node]] = {node: [] for node in self._nodes}
        # What is computed from weights alone, with the layer that owns them.
        self._weights: dict[Node, str] = {}
        self._uses: list[Node] = []
        for node in self._nodes:
            for source in node.inputs:
                self._users[source].append(node)
            arrays = [source for source in node.inputs if source.shape]
            own = [self._weights[source] for source in arrays if source in self._weights]
            if node.op == "parameter" or (own and len(own) == len(arrays)):
                self._weights[node] = own[0] if own else node.record.get("owner", "")
            elif own:
                node.record["layer"] = own[-1]
                self._uses.append(node)
        self._model = set(in_order(self._uses, lambda node: node.inputs)) - self._weights.keys()

    def find_model(self) -> None:
        """Give each operation of the model the layer whose weights were used last before it."""
        for node in filter(self._model.__contains__, self._nodes):
            layers = [source.record["layer"] for source in node.inputs if "layer" in source.record]
            if layers:
                node.record.setdefault("layer", layers[-1])
            if node.op == "matmul" and node.inputs[-1] in self._weights:
                node.record["op"] = "linear"
            elif node.op == "getitem" and node.inputs[0] in self._weights:
                node.record["op"] = "embedding"

    def sample_inputs(self) -> None:
        marked: dict[Node, Node] = {}
        for use in self._uses:
            given = [source for source in use.inputs if source.shape and not source.has_gradient]
            if use.op not in (*_PRODUCTS, "embedding") or len(given) != 1:
                continue
            source = _behind(given[0], _INDEXING if use.op == "embedding" else _MOVES)
            # Positions are made within the step.
            is_given = any(each.op == "constant" and each.shape for each in _before(source))
            if is_given and source not in marked and len(marked) < _MOST_SAMPLED:
                name = f"[{len(marked)}]"
                marked[source] = source.then("input", name=name, model="")
                is_data = all(n.op not in _PRODUCTS for n in _before(source))
                if is_data and (tensor := self._tensor(source)) is not None:
                    self.message.add_input(name, marked[source], tensor)
        for source, marker in marked.items():
            self._put_between(source, marker, self._model.__contains__)

    def sample_targets(self) -> None:
        for function, node, scores, target in list(self._comparisons())[:_MOST_SAMPLED]:
            source = _behind(target, _LABELLING)
            is_given = not source.inputs and source.op == "constant" and source.shape
            guess, labels = self._tensor(scores), self._tensor(target)
            if not is_given or labels is None or guess is None:
                continue
            is_plain = self._is_reduced_plainly(node)
            shapes = [[side for side in each.shape if side != 1] for each in (scores, target)]
            fits = shapes[0] == shapes[1] or (function == "cross_entropy" and len(scores.shape) > 1)
            if fits and (is_plain or node.op == "cross_entropy"):
                self.message.add_loss(function, (scores, guess), (target, labels), is_plain)

    def sample_keys(self) -> None:
        for node in [each for each in self._nodes if each.op in _RANDOM][:_MOST_SAMPLED]:
            keys = [source for source in node.inputs if source.dtype.startswith("key")]

            def sources(each: Node) -> list[Node]:
                return [] if internals.is_current(self._values.get(each)) else each.inputs

            parts: list[Any] = [
                self._values.get(each) for each in in_order(keys, sources) if not sources(each)
            ]
            if parts and all(internals.is_current(part) and part.size <= 256 for part in parts):
                raw = [part if is_numeric(part) else jax.random.key_data(part) for part in parts]
                self.message.add_key(node, raw)

    def finish(self) -> Node:
        """Mark the model's outputs, give losses PyTorch's shapes, and return the last node."""
        for node in self._nodes:
            if node in self._model and node.has_gradient:
                output = node.then("output", model="")
                self._put_between(node, output, lambda user: user not in self._model)
        for node in self._nodes:
            if node.op == "cross_entropy":
                scores, target = node.inputs
                node.inputs = [scores.as_rows(1), target.as_rows(int(target.shape == scores.shape))]
            if node.op in LOSSES and [(u.op, u.shape) for u in self._users[node]] == [("mean", ())]:
                node.shape, node.record["reduction"] = (), "mean"
        return Node("backward", [self._loss], (), "float32", grad=False)

    def _comparisons(self) -> Iterator[tuple[str, Node, Node, Node]]:
        """Yield each loss of optax's or by hand: its name, its node, its scores and its target."""
        for node in self._nodes:
            pair = sorted(node.inputs, key=lambda source: not source.has_gradient)
            if node in self._model or [source.has_gradient for source in pair] != [True, False]:
                continue
            users = self._users[node]
            if node.op in LOSSES:
                yield node.op, node, pair[0], pair[1]
            elif node.op == "sub" and len(users) == 1 and users[0].op in ("pow", "square", "abs"):
                yield "l1_loss" if users[0].op == "abs" else "mse_loss", users[0], pair[0], pair[1]
            elif node.op in ("mul", "gather") and pair[0].op == "log_softmax":
                is_last = pair[0].record.get("axis") == len(pair[0].shape) - 1
                is_label = node.op == "gather" or pair[0].shape == pair[1].shape
                if is_last and is_label and pair[0].inputs:
                    yield "cross_entropy", node, pair[0].inputs[0], pair[1]

    def _is_reduced_plainly(self, node: Node) -> bool:
        """Tell whether values are summed into the loss as they are, with no weights or mask."""
        while node.shape:
            users = self._users[node]
            if len(users) != 1 or not (users[0].op in _REDUCING or "numbers" in users[0].record):
                return False
            node = users[0]
        return True

    def _tensor(self, node: Node) -> Any:
        """Return a node's tracer, or None if it lies inside a called function or is no array."""
        value: Any = self._values.get(node)
        is_array = internals.is_current(value) and is_numeric(value) and value.size and value.ndim
        # JAX refuses to slice along an axis whose sharding is explicit.
        is_whole = is_array and not any(jax.typeof(value).sharding.spec)
        return value if is_whole and "complex" not in node.dtype else None

    def _put_between(self, source: Node, marker: Node, is_meant: Callable[[Node], bool]) -> None:
        for user in filter(is_meant, self._users[source]):
            user.inputs = [marker if each is source else each for each in user.inputs]


def _before(node: Node) -> list[Node]:
    return in_order([node], lambda each: each.inputs)


def _behind(node: Node, through: frozenset[str]) -> Node:
    """Return the operation that made some values, before they only went through these."""
    while node.op in through and (arrays := [source for source in node.inputs if source.shape]):
        node = arrays[0]
    return node


def applied_rate(updates: Any) -> list[Any]:
    """Return the factor by which optax has last scaled the updates, if it has done so to all."""
    found = []
    for leaf in leaves_of(updates):
        factors, value = [], leaf.value
        while internals.is_current(value) and (equation := internals.origin(value)[0]):
            names = (code.co_qualname for code, _ in internals.frames(equation))
            scalars = [each for each in internals.origin(value)[1] if not each.shape]
            is_scaling = equation.primitive.name == "mul" and len(scalars) == 1
            if not (is_scaling and any(name.startswith(_SCALINGS) for name in names)):
                break
            factors += scalars
            value = next(each for each in internals.origin(value)[1] if each.shape)
        if leaf.value.shape:
            found.append(factors)
    # Groups of weights with rates of their own have no one rate.
    kinds = {tuple(map(_origin_of, factors)) for factors in found}
    return [abs(reduce(mul, found[0]))] if len(kinds) == 1 and found[0] else []


def _origin_of(factor: Any) -> object:
    """Return what tells one rate from another, whichever type it was converted to."""
    while (made := internals.origin(factor))[0] and len(made[1]) == 1:
        factor = made[1][0]
    number = internals.literal(factor)
    return id(factor) if number is None else f"{number:.2g}"


def state_digest(state: Any) -> Any:
    """Return a few numbers that change with an optimizer's state: its counts, or else a moment."""
    leaves = [leaf for leaf in jax.tree.leaves(state) if is_numeric(leaf)]
    if counts := counts_in(state):
        return jnp.stack(counts) if len(counts) > 1 else counts[0]
    small = [leaf for leaf in leaves if leaf.size <= _DIGESTED**2]
    return small[-1] if small else np.False_


class StateChanges:
    """Counts the updates that began from the same state as the one before, and not its result."""

    def __init__(self, records: TracedRecords, number: int) -> None:
        self._counts = {"updates": 0, "restarted": 0}
        self._latest: tuple[bytes, bytes] | None = None
        records.note_state(number, self._counts)

    def add(self, before: Array, after: Array) -> None:
        latest, self._latest = self._latest, (before.tobytes(), after.tobytes())
        self._counts["updates"] += 1
        self._counts["restarted"] += bool(latest and latest[1] != latest[0] == self._latest[0])
