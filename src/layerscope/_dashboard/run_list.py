"""`RunList`, which answers for the list of runs at once, and fills it in over later answers."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from layerscope._dashboard.answers import Answer
from layerscope._diagnose.finding import ALL_CLEAR, is_in_loss
from layerscope._store.filesystem.folder import Folder
from layerscope._store.reader import RunReader
from layerscope._store.search import RunSearch
from layerscope._util.settings import differing, names_in
from layerscope._util.strict_json import plain
from layerscope._views.sweeps.summary import RunSummary, identify, with_diagnosis, with_progress
from layerscope._views.sweeps.table import fixed_cells

# An answer reads the steps and losses of this many runs, and of more for this long.
_LEAST_READ, _READING_SECONDS = 4, 0.3
# The background work ends this long after the last request for the findings.
_WANTED_SECONDS = 10
# After diagnosing a live run again, pause for this many times as long as that took.
_PAUSE_FACTOR = 5
_LEAST_PAUSE_SECONDS = 1.0
_RETRY_SECONDS = 60
_REMOTE_THREADS = 16


@dataclass
class _Entry:
    """What is known of a run while its ``state`` lasts, and when each part was last read."""

    run: str
    state: object
    identity: RunSummary
    progress: RunSummary | None = None
    diagnosis: RunSummary | None = None
    progress_time: float = -math.inf
    diagnosis_time: float = -math.inf

    @property
    def is_live(self) -> bool:
        return self.identity.status == "running"

    @property
    def has_failed(self) -> bool:
        stages = self.identity, self.progress, self.diagnosis
        return any(stage and stage.status == "damaged" for stage in stages)

    def summary(self) -> RunSummary:
        known = replace(self.progress or self.identity, hparams=self.identity.hparams)
        if known.verdict or not (judged := self.diagnosis):
            return known
        status = "damaged" if self.has_failed else known.status
        return replace(known, status=status, finding=judged.finding, verdict=judged.verdict)


class RunList:
    """The summaries of a search's runs. One thread reads what an answer had no time for.

    A run that has ended is read once. ``slow_reader`` opens a folder for that thread.
    """

    def __init__(self, search: RunSearch, slow_reader: Callable[[Folder], RunReader]) -> None:
        self._search, self._slow_reader = search, slow_reader
        self._entries: dict[str, _Entry] = {}
        self._lock, self._working = threading.Lock(), threading.Lock()
        self._wanted_until = self._paused_until = -math.inf

    def answer(self, runs: Sequence[str], diagnose: bool) -> Answer:
        """Return the list of these runs, newest first. ``diagnose`` starts the background work."""
        with self._lock:
            opened = self._identify(runs)
            opened.sort(key=lambda pair: pair[0].identity.created or "", reverse=True)
            entries = self._entries = {entry.run: entry for entry, _ in opened}
            deadline = time.monotonic() + _READING_SECONDS
            due = [(e, reader) for e, reader in opened if reader and (e.is_live or not e.progress)]
            for count, (entry, reader) in enumerate(sorted(due, key=lambda p: p[0].progress_time)):
                if count >= _LEAST_READ and time.monotonic() > deadline:
                    break
                entry.progress_time = time.monotonic()
                entry.progress = with_progress(entry.identity, reader)
        answer = describe_runs(self._search.path, {run: e.summary() for run, e in entries.items()})
        if diagnose:
            self._wanted_until = time.monotonic() + _WANTED_SECONDS
            if self._working.acquire(blocking=False):
                threading.Thread(target=self._work, daemon=True).start()
        return answer

    def _identify(self, runs: Sequence[str]) -> list[tuple[_Entry, RunReader | None]]:
        """Return each run's entry, which is a new one if the run ended, resumed or was replaced."""
        with ThreadPoolExecutor(_REMOTE_THREADS) as pool:
            look = partial(identify, self._search)
            found = list(pool.map(look, runs) if self._search.root.remote else map(look, runs))
        opened = []
        for run, (identity, reader) in zip(runs, found, strict=True):
            state = identity.created, identity.status, identity.attempts, reader and reader.manifest
            entry = self._entries.get(run)
            # A failure may have been the store's, so such a run is tried again in a while.
            if entry is None or entry.state != state or _is_due_for_retry(entry):
                entry = _Entry(run, state, identity)
            entry.identity = identity
            opened.append((entry, reader))
        return opened

    def _work(self) -> None:
        """Read the losses that are still missing, and then diagnose, for as long as it's wanted."""
        try:
            while time.monotonic() < self._wanted_until:
                entries = [e for e in self._entries.values() if not e.has_failed]
                if unread := [entry for entry in entries if entry.progress is None]:
                    entry = min(unread, key=lambda entry: entry.progress_time)
                    entry.progress_time = time.monotonic()
                    entry.progress = self._read(entry, with_progress)
                elif new := [entry for entry in entries if entry.diagnosis is None]:
                    self._diagnose(min(new, key=_urgency))
                elif not (live := [entry for entry in entries if entry.is_live]):
                    return
                elif (started := time.monotonic()) < self._paused_until:
                    time.sleep(0.1)
                else:
                    self._diagnose(min(live, key=_urgency))
                    pause = _PAUSE_FACTOR * (time.monotonic() - started)
                    self._paused_until = time.monotonic() + max(pause, _LEAST_PAUSE_SECONDS)
        finally:
            self._working.release()

    def _diagnose(self, entry: _Entry) -> None:
        entry.diagnosis_time = time.monotonic()
        entry.diagnosis = self._read(entry, with_diagnosis)

    def _read(
        self, entry: _Entry, stage: Callable[[RunSummary, RunReader], RunSummary]
    ) -> RunSummary:
        summary, reader = identify(self._search, entry.run, self._slow_reader)
        return stage(summary, reader) if reader else summary


def _urgency(entry: _Entry) -> tuple[float, bool]:
    """Return a key that puts the longest untried first, and of those the ones that look broken."""
    known = entry.summary()
    looks_sound = known.status in ("finished", "running", "exited") and math.isfinite(
        known.loss or 0
    )
    return entry.diagnosis_time, looks_sound


def _is_due_for_retry(entry: _Entry) -> bool:
    tried = max(entry.progress_time, entry.diagnosis_time)
    return entry.has_failed and time.monotonic() > tried + _RETRY_SECONDS


def describe_runs(root: str, summaries: dict[str, RunSummary]) -> Answer:
    """Return the answer for a list of runs, given their summaries by id."""
    settings = [summary.hparams for summary in summaries.values()]
    rows = [_row(run, summary) for run, summary in summaries.items()]
    names = {"settings": names_in(settings), "differing": differing(settings)}
    return plain({"root": root, "runs": rows, **names})


def _row(run: str, summary: RunSummary) -> Answer:
    first, last = summary.span or (None, None)
    row = fixed_cells(summary) | {"id": run, "first_step": first, "last_step": last}
    row["name"], _ = row.pop("run"), row.pop("path")
    row |= {"curves": summary.curves, "all_clear": summary.verdict == ALL_CLEAR}
    row["in_loss"] = summary.finding is not None and is_in_loss(summary.finding)
    # JavaScript would round a large whole number, such as a seed.
    row["hparams"] = {
        name: str(value) if isinstance(value, int) and abs(value) > 2**53 else value
        for name, value in summary.hparams.items()
    }
    return row | ({"error": row["message"]} if summary.status == "damaged" else {})
