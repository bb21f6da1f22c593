"""The probes: experiments on a copy of a model, which change a real batch and watch the output.

Each yields a result with the key ``probe``, and where a property breaks, the first operation at
which it does. Whether that is a fault is for the rules to say.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from layerscope._record.wiring.operations import Operation
from layerscope._record.wiring.samples import Array, Figures

Inputs = dict[str, Array]

# A change of an output below this share of its spread is rounding.
_NOTICEABLE = 2e-4
_MOST_INPUTS = 4
_LARGE_RESULT = 1 << 18
_KEPT_OF_LAST_AXIS = 16
_PLACE_KEYS = ("op", "layer", "at", "axis", "always")


class ProbedModel(Protocol):
    """A copy of a model in float32, with the tensors of one real call.

    Attributes:
        inputs: Those tensors, by name.
    """

    inputs: Inputs

    def outputs(self, inputs: Inputs, mode: str = "eval") -> list[Array]:
        """Return the floating-point outputs, each `thinned`.

        The ``mode`` "eval" or "train" draws the same random numbers each time. "again" is eval
        mode with others, and "batch statistics" is eval mode but for the batch norms.
        """

    def trace(self, inputs: Inputs, mode: str = "eval") -> list[tuple[Operation, Array | None]]:
        """Return a call's operations or layers in order, each with its `thinned` result."""


class _Change(NamedTuple):
    """Other inputs or another mode, and the test of whether a result has withstood that."""

    inputs: Inputs
    is_intact: Callable[[Array, Array], bool]
    mode: str = "eval"


def thinned(tensor: Any, inputs: Inputs) -> Any:
    """Return a large result with fewer features, but with all its examples and positions."""
    size = tensor.shape[-1] if len(tensor.shape) > 1 else 0
    needed = {side for given in inputs.values() for side in given.shape[:2]}
    if np.prod(tensor.shape) < _LARGE_RESULT or size in needed or size <= _KEPT_OF_LAST_AXIS:
        return tensor
    return tensor[..., :: size // _KEPT_OF_LAST_AXIS]


def run_probes(model: ProbedModel) -> Iterator[Figures]:
    """Yield the results of the probes that need only the model's forward pass."""
    usual = model.outputs(model.inputs)
    if not usual or not all(np.isfinite(output).any() for output in usual):
        yield {"probe": "outputs", "skipped": "the model gives no finite floating-point output"}
        return
    if not all(map(_is_same, usual, model.outputs(model.inputs))):
        yield {"probe": "outputs", "skipped": "the model keeps state from one call to the next"}
        return
    output = next((each for each in usual if each.size > 1), usual[0])
    probe = partial(_probe, model, [each is output for each in usual].index(True), output)
    repeats = probe("repeatable", _Change(model.inputs, _is_same, "again"))
    yield repeats
    yield probe("batch statistics", _Change(model.inputs, _is_near, "batch statistics"))
    names = [name for name, given in model.inputs.items() if given.ndim and len(given) > 1]
    for name in names[:_MOST_INPUTS]:
        yield from _uses_input(model, name, usual)
        for change, about in _changed_halves(model.inputs, name, output):
            yield probe("independent", change) | about
        for change, about in _changed_padding(model.inputs, name):
            yield probe("padding", change) | about
    if repeats["holds"] and (reordered := _reordered(model.inputs, output)):
        yield probe("order", reordered)


def _probe(model: ProbedModel, number: int, usual: Array, name: str, change: _Change) -> Figures:
    """Apply a change, and if the output does not withstand it, find where that begins."""
    changed = model.outputs(change.inputs, change.mode)[number]
    if changed.shape != usual.shape:
        return {"probe": name, "holds": None, "skipped": "the output's shape changed"}
    if change.is_intact(usual, changed):
        return {"probe": name, "holds": True}
    result = {"probe": name, "holds": False, "change": _relative_change(usual, changed)}
    return result | _first_break(model, change, usual)


def _first_break(model: ProbedModel, change: _Change, output: Array) -> Figures:
    """Return the place of the operation on the way to the output whose arguments were intact."""
    before, after = model.trace(model.inputs), model.trace(change.inputs, change.mode)
    broken: list[int] = []
    for place, ((operation, old), (other, new)) in enumerate(zip(before, after, strict=False)):
        if operation["op"] != other["op"]:
            break
        if old is None or new is None or old.shape != new.shape:
            broken += [place] if any(source in broken for source in operation["in"]) else []
        elif operation["in"] and not change.is_intact(old, new):
            broken.append(place)
    ends = [p for p in broken if (old := before[p][1]) is not None and _is_same(old, output)]
    if not broken:
        return {}
    place = (ends or broken)[-1]
    while sources := [source for source in before[place][0]["in"] if source in broken]:
        place = max(sources)
    operation = before[place][0]
    found = {key: operation[key] for key in _PLACE_KEYS if key in operation}
    return found | {"shape": operation.get("shape")}


def _uses_input(model: ProbedModel, name: str, usual: list[Array]) -> Iterator[Figures]:
    """Test whether any output changes when the examples swap this one input."""
    swapped = model.inputs | {name: np.roll(model.inputs[name], 1, 0)}
    if np.array_equal(swapped[name], model.inputs[name]):
        return
    is_used = not all(map(np.array_equal, usual, model.outputs(swapped)))
    if not is_used:
        in_training = (model.outputs(inputs, "train") for inputs in (model.inputs, swapped))
        is_used = not all(map(np.array_equal, *in_training))
    yield {"probe": "uses input", "input": name, "holds": is_used}


def _changed_halves(inputs: Inputs, name: str, output: Array) -> Iterator[tuple[_Change, Figures]]:
    """Yield changes to one half of an input, along the batch's axis and along a sequence's."""
    given = inputs[name]
    if given.dtype.kind == "b" or "mask" in name or "label" in name:
        return
    is_sequence = given.ndim == (3 if given.dtype.kind == "f" else 2)
    for axis in (0, 1) if is_sequence else (0,):
        size = given.shape[axis]
        if size < 2 or not any(side % size == 0 for side in output.shape):
            continue
        places = np.arange(size)
        for half, is_changed in (("later", places >= size // 2), ("earlier", places < size // 2)):
            indices = places.copy()
            indices[is_changed] = np.resize(places[~is_changed], is_changed.sum())
            if not np.array_equal(other := given.take(indices, axis), given):
                change = _Change(inputs | {name: other}, partial(_keeps_part, ~is_changed))
                about = {"input": name, "input_axis": axis, "of": half, "output": output.shape}
                yield change, about


def _changed_padding(inputs: Inputs, name: str) -> Iterator[tuple[_Change, Figures]]:
    """Yield a change to the tokens that another input, a mask, marks as padding."""
    given = inputs[name]
    for mask_name, mask in inputs.items():
        is_mask = mask.ndim == 2 and mask.shape == given.shape[:2] and np.isin(mask, (0, 1)).all()
        if not is_mask or np.isin(given, (0, 1)).all():
            continue
        is_real = mask == mask[0, 0]
        is_trailing = (np.diff(is_real.astype(int)) <= 0).all() and is_real[:, 0].all()
        # Types of token look like a mask too, but what they mark is not all alike.
        if is_trailing and not is_real.all() and (given[~is_real] == given[~is_real][0]).all():
            other = given.copy()
            other[~is_real] = np.resize(given[is_real], given[~is_real].shape)
            change = _Change(inputs | {name: other}, partial(_keeps_real, is_real))
            yield change, {"input": name, "mask": mask_name}


def _reordered(inputs: Inputs, output: Array) -> _Change | None:
    """Return the batch with its examples rotated, if all inputs and the output are by example."""
    sizes = {len(given) for given in inputs.values() if given.ndim} | {*output.shape[:1]}
    if len(sizes) != 1 or not output.ndim or len(output) < 2 or output.shape[1:] == (len(output),):
        return None
    rotated = {
        name: np.roll(given, 1, 0) if given.ndim else given for name, given in inputs.items()
    }
    return _Change(rotated, partial(_follows_rotation, len(output)))


def _relative_change(old: Array, new: Array) -> float:
    finite = np.isfinite(old) & np.isfinite(new)
    old, new = old[finite].astype(np.float64), new[finite].astype(np.float64)
    if not old.size:
        return 0.0
    size = max(old.std(), 0.02 * abs(old.mean()), 1e-30)
    return float(np.sqrt(np.square(old - new).mean()) / size)


def _is_same(old: Array, new: Array) -> bool:
    return old.shape == new.shape and _relative_change(old, new) < _NOTICEABLE


def _is_near(old: Array, new: Array) -> bool:
    """Tell whether a change is within what the noise of a batch's own statistics explains."""
    return max(_relative_change(old, new), _relative_change(new, old)) < 1


def _layouts(shape: tuple[int, ...], size: int) -> Iterator[tuple[int, Array]]:
    """Yield each axis that may hold an axis of this size, with which of its places each index is.

    It may have been merged with another axis, as the outer or as the inner one.
    """
    for axis, side in enumerate(shape):
        if side and side % size == 0:
            yield axis, np.arange(side) // (side // size)
            if side > size:
                yield axis, np.arange(side) % size


def _keeps_part(is_kept: Array, old: Array, new: Array) -> bool:
    """Tell whether a result is the same wherever it belongs to the unchanged part of the input."""
    return _is_same(old, new) or any(
        _is_same(old.compress(is_kept[places], axis), new.compress(is_kept[places], axis))
        for axis, places in _layouts(old.shape, len(is_kept))
    )


def _keeps_real(is_real: Array, old: Array, new: Array) -> bool:
    """Tell whether a result is the same at the real tokens, or wholly if it has no positions."""
    if old.shape[:2] == is_real.shape:
        return _is_same(old[is_real], new[is_real])
    if old.shape[:2] == is_real.T.shape:
        return _is_same(old[is_real.T], new[is_real.T])
    has_positions = any(side in (is_real.shape[1], is_real.size) for side in old.shape[:-1])
    return has_positions or _is_same(old, new)


def _follows_rotation(size: int, old: Array, new: Array) -> bool:
    """Tell whether a result has rotated along with the examples, or does not depend on them."""
    return _is_same(old, new) or any(
        _is_same(np.roll(old, old.shape[axis] // size if places[1] == 0 else 1, axis), new)
        for axis, places in _layouts(old.shape, size)
    )
