"""The base class of the models that the runner trains."""

from abc import ABCMeta, abstractmethod
from typing import Any

from layerscope._errors import UsageError
from layerscope._files.tensorflow_files import import_tensorflow


class Mode(str):
    """The name of a mode: "train", "eval" or "predict".

    "predict" also compares equal to "infer", which is the value of
    ``tf.estimator.ModeKeys.PREDICT``.
    """

    def __eq__(self, other: object) -> bool:
        return str(self) == ("predict" if isinstance(other, str) and other == "infer" else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


TRAIN, EVAL, PREDICT = Mode("train"), Mode("eval"), Mode("predict")


def _keras() -> Any:
    """Import and return Keras, and refuse any backend but TensorFlow."""
    import_tensorflow()
    import keras

    if (backend := keras.backend.backend()) != "tensorflow":
        raise UsageError(
            f"The runner trains with TensorFlow, and Keras's backend is {backend!r}. "
            "Set KERAS_BACKEND=tensorflow."
        )
    return keras


class _RestoresDtypePolicy(ABCMeta):
    """A metaclass that restores Keras's global dtype policy once a model is constructed.

    So one model's mixed precision does not affect layers that are created later.
    """

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        config = _keras().config
        policy = config.dtype_policy()
        try:
            return super().__call__(*args, **kwargs)
        finally:
            config.set_dtype_policy(policy)


class Model(metaclass=_RestoresDtypePolicy):
    """The base class of a model for `train`.

    Call ``super().__init__``, create the layers as attributes, and define the four ``build_``
    methods. The subclass's constructor is given the params if it takes an argument.
    ``train_input_fn(params)``, ``eval_input_fn(params)`` and ``predict_input_fn(params)`` return
    the datasets, and are methods or functions of the same module.

    Args:
        mixed_precision: Whether the layers compute in float16, with a scaled loss.

    Examples:
        >>> import keras
        >>> import tensorflow as tf
        >>> from layerscope import runner
        >>> class Line(runner.Model):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.dense = keras.layers.Dense(1, name="dense")
        ...     def build_model(self, features, mode):
        ...         return self.dense(features)
        ...     def build_total_loss(self, model_outputs, features, labels, mode):
        ...         return tf.reduce_mean((model_outputs - labels) ** 2)
        ...     def build_train_ops(self, total_loss):
        ...         return keras.optimizers.SGD(0.1)
        ...     def build_eval_metric_ops(self, model_outputs, labels, features=None):
        ...         return {"error": tf.abs(model_outputs - labels)}
        >>> Line()(tf.ones((8, 3)), "eval").shape
        TensorShape([8, 1])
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
        """Compute the model's outputs for one batch.

        Args:
            features: The inputs of the batch.
            mode: ``"train"``, ``"eval"`` or ``"predict"``. Keras layers learn ``training`` from it.

        Returns:
            A tensor, or a dict or tuple of tensors.
        """

    @abstractmethod
    def build_total_loss(self, model_outputs: Any, features: Any, labels: Any, mode: str) -> Any:
        """Compute the loss of one batch.

        Args:
            model_outputs: What `build_model` returned.
            features: The inputs of the batch.
            labels: The labels of the batch, or None if the dataset has none.
            mode: ``"train"`` or ``"eval"``.

        Returns:
            The mean loss over these examples. The runner adds each of the layers' ``losses`` that
                it was not computed from.
        """

    @abstractmethod
    def build_train_ops(self, total_loss: Any) -> Any:
        """Create the optimizer. The runner calls this once, and applies the gradients itself.

        Args:
            total_loss: The loss of a first batch.

        Returns:
            A Keras optimizer.
        """

    @abstractmethod
    def build_eval_metric_ops(self, model_outputs: Any, labels: Any, features: Any = None) -> Any:
        """Compute the evaluation metrics of one batch.

        Args:
            model_outputs: What `build_model` returned.
            labels: The labels of the batch.
            features: The inputs of the batch.

        Returns:
            A dict by name. Each value is a tensor to average over all batches, an updated Keras
                metric, or such a metric's result.
        """
