"""The base class of the Lightning and Transformers callbacks."""

import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from torch import Tensor, nn
from torch.optim import Optimizer

from layerscope._record import lifetime, startup
from layerscope._record.ending import FAILED, Ending
from layerscope._record.options import WatchOptions, parse_options
from layerscope._record.recorder import Recorder
from layerscope._record.session import Session
from layerscope._record.torch.adapter import TorchAdapter, why_unknown
from layerscope._record.torch.loops import TrainerLoop
from layerscope._record.trackers.mirror import unreserved


class TrainerRecording:
    """Starts and closes runs for a PyTorch trainer, and keeps their steps equal to its count.

    A subclass calls `_begin`, `_keep_count`, `_log` and `_end` from its trainer's hooks. The steps
    in between are counted by the policy `TrainerLoop`.
    """

    def __init__(
        self,
        *,
        path: str | os.PathLike[str] | None = None,
        config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
        **options: Unpack[WatchOptions],
    ) -> None:
        super().__init__()
        self._options = parse_options(config, options, path)
        self._latest_path: str | None = None
        self._session: Session | None = None
        # What ``start_step`` adds to the trainer's count.
        self._offset = 0

    @property
    def path(self) -> str | None:
        """Where the latest run is stored. Before the first, the path that was given, if any."""
        return self._latest_path or self._options.path

    def __getstate__(self) -> dict[str, Any]:
        """Leave the open session out, since trainers pickle and copy their callbacks."""
        return vars(self) | {"_session": None}

    def _begin(self, model: nn.Module, optimizers: Sequence[Optimizer], count: int) -> None:
        """Start a run as a training begins, or resume one if the trainer's ``count`` is above 0."""
        self._end(FAILED)
        options = self._options
        if self._latest_path is None and options.start_step is not None:
            self._offset = options.start_step - count
        if count:
            options = startup.for_resuming(options, self.path, count + self._offset)
        elif self._latest_path is None:
            options = options.model_copy(update={"start_step": self._offset})
        else:
            # The trainer counts from 0 again, and continuing would hide the earlier training.
            options, self._offset = startup.for_next_run(options), 0
        reason = why_unknown(optimizers)
        known = [] if reason else list(optimizers)
        adapter = TorchAdapter({"": model}, known, options, TrainerLoop)
        self._session = session = startup.start_session(adapter, options, is_closed_by_trainer=True)
        self._latest_path, session.stopper.is_left_to_trainer = session.writer.path, True
        if reason:
            session.steps.count_by_hand()
            what = "the optimizer's learning rates, state and skipped steps"
            session.journal.unobserved(session.step, what, reason)
            session.boundary.warn("optimizer", f"layerscope does not record {what}: {reason}.")

    def _keep_count(self, count: int) -> None:
        """Catch up with the trainer's count, which includes steps with no optimizer call."""
        if (session := self._session) and session.is_open:
            skip_to = TrainerLoop.of(session).skip_to
            session.boundary.guard("a skipped step", skip_to)(count + self._offset)

    def _must_stop(self) -> bool:
        """Tell whether ``stop_on`` asks the trainer to stop after the step that it has made."""
        return self._session is not None and self._session.stopper.take()

    def _count_hooked_update(self) -> None:
        """Count an update that was made in the backward pass, unknown to the trainer."""
        if (session := self._session) and session.is_open:
            session.boundary.guard(
                "updates", TrainerLoop.of(session).watcher.backward.complete_step
            )()

    def _log(self, count: int, metrics: Mapping[str, Any]) -> None:
        """Record the trainer's metrics under the latest step that it has counted.

        ``loss`` and ``step`` are renamed, since the run has its own.
        """
        if session := self._session:
            step = max(count + self._offset - 1, session.writer.start_step)
            renamed = {
                unreserved(str(name)): value
                for name, value in metrics.items()
                if isinstance(value, numbers.Real)
                or (isinstance(value, Tensor) and value.numel() == 1)
            }
            Recorder(session).log(step, **renamed)

    def _end(self, ending: Ending) -> None:
        session, self._session = self._session, None
        if session is not None:
            lifetime.close(session, ending)
