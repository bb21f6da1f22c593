"""Carries reports between a job's ranks through its key-value store, with no collective call."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa

from layerscope._record.alerts.nans import NanSpotter


class RankRelay:
    """A numbered list of reports for rank 0, and a counter by which ranks say that they are busy.

    ``find_store`` returns a store like PyTorch's, or None while there is none. The store raises a
    RuntimeError once its server has left, which at the end of a job is no fault.
    """

    def __init__(self, find_store: Callable[[], Any], prefix: str) -> None:
        self._find_store, self._prefix = find_store, prefix
        self._taken = 0

    def post(self, **report: Any) -> None:
        """Leave a report for rank 0."""
        with suppress(RuntimeError):
            if (store := self._find_store()) is not None:
                number = store.add(f"{self._prefix}reports", 1)
                store.set(f"{self._prefix}report/{number}", json.dumps(report))

    def take(self) -> Iterator[dict[str, Any]]:
        """Yield the reports that have been left since the last call."""
        with suppress(RuntimeError):
            store = self._find_store()
            # Unlike `get`, `check` does not wait for a key.
            while store is not None and store.check([key := self._next_key()]):
                self._taken += 1
                yield json.loads(store.get(key))

    def count_busy(self, is_busy: bool) -> int:
        """Return how often ranks have said that they are busy, and say so too if ``is_busy``."""
        with suppress(RuntimeError):
            if (store := self._find_store()) is not None:
                return int(store.add(f"{self._prefix}busy", int(is_busy)))
        return 0

    def _next_key(self) -> str:
        return f"{self._prefix}report/{self._taken + 1}"


class RankReporter:
    """Reports a rank's NaN or hang to rank 0. A rank has it in place of `LiveDiagnosis`.

    Attributes:
        relay: The way to rank 0. Without one, this does nothing.
        nans: What has looked for NaN in this rank's rows.
    """

    def __init__(self, rank: int) -> None:
        self.relay: RankRelay | None = None
        self.nans, self._rank = NanSpotter(), rank

    def notice(self, stats: pa.Table | None, scalars: pa.Table) -> None:
        """Look at rows that have just been written, and report the first NaN that did harm."""
        if self.relay and self.nans.harm is None:
            self.nans.notice(stats, scalars)
            if self.nans.harm is not None:
                self.report(self.nans.harm, self._rank)

    def report(self, step: int, rank: int, hang: dict[str, Any] | None = None) -> None:
        """Report a hang, or else a NaN."""
        if self.relay:
            self.relay.post(step=step, rank=rank, hang=hang)
