"""Launches the kernel for one job or a list of them, without waiting for the device."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from itertools import accumulate, product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from layerscope._frameworks.torch.device_streams import DeviceStream
from layerscope._record.torch.device.elements import UnitLayout
from layerscope._record.torch.device.kernel import jobs as at
from layerscope._record.torch.device.kernel.jobs import Job, Variant
from layerscope._stats.sampling import POINTS
from layerscope._stats.schema import SAMPLE

_NO_JOB = (0,) * at.JOB_FIELDS
_USUAL_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int64)

# The variants for a single job that have been launched on each device, and so are loaded there.
_loaded: set[tuple[torch.device, Variant]] = set()


class Launcher:
    """Launches jobs on one stream, which has to be the current one.

    Its launches run one after another, so they share a workspace. With a ``gate``, it launches into
    a CUDA graph, whose replays then do their jobs only while that integer is not zero.
    """

    def __init__(self, stream: DeviceStream, gate: Tensor | None = None) -> None:
        self._stream, self._gate = stream, gate
        self._points = points_on(stream.device).data_ptr()
        # The outgrown ones stay, since a graph may still use them.
        self._workspaces: list[Tensor] = []
        self._room = 0

    def launch(self, jobs: Sequence[Job]) -> None:
        """Launch the jobs, with one launch for all those of a variant."""
        # A graph cannot hold the upload of a table, and its launches cost the host nothing.
        if len(jobs) == 1 or self._gate is not None:
            for job in jobs:
                self._start(job.programs, job.variant, 0, 0, job.fields())
                _loaded.add((self._stream.device, job.variant))
            return
        groups: dict[Variant, list[Job]] = {}
        for job in jobs:
            groups.setdefault(job.variant, []).append(job)
        for variant, group in groups.items():
            for start in range(0, len(group), at.MOST_JOBS):
                some = group[start : start + at.MOST_JOBS]
                *firsts, programs = accumulate((job.programs for job in some), initial=0)
                rows = [firsts, *zip(*(job.fields() for job in some), strict=True)]
                table = self._stream.upload(np.array(rows, np.int64))
                self._start(programs, variant, table.data_ptr(), len(some), _NO_JOB)

    def load_usual(self) -> None:
        """Load enough variants for `loaded_job` to read any tensor of a usual dtype."""
        device = self._stream.device
        for dtype, any_layout in product(_USUAL_DTYPES, (False, True)):
            values = torch.zeros(1, dtype=dtype, device=device)
            if (device, Job(values, UnitLayout(), False, any_layout).variant) not in _loaded:
                self.figures(values, any_layout)

    def figures(self, values: Tensor, any_layout: bool = False) -> Tensor:
        """Return the ten `reductions._figures` of a real tensor, as one row."""
        job = Job(values, UnitLayout(), False, any_layout)
        out = values.new_empty((1, job.output_length), dtype=torch.float64)
        job.out = out.data_ptr()
        self.launch([job])
        return out[:, : at.FIGURES - 1]

    def _start(
        self, programs: int, variant: Variant, table: int, listed: int, fields: Sequence[int]
    ) -> None:
        if programs > self._room:
            room = max(2 * programs, 2 * at.MOST_PARTS)
            length, device = at.MOST_JOBS + room * at.FIGURES, self._stream.device
            self._workspaces.append(torch.zeros(length, dtype=torch.float64, device=device))
            self._room = room
        gate = 0 if self._gate is None else self._gate.data_ptr()
        memory = self._points, self._workspaces[-1].data_ptr(), gate, table
        start_kernel(programs, (*memory, listed, *fields, *variant, listed > 0), variant.options)


def loaded_job(values: Tensor, units: UnitLayout) -> Job | None:
    """Return a job whose variant is loaded already, if there is one, for use in a CUDA graph.

    CUDA may refuse to load a kernel during a capture, as in vllm-project/vllm#36634.
    """
    jobs = (Job(values, units, False, any_layout) for any_layout in (False, True))
    return next((job for job in jobs if (values.device, job.variant) in _loaded), None)


def start_kernel(programs: int, arguments: Sequence[int], options: dict[str, int]) -> None:
    """Start the kernel on the current device and stream, compiling its variant if need be."""
    kernel = _kernel()
    kernel[(programs,)](*arguments, **options)
    # At each launch, `JITFunction.run` would check that none of these constants has changed.
    getattr(kernel, "used_global_vals", {}).clear()


@cache
def points_on(device: torch.device) -> Tensor:
    """Return the sampled points on a device. They are never freed, since graphs may read them.

    The first call waits for the copy, so that every stream can use them.
    """
    return torch.from_numpy(POINTS[:SAMPLE].copy()).to(device)


@cache
def _kernel() -> Any:
    return import_module(f"{__package__}.program").summarise
