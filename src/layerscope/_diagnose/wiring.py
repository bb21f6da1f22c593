"""`Wiring`, the view of a run's loss, data and loop records and of its probes that rules read."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

from layerscope._diagnose.graph import Graph
from layerscope._store.tables.catalog import Catalog

Figures = dict[str, Any]


class Event(NamedTuple):
    """One thing that the loop did, the optimizer or model that it did it to, and the line."""

    what: str
    whom: int | str | None
    line: str | None

    @property
    def at(self) -> str:
        return f" at {self.line}" if self.line else ""


class Cycle(NamedTuple):
    """The events from one update to the next, and when and how often they came in that order."""

    events: list[Event]
    first_step: int
    last_step: int
    times: int

    def find(self, what: str) -> Event | None:
        return next((event for event in self.events if event.what == what), None)


class Wiring:
    """The records of one run. A figure that was stored as null is left out.

    Attributes:
        graphs: The traced steps that reached a backward pass.
        windows: The data record's windows, each with its first ``step``.
        loop: The latest ``loop`` event.
        resets: Each step at which an optimizer's state went back, with what was seen.
        probes: The probes' results, each with its ``step`` and ``model``.
    """

    def __init__(self, catalog: Catalog, framework: str | None) -> None:
        records = catalog.wiring
        graphs = (
            Graph(step, data["operations"], framework) for step, data in records["operations"]
        )
        self.graphs = [graph for graph in graphs if graph.losses]
        self.windows = [_known(data) | {"step": step} for step, data in records["data"]]
        self.loop: Figures = _known(records["loop"][-1][1]) if records["loop"] else {}
        self.resets = records["optimizer_reset"]
        self.probes = [
            _known(result) | {"step": step, "model": data["model"]}
            for step, data in records["probes"]
            for result in data["results"]
        ]

    @cached_property
    def cycles(self) -> list[Cycle]:
        """The loop's cycles, the most common first."""
        cycles = [
            Cycle([Event(*e) for e in c["events"]], c["first_step"], c["last_step"], c["count"])
            for c in self.loop.get("cycles", ())
        ]
        return sorted(cycles, key=lambda cycle: -cycle.times)

    @property
    def optimizers(self) -> list[Figures]:
        """Each optimizer's type and its first group's settings."""
        return list(self.loop.get("optimizers", ()))

    @property
    def is_bootstrapped(self) -> bool:
        """Whether any traced step has a bootstrapped target, as in reinforcement learning."""
        return any(graph.bootstraps for graph in self.graphs)

    def times(self, what: str) -> int:
        """Return how often the loop did something."""
        return sum(c.times * sum(event.what == what for event in c.events) for c in self.cycles)

    def inputs(self) -> dict[str, list[Figures]]:
        """Return each input's figures in each window, with the window's ``step``."""
        found: dict[str, list[Figures]] = {}
        for window in self.windows:
            for name, figures in window["inputs"].items():
                found.setdefault(name, []).append(figures | {"step": window["step"]})
        return found

    def targets(self) -> list[list[Figures]]:
        """Return each loss function's targets' figures in each window, with its ``step``."""
        found: dict[tuple[int, str], list[Figures]] = {}
        for window in self.windows:
            for number, figures in enumerate(window["targets"]):
                series = found.setdefault((number, figures["function"]), [])
                series.append(figures | {"step": window["step"]})
        return list(found.values())

    def results(self, probe: str) -> list[Figures]:
        """Return one probe's results, from the times when it was not skipped."""
        return [r for r in self.probes if r["probe"] == probe and r.get("holds") is not None]


def _known(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _known(item) for key, item in value.items() if item is not None}
    return [_known(item) for item in value] if isinstance(value, list) else value


def average(windows: Iterable[Figures], key: str) -> float:
    """Return a figure's mean over windows, weighted by their batches, or NaN if none has it."""
    known = [(window[key], window["batches"]) for window in windows if key in window]
    total = sum(batches for _, batches in known)
    return sum(value * batches for value, batches in known) / total if total else float("nan")
