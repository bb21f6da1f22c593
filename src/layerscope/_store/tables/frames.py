"""Builds the pandas DataFrames that a `Run` returns, from Arrow rows and from the catalog."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from layerscope._store.reader import RunReader
from layerscope._store.tables.catalog import Catalog, Matches, Record
from layerscope._store.tables.parquet import NO_INDEX
from layerscope._store.tables.recorder_scalars import PHASES, STEP, STEP_MEMORY, SYSTEM_SOURCE
from layerscope._util.arrow import label_runs

_FIRST_RESOURCES = ("time", "cpu_percent", "machine_cpu_percent", "memory_bytes")


def to_frame(table: pa.Table, sort_by: Sequence[str]) -> pd.DataFrame:
    """Return a table as a DataFrame, sorted stably by ``sort_by``, with labels as plain strings."""
    table = table.combine_chunks()
    table = table.take(np.lexsort([table[name].to_numpy() for name in reversed(sort_by)]))
    plain = pa.schema(
        (field.name, pa.large_string() if pa.types.is_dictionary(field.type) else field.type)
        for field in table.schema
    )
    frame: pd.DataFrame = table.cast(plain).to_pandas()
    return frame


def under_asked_names(batch: pa.RecordBatch, matches: Matches) -> pa.RecordBatch:
    """Return the rows that `match_names` matched, renamed to the names that the user asked for.

    A tensor that was asked for under two names, such as a tied weight, appears under both.
    """
    keys, sizes = label_runs(batch, ["kind", "name"])
    shown: dict[str, int] = {}
    stretches = []
    for key, size, end in zip(keys, sizes, np.cumsum(sizes), strict=True):
        for asked in matches.get(key, ()):
            stretches.append((end - size, size, shown.setdefault(asked, len(shown))))
    firsts, lengths, codes = np.array(stretches, np.int64).reshape(-1, 3).T
    rows = np.arange(lengths.sum()) + np.repeat(firsts - np.cumsum(lengths) + lengths, lengths)
    labels = pa.DictionaryArray.from_arrays(
        np.repeat(codes, lengths).astype(np.int32), pa.array(list(shown), pa.string())
    )
    index = batch.schema.get_field_index("name")
    return batch.take(rows).set_column(index, batch.schema.field(index), labels)


def marks_of(frame: pd.DataFrame, marks: Mapping[tuple[int, int], Record]) -> NDArray[np.int64]:
    """Return the place in ``marks`` of each validation row's tags, or -1 if it has none."""
    places = np.full(len(frame), -1)
    calls, by_step = frame["call"].to_numpy(), frame.groupby("step").indices
    for (step, first), place in sorted((key, place) for place, key in enumerate(marks)):
        rows = np.asarray(by_step.get(step, ()), np.int64)
        places[rows[calls[rows] >= first]] = place
    return places


def with_tags(
    frame: pd.DataFrame, tags: Sequence[tuple[int, Record]], marks: Iterable[Record] = ()
) -> pd.DataFrame:
    """Return a frame with a column for each tag, holding the value in force at each row's step.

    If the frame has the column ``mark``, from `marks_of`, that chooses among ``marks`` instead.
    """
    in_force = np.searchsorted([step for step, _ in tags], frame["step"], side="right") - 1
    if "mark" in frame:
        own, frame = frame["mark"].to_numpy(), frame.drop(columns="mark")
        in_force = np.where(own < 0, in_force, len(tags) + own)
        tags = [*tags, *((0, values) for values in marks)]
    keys = dict.fromkeys(key for _, values in tags for key in values)
    columns: dict[str, Any] = {}
    for key in keys:
        column = key
        while column in frame or column in columns or (column != key and column in keys):
            column = f"tag_{column}"
        values = [values.get(key) for _, values in tags]
        if len(frame) and in_force.min() < 0:
            values.append(None)
        columns[column] = pd.Series(values).take(in_force).reset_index(drop=True)
    return frame.join(pd.DataFrame(columns)) if columns else frame


def step_frame(scalars: pd.DataFrame) -> pd.DataFrame:
    """Pivot the recorder's scalars into one row for each step."""
    latest = scalars.drop_duplicates(["step", "name"], keep="last")
    wide = latest.pivot(index="step", columns="name", values="value")
    first = ["time", "recorded", "skipped", *(name for name in (STEP, *PHASES) if name in wide)]
    wide = wide.reindex(columns=[*first, *(name for name in wide if name not in first)])
    # A step that was cut short may have a learning rate, but was never listed.
    wide = wide[wide["time"].notna() | wide["recorded"].notna()]
    for flag in ("recorded", "skipped"):
        wide[flag] = wide[flag] == 1
    return wide.rename_axis(columns=None).reset_index()


def signal_frame(rows: pa.Table) -> pd.DataFrame:
    """Return rows of signals in order, with no ``index`` where a signal has one value."""
    frame = to_frame(rows, ["step"]).astype({"index": "Int64", "value": float})
    frame["index"] = frame["index"].mask(frame["index"] == NO_INDEX)
    return frame.sort_values(["step", "layer", "name", "index"], ignore_index=True)


def layer_frame(catalog: Catalog) -> pd.DataFrame:
    """Return one row for each layer, with its type, size and place in the order of execution."""
    columns = ["layer", "type", "parameters", "leaf"]
    frame = pd.DataFrame(list(catalog.layers.values()), columns=columns)
    order = catalog.execution_order()
    frame["order"] = pd.array([order.get(layer) for layer in catalog.layers], dtype="Int64")
    frame["called"] = frame["order"].notna()
    return frame


def tensor_frame(catalog: Catalog) -> pd.DataFrame:
    """Return one row for each tensor, with its shape and aliases, and a weight's latest state."""
    rows = []
    for (role, name), tensor in catalog.tensors.items():
        states = catalog.parameter_states.get(name) if role == "weight" else None
        shape = tensor.get("shape")
        rows.append(
            tensor
            | {"shape": None if shape is None else tuple(shape)}
            | {"aliases": tuple(catalog.aliases(role, name))}
            | (states[-1][1] if states else {})
        )
    states_types = {"frozen": "boolean", "optimizer": "Int64", "group": "Int64"}
    columns = ["name", "role", "layer", "shape", "dtype", "aliases", *states_types]
    return pd.DataFrame(rows, columns=columns).astype(states_types)


def resource_frame(reader: RunReader) -> pd.DataFrame:
    """Return one row for each sample of the CPU, memory, disk and GPUs. Ranks are never merged."""
    keys = ["attempt", "step", "rank"]
    table = reader.read(
        "scalars", columns=[*keys, "name", "value"], kinds=[SYSTEM_SOURCE], merged=False
    )
    rows = to_frame(table, keys)
    rows = rows[rows["name"] != STEP_MEMORY]
    # Every sample has every name, so a step's nth values belong together.
    rows = rows.assign(turn=rows.groupby([*keys, "name"]).cumcount())
    wide = rows.pivot(index=[*keys, "turn"], columns="name", values="value")
    others = sorted(set(wide.columns) - {*_FIRST_RESOURCES}, key=lambda name: ("/" in name, name))
    wide = wide.rename_axis(columns=None).reset_index()
    wide = wide.reindex(columns=["step", *_FIRST_RESOURCES, *others, "attempt", "rank"])
    return wide.dropna(subset="time").reset_index(drop=True)
