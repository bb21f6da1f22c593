"""Gathers what ``layerscope show`` tells of a run. ``overview_terminal.py`` lays it out."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from layerscope._diagnose.light_steps import first_failed_check
from layerscope._errors import UsageError
from layerscope._query import statistics, summaries
from layerscope._query.buckets import Buckets
from layerscope._query.outline import layer_order
from layerscope._query.scanning import WEIGHT_NORM, usual_gap
from layerscope._query.signal_summaries import SignalSummary, summarize_layers, summarize_signals
from layerscope._query.source import RunSource
from layerscope._query.statistics import RATIO, Array
from layerscope._query.summaries import FirstNonFinite, Summary, TensorSummaries
from layerscope._stats.schema import KINDS
from layerscope._store.reader import RunReader
from layerscope._store.tables import recorder_scalars
from layerscope._store.tables.catalog import Catalog
from layerscope._util.loss_names import loss_first

# Several for each character of the longest sparkline, so that the characters cover even spans.
_BUCKETS = 400
# The three columns of the table of layers.
_LAYER_STATS = {"activation": "std", "grad": "norm", "update": RATIO}


class TensorLabel(NamedTuple):
    """What names a row in the table of tensors."""

    kind: str
    name: str
    layer: str


class LayerRow(NamedTuple):
    """A row in the table of layers. A summary is None if the layer has no such tensor."""

    layer: str
    type: str | None
    activation_std: Summary | None
    grad_norm: Summary | None
    update_ratio: Summary | None


@dataclass(frozen=True)
class Overview:
    """All that ``show`` prints.

    With a ``stat`` it has ``tensors``, and with a ``signal`` that one's ``signals`` by layer. With
    neither it has ``layers``, and each of the ``signals`` over all layers.
    """

    path: str
    meta: Mapping[str, Any]
    # Which ranks the values are of, in words; empty for a single process.
    ranks: str
    steps: Array
    recorded_steps: int
    skipped_steps: int
    scalars: dict[str, Summary]
    timing: recorder_scalars.StepTimeBreakdown | None
    first_non_finite: FirstNonFinite | None
    stat: str | None
    layers: list[LayerRow]
    tensors: dict[TensorLabel, Summary]
    signal: str | None
    signals: list[SignalSummary]


def gather(
    source: RunSource,
    meta: Callable[[], Mapping[str, Any]],
    *,
    kind: str | None = None,
    stat: str | None = None,
    name: str | None = None,
    signal: str | None = None,
) -> Overview:
    """Summarise each layer of a run or, with any keyword, one statistic of each chosen tensor.

    With ``signal``, summarise that in each layer instead, or in those that ``name`` matches.
    ``meta`` returns ``Run.meta``. It is called last, since some damage is only found by reading.
    """
    statistics.check(kind, stat)
    if signal is not None:
        if kind is not None or stat is not None:
            raise UsageError("A signal has no kinds or statistics. Leave out --kind and --stat.")
    elif stat == RATIO:
        kind = "update"
    elif stat is None and (kind is not None or name is not None):
        stat = "norm" if kind in ("weight", "grad", "update") else "std"

    reader, catalog = source.reader, source.catalog()
    steps, recorded = _step_flags(reader, "recorded")
    _, skipped = _step_flags(reader, "skipped")
    stats = dict.fromkeys([kind] if kind else KINDS, stat) if stat else _LAYER_STATS
    buckets, found = _buckets(steps, usual_gap(recorded)), None
    if signal is None:
        found = TensorSummaries(source, buckets, stats, kind, name)
        signals = [] if stat else summarize_signals(reader, buckets)
    else:
        signals = summarize_layers(source, buckets, signal, name)
    scalars = summaries.summarize_scalars(reader, _buckets(steps, 1))
    warm_steps = steps[recorder_scalars.WARM_UP_STEPS :]
    onset = found.first_non_finite if found else None
    if found and not (kind or name) and (failed := first_failed_check(reader)):
        light = FirstNonFinite(failed[0], -1, *failed[1:])
        onset = min(onset or light, light)
    return Overview(
        path=reader.path,
        ranks=_describe_ranks(reader),
        steps=steps,
        recorded_steps=len(recorded),
        skipped_steps=len(skipped),
        scalars={key: scalars[key] for key in loss_first(scalars)},
        timing=recorder_scalars.read_breakdown(
            reader, int(warm_steps[0]) if len(warm_steps) else 0
        ),
        first_non_finite=onset,
        stat=stat,
        layers=_layer_rows(found, catalog) if found and not stat else [],
        tensors=_tensor_rows(found, stats, catalog) if found and stat else {},
        signal=signal,
        signals=signals,
        meta=meta(),
    )


def _describe_ranks(reader: RunReader) -> str:
    if (size := reader.attempts.world_size()) == 1:
        return ""
    return f"{size:,} ranks" if reader.rank is None else f"rank {reader.rank} of {size:,}"


def _step_flags(reader: RunReader, flag: str) -> tuple[Array, Array]:
    """Return the steps that have one of the recorder's flags, and those in which it is set."""
    table = reader.read("scalars", columns=["step", "value"], kinds=["recorder"], names=[flag])
    steps = table["step"].to_numpy()
    return np.unique(steps), np.unique(steps[table["value"].to_numpy() == 1])


def _buckets(steps: Array, every: int) -> Buckets:
    """Return buckets over the sorted steps, none narrower than the distance between records."""
    first, last = (int(steps[0]), int(steps[-1])) if len(steps) else (0, 0)
    return Buckets.over(first, last, _BUCKETS, every)


def _tensor_rows(
    found: TensorSummaries, stats: Mapping[str, str], catalog: Catalog
) -> dict[TensorLabel, Summary]:
    """Return each tensor's summary, sorted by layer, name and kind."""
    rows = {
        TensorLabel(kind, name, found.layers[kind, name]): summary
        for kind, stat in stats.items()
        for name, summary in found.of(kind, stat).items()
    }
    place = layer_order(catalog)
    order = sorted(rows, key=lambda row: (place(row.layer), row.name, KINDS.index(row.kind)))
    return {label: rows[label] for label in order}


def _layer_rows(found: TensorSummaries, catalog: Catalog) -> list[LayerRow]:
    """Return a row for each layer, with the summaries of its tensors joined."""

    def by_layer(kind: str, named: Mapping[str, Summary]) -> dict[str, list[Summary]]:
        layers = defaultdict(list)
        for name, summary in named.items():
            layers[found.layers[kind, name]].append(summary)
        return layers

    stds = by_layer("activation", found.of("activation", "std"))
    grads = by_layer("grad", found.of("grad", "norm"))
    norms, weight_norms = found.of("update", "norm"), found.of("update", WEIGHT_NORM)
    updates = by_layer("update", {name: norms[name] for name in weight_norms if name in norms})
    weights = by_layer("update", weight_norms)
    shown = {
        layer for (kind, _), layer in found.layers.items() if kind in (*_LAYER_STATS, "weight")
    }
    return [
        LayerRow(
            layer,
            catalog.layers.get(layer, {}).get("type"),
            summaries.join(stds[layer], np.maximum) if layer in stds else None,
            summaries.join(grads[layer], np.hypot) if layer in grads else None,
            summaries.joined_ratio(updates[layer], weights[layer]) if layer in updates else None,
        )
        for layer in sorted(shown, key=layer_order(catalog))
    ]


def as_data(overview: Overview) -> dict[str, Any]:
    """Return an overview as plain data, for ``show --json``."""
    meta, steps, onset = overview.meta, overview.steps, overview.first_non_finite
    data = {
        "path": overview.path,
        "status": meta["status"],
        "grad": meta.get("grad"),
        "steps": {
            "first": steps[0] if len(steps) else None,
            "last": steps[-1] if len(steps) else None,
            "count": len(steps),
            "recorded": overview.recorded_steps,
            "skipped": overview.skipped_steps,
        },
        "timing": overview.timing and overview.timing._asdict(),
        "first_non_finite": onset and {"step": onset.step, "kind": onset.kind, "name": onset.name},
        **{key: meta[key] for key in ("gaps", "unobserved", "thinned", "damaged", "missing_ranks")},
        "scalars": [{"name": name} | _with_range(row) for name, row in overview.scalars.items()],
    }
    if overview.stat:
        tensors = [label._asdict() | _with_range(row) for label, row in overview.tensors.items()]
        return data | {"stat": overview.stat, "tensors": tensors}
    data["signals"] = [
        {"name": row.name}
        | ({"layer": row.layer} if overview.signal else {})
        | _with_range(row.summary)
        | {"extreme": row.extreme and asdict(row.extreme)}
        for row in overview.signals
    ]
    if overview.signal:
        return data
    layers = [
        {key: _latest(cell) if isinstance(cell, Summary) else cell for key, cell in row.items()}
        for row in (layer._asdict() for layer in overview.layers)
    ]
    return data | {"layers": layers}


def _latest(summary: Summary) -> dict[str, Any]:
    return {
        "last": summary.last,
        "last_step": summary.last_step,
        "first_non_finite_step": summary.first_non_finite,
        "estimated": summary.curve.estimated,
    }


def _with_range(summary: Summary) -> dict[str, Any]:
    low, high = summary.curve.extremes()
    return _latest(summary) | {"min": low, "max": high}
