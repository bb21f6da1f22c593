"""Mistakes in the training loop itself: uncleared gradients, and training in eval mode."""

from collections.abc import Iterator

import numpy as np

from layerscope._diagnose import phrases
from layerscope._diagnose.finding import CannotCheckError, Finding
from layerscope._diagnose.history import RunHistory
from layerscope._diagnose.onsets import first_stretch


def gradient_not_cleared(history: RunHistory) -> Iterator[Finding]:
    """Find a loop that lets gradients add up across optimizer steps."""
    curve = history.facts.get("stale_gradient")
    if curve is None:
        history.need("grad", 2)
        if not history.meta.get("optimizers"):
            raise CannotCheckError("no optimizer was watched")
        return
    stale = curve.values > 0
    onset = first_stretch(stale, np.ones_like(stale), 4, 0.5)
    if onset is not None:
        yield Finding(
            kind="gradient_not_cleared",
            severity="error",
            step=int(curve.steps[onset]),
            message="Backward adds to gradients that the optimizer has already applied.",
            evidence={"steps_affected": int(stale.sum()), "steps_checked": len(stale)},
            advice="Call optimizer.zero_grad() after each optimizer.step().",
        )


def wrong_mode(history: RunHistory) -> Iterator[Finding]:
    """Find dropout or batch norm in eval mode within a part of the model that is being trained.

    A frozen part in eval mode is meant so, as are a backbone before all that learns, and norm
    layers that were switched one by one.
    """
    model, steps, grads = history.model, history.steps, history.need("grad", 2)
    learning = grads.norm > 0
    places = [model.place(layer) for layer in grads.layers]
    owners = filter(model.has_parameters, history.catalog.layers)
    first_weights = min(map(model.place, owners), default=0)
    found: dict[str, tuple[int, list[str]]] = {}
    for layer, record in history.catalog.layers.items():
        in_eval = model.in_eval(layer, steps) if record.get("mode_matters") else None
        if in_eval is None or not in_eval.any():
            continue
        # The outermost part that went into eval mode along with it.
        parts = [p for p in model.ancestors(layer) if model.in_eval(p, steps)[in_eval].any()]
        if not parts:
            continue
        inside = [
            row
            for row, name in enumerate(grads.names)
            if model.holds(parts[-1], grads.layers[row])
            and model.state(name, int(steps[-1])).get("optimizer", 0) is not None
        ]
        if first_weights < model.place(layer) or model.has_parameters(layer):
            inside = [row for row in inside if places[row] <= model.place(layer)]
        flags = in_eval & model.in_eval(parts[-1], steps) & learning[inside].any(0)
        onset = first_stretch(flags, np.ones_like(flags), min(3, len(steps)), 1)
        if onset is not None:
            found.setdefault(parts[-1], (int(steps[onset]), []))[1].append(layer)
    if found:
        part = min(found, key=lambda other: found[other][0])
        step, layers = found[part]
        # A policy is compared with its earlier self, so its dropout is turned off on purpose.
        graphs = history.wiring.graphs[:1]
        is_meant = any(graph.is_policy_loss and not graph.named("batch_norm") for graph in graphs)
        yield Finding(
            kind="wrong_mode",
            severity="info" if is_meant else "warning",
            layer=None if part == "" else part,
            step=step,
            message=f"{repr(part) if part else 'The model'} is trained in eval mode, "
            "so dropout is off "
            "and batch norm keeps its old statistics.",
            evidence={"layers_affected": len(layers), "layers": layers},
            advice=history.phrase(phrases.USE_TRAINING_MODE),
        )
