"""What a run's events add up to: its layers, tensors, tags and gaps."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from layerscope._store.reader import RunReader

Record = dict[str, Any]

# Kinds that describe a tensor of another role. Every other kind is its own role.
_ROLES = {
    "grad": "weight",
    "update": "weight",
    "activation_grad": "activation",
    "input_grad": "input",
}


def role_of(kind: str) -> str:
    return _ROLES.get(kind, kind)


@dataclass
class Catalog:
    """Mappings are in order of first appearance, and lists of (step, value) in order of step."""

    layers: dict[str, Record] = field(default_factory=dict)
    # By role and name.
    tensors: dict[tuple[str, str], Record] = field(default_factory=dict)
    parameter_states: dict[str, list[tuple[int, Record]]] = field(default_factory=dict)
    training: dict[str, list[tuple[int, bool]]] = field(default_factory=dict)
    tags: list[tuple[int, Record]] = field(default_factory=list)
    dataflow: dict[str, Record] = field(default_factory=dict)
    # Steps at which a weight was announced again, since another tensor had taken its place.
    replaced_steps: set[int] = field(default_factory=set)
    gaps: list[Record] = field(default_factory=list)
    unobserved: list[Record] = field(default_factory=list)

    def add(self, step: int, event: str, data: Record) -> None:
        match event:
            case "layers":
                for layer in data["layers"]:
                    self.layers.setdefault(layer["layer"], {}).update(layer)
            case "tensors":
                for tensor in data["tensors"]:
                    if tensor["role"] == "weight" and ("weight", tensor["name"]) in self.tensors:
                        self.replaced_steps.add(step)
                    self.tensors.setdefault((tensor["role"], tensor["name"]), {}).update(tensor)
            case "parameter_state":
                for name, state in data["states"].items():
                    self.parameter_states.setdefault(name, []).append((step, state))
            case "modes":
                for name, training in data["training"].items():
                    self.training.setdefault(name, []).append((step, training))
            case "tags":
                self.tags.append((step, data["tags"]))
            case "dataflow":
                self.dataflow.update(data["outputs"])
            case "gap":
                self._add_gap({"first_step": step, **data})
            case "unobserved" if data not in self.unobserved:
                self.unobserved.append(data)

    def _add_gap(self, gap: Record) -> None:
        """A gap that is still growing is written again at each flush."""
        for known in reversed(self.gaps):
            if known["first_step"] != gap["first_step"]:
                break
            if known["what"] == gap["what"]:
                known["last_step"] = max(known["last_step"], gap["last_step"])
                return
        self.gaps.append(gap)

    def aliases(self, role: str, name: str) -> list[str]:
        """Return a tensor's other names: its own, and those that a shared layer gives it."""
        tensor = self.tensors.get((role, name), {})
        layer = tensor.get("layer")
        names = list(tensor.get("aliases") or ())
        if layer and name.startswith(layer):
            others = self.layers.get(layer, {}).get("aliases") or ()
            names += [other + name.removeprefix(layer) for other in others]
        return [alias for alias in dict.fromkeys(names) if alias != name]

    def execution_order(self) -> dict[str, int]:
        """Return the place of each layer that ran, by when its first output was seen."""
        ran = dict.fromkeys(
            t["layer"] for (role, _), t in self.tensors.items() if role == "activation"
        )
        return {layer: place for place, layer in enumerate(ran)}


def read_events(reader: RunReader) -> Iterator[tuple[int, str, Record]]:
    """Yield each event's step, type and data, by attempt, then by step, then by arrival."""
    table = reader.read("events", columns=["attempt", "step", "type", "data"])
    rows = list(zip(*(column.to_pylist() for column in table.columns), strict=True))
    cutoff = reader.attempts.cutoffs()
    tagged = min((attempt for attempt, _, event, _ in rows if event == "tags"), default=None)
    # An attempt starts with no tags in force.
    resets = [
        (attempt.number, start, "tags", '{"tags": {}}')
        for attempt in reader.attempts.in_view()
        if tagged is not None and attempt.number > tagged
        if (start := attempt.start_step) is not None
        if (end := cutoff(attempt.number)) is None or start < end
    ]
    for attempt, step, event, text in sorted(resets + rows, key=lambda row: row[:2]):
        data = json.loads(text)
        if event == "gap" and (end := cutoff(attempt)) is not None:
            data["last_step"] = min(data["last_step"], end - 1)
        yield step, event, data


def read_catalog(reader: RunReader) -> Catalog:
    catalog = Catalog()
    for event in read_events(reader):
        catalog.add(*event)
    return catalog
