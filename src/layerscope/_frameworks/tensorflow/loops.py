"""What a hand-written loop needs beside the probes on its layers and optimizers."""

import functools
import gc
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from layerscope._frameworks.tensorflow import internals

if TYPE_CHECKING:
    from layerscope._frameworks.keras.scene import Scene


def attach(scene: "Scene") -> Callable[[], None]:
    """Return what undoes it."""
    scene.guard("functions that were traced earlier", _retrace)(scene)
    # One function may serve training and validation. Only its traces under a tape get probes.
    mark = object()
    apart = functools.partial(internals.keyed, key=lambda: mark if internals.is_taped() else None)
    patches = ExitStack()
    patches.callback(_patch(scene, *internals.TRACE_CONTEXT, apart))
    if not scene.optimizers:
        reading = functools.partial(_reading_gradients, scene)
        patches.callback(_patch(scene, tf.GradientTape, "gradient", reading))
    return patches.close


def _retrace(scene: "Scene") -> None:
    """A training step that was traced before now has none of the probes in it."""
    variables = [scene.backend.value_of(slot.variable) for slot in scene.slots]
    handles = {id(part.handle) for v in variables for part in getattr(v, "values", [v])}
    for function in internals.functions_among(gc.get_objects()):
        traces = [
            trace
            for trace in internals.traces_of(function)
            if not handles.isdisjoint(map(id, trace.graph.external_captures))
            and _trains(trace, handles)
        ]
        if not any(map(_draws_from_a_seed, traces)):
            if traces:
                internals.forget_traces(function)
            continue
        what = f"the tf.function {function.name!r}"
        reason = "it was traced before watch, and tracing it again would restart its random numbers"
        scene.session.journal.unobserved(scene.session.step, what, reason)
        advice = "Call watch before its first call, or make the function anew."
        scene.session.boundary.warn(what, f"layerscope cannot see into {what}: {reason}. {advice}")


def _trains(trace: Any, handles: set[int]) -> bool:
    """Other functions keep their traces, which are what a SavedModel is made of."""
    taped = any("gradient_tape/" in operation.name for operation in trace.graph.get_operations())
    return taped or not handles.isdisjoint(map(id, internals.changed_by(trace)))


def _draws_from_a_seed(trace: Any) -> bool:
    graph = trace.graph.as_graph_def()
    nodes = [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
    return any(
        "seed2" in node.attr and (node.attr["seed"].i or node.attr["seed2"].i) for node in nodes
    )


def _patch(
    scene: "Scene", owner: Any, name: str, wrap: Callable[[Any], Callable[..., Any]]
) -> Callable[[], None]:
    original = getattr(owner, name)
    wrapped = wrap(original)

    @internals.left_unconverted
    @functools.wraps(original, updated=())
    def patched(*args: Any, **kwargs: Any) -> Any:
        return (wrapped if scene.session.boundary.open else original)(*args, **kwargs)

    def undo() -> None:
        patched.is_undone = True
        # Recorders may close in any order.
        while getattr(getattr(owner, name), "is_undone", False):
            setattr(owner, name, getattr(owner, name).__wrapped__)

    setattr(owner, name, patched)
    return undo


def _reading_gradients(scene: "Scene", original: Callable[..., Any]) -> Callable[..., Any]:
    """With no optimizer to receive them, the gradients are those that a tape returns."""
    send = scene.guard("gradients", _send_gradients)

    def gradient(tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        found = original(tape, target, sources, *args, **kwargs)
        send(scene, sources, found)
        return found

    return gradient


def _send_gradients(scene: "Scene", sources: Any, gradients: Any) -> None:
    # Under a strategy, a tape knows only its own replica's share.
    if scene.optimizers or tf.distribute.has_strategy() or not scene.session.may_want("grad"):
        return
    pairs = zip(
        map(scene.slot_of, tf.nest.flatten(sources)), tf.nest.flatten(gradients), strict=True
    )
    found = [(scene.port("grad", slot), grad) for slot, grad in pairs if slot and grad is not None]
    if found:
        scene.send(found)
        scene.host.has_updated = True
        reason = "no optimizer was given to watch"
        scene.session.journal.unobserved(scene.session.step, "the updates", reason)
