"""The recordings that are open in this process, and their end when it exits or forks."""

import atexit
import multiprocessing.util
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from layerscope._record.session import Session


class _Entry(NamedTuple):
    models: list[object]
    # The uncaught exception, if any, that an interactive interpreter had already survived.
    earlier_failure: object


_open: dict[Session, _Entry] = {}
# Each is told of every recording that begins.
listeners: list[Callable[[Session], object]] = []


def register(session: Session, models: Iterable[object]) -> None:
    if not _open:
        # Last in, first out: registered now, these run before the libraries we need shut down.
        atexit.unregister(_close_all)
        atexit.register(_close_all)
        # A multiprocessing child leaves without running `atexit`.
        multiprocessing.util.Finalize(None, _close_all, exitpriority=100)
    _open[session] = _Entry(list(models), _last_failure())
    for listener in listeners:
        listener(session)


def close(session: Session, status: str = "finished") -> None:
    if _open.pop(session, None) is not None:
        session.close(status)


def status_after(error: BaseException | None) -> str:
    clean = error is None or (isinstance(error, SystemExit) and not error.code)
    return "finished" if clean else "failed"


def close_watchers_of(models: Iterable[object]) -> None:
    for session in watchers_of(models):
        close(session)


def watchers_of(models: Iterable[object]) -> list[Session]:
    identities = set(map(id, models))
    return [
        session
        for session, entry in list(_open.items())
        if not identities.isdisjoint(map(id, entry.models))
    ]


def is_open(session: Session) -> bool:
    return session in _open


@contextmanager
def suspended() -> Iterator[None]:
    """Keep whatever runs inside out of every open recording."""
    sessions = [session for session in _open if session.boundary.open]
    # Steps that are still running in the background belong in their run.
    for session in sessions:
        session.catch_up()
    for session in sessions:
        session.boundary.open = False
    try:
        yield
    finally:
        for session in sessions:
            session.boundary.open = session in _open


def _last_failure() -> object:
    return getattr(sys, "last_value", None)


def _close_all() -> None:
    # One that raises a NonFiniteError of its last step must not keep the others open.
    with ExitStack() as closing:
        for session, entry in reversed(_open.items()):
            clean = _last_failure() is entry.earlier_failure
            closing.callback(close, session, "finished" if clean else "failed")


def _disown() -> None:
    """A forked child has copies of the hooks, but the run belongs to its parent."""
    for session in _open:
        session.boundary.open = False
    _open.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
