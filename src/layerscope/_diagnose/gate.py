"""Decides whether a run passes, for `assert_healthy`, the pytest fixture and the exit status."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from layerscope._diagnose.engine import diagnose_run
from layerscope._diagnose.finding import Finding, with_effects
from layerscope._diagnose.kinds import FindingChoice, parse_choice, parse_finding_kinds
from layerscope._errors import UsageError
from layerscope._store.reader import RunReader
from layerscope._store.tables.catalog import read_catalog
from layerscope._store.tables.missing_ranks import missing_ranks

_UNFINISHED = ("crashed", "interrupted", "no_steps")


@dataclass(frozen=True)
class Verdict:
    """A run's findings, without the ignored kinds, and those among them that make it fail."""

    findings: list[Finding]
    failures: list[Finding]


@dataclass(frozen=True)
class Gate:
    """What makes a run fail.

    Attributes:
        fail_on: The findings that do.
        ignore: The kinds that are left out of the diagnosis.
        needs_whole_run: Whether a run that was cut short, has no steps or lost data fails too.
    """

    fail_on: FindingChoice
    ignore: frozenset[str]
    needs_whole_run: bool = True

    @classmethod
    def parse(
        cls, fail_on: object, ignore: object, names: tuple[str, str] = ("fail_on", "ignore")
    ) -> "Gate":
        """Return the gate for a user's two arguments. ``names`` are theirs in an error."""
        gate = cls(parse_choice(fail_on, names[0]), parse_finding_kinds(ignore, names[1]))
        if both := gate.fail_on.kinds & gate.ignore:
            raise UsageError(f"{min(both)} is in both {names[0]} and {names[1]}. Remove one.")
        return gate

    def judge(self, reader: RunReader) -> Verdict:
        findings = diagnose_run(reader, ignore=self.ignore)
        failures = list(filter(self.fail_on.matches, findings))
        if not self.needs_whole_run:
            return Verdict(findings, failures)
        findings = [_as_fault(f, failures) if f.kind == "interrupted" else f for f in findings]
        failures = [f for f in findings if self.fail_on.matches(f) or _is_unfinished(f)]
        told = {finding.kind for finding in failures if finding.severity != "info"}
        omissions = [f for f in _omissions(reader) if f.kind not in self.ignore | told]
        return Verdict([*findings, *omissions], [*failures, *omissions])


def _as_fault(interruption: Finding, failures: list[Finding]) -> Finding:
    """Return the note of an early end as an error, unless a finding that fails was its cause."""
    kinds = {each.kind for each in with_effects(failures)}
    is_told = interruption.evidence.get("stop_on") in kinds
    return interruption if is_told else replace(interruption, severity="error")


def _is_unfinished(finding: Finding) -> bool:
    """Tell whether a finding shows an early end, after which the lack of others proves nothing."""
    return any(f.kind in _UNFINISHED and f.severity != "info" for f in with_effects([finding]))


def _has_steps(reader: RunReader) -> bool:
    ends = ["time", "recorded"]  # A converted run has no times.
    facts = reader.batches("scalars", columns=["step"], kinds=["recorder"], names=ends)
    return any(batch.num_rows for batch in facts)


def _omissions(reader: RunReader) -> Iterator[Finding]:
    """Yield what keeps a run from being checked as a whole, though it may be no fault."""
    status = reader.status()
    # A rule tells of the last three.
    if status not in ("finished", "running", "failed", "interrupted", "stopped"):
        yield _error(
            "interrupted",
            f"The training is not known to have reached its end: its status is {status!r}.",
            "Let it finish, and close the recorder before the program exits.",
        )
    if not _has_steps(reader):
        yield _error(
            "no_steps",
            "The run has no complete training step.",
            "Train the watched model before the check.",
        )
    elif not reader.visible("stats"):
        yield _error("not_checked", "No tensor was recorded.", "Do not pause the whole training.")
    reader.check_footers()
    if reader.damaged or read_catalog(reader).gaps or missing_ranks(reader):
        yield _error(
            "not_checked",
            "A part of the run is lost, to a gap, a damaged file or a missing rank.",
            "See what is lost with `layerscope show`, and record the training again.",
        )


def _error(kind: str, message: str, advice: str) -> Finding:
    return Finding(kind=kind, severity="error", message=message, advice=advice)
