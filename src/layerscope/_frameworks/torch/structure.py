"""Lists the layers, parameters and buffers of PyTorch models, under the names that users see."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from layerscope._frameworks.identify import loaded_class
from layerscope._frameworks.layer_filter import LayerNames
from layerscope._frameworks.name_matching import WRAPPER_ATTRIBUTES
from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.distributed_internals import is_fully_sharded
from layerscope._frameworks.torch.partitions.fragments import FragmentTable
from layerscope._frameworks.torch.sharding import ParameterTables, ShardedTable

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


@dataclass(eq=False)
class Layer:
    """One module of a model, with the model that it belongs to and its paths there."""

    module: nn.Module
    root: nn.Module
    # More than one if the module is shared. The first is its name in the run.
    paths: list[str]
    leaf: bool = True

    @property
    def path(self) -> str:
        return self.paths[0]

    @property
    def type(self) -> str:
        """The name of the module's class, as it was before FSDP or TorchScript changed it."""
        if is_fully_sharded(self.module):
            return type(self.module).__name__.removeprefix("FSDP")
        # A scripted module keeps the name of the class that it was made from.
        scripted = isinstance(self.module, torch.jit.ScriptModule)
        return str(self.module.original_name) if scripted else type(self.module).__name__

    def candidate(self) -> LayerNames:
        """Return the names by which a `LayerFilter` chooses this layer."""
        bases = [base.__name__ for base in type(self.module).__mro__[1:-1] if base is not nn.Module]
        return LayerNames(self.paths, [self.type, *bases])


@dataclass(eq=False)
class Slot:
    """The place of a parameter or buffer in its module, with its names and the layers that own it.

    The tensor is looked up anew each time, since modules reassign their buffers.
    """

    table: Mapping[str, Tensor | None]
    key: str
    names: list[str] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)

    @property
    def tensor(self) -> Tensor | None:
        return self.table[self.key] if self.key in self.table else None  # noqa: SIM401


class Structure:
    """All layers, parameters and buffers of some models, as they were at one moment.

    ``models`` maps the prefix of each model's names to the model. Wrappers are left out of the
    names. With ``fragments``, a partitioned parameter is shown by its stand-in.
    """

    def __init__(self, models: Mapping[str, nn.Module], fragments: bool = False) -> None:
        # Each by the `id` of the module or tensor.
        self.layers: dict[int, Layer] = {}
        self.parameters: dict[int, Slot] = {}
        self.buffers: dict[int, Slot] = {}
        # Live views of the modules' tables, from which `is_current` sees any change.
        self._members: list[Iterable[Any]] = []
        self._buffer_tables: list[Mapping[str, Any]] = []
        # Most tables are empty, which is far quicker to check than their members.
        self._empty_tables: list[Mapping[str, Any]] = []
        self.roots = [unwrap(model) for model in models.values()]
        self.tables = ParameterTables(*self.roots, fragments=fragments)
        for prefix, root in zip(models, self.roots, strict=True):
            self._visit(root, prefix, root, ())
        # Kept alive, so that no new object can get the `id` of a member that was removed.
        self._held = list(chain.from_iterable(self._members))
        self._fingerprint = self._take_fingerprint()
        self._true_parameters = [
            slot for slot in self.parameters.values() if isinstance(slot.tensor, nn.Parameter)
        ]

    def is_current(self) -> bool:
        """Tell whether no layer or tensor has been added, removed or replaced since.

        It is quick enough to ask at every step.
        """
        return self._take_fingerprint() == self._fingerprint

    def holds_stand_ins(self) -> bool:
        """Tell whether plain tensors have replaced parameters, as during ``functional_call``."""
        return any(
            not isinstance(slot.tensor, nn.Parameter | None) for slot in self._true_parameters
        )

    def _take_fingerprint(self) -> tuple[list[int], int, bool]:
        members = list(map(id, chain.from_iterable(self._members)))
        return members, sum(map(len, self._buffer_tables)), any(self._empty_tables)

    def _visit(
        self, module: nn.Module, path: str, root: nn.Module, ancestors: tuple[int, ...]
    ) -> None:
        """Add a module and all that it contains. ``ancestors`` guards against cycles."""
        if id(module) in ancestors:
            return
        layer = self.layers.setdefault(id(module), Layer(module, root, []))
        layer.paths.append(path)
        self._add_slots(module, path, layer)
        for key, child in internals.own_children(module).items():
            if child is None:
                continue
            if key == "parametrizations":
                # These modules compute a weight; they are no layers.
                for inner, part in child.named_modules(prefix=join(path, key)):
                    self._add_slots(part, inner, layer)
            else:
                layer.leaf = False
                self._visit(unwrap(child), join(path, key), root, (*ancestors, id(module)))

    def _add_slots(self, module: nn.Module, path: str, layer: Layer) -> None:
        """Add a module's own parameters and buffers, as belonging to ``layer``."""
        parameters, buffers = self.tables.of(module), internals.own_buffers(module)
        if isinstance(parameters, dict | ShardedTable | FragmentTable):
            for members in (parameters, internals.own_children(module)):
                if isinstance(members, dict) and not members:
                    self._empty_tables.append(members)
                else:
                    self._members.append(members.values())
            self._buffer_tables.append(buffers)
        for table, slots in ((parameters, self.parameters), (buffers, self.buffers)):
            for key, tensor in table.items():
                if tensor is None and slots is self.parameters:
                    continue
                identity = hash((id(module), key)) if tensor is None else id(tensor)
                slot = slots.setdefault(identity, Slot(table, key))
                slot.names.append(join(path, key))
                slot.layers.append(layer)


def unwrap(module: nn.Module) -> nn.Module:
    """Return the module inside any wrappers for compiling, checkpointing or distributing."""
    children = internals.own_children(module)
    parallel = (*_PARALLEL, loaded_class("deepspeed", "DeepSpeedEngine"))
    for key in ("module",) if isinstance(module, parallel) else WRAPPER_ATTRIBUTES:
        if key in children and (inner := children[key]) is not None:
            return unwrap(inner)
    return module


def join(path: str, key: str) -> str:
    """Return the dotted path of a member of the module at ``path``."""
    return f"{path}.{key}" if path else key
