"""Shows a run of layerscope by epoch."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from numpy.typing import NDArray

from layerscope._api.run import Run
from layerscope._store.paramlake.contents import CONVERTED, KINDS, Contents, Key, Track

_TYPES = {kind: tensor_type for tensor_type, kind in KINDS.items()}


def contents_of(run: Run) -> Contents:
    meta, stored = run.meta, run.snapshots().query("call == 0")
    attributes = {name: meta.get(name) for name in ("framework", "framework_version", "status")}
    contents = Contents(attributes | {"timestamp": meta["created"]})
    if CONVERTED in meta:
        contents.attributes |= meta[CONVERTED]
        in_step = at_end = {step: step for step in stored["step"]}
        for step, name, value in run.scalars().itertuples(index=False):
            contents.metrics.setdefault(name, {})[step] = value
    else:
        in_step, at_end = _read_epochs(run, contents)
    layers, tensors = run.layers, run.tensors
    for layer, layer_type in zip(layers["layer"], layers["type"], strict=True):
        contents.layers[layer] = {"name": layer, "type": layer_type}
    frozen = set(tensors["name"][tensors["frozen"].fillna(False)])
    for (kind, name), rows in stored.groupby(["kind", "name"], sort=False):
        kind, name, held = str(kind), str(name), set(rows["step"])
        steps = at_end if kind in ("weight", "buffer") else in_step
        epochs = [epoch for epoch, step in steps.items() if step in held]
        if epochs and (key := _key(kind, name, frozen)):
            read = partial(_read, partial(run.tensor, name, kind=kind), steps)
            contents.tensors[key] = Track(sorted(epochs), read)
    return contents


def _read_epochs(run: Run, contents: Contents) -> tuple[dict[int, int], dict[int, int]]:
    """Note the metrics. Return, by epoch, the steps of its gradients and of its weights."""
    in_step, at_end, last_step = {}, {}, run._reader.last_step
    events = run.sql("SELECT step, data FROM events WHERE type = 'epoch'")
    for step, text in events.itertuples(index=False):
        facts = json.loads(text)
        epoch, state_step = facts["epoch"], facts["state_step"]
        # A version also has the first step of the epoch that follows it.
        if last_step is None or (state_step or 0) <= last_step:
            in_step[epoch], at_end[epoch] = step, state_step
            for name, value in facts["metrics"].items():
                contents.metrics.setdefault(name, {})[epoch] = value
    if in_step:
        contents.attributes |= dict.fromkeys(("current_step", "final_step"), max(in_step))
    return in_step, at_end


def _key(kind: str, name: str, frozen: set[str]) -> Key | None:
    if kind == "activation":
        layer, bracket, part = name.partition("[")
        return Key(layer, "activations", f"activation{bracket}{part}") if layer else None
    layer, _, variable = name.rpartition("/")
    tensor_type = "non_trainable" if kind == "weight" and name in frozen else _TYPES.get(kind)
    return Key(layer, tensor_type, variable) if tensor_type else None


def _read(tensor: Callable[..., NDArray[Any]], steps: Mapping[int, int], at: int) -> NDArray[Any]:
    return tensor(step=steps[at])
