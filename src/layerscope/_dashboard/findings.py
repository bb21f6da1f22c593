"""The dashboard's slow answers: a run's findings, and where two runs first differ."""

import dataclasses
from collections.abc import Collection
from typing import Any

from layerscope._diagnose.engine import diagnose_run
from layerscope._diagnose.finding import Finding, is_in_loss
from layerscope._query.source import RunSource
from layerscope._store.reader import RunReader
from layerscope._util.strict_json import plain

# Heatmaps, each a kind and a statistic: those to fall back on, and the best for each finding.
_USUAL_VIEWS = (("grad", "norm"), ("activation", "std"), ("weight", "norm"), ("custom", "mean"))
_VIEWS = {
    "activation_growth": ("activation", "std"),
    "dead_units": ("activation", "zero_share"),
    "input_scale": ("activation", "std"),
    "not_updated": ("update", "ratio"),
    "output_mismatch": ("activation", "std"),
    "precision_loss": ("grad", "zero_share"),
    "saturated_units": ("activation", "abs_mean"),
    "update_too_large": ("update", "ratio"),
    "update_too_small": ("update", "ratio"),
    "wrong_mode": ("activation", "zero_share"),
}


def describe_findings(reader: RunReader, kinds: Collection[str]) -> dict[str, Any]:
    """Diagnose a run, and return its findings as plain data. ``kinds`` are those it recorded."""
    return plain({"findings": [_describe(finding, kinds) for finding in diagnose_run(reader)]})


def _describe(finding: Finding, kinds: Collection[str]) -> dict[str, Any]:
    """Return a finding's fields, and as ``view`` the kind and statistic that show it best."""
    best = _VIEWS.get(finding.kind)
    if finding.kind == "non_finite":
        origin = finding.evidence.get("kind", "activation")
        # The inputs alone are a row or two, which would not show how far it spread.
        origin = "activation" if origin == "input" and "activation" in kinds else origin
        best = origin, "abs_max"
    choices = [*([best] if best else []), *_USUAL_VIEWS, *((kind, "norm") for kind in kinds)]
    kind, stat = next((view for view in choices if view[0] in kinds), choices[0])
    record = {field.name: getattr(finding, field.name) for field in dataclasses.fields(finding)}
    record["consequences"] = [_describe(other, kinds) for other in finding.consequences]
    if is_in_loss(finding):
        # The page would otherwise outline the model's output, which is sound.
        record |= {"layer": None, "in_loss": True}
    return record | {"view": {"kind": kind, "stat": stat}}


def describe_divergence(target: RunReader, reference: RunReader) -> dict[str, Any]:
    """Compare two runs, and return whether they agree and where they first differ."""
    # This loads pandas, which findings should not wait for.
    from layerscope._compare.runs.engine import compare_runs

    result = compare_runs(RunSource(target), RunSource(reference))
    record = None
    if first := result.first_divergence:
        kind, _, reason = first.reason.partition(": ")
        record = dataclasses.asdict(first) | {"kind": kind, "reason": reason}
    return plain({"passed": result.passed, "first_divergence": record, "notes": result.notes})
