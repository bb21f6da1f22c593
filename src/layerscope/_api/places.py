"""Begins a recording, and chooses the place of each."""

import os
import platform
import secrets
import time
from collections.abc import Sequence
from itertools import count
from typing import Any, Protocol

from layerscope import __version__
from layerscope._record import lifetime
from layerscope._record.destination import settle_store
from layerscope._record.options import Options
from layerscope._record.session import Session, Watcher
from layerscope._store import manifest
from layerscope._store.folder import open_folder


class Subject(Protocol):
    """Models and optimizers that their framework's adapter has checked."""

    roots: Sequence[object]

    def describe(self) -> dict[str, Any]: ...

    def watch(self, session: Session) -> Watcher: ...


def begin(
    subject: Subject, options: Options, optimizer: Any = None, *, afresh: bool = False
) -> Session:
    """With ``afresh``, a resumed run is described anew."""
    lifetime.close_watchers_of(subject.roots)
    place = new_path() if options.path is None else options.path
    options = settle_store(place, options)
    meta = {
        **subject.describe(),
        "layerscope_version": __version__,
        "python_version": platform.python_version(),
        "options": options.shareable(),
    }
    session = Session(place, options, meta)
    session.optimizer = optimizer
    session.watcher = subject.watch(session)
    lifetime.register(session, subject.roots)
    if afresh:
        manifest.replace_meta(session.writer.folder, meta)
    return session


def new_path() -> str:
    # `secrets` leaves the random state that training may depend on untouched.
    return os.path.join("layerscope-runs", time.strftime("%Y%m%d-%H%M%S-") + secrets.token_hex(2))


def choose(options: Options) -> Options:
    """Fix the place of a run that will begin later, perhaps in another working directory.

    A path in use is refused now, rather than once the training has begun.
    """
    path = new_path() if options.path is None else options.path
    folder = open_folder(path, options.storage_options)
    if manifest.holds_run(folder) and not options.resume:
        raise manifest.taken(folder)
    return options if folder.remote else options.model_copy(update={"path": folder.path})


def beside(options: Options) -> Options:
    """Return the options for one more run: ``runs/a-2`` after ``runs/a``."""
    path = None
    if options.path is not None:
        paths = (f"{options.path.rstrip('/')}-{number}" for number in count(2))
        path = next(
            path
            for path in paths
            if not manifest.holds_run(open_folder(path, options.storage_options))
        )
    return options.model_copy(update={"path": path, "resume": False, "start_step": None})


def continued(options: Options, path: str | None, step: int) -> Options:
    """Return the options that go on from this step, in the run at this path if there is one."""
    return options.model_copy(update={"path": path, "resume": path is not None, "start_step": step})
