"""Names the layer behind a failed row, and says what is odd about that layer."""

from collections.abc import Collection

from layerscope._compare.models import layouts
from layerscope._compare.models.alignment import Alignment
from layerscope._compare.models.pairing import WeightPairs
from layerscope._compare.models.passes import Edge, PassKey, PassRecord
from layerscope._compare.models.runner import ModelLayer
from layerscope._util.text import layer_name, listed

# Rounding in a few layers stays below this many rounding errors.
_ROUNDINGS = 8
_MOST_NOTED = 5


class Blame:
    """Words the reasons of failed rows. ``unit`` is the relative error of one rounding."""

    def __init__(self, alignment: Alignment, weights: WeightPairs, unit: float) -> None:
        self._alignment, self._weights, self._unit = alignment, weights, unit
        self._ours, self._theirs = alignment.target.record, alignment.reference.record
        self._target = alignment.target.trial.runner
        self._reference = alignment.reference.trial.runner
        self._our_cuts = {key.edge for key in alignment.links} | alignment.routed.keys()
        self._their_cuts = {link.key.edge for link in alignment.links.values()}
        self._their_cuts.update(alignment.routed.values())

    def backward(self, layer: ModelLayer, reason: str) -> str:
        """Return the whole reason for a wrong gradient that this layer made."""
        subject = f"the backward pass of {self._describe(layer)}"
        return _sentence(subject, reason, self._hints(layer))

    def forward(self, key: PassKey, reason: str) -> tuple[str, str]:
        """Return the path of the layer at fault for a wrong tensor, and the whole reason.

        It is the layer whose code made the tensor, unless a layer that only one model has ran
        since the last linked tensor.
        """
        maker = self._ours.edges[key.edge].maker
        extra = _unpaired_before(self._ours, key.edge, self._our_cuts)
        other = self._alignment.links[key].key.edge
        missing = _unpaired_before(self._theirs, other, self._their_cuts)
        if key.kind == "input" or key.layer in self._ours.parents or maker.fused:
            extra, missing = self._after_last_agreement(extra, missing)
            if suspect := self._suspect(extra, missing):
                subject = f"{self._describe(suspect)}, which has no counterpart in the reference"
                if suspect.fused:
                    subject = self._describe(suspect)
                return suspect.path, _sentence(subject, reason, _ran_here([], missing[:1]))
            weighted = {weight.layer for weight in self._reference.weights.values()}
            lacking = [edge.layer for edge in missing if edge.layer.name in weighted]
            if len(lacking) == 1 and not extra:
                subject = f"{lacking[0].path!r} ({lacking[0].type}), which the target lacks"
                return lacking[0].path, _sentence(subject, reason, [])
        hints = self._hints(maker) + self._flattening(key) + _ran_here(extra, missing)
        return maker.path, _sentence(self._describe(maker), reason, hints)

    def unblamed_notes(self, blamed: Collection[str]) -> list[str]:
        """Tell of differences in layers that no row blames. Other inputs may yet bring them out."""
        notes = [
            f"{layer_name(path)} differs, though no row fails for it: {'; '.join(found)}"
            for path, found in self._weights.differences.items()
            if found and path not in blamed
        ]
        if len(notes) > _MOST_NOTED:
            notes[_MOST_NOTED:] = [f"and {len(notes) - _MOST_NOTED:,} more differ in such ways"]
        buffers = self._weights.rounded_buffers
        if names := [name for name in buffers if self._target.weights[name].layer not in blamed]:
            notes.append(
                f"the target has rounded {buffer_names(names)}; "
                "the error can grow with the position, so try the longest input too"
            )
        return notes

    def _describe(self, layer: ModelLayer) -> str:
        where = f"{layer.path!r} ({layer.type})" if layer.path else "the model"
        if layer.fused:
            return f"the activation function of {where}"
        return f"the own code of {where}" if layer.name in self._ours.parents else where

    def _hints(self, layer: ModelLayer) -> list[str]:
        """List how one of the target's layers differs from its counterpart."""
        hints = list(self._weights.differences.get(layer.name, ()))
        if (path := self._alignment.pairs.layers.get(layer.name)) is not None:
            other = self._reference.layers[path]
            # PyTorch's quantisers leave their new layers in training mode, which those ignore.
            quantised = {weight.layer for weight in self._alignment.target.trial.runner.quantised}
            if other.training != layer.training and layer.name not in quantised:
                hints.insert(0, "it is in training mode in only one of the models")
            elif other.type != layer.type and self._alignment.by_name:
                hints.insert(0, f"the reference has {other.type} here")
        return hints

    def _flattening(self, key: PassKey) -> list[str]:
        entry = key.edge._replace(kind="input")
        return [
            "its input is flattened in another order than the reference's, "
            "which the order of its kernel's rows has to make up for"
            for own, link in self._alignment.links.items()
            if key.kind == "activation" and own.edge == entry
            if link.layout and link.layout.reflattens
        ]

    def _suspect(self, extra: list[Edge], missing: list[Edge]) -> ModelLayer | None:
        """Pick the target's unpaired layer in which the error most likely began, if one stands out.

        That is the only one, the first of as many as the reference runs here, or the unpaired
        block that called them all.
        """
        if extra and len(extra) in (1, len(missing)):
            return extra[0].layer
        callers = {edge.user.name for edge in extra}
        if len(callers) == 1 and not callers & self._alignment.pairs.layers.keys():
            return extra[0].user
        return None

    def _after_last_agreement(
        self, extra: list[Edge], missing: list[Edge]
    ) -> tuple[list[Edge], list[Edge]]:
        """Drop the unpaired layers up to the last two, one from each model, that agree."""
        for ours in reversed(range(len(extra))):
            for theirs in reversed(range(len(missing))):
                one, other = (next(iter(e.values.values())) for e in (extra[ours], missing[theirs]))
                options = layouts.candidates(other.shape, one.shape, self._alignment.channels)
                fit = layouts.closest(options, one, other)
                if fit is not None and fit[0] <= _ROUNDINGS * self._unit:
                    return extra[ours + 1 :], missing[theirs + 1 :]
        return extra, missing


def buffer_names(names: list[str]) -> str:
    """Return a phrase such as "the buffers 'a', 'b'"."""
    return f"the buffer{'s' * (len(names) > 1)} {listed(names, 3)}"


def _sentence(subject: str, reason: str, hints: list[str]) -> str:
    return "; ".join([f"in {subject}: {reason}", *hints])


def _unpaired_before(record: PassRecord, end: PassKey, cuts: set[PassKey]) -> list[Edge]:
    """List the results of the innermost layers that changed a value since the last cut."""
    found: list[Edge] = []
    for key, edge in record.edges.items():
        if key == end:
            break
        if key in cuts:
            found.clear()
        elif key.kind == "activation" and (edge.layer.fused or key.layer not in record.parents):
            entry = record.edges.get(key._replace(kind="input"))
            given, made = (next(iter(e.values.values())) for e in (entry or edge, edge))
            if entry is None or given.size != made.size or (given.ravel() != made.ravel()).any():
                found.append(edge)
    return found


def _ran_here(extra: list[Edge], missing: list[Edge]) -> list[str]:
    return [
        f"the {side} runs {listed([edge.layer.name for edge in edges])} here"
        for side, edges in (("target", extra), ("reference", missing))
        if edges
    ]
