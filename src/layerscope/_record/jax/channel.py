"""The `Channel` for JAX, which carries tensors from a program to the host in program order.

A tensor passes three stages, at different times:

1. Tracing. `send` leaves a `primitives.emit` in the program.
2. Lowering. The emit calls one of the ``_lower`` methods, when `vmap` has given the tensor its
   final shape. That adds a host callback, and on an accelerator the operations that summarise it.
3. Running. The callback gives NumPy arrays to the `Receiver`. On an accelerator, a step that is not
   recorded makes no callback, and leaves a few numbers in the `Mailbox` instead.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from layerscope._errors import NonFiniteError
from layerscope._frameworks.jax.trees import is_numeric
from layerscope._frameworks.patches import Undo
from layerscope._record import device_rows
from layerscope._record.adapters import check_features
from layerscope._record.glances import glance
from layerscope._record.jax import exporting, features, primitives
from layerscope._record.jax.internals import (
    ask_host,
    is_tracing,
    origin,
    staged,
    tell_host,
    wait_for_programs,
)
from layerscope._record.jax.mailbox import DeferredMessage, Mailbox
from layerscope._record.receiver import Receiver
from layerscope._record.series import TensorSeries
from layerscope._record.session import Session
from layerscope._stats.dtypes import CODES
from layerscope._stats.layout import UPDATE_SAMPLE
from layerscope._stats.packing import Packed, pack, watched_units

# The host's answers when a program on an accelerator asks what to send of some tensors.
_NOTHING, _SUMMARIES, _WHOLE, _GLANCES = range(4)
# Tensors of up to this many elements are stacked, and summarised together.
_LARGEST_STACKED = 1 << 14
# A broadcast to more elements than this is sent as its operand.
_LARGEST_SPREAD = 1 << 18

Shape = tuple[int, ...]


class CancellableMessage:
    """A message to the host that can be cancelled until its program is lowered, or runs eagerly."""

    def __init__(self) -> None:
        # Called once, when it is settled that the message is sent.
        self.then: Callable[[], None] = lambda: None
        self._happens: bool | None = None

    def cancel(self) -> bool:
        """Cancel the message unless it is too late. Return whether it was still undecided."""
        was_open = self._happens is None
        self._happens = bool(self._happens)
        return was_open

    def happens(self) -> bool:
        """Tell whether the message is sent. From now on it cannot be cancelled."""
        if self._happens is None:
            self._happens = True
            self.then()
        return self._happens


class JaxChannel:
    """Sends tensors and signals from JAX programs to a `Receiver`.

    `Channel` describes most of the methods. A `NonFiniteError` that is raised on the host cannot
    pass through XLA, so the next `catch_up` raises it. Unless the caller ``marks_openings`` with
    `opens_step`, every message but an update opens a step.
    """

    def __init__(self, receiver: Receiver, marks_openings: bool = False) -> None:
        is_accelerated = jax.default_backend() != "cpu"
        # Whether tensors are summarised inside the program, as on an accelerator.
        self.packs = is_accelerated or device_rows.is_device_path_forced()
        self._receiver, self._boundary = receiver, receiver.boundary
        self._lock = threading.RLock()
        self._error: NonFiniteError | None = None
        # The threads that are known to train: the one that watches, and those that trace.
        self._threads = {threading.get_ident()}
        self._marks_openings = marks_openings
        self._mailbox: Mailbox | None = None
        if is_accelerated:
            receiver.session.notice_accelerator()

    def attach(self) -> Undo:
        """Give programs a `Mailbox`, if they may have unrecorded steps. Return the undo."""
        session = self._session
        skips_steps = session.has_budget or session.options.every > 1
        if not (self.packs and skips_steps and check_features(session, features.STATE)):
            return lambda: None
        self._mailbox = Mailbox(self._receiver, self._on_host)
        return self._mailbox.attach(self.end_quiet)

    @property
    def _session(self) -> Session:
        return self._receiver.session

    def send(self, targets: Sequence[TensorSeries], tensors: Sequence[Any]) -> None:
        if pairs := [pair for pair in zip(targets, tensors, strict=True) if is_numeric(pair[1])]:
            targets, tensors = zip(*pairs, strict=True)
            if len(targets) == 1 and not self.packs and (spread := _broadcast_from(tensors[0])):
                operand, shape = spread
                lower = partial(
                    self._lower_broadcast, targets[0], operand.ndim, shape, tensors[0].shape
                )
                self._emit(lower, operand)
            else:
                deferred = partial(self._deferred_glances, targets)
                self._emit(partial(self._lower, targets), *tensors, deferred=deferred)

    def send_if(
        self, message: CancellableMessage, targets: Sequence[TensorSeries], tensors: Sequence[Any]
    ) -> None:
        """As `send`, unless the message is cancelled before the program is lowered."""

        def lower(*tensors: Any) -> None:
            if message.happens() and targets:
                self._lower(targets, *tensors)

        self._emit(lower, *tensors, opens=False)

    def signal_if(self, message: CancellableMessage, action: Callable[[], None]) -> None:
        """As `signal`, unless the message is cancelled before the program is lowered."""

        def tell() -> None:
            if message.happens():
                tell_host(self._on_host("a step", action))

        def deferred() -> DeferredMessage | None:
            return (
                DeferredMessage(self._on_host("a step", action), tuple)
                if message.happens()
                else None
            )

        self._emit(tell, deferred=deferred, opens=False)

    def intercept(self, target: TensorSeries, tensor: Any) -> Any:
        if not (is_numeric(tensor) and jnp.issubdtype(tensor.dtype, jnp.inexact)):
            return tensor

        def backward(gradient: Any) -> None:
            if self._receiver.note_backward(target):
                self.send([target], [gradient])

        return primitives.on_gradient(self._boundary.guard("gradients", backward), tensor)

    def send_updates(
        self,
        targets: Sequence[TensorSeries],
        weights: Sequence[Any],
        gradients: Sequence[Any],
        change: Callable[[], Sequence[Any]],
    ) -> None:
        if not targets:
            change()
        elif self.packs:
            self._emit(partial(self._lower_changes, targets), *weights, *change(), opens=False)
        else:
            # In two messages, so that XLA can write the new weights over the old.
            guides = {
                target: gradient
                for target, gradient in zip(targets, gradients, strict=True)
                if is_numeric(gradient) and gradient.size > UPDATE_SAMPLE
            }
            self._emit(partial(self._tell_weights, targets, [*guides]), *weights, *guides.values())
            take = partial(self._tell_each, "updates", self._receiver.take_change, targets)
            self._emit(take, *change())

    def signal(self, action: Callable[..., None], *scalars: Any) -> None:
        keeping = self._on_host("a step", lambda *arrays: action(*map(np.array, arrays)))
        self._tell(keeping, scalars)

    def show(self, action: Callable[..., None], *tensors: Any) -> None:
        self._tell(self._on_host("the data", action), tensors)

    def summarise(
        self,
        action: Callable[..., None],
        compute: Callable[..., Any],
        *tensors: Any,
        is_light: bool = False,
    ) -> None:
        self.send_summary(action, self.compute_aside(compute, *tensors), is_light)

    def compute_aside(self, compute: Callable[..., Any], *tensors: Any) -> Any:
        """Return ``compute(*tensors)`` with no gradient, however the tensors are sharded."""
        given = jax.lax.stop_gradient(tensors)
        if any(any(jax.typeof(each).sharding.spec) for each in jax.tree.leaves(given)):
            # JAX refuses to slice along an axis whose sharding is explicit.
            compute = jax.sharding.auto_axes(compute, out_sharding=jax.sharding.PartitionSpec())
        return compute(*given)

    def send_summary(
        self, action: Callable[..., None], summary: Any, is_light: bool = False
    ) -> None:
        """Have the host call ``action`` with a copy of an array, which it may keep."""
        keeping = self._on_host("signals", lambda array: action(np.array(array)))
        if is_light and self._session.has_budget:
            self._tell(keeping, [summary])
        else:
            self._emit(partial(tell_host, keeping), summary)

    def opens_step(self) -> None:
        """Mark the point in a program at which the host opens a step."""
        if self._mailbox:
            self._bind(lambda: None, self._mailbox.open_step)

    def completes_step(self, whether: Any = np.True_) -> None:
        """Mark the point in a program after which the step is due to end."""
        if self._mailbox:
            self._bind(lambda _: None, self._mailbox.complete_step, whether)

    def ends_step(self) -> None:
        """Mark the point just after the signal that can end a step, where its time is taken."""
        if self._mailbox or (self.packs and self._session.has_budget):
            mark = self._on_host("a step", lambda: self._session.mark_pace())
            self._bind(partial(tell_host, mark), self._mailbox and self._mailbox.ask_for_quiet)

    def end_quiet(self) -> None:
        """Have the next step call the host, whatever its program has been told."""
        if self._mailbox:
            self._collect()
            self._mailbox.end_quiet()

    def catch_up(self) -> None:
        self._collect()
        if self._mailbox and self._session.has_budget and self._session.suspicion.is_raised:
            self._mailbox.end_quiet()
        error, self._error = self._error, None
        if error:
            raise error

    def _collect(self) -> None:
        wait_for_programs(self._threads != {threading.get_ident()})
        if self._mailbox:
            self._mailbox.collect()

    def _tell(self, action: Callable[..., None], tensors: Sequence[Any]) -> None:
        """Have the host call ``action`` with the tensors, in every step."""

        def deferred(*given: Any) -> DeferredMessage:
            return DeferredMessage(action, lambda: given)

        self._emit(partial(tell_host, action), *tensors, deferred=deferred)

    def _emit(
        self,
        message: Callable[..., None],
        *tensors: Any,
        deferred: Callable[..., DeferredMessage | None] = lambda *_: None,
        opens: bool = True,
    ) -> None:
        """Have ``message`` called on the tensors when the program is lowered, or now if eager.

        ``deferred`` makes of the tensors what a quiet step leaves in place of the message.
        """
        if (mailbox := self._mailbox) is None:
            self._bind(message, None, *tensors)
            return

        def post(state: Any, *given: Any) -> Any:
            opens_step = opens and not self._marks_openings
            return mailbox.post(state, partial(message, *given), deferred(*given), opens_step)

        def send(*given: Any) -> None:
            if not is_tracing():
                self._collect()
            message(*given)

        self._bind(send, post, *tensors)

    def _bind(self, message: Callable[..., None], carrier: Any, *tensors: Any) -> None:
        """Leave a `primitives.emit`, whose ``carrier`` works on the mailbox's array."""
        if self._boundary.open and not exporting.is_exporting():
            self._threads.add(threading.get_ident())
            # Guarded, since a program may be compiled long after it was traced.
            guard = partial(self._boundary.guard, "statistics")

            def carry(state: Any, *given: Any) -> Any:
                new = guard(carrier)(state, *given)
                return state if new is None else new

            unseen, owner = guard(self._note_unseen), self._mailbox
            primitives.emit(guard(message), unseen, *tensors, owner=owner, carrier=carry)

    def _deferred_glances(
        self, targets: Sequence[TensorSeries], *tensors: Any
    ) -> DeferredMessage | None:
        """Return what a light step sends of some tensors, if it sends anything."""
        covers = self._receiver.glances.covers
        pairs = [
            (target, tensor)
            for target, tensor in zip(targets, tensors, strict=True)
            if covers(target) and tensor.size and jnp.issubdtype(tensor.dtype, jnp.inexact)
        ]
        if not (pairs and self._session.has_budget):
            return None

        def compute() -> list[Any]:
            return [jnp.stack([glance(jnp, target, _real(tensor)) for target, tensor in pairs])]

        take = partial(self._receiver.take_glances, [target for target, _ in pairs])
        level = jnp.linalg.norm if targets[0].series.kind == "grad" else None
        return DeferredMessage(self._on_host(_kind_of(targets), take), compute, True, level)

    def _note_unseen(self, what: str, reason: str) -> None:
        self._session.journal.unobserved(self._session.step, what, reason)

    def _on_host(self, what: str, action: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap an action to run as a host callback: guarded, locked, and with the session held."""
        guarded = self._boundary.guard(what, action)

        def run(*arrays: NDArray[Any]) -> Any:
            # Held, so that a collection in this thread cannot end the run in the middle of a step.
            _session = self._receiver.hold_session()
            with self._lock:
                try:
                    return guarded(*arrays)
                except NonFiniteError as error:
                    # Raised into XLA, it would lose its type and spoil every later call.
                    self._error = self._error or error
                    return None

        return run

    def _lower(self, targets: Sequence[TensorSeries], *tensors: Any) -> None:
        """Send tensors: whole on the CPU, and on an accelerator in the form that the step wants."""
        whole = partial(self._tell_each, _kind_of(targets), self._receiver.take, targets, *tensors)
        if self.packs:
            summaries = partial(self._tell_packed, targets, tensors)
            self._as_needed(targets, summaries, whole, self._deferred_glances(targets, *tensors))
        else:
            whole()

    def _lower_broadcast(
        self, target: TensorSeries, rank: int, aligned: Shape, shape: Shape, operand: Any
    ) -> None:
        """Send only the operand of a broadcast, for the host to broadcast as a view.

        A later `vmap` can have put more axes in front of the operand's own ``rank``.
        """
        batch = operand.shape[: operand.ndim - rank]

        def take(_: TensorSeries, array: NDArray[Any]) -> None:
            view = np.broadcast_to(array.reshape(*batch, *aligned), (*batch, *shape))
            self._receiver.take(target, view)

        self._tell_each(_kind_of([target]), take, [target], operand)

    def _lower_changes(self, targets: Sequence[TensorSeries], *tensors: Any) -> None:
        """Send updates from an accelerator. The old weights are followed by the new ones."""
        before, after = tensors[: len(targets)], tensors[len(targets) :]

        def summaries() -> None:
            changes = [_wide(new) - _wide(old) for old, new in zip(before, after, strict=True)]
            self._tell_packed(targets, before, changes)

        def whole() -> None:
            self._tell_each("updates", self._receiver.remember, targets, *before)
            self._tell_each("updates", self._receiver.take_change, targets, *after)

        self._as_needed(targets, summaries, whole)

    def _as_needed(
        self,
        targets: Sequence[TensorSeries],
        summaries: Callable[[], None],
        whole: Callable[[], None],
        glances: DeferredMessage | None = None,
    ) -> None:
        """Add a branch to the program: the host picks summaries, tensors, glances or nothing."""

        def need() -> int:
            wanted = list(filter(self._receiver.wants, targets))
            if any(target.series.kind in self._session.plan.taps for target in wanted):
                return _WHOLE
            if any(map(self._receiver.needs_more_than_glance, wanted)):
                return _SUMMARIES
            return _GLANCES if wanted and glances else _NOTHING

        branches = [lambda: None, summaries, whole]
        if glances:
            branches.append(lambda: tell_host(glances.reader, *glances.compute()))
        answer = ask_host(self._on_host("statistics", need))
        if isinstance(answer, jax.core.Tracer):
            jax.lax.switch(answer, branches)
        else:
            branches[answer]()

    def _tell_packed(
        self,
        targets: Sequence[TensorSeries],
        tensors: Sequence[Any],
        changes: Sequence[Any] | None = None,
    ) -> None:
        """Send summaries, made in the program, of the tensors or else of their ``changes``."""
        forms, axes = {}, []
        for target, tensor in zip(targets, tensors, strict=True):
            is_float = jnp.issubdtype(tensor.dtype, jnp.inexact)
            axis = target.unit_axis if is_float and not changes else None
            name = tensor.dtype.name if tensor.dtype.name in CODES else "float32"
            units = len(watched_units(tensor.shape, axis))
            forms[target] = name, tensor.shape, units
            axes.append(axis)

        def take(target: TensorSeries, vector: NDArray[Any]) -> None:
            self._receiver.take(target, Packed(vector, *forms[target]) if vector.size else vector)

        self._tell_each(_kind_of(targets), take, targets, *_pack_all(changes or tensors, axes))

    def _tell_weights(
        self, targets: Sequence[TensorSeries], guided: Sequence[TensorSeries], *tensors: Any
    ) -> None:
        """Send weights to be remembered, followed by the gradients of the ``guided`` ones."""

        def take(*arrays: NDArray[Any]) -> None:
            gradients = dict(zip(guided, arrays[len(targets) :], strict=True))
            for target, weight in zip(targets, arrays, strict=False):
                self._receiver.remember(target, weight, gradients.get(target))

        tell_host(self._on_host("updates", take), *map(_byte_aligned, tensors))

    def _tell_each(
        self, what: str, action: Callable[..., Any], targets: Sequence[TensorSeries], *tensors: Any
    ) -> None:
        """Have the host call ``action`` with each target and its array.

        ``what`` names what is lost if that fails.
        """

        def take(*arrays: NDArray[Any]) -> None:
            for target, array in zip(targets, arrays, strict=True):
                action(target, array)

        tell_host(self._on_host(what, take), *map(_byte_aligned, tensors))


def _kind_of(targets: Sequence[TensorSeries]) -> str:
    return f"the kind {targets[0].series.kind!r}"


def _broadcast_from(tensor: Any) -> tuple[Any, Shape] | None:
    """Return the operand that a large tensor is a broadcast of, with its shape aligned to it.

    Return None for any other tensor. XLA never writes a broadcast out unless a callback asks for
    it.
    """
    tracer = staged(tensor) if features.DATAFLOW.works and tensor.size > _LARGEST_SPREAD else None
    if tracer is None or tracer.shape != tensor.shape:
        return None
    source, axes = tracer, list(range(tensor.ndim))
    while (equation := origin(source)[0]) is not None:
        name = equation.primitive.name
        if name == "broadcast_in_dim":
            axes = [axes[axis] for axis in equation.params["broadcast_dimensions"]]
        elif name != "layerscope_training" or len(origin(source)[1]) != 1:
            break
        source = origin(source)[1][0]
    if source.size == tensor.size or axes != sorted(axes):
        return None
    lengths = dict(zip(axes, source.shape, strict=True))
    return source, tuple(lengths.get(axis, 1) for axis in range(tensor.ndim))


def _wide(tensor: Any) -> Any:
    """Return a tensor as float32, unless it is float64 or complex."""
    is_wide = tensor.dtype.name in ("float64", "complex64", "complex128")
    return jnp.asarray(tensor, None if is_wide else jnp.float32)


def _real(tensor: Any) -> Any:
    return _wide(jnp.abs(tensor) if jnp.iscomplexobj(tensor) else tensor)


def _byte_aligned(tensor: Any) -> Any:
    """Widen a dtype of under a byte, which XLA packs in a way that NumPy cannot read."""
    return tensor if tensor.dtype.name in CODES else _wide(tensor)


def _pack_all(tensors: Sequence[Any], unit_axes: Sequence[int | None]) -> list[Any]:
    """Return each tensor's summary as a vector, computed in the program.

    Small tensors of one shape and dtype are done together, which is quicker to compile and launch.
    """
    groups: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for index, (tensor, axis) in enumerate(zip(tensors, unit_axes, strict=True)):
        if tensor.size:
            apart = index if tensor.size > _LARGEST_STACKED else None
            groups[axis, tensor.shape, tensor.dtype, apart].append(index)
    vectors = list(tensors)
    for (axis, *_), members in groups.items():
        packed = _pack_each(jnp.stack([tensors[index] for index in members]), axis)
        for row, index in enumerate(members):
            vectors[index] = packed[row]
    return vectors


@partial(jax.jit, static_argnums=1)  # So that each form is traced once.
def _pack_each(stack: Any, unit_axis: int | None) -> Any:
    return jax.vmap(lambda one: pack(jnp, one, unit_axis))(_real(stack))
