"""Asks the rules behind ``layerscope.advise``, given only TrainSense's dicts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from layerscope._api.advise import check_settings
from layerscope._errors import UnsupportedError
from layerscope._limits import Limits
from layerscope._profile.advice import Advice
from layerscope._profile.advice_rules import Setup, advice_for
from layerscope._profile.summary import ModelSummary
from layerscope.compat.trainsense._results import GB, MB

ARCHITECTURES = {
    "transformer": "Transformer",
    "recurrent": "RNN",
    "convolutional": "CNN",
    "mlp": "MLP",
    "other": "Unknown",
}
_FLOAT32_BYTES = 4


def check_dicts(**values: Any) -> None:
    for name, value in values.items():
        if value is not None and not isinstance(value, Mapping):
            raise UnsupportedError(f"{name} must be a dict, not {type(value).__name__}.")


def summary_of(analysis: Mapping[str, Any] | None) -> ModelSummary:
    """Rebuild what an architecture's analysis tells. It assumes float32 and Adam."""
    analysis = analysis or {}
    count = int(analysis.get("total_parameters") or 0)
    trainable = int(analysis.get("trainable_parameters", count))
    kind = str(analysis.get("primary_architecture_type")).lower()
    return ModelSummary(
        name="the model",
        architecture=next(
            (k for k, word in ARCHITECTURES.items() if word.lower() in kind), "other"
        ),
        parameters=count,
        trainable_parameters=trainable,
        layer_types=analysis.get("layer_types_summary") or {},
        layers=pd.DataFrame(),
        input_shape=None,
        input_guessed=True,
        flops=None,
        training_flops=None,
        optimizer="Adam",
        memory={
            "weights": _FLOAT32_BYTES * count,
            "gradients": _FLOAT32_BYTES * trainable,
            "optimizer_state": 2 * _FLOAT32_BYTES * trainable,
            "peak": None,
        },
        notes=(),
    )


def advised(
    summary: ModelSummary,
    machine: Mapping[str, Any] | None = None,
    *,
    optimizer: str | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    epochs: int | None = None,
    samples: int | None = None,
) -> dict[str, Advice]:
    """Return the advice by topic. ``machine`` is a ``SystemConfig``'s summary."""
    check_settings(batch_size, learning_rate, epochs, samples)
    setup = Setup(
        summary=summary,
        optimizer=optimizer,
        batch_size=batch_size and int(batch_size),
        learning_rate=learning_rate and float(learning_rate),
        epochs=epochs and int(epochs),
        samples=samples and int(samples),
        scheduled=False,
        memory_limit=_memory_limit(machine or {}),
        rates="",
        sizes="",
    )
    # TrainSense's calls have no such argument.
    return {
        piece.topic: replace(piece, reason=piece.reason.replace("; pass samples", ""))
        for piece in advice_for(setup)
    }


def sentence(piece: Advice) -> str:
    return f"{piece.topic.replace('_', ' ').capitalize()}: {piece.message} {piece.reason}"


def _memory_limit(machine: Mapping[str, Any]) -> int:
    """A batch has to fit on the smallest GPU, or without one in the host's memory."""
    on_gpus = [gpu.get("memory_total_mb") for gpu in machine.get("gpu_info") or ()]
    if any(on_gpus):
        return int(min(filter(None, on_gpus)) * MB)
    return int((machine.get("total_memory_gb") or 0) * GB) or Limits().memory_bytes
