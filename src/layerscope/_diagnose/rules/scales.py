"""Finds inputs and activations that are far too large or too small."""

from collections.abc import Iterator

import numpy as np

from layerscope._diagnose.finding import Finding
from layerscope._diagnose.history import RunHistory
from layerscope._diagnose.learning_rates import optimizer_of
from layerscope._diagnose.loss_progress import has_fallen
from layerscope._diagnose.onsets import across, back_to_start, first_stretch, lasting, typical
from layerscope._stats.signals import LOGIT_MAX

# Initialisers assume inputs of about unit size.
_LARGE_INPUT = 20.0
_TINY_INPUT = 5e-3


def activation_growth(history: RunHistory) -> Iterator[Finding]:
    """Find activations that grow from layer to layer, or from step to step."""
    yield from list(_growth_in_depth(history)) or _growth_in_time(history)


def _growth_in_depth(history: RunHistory) -> Iterator[Finding]:
    """Find activations that each layer multiplies, with nothing to shrink them before the output.

    Huge values inside a model that normalises them again are usual in language models.
    """
    grid = history.need("activation")
    rows = [row for row, layer in enumerate(grid.layers) if history.model.has_parameters(layer)]
    if len(rows) < 3:
        return
    sizes = grid.rms[rows, 0]
    if sizes[-1] > 100 * max(sizes[0], 3) and np.mean(np.diff(sizes) > 0) > 0.6:
        each = (sizes[-1] / sizes[0]) ** (1 / (len(rows) - 1))
        first = rows[int(np.argmax(sizes > 10 * max(sizes[0], 1)))]
        yield Finding(
            kind="activation_growth",
            severity="warning",
            layer=grid.layers[first],
            step=int(history.steps[0]),
            message=f"Activations grow {sizes[-1] / sizes[0]:,.0f}-fold from the first layer to "
            "the last.",
            evidence={"first_rms": float(sizes[0]), "last_rms": float(sizes[-1])},
            advice=f"Initialise the weights {each:.2g} times smaller, which is each layer's gain.",
        )


def _feeds_norm(history: RunHistory, activation: str) -> bool:
    model = history.model
    return any("norm" in model.type_of(layer).lower() for layer in model.flow(activation, "into"))


def _growth_in_time(history: RunHistory) -> Iterator[Finding]:
    """Find an activation that keeps growing during training.

    Learning makes activations grow too, but ever more slowly, and the loss falls for it.
    """
    grid, steps = history.need("activation", 24), history.steps
    edges = np.searchsorted(steps, np.linspace(steps[0], steps[-1], 5))
    width = max(len(steps) // 20, 1)
    sizes = np.array([across(grid.rms[:, max(e - width, 0) : e + width].T) for e in edges]).T
    start = np.fmax(sizes[:, 0], 0.1)
    earning = has_fallen(history.loss, 0.4, steps[edges[2]])
    steady = (sizes[:, 4] > 1.4 * sizes[:, 3]) & (sizes[:, 3] > 1.15 * sizes[:, 2])
    growth = sizes[:, 4] / start
    # A model with norm layers is unharmed by moderate sizes.
    has_norm = any("norm" in history.model.type_of(layer).lower() for layer in grid.layers)
    harmless = 300 if earning else 30 if has_norm else 15
    runaway = steady & (sizes[:, 4] > 2.5 * sizes[:, 2]) & (growth > 20) & (sizes[:, 4] > harmless)
    # Before a norm, size gains the loss nothing, so even a steady pace is a fault once it is huge.
    normed = np.array([_feeds_norm(history, name) for name in grid.names])
    creeping = (sizes[:, 4] > 1.15 * sizes[:, 3]) & (sizes[:, 3] > 1.3 * sizes[:, 2])
    creeping &= normed & (growth > 100) & (sizes[:, 4] > 30)
    steady, runaway = steady | creeping, runaway | creeping
    if has_norm and history.signal(LOGIT_MAX):
        # A transformer's residual stream grows at any high rate, though never exponentially. Its
        # attention logits tell whether that does harm.
        runaway &= (sizes[:, 4] > 4 * sizes[:, 3]) | (sizes[:, 4] > 3000)
    if not runaway.any():
        return
    # Later layers carry the growth on, so the first to show much of it is the source.
    late_growth = np.log(sizes[:, 4] / sizes[:, 2])
    sources = np.flatnonzero(
        steady & (late_growth > 0.45 * late_growth[runaway].max()) & (growth > 5)
    )
    row = int(sources[0]) if len(sources) else int(np.argmax(runaway))
    values = grid.rms[row]
    onset = back_to_start(
        ~(values < values[~np.isnan(values)][-1] / growth[row] ** 0.75), len(steps) - 1
    )
    yield Finding(
        kind="activation_growth",
        severity="warning",
        layer=grid.layers[row],
        step=int(steps[onset]),
        message=f"Its output has grown {growth[row]:,.0f}-fold, "
        "and shows no sign of levelling off.",
        evidence={"first_rms": float(sizes[row, 0]), "last_rms": float(sizes[row, 4])},
        advice=_against_growth(history, grid.layers[row]),
    )


def _against_growth(history: RunHistory, layer: str) -> str:
    weights, updates = history.grid("weight"), history.grid("update")
    rows = [row for row, other in enumerate(weights.layers) if history.model.holds(layer, other)]
    growth = np.nan_to_num(weights.norm[rows, -1] / weights.norm[rows, 0], posinf=0)
    if growth.max(initial=0) < 3:
        return "Put a norm layer before it: its weights keep their size, so its input has grown."
    row = rows[int(np.argmax(growth))]
    name = weights.names[row]
    # A weight's norm cannot grow by more than its updates.
    moved = (updates.aligned(updates.norm, [name])[0, :-1] * np.diff(history.steps)).sum()
    if weights.norm[row, -1] - weights.norm[row, 0] > 3 * moved:
        return f"Remove the code that rescales {name!r}: it grows by more than its updates."
    if optimizer_of(history, name)[1].get("weight_decay"):
        return "Normalise its output: weight decay does not hold it."
    return f"Apply weight decay to {name!r}, which has grown {growth.max():,.0f}-fold."


def _is_normalised_at_once(history: RunHistory, row: int) -> bool:
    """Tell whether the first layer with weights is a norm, or a working batch norm follows it."""
    outputs = history.grid("activation")
    first, *second = (history.model.type_of(name).lower() for name in outputs.layers[row : row + 2])
    restored = any("batchnorm" in kind for kind in second) and typical(outputs.std[row + 1]) > 0.8
    return "norm" in first or restored


def input_scale(history: RunHistory) -> Iterator[Finding]:
    """Find a model input that is far from unit size, and reaches the first weights that way."""
    inputs, outputs, model = history.need("input"), history.need("activation"), history.model
    weighted = [row for row, layer in enumerate(outputs.layers) if model.has_parameters(layer)]
    takers = [row for row in weighted if "embed" not in model.type_of(outputs.layers[row]).lower()]
    # What one model hands to another is an activation, and no data.
    given = (op for graph in history.wiring.graphs[:1] for op in graph.named("input"))
    computed = {op.record.get("name") for op in given if op.comes_from("output")}
    batch = [
        row
        for row, layer in enumerate(inputs.layers)
        if (model.takes_batch(layer) or model.place(layer) == 0)
        and ("float" in inputs.dtypes[row] or inputs.dtypes[row] == "uint8")
        and inputs.names[row] not in computed
    ]
    if not takers:
        return
    # With several inputs, any of the early layers may be the one that takes this one.
    first = outputs.rms[takers[: 1 if len(batch) == 1 else None]]
    # A recurrent layer squashes what it is given, so its output cannot show the size.
    squashed = len(batch) == 1 and model.is_recurrent(outputs.layers[takers[0]])
    squashed = squashed and takers[0] == weighted[0]
    for row in batch:
        size, known = inputs.rms[row], ~np.isnan(inputs.rms[row])
        if row > 0 and not size[0] > 0 and any(map(model.is_recurrent, outputs.layers)):
            continue  # A state that is carried from step to step starts empty, and may grow.
        length = min(5, max(int(known.sum()), 1))
        usual = typical(size[known][:5])
        # A mask holds huge numbers too, but nothing that it feeds is as huge.
        felt = across(first, 1) > (0.2 if squashed else np.maximum(0.05 * size, 5))
        large = ((size > _LARGE_INPUT) | ((size > 10 * usual) & (size > 5))) & felt
        tiny = (size < _TINY_INPUT) & (inputs.zero_share[row] < 0.9) & (len(batch) == 1)
        onset, too = first_stretch(large, known, length), "large"
        if onset is None and not _is_normalised_at_once(history, takers[0]):
            onset, too = lasting(tiny & (first[0] < 0.3), known, length), "small"
        if onset is not None:
            window = slice(onset, onset + 10)
            yield Finding(
                kind="input_scale",
                severity="warning",
                layer="",
                step=int(history.steps[onset]),
                message=f"The input {inputs.names[row]} is far too {too}: its typical size is "
                f"{typical(size[window]):.3g}, where the first layer expects about 1.",
                evidence={
                    "mean": typical(inputs.mean[row, window]),
                    "std": typical(inputs.std[row, window]),
                },
                advice="Standardise each feature to mean 0 and deviation 1, exactly once."
                if onset == 0
                else f"Prepare the input as before that step, when its size was {usual:.3g}.",
            )
            return
