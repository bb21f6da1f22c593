"""The base class of models."""

from layerscope.runner import Model

__all__ = ["TFBaseModel"]


class TFBaseModel(Model):
    """A ``layerscope.runner.Model``. Its ``build_train_ops`` returns a Keras optimizer."""
