"""Rules of thumb on one look at the gradients or at the machine, where there is no run."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from layerscope._profile.advice import Advice

_LOWEST_NORM, _HIGHEST_NORM = 1e-6, 100.0
_FULL_PERCENT, _IDLE_PERCENT = 90.0, 30.0

_warning = partial(Advice, basis="rule of thumb", severity="warning")


def on_gradients(health: Mapping[str, Any]) -> Iterator[Advice]:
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


def on_load(facts: Mapping[str, Any]) -> Iterator[Advice]:
    """``facts`` is what ``system`` returned."""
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
