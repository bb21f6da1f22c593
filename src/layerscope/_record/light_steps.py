"""What is kept of the steps that the budget does not record in full.

Such a *light* step has each parameter's gradient norm, as a signal. It also checks whether the
tensors between some layers are finite, forwards and backwards. Of those checks the run keeps only
their number, and the place where a NaN or infinity began.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from layerscope._record.journal import Journal
from layerscope._stats.signals import CHECKED_TENSORS, ORIGIN_EVENT


@dataclass(slots=True, eq=False)
class Passage:
    """The way of one tensor between the checked layers.

    Attributes:
        giver: The outermost layer that has returned it, if any has.
        takers: The layers that were given it.
    """

    giver: str | None = None
    takers: list[str] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Check:
    """One look at a tensor or its gradient. The extremes are filled in once they are known.

    Attributes:
        of: What it is to ``layer``. A batch is an input that the user's code gave.
        is_partial: Whether it was so large that only its beginning was read.
    """

    of: Literal["batch", "input", "output", "gradient"]
    layer: str
    passage: Passage
    is_partial: bool
    low: float = 0.0
    high: float = 0.0

    @property
    def has_nan(self) -> bool:
        return math.isnan(self.low) or math.isnan(self.high)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)


class OriginLog:
    """Writes where a light step's values stop being finite, each time that this changes."""

    def __init__(self, journal: Journal, rank: int) -> None:
        self._journal, self._rank = journal, rank
        self._written: dict[str, Any] | None = None
        # What held an infinity in the step before, as a mask does in every step.
        self._infinite: set[tuple[str, str]] = set()
        # What has held a NaN that went no further, as a batch with missing values does.
        self._harmless: set[tuple[str, str]] = set()

    def add(self, step: int, checks: Sequence[Check]) -> dict[str, Any]:
        """Take a step's checks in their order, and return the data of its event."""
        forward = [check for check in checks if check.of != "gradient"]
        backward = [check for check in checks if check.of == "gradient"]
        first, last = self._first_bad(forward), next((c for c in backward if not c.is_finite), None)
        data = {
            "rank": self._rank,
            "forward": first and {"of": first.of, "layer": first.layer, "nan": first.has_nan},
            "backward": last
            and {"giver": last.passage.giver, "takers": last.passage.takers, "nan": last.has_nan},
            "partial": list(dict.fromkeys(c.layer for c in forward if c.is_partial))[:1],
        }
        self._infinite = {(c.of, c.layer) for c in forward if not (c.is_finite or c.has_nan)}
        if first and forward[-1].is_finite and last is None:
            self._harmless |= {(c.of, c.layer) for c in forward if c.has_nan}
        if data != self._written:
            self._written = data
            self._journal.event(step, ORIGIN_EVENT, **data)
        self._journal.scalar(step, CHECKED_TENSORS, float(len(checks)))
        return data

    def _first_bad(self, checks: list[Check]) -> Check | None:
        """Return the first check that found a NaN or an infinity which is not usual there."""
        for place, check in enumerate(checks):
            key = check.of, check.layer
            if check.has_nan and key not in self._harmless:
                return check
            if check.is_finite or (key in self._infinite and not check.has_nan):
                continue
            following = next((c for c in checks[place + 1 :] if c.of == "output"), None)
            is_absorbed = following is not None and following.is_finite
            if not (is_absorbed or (check.low == -math.inf and check.high == 0)):
                return check
        return None
