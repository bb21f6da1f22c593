"""Reads and writes a run's JSON files.

run.json                 the manifest, which creates the run and its attempt 0
attempts/a001.json       the same content, for each later attempt
ranks/a000-r00000.json   written by each rank of a job as it joins an attempt
status/a000-r00000.json  written by each writer as it closes
"""

import json
import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from layerscope._errors import FormatError, NotFoundError, RunExistsError, StorageError
from layerscope._store.filesystem.folder import Folder
from layerscope._store.paramlake import layouts
from layerscope._store.tables.segments import Origin
from layerscope._util import atomic_write


class Job(NamedTuple):
    """A process's place in a distributed job, all of whose ranks write one run."""

    rank: int = 0
    size: int = 1
    # Identifies the job: the same on all its ranks, and safe to use as a folder's name.
    token: str = ""


ALONE = Job()


FORMAT_VERSION = 2
MANIFEST = "run.json"
LOCK = ".lock"
# The defaults of format 1.
_FIRST_DEFAULTS = {"max_bytes": 10**10, "max_snapshot_bytes": None}
_ADVICE = "Choose a new or empty folder; nothing is ever overwritten."


class Attempt(NamedTuple):
    """What a run stores about one attempt: where it starts, and which process made it."""

    number: int
    # None if its file is damaged.
    start_step: int | None
    created: str | None
    writer: dict[str, Any]
    world_size: int = 1


def holds_run(folder: Folder) -> bool:
    """Return True for a folder with a run, and False for one in which a run can be created.

    Raises RunExistsError for a file, or for a folder that holds something else.
    """
    if folder.is_file():
        raise RunExistsError(f"{folder.path} is a file. {_ADVICE}")
    # A writer that died before it had created its run may have left these.
    entries = [
        n for n in folder.list() if n != LOCK and not atomic_write.TEMPORARY_NAME.fullmatch(n)
    ]
    # A listing can miss the manifest of a run that another rank is just creating.
    if entries and MANIFEST not in entries and MANIFEST not in folder.list():
        raise RunExistsError(f"{folder.path} holds other files ({min(entries)!r}). {_ADVICE}")
    return bool(entries)


def exists_error(folder: Folder) -> RunExistsError:
    """Return the error for starting a new run where there already is one."""
    return RunExistsError(
        f"{folder.path} already holds a run. {_ADVICE} To continue that run, pass resume=True, "
        "or --resume on the command line."
    )


def attempt_name(number: int) -> str:
    """Return the name of the file that starts an attempt."""
    return f"attempts/a{number:03d}.json" if number else MANIFEST


def add_attempt(
    folder: Folder, number: int, start_step: int, writer: dict[str, Any], meta: dict[str, Any]
) -> bool:
    """Create an attempt's file, and return False if another writer created it first.

    Attempt 0 creates the run.
    """
    content = {"format": "layerscope", "format_version": FORMAT_VERSION, "created": _now()}
    content |= {"start_step": start_step, "writer": writer, "meta": meta}
    return _write_once(folder, attempt_name(number), content)


def replace_meta(folder: Folder, meta: dict[str, Any]) -> None:
    """Replace the ``meta`` of run.json. This is for a run whose first attempt recorded no step."""
    _write(folder, MANIFEST, read_manifest(folder) | {"meta": meta})


def later_attempts(folder: Folder) -> set[int]:
    """Return the numbers of the attempts after the first."""
    matches = (re.fullmatch(r"a(\d+)\.json", name) for name in folder.list("attempts"))
    return {int(match[1]) for match in matches if match}


def read_attempt(folder: Folder, number: int) -> Attempt:
    """Read an attempt's file. If it is damaged or absent, the attempt has no ``start_step``."""
    content = _read_or_empty(folder, attempt_name(number))
    _refuse_newer(folder, content.get("format_version"))
    return parse_attempt(number, content)


def identity_of(folder: Folder, number: int) -> str | None:
    """Return a text that tells an attempt from those of all other runs, or None if it is absent."""
    try:
        attempt = parse_attempt(number, _read(folder, attempt_name(number)))
    except (FileNotFoundError, NotADirectoryError, ValueError, RecursionError):
        return None
    return f"{attempt.created} {attempt.writer.get('token')}"


def given_caps(folder: Folder) -> dict[str, int | None]:
    """Return the ``max_bytes`` and ``max_snapshot_bytes`` that the run's user set most recently."""
    caps: dict[str, int | None] = {}
    for number in sorted({0, *later_attempts(folder)}, reverse=True):
        content = _read_or_empty(folder, attempt_name(number))
        meta = content.get("meta")
        options = meta.get("options") if isinstance(meta, dict) else None
        if not isinstance(options, dict):
            continue
        for name, first_default in _FIRST_DEFAULTS.items():
            cap = options.get(name)
            # Format 1 stored its defaults as if the user had given them, so they are skipped.
            if content.get("format_version") != 1 or cap != first_default:
                caps.setdefault(name, cap if isinstance(cap, int) and cap > 0 else None)
        if len(caps) == len(_FIRST_DEFAULTS):
            break
    return caps


def parse_attempt(number: int, content: dict[str, Any]) -> Attempt:
    """Return the `Attempt` that a file's content describes, ignoring values of the wrong type."""
    start, writer = content.get("start_step"), content.get("writer")
    meta = content.get("meta")
    world_size = meta.get("world_size") if isinstance(meta, dict) else None
    return Attempt(
        number,
        start if isinstance(start, int) and start >= 0 else None,
        content.get("created"),
        writer if isinstance(writer, dict) else {},
        world_size if isinstance(world_size, int) and world_size > 1 else 1,
    )


def read_manifest(folder: Folder) -> dict[str, Any]:
    """Return the content of run.json, or raise an error that says why there is no usable run."""
    try:
        manifest = _read(folder, MANIFEST)
    except (FileNotFoundError, NotADirectoryError):
        raise NotFoundError(_explain_absence(folder)) from None
    except OSError as error:
        raise StorageError(f"Cannot read the run at {folder.path}: {error}") from error
    except (ValueError, RecursionError):
        manifest = {}
    version = manifest.get("format_version")
    _refuse_newer(folder, version)
    if version not in range(1, FORMAT_VERSION + 1) or not isinstance(manifest.get("meta"), dict):
        raise FormatError(
            f"{folder.path}/{MANIFEST} is damaged, or was not written by layerscope. Any Parquet "
            "files beside it can still be read with DuckDB or pandas."
        )
    return manifest


def store_of(manifest: dict[str, Any]) -> str:
    """Return where a run keeps its snapshots: "zarr" or "icechunk"."""
    return str(manifest["meta"].get("options", {}).get("store", "zarr"))


def write_status(
    folder: Folder,
    origin: Origin,
    status: str,
    flushes: dict[str, int],
    error: str | None = None,
    snapshot_steps: Sequence[int | None] = (),
) -> None:
    """Write the file that says that a writer has closed, and how.

    ``flushes`` has each table's number of flushes, and ``snapshot_steps`` the step of each snapshot
    index. Readers use them to notice missing files.
    """
    content: dict[str, Any] = {"status": status, "closed": _now(), "flushes": flushes}
    if error is not None:
        content["error"] = error
    if snapshot_steps:
        content["snapshots"] = snapshot_steps
    _write(folder, _name_in("status", origin), content)


def read_statuses(
    folder: Folder, known: dict[Origin, dict[str, Any]]
) -> dict[Origin, dict[str, Any]]:
    """Return the status of each writer that has closed, or {} for one that cannot be read.

    Those in ``known`` are not read again.
    """
    return {
        origin: known.get(origin) or _read_or_empty(folder, _name_in("status", origin))
        for origin in origins_in(folder, "status")
    }


def join(folder: Folder, origin: Origin, writer: dict[str, Any]) -> bool:
    """Record that a rank of a job takes part in an attempt. Return False if it already does."""
    return _write_once(folder, _name_in("ranks", origin), writer)


def joined(folder: Folder) -> set[Origin]:
    """Return each attempt and rank that has joined. A run of a single process has none."""
    return origins_in(folder, "ranks")


def unclosed_writers(folder: Folder, attempt: int, rank: int | None) -> Iterator[dict[str, Any]]:
    """Yield the stored writer of each rank that joined an attempt and has left no status.

    With a ``rank``, yield only that one's.
    """
    for origin in sorted(joined(folder) - origins_in(folder, "status")):
        if origin.attempt == attempt and rank in (None, origin.rank):
            yield _read_or_empty(folder, _name_in("ranks", origin))


def _name_in(directory: str, origin: Origin) -> str:
    return f"{directory}/{origin.name}.json"


def origins_in(folder: Folder, directory: str) -> set[Origin]:
    """Return the writers that have a JSON file in one of the run's directories."""
    matches = (re.fullmatch(r"a(\d+)-r(\d+)\.json", name) for name in folder.list(directory))
    return {Origin(*map(int, match.groups())) for match in matches if match}


def _refuse_newer(folder: Folder, version: object) -> None:
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise FormatError(
            f"The run at {folder.path} has format version {version}, and this layerscope reads "
            f"up to version {FORMAT_VERSION}. Upgrade layerscope to open it."
        )


def _explain_absence(folder: Folder) -> str:
    """Return the message for a path that holds no run, with a hint from what it does hold."""
    start = f"There is no run at {folder.path}"
    if folder.is_file():
        return f"{start}: it is a file. Give the folder that holds {MANIFEST}."
    try:
        entries = sorted(folder.list())
    except OSError as error:
        return f"{start}: {error}"
    if not entries:
        return f"{start}: the folder is empty or does not exist."
    runs = [name for name in entries[:200] if _has_manifest(folder, name)]
    if runs:
        return f"{start}, but there are runs inside it: {', '.join(map(repr, runs[-5:]))}."
    if layouts.is_store(folder):
        return (
            f"{start}: it is a ParamLake store. Open it with the analyzers of "
            "layerscope.compat.paramlake, or make a run of it: layerscope convert STORE RUN"
        )
    return f"{start}: the folder has no {MANIFEST}. Give the path that was passed to watch()."


def _has_manifest(folder: Folder, directory: str) -> bool:
    try:
        folder.open(f"{directory}/{MANIFEST}").close()
    except OSError:
        return False
    return True


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _read(folder: Folder, name: str) -> dict[str, Any]:
    content = json.loads(folder.read(name))
    return content if isinstance(content, dict) else {}


def _read_or_empty(folder: Folder, name: str) -> dict[str, Any]:
    try:
        return _read(folder, name)
    except (OSError, ValueError, RecursionError) as error:
        # An unreachable store does not mean that the file is damaged.
        if isinstance(error, StorageError):
            raise
        return {}


def _write(folder: Folder, name: str, content: dict[str, Any], exclusive: bool = False) -> None:
    text = json.dumps(content, indent=2, default=str) + "\n"
    folder.write(name, text.encode(), exclusive=exclusive)


def _write_once(folder: Folder, name: str, content: dict[str, Any]) -> bool:
    """Create a JSON file, and return False if it already exists."""
    try:
        _write(folder, name, content, exclusive=True)
    except FileExistsError:
        return False
    return True
