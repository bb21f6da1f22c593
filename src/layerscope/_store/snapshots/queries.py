"""Finds the stored tensor that a user asks a `Run` for, or explains why the run lacks it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import pandas as pd
from numpy.typing import NDArray

from layerscope._errors import (
    FormatError,
    NotRecordedError,
    UsageError,
    did_you_mean,
    nearest,
    whole_number,
)
from layerscope._store.reader import RunReader
from layerscope._store.snapshots.assembly import IncompleteTensor, WholeTensor
from layerscope._store.snapshots.backend import index_file
from layerscope._store.snapshots.reader import SnapshotReader
from layerscope._store.snapshots.slicing import parse_index
from layerscope._store.tables.catalog import Catalog, parse_kinds, role_of
from layerscope._store.tables.selection import Selection, Steps, parse_steps

if TYPE_CHECKING:
    import xarray as xr


class StoredTensors:
    """The tensors in a run's snapshots: their listing, and queries for single ones."""

    def __init__(self, run: RunReader, version: str | None, catalog: Callable[[], Catalog]) -> None:
        self._reader = SnapshotReader(run, version)
        self._catalog = catalog

    def query(self, name: str, kind: str, call: int) -> "TensorQuery":
        """Return a query for one tensor, after checking the user's arguments."""
        return TensorQuery(self._reader, self._catalog, name, kind, call)

    def refuse_lost(self, step: int | None) -> None:
        """Raise FormatError if a snapshot of this step, or with None of any step, was lost."""
        self._reader.refuse_lost(step)

    def frame(self) -> pd.DataFrame:
        """Return one row for each whole tensor of each snapshot."""
        return self.whole_and_incomplete()[0]

    def whole_and_incomplete(self) -> tuple[pd.DataFrame, list[IncompleteTensor]]:
        """Return `frame`, and the tensors that cannot be joined, from one listing of the run."""
        rows, lacking = self._reader.whole_and_incomplete()
        columns = ["step", "kind", "name", "call", "dtype", "shape", "stored_bytes", "hash", "tag"]
        frame: pd.DataFrame = rows.select(columns).to_pandas()
        frame["shape"] = pd.Series(list(map(tuple, rows["shape"].to_pylist())), dtype=object)
        frame["tag"] = frame["tag"].where(frame["tag"] != "")
        return frame, lacking


class TensorQuery:
    """Reads one tensor of a run, given its kind, its call and its name or an alias."""

    def __init__(
        self,
        reader: SnapshotReader,
        catalog: Callable[[], Catalog],
        name: str,
        kind: str,
        call: int,
    ) -> None:
        if not (isinstance(name, str) and isinstance(kind, str)):
            raise UsageError(
                f"A tensor has one name and one kind, each a string; got {name!r:.80} and "
                f"{kind!r:.80}."
            )
        self._reader = reader
        self._catalog = catalog
        self._name = name
        self._kind = parse_kinds(kind)[0]
        self._call = whole_number(call, "call")

    def read(self, step: int, index: Any) -> NDArray[Any]:
        """Return the tensor's values at a step: all, or those that a basic index selects."""
        step = whole_number(step, "step")
        found = next((item for item in self._find(step) if item.call == self._call), None)
        if found is None:
            self._explain_absence(step)
        places, arrange = parse_index(... if index is None else index, found.stored.shape)
        # Frameworks refuse the negative strides that a reversed slice leaves.
        values: NDArray[Any] = self._reader.read(found, places)[arrange]
        return values.copy() if any(stride < 0 for stride in values.strides) else values

    def history(self, steps: Steps) -> "xr.DataArray":
        """Return the tensor at the chosen steps, as a lazy DataArray."""
        from layerscope._store.snapshots.history import lazy_history  # xarray is slow to load.

        selection = Selection(steps=parse_steps(steps))
        found = [item for item in self._find(None) if item.call == self._call]
        if not found:
            self._explain_absence(None)
        chosen = [item for item in found if selection.has_step_in(item.mark.step, item.mark.step)]
        if not chosen:
            raise NotRecordedError(
                f"{self._kind} {self._name!r} is stored at none of those steps. Its steps go "
                f"from {found[0].mark.step} to {found[-1].mark.step}."
            )
        return lazy_history(self._reader, chosen, self._name)

    def _find(self, step: int | None) -> list[WholeTensor]:
        """Return every call of the tensor at a step, or at all steps.

        The name is tried as given, and then as an alias. If no weight of that name is ever stored,
        a tensor that the user saved under it is taken.
        """
        reader, kind, name = self._reader, self._kind, self._name
        if found := reader.find(kind, name, step):
            return found
        owner = self._owner(kind)
        if owner != name and (found := reader.find(kind, owner, step)):
            return found
        if kind != "weight" or not (saved := reader.find("custom", name, step)):
            return []
        return [] if reader.find(kind, owner) else saved

    def _owner(self, kind: str) -> str:
        """Return the name under which a tied tensor is stored."""
        catalog = self._catalog()
        owners = (
            name
            for role, name in catalog.tensors
            if role == role_of(kind) and self._name in catalog.aliases(role, name)
        )
        return next(owners, self._name)

    def _explain_absence(self, step: int | None) -> NoReturn:
        """Raise the error that best says why the tensor is not stored at a step, or at any."""
        reader, what = self._reader, f"{self._kind} {self._name!r}"
        found = self._find(None)
        reader.refuse_lost(step)
        if damaged := [mark for mark in reader.damaged if step in (None, mark.step)]:
            raise FormatError(
                f"Cannot tell whether {what} was stored at step {damaged[0].step}: "
                f"{reader.path}/{index_file(damaged[0].name)} is damaged. Restore it from a "
                "copy, or read another step."
            )
        unfinished = [
            item
            for kind in (self._kind, *["custom"] * (self._kind == "weight"))
            for item in reader.unfinished(kind, self._owner(kind))
            if item.call == self._call
        ]
        dropped = step in reader.dropped_steps()
        here = [item for item in unfinished if step in (None, item.step)]
        if (here and not dropped) or (unfinished and not found):
            last = (here or unfinished)[-1]
            whole = nearest((f.mark.step for f in found if f.call == self._call), last.step)
            raise NotRecordedError(
                f"{what} is not whole at step {last.step}: {last.reason}. "
                + (f"Nearest whole: {whole}." if whole else "It is whole at no step.")
                + (" Open the run with rank=N for one rank's piece." * (reader.rank is None))
            )
        if calls := sorted({item.call for item in found if step in (None, item.mark.step)}):
            where = "" if step is None else f" at step {step}"
            raise NotRecordedError(f"{what} has calls {calls}{where}, not {self._call}.")
        if found and step is not None:
            why = ": max_snapshot_bytes dropped that snapshot" if dropped else ""
            raise NotRecordedError(
                f"{what} is not stored at step {step}{why}. "
                f"Nearest stored: {nearest((item.mark.step for item in found), step)}."
            )
        raise NotRecordedError(self._explain_name())

    def _explain_name(self) -> str:
        """Return the message for a name that no snapshot has, with a suggestion."""
        kind, name = self._kind, self._name
        labels = self._reader.rows().group_by(["kind", "name"]).aggregate([]).to_pydict()
        stored = set(zip(labels["kind"], labels["name"], strict=True))
        if not stored:
            return (
                f"The run at {self._reader.path} has no snapshots. To store full tensors, pass "
                "snapshot_every=N to watch(), or call rec.snapshot() or rec.save()."
            )
        kinds = sorted({other for other, _ in stored})
        hint = ""
        if holders := [k for k in kinds if {(k, name), (k, self._owner(k))} & stored]:
            hint = f" That name is stored as {' and '.join(f'kind={k!r}' for k in holders)}."
        elif kind in kinds or kind == "weight":
            searched = (kind, "custom") if kind == "weight" else (kind,)
            hint = did_you_mean(name, [known for other, known in stored if other in searched])
        if kind not in kinds:
            hint += f" The snapshots hold only {', '.join(kinds)}; see watch's option `snapshot`."
        return f"No {kind} named {name!r} is stored.{hint}"
