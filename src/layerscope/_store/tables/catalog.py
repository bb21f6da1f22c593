"""The catalog of a run's layers, tensors, tags and gaps, and the lookup of tensors by name.

The catalog is not stored as such. `read_catalog` builds it by replaying the events table.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from layerscope._errors import UsageError, did_you_mean
from layerscope._stats.schema import KINDS
from layerscope._store.reader import RunReader
from layerscope._store.tables.parquet import TableName
from layerscope._util.patterns import is_pattern, matcher

Record = dict[str, Any]

# Kinds that describe a tensor of another role. Every other kind is its own role.
_ROLES = {
    "grad": "weight",
    "update": "weight",
    "activation_grad": "activation",
    "input_grad": "input",
}
_WIRING_EVENTS = ("operations", "data", "loop", "optimizer_reset", "probes")
# How an `unobserved` event names one weight or buffer.
_STATE_LABEL = re.compile(r"(weight|buffer) ['\"](.*)['\"]")


def role_of(kind: str) -> str:
    """Return the role of the tensor that a kind of statistics describes: a "grad" is a weight's."""
    return _ROLES.get(kind, kind)


@dataclass
class Catalog:
    """What a run's events say about its model and its recording.

    Mappings are in order of first appearance, and lists of (step, value) in order of step.
    """

    layers: dict[str, Record] = field(default_factory=dict)
    # Keyed by role and name.
    tensors: dict[tuple[str, str], Record] = field(default_factory=dict)
    parameter_states: dict[str, list[tuple[int, Record]]] = field(default_factory=dict)
    training: dict[str, list[tuple[int, bool]]] = field(default_factory=dict)
    tags: list[tuple[int, Record]] = field(default_factory=list)
    # By step and first batch, the tags that torchember's ``mark`` gave to a validation pass.
    validation_tags: dict[tuple[int, int], Record] = field(default_factory=dict)
    dataflow: dict[str, Record] = field(default_factory=dict)
    # For each layer that is a stage of a pipeline, its ``index`` and the ``count`` of stages.
    stages: dict[str, Record] = field(default_factory=dict)
    # Steps at which a weight was announced again, since another tensor had taken its place.
    replaced_steps: set[int] = field(default_factory=set)
    # By step, why `on_spike` or `on_non_finite` had its update left out.
    skips: dict[int, Record] = field(default_factory=dict)
    # By step and rank, the latest that is known of each hang.
    hangs: dict[tuple[int, int], Record] = field(default_factory=dict)
    gaps: list[Record] = field(default_factory=list)
    unobserved: list[Record] = field(default_factory=list)
    # By type, the events of the loss, data and loop records and of the probes, of one rank.
    wiring: dict[str, list[tuple[int, Record]]] = field(
        default_factory=lambda: {event: [] for event in _WIRING_EVENTS}
    )
    # The lowest rank that has announced each tensor, whose description is the one that is kept.
    _describing_ranks: dict[tuple[str, str], int] = field(default_factory=dict, repr=False)
    _wiring_ranks: dict[str, int] = field(default_factory=dict, repr=False)

    def add(self, step: int, event: str, data: Record, rank: int = 0) -> None:
        """Apply one event. Events of unknown types are ignored."""
        match event:
            case "layers":
                for layer in data["layers"]:
                    self.layers.setdefault(layer["layer"], {}).update(layer)
            case "tensors":
                for tensor in data["tensors"]:
                    self._add_tensor(step, tensor, rank)
            case "parameter_state":
                for name, state in data["states"].items():
                    self.parameter_states.setdefault(name, []).append((step, state))
            case "modes":
                for name, training in data["training"].items():
                    self.training.setdefault(name, []).append((step, training))
            case "tags":
                self.tags.append((step, data["tags"]))
            case "validation_tags":
                self.validation_tags[step, data["call"]] = data["tags"]
            case "dataflow":
                self.dataflow.update(data["outputs"])
            case "layers_removed":
                self._remove_layers(set(data["layers"]))
            case "stage":
                self.stages[data["layer"]] = data
            case _ if event in _WIRING_EVENTS:
                # A pipeline has its inputs on one rank, and its targets on another.
                key = "targets" if self.stages and event == "data" and data["targets"] else event
                if rank == self._wiring_ranks.setdefault(key, rank):
                    self.wiring[event].append((step, data))
            case "skip":
                self.skips.setdefault(step, data)
            case "hang":
                self.hangs[step, rank] = data
            case "gap":
                self._add_gap({"first_step": step, **data})
            case "unobserved" if data not in self.unobserved:
                self.unobserved.append(data)

    def _add_tensor(self, step: int, tensor: Record, rank: int) -> None:
        key = tensor["role"], tensor["name"]
        reporter = self._describing_ranks.get(key)
        if reporter == rank and tensor["role"] == "weight":
            self.replaced_steps.add(step)
        if reporter is None or rank <= reporter:
            self._describing_ranks[key] = rank
            self.tensors.setdefault(key, {}).update(tensor)

    def _remove_layers(self, paths: set[str]) -> None:
        for path in paths:
            self.layers.pop(path, None)
            self.training.pop(path, None)
        for key in [key for key, tensor in self.tensors.items() if tensor["layer"] in paths]:
            del self.tensors[key]
            self.parameter_states.pop(key[1], None)

    def _add_gap(self, gap: Record) -> None:
        """Add a gap or extend a known one, since a growing gap is written at each flush."""
        for known in reversed(self.gaps):
            if known["first_step"] != gap["first_step"]:
                break
            if known["what"] == gap["what"] and known.get("rank") == gap.get("rank"):
                known["last_step"] = max(known["last_step"], gap["last_step"])
                return
        self.gaps.append(gap)

    def aliases(self, role: str, name: str) -> list[str]:
        """Return a tensor's other names: those of tied weights, and those of a shared layer."""
        tensor = self.tensors.get((role, name), {})
        layer = tensor.get("layer")
        names = list(tensor.get("aliases") or ())
        if layer and name.startswith(layer):
            others = self.layers.get(layer, {}).get("aliases") or ()
            names += [other + name.removeprefix(layer) for other in others]
        return [alias for alias in dict.fromkeys(names) if alias != name]

    def unobserved_state(self) -> dict[tuple[str, str], str]:
        """Return, by kind and name, why each weight or buffer could not be observed."""
        labels = ((_STATE_LABEL.fullmatch(item["what"]), item) for item in self.unobserved)
        return {(found[1], found[2]): item["reason"] for found, item in labels if found}

    def stage_of(self, layer: str) -> int:
        """Return the index of the pipeline stage that holds a layer, or 0 if none does."""
        around = (s for name, s in self.stages.items() if f"{layer}.".startswith(f"{name}."))
        return next((int(stage["index"]) for stage in around), 0)

    def execution_order(self) -> dict[str, int]:
        """Return the position of each layer that ran, in the order of their first outputs."""
        ran = dict.fromkeys(
            t["layer"] for (role, _), t in self.tensors.items() if role == "activation"
        )
        return {layer: place for place, layer in enumerate(ran)}


def _distinct_rows(reader: RunReader) -> Iterator[tuple[int, int, str, str, int]]:
    """Yield each event's attempt, step, type, JSON text and rank, without other ranks' duplicates.

    Only one rank's tags count in each attempt. Every rank's gaps are kept.
    """
    reporters: dict[tuple[int, int, str, str], int] = {}
    taggers: dict[int, int] = {}
    for batch in reader.batches("events", columns=["attempt", "step", "type", "data", "rank"]):
        columns = (column.to_pylist() for column in batch.columns)
        for attempt, step, event, text, rank in zip(*columns, strict=True):
            if event == "tags":
                reporter = taggers.setdefault(attempt, rank)
            else:
                reporter = reporters.setdefault((attempt, step, event, text), rank)
            if reporter == rank or event == "gap":
                yield attempt, step, event, text, rank


def _read_events(reader: RunReader) -> Iterator[tuple[int, str, Record, int]]:
    """Yield each event's step, type, data and rank, ordered by attempt, step, rank and arrival."""
    rows = list(_distinct_rows(reader))
    cutoff = reader.attempts.cutoffs()
    tagged = min((attempt for attempt, _, event, *_ in rows if event == "tags"), default=None)
    # An attempt starts with no tags in force.
    resets = [
        (attempt.number, start, "tags", '{"tags": {}}', 0)
        for attempt in reader.attempts.in_view()
        if tagged is not None and attempt.number > tagged
        if (start := attempt.start_step) is not None
        if (end := cutoff(attempt.number)) is None or start < end
    ]
    for attempt, step, event, text, rank in sorted(resets + rows, key=lambda row: row[:2]):
        data = json.loads(text)
        if event == "gap" and (end := cutoff(attempt)) is not None:
            data["last_step"] = min(data["last_step"], end - 1)
        if event == "gap" and reader.merges_ranks:
            data["rank"] = rank
        yield step, event, data, rank


def read_catalog(reader: RunReader) -> Catalog:
    """Build a run's catalog from its events."""
    catalog = Catalog()
    for event in _read_events(reader):
        catalog.add(*event)
    if catalog.stages:
        place = catalog.stage_of
        catalog.layers = dict(sorted(catalog.layers.items(), key=lambda pair: place(pair[0])))
        catalog.tensors = dict(sorted(catalog.tensors.items(), key=lambda p: place(p[1]["layer"])))
    return catalog


# For each stored kind and name, the names under which its rows were asked for.
Matches = dict[tuple[str, str], list[str]]


def as_strings(value: str | Iterable[str], argument: str) -> list[str]:
    """Return a user's argument, one string or several, as a list. Errors call it ``argument``."""
    values = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(item, str) for item in values):
        raise UsageError(f"{argument} must be a string or a list of strings; got {value!r:.80}.")
    return [str(item) for item in values]


def parse_kinds(kind: str | Iterable[str] | None) -> list[str]:
    """Return a user's ``kind`` argument as a list of valid kinds. None means all of them."""
    kinds = list(KINDS) if kind is None else as_strings(kind, "kind")
    for word in kinds:
        if word not in KINDS:
            raise UsageError(
                f"Unknown kind {word!r:.80}.{did_you_mean(word, KINDS)} "
                f"The kinds are {', '.join(KINDS)}."
            )
    return list(dict.fromkeys(kinds))


def match_names(
    reader: RunReader,
    catalog: Catalog,
    kinds: Sequence[str],
    asked: Sequence[str],
    table: TableName = "stats",
) -> Matches:
    """Find the stored tensors that the asked names, aliases and globs stand for.

    A name that exists is never taken as a glob.
    """
    known: dict[tuple[str, str], list[str]] = {
        (kind, name): catalog.aliases(role, name)
        for role, name in catalog.tensors
        for kind in kinds
        if role_of(kind) == role
    }
    if any(map(is_pattern, asked)):
        known = {key: [] for key in reader.names(kinds, table)} | known
    owners = {(kind, alias): name for (kind, name), aliases in known.items() for alias in aliases}
    owners |= {(kind, name): name for kind, name in known}

    matches: Matches = {}
    for text in asked:
        if not is_pattern(text) or any((kind, text) in owners for kind in kinds):
            found = [((kind, owners.get((kind, text), text)), text) for kind in kinds]
        else:
            fits = matcher([text])
            found = [
                (key, shown)
                for key, aliases in known.items()
                if (shown := next(filter(fits, [key[1], *aliases]), None)) is not None
            ]
        for key, shown in found:
            if shown not in matches.setdefault(key, []):
                matches[key].append(shown)
    return matches
