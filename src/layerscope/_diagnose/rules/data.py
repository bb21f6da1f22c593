"""Faults of the inputs: repeated, blank or sorted batches, and validation data that differs."""

from collections.abc import Iterator
from math import hypot, prod

from layerscope._diagnose import phrases
from layerscope._diagnose.faults import warning
from layerscope._diagnose.finding import Finding
from layerscope._diagnose.history import RunHistory
from layerscope._diagnose.wiring import Figures, average

_LEAST_BATCHES = 6
_LEAST_EXAMPLES = 4
# With fewer values in an example, equal examples are no surprise.
_LEAST_FEATURES = 8
_RAW_FEATURE = 100.0


def main_input(history: RunHistory) -> tuple[str, list[Figures]] | None:
    """Return the name and the windows of the first input with several values for each example."""
    for name, windows in history.wiring.inputs().items():
        is_enough = sum(window["batches"] for window in windows) >= _LEAST_BATCHES
        if is_enough and prod(windows[0]["shape"][1:]) > 1:
            return name, windows
    return None


def _is_rich(windows: list[Figures]) -> bool:
    shape = windows[0]["shape"]
    return shape[0] >= _LEAST_EXAMPLES and prod(shape[1:]) >= _LEAST_FEATURES


def repeated_data(history: RunHistory) -> Iterator[Finding]:
    """Find batches that are blank, that hold one example many times, or that never change."""
    name, windows = main_input(history) or ("", [])
    if not (windows and _is_rich(windows) and history.wiring.targets()):
        return
    step, size = windows[0]["step"], min(windows[0]["shape"][0], 64)
    cycles = history.wiring.cycles
    restart = cycles[0].find("new_epoch") if cycles else None
    if average(windows, "blank") > 0.9:
        yield warning(
            "blank_input",
            step,
            f"The input {name} is blank: each example holds one constant value, between "
            f"{windows[0].get('min', 0):.3g} and {windows[0].get('max', 0):.3g}, throughout.",
            "Look at a batch just before the model, for a cast to integers or a transform that "
            "erases it.",
            "",
        )
    elif average(windows, "distinct") * size < 1.5:
        yield warning(
            "repeated_data",
            step,
            f"All {windows[0]['shape'][0]} examples of a batch are identical: the input {name} "
            f"repeats the same example, and training has seen only {windows[-1]['examples']:,}.",
            "Have the dataset return a new object for the index that it is given.",
            "",
        )
    elif (
        restart and average(windows, "same_as_previous") > 0.9 and _is_from_loader(history, windows)
    ):
        yield warning(
            "repeated_data",
            step,
            f"Every step trains on the same batch, since a new iterator{restart.at} starts the "
            "data loader again from its first one.",
            "Create the iterator once, or loop over the loader.",
            "",
            source=restart.line,
        )


def duplicated_data(history: RunHistory) -> Iterator[Finding]:
    """Find batches that every worker yields, and validation examples that are trained on."""
    name, windows = main_input(history) or ("", [])
    if not (windows and _is_rich(windows)):
        return
    workers = history.wiring.loop.get("loader", {}).get("workers", 0)
    repeated = average(windows, "same_as_previous")
    if workers > 1 and 0.3 < repeated < 0.95:
        yield warning(
            "repeated_data",
            windows[0]["step"],
            f"{repeated:.0%} of the batches are duplicates of the one before: each of the loader's "
            f"{workers} workers yields the same data.",
            "Give each worker its own shard and seed, by torch.utils.data.get_worker_info().",
            "",
        )
    checks = [w["validation"][name] | w for w in history.wiring.windows if name in w["validation"]]
    is_varied = repeated < 0.1 and windows[-1]["examples"] > 200 and "classes" not in windows[0]
    if (
        checks
        and history.logs_validation
        and is_varied
        and (share := checks[-1].get("in_training", 0)) > 0.2
    ):
        yield warning(
            "validation_leak",
            windows[0]["step"],
            f"At least {share:.0%} of the validation examples are also in the training data, so "
            "the two overlap, and the validation loss is too good.",
            "Split the data first, and oversample or augment only the training part.",
            "",
        )


def _is_from_loader(history: RunHistory, windows: list[Figures]) -> bool:
    """Tell whether the batch is a full one of a loader that is not known to have only that."""
    loader = history.wiring.loop.get("loader", {})
    return not loader.get("one_batch") and loader.get("batch_size") == windows[0]["shape"][0]


def one_batch(history: RunHistory) -> Iterator[Finding]:
    """Explain overfitting by a run that sees only one small batch, or only a few."""
    _, windows = main_input(history) or ("", [])
    if not (windows and _is_rich(windows)) or windows[0]["shape"][0] > 64:
        return
    if average(windows, "same_as_previous") > 0.9:
        yield warning(
            "repeated_data",
            windows[0]["step"],
            f"Every step trains on the same batch of {windows[0]['shape'][0]} examples, which the "
            "model learns by heart.",
            "Draw a new batch in each step, from a random state that is not reset.",
            "",
        )


def blank_extra_input(history: RunHistory) -> Iterator[Finding]:
    """Explain a run that learns nothing by a further input, shaped like the targets, that is 0."""
    shapes = [windows[0]["shape"] for windows in history.wiring.targets()]
    for name, windows in list(history.wiring.inputs().items())[1:]:
        is_zero = all(window.get("min") == window.get("max") == 0 for window in windows)
        if is_zero and _is_rich(windows) and windows[0]["shape"] in shapes:
            yield warning(
                "blank_input",
                windows[0]["step"],
                f"The input {name} is all zero in every step, so it tells the model nothing.",
                "If it is a decoder's, give it the targets shifted by one position.",
                "",
            )


def sorted_data(history: RunHistory) -> Iterator[Finding]:
    """Find batches that each hold one class, because the data is sorted and not shuffled."""
    for windows in history.wiring.targets()[:1]:
        size = min(windows[0]["shape"][0], 64)
        if size < 8 or windows[0]["kind"] == "values" or len(history.wiring.optimizers) > 1:
            return
        for window in windows:
            classes, each = window.get("classes", 0), window.get("classes_in_batch", size)
            if classes >= 2 and each < 1.6 and window["top_share"] < 0.8 and each < 0.7 * classes:
                yield warning(
                    "sorted_data",
                    windows[0]["step"],
                    f"The data is sorted by class and not shuffled: a batch of {size} holds "
                    f"{each:.1f} of the {classes} classes, so the model learns only the latest.",
                    history.phrase(phrases.SHUFFLE),
                    "",
                )
                return


def validation_mismatch(history: RunHistory) -> Iterator[Finding]:
    """Find validation inputs that are scaled or centred otherwise than the training's."""
    name, windows = main_input(history) or ("", [])
    if not windows or len(history.wiring.optimizers) > 1 or history.wiring.is_bootstrapped:
        return
    if not any(series[0]["kind"] != "values" for series in history.wiring.targets()):
        return
    mean, std = average(windows, "mean"), average(windows, "std")
    for window in history.wiring.windows:
        seen = window["validation"].get(name, {})
        is_alike = seen.get("shape", ())[1:] == windows[0]["shape"][1:] and "std" in seen
        is_values = "float" in windows[0]["dtype"] and std > 0
        if not (is_alike and is_values and seen["shape"][0] * seen["batches"] >= 16):
            continue
        ratio = hypot(seen["std"], 1e-30) / std
        if not 0.55 < ratio < 1.8 or abs(seen["mean"] - mean) > 0.6 * max(std, seen["std"]):
            yield warning(
                "validation_mismatch",
                window["step"],
                f"The validation inputs are normalised differently from the training's: they have "
                f"mean {seen['mean']:.3g} and deviation {seen['std']:.3g}, against {mean:.3g} and "
                f"{std:.3g}.",
                "Apply the same scaling and preprocessing to both.",
                "",
            )
            return


def constant_input(history: RunHistory) -> Iterator[Finding]:
    """Find an input that a restarted loader keeps at its first batch, while another moves on."""
    cycles, inputs = history.wiring.cycles, history.wiring.inputs()
    restart = cycles[0].find("new_epoch") if cycles and cycles[0].times >= _LEAST_BATCHES else None
    stuck = [name for name, windows in inputs.items() if average(windows, "same_as_previous") > 0.9]
    for name in stuck if restart and len(stuck) < len(inputs) else ():
        if restart and inputs[name][0]["examples"] > 1 and _is_from_loader(history, inputs[name]):
            yield warning(
                "repeated_data",
                inputs[name][0]["step"],
                f"The input {name} is the same batch in every step, while the others change: a new "
                f"iterator{restart.at} starts its data loader again from the first batch.",
                "Create the iterator once, or put both tensors in one dataset.",
                "",
                source=restart.line,
            )
            return


def raw_features(history: RunHistory) -> Iterator[Finding]:
    """Find input features in the hundreds beside small ones, which reach the weights that way."""
    for graph in history.wiring.graphs[:1]:
        given = {op.record.get("name"): op for op in graph.named("input")}
        for name, finding in _uneven(history, _RAW_FEATURE):
            if name in given and any(user.name == "linear" for user in given[name].users):
                yield finding
                return


def uneven_features(history: RunHistory) -> Iterator[Finding]:
    """Explain trouble by input features whose scales differ by orders of magnitude."""
    yield from [finding for _, finding in _uneven(history, _RAW_FEATURE / 10)][:1]


def _uneven(history: RunHistory, largest: float) -> Iterator[tuple[str, Finding]]:
    for name, windows in history.wiring.inputs().items():
        least, usual, most = windows[0].get("feature_stds", (1, 1, 1))
        is_uneven = most > largest and most > 50 * min(usual, 10 * least)
        if len(windows[0]["shape"]) == 2 and (is_uneven or most > 10 * largest):
            message = (
                f"The features of the input {name} are not normalised: their scales range from "
                f"{least:.3g} to {most:.3g}, so the largest drowns the rest."
            )
            advice = "Standardise each feature to mean 0 and deviation 1."
            yield (
                name,
                warning("input_scale", windows[0]["step"], message, advice, "", largest_std=most),
            )
