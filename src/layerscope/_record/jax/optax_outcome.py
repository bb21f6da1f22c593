"""Tells what one call of an optax optimizer did: gather gradients, end a step, or skip it.

That is read from how the wrappers' states changed, since a flag in a state goes stale while an
outer wrapper keeps the call from it.
"""

from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax

from layerscope._frameworks.jax.trees import leaves_of
from layerscope._record.jax.optax_states import counts_in, outermost, states_in

_WRAPPERS = (
    optax.MultiStepsState,
    optax.ApplyIfFiniteState,
    optax.ConditionallyMaskState,
    optax.contrib.SAMState,
)


class Outcome(NamedTuple):
    """What a call of ``update`` did. The flags may be tracers."""

    # Whether it ended a step, or None for an optimizer whose every call does.
    ends: Any = None
    # Whether it rejected its gradients. That ends the step, so that endless rejections are seen.
    skipped: Any = np.False_


def outcome_of(before: Any, after: Any, updates: Any, is_alone: bool, is_scaled: bool) -> Outcome:
    """Return the outcome of the call that returned these updates and changed the state so.

    Args:
        before: The state that it was given.
        after: The state that it returned.
        updates: The updates that it returned.
        is_alone: Whether no other optimizer trains in the steps that this one sits out.
        is_scaled: Whether a loss scaler has the loop throw away an update that is not finite.
    """
    values = [leaf.value for leaf in leaves_of(updates)]
    ends, skipped = _Reader(values, is_alone).of_parts(before, after)
    is_plain = isinstance(after, optax.MultiStepsState) and not is_scaled
    if ends is None or is_plain or states_in(after, optax.contrib.SAMState):
        return Outcome(ends, skipped)
    # What lies beside or around an accumulator may move the weights in every call.
    moves = _any([value != 0 if is_scaled else abs(value) > 0 for value in values])
    return Outcome(ends | moves, skipped)


class _Reader:
    """Works out an `Outcome` from the outermost wrapper inwards."""

    def __init__(self, updates: list[Any], is_alone: bool) -> None:
        self._updates, self._is_alone = updates, is_alone

    def of_parts(self, before: Any, after: Any) -> Outcome:
        pairs = zip(outermost(before, *_WRAPPERS), outermost(after, *_WRAPPERS), strict=True)
        parts = [self._of_wrapper(*pair) for pair in pairs]
        ends = [part.ends for part in parts if part.ends is not None]
        return Outcome(_any(ends) if ends else None, _any([part.skipped for part in parts]))

    def _of_wrapper(self, old: Any, new: Any) -> Outcome:
        if isinstance(new, optax.contrib.SAMState):
            # Its other calls only climb to the point at which the gradient is taken.
            return _gated(new.steps_since_sync == 0, self.of_parts(old.opt_state, new.opt_state))
        if isinstance(new, optax.MultiStepsState):
            emits = new.gradient_step != old.gradient_step
            inner = _gated(emits, self.of_parts(old.inner_opt_state, new.inner_opt_state))
            return _rejecting(~emits & (new.mini_step == old.mini_step), inner)
        inner = self.of_parts(old.inner_state, new.inner_state)
        counts = zip(counts_in(old.inner_state), counts_in(new.inner_state), strict=True)
        is_idle = ~_any([a != b for a, b in counts])
        if isinstance(new, optax.ApplyIfFiniteState):
            # After `max_consecutive_errors` it gives up, and applies what it is given.
            is_spoiled = _any([~jnp.isfinite(update) for update in self._updates])
            is_bad = new.total_notfinite != old.total_notfinite
            return _rejecting(is_bad & is_idle & ~is_spoiled, inner)
        if not self._is_alone:
            return inner
        return _rejecting(is_idle & ~_any([update != 0 for update in self._updates]), inner)


def _gated(passes: Any, inner: Outcome) -> Outcome:
    """Return the outcome of a wrapper that keeps its inner optimizer's work only in some calls."""
    return Outcome(passes if inner.ends is None else passes & inner.ends, passes & inner.skipped)


def _rejecting(rejects: Any, inner: Outcome) -> Outcome:
    return Outcome(None if inner.ends is None else rejects | inner.ends, rejects | inner.skipped)


def _any(flags: list[Any]) -> Any:
    return reduce(jnp.logical_or, map(jnp.any, flags)) if flags else np.False_
