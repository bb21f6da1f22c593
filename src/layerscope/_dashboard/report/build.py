"""Builds the one-file report: the dashboard's page, with as many of its answers as fit in 10 MB."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from layerscope._dashboard.answers import Answer
from layerscope._dashboard.report.contents import ReportContents, ViewRequest
from layerscope._dashboard.report.packing import pack, render_page, shrink_picture
from layerscope._dashboard.run_list import describe_runs
from layerscope._diagnose.finding import Finding
from layerscope._errors import FormatError, NotRecordedError, UsageError
from layerscope._query.outline import MOST_BUCKETS
from layerscope._query.statistics import STATISTICS
from layerscope._render.sharing import warn_of_values
from layerscope._store.reader import RunReader
from layerscope._views.sweeps.summary import RunSummary, with_findings, with_progress

# The rest of 10 MB is for the page and the index.
_DATA_BYTES = 9_300_000
# Typical sizes once packed, from which a first width is guessed.
_CELL_BYTES, _PICTURE_CELL_BYTES, _HISTOGRAM_BYTES = 1.5, 2.2, 45
_INDEX_BYTES = 30
# A width is a number of buckets of steps.
_LEAST_WIDTH, _CLOSE_WIDTH, _CURVE_WIDTH = 64, 512, 1024
# These cap the time that each group of requests takes.
_MOST_REQUESTS, _MOST_STEPS_READ = 1000, 400_000
_MOST_TAG_VALUES = 5000
_PICTURE_SIDES = (256, 128, 64, 32)
# The routes whose answer over the whole run can make every close-up needless.
_WHOLE_ROUTES = ("scalars", "heatmap", "signal")


class _PackedAnswer(NamedTuple):
    """An answer as the report stores it.

    Attributes:
        entry: Its line in the report's index: the run, route and parameters that it answers.
        text: Its data, from ``packing.pack``.
    """

    entry: dict[str, Any]
    text: str

    @property
    def size(self) -> int:
        """About how many bytes it adds to the report."""
        return len(self.text) + _INDEX_BYTES


def build_report(
    reader: RunReader, other: RunReader | None = None, room: int = _DATA_BYTES
) -> tuple[bytes, bool]:
    """Return the report's HTML, and whether any view was left out or has fewer steps than the run.

    ``other`` is a second run to overlay. ``room`` is the most bytes that the answers may take.
    """
    runs = [ReportContents(each) for each in (reader, other) if each is not None]
    if other is not None and runs[0].id == runs[1].id:
        runs[1].id += " (2)"
    budget = _SizeBudget(room)
    for run in runs:
        budget.keep(_packed(run, "run", {}, run.description | {"id": run.id, "name": run.id}))
        budget.keep(_packed(run, "findings", {}, run.findings))
        for tag in run.description["tags"]:
            if len((listed := run.answers.tag(tag))["values"]) <= _MOST_TAG_VALUES:
                budget.keep(_packed(run, "tag", {"tag": tag}, listed))
    if other is not None:
        for run, second in (runs, runs[::-1]):
            budget.keep(_packed(run, "divergence", {"other": second.id}, _divergence(run, second)))

    def of_all(choose: Callable[[ReportContents], Iterable[ViewRequest]]) -> list[ViewRequest]:
        return [request for run in runs for request in choose(run)]

    # Each group gets a share of what is still free, so what one does not need passes on.
    budget.fit_all(of_all(ReportContents.scalars), 0.08)
    budget.fit_all(of_all(ReportContents.signals), 0.12)
    budget.fit_all(of_all(ReportContents.main_heatmaps), 0.6)
    budget.fill(of_all(ReportContents.around_onsets), 0.3, _CLOSE_WIDTH)
    budget.fill(of_all(ReportContents.faulty_layer_curves), 0.1, _CURVE_WIDTH)
    budget.fit_all(of_all(ReportContents.costs), 0.1)
    budget.fit_all(of_all(ReportContents.signals_by_index), 0.35)
    budget.fit_all(of_all(ReportContents.other_heatmaps), 0.45)
    splits = of_all(ReportContents.tag_splits)
    budget.fill(splits, 0.4, budget.width_for(splits, 0.4, MOST_BUCKETS))
    counts = of_all(ReportContents.count_heatmaps)
    budget.fill(counts, 0.1, budget.width_for(counts, 0.1, MOST_BUCKETS))
    for run in runs:
        # The first run comes first, but leaves some room for the second.
        share, spreads = 1.0 if run is runs[-1] else 0.8, run.distributions()
        readable = spreads[: _MOST_STEPS_READ // run.steps + 1]
        budget.fill(spreads, 0.6 * share, budget.width_for(readable, 0.6 * share, _CLOSE_WIDTH))
        budget.fill(run.pictures(), share, _picture_side(run, share * budget.room))

    pictures = [piece.entry["kind"] for piece in budget.pieces if piece.entry["route"] == "tensor"]
    warn_of_values(len(pictures), pictures)
    listing = describe_runs(runs[0].id, {run.id: _summary(run) for run in runs})
    index = {"runs": listing, "entries": [piece.entry for piece in budget.pieces]}
    payload = {"index": pack("index", index), "pieces": [piece.text for piece in budget.pieces]}
    start = {key: run.id for key, run in zip(("run", "other"), runs, strict=False)}
    return render_page(payload, start), budget.left_out


class _SizeBudget:
    """Collects packed answers, one group of requests at a time, and tracks the room that is left.

    Each group may use a ``share`` of the room that is free when its turn comes.

    Attributes:
        room: The bytes that are still free.
        pieces: The answers that were kept.
        left_out: Whether any answer was dropped, or has fewer steps than its run.
    """

    def __init__(self, room: int) -> None:
        self.room, self.left_out = room, False
        self.pieces: list[_PackedAnswer] = []
        # The views that already have every recorded step.
        self._complete: set[tuple[str, ...]] = set()

    def keep(self, piece: _PackedAnswer) -> None:
        """Add an answer to the report, whatever its size."""
        self.pieces.append(piece)
        self.room -= piece.size

    def fit_all(self, requests: list[ViewRequest], share: float) -> None:
        """Keep all the answers, with as many buckets as fit.

        If they do not fit even with one bucket each, keep the first ones.
        """
        width = self.width_for(requests, share, MOST_BUCKETS, least=1)
        while True:
            pieces = self._answers(requests, share, width)
            widest = max((piece.entry["size"] for piece in pieces), default=width)
            if len(pieces) == min(len(requests), _MOST_REQUESTS) or widest <= 1:
                break
            width = min(width // 2, widest - 1) or 1
        self._keep_answers(requests, pieces)

    def fill(self, requests: list[ViewRequest], share: float, width: int) -> None:
        """Keep as many of the first answers as fit, each with ``width`` buckets."""
        new = {repr((r.run.id, r.route, r.params)): r for r in requests if not self._is_covered(r)}
        wanted = list(new.values())
        self._keep_answers(wanted, self._answers(wanted, share, width))

    def width_for(
        self, requests: list[ViewRequest], share: float, most: int, least: int = _LEAST_WIDTH
    ) -> int:
        """Estimate the number of buckets with which all these answers would just fit."""
        bucket_bytes = max(sum(map(_bucket_bytes, requests)), 1)
        return max(min(int(share * self.room / bucket_bytes), most), least)

    def _answers(
        self, requests: list[ViewRequest], share: float, width: int
    ) -> list[_PackedAnswer]:
        """Answer and pack requests in order, until their share of the room or of the time
        runs out.
        """
        pieces, room, steps_left = [], share * self.room, _MOST_STEPS_READ
        for request in requests[:_MOST_REQUESTS]:
            if _reads_every_step(request):
                if steps_left < 0:
                    break
                steps_left -= request.run.steps
            try:
                piece = _answer(request, width)
            except (FormatError, NotRecordedError):
                # A snapshot that is damaged or thinned away must not cost the whole report.
                if request.route != "tensor":
                    raise
                continue
            if (room := room - piece.size) < 0:
                break
            pieces.append(piece)
        return pieces

    def _keep_answers(self, requests: list[ViewRequest], pieces: list[_PackedAnswer]) -> None:
        """Keep a group's answers, and note which views are complete and whether any were cut."""
        self.left_out |= len(pieces) < len(requests)
        for piece in pieces:
            self.keep(piece)
            entry = piece.entry
            if entry["route"] in _WHOLE_ROUTES and not {"first", "tag"} & set(entry):
                if entry["stride"] <= entry["every"]:
                    self._complete.add(_view_key(entry["run"], entry["route"], entry))
                else:
                    self.left_out = True

    def _is_covered(self, request: ViewRequest) -> bool:
        """Whether an answer that was kept already has every step that a request asks for."""
        whole = request.route in (*_WHOLE_ROUTES, "series") and "tag" not in request.params
        return whole and _view_key(request.run.id, *request[1:]) in self._complete


def _view_key(run: str, route: str, params: dict[str, Any]) -> tuple[str, ...]:
    """Return what identifies a view, apart from its steps. A curve shares its heatmap's key."""
    if "kind" in params:
        return run, params["kind"], params["stat"]
    return run, route, params["name"], repr(params.get("layer"))


def _reads_every_step(request: ViewRequest) -> bool:
    """Whether a request is slow, since it is answered from rows rather than from the cache."""
    _, route, params = request
    if route == "signal":
        return "tag" in params
    if route == "heatmap":
        return "tag" in params or not STATISTICS[params["stat"]].in_digests
    return route in ("series", "distribution") and "first" not in params


def _bucket_bytes(request: ViewRequest) -> float:
    """Estimate how many packed bytes each bucket of a request's answer takes."""
    run, route, params = request
    if route == "distribution":
        return _HISTOGRAM_BYTES
    rows = run.rows(route, params)
    # Each step belongs to just one of a tag's values, and blank buckets take no room.
    values = len(run.description["tags"][params["tag"]]) if "tag" in params else 1
    return _CELL_BYTES * rows / values


def _answer(request: ViewRequest, width: int) -> _PackedAnswer:
    """Answer and pack one request. ``width`` is a number of buckets, or a picture's longest
    side.
    """
    run, route, params = request
    if route == "tensor":
        return _packed(run, route, params, shrink_picture(run.answers.tensor(**params), width))
    answer = run.answers.over_steps(route, **params, width=width)
    buckets = answer["buckets"]
    resolution = {"stride": buckets["stride"], "size": len(buckets["starts"])}
    resolution["every"] = 1 if route in ("scalars", "signal") else run.every
    return _packed(run, route, params | resolution, answer)


def _packed(
    run: ReportContents, route: str, params: dict[str, Any], answer: Answer
) -> _PackedAnswer:
    return _PackedAnswer({"run": run.id, "route": route, **params}, pack(route, answer))


def _picture_side(run: ReportContents, room: float) -> int:
    """Return the largest side at which all of a run's pictures should fit, or else the smallest."""
    shapes = {t["name"]: t["shape"] for group in run.description["tensors"].values() for t in group}
    stored = [(shapes.get(r.params["name"]) or [])[-2:] for r in run.pictures()]
    for side in _PICTURE_SIDES:
        cells = sum(math.prod(min(length or side, side) for length in shape) for shape in stored)
        if _PICTURE_CELL_BYTES * cells <= room:
            break
    return side


def _divergence(run: ReportContents, other: ReportContents) -> Answer:
    """Return where two runs first differ, or an error message for the page to show."""
    try:
        return run.answers.divergence(other.answers)
    except (NotRecordedError, UsageError) as error:
        # Runs with nothing to compare can still be overlaid.
        return {"error": other.shareable(run.shareable(str(error)))}


def _summary(run: ReportContents) -> RunSummary:
    """Return a run's row in the list of runs, from the diagnosis that the report has made."""
    reader = run.answers.reader
    summary = RunSummary(run.id, run.id, run.description["status"], hparams=reader.hparams)
    summary = with_progress(replace(summary, created=reader.manifest.get("created")), reader)
    fields = ("kind", "severity", "layer", "step", "message")
    findings = [Finding(**{key: each[key] for key in fields}) for each in run.findings["findings"]]
    damaged = {name: run.shareable(reason) for name, reason in reader.damaged.items()}
    return with_findings(summary, findings, damaged)
