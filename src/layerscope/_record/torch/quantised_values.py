"""Records the values of quantised tensors, decoding one at a time and a frozen one only once."""

from layerscope._frameworks.torch.memory import UnreadableError
from layerscope._frameworks.torch.quantised import Quantised
from layerscope._record.plan import StepPlan
from layerscope._record.series import TensorSeries
from layerscope._record.torch.device.rows import DeviceRow
from layerscope._record.torch.observer import Observer
from layerscope._stats.row_buffer import KeptRow


class QuantisedReader:
    """Records one quantised tensor. While that stays the same, each step gets a copy of its row."""

    def __init__(self, observer: Observer, target: TensorSeries) -> None:
        self._observer, self._target = observer, target
        self._row: KeptRow | DeviceRow | None = None
        self._fingerprint: object = None

    def take(self, plan: StepPlan, tensor: Quantised, is_frozen: bool) -> None:
        """Record the tensor. A snapshot or a metric that wants it has it decoded again."""
        observer, target = self._observer, self._target
        fingerprint = tensor.fingerprint() if is_frozen else None
        if fingerprint is None or fingerprint != self._fingerprint:
            self._row, self._fingerprint = None, fingerprint
        if self._row is None or target.series.kind in plan.taps:
            self._read(plan, tensor)
        elif isinstance(self._row, DeviceRow):
            observer.device.repeat(plan.step, target.series, self._row)
        else:
            observer.session.row_buffer.add_kept(plan.step, target.series, self._row)

    def _read(self, plan: StepPlan, tensor: Quantised) -> None:
        observer, target = self._observer, self._target
        try:
            observer.device.check_not_captured(tensor.parts[0])
            values = tensor.values()
        except UnreadableError as error:
            observer.cannot_observe(plan, target, str(error))
            return
        with observer.device.unbatched():
            observer.observe(plan, target, 0, values)
            rows = observer.device if observer.device.holds(values) else observer.session.row_buffer
            self._row = rows.keep_latest(plan.step, target.series)
