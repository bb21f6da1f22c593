"""`TracedRecords`, which keeps the loss, data and loop records of a Keras or JAX run."""

from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from layerscope._record.receiver import Receiver
from layerscope._record.wiring.data import DataRecord, Target
from layerscope._record.wiring.messages import Contents, Message, class_indices
from layerscope._record.wiring.operations import (
    Operation,
    next_traced,
    result_figures,
    write_operations,
)
from layerscope._record.wiring.samples import Array, Figures, Sample, rounded

# The name under which the labels of validation batches are counted, beside their inputs.
VALIDATION_TARGETS = "targets"
_PREDICTION_STRIDE = 4
_MOST_GRAPHS = 3


class TracedRecords:
    """Receives the messages of a running step, and writes the events that ``records`` asks for.

    Compiled programs hold it, so it holds no model.
    """

    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self.wanted = frozenset(receiver.session.options.records)
        self._data = DataRecord(receiver.journal) if "data" in self.wanted else None
        self._is_due = self._data is not None
        self._next_traced = self._completed = 0
        self._targets: list[Target] = []
        self._seen: list[Contents] = []
        # By the id of each: the step's graphs, and the samples of their operations' results.
        self._graphs: dict[int, list[Operation]] = {}
        self._results: dict[int, Sample] = {}
        self._loop: Figures = {}
        self._written: Figures = {}
        # By the id of a random operation: its record, its latest key, and its counts.
        self._keys: dict[int, tuple[Operation, bytes, int, int]] = {}

    @property
    def is_traced(self) -> bool:
        """Whether the current step's settings and operations are written."""
        return self._completed >= self._next_traced

    @property
    def is_due(self) -> bool:
        """Whether anything would be done with a message of the current step."""
        return self._is_due or self.is_traced

    def send(self, message: Message, show: Callable[..., None]) -> None:
        """Have a channel's ``show`` bring a message here, each time that the step runs."""
        if message.tensors:
            show(partial(self._take, message.contents), *message.tensors)

    def note(self, **settings: Any) -> None:
        """Set some keys of the ``loop`` event."""
        self._loop |= settings

    def note_state(self, optimizer: int, counts: Figures) -> None:
        """Have the ``loop`` event hold these counts about an optimizer, as they are by then."""
        self._loop.setdefault("states", {})[str(optimizer)] = counts

    def complete_step(self) -> None:
        step, data = self._receiver.session.step, self._data
        targets, self._targets, self._seen = self._targets, [], []
        if self.is_traced:
            self._next_traced = next_traced(self._completed)
            self._write_graphs(step)
            self._write_loop(step)
        self._completed += 1
        if data:
            if targets:
                data.add_targets(step, targets)
            data.end_step()
            self._is_due = data.is_due

    def close(self) -> None:
        step = max(self._receiver.session.step - 1, 0)
        self._write_loop(step)
        if self._data:
            self._data.close_window(step)

    def _take(self, contents: Contents, *arrays: Array) -> None:
        session, data, began = self._receiver.session, self._data, perf_counter()
        if session.paused or not all(array.size for array in arrays):
            return
        if contents.is_validation:
            self._take_validation(contents, arrays)
            return
        if contents in self._seen:  # A later micro-batch.
            return
        self._seen.append(contents)
        for record, places in contents.keys:
            key = b"".join(arrays[place].tobytes() for place in places)
            _, latest, steps, repeats = self._keys.get(id(record), (record, None, 0, 0))
            self._keys[id(record)] = record, key, steps + 1, repeats + (key == latest)
        if self.is_traced and len(self._graphs) < _MOST_GRAPHS:
            self._graphs[id(contents.graph)] = contents.graph
            self._results |= {id(record): slot.read(arrays) for record, slot in contents.values}
        if data and self._is_due:
            step = session.steps.upcoming
            for name, slot in contents.inputs.items():
                if not data.has_input(step, name):
                    data.add_input(step, name, slot.read(arrays))
            is_scored = step % _PREDICTION_STRIDE == 0
            found = (call.read(arrays, is_scored) for call in contents.losses)
            self._targets += list(filter(None, found))[: _MOST_GRAPHS - len(self._targets)]
            data.seconds += perf_counter() - began

    def _take_validation(self, contents: Contents, arrays: Sequence[Array]) -> None:
        for name, slot in contents.inputs.items():
            if self._data and self._data.wants_validation(name):
                sample = slot.read(arrays)
                if found := class_indices(sample) if name == VALIDATION_TARGETS else sample:
                    self._data.add_validation(name, found)

    def _write_graphs(self, step: int) -> None:
        graphs, results, self._graphs, self._results = self._graphs, self._results, {}, {}
        batch = next(iter(results.values())).shape[0] if results else 1
        operations: list[Operation] = []
        for graph in graphs.values():
            first = len(operations)
            for record in graph:
                sources = [first + source for source in record["in"]]
                shape = [batch if side is None else side for side in record["shape"]]
                operations.append(record | {"in": sources, "shape": shape})
                if (sample := results.get(id(record))) and sample.values.size > 1:
                    operations[-1]["values"] = _figures(sample)
        # Rules read the figures from a loss's own operands.
        for operation in operations:
            if operation["op"] in ("flatten", "squeeze", "unsqueeze") and operation["in"]:
                source = operations[operation["in"][0]]
                operation |= {"values": source["values"]} if "values" in source else {}
        if operations and "loss" in self.wanted:
            write_operations(self._receiver.journal, step, operations)

    def _write_loop(self, step: int) -> None:
        random = [
            {key: record.get(key) for key in ("op", "at", "layer", "shape")}
            | {"steps": steps, "repeats": repeats}
            for record, _, steps, repeats in self._keys.values()
        ]
        settings = rounded(self._loop | ({"random": random} if random else {}))
        if settings != self._written and "loop" in self.wanted:
            self._written = settings
            self._receiver.journal.event(step, "loop", **settings)


def _figures(sample: Sample) -> Figures:
    """Return the figures of a result, with those that tell what kind of target it would be."""
    values = sample.values
    figures = result_figures([values])[0] | {"whole": float((values == np.round(values)).all())}
    if values.ndim > 1 and values.shape[-1] == sample.shape[-1]:
        figures["row_sum"] = rounded(values.sum(-1, dtype=np.float64).mean())
    return figures
