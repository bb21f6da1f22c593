"""Opens the runs under the folder or URL that the dashboard serves.

It also schedules their reading: slow work waits while someone is waiting for a picture.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow as pa

from layerscope._dashboard.access import ConfinedFolder, ConfinedSearch
from layerscope._dashboard.answers import Answer, RunAnswers
from layerscope._dashboard.run_list import RunList
from layerscope._errors import LayerscopeError, NotFoundError
from layerscope._query.cache import GridCache
from layerscope._query.outline import RunFiles
from layerscope._store.filesystem.folder import Folder
from layerscope._store.reader import RunReader
from layerscope._store.search import ROOT_ID

_MOST_OPEN = 16
# After warming the cache for a live run, pause for this many times as long as that took.
_WARMING_PAUSE_FACTOR = 10
# A page that never stops asking must not hold slow work up for ever.
_LONGEST_WAIT_SECONDS = 1.0
# A page's requests come in bursts, so slow work also waits this long after the last one.
_QUIET_SECONDS = 0.15


class PriorityLevel:
    """Counts the requests in progress at one priority, so that lower ones can wait for them."""

    def __init__(self) -> None:
        self._active, self._ended = 0, -_QUIET_SECONDS
        self._lock = threading.Lock()

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Count the block as work in progress at this level."""
        with self._lock:
            self._active += 1
        try:
            yield
        finally:
            with self._lock:
                self._active -= 1
                self._ended = time.monotonic()

    def give_way(self) -> None:
        """Wait until this level has been idle for a moment, but for a second at most."""
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        while (now := time.monotonic()) < deadline and (
            self._active or now < self._ended + _QUIET_SECONDS
        ):
            time.sleep(0.02)


class BackgroundReader(RunReader):
    """A reader for slow work, which gives way to higher priorities after each batch of rows."""

    uses_threads = False

    def __init__(self, folder: Folder, *levels: PriorityLevel) -> None:
        super().__init__(folder)
        self._levels = levels

    def batches(self, *args: Any, **kwargs: Any) -> Iterator[pa.RecordBatch]:
        for batch in super().batches(*args, **kwargs):
            yield batch
            for level in self._levels:
                level.give_way()


class RunIndex:
    """The runs that one server shows. Only a run that its search has found can be opened.

    A run's id is its path within the served folder. The runs used most recently stay open, and
    share one cache.

    Attributes:
        path: The folder or URL that is served.
        ids: The runs that the latest search found.
        pictures: The priority of the requests for pictures, which go first.
        diagnoses: The priority of diagnoses and comparisons, which go before warming the cache.
    """

    def __init__(self, path: str, storage_options: Mapping[str, Any] | None = None) -> None:
        self._search = ConfinedSearch(path, storage_options)
        self.path = self._search.path
        self.pictures, self.diagnoses = PriorityLevel(), PriorityLevel()
        self._cache = GridCache()
        self._open: OrderedDict[str, RunAnswers] = OrderedDict()
        self._list = RunList(
            self._search, lambda folder: BackgroundReader(folder, self.pictures, self.diagnoses)
        )
        self._lock, self._warming = threading.Lock(), threading.Lock()
        # The run that was warmed last, its files then, and when it may be warmed again.
        self._warmed: tuple[object, object, float] = (None, None, 0.0)
        self.ids = self._search.find()

    def check(self) -> None:
        """Raise an error that says why, if the path is a file or one run that cannot be read."""
        self._search.check(may_be_absent=True)
        if self.ids == [ROOT_ID]:
            self.open(ROOT_ID)

    def runs(self, diagnose: bool) -> Answer:
        """Search again, and return the list of runs, as `RunList.answer` does."""
        self.ids = self._search.find()
        # The page opens a lone run at once, and has no use for its row.
        return self._list.answer(self.ids, diagnose and len(self.ids) > 1)

    def name(self, run: str) -> str:
        """Return the name to show for a run's id."""
        return self._search.name(run)

    def open(self, run: str) -> RunAnswers:
        """Return the answers for a run's id, opening the run if it is not open yet."""
        if run not in self.ids:
            self.ids = self._search.find()
            if run not in self.ids:
                raise NotFoundError(f"There is no run {run!r:.200} in {self.path}.")
        folder = self._search.folder(run)
        reader = RunReader(folder)
        # Requests come several at a time, and each splits its own work.
        reader.uses_threads = False
        with self._lock:
            answers = self._open.pop(run, None)
            # The run may have been deleted, and another recorded in its place.
            if answers is None or answers.reader.manifest != reader.manifest:
                if isinstance(folder, ConfinedFolder):
                    folder.check_tree("icechunk")
                answers = RunAnswers(reader, self._cache, BackgroundReader(folder, self.pictures))
            self._open[run] = answers
            if len(self._open) > _MOST_OPEN:
                self._open.popitem(last=False)
        return answers

    def warm_soon(self, answers: RunAnswers, shown: str) -> None:
        """Start to fill the cache for a local run in the background, unless that is under way.

        ``shown`` is the statistic that the user is looking at, which is loaded first.
        """
        if not answers.reader.folder.remote and self._warming.acquire(blocking=False):
            threading.Thread(target=self._warm, args=(answers, shown), daemon=True).start()

    def _warm(self, answers: RunAnswers, shown: str) -> None:
        """Fill the cache for a run, unless that was done already, or too recently for a live
        run.
        """
        try:
            # Whatever fails here fails again, with its message, when someone asks for it.
            with suppress(LayerscopeError, OSError):
                last_answers, last_files, due = self._warmed
                files, spent = RunFiles.of(answers.reader), time.thread_time()
                if answers is not last_answers or (files != last_files and time.monotonic() > due):
                    reader = BackgroundReader(answers.reader.folder, self.pictures, self.diagnoses)
                    answers.query.warm(reader, shown)
                    pause = _WARMING_PAUSE_FACTOR * (time.thread_time() - spent)
                    self._warmed = answers, files, time.monotonic() + pause
        finally:
            self._warming.release()
