"""Probes for ``fit`` and ``train_on_batch``: the training step, its logs, validation and errors."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from traceback import walk_stack
from typing import Any

import keras
from keras import ops

from layerscope._frameworks.keras import internals, keras_2
from layerscope._frameworks.patches import Function, Patches
from layerscope._record.adapters import check_features
from layerscope._record.keras.context import KerasContext, KerasPass
from layerscope._record.keras.wiring.records import KerasWiring
from layerscope._record.metrics import as_number
from layerscope._record.series import storable
from layerscope._store.tables.recorder_scalars import VALIDATION


class FitProbe:
    """The wrappers on one Keras model that mark the start and end of each batch and send its logs.

    Keras logs running means. To record the loss of each single batch, this also wraps the metrics
    that track losses.
    """

    def __init__(self, context: KerasContext, model: Any, wiring: KerasWiring | None) -> None:
        self._context, self._model, self._wiring = context, model, wiring
        self._trackers: dict[str, Any] = {}
        # Whether each call of the train function is waited for.
        self._waits = False
        self._begin = context.guard("a step", self._begin_batch)
        self._end = context.guard("Keras's logs", self._end_batch)
        self._track = context.guard("the loss", self._send_tracked)
        self._validated = context.guard("the validation's logs", self._log_validation)
        context.after_undo.callback(self._rebuild_train_function)
        context.patches.wrap(model, "make_train_function", self._around_making)
        if check_features(context.session, internals.VALIDATION):
            context.patches.wrap(model, "evaluate", self._around_evaluate)
        context.patches.wrap(model, "compile", self._around_compile)
        if wiring:
            self._open = context.guard("the data", wiring.begin_batch)
            self._close = context.guard("the loss", wiring.end_batch)
            wiring.attach(model)
        if not self.renew("watch"):
            # Otherwise a batch of a new shape would be traced with probes, and only such batches
            # would be counted as steps.
            context.patches.wrap(model, "train_function", self._around_stale_function)

    def renew(self, event: str | None) -> bool:
        """Rebuild the train function with the current probes, and return whether that was possible.

        If it was not, and ``event`` is given, the user is warned.
        """
        if not (is_new := self._rebuild_train_function()) and event:
            self._context.warn_of_stale_trace("the train function of `fit`", event)
        return is_new

    def _rebuild_train_function(self) -> bool:
        """Make the train function again, since an old trace ignores wrappers added or removed
        since.

        Returns False, and does nothing, if a new trace would restart seeded random operations.
        """
        if (function := self._model.train_function) is None:
            return True
        if self._context.backend.has_seeded_trace(function):
            return False
        self._model.make_train_function(force=True)
        return True

    def _around_compile(self, compile: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = compile(*args, **kwargs)
        self._context.guard("the optimizer", self._context.refresh)()
        return result

    def _around_making(self, make: Function, force: bool = False) -> Any:
        """Wrap ``make_train_function``, to put a probe on ``train_step`` before it is traced."""
        context, model = self._context, self._model
        if model.train_function is not None and not force:
            if self._wiring:
                context.guard("the loop", self._wiring.check_trainable)()
            return make(force=force)
        context.backend.expect_steps(model.steps_per_execution)
        # This makes a new wrapper each time, since JAX caches its traces by function object.
        context.patches.wrap(model, "train_step", self._around_step)
        if keras.backend.backend() == "torch" and model.jit_compile:
            message = "On the torch backend, a watched model is trained without jit_compile."
            context.session.boundary.warn("jit_compile", message)
            model.jit_compile = False
            try:
                result = make(force=force)
            finally:
                model.jit_compile = True
        else:
            result = make(force=force)
        needs = [internals.JAX_STATE] * context.backend.stateless
        options = context.session.options
        self._waits = bool(
            (options.on_non_finite == "raise" and check_features(context.session, *needs))
            or (self._wiring and self._wiring.probes)
        )
        if self._waits or options.stop_on:
            context.patches.wrap(model, "train_function", self._around_execution)
        # Keras 2's `fit` stores what is returned as the train function.
        return None if result is None else model.train_function

    def _around_execution(self, execute: Function, *args: Any) -> Any:
        """Run the train function, and then raise `NonFiniteError` if it met a NaN or infinity.

        This is also where the probes run and ``stop_on`` acts, between two steps.
        """
        context, stopper = self._context, self._context.session.stopper
        if stopper.is_due and not _locals_of_fit(self._model):
            stopper.check()  # Before `train_on_batch` gives its arrays up to the step.
        result = execute(*args)
        if stopper.is_due and _locals_of_fit(self._model) and stopper.take():
            self._model.stop_training = stopper.is_left_to_trainer = True
        if not self._waits:
            return result
        context.session.catch_up()
        if context.handler.is_alarmed:
            if context.backend.stateless:  # The step has consumed the arrays that `fit` holds.
                internals.keep_state(self._model, result[1])
            context.handler.raise_alarm()
        if self._wiring and self._wiring.probes:
            state = result[1] if context.backend.stateless else None
            context.guard("the probes", self._wiring.probes.run)(self._model, state)
        return result

    def _around_step(self, step: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Run ``train_step`` as one pass, between the signals for the start and the end of a
        batch.
        """
        context, thread_state = self._context, self._context.thread_state
        if not context.is_on() or thread_state.current is not None:
            return step(*args, **kwargs)
        current = thread_state.current = KerasPass()
        try:
            self._begin(current, args)
            if self._wiring and args:
                self._open(self._model, current, args[-1], partial(_locals_of_fit, self._model))
            result = step(*args, **kwargs)
            if current.graph:
                self._close(current)
            self._end(current, result)
        finally:
            thread_state.current = None
        return result

    def _around_stale_function(self, execute: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Run a train function that could not be rebuilt, with all probes turned off."""
        thread_state = self._context.thread_state
        thread_state.suppressed = thread_state.in_update = True
        try:
            return execute(*args, **kwargs)
        finally:
            thread_state.suppressed = thread_state.in_update = False

    def _begin_batch(self, current: KerasPass, args: tuple[Any, ...]) -> None:
        """Signal the start of a batch, send the weights, and wrap any new loss trackers."""
        context, model = self._context, self._model
        context.session.steps.count_optimizer_steps()
        context.refresh()
        context.backend.opens_step()
        context.channel.signal(context.handler.begin_batch)
        if context.backend.stateless:
            variables = [*model.trainable_variables, *model.non_trainable_variables]
            values = dict(zip(map(id, variables), [*args[0][0], *args[0][1]], strict=True))
            context.send_variables(current, lambda variable: values.get(id(variable)))
        else:
            context.send_variables(current)
        self._wrap_trackers()
        if keras_2.is_layer(model) and model.compiled_loss is not None:
            context.wrap_weakly(model.compiled_loss, "build", self._around_loss_build)

    def _around_loss_build(self, build: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Wrap the method in which Keras 2 makes its loss trackers, amid the first step."""
        result = build(*args, **kwargs)
        self._context.guard("the loss", self._wrap_trackers)()
        return result

    def _wrap_trackers(self) -> None:
        context, means = self._context, internals.classes("metrics.Mean")
        for metric in self._model.metrics:
            is_tracker = type(metric) in means and "loss" in metric.name
            if is_tracker and self._trackers.get(metric.name) is not metric:
                self._trackers[metric.name] = metric
                context.wrap_weakly(metric, "update_state", self._around_update, metric)
                context.wrap_weakly(metric, "result", self._around_result, metric)

    def _around_update(
        self, metric: Any, update: Function, /, values: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Wrap a loss tracker's ``update_state``, to send the value of this batch alone."""
        if self._context.is_on() and self._context.thread_state.current is not None:
            self._track(metric.name, values)
        return update(values, *args, **kwargs)

    def _send_tracked(self, name: str, values: Any) -> None:
        mean = ops.mean(ops.cast(ops.stop_gradient(ops.convert_to_tensor(values)), "float32"))
        self._context.channel.signal(partial(self._context.handler.track, name), mean)

    def _around_result(self, metric: Any, result: Function) -> Any:
        """Wrap a loss tracker's ``result``, to recognise its value later among the step's logs."""
        value = result()
        if self._context.is_on() and (current := self._context.thread_state.current) is not None:
            current.results[id(value)] = value, metric.name
        return value

    def _end_batch(self, current: KerasPass, result: Any) -> None:
        """Signal the end of a batch, with the numbers in the logs that ``train_step`` returned."""
        context = self._context
        logs = result[0] if context.backend.stateless else result
        sources: dict[str, str | None] = {}
        values = []
        for name, value in logs.items() if isinstance(logs, Mapping) else ():
            if _is_number(value):
                sources[str(name)] = current.results.get(id(value), (None, name))[1]
                values.append(ops.cast(ops.convert_to_tensor(value), "float32"))
        end = partial(context.handler.end_batch, context.description_action(current), sources)
        context.channel.signal(end, *values)
        if not current.has_update:
            context.backend.completes_step()
        context.backend.ends_step(False)

    def _around_evaluate(self, evaluate: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Wrap ``evaluate``, to record its logs when ``fit`` has called it for validation."""
        logs = evaluate(*args, **kwargs)
        if kwargs.get(internals.VALIDATING):
            self._validated(logs)
        return logs

    def _log_validation(self, logs: Mapping[str, Any]) -> None:
        session = self._context.session
        session.catch_up()
        self._context.handler.lap(VALIDATION)
        for name, value in logs.items():
            if _is_number(value):
                number = as_number(ops.convert_to_numpy(value))
                session.journal.scalar(session.step, storable(f"val_{name}"), number, "user")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "ndim", None) == 0


_EVENTS = "begin", "end"
# These exceptions are not failures: the data has run out, or `fit` has closed its iterator.
_END_OF_DATA = "StopIteration", "OutOfRangeError", "GeneratorExit"


class FitErrorListener:
    """Calls a listener with the exception that ends the ``fit`` that is running now.

    Keras tells no callback about such an exception. So this wraps all that ``fit`` calls: the train
    function, the data iterator, validation and the callbacks. ``undo()`` removes the wrappers.
    """

    def __init__(self, model: Any, listener: Callable[[BaseException], None]) -> None:
        self._listener, self._depth = listener, 0
        patches = Patches()
        self.undo = patches.undo
        for name in ("train_function", "evaluate"):
            if getattr(model, name) is not None:
                patches.wrap(model, name, self._around)
        for value in _locals_of_fit(model).values():
            if internals.is_keras(value, "callbacks.CallbackList"):
                for unit in ("epoch", "train_batch"):
                    for event in _EVENTS:
                        patches.wrap(value, f"on_{unit}_{event}", self._around)
            elif hasattr(type(value), "catch_stop_iteration"):
                patches.wrap(value, "catch_stop_iteration", self._around_epoch)
            elif hasattr(type(value), "enumerate_epoch"):  # Older versions have only this.
                patches.wrap(value, "enumerate_epoch", self._around_batches)

    def _around(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        with self._listening():
            self._depth += 1
            try:
                return function(*args, **kwargs)
            finally:
                self._depth -= 1

    @contextmanager
    def _around_epoch(self, catch_stop_iteration: Function) -> Iterator[None]:
        with self._listening(), catch_stop_iteration():
            yield

    def _around_batches(self, batches: Function, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        with self._listening():
            yield from batches(*args, **kwargs)

    @contextmanager
    def _listening(self) -> Iterator[None]:
        """Report an exception that leaves the block, if it is going to end ``fit``."""
        try:
            yield
        except BaseException as error:
            # Inside another wrapped call, such as a callback, it may still be caught.
            if not self._depth and type(error).__name__ not in _END_OF_DATA:
                self._listener(error)
            raise


def _locals_of_fit(model: Any) -> dict[str, Any]:
    """Return the local variables of the model's running ``fit``, which has its callbacks and
    data.
    """
    for frame, _ in walk_stack(sys._getframe()):
        if frame.f_code.co_name == "fit" and frame.f_locals.get("self") is model:
            return dict(frame.f_locals)
    return {}
