"""Sends Adam's RMS and the gradient's norm before clipping from inside an optax optimizer."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from types import FunctionType
from typing import Any

import jax.numpy as jnp

from layerscope._frameworks.jax.trees import Leaf, TreePath, leaves_of
from layerscope._frameworks.patches import Function
from layerscope._record.jax.channel import JaxChannel
from layerscope._record.jax.optax_closures import WrappingCopier, enclosed_by
from layerscope._record.jax.registry import LayerRegistry
from layerscope._record.traced_signals.gradients import adam_ratios, sums_of_squares


class OptaxSignals:
    """Sends the signals of one optimizer from inside its ``update``.

    ``hold`` is called on the host with each action that records one, since only the end of the
    update tells whether it was applied or just accumulated.
    """

    def __init__(
        self,
        registry: LayerRegistry,
        channel: JaxChannel,
        number: int,
        hold: Callable[[Function, Any], None],
    ) -> None:
        self._registry, self._channel, self._number, self._hold = registry, channel, number, hold
        self._prefix: TreePath = ()
        self._has_seen_adam = False
        # While `optax.flatten` runs, the gradients that it has joined.
        self._joined: list[Leaf] = []
        self._guard = partial(registry.receiver.boundary.guard, "the optimizer's signals")

    def wrapped_update(self, update: Function, prefix: TreePath) -> Function:
        """Return a function that does what ``update`` does, and also sends its signals."""
        self._prefix = prefix
        wrappers = self._around_adam, self._around_clip, self._around_flatten
        wrapped: Function = WrappingCopier(*wrappers).copy_of(update)
        return wrapped

    def expect_adam(self) -> None:
        """List Adam as unobserved, unless a wrapper has seen it run."""
        if not self._has_seen_adam:
            session = self._registry.receiver.session
            reason = "the optimizer is none of optax's Adams, or is inside a function of your own"
            session.journal.unobserved(
                session.step, f"adam_rms of optimizer {self._number}", reason
            )

    def _around_adam(self, update: FunctionType, gradients: Any, *args: Any, **kw: Any) -> Any:
        result = update(gradients, *args, **kw)
        self._guard(self._send_adam)(enclosed_by(update), gradients, result[1])
        return result

    def _around_clip(self, update: FunctionType, gradients: Any, *args: Any, **kw: Any) -> Any:
        self._guard(self._send_norm)(gradients)
        return update(gradients, *args, **kw)

    def _around_flatten(self, update: FunctionType, gradients: Any, *args: Any, **kw: Any) -> Any:
        outer = self._joined
        self._joined = outer or self._guard(leaves_of)(gradients) or []
        try:
            return update(gradients, *args, **kw)
        finally:
            self._joined = outer

    def _leaves_of(self, tree: Any) -> list[Leaf]:
        """Return a tree's arrays by weight, also where `optax.flatten` has made one of them."""
        if not self._joined:
            return leaves_of(tree)
        [vector], sizes = leaves_of(tree), [leaf.value.size for leaf in self._joined]
        parts = zip(self._joined, jnp.split(vector.value, [*accumulate(sizes)][:-1]), strict=True)
        return [leaf._replace(value=part.reshape(leaf.value.shape)) for leaf, part in parts]

    def _send_adam(self, settings: dict[str, Any], gradients: Any, state: Any) -> None:
        registry, self._has_seen_adam = self._registry, True
        moments = {leaf.path: leaf.value for leaf in self._leaves_of(state.nu)}
        leaves = [
            leaf
            for leaf in self._leaves_of(gradients)
            if leaf.value.size and registry.chooses_leaf(self._prefix, leaf)
        ]
        if leaves:
            entry_of = partial(registry.layout.entry, self._prefix)
            weights = [(entry_of(leaf).layer, leaf.value.size) for leaf in leaves]
            take = partial(self._hold, partial(registry.receiver.take_adam, weights))
            given = [_real(leaf.value) for leaf in leaves], [_real(moments[x.path]) for x in leaves]
            numbers = settings["b2"], state.count, settings["eps"]
            self._channel.summarise(take, partial(adam_ratios, jnp), *given, *numbers)

    def _send_norm(self, gradients: Any) -> None:
        registry, leaves = self._registry, self._leaves_of(gradients)
        entries = [registry.layout.entry(self._prefix, leaf) for leaf in leaves]
        if any(map(registry.is_shard, entries, leaves)):
            session = registry.receiver.session
            reason = "inside a shard_map, each device has only a part of the gradient"
            session.journal.unobserved(session.step, "the gradient's norm before clipping", reason)
        elif leaves:
            take = partial(self._hold, partial(registry.receiver.take_clipping, entries[0].name))
            values = [_real(leaf.value) for leaf in leaves]
            self._channel.summarise(take, partial(sums_of_squares, jnp), values, is_light=True)


def _real(value: Any) -> Any:
    return jnp.abs(value) if jnp.iscomplexobj(value) else value
