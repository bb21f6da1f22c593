"""The option ``stop_on``, which ends the training at a finding, at the same step on all ranks."""

from collections.abc import Callable, Iterable

from layerscope._diagnose.finding import Finding, headline
from layerscope._diagnose.kinds import parse_choice
from layerscope._errors import TrainingStoppedError
from layerscope._record.boundary import ErrorBoundary
from layerscope._record.ending import Ending
from layerscope._record.rank_agreement import RankAgreement, Wish
from layerscope._store import manifest
from layerscope._store.writer import RunWriter

_OVERDUE_STEPS = 1000
# What a program may end with because it was stopped.
_OWN_ERRORS = (None, TrainingStoppedError.__name__, SystemExit.__name__)


class Stopper:
    """Turns a chosen finding into the end of the training, between two steps.

    Any thread may `consider` findings. The stop falls due as a step completes, and the training's
    own thread then calls `take`, to set a trainer's flag, or `check`.

    Attributes:
        is_due: Whether the training should end now.
        has_stopped: Whether it has been told to.
        is_left_to_trainer: Whether a trainer's flag ends it, so that `check` must not.
    """

    def __init__(self, stop_on: Iterable[str], writer: RunWriter, boundary: ErrorBoundary) -> None:
        self.is_due = self.has_stopped = self.is_left_to_trainer = False
        self._choice = parse_choice(stop_on, "stop_on") if stop_on else None
        self._writer, self._boundary = writer, boundary
        self._finding: Finding | None = None
        self._agreement: RankAgreement | None = None
        self._has_group: Callable[[], bool] = bool
        self._is_agreed = False
        self._due_steps = 0

    def agree_through(self, agreement: RankAgreement, has_group: Callable[[], bool]) -> None:
        """Have the ranks of a job stop together, for as long as they have a process group."""
        self._agreement, self._has_group = agreement, has_group

    def consider(self, findings: Iterable[Finding]) -> None:
        """Ask for a stop if one of these findings is chosen."""
        if self._choice is None or self._finding:
            return
        chosen = (f for f in findings if f.kind != "hang" and self._choice.matches(f))
        if (finding := next(chosen, None)) and self._can_stop_all():
            self._finding = finding

    def complete_step(self, step: int) -> None:
        """Decide whether the training ends after this step. It falls due anew in each later one."""
        is_wanted = self._finding is not None
        if self._agreement and self._has_group():
            agreed = self._agreement.settle(step + 1, Wish(1, is_wanted))
            is_wanted = bool(agreed and agreed.is_suspicious)
        self._is_agreed |= is_wanted
        if self._is_agreed:
            self.is_due, self._due_steps = True, self._due_steps + 1
            if self._due_steps == _OVERDUE_STEPS and not self.has_stopped:
                message = "stop_on cannot end a compiled loop unless that calls rec.log."
                self._boundary.warn("stop_on", message)

    def take(self) -> bool:
        """Tell whether the training must end now. If so, the caller has to end it."""
        is_due, self.is_due = self.is_due, False
        self.has_stopped |= is_due
        return is_due

    def check(self) -> None:
        """Raise `TrainingStoppedError` if a loop of the user's must end now."""
        if self.is_due and not self.is_left_to_trainer and self.take():
            raise TrainingStoppedError(self.reason())

    def reason(self) -> str:
        """Return the sentences that tell the user of the stop."""
        what = headline(self._finding) if self._finding else "a finding on rank 0"
        return (
            f"stop_on ended the training, because of {what}. "
            f"For the details, run: layerscope diagnose {self._writer.path}"
        )

    def ending(self, seen: Ending) -> Ending:
        """Return the run's ending, given the one that the program showed."""
        if self.has_stopped and seen.error in _OWN_ERRORS:
            return Ending("stopped", self._finding.kind if self._finding else None)
        return seen

    def close(self) -> None:
        self.is_due = False
        if self._agreement:
            self._agreement.close()

    def _can_stop_all(self) -> bool:
        """Tell whether every rank records, since one that does not would be left waiting."""
        writer = self._writer
        if not self._has_group():
            return True
        joined = [o for o in manifest.joined(writer.folder) if o.attempt == writer.origin.attempt]
        if len(joined) < writer.world_size:
            self._boundary.warn("stop_on", "stop_on is ignored, since not every rank is recorded.")
        return len(joined) >= writer.world_size
