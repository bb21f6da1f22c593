"""What is to be observed in one step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from layerscope._summary.rows import Series

# Is given the step, the series, the call and the framework's tensor, detached and unscaled.
Tap = Callable[[int, Series, int, Any], None]


@dataclass(slots=True)
class Plan:
    """``measured`` kinds get statistics, and ``taps`` see whole tensors. Either is ``wanted``."""

    step: int
    recorded: bool = False
    measured: frozenset[str] = frozenset()
    taps: Mapping[str, Sequence[Tap]] = field(default_factory=dict)
    wanted: frozenset[str] = field(init=False)
    # Whether all of a parameter's kinds are measured, and nothing is tapped.
    is_usual: bool = field(init=False)

    def __post_init__(self) -> None:
        self.set_taps(self.taps)

    def set_taps(self, taps: Mapping[str, Sequence[Tap]]) -> None:
        self.taps, self.wanted = taps, self.measured.union(taps)
        self.is_usual = not taps and self.measured >= {"weight", "grad", "update"}
