"""A reader's view of a run's attempts: which steps each one keeps, and how it ended.

An attempt that resumes at step N hides the steps from N on in all earlier attempts.
"""

import json
from collections.abc import Callable
from typing import Any

from layerscope._errors import NotRecordedError, whole_number
from layerscope._store import claims, manifest
from layerscope._store.filesystem.folder import Folder
from layerscope._store.manifest import Attempt
from layerscope._store.tables.segments import Origin
from layerscope._util.atomic_write import temporary_name


class Attempts:
    """The attempts of one run, up to ``last`` if that is given.

    Each method lists the run's files again, since the run may have been resumed or closed
    meanwhile.
    """

    def __init__(
        self,
        folder: Folder,
        run_manifest: dict[str, Any],
        last: int | None,
        on_damage: Callable[[str, str], None],
    ) -> None:
        self._folder, self._on_damage = folder, on_damage
        # An attempt's file never changes, so each is read once.
        self._known = {0: manifest.parse_attempt(0, {"start_step": 0} | run_manifest)}
        self._statuses: dict[Origin, dict[str, Any]] = {}
        self.last = None if last is None else self._check(last)

    def in_view(self) -> list[Attempt]:
        """Return the attempts that the reader shows, oldest first."""
        return [a for a in self._all() if self.last is None or a.number <= self.last]

    def statuses(self) -> dict[Origin, dict[str, Any]]:
        """Return the content of the status file of each writer that has closed."""
        self._statuses = manifest.read_statuses(self._folder, self._statuses)
        return self._statuses

    def world_size(self) -> int:
        """Return the largest number of ranks of any attempt in view."""
        return max(attempt.world_size for attempt in self.in_view())

    def check_rank(self, rank: Any) -> int:
        """Return a user's ``rank`` argument as an int, refusing a rank that the run lacks."""
        number, size = whole_number(rank, "rank"), self.world_size()
        if not 0 <= number < size:
            span = f"ranks 0 to {size - 1}" if size > 1 else "only rank 0"
            raise NotRecordedError(f"The run at {self._folder.path} has {span}, not {number}.")
        return number

    def is_closed(self, number: int) -> bool:
        """Tell whether every rank that joined an attempt has closed and left a status."""
        closed = {origin for origin in self.statuses() if origin.attempt == number}
        is_job = closed and any(a.number == number and a.world_size > 1 for a in self._all())
        joined = manifest.joined(self._folder) if is_job else ()
        return bool(closed) and all(o in closed for o in joined if o.attempt == number)

    def cutoffs(self) -> Callable[[int], int | None]:
        """Return a function that gives an attempt's first hidden step, or None if it has none.

        The function reflects the attempts that exist at this moment.
        """
        starts = [(a.number, a.start_step) for a in self.in_view() if a.start_step is not None]

        def cutoff(number: int) -> int | None:
            if self.last is not None and number > self.last:
                return 0
            return min((start for later, start in starts if later > number), default=None)

        return cutoff

    def describe(self) -> list[dict[str, Any]]:
        """Return a record of each attempt in view, as ``run.meta["attempts"]`` shows it."""
        attempts, cutoff, latest = self.in_view(), self.cutoffs(), self._all()[-1]
        # Checked in this order, since a writer stores its status before it releases its claim.
        alive = not self.is_closed(latest.number) and claims.is_alive(self._folder, latest)
        statuses = self.statuses()
        joined = manifest.joined(self._folder) if self.world_size() > 1 else set()
        unfinished = {origin.attempt for origin in joined - statuses.keys()}
        records = []
        for attempt in attempts:
            own = [s for origin, s in sorted(statuses.items()) if origin.attempt == attempt.number]
            words = {str(status.get("status", "unknown")) for status in own}
            unclosed = "running" if alive and attempt is latest else "interrupted"
            if attempt.number in unfinished:
                words = words & {"failed"} if unclosed == "interrupted" else set()
            # One rank that failed or was interrupted decides the status of the whole attempt.
            worst = (word for word in ("failed", "interrupted", "stopped") if word in words)
            status = next(worst, min(words, default=unclosed))
            errors = (s.get("error") for s in own if s.get("status") == status)
            records.append(
                {
                    "attempt": attempt.number,
                    "created": attempt.created,
                    "start_step": attempt.start_step,
                    "hidden_from": cutoff(attempt.number),
                    "status": status,
                    "error": next(filter(None, errors), None),
                }
            )
        return records

    def _all(self) -> list[Attempt]:
        for number in manifest.later_attempts(self._folder) - self._known.keys():
            attempt = self._known[number] = manifest.read_attempt(self._folder, number)
            if attempt.start_step is None:
                self._on_damage(manifest.attempt_name(number), "it has no start_step")
        return [self._known[number] for number in sorted(self._known)]

    def _check(self, attempt: Any) -> int:
        """Return a user's ``attempt`` argument as an int, refusing one that the run lacks."""
        numbers = [known.number for known in self._all()]
        if (number := whole_number(attempt, "attempt")) not in numbers:
            span = f"attempts 0 to {numbers[-1]}" if numbers[-1] else "only attempt 0"
            raise NotRecordedError(f"The run at {self._folder.path} has {span}, not {number}.")
        return number


def draft_statuses(folder: Folder, origin: Origin) -> tuple[str, str, str]:
    """Write two temporary copies of a closed writer's status file: one "finished", one "failed".

    Once the process's exit code is known, renaming one of them settles the status without further
    writing. Return the names of the two copies, and of the status file.
    """
    name = f"status/{origin.name}.json"
    content = json.loads(folder.read(name))
    success, failure = (f"status/{temporary_name()}" for _ in range(2))
    folder.write(failure, json.dumps(content | {"status": "failed"}, indent=2).encode())
    content.pop("error", None)
    folder.write(success, json.dumps(content | {"status": "finished"}, indent=2).encode())
    return success, failure, name
