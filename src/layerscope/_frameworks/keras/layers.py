"""Wraps each layer's `call`, to send what goes in and comes out, and the gradients of both."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras

from layerscope._frameworks.keras import internals
from layerscope._frameworks.keras.scene import Pass, Scene
from layerscope._frameworks.keras.structure import Place, is_loop, mode_matters
from layerscope._frameworks.patches import Function

_MOST_LEAVES = 256

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class LayerProbes:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        # The paths of the layers that a training pass has called.
        self.have_run: set[str] = set()
        self._begin = scene.guard("a step", self._begin_pass)
        self._end = scene.guard("the model's layout", self._end_pass)
        self._before = scene.guard("inputs", self._take_arguments)
        self._after = scene.guard("activations", self._take_outputs)
        for module, name in internals.nonlinearities():
            scene.patches.wrap(module, name, partial(self._around_function, name))
        for module, name in internals.cross_entropies():
            scene.patches.wrap(module, name, partial(self._around_loss, name))

    def attach(self, layer: Any) -> None:
        for method in ("call", "quantized_call"):
            self._scene.patches.wrap(layer, method, partial(self._around, layer))

    def _around_function(self, name: str, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Notice a function of `keras.ops` that is applied outside any layer of its own."""
        result = function(*args, **kwargs)
        if self._scene.is_on() and args and (current := self._scene.position.current) is not None:
            current.survey.add_function(name, args[0], result)
        return result

    def _around_loss(self, name: str, loss: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Notice whether an output is taken for probabilities or for logits, over its last axis."""
        result, current = loss(*args, **kwargs), self._scene.position.current
        if not self._scene.is_on() or current is None or len(args) != 2:
            return result
        is_last_axis = kwargs.get("axis", -1) in (-1, (getattr(args[1], "ndim", None) or 0) - 1)
        # What comes after the update is a metric.
        if is_last_axis and not current.has_update:
            suffix = "_with_logits" if kwargs.get("from_logits") else ""
            current.survey.add_function(name + suffix, args[1], result)
        return result

    def _around(self, layer: Any, call: Function, /, *args: Any, **kwargs: Any) -> Any:
        scene, position = self._scene, self._scene.position
        if not scene.is_on() or position.hidden or internals.in_symbolic_scope():
            return call(*args, **kwargs)
        if position.current is not None:
            return self._observe(position.current, layer, call, args, kwargs)
        try:
            if not scene.backend.is_training(kwargs):
                position.hidden = True
                return call(*args, **kwargs)
            current = position.current = Pass()
            self._begin(current)
            outputs = self._observe(current, layer, call, args, kwargs)
            self._end(current)
            return outputs
        finally:
            position.current, position.hidden = None, False

    def _observe(
        self, current: Pass, layer: Any, call: Function, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        position = self._scene.position
        args, kwargs = self._before(current, layer, args, kwargs) or (args, kwargs)
        # A row for each time step would cost more than the step, and say little.
        position.hidden = is_loop(layer)
        try:
            outputs = call(*args, **kwargs)
        finally:
            position.hidden = False
        observed = self._after(current, layer, outputs)
        return outputs if observed is None else observed

    def _begin_pass(self, current: Pass) -> None:
        scene = self._scene
        scene.refresh()
        scene.backend.opens_step()
        scene.channel.signal(scene.host.begin_call)
        scene.send_variables(current)

    def _end_pass(self, current: Pass) -> None:
        self._scene.channel.signal(self._scene.account_of(current))

    def _take_arguments(
        self, current: Pass, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        scene = self._scene
        if id(layer) not in scene.places:
            return None
        if scene.places[id(layer)].extent != internals.extent(layer):
            scene.refresh()  # It has been built just now.
            scene.send_variables(current)
        place = scene.places[id(layer)]
        self.have_run.add(place.path)
        if place.is_root or mode_matters(layer):
            training = kwargs.get("training", any(arg is True for arg in args))
            earlier = current.modes.get(place.path, False)
            current.modes[place.path] = earlier or not (training is None or training is False)

        is_batch, current.has_batch = place.is_root or not current.has_batch, True
        # Keras adds the masks by itself.
        given = {key: value for key, value in kwargs.items() if not key.endswith("mask")}
        leaves = keras.tree.flatten((args, given))
        floats = [leaf for leaf in leaves if keras.ops.is_tensor(leaf) and _is_float(leaf)]
        if is_batch:
            current.survey.add_batch(floats)
        if id(layer) in scene.chosen:
            current.survey.add_arguments(place, floats)
        wanted = scene.session.may_want("input") or scene.session.may_want("input_grad")
        if not (is_batch or (wanted and id(layer) in scene.chosen)):
            return None
        send = partial(self._send, place, "input", is_batch)
        return (
            tuple(self._map(f"{place.path}[{i}]", value, send) for i, value in enumerate(args)),
            kwargs | {k: self._map(f"{place.path}[{k}]", v, send) for k, v in given.items()},
        )

    def _take_outputs(self, current: Pass, layer: Any, outputs: Any) -> Any:
        if id(layer) not in self._scene.chosen:
            return outputs
        place = self._scene.places[id(layer)]

        def send(name: str, tensor: Any) -> Any:
            passed_on = self._send(place, "activation", False, name, tensor)
            current.survey.add_output(place, name, tensor, passed_on)
            return passed_on

        return self._map(place.path, outputs, send)

    def _map(self, name: str, value: Any, change: Callable[[str, Any], Any]) -> Any:
        """Apply ``change`` to each tensor of a nested value, with the tensor's name."""
        if not keras.tree.is_nested(value):
            return change(name, value) if self._is_readable(name, value) else value
        found = keras.tree.flatten_with_path(value)
        leaves = [leaf for _, leaf in found]
        for index, (path, leaf) in enumerate(found[:_MOST_LEAVES]):
            leaves[index] = self._map(name + "".join(f"[{key}]" for key in path), leaf, change)
        if all(new is old for new, (_, old) in zip(leaves, found, strict=True)):
            return value
        return keras.tree.pack_sequence_as(value, leaves)

    def _is_readable(self, name: str, value: Any) -> bool:
        scene = self._scene
        if not keras.ops.is_tensor(value):
            return False
        if scene.backend.can_read(value):
            return True
        reason = "it is sparse"
        scene.session.journal.unobserved(scene.session.step, f"the tensor {name!r}", reason)
        return False

    def _send(self, place: Place, kind: str, always: bool, name: str, tensor: Any) -> Any:
        scene, axis = self._scene, _unit_axis(place.layer, tensor) if kind != "input" else None
        session, host = scene.session, scene.host
        aliases = [path + name.removeprefix(place.path) for path in place.paths[1:]]
        if always or session.may_want(kind):
            scene.send([(host.port(kind, name, place.path, axis, aliases, always), tensor)])
        if not (session.may_want(f"{kind}_grad") and _is_float(tensor)):
            return tensor
        port = host.port(f"{kind}_grad", name, place.path, axis, aliases)
        passed_on = scene.channel.intercept(port, tensor)
        if passed_on is not tensor:
            internals.copy_mask(tensor, passed_on)
        return passed_on


def _is_float(tensor: Any) -> bool:
    return "float" in str(tensor.dtype)


def _unit_axis(layer: Any, tensor: Any) -> int:
    images = getattr(tensor, "ndim", None) in (4, 5)
    usual = keras.config.image_data_format() if images else None
    return 1 if vars(layer).get("data_format", usual) == "channels_first" else -1
