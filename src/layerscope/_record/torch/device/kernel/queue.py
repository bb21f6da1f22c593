"""Gives the kernel's jobs their output memory, and launches them at once or as one list."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from layerscope._frameworks.torch.device_streams import DeviceStream, EventPair
from layerscope._record.torch.device.kernel import choice
from layerscope._record.torch.device.kernel.jobs import Job
from layerscope._record.torch.device.kernel.launcher import Launcher
from layerscope._record.torch.device.kernel.outputs import Form, OutputBlock
from layerscope._record.torch.device.rows import DeviceRow

_BLOCK_LENGTH = 1 << 19
# Two events cost the host as much as a launch. So of the launches for one tensor below this size,
# only one in so many is timed, and stands for the others.
_ALWAYS_TIMED, _TIMED_ONE_IN = 1 << 26, 7


class _Queued(NamedTuple):
    job: Job
    row: DeviceRow | None
    implied_zeros: int
    block: OutputBlock
    start: int


class JobQueue:
    """The kernel's jobs for one transfer or one CUDA graph.

    Attributes:
        blocks: The memory that they write to.
        size: The bytes of their tensors.
        spans: The events around their launches, or None if they are not timed.
    """

    def __init__(
        self,
        launcher_for: Callable[[DeviceStream], Launcher | None],
        spans: list[EventPair] | None,
    ) -> None:
        self.blocks: list[OutputBlock] = []
        self.launcher_for, self.spans = launcher_for, spans
        self._open_blocks: dict[DeviceStream, OutputBlock] = {}
        self._waiting: dict[DeviceStream, list[_Queued]] = {}
        self.size = self._untimed = 0

    def add(self, stream: DeviceStream, job: Job, row: DeviceRow | None, zeros: int = 0) -> None:
        """Queue a job for the next `launch`. ``zeros`` counts a sparse tensor's implied zeros."""
        block, length = self._open_blocks.get(stream), job.output_length
        if block is None or block.used + length > _BLOCK_LENGTH:
            memory = torch.empty(_BLOCK_LENGTH, dtype=torch.float64, device=stream.device)
            self.blocks.append(block := OutputBlock(stream, memory))
            self._open_blocks[stream] = block
        job.out, job.has_row = block.memory.data_ptr() + 8 * block.used, row is not None
        self._waiting.setdefault(stream, []).append(_Queued(job, row, zeros, block, block.used))
        block.used += length
        self.size += job.values.nbytes

    def waiting_for(self, stream: DeviceStream, values: Tensor) -> Job | None:
        """Return the latest job if it has yet to read these very values, and has no baseline."""
        job = queued[-1].job if (queued := self._waiting.get(stream)) else None
        if job is None or job.baseline is not None:
            return None
        ours, theirs = (
            (each.data_ptr(), each.dtype, each.shape, each.stride())
            for each in (values, job.values)
        )
        return job if ours == theirs else None

    def launch(self) -> None:
        """Launch the queued jobs. If that fails, they give no rows and the kernel is dropped."""
        waiting, self._waiting = self._waiting, {}
        for stream, queued in waiting.items():
            if (launcher := self.launcher_for(stream)) is None:
                continue
            jobs = [each.job for each in queued]
            has_started = False
            with self._around(stream, jobs):
                try:
                    launcher.launch(jobs)
                    has_started = True
                finally:
                    if not has_started:
                        choice.give_up(stream.device, "a launch failed")
            for job, row, zeros, block, start in queued:
                if row is not None:
                    block.entries.append((row, start, Form.of(job, zeros)))

    def _around(self, stream: DeviceStream, jobs: list[Job]) -> AbstractContextManager[object]:
        """Return the context of a launch, which makes its stream current and may time it."""
        if self.spans is not None:
            if len(jobs) > 1 or jobs[0].geometry.size >= _ALWAYS_TIMED:
                return stream.timed(self.spans)
            self._untimed += 1
            if self._untimed % _TIMED_ONE_IN == 1:
                return stream.timed(self.spans, _TIMED_ONE_IN)
        # A lone job was made a moment ago, on its device's current stream.
        index = stream.device.index
        is_current = len(jobs) == 1 and (index is None or index == torch.cuda.current_device())
        return nullcontext() if is_current else stream.entered()
