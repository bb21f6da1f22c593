"""Starts recordings for callers that choose the adapter, and may need more than one run."""

import platform
from itertools import count

from layerscope import __version__
from layerscope._api.watch import Subject, new_path
from layerscope._record import lifetime
from layerscope._record.destination import settle_store
from layerscope._record.options import Options
from layerscope._record.session import Session
from layerscope._store import manifest
from layerscope._store.folder import open_folder


def begin(subject: Subject, options: Options, *, afresh: bool = False) -> Session:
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
    session.watcher = subject.watch(session)
    lifetime.register(session, subject.roots)
    if afresh:
        manifest.replace_meta(session.writer.folder, meta)
    return session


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
