"""The callback for Lightning, under either of its package names."""

import importlib
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from layerscope._errors import MissingPackageError
from layerscope._frameworks import private_names
from layerscope._record.adapters import check_features
from layerscope._record.ending import FINISHED, ending_after

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_CURRENT_METRICS = private_names.Feature("Lightning", "the trainer's metrics")


def _bases() -> list[type]:
    """Return each installed package's ``Callback`` class, since neither accepts the other's."""
    bases = []
    for name in _PACKAGES:
        with suppress(ImportError):
            bases.append(importlib.import_module(name).Callback)
    if not bases:
        raise MissingPackageError("LightningCallback needs Lightning: pip install lightning")
    return bases


if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = type("Callback", tuple(_bases()), {})

from layerscope.callbacks._trainer import TrainerRecording  # noqa: E402


class LightningCallback(TrainerRecording, Callback):
    """A Lightning callback that records each ``trainer.fit()``.

    It serves both ``lightning`` and ``pytorch_lightning``. A step's number is the trainer's
    ``global_step`` before the update, and its ``loss`` is the sum of what ``backward`` was called
    on. Logged metrics become scalars of the step that has just ended. A trainer that starts from a
    checkpoint resumes the run; one that starts from 0 again gets a new run, ``runs/a-2`` after
    ``runs/a``.

    Args:
        path: A new or empty folder, or a URL. The default is a new folder under
            ``layerscope-runs/``.
        config: A dict or a YAML file of options. Keywords take precedence over it.
        **options: The options of `layerscope.watch`.

    Attributes:
        path: Where the latest run is stored. Before the first, the path that was given, if any.

    Examples:
        >>> import lightning
        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> from layerscope.callbacks import LightningCallback
        >>> callback = LightningCallback(path="runs/a", quiet=True)
        >>> trainer = lightning.Trainer(
        ...     max_steps=3,
        ...     callbacks=[callback],
        ...     enable_progress_bar=False,
        ...     enable_model_summary=False,
        ... )
        >>> trainer.fit(BoringModel())
        >>> layerscope.open_run(callback.path).steps()["step"].tolist()
        [0, 1, 2]
    """

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """Start the run, or resume it from the trainer's step.

        Args:
            trainer: The trainer.
            pl_module: The module to watch.
        """
        self._count_before_batch = trainer.global_step
        self._logged: dict[str, Any] = _as_numbers(trainer.logged_metrics)
        self._begin(pl_module, trainer.optimizers, trainer.global_step)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Record the logged metrics if the trainer has counted a step, and act on ``stop_on``.

        Args:
            trainer: The trainer.
            pl_module: The module.
            outputs: Unused.
            batch: Unused.
            batch_idx: Unused.
        """
        if trainer.global_step != self._count_before_batch:
            self._count_before_batch = trainer.global_step
            self._keep_count(trainer.global_step)
            self._log_current(trainer)
        elif not pl_module.automatic_optimization:
            self._count_hooked_update()
        if self._must_stop():
            # `should_stop` is ignored until these are reached: see `_FitLoop._can_stop_early`.
            trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = 0
            trainer.should_stop = True

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        """Record the validation's logged metrics.

        Args:
            trainer: The trainer.
            pl_module: Unused.
        """
        self._log_current(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        """Record the epoch's logged metrics.

        Args:
            trainer: The trainer.
            pl_module: Unused.
        """
        self._log_current(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        """Record what the module logged at the very end of the epoch before.

        Args:
            trainer: The trainer.
            pl_module: Unused.
        """
        self._log_late(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        """Record the last logged metrics, and close the run as finished.

        Args:
            trainer: The trainer.
            pl_module: Unused.
        """
        self._log_late(trainer)
        self._end(FINISHED)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Close the run as failed.

        Args:
            trainer: Unused.
            pl_module: Unused.
            exception: The exception, whose type is stored with the run.
        """
        self._end(ending_after(exception))

    def _log_current(self, trainer: Any) -> None:
        if self._session:
            self._session.boundary.guard("the trainer's metrics", self._take_current)(trainer)

    def _take_current(self, trainer: Any) -> None:
        # The public `logged_metrics` mixes this batch's values with all earlier ones, so this reads
        # `_LoggerConnector.metrics`. They stay tensors, since reading one waits for the device.
        current = {}
        with _CURRENT_METRICS.attempt():
            current = dict(trainer._logger_connector.metrics["log"])
        if self._session and check_features(self._session, _CURRENT_METRICS):
            self._logged |= current
            self._log(trainer.global_step, current)

    def _log_late(self, trainer: Any) -> None:
        """Record the logged metrics that have changed since this callback last looked.

        ``_FitLoop.on_advance_end`` calls the module's ``on_train_epoch_end`` after the callbacks'.
        """
        if self._session and _CURRENT_METRICS.works:
            latest, known = _as_numbers(trainer.logged_metrics), _as_numbers(self._logged)
            news = {k: v for k, v in latest.items() if repr(v) != repr(known.get(k))}
            self._logged |= news
            self._log(trainer.global_step, news)


def _as_numbers(metrics: dict[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in metrics.items()}
