"""The cap on the snapshots' size: which to drop, and which data then belongs to none."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from layerscope._store.tensors.index import Entry, Mark
from layerscope._store.tensors.layout import Stored

# About the size of one array's zarr.json.
_METADATA_BYTES = 800


class _Key(NamedTuple):
    attempt: int
    step: int
    # The user's own tensors are thinned apart, since they come at their own pace and size.
    custom: bool


@dataclass
class Snapshot:
    """What the cap drops as one."""

    key: _Key
    indexes: dict[Mark, int] = field(default_factory=dict)
    uses: list[Stored] = field(default_factory=list)
    # The histories whose ends it may be: the model's, its weights', and each saved name's.
    series: set[tuple[str, str]] = field(default_factory=set)
    tagged: bool = False
    added_bytes: int = 0


class Ledger:
    """Counts the uses of one rank's stored tensors."""

    def __init__(self) -> None:
        self._snapshots: dict[_Key, Snapshot] = {}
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
        key = _Key(mark.origin.attempt, mark.step, {e.kind for e in entries} == {"custom"})
        snapshot = self._snapshots.setdefault(key, Snapshot(key))
        snapshot.indexes[mark] = index_bytes
        snapshot.tagged |= tagged
        snapshot.added_bytes += index_bytes
        self.size += index_bytes
        for entry in entries:
            snapshot.uses.append(entry.stored)
            if self._uses[entry.stored] == 1:
                snapshot.added_bytes += entry.stored.stored_bytes
            snapshot.series.add(("custom", entry.name) if entry.kind == "custom" else ("model", ""))
            if entry.kind == "weight":
                snapshot.series.add(("weight", ""))

    def next_to_drop(self) -> Snapshot | None:
        """Return the snapshot that the rule gives up next, if there is one."""
        choices = [
            _choose([s for key, s in sorted(self._snapshots.items()) if key.custom == custom])
            for custom in (False, True)
        ]
        return max(choices, key=lambda choice: choice[0])[1]

    def release(self, snapshot: Snapshot) -> None:
        """Forget a snapshot, once all its indexes are retracted."""
        del self._snapshots[snapshot.key]
        self.size -= sum(snapshot.indexes.values())
        for stored in snapshot.uses:
            self._uses[stored] -= 1
            if not self._uses[stored]:
                del self._uses[stored]
                self.unused.add(stored)
                self.size -= stored.stored_bytes


def _choose(snapshots: Sequence[Snapshot]) -> tuple[int, Snapshot | None]:
    """Return the size of those that may go, and the one that leaves the least gap for its age."""
    first: dict[tuple[str, str], _Key] = {}
    latest = {}
    for snapshot in snapshots:
        for series in snapshot.series:
            first.setdefault(series, snapshot.key)
            latest[series] = snapshot.key
    kept = {*first.values(), *latest.values()}
    ordered = sorted(snapshots, key=lambda snapshot: snapshot.key.step)
    steps = [snapshot.key.step for snapshot in ordered]
    around = [*steps[:1], *steps, *steps[-1:]]
    costs = {
        place: (around[place + 2] - around[place]) / (steps[-1] - steps[place] + 1)
        for place, snapshot in enumerate(ordered)
        if snapshot.key not in kept and not snapshot.tagged
    }
    if not costs:
        return 0, None
    size = sum(ordered[place].added_bytes for place in costs)
    return size, ordered[min(costs, key=costs.__getitem__)]
