"""Presents one step of a run's snapshots as a `TensorSource`, like a tensor file."""

from functools import partial
from typing import Any

from layerscope._errors import NotRecordedError, UsageError, nearest, whole_number
from layerscope._files.source import Array, TensorInfo, TensorSource, dtype_named
from layerscope._query.source import RunSource
from layerscope._store.snapshots.assembly import IncompleteTensor
from layerscope._store.tables.catalog import parse_kinds, role_of

_MODEL_STATE = ["weight", "buffer"]


class SnapshotSource(TensorSource):
    """The tensors of one kind that a run stored at one step.

    By default they are the latest weights and buffers, which is what a checkpoint holds. A layer's
    later calls are named ``name#1``, ``name#2`` and so on.
    """

    def __init__(self, run: RunSource, step: int | None, kind: str | None) -> None:
        if not isinstance(kind, str | None):
            raise UsageError(f"kind must be one string, such as 'grad'; got {kind!r:.80}.")
        step = None if step is None else whole_number(step, "step")
        kinds = _MODEL_STATE if kind is None else parse_kinds(kind)
        rows, unjoined = _rows(run, kinds, step)
        steps = set(rows["step"].tolist())
        self._run = run
        self.step: int = max(steps) if step is None else step
        if self.step not in steps:
            run.snapshots.refuse_lost(self.step)
            raise NotRecordedError(
                f"{run.path} has no such snapshot at step {step}. "
                f"Nearest stored: {nearest(steps, self.step)}."
            )
        self._rows: dict[str, dict[str, Any]] = {}
        infos, aliases, unread, catalog = {}, {}, {}, run.catalog()
        for row in rows[rows["step"] == self.step].to_dict("records"):
            if (dtype := dtype_named(row["dtype"])) is None:
                unread[row["name"]] = f"its dtype {row['dtype']!r} is not supported"
                continue
            call = f"#{row['call']}" if row["call"] else ""
            name = row["name"] + call
            self._rows[name], infos[name] = row, TensorInfo(row["shape"], dtype)
            for alias in catalog.aliases(role_of(row["kind"]), row["name"]):
                if alias + call not in infos:
                    self._rows[alias + call], infos[alias + call] = row, infos[name]
                    aliases[alias + call] = name
            aliases.pop(name, None)
        absent = {name: why for (k, name), why in catalog.unobserved_state().items() if k in kinds}
        absent |= {item.name: item.reason for item in unjoined if item.step == self.step}
        unread |= {name: why for name, why in absent.items() if name not in infos}
        super().__init__(f"{run.path}@{self.step}", infos, aliases, unread=unread)
        self._reopen = partial(SnapshotSource, run, self.step, kind)

    def _read(self, name: str) -> Array:
        row = self._rows[name]
        return self._run.snapshots.query(row["name"], row["kind"], row["call"]).read(
            self.step, None
        )


def _rows(run: RunSource, kinds: list[str], step: int | None) -> tuple[Any, list[IncompleteTensor]]:
    """Return the whole tensors of these kinds and those that cannot be joined, or say why not.

    Every step is left out at which one of the tensors lacks a rank's piece.
    """
    stored, unfinished = run.snapshots.whole_and_incomplete()
    unfinished = [item for item in unfinished if item.kind in kinds]
    lacking = {item.step: item for item in unfinished if item.missing}
    if lacking:
        stored = stored[stored["kind"].isin(kinds) & ~stored["step"].isin(list(lacking))]
        if step in lacking or stored.empty:
            item = lacking[step if step in lacking else max(lacking)]
            whole = nearest(stored["step"].tolist(), item.step) or "none"
            raise NotRecordedError(
                f"The snapshot of step {item.step} of {run.path} is not whole. Of {item.kind} "
                f"{item.name!r}, {item.reason}. Nearest whole: {whole}."
            )
    if not stored["kind"].isin(kinds).any():
        run.snapshots.refuse_lost(step)
    if stored.empty:
        raise NotRecordedError(
            f"The run at {run.path} has no snapshots. Record it with snapshot_every=N."
        )
    if (rows := stored[stored["kind"].isin(kinds)]).empty:
        raise NotRecordedError(
            f"The snapshots of {run.path} hold no {kinds[0]}. Choose a kind from: "
            f"{', '.join(sorted(set(stored['kind'])))}."
        )
    return rows, unfinished
