"""Runs every diagnosis rule over a run, and ranks the findings."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from layerscope._diagnose.finding import CannotCheckError, Finding
from layerscope._diagnose.history import MOST_CELLS, RunHistory
from layerscope._diagnose.ranking import explains, rank
from layerscope._diagnose.rules import (
    adam,
    attention,
    axes,
    carried_state,
    connections,
    data,
    dataflow,
    gradients,
    hangs,
    instability,
    keras_setup,
    layers,
    loop,
    loop_order,
    loss_operands,
    loss_terms,
    losses,
    memory,
    non_finite,
    outcome,
    outputs,
    probed,
    ranks,
    reinforcement,
    rounding,
    routing,
    scales,
    schedules,
    skips,
    targets,
    timing,
    units,
    updates,
)
from layerscope._store.reader import RunReader
from layerscope._store.tables.missing_ranks import missing_ranks, name_ranks

# A long run is sampled. Each look narrows an onset down about a hundredfold.
_MOST_LOOKS = 3
_MOST_STRETCHES = 3
_SOON = 20

Rule = Callable[[RunHistory], Iterable[Finding]]

RULES: tuple[Rule, ...] = (
    non_finite.non_finite,
    gradients.exploding_gradient,
    gradients.vanishing_gradient,
    gradients.no_gradient,
    units.dead_units,
    units.saturated_units,
    outputs.output_mismatch,
    updates.not_updated,
    updates.update_too_large,
    updates.update_too_small,
    loop.gradient_not_cleared,
    loop.wrong_mode,
    rounding.precision_loss,
    rounding.loss_scale_collapse,
    losses.loss_spike,
    skips.skipped_updates,
    skips.withheld_updates,
    losses.divergence,
    outcome.plateau,
    hangs.hang,
    outcome.crashed,
    losses.overfitting,
    scales.activation_growth,
    scales.input_scale,
    ranks.replicas_diverged,
    ranks.straggler,
    memory.memory_growth,
    timing.slowdown,
    timing.input_bound,
)

# These read the loss, data and loop records and the probes. They see a cause itself, so a finding
# of theirs replaces one of the same kind that was inferred from statistics.
WIRING_RULES: tuple[Rule, ...] = (
    keras_setup.unsuited_targets,
    keras_setup.rescaled_twice,
    keras_setup.sorted_split,
    keras_setup.stale_trainable,
    keras_setup.lagging_statistics,
    keras_setup.schedule_in_epochs,
    carried_state.updates_dropped,
    carried_state.state_dropped,
    carried_state.key_reused,
    carried_state.statistics_dropped,
    carried_state.dropout_left_off,
    axes.loss_broadcast,
    axes.wrong_axis,
    loss_operands.loss_input,
    loss_operands.loss_target,
    loss_terms.loss_sign,
    loss_terms.divergence_sign,
    reinforcement.unused_critic,
    targets.missing_end_token,
    targets.noise_schedule,
    data.raw_features,
    data.constant_input,
    loss_terms.loss_reduction,
    connections.detached_loss,
    connections.stray_parameters,
    reinforcement.target_not_detached,
    reinforcement.bootstrap,
    reinforcement.clipped_objective,
    dataflow.dropped_result,
    dataflow.self_comparison,
    dataflow.linear_model,
    dataflow.wrong_noise,
    loop_order.polluted_gradient,
    loss_terms.heavy_penalty,
    connections.collapse,
    loop_order.gradients_discarded,
    loop_order.loop_order,
    loop_order.optimizer_reset,
    loop_order.validation_in_train_mode,
    schedules.rate_collapse,
    schedules.schedule,
    schedules.ascent,
    data.repeated_data,
    data.duplicated_data,
    data.sorted_data,
    data.validation_mismatch,
    targets.label_shift,
    targets.bad_targets,
    targets.unscaled_targets,
    layers.layer_setting,
    layers.frozen_head,
    layers.stale_target,
    layers.noisy_teacher,
    layers.same_weights,
    attention.attention_mask,
    attention.attention_axis,
    attention.unmasked_padding,
    probed.examples_mix,
    probed.future_leak,
    probed.padding_leak,
    probed.unused_input,
    probed.random_evaluation,
    probed.stale_statistics,
    dataflow.summed_neighbours,
)

# These read the signals, which only some models and optimizers have.
SIGNAL_RULES: tuple[Rule, ...] = (
    instability.missing_warm_up,
    instability.attention_logits,
    instability.attention_collapse,
    instability.logit_drift,
    routing.router_collapse,
    adam.gradients_near_eps,
    adam.update_spike,
)

# Correct programs also do what these find, such as summing their losses. So a finding of theirs is
# reported only if it explains a symptom, such as a loss that does not fall.
EXPLAINING_RULES: tuple[Rule, ...] = (
    keras_setup.strong_penalty,
    loss_terms.unaveraged_loss,
    loop_order.weights_reloaded,
    data.one_batch,
    data.blank_extra_input,
    data.uneven_features,
    targets.unrelated_targets,
    attention.unscaled_attention,
    layers.confident_start,
    targets.imbalanced_classes,
    layers.strong_regularisation,
    probed.wrong_gradient,
)


def diagnose_run(
    reader: RunReader,
    others: Sequence[Finding] = (),
    most_cells: int = MOST_CELLS,
    ignore: Collection[str] = (),
) -> list[Finding]:
    """Return the findings, root cause first. ``others`` are ranked along with them.

    The kinds in ``ignore`` are left out before the ranking. So none of them hides a finding as its
    consequence, or passes its severity on to a cause.
    """
    # NaN stands for "not recorded" throughout, and is meant to fail every comparison quietly.
    with np.errstate(all="ignore"):
        history = RunHistory(reader, most_cells)
        findings = _apply_rules(history)
        for _ in range(_MOST_LOOKS):
            onsets = [f.step for f in findings if f.step is not None and f.severity != "info"]
            if not history.look_closer(onsets):
                break
            findings = _apply_rules(history)
        findings = _with_causes(history, _without(findings, ignore), ignore)

    findings += _unrecorded_parts(history, reader)
    return rank(_without([*findings, *others], ignore), _usual_stride(history))


def _without(findings: Iterable[Finding], kinds: Collection[str]) -> list[Finding]:
    return [finding for finding in findings if finding.kind not in kinds]


def _usual_stride(history: RunHistory) -> int:
    """Return the usual distance between recorded steps in the latter half of the run.

    Under a budget the first steps are all recorded, and may outnumber the rest.
    """
    steps = history.recorded_steps
    if len(steps) < 2:
        return 1
    return int(np.median(np.diff(steps)[2 * steps[1:] >= steps[0] + steps[-1]]))


def _apply_rules(history: RunHistory) -> list[Finding]:
    """Run each rule, and add a "not_checked" finding for those that lack their data."""
    findings: list[Finding] = []
    unchecked: dict[str, list[str]] = defaultdict(list)
    for rule in RULES:
        try:
            findings.extend(rule(history))
        except CannotCheckError as error:
            unchecked[str(error)].append(rule.__name__)
    findings += _apply_quietly(SIGNAL_RULES, history)
    if any(f.kind == "non_finite" and f.severity != "info" for f in findings):
        unchecked.pop("too few steps were recorded", None)  # The NaN is why.
        if len(history.recorded_steps) and not len(history.usable_steps):
            unchecked.clear()  # It spoiled the very first step, so no other rule has a sound one.
    if any(finding.kind == "not_updated" for finding in findings) and not len(history.grid("grad")):
        unchecked.clear()  # No optimizer stepped, which other options would not change.
    for reason, kinds in unchecked.items():
        findings.append(not_checked(f"Could not check for {', '.join(kinds)}: {reason}.", kinds))
    return findings


def _with_causes(
    history: RunHistory, findings: list[Finding], ignore: Collection[str]
) -> list[Finding]:
    """Return the findings together with those of the rules that read the wiring."""
    seen = _without(_apply_quietly(WIRING_RULES, history), ignore)
    symptoms = [f for f in findings if f.severity != "info" or f.kind == "overfitting"]
    if not seen:
        suspects = _apply_quietly(EXPLAINING_RULES, history)
        seen = [cause for cause in suspects if any(_accounts_for(cause, f) for f in symptoms)]
    worst = {f.kind: f.severity for f in findings if f.severity == "error"}
    replaced = {finding.kind for finding in seen}
    seen = [dataclasses.replace(f, severity=worst.get(f.kind, f.severity)) for f in seen]
    return [*seen, *(finding for finding in findings if finding.kind not in replaced)]


def _apply_quietly(rules: Iterable[Rule], history: RunHistory) -> Iterator[Finding]:
    """Yield the findings of rules whose evidence only some frameworks and runs have."""
    for rule in rules:
        with suppress(CannotCheckError):
            yield from rule(history)


def _accounts_for(cause: Finding, symptom: Finding) -> bool:
    """Tell whether a symptom fits a cause and follows it soon. A later one has its own cause."""
    is_soon = (symptom.step or 0) <= (cause.step or 0) + _SOON or symptom.kind == "overfitting"
    return is_soon and explains(cause, symptom)


def _unrecorded_parts(history: RunHistory, reader: RunReader) -> list[Finding]:
    """Return "not_checked" findings for the layers, steps and ranks that the run does not hold."""
    findings = []
    if filters := history.layer_filters:
        findings.append(not_checked(f"Could not check the layers that {filters[0]} left out.", []))
    if history.catalog.gaps or reader.damaged:
        message = "Could not check what was lost to gaps or damaged files; run.meta lists them."
        findings.append(not_checked(message, []))
    if missing := missing_ranks(reader):
        findings.append(_missing(missing))
    for reason in dict.fromkeys(r["skipped"] for r in history.wiring.probes if "skipped" in r):
        findings.append(not_checked(f"Could not run some probes: {reason}.", []))
    recorded = history.facts.get("recorded")
    if (np.diff(history.recorded_steps) > 1).any() or (recorded and not recorded.values.all()):
        message = "Could not check the tensors between recorded steps, so an onset may be late."
        if len(history.gradient_norm.steps):
            message += " Those steps have the gradients' norms, and were checked for NaN."
        findings.append(not_checked(message, []))
    return findings


def _missing(stretches: list[dict[str, Any]]) -> Finding:
    told = "; ".join(
        f"{name_ranks(part['ranks'])} from step {part['first_step']} ({part['reason']})"
        for part in stretches[:_MOST_STRETCHES]
    )
    more = "; run.meta lists more" if len(stretches) > _MOST_STRETCHES else ""
    return Finding(
        kind="not_checked",
        severity="info",
        step=stretches[0]["first_step"],
        message=f"Could not check {told}{more}.",
        evidence={"missing_ranks": sorted({rank for part in stretches for rank in part["ranks"]})},
        advice="Call watch on every rank. If a rank died, its own log says why.",
    )


def not_checked(message: str, kinds: list[str]) -> Finding:
    """Return a finding that says that the rules named in ``kinds`` could not be applied."""
    return Finding(
        kind="not_checked",
        severity="info",
        message=message,
        evidence={"rules": kinds} if kinds else {},
        advice="For every check, record 30 steps or more with the default options, "
        "and log the loss.",
    )
