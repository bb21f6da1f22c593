"""Answers each of the dashboard's routes for one run, and writes the answers as JSON."""

import base64
import json
import math
import posixpath
import threading
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from layerscope._errors import LayerscopeError, UsageError
from layerscope._query import statistics
from layerscope._query.cache import GridCache
from layerscope._query.outline import LAST_STEP, RunFiles, RunOutline, Window
from layerscope._query.results import Curve, Distribution, Heatmap
from layerscope._query.run_query import RunQuery
from layerscope._query.signals import index_of, look_of
from layerscope._query.statistics import RATIO, STATISTICS, Array
from layerscope._stats.signals import SIGNALS
from layerscope._store.reader import RunReader
from layerscope._store.snapshots.backend import INDEXES
from layerscope._store.tables.missing_ranks import missing_ranks, name_ranks
from layerscope._util.loss_names import loss_name
from layerscope._util.strict_json import plain

if TYPE_CHECKING:
    from layerscope._store.snapshots.reader import SnapshotReader

# The routes that the method of the same name in `RunQuery` answers, with their required parameters.
QUERY_ROUTES = {
    "scalars": ["name"],
    "heatmap": ["kind", "stat"],
    "signal": ["name"],
    "series": ["kind", "name", "stat"],
    "distribution": ["kind", "name"],
}
_DISTRIBUTION_WIDTH = 200

# What a route returns. Its values are plain data or NumPy arrays.
Answer = dict[str, Any]

# The large arrays of these routes are sent as the base64 of their bytes, which is far quicker.
_BINARY_ROUTES = ("heatmap", "signal", "tensor")


class RunAnswers:
    """One open run, with the methods that answer the dashboard's routes.

    Any thread may ask. Slow answers are kept until the run changes. ``background`` reads for the
    diagnosis and the comparison, which can wait while a picture is made.
    """

    def __init__(
        self, reader: RunReader, cache: GridCache | None = None, background: RunReader | None = None
    ) -> None:
        self.reader, self.background = reader, background or reader
        self.query = RunQuery(reader, cache)
        self._description: Answer = {}
        # Each of these is an answer, after the state of the run for which it holds.
        self._findings: tuple[object, Answer] = (None, {})
        self._divergence: tuple[object, Answer] = (None, {})
        self._stored: tuple[object, Answer] = (None, {})
        self._findings_lock, self._divergence_lock = threading.Lock(), threading.Lock()
        self._snapshot_lock = threading.Lock()

    def run(self) -> Answer:
        """Return all that the page needs to know of the run before it asks for a picture.

        The answer's ``version`` changes whenever the run does, which tells the page to redraw.
        """
        # First, so that a run that is said to have ended has no files still to come.
        status = self.reader.status()
        outline, names = self.query.outline(), self.query.names()
        snapshots = self._stored_steps(outline.files)
        damaged = self.reader.damaged.copy() | self.background.damaged.copy()
        tensors = sum(map(len, names.values()))
        state = outline.files, status, self._stored[0], tensors, sorted(damaged)
        version = xxhash.xxh3_64_hexdigest(ascii(state).encode())
        if self._description.get("version") != version:
            known = {"status": status, "version": version, "snapshots": snapshots}
            self._description = self._describe(outline, names, damaged) | known
        return dict(self._description)

    def over_steps(self, route: str, layer: str | None = None, **params: Any) -> Answer:
        """Answer one of ``QUERY_ROUTES``, given its required parameters and a ``Window``'s fields.

        ``layer`` applies only to a heatmap and a signal.
        """
        required = [params.pop(name) for name in QUERY_ROUTES[route]]
        if route == "distribution":
            params.setdefault("width", _DISTRIBUTION_WIDTH)
        within = [layer] if route in ("heatmap", "signal") else []
        return as_answer(getattr(self.query, route)(*required, Window(**params), *within))

    def findings(self) -> Answer:
        """Return the run's diagnosis."""
        from layerscope._dashboard.findings import describe_findings  # The first view needs none.

        with self._findings_lock:
            state = self.reader.status(), self.query.outline().files
            if self._findings[0] != state:
                self._findings = state, describe_findings(self.background, list(self.query.names()))
            return self._findings[1]

    def divergence(self, other: "RunAnswers") -> Answer:
        """Return where this run first differs from another."""
        from layerscope._dashboard.findings import describe_divergence

        with self._divergence_lock:
            state = other.query.key, other.query.outline().files, self.query.outline().files
            if self._divergence[0] != state:
                self._divergence = state, describe_divergence(self.background, other.background)
            return self._divergence[1]

    def tensor(
        self, kind: str, name: str, step: int | None = None, index: str | None = None
    ) -> Answer:
        """Return a picture of a stored tensor, or of the slice that ``index`` names."""
        from layerscope._dashboard import snapshots

        statistics.check(kind)
        if step is not None and not 0 <= step <= LAST_STEP:
            raise UsageError(f"step must be from 0 to {LAST_STEP}, not {step}.")
        with self._snapshot_lock:
            return snapshots.picture(self._snapshots, kind, name, step, index)

    def _describe(
        self, outline: RunOutline, names: dict[str, list[str]], damaged: dict[str, str]
    ) -> Answer:
        """Return the run's steps, kinds, statistics, scalars, signals, layers, tags and gaps."""
        reader, catalog = self.reader, outline.catalog
        first, last = outline.files.span() or (None, None)
        recorded = reader.manifest["meta"]
        meta = {key: recorded.get(key) for key in ("framework", "models", "optimizers")}
        meta["grad"] = str(recorded.get("grad", "")).replace("_", " ") or None
        missing = [
            gap | {"what": "statistics", "reason": f"{name_ranks(gap['ranks'])}: {gap['reason']}"}
            for gap in missing_ranks(reader)
        ]
        gaps = missing + catalog.gaps
        meta |= {"gaps": gaps, "unobserved": catalog.unobserved, "thinned": reader.thinned()}
        meta["damaged"] = [{"file": file, "reason": reason} for file, reason in damaged.items()]
        name = posixpath.basename(reader.path.replace("\\", "/").rstrip("/"))
        has_ratio = {"update", "weight"} <= set(names)
        return {
            "id": name,
            "name": name,
            "first_step": first,
            "last_step": last,
            "kinds": list(names),
            "stats": [stat for stat in STATISTICS if stat != RATIO or has_ratio],
            "exact_stats": [key for key, stat in STATISTICS.items() if stat.always_exact],
            "scalars": list(outline.scalars),
            "loss_name": outline.loss_name,
            "costs": list(outline.costs),
            "signals": [
                {"name": name, "index": index_of(name), "layers": list(layers)}
                | {"meaning": SIGNALS[name].meaning if name in SIGNALS else None}
                | look_of(name)._asdict()
                for name, layers in self.query.signals().items()
            ],
            "layers": [
                {key: record.get(key) for key in ("layer", "type", "parameters")}
                | {"order": outline.places.get(layer)}
                for layer, record in catalog.layers.items()
            ],
            "tensors": {
                kind: [
                    tensor | {"estimated": self.query.is_estimated(kind, tensor["name"])}
                    for tensor in outline.describe(kind, own)
                ]
                for kind, own in names.items()
            },
            **plain({"meta": meta, "tags": outline.tags()}),
        }

    @cached_property
    def _snapshots(self) -> "SnapshotReader":
        from layerscope._store.snapshots.reader import SnapshotReader  # Most runs need no codecs.

        return SnapshotReader(self.reader)

    def _stored_steps(self, files: RunFiles) -> Answer:
        """Return the steps at which each tensor has a snapshot, by kind and name."""
        indexes = sorted(self.reader.folder.list(INDEXES))
        # An Icechunk index is written before the commit that shows it.
        state = indexes, files, self.reader.status()
        if indexes and self._stored[0] != state:
            from layerscope._dashboard import snapshots

            try:
                with self._snapshot_lock:
                    self._stored = state, snapshots.stored_steps(self._snapshots)
            except LayerscopeError as error:
                # The statistics are still worth showing.
                self.reader.damaged[INDEXES] = str(error)
        return self._stored[1]


def progress_of(reader: RunReader) -> Answer:
    """Return a run's first and last step and its latest loss, for the list of runs."""
    files = RunFiles.of(reader)
    first, last = files.span() or (None, None)
    steps = slice(min((file.first_step for file in files.scalars[-3:]), default=0), None)
    rows = reader.read("scalars", columns=["step", "name", "value"], kinds=["user"], steps=steps)
    name = loss_name(rows["name"].unique().to_pylist())
    columns = zip(*rows.to_pydict().values(), strict=True)
    losses: dict[int, float] = {step: value for step, label, value in columns if label == name}
    loss = losses[max(losses)] if losses else None
    return plain({"first_step": first, "last_step": last, "loss": loss})


def as_answer(result: Curve | Heatmap | Distribution) -> Answer:
    """Return a query's result as an answer, with its arrays still arrays."""
    buckets = result.buckets
    answer: Answer = {
        "buckets": {**buckets._asdict(), "starts": buckets.starts.tolist()},
        "bad": result.non_finite.astype(np.uint8),
        "estimated": result.estimated,
    }
    if isinstance(result, Distribution):
        return answer | {
            "min": result.low,
            "max": result.high,
            "percentiles": {str(level): band for level, band in result.percentiles.items()},
            "edges": result.edges.tolist(),
            "counts": result.shares.round(5),
        }
    answer |= {"lo": result.low, "hi": result.high}
    if isinstance(result, Curve):
        return answer | {"mean": result.mean}
    estimated = [name in result.estimated for name in result.names]
    return answer | {"names": result.names, "layers": result.layers, "estimated": estimated}


def to_json(route: str, answer: Answer) -> str:
    """Return an answer as strict JSON. In a list of numbers, null stands for NaN."""
    encode = _as_base64 if route in _BINARY_ROUTES else _as_list
    return json.dumps(answer, default=encode, allow_nan=False, separators=(",", ":"))


def _as_list(values: Array) -> list[Any]:
    items: list[Any] = values.tolist()
    return items if values.ndim > 1 else [item if math.isfinite(item) else None for item in items]


def _as_base64(values: Array) -> str:
    little_endian = values.astype(values.dtype.newbyteorder("<"), copy=False)
    return base64.b64encode(little_endian.tobytes()).decode()
