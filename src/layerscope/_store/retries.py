"""Rides out an object store's outage, without ever waiting long for a store that is dead."""

import random
import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from obstore.exceptions import BaseError, GenericError

Result = TypeVar("Result")

PATIENCE_SECONDS = 60.0
_LONGEST_PAUSE = 2.0
# Its own generator, since training may depend on the state of the global one.
_jitter = random.Random()


def is_passing(error: Exception) -> bool:
    """Tell whether the same request might work later."""
    status = re.search(r"status code: (\d{3})", str(error))
    if status:
        return status[1] in ("408", "429") or status[1][0] == "5" or "RequestTimeout" in str(error)
    return isinstance(error, GenericError)


class Retrier:
    """Threads share one clock, so an outage is waited out once and not by each call in turn.

    ``probe`` is a request with a short timeout. While the store fails, it goes ahead of each
    real request, whose timeout is long.
    """

    def __init__(self, probe: Callable[[], object]) -> None:
        self._probe = probe
        # By whether the call writes: a full store still answers reads.
        self._failing_since: dict[bool, float] = {}
        self._silence: tuple[float, BaseError] | None = None

    def call(self, request: Callable[[], Result], *, writes: bool) -> Result:
        began, pause = time.monotonic(), 0.1
        while True:
            tried = time.monotonic()
            try:
                if self._failing_since:
                    self._check_for_life()
                result = request()
            except BaseError as error:
                if not is_passing(error):
                    raise
                self._failing_since.setdefault(writes, tried)
                since = min([began, *self._failing_since.copy().values()])
                if time.monotonic() - since > PATIENCE_SECONDS:
                    raise
                time.sleep(pause * _jitter.uniform(0.5, 1))
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                for kind in {False, writes}:
                    self._failing_since.pop(kind, None)
                return result

    def _check_for_life(self) -> None:
        began, silence = time.monotonic(), self._silence
        if silence and began < silence[0]:
            raise silence[1].with_traceback(None)
        try:
            with suppress(FileNotFoundError):
                self._probe()
        except BaseError as error:
            # Its answer stands for as long as it took, so a burst of calls waits only once.
            self._silence = (2 * time.monotonic() - began, error)
            raise
