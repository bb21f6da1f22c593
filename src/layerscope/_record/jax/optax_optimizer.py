"""Wraps an optax optimizer's ``update``, to record weights, gradients and updates and count steps.

The user trains with a copy of their optimizer whose ``update`` is a `RecordingUpdate`. That calls
`OptimizerProbe`, which runs the real update and adds the recording to the traced program.
`OptimizerProgress` is what that program calls on the host. The optimizer's results and state are
unchanged, except that ``on_non_finite="raise"`` withholds a bad update.
"""

import copy
import operator
import sys
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from layerscope._errors import NonFiniteError
from layerscope._frameworks.identify import is_a
from layerscope._frameworks.jax.trees import Leaf, TreePath, is_numeric, leaves_of
from layerscope._frameworks.patches import Function
from layerscope._record.jax import exporting, internals, optax_states
from layerscope._record.jax.channel import CancellableMessage, JaxChannel
from layerscope._record.jax.optax_outcome import Outcome, outcome_of
from layerscope._record.jax.optax_signals import OptaxSignals
from layerscope._record.jax.receiver import JaxReceiver
from layerscope._record.jax.registry import LayerRegistry
from layerscope._record.jax.wiring import StateChanges, applied_rate, state_digest
from layerscope._record.series import TensorSeries
from layerscope._record.session import Session


class _PendingUpdate(NamedTuple):
    """What the latest call of ``update`` returned, until ``optax.apply_updates`` is given it."""

    # The first array of the updates, by which they are recognised.
    first: weakref.ref[Any]
    # Records the updates as they were returned, unless the weights turn up and cancel it.
    fallback: CancellableMessage
    # As in `Outcome`.
    ends: Any = None
    # For an eager call, the series and values that the fallback records.
    unapplied: tuple[list[TensorSeries], list[Any]] | None = None


class OptimizerProgress:
    """The host's side of one optimizer, which the running program calls to count steps.

    Compiled programs keep this object alive, so it must not refer to the model.
    """

    def __init__(self, receiver: JaxReceiver, number: int, is_last: bool) -> None:
        self.has_stepped = False
        # Copies of the weights as the latest step left them, if the last snapshot needs them.
        self.latest: list[Leaf] = []
        # Only with the loop record.
        self.states: StateChanges | None = None
        self._receiver, self._number, self.is_last = receiver, number, is_last
        self._held: list[Callable[[], None]] = []

    def hold(self, action: Function, summary: NDArray[Any]) -> None:
        """Keep a signal's summary until `on_stepped` tells whether its update was applied."""
        self._held.append(partial(action, summary))

    def keep(self, paths: list[TreePath], *weights: NDArray[Any]) -> None:
        """Keep the weights after the latest step, for the snapshot at the end of the run."""
        if not self._receiver.is_undone:
            self.latest = list(map(Leaf, paths, weights))

    def raise_if_non_finite(self, labels: list[str], is_bad: NDArray[np.bool_]) -> None:
        """Raise `NonFiniteError` if any flag is set, naming the first tensor that has one."""
        if is_bad.any() and not self._receiver.is_undone:
            session = self._receiver.session
            session.steps.open()
            raise NonFiniteError(
                f"At step {session.step}, the {labels[is_bad.argmax() % len(labels)]} holds "
                "a NaN or infinity. That update was withheld. For the cause, run: "
                f"layerscope diagnose {session.writer.path}"
            )

    def on_stepped(
        self,
        ends: NDArray[Any],
        skipped: NDArray[Any],
        before: NDArray[Any],
        after: NDArray[Any],
        *rates: NDArray[Any],
    ) -> None:
        """Record the learning rates after one ``update``, and complete the step if it is due.

        ``ends`` is false while gradients are only accumulated. Only the last optimizer completes a
        step.
        """
        session, self.has_stepped = self._receiver.session, True
        session.steps.open()
        self._receiver.passes.claim()
        is_undone = self._receiver.is_undone
        if self.states and not is_undone:
            self.states.add(before, after)
        held, self._held = self._held, []
        if not ends.any():
            return
        for action in () if is_undone else held:
            action()
        if skipped.any():
            session.steps.skip_update()
        for group, rate in enumerate(float(rate.flat[0]) for rate in rates):
            if self._number == group == 0:
                session.journal.scalar(session.step, "lr", rate)
            if len(rates) > 1 or self._number or not self.is_last:
                session.journal.scalar(session.step, f"lr/{self._number}/{group}", rate)
        if self.is_last:
            session.steps.complete()


class OptimizerProbe:
    """Runs one optimizer's ``update``, and sends the tensors that go into it and come out of it.

    ``number`` is its position among the optimizers given to ``watch``. ``on_traced`` is called in
    each update, and ``known_weights`` returns the model's weights if they can be reached.
    """

    def __init__(
        self,
        optimizer: Any,
        number: int,
        is_last: bool,
        registry: LayerRegistry,
        channel: JaxChannel,
        on_traced: Callable[[], None],
        known_weights: Callable[[], list[Leaf]],
    ) -> None:
        self.original = optimizer
        self.progress = OptimizerProgress(registry.receiver, number, is_last)
        self.has_params = False
        # By name: whether this optimizer never changes the weight.
        self.frozen: dict[str, bool] = {}
        self.prefix: TreePath = ()
        self._number, self._on_traced = number, on_traced
        self._stops_at_nan = registry.receiver.session.options.on_non_finite == "raise"
        self._registry, self._channel = registry, channel
        self._known_weights = known_weights
        self._accumulator = optax_states.accumulator_of(optimizer)
        self._known_paths: Any = None
        self._pending: _PendingUpdate | None = None
        self._signals = OptaxSignals(registry, channel, number, self.progress.hold)
        self._applied_rate = registry.receiver.boundary.guard("the learning rate", applied_rate)

    @property
    def _session(self) -> Session:
        return self._registry.receiver.session

    def update(self, updates: Any, state: Any, params: Any, extra: dict[str, Any]) -> Any:
        """Run the real update and record it, and return the updates and the new state."""
        guard = self._registry.receiver.boundary.guard
        update = guard("the optimizer's signals", self._prepare)(updates) or self.original.update
        result = update(updates, state, params, **extra)
        guard("the frozen weights", self._find_frozen_weights)(updates, state, params, extra)
        is_alone, is_scaled = (
            self._number == 0 and self.progress.is_last,
            self._registry.has_loss_scaler,
        )
        read = guard("skipped steps", outcome_of)
        outcome = read(state, result[1], result[0], is_alone, is_scaled) or Outcome()
        guard("gradients and updates", self._observe)(updates, state, params, *result, outcome.ends)
        if self._stops_at_nan:
            withhold = guard("the check for NaNs", self._withhold_if_non_finite)
            result = withhold(updates, state, *result, outcome.skipped) or result
        guard("updates", self._await_application)(params is not None, result[0], outcome.ends)
        guard("a step", self._finish)(state, *result, outcome)
        return result

    def note_applied(self, params: Any, updates: list[Leaf]) -> bool:
        """Handle ``optax.apply_updates``, and return whether the updates are this optimizer's.

        If ``update`` was not given the weights, this is where their change is measured.
        """
        pending = self._pending
        if pending is None or pending.first() is not updates[0].value:
            return False
        self._pending = None
        if pending.fallback.cancel():
            send = partial(self._send_updates, leaves_of(params), updates, updates)
            _at_end_of_step(pending.ends, send)
        return True

    def end_step(self) -> None:
        """Record the result of an eager update that never reached ``optax.apply_updates``."""
        pending, receiver = self._pending, self._registry.receiver
        if pending and pending.unapplied and pending.fallback.happens():
            self._pending = None
            for target, value in zip(*pending.unapplied, strict=True):
                if receiver.wants(target):
                    receiver.take(target, np.asarray(value))

    def _await_application(self, has_params: bool, updates: Any, ends: Any) -> None:
        """Remember the updates, so that `note_applied` can recognise them.

        Without ``params``, the weights are first seen in ``apply_updates``. In case that is never
        called, this also sends the updates as they are, in a message that can still be cancelled.
        """
        if not (leaves := leaves_of(updates)):
            return
        first, fallback = weakref.ref(leaves[0].value), CancellableMessage()
        if has_params:
            fallback.cancel()
            self._pending = _PendingUpdate(first, fallback)
            return
        unapplied = None
        if self._session.may_want("update"):
            targets, values = self._without_weights(leaves, fallback)
            if internals.is_tracing():
                _at_end_of_step(ends, partial(self._channel.send_if, fallback, targets, values))
            elif ends is None or ends:
                unapplied = targets, values
        self._pending = _PendingUpdate(first, fallback, ends, unapplied)

    def _without_weights(
        self, updates: list[Leaf], fallback: CancellableMessage
    ) -> tuple[list[TensorSeries], list[Any]]:
        """Return the series and values of the updates that equal their weights' real change.

        In half precision, rounding may lose most of an update, so such a weight has to be known.
        """
        entry_of = partial(self._registry.layout.entry, self.prefix)
        narrow = {leaf.path for leaf in updates if entry_of(leaf).dtype.itemsize < 4}
        known = self._known_weights() if narrow and not internals.is_tracing() else []
        weights = {leaf.address: leaf.value for leaf in known}
        usable = [leaf for leaf in updates if leaf.path not in narrow]
        for leaf in updates:
            weight = weights.get((*self.prefix, *leaf.address))
            if leaf.path in narrow and weight is not None:
                usable.append(leaf._replace(value=_moved(weight, leaf.value) - weight))
        if len(usable) < len(updates):
            what = "the updates of weights in half precision"
            reason = "their rounding needs the weights, as in update(grads, state, params)"
            journal = self._registry.receiver.journal
            fallback.then = partial(journal.unobserved, self._session.step, what, reason)
        return self._registry.select("update", self.prefix, usable)

    def _prepare(self, gradients: Any) -> Function | None:
        """Find the subtree that this optimizer trains. Return an ``update`` that sends signals."""
        leaves = leaves_of(gradients)
        if [leaf.path for leaf in leaves] != self._known_paths:
            # If several subtrees match, their optimizers are assumed to be listed in that order.
            places = self._registry.layout.places_of(leaves) or [()]
            self.prefix = places[self._number % len(places)]
        if jax.sharding.get_abstract_mesh().manual_axes:
            self._registry.note_shards(self.prefix, leaves)
        if not self._session.wants_signals:
            return None
        return self._signals.wrapped_update(self.original.update, self.prefix)

    def _find_frozen_weights(
        self, gradients: Any, state: Any, params: Any, extra: dict[str, Any]
    ) -> None:
        """Find the weights that this optimizer never changes."""
        leaves, layout = leaves_of(gradients), self._registry.layout
        if (paths := [leaf.path for leaf in leaves]) != self._known_paths:
            self._known_paths = paths

            def changes(given: Any) -> list[Any]:
                update, *rest = optax_states.without_averaging(self.original.update, state, params)
                # SAM would call the user's function once more, which may draw random numbers.
                stand_in = {"grad_fn": lambda *_: given} if "grad_fn" in extra else {}
                # SAM passes no further arguments to its inner optimizer.
                is_inside_sam = stand_in and update is not self.original.update
                updates = update(given, *rest, **{} if is_inside_sam else extra | stand_in)[0]
                found = {leaf.path: leaf.value for leaf in leaves_of(updates)}
                return [found.get(leaf.path, np.float32(1)) for leaf in leaves]

            names = [layout.entry(self.prefix, leaf).name for leaf in leaves]
            self.frozen = dict(
                zip(names, optax_states.always_zero(changes, gradients), strict=True)
            )
        self._on_traced()

    def _observe(
        self, gradients: Any, state: Any, params: Any, updates: Any, after: Any, ends: Any
    ) -> None:
        """Send the weights, optimizer state, gradients and updates of one call."""
        self.has_params |= params is not None
        if self._session.wants_signals and optax_states.has_adam(state):
            self._signals.expect_adam()
        weights = [] if params is None else leaves_of(params)
        targets, values = self._registry.select("weight", self.prefix, weights)
        self._channel.send(list(map(self._registry.receiver.overruling, targets)), values)
        if not (targets or self._session.may_want("grad")):
            self._channel.signal(self._registry.receiver.open_step)
        if self._registry.has_loss_scaler:
            # They may be the sum of several passes, of which only an earlier one overflowed.
            are_finite = [jnp.isfinite(leaf.value).all() for leaf in leaves_of(gradients)]
            self._channel.signal(self._registry.receiver.note_verdict, jnp.stack(are_finite))
        if self._session.may_want("optimizer_state"):
            self._send_state(leaves_of(state) + optax_states.slow_weights(params))
        gathered = optax_states.accumulated(self._accumulator, gradients, state, after)
        if gathered is None and optax_states.accumulates(state):
            what = f"the accumulated gradient of optimizer {self._number}"
            reason = "MultiSteps is inside another transformation, so grad is each batch's"
            self._session.journal.unobserved(self._session.step, what, reason)
            self._send_gradients(gradients)
        elif gathered is None:
            gathered = gradients

        def at_end_of_step() -> None:
            self._send_gradients(gathered)
            if params is not None:
                guides = leaves_of(gradients if gathered is None else gathered)
                start = optax_states.unperturbed(after)
                self._send_updates(weights, leaves_of(updates), guides, start)

        _at_end_of_step(ends, at_end_of_step)

    def _send_gradients(self, gradients: Any) -> None:
        if self._session.may_want("grad"):
            self._channel.send(*self._registry.select("grad", self.prefix, leaves_of(gradients)))

    def _send_state(self, leaves: list[Leaf]) -> None:
        """Send the arrays of the optimizer's state, each under the layer of its weight."""
        registry, targets, values = self._registry, [], []
        for leaf in leaves:
            weight = registry.layout.entry_by_ending(self.prefix, leaf.address)
            layer = weight.layer if weight else ""
            if registry.chooses(layer) and not (weight and registry.is_shard(weight, leaf)):
                name = "/".join((*self.prefix, *leaf.path))
                targets.append(registry.receiver.tensor_series("optimizer_state", name, layer))
                values.append(leaf.value)
        self._channel.send(targets, values)

    def _send_updates(
        self,
        weights: list[Leaf],
        updates: list[Leaf],
        guides: list[Leaf],
        start: Sequence[Leaf] = (),
    ) -> None:
        """Send how much each weight changes when its update is added.

        ``guides``, usually the gradients, show which elements of a large weight are worth sampling.
        ``start`` has the weights that earlier calls of this step have moved, as they were before.
        """
        changes = {leaf.path: leaf.value for leaf in updates}
        held = [leaf for leaf in weights if leaf.path in changes]
        moved = [leaf._replace(value=_moved(leaf.value, changes[leaf.path])) for leaf in held]
        select = partial(self._registry.select, "update", self.prefix)
        if self._session.may_want("update"):
            guide_of = {leaf.path: leaf.value for leaf in guides}.get
            earlier = {leaf.path: leaf for leaf in start}
            chosen = [
                earlier.get(leaf.path, leaf)
                for leaf in held
                if self._registry.chooses_leaf(self.prefix, leaf)
            ]
            given = *select(chosen), [guide_of(leaf.path) for leaf in chosen]
            self._channel.send_updates(*given, lambda: select(moved)[1])
        if self._session.options.snapshot_every and not self._channel.packs:
            paths = [leaf.path for leaf in moved]
            self._channel.signal(
                partial(self.progress.keep, paths), *(leaf.value for leaf in moved)
            )

    def _withhold_if_non_finite(
        self, gradients: Any, state: Any, updates: Any, after: Any, skipped: Any
    ) -> tuple[Any, Any]:
        """Return zero updates and the old state if any gradient or update is not finite.

        A compiled step cannot be stopped midway, so it is made to change nothing, and the host
        raises.
        """
        labels, flags = [], []
        for kind, tree in (("gradient", gradients), ("update", updates)):
            for leaf in leaves_of(tree):
                name = self._registry.layout.entry(self.prefix, leaf).name
                labels.append(f"{kind} of {name!r}")
                flags.append(~jnp.all(jnp.isfinite(leaf.value)))
        is_bad = jnp.stack(flags) & ~skipped
        self._channel.signal(partial(self.progress.raise_if_non_finite, labels), is_bad)

        def unless_bad(new: Any, old: Any) -> Any:
            return jnp.where(jnp.any(is_bad), old, new) if is_numeric(new) else new

        return (
            jax.tree.map(lambda update: unless_bad(update, 0), updates),
            jax.tree.map(unless_bad, after, state),
        )

    def _finish(self, before: Any, updates: Any, state: Any, outcome: Outcome) -> None:
        """Signal the end of the update to `OptimizerProgress.on_stepped`."""
        facts = np.True_ if outcome.ends is None else outcome.ends, outcome.skipped
        rates = optax_states.learning_rates(state)
        digests = [np.False_, np.False_]
        if self.progress.states:
            rates = rates or self._applied_rate(updates) or []
            digests = [state_digest(before), state_digest(state)]
        self._channel.signal(self.progress.on_stepped, *facts, *digests, *rates)
        if self.progress.is_last:
            self._channel.completes_step(facts[0])
            self._channel.ends_step()
        if not internals.is_tracing():
            self._channel.catch_up()


def _at_end_of_step(ends: Any, action: Callable[[], None]) -> None:
    """Run ``action`` only if this update ends a step, as `Outcome.ends` tells."""
    if isinstance(ends, jax.core.Tracer):
        jax.lax.cond(ends, action, lambda: None)
    elif ends is None or ends:
        action()


def _moved(weight: Any, update: Any) -> Any:
    """Return the weight after an update, with the same expression as ``optax.apply_updates``.

    XLA then computes it only once, and the recorded change includes the rounding.
    """
    return jnp.asarray(weight + update, weight.dtype)


class RecordingUpdate:
    """The function that replaces an optax optimizer's ``update``, and calls the probe.

    Pickling or deep-copying it gives the original ``update``, so a saved optimizer does not depend
    on layerscope. Unless ``keeps_alive`` is true, it holds the probe only weakly.
    """

    def __init__(self, probe: OptimizerProbe, keeps_alive: bool) -> None:
        self.original = probe.original
        self._probe: Callable[[], OptimizerProbe | None] = (
            (lambda: probe) if keeps_alive else weakref.ref(probe)
        )

    def __call__(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        if (probe := self._probe()) is None or exporting.is_exporting():
            return self.original.update(updates, state, params, **extra)
        return probe.update(updates, state, params, extra)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.original.update], 0)

    def release(self) -> None:
        """Stop recording. From now on, a call goes straight to the original."""
        self._probe = lambda: None

    def optimizer(self) -> Any:
        """Return a copy of the user's optimizer with this object as its ``update``."""
        if hasattr(self.original, "_replace"):
            return self.original._replace(update=self)
        wrapped = copy.copy(self.original)
        object.__setattr__(wrapped, "update", self)
        return wrapped


def unwrap(holder: Any) -> None:
    """Put the original transformation back into an ``nnx.Optimizer``."""
    if isinstance(update := holder.tx.update, RecordingUpdate):
        # Flax refuses a plain assignment while another function is being traced (see
        # `_check_valid_context` in flax/nnx/pytreelib.py).
        vars(holder)["tx"] = update.original


def around_clone(clone: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Wrap ``nnx.clone``, so that a cloned optimizer does not share the recording ``update``."""
    cloned = clone(*args, **kwargs)
    for _, node in sys.modules["flax.nnx"].iter_graph(cloned):
        if is_a(node, "flax.nnx", "Optimizer"):
            unwrap(node)
    return cloned
