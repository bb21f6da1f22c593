"""Keeps Zarr keys in an Icechunk repository. Each commit names the indexes that it brings."""

import itertools
import json
import threading
import uuid
import warnings

from zarr.core.buffer import cpu, default_buffer_prototype

from layerscope._errors import LayerscopeWarning, StorageError, UsageError
from layerscope._store.folder import Folder
from layerscope._store.segments import Origin
from layerscope._store.tensors.backend import Backend, index_file
from layerscope._store.tensors.icechunk_calls import icechunk, in_forked_child, settle
from layerscope._store.tensors.icechunk_names import check_name
from layerscope._store.tensors.icechunk_repo import Contents, Repository
from layerscope._store.tensors.icechunk_versions import require_repository, resolve
from layerscope._store.tensors.settings import SnapshotSettings

# Icechunk refuses a commit that changes nothing, as a snapshot of unchanged tensors would be.
_STAMP = "_commit/zarr.json"
# The slowest link that is still waited for.
_BYTES_PER_SECOND = 1 << 18
_SECONDS_PER_KEY = 0.05


def check(folder: Folder, settings: SnapshotSettings, start_step: int | None) -> None:
    """Refuse what ``open_for_writing`` would, before a new attempt has changed the run."""
    _check_settings(settings)
    if repository := Repository.open(folder):
        _find_base(repository, settings.branch, start_step)


def open_for_writing(
    folder: Folder, origin: Origin, settings: SnapshotSettings, start_step: int
) -> Backend:
    _check_settings(settings)
    repository = Repository.open_or_create(folder)
    base = _find_base(repository, settings.branch, start_step)
    repository.note_branch(origin.attempt, settings.branch)
    if base is not None:
        repository.point_branch(settings.branch, base)
    return _Writer(repository, origin.attempt, settings)


def open_for_reading(folder: Folder, version: str | None) -> Backend:
    return _Reader(folder, version)


def _check_settings(settings: SnapshotSettings) -> None:
    check_name(settings.branch, "branch")
    if settings.max_bytes is not None:
        raise UsageError(
            "Icechunk keeps every version, so max_snapshot_bytes could free no space. "
            'Leave it out, or use store="zarr".'
        )


def _find_base(repository: Repository, branch: str, start_step: int | None) -> str | None:
    """Return the commit to start a branch from, or None if the run is on that branch already."""
    current = repository.latest_branch()
    if branch == current:
        return None
    if branch in repository.tag_names():
        raise UsageError(f"{branch!r} is a tag of this run. Choose another name for the branch.")
    history = list(repository.ancestry(repository.tip(current)))
    # A commit of several snapshots may also hold later ones, which readers hide.
    kept = list(
        itertools.dropwhile(
            lambda commit: (
                commit.parent is not None
                and start_step is not None
                and (commit.contents is None or commit.contents.first_step > start_step)
            ),
            history,
        )
    )
    if branch in repository.branch_names() and repository.tip(branch) not in {c.id for c in kept}:
        raise UsageError(
            f"This run has gone on from branch {branch!r} to {current!r}, and a resume continues "
            f"the latest attempt. Pass branch={current!r}, or a new name to fork from it."
        )
    return kept[0].id


async def _get(session: icechunk.Session, key: str) -> bytes | None:
    value = await session.store.get(key, default_buffer_prototype())
    return None if value is None else value.to_bytes()


async def _set(session: icechunk.Session, key: str, data: bytes | None) -> None:
    if data is None:
        await session.store.delete(key)
    else:
        await session.store.set(key, cpu.Buffer.from_bytes(data))


def _read(repository: Repository, session: icechunk.Session, key: str) -> bytes:
    if (data := repository.call(lambda: _get(session, key), 60)) is None:
        raise FileNotFoundError(f"{key} is not in the repository of {repository.folder.path}")
    return data


class _Reader:
    """Shows one commit. For a branch or the whole run, ``index_names`` moves on to the newest."""

    def __init__(self, folder: Folder, version: str | None) -> None:
        self._folder = folder
        self._repository = None if version is None else require_repository(folder)
        self._version = resolve(self._repository, version) if self._repository and version else None
        self._session: icechunk.Session | None = None
        self._names: list[str] = []

    def read(self, key: str) -> bytes:
        if self._session is None:
            self.index_names()
        if self._repository is None or self._session is None:
            raise FileNotFoundError(f"{self._folder.path} has no repository")
        return _read(self._repository, self._session, key)

    def index_names(self) -> list[str]:
        repository = self._repository = self._repository or Repository.open(self._folder)
        if repository is None:
            return []
        if self._version is None:
            commit = repository.tip(repository.latest_branch())
        elif self._version.branch:
            commit = repository.tip(self._version.branch)
        else:
            commit = self._version.commit
        if self._session is None or self._session.snapshot_id != commit:
            names = list(repository.index_names(commit))
            self._session, self._names = repository.reading(commit), names
        return list(self._names)

    def read_index(self, name: str) -> bytes:
        return self._folder.read(index_file(name))

    def write(self, key: str, data: bytes) -> None:
        raise self._read_only()

    def delete(self, key: str) -> None:
        raise self._read_only()

    def publish(self, name: str, index: bytes, step: int, tag: str | None) -> None:
        raise self._read_only()

    def retract(self, name: str) -> None:
        raise self._read_only()

    def flush(self) -> None:
        """Nothing is ever written."""

    def close(self) -> None:
        """No file is held open."""

    def _read_only(self) -> StorageError:
        return StorageError(f"The run at {self._folder.path} was opened for reading.")


class _Writer:
    """Chunks and indexes are stored at once, so only their names wait for the commit."""

    def __init__(self, repository: Repository, attempt: int, settings: SnapshotSettings) -> None:
        self._repository, self._attempt, self._settings = repository, attempt, settings
        self._open_session: icechunk.Session | None = None
        self._opening = threading.Lock()
        self._changed: dict[str, None] = {}
        self._published: dict[str, int] = {}
        self._retracted: list[str] = []
        self._step = 0
        # A step can have several commits, and its tag goes on the last.
        self._untagged: tuple[int, str] | None = None

    @property
    def _session(self) -> icechunk.Session:
        """A commit ends its session. Opening the next can fail, so it waits until needed."""
        with self._opening:
            if self._open_session is None:
                branch = self._settings.branch
                self._open_session = self._repository.call(lambda: self._repository.writing(branch))
            return self._open_session

    def write(self, key: str, data: bytes) -> None:
        self._change(key, data)

    def read(self, key: str) -> bytes:
        return _read(self._repository, self._session, key)

    def delete(self, key: str) -> None:
        self._change(key, None)

    def publish(self, name: str, index: bytes, step: int, tag: str | None) -> None:
        self._repository.folder.write(index_file(name), index)
        self._published[name] = step
        settings = self._settings
        if not (tag or settings.tag_snapshots or len(self._published) >= settings.commit_every):
            return
        try:
            commit = self._commit()
        except OSError:
            del self._published[name]  # The caller takes this snapshot as lost.
            raise
        if tag:
            self._tag(tag, commit, asked=True)
        if settings.tag_snapshots:
            if self._untagged and self._untagged[0] != step:
                self._tag_step()
            self._untagged = (step, commit)

    def retract(self, name: str) -> None:
        # The file stays, for the versions that hold it.
        self._retracted.append(name)

    def index_names(self) -> list[str]:
        committed = self._repository.index_names(self._session.snapshot_id)
        return list((committed | set(self._published)) - set(self._retracted))

    def read_index(self, name: str) -> bytes:
        return self._repository.folder.read(index_file(name))

    def flush(self) -> None:
        if self._published or self._retracted:
            self._commit()
        self._tag_step()

    def close(self) -> None:
        if not in_forked_child():
            try:
                self.flush()
            finally:
                settle()

    def _change(self, key: str, data: bytes | None) -> None:
        session, seconds = self._session, len(data or b"") / _BYTES_PER_SECOND
        self._repository.call(lambda: _set(session, key, data), seconds)
        self._changed[key] = None

    def _commit(self) -> str:
        steps = list(self._published.values()) or [self._step]
        first, last = min(steps), max(steps)
        contents = Contents(self._attempt, first, last, list(self._published), self._retracted)
        stamp = {"zarr_format": 3, "node_type": "group", "attributes": {"id": uuid.uuid4().hex}}
        self.write(_STAMP, json.dumps(stamp).encode())
        message = f"Step {last}" if first == last else f"Steps {first} to {last}"
        repository, branch, tries = self._repository, self._settings.branch, itertools.count()

        async def landed() -> str | None:
            """A commit can succeed with only its answer lost."""
            tip, latest = await repository.tip_contents(branch)
            return tip if latest == contents else None

        async def commit() -> str:
            if next(tries) and (tip := await landed()):
                return tip
            try:
                return await self._session.commit_async(message, contents.as_metadata())
            except icechunk.ConflictError:
                if tip := await landed():
                    return tip
            await self._move_to_tip()
            return await self._session.commit_async(message, contents.as_metadata())

        with repository.lock():
            commit_id = repository.call(commit, len(self._changed) * _SECONDS_PER_KEY)
        self._changed, self._published, self._retracted, self._step = {}, {}, [], last
        self._open_session = None
        return commit_id

    async def _move_to_tip(self) -> None:
        """Repeat the changes after someone else's commit. No other writer has these arrays."""
        session = await self._repository.writing(self._settings.branch)
        for key in list(self._changed):
            await _set(session, key, await _get(self._session, key))
        self._open_session = session

    def _tag_step(self) -> None:
        if self._untagged:
            (step, commit), self._untagged = self._untagged, None
            self._tag(f"step-{step}", commit, asked=False)

    def _tag(self, name: str, commit: str, asked: bool) -> None:
        """The snapshot is safe by now, so a failure here is only a warning."""
        try:
            check_name(name, "tag")
            branches = self._repository.branch_names()
            numbered = (f"{name}.{number}" for number in itertools.count(2))
            given = next(
                tag
                for tag in itertools.chain([name], numbered)
                if tag not in branches and self._repository.add_tag(tag, commit)
            )
        except (OSError, UsageError) as error:
            problem = f"It has no tag {name!r}: {error}"
        else:
            if given == name or not asked:
                return
            problem = f"The name {name!r} is taken, and a tag never moves, so its tag is {given!r}."
        message = f"The snapshot was kept as version {commit}. {problem}"
        warnings.warn(message, LayerscopeWarning, stacklevel=2)
