"""One thing that is wrong with a run, or worth knowing about it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from layerscope._errors import UsageError

Severity = Literal["error", "warning", "info"]
SEVERITIES = ("error", "warning", "info")


@dataclass(frozen=True, kw_only=True)
class Finding:
    """``step`` is the onset.

    ``layer`` is ``""`` for the model's own inputs and outputs, and None where no one layer is at
    fault. ``consequences`` are the findings that this one explains.
    """

    kind: str
    severity: Severity
    layer: str | None = None
    step: int | None = None
    message: str
    evidence: dict[str, Any] = field(default_factory=dict)
    advice: str = ""
    consequences: tuple["Finding", ...] = ()

    def __post_init__(self) -> None:
        if self.severity not in SEVERITIES:
            raise UsageError(f"severity must be one of {SEVERITIES}, not {self.severity!r}.")

    def __str__(self) -> str:
        lines = [f"{self.severity}: {headline(self)}", f"  {self.message}"]
        if self.evidence:
            shown = (f"{name} = {show(value)}" for name, value in self.evidence.items())
            lines.append(f"  Evidence: {', '.join(shown)}")
        if self.advice:
            lines.append(f"  Next: {self.advice}")
        lines += [f"  Led to: {headline(other)}" for other in self.consequences]
        return "\n".join(lines)


class CannotCheckError(Exception):
    """A rule lacks its data; the message says which."""


def headline(finding: Finding) -> str:
    where = f" in {finding.layer!r}" if finding.layer else ""
    return finding.kind + where + ("" if finding.step is None else f" from step {finding.step}")


def show(value: object) -> str:
    if isinstance(value, list | tuple):
        more = f" and {len(value) - 5} more" if len(value) > 5 else ""
        return f"[{', '.join(map(show, value[:5]))}{more}]"
    return f"{value:.3g}" if isinstance(value, float) else repr(value)
