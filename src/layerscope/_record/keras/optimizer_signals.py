"""Sends Adam's RMS and the gradient's norm before clipping from inside a Keras optimizer."""

from collections.abc import Iterable, Sequence
from functools import partial
from math import prod
from typing import Any

from keras import ops

from layerscope._frameworks.keras import internals, keras_2
from layerscope._record.adapters import check_features
from layerscope._record.keras.context import KerasContext
from layerscope._record.traced_signals.gradients import adam_ratios, sums_of_squares

_ADAMS = "optimizers.Adam", "optimizers.Nadam", "optimizers.Lamb"


def has_signals(context: KerasContext, worker: Any) -> bool:
    """Tell whether signals are wanted, and an optimizer that does its own updates can give any."""
    session = context.session
    is_wanted = session.wants_signals and (internals.is_keras(worker, *_ADAMS) or _clips(worker))
    return is_wanted and check_features(session, internals.OPTIMIZER_SIGNALS)


def send_norm(context: KerasContext, worker: Any, gradients: Iterable[Any]) -> None:
    """Send the norm of the gradients that an optimizer is about to clip, if it does clip."""
    backend, session = context.backend, context.session
    given = [each for each in gradients if each is not None]
    if not (given and _clips(worker)):
        return

    def compute(gradients: Sequence[Any]) -> Any:
        return sums_of_squares(ops, list(map(backend.stored_values, gradients)))

    # Keras 2 sums the replicas' gradients before it clips them.
    if backend.has_replicas() and not keras_2.is_optimizer(worker):
        reason = "under tf.distribute, each replica clips its own share of the gradient"
        session.journal.unobserved(session.step, "the gradient's norm before clipping", reason)
    else:
        take = partial(context.handler.take_clipping, id(worker))
        context.channel.summarise(take, compute, given, is_light=True)


def send_adam(context: KerasContext, worker: Any, pairs: Sequence[tuple[Any, Any]]) -> None:
    """Send the ratios of an Adam that has just been applied to these (gradient, variable) pairs."""
    if not internals.is_keras(worker, *_ADAMS):
        return
    weights, gradients, moments = [], [], []
    for gradient, variable in pairs:
        entry = context.entry_of(variable)
        if entry and gradient is not None and (size := prod(entry.variable.shape)):
            weights.append((entry.layer, size))
            gradients.append(gradient)
            moments.append(ops.convert_to_tensor(internals.second_moment(worker, variable)))

    def compute(gradients: Sequence[Any], moments: Sequence[Any], updates: Any) -> Any:
        dense = list(map(context.backend.dense, gradients))
        return adam_ratios(ops, dense, moments, worker.beta_2, updates, worker.epsilon)

    if weights:
        take = partial(context.handler.take_adam, weights)
        updates = internals.updates_with_this(worker)
        context.channel.summarise(take, compute, gradients, moments, updates)


def _clips(worker: Any) -> bool:
    return any(
        (limit or 0) > 0 for limit in (worker.clipnorm, worker.global_clipnorm, worker.clipvalue)
    )
