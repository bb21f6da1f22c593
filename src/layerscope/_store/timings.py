"""The names under which a run holds each step's time, and their totals."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from layerscope._store.reader import RunReader

STEP = "step_seconds"
DATA = "data_seconds"
FORWARD = "forward_seconds"
BACKWARD = "backward_seconds"
OPTIMIZER = "optimizer_seconds"
VALIDATION = "validation_seconds"
RECORDER = "recorder_seconds"
# Where all are recorded, they add up to STEP.
PHASES = (DATA, FORWARD, BACKWARD, OPTIMIZER, VALIDATION, RECORDER)
# The part of DATA that was seen to pass inside a data loader.
LOADER = "loader_seconds"
# What is left of STEP where a phase cannot be seen. It is never stored.
UNSPLIT = "unsplit_seconds"
# These load, compile and allocate.
WARM_UP_STEPS = 3


class Breakdown(NamedTuple):
    step_seconds: float
    # From 0 to 1, by the phase's short name.
    shares: dict[str, float]


def short_name(phase: str) -> str:
    return phase.removesuffix("_seconds")


def duration(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def read_breakdown(reader: RunReader, first_step: int) -> Breakdown | None:
    """Return the mean step from this one on, or None if none was timed."""
    totals: dict[str, float] = defaultdict(float)
    count = 0
    for batch in reader.batches(
        "scalars",
        columns=["name", "value"],
        kinds=["recorder"],
        names=[STEP, *PHASES],
        steps=slice(first_step, None),
    ):
        codes, values = batch["name"].indices.to_numpy(), batch["value"].to_numpy()
        for code, name in enumerate(batch["name"].dictionary.to_pylist()):
            if len(own := values[codes == code]):
                totals[name] += float(own.sum())
                count += len(own) * (name == STEP)
    return Breakdown(totals[STEP] / count, _shares(totals)) if totals[STEP] else None


def _shares(totals: Mapping[str, float]) -> dict[str, float]:
    parts = {phase: totals[phase] for phase in PHASES if phase in totals}
    # Each figure of a job is its slowest rank's, so together they can exceed the step.
    whole = max(totals[STEP], known := sum(parts.values()))
    if whole - known > 1e-3 * whole:
        parts[UNSPLIT] = whole - known
    return {short_name(phase): seconds / whole for phase, seconds in parts.items()}
