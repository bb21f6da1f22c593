"""``torchEmber``: a layerscope recording that finds the model's optimizer by itself."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from layerscope.compat._bridge import errors

__all__ = ["torchEmber"]

_Function = TypeVar("_Function", bound=Callable[..., Any])

_KINDS = {"in": "input", "out": "activation", "weight": "weight", "grad": "grad"}


class torchEmber:
    """A recorder of a PyTorch model's inputs, outputs, weights and gradients.

    It starts at once, in a new run under ``layerscope-runs/``, and finds the optimizer by itself.

    Args:
        model: The ``torch.nn.Module`` to record.
        verbose: Whether to print where the run is stored.

    Examples:
        >>> import torch
        >>> from layerscope.compat.torchember import torchEmber
        >>> model = torch.nn.Linear(4, 1)
        >>> ember = torchEmber(model)
        >>> for _ in range(2):
        ...     model(torch.ones(8, 4)).sum().backward()
        ...     ember.log_model()
        >>> ember.after_train()
        >>> len(layerscope.open_run(ember.path).steps())
        2
    """

    def __init__(self, model: Any, verbose: bool = False) -> None:
        from layerscope.compat._bridge import framework_of

        if framework_of(model) != "torch":
            raise errors.UnsupportedError(
                f"torchEmber needs a torch.nn.Module, not {type(model).__name__}."
            )
        from layerscope import Recorder
        from layerscope.compat._bridge import (
            AdoptingLoop,
            TorchAdapter,
            parse_options,
            start_session,
        )

        options = parse_options(None, {"kinds": [*parse_options(None, {}).kinds, "input"]})
        adapter = TorchAdapter({"": model}, None, options, AdoptingLoop)
        self.model = model
        session = start_session(adapter, options)
        self._recorder = Recorder(session)
        guard, loop = session.boundary.guard, AdoptingLoop.of(session)
        # Not `Recorder.step`, which warns if there is an optimizer. Here that is normal.
        self._count_step = guard("a step", loop.count_step)
        self._end_step = guard("the last step", loop.end_complete_step)
        if verbose:
            print(f"layerscope: the run is at {self.path}", file=sys.stderr)

    @property
    def path(self) -> str:
        """Where the run is stored, for ``layerscope.open_run``."""
        return self._recorder.path

    def log_model(self) -> None:
        """End the current step, in a loop where no optimizer ends it.

        Weights and gradients are recorded on every armed step, with or without this call.
        """
        self._count_step()

    def mark(self, /, **kwargs: Any) -> None:
        """Tag the steps from here on, so that the dashboard can split them.

        Validation that follows new tags has them too, and ``run.stats()`` includes its rows.

        Args:
            **kwargs: The tags, such as ``phase="train"``.
        """
        self._recorder.mark(**kwargs)

    def arm(self) -> None:
        """Record again after ``disarm``."""
        self._recorder.resume()

    rearm = arm

    def disarm(self) -> None:
        """Stop recording tensors. Steps are still counted."""
        self._recorder.pause()

    def after_train(self) -> None:
        """Write all that has been recorded. Any further training joins the same run."""
        self._end_step()
        self._recorder.flush()

    def set_metric(self, ttype: str) -> Callable[[_Function], _Function]:
        """Register a metric of your own, which is computed beside the usual statistics.

        Args:
            ttype: The tensors to measure: ``"in"``, ``"out"``, ``"weight"`` or ``"grad"``.

        Returns:
            A decorator for a function from a tensor to a number, or to a dict of numbers.
        """
        if not isinstance(ttype, str) or ttype not in _KINDS:
            raise errors.UsageError(
                f"set_metric takes one of {', '.join(map(repr, _KINDS))}, not {ttype!r}."
                f"{errors.did_you_mean(str(ttype), _KINDS)}"
            )
        register = self._recorder.metric(_KINDS[ttype])

        def decorate(function: _Function) -> _Function:
            def measure(tensor: Any) -> Any:
                result = function(tensor)
                return dict(_numbers(result)) if isinstance(result, dict) else result

            measure.__name__ = getattr(function, "__name__", type(function).__name__)
            register(measure if callable(function) else function)
            return function

        return decorate


def _numbers(result: dict[str, Any]) -> list[tuple[str, Any]]:
    """Return the numbers in a metric's result, with one name for each item of a list.

    torchember accepts any JSON, and its default metric has a list: the shape. Text is left out.
    """
    found = []
    for key, value in result.items():
        if isinstance(value, list | tuple):
            found += _numbers({f"{key}.{place}": item for place, item in enumerate(value)})
        elif not isinstance(value, str):
            found.append((key, value))
    return found
