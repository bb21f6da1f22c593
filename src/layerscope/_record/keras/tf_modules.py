"""Records plain ``tf.Module`` objects through the probes for Keras layers and optimizers.

Each module gets a `LayerProxy`, which the probes treat as a layer. `CallPatch` redirects calls of
the module to its proxy during training passes, and `OpTrace` finds the operations between modules.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import MethodType
from typing import Any

import tensorflow as tf

from layerscope._errors import UnsupportedError
from layerscope._frameworks.keras.internals import part_counts
from layerscope._frameworks.keras.module_proxies import (
    LayerProxy,
    ModuleProxies,
    is_private_keras,
    modules_in,
)
from layerscope._frameworks.tensorflow import internals
from layerscope._record.adapters import check_features, keep_alive
from layerscope._record.dataflow import add_once, new_flow
from layerscope._record.keras.adapter import KerasAdapter, require_tensorflow
from layerscope._record.keras.context import KerasContext
from layerscope._record.options import Options

# Returns the function to call in place of an instance at this moment, or None for its own.
Chooser = Callable[[], Callable[..., Any] | None]


class CallPatch:
    """A descriptor that replaces one class's ``__call__`` while any of its instances is watched.

    Python looks up ``__call__`` on the class, so a single instance cannot be patched. Instances
    that are not watched get the original method.
    """

    def __init__(self, kind: Any) -> None:
        self._kind, self._own = kind, vars(kind).get("__call__")
        # By the id of each watched instance.
        self.choosers: dict[int, Chooser] = {}
        enter = internals.left_unconverted(lambda instance: self._choose(instance))

        # AutoGraph reads `__call__` from the class and needs a plain function there. Given anything
        # else, it would never convert the instance's calls again (see `converted_call` in
        # tensorflow/python/autograph/impl/api.py).
        def dispatch(instance: Any, *args: Any, **kwargs: Any) -> Any:
            return enter(instance)(*args, **kwargs)

        self._dispatch = dispatch

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self._dispatch
        # Outside a training pass, `module.__call__` is the original, which may be a tf.function
        # that the user wants to save.
        if self._substitute(instance) is None:
            return self.original(instance)
        return MethodType(self._dispatch, instance)

    def original(self, instance: Any) -> Any:
        """Return the instance's unpatched ``__call__``, bound to it."""
        if self._own is None:
            inherited: Any = super(self._kind, instance)
            return inherited.__call__
        return self._own.__get__(instance, type(instance))

    def remove(self, instance: Any, chooser: Chooser) -> None:
        """Stop redirecting an instance, and restore the class if that was the last one."""
        if self.choosers.get(id(instance)) is chooser:
            del self.choosers[id(instance)]
        if self.choosers or vars(self._kind).get("__call__") is not self:
            return
        if self._own is None:
            delattr(self._kind, "__call__")
        else:
            self._kind.__call__ = self._own

    def _substitute(self, instance: Any) -> Callable[..., Any] | None:
        chooser = self.choosers.get(id(instance))
        return chooser() if chooser else None

    def _choose(self, instance: Any) -> Callable[..., Any]:
        return self._substitute(instance) or internals.converted(self.original(instance))


def patch_call(instance: Any, chooser: Chooser) -> CallPatch:
    """Redirect calls of an instance to whatever ``chooser()`` returns, unless that is None."""
    kind: Any = type(instance)
    call_patch = vars(kind).get("__call__")
    if not isinstance(call_patch, CallPatch):
        call_patch = kind.__call__ = CallPatch(kind)
    call_patch.choosers[id(instance)] = chooser
    return call_patch


# Operations that only move or convert values, and so are skipped in the dataflow.
_TRANSPARENT = {"Identity", "IdentityN", "Reshape", "Transpose", "Squeeze", "ExpandDims", "Cast"}
_TORCH_NAMES = {"AddV2": "Add", "BiasAdd": "Add", "MatMul": "Mm", "RealDiv": "Div"}


class OpTrace:
    """Follows a pass's operations, to learn which make and which use each module's output.

    A Keras layer names its activation function, but that of a module shows only in its operations.
    """

    def __init__(self) -> None:
        # By id: a tensor, the operation that made it, and its records as a module's output.
        self._known: dict[int, tuple[Any, str, list[dict[str, Any]]]] = {}

    def see(self, operation: str, inputs: Any, _: Any, outputs: Iterable[Any]) -> None:
        """Note one operation. This is the callback for ``internals.seeing_operations``."""
        operation = _TORCH_NAMES.get(operation, operation)
        if operation in _TRANSPARENT:
            for source, output in zip(inputs, outputs, strict=False):
                if id(source) in self._known:
                    self._known[id(output)] = output, *self._known[id(source)][1:]
            return
        # This skips the recorder's own operations, which are never on the tape.
        if not internals.is_taped():
            return
        for source in inputs:
            for flow in self._known[id(source)][2] if id(source) in self._known else ():
                add_once(flow["ops"], operation)
        self._known.update({id(output): (output, operation, []) for output in outputs})

    def flow_of(self, output: Any) -> dict[str, Any] | None:
        """Return a dataflow record for an output, to which later operations on it are added."""
        if not isinstance(output, tf.Tensor) or id(output) not in self._known:
            return None
        _, operation, flows = self._known[id(output)]
        flows.append(new_flow(operation))
        return flows[-1]


_PRIVATE_KERAS = (
    "layerscope records keras and tf_keras, but {} is from tensorflow.python.keras, which is "
    "private to TensorFlow. Import the layers from tf_keras instead."
)


class TensorFlowAdapter(KerasAdapter):
    """Checks the ``tf.Module`` objects given to ``watch``, and starts recording them."""

    def __init__(self, models: Mapping[str, Any], optimizer: Any, options: Options) -> None:
        for model in models.values():
            if (old := next(filter(is_private_keras, modules_in(model)), None)) is not None:
                whose = "this" if old is model else f"this {type(model).__name__}'s"
                raise UnsupportedError(_PRIVATE_KERAS.format(f"{whose} {type(old).__name__}"))
        require_tensorflow("A tf.Module")
        self._modules = _ModuleProbes()
        proxies = {name: self._modules.proxies.of(model, name) for name, model in models.items()}
        super().__init__(proxies, optimizer, options, internals.MODULES)
        self.roots = list(models.values())

    def describe(self) -> dict[str, Any]:
        """Return the run's metadata, which names TensorFlow as the framework."""
        found = super().describe() | {"framework": "tensorflow"}
        del found["backend"]
        return found | {"framework_version": str(tf.__version__)}

    def _attach(self, context: KerasContext) -> None:
        super()._attach(context)
        check_features(context.session, internals.OPERATIONS)
        self._modules.attach(context)


class _ModuleProbes:
    """Redirects the calls of modules to their proxies, and so to the probes, in training passes."""

    def __init__(self) -> None:
        self.proxies = ModuleProxies(self._run)
        self._call_patches: dict[LayerProxy, CallPatch] = {}
        self._flows: dict[LayerProxy, dict[str, Any] | None] = {}
        self._op_trace: OpTrace | None = None

    def attach(self, context: KerasContext) -> None:
        """Patch every module that is known now, and each that is found later."""
        self._context = context
        context.on_layer.append(self._patch)
        for layer in list(self.proxies.layers.values()):
            self._patch(layer)

    def _patch(self, layer: Any) -> None:
        if not isinstance(layer, LayerProxy):
            return
        context, module = self._context, layer.module
        context.undo.callback(keep_alive(module, self))
        if is_private_keras(module):  # It was created after `watch`, which would have refused it.
            what = f"the activations of a {type(module).__name__}"
            reason = "it is from tensorflow.python.keras"
            context.session.journal.unobserved(context.session.step, what, reason)
        elif callable(module):
            # The class holds the chooser, which must not keep the module or the recorder alive.
            chooser = partial(_choose_weakly, weakref.ref(self), weakref.ref(layer))
            self._call_patches[layer] = call_patch = patch_call(module, chooser)
            context.undo.callback(call_patch.remove, module, chooser)

    def choose(self, layer: LayerProxy) -> Callable[..., Any] | None:
        """Return the proxy's ``call`` in a training pass, and None at any other time."""
        context, thread_state = self._context, self._context.thread_state
        trains = not thread_state.suppressed and (
            thread_state.current is not None or internals.is_taped()
        )
        return layer.call if trains and context.is_on() else None

    def _run(self, layer: LayerProxy, args: Any, kwargs: Any) -> Any:
        """Run the module's real ``__call__``. The probes are wrapped around this."""
        call = self._call_patches[layer].original(layer.module)
        if isinstance(call, tf.types.experimental.PolymorphicFunction) and layer not in self._flows:
            self._context.guard("a module's parts", self._build)(call, args, kwargs)
        run = partial(internals.converted(call), *args, **kwargs)
        outputs = run() if layer in self._flows else self._trace_first_call(layer, run)
        current, entry = self._context.thread_state.current, self._context.layers.get(id(layer))
        if (flow := self._flows[layer]) and current and entry:
            current.dataflow.outputs.setdefault(entry.path, flow)
        return outputs

    def _build(self, function: Any, args: Any, kwargs: Any) -> None:
        """Trace a module's ``tf.function`` unrecorded, so that the parts it creates can get
        probes.
        """
        context = self._context
        context.thread_state.suppressed = True
        try:
            with internals.untaped():
                function.get_concrete_function(*args, **kwargs)
        finally:
            context.thread_state.suppressed = False
        context.refresh()

    def _trace_first_call(self, layer: LayerProxy, run: Callable[[], Any]) -> Any:
        """Make a module's first call, and note which operations make and use its output."""
        if (op_trace := self._op_trace) is not None:
            outputs = run()
        else:
            op_trace = self._op_trace = OpTrace()
            see = self._context.guard("the model's layout", op_trace.see)
            try:
                with internals.seeing_operations(see):
                    outputs = run()
            finally:
                self._op_trace = None
        self._flows[layer] = op_trace.flow_of(outputs)
        self._context.guard("a module's parts", self._record_new_parts)(layer)
        return outputs

    def _record_new_parts(self, layer: LayerProxy) -> None:
        """Find and send any variables that a module created in its first call."""
        context = self._context
        entry = context.layers.get(id(layer))
        if entry and entry.part_counts != part_counts(layer):
            context.refresh()
        if context.thread_state.current:
            context.send_variables(context.thread_state.current)


def _choose_weakly(
    modules: weakref.ref[_ModuleProbes], layer: weakref.ref[LayerProxy]
) -> Callable[..., Any] | None:
    owner, proxy = modules(), layer()
    return owner.choose(proxy) if owner and proxy else None
