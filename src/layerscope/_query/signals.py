"""Reads a signal's rows for the views: one for each head or expert, or each layer's extreme.

A layer's *extreme* at a step is the value of its head or expert that is nearest to trouble, such as
the largest logit or the lowest entropy. A NaN or an infinity in any of them comes before all else.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from layerscope._errors import NotRecordedError, UsageError, did_you_mean
from layerscope._query.buckets import StatRows
from layerscope._query.statistics import Array
from layerscope._stats import signals
from layerscope._stats.signals import NORM_BEFORE_CLIP, SIGNALS
from layerscope._store.reader import RunReader
from layerscope._store.tables.segments import Segment
from layerscope._util.arrow import label_runs, run_starts, to_numpy

# The one statistic of a signal's rows.
VALUE = "value"

# For each signal and layer, the number of heads or experts, or 1.
SignalSizes = dict[str, dict[str, int]]


class Look(NamedTuple):
    """How every view shows a signal.

    Attributes:
        title: Its name in words.
        extreme: The end at which trouble lies.
        scale: The scale of its colours, or None for whichever suits the values. The logarithmic one
            leaves little room for values below 1. A signal on the other has linear curves too.
    """

    title: str
    extreme: Literal["highest", "lowest"] = "highest"
    scale: Literal["log", "from_zero"] | None = None


_LOOKS = {
    signals.LOGIT_MAX: Look("Largest attention logit", scale="log"),
    signals.ATTENTION_ENTROPY: Look("Attention entropy", "lowest", "from_zero"),
    signals.EXPERT_SHARE: Look("Share of an expert", scale="from_zero"),
    signals.ROUTER_ENTROPY: Look("Router entropy", "lowest", "from_zero"),
    signals.ADAM_RMS: Look("Adam's RMS", scale="from_zero"),
    signals.LOG_Z: Look("Log Z of the logits"),
    signals.GRAD_NORM: Look("Gradient norm"),
    NORM_BEFORE_CLIP: Look("Gradient norm before clipping"),
}


def look_of(name: str) -> Look:
    """Return how to show a signal, even one that a newer release has recorded."""
    return _LOOKS.get(name, Look(name))


def index_of(name: str) -> str | None:
    """Return what a signal's index counts: "head", "expert", or None if it has one value."""
    return SIGNALS[name].index if name in SIGNALS else None


def in_order(names: Collection[str]) -> list[str]:
    """Return signals' names in the order in which views list them."""
    return [name for name in _LOOKS if name in names] + sorted(set(names) - set(_LOOKS))


def unknown_signal_error(name: str) -> UsageError:
    """Return the error for a name that the table of signals cannot hold."""
    hint = did_you_mean(name, list(SIGNALS)) or f" There are: {', '.join(SIGNALS)}."
    where = " It is a column of run.steps()." if name == NORM_BEFORE_CLIP else hint
    return UsageError(f"There is no signal {name!r:.80}.{where}")


def no_signal_error(name: str, recorded: Collection[str]) -> UsageError | NotRecordedError:
    """Return the error for a signal that is not among those that a run has ``recorded``."""
    if name not in SIGNALS and name != NORM_BEFORE_CLIP:
        return unknown_signal_error(name)
    has = ", ".join(in_order(recorded)) or "no signals"
    return NotRecordedError(f"The run has no {name}. It has {has}.")


def no_layer_error(name: str, layer: str, layers: Sequence[str]) -> NotRecordedError:
    """Return the error for a layer that is not among the ``layers`` of a signal."""
    hint = did_you_mean(layer, layers) or f" One that has it is {layers[0]!r}."
    return NotRecordedError(f"The run has no {name} in a layer named {layer!r:.200}.{hint}")


class SignalRows(NamedTuple):
    """Rows of one signal as arrays. ``codes`` has each row's index into ``layers``."""

    layers: list[str]
    codes: Array
    steps: Array
    indices: Array
    values: Array

    def take(self, rows: Array | slice) -> "SignalRows":
        """Return some of the rows."""
        return SignalRows(self.layers, *(column[rows] for column in self[1:]))

    def extremes(self, name: str, *keys: Array) -> "SignalRows":
        """Return the most extreme of each run of rows that agree in all the ``keys``."""
        signed = self.values if look_of(name).extreme == "highest" else -self.values
        ranks, starts = np.where(np.isfinite(signed), signed, np.inf), run_starts(*keys)
        best = np.repeat(np.maximum.reduceat(ranks, starts), np.diff(starts, append=len(ranks)))
        hits = np.flatnonzero(ranks == best)
        return self.take(hits[np.searchsorted(hits, starts)])

    def as_stat_rows(self) -> StatRows:
        """Return rows that are sorted by layer and step in the form that buckets are made from."""
        return _stat_rows(self.layers, self.codes, self.steps, self.values)


def _stat_rows(names: list[str], codes: Array, steps: Array, values: Array) -> StatRows:
    bad = ~np.isfinite(values)
    return StatRows(names, codes, steps, bad, {VALUE: np.where(bad, np.nan, values)})


def read_extremes(
    reader: RunReader, names: Collection[str] | None, layers: Collection[str] | None, steps: range
) -> dict[str, SignalRows]:
    """Return each signal's extreme in each layer at each step, sorted by layer and step.

    The result must fit in memory, so ``steps`` should be those of about one file.
    """
    codes: dict[str, dict[str, int]] = defaultdict(dict)
    parts: dict[str, list[SignalRows]] = defaultdict(list)
    columns = ["name", "layer", "step", "index", "value"]
    for batch in reader.batches("signals", columns=columns, kinds=names, names=layers, steps=steps):
        labels, sizes = label_runs(batch, ["name", "layer"])
        own = np.array([codes[name].setdefault(layer, len(codes[name])) for name, layer in labels])
        rows = SignalRows([], np.repeat(own, sizes), *(to_numpy(batch[c]) for c in columns[2:]))
        end = 0
        for name, runs in groupby(zip(labels, sizes, strict=True), lambda run: run[0][0]):
            some = rows.take(slice(end, end := end + sum(size for _, size in runs)))
            parts[name].append(some.extremes(name, some.codes, some.steps))
    found = {}
    for name, pieces in parts.items():
        # The heads of one layer and step can lie in two batches.
        arrays = (np.concatenate(column) for column in zip(*(p[1:] for p in pieces), strict=True))
        rows = SignalRows(list(codes[name]), *arrays)
        rows = rows.take(np.lexsort((rows.steps, rows.codes)))
        found[name] = rows.extremes(name, rows.codes, rows.steps)
    return found


def scan_signal(
    reader: RunReader, name: str, layer: str | None, steps: range
) -> Iterator[StatRows]:
    """Yield each layer's extreme or, given a layer, its values with their indices as names."""
    if layer is None:
        found = read_extremes(reader, [name], None, steps)
        return (rows.as_stat_rows() for rows in found.values())
    columns = ["step", "index", "value"]
    batches = reader.batches("signals", columns=columns, kinds=[name], names=[layer], steps=steps)
    return map(_by_index, batches)


def _by_index(batch: pa.RecordBatch) -> StatRows:
    order = np.argsort(to_numpy(batch["index"]), kind="stable")
    steps, indices, values = (to_numpy(column)[order] for column in batch.columns)
    starts = run_starts(indices)
    codes = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(order)))
    return _stat_rows(list(map(str, indices[starts])), codes, steps, values)


def ends_of(files: Sequence[Segment]) -> set[Segment]:
    """Return each writer's first file and its last two, which tell what signals a run has."""
    writers = (list(own) for _, own in groupby(sorted(files), lambda file: file.origin))
    return {file for own in writers for file in (own[0], *own[-2:])}


def signal_names(reader: RunReader) -> list[str]:
    """Return the names in a run's table of signals, without reading all of a long one."""
    return in_order(find_signals(reader, ends_of(reader.visible("signals")), {}))


def find_signals(reader: RunReader, files: Collection[Segment], known: SignalSizes) -> SignalSizes:
    """Return the ``known`` signals and layers, together with those in some more files."""
    found = {name: dict(layers) for name, layers in known.items()}
    # By their flushes, since a file's last step is cut short where a resume hides the rest.
    wanted = {(file.origin, file.first_flush) for file in files}
    chosen = reader.restricted(lambda file: (file.origin, file.first_flush) in wanted)
    columns = ["name", "layer", "index"]
    for batch in chosen.batches("signals", columns=columns, merged=False) if files else ():
        labels, sizes = label_runs(batch, ["name", "layer"])
        highest = np.maximum.reduceat(to_numpy(batch["index"]), np.cumsum(sizes) - sizes)
        for (name, layer), index in zip(labels, highest.tolist(), strict=True):
            layers = found.setdefault(name, {})
            layers[layer] = max(layers.get(layer, 1), index + 1)
    return found
