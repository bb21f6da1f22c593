"""Lets a step end, and a checkpoint be written, before Ctrl-C or SIGTERM takes effect."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def held_signals() -> Iterator[list[int]]:
    """Yield a list that gains the first such signal. A second one acts at once."""
    held: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    before = {n: was for n in numbers if (was := signal.getsignal(n)) not in (None, signal.SIG_IGN)}

    def release() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def hold(number: int, _: object) -> None:
        held.append(number)
        release()

    for number in before:
        signal.signal(number, hold)
    try:
        yield held
    finally:
        release()
    if held:
        signal.raise_signal(held[0])
