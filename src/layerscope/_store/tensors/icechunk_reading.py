"""Reads Zarr keys and indexes from one commit of an Icechunk repository."""

from zarr.core.buffer import default_buffer_prototype

from layerscope._store.folder import Folder
from layerscope._store.tensors.backend import index_file
from layerscope._store.tensors.icechunk_calls import icechunk
from layerscope._store.tensors.icechunk_repo import Repository
from layerscope._store.tensors.icechunk_versions import require_repository, resolve


async def get_key(session: icechunk.Session, key: str) -> bytes | None:
    value = await session.store.get(key, default_buffer_prototype())
    return None if value is None else value.to_bytes()


def read_key(repository: Repository, session: icechunk.Session, key: str) -> bytes:
    if (data := repository.call(lambda: get_key(session, key), 60)) is None:
        raise FileNotFoundError(f"{key} is not in the repository of {repository.folder.path}")
    return data


class Reader:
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
        return read_key(self._repository, self._session, key)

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
