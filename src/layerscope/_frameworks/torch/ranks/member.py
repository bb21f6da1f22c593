"""What a watcher does besides, as one rank of a job. It never calls a collective operation."""

import torch.distributed as dist
from torch import Tensor

from layerscope._frameworks.torch.inventory import Inventory
from layerscope._frameworks.torch.ranks.clock import WorkClock
from layerscope._frameworks.torch.ranks.internals import ignored_by, partitioner_of, running_ddp
from layerscope._frameworks.torch.ranks.layout import Layout, Part, find_layout
from layerscope._frameworks.torch.ranks.observer import RankObserver
from layerscope._frameworks.torch.ranks.shards import is_dtensor, local_values
from layerscope._record.session import Session

# With more replicas than this, most record their weights on only one recorded step in so many.
MOST_FULL_REPLICAS = 8
REPLICA_STRIDE = 16
_REPLICATED = frozenset({"weight", "grad", "update", "buffer"})


def in_job(session: Session) -> bool:
    """A group of one counts too, since it can hold DTensors."""
    return session.writer.world_size > 1 or (dist.is_available() and dist.is_initialized())


def note_late_group(session: Session) -> None:
    if in_job(session) and dist.get_world_size() > 1:
        reason = "watch was called before init_process_group, with no RANK and WORLD_SIZE set"
        session.journal.unobserved(session.step, "the other ranks", reason)
        session.boundary.warn("ranks", f"This run covers one rank only, since {reason}.")


class Rank:
    def __init__(self, observer: RankObserver, inventory: Inventory) -> None:
        self._observer, self._inventory = observer, inventory
        self._session = session = observer.session
        self._world = Part(session.writer.origin.rank, session.writer.world_size)
        self._clock = WorkClock(session) if self._world.parts > 1 else None
        self._seen: object = None
        self.is_under_ddp = False
        session.for_metrics = local_values
        # A frozen model may be called before any step begins.
        self._find_layout()

    def start_step(self) -> None:
        """The model may have been wrapped or sharded since it was last seen."""
        inventory, session = self._inventory, self._session
        # A new list of loose parameters is made whenever any is frozen, thawed or replaced.
        if self._seen is inventory.loose:
            return
        if any(partitioner_of(probe.parameter) for probe in inventory.parameters.values()):
            inventory.survey_models(session.step)
        self._seen, structure = inventory.loose, inventory.structure
        layout, parameters = self._find_layout(), self._parameters()
        ddp = running_ddp()
        self.is_under_ddp = ddp is not None
        if ddp is not None and not any(map(is_dtensor, parameters)):
            own = ignored_by(ddp) & inventory.parameters.keys()
            for identity in own:
                self._observer.set_apart(inventory.parameters[identity].name)
            is_spare = layout.batch.part and not (own or session.writer.leads)
            if is_spare and layout.batch.parts > MOST_FULL_REPLICAS:
                session.narrow = self._without_replicas
        if self._clock and layout.model.parts > 1:
            self.detach()
            reason = "the waits between tensor-parallel ranks cannot be told from work"
            session.journal.unobserved(session.step, "each rank's compute_seconds", reason)
        elif self._clock and not (structure.tables.managed or inventory.has_lazy_parameters):
            self._clock.follow([p for p in parameters if p.is_leaf and not partitioner_of(p)])

    def note_forward(self, layer: str) -> None:
        if not self._observer.entries:
            self._observer.entries.add(layer)
        if self._clock:
            self._clock.note_forward()

    def note_step(self) -> None:
        if self._clock:
            self._clock.note_step()

    def detach(self) -> None:
        clock, self._clock = self._clock, None
        if clock:
            clock.detach()

    def _parameters(self) -> list[Tensor]:
        slots = self._inventory.structure.parameters.values()
        return [slot.tensor for slot in slots if slot.tensor is not None]

    def _find_layout(self) -> Layout:
        managed = self._inventory.structure.tables.managed
        self._observer.pieces.follow(self._inventory.structure)
        self._observer.layout = find_layout(self._world, self._parameters(), managed, running_ddp())
        return self._observer.layout

    def _without_replicas(self, step: int, kinds: frozenset[str]) -> frozenset[str]:
        return kinds - _REPLICATED if step % (REPLICA_STRIDE * self._session.stride) else kinds
