"""The tools that a coding agent gets. Each only reads, and only runs that the search has found."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

from pydantic import Field

from layerscope._api.run import Run, source_of
from layerscope._compare.runs.engine import compare_runs
from layerscope._dashboard.access import ConfinedFolder, ConfinedSearch
from layerscope._diagnose.engine import diagnose_run
from layerscope._diagnose.finding import Finding, headline, verdict_on
from layerscope._diagnose.kinds import parse_finding_kinds
from layerscope._errors import NotFoundError, NotRecordedError, UsageError, did_you_mean
from layerscope._mcp.bounds import MOST_ITEMS
from layerscope._query.outline import Window
from layerscope._query.run_query import RunQuery
from layerscope._query.statistics import RATIO, STATISTICS
from layerscope._stats.schema import KINDS
from layerscope._store.reader import RunReader
from layerscope._util.patterns import matcher
from layerscope._util.settings import differing
from layerscope._views import overview
from layerscope._views.sweeps.summary import identify, summarise
from layerscope._views.sweeps.table import fixed_cells, natural_order

Answer = dict[str, Any]
RunName = Annotated[str, Field(description="A run's name, exactly as list_runs gives it.")]
Pattern = Annotated[str, Field(max_length=200, description="Only these names. * is a wildcard.")]
Offset = Annotated[int, Field(ge=0, description="How many rows to skip, to read on.")]
Kind = Annotated[str | None, Field(description=f"A kind of tensor: {', '.join(KINDS)}.")]
Stat = Annotated[
    str | None,
    Field(description=f"One of {', '.join(STATISTICS)}. {RATIO} is update norm / weight norm."),
]
Step = Annotated[int | None, Field(ge=0, description="A step, which is included.")]

_RUNS_IN_A_PAGE = 20
_LAYERS_IN_A_PAGE = 30
_MOST_FINDINGS = 8
_MOST_DIFFERENCES = 10


class RunTools:
    """The tools for the runs under one folder or URL. Each call sees the runs as they are now."""

    def __init__(self, path: str, storage_options: Mapping[str, Any] | None = None) -> None:
        self._search = ConfinedSearch(path, storage_options)
        # An agent's host starts the server, perhaps before the first training.
        self._search.check(may_be_absent=True)

    def offered(self) -> list[Callable[..., Answer]]:
        return [self.list_runs, self.diagnose, self.describe, self.layers, self.curve, self.compare]

    def list_runs(self, pattern: Pattern = "*", offset: Offset = 0) -> Answer:
        """List the training runs by name, 20 at a time. Start here.

        Each has its status, steps, latest losses, verdict, leading fault (finding) if it has one,
        and those of its settings that differ between the runs.
        """
        self._search.check()
        fits = matcher([pattern])
        runs = [run for run in self._search.find() if fits(self._search.name(run))]
        runs.sort(key=natural_order)
        varied = differing(identify(self._search, run)[0].hparams for run in runs)
        rows = []
        for run in runs[offset : offset + _RUNS_IN_A_PAGE]:
            summary = summarise(self._search, run)
            cells = fixed_cells(summary) | {"path": None}
            row = _rounded({key: cell for key, cell in cells.items() if cell is not None})
            rows.append(row | {"settings": {name: summary.hparams.get(name) for name in varied}})
        return {"total": len(runs), "offset": offset, "runs": rows}

    def diagnose(
        self,
        run: RunName,
        ignore: Annotated[Sequence[str], Field(description="Kinds of finding to leave out.")] = (),
    ) -> Answer:
        """Say what went wrong in a run, in which layer, from which step, and what to change.

        The root cause is first, with its evidence (often a source line) and what it led to. The
        severity info is no fault, and the kind not_checked says what could not be checked.
        """
        reader = self._open(run)
        findings = diagnose_run(reader, ignore=parse_finding_kinds(ignore, "ignore"))
        return {
            "status": reader.status(),
            "verdict": verdict_on(findings),
            "findings": [_record(finding) for finding in findings[:_MOST_FINDINGS]],
            "further_findings": [headline(finding) for finding in findings[_MOST_FINDINGS:]],
        }

    def describe(self, run: RunName) -> Answer:
        """Give a run's status, steps, settings, step timing, first NaN, and what it lacks.

        It also lists the logged scalars and the signals (attention logits, router load, Adam's
        state), each with its latest, lowest and highest value.
        """
        opened = Run(self._open(run))
        data = _overview(opened)
        del data["path"]
        data["layers"] = len(data["layers"])
        return data | {"error": opened.meta["error"], "settings": opened.hparams}

    def layers(
        self,
        run: RunName,
        pattern: Pattern = "*",
        kind: Kind = None,
        stat: Stat = None,
        offset: Offset = 0,
    ) -> Answer:
        """List a run's layers in the order of execution, 30 at a time.

        Each has its latest activation std, gradient norm and update/weight ratio. Given a kind or a
        stat, it lists tensors instead, with that statistic's latest, lowest and highest value, and
        with the names that curve takes.
        """
        data = _overview(Run(self._open(run)), kind=kind, stat=stat)
        table, label = ("tensors", "name") if "tensors" in data else ("layers", "layer")
        fits = matcher([pattern])
        rows = [row for row in data[table] if fits(row[label])]
        head = {"stat": data["stat"]} if "stat" in data else {}
        page = rows[offset : offset + _LAYERS_IN_A_PAGE]
        return head | {"total": len(rows), "offset": offset, table: page}

    def curve(
        self,
        run: RunName,
        name: Annotated[
            str, Field(description="A scalar such as loss or lr, or with kind a tensor's name.")
        ],
        kind: Kind = None,
        stat: Stat = None,
        first: Step = None,
        last: Step = None,
        points: Annotated[int, Field(ge=1, le=MOST_ITEMS, description="The most rows.")] = 40,
    ) -> Answer:
        """Follow a scalar, or one statistic of a tensor (by default its norm), over the steps.

        Each row covers steps_per_row steps from its own. It has their lowest, mean and highest
        finite value, and whether any held a NaN or infinity, so no spike is lost. Steps that were
        not recorded have no row. Narrow first and last to find the exact step.
        """
        query, window = RunQuery(self._open(run)), Window(first, last, points)
        if kind is not None:
            curve = query.series(kind, name, stat or "norm", window)
        elif stat is not None:
            raise UsageError("stat is a tensor's statistic, so give its kind too, such as grad.")
        else:
            scalars = query.outline().scalars
            if name not in scalars:
                raise NotRecordedError(
                    f"The run has no scalar named {name!r:.200}.{did_you_mean(name, scalars)} For "
                    f"a tensor, give its kind. The scalars are: {', '.join(scalars) or 'none'}."
                )
            curve = query.scalars(name, window)
        columns = curve.buckets.starts, curve.low, curve.mean, curve.high, curve.non_finite
        rows = [
            [step, *(None if math.isnan(value) else value for value in values), bool(is_bad)]
            for step, *values, is_bad in zip(*(each.tolist() for each in columns), strict=True)
            if is_bad or not math.isnan(values[0])
        ]
        return {
            "steps_per_row": curve.buckets.stride,
            "estimated": curve.estimated,
            "columns": ["step", "min", "mean", "max", "non_finite"],
            "rows": _rounded(rows),
            "damaged_files": list(query.reader.damaged),
        }

    def compare(self, run: RunName, reference: RunName) -> Answer:
        """Compare a run with a reference run, as before and after a change.

        It gives the settings that differ, each run's losses and verdict, and the first step and
        tensor at which they part. Runs with different seeds part at once.
        """
        sides = {"run": run, "reference": reference}
        result = compare_runs(*(source_of(Run(self._open(name))) for name in sides.values()))
        found = {side: summarise(self._search, self._id(name)) for side, name in sides.items()}
        failed = result.table.loc[~result.table["passed"], ["kind", "name", "step", "reason"]]
        first = result.first_divergence
        return {
            "settings_that_differ": {
                name: dict(zip(sides, values, strict=True))
                for name, values in result.settings.items()
            },
            **{side: _rounded(fixed_cells(summary)) for side, summary in found.items()},
            "same": result.passed,
            "first_divergence": first and dataclasses.asdict(first),
            "tensors_compared": len(result.table),
            "tensors_that_differ": len(failed),
            "first_differences": failed.head(_MOST_DIFFERENCES).to_dict("records"),
            "notes": result.notes,
        }

    def _id(self, name: str) -> str:
        """Return the id of a run's name. The name is looked up, and never used as a path."""
        ids = {self._search.name(run): run for run in self._search.find()}
        if name not in ids:
            raise NotFoundError(
                f"There is no run named {name!r:.200} in {self._search.path}."
                f"{did_you_mean(name[:200], ids)} list_runs gives the names."
            )
        return ids[name]

    def _open(self, name: str) -> RunReader:
        folder = self._search.folder(self._id(name))
        if isinstance(folder, ConfinedFolder):
            folder.check_tree("icechunk")
        return RunReader(folder)


def _overview(run: Run, **choice: str | None) -> Answer:
    found = overview.gather(source_of(run), lambda: run.meta, **choice)
    data: Answer = _rounded(overview.as_data(found))
    return data


def _record(finding: Finding) -> Answer:
    record: Answer = _rounded(dataclasses.asdict(finding))
    return record | {"consequences": [headline(other) for other in finding.consequences]}


def _rounded(value: Any) -> Any:
    """Return measurements with six significant digits, since each further one costs tokens."""
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_rounded(item) for item in value]
    return float(f"{value:.6g}") if isinstance(value, float) else value
