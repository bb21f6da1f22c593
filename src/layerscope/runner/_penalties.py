"""Adds the layers' regularisers and ``add_loss`` terms to the loss, each exactly once.

A model may add some of them itself, with weights of its own, or read them only to log them. So a
term is added unless the model's loss was computed from it.
"""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from layerscope._errors import LayerscopeWarning


class _Regulariser(keras.Regularizer):  # type: ignore[misc]
    """A weight's regulariser that remembers its results, since each read of ``losses`` makes one.

    Attributes:
        in_function: Whether it was called in a ``tf.function`` or a branch of the model's own.
            Those hide what becomes of the result, and may not be traced again.
    """

    def __init__(self, inner: Any, current: "_Pass") -> None:
        self._inner, self._current = inner, current
        self.in_function = False

    def __call__(self, weight: Any) -> Any:
        term = tf.convert_to_tensor(self._inner(weight))
        self._current.terms.append((self, term))
        self.in_function |= _graph_of(term) not in (None, self._current.graph)
        return term

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_inner"), name)


class _Pass(threading.local):
    """A forward pass's graph and its regularisers' results. Each replica has a thread."""

    def __init__(self) -> None:
        self.graph: Any = None
        self.terms: list[tuple[_Regulariser, Any]] = []


class Penalties:
    """The regularisers and added losses of all the layers inside a root layer."""

    def __init__(self, root: Any) -> None:
        self._root, self._current = root, _Pass()

    def follow_new_weights(self) -> None:
        """Start to note the results of the regularisers of weights that were created since."""
        for weight in self._root.weights:
            if not isinstance(weight.regularizer, _Regulariser | None):
                weight.regularizer = _Regulariser(weight.regularizer, self._current)

    def begin(self) -> None:
        """Forget the last forward pass."""
        self._current.graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        self._current.terms = []

    def added_to(self, compute_loss: Callable[[], Any]) -> Any:
        """Return the model's loss for the last forward pass, plus the terms that it leaves out."""
        current, terms = self._current, self._root.losses
        usable = [term for term in terms if _graph_of(term) in (None, current.graph)]
        if len(usable) < len(terms):
            message = (
                "A layer calls add_loss inside a tf.function, a loop or a branch on a tensor, so "
                "the total loss leaves that term out. Return it from there, and add it outside."
            )
            warnings.warn(message, LayerscopeWarning, stacklevel=1)
        if not usable:
            return compute_loss()
        if current.graph is None:  # As under tf.config.run_functions_eagerly.
            with tf.GradientTape() as tape:
                tape.watch(usable)
                loss = compute_loss()
            known = [*usable, *(term for _, term in current.terms)]
            slopes = zip(known, tape.gradient(loss, known), strict=True)
            used = {id(term) for term, slope in slopes if slope is not None}
        else:
            loss = compute_loss()
            used = _sources_of(loss)
        counted = {id(by) for by, term in current.terms if by.in_function or id(term) in used}
        used |= {id(term) for by, term in current.terms if id(by) in counted}
        left = [tf.reduce_sum(tf.cast(term, loss.dtype)) for term in usable if id(term) not in used]
        return sum(left, loss)


def _graph_of(tensor: Any) -> Any:
    return tensor.graph if tf.is_symbolic_tensor(tensor) else None


def _sources_of(tensor: Any) -> set[int]:
    """Return the ids of all the tensors of a graph from which this one is computed."""
    found, waiting = {id(tensor)}, [tensor]
    while waiting:
        new = [each for each in waiting.pop().op.inputs if id(each) not in found]
        found.update(map(id, new))
        waiting += new
    return found
