"""The contract between a user's model and the runner."""

from abc import ABCMeta, abstractmethod
from typing import Any

from layerscope._errors import UsageError
from layerscope._files.tensorflow_files import import_tensorflow


class Mode(str):
    """A string that also equals TensorFlow's old word for predicting, "infer"."""

    def __eq__(self, other: object) -> bool:
        return str(self) == ("predict" if isinstance(other, str) and other == "infer" else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


TRAIN, EVAL, PREDICT = Mode("train"), Mode("eval"), Mode("predict")


def _keras() -> Any:
    import_tensorflow()
    import keras

    if (backend := keras.backend.backend()) != "tensorflow":
        raise UsageError(
            f"The runner trains with TensorFlow, and Keras's backend is {backend!r}. "
            "Set KERAS_BACKEND=tensorflow."
        )
    return keras


class _KeepsPolicy(ABCMeta):
    """A dtype policy that a model sets lasts only until its ``__init__`` ends."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        config = _keras().config
        policy = config.dtype_policy()
        try:
            return super().__call__(*args, **kwargs)
        finally:
            config.set_dtype_policy(policy)


class Model(metaclass=_KeepsPolicy):
    """A model in four steps. Call ``super().__init__``, then create the layers as attributes.

    With ``mixed_precision``, those layers compute in float16 and the loss is scaled.
    ``mode`` equals "train", "eval" or "predict".
    """

    mixed_precision = False

    def __init__(self, mixed_precision: bool = False) -> None:
        self.mixed_precision = bool(mixed_precision)
        if self.mixed_precision:
            keras = _keras()
            if any(isinstance(value, keras.Layer) for value in vars(self).values()):
                raise UsageError(
                    f"{type(self).__name__} creates layers before it turns mixed precision on. "
                    "Call super().__init__ first."
                )
            keras.config.set_dtype_policy("mixed_float16")

    def __call__(self, features: Any, mode: str) -> Any:
        return self.build_model(features, mode)

    @abstractmethod
    def build_model(self, features: Any, mode: str) -> Any:
        """Return the outputs for a batch: a tensor, or a dict or tuple of them."""

    @abstractmethod
    def build_total_loss(self, model_outputs: Any, features: Any, labels: Any, mode: str) -> Any:
        """Return the mean loss over these examples, with any regularisation added."""

    @abstractmethod
    def build_train_ops(self, total_loss: Any) -> Any:
        """Return a Keras optimizer. This is called once, with the loss of a first batch."""

    @abstractmethod
    def build_eval_metric_ops(self, model_outputs: Any, labels: Any, features: Any = None) -> Any:
        """Return a dict whose values are tensors to average, or Keras metrics or results."""
