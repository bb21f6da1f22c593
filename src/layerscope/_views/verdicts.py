"""Whether each of several runs passes a gate, as ``layerscope diagnose`` prints it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from layerscope._diagnose.finding import Finding, headline, verdict_on
from layerscope._diagnose.gate import Gate, Verdict
from layerscope._render.document import Document, Styled, Table
from layerscope._render.terminal import TerminalView
from layerscope._store.reader import RunReader
from layerscope._util.text import counted, listed
from layerscope._views.sweeps.summary import READ_FAILURES, RunSummary, unreadable


class JudgedRun(NamedTuple):
    """A run's verdict. Its ``name`` is its path within the folder that was given, if any."""

    name: str
    path: str
    status: str
    verdict: Verdict


def judge(gate: Gate, reader: RunReader) -> JudgedRun:
    verdict = gate.judge(reader)
    reader.check_footers()  # Warns of a damaged file that no rule has read.
    reader.forget_footers()
    return JudgedRun(reader.path, reader.path, reader.status(), verdict)


def judge_found(gate: Gate, summary: RunSummary, reader: RunReader | None) -> JudgedRun:
    """Judge a run in a folder. One that cannot be read fails, and does not stop the others."""
    if reader is not None:
        try:
            return judge(gate, reader)._replace(name=summary.run)
        except READ_FAILURES as error:
            summary = unreadable(summary, error)
    found = [summary.finding] if summary.finding else []
    return JudgedRun(summary.run, summary.path, summary.status, Verdict(found, found))


def as_record(run: JudgedRun) -> dict[str, Any]:
    found = [dataclasses.asdict(finding) for finding in run.verdict.findings]
    passed = not run.verdict.failures
    return {"path": run.path, "status": run.status, "passed": passed, "findings": found}


def outcome(run: JudgedRun) -> TerminalView:
    """Return one line that says whether a run passes."""
    failures = run.verdict.failures
    line = Styled(f"Failed: {_told(failures)}", "error") if failures else Styled("Passed", "good")
    return TerminalView(Document("", [line]))


def render(runs: Sequence[JudgedRun]) -> TerminalView:
    """Return a line for each run, and the count of those that fail."""
    rows: list[list[str | Styled]] = []
    for name, _, status, verdict in runs:
        faults = verdict.failures or [f for f in verdict.findings if f.severity != "info"]
        result = Styled("failed", "error") if verdict.failures else Styled("passed", "good")
        rows.append([name, status, result, _told(faults) or verdict_on(verdict.findings)])
    failed = sum(bool(run.verdict.failures) for run in runs)
    total = f"{failed:,} of {counted(len(runs), 'run')} failed."
    hint = " `layerscope diagnose RUN` says more of one." if failed else ""
    table = Table(["run", "status", "result", "finding"], rows)
    return TerminalView(Document("", [table, Styled(total + hint, "error" if failed else "good")]))


def _told(findings: Sequence[Finding]) -> str:
    return listed(findings, 1, headline)
