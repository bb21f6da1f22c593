"""Opens zip archives, which npz, PyTorch and Keras files all are."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from layerscope._errors import LayerscopeError
from layerscope._files.limits import check_archive, damaged

_FAULTS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError)


@contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except LayerscopeError:
        raise
    except _FAULTS as error:
        raise damaged(path, str(error) or "it ends early") from error


def open_archive(path: Path) -> zipfile.ZipFile:
    with reporting_damage(path):
        if not zipfile.is_zipfile(path):
            raise damaged(path, "the list of contents at the archive's end is missing")
        archive = zipfile.ZipFile(path)
    check_archive(archive, path)
    return archive
