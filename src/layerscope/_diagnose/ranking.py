"""Orders findings so that the root cause is first, and nests those that it explains under it."""

import dataclasses
from collections.abc import Sequence

from layerscope._diagnose.finding import SEVERITIES, Finding

_BLOW_UP = ("exploding_gradient", "activation_growth", "loss_spike", "non_finite")
_SCALER = ("loss_scale_collapse",)
_STUCK_UNITS = ("dead_units", "saturated_units")
_STALL = ("vanishing_gradient", "no_gradient", "not_updated", "update_too_small")
_OUTCOMES = ("plateau", "divergence")
_UNSTABLE = (
    "attention_logits",
    "attention_collapse",
    "logit_drift",
    "router_collapse",
    "update_spike",
)
_ALL = (
    *_BLOW_UP,
    *_SCALER,
    *_STUCK_UNITS,
    *_STALL,
    *_UNSTABLE,
    "update_too_large",
    "precision_loss",
)
# What follows when the model is asked to learn the wrong thing, or cannot learn.
_POOR_FIT = (*_STALL, *_STUCK_UNITS, "activation_growth", "loss_spike", "overfitting", "collapse")

# What each kind can cause. Between findings that begin together, the earlier kind leads.
_EFFECTS: dict[str, tuple[str, ...]] = {
    "loss_broadcast": (*_POOR_FIT, "loss_reduction", "target_not_detached"),
    "wrong_axis": (*_POOR_FIT, "examples_mix", "future_leak", "output_mismatch"),
    "loss_sign": (*_ALL, "collapse"),
    "gradient_not_cleared": _ALL,
    "loop_order": _ALL,
    "blank_input": (*_ALL, "unused_input", "input_scale"),
    "repeated_data": (*_POOR_FIT, "sorted_data", "target_mismatch", "validation_mismatch"),
    "target_mismatch": (*_ALL, "target_mismatch", "output_mismatch"),
    "dropped_result": (*_ALL, "future_leak", "padding_leak", "linear_model"),
    "attention_mask": (*_POOR_FIT, "future_leak", "padding_leak"),
    "policy_loss": (*_ALL, "loss_sign"),
    "label_shift": _POOR_FIT,
    "examples_mix": (*_POOR_FIT, "future_leak", "padding_leak"),
    "future_leak": _POOR_FIT,
    "unregistered_parameter": _STALL,
    "unused_input": _STALL,
    "padding_leak": (),
    "layer_setting": _POOR_FIT,
    "target_not_detached": (*_POOR_FIT, "exploding_gradient"),
    "stale_target": (*_POOR_FIT, "exploding_gradient"),
    "bootstrap": (*_POOR_FIT, "exploding_gradient"),
    "self_comparison": _POOR_FIT,
    "wrong_noise": (),
    "no_end_token": (),
    "linear_model": (),
    "unnormalised_sum": _ALL,
    "initialisation": _ALL,
    "validation_leak": (),
    "collapse": _POOR_FIT,
    "sorted_data": (*_POOR_FIT, "update_too_large"),
    "target_leak": (),
    "target_scale": _ALL,
    "padding_in_loss": (),
    "validation_mismatch": ("overfitting",),
    "loss_reduction": (
        *_STUCK_UNITS,
        "update_too_large",
        "exploding_gradient",
        "loss_spike",
        "non_finite",
    ),
    "running_statistics": ("overfitting",),
    "optimizer_reset": (*_STALL, "loss_spike", "update_too_large"),
    "weights_reset": ("loss_spike",),
    "stale_compile": _STALL,
    "key_reused": ("overfitting",),
    "schedule": (*_STALL, "loss_spike"),
    "weight_decay": (*_STALL, *_STUCK_UNITS),
    "wrong_gradient": _STALL,
    "class_imbalance": (),
    "unrelated_targets": ("overfitting",),
    "input_scale": _ALL,
    "replicas_diverged": ("loss_spike",),
    "wrong_mode": (*_BLOW_UP, *_STUCK_UNITS, "update_too_large"),
    "update_spike": (*_BLOW_UP, "update_too_large"),
    "exploding_gradient": _ALL,
    "update_too_large": (*_ALL, "no_warm_up", "adam_eps"),
    "no_warm_up": (*_ALL, "adam_eps"),
    "output_mismatch": (*_STALL, *_STUCK_UNITS, "activation_growth", "loss_spike"),
    "precision_loss": (*_STALL, "dead_units"),
    "attention_logits": (*_STALL, *_STUCK_UNITS, *_BLOW_UP, "attention_collapse"),
    "attention_collapse": (*_STALL, *_STUCK_UNITS, "attention_logits"),
    "logit_drift": _BLOW_UP,
    "router_collapse": (*_STALL, "dead_units"),
    "activation_growth": tuple(kind for kind in _ALL if kind not in _UNSTABLE),
    "dead_units": (*_STALL, *_STUCK_UNITS, "loss_spike", "precision_loss"),
    "saturated_units": (*_STALL, *_STUCK_UNITS, "loss_spike", "precision_loss"),
    "non_finite": (*_ALL, "crashed"),
    "loss_scale_collapse": (*_STALL, "precision_loss"),
    "no_gradient": ("not_updated", "update_too_small"),
    "vanishing_gradient": (*_STALL, "precision_loss", "adam_eps"),
    "adam_eps": ("no_gradient", "not_updated", "update_too_small"),
    "not_updated": ("update_too_small",),
    "update_too_small": ("precision_loss",),
    "loss_spike": ("loss_spike",),
    "hang": ("crashed",),
}
# These cost time or memory, but do the model no harm, so they come last, and in this order.
_COSTS = ("hang", "straggler", "memory_growth", "slowdown", "input_bound")
RANKED_KINDS = (*_EFFECTS, *_OUTCOMES, *_COSTS)
# A cause can take this many steps longer to show than its effect.
_SLACK = 2


def rank(findings: Sequence[Finding], stride: int) -> list[Finding]:
    """Return the root causes, worst first, each with the findings that it explains as consequences.

    ``stride`` is the usual number of steps between recorded ones, and so how inexact an onset is.
    No consequence is earlier than its cause: a cause that showed late takes its effect's onset.
    """
    waiting = sorted(findings, key=lambda f: (f.severity == "info", _onset(f), _precedence(f)))
    leaders = []
    while waiting:
        first = waiting[0]
        causes = [other for other in waiting if _led_to(other, first, stride)]
        leader = min([first, *causes], key=_precedence)
        explained = [f for f in waiting if f is not leader and _led_to(leader, f, stride)]
        waiting = [f for f in waiting if not any(f is other for other in (leader, *explained))]
        worst = min((f.severity for f in (leader, *explained)), key=SEVERITIES.index)
        consequences = (*leader.consequences, *explained)
        step = None if leader.step is None else min((leader, *explained), key=_onset).step
        leaders.append(
            dataclasses.replace(leader, severity=worst, step=step, consequences=consequences)
        )
    # A plateau is dated from the start of the run, but any other fault says more.
    return sorted(
        leaders, key=lambda f: (SEVERITIES.index(f.severity), _cost(f), f.kind == "plateau")
    )


def _cost(finding: Finding) -> int:
    return _COSTS.index(finding.kind) if finding.kind in _COSTS else -1


def _onset(finding: Finding) -> float:
    return float("inf") if finding.step is None else finding.step


def _precedence(finding: Finding) -> int:
    return list(_EFFECTS).index(finding.kind) if finding.kind in _EFFECTS else len(_EFFECTS)


def _delay(finding: Finding, stride: int) -> int:
    """Return by how many steps a finding's onset may be late."""
    if finding.kind in ("non_finite", "loss_spike"):
        return 0
    if finding.kind in ("wrong_mode", "gradient_not_cleared"):
        return stride - 1
    return max(_SLACK, stride)


def _led_to(cause: Finding, effect: Finding, stride: int) -> bool:
    """Tell whether one finding explains another, and began in time to have caused it."""
    return explains(cause, effect) and _onset(cause) <= _onset(effect) + _delay(cause, stride)


def explains(cause: Finding, effect: Finding) -> bool:
    """Tell whether one finding can be the cause of another."""
    if cause.severity == "info" or cause.kind not in _EFFECTS:
        return False
    if cause.kind == "hang":
        return cause.severity == "error" and effect.kind == "crashed"
    if "skipped" in cause.evidence:
        return effect.kind == "crashed"  # An update that was left out has changed nothing.
    if effect.kind == "non_finite" and effect.evidence.get("phase") == "input":
        return False  # Nothing in the model can put a NaN into the data.
    return effect.kind in (*_EFFECTS[cause.kind], *_OUTCOMES)
