"""The kernel's row for an array, so that the CPU kernel's property tests can be run on it."""

import numpy as np
import torch

from layerscope._frameworks.torch.device_streams import DeviceStream
from layerscope._record.torch.device.elements import UnitLayout
from layerscope._record.torch.device.kernel.choice import launcher_for
from layerscope._record.torch.device.kernel.jobs import Job
from layerscope._record.torch.device.kernel.queue import JobQueue
from layerscope._record.torch.device.rows import DeviceRow
from layerscope._stats.packing import Packed
from layerscope._stats.row_buffer import RowBuffer, UnitHistory
from tests.stats.oracle import WEIGHT, rows_of


def row_of(array, scale=1.0, implied_zeros=0, device="cpu"):
    row, sheet = DeviceRow(0, WEIGHT, 0, 0, array.dtype.name), RowBuffer()
    if implied_zeros and not array.size:
        array, implied_zeros = np.zeros(1, "u1"), implied_zeros - 1
    if array.size:
        values = torch.from_numpy(array.view("u1")).to(device, copy=True)
        values = values.view(getattr(torch, array.dtype.name))
        queue = JobQueue(launcher_for, None)
        stream = DeviceStream.of(values.device)
        queue.add(stream, Job(values, UnitLayout(), False), row, implied_zeros)
        queue.launch()
        [block] = queue.blocks
        block.finish_rows(block.memory[: block.used].cpu().numpy())
    else:
        row.leave_empty()
    sheet.add_packed(0, WEIGHT, 0, Packed(row.vector, row.dtype, ()), scale, UnitHistory())
    return rows_of(sheet)[0]
