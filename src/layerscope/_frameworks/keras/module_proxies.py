"""Proxies that make a ``tf.Module`` look like a Keras layer.

They have just the attributes that `ModelStructure` and the Keras recorder read, so the same code
names, records and warm-starts both kinds of model.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import keras
import tensorflow as tf

from layerscope._frameworks.keras import keras_2
from layerscope._frameworks.keras.internals import Variable
from layerscope._frameworks.keras.structure import ModelStructure
from layerscope._frameworks.tensorflow import internals


class VariableProxy:
    """A ``tf.Variable`` with the attributes of a Keras variable."""

    def __init__(self, variable: Any) -> None:
        self._value, self.name = variable, ""
        # Spelled as in the names of a Keras optimizer's state (`add_variable_from_reference`).
        self.path = variable.name.replace(":", "_")
        self.shape = tuple(variable.shape) if variable.shape.is_fully_defined() else ()
        self.trainable = variable.trainable


class LayerProxy:
    """A ``tf.Module`` with the attributes of a Keras layer.

    Its children and variables are looked up on every access, because a module may create them in
    its first call.
    """

    _outbound_nodes: ClassVar[list[Any]] = []

    def __init__(self, module: Any, proxies: "ModuleProxies") -> None:
        self.module, self.name, self._proxies = module, "", proxies

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._proxies.run(self, args, kwargs)

    quantized_call = call

    @property
    def built(self) -> bool:
        """Whether the module, or any module inside it, has created a weight yet."""
        return bool(self._trainable_variables) or any(layer.built for layer in self._layers)

    @property
    def _layers(self) -> list[Any]:
        return self._parts(lambda part: isinstance(part, tf.Module | keras.Layer))

    @property
    def _trainable_variables(self) -> list[Any]:
        return self._parts(lambda part: _is_variable(part) and part.trainable)

    @property
    def _non_trainable_variables(self) -> list[Any]:
        return self._parts(lambda part: _is_variable(part) and not part.trainable)

    def _parts(self, chosen: Callable[[Any], bool]) -> list[Any]:
        """Return proxies for the module's attributes that pass the test, also inside containers."""
        return [
            self._proxies.of(part, path)
            for name, value in internals.attributes(self.module).items()
            for path, part in _members(name, value, ())
            if chosen(part)
        ]


class ModuleProxies:
    """Creates and caches one proxy for each ``tf.Module`` and ``tf.Variable`` of a model.

    ``run(proxy, args, kwargs)`` is what calling a `LayerProxy` does.
    """

    def __init__(self, run: Callable[[LayerProxy, Any, Any], Any]) -> None:
        self.run = run
        self.layers: dict[int, LayerProxy] = {}
        self._variables: dict[int, VariableProxy] = {}

    def of(self, part: Any, name: str) -> Any:
        """Return the proxy of a module or variable, with this name. Keras objects need none."""
        if isinstance(part, keras.Layer | Variable) or keras_2.is_layer(part):
            return part
        found: LayerProxy | VariableProxy
        if isinstance(part, tf.Module):
            if id(part) not in self.layers:
                self.layers[id(part)] = _proxy_class_for(type(part))(part, self)
            found = self.layers[id(part)]
        else:
            if id(part) not in self._variables:
                self._variables[id(part)] = VariableProxy(part)
            found = self._variables[id(part)]
        # A shared object takes the name that the module being listed has for it.
        found.name = name
        return found


def is_private_keras(part: Any) -> bool:
    """Return whether this is a layer of the copy of Keras 2.6 that is left inside TensorFlow."""
    home = "tensorflow.python.keras."
    names = {base.__name__ for base in type(part).__mro__ if base.__module__.startswith(home)}
    return "Layer" in names and "Metric" not in names


def modules_in(module: Any) -> Iterator[Any]:
    """Yield a module and all the modules inside it, each before its attributes are read."""
    pending, seen = [module], {id(module)}
    while pending:
        yield (module := pending.pop())
        for name, value in vars(module).items():
            for _, part in _members(name, value, ()):
                if isinstance(part, tf.Module) and id(part) not in seen:
                    seen.add(id(part))
                    pending.append(part)


def _proxy_class_for(kind: type) -> Any:
    """Return a subclass of `LayerProxy` with the class names of a module and its bases.

    The ``include_types`` option and the run's list of layers identify a layer by those names.
    """
    made: Any = LayerProxy
    for base in reversed(kind.__mro__):
        if issubclass(base, tf.Module):
            made = type(base.__name__, (made,), {})
    return made


def _is_variable(part: Any) -> bool:
    return isinstance(part, tf.Variable | Variable)


def _members(path: str, value: Any, around: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    """Yield the path and value of each item in nested containers, or of the value itself."""
    if not isinstance(value, Mapping | list | tuple):
        yield path, value
    elif id(value) not in around:
        for key, member in value.items() if isinstance(value, Mapping) else enumerate(value):
            if not isinstance(member, int | float | str):
                yield from _members(f"{path}/{key}", member, (*around, id(value)))


def structure_of(module: Any) -> ModelStructure:
    """Name the layers and variables of a ``tf.Module``, by presenting it as a Keras model."""
    cast = ModuleProxies(lambda layer, args, kwargs: layer.module(*args, **kwargs))
    return ModelStructure({"": cast.of(module, "")})
