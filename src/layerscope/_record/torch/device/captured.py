"""The kernel's launches inside one CUDA graph, whose every replay then gives rows."""

from collections.abc import Callable

import torch
from torch import Tensor

from layerscope._frameworks.torch.device_streams import DeviceStream
from layerscope._record.torch.device.kernel.launcher import Launcher
from layerscope._record.torch.device.kernel.outputs import OutputBlock
from layerscope._record.torch.device.kernel.queue import JobQueue
from layerscope._record.torch.device.rows import DeviceRow, Repeats
from layerscope._record.torch.device.transfer import StepTransfer

# No event can time a part of a replay. So the budget is charged what a modest GPU would need.
_BYTES_PER_SECOND, _LAUNCH_SECONDS = 1e12, 2e-6


class CapturedRows:
    """The rows that were observed while a graph was captured, as a pattern for those of a replay.

    Make it before the capture begins, and keep it for as long as the graph may be replayed, since
    the graph writes to its memory. It holds nothing of the model or the session.

    Attributes:
        inputs: The model's arguments. The graph reads them even if the model does not, so the user
            must not be able to free them.
    """

    def __init__(self, device: torch.device, has_kernel: bool) -> None:
        self.rows: list[DeviceRow] = []
        self.inputs: list[Tensor] = []
        self.jobs, self.repeats = JobQueue(self._launcher_for, None), Repeats()
        self._device = device
        # Memory from the graph's own pool could be overwritten early in a replay.
        with torch.inference_mode(False):
            self._gate = torch.empty(1, dtype=torch.int32, device=device) if has_kernel else None
        self._is_on: bool | None = None
        self._launchers: dict[DeviceStream, Launcher] = {}

    def switch(self, is_on: bool) -> None:
        """Have the coming replays read their tensors, or leave the launches at once."""
        if self._launchers and self._gate is not None and is_on != self._is_on:
            self._gate.fill_(is_on)
            self._is_on = is_on

    def add_replay(
        self, transfer: StepTransfer, renew: Callable[[DeviceRow], DeviceRow | None]
    ) -> None:
        """Add the rows of the replay that has just been started to a transfer.

        ``renew`` returns a copy of a row for the current step, or None to leave it out.
        """
        stream = DeviceStream.of(self._device)
        rows = {id(row): new for row in self.rows if (new := renew(row)) is not None}
        # The next replay overwrites this memory, perhaps before the copy to the host.
        scales = {id(row.scale): row.scale for row in rows.values()}
        copies = {key: scale.clone() for key, scale in scales.items() if isinstance(scale, Tensor)}
        for row in rows.values():
            row.scale = copies.get(id(row.scale), row.scale)
            row.same_as = row.same_as and rows.get(id(row.same_as))
        for copy in copies.values():
            transfer.add(DeviceStream.of(copy.device), copy)
        for block in self.jobs.blocks:
            entries = [
                (rows[id(row)], at, form) for row, at, form in block.entries if id(row) in rows
            ]
            memory = block.memory[: block.used].clone()
            transfer.jobs.blocks.append(OutputBlock(stream, memory, block.used, entries))
        transfer.rows += rows.values()
        launches = sum(len(block.entries) for block in self.jobs.blocks)
        transfer.untimed_seconds += self.jobs.size / _BYTES_PER_SECOND + launches * _LAUNCH_SECONDS

    def _launcher_for(self, stream: DeviceStream) -> Launcher | None:
        if self._gate is None or stream.device != self._device:
            return None
        if stream not in self._launchers:
            self._launchers[stream] = Launcher(stream, self._gate)
        return self._launchers[stream]
