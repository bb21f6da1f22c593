"""The channel that carries tensors and signals from a TensorFlow step to the recorder.

On the CPU, the host reads each whole tensor in place. Under XLA and on accelerators, the graph
"packs" the tensor into a small summary and appends that to a buffer, which the host reads before
the graph's next call.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby, starmap
from math import prod
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from layerscope._frameworks.tensorflow import internals
from layerscope._record import device_rows
from layerscope._record.receiver import Receiver
from layerscope._record.series import TensorSeries
from layerscope._record.session import Session
from layerscope._record.tensorflow import summaries
from layerscope._record.tensorflow.messages import HostMessenger, StepSchedule
from layerscope._stats.layout import UPDATE_SAMPLE
from layerscope._stats.packing import Packed, watched_units

# Stops AutoGraph, which rewrites every function that the user's tf.function calls.
unconverted: Callable[[Any], Any] = tf.autograph.experimental.do_not_convert
# Keras's losses and layers look for these on a tensor, so an intercepted one has to keep them.
_KERAS_ATTRIBUTES = ("_keras_logits", "_keras_mask")
# The buffer has room for each summary at least this often, as a layer may run several times a step.
_ROOM_FOR_REPEATS = 4

Pairs = list[tuple[TensorSeries, Any]]


def is_first_replica() -> bool:
    """Return whether the caller is the first ``tf.distribute`` replica of this process.

    Only that replica is recorded. Without a strategy, this is always true.
    """
    replica = tf.distribute.get_replica_context() if tf.distribute.has_strategy() else None
    if replica is None:
        return True
    number = tf.get_static_value(replica.replica_id_in_sync_group)
    return not number or number % len(replica.strategy.extended.worker_devices) == 0


class TensorFlowChannel:
    """The `Channel` for TensorFlow. Its methods run eagerly, or add operations to a traced graph.

    ``count_lost_steps(count)`` is called when the buffer has overflowed and whole steps were lost.
    """

    def __init__(self, receiver: Receiver, count_lost_steps: Callable[[int], None]) -> None:
        self._receiver = receiver
        self._guard = guard = receiver.boundary.guard
        accelerated = any(d.device_type != "CPU" for d in tf.config.list_logical_devices())
        self._always_packs = accelerated or device_rows.is_device_path_forced()
        if accelerated:
            receiver.session.notice_accelerator()
        self._messenger = HostMessenger(receiver, count_lost_steps)
        self._buffer, self._post = self._messenger.buffer, self._messenger.post
        self._schedule = StepSchedule(receiver, guard("the latest steps", self._prepare_call))
        self._try_send = guard("tensors", self._send)
        self._take = guard("tensors", receiver.take)

    @property
    def _session(self) -> Session:
        return self._receiver.session

    def expect_steps(self, steps: int) -> None:
        """Declare, before tracing, how many steps one call of the graph may run."""
        self._schedule.steps_per_call = steps

    @unconverted
    def opens_step(self) -> None:
        """Advance the graph's own step counter at the point where the host opens a step."""
        if self._is_live() and not tf.executing_eagerly():
            self._schedule.open_step()

    @unconverted
    def completes_step(self) -> None:
        """Mark in the graph's own step counter that the step is due to end."""
        if self._is_live() and not tf.executing_eagerly():
            self._schedule.complete_step()
            if self._packs():
                self._buffer.note_step()

    @unconverted
    def ends_step(self, always: bool) -> None:
        """Count a lost step in the graph if the signal that ends it did not fit in the buffer.

        Call this just after that signal. The signal ends a step only after `completes_step`, or in
        any case if ``always`` is true.
        """
        if self._is_live() and not tf.executing_eagerly() and self._packs():
            if always:
                self._buffer.note_step()
            self._buffer.count_step()

    @unconverted
    def send(self, targets: Sequence[TensorSeries], values: Sequence[Any]) -> None:
        """Send each tensor as a row of its series."""
        if self._is_live():
            self._try_send(targets, values, self._packs())

    @unconverted
    def intercept(self, target: TensorSeries, tensor: Any) -> Any:
        """Return an equal tensor whose gradient is sent when it is computed."""
        found = (
            self._guard("gradients", self._intercept)(target, tensor) if self._is_live() else None
        )
        return tensor if found is None else found

    @unconverted
    def send_updates(
        self,
        targets: Sequence[TensorSeries],
        weights: Sequence[Any],
        gradients: Sequence[Any],
        change: Callable[[], Sequence[Any]],
    ) -> None:
        """Call ``change()``, which returns the new weights, and send how much each one changed."""
        begin = self._guard("updates", self._begin_updates)
        begun = self._is_live() and begin(targets, weights, gradients)
        if not begun:
            change()
            return
        waits, finish = begun
        # Without this wait, TensorFlow would copy each variable that the host is still reading.
        with internals.variables_held_for(waits):
            changed = change()
        self._guard("updates", finish)(changed)

    @unconverted
    def signal(self, action: Callable[..., None], *scalars: Any) -> None:
        """Have the host call ``action`` with these scalars, in order with the tensors that are
        sent.
        """
        if self._is_live():
            self._guard("a step", self._signal)(self._guard("a step", action), scalars)

    @unconverted
    def show(self, action: Callable[..., None], *tensors: Any) -> None:
        """Have the host call ``action`` with these arrays, in order with all else that is sent."""
        if self._is_live():
            self._show("the data", action, tensors)

    def _show(self, what: str, action: Callable[..., None], tensors: Sequence[Any]) -> None:
        with internals.untaped():
            values, packs = list(map(tf.convert_to_tensor, tensors)), self._packs()
            if packs and not tf.executing_eagerly():
                self._schedule.attach()
                times = max(self._schedule.steps_per_call, _ROOM_FOR_REPEATS)
                self._buffer.expect(("shown", *(str(v.shape) for v in values)), values, times)
            self._post(self._guard(what, action), values, packs)

    @unconverted
    def summarise(
        self,
        action: Callable[..., None],
        compute: Callable[..., Any],
        *tensors: Any,
        is_light: bool = False,
    ) -> None:
        """Have the host call ``action`` with ``compute(*tensors)``, in steps that are recorded."""

        def send() -> None:
            self._show("signals", action, [compute(*tensors)])

        if not self._is_live():
            return
        with internals.untaped():
            if tf.executing_eagerly():
                self.catch_up()
                if self._session.plan.recorded or (is_light and self._session.plan.light):
                    send()
            elif self._packs() and self._schedule.skips_steps:
                recorded, light, _ = self._schedule.wants("activation")
                _when(recorded | light if is_light else recorded, send)
            else:
                send()

    def catch_up(self) -> None:
        """Deliver what is waiting in the buffer, and raise any `NonFiniteError` that was
        deferred.
        """
        self._messenger.catch_up()

    def _is_live(self) -> bool:
        """Return whether anything should be sent from the code that is running or being traced."""
        # A graph outside any tf.function is one in which Keras infers shapes.
        running = tf.executing_eagerly() or tf.inside_function()
        is_open = self._receiver.boundary.open
        return running and is_open and not internals.is_saving() and is_first_replica()

    def _packs(self) -> bool:
        """Return whether tensors have to be summarised inside the graph."""
        return self._always_packs or internals.is_under_xla()

    def _prepare_call(self) -> None:
        """Empty the buffer, and enlarge it if needed, before each call of a compiled step."""
        self.catch_up()
        self._buffer.make_room()

    def _signal(self, action: Callable[..., None], scalars: Sequence[Any]) -> None:
        packs = self._packs()
        if tf.distribute.has_strategy() and tf.distribute.get_strategy().num_replicas_in_sync > 1:
            what = "the inputs and activations of the other replicas"
            reason = "under tf.distribute, those of the process's first replica are recorded"
            self._receiver.journal.unobserved(self._session.step, what, reason)
        with internals.untaped():
            # With the schedule attached, the next call raises a deferred NonFiniteError, even in a
            # loop that never calls the recorder.
            if not tf.executing_eagerly() and (
                packs or self._session.options.on_non_finite == "raise"
            ):
                self._schedule.attach()
            self._post(action, [tf.convert_to_tensor(value) for value in scalars], packs, True)

    def _send(self, targets: Sequence[TensorSeries], given: Sequence[Any], packs: bool) -> None:
        with internals.untaped():
            pairs = self._readable(targets, given, packs)
            if pairs and not packs:
                self._post_whole(pairs, packs)
                return
            for kind, run in groupby(pairs, lambda pair: pair[0].series.kind):
                group = list(run)
                summarise = partial(self._post_packed, group)
                whole = partial(self._post_whole, group, packs)
                if tf.executing_eagerly() and not any(
                    self._receiver.needs_more_than_glance(target) for target, _ in group
                ):
                    self._post_glances(group)
                else:
                    self._choose(kind, summarise, whole, self._glanced(group))

    def _glanced(self, pairs: Pairs) -> Pairs:
        """Return the pairs that a light step glances at."""
        covers = self._receiver.glances.covers
        return [
            (target, tensor)
            for target, tensor in pairs * self._session.has_budget
            if covers(target) and _is_inexact(tensor)
        ]

    def _post_glances(self, pairs: Pairs) -> None:
        if not (pairs := self._glanced(pairs)):
            return
        targets, vectors = [target for target, _ in pairs], list(starmap(summaries.glance, pairs))
        take = self._guard("tensors", self._receiver.take_glances)
        key = "glances", *(target.series for target in targets)
        self._buffer.expect(key, vectors, max(self._schedule.steps_per_call, _ROOM_FOR_REPEATS))
        self._post(lambda *arrays: take(targets, arrays), vectors, True)

    def _readable(
        self, targets: Sequence[TensorSeries], given: Sequence[Any], packs: bool
    ) -> Pairs:
        """Return the wanted numeric tensors, each dense or as `SparseRows`, paired with its
        series.
        """
        if eager := tf.executing_eagerly():
            self.catch_up()
        pairs = []
        for target, value in zip(targets, given, strict=True):
            if value is None or (eager and not self._receiver.wants(target)):
                continue
            dtype = tf.as_dtype(value.dtype)
            if summaries.is_numeric(dtype) and (rows := summaries.sparse_rows(value, packs)):
                pairs.append((target, rows))
            elif summaries.is_numeric(dtype):
                tensor = summaries.dense(value)
                unranked = tensor.shape.rank is None and packs
                pairs.append((target, tf.reshape(tensor, [-1]) if unranked else tensor))
            else:
                what = f"the {target.series.kind} {target.series.name!r}"
                self._session.journal.unobserved(self._session.step, what, f"it is a {dtype.name}")
        return pairs

    def _choose(
        self,
        kind: str,
        packed: Callable[[], None],
        whole: Callable[[], None],
        glanced: Pairs | None = None,
    ) -> None:
        """Run ``whole`` on steps that need full tensors of this kind, and else ``packed``.

        Snapshots and custom metrics need full tensors. In a graph, the choice is made at run time,
        and a light step only has a glance at the ``glanced`` tensors.
        """
        if tf.executing_eagerly():
            (whole if kind in self._session.plan.taps else packed)()
            return
        if internals.is_bare_backward():
            packed()
            return
        self._schedule.attach()
        may_tap, skips = self._session.may_tap(kind), self._schedule.skips_steps
        if not (may_tap or skips):
            packed()
            return
        recorded, light, tapped = self._schedule.wants(kind)
        if glanced:
            _when(light & ~tapped if may_tap else light, partial(self._post_glances, glanced))
        _when(recorded & ~tapped if may_tap else recorded, packed)
        if may_tap:
            _when(tapped, whole)

    def _post_whole(self, pairs: Pairs, packs: bool) -> None:
        """Send full tensors to the host."""
        targets, values = zip(*pairs, strict=True)
        sliced = [isinstance(value, summaries.SparseRows) for value in values]
        values = tuple(v.tensors() if isinstance(v, summaries.SparseRows) else v for v in values)

        def read(*arrays: NDArray[Any]) -> None:
            rest = iter(arrays)
            for target, is_sliced in zip(targets, sliced, strict=True):
                if is_sliced:
                    self._take_rows(target, next(rest), next(rest), next(rest))
                else:
                    self._take(target, next(rest))

        if packs:
            key = "whole", *(target.series for target in targets)
            self._buffer.expect(
                key, tf.nest.flatten(values), self._schedule.taps_in_a_call(targets[0])
            )
        self._post(read, tf.nest.flatten(values), packs)

    def _take_rows(
        self, target: TensorSeries, rows: NDArray[Any], indices: NDArray[Any], shape: Any
    ) -> None:
        """Record a sparse tensor on the host, making it dense only if the full tensor is needed."""
        if target.series.kind in self._session.plan.taps:
            whole = np.zeros(shape, rows.dtype)
            # An index may be repeated, with a row of zeros.
            np.add.at(whole.reshape(-1, *rows.shape[1:]), indices, rows)
            self._take(target, whole)
        else:
            self._take(target, rows, 1.0, tuple(shape.tolist()))

    def _post_packed(self, pairs: Pairs, weights: Sequence[Any] = ()) -> None:
        """Summarise tensors in the graph, and send the summaries.

        With ``weights``, the tensors are updates, whose rows get the dtype and shape of those
        weights.
        """
        targets, forms, vectors, counts = tuple(target for target, _ in pairs), [], [], []
        for (target, tensor), weight in zip(pairs, weights or [None] * len(pairs), strict=True):
            if isinstance(tensor, summaries.SparseRows):
                shape = tensor.known_shape
                forms.append(Packed(np.zeros(0), tensor.values.dtype.real_dtype.name, shape))
                vectors.append(summaries.pack_sparse(tensor))
                counts.append(prod(shape))
                continue
            like = tensor if weight is None else weight
            units = len(watched_units(summaries.shape_of(tensor), target.unit_axis))
            dtype = like.dtype.real_dtype.name
            forms.append(Packed(np.zeros(0), dtype, summaries.shape_of(like), units))
            vectors.append(summaries.pack(tensor, target.unit_axis))
            counts.append(0)

        def read(*arrays: NDArray[Any]) -> None:
            for target, form, count, vector in zip(targets, forms, counts, arrays, strict=True):
                whole = summaries.add_implied_zeros(vector, count) if count else vector
                self._take(target, form._replace(vector=whole))
            if (kind := targets[0].series.kind) in self._session.plan.taps:
                reason = "they were first asked for after the step had been compiled"
                self._session.journal.unobserved(self._session.step, f"whole {kind}s", reason)

        times = max(self._schedule.steps_per_call, _ROOM_FOR_REPEATS)
        self._buffer.expect(tuple(target.series for target in targets), vectors, times)
        self._post(read, vectors, True)

    def _intercept(self, target: TensorSeries, tensor: Any) -> Any:
        if isinstance(tensor, tf.RaggedTensor):
            values = self._intercept(target, tensor.flat_values)
            return tensor.with_flat_values(values)
        if not isinstance(tensor, tf.Tensor) or not tensor.dtype.is_floating:
            return tensor
        if tf.executing_eagerly():
            self.catch_up()
            if not self._receiver.awaits(target):
                return tensor
        # The backward pass of a function that XLA compiles may be traced outside it.
        packs = self._packs()
        is_wanted = self._guard("gradients", self._receiver.note_backward)

        @unconverted
        def backward(gradient: Any) -> Any:
            if gradient is None or internals.is_saving() or not is_wanted(target):
                return gradient
            send = partial(self._try_send, [target], [gradient], packs or self._packs())
            if not internals.is_bare_backward():
                send()
                return gradient
            with internals.kept_in_order() as sent:
                send()
            with tf.control_dependencies(sent):
                return tf.identity(gradient)

        same = internals.on_gradient(tensor, backward)
        if not tf.executing_eagerly() and tensor.op.type in ("Softmax", "Sigmoid"):
            same._keras_logits = tensor.op.inputs[0]
        for attribute in _KERAS_ATTRIBUTES:
            if hasattr(tensor, attribute):
                setattr(same, attribute, getattr(tensor, attribute))
        return same

    def _begin_updates(
        self, targets: Sequence[TensorSeries], weights: Sequence[Any], gradients: Sequence[Any]
    ) -> tuple[list[Any], Callable[[Sequence[Any]], None]] | None:
        """Send the weights as they are before an update, or return None if updates are not wanted.

        Returns the operations that the update must wait for, and a function to call with the new
        weights.
        """
        if tf.executing_eagerly():
            self.catch_up()
            if "update" not in self._session.plan.wanted:
                return None
        if not targets:
            return None
        if self._packs():
            return self._begin_packed_updates(targets, weights)

        receiver = self._receiver
        # The gradient of a large weight, or a sparse gradient's indices, show where to sample it.
        guides = {
            target: gradient
            for target, weight, gradient in zip(targets, weights, gradients, strict=True)
            if gradient is not None and (weight.shape.num_elements() or 0) > UPDATE_SAMPLE
        }
        keywords = {
            target: "rows" if isinstance(guide, tf.IndexedSlices) else "gradient"
            for target, guide in guides.items()
        }

        def remember(*arrays: NDArray[Any]) -> None:
            found = dict(zip(keywords, arrays[len(targets) :], strict=True))
            for target, weight in zip(targets, arrays, strict=False):
                guide = {keywords[target]: found[target]} if target in found else {}
                receiver.remember(target, weight, **guide)

        def take_changes(*arrays: NDArray[Any]) -> None:
            for target, weight in zip(targets, arrays, strict=True):
                receiver.take_change(target, weight)

        def show(read: Callable[..., None], values: Sequence[Any]) -> list[Any]:
            with internals.untaped():
                return self._post(read, [summaries.dense(value) for value in values], False)

        def finish(changed: Sequence[Any]) -> None:
            show(take_changes, changed)

        shown = [getattr(guide, "indices", guide) for guide in guides.values()]
        return show(remember, [*weights, *shown]), finish

    def _begin_packed_updates(
        self, targets: Sequence[TensorSeries], weights: Sequence[Any]
    ) -> tuple[list[Any], Callable[[Sequence[Any]], None]]:
        """Like `_begin_updates`, but compute and summarise the differences inside the graph."""
        with internals.untaped():
            before = [summaries.dense(weight) for weight in weights]

        def finish(changed: Sequence[Any]) -> None:
            def pairs() -> Pairs:
                changes = map(tf.subtract, *(map(summaries.widened, w) for w in (after, before)))
                return list(zip(targets, changes, strict=True))

            with internals.untaped():
                after = [summaries.dense(weight) for weight in changed]
                self._choose(
                    "update",
                    lambda: self._post_packed(pairs(), after),
                    lambda: self._post_whole(pairs(), True),
                )

        return [], finish


def _is_inexact(tensor: Any) -> bool:
    dtype = (tensor.values if isinstance(tensor, summaries.SparseRows) else tensor).dtype
    return bool(dtype.is_floating or dtype.is_complex)


def _when(condition: Any, action: Callable[[], None]) -> None:
    tf.cond(condition, action, lambda: None)
