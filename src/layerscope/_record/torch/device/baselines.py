"""What is kept of a weight on its device, so that its update can be measured."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from layerscope._frameworks.torch.device_streams import DeviceStream
from layerscope._record.torch.device import elements, updates
from layerscope._record.torch.device.elements import UnitLayout
from layerscope._record.torch.device.groups import GroupQueue
from layerscope._record.torch.device.kernel.jobs import Job
from layerscope._record.torch.device.rows import DeviceRow
from layerscope._record.torch.device.transfer import StepTransfer
from layerscope._record.torch.device.updates import DeviceUpdateCheck
from layerscope._stats.sampling import update_positions


class DeviceBaseline:
    """A sample of a weight from before its update and, if its check asks for one, a sketch.

    The kernel's jobs are only queued here, and the caller launches them.

    Attributes:
        check: For a large weight, what tells whether the sample represents its update.
        form: The weight's device, dtype and size.
        sketch: The sketch, or None.
        geometry: How the kernel read the weight, or None if PyTorch's operations did.
    """

    def __init__(
        self,
        transfer: StepTransfer,
        stream: DeviceStream,
        values: Tensor,
        check: DeviceUpdateCheck | None,
        by_kernel: bool,
    ) -> None:
        self.check, self.form = check, (values.device, values.dtype, values.numel())
        self.sketch: Tensor | None = None
        sketches = check is not None and check.evenness.needs_sketch
        # If the weight's own row is waiting for its launch, the same reading serves both.
        job = transfer.jobs.waiting_for(stream, values) if by_kernel else None
        if by_kernel and job is None:
            transfer.jobs.add(stream, job := Job(values, UnitLayout(), True), None)
        self.geometry = job.geometry if job else None
        if job is None:
            self._sample = _sample_of(stream, values)
            if sketches:
                self.take_sketch(transfer, stream, values)
        else:
            self._sample = job.baseline = job.new_baseline()
            self.sketch = job.sketch = job.new_sketch() if sketches else None

    def take_sketch(self, transfer: StepTransfer, stream: DeviceStream, values: Tensor) -> None:
        """Sketch the weight as it is now, by a reading of its own."""
        if self.geometry is None:
            with stream.timed(transfer.spans):
                self.sketch = updates.sketch(stream, updates.flat_reals(values))
            return
        job = Job(values, UnitLayout(), True)
        job.baseline, job.sketch = job.new_baseline(), job.new_sketch()
        transfer.jobs.add(stream, job, None)
        self.sketch, self.geometry = job.sketch, job.geometry

    def renew_by_kernel(
        self, transfer: StepTransfer, stream: DeviceStream, values: Tensor, row: DeviceRow
    ) -> Callable[[], Tensor]:
        """Queue the update's row, and start afresh. Return what gives the sample's change."""
        job = Job(values, UnitLayout(), True)
        if job.geometry != self.geometry:
            self.sketch = None  # Its parts are no longer the weight's.
        job.baseline, job.sketch, job.is_update = self._sample, self.sketch, True
        transfer.jobs.add(stream, job, row)

        def sampled_change() -> Tensor:
            transfer.jobs.launch()
            return self._sample[1]

        return sampled_change

    def renew_by_operations(
        self,
        transfer: StepTransfer,
        stream: DeviceStream,
        values: Tensor,
        row: DeviceRow,
        groups: GroupQueue,
    ) -> Callable[[], Tensor]:
        """Do as `renew_by_kernel`, with PyTorch's operations."""
        before, earlier, self._sample = self._sample, self.sketch, _sample_of(stream, values)
        if not (self.check and self.check.has_saved):
            groups.add_change(stream, row, before, self._sample)
        if earlier is not None:
            self.take_sketch(transfer, stream, values)
            assert self.sketch is not None
            row.numbers = [norm := updates.norm_between(earlier, self.sketch)]
            transfer.add(stream, norm)
        return partial(updates.difference, self._sample, before)


def _sample_of(stream: DeviceStream, values: Tensor) -> Tensor:
    return elements.take(values, elements.positions(stream, update_positions, values.numel()))
