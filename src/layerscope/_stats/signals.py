"""The signals that a run can hold, and how values of one signal in one step are combined."""

from dataclasses import dataclass
from typing import Literal

LOGIT_MAX = "attention_logit_max"
ATTENTION_ENTROPY = "attention_entropy"
EXPERT_SHARE = "expert_share"
ROUTER_ENTROPY = "router_entropy"
ADAM_RMS = "adam_rms"
LOG_Z = "log_z"
# Its "layer" is a parameter's name.
GRAD_NORM = "grad_norm"
# This one belongs to the step and to no layer, so it is among the recorder's scalars.
NORM_BEFORE_CLIP = "grad_norm_before_clip"
# A signal that is costly to measure may be there only in the steps that this divides.
STRIDE = 8
# The scalar and the event of a light step's checks for NaN.
CHECKED_TENSORS, ORIGIN_EVENT = "checked_tensors", "non_finite_origin"


@dataclass(frozen=True)
class Signal:
    """What a signal is, what its ``index`` counts, and how calls and ranks are combined."""

    meaning: str
    index: Literal["head", "expert"] | None
    combined_by: Literal["max", "mean", "rms"]


SIGNALS = {
    LOGIT_MAX: Signal("The largest attention logit", "head", "max"),
    ATTENTION_ENTROPY: Signal("The mean entropy of attention, in nats", "head", "mean"),
    EXPERT_SHARE: Signal("The share of the router's choices", "expert", "mean"),
    ROUTER_ENTROPY: Signal("The mean entropy of the router's scores, in nats", None, "mean"),
    ADAM_RMS: Signal("The RMS of the gradient over Adam's estimate of its size", None, "rms"),
    LOG_Z: Signal("The mean log-sum-exp of the output logits", None, "mean"),
    GRAD_NORM: Signal("The L2 norm of a parameter's gradient", None, "rms"),
}
