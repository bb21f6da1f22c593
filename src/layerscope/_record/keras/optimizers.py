"""Probes for Keras optimizers, which send gradients, updates and optimizer state.

With ``on_non_finite="raise"``, they also roll back an update that would put a NaN in the weights.
"""

import math
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import keras
from keras import ops

from layerscope._frameworks.keras import internals
from layerscope._frameworks.keras.structure import VariableEntry
from layerscope._frameworks.patches import Function
from layerscope._record.keras import optimizer_signals
from layerscope._record.keras.context import KerasContext
from layerscope._record.series import TensorSeries


def nested_optimizers(optimizer: Any) -> Iterator[Any]:
    """Yield an optimizer and then those inside it, such as that of a LossScaleOptimizer."""
    yield optimizer
    inner = getattr(optimizer, "inner_optimizer", None)
    for member in getattr(optimizer, "optimizers", ()) if inner is None else [inner]:
        yield from nested_optimizers(member)


class OptimizerProbe:
    """The wrappers on one Keras optimizer.

    Gradients are sent from deep inside ``apply``, once Keras has unscaled, accumulated and clipped
    them (see ``keras/src/optimizers/base_optimizer.py``). Updates are measured around the whole
    call.
    """

    def __init__(self, context: KerasContext, optimizer: Any) -> None:
        self._context, self._optimizer = context, optimizer
        # The arguments of the update in progress. They are not per thread, since a strategy may
        # continue the update in other threads.
        self._raw_gradients: list[tuple[Any, Any]] = []
        # What the update was given in the end, until Adam's signal is sent.
        self._final_gradients: list[tuple[Any, Any]] = []
        self._send_norm = context.guard("the gradient's norm", optimizer_signals.send_norm)
        self._send_adam = context.guard("Adam's RMS", optimizer_signals.send_adam)
        self._prepare = context.guard("the optimizer's settings", self._begin_update)
        self._send_gradients = context.guard("gradients", self._send)
        self._signal = context.guard("a step", context.channel.signal)
        self._count = context.guard("a step", context.backend.ends_step)
        self._attach()

    def state_ports(self) -> Iterator[tuple[TensorSeries, Any]]:
        """Yield the series and the variable of each piece of state kept for a recorded weight."""
        context = self._context
        for member in nested_optimizers(self._optimizer):
            weights, own = internals.trained_by(member), {id(v) for v in member.variables}
            for kept in list(vars(member).values()):
                if not isinstance(kept, list) or len(kept) != len(weights):
                    continue
                for weight, variable in zip(weights, kept, strict=True):
                    entry = context.entry_of(weight)
                    if entry and id(variable) in own and (name := _state_name(entry, variable)):
                        target = context.handler.tensor_series("optimizer_state", name, entry.layer)
                        yield target, variable

    def _attach(self) -> None:
        optimizer, wrap = self._optimizer, self._context.wrap_weakly
        wrap(optimizer, "apply", self._around_apply)
        wrap(optimizer, "stateless_apply", self._around_stateless_apply)
        wrap(optimizer, "scale_loss", self._around_scale_loss)
        for method in internals.SKIP_STEP:
            if hasattr(optimizer, method):
                wrap(optimizer, method, self._around_skip)

    def _attach_worker(self, worker: Any) -> None:
        """Wrap the stages of the update, in an optimizer that has no other inside it."""
        context = self._context
        has_signals = optimizer_signals.has_signals(context, worker)
        if internals.APPLY_STEP == internals.ALL_REDUCE:
            context.wrap_weakly(worker, internals.ALL_REDUCE, self._around_all_reduce)
        if has_signals or internals.APPLY_STEP == internals.UPDATE_STEP:
            signalling = weakref.ref(worker) if has_signals else None
            around = self._around_update_step
            context.wrap_weakly(worker, internals.UPDATE_STEP, around, signalling)
        if has_signals:
            context.wrap_weakly(worker, internals.CLIP, self._around_clip, weakref.ref(worker))

    def _due_and_rate(self, worker: Any) -> tuple[Any, Any]:
        """Return whether the coming call changes the weights, and its learning rate."""
        steps = worker.gradient_accumulation_steps
        due = (internals.micro_batches(worker) + 1) % steps == 0 if steps else True
        return due, getattr(worker, "learning_rate", math.nan)

    def _is_on(self) -> bool:
        """Return whether to record this call. Calls made from inside an update are skipped."""
        context = self._context
        return (
            context.is_on()
            and not context.thread_state.in_update
            and not internals.in_symbolic_scope()
        )

    def _loss_scale(self) -> Any:
        """Return the factor by which the optimizer scales the loss, or None."""
        optimizer = self._optimizer
        if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            return optimizer.loss_scale_factor
        return ops.copy(optimizer.dynamic_scale) if optimizer.built else optimizer.initial_scale

    def _around_scale_loss(self, scale_loss: Function, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_on() and (scale := self._loss_scale()) is not None:
            self._signal(self._context.handler.scale_loss, _scalar(scale))
        return scale_loss(*args, **kwargs)

    def _around_apply(self, apply: Function, grads: Any, trainable_variables: Any = None) -> Any:
        """Wrap ``apply``, which changes the variables in place."""
        if not self._is_on() or not len(grads):
            return apply(grads, trainable_variables)
        optimizer, value_of = self._optimizer, self._context.backend.value_of
        if trainable_variables is not None:
            trainable_variables = list(trainable_variables)
            if not optimizer.built:  # Build it as `apply` would, to see its first state.
                with keras.name_scope(optimizer.name, caller=optimizer):
                    optimizer.build(trainable_variables)
                optimizer.built = True
        variables = trainable_variables or internals.trained_by(optimizer)

        def values() -> list[Any]:
            found = [value_of(v) if isinstance(v, internals.Variable) else v for v in variables]
            return [v.value if f is None else f for v, f in zip(variables, found, strict=True)]

        def change() -> list[Any]:
            apply(grads, trainable_variables)
            return values()

        rollback = self._rollback_for(variables, variables, optimizer.variables)
        self._update(grads, variables, values(), change, nullcontext())
        if rollback:
            rollback.restore()
        self._finish()
        return None

    def _around_stateless_apply(
        self, apply: Function, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> Any:
        """Wrap ``stateless_apply``, which returns new values for the variables."""
        optimizer = self._optimizer
        if not self._is_on() or not optimizer.built:
            return apply(optimizer_variables, grads, trainable_variables)
        variables, result = internals.trained_by(optimizer), list[Any]()

        def change() -> Any:
            result.extend(apply(optimizer_variables, grads, trainable_variables))
            return result[0]

        state = keras.StatelessScope(zip(optimizer.variables, optimizer_variables, strict=False))
        rollback = self._rollback_for(variables, trainable_variables, optimizer_variables)
        self._update(grads, variables, trainable_variables, change, state)
        outcome = rollback.choose(*result) if rollback else tuple(result)
        self._finish()
        return outcome

    def _rollback_for(
        self, variables: Sequence[Any], weights: Any, state: Any
    ) -> "UpdateRollback | None":
        wanted = self._context.session.options.on_non_finite == "raise"
        return UpdateRollback(self._context, variables, weights, state) if wanted else None

    def _update(
        self, grads: Any, variables: Sequence[Any], before: Any, change: Function, state: Any
    ) -> None:
        """Call ``change()`` once to make the update, and send the difference from ``before``.

        ``state`` is a context in which the optimizer's variables have their current values.
        """
        context = self._context
        if len(grads) != len(variables):
            change()  # Let Keras raise its own error.
            return
        self._raw_gradients = list(zip(grads, variables, strict=True))
        context.thread_state.in_update = True
        try:
            with state:
                targets = self._prepare(variables)
            if not targets:
                change()
                return

            def chosen(values: Sequence[Any]) -> list[Any]:
                return [values[index] for index in targets]

            given = [*targets.values()], chosen(before), chosen(list(grads))
            context.channel.send_updates(*given, lambda: chosen(change()))
        finally:
            context.thread_state.in_update = False
            self._raw_gradients, self._final_gradients = [], []

    def _begin_update(self, variables: Sequence[Any]) -> dict[int, TensorSeries]:
        """Signal the start of an update, with its learning rate, and send the optimizer's state.

        Returns the series of the updates that are wanted, by the index of their variable.
        """
        context, session = self._context, self._context.session
        workers = [
            member
            for member in nested_optimizers(self._optimizer)
            if len(list(nested_optimizers(member))) == 1
        ]
        for worker in workers:  # The inner optimizers may not all exist before this.
            self._attach_worker(worker)
        context.training_thread = threading.current_thread()
        listed = [id(optimizer) for optimizer in context.optimizers]
        number = listed.index(id(self._optimizer)) if id(self._optimizer) in listed else 0
        (due, rate), scale = self._due_and_rate(workers[0]), self._loss_scale()
        context.channel.signal(
            partial(context.handler.begin_update, number, len(listed)),
            *map(_scalar, (due, rate, 0.0 if scale is None else scale)),
        )
        entries = {i: entry for i, v in enumerate(variables) if (entry := context.entry_of(v))}
        context.assign_optimizer(number, entries.values())
        if session.may_want("optimizer_state"):
            value_of = context.backend.value_of
            context.send([(target, value_of(variable)) for target, variable in self.state_ports()])
        if not session.may_want("update"):
            return {}
        return {index: context.tensor_series("update", entry) for index, entry in entries.items()}

    def _is_last(self) -> bool:
        """Return whether this optimizer's update ends a step of a hand-written loop."""
        return not self._context.given or self._context.given[-1] is self._optimizer

    def _finish(self) -> None:
        """Note that the update is done, and in a hand-written loop signal the end of the step."""
        context = self._context
        if context.thread_state.current is not None:
            context.thread_state.current.has_update = True
        elif self._is_last():
            self._signal(context.handler.end_update)
            self._count(False)

    def _around_clip(self, worker: Any, clip: Function, grads: Any) -> Any:
        if self._raw_gradients and self._context.is_on():
            self._send_norm(self._context, worker(), grads)
        return clip(grads)

    def _around_update_step(
        self, worker: Any, step: Function, grads: Any, variables: Any, *rest: Any
    ) -> Any:
        """Wrap the weights' update. ``worker`` refers to its optimizer, if that has signals."""
        if self._raw_gradients and internals.APPLY_STEP == internals.UPDATE_STEP:
            self._send_gradients(list(zip(grads, variables, strict=False)))
        result = step(grads, variables, *rest)
        self._after_update_step(worker)
        return result

    def _after_update_step(self, worker: Any) -> None:
        if self._context.is_on():
            pairs, self._final_gradients = self._final_gradients, []
            if worker and pairs:
                self._send_adam(self._context, worker(), pairs)

    def _around_all_reduce(self, all_reduce: Function, pairs: Any) -> Any:
        reduced = all_reduce(pairs)
        if self._raw_gradients:
            self._send_gradients(reduced)
        return reduced

    def _around_skip(self, skip: Function, *args: Any) -> Any:
        """Wrap a LossScaleOptimizer's skip, to mark the step and send the gradients that it
        rejects.
        """
        if self._raw_gradients:
            self._note_skip(are_scaled=True)
        return skip(*args)

    def _note_skip(self, are_scaled: bool) -> None:
        self._signal(partial(self._context.handler.skip_update, are_scaled))
        self._send_gradients(self._raw_gradients)

    def _send(self, pairs: list[tuple[Any, Any]]) -> None:
        """Send (gradient, variable) pairs. This is not reached while they are only accumulated."""
        context = self._context
        if context.is_on():  # Of several replicas, only the first is recorded.
            self._final_gradients = pairs
        if context.thread_state.current is not None or self._is_last():
            context.backend.completes_step()
        if context.session.may_want("grad"):
            found = [(context.entry_of(v), grad) for grad, v in pairs if grad is not None]
            context.send(
                [(context.tensor_series("grad", entry), grad) for entry, grad in found if entry]
            )


class UpdateRollback:
    """Undoes an optimizer update that makes a weight non-finite, or puts a NaN in the state.

    A compiled step cannot be stopped midway. So this copies the weights and the optimizer's state
    just before the update, and afterwards selects the old or the new values inside the graph. The
    handler is told which weight was at fault, and raises the error.
    """

    def __init__(
        self,
        context: KerasContext,
        variables: Sequence[Any],
        weights: Sequence[Any],
        state: Sequence[Any],
    ) -> None:
        self._context, self._weights, self._state = context, weights, state
        self._earlier = [
            ops.copy(ops.stop_gradient(ops.convert_to_tensor(v))) for v in (*weights, *state)
        ]
        entries = map(context.entry_of, variables)
        self._names = [repr(entry.names[0]) if entry else "a weight" for entry in entries]

    def choose(self, weights: Sequence[Any], state: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Return the new weights and state of a stateless update, or the old ones if it was bad."""
        kept, report = self._select(weights, state)
        report()
        return kept[: len(weights)], kept[len(weights) :]

    def restore(self) -> None:
        """Assign the old values to variables that were updated in place, if the update was bad."""
        variables = [*self._weights, *self._state]
        kept, report = self._select(self._weights, self._state)
        for variable, value in zip(variables, kept, strict=True):
            variable.assign(value)
        report()

    def _select(self, weights: Sequence[Any], state: Sequence[Any]) -> tuple[list[Any], Any]:
        """Return the values to keep, and a function that sends the verdict to the handler."""
        context, count = self._context, len(weights)
        values = [ops.convert_to_tensor(value) for value in (*weights, *state)]
        # Only a NaN counts in the state: an infinite moment merely stalls its weight.
        in_state = ops.any(ops.stack([ops.any(value != value) for value in values[count:]]))
        bad = [ops.logical_not(ops.all(ops.isfinite(value))) for value in values[:count]]
        flags = ops.cast(ops.stack([*bad, in_state]), "int32")
        is_bad = ops.max(flags) > 0
        pairs = zip(self._earlier, values, strict=True)
        kept = [ops.where(is_bad, old, new) for old, new in pairs]
        names = [*self._names, "the optimizer's state"]
        by_hand = context.thread_state.current is None
        first = ops.cast(ops.where(is_bad, ops.argmax(flags), -1), "float32")
        check = partial(context.handler.check_weights, names, by_hand)
        return kept, partial(context.channel.signal, check, first)


def _state_name(entry: VariableEntry, variable: Any) -> str | None:
    """Return a name such as ``dense/kernel[momentum]``, or None if the state is not this
    weight's.
    """
    path = getattr(entry.variable, "path", None) or entry.variable.name.replace(":", "_")
    start, found, part = variable.name.partition(path.replace("/", "_") + "_")
    return f"{entry.names[0]}[{part}]" if found and not start else None


def _scalar(value: Any) -> Any:
    return ops.cast(ops.convert_to_tensor(value), "float32")
