"""Starts an attempt: the first of a new run, or the next of one that is resumed."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from layerscope._errors import LayerscopeError, StorageError
from layerscope._store import claims, manifest, parquet, segments
from layerscope._store.claims import Claim
from layerscope._store.columns import to_numpy
from layerscope._store.folder import Folder
from layerscope._store.planning import Written
from layerscope._store.reader import RunReader
from layerscope._store.segments import Origin, Segment
from layerscope._store.tables import SCHEMAS


class Opening(NamedTuple):
    claim: Claim
    attempt: int
    start_step: int
    # Of the run as it was first created.
    meta: dict[str, Any]


def begin(folder: Folder, meta: dict[str, Any], resume: bool, start_step: int | None) -> Opening:
    try:
        if manifest.holds_run(folder):
            if not resume:
                raise manifest.taken(folder)
            # Refused for its format, a run is left untouched.
            manifest.read_manifest(folder)
        with ExitStack() as on_failure:
            claim = Claim(folder)
            on_failure.callback(claim.release)
            # Asked again, now that no other local writer can be creating it.
            if resume and manifest.holds_run(folder):
                opening = _resume(folder, claim, meta, start_step)
            else:
                opening = Opening(claim, 0, start_step or 0, meta)
                if not manifest.add_attempt(folder, 0, opening.start_step, claim.writer, meta):
                    raise claims.in_use(folder) if resume else manifest.taken(folder)
            on_failure.pop_all()
    except OSError as error:
        if isinstance(error, LayerscopeError):
            raise
        raise StorageError(
            f"Cannot create a run at {folder.path}: {error}. Choose a folder that can be written."
        ) from error
    return opening


def _resume(folder: Folder, claim: Claim, meta: dict[str, Any], start_step: int | None) -> Opening:
    reader = RunReader(folder)
    latest = reader.attempts.in_view()[-1]
    if not reader.attempts.is_closed(latest.number):
        claim.wait_for_end_of(latest)
    if start_step is None:
        start_step = _next_step(reader, latest.start_step or 0)
    # Of two that race, only one can create the attempt's file.
    if not manifest.add_attempt(folder, latest.number + 1, start_step, claim.writer, meta):
        raise claims.in_use(folder)
    return Opening(claim, latest.number + 1, start_step, reader.manifest["meta"])


def _next_step(reader: RunReader, start: int) -> int:
    """Only a step that was trained to its end has a time."""
    batches = reader.batches(
        "scalars", columns=["step"], kinds=["recorder"], names=["time"], steps=slice(start, None)
    )
    return max((int(to_numpy(batch["step"]).max()) + 1 for batch in batches), default=start)


def earlier_files(folder: Folder, origin: Origin) -> tuple[dict[Segment, int], list[Segment]]:
    """Return this rank's earlier statistics with their sizes, and the files a kill left over."""
    statistics: dict[Segment, int] = {}
    replaced: list[Segment] = []
    for table in SCHEMAS:
        sizes = {
            segment: size
            for name, size in folder.list(table).items()
            if (segment := segments.parse(table, name))
            and segment.origin.rank == origin.rank
            and segment.origin.attempt < origin.attempt
        }
        current = segments.current(sizes)
        replaced += sizes.keys() - current
        if table == "stats":
            statistics = {segment: sizes[segment] for segment in current}
    return statistics, replaced


def adopt(folder: Folder, segment: Segment, size: int) -> Written:
    """Learn enough about an earlier attempt's file to thin it."""
    try:
        with folder.open(segment.name) as file:
            return Written(segment, max(pq.read_metadata(file).num_rows, 1), size)
    except parquet.READ_ERRORS as error:
        if isinstance(error, MemoryError | StorageError):
            raise
        return Written(segment, 1, size, damaged=True)
