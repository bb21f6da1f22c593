"""Takes back an update that spoils the weights, since a compiled step cannot be stopped midway."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from keras import ops

from layerscope._frameworks.keras.scene import Scene


class Brake:
    """Is made just before an update, from the weights and the optimizer's state."""

    def __init__(
        self, scene: Scene, variables: Sequence[Any], weights: Sequence[Any], state: Sequence[Any]
    ) -> None:
        self._scene, self._weights, self._state = scene, weights, state
        self._earlier = [ops.copy(ops.stop_gradient(_read(v))) for v in (*weights, *state)]
        slots = map(scene.slot_of, variables)
        self._names = [repr(slot.names[0]) if slot else "a weight" for slot in slots]

    def choose(self, weights: Sequence[Any], state: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Return the new weights and state if they are sound, and else the earlier ones."""
        kept, report = self._judge(weights, state)
        report()
        return kept[: len(weights)], kept[len(weights) :]

    def restore(self) -> None:
        """Do the same for variables that the optimizer has changed in place."""
        variables = [*self._weights, *self._state]
        kept, report = self._judge(self._weights, self._state)
        for variable, value in zip(variables, kept, strict=True):
            variable.assign(value)
        report()

    def _judge(self, weights: Sequence[Any], state: Sequence[Any]) -> tuple[list[Any], Any]:
        scene, count = self._scene, len(weights)
        values = [_read(value) for value in (*weights, *state)]
        # A moment that overflows only stalls its weight, but a NaN in it is there to stay.
        in_state = ops.any(ops.stack([ops.any(value != value) for value in values[count:]]))
        bad = [ops.logical_not(ops.all(ops.isfinite(value))) for value in values[:count]]
        flags = ops.cast(ops.stack([*bad, in_state]), "int32")
        spoiled = ops.max(flags) > 0
        pairs = zip(self._earlier, values, strict=True)
        kept = [ops.where(spoiled, old, new) for old, new in pairs]
        names, by_hand = [*self._names, "the optimizer's state"], scene.position.current is None
        first = ops.cast(ops.where(spoiled, ops.argmax(flags), -1), "float32")
        check = partial(scene.host.check_weights, names, by_hand)
        return kept, partial(scene.channel.signal, check, first)


def _read(value: Any) -> Any:
    return ops.convert_to_tensor(value)
