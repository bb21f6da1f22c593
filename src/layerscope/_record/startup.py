"""Starts a session, and chooses the path of its run."""

import os
import platform
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, count
from typing import Any

from layerscope import __version__
from layerscope._record import lifetime
from layerscope._record.adapters import Adapter
from layerscope._record.destination import settle_store
from layerscope._record.options import Options
from layerscope._record.session import Session
from layerscope._store import manifest, opening
from layerscope._store.filesystem.folder import open_folder
from layerscope._store.manifest import ALONE, Job

_RUNS = "layerscope-runs"

# Functions that replace the options of every session that starts, for ``layerscope preflight``.
overrides: list[Callable[[Options], Options]] = []


def start_session(
    adapter: Adapter,
    options: Options,
    optimizer: Any = None,
    *,
    afresh: bool = False,
    home: str = "",
    is_closed_by_trainer: bool = False,
) -> Session:
    """Create or resume a run, hook the adapter's models, and return the open session.

    Any recording that already watches one of the models is closed first.

    Args:
        adapter: The checked models and optimizers.
        options: The checked options.
        optimizer: What ``rec.optimizer`` returns, unless the framework needs a wrapper.
        afresh: Whether a resumed run's description of models and options is replaced.
        home: The folder under which a default path lies, if not the working directory.
        is_closed_by_trainer: Whether a trainer's callback closes it, so that a session that is
            still open at exit has failed.
    """
    for override in overrides:
        options = override(options)
    lifetime.close_watchers_of(adapter.roots)
    if options.resume:
        lifetime.wait_for_garbage()
    description = adapter.describe()
    job = _job() if description["framework"] == "torch" else ALONE
    path = default_path(job, home) if options.path is None else options.path
    options = settle_store(path, options, job)
    meta = {
        **description,
        **({"world_size": job.size} if job.size > 1 else {}),
        "layerscope_version": __version__,
        "python_version": platform.python_version(),
        "options": options.shareable(),
    }
    session = Session(path, options, meta, job, optimizer, is_closed_by_trainer)
    if options.path is None:
        _hide_from_git(os.path.dirname(path))
    session.attach(adapter.watch)
    lifetime.register(session, adapter.roots)
    framework = description["framework"]
    session.hparams.gather(framework, adapter.roots, session.watcher.optimizer_settings)
    if afresh:
        manifest.replace_meta(session.writer.folder, meta)
    return session


def _hide_from_git(runs: str) -> None:
    with suppress(OSError), open(os.path.join(runs, ".gitignore"), "x") as file:
        file.write("*\n")


def default_path(job: Job = ALONE, home: str = "") -> str:
    """Return an unused path under ``layerscope-runs/``, for a run that was given none."""
    if job.size > 1:
        # All ranks must arrive at the same path, so it comes from the job's shared token.
        first = os.path.join(home, _RUNS, job.token)
        return _first_vacant(chain([first], _numbered(first)), None, job)
    # `secrets` leaves the random state that training may depend on untouched.
    return os.path.join(home, _RUNS, time.strftime("%Y%m%d-%H%M%S-") + secrets.token_hex(2))


def resolve_path(options: Options) -> Options:
    """Return the options with an absolute path, for a run that will begin later.

    The working directory may have changed by then. A path in use is refused now, rather than once
    the training has begun.
    """
    if options.path is None:
        open_folder(_RUNS, options.storage_options)  # Refuses options that a folder cannot take.
        return options
    folder = open_folder(options.path, options.storage_options)
    # Whether a job's run is this very job's may not be known before its process group exists.
    taken = manifest.holds_run(folder) and not options.resume
    if taken and "job" not in manifest.read_attempt(folder, 0).writer:
        raise manifest.exists_error(folder)
    return options if folder.remote else options.model_copy(update={"path": folder.path})


def for_next_run(options: Options) -> Options:
    """Return the options for one more run, at a free numbered path: ``a-2`` after ``a``."""
    path = None
    if options.path is not None:
        path = _first_vacant(_numbered(options.path), options.storage_options, _job())
    return options.model_copy(update={"path": path, "resume": False, "start_step": None})


def for_resuming(options: Options, path: str | None, step: int) -> Options:
    """Return the options that go on from a step, in the run at ``path`` if that is given."""
    return options.model_copy(update={"path": path, "resume": path is not None, "start_step": step})


def _numbered(path: str) -> Iterator[str]:
    return (f"{path.rstrip('/')}-{number}" for number in count(2))


def _first_vacant(paths: Iterator[str], storage_options: Any, job: Job) -> str:
    """Return the first path that holds no run, or this job's run that this rank has not joined."""
    return next(p for p in paths if opening.is_vacant(open_folder(p, storage_options), job))


def _job() -> Job:
    """Return this process's distributed PyTorch job, without importing PyTorch."""
    if "torch" not in sys.modules:
        return ALONE
    from layerscope._record.torch.distributed.job import current_job

    return current_job()
