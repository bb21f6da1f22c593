"""Every use of TensorFlow's private API.

Each `Feature` here lists the private names that one part of recording needs, so a version of
TensorFlow that lacks one loses only that part. Source files that are named below are under
``tensorflow/python/``. The tests in ``tests/record/tensorflow`` exercise every function.
"""

import re
import secrets
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from itertools import count
from typing import Any

import tensorflow as tf
from numpy.typing import NDArray

from layerscope._frameworks.private_names import Feature, find

_EAGER, _OPS = "tensorflow.python.eager", "tensorflow.python.ops"
_FUNCTIONS, _FRAMEWORK = f"{_EAGER}.polymorphic_function", "tensorflow.python.framework"

GRAPHS = Feature(
    "TensorFlow",
    "the model's tensors",
    f"{_EAGER}.record:stop_recording",
    f"{_EAGER}.record:could_possibly_record",
    f"{_EAGER}.record:record_operation",
    f"{_EAGER}.context:eager_mode",
    "tensorflow.python.saved_model.save_context:in_save_context",
    f"{_OPS}.control_flow_util:GraphOrParentsInXlaContext",
    f"{_OPS}.resource_variable_ops:ResourceVariable",
    f"{_OPS}.script_ops:_py_funcs.insert",
)
(
    _stop_recording,
    _could_record,
    _record_operation,
    _eager_mode,
    _in_save_context,
    _in_xla_context,
    _resource_variable,
    _register_callback,
) = map(GRAPHS.need, GRAPHS.names)

MODULES = Feature(
    "TensorFlow",
    "the parts of a tf.Module",
    "tensorflow:Module._TF_MODULE_IGNORED_PROPERTIES",
    "tensorflow:__internal__.autograph.control_status_ctx",
    "tensorflow:__internal__.autograph.tf_convert",
)
OPERATIONS = Feature(
    "TensorFlow",
    "the functions between modules",
    f"{_FRAMEWORK}.op_callbacks:add_op_callback",
    f"{_FRAMEWORK}.op_callbacks:remove_op_callback",
)
_add_op_callback, _remove_op_callback = map(OPERATIONS.need, OPERATIONS.names)

EARLIER_TRACES = Feature(
    "TensorFlow",
    "a tf.function that was traced before watch",
    f"{_FUNCTIONS}.polymorphic_function:Function",
    f"{_FRAMEWORK}.auto_control_deps_utils:get_read_only_resource_input_indices_graph",
)
_Function, _read_only_inputs = map(EARLIER_TRACES.need, EARLIER_TRACES.names)

SEPARATE_TRACES = Feature(
    "TensorFlow",
    "a forward pass that is a tf.function of its own, if validation calls it first",
    f"{_FUNCTIONS}.function_context:make_function_context",
    f"{_FUNCTIONS}.function_context:function_cache.FunctionContext.context",
)
# The module and name of the function that makes a part of the cache key of each trace.
TRACE_CONTEXT = find(f"{_FUNCTIONS}.function_context"), "make_function_context"

SIGNATURES = Feature(
    "TensorFlow",
    "a training step in a way that lets it be a SavedModel's signature",
    "tensorflow.python.saved_model.signature_serialization:_get_signature",
    *EARLIER_TRACES.names[:1],
)
# The module and name of the function that picks the concrete function to save as a signature.
SIGNATURE = find("tensorflow.python.saved_model.signature_serialization"), "_get_signature"

# The function from which TensorFlow calls each Python callback of a graph, or None.
CALLBACK_CALLER = find(f"{_OPS}.script_ops:FuncRegistry.__call__")


@cache
def rehearse() -> None:
    """Trace a tiny function that uses this module's graph helpers, as a check that they work.

    If a private attribute is missing, `GRAPHS` is turned off now and not in the middle of training.
    """
    if not GRAPHS.works:
        return

    def step() -> None:
        given = before_each_call(lambda: tf.constant(0.0), tf.TensorSpec(()), step)
        with kept_in_order(), variables_held_for([call_host(lambda _: [], [variable.value()])]):
            variable.assign(on_gradient(given, lambda gradient: gradient))

    with GRAPHS.attempt(), tf.init_scope():
        view(tf.constant(0.0))
        variable = lone_variable(tf.float32, ())
        tf.function(step, autograph=False).get_concrete_function()


def untaped() -> AbstractContextManager[None]:
    """Return a context in which no ``GradientTape`` records operations."""
    manager: AbstractContextManager[None] = _stop_recording()
    return manager


def eagerly() -> AbstractContextManager[None]:
    """Return a context in which operations run eagerly, even while a function is traced."""
    manager: AbstractContextManager[None] = _eager_mode()
    return manager


def is_taped() -> bool:
    """Return whether a ``GradientTape`` is recording."""
    return bool(_could_record())


def is_saving() -> bool:
    """Return whether a SavedModel is being written."""
    return bool(_in_save_context())


def is_under_xla() -> bool:
    """Return whether the graph that is being traced will be compiled by XLA."""
    return not tf.executing_eagerly() and _in_xla_context(tf.compat.v1.get_default_graph())


def function_in_trace() -> Any:
    """Return the graph of the innermost ``tf.function`` that is being traced, or None.

    The graphs of loops and branches inside it are skipped.
    """
    if not tf.inside_function() or tf.executing_eagerly():
        return None
    graph = tf.compat.v1.get_default_graph()
    while getattr(graph, "is_control_flow_graph", False) and graph.outer_graph.building_function:
        graph = graph.outer_graph
    return graph


def view(tensor: Any) -> NDArray[Any]:
    """Return an eager tensor as a NumPy array, which on the CPU shares its memory."""
    array: NDArray[Any] = tensor._numpy()[...]
    return array


def lone_variable(dtype: Any, shape: Sequence[int | None]) -> Any:
    """Create a variable of zeros that no strategy mirrors and no ``tf.function`` tracks."""
    with tf.init_scope():
        zeros = tf.zeros([length or 0 for length in shape], dtype)
        return _resource_variable(zeros, trainable=False, shape=shape, name="layerscope")


def call_host(function: Callable[..., list[Any]], tensors: Sequence[Any]) -> Any:
    """Add a graph operation that calls a Python function with eager tensors, and return it.

    The function must return ``[]``. Unlike ``tf.py_function`` (``ops/script_ops.py``), this keeps
    no tape for a backward pass, and costs a third less.
    """
    _keep_with_graph(function)  # `FuncRegistry` holds it only weakly.
    token = _register_callback(function)
    with tf.device("CPU:0"):
        return tf.raw_ops.EagerPyFunc(input=tensors, token=token, Tout=[], name="layerscope")


def _keep_with_graph(value: object) -> None:
    """Keep a value alive for as long as the current graph is."""
    graph = tf.compat.v1.get_default_graph()
    graph._layerscope_kept = getattr(graph, "_layerscope_kept", [])
    graph._layerscope_kept.append(value)


# One gradient function serves all uses. `tf.custom_gradient` registers a new one for each use and
# never removes it (ops/custom_gradient.py), which would keep that graph's variables alive.
_GRADIENT = f"Layerscope{secrets.token_hex(4)}"
_backwards: weakref.WeakValueDictionary[int, Callable[[Any], Any]] = weakref.WeakValueDictionary()
_numbers = count()


@tf.RegisterGradient(_GRADIENT)  # type: ignore[untyped-decorator]
def _differentiate(operation: Any, gradient: Any) -> Any:
    """Pass a gradient through the function that `on_gradient` registered for this operation."""
    number = re.search(r"layerscope_(\d+)", operation.name)
    backward = _backwards.get(int(number[1])) if number else None
    return backward(gradient) if backward else gradient


def on_gradient(tensor: Any, backward: Callable[[Any], Any]) -> Any:
    """Return an identity of ``tensor`` whose gradient is passed through ``backward``."""
    with untaped():
        if tf.executing_eagerly():
            same = tf.identity(tensor)
        else:
            _backwards[number := next(_numbers)] = backward
            _keep_with_graph(backward)
            with tf.compat.v1.get_default_graph().gradient_override_map({"Identity": _GRADIENT}):
                same = tf.raw_ops.Identity(input=tensor, name=f"layerscope_{number}")
    _record_operation("Layerscope", [same], [tensor], lambda gradient: [backward(gradient)])
    return same


def before_each_call(provide: Callable[[], Any], spec: Any, key: object) -> Any:
    """Return a graph input whose value ``provide()`` computes in Python before each call.

    This extends ``FuncGraph.capture_call_time_value`` (``framework/func_graph.py``) to a function
    that is called from another. Calls with the same ``key`` share one input.
    """
    graph = function_in_trace()
    with graph.as_default():
        placeholder = graph.capture_call_time_value(provide, spec, key=key)

    # This replaces TensorFlow's own closure. In a calling graph, that one would add the input to
    # the innermost graph, and a loop's condition cannot take such an input.
    def value() -> list[Any]:
        return [provide() if tf.executing_eagerly() else before_each_call(provide, spec, key)]

    value.output_spec = spec  # type: ignore[attr-defined]
    graph.function_captures.add_or_replace(key, value, placeholder, spec, is_by_ref=True)
    return placeholder


def is_bare_backward() -> bool:
    """Return whether the current graph is the backward function of a whole ``tf.function``.

    TensorFlow builds one when a tape outside the function differentiates it (see
    ``_BACKWARD_PREFIX`` in ``eager/polymorphic_function/concrete_function.py``). Such a graph runs
    only the operations that its results depend on, and cannot use `before_each_call`.
    """
    graph = function_in_trace()
    return graph is not None and graph.name.startswith("__backward_")


@contextmanager
def kept_in_order() -> Iterator[list[Any]]:
    """Make the operations in this block run after those of the previous such block.

    Yields a list, which holds the block's stateful operations once it has ended.
    """
    graph, made = tf.compat.v1.get_default_graph(), list[Any]()
    start = len(graph.get_operations())
    with tf.control_dependencies(getattr(graph, "_layerscope_latest", [])):
        yield made
    made += [operation for operation in graph.get_operations()[start:] if operation._is_stateful]
    if made:
        graph._layerscope_latest = made


@contextmanager
def variables_held_for(readers: Sequence[Any]) -> Iterator[None]:
    """Make the block's operations on variables wait until ``readers`` have read those variables.

    ``tf.control_dependencies`` would delay all other operations too, and prevent their fusion.
    """
    if not readers:
        yield
        return
    graph = readers[0].graph
    start = len(graph.get_operations())
    yield
    handles = {
        id(source)
        for reader in readers
        for tensor in reader.inputs
        for source in tensor.op.inputs
        if source.dtype == tf.resource
    }
    for operation in graph.get_operations()[start:]:
        if not handles.isdisjoint(map(id, operation.inputs)):
            operation._add_control_inputs(readers)


def keyed(
    key: Callable[[], object], make_context: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Wrap the function in `TRACE_CONTEXT`, adding ``key()`` to the cache key of every trace.

    A key of None adds nothing.
    """
    found, extra = make_context(*args, **kwargs), key()
    return found if extra is None else found._replace(context=(found.context, extra))


def left_unconverted(function: Any) -> Any:
    """Mark a function so that AutoGraph does not rewrite it, and return it.

    Unlike ``do_not_convert``, this leaves AutoGraph on for what the function calls. See
    ``autograph_artifact`` in ``autograph/impl/api.py``.
    """
    function.autograph_info__ = None
    return function


def converted(function: Any, by_default: bool = False) -> Any:
    """Return the function as AutoGraph would convert it if the user's code had called it.

    With ``by_default``, it is also converted where AutoGraph is neither on nor off.
    """
    if tf.executing_eagerly() or isinstance(function, tf.types.experimental.PolymorphicFunction):
        return function
    autograph = tf.__internal__.autograph
    status = autograph.control_status_ctx()
    return left_unconverted(autograph.tf_convert(function, status, convert_by_default=by_default))


@contextmanager
def seeing_operations(see: Callable[..., None]) -> Iterator[None]:
    """Call ``see(type, inputs, attributes, outputs)`` for each operation in the block."""

    def callback(*arguments: Any, graph: Any = None, **_: Any) -> Any:
        if arguments[3] is not None:
            see(*arguments[:4])
        # In a graph, None would undo an earlier callback's change to the outputs.
        return None if graph is None else arguments[3]

    if not OPERATIONS.works:
        yield
        return
    _add_op_callback(callback)
    try:
        yield
    finally:
        _remove_op_callback(callback)


def attributes(module: Any) -> dict[str, Any]:
    """Return the attributes of a ``tf.Module``, without TensorFlow's own bookkeeping."""
    MODULES.require()
    ignored = module._TF_MODULE_IGNORED_PROPERTIES
    return {name: value for name, value in vars(module).items() if name not in ignored}


def functions_among(objects: Iterable[Any]) -> list[Any]:
    """Return the ``tf.function`` objects among these."""
    # `isinstance` would trigger the import of lazy modules, and raise on dead weak proxies.
    return [found for found in objects if type(found) is _Function]


def changed_by(trace: Any) -> list[Any]:
    """Return the captured resources that a concrete function may write to."""
    graph = trace.graph
    read_only = _read_only_inputs(graph)
    first = len(graph.inputs) - len(graph.internal_captures) - len(graph.deferred_internal_captures)
    return [t for index, t in enumerate(graph.external_captures, first) if index not in read_only]


def traces_of(function: Any) -> Iterator[Any]:
    """Yield the concrete functions that a ``tf.function`` has cached, without tracing any."""
    yield from function._function_cache.values()


def forget_traces(function: Any) -> None:
    """Empty the cache of a ``tf.function``, so that its next call traces it again."""
    function._function_cache.clear()


class HiddenVariable:
    """A variable that both graphs and Python can read and write, through raw operations.

    No model, checkpoint, distribution strategy or ``tf.function`` tracks it, so using it inside the
    user's step changes nothing that they save.
    """

    def __init__(self, dtype: Any, shape: tuple[int | None, ...]) -> None:
        self._dtype, self._variable = dtype, lone_variable(dtype, shape)

    @property
    def handle(self) -> Any:
        """The variable's resource handle, captured by the ``tf.function`` that is being traced.

        It is captured there, and not only in a loop or branch inside, because the gradient of a
        loop or branch can capture only what the enclosing function has.
        """
        graph = function_in_trace()
        if graph is None:
            return self._variable.handle
        with graph.as_default():
            return graph.capture(self._variable.handle)

    def read(self) -> Any:
        return tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self._dtype)

    def assign(self, value: Any) -> None:
        value = tf.convert_to_tensor(value, self._dtype)
        tf.raw_ops.AssignVariableOp(resource=self.handle, value=value)

    def length(self) -> Any:
        """Return the size of the first axis, as a tensor."""
        return tf.raw_ops.VariableShape(input=self.handle, out_type=tf.int64)[0]

    def set_rows(self, places: Any, rows: Any) -> None:
        """Overwrite the rows with these indices."""
        tf.raw_ops.ResourceScatterNdUpdate(ref=self.handle, indices=places[:, None], updates=rows)
