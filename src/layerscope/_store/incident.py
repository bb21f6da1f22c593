"""An incident's file: one uncompressed npz of arrays, with a JSON description inside it."""

import json
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerscope._errors import FormatError, LayerscopeError
from layerscope._store.folder import Folder
from layerscope._store.reader import RunReader
from layerscope._store.segments import Origin
from layerscope._summary.formats import CODES, numpy_dtype

_DIRECTORY = "incidents"
_DESCRIPTION = "incident.json"
_DAMAGE = (zipfile.BadZipFile, EOFError, LookupError, MemoryError, OSError, TypeError, ValueError)


def write_incident(
    folder: Folder,
    origin: Origin,
    description: Mapping[str, Any],
    arrays: Iterable[tuple[str, NDArray[Any]]],
) -> None:
    """The arrays are asked for one at a time, so that only one need be in host memory."""
    name = f"{_DIRECTORY}/{origin.name}.npz"
    formats = {}
    with folder.create(name) as sink, zipfile.ZipFile(sink, "w") as archive:
        for key, array in arrays:
            if array.dtype.name.startswith(("bfloat", "float8")):
                # The npy format has no name for these, so their bits are stored.
                formats[key], array = array.dtype.name, array.view(f"u{array.itemsize}")
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
        archive.writestr(_DESCRIPTION, json.dumps({**description, "formats": formats}))


class StoredIncident:
    def __init__(self, folder: Folder, name: str) -> None:
        self._folder, self._name = folder, name
        with self._open() as archive:
            self.description: dict[str, Any] = json.loads(archive.read(_DESCRIPTION))
            self.step = int(self.description["step"])
            self.cause = str(self.description["cause"])
            self.notes = [str(note) for note in self.description["notes"]]
            self.calls: list[dict[str, Any]] = list(self.description["calls"])
            # The key of each weight's and buffer's array, by its name.
            self.state: dict[str, str] = dict(self.description["state"])
            self.has_weights = bool(self.description["has_weights"])

    def array(self, key: str) -> NDArray[Any]:
        with self._open() as archive, archive.open(f"{key}.npy") as member:
            array: NDArray[Any] = np.lib.format.read_array(member, allow_pickle=False)
            name = self.description["formats"].get(key)
            return array.view(numpy_dtype(name)) if name in CODES else array

    @contextmanager
    def _open(self) -> Iterator[zipfile.ZipFile]:
        try:
            with self._folder.open(self._name) as file, zipfile.ZipFile(file) as archive:
                if any(member.compress_type for member in archive.infolist()):
                    raise ValueError("it is compressed")
                yield archive
        except _DAMAGE as error:
            if isinstance(error, LayerscopeError):
                raise
            raise FormatError(
                f"The incident {self._folder.path}/{self._name} is damaged ({error}). "
                "Copy the file again, or delete it; the rest of the run does not need it."
            ) from error


def find_incident(reader: RunReader) -> StoredIncident | None:
    """Return the earliest incident among the steps that the reader shows."""
    cutoff, found = reader.attempts.cutoffs(), []
    for name in sorted(reader.folder.list(_DIRECTORY)):
        match = re.fullmatch(r"a(\d+)-r(\d+)\.npz", name)
        if match and reader.rank in (None, int(match[2])):
            incident = StoredIncident(reader.folder, f"{_DIRECTORY}/{name}")
            hidden_from = cutoff(int(match[1]))
            if (hidden_from is None or incident.step < hidden_from) and (
                reader.last_step is None or incident.step <= reader.last_step
            ):
                found.append(incident)
    # The rank on which it began saw it sooner than those that only received its gradients.
    return min(found, key=lambda i: (i.step, i.cause in ("gradient", "update")), default=None)
