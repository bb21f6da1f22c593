"""What ParamLake's two analyzers share."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from layerscope._errors import NotRecordedError, UsageError, did_you_mean
from layerscope._store.paramlake.contents import KINDS, Key
from layerscope.compat.paramlake import _figures, _lookup
from layerscope.compat.paramlake._figures import Array
from layerscope.compat.paramlake._stores import Opened

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Analyzer:
    """Row n of an array is epoch n, and is masked if that epoch was not recorded.

    A ``layer_name`` may also name a tensor, as in ``"dense_1/kernel"``.
    """

    def __init__(self, opened: Opened) -> None:
        self.run_id, self._contents, self._history = opened
        if not self._contents.epochs:
            raise NotRecordedError(
                f"The run {self.run_id!r} has no finished epoch from @paramlake. Give another "
                "run_id, or read what it has with layerscope.open_run."
            )

    def get_run_metadata(self) -> dict[str, Any]:
        return dict(self._contents.attributes)

    def get_layer_names(self) -> list[str]:
        return _lookup.layer_names(self._contents)

    def get_layer_info(self, layer_name: str) -> dict[str, Any]:
        """Return ``name``, ``type``, ``tensor_types``, and the ``tensors`` of each type."""
        layer = _lookup.find_layer(self._contents, layer_name)
        held = {each: list(_lookup.within(self._contents.tensors, layer, each)) for each in KINDS}
        held = {tensor_type: names for tensor_type, names in held.items() if names}
        about = {"name": layer, **self._contents.layers.get(layer, {})}
        return about | {"tensor_types": list(held), "tensors": held}

    def get_tensor_data(
        self, layer_name: str, tensor_type: str, tensor_name: str, step: int | slice | None = None
    ) -> Array:
        """Return a tensor at one epoch, or with a row for each."""
        key, *_ = _lookup.find_tensors(
            self._contents, layer_name, tensor_type, tensor_name
        ).values()
        track = self._contents.tensors[key]
        rows = _rows(track.epochs[-1] + 1, step)
        values = {epoch: track.read(epoch) for epoch in track.epochs if epoch in rows}
        if not values:
            nearest = min(track.epochs, key=lambda epoch: abs(epoch - rows.start))
            raise NotRecordedError(
                f"{key.name!r} has no {tensor_type} at epoch {step}. Nearest recorded: {nearest}."
            )
        if isinstance(step, slice | None):
            return _figures.by_epoch(values, rows)
        return values[rows.start]

    def get_layer_stats(
        self, layer_name: str, tensor_type: str = "weights", tensor_name: str | None = None
    ) -> dict[str, Any]:
        """Return a tensor's ``mean``, ``std``, ``min``, ``max`` and ``l2_norm``, by epoch.

        For a whole layer, return them under each tensor's name.
        """
        stats = self._stats(layer_name, tensor_type, tensor_name)
        is_one = tensor_name is not None or _lookup.names_a_tensor(self._contents, layer_name)
        return next(iter(stats.values())) if is_one else stats

    def get_metrics(self, metric_name: str | None = None) -> Any:
        """Return one of Keras's logs by epoch, or a dict of all."""
        metrics = self._contents.metrics
        if metric_name is None:
            return {name: _figures.by_epoch(values) for name, values in metrics.items()}
        if metric_name not in metrics:
            hint = did_you_mean(str(metric_name), metrics) or f" It has {', '.join(metrics)}."
            raise NotRecordedError(f"The run has no metric {metric_name!r}.{hint}")
        return _figures.by_epoch(metrics[metric_name])

    def get_model_summary(self) -> dict[str, Any]:
        infos = {layer: self.get_layer_info(layer) for layer in self.get_layer_names()}
        facts, last = self._contents.attributes, self._contents.epochs[-1]
        return {
            "run_id": self.run_id,
            **{
                key: facts.get(key) or "unknown"
                for key in ("framework", "framework_version", "timestamp")
            },
            "steps": facts.get("final_step", last) + 1,
            "total_layers": len(infos),
            "layers": {
                layer: {"type": info.get("type", "unknown"), "tensor_types": info["tensor_types"]}
                for layer, info in infos.items()
            },
            "metrics": list(self._contents.metrics),
        }

    def analyze_gradient_statistics(self, layer_name: str | None = None) -> dict[str, Any]:
        """Return ``layer_stats`` over all recorded epochs, and a ``summary`` of trained layers."""
        keys = self._keys(None if layer_name is None else [layer_name])
        layers = {key.layer for key in keys if key.tensor_type in ("weights", "gradients")}
        stats: dict[str, dict[str, Any]] = {}
        for key in keys:
            if key.tensor_type == "gradients":
                pooled = _figures.pooled_stats(self._contents.tensors[key])
                stats.setdefault(key.layer, {})[key.tensor] = pooled
        summary = {
            "total_layers": len(layers),
            "layers_with_gradients": len(stats),
            "gradient_coverage": len(stats) / max(len(layers), 1),
        }
        return {"summary": summary, "layer_stats": stats}

    def plot_weight_evolution(
        self,
        layer_name: str,
        tensor_name: str | None = None,
        tensor_type: str = "weights",
        stat: str | None = None,
        title: str | None = None,
    ) -> "Figure":
        from layerscope.compat.paramlake import _plots  # matplotlib is slow to load.

        _figures.check_stat(stat or "norm")
        stats = self._stats(layer_name, tensor_type, tensor_name)
        panels = {
            shown: {name: figures[shown] for name, figures in stats.items()}
            for shown in ([stat] if stat else ["mean", "std", "min", "max", "norm"])
        }
        return _plots.lines(title or f"{tensor_type}: {layer_name}", panels)

    def plot_gradient_norm_by_layer(
        self, layers: Iterable[str] | None = None, steps: int | slice | None = None
    ) -> "Figure":
        from layerscope.compat.paramlake import _plots

        rows, norms = _rows(self._contents.epochs[-1] + 1, steps), {}
        for key in self._keys(layers):
            track = self._contents.tensors[key]
            epochs = [epoch for epoch in track.epochs if epoch in rows]
            if key.tensor_type == "gradients" and epochs:
                stats = _figures.epoch_stats(track._replace(epochs=epochs))
                norms[key.layer, key.tensor] = stats["norm"]
        return _plots.layer_norms(norms)

    def plot_metric(self, metric_name: str, title: str | None = None) -> "Figure":
        from layerscope.compat.paramlake import _plots

        panel = {metric_name: self.get_metrics(metric_name)}
        return _plots.lines(title or metric_name, {metric_name: panel})

    def close(self) -> None:
        """Does nothing, since no file is held open."""

    def _stats(
        self, layer_name: str, tensor_type: str, tensor_name: str | None
    ) -> dict[str, dict[str, Array]]:
        found = _lookup.find_tensors(self._contents, layer_name, tensor_type, tensor_name)
        return {name: _figures.epoch_stats(self._contents.tensors[found[name]]) for name in found}

    def _keys(self, layers: Iterable[str] | None) -> list[Key]:
        """Return the tensors within these layers, in the model's order."""
        place = {layer: place for place, layer in enumerate(self.get_layer_names())}
        keys = sorted(self._contents.tensors, key=lambda key: place[key.layer])
        if layers is None:
            return keys
        names = [layers] if isinstance(layers, str) else layers
        starts = tuple(f"{_lookup.find_layer(self._contents, name)}/" for name in names)
        return [key for key in keys if f"{key.layer}/".startswith(starts)]


def _rows(count: int, step: int | slice | None) -> range:
    if isinstance(step, slice | None):
        return range(count)[step or slice(None)]
    if not isinstance(step, int | np.integer):
        raise UsageError(f"A step is an epoch's number or a slice; got {step!r:.80}.")
    epoch = int(step) + count * (step < 0)
    return range(epoch, epoch + 1)
