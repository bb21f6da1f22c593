"""The step count of a recording: which step is current, and when it opens, completes and ends.

Every step goes through three states::

    IDLE --open()--> OPEN --complete()--> COMPLETE --end(), or the next open()--> IDLE of step + 1

A step is complete once its optimizer has stepped, but it ends only when the next step's work
begins. So ``rec.log(loss=...)`` after ``optimizer.step()`` still belongs to the same step.

Each framework's code reports these events to `StepCounter`, and nothing else changes the count.
"""

import enum
from typing import Any, Protocol


class StepState(enum.Enum):
    """How far the current step has got."""

    # Nothing has happened in it yet.
    IDLE = enum.auto()
    # Its forward and backward passes are running.
    OPEN = enum.auto()
    # Its optimizer has stepped.
    COMPLETE = enum.auto()


IDLE, OPEN, COMPLETE = StepState.IDLE, StepState.OPEN, StepState.COMPLETE


class StepListener(Protocol):
    """The callbacks through which a `StepCounter` drives its `Session`."""

    def on_open(self) -> bool:
        """Start observing the step. Return False to be called again, as while it is paused."""

    def before_complete(self) -> None:
        """Act at the last moment at which rows of the step can be withdrawn."""

    def on_complete(self) -> None:
        """Act on a step that has just become complete."""

    def before_end(self) -> None:
        """Act on a step that is about to end. It may not be complete yet."""

    def on_end(self) -> None:
        """Act on a complete step, just before the number goes up."""


class StepCounter:
    """The owner of a recording's step number and of the current step's state.

    Other code reads its attributes, and changes them only through its methods. It holds its
    session, so code that must not keep a recording alive must not keep the counter either.

    Attributes:
        first: The number of the first step of this recording.
        number: The number of the current step.
        state: How far the current step has got.
        has_optimizer: Whether an optimizer completes the steps.
        counts_calls: Whether each call of the model is a step, for lack of an optimizer.
            If neither holds, only ``rec.step()`` counts steps.
        skips: For each update of this step that may have been withheld, whether it was.
        loss_is_bad: Whether this step's loss is known to be NaN or infinite.
    """

    def __init__(self, first: int, listener: StepListener) -> None:
        self.first = self.number = first
        self.state = IDLE
        self.has_optimizer = self.counts_calls = False
        self.skips: list[Any] = []
        self.loss_is_bad = False
        self._listener = listener
        self._is_observed = False

    @property
    def upcoming(self) -> int:
        """The number of the step that the next forward pass belongs to."""
        return self.number + (self.state is COMPLETE or (self.counts_calls and self.state is OPEN))

    @property
    def next_to_open(self) -> int:
        """The number of the first step in which nothing has happened yet."""
        return self.number + (self.state is not IDLE)

    def count_optimizer_steps(self) -> None:
        """Let an optimizer complete the steps from now on."""
        self.has_optimizer, self.counts_calls = True, False

    def count_model_calls(self) -> None:
        """Take each call of the model for a step from now on."""
        self.has_optimizer, self.counts_calls = False, True

    def count_by_hand(self) -> None:
        """Let only the user's loop or a trainer say from now on when a step is complete."""
        self.counts_calls = False

    def open(self) -> None:
        """Report training work, which ends a complete step and opens the next.

        Calling it again in an open step does nothing.
        """
        if self.state is COMPLETE:
            self.end()
        if not self._is_observed:
            self.state = OPEN
            self._is_observed = self._listener.on_open()

    def complete(self) -> None:
        """Report that the step's update is done. Calling it again does nothing."""
        if self.state is not COMPLETE:
            self._listener.before_complete()
            self.state = COMPLETE
            self._listener.on_complete()

    def complete_call(self) -> None:
        """Report a new call of the model, which completes the open step if calls are counted."""
        if self.counts_calls and self.state is OPEN:
            self.complete()

    def complete_by_hand(self) -> None:
        """Count one step for ``rec.step()``, and stop counting the model's calls."""
        self.count_by_hand()
        self.open()
        self.complete()

    def end(self) -> None:
        """End the step now, without waiting for the next one's work, and go on to the next."""
        self._listener.before_end()
        if self.state is not COMPLETE:
            self.complete()
        self._listener.on_end()
        self.number += 1
        self.state, self.skips = IDLE, []
        self._is_observed = self.loss_is_bad = False

    def end_last(self) -> None:
        """End the current step as the recording closes, if it counts as a step.

        A pass that its optimizer never followed does not: its number is still the next to train.
        """
        if self.state is COMPLETE or (self.state is OPEN and not self.has_optimizer):
            self.end()
        self.skips = []

    def skip_update(self, whether: Any = True) -> None:
        """Report that an update of this step was withheld, as a loss scaler does on overflow.

        ``whether`` may be a number on a device, which is then read without waiting for it.
        """
        self.skips.append(whether)

    def note_bad_loss(self) -> None:
        """Report that this step's loss is NaN or infinite."""
        self.loss_is_bad = True
