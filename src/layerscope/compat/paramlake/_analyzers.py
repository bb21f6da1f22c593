"""``ZarrModelAnalyzer`` and ``IcechunkModelAnalyzer``"""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from layerscope._errors import NotRecordedError
from layerscope._store.folder import Folder, open_folder
from layerscope._store.paramlake import layouts
from layerscope.compat.paramlake import _figures, _lookup
from layerscope.compat.paramlake._analyzer import Analyzer
from layerscope.compat.paramlake._config import parse_config
from layerscope.compat.paramlake._figures import Array
from layerscope.compat.paramlake._stores import open_latest, open_version

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PathLike = str | os.PathLike[str]


class ZarrModelAnalyzer(Analyzer):
    """Reads a store's latest run, or that of ``run_id``. Tensors are always loaded lazily."""

    def __init__(
        self, store_path: PathLike, run_id: str | None = None, lazy_loading: bool = True
    ) -> None:
        self.store_path = store_path
        super().__init__(open_latest(open_folder(store_path), run_id))

    def compare_runs(
        self,
        other_path: PathLike,
        other_run_id: PathLike | None = None,
        layers: Iterable[str] | None = None,
        tensor_type: str = "weights",
        stat: str = "norm",
        steps: Sequence[int] | None = None,
    ) -> dict[str, dict[str, tuple[Array, Array]]]:
        """Return, by layer and tensor, a statistic by epoch in this run and in another.

        Given the paths of two stores, compare those two instead.
        """
        _lookup.check_type(tensor_type)
        _figures.check_stat(stat)
        second = None if other_run_id is None else os.fspath(other_run_id)
        if second is not None and _is_other_store(other_path, second):
            sides = ZarrModelAnalyzer(other_path), ZarrModelAnalyzer(second)
        else:
            sides = self, ZarrModelAnalyzer(other_path, second)
        results: dict[str, dict[str, tuple[Array, Array]]] = {}
        partners = _lookup.pair_up(*(side._keys(None) for side in sides))
        for key in sides[0]._keys(layers):
            if key.tensor_type == tensor_type and key in partners:
                tracks = sides[0]._contents.tensors[key], sides[1]._contents.tensors[partners[key]]
                ours, theirs = (_figures.epoch_stats(track, steps)[stat] for track in tracks)
                results.setdefault(key.layer, {})[key.tensor] = ours, theirs
        if not results:
            raise NotRecordedError(
                f"The two runs share no {tensor_type} in these layers. get_model_summary() lists "
                "what each one has."
            )
        return results


class IcechunkModelAnalyzer(Analyzer):
    """Reads one commit: ``snapshot_id``, or else the latest of the store's latest run.

    ``repo_path`` is a folder, or a dict of ``type``, ``bucket``, ``prefix`` and so on.
    """

    def __init__(
        self,
        repo_path: PathLike | Mapping[str, Any],
        snapshot_id: str | None = None,
        branch: str = "main",
        lazy_loading: bool = True,
        *,
        run_id: str | None = None,
    ) -> None:
        self._store = _open_store(repo_path)
        super().__init__(open_version(self._store, run_id, snapshot_id or branch))
        self.snapshot_id: str = self._history[0]["id"]

    def get_layer_stats(
        self, layer_name: str, tensor_type: str = "weights", tensor_name: str | None = None
    ) -> dict[str, Any]:
        """As in ``ZarrModelAnalyzer``, but under ``tensor_name`` if that is given."""
        stats = super().get_layer_stats(layer_name, tensor_type, tensor_name)
        return stats if tensor_name is None else {tensor_name: stats}

    def get_training_history(self) -> list[dict[str, Any]]:
        """Return the ``id``, ``message`` and ``written_at`` of this commit and earlier ones."""
        return [dict(commit) for commit in self._history]

    def compare_snapshots(
        self,
        other_snapshot_id: str,
        layer_name: str,
        tensor_type: str = "weights",
        tensor_name: str | None = None,
        stat: str = "norm",
    ) -> dict[str, dict[str, tuple[Array, Array]]]:
        """Return, by tensor and under ``stat``, its figures in this commit and in another."""
        _figures.check_stat(stat)
        other = Analyzer(open_version(self._store, None, other_snapshot_id))
        ours, theirs = (side._stats(layer_name, tensor_type, tensor_name) for side in (self, other))
        return {
            name: {stat: (ours[name][stat], theirs[name][stat])} for name in ours if name in theirs
        }

    def plot_snapshot_comparison(
        self,
        other_snapshot_id: str,
        layer_name: str,
        tensor_type: str = "weights",
        tensor_name: str | None = None,
        stat: str = "norm",
        title: str | None = None,
    ) -> "Figure":
        from layerscope.compat.paramlake import _plots  # matplotlib is slow to load.

        found = self.compare_snapshots(
            other_snapshot_id, layer_name, tensor_type, tensor_name, stat
        )
        sides = self.snapshot_id, other_snapshot_id
        panels = {
            f"{stat} of {name}": dict(zip(sides, pair[stat], strict=True))
            for name, pair in found.items()
        }
        return _plots.lines(title or f"{tensor_type}: {layer_name}", panels)


def _open_store(place: PathLike | Mapping[str, Any]) -> Folder:
    if not isinstance(place, Mapping):
        return open_folder(place)
    renamed = {"type": "storage_type", "path": "output_path"}
    options = {renamed.get(key, key): value for key, value in {"type": "s3", **place}.items()}
    return parse_config(None, options).store()


def _is_other_store(first: PathLike, second: str) -> bool:
    """Tell a second store's path from the id of a run in the first."""
    is_path = "/" in second or os.path.isdir(second) or second.endswith(".zarr")
    return is_path and second not in layouts.entries_of(open_folder(first), "")
