"""A block of device memory that jobs write their outputs to, and its reading on the host."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from layerscope._frameworks.torch.device_streams import DeviceStream
from layerscope._record.torch.device.kernel.jobs import FIGURES, HEAD, Job
from layerscope._record.torch.device.reductions import DeviceReduction, packed_vectors
from layerscope._record.torch.device.rows import DeviceRow
from layerscope._stats.schema import MOST_UNITS


class Form(NamedTuple):
    """What outputs must have in common to be read together."""

    length: int
    size: int
    units: int
    implied_zeros: int
    has_distance: bool

    @classmethod
    def of(cls, job: Job, implied_zeros: int) -> "Form":
        has_distance = job.is_update and job.sketch is not None
        return cls(job.output_length, job.summarised, job.units.number, implied_zeros, has_distance)


@dataclass(slots=True)
class OutputBlock:
    """The outputs of some jobs on one stream.

    Attributes:
        stream: The stream.
        memory: A float64 vector, of which the first ``used`` numbers have been given out.
        entries: For each job that has been launched: its row, and its output's start and form.
    """

    stream: DeviceStream
    memory: Tensor
    used: int = 0
    entries: list[tuple[DeviceRow, int, Form]] = field(default_factory=list)

    def finish_rows(self, arrived: NDArray[Any]) -> None:
        """Give each row its vector, from the host's copy of the memory."""
        for form, rows, starts in self._by_form():
            outputs = np.stack([arrived[start : start + form.length] for start in starts])
            watched = min(form.units, MOST_UNITS)
            sample, flags = np.split(outputs[:, HEAD:], [form.length - HEAD - watched], 1)
            parts = [outputs[:, None, : FIGURES - 1], sample, flags != 0]
            reduced = DeviceReduction([form.size], [], form.size // (form.units or form.size))
            vectors = packed_vectors(reduced, parts, form.implied_zeros)
            for row, vector, output in zip(rows, vectors, outputs, strict=True):
                row.vector, row.units = vector, watched
                if form.has_distance:
                    row.numbers = [*row.numbers, float(output[FIGURES]) ** 0.5]

    def _by_form(self) -> Iterator[tuple[Form, list[DeviceRow], list[int]]]:
        groups: dict[Form, tuple[list[DeviceRow], list[int]]] = defaultdict(lambda: ([], []))
        for row, start, form in self.entries:
            groups[form][0].append(row)
            groups[form][1].append(start)
        return ((form, *group) for form, group in groups.items())
