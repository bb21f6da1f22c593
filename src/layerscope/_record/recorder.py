"""`Recorder`, the public handle on a recording that ``watch`` returns."""

import operator
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self, TypeVar

from layerscope._errors import UsageError, did_you_mean
from layerscope._record import lifetime
from layerscope._record.ending import ending_after
from layerscope._record.series import storable
from layerscope._record.session import Session
from layerscope._stats.schema import KINDS

Function = TypeVar("Function", bound=Callable[..., Any])

_TENSOR_KINDS = tuple(kind for kind in KINDS if kind != "custom")


class Recorder:
    """A recording in progress, as returned by `watch`.

    Tensors are recorded without any call of yours. Use the recorder to add your own numbers, tags
    and tensors, and to end the recording. It is a context manager, which closes on leaving. It also
    closes at exit, when its model is watched again, and once nothing holds either it or its model.
    A closed recorder ignores every call.

    A failure inside a method never ends your training: it gives one warning, and an entry in
    ``run.meta["gaps"]``.

    Examples:
        >>> import torch
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> with layerscope.watch(model, optimizer, path="runs/a", quiet=True) as rec:
        ...     rec.mark(stage="warm-up")
        ...
        ...     @rec.metric("grad")
        ...     def positive(tensor):
        ...         return (tensor > 0).float().mean()
        ...
        ...     for _ in range(3):
        ...         optimizer.zero_grad()
        ...         loss = model(torch.ones(2, 4)).square().mean()
        ...         loss.backward()
        ...         optimizer.step()
        ...         rec.log(loss=loss)
        ...     rec.snapshot()
        3
        >>> run = layerscope.open_run(rec.path)
        >>> run.scalars()["step"].tolist()
        [0, 1, 2]
        >>> len(run.stats("custom", "positive/grad/weight"))
        3
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._guard = session.boundary.guard
        self._catch_up = session.catch_up
        self._last_logged: dict[str, int] = {}

    @property
    def path(self) -> str:
        """Where the run is stored: an absolute path, or a URL."""
        return self._session.writer.path

    @property
    def optimizer(self) -> Any:
        """The optimizer to train with.

        For optax it is a wrapper, which you must use in place of the optimizer that you gave.
        Otherwise it is the one that you gave, which a closed recorder does not keep alive.
        """
        return self._session.optimizer

    def log(self, /, step: int | None = None, **scalars: Any) -> None:
        """Record your own numbers, such as the loss, on any step, whether recorded or not.

        A step lasts until the next forward pass, so a call after ``optimizer.step()`` belongs to
        the step just made.

        Args:
            step: The step that the numbers belong to. The default is the current one.
            **scalars: Numbers or one-element tensors, by name. The loss is the one named
                ``loss``, or else one with a usual name such as ``train_loss``. In JAX, a vector
                with a value for each step of a ``scan`` is accepted too.
        """
        self._catch_up()
        for name, value in scalars.items():
            self._guard(f"scalar {name!r}", self._log)(step, name, value)
        self._session.stopper.check()

    def mark(self, /, **tags: Any) -> None:
        """Tag the steps from the one in progress, or else the next, onwards.

        Tags become columns of ``run.stats()`` and ``run.steps()``. A step has those that are in
        force when its optimizer steps.

        Args:
            **tags: Strings or numbers, by name. ``None`` removes a tag.
        """
        self._catch_up()
        self._guard("tags", self._mark)(tags)

    def save(self, name: str, tensor: Any) -> None:
        """Store a whole tensor of your own under the current step, as the kind ``custom``.

        Args:
            name: The name to read it back by.
            tensor: A tensor of the watched framework, or a NumPy array.
        """
        self._catch_up()
        self._guard(f"tensor {name!r}", self._session.save)(str(name), tensor)

    def snapshot(self, tag: str | None = None) -> int | None:
        """Take a snapshot of whole tensors now, whatever ``snapshot_every`` says.

        The weights are stored as they are now. Other kinds in the option ``snapshot``, such as
        gradients, are stored as their step makes them.

        Args:
            tag: A name for this version. Only ``store="icechunk"`` has tags; otherwise it is
                ignored with a warning.

        Returns:
            The snapshot's step, which is the one in progress, or else the next. ``None`` if the
                recorder is closed, or the snapshot could not be taken.
        """
        if tag is not None and self._session.options.store != "icechunk":
            message = "Only store='icechunk' has tags, so snapshots are stored without theirs."
            self._session.boundary.warn("snapshot tags", message)
            tag = None
        self._catch_up()
        take = self._guard("a snapshot", self._session.snapshot_now)
        step: int | None = take(None if tag is None else str(tag))
        return step

    def metric(self, kind: str) -> Callable[[Function], Function]:
        """Return a decorator that adds a statistic of your own for each tensor of a kind.

        On recorded steps, the decorated function is given each such tensor, detached, and must not
        change it. It returns a number or a dict of numbers. These are stored in the column ``mean``
        of rows of the kind ``custom``, named ``FUNCTION/KIND/NAME`` or ``FUNCTION.KEY/KIND/NAME``.
        It replaces an earlier metric of the same name and kind.

        Args:
            kind: The kind of tensor, such as ``"grad"``, ``"weight"`` or ``"activation"``. A metric
                on ``"update"`` keeps a full copy of the weights.

        Returns:
            A decorator, which registers the function and returns it unchanged.

        Raises:
            LayerscopeError: If the kind is unknown, or what is decorated is not a function.
        """
        if not isinstance(kind, str) or kind not in _TENSOR_KINDS:
            hint = did_you_mean(kind, _TENSOR_KINDS) if isinstance(kind, str) else ""
            raise UsageError(
                f"A metric needs a kind, as in @rec.metric('grad'), not {kind!r}.{hint} "
                f"The kinds are {', '.join(_TENSOR_KINDS)}."
            )

        def register(function: Function) -> Function:
            if not callable(function):
                raise UsageError(f"A metric must be a function of a tensor, not {function!r}.")
            name = getattr(function, "__name__", type(function).__name__)
            self._catch_up()
            if self._session.is_open:
                self._session.add_metric(kind, name, function)
            return function

        return register

    def pause(self) -> None:
        """Stop statistics and scheduled snapshots until `resume`.

        Steps are still counted, and `log` still works.
        """
        self._catch_up()
        self._session.set_paused(True)

    def resume(self) -> None:
        """Restart statistics and scheduled snapshots after `pause`."""
        self._catch_up()
        self._session.set_paused(False)

    def step(self) -> None:
        """Count a step, in a loop that has no optimizer object.

        Call it where ``optimizer.step()`` would be. Until its first use, each call of the model is
        a step. Beside a watched optimizer, it warns and is ignored.
        """
        self._catch_up()
        self._guard("a step", self._step)()
        self._session.stopper.check()

    def flush(self) -> None:
        """Write what has been recorded, and wait for it. The current step goes on.

        Rows of a pass that may yet prove to be validation wait for the step's end. This is safe
        inside a signal handler.
        """
        lifetime.flush(self._session)

    def close(self) -> None:
        """End the recording: write what is left, and remove every hook.

        The model then works exactly as before. This is safe inside a signal handler.
        """
        lifetime.close(self._session)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        lifetime.close(self._session, ending_after(error))

    def __repr__(self) -> str:
        state = f"step {self._session.step}" if self._session.boundary.open else "closed"
        return f"<Recorder {self.path!r}: {state}>"

    def _step(self) -> None:
        if self._session.steps.has_optimizer:
            message = "rec.step() is ignored, since the watched optimizer counts the steps."
            self._session.boundary.warn("rec.step", message)
        else:
            self._session.count_by_hand()

    def _log(self, step: int | None, name: str, value: Any) -> None:
        """Write one logged value, or spread a vector over the steps that a ``scan`` ran."""
        number = self._session.steps.number if step is None else operator.index(step)
        if not 0 <= number < 2**62:
            raise ValueError(f"steps count from 0, so there is no step {number}")
        if self._session.watcher.runs_many_steps:
            unlogged = number - self._last_logged.get(name, self._session.steps.first - 1)
            self._last_logged[name] = number
            if getattr(value, "ndim", 0) == 1 and 1 < len(value) <= unlogged:
                for earlier, item in enumerate(value.tolist(), number + 1 - len(value)):
                    self._log(earlier, name, item)
                return
        self._session.log(number, storable(name), value)

    def _mark(self, changes: dict[str, Any]) -> None:
        journal = self._session.journal
        merged = journal.tags | {name: _as_tag(value) for name, value in changes.items()}
        tags = {name: value for name, value in merged.items() if value is not None}
        journal.set_tags(self._session.steps.upcoming, tags)


def storage_options_of(recorder: Recorder) -> Any:
    """Return the settings and credentials with which a recorder's run can be read."""
    return recorder._session.options.storage_options


def _as_tag(value: Any) -> str | float | None:
    """Return a tag's value as it is stored: a number, a string or None."""
    if getattr(value, "shape", None) == ():
        value = value.item()
    return value if value is None or isinstance(value, int | float) else storable(str(value))
