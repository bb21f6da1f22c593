"""Follows how a job has parallelised the watched models, without calling a collective operation."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from layerscope._frameworks.torch.distributed_internals import (
    AVERAGING,
    SHARDS,
    WAITS,
    ignored_by,
    partitioner_of,
    running_ddp,
    sharded_modules,
)
from layerscope._frameworks.torch.partitions.fragments import span_of
from layerscope._frameworks.torch.pipelining import stages_in
from layerscope._frameworks.torch.sharding import is_dtensor
from layerscope._record.adapters import check_features
from layerscope._record.session import Session
from layerscope._record.torch.distributed.compute_time import ComputeTimer
from layerscope._record.torch.distributed.layout import ParallelLayout, PartIndex, find_layout
from layerscope._record.torch.distributed.observer import RankObserver
from layerscope._record.torch.layers import LAYER_KINDS
from layerscope._record.torch.registry import HookRegistry

# With more replicas than this, all but the first record the replicated kinds of tensor only once in
# every REPLICA_STRIDE recorded steps.
MOST_FULL_REPLICAS = 8
REPLICA_STRIDE = 16
_REPLICATED = frozenset({"weight", "grad", "update", "buffer"})
_OF_WEIGHTS = _REPLICATED | {"optimizer_state"}


_UNNAMED_STAGE = (
    "Other ranks hold other weights, as in a pipeline, so weights of the same name are recorded as "
    'parts of one tensor. To keep them apart, give each stage a name: watch({"stage1": stage}).'
)


def in_job(session: Session) -> bool:
    """Return whether this process is a rank of a job. A lone rank counts: it can hold DTensors."""
    return session.writer.world_size > 1 or (dist.is_available() and dist.is_initialized())


def note_late_group(session: Session) -> None:
    """Warn if a process group has appeared since ``watch`` started a run for a single process."""
    if in_job(session) and dist.get_world_size() > 1:
        reason = "watch was called before init_process_group, with no RANK and WORLD_SIZE set"
        session.journal.unobserved(session.step, "the other ranks", reason)
        session.boundary.warn("ranks", f"This run covers one rank only, since {reason}.")


class RankTracker:
    """Keeps the observer's view of the model's parallelism up to date, and times each step."""

    def __init__(self, observer: RankObserver, registry: HookRegistry) -> None:
        self._observer, self._registry = observer, registry
        self._session = session = observer.session
        self._world = PartIndex(session.writer.origin.rank, session.writer.world_size)
        self._seen: object = None
        self._pipeline: Any = None
        self.is_under_ddp = self._is_sharded = False
        # If set, it is given a step and the kinds that are due, and returns those to record.
        self.narrow: Callable[[int, frozenset[str]], frozenset[str]] | None = None
        # A frozen model may be called before any step begins.
        self._find_layout()
        self._check_names()
        is_timed = self._world.parts > 1 and check_features(session, WAITS)
        self._timer = ComputeTimer(session) if is_timed else None

    def start_step(self) -> None:
        """Catch up with any change in the model's wrapping or sharding."""
        self._follow_model()
        self._check_names()

    def _follow_model(self) -> None:
        """Work out the layout again if the model has since been wrapped or sharded."""
        registry, session = self._registry, self._session
        # The registry makes this list anew whenever a parameter is frozen, unfrozen or replaced.
        if self._seen is registry.loose:
            return
        if any(partitioner_of(probe.parameter) for probe in registry.parameters.values()):
            registry.scan_models(session.step)
        self._seen, structure = registry.loose, registry.structure
        layout, parameters = self._find_layout(), self._parameters()
        if layout.stage.parts > 1:
            self._observer.set_stage()
            session.boundary.warn("stages", _UNNAMED_STAGE)
        ddp = running_ddp()
        self.is_under_ddp = ddp is not None and AVERAGING.works
        if ddp is not None and not any(map(is_dtensor, parameters)):
            own = ignored_by(ddp) & registry.parameters.keys()
            for identity in own:
                self._observer.set_apart(registry.parameters[identity].name)
            is_spare = layout.batch.part and not (
                own or session.writer.is_leader or layout.stage.parts > 1
            )
            if is_spare and layout.batch.parts > MOST_FULL_REPLICAS:
                self.narrow = self._without_replicas
        is_split, on_cpu = layout.model.parts > 1, all(p.is_cpu for p in parameters)
        if self._timer and self._pipeline is not None:
            self.detach()
            reason = "the stages of a pipeline do different work"
            session.journal.unobserved(session.step, "each rank's compute_seconds", reason)
        elif self._timer and (is_split or not on_cpu or any(map(span_of, parameters))):
            self.detach()
            whose = "between tensor-parallel ranks" if is_split else "of DeepSpeed and FSDP1"
            whose = whose if is_split or on_cpu else "on an accelerator"
            reason = f"the waits {whose} cannot be told from work"
            session.journal.unobserved(session.step, "each rank's compute_seconds", reason)
        elif self._timer and not (structure.tables.managed or registry.has_lazy_parameters):
            self._timer.follow([p for p in parameters if p.is_leaf and not partitioner_of(p)])

    def note_forward(self, layer: str) -> None:
        """Note that an outermost forward pass is starting at this layer."""
        if not self._observer.entries:
            self._observer.entries.add(layer)
        if self._timer:
            self._timer.note_forward()

    def note_step(self) -> None:
        """Note that the optimizer has finished a step."""
        if self._timer:
            self._timer.note_step()

    def detach(self) -> None:
        """Stop timing the steps."""
        timer, self._timer = self._timer, None
        if timer:
            timer.detach()

    def _parameters(self) -> list[Tensor]:
        slots = self._registry.structure.parameters.values()
        return [slot.tensor for slot in slots if slot.tensor is not None]

    def _find_layout(self) -> ParallelLayout:
        """Work out this rank's layout, give it to the observer and return it."""
        structure, parameters = self._registry.structure, self._parameters()
        self._observer.pieces.follow(structure)
        self._is_sharded = any(map(is_dtensor, parameters)) or bool(sharded_modules())
        stages = stages_in(structure.roots)
        self._pipeline = pipeline = (stages[0].group or dist.group.WORLD) if stages else None
        is_named = all(structure.layers[id(root)].path for root in structure.roots)
        wrapping = structure.tables.managed, running_ddp(), pipeline if is_named else None
        layout = find_layout(self._world, parameters, *wrapping)
        if is_named:
            # Stages that were given names to `watch` are already distinguished by those.
            layout = layout._replace(stage=PartIndex())
        elif layout.stage.parts > 1:
            layout = layout._replace(batch=layout.stage.then(layout.batch))
        elif pipeline is not None:
            layout = layout._replace(stage=PartIndex(pipeline.rank(), pipeline.size()))
        self._observer.layout = layout
        return layout

    def _check_names(self) -> None:
        """Stop recording the kinds that cannot be placed, for lack of a private name."""
        session, withheld = self._session, frozenset[str]()
        if self._is_sharded and not check_features(session, SHARDS):
            withheld = _OF_WEIGHTS | LAYER_KINDS
        elif self._world.parts > 1 and not check_features(session, AVERAGING):
            withheld = _OF_WEIGHTS
        if withheld:
            self._observer.withheld, plan = withheld, session.plan
            plan.measured -= withheld
            plan.set_taps({kind: taps for kind, taps in plan.taps.items() if kind not in withheld})
            self.narrow = lambda _, kinds: kinds - withheld

    def _without_replicas(self, step: int, kinds: frozenset[str]) -> frozenset[str]:
        """Return the kinds to record in a step, usually without those that every replica has."""
        return kinds - _REPLICATED if step % (REPLICA_STRIDE * self._session.stride) else kinds
