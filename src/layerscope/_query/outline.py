"""Finds out what a run holds at one moment: its files, steps, tensors, scalars and tags."""

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from layerscope._errors import NotRecordedError, UsageError, did_you_mean, whole_number
from layerscope._query.buckets import Buckets
from layerscope._query.scanning import usual_gap
from layerscope._query.statistics import Array
from layerscope._stats.layout import UPDATE_SAMPLE
from layerscope._stats.schema import KINDS
from layerscope._stats.signals import NORM_BEFORE_CLIP
from layerscope._store.reader import RunReader
from layerscope._store.tables import digest_files
from layerscope._store.tables.catalog import Catalog, read_catalog, role_of
from layerscope._store.tables.recorder_scalars import PHASES, STEP
from layerscope._store.tables.segments import Segment
from layerscope._util.arrow import label_runs, to_numpy
from layerscope._util.loss_names import loss_first, loss_name

MOST_BUCKETS = 4096
LAST_STEP = 2**53
# Past this many rows, a few files are searched for names. Reading finds any others later.
_MOST_SEARCHED_ROWS = 3_000_000
_MOST_TAG_VALUES = 100
ESTIMATE_COLUMNS = ["kind", "name", "estimated"]
# The recorder's scalars that are shown beside the logged ones.
SHOWN_SCALARS = ("lr", "loss_scale", NORM_BEFORE_CLIP)

# Pairs of a kind and a name.
Labels = set[tuple[str, str]]


@dataclass(frozen=True)
class Window:
    """The steps that a query covers, and how finely. Making one checks a user's values.

    Attributes:
        first: The first step, or None for the run's. It is widened to a whole bucket.
        last: The last step, which is included, or None for the run's. It is widened too.
        width: The most buckets to return.
        tag: With ``value``, keeps only the steps at which this tag had that value.
    """

    first: int | None = None
    last: int | None = None
    width: int = 1000
    tag: str | None = None
    value: Any = None

    def __post_init__(self) -> None:
        first, last = self.first, self.last
        for name, step in (("first", first), ("last", last)):
            if step is not None and not 0 <= whole_number(step, name) <= LAST_STEP:
                raise UsageError(f"first and last must be steps from 0 to {LAST_STEP}; got {step}.")
        if first is not None and last is not None and first > last:
            raise UsageError(f"first must not come after last, but {first} is after {last}.")
        if not 1 <= self.width <= MOST_BUCKETS:
            raise UsageError(f"width must be from 1 to {MOST_BUCKETS}, not {self.width}.")
        if (self.tag is None) != (self.value is None):
            raise UsageError("tag and value go together.")


class RunFiles(NamedTuple):
    """A run's visible files and its number of attempts. While these are equal, so are its rows."""

    stats: tuple[Segment, ...]
    scalars: tuple[Segment, ...]
    signals: tuple[Segment, ...]
    events: tuple[Segment, ...]
    attempts: int

    @classmethod
    def of(cls, reader: RunReader) -> "RunFiles":
        """List the files that a reader sees now."""
        stats, scalars, signals = (
            tuple(reader.visible(t)) for t in ("stats", "scalars", "signals")
        )
        events = tuple(reader.segments("events"))
        return cls(stats, scalars, signals, events, len(reader.attempts.in_view()))

    def span(self) -> tuple[int, int] | None:
        """Return the first and last step that the files cover, or None if there are none."""
        if not (files := self.stats + self.scalars + self.signals):
            return None
        first = max(min(file.first_step for file in files), 0)
        return first, max(first, *(file.last_step for file in files))


@dataclass(frozen=True)
class RunOutline:
    """What a query must know of a run before it reads statistics.

    Attributes:
        files: The files that it was read from.
        catalog: The layers, tensors and tags.
        scalars: The source of each logged value, learning rate, loss scale and norm before
            clipping, by name. The loss comes first.
        costs: The timings and resource samples. They are named ``source:name``, since the user may
            log the same names.
        recorded: The steps that have statistics, sorted.
        digest_strides: The bucket lengths of the run's digests.
    """

    files: RunFiles
    catalog: Catalog
    scalars: dict[str, str]
    costs: tuple[str, ...]
    recorded: Array
    digest_strides: frozenset[int]

    @classmethod
    def read(cls, reader: RunReader, files: RunFiles, old: "RunOutline | None") -> "RunOutline":
        """Read the outline from a run's scalars. ``old`` lends its catalog if that still holds."""
        same = old and (old.files.events, old.files.attempts) == (files.events, files.attempts)
        catalog = old.catalog if old and same else read_catalog(reader)
        sources: dict[str, str] = {}
        costs: set[str] = set()
        recorded = [np.zeros(0, np.int64)]
        for batch in reader.batches("scalars", columns=["step", "source", "name", "value"]):
            labels, lengths = label_runs(batch, ["source", "name"])
            for (kind, label), length, end in zip(labels, lengths, np.cumsum(lengths), strict=True):
                if kind == "user":
                    sources[label] = kind
                elif kind == "system" or label in (STEP, *PHASES):
                    costs.add(f"{kind}:{label}")
                elif label.partition("/")[0] in SHOWN_SCALARS:
                    sources.setdefault(label, kind)
                elif label == "recorded":
                    flags = batch.slice(end - length, length)
                    recorded.append(to_numpy(flags["step"])[to_numpy(flags["value"]) == 1])
        order = sorted(loss_first(sources), key=lambda name: sources[name] != "user")
        scalars = {name: sources[name] for name in order}
        steps = np.unique(np.concatenate(recorded))
        strides = frozenset(digest.stride for digest in digest_files.find(reader.folder))
        return cls(files, catalog, scalars, tuple(sorted(costs - {"system:time"})), steps, strides)

    @cached_property
    def loss_name(self) -> str | None:
        """The name under which the loss was logged, if it was."""
        return loss_name(self.scalars)

    @cached_property
    def every(self) -> int:
        """The usual distance between steps that have statistics."""
        return usual_gap(self.recorded)

    @property
    def finest_quick_stride(self) -> int:
        """The shortest bucket in which the whole run can be read from digests, if it has any."""
        return min((s for s in self.digest_strides if s % self.every == 0), default=self.every)

    def buckets(self, window: Window, unit: int, most: int = MOST_BUCKETS) -> Buckets:
        """Return the buckets of a window, but no more than ``most`` of them.

        The range is widened to whole buckets, but never past the run's end. A bucket is a multiple
        of ``unit`` steps long, unless the range is short and has steps off that grid.
        """
        start, end = self.files.span() or (0, 0)
        low, high = max(start, int(window.first or 0)), end
        if window.last is not None:
            high = min(end, int(window.last))
        if low > high:
            # The run has none of these steps.
            step = high if high < start else low
            return Buckets(step, step, 1)
        width = min(window.width, most)
        if high - low < width:
            within = self.recorded[slice(*np.searchsorted(self.recorded, [low, high + 1]))]
            unit = 1 if (within % unit).any() else unit
        return self.within_run(Buckets.over(low, high, width, unit))

    def within_run(self, buckets: Buckets) -> Buckets:
        """Return the buckets with the last one cut short at the run's last step."""
        _, end = self.files.span() or (0, 0)
        return buckets._replace(last=min(buckets.last, end))

    def whole(self, width: int, unit: int) -> Buckets:
        """Return at most ``width`` buckets over the whole run."""
        return Buckets.over(*self.files.span() or (0, 0), width, unit)

    def tags(self) -> dict[str, list[Any]]:
        """Return the values that each tag has had, up to a hundred of them."""
        found: dict[str, list[Any]] = {}
        for _, tags in self.catalog.tags:
            for name, value in tags.items():
                values = found.setdefault(name, [])
                if value is not None and len(values) < _MOST_TAG_VALUES and value not in values:
                    values.append(value)
        return found

    def switches(self, window: Window) -> tuple[int, ...] | None:
        """Return the steps at which a window's tag takes on its value and loses it, alternately.

        With no tag, return None, which stands for no filter.
        """
        if (tag := window.tag) is None:
            return None
        if not any(tag in tags for _, tags in self.catalog.tags):
            raise NotRecordedError(f"No tag {tag!r:.80} was set.{did_you_mean(tag, self.tags())}")
        steps: list[int] = []
        for step, tags in sorted(dict(self.catalog.tags).items()):
            if _is_value(tags.get(tag), window.value) != len(steps) % 2:
                steps.append(step)
        return tuple(steps)

    @cached_property
    def _catalog_places(self) -> dict[tuple[str, str], int]:
        return {key: place for place, key in enumerate(self.catalog.tensors)}

    @cached_property
    def places(self) -> dict[str, int]:
        """Each layer's place in the order of execution."""
        return self.catalog.execution_order()

    def describe(self, kind: str, names: Iterable[str]) -> list[dict[str, Any]]:
        """Return the name, layer, shape and dtype of some tensors, in order of execution."""
        role, records = role_of(kind), []
        for name in names:
            known = self.catalog.tensors.get((role, name), {})
            record = {"name": name, "layer": known.get("layer") or ""}
            records.append(record | {key: known.get(key) for key in ("shape", "dtype")})

        def place(record: dict[str, Any]) -> tuple[int, int, str]:
            layer = record["layer"]
            # A layer that is never called, as in attention, goes with the one around it.
            while layer and layer not in self.places:
                layer = layer[: max(layer.rfind("."), layer.rfind("/"), 0)]
            listed = self._catalog_places.get((role, record["name"]), len(self._catalog_places))
            ran = 0 if role == "input" else self.places.get(layer, len(self.places))
            return ran, listed, record["name"]

        return sorted(records, key=place)


def layer_order(catalog: Catalog) -> Callable[[str], tuple[int, str]]:
    """Return a sort key for layers: the order in which they returned, then those with no output."""
    layers = dict.fromkeys([*catalog.execution_order(), *catalog.layers])
    places = {layer: place for place, layer in enumerate(layers)}
    return lambda layer: (places.get(layer, len(places)), layer)


def find_labels(reader: RunReader, outline: RunOutline) -> tuple[Labels, Labels]:
    """Return the kind and name of each tensor that has statistics, and of each that has estimates.

    Of a large run, only the first and the last file are read.
    """
    files = outline.files.stats
    steps = sum(file.last_step - file.first_step + 1 for file in files) // outline.every
    spans: list[range | None] = [None]
    if len(files) > 2 and 3 * len(outline.catalog.tensors) * steps > _MOST_SEARCHED_ROWS:
        spans = [range(file.first_step, file.last_step + 1) for file in (files[0], files[-1])]
    found: Labels = set()
    estimated: Labels = set()
    for span in spans:
        for batch in reader.batches(columns=ESTIMATE_COLUMNS, steps=span, merged=False):
            found.update(label_runs(batch, ["kind", "name"])[0])
            estimated |= estimated_in([batch])
    # A weight may be trained only between the ends. Its size then tells how it was measured.
    for (role, name), tensor in outline.catalog.tensors.items():
        is_large = role == role_of("update") and _elements(tensor.get("shape")) > UPDATE_SAMPLE
        if is_large and ("update", name) not in found:
            estimated.add(("update", name))
    return {label for label in found if label[0] in KINDS}, estimated


def _elements(shape: Any) -> int:
    """Return the number of elements in a recorded shape, ignoring axes of unknown length."""
    return math.prod(size for size in shape or () if isinstance(size, int))


def no_tensor_error(kind: str, name: str, labels: Labels) -> NotRecordedError:
    """Return the error for a tensor that is not among ``labels``, with the nearest alternative."""
    if kinds := sorted(other for other, known in labels if known == name):
        hint = f" That name has the kinds {', '.join(kinds)}."
    else:
        hint = did_you_mean(name, [known for other, known in labels if other == kind])
    return NotRecordedError(f"The run has no {kind} named {name!r:.200}.{hint}")


def estimated_in(batches: Iterable[pa.RecordBatch]) -> Labels:
    """Return each kind and name that has an estimate in these rows of ``ESTIMATE_COLUMNS``."""
    found: Labels = set()
    for batch in batches:
        if batch["estimated"].true_count:
            found.update(label_runs(batch.filter(batch["estimated"]), ["kind", "name"])[0])
    return found


def _is_value(stored: Any, wanted: Any) -> bool:
    """Whether a tag's stored value is the wanted one. From a URL, a number or bool comes as
    text.
    """
    if isinstance(wanted, str) and not isinstance(stored, str):
        try:
            wanted = json.loads(wanted)
        except (ValueError, RecursionError):
            return False
    return stored is not None and bool(stored == wanted)
