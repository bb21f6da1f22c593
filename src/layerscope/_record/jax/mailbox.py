"""Lets a JAX program on an accelerator run its unrecorded steps without calling the host.

Every host callback stops an accelerator until Python has answered. So a recorded step ends by
asking how many of the next are not recorded. Those are *quiet*: they leave their few numbers in an
array on the device, which the host gets with the next callback. It also reads the array when it
catches up, and from a thread of its own, so that a long stride keeps nothing from the run.

The array is of 32-bit words: a header, and then for each message its reader's number and the bits
of its tensors. It is the same on every device and only the program decides by it, so all the
processes of a job take the same branches.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from layerscope._frameworks.patches import Function, Patches, Undo
from layerscope._record.jax.internals import ask_host, tell_host
from layerscope._record.receiver import Receiver
from layerscope._record.steps import COMPLETE

_WORDS = 1 << 18
# The header. `_USED` counts the messages' words, and `_BATCH` how often they were handed over.
# `_CLOCK` is twice the steps since the host was last asked, plus one if the current one is
# complete. The steps are quiet from 2 until it reaches `_RESUME`. `_PHASE` is the number of the
# step that asked, modulo ``every``, and `_LEFT` is the length of the latest message. The rest are
# the recent levels of some messages.
_USED, _BATCH, _CLOCK, _RESUME, _PHASE, _LEFT, _LEVELS = range(7)
_HEADER = 64
# The host's answer is the count of quiet steps, which is less than this, plus the phase times this.
_ANSWER_BASE = 1 << 10
# A level is urgent at this many times its recent peak, of which each step keeps a share.
_TIMES_PEAK, _PEAK_KEPT = 4.0, 0.99

OnHost = Callable[[str, Callable[..., Any]], Callable[..., Any]]


class DeferredMessage(NamedTuple):
    """What a message leaves in a quiet step: the tensors of ``compute()``, for ``reader``.

    One that ``is_light`` is left only in the steps that ``every`` allows. If the ``level`` of its
    tensors leaps or is not finite, the host hears of it as the next step begins.
    """

    reader: Callable[..., None]
    compute: Callable[[], Sequence[Any]]
    is_light: bool = False
    level: Callable[..., Any] | None = None


class Mailbox:
    """The array, the operations that a program applies to it, and the host's reading of it.

    The methods that take a ``state`` are traced as a program is lowered, and return the new one.
    ``on_host`` makes a function fit to be a callback.
    """

    def __init__(self, receiver: Receiver, on_host: OnHost) -> None:
        from layerscope._record.jax import carried_state  # It needs private names.

        self._receiver, self._on_host = receiver, on_host
        self._every = min(receiver.session.options.every, _ANSWER_BASE**2)
        self._state = carried_state.CarriedState(np.zeros(_HEADER + _WORDS, np.uint32))
        self._readers: list[tuple[Callable[..., None], list[Any]]] = []
        # The batch that the host expects, and how many of its words it has read already.
        self._batch = self._read = 0
        self._is_usable = True
        # Of the processes that run one program, JAX calls only that of its first device.
        self._was_asked = False

    def attach(self, replan: Callable[[], None]) -> Undo:
        """Give the array to each program that has messages, start the thread, and return the undo.

        ``replan`` is `end_quiet`, after a wait for the running programs.
        """
        from layerscope._record.jax import carried_state

        def extend(finished: tuple[Any, ...]) -> tuple[Any, ...]:
            was_usable, self._is_usable = self._is_usable, False
            try:
                finished = carried_state.with_state(finished, self._state, self)
                self._is_usable = was_usable
            except carried_state.CannotCarryError:
                pass
            finally:
                # This program's callbacks would overtake the messages that others have left.
                if was_usable and not self._is_usable:
                    replan()
            return finished

        def around(finish: Function, /, *args: Any, **kwargs: Any) -> Any:
            finished = finish(*args, **kwargs)
            return self._receiver.boundary.guard("the quiet steps", extend)(finished) or finished

        (patches := Patches()).wrap(*carried_state.FINISHING, around)
        seconds, stopped = self._receiver.session.flush_seconds, threading.Event()

        def keep_collecting() -> None:
            while not stopped.wait(seconds / 2):
                self.collect()

        def undo() -> None:
            stopped.set()
            patches.undo()

        threading.Thread(target=keep_collecting, name="layerscope-mailbox", daemon=True).start()
        return undo

    def post(
        self, state: Any, message: Callable[[], None], deferred: DeferredMessage | None, opens: bool
    ) -> Any:
        """Store ``deferred`` in a quiet step. Otherwise, or if there is no room, run ``message``.

        With ``opens``, `open_step` comes first. Done apart, it would have XLA copy the array.
        """
        header = self.open_step(state[:_HEADER]) if opens else state[:_HEADER]
        forms = list(jax.eval_shape(deferred.compute)) if deferred else []
        length = 1 + sum(map(_words_in, forms)) if deferred else 0
        no_words = np.zeros(length * (length <= _WORDS), np.uint32)

        def call_host() -> tuple[Any, Any]:
            emptied = self._hand_over(state, header)
            message()
            return emptied.at[_LEFT].set(0), no_words

        if length > _WORDS:
            return _with_header(state, call_host()[0])
        branches = [call_host, lambda: (header.at[_LEFT].set(0), no_words)]
        choice = (_is_quiet(header) & (header[_USED] <= _WORDS - length)).astype(jnp.int32)
        if deferred is None:
            return _with_header(state, jax.lax.switch(choice, branches)[0])
        branches.append(partial(_leave, header, deferred, len(self._readers)))
        self._readers.append((deferred.reader, forms))
        is_allowed = (header[_PHASE] + header[_CLOCK] // 2) % self._every == 0
        choice *= 1 + is_allowed if deferred.is_light else 2
        header, words = jax.lax.switch(choice, branches)
        # If nothing was stored, these are zeros in the empty part.
        start = _HEADER + header[_USED] - header[_LEFT]
        return _with_header(jax.lax.dynamic_update_slice(state, words, [start]), header)

    def open_step(self, state: Any) -> Any:
        """Move the clock on to the next step, if the current one is complete."""
        return state.at[_CLOCK].add(state[_CLOCK] & 1)

    def complete_step(self, state: Any, whether: Any = True) -> Any:
        return state.at[_CLOCK].set(state[_CLOCK] | jnp.any(whether).astype(jnp.uint32))

    def ask_for_quiet(self, state: Any) -> Any:
        """After a step that is not quiet, have the host tell how many of the next ones are."""
        header = state[:_HEADER]

        def ask() -> Any:
            emptied = self._hand_over(state, header)
            answer = ask_host(self._on_host("a step", self._answer)).astype(jnp.uint32)
            phase, steps = jnp.divmod(answer, _ANSWER_BASE)
            return emptied.at[_CLOCK].set(1).at[_RESUME].set(2 + 2 * steps).at[_PHASE].set(phase)

        return _with_header(state, jax.lax.cond(_is_quiet(header), lambda: header, ask))

    def collect(self) -> None:
        """Deliver the messages that finished programs have left. It changes nothing on a device."""
        if self._was_asked:
            # Outside the callbacks' lock, since the read may wait for a program that needs it. A
            # program that has failed is its caller's to report.
            with suppress(RuntimeError):
                state = self._state.read()
                self._on_host("the latest steps", partial(self._deliver, False))(state)

    def end_quiet(self) -> None:
        """Have the next step call the host, since its plan has changed. `collect` comes first."""
        # One process alone may not: its devices would take other branches than the rest.
        if jax.process_count() == 1 and (words := self._state.read())[_RESUME]:
            self._state.array = words = words.copy()
            words[_RESUME] = 0
            self._receiver.session.cancel_promise()

    def _answer(self) -> int:
        session, self._was_asked = self._receiver.session, True
        session.mark_pace()
        if not (self._is_usable and session.steps.state is COMPLETE):
            return 0
        steps = len(session.promise(_ANSWER_BASE, until_needed=True)) - 1
        self._receiver.is_behind |= steps > 0
        return session.step % self._every * _ANSWER_BASE + steps

    def _hand_over(self, state: Any, header: Any) -> Any:
        """Give the host any messages that wait, and return the header of the empty array."""

        def send() -> Any:
            tell_host(self._on_host("the latest steps", partial(self._deliver, True)), state)
            return header.at[_USED].set(0).at[_BATCH].add(1)

        return jax.lax.cond(header[_USED] > 0, send, lambda: header)

    def _deliver(self, is_handed_over: bool, state: NDArray[np.uint32]) -> None:
        batch, used = int(state[_BATCH]), int(state[_USED])
        start = self._read if batch == self._batch else 0
        # While the host read the array, a later program may have handed it over.
        if not is_handed_over and (batch < self._batch or used <= start):
            return
        self._batch, self._read = (batch + 1, 0) if is_handed_over else (batch, used)
        words = state[_HEADER + start : _HEADER + used].copy()
        session = self._receiver.session
        with session.timer.sharing():
            while len(words):
                (reader, forms), words, arrays = self._readers[words[0]], words[1:], []
                for form in forms:
                    own, words = np.split(words, [_words_in(form)])
                    arrays.append(own.view(_stored(form)).astype(form.dtype).reshape(form.shape))
                reader(*arrays)
        session.mark_pace(has_next_begun=is_handed_over)
        if state[_CLOCK] + 1 >= state[_RESUME]:
            session.cancel_promise()


def _leave(header: Any, deferred: DeferredMessage, number: int) -> tuple[Any, Any]:
    """Return the new header, and the words of a message for the reader with this number."""
    tensors = deferred.compute()
    words = jnp.concatenate([jnp.full(1, number, jnp.uint32), *map(_encode, tensors)])
    header = header.at[_USED].add(np.uint32(words.size)).at[_LEFT].set(words.size)
    if deferred.level:
        place = _LEVELS + number % (_HEADER - _LEVELS)
        level, peak = deferred.level(*tensors).astype(jnp.float32), header[place].view(jnp.float32)
        is_urgent = ~jnp.isfinite(level) | ((peak > 0) & (level > _TIMES_PEAK * peak))
        resume = jnp.where(is_urgent, (header[_CLOCK] | 1) + 1, header[_RESUME])
        peak = jnp.where(jnp.isfinite(level), jnp.maximum(level, _PEAK_KEPT * peak), peak)
        header = header.at[_RESUME].set(resume).at[place].set(peak.view(jnp.uint32))
    return header, words


def _is_quiet(header: Any) -> Any:
    return (header[_CLOCK] >= 2) & (header[_CLOCK] < header[_RESUME])


def _with_header(state: Any, header: Any) -> Any:
    return jax.lax.dynamic_update_slice(state, header, [0])


def _stored(tensor: Any) -> Any:
    """Return a dtype of whole words that holds each of a tensor's values exactly."""
    return tensor.dtype if tensor.dtype.itemsize >= 4 else np.dtype(np.float32)


def _words_in(tensor: Any) -> int:
    return int(tensor.size * _stored(tensor).itemsize // 4)


def _encode(tensor: Any) -> Any:
    return jnp.asarray(tensor).astype(_stored(tensor)).reshape(-1).view(jnp.uint32)
