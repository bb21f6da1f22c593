"""`Match`, which says how a file's tensors are a model's, and the sources that show it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from layerscope._files.source import Array, TensorSource


@dataclass
class Match:
    """How a file holds a model.

    Attributes:
        names: The model's name for each of the file's tensors that has one.
        values: The model's values that its weights lack, or that it saves in another form.
        folded: The model's names that are saved only as a part of other tensors.
        bookkeeping: The file's tensors that belong to the act of saving, each with what it is.
        guessed: The file's names that would pair with the model's only by chance.
        notes: What to tell the user.
        comparison_notes: What to add in a comparison.
    """

    names: dict[str, str] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    folded: list[str] = field(default_factory=list)
    bookkeeping: dict[str, str] = field(default_factory=dict)
    guessed: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    comparison_notes: list[str] = field(default_factory=list)


class RenamedSource(TensorSource):
    """Tensors of other sources under new names, and all that ``original`` left out.

    ``parts`` has each new name's source, and its name there.
    """

    def __init__(
        self,
        original: TensorSource,
        parts: Mapping[str, tuple[TensorSource, str]],
        aliases: Mapping[str, str],
        skipped: Mapping[str, str],
    ) -> None:
        infos = {name: source.info(old) for name, (source, old) in parts.items()}
        skipped = {n: what for n, what in {**original.skipped, **skipped}.items() if n not in parts}
        super().__init__(original.description, infos, aliases, skipped, original.unread)
        self._parts, self._numbers = parts, original._numbers

    def _read(self, name: str) -> Array:
        source, old = self._parts[name]
        return source[old]

    def _read_blocks(self, name: str, elements: int) -> Iterator[Array]:
        source, old = self._parts[name]
        return source._blocks(old, elements)
