"""Writes down what a model is made of, each time only what has changed."""

from collections.abc import Iterable, Mapping
from typing import Any

from layerscope._record.journal import Journal


class Census:
    """The records are those of the events of the same names, in docs/format.md."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._known: dict[str, dict[str, Any]] = {}

    def layers(self, step: int, records: Iterable[dict[str, Any]]) -> None:
        if news := self._news("layers", {record["layer"]: record for record in records}):
            self._journal.event(step, "layers", layers=list(news.values()))

    def parameter_state(self, step: int, states: Mapping[str, dict[str, Any]]) -> None:
        if news := self._news("states", states):
            self._journal.event(step, "parameter_state", states=news)

    def modes(self, step: int, training: Mapping[str, bool]) -> None:
        if news := self._news("modes", training):
            self._journal.event(step, "modes", training=news)

    def dataflow(self, step: int, outputs: Mapping[str, dict[str, Any]]) -> None:
        if news := self._news("dataflow", outputs):
            self._journal.event(step, "dataflow", outputs=news)

    def _news(self, topic: str, current: Mapping[str, Any]) -> dict[str, Any]:
        known = self._known.setdefault(topic, {})
        news = {name: value for name, value in current.items() if known.get(name) != value}
        known.update(news)
        return news
