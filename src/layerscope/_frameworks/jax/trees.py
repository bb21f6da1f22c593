"""Lists and names the arrays in a JAX pytree of parameters, or in a Flax model.

An optimizer sees only trees of gradients and state, which may cover just a part of the model.
`ParameterLayout` matches such a tree to the one that was given to ``watch``.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from layerscope._frameworks.identify import is_a

TreePath = tuple[str, ...]

# Linen's variable collections. Their names are left out of a layer's path.
COLLECTIONS = ("params", "batch_stats")
# Flax's wrappers around one array.
_BOXES = (("flax.nnx", "Variable"), ("flax.core.meta", "AxisMetadata"))
_LOOKAHEAD = ("optax", "LookaheadParams")


class Leaf(NamedTuple):
    """One array of a pytree, with its path and its kind ("weight" or "buffer")."""

    path: TreePath
    value: Any
    kind: str = "weight"

    @property
    def address(self) -> TreePath:
        """The path without Linen's collection names, so ``params/a/kernel`` equals ``a/kernel``."""
        return (*(part for part in self.path[:-1] if part not in COLLECTIONS), *self.path[-1:])


class ParameterEntry(NamedTuple):
    """The name, layer, kind, shape and dtype of one array of parameters, without its values."""

    name: str
    layer: str
    kind: str
    shape: tuple[int, ...]
    dtype: Any


def is_numeric(value: Any) -> bool:
    """Return whether the value is an array of numbers or booleans, and not a PRNG key."""
    return isinstance(value, jax.Array | np.ndarray) and any(
        jnp.issubdtype(value.dtype, kind) for kind in (jnp.number, jnp.bool_)
    )


def key_name(key: Any) -> str:
    """Return one key of a pytree path as plain text, such as "kernel" or "0"."""
    return jax.tree_util.keystr((key,), simple=True)


def leaves_of(tree: Any) -> list[Leaf]:
    """Return the numeric arrays of a pytree, which may be an NNX module or contain some.

    ``optax.LookaheadParams`` stands for its fast weights, which the model runs on.
    """
    found = []
    for keys, node in jax.tree.leaves_with_path(tree, _is_whole):
        path = tuple(map(key_name, keys))
        if is_a(node, *_LOOKAHEAD):
            found += [leaf._replace(path=(*path, *leaf.path)) for leaf in leaves_of(node.fast)]
            continue
        parts = [((), node)]
        if is_a(node, "flax.nnx", "Module"):
            graph = sys.modules["flax.nnx"].iter_graph(node)
            parts = [pair for pair in graph if is_a(pair[1], "flax.nnx", "Variable")]
        for inner, part in parts:
            values = jax.tree.leaves(part)
            if len(values) == 1 and _has_numbers(values[0]):
                whole = (*path, *map(str, inner))
                if kind := _kind_of(part, whole):
                    found.append(Leaf(whole, values[0], kind))
    return found


def nnx_modules(model: Any) -> Iterator[tuple[TreePath, Any]]:
    """Yield the path and the module of an NNX model and of each module inside it."""
    for path, node in sys.modules["flax.nnx"].iter_graph(model):
        if is_a(node, "flax.nnx", "Module"):
            yield tuple(map(str, path)), node


def _has_numbers(value: Any) -> bool:
    return is_numeric(value) or isinstance(value, jax.ShapeDtypeStruct)


def _is_whole(node: Any) -> bool:
    """Return whether the node is one that `leaves_of` opens itself."""
    return any(is_a(node, *box) for box in (*_BOXES, _LOOKAHEAD, ("flax.nnx", "Module")))


def _kind_of(node: Any, path: TreePath) -> str | None:
    """Return "weight" or "buffer" for a leaf, or None for random state, which is not recorded."""
    if is_a(node, "flax.nnx", "RngState"):
        return None
    is_state = is_a(node, "flax.nnx", "Variable") and not is_a(node, "flax.nnx", "Param")
    return "buffer" if is_state or "batch_stats" in path[:-1] else "weight"


class ParameterLayout:
    """The names and shapes of the parameters that were given to ``watch``, without their values.

    A ``prefix`` in its methods is the path of the subtree that some other tree, such as an
    optimizer's gradients, corresponds to.
    """

    def __init__(self, leaves: list[Leaf]) -> None:
        self.entries = {leaf.address: _entry((), leaf) for leaf in leaves}
        self._parts: dict[TreePath, dict[TreePath, tuple[int, ...]]] = defaultdict(dict)
        for address, entry in self.entries.items():
            for depth in range(len(address) if entry.kind == "weight" else 0):
                self._parts[address[:depth]][address[depth:]] = entry.shape

    def entry(self, prefix: TreePath, leaf: Leaf) -> ParameterEntry:
        """Return the entry of a leaf under ``prefix``, or a new one if the layout lacks it."""
        return self.entries.get((*prefix, *leaf.address)) or _entry(prefix, leaf)

    def places_of(self, leaves: list[Leaf]) -> list[TreePath]:
        """Return the prefixes of the outermost subtrees that these leaves could correspond to.

        A subtree matches if its weights are a subset or a superset of the leaves, by path and
        shape.
        """
        shapes = {leaf.address: leaf.value.shape for leaf in leaves if leaf.kind == "weight"}
        found = [prefix for prefix, part in self._parts.items() if shapes and _agree(part, shapes)]
        depth = min(map(len, found), default=0)
        return [prefix for prefix in found if len(prefix) == depth]

    def could_hold(self, leaves: list[Leaf]) -> bool:
        """Tell whether these leaves could be watched weights, by their paths or their shapes."""
        shapes = {entry.shape for entry in self.entries.values()}
        return bool(self.places_of(leaves)) or all(leaf.value.shape in shapes for leaf in leaves)

    def entry_by_ending(self, prefix: TreePath, address: TreePath) -> ParameterEntry | None:
        """Return the weight whose path is a suffix of this one, or None.

        This finds the weight that a leaf of an optimizer's state, such as ``0/mu/a/kernel``,
        belongs to.
        """
        endings = ((*prefix, *address[start:]) for start in range(len(address)))
        return next((self.entries[end] for end in endings if end in self.entries), None)


def _entry(prefix: TreePath, leaf: Leaf) -> ParameterEntry:
    name, layer = "/".join((*prefix, *leaf.path)), "/".join((*prefix, *leaf.address[:-1]))
    return ParameterEntry(name or "params", layer, leaf.kind, leaf.value.shape, leaf.value.dtype)


def _agree(
    one: Mapping[TreePath, tuple[int, ...]], other: Mapping[TreePath, tuple[int, ...]]
) -> bool:
    """Return whether the smaller map of shapes is contained in the larger one."""
    fewer, more = sorted((one, other), key=len)
    # Only trailing axes are compared, since `vmap`, `pmap` and `scan` remove leading ones.
    return all(
        address in more
        and all(a == b for a, b in zip(shape[::-1], more[address][::-1], strict=False))
        for address, shape in fewer.items()
    )
