"""One piece of advice, with what it rests on."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from layerscope import _html
from layerscope._text import printable_lines

Basis = Literal["measured", "rule of thumb"]


@dataclass(frozen=True, kw_only=True)
class Advice:
    """``value`` is what to use and ``current`` what is in use; either is None if not known.

    ``severity`` is "warning" where the current setting should change, and otherwise "info".
    """

    topic: str
    basis: Basis
    message: str
    reason: str
    value: Any = None
    current: Any = None
    severity: Literal["warning", "info"] = "info"
    evidence: dict[str, Any] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """Return everything as JSON types."""
        return asdict(self)

    def __str__(self) -> str:
        return printable_lines([self._title(), f"  {self.message}", f"  Why: {self.reason}"])

    def __repr__(self) -> str:
        return f"<Advice {self._title()}: {self.value!r}>"

    def _repr_html_(self) -> str:
        details = _html.fields([("What", self.message), ("Why", self.reason)])
        return _html.card(self._title(), self.severity, details)

    def _title(self) -> str:
        return f"{self.severity}: {self.topic} ({self.basis})"


class AdviceList(list[Advice]):
    """A list that prints as a report."""

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self))

    def _repr_html_(self) -> str:
        return f"<div>{''.join(piece._repr_html_() for piece in self)}</div>"
