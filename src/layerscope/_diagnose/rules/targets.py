"""Faults of the targets: shifted, constant, leaked, unscaled, padded or unrelated to the inputs."""

from collections.abc import Iterator
from math import hypot

from layerscope._diagnose import phrases
from layerscope._diagnose.faults import warning
from layerscope._diagnose.finding import Finding
from layerscope._diagnose.graph import MOVES, RECURRENT
from layerscope._diagnose.history import RunHistory
from layerscope._diagnose.wiring import Figures, average

_SURE = 0.9
_LARGE_TARGET = 50.0
_MOST_SIGNAL = 0.03


def token_shifts(history: RunHistory) -> dict[str, Figures]:
    """Return, for each input that targets repeat, the axis, the offset and the step."""
    shifts: dict[str, Figures] = {}
    for windows in history.wiring.targets():
        for name, related in windows[0]["inputs"].items():
            # Of several heads, one may look further ahead on purpose.
            if not _is_read(history, name):
                continue
            if related.get("share", 0) > _SURE and (name not in shifts or related["offset"] == 1):
                shifts[name] = related | {"step": windows[0]["step"]}
    return shifts


def _is_read(history: RunHistory, name: str) -> bool:
    """Tell whether a model reads an input, rather than taking it as the labels of its own loss."""
    for graph in history.wiring.graphs[:1]:
        if given := [op for op in graph.named("input") if op.record.get("name") == name]:
            readers = graph.named("embedding", "one_hot", "linear", "conv1d", *RECURRENT)
            return any(given[0] in reader.before(6) for reader in readers)
    return "label" not in name


def label_shift(history: RunHistory) -> Iterator[Finding]:
    """Find a language model whose labels are not its next tokens."""
    shifts = token_shifts(history)
    if not shifts or any(shift["offset"] == 1 for shift in shifts.values()):
        return
    name, shift = next(iter(shifts.items()))
    inputs = history.wiring.inputs()
    last = history.wiring.targets()[0][-1]
    if shift["offset"] == 2:
        message = (
            f"The labels are shifted twice: each is the token two places on in the input {name}, "
            "so the model learns to skip the next token."
        )
        advice = "Remove one shift. A model that takes labels usually shifts them itself."
    elif shift["offset"] == -1:
        message = "The labels are shifted the wrong way: each is the previous token of the input."
        advice = "Pair each position with the next token: inputs[:, :-1] with labels[:, 1:]."
    elif len(shifts) > 1 and len(inputs) > 1:
        message = (
            f"The targets are the same as the source, the input {name}, so the model only learns "
            "to copy it."
        )
        advice = "Take the targets from the other side of each pair."
    elif _sees_its_own_token(history, name):
        message = (
            f"The labels are not shifted: each equals the token at the same position of the input "
            f"{name}, so the model only learns to copy its input."
        )
        advice = "Pair each position with the next token: inputs[:, :-1] with labels[:, 1:]."
        if last.get("ignored", 0) > 0.6:
            message = (
                f"The tokens that the loss asks for are not masked in the input {name}, so the "
                "labels leak, and the model only learns to copy them."
            )
            advice = "Replace those tokens in the input, and keep the originals as labels."
    else:
        return
    yield warning("label_shift", shift["step"], message, advice, "", share=shift["share"])


def _sees_its_own_token(history: RunHistory, name: str) -> bool:
    """Tell whether the model neither shifts this input itself, nor has a bottleneck."""
    shape = tuple(history.wiring.inputs()[name][0]["shape"])
    for graph in history.wiring.graphs[:1]:
        given = [op for op in graph.named("input") if op.record["name"] == name]
        if any(
            user.name in ("getitem", "roll", "narrow", "unbind")
            for op in given
            for user in op.users
        ):
            return False
        inner = [op for op in graph.named("linear") if op in graph.from_inputs]
        return all(len(op.shape) > 2 or op.shape[:1] > (max(shape),) for op in inner)
    return True


def bad_targets(history: RunHistory) -> Iterator[Finding]:
    """Find targets that are all the same, mostly padding, all ignored or given in the input."""
    series = history.wiring.targets()
    if len(series) != 1 or len(history.wiring.optimizers) > 1:
        return
    windows = series[0]
    first, step = windows[0], windows[0]["step"]
    examples = sum(window["batches"] * window["shape"][0] for window in windows)
    related = [r for window in windows for r in window["inputs"].values() if "correlation" in r]
    is_same = len({(window.get("min"), window.get("max")) for window in windows}) == 1
    if average(windows, "ignored") == 1:
        message = "Every label is ignored, so the loss is a mean over nothing."
        advice = "Mask only the padding and the prompt, and keep the answer when you truncate."
        yield warning("target_mismatch", step, message, advice, "")
    elif is_same and first.get("std") == 0 and examples >= 200 and _is_classifier(history):
        message = (
            f"Every label is the same class, {first['min']:.0f}, in all {examples:,} examples."
        )
        advice = "Look at how the labels are made, for an argmax or a cast that flattens them."
        yield warning("target_mismatch", step, message, advice, "")
    elif first["kind"] == "classes" and average(windows, "padding") > 0.3 and _is_unmasked(history):
        yield warning(
            "padding_in_loss",
            step,
            f"{average(windows, 'padding'):.0%} of the labels are padding at the end of a "
            "sequence, and the loss does not ignore them, so it mostly rewards predicting the "
            "pad token.",
            history.phrase(phrases.MASK_THE_LABELS),
            "",
        )
    elif related and all(r["correlation"] > 0.9999 for r in related) and first["kind"] != "values":
        yield warning(
            "target_leak",
            step,
            "The target leaks into the input: one feature equals the label, so the model "
            "need only copy it.",
            "Drop the target's column from the features.",
            "",
            correlation=related[0]["correlation"],
        )


def _is_classifier(history: RunHistory) -> bool:
    """Tell whether a layer makes the scores. A contrastive loss has its positive always first."""
    losses = (op for g in history.wiring.graphs[:1] for op in g.named("cross_entropy", "nll_loss"))
    makers = (op.inputs[0].maker(MOVES | {"log_softmax"}) for op in losses)
    return any(maker.name in ("linear", "conv2d") for maker in makers)


def imbalanced_classes(history: RunHistory) -> Iterator[Finding]:
    """Explain a run that learns nothing by one class that nearly all labels have."""
    for windows in history.wiring.targets()[:1]:
        share = average(windows, "top_share")
        if windows[0]["kind"] != "values" and 0.95 < share < 1:
            yield warning(
                "class_imbalance",
                windows[0]["step"],
                f"The classes are imbalanced: {share:.1%} of the labels are the majority class, "
                "and the model has learned only to predict that.",
                "Weight the rare class more in the loss.",
                "",
            )


def _is_unmasked(history: RunHistory) -> bool:
    """Tell whether the loss is reduced as it is, and not weighted by a mask of the user's."""
    losses = [op for g in history.wiring.graphs[:1] for op in g.named("cross_entropy", "nll_loss")]
    return bool(losses) and all(op.size == 1 and len(op.inputs) == 2 for op in losses)


def unscaled_targets(history: RunHistory) -> Iterator[Finding]:
    """Find regression targets so large that the model has not even reached their mean."""
    for windows in history.wiring.targets():
        last = windows[-1]
        size = hypot(last.get("mean", 0), last.get("std", 0))
        if last["kind"] != "values" or size < _LARGE_TARGET or history.wiring.is_bootstrapped:
            continue
        scored = [window for window in windows if "loss" in window]
        if not scored or scored[-1]["loss"] > scored[-1].get("baseline", 0):
            yield warning(
                "target_scale",
                windows[0]["step"],
                f"The regression targets are not normalised: they have mean {last['mean']:.3g} and "
                f"deviation {last['std']:.3g}, while a new model's outputs are about 1.",
                "Standardise the targets, and scale the predictions back afterwards.",
                "",
            )
            return


def unrelated_targets(history: RunHistory) -> Iterator[Finding]:
    """Explain a run that learns nothing by labels that do not belong to their inputs."""
    for windows in history.wiring.targets()[:1]:
        related = [r for window in windows for r in list(window["inputs"].values())[:1]]
        agreements = [r["agreement"] for r in related if "agreement" in r]
        repeats = sum(r.get("repeats", 0) for r in related)
        changed = sum(r.get("repeats", 0) * r.get("relabelled", 0) for r in related)
        is_noise = bool(agreements) and sum(agreements) / len(agreements) < 0.06
        if windows[0]["kind"] == "values" or not is_noise:
            return
        seen = (
            f"the same example comes again with another label {changed / repeats:.0%} of the time"
            if repeats > 50 and changed > 0.3 * repeats
            else "similar examples share a label no more often than by chance"
        )
        yield warning(
            "unrelated_targets",
            windows[0]["step"],
            f"The labels are unrelated to the inputs, as when the two are misaligned: {seen}.",
            "Keep inputs and labels in the same order: list, sort and shuffle them together.",
            "",
            agreement=sum(agreements) / len(agreements),
        )


def missing_end_token(history: RunHistory) -> Iterator[Finding]:
    """Find answers to prompts that do not all end with one token, so that none means "stop"."""
    series = history.wiring.targets()
    if len(series) != 1 or all(shift["offset"] != 1 for shift in token_shifts(history).values()):
        return
    windows = series[0]
    is_answer = average(windows, "ignored_first") > 0.9 and average(windows, "ignored_last") > 0.2
    if is_answer and (share := 1 - average(windows, "same_end")) > 0.25:
        yield warning(
            "no_end_token",
            windows[0]["step"],
            f"{share:.0%} of the answers do not end with an end token (EOS) among their labels, so "
            "the model does not learn to stop.",
            "Append it after any truncation, and do not mask it along with the padding.",
            "",
        )


def noise_schedule(history: RunHistory) -> Iterator[Finding]:
    """Find a diffusion model whose noisiest inputs still hold much of the data."""
    for windows in history.wiring.targets()[:1]:
        is_noise = abs(average(windows, "mean")) < 0.03 and abs(average(windows, "std") - 1) < 0.03
        related = [r for window in windows for r in list(window["inputs"].values())[:1]]
        shares = [r["unexplained"] for r in related if "unexplained" in r]
        inputs = list(history.wiring.inputs().values())
        # Noise that is added on top of the data, with no scaling down, need not drown it.
        if not (is_noise and shares and len(inputs) > 1 and average(inputs[0], "std") < 1.1):
            continue
        least, most = min(low for low, _ in shares), max(high for _, high in shares)
        # The noise must make up little of some inputs, and most of others.
        if _MOST_SIGNAL < least < 0.5 and most > 0.7 and average(windows, "seen_before") == 0:
            yield warning(
                "wrong_noise",
                windows[0]["step"],
                f"The noise schedule never reaches pure noise: even the noisiest inputs keep "
                f"{least:.0%} of their power from the data, while sampling starts from none.",
                "Raise the last betas or the number of timesteps, until the terminal SNR is near "
                "0.",
                "",
            )
