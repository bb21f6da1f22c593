"""The rule for a step that the recorder's watchdog saw stuck."""

from collections.abc import Iterator, Sequence
from typing import Any

from layerscope._diagnose.finding import Finding
from layerscope._diagnose.history import RunHistory
from layerscope._store.tables.missing_ranks import name_ranks
from layerscope._util.text import counted

_PHASES = {
    "forward": "the forward pass",
    "backward": "the backward pass",
    "optimizer": "the optimizer",
}


def hang(history: RunHistory) -> Iterator[Finding]:
    """Find the step that is stuck or never went on, or else the longest one that did go on."""
    hangs, times = history.catalog.hangs, history.facts.get("time")
    last = int(times.steps[-1]) if times else -1
    # Other ranks may get a step ahead of one that is stuck, but no further.
    lead = int(history.reader.attempts.world_size() > 1)
    stuck = [key for key, seen in hangs.items() if not seen["ended"] and last < key[0] + 2 * lead]
    if keys := stuck or list(hangs):
        # The rank that is furthest behind holds up the others.
        step, rank = min(
            keys, key=lambda k: (hangs[k]["waiting"], k[0] if stuck else -hangs[k]["seconds"], k)
        )
        yield describe(
            step,
            hangs[step, rank] | {"ended": not stuck},
            is_job=bool(lead),
            others=sorted({r for s, r in keys if abs(s - step) <= 1} - {rank}),
            is_alive=history.status == "running",
            count=1 if stuck else len({s for s, _ in keys}),
        )


def describe(
    step: int,
    seen: dict[str, Any],
    is_job: bool,
    others: Sequence[int] = (),
    is_alive: bool = True,
    count: int = 1,
) -> Finding:
    """Return the finding for a ``hang`` event. ``others`` are the ranks that were stuck too."""
    where = f" in {_PHASES[seen['phase']]}" if seen["phase"] in _PHASES else ""
    where += f" of {seen['layer']!r}" if seen["layer"] else ""
    where += f", some time after {seen['after']!r}" if seen["after"] else ""
    where += f", at {seen['at']}" if seen["at"] else ""
    where += f", on rank {seen['rank']}" if is_job else ""
    time = f"{seen['seconds']:,.0f} s"
    advice = "Look at what that line waits for, such as a lock, a file, a device or a loop's end."
    if seen["ended"]:
        message = f"Step {step} was stuck for {time}{where}, and then went on."
        message += f" That happened in {counted(count, 'step')}." if count > 1 else ""
    elif is_alive:
        message = f"Step {step} has been stuck for over {time}{where}."
    else:
        message = f"Step {step} was stuck for over {time}{where}, and never went on."
    if others:
        message += f" The same step was stuck on {name_ranks(others)}."
    if seen["waiting"]:
        advice = (
            "It may be waiting for another rank. Check that all ranks are alive, have as many "
            "batches, and make the same collective calls."
        )
    evidence = {name: seen[name] for name in ("phase", "rank", "seconds")} | {"source": seen["at"]}
    return Finding(
        kind="hang",
        severity="warning" if seen["ended"] else "error",
        layer=seen["layer"],
        step=step,
        message=message,
        evidence=evidence | ({"other_ranks": list(others)} if others else {}),
        advice=advice,
    )
