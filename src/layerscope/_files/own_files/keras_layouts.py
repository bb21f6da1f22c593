"""Works out where each of Keras's formats puts a model's variables, without saving anything.

A layout maps a place, as in a `VariableRecord`, to what the model would save there.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras

from layerscope._files.keras_names import TOP_LEVEL, numbered, snake_case
from layerscope._frameworks.keras import internals

_NUMBERED = re.compile(r"(layer_with_weights-)?\d+")
_TRAINING = re.compile(r"optimizer|metrics|tracker|^(keras_api|save_counter|root)$")


class Saved(NamedTuple):
    """A value that a model saves, and the variable that it stands for, if there is one."""

    value: Any
    variable: Any


Layout = dict[str, Saved]


def own_values(owner: Any) -> Layout:
    """Return what one layer, optimizer or metric saves in a ``.weights.h5``, by its keys there."""
    store: dict[str, Any] = {}
    if isinstance(owner, keras.optimizers.Optimizer):  # Its own method would copy every value.
        store = {str(at): variable for at, variable in enumerate(owner.variables)}
    elif hasattr(owner, "save_own_variables"):
        owner.save_own_variables(store)
    is_layer = isinstance(owner, keras.Layer)
    own = [*internals.own_weights(owner), *internals.own_buffers(owner)] if is_layer else []
    # LoRA saves a new tensor in the place of the kernel, and of its scale.
    stored = set(map(id, store.values()))
    free = [v for v in own if id(v) not in stored and not is_lora_factor(owner, v)]
    layout = {}
    for key, value in store.items():
        variable = value if isinstance(value, internals.Variable) else None
        if variable is None and getattr(owner, "lora_enabled", False) and free:
            variable = free.pop(0)
        elif variable is None:
            alike = [v for v in free if tuple(v.shape) == tuple(getattr(value, "shape", ()))]
            named = [v for v in free if v.name == key] or alike
            variable = named[0] if len(named) == 1 else None
            free = [v for v in free if v is not variable]
        layout[str(key)] = Saved(value, variable)
    return layout


def is_lora_factor(layer: Any, variable: Any) -> bool:
    """Tell whether a variable is one that Keras's LoRA adds to a layer."""
    return bool(getattr(layer, "lora_enabled", False) and variable.name.startswith("lora_"))


def weights_layout(model: Any) -> Layout:
    """Return the layout of a ``.keras`` or ``.weights.h5`` file, as keras/src/saving makes it."""
    layout: Layout = {}
    visited: dict[int, Any] = {}

    def visit(item: Any, path: str) -> None:
        if id(item) in visited:
            return
        visited[id(item)] = item
        if internals.is_saveable(item):
            layout.update({f"{path}vars/{key}": saved for key, saved in own_values(item).items()})
            for name, child in internals.saved_attributes(item):
                if is_walked(child):
                    visit(child, f"{path}{name}/")
            return
        seen: Counter[str] = Counter()
        for child in filter(is_walked, item.values() if isinstance(item, dict) else item):
            kind = snake_case(type(child).__name__) if internals.is_saveable(child) else "container"
            visit(child, f"{path}{numbered(kind, seen)}/")

    def is_walked(item: Any) -> bool:
        return internals.is_saveable(item) or isinstance(item, list | dict | tuple)

    if internals.is_saveable(model):
        visit(model, "")
    return layout


def legacy_layout(model: Any) -> Layout:
    """Return the layout of an older ``.h5`` file, which skips layers that have no weights."""
    lists: dict[object, Any] = dict(
        enumerate(
            layer.trainable_weights + layer.non_trainable_weights
            for layer in getattr(model, "layers", ())
            if layer.weights
        )
    )
    lists[TOP_LEVEL] = [*internals.own_weights(model), *internals.own_buffers(model)]
    lists["optimizer"] = getattr(getattr(model, "optimizer", None), "variables", ())
    return {
        f"{owner}/{at}": Saved(variable, variable)
        for owner, variables in lists.items()
        for at, variable in enumerate(variables)
    }


def checkpoint_layouts(
    model: Any, objects: Sequence[Mapping[str, int]], places: Collection[str]
) -> Iterator[Layout]:
    """Yield each layout that a TensorFlow checkpoint or export of the model could have.

    An export only lists the variables, in an order that depends on the backend. In a checkpoint,
    the model is the root or one of its children. ``places`` are the objects that are variables.
    """
    if not objects:
        return
    if 0 < (listing := objects[0].get("variables", 0)) < len(objects):
        for variables in model.variables, model.trainable_variables + model.non_trainable_variables:
            if len(variables) == len(objects[listing]):
                yield _follow(list(variables), listing, objects)
    for start in dict.fromkeys([0, *objects[0].values()]):
        layout = _follow(model, start, objects)
        # A layer that only the file has could have moved those after it.
        if all(place in layout for place in _below(start, objects) if place in places):
            yield layout


def _below(start: int, objects: Sequence[Mapping[str, int]]) -> set[str]:
    """Return the objects under one, apart from those that only training needs."""
    found, pending = {start}, [start]
    for number in pending:
        for name, child in objects[number].items() if 0 <= number < len(objects) else ():
            if child not in found and not _TRAINING.search(name):
                found.add(child)
                pending.append(child)
    return set(map(str, found))


def _follow(root: Any, start: int, objects: Sequence[Mapping[str, int]]) -> Layout:
    """Walk a checkpoint's objects and the model's together, as TensorFlow does to restore them."""
    layout: Layout = {}
    pending, visited = [(root, start)], {start}
    for item, number in pending:
        if isinstance(item, internals.Variable):
            layout[str(number)] = Saved(item, item)
        elif 0 <= number < len(objects):
            children = _children(item)
            lacking = [children[key] for key in children.keys() - objects[number].keys()]
            if _is_shifted(children, objects[number]):
                return {}
            # The variables of an optimizer that was built for other weights.
            if isinstance(item, list) and any(isinstance(v, internals.Variable) for v in lacking):
                continue
            for name, child in objects[number].items():
                # Keras 3 has `_kernel` where Keras 2 has `kernel`.
                found = children.get(name, children.get(f"_{name}"))
                if found is not None and child not in visited:
                    visited.add(child)
                    pending.append((found, child))
    return layout


def _is_shifted(children: Mapping[str, Any], saved: Collection[str]) -> bool:
    """Tell whether a list has a layer that the saved one lacks, which may have moved others."""
    return any(
        _NUMBERED.fullmatch(key) and isinstance(child, keras.Layer) and child.weights
        for key, child in children.items()
        if key not in saved and (key.isdigit() or "layer_with_weights-0" in saved)
    )


def _children(item: Any) -> dict[str, Any]:
    if isinstance(item, Mapping):
        return {str(key): child for key, child in item.items()}
    if isinstance(item, list | tuple):
        return {str(at): child for at, child in enumerate(item)}
    # These are Keras 2's names for a model's layers.
    layers = [one for one in item.layers if one.weights] if isinstance(item, keras.Model) else []
    listed = {f"layer_with_weights-{at}": layer for at, layer in enumerate(layers)}
    return listed | dict(getattr(item, "__dict__", {}))
