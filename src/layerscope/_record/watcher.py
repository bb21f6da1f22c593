"""The base class of each framework's side of a recording."""

from typing import Any

from numpy.typing import NDArray

from layerscope._record.hparams.gatherer import OptimizerSettings
from layerscope._record.metrics import numeric_array
from layerscope._record.plan import StepPlan
from layerscope._record.snapshots import DeviceCopy
from layerscope._record.timing import StepTimer


class Watcher:
    """The object that hooks one framework's models and optimizers for a `Session`.

    A watcher reports steps to ``session.steps``, and the session calls the methods below. Each
    does nothing by default, so a session uses a plain `Watcher` while it has no other.

    Attributes:
        wrapped_optimizer: What the user must train with in place of their own optimizer, if the
            framework needs a wrapper, as optax does.
        timer: The step timer, if the watcher has one that can tell a step's phases apart.
        runs_many_steps: Whether one call of the user's may run many steps, as ``jax.lax.scan``
            does. ``rec.log`` then takes a vector with a value for each step.
        light_kinds: The kinds of tensor for which it has the cheap measures of light_steps.py.
    """

    wrapped_optimizer: Any = None
    timer: StepTimer | None = None
    runs_many_steps = False
    light_kinds: frozenset[str] = frozenset()

    @staticmethod
    def job_store() -> Any:
        """Return the key-value store that the job's ranks share, or None if there is none."""

    def start_step(self, plan: StepPlan) -> None:
        """Prepare for a step that has just opened, and observe the weights that it starts with."""

    def complete_step(self) -> None:
        """Withdraw the rows of passes that did not train, just before the step is complete."""

    def end_step(self, plan: StepPlan) -> None:
        """Observe what could not be known before the step's end, such as hand-written updates."""

    def before_manual_step(self) -> None:
        """Prepare for a step that the user completes with ``rec.step()``."""

    def take_state(self, plan: StepPlan) -> None:
        """Observe the weights, buffers and optimizer state as they are now."""

    def also_records(self, step: int) -> bool:
        """Tell whether to record a step that the stride would leave out."""
        return False

    def kinds_to_measure(self, step: int, kinds: frozenset[str]) -> frozenset[str]:
        """Return the kinds that this process measures in a step, of those that the options ask for.

        A rank leaves out what other ranks already record.
        """
        return kinds

    def path_of(self, layer: object) -> str | None:
        """Return the path of an object that is a layer of the watched models, and else None."""
        return None

    def local_part(self, tensor: Any) -> Any:
        """Return this rank's values of a tensor, so that a metric runs no collective operation."""
        return tensor

    def to_array(self, tensor: Any) -> NDArray[Any] | DeviceCopy:
        """Return a tensor's exact values, which need only stay valid until the tensor changes."""
        return numeric_array(tensor)

    def optimizer_settings(self) -> list[OptimizerSettings]:
        """Return the optimizers that are known so far, for the run's hyperparameters."""
        return []

    def on_new_metric(self) -> None:
        """Have compiled steps traced again, so that they send the tensors that a metric needs."""

    def on_new_plan(self) -> None:
        """Take back a `Session.promise` if that is possible, since the user wants other steps."""

    def prepare_flush(self) -> bool:
        """Withdraw what can be withdrawn now. Tell whether more rows of the step may yet be."""
        return False

    def catch_up(self) -> None:
        """Wait for steps that the user has started, and that may still run in the background."""

    def detach(self) -> None:
        """Remove every hook, leaving the models and optimizers as they were found."""
