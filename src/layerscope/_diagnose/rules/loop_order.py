"""Calls of the training loop that come in the wrong order, too often or not at all."""

from collections import defaultdict
from collections.abc import Iterator

from layerscope._diagnose.faults import warning
from layerscope._diagnose.finding import Finding
from layerscope._diagnose.history import RunHistory
from layerscope._diagnose.onsets import typical
from layerscope._diagnose.wiring import Cycle, Event

_LEAST_TIMES = 3


def _usual_cycles(history: RunHistory) -> list[Cycle]:
    """Return the cycles with an update that make up much of the run."""
    cycles = history.wiring.cycles
    least = max(_LEAST_TIMES, sum(cycle.times for cycle in cycles) // 5)
    return [cycle for cycle in cycles if cycle.times >= least and cycle.find("step")]


def _onset(history: RunHistory, cycle: Cycle) -> int:
    """Return the step from which a cycle has run. The very first lacks what follows an update."""
    first = min(other.first_step for other in history.wiring.cycles)
    return first if cycle.first_step <= first + 1 else cycle.first_step


def _updates(history: RunHistory, cycle: Cycle) -> Iterator[tuple[list[Event], Event]]:
    """Yield each update of a cycle, after the events before it that bear on its optimizer."""
    is_alone = len(history.wiring.optimizers) == 1
    starts: dict[object, int] = {}
    # A wrapper or a hook has used the gradients up to here, so they may be cleared.
    used = 0
    for place, update in enumerate(cycle.events):
        if update.what == "partial_step":
            used = place
        elif update.what == "step":
            start, starts[update.whom] = max(starts.get(update.whom, 0), used), place
            yield (
                [
                    event
                    for event in cycle.events[start:place]
                    if event.what != "zero_grad"
                    or event.whom == update.whom
                    or (is_alone and event.whom == "")
                ],
                update,
            )


def gradients_discarded(history: RunHistory) -> Iterator[Finding]:
    """Find gradients that are cleared, or not yet computed, when the optimizer steps."""
    for cycle in _usual_cycles(history):
        for events, update in _updates(history, cycle):
            if fault := _nothing_to_apply(history, events, update):
                step = _onset(history, cycle)
                yield warning("no_gradient", step, *fault, source=update.line)
                return


def _nothing_to_apply(
    history: RunHistory, events: list[Event], update: Event
) -> tuple[str, str] | None:
    order = [event for event in events if event.what in ("forward", "backward", "zero_grad")]
    names = [event.what for event in order]
    # A backward pass that passes through no layer may still reach a bare parameter.
    if "zero_grad" in names and events[-1].what == "other_backward":
        return None
    if "backward" not in names:
        grads = history.grid("grad")
        is_called = history.wiring.times("backward") or history.wiring.times("other_backward")
        if "forward" not in names or is_called or (grads.norm > 0).any():
            return None
        return (
            f"The optimizer steps{update.at}, but backward is never called, so it has no "
            "gradients.",
            "Call loss.backward() before optimizer.step().",
        )
    last = len(names) - 1 - names[::-1].index("backward")
    if "zero_grad" not in names[last:]:
        return None
    backward, cleared = order[last], order[names.index("zero_grad", last)]
    if "forward" in names[last:] and "forward" not in names[:last]:
        return (
            f"optimizer.step(){update.at} comes before backward{backward.at}, whose gradients are "
            "then cleared before any step has used them.",
            "Call backward first, and then step.",
        )
    return (
        f"zero_grad{cleared.at} comes between backward and the step, so the gradients are cleared "
        "before the optimizer can use them.",
        "Move zero_grad to before backward.",
    )


def loop_order(history: RunHistory) -> Iterator[Finding]:
    """Find micro-batches whose gradients are lost, and clipping that comes at the wrong time."""
    for cycle in _usual_cycles(history) if len(history.wiring.optimizers) == 1 else ():
        for events, _ in _updates(history, cycle):
            if fault := _lost_micro_batches(events) or _misplaced_clipping(history, events):
                event, message, advice = fault
                step = _onset(history, cycle)
                yield warning("loop_order", step, message, advice, source=event.line)
                return


def _lost_micro_batches(events: list[Event]) -> tuple[Event, str, str] | None:
    order = [event for event in events if event.what in ("backward", "zero_grad")]
    passes = sum(event.what == "backward" for event in order)
    # Several backward passes for one batch are kept apart on purpose, as by gradient surgery.
    names = [event.what for event in events]
    if "backward" not in names or "forward" not in names[names.index("backward") :]:
        return None
    for first, cleared, second in zip(order, order[1:], order[2:], strict=False):
        if first == second and (first.what, cleared.what) == ("backward", "zero_grad"):
            return (
                cleared,
                f"zero_grad{cleared.at} runs before each of {passes} micro-batches, so their "
                "gradients do not accumulate: each step uses only the last, and discards the rest.",
                "Call zero_grad once for each optimizer.step(), just after it.",
            )
    return None


def _misplaced_clipping(history: RunHistory, events: list[Event]) -> tuple[Event, str, str] | None:
    names = [event.what for event in events]
    if "clip_nothing" in names:
        clip = events[names.index("clip_nothing")]
        message = (
            f"The clipping{clip.at} is given no parameters, as by a generator that is used up."
        )
        return clip, message, "Pass it model.parameters() anew in each step."
    if "clip" not in names or "backward" not in names:
        return None
    place = len(names) - 1 - names[::-1].index("clip")
    clip = events[place]
    if "backward" not in names[:place]:
        return (
            clip,
            f"The gradients are clipped{clip.at} before backward has computed them, or after the "
            "step has used them, so the clipping has no effect.",
            "Clip between backward and optimizer.step().",
        )
    scale = history.facts.get("loss_scale")
    if scale is not None and typical(scale.values) > 1 and "unscale" not in names[:place]:
        return (
            clip,
            f"The gradients are clipped{clip.at} while they are still scaled by "
            f"{typical(scale.values):,.0f}, so once unscaled they are nearly zero.",
            "Call scaler.unscale_(optimizer) before clipping.",
        )
    return None


def optimizer_reset(history: RunHistory) -> Iterator[Finding]:
    """Find an optimizer that loses its state, or that is built anew again and again."""
    wiring = history.wiring
    made = [(cycle, event) for cycle in wiring.cycles if (event := cycle.find("new_optimizer"))]
    if wiring.times("new_optimizer") >= _LEAST_TIMES:
        cycle, event = min(made, key=lambda pair: pair[0].first_step)
        yield warning(
            "optimizer_reset",
            cycle.first_step,
            f"A new optimizer is created inside the loop{event.at}, "
            f"{wiring.times('new_optimizer'):,} times so far. Each time the optimizer's state, "
            "such as its momentum or Adam's moments, is reset.",
            "Create the optimizer once, before the loop.",
            source=event.line,
        )
    elif wiring.resets:
        step, seen = wiring.resets[0]
        yield warning(
            "optimizer_reset",
            step,
            f"After {seen['updates']:,} updates, the optimizer's state went back to that of update "
            f"{seen['state_updates']:,}, so its momentum or Adam's moments are lost.",
            "Save optimizer.state_dict() with the weights, and load both when you resume.",
            **seen,
        )
    for settings in wiring.optimizers:
        if twice := settings["listed_twice"]:
            yield warning(
                "optimizer_reset",
                wiring.cycles[0].first_step if wiring.cycles else 0,
                f"The optimizer lists {twice:,} parameters twice, so it updates each duplicate "
                "twice in a step.",
                "List each shared parameter once.",
            )


def weights_reloaded(history: RunHistory) -> Iterator[Finding]:
    """Explain a lack of progress by weights that are loaded again and again."""
    held = [
        history.model.layer_of(name)
        for name, changes in history.catalog.parameter_states.items()
        if changes[-1][1].get("optimizer") is not None
    ]
    for cycle in history.wiring.cycles:
        event = cycle.find("load")
        is_trained = event and any(history.model.holds(str(event.whom), one) for one in held)
        if event and is_trained and cycle.times >= _LEAST_TIMES:
            yield warning(
                "weights_reset",
                cycle.first_step,
                f"load_state_dict{event.at} overwrites the trained model's weights inside the "
                f"loop, {cycle.times:,} times so far, which undoes what was learned.",
                "Load the weights once, before the loop.",
                source=event.line,
            )
            return


def validation_in_train_mode(history: RunHistory) -> Iterator[Finding]:
    """Find a model with dropout or batch norm that is evaluated without ``model.eval()``."""
    wiring = history.wiring
    layers = [name for name, layer in history.catalog.layers.items() if layer.get("mode_matters")]
    total = sum(cycle.times for cycle in wiring.cycles)
    cycles = [cycle for cycle in wiring.cycles if cycle.find("no_grad") and not cycle.find("again")]
    is_supervised = len(wiring.optimizers) == 1 and not wiring.is_bootstrapped
    # A call in every step makes targets or actions, and is no evaluation.
    if not (cycles and 3 * sum(cycle.times for cycle in cycles) < total and is_supervised):
        return
    if wiring.times("validation") or not (history.logs_validation or wiring.targets()):
        return
    cycle = min(cycles, key=lambda each: each.first_step)
    call = cycle.find("no_grad")
    if call and any(history.model.holds(str(call.whom), layer) for layer in layers):
        yield warning(
            "wrong_mode",
            cycle.first_step,
            f"The model is evaluated in train mode{call.at}, so dropout stays on, and batch norm "
            "uses the validation batch's statistics and learns from them.",
            "Call model.eval() before validation, and model.train() after it.",
            source=call.line,
        )


def polluted_gradient(history: RunHistory) -> Iterator[Finding]:
    """Find an optimizer that also applies the gradient of another optimizer's loss."""
    wiring = history.wiring
    if len(wiring.optimizers) < 2 or not (wiring.graphs and wiring.cycles):
        return
    graph, cycle = wiring.graphs[-1], wiring.cycles[0]
    reached = {
        op.record.get("at"): {
            history.model.state(weight.record.get("name", ""), graph.step).get("optimizer")
            for weight in graph.gradient_path([op.inputs[0]])
            if weight.name == "parameter"
        }
        for op in graph.operations
        if op.name == "backward" and op.inputs
    }
    # Twice, since a gradient that is left over is applied in the next cycle.
    pending: dict[object, list[Event]] = defaultdict(list)
    used: set[Event] = set()
    is_cleared = {event.whom for event in cycle.events if event.what == "zero_grad"}
    for event in cycle.events * 2 if is_cleared >= {*range(len(wiring.optimizers))} else ():
        if event.what == "backward":
            used.discard(event)
            for number in reached.get(event.line, ()):
                pending[number].append(event)
        elif event.what == "zero_grad":
            pending[event.whom].clear()
        elif event.what == "step":
            own = pending[event.whom]
            if (foreign := next((e for e in own if e in used), None)) and not used >= {*own}:
                yield warning(
                    "loop_order",
                    wiring.graphs[0].step,
                    f"The step{event.at} also applies the gradient of another optimizer's loss"
                    f"{foreign.at}, which is not detached from this model and is not cleared.",
                    "Call this optimizer's zero_grad just before its own loss's backward.",
                    source=event.line,
                )
                return
            used.update(own)
