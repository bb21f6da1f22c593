"""What ``train`` returns."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Result:
    """What an experiment made. A field that does not apply to its mode is None or empty."""

    model_dir: str
    # The number of steps that the checkpoint has been trained for, where it says so.
    step: int | None = None
    checkpoint: str | None = None
    run: str | None = None
    # The last training step's.
    loss: float | None = None
    # The last evaluation's, and those of each one by its step.
    metrics: dict[str, float] = field(default_factory=dict)
    evaluations: dict[int, dict[str, float]] = field(default_factory=dict)
    predictions: list[str] = field(default_factory=list)
