"""What is recorded in a step: the step's plan."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from layerscope._stats.rows import Series

# A tap is a callback that needs whole tensors, such as a snapshot or a custom metric. It is given
# the step, the series, the call's number and the framework's tensor, detached and unscaled.
Tap = Callable[[int, Series, int, Any], None]


@dataclass(slots=True)
class StepPlan:
    """What to observe in one step. `Session.plan_for` makes it, and every hook consults it.

    Attributes:
        step: The step's number.
        recorded: Whether the step gets statistics.
        measured: The kinds of tensor that get statistics.
        taps: By kind, the callbacks that need whole tensors, for snapshots and metrics.
        light: The kinds that get the cheap measures of light_steps.py, under an overhead budget.
        wanted: The kinds that are measured or tapped.
        is_usual: Whether weights, gradients and updates are all measured and nothing is tapped,
            which allows a faster path.
    """

    step: int
    recorded: bool = False
    measured: frozenset[str] = frozenset()
    taps: Mapping[str, Sequence[Tap]] = field(default_factory=dict)
    light: frozenset[str] = frozenset()
    wanted: frozenset[str] = field(init=False)
    is_usual: bool = field(init=False)

    def __post_init__(self) -> None:
        self.set_taps(self.taps)

    def set_taps(self, taps: Mapping[str, Sequence[Tap]]) -> None:
        """Replace the taps, and update the fields that depend on them."""
        self.taps, self.wanted = taps, self.measured.union(taps)
        self.is_usual = not taps and self.measured >= {"weight", "grad", "update"}
