"""``ArchitectureAnalyzer``, which describes a model with ``layerscope.summarize``."""

from typing import TYPE_CHECKING

from layerscope import summarize
from layerscope.compat._bridge import check_is_torch
from layerscope.compat.trainsense._advice import (
    ARCHITECTURES,
    Analysis,
    advice_by_topic,
    bytes_per_sample,
)
from layerscope.compat.trainsense._results import Result

if TYPE_CHECKING:
    from torch import nn

__all__ = ["ArchitectureAnalyzer"]

_COMPLEXITIES = {
    "tiny": "Simple",
    "small": "Simple",
    "medium": "Moderate",
    "large": "Complex",
    "huge": "Very Complex / Large",
}


class ArchitectureAnalyzer:
    """A description of a model's parameters, layers and kind of architecture.

    Nothing is cached, so each call sees the model as it is then.

    Args:
        model: A ``torch.nn.Module``.

    Examples:
        >>> import torch
        >>> from layerscope.compat.trainsense import ArchitectureAnalyzer
        >>> ArchitectureAnalyzer(torch.nn.Linear(4, 2)).count_parameters()
        (10, 10)
    """

    def __init__(self, model: "nn.Module") -> None:
        check_is_torch(model, "ArchitectureAnalyzer")
        self.model = model

    def analyze(self, force_recompute: bool = False) -> Result:
        """Describe the model.

        Args:
            force_recompute: Ignored, since nothing is cached.

        Returns:
            The counts of parameters and layers, ``layer_types_summary``, ``estimated_input_shape``,
                ``primary_architecture_type``, ``complexity_category`` and a ``recommendation``.
        """
        found = summarize(self.model)
        advice = advice_by_topic(found)
        facts = {
            "total_parameters": found.parameters,
            "trainable_parameters": found.trainable_parameters,
            "non_trainable_parameters": found.frozen_parameters,
            "layer_count": found.layer_count,
            "layer_types_summary": dict(found.layer_types),
            "estimated_input_shape": found.input_shape,
            "primary_architecture_type": ARCHITECTURES[found.architecture],
            "complexity_category": _COMPLEXITIES[found.size_class],
            "recommendation": f"{advice['learning_rate'].message} {advice['optimizer'].reason}",
        }
        analysis = Analysis(facts)
        analysis.sample_bytes = {found.input_shape: bytes_per_sample(found)}
        return analysis

    def get_summary(self) -> Result:
        """Describe the model.

        Returns:
            The same as `analyze`.
        """
        return self.analyze()

    def count_parameters(self) -> tuple[int, int]:
        """Count the model's parameters.

        Returns:
            The number of all, and the number of trainable ones.
        """
        found = summarize(self.model)
        return found.parameters, found.trainable_parameters

    def count_layers(self, exclude_containers: bool = True) -> int:
        """Count the model's layers.

        Args:
            exclude_containers: Whether to leave out modules that only hold others.

        Returns:
            The number of layers.
        """
        found = summarize(self.model)
        return found.layer_count if exclude_containers else len(found.layers)

    def detect_layer_types(self) -> dict[str, int]:
        """Count the layers of each class.

        Returns:
            The counts, by class name.
        """
        return dict(summarize(self.model).layer_types)

    def estimate_input_shape(self) -> tuple[int, ...] | None:
        """Guess the shape of the model's input from its layers.

        Returns:
            The shape, beginning with the batch size, or None if it cannot be guessed.
        """
        return summarize(self.model).input_shape
