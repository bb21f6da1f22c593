"""What differs in Keras 2 (``tf_keras``), and every use of its private API.

Nothing here imports Keras 2, since only a program that has done so can have its objects. Source
files that are named below are under ``tf_keras/src/``.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from layerscope._frameworks.identify import is_a
from layerscope._frameworks.private_names import Feature

PACKAGE = "tf_keras"
# The public classes that Keras 2 has under other names, or in two kinds.
_OWN_NAMES = {
    "optimizers.Optimizer": ("optimizers.Optimizer", "optimizers.legacy.Optimizer"),
    "optimizers.LossScaleOptimizer": ("mixed_precision.LossScaleOptimizer",),
    "optimizers.Adam": ("optimizers.Adam", "optimizers.AdamW", "optimizers.legacy.Adam"),
    "optimizers.Nadam": ("optimizers.Nadam", "optimizers.legacy.Nadam"),
    "optimizers.Lamb": (),
    "layers.GroupQueryAttention": (),
}
_STATE_NAMES = {"m": "momentum", "v": "velocity", "vhat": "velocity_hat"}
# How the names of the graphs end in which layers are called only to build them.
_SHAPE_GRAPHS = ("_scratch_graph", "build_graph", "keras_graph")
# The methods of an optimizer that clip the gradients, and that then change the weights.
_STAGES = "_clip_gradients", "_internal_apply_gradients"
_LEGACY_STAGES = "_transform_gradients", "_distributed_apply"


def _sample_objects() -> SimpleNamespace:
    return SimpleNamespace(Layer=sys.modules[PACKAGE].layers.Layer(name="layerscope"))


PARTS = Feature(
    "Keras 2",
    "the model's layers and weights",
    "Layer._self_tracked_trackables",
    "Layer._flatten_modules",
    "Layer._trainable_weights",
    "Layer._non_trainable_weights",
    "Layer._should_use_autograph",
    sample=_sample_objects,
)
OPTIMIZERS = Feature(
    "Keras 2",
    "gradients and updates",
    *(f"{PACKAGE}:optimizers.Optimizer.{name}" for name in (*_STAGES, "_var_key")),
    *(
        f"{PACKAGE}:optimizers.legacy.Optimizer.{name}"
        for name in (*_LEGACY_STAGES, "_create_all_weights", "_decayed_lr")
    ),
)


def classes(name: str) -> tuple[type, ...]:
    """Return Keras 2's classes for one of Keras 3, such as "layers.RNN", if it is imported."""
    package = sys.modules.get(PACKAGE)
    if package is None:
        return ()
    return tuple(attrgetter(own)(package) for own in _OWN_NAMES.get(name, [name]))


def is_layer(value: Any) -> bool:
    """Tell whether a value is a layer or a model of Keras 2. Its metrics do not count."""
    is_metric = isinstance(value, classes("metrics.Metric"))
    return isinstance(value, classes("layers.Layer")) and not is_metric


def is_optimizer(value: Any) -> bool:
    return isinstance(value, classes("optimizers.Optimizer"))


def is_legacy(optimizer: Any) -> bool:
    return isinstance(optimizer, classes("optimizers.legacy.Optimizer"))


def is_variable(value: Any) -> bool:
    """Tell whether a value is a bare ``tf.Variable``, which is what Keras 2's layers hold."""
    return is_a(value, "tensorflow", "Variable")


def backend() -> Any:
    """Return the module whose functions Keras 2's layers and losses call, or None."""
    return sys.modules.get(f"{PACKAGE}.src.backend")


def infers_shapes() -> bool:
    """Tell whether Keras 2 is calling layers only to build them. See engine/base_layer.py."""
    if PACKAGE not in sys.modules or (tf := sys.modules["tensorflow"]).executing_eagerly():
        return False
    graph = tf.compat.v1.get_default_graph()
    while graph is not None and graph.building_function:
        if graph.name.endswith(_SHAPE_GRAPHS):
            return True
        graph = graph.outer_graph
    return False


def uses_autograph(layer: Any) -> bool:
    """Tell whether Keras 2 has AutoGraph rewrite this layer's ``call``."""
    return is_layer(layer) and bool(layer._should_use_autograph())


def children(layer: Any) -> list[Any]:
    return list(filter(is_layer, layer._flatten_modules(recursive=False, include_self=False)))


def own_variables(layer: Any, trainable: bool) -> list[Any]:
    """Return a layer's weights or its buffers, with those of the plain modules that it holds."""
    found = list(layer._trainable_weights if trainable else layer._non_trainable_weights)
    for module in layer._flatten_modules(recursive=False, include_self=False):
        if not is_layer(module):
            found += module.trainable_variables if trainable else module.non_trainable_variables
    # A lookup layer lists its table among them.
    return list({id(each): each for each in found if is_variable(each)}.values())


def part_counts(layer: Any) -> tuple[int, int, int]:
    return len(children(layer)), len(layer._trainable_weights), len(layer._non_trainable_weights)


def variable_name(variable: Any) -> str:
    """Return "kernel" for ``model/dense/kernel:0``."""
    return str(variable.name).rpartition("/")[2].partition(":")[0]


def uncast(variable: Any) -> Any:
    """Return the variable inside an ``AutoCastVariable``, which in a layer reads as 16 bits."""
    is_cast = is_a(variable, f"{PACKAGE}.src.mixed_precision.autocast_variable", "AutoCastVariable")
    return variable._variable if is_cast else variable


def stages_of(worker: Any) -> tuple[str, str]:
    """Return the names of the methods of an optimizer that clip, and that change the weights."""
    return _LEGACY_STAGES if is_legacy(worker) else _STAGES


def build(optimizer: Any, pairs: Sequence[tuple[Any, Any]], name: str | None) -> None:
    """Create an optimizer's state as ``apply_gradients`` would, under the same names."""
    tf, worker = sys.modules["tensorflow"], getattr(optimizer, "inner_optimizer", optimizer)
    if is_legacy(worker):
        with tf.name_scope(worker._name), tf.init_scope():
            worker._create_all_weights([v for gradient, v in pairs if gradient is not None])
        return
    scope = name or worker.name or "optimizer"
    with tf.name_scope(scope) if worker is optimizer else nullcontext(), tf.init_scope():
        optimizer.build([variable for _, variable in pairs])


def settings_of(worker: Any) -> dict[str, Any]:
    """Return the settings that a legacy optimizer keeps aside, as numbers where they can be."""
    settings = vars(worker).get("_hyper", {}) if is_legacy(worker) else {}
    if not settings:
        return {}
    with sys.modules["tensorflow"].init_scope():
        return {key: float(v.numpy()) if is_variable(v) else v for key, v in settings.items()}


def current_rate(worker: Any) -> Any:
    """Return the learning rate of the update that is about to be made."""
    if is_legacy(worker):
        return worker._decayed_lr("float32") if "learning_rate" in worker._hyper else float("nan")
    # Under a schedule, the public `learning_rate` is still that of the update before.
    rate = worker._learning_rate
    return rate(worker.iterations) if callable(rate) else rate


def state_of(worker: Any, variable: Any) -> Iterator[tuple[str, Any]]:
    """Yield each variable that an optimizer keeps for a weight, with Keras 3's name for it."""
    if is_legacy(worker):
        for name in worker.get_slot_names():
            try:
                yield _STATE_NAMES.get(name, name), worker.get_slot(variable, name)
            except KeyError:  # This optimizer does not train the weight.
                continue
        return
    places = getattr(worker, "_index_dict", {})
    if (place := places.get(worker._var_key(variable))) is None:
        return
    # See `add_variable_from_reference` in optimizers/optimizer.py.
    end = f"/{variable._shared_name}:0"
    for key, kept in list(vars(worker).items()):
        is_by_weight = key != "_variables" and isinstance(kept, list) and len(kept) == len(places)
        if is_by_weight and is_variable(own := kept[place]) and own.name.endswith(end):
            name = own.name.removesuffix(end).rpartition("/")[2]
            yield _STATE_NAMES.get(name, name), own


def scale_state(optimizer: Any) -> Any:
    """Return the object whose ``update(gradients)`` tells a LossScaleOptimizer whether to apply.

    It is None for any other optimizer, and for a fixed scale, which never skips an update.
    """
    scales = isinstance(optimizer, classes("optimizers.LossScaleOptimizer"))
    return optimizer._loss_scale if scales and optimizer.dynamic else None
