"""The advice that TrainSense's classes give.

Advice on hyperparameters comes from the rules of ``layerscope.advise``, fed from TrainSense's
dicts. The rules on gradients and on load are here, since they judge a single reading and not a run.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

from layerscope import ModelSummary
from layerscope.compat._bridge import (
    Advice,
    ResourceLimits,
    TrainingSetup,
    advice_for,
    check_settings,
    errors,
    sample_bytes,
    scaled,
)
from layerscope.compat.trainsense._results import GB, MB

# TrainSense's word for each of layerscope's architectures.
ARCHITECTURES = {
    "transformer": "Transformer",
    "recurrent": "RNN",
    "convolutional": "CNN",
    "mlp": "MLP",
    "other": "Unknown",
}
_FLOAT32_BYTES = 4
# What a sample is taken to need if nothing is known of the model's input.
_SMALL_SAMPLE_BYTES = 1024
_LOWEST_NORM, _HIGHEST_NORM = 1e-6, 100.0
_FULL_PERCENT, _IDLE_PERCENT = 90.0, 30.0

_warning = partial(Advice, basis="rule of thumb", severity="warning")


class Analysis(dict[str, Any]):
    """TrainSense's description of a model. None of its keys can hold the memory of a sample.

    Attributes:
        sample_bytes: That memory, by the input shape for which it was measured.
    """

    sample_bytes: Mapping[tuple[int, ...] | None, int | None]


def check_dicts(**values: Any) -> None:
    """Raise an error if one of these arguments is neither a dict nor None."""
    for name, value in values.items():
        if value is not None and not isinstance(value, Mapping):
            raise errors.UnsupportedError(f"{name} must be a dict, not {type(value).__name__}.")


def summary_of(analysis: Mapping[str, Any] | None) -> ModelSummary:
    """Return a ``ModelSummary`` for an architecture analysis, assuming float32 and Adam."""
    analysis = analysis or {}
    count = int(analysis.get("total_parameters") or 0)
    trainable = int(analysis.get("trainable_parameters", count))
    kind = str(analysis.get("primary_architecture_type")).lower()
    batch = tuple(analysis.get("estimated_input_shape") or ())
    shape, measured = batch[1:], getattr(analysis, "sample_bytes", {}).get(batch)
    inputs = _FLOAT32_BYTES * math.prod(size or 1 for size in shape) if shape else None
    return ModelSummary(
        name="the model",
        architecture=next(
            (k for k, word in ARCHITECTURES.items() if word.lower() in kind), "other"
        ),
        parameters=count,
        trainable_parameters=trainable,
        layer_types=analysis.get("layer_types_summary") or {},
        layers=pd.DataFrame(),
        input_shape=(1, *shape) if shape else None,
        input_guessed=True,
        flops=None,
        training_flops=None,
        optimizer="Adam",
        memory={
            "weights": _FLOAT32_BYTES * count,
            "gradients": _FLOAT32_BYTES * trainable,
            "optimizer_state": 2 * _FLOAT32_BYTES * trainable,
            "inputs": measured or inputs,
            "activations": None,
            "peak": None,
        },
        notes=(),
    )


def bytes_per_sample(summary: ModelSummary) -> int | None:
    """Return the memory for one sample's inputs and activations, even if its shape is a guess."""
    return math.ceil(sample_bytes(summary)) or None


def advice_by_topic(
    summary: ModelSummary,
    machine: Mapping[str, Any] | None = None,
    *,
    optimizer: str | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    epochs: int | None = None,
    samples: int | None = None,
) -> dict[str, Advice]:
    """Return the advice on these settings. ``machine`` is a ``SystemConfig``'s summary."""
    given = check_settings(batch_size, learning_rate, epochs, samples)
    guess = ""
    if summary.input_guessed:  # TrainSense's calls take no input, so a guess is all there is.
        each = bytes_per_sample(summary) or _SMALL_SAMPLE_BYTES
        shape = f", for inputs of shape {summary.input_shape[1:]}" if summary.input_shape else ""
        guess = f"A sample is guessed to take {scaled(each, 'B')}{shape}."
        memory = {**summary.memory, "inputs": each, "activations": None}
        summary = replace(
            summary, input_shape=(1,), input_guessed=False, memory=memory, layers=pd.DataFrame()
        )
    setup = TrainingSetup(
        summary=summary,
        optimizer=optimizer,
        **given._asdict(),
        scheduled=False,
        memory_limit=_memory_limit(machine or {}),
        rates="",
        sizes=guess,
    )
    # Drop the hint to pass `samples`, an argument that TrainSense's calls do not have.
    return {
        piece.topic: replace(piece, reason=piece.reason.replace("; pass samples", ""))
        for piece in advice_for(setup)
    }


def sentence(piece: Advice) -> str:
    """Return a piece of advice as text, with its topic and its reason."""
    return f"{piece.topic.replace('_', ' ').capitalize()}: {piece.message} {piece.reason}"


def _memory_limit(machine: Mapping[str, Any]) -> int:
    """Return the bytes that a batch must fit in: the smallest GPU's memory, or else the host's."""
    on_gpus = [gpu.get("memory_total_mb") for gpu in machine.get("gpu_info") or ()]
    if any(on_gpus):
        return int(min(filter(None, on_gpus)) * MB)
    limits, total = ResourceLimits(), machine.get("total_memory_gb")
    # A summary of this machine gives all its memory, of which a container may have only a part.
    is_this_machine = total == round(limits.total_bytes / GB, 2)
    return int(total * GB) if total and not is_this_machine else limits.memory_bytes


def advice_on_gradients(health: Mapping[str, Any]) -> Iterator[Advice]:
    """Yield a warning if the gradients are not finite, or their norm is very large or small."""
    say, norm = partial(_warning, topic="gradients"), health["global_norm"]
    spoiled = [row["name"] for row in health["parameters"] if row["nans"] + row["infs"]]
    if spoiled:
        yield say(
            message=f"The gradient of {spoiled[-1]} holds NaN or Inf. Check the data, the "
            "learning rate and any mixed precision.",
            reason=f"Tensors whose gradient is not finite: {len(spoiled):,}.",
        )
    elif norm > _HIGHEST_NORM:
        yield say(
            message="The gradients may be exploding. Clip them, or lower the learning rate.",
            reason=f"Their global norm is {norm:.3g}, and {health['largest']} has the largest.",
        )
    elif norm < _LOWEST_NORM:
        yield say(
            message="The gradients may be vanishing. Check the initialisation, the activations "
            "and the normalisation.",
            reason=f"Their global norm is {norm:.3g}.",
        )


def advice_on_load(facts: Mapping[str, Any]) -> Iterator[Advice]:
    """Yield warnings about full memory and idle GPUs, from what ``layerscope.system`` returned."""
    say = partial(_warning, topic="system")
    if (used := facts["memory"]["used_percent"]) > _FULL_PERCENT:
        yield say(
            message="Memory is nearly full. Use fewer loader workers, or smaller batches.",
            reason=f"{used:.0f}% of it is in use.",
        )
    busy = facts["cpu"]["load_percent"] or 0
    for gpu in facts["gpus"]:
        held, limit, load = gpu["memory_bytes"], gpu["memory_limit_bytes"], gpu["load_percent"]
        if held and limit and 100 * held / limit > _FULL_PERCENT:
            yield say(
                message=f"The memory of GPU {gpu['index']} is nearly full. Use smaller batches, "
                "mixed precision or activation checkpointing.",
                reason=f"{held / limit:.0%} of it is in use.",
            )
        if busy > _FULL_PERCENT and load is not None and load < _IDLE_PERCENT:
            yield say(
                message=f"GPU {gpu['index']} may be waiting for data. Make the loader cheaper.",
                reason=f"It is {load:.0f}% busy, while the CPU is {busy:.0f}% busy.",
            )
