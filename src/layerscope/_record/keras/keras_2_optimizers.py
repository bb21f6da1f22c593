"""The probe for an optimizer of Keras 2, whose update goes through other methods than Keras 3's."""

import weakref
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import tensorflow as tf

from layerscope._frameworks.keras import internals, keras_2
from layerscope._frameworks.patches import Function
from layerscope._record.keras import optimizer_signals
from layerscope._record.keras.optimizers import OptimizerProbe, nested_optimizers
from layerscope._record.series import TensorSeries


class Keras2OptimizerProbe(OptimizerProbe):
    """The wrappers on one optimizer of ``tf_keras``: a new one, a legacy one, or a loss scaler."""

    def state_ports(self) -> Iterator[tuple[TensorSeries, Any]]:
        context, worker = self._context, list(nested_optimizers(self._optimizer))[-1]
        for entry in context.variables:
            for part, kept in keras_2.state_of(worker, internals.stored_value(entry.variable)):
                name = f"{entry.names[0]}[{part}]"
                yield context.handler.tensor_series("optimizer_state", name, entry.layer), kept

    def _attach(self) -> None:
        optimizer, wrap = self._optimizer, self._context.wrap_weakly
        wrap(optimizer, "apply_gradients", self._around_apply_gradients)
        if internals.is_keras(optimizer, "optimizers.LossScaleOptimizer"):
            wrap(optimizer, "get_scaled_loss", self._around_scale_loss)
        if (state := keras_2.scale_state(optimizer)) is not None:
            wrap(state, "update", self._around_scale_update)
        for part in [*nested_optimizers(optimizer), *filter(None, [state])]:
            self._context.outer_patches.keep_out_of_copies(part)

    def _attach_worker(self, worker: Any) -> None:
        context, (clip, change) = self._context, keras_2.stages_of(worker)
        signalling = weakref.ref(worker) if optimizer_signals.has_signals(context, worker) else None
        if keras_2.is_legacy(worker):
            context.wrap_weakly(worker, clip, self._around_transform, signalling)
        elif signalling:
            context.wrap_weakly(worker, clip, self._around_clip, signalling)
        sends = not keras_2.is_legacy(worker)
        context.wrap_weakly(worker, change, self._around_change, signalling, sends)

    def _loss_scale(self) -> Any:
        scales = internals.is_keras(self._optimizer, "optimizers.LossScaleOptimizer")
        return self._optimizer.loss_scale if scales else None

    def _due_and_rate(self, worker: Any) -> tuple[Any, Any]:
        return True, keras_2.current_rate(worker)

    def _around_apply_gradients(
        self, apply: Function, /, grads_and_vars: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._is_on():
            return apply(grads_and_vars, *args, **kwargs)
        pairs, result = list(grads_and_vars), list[Any]()
        if all(gradient is None for gradient, _ in pairs):
            return apply(pairs, *args, **kwargs)
        grads, variables = map(list, zip(*pairs, strict=True))
        # Now, so that its first state can be seen, and put back after a NaN.
        keras_2.build(self._optimizer, pairs, args[0] if args else kwargs.get("name"))

        def change() -> list[Any]:
            result.append(apply(pairs, *args, **kwargs))
            return variables

        rollback = self._rollback_for(variables, variables, list(self._optimizer.variables()))
        self._update(grads, variables, variables, change, nullcontext())
        if rollback:
            rollback.restore()
        self._finish()
        return result[0]

    def _around_transform(self, worker: Any, transform: Function, pairs: Any) -> Any:
        """Wrap a legacy optimizer's clipping, which returns the final gradients."""
        if not (self._raw_gradients and self._context.is_on()):
            return transform(pairs)
        pairs = _repeatable(pairs)
        if worker:
            self._send_norm(self._context, worker(), [gradient for gradient, _ in pairs])
        final = _repeatable(transform(pairs))
        self._send_gradients(final)
        return final

    def _around_change(
        self, worker: Any, sends: bool, change: Function, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Wrap the weights' update. With ``sends``, it takes the final gradients."""
        if sends and self._raw_gradients and self._context.is_on():
            self._send_gradients(args[0])
        result = change(*args, **kwargs)
        self._after_update_step(worker)
        return result

    def _around_scale_update(self, update: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Wrap a loss scaler's verdict, to mark a skipped step and send what it rejects."""
        result = update(*args, **kwargs)
        if self._raw_gradients and self._context.is_on():
            skip = partial(self._note_skip, are_scaled=False)  # Keras 2 has unscaled them already.
            self._context.guard("a step", tf.cond)(result[1], lambda: None, skip)
        return result


def _repeatable(pairs: Any) -> Any:
    """Return an iterator's items, but a tuple or list as it is: all replicas' types must agree."""
    return list(pairs) if isinstance(pairs, Iterator) else pairs
