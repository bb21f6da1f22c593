"""Follows Flax's ``DynamicScale``, which scales the loss and tells the loop which steps to undo."""

import sys
from functools import partial
from typing import Any

from layerscope._frameworks.jax.trees import leaves_of
from layerscope._frameworks.patches import Function, Patches, Undo, when_imported
from layerscope._record.jax import exporting
from layerscope._record.jax.channel import JaxChannel
from layerscope._record.jax.registry import LayerRegistry

_MODULE = "flax.training.dynamic_scale"


class LossScaleProbe:
    """Sends the scale before each scaled pass over the watched weights, and the verdict after."""

    def __init__(self, registry: LayerRegistry, channel: JaxChannel) -> None:
        self._registry, self._channel = registry, channel

    def attach(self, patches: Patches) -> Undo:
        """Wrap the scaler as soon as it is imported. Return what cancels the wait for that."""
        guard = partial(self._registry.receiver.boundary.guard_weakly, "the loss scale")
        around = partial(_around_value_and_grad, guard(self._before), guard(self._after))
        return when_imported(
            _MODULE,
            lambda: patches.wrap(sys.modules[_MODULE].DynamicScale, "value_and_grad", around),
        )

    def _before(self, scale: Any, arguments: tuple[Any, ...], places: Any) -> bool:
        """Send the scale if the arguments at these places are watched, and return whether so."""
        registry = self._registry
        trained = [arguments[place] for place in ([places] if isinstance(places, int) else places)]
        if exporting.is_exporting() or not any(
            registry.layout.could_hold(leaves_of(tree)) for tree in trained
        ):
            return False
        registry.has_loss_scaler = True
        self._channel.signal(registry.receiver.begin_scaled_pass, scale)
        return True

    def _after(self, is_finite: Any) -> None:
        self._channel.signal(self._registry.receiver.note_verdict, is_finite)


def _around_value_and_grad(
    before: Function,
    after: Function,
    value_and_grad: Function,
    /,
    scaler: Any,
    fun: Function,
    argnums: Any = 0,
    *args: Any,
    **kwargs: Any,
) -> Function:
    differentiate = value_and_grad(scaler, fun, argnums, *args, **kwargs)

    def observed(*arguments: Any) -> Any:
        is_watched = before(scaler.scale, arguments, argnums)
        result = differentiate(*arguments)
        if is_watched:
            after(result.finite)
        return result

    return observed
