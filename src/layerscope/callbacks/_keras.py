"""The callback for Keras's ``fit``."""

import os
from collections.abc import Mapping
from typing import Any, Unpack

from layerscope._errors import MissingPackageError
from layerscope._record import lifetime, startup
from layerscope._record.ending import FAILED, FINISHED, Ending, ending_after
from layerscope._record.options import WatchOptions, parse_options, show_options
from layerscope._record.recorder import Recorder
from layerscope._record.session import Session
from layerscope._util.config import given_options

try:
    from layerscope._record.keras.callback_base import PortableCallback
except ModuleNotFoundError as error:
    raise MissingPackageError(
        f"KerasCallback needs Keras 3 and its backend ({error}): pip install 'layerscope[keras]'"
    ) from error

from layerscope._record.keras.adapter import KerasAdapter
from layerscope._record.keras.fit import FitErrorListener

# A `snapshot_every` that no step after the first reaches. Unlike leaving the option out, it still
# prepares for snapshots, and takes the last one.
_NEVER = 2**60


class KerasCallback(PortableCallback):
    """A Keras callback that records each ``fit`` that it is passed to, all in one run.

    Keras's logs become scalars of the run. A later ``fit`` goes on from the last step. The model
    may be one of Keras 3 or of Keras 2 (``tf_keras``).

    Args:
        path: A new or empty folder, or a URL. The default is a new folder under
            ``layerscope-runs/``.
        config: A dict or a YAML file of options. Keywords take precedence over it.
        **options: The options of `layerscope.watch`. Here ``every`` and ``snapshot_every`` may also
            be ``"epoch"``, for each epoch's first step.

    Examples:
        >>> import keras
        >>> import numpy as np
        >>> from layerscope.callbacks import KerasCallback
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        >>> model.compile("sgd", "mse")
        >>> callback = KerasCallback(path="runs/a", quiet=True)
        >>> x, y = np.ones((6, 4)), np.ones((6, 1))
        >>> history = model.fit(x, y, batch_size=2, callbacks=[callback], verbose=0)
        >>> layerscope.open_run(callback.path).steps()["step"].tolist()
        [0, 1, 2]
    """

    @show_options
    def __init__(
        self,
        *,
        path: str | os.PathLike[str] | None = None,
        config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
        **options: Unpack[WatchOptions],
    ) -> None:
        super().__init__()
        in_steps = {"every": 1, "snapshot_every": _NEVER}
        given = {**given_options(config), **options}
        self._by_epoch = [name for name in in_steps if str(given.get(name)) == "epoch"]
        replaced = {name: in_steps[name] for name in self._by_epoch}
        self._options = parse_options(config, {**options, **replaced}, path)
        self._session: Session | None = None
        self._failure: FitErrorListener | None = None

    @property
    def path(self) -> str | None:
        """Where the run is stored. Before the first ``fit``, the path that was given, if any."""
        return self._options.path

    def on_train_begin(self, logs: Any = None) -> None:
        """Start the run, or resume it for a later ``fit``.

        Args:
            logs: Unused.
        """
        self._close(FAILED)  # If still open, its `fit` was interrupted where nothing could see.
        adapter = KerasAdapter({"": self.model}, None, self._options)
        self._session = session = startup.start_session(
            adapter, self._options, is_closed_by_trainer=True
        )
        self._failure = FitErrorListener(self.model, lambda error: self._close(ending_after(error)))
        later = {"path": session.writer.path, "resume": True, "start_step": None}
        self._options = self._options.model_copy(update=later)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """Have the epoch's first step recorded or stored, for the options that are ``"epoch"``.

        Args:
            epoch: Unused.
            logs: Unused.
        """
        session = self._session
        if not (session and self._by_epoch and session.boundary.open):
            return
        session.catch_up()
        if "every" in self._by_epoch:
            session.record_only(session.steps.next_to_open)
        if "snapshot_every" in self._by_epoch and session.steps.upcoming > 0:
            Recorder(session).snapshot()

    def on_train_end(self, logs: Any = None) -> None:
        """Close the run as finished.

        Args:
            logs: Unused.
        """
        self._close(FINISHED)

    def _close(self, ending: Ending) -> None:
        session, failure, self._session, self._failure = self._session, self._failure, None, None
        if failure:
            failure.undo()
        if session:
            lifetime.close(session, ending)
