"""Has the ranks of a job agree on their budget's steps, without any waiting for another.

A collective operation could hang, or fall between the training's own. So the ranks use the job's
key-value store, with one key for each round of a few steps. A round ahead, each rank merges its
wish into that key. Halfway through the round, the first rank to get there seals it. Every rank then
reads the same sealed value, and a wish that came too late counts in the next round.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NamedTuple

from layerscope._record.boundary import ErrorBoundary
from layerscope._store.manifest import Job

# The steps in a round. A large job has longer rounds, since one server answers all its ranks.
_ROUND, _LONG_ROUND, _LARGE_JOB = 4, 32, 64
_KEPT_ROUNDS = 256
_PATIENCE_SECONDS = 2.0
_SEALED = "sealed"


class Wish(NamedTuple):
    """The factor on ``every`` that a rank can afford, and whether it has seen something odd."""

    stride: int
    is_suspicious: bool


class _Request(NamedTuple):
    round: int
    wish: Wish
    seals: bool
    answer: Future[Wish | None]


class RankAgreement:
    """One rank's side of the agreement. Only a thread of its own talks to the store.

    ``find_store`` returns a store like PyTorch's, or None while there is none. It is asked each
    time, since a store that was held on to would keep its port after the process group's end.
    """

    def __init__(
        self, find_store: Callable[[], Any], name: str, job: Job, boundary: ErrorBoundary
    ) -> None:
        self._find_store, self._prefix = find_store, f"layerscope/{job.token}/budget/{name}/"
        self._tidies = job.rank == 0
        self._length = _LONG_ROUND if job.size > _LARGE_JOB else _ROUND
        self._requests: SimpleQueue[_Request | None] = SimpleQueue()
        self._sealing: Future[Wish | None] | None = None
        self._is_stuck = False
        self._try_merge = boundary.sibling().guard("the ranks' common steps", self._merge)
        self._thread = threading.Thread(target=self._run, name="layerscope-ranks", daemon=True)
        self._thread.start()

    def settle(self, step: int, own: Wish) -> Wish | None:
        """Return the job's wish if a round begins with this step. Call it before every step.

        Without an answer from the store, the rank keeps to its own stride, and has no bursts.
        """
        number, place = divmod(step, self._length)
        if place == self._length // 2:
            self._is_stuck = self._sealing is not None and not self._sealing.done()
            if not self._is_stuck:
                self._sealing = self._ask(number + 1, own, True)
        if place or self._sealing is None:
            return None
        is_answered = not self._is_stuck and wait([self._sealing], _PATIENCE_SECONDS).done
        if not is_answered or (agreed := self._sealing.result()) is None:
            return Wish(own.stride, False)
        self._ask(number + 1, Wish(own.stride, own.is_suspicious > agreed.is_suspicious), False)
        return agreed

    def close(self) -> None:
        """End the thread."""
        self._requests.put(None)
        # Python aborts if a thread comes back from PyTorch's C++ while the interpreter ends.
        if not self._is_stuck and threading.current_thread() is not self._thread:
            self._thread.join(_PATIENCE_SECONDS / 4)

    def _ask(self, number: int, wish: Wish, seals: bool) -> Future[Wish | None]:
        self._requests.put(request := _Request(number, wish, seals, Future()))
        return request.answer

    def _run(self) -> None:
        while request := self._requests.get():
            request.answer.set_result(self._try_merge(request))

    def _merge(self, request: _Request) -> Wish | None:
        """Add a wish to its round's, unless that is sealed, and return the round's wish."""
        if (store := self._find_store()) is None:
            return None
        if self._tidies and request.seals:
            with suppress(RuntimeError):  # Not every kind of store can delete.
                store.delete_key(f"{self._prefix}{request.round - _KEPT_ROUNDS}")
        wish, seen = request.wish, ""
        while True:
            wanted = f"{wish.stride},{wish.is_suspicious:d},{_SEALED if request.seals else ''}"
            if wanted == seen:
                return wish
            found = store.compare_set(f"{self._prefix}{request.round}", seen, wanted).decode()
            # The expected value comes back if the key has been deleted.
            if found in (wanted, seen):
                return wish
            stride, is_suspicious, state = found.split(",")
            if state == _SEALED:
                return Wish(int(stride), is_suspicious == "1")
            wish = Wish(max(wish.stride, int(stride)), wish.is_suspicious or is_suspicious == "1")
            seen = found
