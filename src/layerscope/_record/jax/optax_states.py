"""Reads facts from an optax optimizer: learning rates, accumulated gradients, frozen weights."""

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import Literal

from layerscope._frameworks.jax.trees import Leaf, is_numeric, leaves_of
from layerscope._record.jax import features
from layerscope._record.jax.optax_closures import enclosed_by, parts_of

# Primitives whose result is zero if any operand is.
_KEEPS_ZEROS = {"broadcast_in_dim", "convert_element_type", "reshape", "neg", "pvary", "mul"}
# The wrappers that mix a weight with a copy of it. For each class of state: the name of the inner
# optimizer in the wrapper's closure, and that of its state.
_AVERAGING = {
    optax.LookaheadState: ("fast_optimizer", "fast_state"),
    optax.contrib.ScheduleFreeState: ("base_optimizer", "base_optimizer_state"),
    optax.contrib.SAMState: ("optimizer", "opt_state"),
}


def outermost(state: Any, *kinds: type) -> list[Any]:
    """Return the states of these classes inside an optimizer's state, but none inside those."""
    nodes = jax.tree.leaves(state, lambda node: isinstance(node, kinds))
    return [node for node in nodes if isinstance(node, kinds)]


def states_in(state: Any, *kinds: type) -> list[Any]:
    """Return the states of these classes inside an optimizer's state, the outermost first."""
    found = outermost(state, *kinds)
    return found + [inner for node in found for inner in states_in(_members(node), *kinds)]


def _members(node: Any) -> list[Any]:
    return jax.tree.leaves(node, lambda part: part is not node)


def counts_in(state: Any) -> list[Any]:
    """Return the counters in an optimizer's state."""
    leaves = filter(is_numeric, jax.tree.leaves(state))
    return [leaf for leaf in leaves if not leaf.shape and leaf.dtype == np.int32]


def learning_rates(state: Any) -> list[Any]:
    """Return the learning rates that ``optax.inject_hyperparams`` keeps in the state."""
    injected = states_in(state, optax.InjectHyperparamsState, optax.InjectStatefulHyperparamsState)
    return [s.hyperparams["learning_rate"] for s in injected if "learning_rate" in s.hyperparams]


def has_adam(state: Any) -> bool:
    """Return whether a state holds the moments of an optimizer like Adam."""
    return bool(states_in(state, optax.ScaleByAdamState))


def accumulates(state: Any) -> bool:
    """Return whether a state holds that of a ``MultiSteps``."""
    return bool(outermost(state, optax.MultiStepsState))


def accumulator_of(optimizer: Any) -> Any:
    """Return an optimizer's outermost ``optax.MultiSteps``, or None."""
    return next((part for part in parts_of(optimizer) if isinstance(part, optax.MultiSteps)), None)


def accumulated(accumulator: Any, gradients: Any, before: Any, after: Any) -> Any:
    """Return the gradients that ``MultiSteps`` has accumulated, or the latest if it rejects them.

    Returns None unless it is given these very gradients. Its new state cannot tell, since the last
    update of a round resets it (see ``optax/transforms/_accumulation.py``).
    """
    while isinstance(before, optax.ApplyIfFiniteState):
        before, after = before.inner_state, after.inner_state
    is_outermost = accumulator and isinstance(before, optax.MultiStepsState)
    if not (is_outermost and features.ACCUMULATION.works):
        return None
    emits = after.gradient_step != before.gradient_step

    def gather(new: Any, old: Any) -> Any:
        return jnp.where(emits, accumulator._acc_update(new, old, n_acc=before.mini_step), new)

    return jax.tree.map(gather, gradients, before.acc_grads)


def unperturbed(state: Any) -> list[Leaf]:
    """Return the weights as they were before the calls in which SAM has moved them uphill."""
    found = states_in(state, optax.contrib.SAMState)
    return [leaf for each in found for leaf in leaves_of(each.cache)]


def slow_weights(params: Any) -> list[Leaf]:
    """Return the weights that Lookahead keeps beside the model's, which are part of its state."""
    return leaves_of({"slow": params.slow}) if isinstance(params, optax.LookaheadParams) else []


def without_averaging(update: Any, state: Any, params: Any) -> tuple[Any, Any, Any]:
    """Return the ``update``, state and weights of the optimizer inside Lookahead and its like.

    A weight that it never changes stays put, which the wrapper's arithmetic would hide.
    """
    names = _AVERAGING.get(type(state))
    if not (names and isinstance(update, FunctionType) and names[0] in enclosed_by(update)):
        return update, state, params
    own = params.fast if isinstance(params, optax.LookaheadParams) else params
    return without_averaging(enclosed_by(update)[names[0]].update, getattr(state, names[1]), own)


def always_zero(compute: Callable[[Any], Sequence[Any]], gradients: Any) -> list[bool]:
    """Return, for each result of ``compute``, whether it is zero for all gradients.

    This finds frozen weights, such as those under ``optax.set_to_zero``, from the jaxpr alone.
    """
    program = jax.make_jaxpr(compute)(gradients)
    return _zeros(program, [False] * len(program.in_avals))


def _zeros(program: Any, given: Sequence[bool]) -> list[bool]:
    """Return which outputs of a jaxpr are certainly zero, given which of its inputs are."""
    jaxpr = program.jaxpr
    known = dict(zip(jaxpr.invars, given, strict=True))

    def is_zero(atom: Any) -> bool:
        return not np.any(atom.val) if isinstance(atom, Literal) else known.get(atom, False)

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, list(map(is_zero, equation.invars))
        if name == "cond":
            branches = [_zeros(branch, operands[1:]) for branch in equation.params["branches"]]
            results = list(map(all, zip(*branches, strict=True)))
        elif name == "jit":
            results = _zeros(equation.params["jaxpr"], operands)
        elif name == "select_n":
            results = [all(operands[1:])]
        else:
            results = [name in _KEEPS_ZEROS and any(operands)]
        known.update(zip(equation.outvars, results, strict=False))
    return list(map(is_zero, jaxpr.outvars))
