"""Tells which framework made a model, without loading any."""

import sys
from typing import Any

# A Keras layer is also a module of its backend, so it is asked for first.
_BASES = (
    ("keras", "keras", "Layer"),
    ("torch", "torch.nn", "Module"),
    ("tensorflow", "tensorflow", "Module"),
    ("jax", "flax.nnx", "Module"),
)


def framework_of(model: Any) -> str | None:
    """A framework that is not loaded cannot have made the model."""
    for framework, module, name in _BASES:
        base = getattr(sys.modules.get(module), name, None)
        if isinstance(base, type) and isinstance(model, base):
            return framework
    if jax := sys.modules.get("jax"):
        arrays = jax.Array | jax.ShapeDtypeStruct | sys.modules["numpy"].ndarray
        if any(isinstance(leaf, arrays) for leaf in jax.tree.leaves(model)):
            return "jax"
    return None
