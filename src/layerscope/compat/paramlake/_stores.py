"""Finds a run or a version in a store, which may hold ParamLake's runs beside ours."""

from datetime import UTC, datetime
from typing import Any, NamedTuple

from layerscope._api.run import Run, open_run
from layerscope._errors import NotFoundError, NotRecordedError, UsageError, did_you_mean
from layerscope._store import manifest
from layerscope._store.folder import Folder, open_folder
from layerscope._store.paramlake import arrays, layouts
from layerscope._store.paramlake.contents import Contents
from layerscope.compat.paramlake._native import contents_of

_LONG_AGO = datetime.min.replace(tzinfo=UTC)


class Opened(NamedTuple):
    run_id: str
    contents: Contents
    # Its commits, from the one that is open backwards.
    history: list[dict[str, Any]]


def open_latest(store: Folder, run_id: str | None) -> Opened:
    """Open a run as it is now, whichever way it is stored."""
    name, folder = _runs(store, run_id)[0]
    entries = folder.list()
    if manifest.MANIFEST in entries:
        return Opened(name, contents_of(_open(folder)), [])
    if layouts.is_repository(entries):
        return open_version(store, name, "main")
    return Opened(name, arrays.read_contents(arrays.store_at(folder), folder.path), [])


def open_version(store: Folder, run_id: str | None, version: str) -> Opened:
    """Open a branch, a tag or a commit, in the latest run that has it."""
    if not isinstance(version, str):
        raise UsageError(f"A snapshot's id is a string; got {version!r:.80}.")
    for name, folder in _runs(store, run_id):
        entries = folder.list()
        if manifest.MANIFEST in entries:
            if history := _history(_open(folder), version):
                return Opened(name, contents_of(_open(folder, history[0]["id"])), history)
        elif layouts.is_repository(entries):
            from layerscope._store.paramlake.repository import OldRepository  # Needs Icechunk.

            repository = OldRepository(folder)
            if history := repository.history(version):
                return Opened(name, repository.contents(history[0]["id"]), history)
    raise NotRecordedError(
        f"No run in {store.path} has a commit for {version!r:.80}. get_training_history() lists a "
        "run's snapshots. One without storage_backend='icechunk' has none: use ZarrModelAnalyzer."
    )


def _history(run: Run, version: str) -> list[dict[str, Any]]:
    if run.meta["options"].get("store") != "icechunk":
        return []
    commits = run.versions().to_dict("records")[::-1]
    for place, found in enumerate(commits):
        if version in (found["id"], *found["tags"], *found["branches"]):
            return [
                {"id": c["id"], "message": c["message"], "written_at": c["time"].to_pydatetime()}
                for c in commits[place:]
                if set(found["branches"]) <= set(c["branches"])
            ]
    return []


def _runs(store: Folder, run_id: str | None) -> list[tuple[str, Folder]]:
    """Return the run that was named, or else all, latest first."""
    entries, found = layouts.entries_of(store, ""), {}
    is_single = manifest.MANIFEST in entries or layouts.is_run(entries)
    if is_single or layouts.is_repository(entries):
        found[store.path.rpartition("/")[2]] = store
    for name in () if is_single else entries:
        inside = layouts.entries_of(store, name)
        if manifest.MANIFEST in inside or layouts.is_run(inside):
            found[name] = open_folder(f"{store.path}/{name}", store.storage_options)
    if not found:
        raise NotFoundError(f"There is no run in {store.path}. Give the output_path of a training.")
    if run_id is not None:
        if (run_id := str(run_id)) not in found:
            hint = did_you_mean(run_id, found) or f" It has {', '.join(sorted(found)[-10:])}."
            raise NotFoundError(f"{store.path} has no run {run_id!r}.{hint}")
        return [(run_id, found[run_id])]
    began = {name: _began(folder) for name, folder in found.items()}
    latest = max(began.values())
    tied = [name for name in found if began[name] == latest]
    # Runs are dated to the second.
    first_steps = {name: _first_step_time(found[name]) for name in tied if len(tied) > 1}
    order = sorted(found, key=lambda name: (began[name], first_steps.get(name, 0), name))
    return [(name, found[name]) for name in reversed(order)]


def _began(folder: Folder) -> datetime:
    entries, text = folder.list(), None
    if manifest.MANIFEST in entries:
        text = manifest.read_attempt(folder, 0).created
    elif layouts.is_run(entries):
        text = arrays.read_attributes(arrays.store_at(folder), folder.path).get("timestamp")
    try:
        return datetime.fromisoformat(str(text)).astimezone(UTC)
    except (ValueError, OverflowError):
        return _LONG_AGO


def _first_step_time(folder: Folder) -> float:
    if manifest.MANIFEST not in folder.list():
        return 0
    return float(min(_open(folder).steps()["time"].dropna(), default=0))


def _open(folder: Folder, version: str | None = None) -> Run:
    return open_run(folder.path, storage_options=folder.storage_options, version=version)
