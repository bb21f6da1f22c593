"""What ``layerscope diagnose`` prints: the verdict, each fault, and then the notes."""

from collections.abc import Sequence

from layerscope._diagnose.finding import ALL_CLEAR, Finding, headline, verdict_on
from layerscope._diagnose.gate import Verdict
from layerscope._render.document import Block, Document, Facts, Styled
from layerscope._render.terminal import TerminalView
from layerscope._util.text import listed, printable

_MOST_FAILURES = 10


def render(path: str, status: str, findings: Sequence[Finding]) -> TerminalView:
    """Return a run's findings for a terminal, in their given order."""
    verdict = verdict_on(findings)
    ending = "" if status == "finished" else f" ({status})"
    blocks: list[Block] = [
        Styled(f"{path}{ending}: {verdict}", "good" if verdict == ALL_CLEAR else "info"),
        *(finding._document() for finding in findings if finding.severity != "info"),
    ]
    if notes := [_note(finding) for finding in findings if finding.severity == "info"]:
        blocks.append(Document("", [Facts(notes)]))
    return TerminalView(Document("", blocks))


def failure_text(path: str, verdict: Verdict) -> str:
    """Return why a run fails, for an assertion. The first line is enough for a test's summary."""
    failures = verdict.failures
    parts = [printable(f"{listed(failures, 3, headline)}, in the run at {path}")]
    parts += map(str, failures[:_MOST_FAILURES])
    if len(failures) > _MOST_FAILURES:
        parts.append(f"`layerscope diagnose` lists all {len(failures):,}.")
    notes = [f for f in verdict.findings if f.kind == "not_checked" and f not in failures]
    return "\n\n".join([*parts, *(printable(note.message) for note in notes)])


def _note(finding: Finding) -> tuple[str, str]:
    """Return the label and the text for a finding that is no fault."""
    about = "" if finding.kind == "not_checked" else f"{headline(finding)}: "
    advice = f" {finding.advice}" if finding.kind == "plateau" else ""
    return "info:", about + finding.message + advice
