"""The cached queries behind every picture of a run: curves, heatmaps and distributions."""

import threading

from layerscope._errors import NotRecordedError, did_you_mean
from layerscope._query import signals, statistics
from layerscope._query.buckets import BucketGrid, Buckets
from layerscope._query.cache import GridCache, GridLoader
from layerscope._query.distribution import read_distribution
from layerscope._query.outline import (
    MOST_BUCKETS,
    Labels,
    RunFiles,
    RunOutline,
    Window,
    find_labels,
    layer_order,
    no_tensor_error,
)
from layerscope._query.results import Curve, Distribution, Heatmap
from layerscope._query.scanning import RowFilter
from layerscope._query.signals import SignalSizes
from layerscope._query.statistics import DIGESTED, RATIO, STATISTICS
from layerscope._stats.schema import KINDS
from layerscope._stats.signals import NORM_BEFORE_CLIP
from layerscope._store.reader import RunReader
from layerscope._store.tables.catalog import role_of
from layerscope._store.tables.segments import Segment

_MOST_CELLS = 2_000_000
_MOST_HISTOGRAMS = 512
_CACHED_BUCKETS = 2048
# A zoom that would read more rows than this is answered from the cached, wider buckets.
_MOST_ZOOM_ROWS = 2_500_000
_FEW_FILES = 4


class RunQuery:
    """Answers questions about one run, live or finished, and caches what it has reduced.

    Any thread may ask. Each answer covers all that had been written when it was asked for.
    """

    def __init__(self, reader: RunReader, cache: GridCache | None = None) -> None:
        self.reader = reader
        # Stands for this run in the keys of a cache that several runs share.
        self.key = object()
        self._cache = cache or GridCache()
        self._grids = GridLoader(self._cache, self.key, reader, parallel=True)
        self._outline: RunOutline | None = None
        self._outline_lock = threading.Lock()
        self._labels: Labels = set()
        self._estimated: Labels = set()
        self._signals: SignalSizes = {}
        self._searched: set[Segment] = set()

    def outline(self) -> RunOutline:
        """Return what the run holds now. It is read again only if the run's files have changed."""
        with self._outline_lock:
            files = RunFiles.of(self.reader)
            if self._outline is None or self._outline.files != files:
                outline = RunOutline.read(self.reader, files, self._outline)
                if self._outline and self._outline.files.attempts != files.attempts:
                    self._labels, self._estimated = set(), set()
                    self._signals, self._searched = {}, set()
                labels, estimated = find_labels(self.reader, outline)
                self._estimated |= estimated
                self._labels.update(labels)
                ends = signals.ends_of(files.signals)
                self._signals = signals.find_signals(
                    self.reader, ends - self._searched, self._signals
                )
                self._outline, self._searched = outline, ends
            return self._outline

    def names(self) -> dict[str, list[str]]:
        """Return the tensors' names for each kind that has statistics, as of the last query.

        In a long run, a tensor that appears only in the middle is found by the first heatmap.
        """
        found: dict[str, list[str]] = {kind: [] for kind in KINDS}
        for kind, name in self._labels.copy():
            found[kind].append(name)
        return {kind: names for kind, names in found.items() if names}

    def signals(self) -> SignalSizes:
        """Return the run's signals, each with its layers in order of execution.

        The norm before clipping is among them, with no layer.
        """
        outline = self.outline()
        found, place = dict(self._signals), layer_order(outline.catalog)
        if NORM_BEFORE_CLIP in outline.scalars:
            found[NORM_BEFORE_CLIP] = {}
        return {
            name: {layer: found[name][layer] for layer in sorted(found[name], key=place)}
            for name in signals.in_order(found)
        }

    def stored_name(self, kind: str, name: str) -> str:
        """Return the name under which a tensor has statistics, given that name or an alias."""
        statistics.check(kind)
        catalog, known = self.outline().catalog, self.names().get(kind, [])
        owners = {alias: own for own in known for alias in catalog.aliases(role_of(kind), own)}
        if name not in known and name not in owners:
            raise no_tensor_error(kind, name, self._labels.copy())
        return name if name in known else owners[name]

    def is_estimated(self, kind: str, name: str, stat: str | None = None) -> bool:
        """Whether any of a tensor's values, or of one statistic, was scaled up from a sample."""
        return (kind, name) in self._estimated and not (stat and STATISTICS[stat].always_exact)

    def scalars(self, name: str, window: Window) -> Curve:
        """Return the curve of a scalar that is in the outline's ``scalars`` or ``costs``.

        "loss" stands for the loss, under whichever name it was logged.
        """
        outline = self.outline()
        if name == "loss":
            name = outline.loss_name or name
        if name in outline.scalars:
            source = outline.scalars[name]
        elif name in outline.costs:
            source, _, name = name.partition(":")
        else:
            hint = did_you_mean(name, outline.scalars) or " Log one with rec.log(loss=...)."
            raise NotRecordedError(f"The run has no scalar named {name!r:.200}.{hint}")
        rows = RowFilter("scalars", source, name, outline.switches(window))
        buckets, whole = outline.buckets(window, 1), outline.whole(MOST_BUCKETS, 1)
        grid = self._grids.load(rows, "mean", outline.files.scalars, whole, buckets)
        return Curve.from_grid(grid, name)

    def heatmap(self, kind: str, stat: str, window: Window, layer: str | None = None) -> Heatmap:
        """Return one statistic of every tensor of a kind, in float32 and in order of execution.

        ``layer`` keeps the tensors of that layer and of the layers within it.
        """
        statistics.check(kind, stat)
        outline = self.outline()
        rows = RowFilter("stats", kind, None, outline.switches(window))
        whole, buckets = self._buckets(outline, kind, window)
        grid = self._grids.load(rows, stat, outline.files.stats, whole, buckets)
        self._labels.update([(kind, name) for name in grid.names])
        tensors = outline.describe(kind, self.names().get(kind, ()))
        tensors = [tensor for tensor in tensors if not layer or _is_within(tensor["layer"], layer)]
        names, layers = ([tensor[key] for tensor in tensors] for key in ("name", "layer"))
        cells = grid.rows(names, ("lo", "hi", "bad")).fields
        estimated = frozenset(name for name in names if self.is_estimated(kind, name, stat))
        return Heatmap(buckets, names, layers, cells["lo"], cells["hi"], cells["bad"], estimated)

    def signal(self, name: str, window: Window, layer: str | None = None) -> Heatmap:
        """Return each layer's extreme of a signal or, given a layer, its heads or experts."""
        outline, sizes = self.outline(), self._signals.get(name, {})
        rows = RowFilter("signals", name, layer, outline.switches(window))
        shown, stored = len(sizes), sum(sizes.values())
        if layer is not None:
            shown = stored = sizes.get(layer, 1)
        # Signals have their own steps, which need not be those of the statistics.
        whole, buckets = _sized_buckets(outline, window, shown, stored, unit=1, finest=1)
        grid = self._grids.load(rows, signals.VALUE, outline.files.signals, whole, buckets)
        if not (grid.names or (sizes if layer is None else layer in sizes)):
            if layer is None or not sizes:
                raise signals.no_signal_error(name, self.signals())
            raise signals.no_layer_error(name, layer, list(self.signals()[name]))
        if layer is None:
            keys = names = layers = sorted({*sizes, *grid.names}, key=layer_order(outline.catalog))
        else:
            index = signals.index_of(name)
            keys = sorted({*grid.names, *map(str, range(shown if index else 0))}, key=int)
            names = [f"{index} {key}" if index else layer for key in keys]
            layers = [layer] * len(keys)
        cells = grid.rows(keys, ("lo", "hi", "bad")).fields
        return Heatmap(buckets, names, layers, cells["lo"], cells["hi"], cells["bad"])

    def series(self, kind: str, name: str, stat: str, window: Window) -> Curve:
        """Return the curve of one statistic of one tensor."""
        statistics.check(kind, stat)
        outline = self.outline()
        name = self._checked_name(outline, kind, name)
        rows = RowFilter("stats", kind, name, outline.switches(window))
        whole, buckets = self._buckets(outline, kind, window)
        grid = self._from_heatmap(outline, rows, stat, buckets)
        grid = grid or self._grids.load(rows, stat, outline.files.stats, whole, buckets)
        return Curve.from_grid(grid, name, self.is_estimated(kind, name, stat))

    def distribution(self, kind: str, name: str, window: Window) -> Distribution:
        """Return one tensor's percentiles and histograms over time."""
        statistics.check(kind)
        outline = self.outline()
        name = self._checked_name(outline, kind, name)
        rows = RowFilter("stats", kind, name, outline.switches(window))
        buckets = outline.buckets(window, outline.every, _MOST_HISTOGRAMS)
        low, high = (self._from_heatmap(outline, rows, stat, buckets) for stat in ("min", "max"))
        extremes = (low, high) if low and high else None
        found = read_distribution(self.reader, rows, outline.files.stats, buckets, extremes)
        return found._replace(estimated=self.is_estimated(kind, name))

    def warm(self, reader: RunReader, shown: str | None = None) -> None:
        """Fill the cache with the usual statistics of every kind, starting with ``shown``.

        ``reader`` does the reading, on the calling thread, so it can be one that gives way to other
        work. The statistics that digests lack are left until they are asked for.
        """
        outline = self.outline()
        grids = GridLoader(self._cache, self.key, reader, parallel=False)
        likely = [stat for stat in DIGESTED if stat in (shown, "rms")]
        jobs = [(kind, likely) for kind in KINDS if shown] + [("update", [RATIO])]
        for kind, stats in jobs + [(kind, list(DIGESTED)) for kind in KINDS]:
            whole, _ = self._buckets(outline, kind, Window())
            loaded = grids.refresh(RowFilter("stats", kind), stats, outline.files.stats, whole)
            self._labels.update([(kind, name) for name in loaded[stats[0]].names])

    def _buckets(self, outline: RunOutline, kind: str, window: Window) -> tuple[Buckets, Buckets]:
        """Return the buckets in which a kind's whole run is cached, and those of one query."""
        tensors, every = len(self.names().get(kind, ())), outline.every
        return _sized_buckets(outline, window, tensors, tensors, every, outline.finest_quick_stride)

    def _from_heatmap(
        self, outline: RunOutline, rows: RowFilter, stat: str, buckets: Buckets
    ) -> BucketGrid | None:
        """Return a tensor's row of a cached heatmap, or None if its rows should be read.

        A heatmap has only float32, a loss that is worth it only where reading would be slow.
        """
        files, whole_kind = outline.files.stats, rows._replace(name=None)
        whole, _ = self._buckets(outline, rows.kind, Window())
        if len(files) <= _FEW_FILES or buckets.stride % whole.stride or rows.name is None:
            return None
        if not self._grids.holds(whole_kind, stat):
            return None
        grid = self._grids.refresh(whole_kind, [stat], files, whole)[stat]
        return grid.rows([rows.name]).coarsen(buckets) if rows.name in grid.names else None

    def _checked_name(self, outline: RunOutline, kind: str, name: str) -> str:
        """Return a tensor's stored name. One that the run has announced may have no rows yet."""
        is_announced = (role_of(kind), name) in outline.catalog.tensors
        return name if is_announced else self.stored_name(kind, name)


def _sized_buckets(
    outline: RunOutline, window: Window, shown: int, stored: int, unit: int, finest: int
) -> tuple[Buckets, Buckets]:
    """Return the buckets in which a grid of ``shown`` rows is cached, and those of one query.

    The grid is made from ``stored`` rows in every ``unit`` steps, and is cached in multiples of
    ``finest`` steps.
    """
    most = max(_MOST_CELLS // max(shown, 1), 1)
    whole = outline.whole(min(most, _CACHED_BUCKETS), finest)
    buckets = outline.buckets(window, unit, most)
    rows = stored * (buckets.last - buckets.first) // unit
    if buckets.stride < whole.stride and rows > _MOST_ZOOM_ROWS:
        coarse = Buckets.over(buckets.first, buckets.last, window.width, whole.stride)
        buckets = outline.within_run(coarse)
    return whole, buckets


def _is_within(layer: str, outer: str) -> bool:
    outer = outer.rstrip("./")
    return layer == outer or layer.startswith((f"{outer}.", f"{outer}/"))
