"""Loads whichever of a model's weights a source has."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerscope._errors import LayerscopeWarning, UnsupportedError, UsageError, did_you_mean
from layerscope._files.exports import view_for
from layerscope._files.own_files.matching import file_as_named, match_file
from layerscope._files.source import Array, TensorSource, describe_unread
from layerscope._files.warm_start.guesses import refuse_guesses
from layerscope._frameworks.identify import framework_of
from layerscope._frameworks.name_matching import Rename, pair_names
from layerscope._util.patterns import matcher
from layerscope._util.text import listed, printable_lines


class AssignableWeight(NamedTuple):
    """One weight of a model, with a function that sets its values.

    A tied weight has several names. ``assign`` takes an array of this shape and dtype.
    ``default_named`` has the paths of the model's layers whose names the framework made up.
    """

    names: list[str]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    assign: Callable[[NDArray[Any]], None]
    default_named: frozenset[str] = frozenset()


@dataclass(frozen=True, repr=False)
class WarmStart:
    """The report that `warm_start` returns.

    Attributes:
        loaded: The model's names that were set.
        skipped: The model's names that were excluded.
        missing: The model's names that the source lacks.
        unused: The source's names that the model lacks.
        source: What was read.
        notes: How the names were matched, and what could not be read.

    Examples:
        >>> import torch
        >>> layerscope.warm_start(torch.nn.Linear(1, 1), {"bias": [0.5]})
        Loaded 1 from the mapping
        Missing 1: 'weight'
    """

    loaded: list[str]
    skipped: list[str]
    missing: list[str]
    unused: list[str]
    source: str
    notes: list[str]

    def __repr__(self) -> str:
        lines = [f"Loaded {len(self.loaded):,} from {self.source}"]
        groups = {"Skipped": self.skipped, "Missing": self.missing, "Unused": self.unused}
        lines += [f"{title} {len(n):,}: {listed(n)}" for title, n in groups.items() if n]
        return printable_lines([*lines, *(f"Note: {note}" for note in self.notes)])


def load_weights(
    model: Any,
    source: TensorSource,
    exclude: str | Iterable[str] | None,
    rename: Rename,
) -> WarmStart:
    """Assign to each weight the source's tensor of the same name. An error changes nothing."""
    weights = weights_of(model)
    match = match_file(model, source, rename)
    tensors = file_as_named(source, match)
    names = [name for weight in weights for name in weight.names]
    tensors = view_for(names, tensors, rename)
    matching = pair_names(names, dict.fromkeys([*tensors, *tensors.aliases]), rename)
    partners = dict(matching.pairs)
    is_excluded = matcher(_exclusions(exclude, [*names, *tensors, *tensors.unread]))
    chosen: list[tuple[AssignableWeight, list[str]]] = []
    skipped, missing = [], []
    for weight in weights:
        found = [partners[name] for name in weight.names if name in partners]
        if any(map(is_excluded, [*weight.names, *found])):
            skipped += weight.names
        elif found:
            chosen.append((weight, found))
        else:
            missing += weight.names
    if not chosen:
        if tensors.unread:
            raise UsageError(f"Nothing to load: warm_start {describe_unread(tensors)}.")
        raise UsageError(
            f"Nothing to load: the model has {listed(missing) or 'nothing that is not excluded'}, "
            f"and {tensors.description} has {listed(list(tensors)) or 'no tensors'}. "
            "Use rename to pair their names."
        )
    refuse_guesses(
        {name: partners[name] for weight, _ in chosen for name in weight.names if name in partners},
        {*names} - {*skipped},
        [name for name in (*tensors, *tensors.aliases) if not is_excluded(name)],
        rename,
        chosen[0][0].default_named,
        match.guessed,
    )
    _check_shapes(chosen, tensors)
    # Whatever can fail comes before the first change.
    arrays = [_read(weight, found, tensors) for weight, found in chosen]
    for (weight, _), array in zip(chosen, arrays, strict=True):
        weight.assign(array)
    used = {tensors.aliases.get(name, name) for name in partners.values()}
    unused = [name for name in tensors if tensors.aliases.get(name, name) not in used]
    loaded = [name for weight, _ in chosen for name in weight.names]
    notes = [*match.notes, *matching.notes]
    if unread := [name for name in tensors.unread if not is_excluded(name)]:
        notes.append(describe_unread(tensors, unread))
        warnings.warn(f"warm_start {notes[-1]}.", LayerscopeWarning, stacklevel=3)
    return WarmStart(loaded, skipped, missing, unused, tensors.description, notes)


def weights_of(model: Any) -> list[AssignableWeight]:
    """List a model's weights through its framework's file in this package."""
    if (framework := framework_of(model)) in ("torch", "keras", "tensorflow"):
        backend = import_module(f"layerscope._files.warm_start.{framework}")
        weights: list[AssignableWeight] = backend.weights_of(model)
        return weights
    raise UnsupportedError(
        "warm_start takes a PyTorch or Keras model, or a tf.Module, and then a source; "
        f"got {type(model).__name__}."
    )


def _exclusions(exclude: str | Iterable[str] | None, names: list[str]) -> list[str]:
    """Check ``exclude``, and extend each pattern so that a layer's also matches all inside it."""
    if exclude is None:
        return []
    several = isinstance(exclude, Iterable) and not isinstance(exclude, str)
    patterns = []
    for pattern in exclude if several else [exclude]:
        if not isinstance(pattern, str):
            raise UsageError(f"exclude takes a pattern or a list of them; got {pattern!r}.")
        forms = [pattern, *(f"{pattern.rstrip('./')}{mark}*" for mark in "./")]
        if not any(map(matcher(forms), names)):
            message = f"exclude={pattern!r} matches no weight.{did_you_mean(pattern, names)}"
            warnings.warn(message, LayerscopeWarning, stacklevel=4)
        patterns += forms
    return patterns


def _check_shapes(chosen: list[tuple[AssignableWeight, list[str]]], tensors: TensorSource) -> None:
    faults = [
        f"{weight.names[0]!r} is {weight.shape} in the model and {shape} in the source"
        for weight, found in chosen
        for shape in {tensors.info(name).shape for name in found} - {weight.shape}
    ]
    if faults:
        raise UsageError(
            f"Shapes differ, so nothing was loaded: {listed(faults, show=str)}. "
            "List these in exclude to load the rest."
        )


def _read(weight: AssignableWeight, found: list[str], tensors: TensorSource) -> Array:
    """Return a weight's new values in its dtype, or refuse them if they do not fit.

    They are a copy, since the source may be a view of this very model.
    """
    name, *others = dict.fromkeys(tensors.aliases.get(name, name) for name in found)
    stored = tensors[name]
    for other in others:
        if tensors[other].tobytes() != stored.tobytes():
            raise UsageError(
                f"{name!r} and {other!r} differ in the source, but are tied in the model. "
                "Untie them, or take one out of the source."
            )
    if stored.dtype == weight.dtype:
        return np.array(stored, order="C")
    wide = stored.astype(np.float32) if stored.itemsize < 4 else stored
    with np.errstate(all="ignore"):
        array = np.array(wide if weight.dtype.kind == "c" else wide.real, weight.dtype, order="C")
        exact = weight.dtype.kind in "biu" or wide.dtype.kind == "c" != weight.dtype.kind
        spoilt = array != wide if exact else np.isfinite(wide) & ~np.isfinite(array)
    if spoilt.any():
        raise UsageError(
            f"{name!r} holds values that do not fit the model's {weight.dtype.name}, so nothing "
            "was loaded. Use a wider dtype, or list it in exclude."
        )
    return array
