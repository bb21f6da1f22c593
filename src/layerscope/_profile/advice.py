"""``Advice``, and the rules that give it for each setting of a training.

``advice_for`` takes a ``TrainingSetup`` and runs one rule for each topic. A rule uses a measurement
if there is one, and a rule of thumb otherwise.
"""

import math
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

from layerscope._profile.batch_size import BatchSearch
from layerscope._profile.formatting import scaled
from layerscope._profile.learning_rate import RateSearch
from layerscope._profile.model_summary import ModelSummary
from layerscope._render.display import Displayable
from layerscope._render.document import Document, Facts

Basis = Literal["measured", "rule of thumb"]


@dataclass(frozen=True, kw_only=True)
class Advice(Displayable):
    """One piece of advice on a training setting. ``layerscope.advise`` returns a list of them.

    Attributes:
        topic: The setting, such as "batch_size" or "learning_rate".
        basis: "measured" or "rule of thumb".
        message: What to do.
        reason: Why.
        value: The value to use, or None if there is none to suggest.
        current: The value in use, or None if it is not known.
        severity: "warning" if the current setting should change, and otherwise "info".
        evidence: The measurements that the advice rests on.

    Examples:
        >>> import torch
        >>> piece = layerscope.advise(torch.nn.Linear(8, 2), batch_size=32)[0]
        >>> piece.topic, piece.value, piece.basis
        ('batch_size', 32, 'rule of thumb')
    """

    topic: str
    basis: Basis
    message: str
    reason: str
    value: Any = None
    current: Any = None
    severity: Literal["warning", "info"] = "info"
    evidence: dict[str, Any] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """Return the advice as JSON types.

        Returns:
            A dict of all attributes.
        """
        return asdict(self)

    def __str__(self) -> str:
        return super().__repr__()

    def __repr__(self) -> str:
        return f"<Advice {self._title()}: {self.value!r}>"

    def _document(self) -> Document:
        facts = Facts([("What", self.message), ("Why", self.reason)])
        return Document(self._title(), [facts], self.severity)

    def _title(self) -> str:
        return f"{self.severity}: {self.topic} ({self.basis})"


class AdviceList(Displayable, list[Advice]):
    """A list of advice that prints as a report."""

    def _document(self) -> Document:
        return Document("", [piece._document() for piece in self])


# The lowest, the usual and the highest learning rate: for Adam and its relatives, then for others.
_ADAPTIVE_RATES = (1e-5, 1e-3, 1e-2)
_RATES = {
    "SGD": (1e-3, 0.1, 1.0),
    "ASGD": (1e-3, 0.1, 1.0),
    "Adadelta": (0.05, 1.0, 2.0),
    "Adafactor": (1e-4, 1e-2, 0.1),
    "Adagrad": (1e-3, 1e-2, 0.5),
    "Lion": (1e-6, 1e-4, 1e-3),
    "Muon": (1e-4, 1e-3, 0.05),
}
# The architectures whose gradients differ widely in scale between layers.
_UNEVEN_GRADIENTS = ("transformer", "recurrent")
_FEWEST_STEPS, _USUAL_STEPS, _MOST_EPOCHS = 200, 5000, 300
_SMALLEST_FOR_BATCH_NORM = 8
# The share of the suggested rate's improvement that the current rate must reach.
_GOOD_ENOUGH = 0.9


class GivenSettings(NamedTuple):
    """The settings that the user passed to ``advise`` or ``checkup``. None means not given."""

    batch_size: int | None
    learning_rate: float | None
    epochs: int | None
    samples: int | None


@dataclass(frozen=True)
class TrainingSetup:
    """Everything that the rules know of a training. None means not known.

    ``rates`` and ``sizes`` are the results of the two searches, or else a sentence that says why a
    search was not run. ``scheduled`` is whether the optimizer already has a scheduler.
    """

    summary: ModelSummary
    optimizer: str | None
    batch_size: int | None
    learning_rate: float | None
    epochs: int | None
    samples: int | None
    scheduled: bool
    memory_limit: int | None
    rates: RateSearch | str
    sizes: BatchSearch | str


def advice_for(setup: TrainingSetup) -> list[Advice]:
    """Return one piece of advice for each setting, and a last one with all of them together."""
    size = _batch_size(setup)
    rate, epochs = _learning_rate(setup), _epochs(setup, size.value)
    optimizer = _optimizer(setup)
    steps = setup.samples and epochs.value * math.ceil(setup.samples / size.value)
    pieces = [size, rate, epochs, optimizer, _scheduler(setup, steps)]
    return AdviceList([*pieces, _starting_set(setup, pieces)])


def _batch_size(setup: TrainingSetup) -> Advice:
    """Advise on the batch size: it must fit in memory, and suit any batch normalisation."""
    found = setup.sizes
    if isinstance(found, str):
        piece, largest = _usual_batch_size(setup, found), None
    else:
        piece, largest = _measured_batch_size(setup, found), found.largest
    normalised = any("BatchNorm" in name for name in setup.summary.layer_types)
    if normalised and piece.value < _SMALLEST_FOR_BATCH_NORM and piece.severity == "info":
        value = min(4 * _SMALLEST_FOR_BATCH_NORM, largest or math.inf)
        return replace(
            piece,
            basis="rule of thumb",
            severity="warning",
            value=value,
            message=f"Use batches of {value}, or GroupNorm in place of batch normalisation.",
            reason=f"Batch normalisation's statistics are noisy for a batch of {piece.value}.",
        )
    return piece


def _measured_batch_size(setup: TrainingSetup, found: BatchSearch) -> Advice:
    """Say whether the current batch fits, from the search's measurements."""
    current = setup.batch_size or found.current or 1
    advice = partial(
        Advice,
        topic="batch_size",
        basis="measured",
        current=current,
        reason=found.reason,
        evidence=found.to_dict(),
    )
    if found.largest is not None and current > found.largest:
        value = _power_of_two(found.largest)
        fix = f"Use {value:,}, and accumulate the gradients of several batches."
        if not found.largest:
            fix = "Try one sample, mixed precision, activation checkpointing or a smaller model."
        message = f"A batch of {current:,} does not fit in memory. {fix}"
        return advice(severity="warning", value=value, message=message)
    message = f"A batch of {current:,} fits in memory"
    message += f"; the largest is about {found.largest:,}." if found.largest else "."
    if found.suggestion and current < found.suggestion <= (setup.samples or math.inf) / 10:
        message += (
            f" Batches of {found.suggestion:,} train more samples a second, but in fewer steps, "
            "so find the learning rate again if you change."
        )
    return advice(value=current, message=message)


def _usual_batch_size(setup: TrainingSetup, unmeasured: str) -> Advice:
    """Advise on the batch size from the model's summary alone.

    ``unmeasured`` is the sentence that says why it was not measured.
    """
    summary, current, samples = setup.summary, setup.batch_size, setup.samples
    advice = partial(Advice, topic="batch_size", basis="rule of thumb", current=current)
    usual = 64 if summary.parameters < 1e7 else 32 if summary.parameters < 1e8 else 8
    if samples:
        usual = min(usual, _power_of_two(samples // 10))
    size, each = current or usual, 0 if summary.input_guessed else sample_bytes(summary)
    fixed = sum(summary.memory[part] or 0 for part in ("weights", "gradients", "optimizer_state"))
    if setup.memory_limit and (need := fixed + each * size) > setup.memory_limit:
        value = _power_of_two(int((setup.memory_limit - fixed) / each)) if each else 1
        return advice(
            severity="warning",
            value=value,
            message=f"A batch of {size:,} is unlikely to fit in memory. Try {value:,}.",
            reason=f"The summary's figures come to {scaled(need, 'B')}, against a limit of "
            f"{scaled(setup.memory_limit, 'B')}. {unmeasured}".strip(),
        )
    reason = f"Batches of about {usual} are usual for {summary.parameters:,} parameters"
    reason = f"{reason}{f' and {samples:,} samples' if samples else ''}. {unmeasured}".strip()
    if current and samples and current > samples:
        message = f"A batch of {current:,} is more than the {samples:,} samples. Try {usual}."
        return advice(severity="warning", value=usual, message=message, reason=reason)
    message = f"Nothing speaks against {size:,}." if current else f"Start with {size:,}."
    return advice(value=size, message=message, reason=reason)


def sample_bytes(summary: ModelSummary) -> float:
    """Return the memory for one sample's inputs and activations, or 0 if it is not known."""
    if not summary.input_shape:
        return 0
    # An output takes memory even if the backward pass does not keep it.
    outputs = summary.layers["output_bytes"].dropna() if "output_bytes" in summary.layers else ()
    total = (summary.memory["inputs"] or 0) + max([summary.memory["activations"] or 0, *outputs])
    return total / max(summary.input_shape[0], 1)


def _power_of_two(most: int) -> int:
    """Return the largest power of two up to ``most``, and at least 1."""
    return 1 << max(most, 1).bit_length() - 1


def _learning_rate(setup: TrainingSetup) -> Advice:
    """Compare the current rate with the search's best, or else with the usual range."""
    found, current, name = setup.rates, setup.learning_rate, setup.optimizer or "AdamW"
    advice = partial(Advice, topic="learning_rate", current=current)
    if isinstance(found, str):
        low, usual, high = _usual_rates(name, setup.summary)
        reason = f"{name} is mostly run between {low:g} and {high:g} on such a model. {found}"
        advice = partial(advice, basis="rule of thumb", reason=reason.strip())
        if current is None:
            return advice(value=usual, message=f"Start {name} at {usual:g}.")
        if low <= current <= high:
            return advice(value=current, message=f"{current:g} is in the usual range for {name}.")
        message = f"{current:g} is {'low' if current < low else 'high'} for {name}. Try {usual:g}."
        return advice(severity="warning", value=usual, message=message)

    best = found.suggestion
    advice = partial(advice, basis="measured", reason=found.reason, evidence=found.to_dict())
    if best is None:
        return advice(severity="warning", message=f"No learning rate lowered the loss with {name}.")
    if current is None:
        return advice(value=best, message=f"Start {name} at {best:g}.")
    gains = {trial.rate: trial.improvement for trial in found._trials}
    gain, best_gain = gains[current], gains[best] or math.nan
    if gain is not None and gain >= _GOOD_ENOUGH * best_gain:
        return advice(value=current, message=f"{current:g} is a good rate for {name}. Keep it.")
    if gain is None:
        outcome = "the training blew up"
    elif gain < best_gain / 100:
        outcome = "the loss hardly fell" if gain > 0 else "the loss did not fall"
    else:
        outcome = f"the loss fell only {gain / best_gain:.0%} as far"
    message = f"Use {best:g} for {name}. At the current {current:g}, {outcome}."
    return advice(severity="warning", value=best, message=message)


def _usual_rates(optimizer: str, summary: ModelSummary) -> tuple[float, float, float]:
    """Return the lowest, the usual and the highest rate for this optimizer and model."""
    if optimizer in _RATES:
        return _RATES[optimizer]
    if summary.parameters >= 1e9:
        return 1e-6, 1e-4, 1e-3
    if summary.architecture == "transformer" and summary.parameters >= 1e7:
        return 1e-6, 3e-4, 3e-3
    return _ADAPTIVE_RATES


def _epochs(setup: TrainingSetup, batch_size: int) -> Advice:
    """Advise on the number of epochs, by how many steps they come to."""
    current, samples = setup.epochs, setup.samples
    advice = partial(Advice, topic="epochs", basis="rule of thumb", current=current)
    stop = "Stop when the validation loss no longer falls."
    reason = f"A new model mostly needs thousands of steps, and seldom under {_FEWEST_STEPS}."
    if samples:
        each = math.ceil(samples / batch_size)
        usual = min(max(math.ceil(_USUAL_STEPS / each), 3), 100)
        reason += f" An epoch here is {each:,} steps."
    else:
        each, usual = 0, 10
        reason += " The data set's size is not known; pass samples."
    if current is None:
        return advice(value=usual, message=f"Plan for {usual} epochs. {stop}", reason=reason)
    if each and current * each < _FEWEST_STEPS and current < usual:
        message = (
            f"Try {usual} epochs, unless you fine-tune: {current} give {current * each} steps."
        )
        return advice(severity="warning", value=usual, message=message, reason=reason)
    if current > _MOST_EPOCHS and (not each or current * each > _USUAL_STEPS):
        message = f"{current:,} passes over the same data risk overfitting. {stop}"
        return advice(severity="warning", value=usual, message=message, reason=reason)
    return advice(value=current, message=f"{current:,} is reasonable. {stop}", reason=reason)


def _optimizer(setup: TrainingSetup) -> Advice:
    """Advise on the optimizer: an adaptive one where the layers' gradients are uneven."""
    current, kind = setup.optimizer, setup.summary.architecture
    advice = partial(Advice, topic="optimizer", basis="rule of thumb", current=current)
    reason = {
        "convolutional": "AdamW needs little tuning. SGD with momentum 0.9 can match it on "
        "convolutional models, and keeps half as much state.",
        **dict.fromkeys(
            _UNEVEN_GRADIENTS,
            f"The gradients of {kind} models differ widely in scale between layers, which "
            "adaptive optimizers even out and SGD does not.",
        ),
    }.get(kind, "Adaptive optimizers need the least tuning; most others work at a tuned rate.")
    if current is None:
        return advice(value="AdamW", message="Start with AdamW.", reason=reason)
    if current in ("SGD", "ASGD") and kind in _UNEVEN_GRADIENTS:
        message = f"Try AdamW in place of {current}, and find its learning rate anew."
        return advice(severity="warning", value="AdamW", message=message, reason=reason)
    return advice(value=current, message=f"{current} suits this model.", reason=reason)


def _scheduler(setup: TrainingSetup, steps: int | None) -> Advice:
    """Suggest a schedule for the learning rate. ``steps`` is the training's length, if known."""
    advice = partial(Advice, topic="scheduler", basis="rule of thumb")
    decay = "A rate that falls towards the end lets the loss settle lower."
    own = (
        " Your optimizer already has a scheduler; compare it with this." if setup.scheduled else ""
    )
    if not steps:
        return advice(
            value={"name": "ReduceLROnPlateau", "factor": 0.5, "patience": 2},
            message=f"Halve the rate when the validation loss stalls, with ReduceLROnPlateau.{own}",
            reason=f"{decay} This one needs no count of steps, and that is not known here.",
        )
    if setup.summary.architecture == "transformer" or setup.summary.parameters >= 1e8:
        warm = max(min(steps // 20, 2000), 1)
        return advice(
            value={
                "name": "CosineAnnealingLR",
                "T_max": max(steps - warm, 1),
                "warmup_steps": warm,
            },
            message=f"Warm up for {warm:,} steps, then follow a cosine to step {steps:,}.{own}",
            reason=f"Transformers and large models are unstable in their first steps. {decay}",
        )
    return advice(
        value={"name": "CosineAnnealingLR", "T_max": steps, "warmup_steps": 0},
        message=f"Decay along a cosine over {steps:,} steps.{own}",
        reason=decay,
    )


def _starting_set(setup: TrainingSetup, pieces: list[Advice]) -> Advice:
    """Join the other pieces into one set of settings, with weight decay and clipping added."""
    kind = setup.summary.architecture
    values: dict[str, Any] = {piece.topic: piece.value for piece in pieces}
    measured = [piece.topic for piece in pieces if piece.basis == "measured"]
    # A measured rate holds only for the optimizer with which it was measured.
    if values["learning_rate"] is None or values["optimizer"] != (setup.optimizer or "AdamW"):
        values["learning_rate"] = _usual_rates(values["optimizer"], setup.summary)[1]
        measured = [topic for topic in measured if topic != "learning_rate"]
    decays = {"AdamW": 0.1 if kind == "transformer" else 0.01, "SGD": 5e-4}
    values["weight_decay"] = decays.get(values["optimizer"], 0.0)
    values["max_grad_norm"] = 1.0 if kind in _UNEVEN_GRADIENTS else None
    reason = "These are common choices for this kind of model."
    if measured:
        reason = f"Measured: {' and '.join(measured)}. The others are common choices."
    shown = values | {"scheduler": values["scheduler"]["name"]}
    return Advice(
        topic="hyperparameters",
        basis="rule of thumb",
        value=values,
        message=", ".join(f"{name}={value}" for name, value in shown.items() if value is not None),
        reason=reason,
        evidence={"measured": measured},
    )
