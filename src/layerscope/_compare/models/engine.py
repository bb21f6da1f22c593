"""Compares two models of any framework, with one row for each tensor that both make."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from layerscope._compare.models import judge, noise, overview
from layerscope._compare.models.alignment import Alignment, Link, align
from layerscope._compare.models.blame import Blame, buffer_names
from layerscope._compare.models.judge import Evidence, RowVerdict
from layerscope._compare.models.padding import Padding
from layerscope._compare.models.pairing import WeightPairs, is_inside
from layerscope._compare.models.passes import (
    INPUT,
    OUTPUT,
    Alter,
    Edge,
    PassKey,
    Values,
    weight_gradient,
)
from layerscope._compare.models.quantisation import Quantisation
from layerscope._compare.models.runner import Arguments, ModelLayer, Runner, is_float
from layerscope._compare.result import ArrayPair, Comparison, Divergence
from layerscope._compare.tensors.chunks import MASKED_BELOW
from layerscope._compare.tensors.engine import Row, compare_sources
from layerscope._compare.tensors.tolerance import Tolerance
from layerscope._errors import UnsupportedError, UsageError
from layerscope._files.source import Array, MappingSource
from layerscope._frameworks.identify import framework_of, is_a
from layerscope._frameworks.name_matching import Rename
from layerscope._util.text import counted

Loss = Callable[[Any], Any]

_FIRST_COLUMNS = ("name", "layer", "kind", "call", "status", "passed", "reason", "excess")
_UNMATCHED = ("misshapen", "missing", "extra")
_DISTURBED_RUNS = 2


def compare_models(
    target: Any,
    reference: Any,
    inputs: Any,
    *,
    backward: bool,
    loss_fn: Loss | None,
    rename: Rename,
    tolerance: Tolerance,
) -> Comparison:
    """Run and compare two models. The arguments are those of ``layerscope.compare_models``."""
    frameworks = _framework(target, "target"), _framework(reference, "reference")
    both_torch = frameworks == ("torch", "torch")
    ours = _runner(frameworks[0], target, "target", both_torch, backward)
    theirs = _runner(frameworks[1], reference, "reference", both_torch, backward)
    alignment = align(ours, theirs, _as_arguments(inputs), rename, by_name=both_torch)
    trial, record, _ = alignment.reference
    paddings = (Padding(trial, record, side.argument_names()) for side in (theirs, ours))
    padding = next(paddings) or next(paddings)
    comparer = _ModelComparer(alignment, tolerance)
    rows, masked = [], []
    for row in comparer.rows(backward, loss_fn):
        rows.append(row)
        # Padding is left out only if it has to be, since the whole is the stricter check.
        if padding and not row["passed"]:
            alignment = Alignment(
                alignment.target, alignment.reference, alignment.pairs, both_torch, padding
            )
            comparer = _ModelComparer(alignment, tolerance)
            rows = list(comparer.rows(backward, loss_fn))
            masked = [row["name"] for row in rows if row["masked"]]
            break

    table = pd.DataFrame(rows, columns=list(dict.fromkeys(chain(_FIRST_COLUMNS, *rows))))
    failed = next((row for row in rows if not row["passed"]), None)
    first = Divergence(failed["name"], failed["layer"], None, failed["reason"]) if failed else None
    notes = list(dict.fromkeys([*ours.notes, *theirs.notes, *comparer.notes(rows)]))
    if masked:
        notes.append(f"masked out the padding, {padding}, in {counted(len(masked), 'tensor')}")
    elif padding:
        notes.append(f"compared the padding too, {padding}")
    sides = {"target": type(ours.model).__name__, "reference": type(theirs.model).__name__}
    result = overview.ModelComparison(table, first, notes, arrays=comparer.arrays.get, **sides)
    result.ranking = overview.ranking(rows, comparer.quantisation.formats)
    result.end_to_end = overview.end_to_end(alignment, padding)
    return result


def _framework(model: Any, side: str) -> str:
    # A framework that is not loaded cannot have made the model.
    for flavour in ("linen", "nnx"):
        if is_a(model, f"flax.{flavour}", "Module"):
            return flavour
    framework = framework_of(model)
    if framework not in ("torch", "keras"):
        raise UnsupportedError(
            f"The {side} must be a PyTorch, Keras 3 or Flax model, not {type(model).__name__}. "
            "For tensors, files and runs, use compare."
        )
    return framework


def _runner(framework: str, model: Any, side: str, both_torch: bool, backward: bool) -> Runner:
    if framework == "torch":
        from layerscope._compare.models.backends.torch_runner import TorchRunner

        # Frameworks cannot share dropout masks, so a port is run for inference.
        return TorchRunner(model, side, evaluate=not both_torch, backward=backward)
    if framework == "keras":
        from layerscope._compare.models.backends.keras_runner import KerasRunner

        return KerasRunner(model, side)
    from layerscope._compare.models.backends.flax_runner import LinenRunner, NnxRunner

    return LinenRunner(model, side) if framework == "linen" else NnxRunner(model, side)


def _as_arguments(inputs: Any) -> Arguments:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    # A named tuple, such as a packed sequence, is one argument.
    return (inputs if type(inputs) is tuple else (inputs,)), {}


class _ModelComparer:
    """Makes the rows of one comparison, and reruns the reference whenever the judge needs it.

    Rows have the target's names. ``arrays`` has each row's two tensors, in the reference's layout.
    """

    def __init__(self, alignment: Alignment, tolerance: Tolerance) -> None:
        self._alignment, self._links, self._tolerance = alignment, alignment.links, tolerance
        self._target, self._ours, _ = alignment.target
        self._reference, self._theirs, _ = alignment.reference
        runners = self._target.runner, self._reference.runner
        self._weights = WeightPairs(*runners, alignment.pairs, alignment.channels)
        edges = chain(self._ours.edges.values(), self._theirs.edges.values())
        self._precision = noise.coarsest(
            [dtype for edge in edges for dtype in edge.dtypes.values()]
            + [
                r.weight_dtype(name)
                for r in runners
                for name, w in r.weights.items()
                if w.trainable
            ]
            + [dtype for runner in runners for dtype in runner.compute_dtypes]
        )
        self._blame = Blame(alignment, self._weights, self._precision.unit)
        self._values = {link.key: self._theirs.value(link.key) for link in self._links.values()}
        self.quantisation = Quantisation(alignment, self._values, self._precision)
        # The gradients that each model is given where its backward pass is cut.
        self._our_seeds: Values = {}
        self._their_seeds: Values = {}
        # The target's and the reference's names of the weights whose gradients are compared.
        self._trained: dict[str, str] = {}
        # Each costs passes of a model, so it is made only once a row needs it.
        self._noisy_runs = cache(self._run_with_noise)
        self._stepwise_run = cache(self._run_stepwise)
        self._wide_sums = cache(self._run_with_wide_sums)
        self.arrays: dict[str, ArrayPair] = {}

    def rows(self, backward: bool, loss_fn: Loss | None) -> Iterator[Row]:
        """Yield the rows of the forward pass, and with ``backward`` those of the gradients."""
        if backward and self.quantisation:
            raise UnsupportedError(
                "The gradients of a quantised model cannot be compared with a float one's. "
                "Leave out backward=True."
            )
        for row in self._forward_rows():
            # Gradients start from the outputs, so those have to line up.
            backward &= row["status"] not in _UNMATCHED
            yield row
        if backward:
            yield from self._backward_rows(loss_fn)

    def _forward_rows(self) -> Iterator[Row]:
        """Yield a row for each linked tensor, and for each output that only one model has."""
        for key, link in self._links.items():
            if key.edge == INPUT:
                continue
            maker = self._ours.edges[key.edge].maker
            dtypes = self._ours.dtype(key), self._theirs.dtype(link.key)
            if row := self._row(key, link, maker, self._ours.value(key), self._values, dtypes):
                if not row["passed"]:
                    row["layer"], row["reason"] = self._blame.forward(key, row["reason"])
                    row["reason"] += self.quantisation.hint(maker.path)
                yield row
        for record, linked, status, lacking in (
            (self._theirs, self._values, "missing", "target"),
            (self._ours, self._links, "extra", "reference"),
        ):
            for leaf in record.edges[OUTPUT].values if OUTPUT in record.edges else ():
                if OUTPUT._replace(leaf=leaf) not in linked:
                    row = {"name": leaf, "layer": "", "kind": "activation", "call": 0, "worst": []}
                    reason = f"the {lacking} has no such output"
                    yield row | {"passed": False, "status": status, "reason": reason, "masked": 0}

    def _backward_rows(self, loss_fn: Loss | None) -> Iterator[Row]:
        """Yield a row for each gradient at a cut or a paired weight, from the last layer back."""
        target, reference = self._target.runner, self._reference.runner
        for name, (twin, _) in self._weights.copied.items():
            one, other = target.weights[name], reference.weights[twin]
            if one.trainable and other.trainable and len(one.layers) == len(other.layers):
                self._trained[name] = twin
        links = {key: link for key, link in self._links.items() if self._can_cut(key, link)}
        wanted = self._true_gradients([link.key for link in links.values()], loss_fn)
        # The target's key, the link, the layer that made the gradient, and where it comes.
        entries: list[tuple[PassKey, Link, ModelLayer, PassKey, tuple[str, str]]] = []
        for key, link in links.items():
            if link.layout and (seed := wanted.get(link.key.gradient())) is not None:
                self._their_seeds[link.key] = seed
                self._our_seeds[key] = link.layout.to_target(seed)
                if key.edge != OUTPUT:
                    dtypes = self._ours.dtype(key), self._theirs.dtype(link.key)
                    moved, user = link._replace(key=link.key.gradient()), self._edge(key).user
                    entries.append((key.gradient(), moved, user, key.edge, dtypes))
        for name, twin in self._trained.items():
            link = Link(weight_gradient(twin), self._weights.copied[name][1], 0.0)
            path = target.weights[name].layer
            dtypes = target.weight_dtype(name), reference.weight_dtype(twin)
            layer = target.layers.get(path) or ModelLayer(path, "")
            entries.append((weight_gradient(name), link, layer, self._exit_of(path), dtypes))

        found = self._target.backward(self._alignment.given, self._our_seeds, self._trained)
        order = {edge: -at for at, edge in enumerate(self._ours.edges)}
        for key, link, layer, _, dtypes in sorted(entries, key=lambda entry: order[entry[3]]):
            if not (found[key].any() or wanted[link.key].any()):
                continue  # Neither model uses it.
            if row := self._row(key, link, layer, found[key], wanted, dtypes):
                if not row["passed"]:
                    row["reason"] = self._blame.backward(layer, row["reason"])
                yield row

    def notes(self, rows: list[Row]) -> list[str]:
        """Return what the user should know besides the rows."""
        notes = [*self._alignment.notes(), *self._weights.notes()]
        blamed = {row["layer"] for row in rows if not row["passed"]}
        notes += self._blame.unblamed_notes(blamed) + self.quantisation.notes(blamed)
        if any(row["passed"] and row["reference_nans"] for row in rows):
            notes.append("the reference itself makes NaN, which leaves those values unchecked")
        return notes

    def _unpadded(self, key: PassKey, array: Array) -> Array:
        """Put zeros in the padding of a tensor that has the reference's layout."""
        padded = self._alignment.padding(key)
        if padded is None or padded.shape != array.shape:
            return array
        return np.where(padded, array.dtype.type(0), array)

    def _edge(self, key: PassKey) -> Edge:
        return self._ours.edges[key.edge]

    def _exit_of(self, path: str) -> PassKey:
        """Return the edge at which a layer returns. If it never runs, a parent uses its weights."""
        while (edge := PassKey(path, 0, "activation")) not in self._ours.edges:
            path = path[: max(path.rfind("."), path.rfind("/"), 0)]
        return edge

    def _can_cut(self, key: PassKey, link: Link) -> bool:
        """Tell whether a tensor's gradient means the same in both models."""
        ours, theirs = self._edge(key), self._theirs.edges[link.key.edge]
        floats = ours.values[key.leaf].dtype.kind == self._values[link.key].dtype.kind == "f"
        if link.layout is None or not floats or (key.edge == INPUT and "mask" in key.leaf):
            return False
        if key.edge == OUTPUT:
            return link.key.leaf in theirs.distinct
        if self._alignment.by_name:
            # A tensor that is passed twice has one gradient for both uses.
            repeats = [edge.values.keys() - edge.distinct for edge in (ours, theirs)]
            return repeats[0] == repeats[1] and key.leaf in ours.distinct
        # Frameworks share out a gradient differently among several tensors at one edge.
        return len(ours.values) == len(theirs.values) == 1

    def _true_gradients(self, keys: list[PassKey], loss_fn: Loss | None) -> Values:
        """Run the reference's backward pass, from the loss or a fixed random projection."""
        generator = np.random.default_rng(0)
        probes = {key: np.zeros_like(self._values[key]) for key in keys}
        seeds = {
            key: self._unpadded(key, generator.standard_normal(probe.shape).astype(probe.dtype))
            for key, probe in probes.items()
            if key.edge == OUTPUT
        }
        loss = loss_fn and partial(_checked_loss, self._reference.runner, loss_fn)
        weights = self._trained.values()
        found = self._reference.true_gradients(probes, seeds, weights, loss) if seeds else {}
        if not any(key.gradient() in found for key in seeds):
            raise UsageError("backward=True needs a floating-point output that has a gradient.")
        return found

    def _row(
        self,
        key: PassKey,
        link: Link,
        layer: ModelLayer,
        ours: Array,
        references: Values,
        dtypes: tuple[str, str],
    ) -> Row | None:
        """Measure and judge a tensor that ``layer`` made. Return None if it only handed it on."""
        ours = ours if link.layout is None else link.layout.to_reference(ours)
        ours, theirs = (_real(self._unpadded(link.key, a)) for a in (ours, references[link.key]))
        if key.kind in ("input", "activation_grad"):
            casts = (noise.rounded(theirs, name) for name in (dtypes[0], self._precision.name))
            if any(np.array_equal(ours, cast, equal_nan=True) for cast in casts):
                return None
        name = key.label()
        if ours.shape == theirs.shape:
            self.arrays[name] = ours, theirs
            if ours.dtype.kind == theirs.dtype.kind == "f":
                # Any two very low values are the same mask.
                floor = MASKED_BELOW if key.kind == "input" else -self._precision.largest / 2
                ours = np.where((ours <= floor) & (theirs <= floor), theirs, ours)
        sources = MappingSource({name: ours}), MappingSource({name: theirs})
        row = dict(compare_sources(*sources, self._tolerance).table.iloc[0])
        row |= {"layer": layer.path, "kind": key.kind, "call": key.call}
        padded = self._alignment.padding(link.key) if ours.shape == theirs.shape else None
        row["masked"] = 0 if padded is None else int(np.count_nonzero(padded))
        row |= {"target_dtype": dtypes[0], "reference_dtype": dtypes[1]}
        if row["status"] == "identical":
            return row | {"excess": 0.0}
        if row["status"] == "misshapen" or self._tolerance:
            return row
        if (verdict := self._judge(key, link, layer, ours, theirs)) is None:
            return None
        failure = "non-finite" if row["non_finite_mismatches"] else "different"
        return row | verdict._asdict() | {"status": "close" if verdict.passed else failure}

    def _judge(
        self, key: PassKey, link: Link, layer: ModelLayer, ours: Array, theirs: Array
    ) -> RowVerdict | None:
        """Gather the evidence on a tensor that differs, and apply the pass rule to it.

        Return None if it differs only because the layer was given quantised values.
        """

        def sample(run: Values) -> Array:
            found = _real(self._unpadded(link.key, run.get(link.key, theirs)))
            return found if found.shape == theirs.shape else theirs

        def with_wide_sums() -> Array:
            assert link.layout is not None
            target, reference = self._wide_sums()
            difference: Array = link.layout.to_reference(target[key]) - reference[link.key]
            return theirs + difference

        if self.quantisation.covers(layer.path) and theirs.dtype.kind == "f":
            terms = self._longest_sum(link.key)
            plain = Evidence(ours, theirs, [], terms, lambda: theirs, "", list, None)
            return self.quantisation.judge(link.key, layer.path, plain, sample)
        buffers = [] if key.is_gradient else self._rounded_buffers_in(layer.path)
        evidence = Evidence(
            ours,
            theirs,
            noisy=[sample(run) for run in self._noisy_runs(key.is_gradient, False)],
            terms=self._longest_sum(link.key),
            stepwise=lambda: sample(self._stepwise_run(key.is_gradient)),
            rounded_buffers=buffer_names(buffers) if buffers else "",
            with_exact_buffers=lambda: [sample(run) for run in self._noisy_runs(False, True)],
            with_wide_sums=with_wide_sums if key.kind == "grad" else None,
        )
        return judge.judge(evidence, self._precision)

    def _rounded_buffers_in(self, path: str) -> list[str]:
        """Name a layer's own rounded buffers, or else those of the layers inside it."""
        weights = self._target.runner.weights
        layers = {name: weights[name].layer for name in self._weights.rounded_buffers}
        own = [name for name, layer in layers.items() if layer == path]
        return own or [name for name, layer in layers.items() if is_inside(layer, path)]

    def _longest_sum(self, key: PassKey) -> int:
        """Estimate how many terms were added up for one value of a tensor of the reference's."""
        runner, edges = self._reference.runner, self._theirs.edges
        if key.kind == "grad":
            path = runner.weights[key.leaf].layer
        else:
            edge = edges[PassKey(key.layer, key.call, key.kind.removesuffix("_grad"))]
            path = (edge.user if key.is_gradient else edge.maker).name
        given, made = (
            max(_floats(edges.get(PassKey(path, 0, kind))), key=np.size, default=None)
            for kind in ("input", "activation")
        )
        kernels = [tuple(w.tensor.shape) for w in runner.weights.values() if path in w.layers]
        kernels = [shape for shape in kernels if len(shape) > 1]
        positions = 1
        if made is not None and made.ndim > 1 and made.size:
            is_map = made.ndim > 3 or any(len(shape) > 2 for shape in kernels)
            positions = made.size // made.shape[1 if is_map and runner.outputs_first else -1]
        if self._precision.is_narrow:
            return judge.narrow_terms(positions) if key.kind == "grad" else 1
        if key.kind == "grad" or runner.layers[path].pools:
            return positions
        if given is None or made is None:
            return 1  # An embedding adds nothing up.
        units = 0 if runner.outputs_first else -1
        fan_ins = (math.prod(shape) // max(shape[units], 1) for shape in kernels)
        return max(given.size // max(made.size, 1), *fan_ins, 1)

    def _run_with_noise(self, backward: bool, exact_buffers: bool) -> list[Values]:
        """Rerun the reference on rounded values, and then on randomly disturbed ones."""
        exact = set(self._weights.rounded_buffers.values()) if exact_buffers else set()
        disturbances = (noise.Disturbance(self._precision.unit, n) for n in range(_DISTURBED_RUNS))
        alters: list[Alter] = [self._round, *disturbances]
        return [self._rerun(backward, alter, exact) for alter in alters]

    def _run_stepwise(self, backward: bool) -> Values:
        """Rerun the reference with the result of every operation rounded."""
        with self._reference.runner.rounding_every_step(self._precision.name):
            return self._rerun(backward, self._round)

    def _run_with_wide_sums(self) -> tuple[Values, Values]:
        """Rerun both backward passes with the weights' gradients added up in float32."""
        with self._target.runner.summing_in_float32():
            ours = self._target.backward(self._alignment.given, self._our_seeds, self._trained)
        with self._reference.runner.summing_in_float32():
            return ours, self._rerun(backward=True)

    def _round(self, array: Array, _: str) -> Array:
        return noise.rounded(array, self._precision.name)

    def _rerun(
        self, backward: bool, alter: Alter | None = None, exact: Collection[str] = ()
    ) -> Values:
        """Run the reference in the same pieces as the target, each from altered values."""

        def altered(key: PassKey, array: Array) -> Array:
            dtype = self._theirs.dtype(key)
            return alter(array, dtype) if alter and is_float(dtype) else array

        if backward:
            given, seeds = (
                {key: altered(key, array) for key, array in arrays.items()}
                for arrays in (self._values, self._their_seeds)
            )
            return self._reference.backward(given, seeds, self._trained.values(), alter)
        found: Values = {}

        def steer(at: PassKey, edge: Edge) -> dict[str, Array]:
            new = {}
            for leaf, array in edge.values.items():
                known = self._values.get(key := at._replace(leaf=leaf))
                if known is not None and known.shape == array.shape:
                    found[key], new[leaf] = array, altered(key, known)
            return new

        self._reference.forward(steer, alter, exact)
        return found


def _checked_loss(runner: Runner, loss_fn: Loss, output: Any) -> Any:
    value = loss_fn(output)
    is_tensor = [suffix for suffix, _ in runner.tensors.leaves(value)] == [""]
    if not is_tensor or math.prod(value.shape) != 1 or runner.is_constant(value):
        raise UsageError(
            "loss_fn must return a tensor of one value, computed from the reference's output in "
            "the reference's framework."
        )
    return runner.tensors.seed(value, np.ones(tuple(value.shape), np.float32))


def _floats(edge: Edge | None) -> list[Array]:
    return [array for array in edge.values.values() if array.dtype.kind == "f"] if edge else []


def _real(array: Array) -> Array:
    """Give complex numbers a last axis of their two parts."""
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array
