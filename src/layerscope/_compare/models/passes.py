"""Runs a model forward or backward, and records or replaces the tensors at its layers' edges.

An *edge* is the moment at which one call of a layer receives its arguments or returns its results.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from layerscope._compare.models.formats import Grid
from layerscope._compare.models.runner import Arguments, ModelLayer, Runner, is_float, widened
from layerscope._files.source import Array


class PassKey(NamedTuple):
    """Identifies one tensor in a pass. With an empty ``leaf``, it identifies a whole edge.

    Attributes:
        layer: The layer's name. It is empty for the model itself, and for a weight's gradient.
        call: How often the layer had been called before.
        kind: ``"input"``, ``"activation"``, either with ``"_grad"``, or ``"grad"`` for a weight.
        leaf: Which tensor of several, such as ``[0]``, or the weight's name.
    """

    layer: str
    call: int
    kind: str
    leaf: str = ""

    @property
    def edge(self) -> "PassKey":
        """The key of the edge that the tensor crosses."""
        return self._replace(leaf="")

    @property
    def is_gradient(self) -> bool:
        """Whether the tensor belongs to the backward pass."""
        return self.kind.endswith("grad")

    def gradient(self) -> "PassKey":
        """Return the key of this tensor's gradient."""
        return self._replace(kind=f"{self.kind}_grad")

    def label(self) -> str:
        """Return the name of the tensor's row, such as ``"head[0] (input, call 1)"``."""
        details = [self.kind] * (self.kind != "activation")
        details += [f"call {self.call}"] * (self.call > 0)
        name = self.layer + self.leaf
        return f"{name} ({', '.join(details)})".lstrip() if details else name


# The edges of the model itself.
INPUT, OUTPUT = PassKey("", 0, "input"), PassKey("", 0, "activation")

Values = dict[PassKey, Array]
# Rounds or disturbs a float array. Its second argument is the dtype that the model keeps it in.
Alter = Callable[[Array, str], Array]


class Edge(NamedTuple):
    """The tensors that one call of a layer received or returned.

    Attributes:
        layer: The layer that was called.
        maker: The layer whose own code made the tensors: the caller, if they are arguments.
        user: The layer whose own code goes on with them, and so makes their gradients.
        values: Each tensor by its suffix, with narrow floats widened.
        dtypes: The dtype that each had in the model.
        distinct: The suffixes, without those at which an earlier tensor is passed again.
        grids: The values that each quantised tensor can hold.
    """

    layer: ModelLayer
    maker: ModelLayer
    user: ModelLayer
    values: dict[str, Array]
    dtypes: dict[str, str]
    distinct: list[str]
    grids: dict[str, Grid]


# Is given each edge as it is crossed, and returns new values for its tensors, by suffix.
Steer = Callable[[PassKey, Edge], Mapping[str, Array]]


@dataclass
class PassRecord:
    """What one forward pass showed.

    Attributes:
        edges: Every edge that had readable tensors, in the order of execution.
        parents: The names of the layers that called others.
        random_states: The random generator's state at each edge, if the framework tells it.
    """

    edges: dict[PassKey, Edge] = field(default_factory=dict)
    parents: set[str] = field(default_factory=set)
    random_states: dict[PassKey, Any] = field(default_factory=dict)

    def value(self, key: PassKey) -> Array:
        """Return one tensor's values."""
        return self.edges[key.edge].values[key.leaf]

    def dtype(self, key: PassKey) -> str:
        """Return the dtype that one tensor had in the model."""
        return self.edges[key.edge].dtypes[key.leaf]


class Trial(NamedTuple):
    """A model with its inputs, ready to be run any number of times.

    Attributes:
        runner: Runs the model.
        inputs: The arguments, in a layout that the model accepts.
        all_dtypes: Whether integers and booleans count between layers too. Frameworks disagree on
            how indices and masks look, so across them these count only in the model's results.
        random_states: The state to give the random generator at each edge, for equal dropout.
        substitutes: Values that stand in for some of the weights.
    """

    runner: Runner
    inputs: Arguments
    all_dtypes: bool
    random_states: Mapping[PassKey, Any] = MappingProxyType({})
    substitutes: Mapping[str, Array] = MappingProxyType({})

    def forward(
        self, steer: Steer | None = None, alter: Alter | None = None, exact: Collection[str] = ()
    ) -> PassRecord:
        """Run the model and record every edge, as it was before ``steer`` replaced anything.

        ``alter`` acts on all the weights but those named in ``exact``.
        """
        runner, tensors, record = self.runner, self.runner.tensors, PassRecord()
        copies: dict[int, Array] = {}

        def keep(tensor: Any) -> Array | None:
            if (values := tensors.read(tensor)) is None:
                return None
            # Most tensors cross several edges unchanged, and one copy serves them all.
            values, kept = widened(values), copies.get(id(tensor))
            if kept is None or kept.dtype != values.dtype or not np.array_equal(kept, values):
                kept = copies[id(tensor)] = np.array(values)
            return kept

        def visit(key: PassKey, leaves: dict[str, Any], layers: _Layers) -> dict[str, Any]:
            record.random_states[key] = runner.random_state()
            if key.layer and key.kind == "input":
                record.parents.add(layers[1].name)
            values = {leaf: kept for leaf in leaves if (kept := keep(leaves[leaf])) is not None}
            if not values or len(values) < len(leaves):
                return {}
            dtypes = {leaf: tensors.dtype_name(tensor) for leaf, tensor in leaves.items()}
            grids = {leaf: grid for leaf in leaves if (grid := runner.grid(leaves[leaf]))}
            edge = record.edges[key] = Edge(*layers, values, dtypes, _distinct(leaves), grids)
            new = steer(key, edge) if steer else {}
            return {
                leaf: tensors.like(tensors.make(new[leaf]), leaves[leaf])
                for leaf in edge.distinct
                if leaf in new and not runner.overwrite(leaves[leaf], new[leaf])
            }

        with runner.isolated():
            self._run(visit, self._altered_weights(alter, exact))
        return record

    def true_gradients(
        self,
        probes: Values,
        seeds: Values,
        weights: Collection[str],
        loss_fn: Callable[[Any], Any] | None,
    ) -> Values:
        """Return the gradients of an ordinary backward pass, at the probes and the weights.

        A probe is an array of zeros that is added to a tensor, so both have the same gradient.
        The pass starts from ``loss_fn``, or else from the ``seeds``, the outputs' gradients.
        Constants get no probe, and are left out of the result.
        """
        probed: set[PassKey] = set()

        def add_probe(key: PassKey, tensor: Any, probe: Any) -> Any:
            if key.edge != INPUT and self.runner.is_constant(tensor):
                return tensor
            probed.add(key)
            return tensor + self.runner.tensors.like(probe, tensor)

        found = self._differentiate(probes, add_probe, seeds, weights, loss_fn=loss_fn)
        if loss_fn is None:
            found |= {key.gradient(): seed for key, seed in seeds.items()}
        for key in probes.keys() - probed:
            del found[key.gradient()]
        return found

    def backward(
        self, given: Values, seeds: Values, weights: Collection[str], alter: Alter | None = None
    ) -> Values:
        """Return the gradients that each piece of the model makes, when cut at the ``seeds``' keys.

        At each cut, the piece before it starts its backward pass from the seed, and the piece after
        it starts its forward pass from the ``given`` value. ``alter`` acts on the weights.
        """
        cuts = {key: given[key] for key in seeds}
        return self._differentiate(
            cuts,
            lambda _, tensor, cut: self.runner.tensors.like(cut, tensor),
            seeds,
            weights,
            given=given,
            alter=alter,
        )

    def _differentiate(
        self,
        points: Values,
        insert: Callable[[PassKey, Any, Any], Any],
        seeds: Values,
        weights: Collection[str],
        *,
        given: Values | None = None,
        alter: Alter | None = None,
        loss_fn: Callable[[Any], Any] | None = None,
    ) -> Values:
        """Make a variable of each point and weight, run the model, and return their gradients.

        ``insert(key, tensor, variable)`` returns the tensor that the model goes on with.
        """
        runner, tensors, known = self.runner, self.runner.tensors, {**points, **(given or {})}

        def objective(variables: list[Any]) -> Any:
            free, terms = dict(zip(points, variables, strict=False)), []

            def visit(edge: PassKey, leaves: dict[str, Any], _: _Layers) -> dict[str, Any]:
                new, distinct = {}, _distinct(leaves)
                for leaf, tensor in leaves.items():
                    key = edge._replace(leaf=leaf)
                    # A disturbed run may route other tokens to a layer.
                    if key not in known or known[key].shape != tuple(tensor.shape):
                        continue
                    if key in seeds:
                        terms.append(tensors.seed(tensor, seeds[key]))
                    if given and leaf in distinct:
                        runner.overwrite(tensor, given[key])
                    if key in free and leaf in distinct:
                        new[leaf] = insert(key, tensor, free[key])
                return new

            swapped = self._altered_weights(alter, weights)
            for name, variable in zip(weights, variables[len(points) :], strict=True):
                swapped[name] = tensors.like(variable, runner.weights[name].tensor)
            output = self._run(visit, swapped)
            return loss_fn(output) if loss_fn else sum(terms[1:], terms[0])

        arrays = [*points.values(), *(self._weight(name, alter) for name in weights)]
        keys = [*(key.gradient() for key in points), *map(weight_gradient, weights)]
        with runner.isolated():
            return dict(zip(keys, map(widened, tensors.gradients(objective, arrays)), strict=True))

    def _weight(self, name: str, alter: Alter | None) -> Array:
        values = self.substitutes.get(name)
        values = self.runner.weight_values(name) if values is None else values
        return alter(values, self.runner.weight_dtype(name)) if alter else values

    def _altered_weights(self, alter: Alter | None, but: Collection[str]) -> dict[str, Any]:
        runner, tensors = self.runner, self.runner.tensors
        return {
            name: tensors.like(tensors.make(self._weight(name, alter)), weight.tensor)
            for name, weight in runner.weights.items()
            if (alter or name in self.substitutes) and name not in but
            if is_float(runner.weight_dtype(name))
        }

    def _run(self, visit: "_Visit", weights: dict[str, Any]) -> Any:
        tracker, root = _CallTracker(self, visit), self.runner.layers[""]
        arguments = tracker.enter(root, self.runner.own_arguments(self.inputs))
        return tracker.leave(root, self.runner.run(arguments, weights, tracker))


def weight_gradient(name: str) -> PassKey:
    """Return the key of a weight's gradient."""
    return PassKey("", 0, "grad", name)


# An edge's layer, maker and user.
_Layers = tuple[ModelLayer, ModelLayer, ModelLayer]
# Is given an edge's tensors by suffix, and returns those that replace them.
_Visit = Callable[[PassKey, dict[str, Any], _Layers], dict[str, Any]]


class _CallTracker:
    """Numbers one pass's layer calls, and shows their tensors to a visitor that may change them."""

    def __init__(self, trial: Trial, visit: _Visit) -> None:
        self._trial, self._runner, self._visit = trial, trial.runner, visit
        self._calls: Counter[str] = Counter()
        self._stack: list[tuple[ModelLayer, int]] = []

    def enter(self, layer: ModelLayer, arguments: Arguments) -> Arguments:
        self._runner.layers.setdefault(layer.name, layer)
        caller, call = self._caller(), self._calls[layer.name]
        self._calls[layer.name] += 1
        self._stack.append((layer, call))
        args, kwargs = arguments
        found = [(f"[{at}]", value) for at, value in (*enumerate(args), *kwargs.items())]
        new = self._cross(PassKey(layer.name, call, "input"), found, (layer, caller, layer))
        return self._runner.tensors.replace(arguments, new) if new else arguments

    def leave(self, layer: ModelLayer, output: Any) -> Any:
        # A parent may have caught the exception of a call that then never ended.
        while (entry := self._stack.pop())[0].name != layer.name:
            pass
        key = PassKey(layer.name, entry[1], "activation")
        new = self._cross(key, [("", output)], (layer, layer, self._caller()))
        return self._runner.tensors.replace(output, new) if new else output

    def _caller(self) -> ModelLayer:
        return self._stack[-1][0] if self._stack else self._runner.layers[""]

    def _cross(self, key: PassKey, found: list[tuple[str, Any]], layers: _Layers) -> dict[int, Any]:
        """Visit one edge, and return the replacements by the ``id`` of the tensors they replace."""
        if (state := self._trial.random_states.get(key)) is not None:
            self._runner.set_random_state(state)
        tensors, all_dtypes = self._runner.tensors, self._trial.all_dtypes or key == OUTPUT
        leaves = {
            prefix + suffix: tensor
            for prefix, value in found
            for suffix, tensor in tensors.leaves(value)
            if all_dtypes or is_float(tensors.dtype_name(tensor))
        }
        return {id(leaves[leaf]): new for leaf, new in self._visit(key, leaves, layers).items()}


def _distinct(leaves: dict[str, Any]) -> list[str]:
    first: dict[int, str] = {}
    for leaf, tensor in leaves.items():
        first.setdefault(id(tensor), leaf)
    return list(first.values())
