"""Watches plain ``tf.Module``s, through the probes for Keras's layers and optimizers."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from layerscope._errors import UnsupportedError
from layerscope._frameworks.keras.internals import extent
from layerscope._frameworks.keras.scene import Scene
from layerscope._frameworks.keras.subject import KerasSubject
from layerscope._frameworks.keras.watcher import KerasWatcher
from layerscope._frameworks.tensorflow import internals
from layerscope._frameworks.tensorflow.calls import Diversion, divert
from layerscope._frameworks.tensorflow.dataflow import Trail
from layerscope._frameworks.tensorflow.stand_ins import Cast, LayerStandIn
from layerscope._record.options import Options
from layerscope._record.session import Session


class TensorFlowSubject(KerasSubject):
    def __init__(self, models: Mapping[str, Any], optimizer: Any, options: Options) -> None:
        if (backend := keras.backend.backend()) != "tensorflow":
            raise UnsupportedError(
                f"A tf.Module is watched with the help of Keras, whose backend is {backend!r}. "
                "Set KERAS_BACKEND=tensorflow."
            )
        self._modules = _Modules()
        stand_ins = {name: self._modules.cast.of(model, name) for name, model in models.items()}
        super().__init__(stand_ins, optimizer, options)
        self.roots = list(models.values())

    def describe(self) -> dict[str, Any]:
        found = super().describe() | {"framework": "tensorflow"}
        del found["backend"]
        return found | {"framework_version": str(tf.__version__)}

    def watch(self, session: Session) -> KerasWatcher:
        return _ModuleWatcher(self._modules, session, self._models, self._given, self._backend)


class _ModuleWatcher(KerasWatcher):
    def __init__(self, modules: "_Modules", *arguments: Any) -> None:
        super().__init__(*arguments)
        self._modules = modules
        modules.attach(self._scene)

    def detach(self) -> None:
        self._modules.detach()
        super().detach()


class _Modules:
    """Leads the modules' calls in training passes through their stand-ins."""

    def __init__(self) -> None:
        self.cast = Cast(self._run)
        self._diversions: dict[LayerStandIn, Diversion] = {}
        self._flows: dict[LayerStandIn, dict[str, Any] | None] = {}
        self._trail: Trail | None = None

    def attach(self, scene: Scene) -> None:
        self._scene = scene
        scene.on_layer.append(self._divert)
        for layer in self.cast.layers.values():
            self._divert(layer)

    def detach(self) -> None:
        for layer, diversion in self._diversions.items():
            diversion.remove(layer.module)

    def _divert(self, layer: Any) -> None:
        if isinstance(layer, LayerStandIn) and callable(layer.module):
            self._diversions[layer] = divert(layer.module, partial(self._choose, layer))

    def _choose(self, layer: LayerStandIn) -> Callable[..., Any] | None:
        scene, position = self._scene, self._scene.position
        trains = not position.hidden and (position.current is not None or internals.is_taped())
        return layer.call if trains and scene.is_on() and not internals.is_saving() else None

    def _run(self, layer: LayerStandIn, args: Any, kwargs: Any) -> Any:
        call = self._diversions[layer].original(layer.module)
        if isinstance(call, tf.types.experimental.PolymorphicFunction) and layer not in self._flows:
            self._scene.guard("a module's parts", self._build)(call, args, kwargs)
        run = partial(internals.converted(call), *args, **kwargs)
        outputs = run() if layer in self._flows else self._follow(layer, run)
        current, place = self._scene.position.current, self._scene.places.get(id(layer))
        if (flow := self._flows[layer]) and current and place:
            current.survey.outputs.setdefault(place.path, flow)
        return outputs

    def _build(self, function: Any, args: Any, kwargs: Any) -> None:
        """Meet the parts that a module makes in its first trace, in time to put probes in it."""
        scene = self._scene
        scene.position.hidden = True
        try:
            with internals.untaped():
                function.get_concrete_function(*args, **kwargs)
        finally:
            scene.position.hidden = False
        scene.refresh()

    def _follow(self, layer: LayerStandIn, run: Callable[[], Any]) -> Any:
        """Make a module's first call, and note what makes its output and what uses it."""
        if (trail := self._trail) is not None:
            outputs = run()
        else:
            trail = self._trail = Trail()
            see = self._scene.guard("the model's layout", trail.see)
            try:
                with internals.seeing_operations(see):
                    outputs = run()
            finally:
                self._trail = None
        self._flows[layer] = trail.flow_of(outputs)
        self._scene.guard("a module's parts", self._meet_new_parts)(layer)
        return outputs

    def _meet_new_parts(self, layer: LayerStandIn) -> None:
        """A module may make its variables in its first call."""
        scene = self._scene
        place = scene.places.get(id(layer))
        if place and place.extent != extent(layer):
            scene.refresh()
        if scene.position.current:
            scene.send_variables(scene.position.current)
