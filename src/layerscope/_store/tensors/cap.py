"""The cap on the snapshots' size: which to drop, and which data then belongs to none."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from layerscope._store.tensors.index import Entry, Mark
from layerscope._store.tensors.layout import Stored

_METADATA_BYTES = 800


@dataclass
class _Snapshot:
    """All that one attempt committed at one step."""

    indexes: dict[Mark, int] = field(default_factory=dict)
    uses: list[Stored] = field(default_factory=list)
    # The histories whose ends it may be: the model's, its weights', and each saved name's.
    series: set[tuple[str, str]] = field(default_factory=set)
    tagged: bool = False


class Ledger:
    """Counts the uses of one rank's stored tensors. Snapshots go by attempt and step."""

    def __init__(self) -> None:
        self._snapshots: dict[tuple[int, int], _Snapshot] = {}
        self._uses: Counter[Stored] = Counter()
        self._arrays: set[str] = set()
        self.unused: set[Stored] = set()
        # Of the indexes, and of the data that they use.
        self.size = 0

    def hold(self, entries: Sequence[Entry]) -> None:
        """Count these as in use. Comes before publishing, which can fail and yet take effect."""
        for stored in (entry.stored for entry in entries):
            if not self._uses[stored]:
                self.size += stored.stored_bytes
            if stored.array not in self._arrays:
                self._arrays.add(stored.array)
                self.size += _METADATA_BYTES
            self._uses[stored] += 1
            self.unused.discard(stored)

    def add(self, mark: Mark, index_bytes: int, entries: Sequence[Entry], tagged: bool) -> None:
        """Note a published index, whose entries are held."""
        snapshot = self._snapshots.setdefault((mark.origin.attempt, mark.step), _Snapshot())
        snapshot.indexes[mark] = index_bytes
        snapshot.tagged |= tagged
        self.size += index_bytes
        for entry in entries:
            snapshot.uses.append(entry.stored)
            snapshot.series.add(("custom", entry.name) if entry.kind == "custom" else ("model", ""))
            if entry.kind == "weight":
                snapshot.series.add(("weight", ""))

    def next_to_drop(self) -> list[Mark]:
        """Return the indexes of the snapshot that the rule gives up next, if there is one."""
        first: dict[tuple[str, str], tuple[int, int]] = {}
        latest = {}
        for key in sorted(self._snapshots):
            for series in self._snapshots[key].series:
                first.setdefault(series, key)
                latest[series] = key
        kept = {*first.values(), *latest.values()}
        keys = sorted(self._snapshots, key=lambda key: key[::-1])
        steps = [step for _, step in keys]
        around = [*steps[:1], *steps, *steps[-1:]]
        costs = [
            ((around[place + 2] - around[place]) / (steps[-1] - steps[place] + 1), key)
            for place, key in enumerate(keys)
            if key not in kept and not self._snapshots[key].tagged
        ]
        # Last commit first, so that a kill in between leaves what an earlier kill could have.
        return sorted(self._snapshots[min(costs)[1]].indexes, reverse=True) if costs else []

    def release(self, marks: Sequence[Mark]) -> None:
        """Forget a snapshot, once all its indexes are retracted."""
        snapshot = self._snapshots.pop((marks[0].origin.attempt, marks[0].step))
        self.size -= sum(snapshot.indexes.values())
        for stored in snapshot.uses:
            self._uses[stored] -= 1
            if not self._uses[stored]:
                del self._uses[stored]
                self.unused.add(stored)
                self.size -= stored.stored_bytes
