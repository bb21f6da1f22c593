"""The pipeline: consecutive layers form a stage, and each stage has a device."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import tensorflow as tf

from layerscope._frameworks.tensorflow.internals import seeing_operations
from layerscope._util.text import listed
from layerscope.runner._built_model import BuiltModel
from layerscope.runner._model import EVAL, TRAIN, Mode
from layerscope.runner._strategies.placement import PlacedGraph, Placement, layer_of, short_name


class Pipeline(Placement):
    """The strategy that keeps each layer's variables on one stage, where the layer also runs.

    A variable cannot move, and a model creates its variables before the order of its layers is
    known. So the stages are planned on a *draft*, an instance that is then thrown away. The next
    instance creates its variables in the same order, and each gets the device of its counterpart.
    """

    def __init__(self, host: str, devices: Sequence[str], warn: Callable[[str], None]) -> None:
        super().__init__(host, devices, warn)
        self._drafted: list[Any] = []
        self._planned: list[str] = []

    def create_draft_variable(self, create: Callable[..., Any], **arguments: Any) -> Any:
        """Create a variable of the draft, on the host."""
        with tf.device(self.host):
            self._drafted.append(create(**arguments))
        return self._drafted[-1]

    def plan(self, draft: BuiltModel, features: Any, mode: Mode) -> None:
        """Cut the layers, in the order in which they run, into stages of similar size."""
        layers = _layers_in_order(draft, features, EVAL if mode == TRAIN else mode)
        sizes = [sum(v.shape.num_elements() or 0 for v in own) for own in layers]
        stages = stages_of(sizes, len(self.devices))
        homes = {
            id(variable): self.devices[stage]
            for stage, own in zip(stages, layers, strict=True)
            for variable in own
        }
        self._planned = [homes.get(id(variable), self.host) for variable in self._drafted]
        self._drafted.clear()

    def create_variable(self, create: Callable[..., Any], **arguments: Any) -> Any:
        with tf.device(self._planned.pop(0) if self._planned else self.host):
            return create(**arguments)

    def device_for(self, operation: Any, graph: PlacedGraph) -> str:
        """Return the stage of the weights that an operation uses, or else its inputs' latest.

        A scalar or a shape is cheap to move, so it decides only where there is nothing larger.
        """
        known = [
            tensor for tensor in operation.inputs if graph.device_of(tensor.op) in self.devices
        ]
        large = [t for t in known if t.shape.rank != 0 and t.dtype not in (tf.int32, tf.int64)]
        large += [tensor for tensor in known if tensor.dtype == tf.resource]
        weights = [tensor for tensor in large if tensor.op in graph.from_weights]
        devices = [graph.device_of(tensor.op) for tensor in weights or large or known]
        return max(devices, key=self.devices.index, default=self.devices[0])

    @contextmanager
    def updating(self, graph: PlacedGraph) -> Iterator[None]:
        yield
        graph.place()

    def describe(self, network: BuiltModel) -> str:
        stages: dict[str, dict[str, None]] = defaultdict(dict)
        for name, variable in network.variables.items():
            stages[short_name(variable.device)][layer_of(name)] = None
        used = [device for device in self.devices if device in stages]
        return "Pipeline: " + "; ".join(f"{listed(list(stages[d]))} on {d}" for d in used)


def stages_of(sizes: Sequence[int], count: int) -> list[int]:
    """Return the stage of each layer, given their sizes. No stage is left out while layers last."""
    total, count = sum(sizes) or 1, min(count, len(sizes))
    stages: list[int] = []
    for index, (size, end) in enumerate(zip(sizes, accumulate(sizes), strict=True)):
        fair = min(int((end - size / 2) / total * count), count - 1)
        latest, earliest = stages[-1] + 1 if stages else 0, count - (len(sizes) - index)
        stages.append(max(min(fair, latest), earliest, latest - 1))
    return stages


def _layers_in_order(network: BuiltModel, features: Any, mode: Mode) -> list[list[Any]]:
    """Return each layer's variables, in the order in which a forward pass first uses the layers."""
    variables = network.variables
    owners = {id(variable.handle): layer_of(name) for name, variable in variables.items()}
    layers: dict[str, list[Any]] = {}

    def see(_: str, inputs: Sequence[Any], *rest: Any) -> None:
        for tensor in tf.nest.flatten(inputs):
            if id(tensor) in owners:
                layers.setdefault(owners[id(tensor)], [])

    with network.randomness.active(), seeing_operations(see):
        network.forward(features, mode)
    for name, variable in variables.items():
        layers.setdefault(layer_of(name), []).append(variable)
    return list(layers.values())
