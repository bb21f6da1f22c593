"""Finds the padding masks among the inputs, and the padded positions in each of a model's tensors.

Shapes only suggest where a tensor has its tokens, since sizes can be equal by chance. So the
reference runs again with other values in the padding, which shows what belongs to it. Where real
tokens move too, the reference does not ignore its padding, and nothing is left out.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import combinations, permutations
from typing import Any

import numpy as np

from layerscope._compare.models import noise
from layerscope._compare.models.passes import OUTPUT, PassKey, PassRecord, Trial
from layerscope._compare.models.runner import Arguments, map_arrays
from layerscope._files.source import Array

# How masks' names end, and the value by which each marks padding. The first that fits counts.
_MASKS = {"key_padding_mask": 1, "attention_mask": 0, "padding_mask": 0}
_TOKENS = ("input_ids", "token_ids", "inputs_embeds", "input_features", "input_values")
# A value has moved if it changed by this share, in a wide and in a narrow format.
_MOVED, _MOVED_IF_NARROW = 1e-4, 0.03


class Padding:
    """The padding of one batch. It is false if there is none.

    ``trial`` and ``record`` are the reference's, and ``names`` those of its positional arguments.
    """

    def __init__(self, trial: Trial, record: PassRecord, names: Sequence[str]) -> None:
        self._trial, self._record, self._names = trial, record, names
        self._inputs: dict[str, Array] = {}

        def keep(name: str, array: Array) -> Array:
            self._inputs[name] = array
            return array

        _map_named(trial.inputs, names, keep)
        # For each mask, an array of examples by tokens that is true in the padding.
        self._masks = {
            name: padded
            for name, array in self._inputs.items()
            if (padded := _padded(name, array)) is not None
        }
        self._places: dict[PassKey, Array | None] = {}

    def __bool__(self) -> bool:
        return any(padded.any() for padded in self._masks.values())

    def __str__(self) -> str:
        return " and ".join(
            f"{padded.sum():,} of {padded.size:,} positions in {name}"
            for name, padded in self._masks.items()
            if padded.any()
        )

    def at(self, key: PassKey) -> Array | None:
        """Return an array that is true in the padding of one of the reference's tensors, if any."""
        if key not in self._places:
            self._places[key] = self._locate(key) if self and not key.is_gradient else None
        return self._places[key]

    def may_be_routed(self, key: PassKey) -> bool:
        """Tell whether a tensor's rows may be a choice of tokens, as an expert's are."""
        shape = self._record.value(key).shape
        is_list = len(shape) == 2 and all(shape[0] != len(mask) for mask in self._masks.values())
        # One row of integers is the positions that all examples share.
        is_list = is_list and (shape[0] > 1 or self._record.value(key).dtype.kind == "f")
        return is_list and key.edge != OUTPUT and self.at(key) is None

    def _locate(self, key: PassKey) -> Array | None:
        values = self._record.value(key)
        options = [
            np.broadcast_to(place, values.shape)
            for padded in self._patterns
            if not _is_mask(values, padded)
            for place in _placements(padded, values.shape)
        ]
        if not options or (moved := self._moved(key, self._with_other_padding)) is None:
            return None
        if moved.any():
            # Attention scores have their tokens along two axes.
            pairs = (one | other for one, other in combinations(options, 2))
            for group in (options, pairs):
                if covers := [place for place in group if not (moved & ~place).any()]:
                    return min(covers, key=np.count_nonzero)
            return None
        # The reference may fill its padding with a constant, as attention does if it has no key.
        is_result = key.edge == OUTPUT and (values.dtype.kind != "f" or values.ndim < 3)
        if is_result or (moved := self._moved(key, self._with_other_inputs)) is None:
            return None
        # The last axis may be that of the keys, where padding must get no attention.
        rows = (place for place in options if values.ndim < 3 or not place.strides[-1])
        return next((place for place in rows if not (moved & place).any()), None)

    @cached_property
    def _patterns(self) -> list[Array]:
        """The masks, and their ends for inputs that go on from a cache of earlier tokens."""
        found = [*self._masks.values(), *self._padded_inputs.values()]
        distinct = {(p.shape, p.tobytes()): p for p in found if p.any()}
        return list(distinct.values())

    @cached_property
    def _padded_inputs(self) -> dict[str, Array]:
        """The padding of each input that a mask is meant for."""
        masks = {_prefix(name): padded for name, padded in self._masks.items()}
        # Even without a mask of its own, a decoder does not share the encoder's.
        prefixes = sorted({*masks, "decoder"}, key=len, reverse=True)
        found: dict[str, Array] = {}
        for prefix, padded in masks.items():
            fits = {
                name: part
                for name, array in self._inputs.items()
                if _is_data(name) and "label" not in name
                if next(filter(name.startswith, prefixes), None) == prefix
                if (part := _part_for(array.shape, padded)) is not None
            }
            whole = {name: part for name, part in fits.items() if part.size == padded.size}
            usual = {name: part for name, part in fits.items() if name.endswith(_TOKENS)}
            fits = whole or fits
            # Of two sequences that fit, the mask may be meant for either.
            rivals = [name for name in fits if "type" not in name and "segment" not in name]
            found |= fits if len(rivals) == 1 else usual
        return found

    @cached_property
    def _with_other_padding(self) -> PassRecord | None:
        def change(name: str, array: Array) -> Array:
            if (padded := self._padded_inputs.get(name)) is None:
                return array
            return np.where(
                padded.reshape(padded.shape + (1,) * (array.ndim - 2)), _other(array), array
            )

        return self._run(change)

    @cached_property
    def _with_other_inputs(self) -> PassRecord | None:
        return self._run(lambda name, array: _other(array) if _is_data(name) else array)

    def _run(self, change: Callable[[str, Array], Array]) -> PassRecord | None:
        """Run the reference on changed inputs. Return None if it refuses them."""
        trial = self._trial._replace(inputs=_map_named(self._trial.inputs, self._names, change))
        refusals: tuple[type[Exception], ...] = (*trial.runner.shape_errors, IndexError)
        try:
            return trial.forward()
        except refusals:
            return None

    def _moved(self, key: PassKey, run: PassRecord | None) -> Array | None:
        """Return where a tensor has other values in another run, or None if that run lacks it."""
        before = self._record.value(key)
        edge = run.edges.get(key.edge) if run else None
        after = edge.values.get(key.leaf) if edge else None
        if after is None or after.shape != before.shape:
            return None
        if before.dtype.kind != "f":
            return np.asarray(before != after)
        share = _MOVED_IF_NARROW if noise.coarsest([self._record.dtype(key)]).is_narrow else _MOVED
        sizes = np.abs(before[np.abs(before) < -noise.MASK])
        least = share * float(sizes.mean()) if sizes.size else 0.0
        with np.errstate(over="ignore"):
            return ~np.isclose(after, before, rtol=share, atol=least, equal_nan=True)


def _map_named(
    inputs: Arguments, names: Sequence[str], change: Callable[[str, Array], Array]
) -> Arguments:
    """Put each input through ``change``, with its keyword, its key or its parameter's name."""

    def visit(name: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: visit(str(key), item) for key, item in value.items()}
        if not hasattr(value, "__array__"):
            return value
        try:
            array = map_arrays(value, np.asarray)
        except (TypeError, RuntimeError):
            return value  # A sparse, nested or quantised tensor is no array.
        return value if (changed := change(name, array)) is array else changed

    def by_position(values: Sequence[Any]) -> list[Any]:
        return [visit(names[at] if at < len(names) else str(at), v) for at, v in enumerate(values)]

    args, kwargs = inputs
    # A Keras model takes its inputs as one list.
    is_list = len(args) == 1 and type(args[0]) is list
    return (by_position(args[0]),) if is_list else tuple(by_position(args)), visit("", kwargs)


def _padded(name: str, array: Array) -> Array | None:
    """Return where an input marks padding, if it is a mask that leaves each example a token."""
    mark = next((mark for ending, mark in _MASKS.items() if name.endswith(ending)), None)
    if mark is None or array.ndim != 2 or not np.isin(array, (0, 1)).all():
        return None
    padded: Array = array == mark
    return None if padded.all(axis=1).any() else padded


def _part_for(shape: tuple[int, ...], padded: Array) -> Array | None:
    """Fit a mask to an input, which may have its tokens first, or go on from a cache."""
    if len(shape) > 1 and shape[0] == len(padded) and 0 < shape[1] <= padded.shape[1]:
        return padded[:, -shape[1] :]
    return padded.T if shape[:2] == padded.T.shape else None


def _prefix(mask: str) -> str:
    return next(mask.removesuffix(end) for end in _MASKS if mask.endswith(end)).rstrip("_")


def _is_data(name: str) -> bool:
    return "mask" not in name and "position" not in name


def _is_mask(values: Array, padded: Array) -> bool:
    return values.shape == padded.shape and any(
        np.array_equal(values != 0, marked) for marked in (padded, ~padded)
    )


def _other(array: Array) -> Array:
    """Return other values that a model is likely to accept. Indices stay among those that occur."""
    if array.dtype.kind == "f":
        draws = np.random.default_rng(0).standard_normal(array.shape)
        return np.asarray(array + draws * (np.std(array[np.isfinite(array)]) or 1), array.dtype)
    known = np.unique(array)
    return np.asarray(np.roll(known, -1)[np.searchsorted(known, array)])


def _placements(padded: Array, shape: tuple[int, ...]) -> Iterator[Array]:
    """Yield a mask in each way that it broadcasts to a shape, with the batch first where it can."""
    examples, tokens = padded.shape

    def along(array: Array, *axes: int) -> Array:
        return array.reshape([length if at in axes else 1 for at, length in enumerate(shape)])

    for first, second in permutations(range(len(shape)), 2):
        # Attention may fold its heads into the batch.
        heads = max(shape[0] // examples, 1) if first == 0 and len(shape) == 3 else 1
        if (shape[first], shape[second]) == (examples * heads, tokens):
            spread = padded.repeat(heads, axis=0)
            yield along(spread if first < second else spread.T, first, second)
    for axis, length in enumerate(shape):
        if length == padded.size:
            yield from (along(padded, axis), along(padded.T, axis))
