"""The base class of layerscope's Keras callbacks, which Keras 2 accepts as well as Keras 3."""

from keras.callbacks import Callback


class PortableCallback(Callback):  # type: ignore[misc]
    """A callback of Keras 3, with the methods that ``tf_keras/src/callbacks.py`` asks of one."""

    def _implements_train_batch_hooks(self) -> bool:
        return self._overrides("on_batch", "on_train_batch")

    def _implements_test_batch_hooks(self) -> bool:
        return self._overrides("on_test_batch")

    def _implements_predict_batch_hooks(self) -> bool:
        return self._overrides("on_predict_batch")

    def _overrides(self, *hooks: str) -> bool:
        names = [f"{hook}_{event}" for hook in hooks for event in ("begin", "end")]
        return any(getattr(type(self), name) is not getattr(Callback, name) for name in names)
