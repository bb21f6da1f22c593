"""Delivers messages from a TensorFlow step to Python, in the order in which they were sent.

A message is some tensors and the function that is to read them. `HostMessenger` calls that function
at once in eager mode, and through a callback operation in a graph on the CPU. XLA cannot call
Python, and an accelerator should not wait for it, so there the graph appends the message to a
`MessageBuffer` that the host reads afterwards. In the other direction, `StepSchedule` tells a graph
which of its coming steps are recorded, so that it can skip the others.
"""

import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from layerscope._errors import NonFiniteError
from layerscope._frameworks.tensorflow import internals
from layerscope._frameworks.tensorflow.internals import HiddenVariable
from layerscope._record.os_signals import interrupts
from layerscope._record.receiver import Receiver
from layerscope._record.series import TensorSeries
from layerscope._record.session import Session
from layerscope._record.steps import COMPLETE
from layerscope._stats.schema import KINDS

# A signal handler must not raise in TensorFlow's frame above our callbacks either, where its
# exception would become one of TensorFlow's errors.
if internals.CALLBACK_CALLER:
    interrupts.protect(internals.CALLBACK_CALLER)

_WIDTH = 64
_HEADER = 3
_FEWEST_ROWS = 1 << 14
# The length that is assumed for a dynamic dimension when room is reserved.
_LIKELY_LENGTH = 128
# The bits of a small integer read as a denormal float, and the XLA of TensorFlow 2.18 treats
# denormal constants as equal. Flipping these bits makes them normal floats.
_FLIPPED = 0x4000_0000_4000_0000

_SPEC = tf.TensorSpec((None, 2 + len(KINDS)), tf.int64)


class _TensorSpec(NamedTuple):
    """The dtype and static shape of one tensor in a message, which are needed to decode it."""

    dtype: Any
    shape: tuple[int | None, ...]


class MessageBuffer:
    """A variable that a graph appends messages to, and that the host empties between its calls.

    The variable is a matrix of float32 words, and a message takes whole rows: a header (its
    reader's number, its count of rows, and whether it fitted), then the bits of its tensors. After
    an overflow, the buffer grows before the next call.
    """

    def __init__(self) -> None:
        # The number of rows in use. Callback operations take this variable as an input too, so
        # TensorFlow's automatic control dependencies keep all messages in order.
        self.cursor = HiddenVariable(tf.int64, ())
        self._rows: Any = None
        # Whether the running step is due to end, and how many ended after the buffer filled up.
        self._due, self._lost = HiddenVariable(tf.int64, ()), HiddenVariable(tf.int64, ())
        self._capacity = self._least = _FEWEST_ROWS
        self._readers: list[tuple[Callable[..., None], list[_TensorSpec]]] = []
        self._needs: dict[Hashable, int] = {}

    @property
    def in_use(self) -> bool:
        """Whether any graph writes to the buffer."""
        return self._rows is not None

    def expect(self, key: Hashable, tensors: Sequence[Any], times: int) -> None:
        """Reserve room for ``times`` messages of these tensors.

        A new trace of the same step uses the same ``key``, so that the room is not reserved twice.
        """
        sizes = [
            math.prod(_LIKELY_LENGTH if n is None else n for n in tensor.shape)
            * (1 if _fits_a_word(tensor.dtype) else 2 + 2 * tensor.dtype.is_complex)
            for tensor in tensors
        ]
        self._needs[key] = max(self._needs.get(key, 0), (sum(sizes) // _WIDTH + 2) * times)

    def write(self, reader: Callable[..., None], tensors: Sequence[Any], essential: bool) -> None:
        """Add the graph operations that append one message.

        The last quarter of the buffer is reserved for essential messages, which count the steps.
        """
        if self._rows is None:
            self._rows = HiddenVariable(tf.float32, (None, _WIDTH))
            self._clear()
        number = len(self._readers)
        self._readers.append((reader, [_TensorSpec(t.dtype, tuple(t.shape)) for t in tensors]))
        words = tf.concat([tf.zeros(0), *(part for t in tensors for part in _encode(t))], 0)
        length = tf.size(words, tf.int64) + _HEADER
        count = (length + _WIDTH - 1) // _WIDTH
        start, room = self.cursor.read(), self._rows.length() - 1
        fits = start + count <= (room if essential else room - room // 4)
        # A message that does not fit leaves just its header. An essential one moves the cursor
        # past the end instead, so that nothing after it is kept.
        taken = tf.where(fits | essential, count, tf.ones_like(count))
        header = tf.stack([float(number), tf.cast(taken, tf.float32), tf.cast(fits, tf.float32)])
        rows = tf.concat([header, words, tf.zeros([count * _WIDTH - length])], 0)
        indices = tf.minimum(start + tf.range(count), room)
        self._rows.set_rows(indices, tf.reshape(rows, [-1, _WIDTH]))
        self.cursor.assign(start + taken)

    def note_step(self) -> None:
        """Add the graph operation that marks the running step as due to end."""
        self._due.assign(1)

    def count_step(self) -> None:
        """Add the graph operations that count a step as lost if the message that ends it
        overflowed.
        """
        is_full = self.cursor.read() >= self._rows.length()
        self._lost.assign(self._lost.read() + self._due.read() * tf.cast(is_full, tf.int64))
        self._due.assign(0)

    def drain(self, on_loss: Callable[[int], None]) -> Iterator[tuple[Any, list[NDArray[Any]]]]:
        """Empty the buffer, and yield the reader and the arrays of each message.

        Wherever messages were lost, ``on_loss`` is called with the number of steps that were lost
        too.
        """
        used = int(self.cursor.read())
        if not used:
            return
        kept, index = min(used, self._capacity - 1), 0
        rows = internals.view(self._rows.read()[:kept]).copy()
        self.cursor.assign(0)
        if used > self._capacity // 2:
            self._least = 2 * self._capacity
        while index < kept:
            number, taken, fits = map(int, rows[index, :_HEADER])
            reader, forms = self._readers[number]
            if fits:
                yield reader, _decode(rows[index : index + taken].ravel()[_HEADER:], forms)
            else:
                self._least = 4 * self._capacity
                on_loss(0)
            index += taken
        if used > kept:
            lost = int(self._lost.read())
            self._lost.assign(0)
            self._least = max(self._least, 4 * self._capacity)
            on_loss(lost)

    def make_room(self) -> None:
        """Enlarge the empty buffer if more room is needed. XLA then compiles the step again."""
        needed = max(self._least, 2 * sum(self._needs.values()))
        if self._rows is not None and needed > self._capacity:
            self._capacity = needed
            self._clear()

    def _clear(self) -> None:
        with tf.init_scope():
            self._rows.assign(tf.zeros((self._capacity, _WIDTH)))


def _fits_a_word(dtype: Any) -> bool:
    """Return whether float32 holds every value of this dtype exactly."""
    return bool(dtype.size < 4 or dtype == tf.float32)


def _encode(tensor: Any) -> list[Any]:
    """Return a tensor as float32 vectors: its shape, if that is not static, and then its values."""
    parts = [] if tensor.shape.is_fully_defined() else _encode(tf.shape(tensor, tf.int64))
    if tensor.dtype.is_complex:
        tensor = tf.cast(tf.stack([tf.math.real(tensor), tf.math.imag(tensor)], -1), tf.float64)
    if _fits_a_word(tensor.dtype):
        words = tf.cast(tensor, tf.float32)
    else:
        bits = (tf.bitcast if tensor.dtype.is_floating else tf.cast)(tensor, tf.int64)
        words = tf.bitcast(tf.bitwise.bitwise_xor(bits, _FLIPPED), tf.float32)
    return [*parts, tf.reshape(words, [-1])]


def _decode(words: NDArray[np.float32], forms: Sequence[_TensorSpec]) -> list[NDArray[Any]]:
    """Return the arrays that `_encode` turned into these words."""

    def take(count: int, stored: type[np.generic]) -> NDArray[Any]:
        nonlocal words
        length = count * np.dtype(stored).itemsize // 4
        found, words = words[:length], words[length:]
        return found if stored is np.float32 else (found.view(np.int64) ^ _FLIPPED).view(stored)

    arrays = []
    for dtype, known in forms:
        shape: Any = take(len(known), np.int64).tolist() if None in known else known
        wide = np.complex128 if dtype.is_complex else np.float64 if dtype.is_floating else np.int64
        values = take(math.prod(shape), np.float32 if _fits_a_word(dtype) else wide)
        arrays.append(values.astype(dtype.as_numpy_dtype, copy=False).reshape(shape))
    return arrays


class HostMessenger:
    """Delivers messages to Python in order: at once, by a callback, or through the buffer."""

    def __init__(self, receiver: Receiver, count_lost_steps: Callable[[int], None]) -> None:
        self.buffer = MessageBuffer()
        self._receiver, self._boundary = receiver, receiver.boundary
        self._count_lost_steps = count_lost_steps
        self._lock = threading.RLock()
        self._is_draining = False
        self._pending_error: NonFiniteError | None = None

    def catch_up(self) -> None:
        """Deliver the messages in the buffer, and raise any `NonFiniteError` that was deferred."""
        self._drain()
        pending, self._pending_error = self._pending_error, None
        if pending:
            raise pending

    def post(
        self,
        reader: Callable[..., None],
        values: Sequence[Any],
        packs: bool,
        essential: bool = False,
    ) -> list[Any]:
        """Have the host call ``reader`` with these tensors as arrays.

        In a graph, the message goes through the buffer if ``packs`` is true, and else through a
        callback operation, which is returned in a list.
        """
        if tf.executing_eagerly():
            self._deliver(reader, values)
            return []
        if packs:
            self.buffer.write(reader, values, essential)
            return []

        @interrupts.protect
        def arrive(_: Any, *arrived: Any) -> list[Any]:
            self._defer_error(self._deliver, reader, arrived)
            return []

        return [internals.call_host(arrive, [self.buffer.cursor.handle, *values])]

    def _deliver(self, reader: Callable[..., None], values: Sequence[Any]) -> None:
        """Call a reader now, after delivering any earlier messages that are still in the buffer."""

        def deliver() -> None:
            with self._lock:
                self._drain()
                reader(*map(internals.view, values))

        self._boundary.guard("tensors", deliver)()

    def _drain(self) -> None:
        with self._lock:
            if not self.buffer.in_use or self._is_draining:
                return
            self._is_draining = True
            try:
                session = self._receiver.session
                with internals.eagerly(), internals.untaped(), session.timer.sharing():
                    for reader, arrays in self.buffer.drain(self._note_overflow):
                        self._defer_error(reader, *arrays)
                session.mark_pace()
            finally:
                self._is_draining = False

    def _defer_error(self, function: Callable[..., None], *arguments: Any) -> None:
        """Call a function, and keep a `NonFiniteError` from it for `catch_up` to raise.

        Raised inside a graph, it would become one of TensorFlow's errors. Raised while the buffer
        is being read, it would lose the remaining messages.
        """
        try:
            function(*arguments)
        except NonFiniteError as error:
            self._pending_error = self._pending_error or error

    def _note_overflow(self, steps_lost: int) -> None:
        """Record the gap that an overflow left, and move the step count past the lost steps."""
        session = self._receiver.session
        first = session.step
        self._count_lost_steps(steps_lost)
        reason = "one call of a compiled function sent more than its buffer holds; it now grows"
        self._boundary.lose("some tensors", OverflowError(reason), (first, session.step))


class StepSchedule:
    """A table that the host passes into each call of a graph, with one row for each coming step.

    A row says whether the step is recorded, whether it is light, and for each kind of tensor
    whether it is "tapped", which means needed in full for a snapshot or a custom metric. One call
    may run several steps, so the graph counts them itself in order to pick the row. The last row
    is for any steps after those. It begins with their stride, and the first row's step.
    """

    def __init__(self, receiver: Receiver, before_call: Callable[[], None]) -> None:
        self.steps_per_call = 1
        self._receiver, self._before_call = receiver, before_call
        # Twice the number of steps since the call began, plus one if the current one is complete.
        self._clock = HiddenVariable(tf.int64, ())
        self._clock_runs = False
        self._try_table = receiver.boundary.guard("the coming steps", self._table)

    @property
    def _session(self) -> Session:
        return self._receiver.session

    @property
    def skips_steps(self) -> bool:
        """Whether the options leave some steps unrecorded."""
        return self._session.options.every > 1 or self._session.has_budget

    def open_step(self) -> None:
        """Add the graph operation that moves on to the next row if the previous step is
        complete.
        """
        if self._is_needed():
            self._clock.assign((self._clock.read() + 1) // 2 * 2)

    def complete_step(self) -> None:
        """Add the graph operation that marks the current step as complete."""
        if self._is_needed():
            self._clock.assign(self._clock.read() // 2 * 2 + 1)
            self._clock_runs = True

    def attach(self) -> Any:
        """Make the table an input of the graph that is being traced, and return that input.

        From then on, ``before_call`` runs before each call of the graph.
        """
        return internals.before_each_call(self._table_for_call, _SPEC, id(self))

    def wants(self, kind: str) -> tuple[Any, Any, Any]:
        """Return whether this step is recorded, is light, and taps a kind, as boolean tensors."""
        table = self.attach()
        last = tf.shape(table, tf.int64)[0] - 1
        index = self._clock.read() // 2
        row = tf.gather(table, tf.minimum(index, last))
        stride, step = row[0], row[1] + index
        is_due = (stride > 0) & (step % tf.maximum(stride, 1) == 0)
        is_light = (stride > 0) & ~is_due & (step % self._session.options.every == 0)
        return (
            tf.where(index < last, row[0] > 0, is_due),
            tf.where(index < last, row[1] > 0, is_light),
            row[2 + KINDS.index(kind)] > 0,
        )

    def taps_in_a_call(self, target: TensorSeries) -> int:
        """Return how many times one call of the graph may send this tensor in full."""
        plans = map(self._session.plan_for, range(self.steps_per_call))
        return max(sum(target.series.kind in plan.taps for plan in plans), 1)

    def _is_needed(self) -> bool:
        return self.skips_steps or any(map(self._session.may_tap, KINDS))

    def _table_for_call(self) -> Any:
        """Return the table for the next call. Once recording has ended, it skips every step."""
        self._before_call()
        table = self._try_table()
        return tf.constant(np.zeros((1, _SPEC.shape[1]), np.int64) if table is None else table)

    def _table(self) -> Any:
        session = self._session
        # The shape is fixed, to avoid recompiling. Steps past the table's end tap every kind.
        table = np.ones((max(self.steps_per_call, 30) + 2, _SPEC.shape[1]), np.int64)
        table[:, 1] = 0
        if self._clock_runs:
            self._clock.assign(int(session.steps.state is COMPLETE))
            begun = [session.plan] * (session.steps.next_to_open - session.step)
            plans = begun + session.promise(len(table) - 1 - len(begun))
            for plan, row in zip(plans, table, strict=False):
                is_light = bool(plan.light) and not plan.recorded
                row[:] = plan.recorded, is_light, *(kind in plan.taps for kind in KINDS)
            table[-1, :2] = session.stride, session.step
        return table
