"""`Finding`, the result of a diagnosis rule, and the short texts that describe findings."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal

from layerscope._errors import UsageError
from layerscope._render.display import Displayable
from layerscope._render.document import Document, Facts
from layerscope._util.text import counted, listed, printable_lines

Severity = Literal["error", "warning", "info"]
SEVERITIES = ("error", "warning", "info")
ALL_CLEAR = "no faults found"
_MOST_SHOWN = 10
_MOST_CONSEQUENCES = 5
# Users make findings too, and a wrong type would fail only later, in ranking or printing.
_TYPES: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("kind", "message", "advice"), (str, "a string")),
    "layer": (str | None, "a string or None"),
    "step": (Integral | None, "a whole number or None"),
    "evidence": (dict, "a dict"),
}


@dataclass(frozen=True, kw_only=True)
class Finding(Displayable):
    """One thing that is wrong with a run, or worth knowing about it.

    `diagnose` returns these, and a rule of your own makes them. All arguments are keywords, and are
    also the attributes.

    Args:
        kind: The name of the fault, such as ``"dead_units"``.
        severity: ``"error"``, ``"warning"`` or ``"info"``.
        layer: The layer at fault. It is ``""`` for the model's own inputs and outputs, and None
            where no one layer is at fault.
        step: The step at which the fault began.
        message: What was seen.
        evidence: The measurements behind the message, by name.
        advice: What to change.
        consequences: The findings that this one explains.

    Examples:
        >>> layerscope.Finding(kind="big_bias", severity="warning", layer="fc", message="Large.")
        <Finding warning: big_bias in 'fc'>
    """

    kind: str
    severity: Severity
    layer: str | None = None
    step: int | None = None
    message: str
    evidence: dict[str, Any] = field(default_factory=dict, hash=False)
    advice: str = ""
    consequences: tuple["Finding", ...] = ()

    def __post_init__(self) -> None:
        if self.severity not in SEVERITIES:
            raise UsageError(f"severity must be one of {SEVERITIES}, not {self.severity!r}.")
        for name, (kind, words) in _TYPES.items():
            if not isinstance(value := getattr(self, name), kind):
                raise UsageError(f"A finding's {name} must be {words}, not {value!r:.60}.")

    def __str__(self) -> str:
        lines = [f"{self.severity}: {headline(self)}", f"  {self.message}"]
        if self.evidence:
            lines.append(f"  Evidence: {self._evidence()}")
        if self.advice:
            lines.append(f"  Next: {self.advice}")
        lines += [f"  Led to: {headline(other)}" for other in self.consequences]
        return printable_lines(lines)

    def __repr__(self) -> str:
        return f"<Finding {self.severity}: {headline(self)}>"

    def _document(self) -> Document:
        effects = [headline(other) for other in self.consequences]
        if (more := len(effects) - _MOST_CONSEQUENCES) > 0:
            effects[_MOST_CONSEQUENCES:] = [f"and {more:,} more"]
        details = {
            "What": self.message,
            "Evidence": self._evidence(),
            "Next": self.advice,
            "Led to": ", ".join(effects),
        }
        title = f"{self.severity}: {headline(self)}"
        return Document(title, [Facts(list(details.items()))], self.severity)

    def _evidence(self) -> str:
        return ", ".join(f"{name} = {show(value)}" for name, value in self.evidence.items())


class Findings(Displayable, list[Finding]):
    """A list of findings that prints as a report, in a terminal or a notebook."""

    def _document(self) -> Document:
        shown = (finding._document() for finding in self[:_MOST_SHOWN])
        return Document("", [self._verdict(), *shown])

    def _verdict(self) -> str:
        verdict = verdict_on(self).capitalize()
        if len(self) > _MOST_SHOWN:
            verdict += f"; these are the first {_MOST_SHOWN} of {len(self):,} findings"
        return verdict + "."


class CannotCheckError(Exception):
    """Raised by a rule when the run lacks data that it needs. The message says which."""


def verdict_on(findings: Sequence[Finding]) -> str:
    """Return the one-line verdict on a list of findings, such as "2 faults found"."""
    if faults := sum(finding.severity != "info" for finding in findings):
        return f"{counted(faults, 'fault')} found"
    kinds = {finding.kind for finding in findings}
    if "interrupted" in kinds:
        return f"{ALL_CLEAR}, but the training was interrupted"
    if "plateau" in kinds:
        return f"{ALL_CLEAR}, but the loss is on a plateau"
    return ALL_CLEAR + (", but not everything could be checked" if "not_checked" in kinds else "")


def with_effects(findings: Sequence[Finding]) -> list[Finding]:
    """Return the findings, each followed by its consequences."""
    return [each for finding in findings for each in (finding, *finding.consequences)]


def headline(finding: Finding) -> str:
    """Return a finding's kind, layer and onset, as in "dead_units in 'fc' from step 3"."""
    where = f" in {finding.layer!r}" if finding.layer else ""
    if is_in_loss(finding):
        where = " in the loss"
    since = "at" if finding.kind in ("crashed", "interrupted") else "from"
    return finding.kind + where + ("" if finding.step is None else f" {since} step {finding.step}")


def is_in_loss(finding: Finding) -> bool:
    """Tell whether a finding is of a NaN or an infinity that the loss made, and no layer."""
    is_loss = finding.evidence.get("phase") == "loss"
    return finding.kind == "non_finite" and is_loss and not finding.layer


def show(value: object) -> str:
    """Format a value of a finding's evidence for people."""
    if isinstance(value, list | tuple):
        return f"[{listed(value, show=show)}]"
    if isinstance(value, Integral):
        return str(value)
    return f"{float(value):.3g}" if isinstance(value, Real) else repr(value)
