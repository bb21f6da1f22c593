"""The JSON files of a run: ``run.json``, which marks it, and each writer's last word."""

import json
import re
from datetime import UTC, datetime
from typing import Any

from layerscope._errors import FormatError, NotFoundError, RunExistsError, StorageError
from layerscope._store.folder import Folder
from layerscope._store.segments import Origin

FORMAT_VERSION = 1
MANIFEST = "run.json"


def create_run(folder: Folder, meta: dict[str, Any]) -> None:
    """Claim an empty or absent folder for a new run."""
    advice = "Choose a new or empty folder; nothing is ever overwritten."
    taken = RunExistsError(f"{folder.path} already holds a run. {advice}")
    if folder.is_file():
        raise RunExistsError(f"{folder.path} is a file. {advice}")
    manifest = {"format": "layerscope", "format_version": FORMAT_VERSION, "created": _now()}
    try:
        # A writer that died before it had created its run may have left a temporary file.
        entries = [name for name in folder.list() if not re.fullmatch(r"\.\w{32}\.tmp", name)]
        if not entries:
            _write(folder, MANIFEST, manifest | {"meta": meta}, exclusive=True)
    except OSError as error:
        if isinstance(error, FileExistsError) and MANIFEST in folder.list():
            raise taken from None
        raise StorageError(
            f"Cannot create a run at {folder.path}: {error}. Choose a folder that can be written."
        ) from error
    if MANIFEST in entries:
        raise taken
    if entries:
        raise RunExistsError(f"{folder.path} holds other files ({min(entries)!r}). {advice}")


def read_manifest(folder: Folder) -> dict[str, Any]:
    try:
        manifest = _read(folder, MANIFEST)
    except (FileNotFoundError, NotADirectoryError):
        raise NotFoundError(_explain_absence(folder)) from None
    except OSError as error:
        raise StorageError(f"Cannot read the run at {folder.path}: {error}") from error
    except (ValueError, RecursionError):
        manifest = {}
    version = manifest.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise FormatError(
            f"The run at {folder.path} has format version {version}, and this layerscope reads "
            f"up to version {FORMAT_VERSION}. Upgrade layerscope to open it."
        )
    if version != FORMAT_VERSION or not isinstance(manifest.get("meta"), dict):
        raise FormatError(
            f"{folder.path}/{MANIFEST} is damaged, or was not written by layerscope. Any Parquet "
            "files beside it can still be read with DuckDB or pandas."
        )
    return manifest


def write_status(folder: Folder, origin: Origin, status: str, flushes: dict[str, int]) -> None:
    name = f"status/a{origin.attempt:03d}-r{origin.rank:05d}.json"
    _write(folder, name, {"status": status, "closed": _now(), "flushes": flushes})


def read_statuses(folder: Folder) -> dict[Origin, dict[str, Any]]:
    """Return what each writer that has closed left behind; empty where that is unreadable."""
    statuses = {}
    for name in folder.list("status"):
        if match := re.fullmatch(r"a(\d+)-r(\d+)\.json", name):
            try:
                status = _read(folder, f"status/{name}")
            except (OSError, ValueError):
                status = {}
            statuses[Origin(*map(int, match.groups()))] = status
    return statuses


def _explain_absence(folder: Folder) -> str:
    start = f"There is no run at {folder.path}"
    if folder.is_file():
        return f"{start}: it is a file. Give the folder that holds {MANIFEST}."
    try:
        entries = sorted(folder.list())
    except OSError as error:
        return f"{start}: {error}"
    if not entries:
        return f"{start}: the folder is empty or does not exist."
    runs = [name for name in entries[:200] if _holds_run(folder, name)]
    if runs:
        return f"{start}, but there are runs inside it: {', '.join(map(repr, runs[-5:]))}."
    return f"{start}: the folder has no {MANIFEST}. Give the path that was passed to watch()."


def _holds_run(folder: Folder, directory: str) -> bool:
    try:
        folder.open(f"{directory}/{MANIFEST}").close()
    except OSError:
        return False
    return True


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _read(folder: Folder, name: str) -> dict[str, Any]:
    with folder.open(name) as file:
        content = json.loads(file.read())
    return content if isinstance(content, dict) else {}


def _write(folder: Folder, name: str, content: dict[str, Any], exclusive: bool = False) -> None:
    text = json.dumps(content, indent=2, default=str) + "\n"
    with folder.create(name, exclusive=exclusive) as sink:
        sink.write(text.encode())
