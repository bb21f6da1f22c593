"""Writes a captured step as an incident, to the user's private folder or into the run."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, count, groupby
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.quantised import quantised
from layerscope._frameworks.torch.rng_autocast import accelerators_of
from layerscope._frameworks.torch.sharding import is_split
from layerscope._frameworks.torch.structure import Structure
from layerscope._record.live import print_to_stderr
from layerscope._record.metrics import as_number
from layerscope._record.session import Session
from layerscope._record.spike_detector import Spike
from layerscope._record.torch.incidents.arguments import missing_in
from layerscope._record.torch.incidents.capture import CapturedCall, CapturedStep
from layerscope._record.torch.incidents.finiteness import non_finite_except_masks
from layerscope._record.torch.incidents.loader_indices import LoaderIndices
from layerscope._record.torch.incidents.loss_terms import OUTPUT
from layerscope._record.torch.incidents.samples import batch_size, sample_columns
from layerscope._record.torch.incidents.values import RawCopy, bytes_of, is_storable, to_stored
from layerscope._store import incidents
from layerscope._store.incidents import write_archive, write_incident, write_record
from layerscope._util.text import listed

MOST_SPIKES = 16
# A spike that follows another within so many steps is taken for its consequence.
_CONSEQUENCE_STEPS = 10
_DEFAULT_WEIGHT_BYTES = 10**9
# The private folder's space is divided between the ranks, but never more ways than this.
_RANKS_ON_A_MACHINE = 16
# Room for the description, and for the headers of each array.
_SPARE_BYTES, _HEADER_BYTES = 1 << 20, 512
_TOO_LARGE = "an input that was too large to hold until the fault was found"
_KNOWN_LATE = (
    "The weights were not kept, since the device reported the spike only after their update. "
    'With on_spike="skip" they are.'
)


class _Contents(NamedTuple):
    """What goes into one incident. ``head`` is the start of its description."""

    head: dict[str, Any]
    step: CapturedStep
    structure: Structure
    calls: list[CapturedCall]
    earlier: list[list[CapturedCall]]
    state: dict[str, Tensor] | None
    samples: dict[str, NDArray[Any]]


class IncidentWriter:
    """Saves the incidents of one attempt on one rank, within the bounds on their number and size.

    With ``incident_bytes`` they go into the run. Otherwise, since they hold training data, they go
    to the private folder, and the run gets only records that point there.

    Attributes:
        wants_non_finite: Whether the first NaN or infinity is yet to be saved.
    """

    def __init__(self, session: Session, undo: ExitStack) -> None:
        self._session, self._given = session, session.options.incident_bytes
        self.wants_non_finite = self._given != 0
        self._loaders = LoaderIndices(session.boundary, undo) if self._given != 0 else None
        ranks = min(session.writer.world_size, _RANKS_ON_A_MACHINE)
        self._share = incidents.MOST_PRIVATE_BYTES // ranks
        # The spikes share their room, and leave the NaN all of its own.
        self._room_for_spikes = self._share // 4 if self._given is None else self._given
        self._heights: dict[int, float] = {}
        self._latest: tuple[int, Spike] | None = None

    @property
    def wants_spikes(self) -> bool:
        """Whether there is room for another spike."""
        return len(self._heights) < MOST_SPIKES and self._room_for_spikes > 0

    def save_non_finite(
        self, step: CapturedStep, structure: Structure, cause: str, number: int
    ) -> None:
        """Save as much of the captured step as fits, as the NaN or infinity at step ``number``."""
        self.wants_non_finite, given, half = False, self._given, self._share // 2
        with internals.unseen_by_modes(), torch.no_grad():
            calls = _chosen_calls(step, given or half)
            room = given - sum(map(_bytes_in, calls)) if given else min(_DEFAULT_WEIGHT_BYTES, half)
            head, state = {"step": number, "cause": cause}, _good_state(step, structure, room)
            self._save(_Contents(head, step, structure, calls, [], state, self._samples(calls)))

    def save_spikes(
        self,
        whole: CapturedStep,
        earlier: Iterable[CapturedStep],
        structure: Structure,
        number: int,
        is_late: bool = False,
    ) -> None:
        """Save the first of a step's spikes that is worth keeping, with some ordinary steps.

        ``is_late`` says that the weights have been updated since.
        """
        whole.is_ordinary = False
        while whole.spikes:
            update, spike, is_skipped = whole.spikes.pop(0)
            if not self._admits(number, spike, is_skipped):
                continue
            self._heights[number] = spike.height
            own = [call for call in whole.calls if call.update == update]
            step = CapturedStep(own, dict(whole.notes), has_seen_call=whole.has_seen_call)
            head = {"step": number, "cause": incidents.SPIKE, "spike": spike._asdict()}
            with internals.unseen_by_modes(), torch.no_grad():
                calls, others = _chosen_calls(step, self._room_for_spikes), []
                self._room_for_spikes -= sum(map(_bytes_in, calls))
                for each in earlier:
                    like = _like(each.calls, calls)
                    if like and (size := sum(map(_bytes_in, like))) <= self._room_for_spikes:
                        self._room_for_spikes -= size
                        others.append(like)
                state = None
                if is_late:
                    step.note(_KNOWN_LATE)
                elif calls:
                    room = min(self._room_for_spikes, self._given or _DEFAULT_WEIGHT_BYTES)
                    state = _good_state(step, structure, room)
                self._room_for_spikes -= sum(map(bytes_of, (state or {}).values()))
                samples = self._samples(calls)
                self._room_for_spikes -= sum(column.nbytes for column in samples.values())
                self._save(_Contents(head, step, structure, calls, others, state, samples))

    def _admits(self, number: int, spike: Spike, is_skipped: bool) -> bool:
        """Tell whether a spike is a new one, and once there have been several, a far higher one."""
        latest, self._latest = self._latest, (number, spike)
        if latest is not None and number - latest[0] <= (1 if is_skipped else _CONSEQUENCE_STEPS):
            is_higher = spike.of == latest[1].of and spike.height > 2 * latest[1].height
            if number in self._heights or not is_higher:
                return False
        if len(self._heights) >= MOST_SPIKES // 2:
            return self.wants_spikes and spike.height > 2 * max(self._heights.values())
        return self.wants_spikes

    def _samples(self, calls: list[CapturedCall]) -> dict[str, NDArray[Any]]:
        guard = self._session.boundary.guard
        return guard("the incident's samples", sample_columns)(calls, self._loaders) or {}

    def _save(self, contents: _Contents) -> None:
        session, writer = self._session, self._session.writer
        number, cause = contents.head["step"], contents.head["cause"]
        if self._given:
            description, values = _describe(contents)
            write_incident(writer.folder, writer.origin, description, _stored(values))
            return
        key = incidents.new_key()
        what, where = ("a NaN or infinity", "run.incident")
        if cause == incidents.SPIKE:
            what, where = "a spike", "run.incidents"
        try:
            outcome = (
                f"kept the step for {where} in {_write_privately(session, key, contents)}. That is "
                "training data, so it is outside the run, and is deleted after "
                f"{incidents.MOST_PRIVATE_DAYS} days"
            )
        except OSError as error:
            key, outcome = "", f"could not keep the step in the private folder ({error})"
        write_record(writer.folder, writer.origin, number, cause, key or None)
        if not session.options.quiet:
            print_to_stderr(f"layerscope found {what} at step {number}, and {outcome}.")


def _write_privately(session: Session, key: str, contents: _Contents) -> str:
    """Write the incident to the private folder, with weights if they fit, and return its path."""
    description, values = _describe(contents)
    size = _SPARE_BYTES + sum(_size(value) + _HEADER_BYTES for value in values.values())
    folder = incidents.make_incident_folder()
    try:
        session.writer.reserve.check(folder, size)
    except OSError:
        if not contents.state:
            raise
        contents.step.note("The weights were not kept, since the disk had too little room.")
        return _write_privately(session, key, contents._replace(state=None))
    incidents.prune_private_files(size)
    with incidents.create_private_file(key) as file:
        write_archive(file, description, _stored(values))
    return str(incidents.private_path(key))


def _like(earlier: list[CapturedCall], calls: list[CapturedCall]) -> list[CapturedCall]:
    """Return the calls of an earlier step that were for the same update as these, if any were.

    A GAN's two updates have different losses, or call its models a different number of times.
    """

    def form(group: list[CapturedCall]) -> list[tuple[str, list[str]]]:
        first = [call for call in group if call.terms and call.micro_batch == group[-1].micro_batch]
        return [(c.description["layer"], [term.function for term in c.terms]) for c in first]

    groups = (list(group) for _, group in groupby(earlier, lambda call: call.update))
    return next((group for group in groups if form(group) == form(calls)), [])


def _chosen_calls(step: CapturedStep, room: int) -> list[CapturedCall]:
    """Return, in order, the calls that may have caused the fault and that fit in ``room`` bytes."""
    calls = [call for call in step.calls if call.has_returned or call is step.calls[-1]]
    if any(call.is_reached for call in calls):
        # The calls that no backward pass reached are validation, or batches that the user skipped.
        calls = [call for call in calls if call.is_reached or call.fault or call.attachment is None]
    for call in calls:
        call.secure_inputs(by_copy=False)
        for key, (_, node) in call.references.items():
            if key not in call.inputs:
                node.clear()
                node.update({"is": "missing", "what": _TOO_LARGE})
    if any(call.fault for call in calls):
        calls = [call for call in calls if call.fault or not (call.is_checked and call.references)]
    kept = set()
    for call in sorted(
        calls, key=lambda call: (not call.fault, call.is_checked, not call.is_reached)
    ):
        if (size := _bytes_in(call)) <= room:
            room -= size
            kept.add(call)
        else:
            step.note("Some of the step's calls did not fit in incident_bytes.")
    if not step.has_seen_call:
        step.note("No call of the model was seen, as in a compiled function or a script.")
    return [call for call in calls if call in kept]


def _describe(contents: _Contents) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the incident's JSON description, and the tensors for the keys that it mentions."""
    step, calls, numbers = contents.step, contents.calls, count()
    paths = [layer.path for layer in contents.structure.layers.values()]
    devices = accelerators_of(slot.tensor for slot in contents.structure.parameters.values())
    values: dict[str, Any] = {}

    def keys_for(prefix: str, named: dict[str, Any]) -> dict[str, str]:
        keys = {name: f"{prefix}{index}" for index, name in enumerate(named)}
        values.update(zip(keys.values(), named.values(), strict=True))
        return keys

    def describe(call: CapturedCall) -> dict[str, Any]:
        number, unscale = next(numbers), as_number(call.unscale)
        values.update(call.inputs)
        # If the model's layers have changed since the call, no training flags are saved.
        fits = len(paths) == len(call.modes)
        return call.description | {
            "random": keys_for(f"random{number}_", call.random.arrays(devices)),
            "gradients": keys_for(f"gradient{number}_", call.gradients),
            "gradient_samples": keys_for(f"sample{number}_", call.samples),
            "training": dict(zip(paths, call.modes, strict=True)) if fits else {},
            "reached": call.is_reached,
            "micro_batch": call.micro_batch,
            "rows": batch_size(call),
            "is_fed": call.is_fed,
            "loss_scale": 1 / (unscale or 1),
            "loss": sum(map(as_number, call.losses)) * unscale if call.losses else None,
            "losses": [
                {
                    "function": term.function,
                    "settings": term.settings,
                    "output": term.output.suffix,
                    "path": term.path,
                    "by_sample": term.function == OUTPUT or term.is_by_sample(batch_size(call)),
                    "tensors": keys_for(f"loss{number}_{index}_", term.tensors),
                    "value": term.sums[0].sum().item() * unscale,
                }
                for index, term in enumerate(call.terms)
                if term.output
                and term.sums
                and (term.function == OUTPUT or "target" in term.tensors)
            ],
        }

    for call in calls:
        for what in missing_in([*call.description["args"], *call.description["kwargs"].values()]):
            step.note(f"It lacks {what}.")
        if call.samples:
            step.note(
                "The output's gradient was too large to keep, so replay sends a sample of it."
            )
        if call.has_changed_input:
            step.note(
                "An input, too large to copy, was changed after the call and is kept as changed."
            )
    for call in chain(calls, *contents.earlier):
        for term in call.terms:
            term.add_up()
    described = list(map(describe, calls))
    return contents.head | {
        "loss_scale": max((call["loss_scale"] for call in described if call["reached"]), default=1),
        "calls": described,
        "earlier": [list(map(describe, each)) for each in contents.earlier],
        "samples": keys_for("column", contents.samples),
        "has_weights": contents.state is not None,
        "state": keys_for("state", contents.state or {}),
        "notes": list(step.notes),
    }, values


def _good_state(step: CapturedStep, structure: Structure, room: int) -> dict[str, Tensor] | None:
    """Return the finite weights and buffers by name, or None if they cannot be saved."""
    if any(is_split(slot.tensor) for slot in structure.parameters.values()):
        step.note("The weights are spread over several ranks.")
        return None
    weights, buffers = (
        {
            slot.names[0]: tensor
            for slot in slots.values()
            if (tensor := slot.tensor) is not None and is_storable(tensor)
        }
        for slots in (structure.parameters, structure.buffers)
    )
    if (size := sum(map(bytes_of, (weights | buffers).values()))) > room:
        step.note(f"The weights ({size:,} bytes) did not fit in incident_bytes.")
        return None
    if names := list(non_finite_except_masks(weights)):
        step.note(f"The weights were not kept, since {listed(names, 3)} had already gone bad.")
        return None
    if any(s.tensor is not None and quantised(s.tensor) for s in structure.parameters.values()):
        step.note("The quantised weights were not kept, so replay uses those of your model.")
    # Running statistics that this step made non-finite would mislead a replay.
    bad = non_finite_except_masks(buffers)
    return weights | {name: tensor for name, tensor in buffers.items() if name not in bad}


def _size(value: Any) -> int:
    return len(value.data) if isinstance(value, RawCopy) else bytes_of(value)


def _bytes_in(call: CapturedCall) -> int:
    targets = (tensor for term in call.terms for tensor in term.tensors.values())
    return sum(map(_size, (*call.inputs.values(), *call.gradients.values(), *targets)))


def _stored(values: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    return ((key, to_stored(value)) for key, value in values.items())
