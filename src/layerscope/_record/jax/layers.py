"""Marks the inputs and outputs of Flax layers and of `tap`, while JAX traces them.

A mark is a `primitives.when_differentiated`. It does nothing in a program that is not
differentiated. In one that is, it sends its tensor and that tensor's gradient through the channel.
"""

import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax

from layerscope._frameworks.jax.trees import Leaf, TreePath, is_numeric, key_name
from layerscope._record.jax import exporting, flax_modules, internals, primitives
from layerscope._record.jax.channel import JaxChannel
from layerscope._record.jax.dataflow import Dataflow
from layerscope._record.jax.registry import LayerRegistry
from layerscope._record.nested import ContainerParts, TensorWalk
from layerscope._record.session import Session
from layerscope._record.traced_passes import PassLinker, TracedPass

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _ModuleStack(threading.local):
    """The Flax modules that one thread is in the middle of calling, and their forward pass."""

    def __init__(self) -> None:
        # The running modules, by their paths in the outermost one; None for one not watched.
        self.stack: list[TreePath | None] = []
        self.tree: flax_modules.ModuleTree | None = None
        # Where the outermost module's weights lie in the watched tree.
        self.prefix: TreePath = ()
        self.site, self.linker = TracedPass(), PassLinker()
        # Outside modules, a pass lasts until one of its taps is met again.
        self.tapped: set[tuple[str, str]] = set()


class LayerMarker:
    """Puts one recording's marks on the tensors of the layers that are being traced.

    A global list holds it while the recording is open, so it holds no model, and its session only
    weakly.
    """

    def __init__(self, registry: LayerRegistry, channel: JaxChannel) -> None:
        self.dataflow = Dataflow()
        self.has_seen_layers = False
        # The layers whose outputs were marked, and those of them that were then differentiated.
        self.marked: set[str] = set()
        self.trained: set[str] = set()
        # The dropout layers that have been called, each with whether it dropped anything.
        self.dropouts: dict[str, bool] = {}
        self._registry, self._channel = registry, channel
        self._modules = _ModuleStack()
        self._guard = partial(registry.receiver.boundary.guard, "activations")

    @property
    def _session(self) -> Session:
        return self._registry.receiver.session

    def around(
        self, module: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Call a Flax module's method through ``run``, and mark its inputs and outputs."""
        modules = self._modules
        if modules.stack and modules.stack[-1] is None:
            return run(*args, **kwargs)
        outermost = not modules.stack
        path = self._guard(self._identify)(module)
        # A module's call of its own method is no call of a layer.
        layer = None
        if path is not None and (outermost or path != modules.stack[-1]):
            layer = "/".join((*modules.prefix, *path))
            entered = self._guard(self._enter)(layer, type(module), (args, kwargs), outermost)
            args, kwargs = entered or (args, kwargs)
        modules.stack.append(path)
        try:
            output = run(*args, **kwargs)
        finally:
            modules.stack.pop()
            if outermost:
                modules.tree = None
        if layer is None:
            return output
        if args and flax_modules.is_dropout(module):
            self.dropouts[layer] = output is not args[0] or self.dropouts.get(layer, False)
        marked = self._guard(self._tap)(layer, output, "activation", outermost)
        return output if marked is None else marked

    def tap(self, layer: str, value: Any, kind: str) -> Any:
        """Return a value of `layerscope.tap` with its tensors marked."""
        modules = self._modules
        if modules.tree is None:
            if not modules.tapped or (kind, layer) in modules.tapped:
                modules.site, modules.tapped = TracedPass(), set()
            modules.tapped.add((kind, layer))
        marked = self._guard(self._tap)(layer, value, kind, False)
        return value if marked is None else marked

    def place(self) -> tuple[str, TracedPass] | None:
        """Return the innermost running layer and its pass, or None if that is not recorded.

        Outside modules, the layer is named by `jax.named_scope`, and is else the whole model.
        """
        modules = self._modules
        if not modules.stack:
            layer = internals.named_scopes()
        elif (path := modules.stack[-1]) is not None:
            layer = "/".join((*modules.prefix, *path))
        else:
            return None
        self._registry.add(layer)
        return (layer, modules.site) if self._registry.chooses(layer) else None

    def _tap(self, layer: str, value: Any, kind: str, ends_pass: bool) -> Any:
        """Mark a layer's outputs, or a tapped input. ``ends_pass`` is for the outermost module."""
        self.has_seen_layers = True
        self._registry.add(layer)
        if kind == "input":
            return self._mark_inputs(layer, ((value,), {}), True)[0][0]
        marked = self._walk(layer, partial(self._mark_output, layer)).map(layer, value)
        if ends_pass:
            self._modules.linker.note_outputs(self._modules.site, _tracers_in(marked))
        return marked

    def _walk(self, layer: str, change: Callable[[str, Any], Any]) -> TensorWalk:
        receiver = self._registry.receiver
        return TensorWalk(receiver, layer, lambda _, value: is_numeric(value), change, _parts_of)

    def _identify(self, module: Any) -> TreePath | None:
        """Return a module's path in the outermost module, or None if it is not watched.

        An outermost module is recognised by its weights, and begins a new forward pass.
        """
        modules = self._modules
        if modules.tree is None:
            tree = flax_modules.module_tree_of(module)
            places = self._registry.layout.places_of(tree.leaves)
            if len(places) > 1:
                self._note_unnamed(module, "several parts of the watched tree have its weights")
            if len(places) != 1:
                return None
            modules.tree, modules.prefix = tree, places[0]
            modules.site, modules.tapped = TracedPass(places[0]), set()
            self._mark_state(places[0], tree.leaves)
        path = modules.tree.path_of(module, modules.stack[-1] or () if modules.stack else ())
        if path is None:
            self._note_unnamed(module, "it is a copy or from another model, so its path is unknown")
        return path

    def _note_unnamed(self, module: Any, reason: str) -> None:
        what = f"the activations of a {type(module).__name__}"
        advice = "; layerscope.tap can name them"
        self._session.journal.unobserved(self._session.step, what, reason + advice)

    def _enter(self, layer: str, kind: type, arguments: _Arguments, outermost: bool) -> _Arguments:
        """Register a layer whose call begins. Return its arguments, marked if wanted."""
        self._registry.add(layer, kind)
        for value in (*arguments[0], *arguments[1].values()):
            self.dataflow.add_argument(layer, value)
        if outermost:
            given = *arguments[0], *arguments[1].values()
            self._modules.linker.note_inputs(self._modules.site, given)
        wanted = self._session.may_want("input") or self._session.may_want("input_grad")
        if outermost or (wanted and self._registry.chooses(layer)):
            return self._mark_inputs(layer, arguments, outermost)
        return arguments

    def _mark_inputs(self, layer: str, arguments: _Arguments, always: bool) -> _Arguments:
        walk = self._walk(layer, partial(self._mark, "input", layer, always=always))

        def mark(key: Any, value: Any) -> Any:
            marked = walk.map(f"{layer}[{key}]", value)
            # A list or a dict stays the caller's own, since the layer may change it.
            return marked if isinstance(value, jax.Array | tuple) else value

        args, kwargs = arguments
        return (
            tuple(mark(index, value) for index, value in enumerate(args)),
            {key: mark(key, value) for key, value in kwargs.items()},
        )

    def _mark_output(self, layer: str, name: str, tensor: Any) -> Any:
        if not self.dataflow.add(name, layer, tensor) and internals.has_tangent(tensor):
            reason = "only a step under jit shows them, so dead and saturated units may be missed"
            what = "the functions between layers"
            self._session.journal.unobserved(self._session.step, what, reason)
        if not self._registry.chooses(layer):
            return tensor
        self.marked.add(layer)
        return self._mark("activation", layer, name, tensor)

    def _mark(self, kind: str, layer: str, name: str, tensor: Any, always: bool = False) -> Any:
        """Return a tensor that sends itself and its gradient, if it is differentiated."""
        channel, site = self._channel, self._modules.site
        series_of = self._registry.receiver.tensor_series

        def in_training(value: Any) -> Sequence[Any]:
            session = self._session
            self.trained.add(layer)
            if always or session.may_want(kind):
                channel.send([series_of(kind, name, layer, -1, always=always).at(site)], [value])
            # An output is always intercepted, to learn whether a backward pass reaches it.
            intercepts = kind == "activation" or session.may_want("input_grad")
            if intercepts and internals.has_tangent(value):
                target = series_of(f"{kind}_grad", name, layer, -1).at(site)
                value = channel.intercept(target, value)
            return [value]

        [marked] = self.when_differentiated(in_training, [tensor])
        # A constant stays one, since the code may branch on it.
        return marked if isinstance(tensor, jax.core.Tracer) else tensor

    def _mark_state(self, prefix: TreePath, leaves: list[Leaf]) -> None:
        """Have the module's weights and buffers sent, if this pass turns out to train them."""
        # Weights that were cast for the forward pass are not the ones being trained.
        entry_of = partial(self._registry.layout.entry, prefix)
        own = [leaf for leaf in leaves if entry_of(leaf).dtype == leaf.value.dtype]
        targets, values = self._registry.select(None, prefix, own)

        def in_training(*tensors: Any) -> Sequence[Any]:
            # With no tangent at all, they may be those of a teacher or a target network.
            if any(map(internals.has_tangent, tensors)):
                self._channel.send(targets, tensors)
            return tensors

        self.when_differentiated(in_training, values)

    def when_differentiated(
        self, in_training: Callable[..., Sequence[Any]], tensors: Sequence[Any]
    ) -> Sequence[Any]:
        """As `primitives.when_differentiated`, with ``in_training`` behind the error boundary."""
        guarded = self._guard(in_training)
        return primitives.when_differentiated(lambda *given: guarded(*given) or given, *tensors)


def _parts_of(value: Any) -> ContainerParts | None:
    """Open a container for `TensorWalk`, or return None for any other value.

    Unlike `jax.tree.map`, this keeps a dict's order, and leaves modules and random generators
    alone.
    """
    if type(value) is dict:
        return ContainerParts([*value.items()], lambda new: dict(zip(value, new, strict=True)))
    if type(value) is list or isinstance(value, tuple):
        return ContainerParts(list(enumerate(value)), getattr(value, "_make", type(value)))
    is_tree = isinstance(value, Mapping) or dataclasses.is_dataclass(value)
    if is_tree and not callable(value):
        leaves, structure = jax.tree.flatten_with_path(value)
        # One that JAX does not know is its own only leaf.
        items = [("][".join(map(key_name, keys)), leaf) for keys, leaf in leaves if keys]
        return ContainerParts(items, partial(jax.tree.unflatten, structure))
    return None


def _tracers_in(value: Any) -> list[Any]:
    members = value if isinstance(value, tuple | list) else [value]
    return [member for member in members if isinstance(member, jax.core.Tracer)]


# The markers of all open recordings. They share one set of hooks, so they can close in any order.
listening: list[LayerMarker] = []


def _listeners() -> list[LayerMarker]:
    """Return the markers to call now: none outside tracing, or while a step is exported."""
    return listening[:] if internals.is_tracing() and not exporting.is_exporting() else []


def _around(
    module: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call a Flax module's method inside the `around` of every open recording."""
    for marker in _listeners():
        run = partial(_call_through, marker, module, run)
    return run(*args, **kwargs)


def _call_through(marker: LayerMarker, module: Any, run: Any, /, *args: Any, **kwargs: Any) -> Any:
    return marker.around(module, run, args, kwargs)


_hooks = flax_modules.FlaxHooks(_around)


def listen(marker: LayerMarker) -> None:
    """Have a marker see the calls of all Flax modules and of `tap`."""
    listening.append(marker)
    _hooks.install()


def stop_listening(marker: LayerMarker) -> None:
    """Undo `listen`. The hooks on Flax go with the last marker."""
    listening.remove(marker)
    if not listening:
        _hooks.remove()


def tap(name: str, value: Any, kind: str) -> Any:
    """Return a value marked by every open recording. This is the work of `layerscope.tap`."""
    for marker in _listeners():
        value = marker.tap(name, value, kind)
    return value
