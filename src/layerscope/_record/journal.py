"""The buffer for everything in a run that is not a tensor's statistics: scalars, signals, events.

The manual's page on the run format describes each type of event.
"""

import json
import threading
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import pyarrow as pa

from layerscope._record.signal_buffer import SignalBuffer
from layerscope._stats.rows import Series
from layerscope._store.tables.parquet import EVENT_SCHEMA, SCALAR_SCHEMA

Item = TypeVar("Item")


@dataclass
class _Gap:
    """A range of steps in which something failed to be recorded. It grows while failures go on."""

    first_step: int
    last_step: int
    reason: str
    written: bool = False


class Journal:
    """A buffer of scalars, events and gaps, which any thread may fill and the flusher empties."""

    def __init__(self) -> None:
        # Failures this many steps apart make one gap, since no step between them was recorded.
        self.stride = 1
        # The step in progress, for threads that must not hold the session.
        self.step = 0
        self.signals = SignalBuffer()
        self.user_names: set[str] = set()
        self._scalars: deque[tuple[int, str, str, float]] = deque()
        self._events: deque[tuple[int, str, dict[str, Any]]] = deque()
        self._latest_gaps: dict[str, _Gap] = {}
        self._gap_lock = threading.Lock()
        self._unobserved: set[tuple[str, str]] = set()
        # The latest tags, the step from which they hold, and the tags of the step before that.
        self.tags: dict[str, Any] = {}
        self._tagged_from = 0
        self._earlier_tags = self.tags

    def scalar(self, step: int, name: str, value: float, source: str = "recorder") -> None:
        """Add a number for a step. ``source`` says whose it is, such as ``"user"``."""
        self._scalars.append((step, source, name, value))
        if source == "user":
            self.user_names.add(name)

    def event(self, step: int, event: str, **data: Any) -> None:
        """Add an event of the given type. Its data is stored as JSON."""
        self._events.append((step, event, data))

    def set_tags(self, step: int, tags: dict[str, Any]) -> None:
        """Put these tags in force from a step on."""
        if tags != self.tags:
            if step != self._tagged_from:
                self._tagged_from, self._earlier_tags = step, self.tags
            self.tags = tags
            self.event(step, "tags", tags=tags)

    def tags_since(self, step: int) -> dict[str, Any] | None:
        """Return the tags in force if they have changed since this step, the last to complete."""
        return self.tags if step < self._tagged_from and self.tags != self._earlier_tags else None

    def tensor(
        self, step: int, series: Series, shape: list[Any] | None, dtype: str, aliases: Sequence[str]
    ) -> None:
        """Add the event that describes a tensor, when it is seen for the first time."""
        record = {"name": series.name, "layer": series.layer, "role": series.kind}
        form = {"shape": shape, "dtype": dtype, "aliases": list(aliases)}
        self.event(step, "tensors", tensors=[record | form])

    def unobserved(self, step: int, what: str, reason: str) -> None:
        """Note, once, that something cannot be recorded in this set-up. A failure is a `gap`."""
        if (what, reason) not in self._unobserved:
            self._unobserved.add((what, reason))
            self.event(step, "unobserved", what=what, reason=reason)

    def gap(self, first_step: int, last_step: int, what: str, reason: str) -> None:
        """Note that recording ``what`` failed in a range of steps. Adjacent gaps are joined."""
        with self._gap_lock:
            gap = self._latest_gaps.get(what)
            if gap and gap.first_step <= first_step <= gap.last_step + self.stride:
                gap.written &= last_step <= gap.last_step
                gap.last_step = max(gap.last_step, last_step)
                return
            if gap:
                self._queue_gap(what, gap)
            self._latest_gaps[what] = _Gap(first_step, last_step, reason)

    def take_scalars(self) -> pa.Table:
        """Remove the buffered scalars, and return them as a table."""
        return _table(_drain(self._scalars), SCALAR_SCHEMA)

    def take_events(self) -> pa.Table:
        """Remove the buffered events and new or longer gaps, and return them as a table."""
        with self._gap_lock:
            for what, gap in self._latest_gaps.items():
                self._queue_gap(what, gap)
        events = _join_announcements(_drain(self._events))
        rows = [(step, event, json.dumps(data, default=str)) for step, event, data in events]
        return _table(rows, EVENT_SCHEMA)

    def _queue_gap(self, what: str, gap: _Gap) -> None:
        if not gap.written:
            gap.written = True
            self.event(gap.first_step, "gap", last_step=gap.last_step, what=what, reason=gap.reason)


def _drain(queue: deque[Item]) -> list[Item]:
    """Remove and return a queue's items, while other threads may still append to it."""
    return [queue.popleft() for _ in range(len(queue))]


def _join_announcements(
    events: list[tuple[int, str, dict[str, Any]]],
) -> list[tuple[int, str, dict[str, Any]]]:
    """Merge consecutive ``tensors`` events of one step into a single event."""
    joined: list[tuple[int, str, dict[str, Any]]] = []
    for step, event, data in events:
        if event == "tensors" and joined and joined[-1][:2] == (step, event):
            joined[-1][2]["tensors"] += data["tensors"]
        else:
            joined.append((step, event, data))
    return joined


@cache
def _empty_table(schema: pa.Schema) -> pa.Table:
    return schema.empty_table()


def _table(rows: list[Any], schema: pa.Schema) -> pa.Table:
    if not rows:
        return _empty_table(schema)
    # `zip(*rows)` would make an iterator for each row. So many objects bring on a full collection
    # of garbage, which stops the training for a quarter of a second.
    columns = [pa.array([row[at] for row in rows], type) for at, type in enumerate(schema.types)]
    return pa.table(columns, schema=schema)


class ModelEvents:
    """Writes the events that describe a model, each time with only what has changed.

    Each method writes the event of its own name.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._known: dict[str, dict[str, Any]] = {}

    def layers(self, step: int, records: Iterable[dict[str, Any]]) -> None:
        """Write each layer's type, aliases and number of parameters."""
        if changed := self._changes("layers", {record["layer"]: record for record in records}):
            self._journal.event(step, "layers", layers=list(changed.values()))

    def parameter_state(self, step: int, states: Mapping[str, dict[str, Any]]) -> None:
        """Write whether each parameter is frozen, and which optimizer and group hold it."""
        if changed := self._changes("states", states):
            self._journal.event(step, "parameter_state", states=changed)

    def modes(self, step: int, training: Mapping[str, bool]) -> None:
        """Write whether each layer is in train mode."""
        if changed := self._changes("modes", training):
            self._journal.event(step, "modes", training=changed)

    def dataflow(self, step: int, outputs: Mapping[str, dict[str, Any]]) -> None:
        """Write what made each layer's output, and where that output goes."""
        if changed := self._changes("dataflow", outputs):
            self._journal.event(step, "dataflow", outputs=changed)

    @property
    def flows(self) -> Mapping[str, dict[str, Any]]:
        """The latest ``dataflow`` record of each layer's output."""
        return self._known.get("dataflow", {})

    def _changes(self, topic: str, current: Mapping[str, Any]) -> dict[str, Any]:
        """Return the entries that differ from those last written, and remember them."""
        known = self._known.setdefault(topic, {})
        changed = {name: value for name, value in current.items() if known.get(name) != value}
        known.update(changed)
        return changed
