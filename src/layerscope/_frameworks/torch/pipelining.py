"""Every use of the private API of ``torch.distributed.pipelining``."""

import gc
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from itertools import chain
from traceback import walk_stack
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn

from layerscope._frameworks.identify import loaded_class
from layerscope._frameworks.patches import Undo, call_before, when_imported
from layerscope._frameworks.private_names import Feature, find
from layerscope._frameworks.torch.structure import unwrap

_STAGES = "torch.distributed.pipelining.stage"
_SCHEDULES = "torch.distributed.pipelining.schedules"
_SCHEDULE = f"{_SCHEDULES}:_PipelineSchedule"

PIPELINES = Feature(
    "PyTorch",
    "a pipeline's micro-batches and loss",
    f"{_STAGES}:_PipelineStageBase.forward_one_chunk",
    f"{_STAGES}:_PipelineStageBase.backward_one_chunk",
    f"{_STAGES}:PipelineStage._prepare_forward_infra",
    f"{_STAGES}:stage_backward_input",
    f"{_SCHEDULE}._compute_loss",
)


class Stage(NamedTuple):
    """One stage that this process runs: its module, its place in the pipeline, and its ranks."""

    module: nn.Module
    number: int
    total: int
    group: Any

    @property
    def name(self) -> str:
        return f"stage{self.number}"

    @property
    def is_last(self) -> bool:
        return self.number == self.total - 1


class StageCall(NamedTuple):
    """Why a schedule calls a stage. Shape inference has no ``micro_batch``."""

    micro_batch: int | None
    trains: bool
    # What the schedule multiplies the weights' gradients by, once all micro-batches are done.
    scale: float


def stages_in(models: Iterable[nn.Module]) -> list[Stage]:
    """Return, in order, the stages that share a module or a parameter with one of the models.

    The tracer's stages are new modules, around the parameters of the model that was split.
    """
    kind = loaded_class(_STAGES, "_PipelineStageBase")
    if not (kind and dist.is_initialized()):
        return []
    wanted, found = {key for model in models for key in _parts(model)}, {}
    for stage in gc.get_objects():
        is_built = issubclass(type(stage), kind) and "group_size" in vars(stage)
        if is_built and not wanted.isdisjoint(_parts(module := unwrap(stage.submod))):
            found[id(module)] = Stage(module, stage.stage_index, stage.num_stages, stage.group)
    return sorted(found.values(), key=lambda stage: stage.number)


def running_call() -> StageCall | None:
    """Return why a schedule is calling a stage in this thread, or None if none is."""
    micro_batch, trains, is_called = None, False, False
    for frame, _ in walk_stack(sys._getframe()):
        home, name = frame.f_globals.get("__name__"), frame.f_code.co_name
        if home == _STAGES and name == "_prepare_forward_infra":
            return StageCall(None, False, 1.0)
        if home == _STAGES and name == "forward_one_chunk":
            micro_batch, is_called = frame.f_locals.get("fwd_chunk_id", 0), True
            trains = frame.f_locals["self"].has_backward
        elif is_called and home == _SCHEDULES and name == "step":
            return StageCall(micro_batch, trains, _gradient_scale(frame.f_locals["self"]))
    return StageCall(micro_batch, trains, 1.0) if is_called else None


def listen_to_schedules(listener: Callable[[], object], undo: ExitStack) -> None:
    """Call ``listener`` whenever a schedule is made, by when all its stages exist."""

    def patch() -> None:
        if kind := loaded_class(_SCHEDULES, "_PipelineSchedule"):
            undo.callback(call_before(kind, "__init__", lambda *_, **__: listener()))

    undo.callback(when_imported(_SCHEDULES, patch))


def listen_to_backward_passes(listener: Callable[[int], object]) -> Undo:
    """Give ``listener`` the micro-batch's number before each backward pass of a stage."""

    def notify(stage: Any, bwd_chunk_id: int = 0, *_: Any, **__: Any) -> None:
        listener(bwd_chunk_id)

    return call_before(find(f"{_STAGES}:_PipelineStageBase"), "backward_one_chunk", notify)


def loss_entry() -> tuple[Any, str]:
    """Return the owner and name of the method that computes a micro-batch's loss."""
    return find(_SCHEDULE), "_compute_loss"


def split_backward_entry() -> tuple[Any, str]:
    """Return the owner and name of the first half of a split backward pass."""
    return find(_STAGES), "stage_backward_input"


def _gradient_scale(schedule: Any) -> float:
    # Before PyTorch 2.7, the micro-batches' gradients were only added up.
    if getattr(schedule, "scale_grads", False):
        with PIPELINES.attempt():
            return 1 / int(schedule._n_microbatches)
    return 1.0


def _parts(model: nn.Module) -> Iterable[int]:
    return map(id, chain(model.modules(), model.parameters()))
