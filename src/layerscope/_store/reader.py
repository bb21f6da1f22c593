"""`RunReader`, the one reader of a run's tables, for live and finished runs."""

import os
import sys
import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa

from layerscope._errors import LayerscopeWarning, StorageError, UsageError
from layerscope._store import manifest
from layerscope._store.attempts import Attempts
from layerscope._store.filesystem.folder import Folder, open_folder
from layerscope._store.filesystem.storage_options import SEND_KEYS, for_other_process, is_set
from layerscope._store.hparams import Hparams, read_hparams
from layerscope._store.tables import parquet, rank_merge, segments
from layerscope._store.tables.parquet import SCHEMAS, STATISTICS_TABLES, TableName
from layerscope._store.tables.row_groups import MOST_FOOTERS, RowGroupDecoder
from layerscope._store.tables.segments import Origin, Segment
from layerscope._store.tables.selection import Selection, Steps, parse_steps
from layerscope._system.limits import thread_count
from layerscope._util.arrow import label_runs

if TYPE_CHECKING:
    from layerscope._store.snapshots.lost import LostSnapshot


# These events describe the model, so they stay visible when a resume hides their step.
_ANNOUNCEMENTS = frozenset({"layers", "tensors", "dataflow"})
MOST_LOCAL_THREADS = 4
_REMOTE_THREADS = 16
_THINNED_KEYS = ("first_step", "last_step", "every")


class RunReader:
    """Reads the tables of one run.

    Each query sees every row that was flushed before the query began, exactly once, even while the
    writer merges files. Steps that a resume has replaced are hidden. A damaged or missing file
    gives a warning and an entry in ``damaged``, and the rest is read.
    """

    uses_threads = True

    def __init__(
        self,
        path: str | os.PathLike[str] | Folder,
        storage_options: Mapping[str, Any] | None = None,
        attempt: int | None = None,
        last_step: int | None = None,
        rank: int | None = None,
    ) -> None:
        """Open the run at a path or in a folder.

        ``attempt`` hides later attempts, ``last_step`` later steps, and ``rank`` other ranks.
        """
        self.folder = path if isinstance(path, Folder) else open_folder(path, storage_options)
        self.manifest = manifest.read_manifest(self.folder)
        self._start(self.folder.path, last_step, self.folder.remote)
        self.attempts = Attempts(self.folder, self.manifest, attempt, self._report)
        self.rank = None if rank is None else self.attempts.check_rank(rank)

    def _start(self, path: str, last_step: int | None, remote: bool) -> None:
        """Set the attributes that need no access to the run's files."""
        self.path, self.last_step = path, last_step
        # What queries so far could not read, and why.
        self.damaged: dict[str, str] = {}
        # No threads for a remote run: Arrow's would call back into Python to fetch its bytes.
        self._decoder = RowGroupDecoder(self.uses_threads and not remote, self._report)
        self._reads: Callable[[Segment], bool] = lambda _: True
        self._listed: dict[TableName, list[Segment]] = {}

    @cached_property
    def merges_ranks(self) -> bool:
        """Whether the run has several ranks and none was chosen, so that their rows are merged."""
        return self.rank is None and self.attempts.world_size() > 1

    @property
    def hparams(self) -> Hparams:
        """The run's hyperparameters as they are stored now. This reads no table."""
        try:
            return read_hparams(self.folder, self.attempts.last, self._report)
        except OSError as error:
            raise StorageError(f"Cannot list the run at {self.path}: {error}") from error

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the reader as its path and options, with keys only if the user allowed that."""
        # It extends this class.

        options = for_other_process(self.folder.storage_options)
        return UnpickledReader, (self.path, options, self.attempts.last, self.last_step, self.rank)

    def restricted(self, reads: Callable[[Segment], bool]) -> Self:
        """Return a copy of this reader that reads only the segments for which ``reads`` is true."""
        # Not copy.copy, which would go through __reduce__ and open the run again.
        reader = object.__new__(type(self))
        vars(reader).update(vars(self))
        reader._reads = reads
        return reader

    def schema(
        self, table: TableName, columns: Sequence[str] | None = None, merged: bool = True
    ) -> pa.Schema:
        """Return the schema of the batches that `batches` yields for the same arguments."""
        stored, missing = parquet.STORED[table], rank_merge.MISSING
        if columns is None:
            columns = [name for name in stored.names if name != "flush"]
            if table in STATISTICS_TABLES and merged and self.merges_ranks:
                columns.append(missing.name)
        return pa.schema(
            missing if name == missing.name else stored.field(name) for name in columns
        )

    def read(
        self,
        table: TableName = "stats",
        *,
        columns: Sequence[str] | None = None,
        kinds: Collection[str] | None = None,
        names: Collection[str] | None = None,
        steps: Steps = None,
        merged: bool = True,
    ) -> pa.Table:
        """Return the matching rows as one table. See `batches` for the arguments."""
        batches = self.batches(
            table, columns=columns, kinds=kinds, names=names, steps=steps, merged=merged
        )
        return pa.Table.from_batches(list(batches), self.schema(table, columns, merged))

    def batches(
        self,
        table: TableName = "stats",
        *,
        columns: Sequence[str] | None = None,
        kinds: Collection[str] | None = None,
        names: Collection[str] | None = None,
        steps: Steps = None,
        merged: bool = True,
    ) -> Iterator[pa.RecordBatch]:
        """Yield the matching rows, a row group at a time, oldest file first.

        A batch is sorted by kind, name and step (events by arrival), and has dictionaries of its
        own.

        Args:
            table: "stats", "validation", "scalars", "signals" or "events".
            columns: The columns to read. By default, all.
            kinds: The kinds of statistics, the sources of scalars, the names of signals or the
                types of events to read.
            names: The exact names to read, or of signals the layers.
            steps: The steps to read, as a number, a range, a slice or a list.
            merged: Whether to merge the statistics and scalars of a job's ranks. A merged row that
                lacks a rank's part has a NaN for ``norm``, unless ``missing_parts`` is read along
                with it.
        """
        labels = zip(parquet.label_columns(table), (kinds, names), strict=False)
        selection = Selection(
            {label: frozenset(values) for label, values in labels if values is not None},
            parse_steps(steps),
        )
        return self._batches(table, self.schema(table, columns, merged).names, selection, merged)

    def names(
        self, kinds: Collection[str] | None = None, table: TableName = "stats"
    ) -> set[tuple[str, str]]:
        """Return the (kind, name) of every tensor that has statistics."""
        found: set[tuple[str, str]] = set()
        for batch in self.batches(table, columns=["kind", "name"], kinds=kinds, merged=False):
            found.update(label_runs(batch, ["kind", "name"])[0])
        return found

    def segments(self, table: TableName) -> list[Segment]:
        """List the segments that make up a table at this moment, and report missing ones."""
        try:
            # Statuses come before the listing, so that a closed writer's files are all in it.
            flushes = {
                origin: status.get("flushes", {}).get(table, 0)
                for origin, status in self.attempts.statuses().items()
                if self._shows(origin)
            }
            # A listing taken during a merge can miss both the inputs and the output.
            seen = self._list(table)
            for _ in range(3):
                seen |= self._list(table)
                found = segments.current(seen)
                if not (holes := segments.holes(found, flushes)):
                    break
        except OSError as error:
            raise StorageError(f"Cannot list the run at {self.path}: {error}") from error
        for origin, first, last in holes:
            name = f"{table}/{origin.name}-f{first:08d}_{last:08d}-*"
            self._report(name, "it is missing")
        self._decoder.keep_only(table, set(found))
        self._listed[table] = found
        return found

    def status(self) -> str:
        """Return how the latest attempt ended, or "running"."""
        return str(self.attempts.describe()[-1]["status"])

    def thinned(self) -> list[dict[str, int]]:
        """Return each range of steps that the size cap thinned, with its stride as ``every``."""
        return [dict(zip(_THINNED_KEYS, stretch, strict=True)) for stretch in self._thinned()]

    def _thinned(self) -> list[rank_merge.ThinnedRange]:
        groups = groupby(self.visible("stats"), lambda s: (s.origin, s.stride))
        joined = [segments.joined(list(own), stride) for (_, stride), own in groups if stride > 1]
        stretches = [(whole.first_step, whole.last_step, whole.stride) for whole in joined]
        return (
            rank_merge.widest_strides(stretches) if stretches and self.merges_ranks else stretches
        )

    def visible(self, table: TableName) -> list[Segment]:
        """Return the segments that have steps in view, each with its ``last_step`` cut to those."""
        found, cutoff = self.segments(table), self.attempts.cutoffs()
        ends = (self._end(cutoff(segment.origin.attempt)) for segment in found)
        return [
            segment._replace(last_step=min(segment.last_step, end - 1))
            for segment, end in zip(found, ends, strict=True)
            if segment.first_step < end
        ]

    def _end(self, cutoff: int | None) -> int:
        """Return the first hidden step of an attempt with this cutoff."""
        end = sys.maxsize if cutoff is None else cutoff
        return end if self.last_step is None else min(end, self.last_step + 1)

    def forget_footers(self) -> None:
        """Drop the cached Parquet footers, which are most of a reader's memory.

        The reader itself is in a reference cycle, and so is freed only by the garbage collector.
        """
        self._decoder.footers.clear()

    def check_footers(self) -> None:
        """Report missing and truncated files, by reading footers but no rows."""
        for table in SCHEMAS:
            nothing = Selection({parquet.label_columns(table)[0]: ()})
            files = self.segments(table)[
                : MOST_FOOTERS // len(SCHEMAS) if self.merges_ranks else None
            ]
            deque(self._scan(files, ["step"], nothing, self.attempts.cutoffs()), maxlen=0)
        self.lost_snapshots()

    def lost_snapshots(self) -> "list[LostSnapshot]":
        """Report and return the snapshots in view whose index is gone."""
        try:
            statuses = self.attempts.statuses()
            if not (
                any("snapshots" in s for s in statuses.values()) or self.folder.list("snapshots")
            ):
                return []
            from layerscope._store.snapshots import lost  # Most runs need no codecs loaded.

            found = lost.find_lost(self.folder, statuses)
        except OSError as error:
            raise StorageError(f"Cannot list the snapshots at {self.path}: {error}") from error
        cutoff = self.attempts.cutoffs()
        # A resume keeps the weights that its first step starts from.
        shown = [
            loss
            for loss in found
            if (end := self._end(cutoff(loss.origin.attempt))) and loss.first_step <= end
        ]
        for loss in shown:
            self._report(loss.file, "it is missing")
        return shown

    def _list(self, table: TableName) -> set[Segment]:
        parsed = (segments.parse(table, name) for name in self.folder.list(table))
        return {segment for segment in parsed if segment and self._shows(segment.origin)}

    def _shows(self, origin: Origin) -> bool:
        """Tell whether a writer's attempt and rank are in view."""
        last = self.attempts.last
        return (last is None or origin.attempt <= last) and self.rank in (None, origin.rank)

    def _batches(
        self, table: TableName, columns: list[str], selection: Selection, merged: bool
    ) -> Iterator[pa.RecordBatch]:
        files = list(filter(self._reads, self.segments(table)))
        # Read after the listing, so that every listed attempt is known.
        cutoff = self.attempts.cutoffs()
        # The files' ranks count too, since the run may have been resumed on more ranks.
        several = self.merges_ranks or (
            self.rank is None and any(file.origin.rank for file in files)
        )
        if table == "events" or not (merged and several):
            yield from self._scan(files, columns, selection, cutoff)
            return
        stored = rank_merge.stored_columns(table, columns)

        def read(file: Segment, steps: range) -> Iterator[pa.RecordBatch]:
            return self._scan([file], stored, selection.during(steps), cutoff)

        files = [file for file in files if selection.has_step_in(file.first_step, file.last_step)]
        world_size = max([self.attempts.world_size(), *(file.origin.rank + 1 for file in files)])
        threads = 1
        if self.uses_threads and (table == "scalars" or selection.is_narrow):
            threads = _REMOTE_THREADS if self.folder.remote else thread_count(MOST_LOCAL_THREADS)
        is_thinned = table == "stats" and any(file.stride > 1 for file in files)
        thinned = self._thinned() if is_thinned else []
        for batch in rank_merge.merge_ranks(files, read, world_size, threads):
            if len(
                batch := rank_merge.drop_thinning_remnants(batch, thinned) if thinned else batch
            ):
                yield rank_merge.select_columns(batch, columns)

    def _scan(
        self,
        files: Iterable[Segment],
        columns: list[str],
        selection: Selection,
        cutoff: Callable[[int], int | None],
    ) -> Iterator[pa.RecordBatch]:
        """Yield the selected rows of some segments, without merging ranks.

        If compaction has replaced a segment since the listing, the same rows are read from its
        successor.
        """
        # Each item is a file, and the flushes that are wanted from it.
        pending = deque((s, s.first_flush, s.last_flush) for s in files)
        while pending:
            segment, first, last = pending.popleft()
            wanted = selection
            if segment.last_step >= (end := self._end(cutoff(segment.origin.attempt))):
                spared = _ANNOUNCEMENTS if segment.table == "events" else frozenset()
                wanted = replace(selection, end=end, spared_types=spared)
            if not wanted.has_step_in(segment.first_step, segment.last_step):
                continue
            try:
                with self.folder.open(segment.name) as file:
                    flushes, schema = range(first, last + 1), self.schema(segment.table, columns)
                    found = self._decoder.rows(file, segment, flushes, schema, wanted)
                    # A remote file can vanish midway, so all is read before any is yielded.
                    yield from list(found) if self.folder.remote else found
            except FileNotFoundError:
                successor = self._successor(segment)
                if successor is None:
                    self._report(segment.name, "it is missing")
                    continue
                while pending and _covers(successor, pending[0][0]):
                    last = pending.popleft()[2]
                pending.appendleft((successor, first, last))
            except parquet.READ_ERRORS as error:
                self._report(segment.name, error)

    def _successor(self, gone: Segment) -> Segment | None:
        """Return the segment that a vanished one was merged into, if there is one."""

        def among(files: list[Segment]) -> Segment | None:
            return next((s for s in files if s != gone and _covers(s, gone)), None)

        # The latest listing is tried first, so that many vanished files cost only one new listing.
        return among(self._listed[gone.table]) or among(self.segments(gone.table))

    def _report(self, name: str, cause: Exception | str) -> None:
        """Warn that a file is damaged. A failure of memory or of the store is raised instead."""
        if isinstance(cause, MemoryError | StorageError):
            raise cause
        self.damaged[name] = reason = " ".join(str(cause).split()).rstrip(".")
        warnings.warn(
            f"Cannot read all of {self.path}/{name}: {reason!r}. The rest of the run was read.",
            LayerscopeWarning,
            stacklevel=2,
        )


def _covers(outer: Segment, inner: Segment) -> bool:
    """Tell whether one segment holds all the flushes of another."""
    return (
        outer.origin == inner.origin
        and outer.first_flush <= inner.first_flush
        and inner.last_flush <= outer.last_flush
    )


class UnpickledReader(RunReader):
    """A `RunReader` as another process, such as a Dask worker, receives it.

    It opens the run only at the first query, since a Dask scheduler also unpickles it, and has no
    keys.
    """

    def __init__(
        self,
        path: str,
        storage_options: Mapping[str, Any],
        attempt: int | None,
        last_step: int | None,
        rank: int | None,
    ) -> None:
        self._arguments = path, storage_options, attempt, last_step, rank
        self.rank = rank
        self._start(path, last_step, remote="://" in path)

    def __reduce__(self) -> tuple[Any, ...]:
        return UnpickledReader, self._arguments

    @cached_property
    def folder(self) -> Folder:  # type: ignore[override]
        path, options = self._arguments[:2]
        try:
            return open_folder(path, options)
        except (StorageError, UsageError) as error:
            if "://" not in path or is_set(options.get(SEND_KEYS)):
                raise
            raise StorageError(
                f"Keys are not sent to Dask workers or other processes, and this one cannot open "
                f"{path} with its own. Give the workers credentials in their environment, or add "
                f"{SEND_KEYS}=True to storage_options. {error}"
            ) from None

    @cached_property
    def manifest(self) -> dict[str, Any]:  # type: ignore[override]
        return manifest.read_manifest(self.folder)

    @cached_property
    def attempts(self) -> Attempts:  # type: ignore[override]
        return Attempts(self.folder, self.manifest, self._arguments[2], self._report)
