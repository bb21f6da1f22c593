"""Keeps a probe on each chosen layer, parameter and buffer, also as the models change."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from layerscope._frameworks.layer_filter import LayerFilter
from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.distributed_internals import partitioner_of
from layerscope._frameworks.torch.partitions.fragments import span_of
from layerscope._frameworks.torch.quantised import real_count
from layerscope._frameworks.torch.structure import Layer, Slot, Structure
from layerscope._record.journal import ModelEvents
from layerscope._record.plan import StepPlan
from layerscope._record.torch.batched_stats import ParameterBatcher
from layerscope._record.torch.compiled.internals import has_effects
from layerscope._record.torch.compiled.relay import GraphRelay
from layerscope._record.torch.layers import LAYER_KINDS, CallState, LayerProbe
from layerscope._record.torch.optimizers import OptimizerProbe
from layerscope._record.torch.parameters import BufferProbe, ParameterProbe


class HookRegistry:
    """The probes of all watched models, by layer, parameter and buffer.

    It also writes the models' layers, their train or eval modes, and which parameters are frozen to
    the run, whenever those change.
    """

    def __init__(
        self,
        models: Mapping[str, nn.Module],
        optimizers: Sequence[OptimizerProbe],
        shared: CallState,
    ) -> None:
        # The layers and parameters are found by the `id` of their module or tensor.
        self.layers: dict[int, LayerProbe] = {}
        # Kept alive here, since compiled graphs find them through a weak table.
        self._relays: dict[LayerProbe, GraphRelay] = {}
        self.parameters: dict[int, ParameterProbe] = {}
        self.buffers: list[BufferProbe] = []
        # Parameters that no listed optimizer holds.
        self.loose: list[ParameterProbe] = []
        self.has_lazy_parameters = self._is_partitioned = False
        self._models, self._optimizers, self._state = models, optimizers, shared
        self._session = session = shared.observer.session
        self._journal, self._filter = session.journal, LayerFilter(session.options)
        # For each parameter, the number of its optimizer and of its group there.
        self._held_by: dict[int, tuple[int, int]] = {}
        self._thawed: set[int] = set()
        self._hooked: set[int] = set()
        self._trained: dict[int, bool | None] = {}
        self.batches = ParameterBatcher(shared.observer)
        self._model_events = ModelEvents(self._journal)
        self._state_fingerprint: object = None
        self._mode_fingerprint: object = None
        self.scan_models(session.step)

    def refresh(self, step: int, notes_modes: bool = True) -> bool:
        """Update the probes if the models or optimizers have changed. Return whether they had."""
        changed = self.has_lazy_parameters or not self.structure.is_current()
        changed = changed and not self.structure.holds_stand_ins()
        if changed:
            self.scan_models(step)
        changed |= self._note_states(step)
        if notes_modes:
            self.note_modes(step)
        return changed

    def note_modes(self, step: int) -> None:
        """Record which layers are in train mode, if that has changed."""
        modes = [layer.module.training for layer in self.structure.layers.values()]
        if modes != self._mode_fingerprint:
            self._mode_fingerprint = modes
            paths = [layer.path for layer in self.structure.layers.values()]
            self._model_events.modes(step, dict(zip(paths, modes, strict=True)))

    def is_trained(self, module: nn.Module) -> bool | None:
        """Tell whether training changes any of a module's parameters; None if it has none."""
        if id(module) not in self._trained:
            trained = [
                # Where weights are partitioned, a module shows only placeholders for them.
                (self._is_partitioned and not isinstance(parameter, nn.Parameter))
                or (
                    (parameter.requires_grad or id(parameter) in self._thawed)
                    and (not self._optimizers or id(parameter) in self._held_by)
                )
                or id(parameter) in self._hooked
                for parameter in self.structure.tables.parameters(module)
            ]
            self._trained[id(module)] = any(trained) if trained else None
        return self._trained[id(module)]

    def count_as_trained(self, probes: Iterable[ParameterProbe]) -> None:
        """Name the parameters that hooks may update, whether or not an optimizer holds them."""
        self._hooked, self._trained = {id(probe.parameter) for probe in probes}, {}

    def any_trained_model_in_train_mode(self) -> bool:
        return any(root.training for root in self.structure.roots if self.is_trained(root))

    def take_state(self, plan: StepPlan) -> None:
        """Record the weights, buffers and optimizer state that the plan wants."""
        self.batches.take_values(self.parameters.values(), plan)
        if "buffer" in plan.wanted:
            self.batches.take_buffers(self.buffers, plan)
        if "optimizer_state" in plan.wanted:
            with self._state.observer.device.batch():
                for optimizer in self._optimizers:
                    with optimizer.states() as states:
                        for probe in optimizer.parameters:
                            probe.take_optimizer_state(plan, states.get(probe.parameter, {}))

    def take_lazy_parameters(self, plan: StepPlan) -> None:
        """Record the parameters that lazy modules made in this step's forward pass.

        Call it before an optimizer changes them.
        """
        known = set(self.parameters.values())
        self.scan_models(plan.step)
        for probe in self.parameters.values():
            if probe not in known:
                probe.take_value(plan)

    def list_unused(self) -> None:
        """Say in the run which layers never ran, and which optimizers never stepped."""
        layers = [probe for probe in self.layers.values() if probe.chosen]
        if LAYER_KINDS.intersection(self._session.options.kinds) and any(p.has_run for p in layers):
            reason = "the layer was never called in a recorded step"
            if self._state.is_compiled:
                reason += ", or only in a compiled branch, loop or transform"
            elif not has_effects():
                reason += ", or only in compiled code, which needs a newer PyTorch"
            for path in (probe.layer.path for probe in layers if not probe.has_run):
                what = f"the activations of {path!r}"
                self._journal.unobserved(max(self._session.step - 1, 0), what, reason)
        for number, probe in enumerate(self._optimizers):
            if not probe.has_stepped:
                what = f"the gradients and updates of optimizer {number}"
                reason = f"{type(probe.optimizer).__name__}.step was never called"
                self._journal.unobserved(0, what, reason)

    def scan_models(self, step: int) -> None:
        """Walk the models anew, and make probes for what is new. The others keep theirs."""
        self.structure = structure = Structure(self._models, fragments=True)
        layers = structure.layers.values()
        chosen = {layer for layer in layers if self._filter.chooses(layer.candidate())}
        self._place_layer_probes(step, chosen)

        observer, earlier = self._state.observer, self.parameters
        self.parameters, self.has_lazy_parameters = {}, False
        for identity, slot in structure.parameters.items():
            tensor = slot.tensor
            if tensor is None or chosen.isdisjoint(slot.layers) or not tensor.is_leaf:
                continue
            if reason := partitioner_of(tensor) or _fragment_of_codes(slot, tensor):
                self._is_partitioned = True
                self._journal.unobserved(step, f"the parameter {slot.names[0]!r}", reason)
            elif is_lazy(tensor):
                self.has_lazy_parameters = True
            elif identity in earlier and earlier[identity].name == slot.names[0]:
                self.parameters[identity] = earlier[identity]
            else:
                self.parameters[identity] = ParameterProbe(slot, tensor, observer, step)
        slots = [slot for slot in structure.buffers.values() if not chosen.isdisjoint(slot.layers)]
        self.buffers = [BufferProbe(slot, observer) for slot in slots]

        self._model_events.layers(step, (_describe(layer, structure) for layer in layers))
        self._state_fingerprint = self._mode_fingerprint = None
        self._note_states(step)

    def _place_layer_probes(self, step: int, chosen: set[Layer]) -> None:
        earlier, self.layers = self.layers, {}
        for identity, layer in self.structure.layers.items():
            if isinstance(layer.module, torch.jit.ScriptModule):
                reason = "TorchScript modules take no hooks"
                self._journal.unobserved(step, "the activations of scripted layers", reason)
            elif (
                internals.LAYERS.works
                and internals.has_forward(layer.module)
                and (layer in chosen or layer.module is layer.root)
            ):
                if identity in earlier and earlier[identity].layer.path == layer.path:
                    self.layers[identity] = earlier.pop(identity)
                else:
                    probe = self.layers[identity] = LayerProbe(layer, layer in chosen, self._state)
                    self._relays[probe] = GraphRelay(probe, self._state)
        for probe in earlier.values():
            probe.detach()
            del self._relays[probe]

    def _note_states(self, step: int) -> bool:
        """Give each optimizer its parameters' probes, and record which parameters are frozen.

        Return whether any of that had changed.
        """
        groups = [
            ((number, index), group["params"])
            for number, probe in enumerate(self._optimizers)
            for index, group in enumerate(probe.optimizer.param_groups)
        ]
        self._thawed = {
            id(probe.parameter)
            for optimizer in self._optimizers
            for probe in optimizer.frozen
            if probe.thawed
        }
        fingerprint = (
            self._thawed,
            [probe.parameter.requires_grad for probe in self.parameters.values()],
            [list(map(id, members)) for _, members in groups],
        )
        if fingerprint == self._state_fingerprint:
            return False
        self._state_fingerprint, self._trained = fingerprint, {}
        self._held_by = {id(member): place for place, members in groups for member in members}
        self.loose = []
        for optimizer in self._optimizers:
            optimizer.parameters = []
        states = {}
        for identity, probe in self.parameters.items():
            number, group = self._held_by.get(identity, (None, None))
            (self.loose if number is None else self._optimizers[number].parameters).append(probe)
            frozen = not (probe.parameter.requires_grad or identity in self._thawed)
            states[probe.name] = {"frozen": frozen, "optimizer": number, "group": group}
        for optimizer in self._optimizers:
            optimizer.frozen = [p for p in optimizer.parameters if not p.parameter.requires_grad]
        self._model_events.parameter_state(step, states)
        if unwatched := len(self._held_by.keys() - self.structure.parameters.keys()):
            what = f"{unwatched} of the optimizer's parameters"
            self._journal.unobserved(step, what, "they belong to no watched model")
        return True


def _fragment_of_codes(slot: Slot, tensor: Tensor) -> str | None:
    """Return why a stand-in of a quantised weight cannot be read, or None for any other tensor."""
    # FSDP needs the codes of bitsandbytes to be stored as floats, so only their layer can tell.
    is_4bit = slot.key == "weight" and vars(slot.layers[0].module).get("quant_state") is not None
    if span_of(tensor) and (is_4bit or tensor.itemsize == 1):
        return "it is quantised, and this rank has only a part of its codes"
    return None


def _describe(layer: Layer, structure: Structure) -> dict[str, Any]:
    """Return a layer's record for the run's list of layers."""
    tables, module = structure.tables, layer.module
    held = tables.parameters(module) if layer.leaf else tables.of(module).values()
    own = {id(p): p for p in held if p is not None and not is_lazy(p)}.values()
    counts = [prod(span.shape) if (span := span_of(p)) else real_count(p, module) for p in own]
    return {
        "layer": layer.path,
        "type": layer.type,
        "aliases": layer.paths[1:],
        "parameters": sum(counts),
        "leaf": layer.leaf,
        "mode_matters": _mode_matters(layer.module),
    }


def _mode_matters(module: nn.Module) -> bool:
    """Tell whether the layer computes something else in eval mode."""
    rates = ["dropout", "drop_prob", "attention_dropout"]
    if any(word in type(module).__name__ for word in ("Dropout", "StochasticDepth")):
        rates.append("p")
    settings = [vars(module).get(name) for name in (*rates, "track_running_stats")]
    return any(isinstance(value, int | float) and value > 0 for value in settings)
