"""The kinds of finding, and a user's choice among them by kind or severity."""

from collections.abc import Iterable
from typing import NamedTuple

from layerscope._diagnose.finding import SEVERITIES, Finding
from layerscope._diagnose.ranking import RANKED_KINDS
from layerscope._errors import UsageError, did_you_mean

_UNRANKED = ("crashed", "interrupted", "no_steps", "not_checked", "overfitting")
FINDING_KINDS = tuple(sorted({*RANKED_KINDS, *_UNRANKED}))


class FindingChoice(NamedTuple):
    """The findings that have one of these severities, or are of one of these kinds."""

    severities: frozenset[str]
    kinds: frozenset[str]

    def matches(self, finding: Finding) -> bool:
        """Tell whether a finding is chosen, or one of its consequences is."""
        is_chosen = finding.severity in self.severities or finding.kind in self.kinds
        return is_chosen or any(map(self.matches, finding.consequences))


def parse_choice(value: object, argument: str) -> FindingChoice:
    """Read severities and kinds. A severity stands for itself and the worse ones."""
    if not (words := _words(value, argument, (*SEVERITIES, *FINDING_KINDS))):
        raise UsageError(f"{argument} is empty. Give a severity, such as 'error', or some kinds.")
    depth = max((n for n, severity in enumerate(SEVERITIES, 1) if severity in words), default=0)
    return FindingChoice(frozenset(SEVERITIES[:depth]), words.difference(SEVERITIES))


def parse_finding_kinds(value: object, argument: str) -> frozenset[str]:
    """Read any number of kinds, or None for none."""
    return _words(() if value is None else value, argument, FINDING_KINDS)


def _words(value: object, argument: str, known: tuple[str, ...]) -> frozenset[str]:
    """Return the words of a string or a list of strings, in which commas separate too."""
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(item, str) for item in items):
        raise UsageError(f"{argument} takes a name or a list of names; got {value!r:.80}.")
    words = [word for item in items for part in str(item).split(",") if (word := part.strip())]
    for word in words:
        if word not in known:
            severities = ", and the severities error, warning and info" * (SEVERITIES[0] in known)
            hint = did_you_mean(word, known) or f" It takes {', '.join(FINDING_KINDS)}{severities}."
            raise UsageError(f"{argument} has no kind of finding named {word!r:.80}.{hint}")
    return frozenset(words)
