"""Records the ``fit`` calls of a decorated function, with one run for each model.

`FitInterceptor` patches ``Model.fit`` to add an `_EpochCallback`, which takes the snapshots.
"""

import functools
import itertools
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from typing import Any, Self

import keras

from layerscope import LayerscopeWarning, Recorder
from layerscope.compat._bridge import (
    Folder,
    KerasAdapter,
    ModelStructure,
    Options,
    PortableCallback,
    Session,
    errors,
    is_keras,
    matcher,
    start_session,
    storable,
    substitute,
    watchers_of,
)
from layerscope.compat.paramlake._config import ParamLakeConfig

# The position of `callbacks` among the arguments of `fit`.
_CALLBACKS_POSITION = 5


class FitInterceptor:
    """A context in which the calls of ``fit`` are recorded, for each class given to `intercept`.

    A model's first ``fit`` starts its run, and later ones add epochs to it.
    """

    def __init__(self, config: ParamLakeConfig, store: Folder) -> None:
        self.have_begun = False
        self._config, self._store = config, store
        self._run_id = config.run_id or time.strftime("run_%Y%m%d_%H%M%S")
        self._open: dict[Any, _EpochCallback] = {}
        self._being_fit: list[Any] = []
        # The path and the number of epochs of each run that has been closed.
        self._earlier: weakref.WeakKeyDictionary[Any, tuple[str, int]] = weakref.WeakKeyDictionary()
        self._active = False
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        self._active = True
        return self

    def intercept(self, model_class: Any) -> None:
        """Patch the ``Model`` class of Keras 3 or of Keras 2."""
        original = model_class.fit

        @functools.wraps(original)
        def fit(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self._fit(functools.partial(original, model), model, args, kwargs)

        self._undo.callback(substitute(model_class, "fit", fit))

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._active = False
        self._undo.close()
        for model in list(self._open):
            self._close(model, error)

    def keep_weights(self, result: Any) -> None:
        """If the function returned a model that it never fit, store its weights as epoch 0."""
        model = result[0] if isinstance(result, list | tuple) and result else result
        if is_keras(model, "Model") and (callback := self._callback_for(model)):
            callback.on_epoch_begin(0)
            callback.on_epoch_end(0)

    def _fit(self, fit: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
        if not self._active:
            return fit(*args, **kwargs)
        callback = self._callback_for(model)
        self._being_fit.append(model)
        try:
            result = _fit_with(callback, fit, args, kwargs) if callback else fit(*args, **kwargs)
        finally:
            self._being_fit.remove(model)
        if not (callback and callback.session.is_open):
            message = f"{model.name} has another recorder, so @paramlake left this fit to that one."
            warnings.warn(message, LayerscopeWarning, stacklevel=3)
        return result

    def _callback_for(self, model: Any) -> "_EpochCallback | None":
        """Return the callback of a model's run, starting or resuming the run if necessary.

        Return None if another recorder is watching the model.
        """
        self.have_begun = True
        if watchers := watchers_of([model]):
            own = self._open.get(model)
            return own if own and own.session in watchers else None
        # Close idle runs, so that a search over many models does not keep them all in memory.
        for other in [other for other in self._open if other not in self._being_fit]:
            self._close(other, None)
        unfiltered = self._config.watch_options()
        # Made without the filters, since ParamLake allows patterns that match nothing.
        adapter = KerasAdapter({"": model}, None, unfiltered)
        access = {"storage_options": self._store.storage_options}
        options = unfiltered.model_copy(update={**_layer_filters(self._config, model), **access})
        path, count = self._earlier.get(model, (None, 0))
        if path is None:
            session = self._start_new_run(adapter, options)
        else:
            session = start_session(
                adapter, options.model_copy(update={"path": path, "resume": True})
            )
        self._open[model] = _EpochCallback(session, self._config, count)
        return self._open[model]

    def _start_new_run(self, adapter: KerasAdapter, options: Options) -> Session:
        """Start a run under ``run_id``, adding ``-2``, ``-3`` and so on if that name is taken."""
        taken, wanted = self._store.list(), self._run_id
        numbered = (f"{wanted}-{number}" for number in itertools.count(2))
        vacant = (name for name in itertools.chain([wanted], numbered) if name not in taken)
        while True:
            path = f"{self._store.path}/{(run_id := next(vacant))}"
            try:
                session = start_session(adapter, options.model_copy(update={"path": path}))
            except errors.RunExistsError:
                if run_id in self._store.list():
                    continue  # Another process was first.
                raise
            if self._config.run_id and run_id != wanted:
                message = f"{self._store.path} has a run {wanted!r}, so this one is {run_id!r}."
                warnings.warn(message, LayerscopeWarning, stacklevel=2)
            return session

    def _close(self, model: Any, error: BaseException | None) -> None:
        callback = self._open.pop(model)
        self._earlier[model] = callback.session.writer.path, callback.count
        callback.close(error)


class _EpochCallback(PortableCallback):
    """A Keras callback that takes snapshots and commits them by epoch.

    A captured epoch has the gradients of its first step, and the weights after its last.
    """

    def __init__(self, session: Session, config: ParamLakeConfig, count: int) -> None:
        super().__init__()
        self.session, self._config, self._recorder = session, config, Recorder(session)
        # The epochs that have ended. A later fit goes on from there, though Keras starts from 0.
        self.count = self._epoch = count
        self._first_step = -1
        session.record_only(-1)  # No step, until a captured epoch begins.
        self._is_committed = True

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """Tag the steps with the epoch, and snapshot the first step of a captured one."""
        self._epoch = max(epoch, self.count)
        self._recorder.mark(epoch=self._epoch)
        session = self.session
        if self._epoch % self._config.capture_frequency == 0:
            self._first_step = session.steps.next_to_open
            session.record_only(self._first_step)
            session.snapshots.demand(self._first_step)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """Store the weights if the epoch is captured, and commit if a commit is due."""
        self.count, guard = self._epoch + 1, self.session.boundary.guard
        self.session.catch_up()
        if self._epoch % self._config.capture_frequency == 0:
            guard("an epoch", self._capture)(logs or {})
        frequency = self._config.icechunk.commit_frequency
        if frequency and self.count % frequency == 0:
            guard("a commit", self._commit)()

    def close(self, error: BaseException | None) -> None:
        """Commit what is left, and close the run, as failed if the function raised ``error``."""
        try:
            self.session.boundary.guard("a commit", self._commit)()
        finally:
            self._recorder.__exit__(None if error is None else type(error), error, None)

    def _capture(self, logs: Mapping[str, Any]) -> None:
        """Store the weights, and an ``epoch`` event with Keras's logs and the epoch's steps."""
        session, kinds = self.session, self._config.state_kinds
        next_step = session.steps.upcoming
        session.snapshots.commit(next_step - 1)
        session.store_state(next_step, kinds)
        metrics = {
            storable(str(name)): float(value)
            for name, value in logs.items()
            if isinstance(value, int | float) or getattr(value, "ndim", None) == 0
        }
        state_step = next_step if kinds else None
        facts = {"epoch": self._epoch, "state_step": state_step, "metrics": metrics}
        session.journal.event(self._first_step, "epoch", **facts)
        self._is_committed = False

    def _commit(self) -> None:
        if self._is_committed or not self._config.is_versioned:
            return
        if self._config.icechunk.tag_snapshots:
            self.session.store_state(self.session.steps.upcoming, [], f"epoch_{self.count}")
        self.session.flush()
        self._is_committed = True


def _fit_with(callback: _EpochCallback, fit: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call ``fit`` with one more callback, and leave the caller's list of callbacks unchanged.

    It goes last, so that it sees what the others add to the logs.
    """
    by_position = len(args) > _CALLBACKS_POSITION
    given = args[_CALLBACKS_POSITION] if by_position else kwargs.get("callbacks")
    if not is_keras(given, "callbacks.CallbackList"):
        extended = [*keras.tree.flatten(given or []), callback]
        if by_position:
            return fit(
                *args[:_CALLBACKS_POSITION], extended, *args[_CALLBACKS_POSITION + 1 :], **kwargs
            )
        return fit(*args, **kwargs | {"callbacks": extended})
    given.callbacks.append(callback)
    try:
        return fit(*args, **kwargs)
    finally:
        given.callbacks.remove(callback)


def _layer_filters(config: ParamLakeConfig, model: Any) -> dict[str, tuple[str, ...] | None]:
    """Translate ParamLake's layer filters into the ``include`` and ``exclude`` of ``watch``.

    ParamLake selects a layer by its own name or class, together with its sublayers. ``watch``
    matches whole paths.
    """
    layers = [entry for entry in ModelStructure({"": model}).layers.values() if not entry.is_root]

    def by_name(patterns: Sequence[str]) -> tuple[str, ...]:
        # The patterns are kept too, for layers that the model creates only when it is built.
        found = [entry.layer.name for entry in layers if _matches(entry.layer.name, patterns)]
        return _with_sublayers(start + name for name in (*patterns, *found) for start in ("", "*/"))

    include = by_name(config.include_layers) if config.include_layers else None
    if config.include_types:
        is_named = matcher(include or ["*"])
        include = _with_sublayers(
            entry.path
            for entry in layers
            if _matches(type(entry.layer).__name__, config.include_types) and is_named(entry.path)
        )
    exclude = by_name(config.exclude_layers or ())
    is_in, is_out = matcher(["*"] if include is None else include), matcher(exclude)
    if layers and not any(is_in(entry.path) and not is_out(entry.path) for entry in layers):
        warnings.warn(
            "include_layers, exclude_layers and include_types leave no layer to record. The model "
            f"has {', '.join(repr(entry.path) for entry in layers[:6])}.",
            LayerscopeWarning,
            stacklevel=2,
        )
    return {"include": include, "exclude": exclude}


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _with_sublayers(paths: Iterable[str]) -> tuple[str, ...]:
    """Return patterns for these paths and for everything inside them."""
    return tuple(dict.fromkeys(path + end for path in paths for end in ("", "/*")))
