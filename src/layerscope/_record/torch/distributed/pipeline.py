"""Records the stages of ``torch.distributed.pipelining`` as the parts of one model."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from layerscope._frameworks.patches import Patches, call_before
from layerscope._frameworks.torch import internals, pipelining
from layerscope._frameworks.torch.pipelining import PIPELINES, Stage, StageCall, stages_in
from layerscope._frameworks.torch.structure import join, unwrap
from layerscope._record.adapters import check_features
from layerscope._record.torch.layers import LayerProbe

if TYPE_CHECKING:
    from layerscope._record.torch.watcher import TorchWatcher


def name_stages(models: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """Replace each model that a pipeline runs by this rank's stages of it, named by their numbers.

    A stage that the user has given a name keeps it.
    """
    named: dict[str, nn.Module] = {}
    for prefix, model in models.items():
        stages = stages_in([model])
        if not stages or (prefix and any(unwrap(model) is stage.module for stage in stages)):
            named[prefix] = model
        else:
            named |= {join(prefix, stage.name): stage.module for stage in stages}
    return named


class PipelineFinder:
    """Gives a watcher its `PipelineRecords`, as soon as a pipeline runs any of its models."""

    def __init__(self, watcher: "TorchWatcher", undo: ExitStack) -> None:
        # A stack of its own, since patches may come after the set-up, when `undo` has been emptied.
        self._watcher, self._undo = watcher, undo.enter_context(ExitStack())
        self._follow()
        on_schedule = watcher.session.boundary.guard_weakly("stages", self._on_schedule)
        pipelining.listen_to_schedules(on_schedule, self._undo)

    def _follow(self) -> None:
        structure = self._watcher.registry.structure
        found = stages_in(structure.roots)
        if stages := [stage for stage in found if id(stage.module) in structure.layers]:
            self._watcher.pipeline = PipelineRecords(stages, self._watcher, self._undo)

    def _on_schedule(self) -> None:
        """Follow a pipeline that is younger than the recording, and name its stages if in time."""
        watcher = self._watcher
        if watcher.pipeline is not None:
            return
        named, registry, steps = name_stages(watcher.models), watcher.registry, watcher.steps
        if named.keys() != watcher.models.keys() and steps.next_to_open == steps.first:
            former = [layer.path for layer in registry.structure.layers.values()]
            watcher.change_models(named, list(watcher.models))
            kept = {layer.path for layer in registry.structure.layers.values()}
            removed = [path for path in former if path not in kept]
            watcher.session.journal.event(steps.number, "layers_removed", layers=removed)
        self._follow()


class PipelineRecords:
    """Tells the watcher what a schedule's calls of this rank's stages are, and takes its loss.

    Attributes:
        call: Why a schedule has made the latest outermost call, or None if none has.
    """

    def __init__(self, stages: Sequence[Stage], watcher: "TorchWatcher", undo: ExitStack) -> None:
        self._state, self._loss, self._wiring = watcher.call_state, watcher.loss, watcher.wiring
        session, registry = watcher.session, watcher.registry
        self._first = stages[0]
        self.call: StageCall | None = None
        for stage in stages:
            path = registry.structure.layers[id(stage.module)].path
            if path:
                place = {"index": stage.number, "count": stage.total}
                session.journal.event(session.step, "stage", layer=path, **place)
            if stage.number and (probe := registry.layers.get(id(stage.module))):
                probe.takes_batch, probe.is_later_stage = False, True
        self._wiring.follow_pipeline(stages[-1].is_last, len(stages) > 1)
        self._state.gradients.take_first_only()
        if check_features(session, PIPELINES):
            guard = session.boundary.guard_weakly
            undo.callback(_listen_to_losses(guard("the loss", self._on_loss)))
            split = guard("the loss", self._on_split_backward)
            entry = pipelining.split_backward_entry()
            undo.callback(call_before(*entry, lambda *args, **_: split(*args[:1])))
            on_backward = guard("activation gradients", self._on_backward)
            undo.callback(pipelining.listen_to_backward_passes(on_backward))

    def classify(self) -> StageCall | None:
        """Find out, and return, why the outermost call that is beginning is made."""
        self.call = pipelining.running_call()
        self._state.micro_batch = (self.call and self.call.micro_batch) or 0
        if self.call and self._loss:
            # A stage's `backward` is given gradients, or is not called at all.
            self._loss.detach()
        return self.call

    def continues_batch(self, probe: LayerProbe) -> bool:
        """Tell whether the call belongs to a batch that an earlier call has begun."""
        if self.call is None:
            return False
        return bool(self.call.micro_batch) or probe.layer.root is not self._first.module

    def on_pass(self) -> None:
        """Have a pass's gradients recorded at the scale that the weights' gradients end up with."""
        if self.call and self.call.scale != 1:
            self._state.gradients.unscale = self.call.scale

    def before_update(self) -> None:
        """Stop scaling gradients, since the schedule has now scaled those of the weights."""
        if self.call and self._state.gradients.unscale is self.call.scale:
            self._state.gradients.unscale = 1.0

    def _on_loss(self, loss: Any) -> None:
        if self._loss and self.call and self.call.trains and isinstance(loss, Tensor):
            with internals.without_function_modes():
                self._loss.note_backward(loss, None)

    def _on_backward(self, micro_batch: int) -> None:
        self._state.micro_batch = micro_batch

    def _on_split_backward(self, outputs: Any = None) -> None:
        self._wiring.on_backward(outputs)


def _listen_to_losses(on_loss: Callable[[Any], None]) -> Callable[[], None]:
    def compute(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        on_loss(loss := original(*args, **kwargs))
        return loss

    patches = Patches()
    patches.wrap(*pipelining.loss_entry(), compute)
    return patches.undo
