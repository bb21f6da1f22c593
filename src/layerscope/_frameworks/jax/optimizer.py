"""Wraps an optax optimizer's `update`, leaving its results and its state as they are."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from layerscope._errors import NonFiniteError
from layerscope._frameworks.jax import internals, optax_states
from layerscope._frameworks.jax.channel import JaxChannel, is_numeric
from layerscope._frameworks.jax.inventory import Inventory
from layerscope._frameworks.jax.trees import Leaf, Path, leaves_of


class OptimizerProbe:
    def __init__(
        self,
        optimizer: Any,
        number: int,
        is_last: bool,
        inventory: Inventory,
        channel: JaxChannel,
        on_traced: Callable[[], None],
    ) -> None:
        self.original = optimizer
        self.has_stepped = self.has_params = False
        # By name: whether this optimizer never changes the weight.
        self.frozen: dict[str, bool] = {}
        # Copies of the weights as the latest step left them, if the last snapshot needs them.
        self.latest: list[Leaf] = []
        self.prefix: Path = ()
        self._number, self._is_last, self._on_traced = number, is_last, on_traced
        self._inventory, self._channel = inventory, channel
        self._session = inventory.receiver.session
        self._surveyed: Any = None
        if hasattr(optimizer, "_replace"):
            self.wrapped = optimizer._replace(update=self.update)
        else:
            self.wrapped = copy.copy(optimizer)
            object.__setattr__(self.wrapped, "update", self.update)

    def update(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        result = self.original.update(updates, state, params, **extra)
        guard = self._session.boundary.guard
        guard("the frozen weights", self._survey)(updates, state, params, extra)
        guard("gradients and updates", self._observe)(updates, state, params, *result)
        if self._session.options.on_non_finite == "raise":
            result = guard("the check for NaNs", self._screen)(updates, state, *result) or result
        guard("a step", self._finish)(result[1])
        return result

    def _survey(self, gradients: Any, state: Any, params: Any, extra: dict[str, Any]) -> None:
        leaves, layout = leaves_of(gradients), self._inventory.layout
        if (paths := [leaf.path for leaf in leaves]) != self._surveyed:
            self._surveyed = paths
            # Optimizers of parts that are alike are taken to be listed in the parts' order.
            places = layout.places_of(leaves) or [()]
            self.prefix = places[self._number % len(places)]

            def changes(given: Any) -> list[Any]:
                updates = self.original.update(given, state, params, **extra)[0]
                found = {leaf.path: leaf.value for leaf in leaves_of(updates)}
                return [found.get(leaf.path, np.float32(1)) for leaf in leaves]

            names = [layout.entry(self.prefix, leaf).name for leaf in leaves]
            self.frozen = dict(
                zip(names, optax_states.always_zero(changes, gradients), strict=True)
            )
        self._on_traced()

    def _observe(self, gradients: Any, state: Any, params: Any, updates: Any, after: Any) -> None:
        self.has_params |= params is not None
        weights = [] if params is None else leaves_of(params)
        self._send("weight", weights)
        if self._session.may_want("optimizer_state"):
            self._send_state(leaves_of(state))
        ends = optax_states.ends_accumulation(after)
        gathered = optax_states.accumulated(self.original.update, gradients, state)
        if gathered is None:
            self._send("grad", leaves_of(gradients))

        def at_end_of_step() -> None:
            self._send("grad", leaves_of(gathered))
            self._send_updates(weights, leaves_of(updates))

        if isinstance(ends, jax.core.Tracer):
            jax.lax.cond(ends, at_end_of_step, lambda: None)
        elif ends is None or ends:
            at_end_of_step()

    def _send(self, kind: str, leaves: list[Leaf]) -> None:
        if kind == "weight" or self._session.may_want(kind):
            self._channel.send(*self._inventory.select(kind, self.prefix, leaves))

    def _send_state(self, leaves: list[Leaf]) -> None:
        inventory, ports, values = self._inventory, [], []
        for leaf in leaves:
            layer = inventory.layout.layer_by_ending(self.prefix, leaf.address)
            if inventory.chooses(layer):
                name = "/".join((*self.prefix, *leaf.path))
                ports.append(inventory.receiver.port("optimizer_state", name, layer))
                values.append(leaf.value)
        self._channel.send(ports, values)

    def _send_updates(self, weights: list[Leaf], updates: list[Leaf]) -> None:
        changes = {leaf.path: leaf.value for leaf in updates}
        held = [leaf for leaf in weights if leaf.path in changes]
        if not held:
            self._send("update", updates)
            return
        # As `optax.apply_updates` has it, so that XLA computes it once and rounding shows.
        moved = [
            leaf._replace(value=jnp.asarray(leaf.value + changes[leaf.path], leaf.value.dtype))
            for leaf in held
        ]
        select = partial(self._inventory.select, "update", self.prefix)
        if self._session.may_want("update"):
            self._channel.send_updates(*select(held), lambda: select(moved)[1])
        if self._session.options.snapshot_every and not self._channel.packs:
            paths = [leaf.path for leaf in moved]
            self._channel.signal(partial(self._keep, paths), *(leaf.value for leaf in moved))

    def _keep(self, paths: list[Path], *weights: NDArray[Any]) -> None:
        self.latest = list(map(Leaf, paths, weights))

    def _screen(self, gradients: Any, state: Any, updates: Any, after: Any) -> tuple[Any, Any]:
        """A compiled step cannot be stopped, so a spoilt one is made to change nothing."""
        labels, flags = [], []
        for kind, tree in (("gradient", gradients), ("update", updates)):
            for leaf in leaves_of(tree):
                name = self._inventory.layout.entry(self.prefix, leaf).name
                labels.append(f"{kind} of {name!r}")
                flags.append(~jnp.all(jnp.isfinite(leaf.value)))
        spoilt = jnp.stack(flags) & ~optax_states.is_skipped(after)
        self._channel.signal(partial(self._object, labels), spoilt)

        def unless_spoilt(new: Any, old: Any) -> Any:
            return jnp.where(jnp.any(spoilt), old, new) if is_numeric(new) else new

        return (
            jax.tree.map(lambda update: unless_spoilt(update, 0), updates),
            jax.tree.map(unless_spoilt, after, state),
        )

    def _object(self, labels: list[str], spoilt: NDArray[np.bool_]) -> None:
        if spoilt.any():
            self._session.open_step()
            raise NonFiniteError(
                f"At step {self._session.step}, the {labels[spoilt.argmax() % len(labels)]} holds "
                "a NaN or infinity. That update was withheld. For the cause, run: "
                f"layerscope diagnose {self._session.writer.path}"
            )

    def _finish(self, state: Any) -> None:
        ends = optax_states.ends_accumulation(state)
        facts = np.True_ if ends is None else ends, optax_states.is_skipped(state)
        self._channel.signal(self._on_stepped, *facts, *optax_states.learning_rates(state))
        if not internals.is_tracing():
            self._channel.catch_up()

    def _on_stepped(self, ends: NDArray[Any], skipped: NDArray[Any], *rates: NDArray[Any]) -> None:
        session, self.has_stepped = self._session, True
        session.open_step()
        if not ends.any():
            return
        if skipped.any():
            session.skip_step()
        for group, rate in enumerate(float(rate.flat[0]) for rate in rates):
            if self._number == group == 0:
                session.journal.scalar(session.step, "lr", rate)
            if len(rates) > 1 or self._number or not self._is_last:
                session.journal.scalar(session.step, f"lr/{self._number}/{group}", rate)
        if self._is_last:
            session.complete_step()
