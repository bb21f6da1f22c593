"""Marks what goes into and out of layers. A mark does nothing unless it is differentiated."""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax

from layerscope._frameworks.jax import flax_modules, internals, primitives
from layerscope._frameworks.jax.channel import JaxChannel, is_numeric
from layerscope._frameworks.jax.dataflow import Survey
from layerscope._frameworks.jax.inventory import Inventory
from layerscope._frameworks.jax.trees import Leaf, Path, key_name

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_MOST_ITEMS = 256


class _Calls(threading.local):
    def __init__(self) -> None:
        # The modules that are running, by their paths in the family; None for a stranger.
        self.stack: list[Path | None] = []
        self.family: flax_modules.Family | None = None
        self.prefix: Path = ()


class Layers:
    def __init__(self, inventory: Inventory, channel: JaxChannel) -> None:
        self.survey = Survey()
        self.has_seen_layers = False
        # The layers whose outputs were marked, and those of them that were then differentiated.
        self.marked: set[str] = set()
        self.trained: set[str] = set()
        self._inventory, self._channel = inventory, channel
        self._session = inventory.receiver.session
        self._calls = _Calls()
        self._guard = partial(self._session.boundary.guard, "activations")

    def around(
        self, module: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        calls = self._calls
        if calls.stack and calls.stack[-1] is None:
            return run(*args, **kwargs)
        outermost = not calls.stack
        path = self._guard(self._identify)(module)
        # A module's call of its own method is no call of a layer.
        layer = None
        if path is not None and (outermost or path != calls.stack[-1]):
            layer = "/".join((*calls.prefix, *path))
            entered = self._guard(self._enter)(layer, type(module), (args, kwargs), outermost)
            args, kwargs = entered or (args, kwargs)
        calls.stack.append(path)
        try:
            output = run(*args, **kwargs)
        finally:
            calls.stack.pop()
            if outermost:
                calls.family = None
        return output if layer is None else self.tap(layer, output, "activation")

    def tap(self, layer: str, value: Any, kind: str) -> Any:
        marked = self._guard(self._tap)(layer, value, kind)
        return value if marked is None else marked

    def _tap(self, layer: str, value: Any, kind: str) -> Any:
        self.has_seen_layers = True
        self._inventory.add(layer)
        if kind == "input":
            return self._mark_inputs(layer, ((value,), {}), True)[0][0]
        return _map_arrays(partial(self._mark_output, layer), value, layer)

    def _identify(self, module: Any) -> Path | None:
        calls = self._calls
        if calls.family is None:
            family = flax_modules.family_of(module)
            places = self._inventory.layout.places_of(family.leaves)
            if len(places) > 1:
                self._note_unnamed(module, "several parts of the watched tree have its weights")
            if len(places) != 1:
                return None
            calls.family, calls.prefix = family, places[0]
            self._mark_state(places[0], family.leaves)
        path = calls.family.path_of(module, calls.stack[-1] or () if calls.stack else ())
        if path is None:
            self._note_unnamed(module, "it is a copy or a stranger, whose path cannot be told")
        return path

    def _note_unnamed(self, module: Any, reason: str) -> None:
        what = f"the activations of a {type(module).__name__}"
        advice = "; layerscope.tap can name them"
        self._session.journal.unobserved(self._session.step, what, reason + advice)

    def _enter(self, layer: str, kind: type, arguments: _Arguments, outermost: bool) -> _Arguments:
        self._inventory.add(layer, kind)
        for value in (*arguments[0], *arguments[1].values()):
            self.survey.add_argument(layer, value)
        wanted = self._session.may_want("input") or self._session.may_want("input_grad")
        if outermost or (wanted and self._inventory.chooses(layer)):
            return self._mark_inputs(layer, arguments, outermost)
        return arguments

    def _mark_inputs(self, layer: str, arguments: _Arguments, always: bool) -> _Arguments:
        def mark(key: Any, value: Any) -> Any:
            each = partial(self._mark, "input", layer, always=always)
            marked = _map_arrays(each, value, f"{layer}[{key}]")
            # A list or a dict stays the caller's own, since the layer may change it.
            return marked if isinstance(value, jax.Array | tuple) else value

        args, kwargs = arguments
        return (
            tuple(mark(index, value) for index, value in enumerate(args)),
            {key: mark(key, value) for key, value in kwargs.items()},
        )

    def _mark_output(self, layer: str, name: str, tensor: Any) -> Any:
        if not self.survey.add(name, layer, tensor) and internals.has_tangent(tensor):
            reason = "only a step under jit shows them, so dead and saturated units may be missed"
            what = "the functions between layers"
            self._session.journal.unobserved(self._session.step, what, reason)
        if not self._inventory.chooses(layer):
            return tensor
        self.marked.add(layer)
        return self._mark("activation", layer, name, tensor)

    def _mark(self, kind: str, layer: str, name: str, tensor: Any, always: bool = False) -> Any:
        channel, session, port = self._channel, self._session, self._inventory.receiver.port

        def in_training(value: Any) -> Sequence[Any]:
            self.trained.add(layer)
            if always or session.may_want(kind):
                channel.send([port(kind, name, layer, -1, always=always)], [value])
            if session.may_want(f"{kind}_grad") and internals.has_tangent(value):
                value = channel.intercept(port(f"{kind}_grad", name, layer, -1), value)
            return [value]

        [marked] = self._when_differentiated(in_training, [tensor])
        # A constant stays one, since the code may branch on it.
        return marked if isinstance(tensor, jax.core.Tracer) else tensor

    def _mark_state(self, prefix: Path, leaves: list[Leaf]) -> None:
        # Weights that were cast for the forward pass are not the ones being trained.
        entry_of = partial(self._inventory.layout.entry, prefix)
        own = [leaf for leaf in leaves if entry_of(leaf).dtype == leaf.value.dtype]
        ports, values = self._inventory.select(None, prefix, own)

        def in_training(*tensors: Any) -> Sequence[Any]:
            # With no tangent at all, they may be those of a teacher or a target network.
            if any(map(internals.has_tangent, tensors)):
                self._channel.send(ports, tensors)
            return tensors

        self._when_differentiated(in_training, values)

    def _when_differentiated(
        self, in_training: Callable[..., Sequence[Any]], tensors: Sequence[Any]
    ) -> Sequence[Any]:
        guarded = self._guard(in_training)
        return primitives.when_differentiated(lambda *given: guarded(*given) or given, *tensors)


def _map_arrays(function: Callable[[str, Any], Any], value: Any, name: str) -> Any:
    """Unlike `jax.tree.map`, keep a dict's order, and leave modules and generators alone."""
    if is_numeric(value):
        return function(name, value)
    if type(value) is dict:
        return {key: _map_arrays(function, item, f"{name}[{key}]") for key, item in value.items()}
    if (type(value) is list or isinstance(value, tuple)) and len(value) <= _MOST_ITEMS:
        items = [_map_arrays(function, item, f"{name}[{n}]") for n, item in enumerate(value)]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return getattr(value, "_make", type(value))(items)
    elif dataclasses.is_dataclass(value) and not callable(value):

        def visit(keys: Any, leaf: Any) -> Any:
            suffix = "".join(f"[{key_name(key)}]" for key in keys)
            return function(name + suffix, leaf) if is_numeric(leaf) else leaf

        return jax.tree.map_with_path(visit, value)
    return value


# Of every open recording. One set of hooks serves them all, whatever order they close in.
listening: list[Layers] = []


def _around(
    module: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    for layers in listening if internals.is_tracing() else ():
        run = partial(_call_through, layers, module, run)
    return run(*args, **kwargs)


def _call_through(layers: Layers, module: Any, run: Any, /, *args: Any, **kwargs: Any) -> Any:
    return layers.around(module, run, args, kwargs)


_hooks = flax_modules.Hooks(_around)


def listen(layers: Layers) -> None:
    listening.append(layers)
    _hooks.install()


def stop_listening(layers: Layers) -> None:
    listening.remove(layers)
    if not listening:
        _hooks.remove()


def tap(name: str, value: Any, kind: str) -> Any:
    for layers in listening if internals.is_tracing() else ():
        value = layers.tap(name, value, kind)
    return value
