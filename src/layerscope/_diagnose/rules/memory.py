"""Finds memory leaks: host or GPU memory that keeps growing with the steps."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from layerscope._diagnose import phrases
from layerscope._diagnose.finding import Finding
from layerscope._diagnose.history import RunHistory, ScalarCurve
from layerscope._store.tables.recorder_scalars import STEP_MEMORY, SYSTEM_SOURCE
from layerscope._util.arrow import to_numpy
from layerscope._util.text import size

# More than the recorder's buffers and compaction take.
_LEAST_BYTES = 80e6
_LEAST_GPU_BYTES = 256e6
_LEAST_SHARE = 0.1
_FEWEST_STEPS = 12
_FEWEST_READINGS = 8
_MOST_READINGS = 2000
_MOST_GPUS = 32
# The stretches that are tried, as shares of the run that end with it. None has the warm-up.
_STRETCHES = (0.9, 0.7, 0.5, 0.35, 0.25, 0.15, 0.1, 0.05, 0.02)
_HOST_AVAILABLE = "memory_available_bytes"
# What can grow, and the reading that tells how much room it has.
_LIMITS = {STEP_MEMORY: _HOST_AVAILABLE} | {
    f"gpu/{index}/memory_bytes": f"gpu/{index}/memory_limit_bytes" for index in range(_MOST_GPUS)
}


class MemoryClimb(NamedTuple):
    """A steady growth of memory: its first step, its rate, and the bytes gained so far."""

    onset: int
    bytes_per_step: float
    grown: float


def memory_growth(history: RunHistory) -> Iterator[Finding]:
    """Report the steepest climb on the host, and on a GPU. Each process is judged alone."""
    found: dict[bool, list[Finding]] = defaultdict(list)
    for (_, rank), curves in _read(history).items():
        for name in sorted(curves.keys() & _LIMITS.keys()):
            on_host = name == STEP_MEMORY
            least = _LEAST_BYTES if on_host else _LEAST_GPU_BYTES
            if climb := find_climb(curves[name], least):
                found[on_host].append(_finding(history, rank, name, curves, climb))
    for findings in found.values():
        yield max(findings, key=lambda finding: finding.evidence["bytes_per_step"])


def find_climb(memory: ScalarCurve, least: float) -> MemoryClimb | None:
    """Return the steady growth of at least ``least`` bytes with which a memory curve ends, if any.

    Memory must rise in each quarter of the stretch, must not slow down, and must not be freed.
    """
    steps, values = memory
    floor = np.minimum.accumulate(values[::-1])[::-1]
    first, last = int(steps[0]), int(steps[-1])
    earliest = float(first)
    for share in _STRETCHES:
        length = share * (last - first)
        if length < _FEWEST_STEPS or (steps >= last - length).sum() < _FEWEST_READINGS:
            break
        quarters = np.diff(np.interp(np.linspace(last - 2 * length, last, 9), steps, floor))
        before, rises = quarters[:4], quarters[4:]
        usual = float(np.median(rises))
        is_steady = rises.min() >= 0.4 * usual
        # A cache or an allocator's pool fills ever more slowly.
        slows = rises[2:].sum() < 0.6 * rises[:2].sum() or np.median(before) > 1.3 * usual
        if is_steady and not slows and 4 * usual >= max(least, _LEAST_SHARE * floor[-1]):
            rate = 4 * usual / length
            # From the onset on, memory climbs at more than half this rate.
            at = int(np.argmin(np.where(steps >= earliest, floor - rate / 2 * steps, np.inf)))
            grown = float(floor[-1] - floor[at])
            # What is freed after each epoch climbs too, but no higher than before.
            if floor[-1] - np.quantile(values[: at + 1], 0.9) >= grown / 2:
                return MemoryClimb(int(steps[at]), rate, grown)
        if not is_steady:
            earliest = last - length
    return None


def _finding(
    history: RunHistory, rank: int, name: str, curves: dict[str, ScalarCurve], climb: MemoryClimb
) -> Finding:
    steps, values = curves[name]
    on_host, now = name == STEP_MEMORY, float(values[-1])
    device = "host" if on_host else name.rpartition("/")[0]
    subject = "The process's memory" if on_host else f"The memory in use on GPU {device[4:]}"
    message = (
        f"{subject}{f' of rank {rank}' * history.reader.merges_ranks} grows by "
        f"{size(climb.bytes_per_step)} a step, and has gained {size(climb.grown)}."
    )
    evidence = {"device": device, "bytes_per_step": climb.bytes_per_step}
    evidence |= {"grown_bytes": climb.grown, "memory_bytes": now}
    evidence |= {"rank": rank} if history.reader.merges_ranks else {}
    is_urgent = False
    if limit := curves.get(_LIMITS[name]):
        # What the host had left was read a little earlier or later than the last step.
        then = float(np.interp(limit.steps[-1], steps, values)) if on_host else 0.0
        steps_left = max(then + limit.values[-1] - now, 0) / climb.bytes_per_step
        evidence["runs_out_at_step"] = end = int(steps[-1] + steps_left)
        message += f" At this rate it runs out near step {end:,}"
        if clock := history.facts.get("time"):
            seconds = np.diff(clock.between(climb.onset, steps[-1] + 1))
            if len(seconds):
                evidence["seconds_left"] = left = float(steps_left * np.median(seconds))
                message += f", after {_duration(left)} more"
        message += "."
        is_urgent = steps_left < steps[-1] - climb.onset
    advice = history.phrase(phrases.MEMORY_LEAK)
    return Finding(
        kind="memory_growth",
        severity="error" if is_urgent else "warning",
        step=climb.onset,
        message=message,
        evidence=evidence,
        advice=advice + ("" if on_host else " Other processes on that GPU count too."),
    )


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:,.0f} hours"


def _read(history: RunHistory) -> dict[tuple[int, int], dict[str, ScalarCurve]]:
    """Return the curves of each attempt and rank, thinned as they are read."""
    clock = history.facts.get("time")
    width = 1 + (len(clock.steps) // _MOST_READINGS if clock else 0)
    parts: dict[tuple[int, int, str], list[ScalarCurve]] = defaultdict(list)
    for batch in history.reader.batches(
        "scalars",
        columns=["attempt", "rank", "name", "step", "value"],
        kinds=[SYSTEM_SOURCE],
        names=[*_LIMITS, *_LIMITS.values()],
        merged=False,
    ):
        # A batch comes from one file, and so from one process.
        codes, steps, values = map(to_numpy, (batch["name"].indices, batch["step"], batch["value"]))
        for code in np.unique(codes):
            own = (codes == code) & np.isfinite(values)
            if own.any():
                name = batch["name"].dictionary[int(code)].as_py()
                key = batch["attempt"][0].as_py(), batch["rank"][0].as_py(), name
                parts[key].append(_thinned(ScalarCurve(steps[own], values[own]), width))
    curves: dict[tuple[int, int], dict[str, ScalarCurve]] = defaultdict(dict)
    for (attempt, rank, name), pieces in parts.items():
        whole = ScalarCurve(*(np.concatenate(column) for column in zip(*pieces, strict=True)))
        curves[attempt, rank][name] = _thinned(whole, width)
    return curves


def _thinned(curve: ScalarCurve, width: int) -> ScalarCurve:
    firsts = np.unique(curve.steps // width, return_index=True)[1]
    return ScalarCurve(curve.steps[firsts], curve.values[firsts])
