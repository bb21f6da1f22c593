"""The one point that every observed tensor passes through."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.memory import (
    UnreadableError,
    check_readable,
    dtype_name,
    is_sparse,
    locate,
)
from layerscope._record.plan import Plan
from layerscope._record.session import Session
from layerscope._summary.rows import Series
from layerscope._summary.schema import LAST_CALL
from layerscope._summary.sheet import UnitHistory
from layerscope._summary.team import team_of

# Below this many elements, reading a tensor again is cheaper than remembering it.
_WORTH_REMEMBERING = 1 << 15


class Track:
    """One kind of one tensor."""

    __slots__ = ("always", "histories", "series", "unit_axis")

    def __init__(self, series: Series, unit_axis: int | None = None) -> None:
        self.series = series
        self.unit_axis = unit_axis
        # Whether it gets statistics on every recorded step, whatever the kinds chosen.
        self.always = False
        self.histories: dict[int, UnitHistory] = {}


class Observer:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._sheet = session.sheet
        self._team = team_of(internals.NATIVE_LIBRARY)
        self._latest: tuple[tuple[object, ...], weakref.ref[Tensor], int, int, bool] | None = None

    def follow_thread_count(self) -> None:
        self._sheet.use_threads(self._team, torch.get_num_threads())

    def track(self, kind: str, name: str, layer: str, unit_axis: int | None = None) -> Track:
        return Track(self.session.series(kind, name, layer), unit_axis)

    def announce(
        self, step: int, track: Track, tensor: Tensor, aliases: Sequence[str] = ()
    ) -> None:
        series = track.series
        shapeless = tensor.is_nested or torch.nn.parameter.is_lazy(tensor)
        record = {
            "name": series.name,
            "layer": series.layer,
            "role": series.kind,
            "shape": None if shapeless else list(tensor.shape),
            "dtype": dtype_name(tensor),
            "aliases": list(aliases),
        }
        self.session.journal.event(step, "tensors", tensors=[record])

    def observe(
        self, plan: Plan, track: Track, call: int, tensor: Tensor, scale: float = 1.0
    ) -> bool:
        """Record ``tensor`` times ``scale``. Return False if it was found not to be finite."""
        series = track.series
        try:
            if plan.taps:
                self.tap(plan, series, call, tensor, scale)
                if series.kind not in plan.measured and not (track.always and plan.recorded):
                    return True
            dense, address, code, count = locate(tensor)
        except UnreadableError as error:
            self.cannot_observe(plan, series, str(error))
            return True

        history, units, stride, implied = None, 0, 0, 0
        if dense is not tensor and is_sparse(tensor):
            implied = tensor.numel() - count
        elif track.unit_axis is not None and count and dense.ndim > 1:
            units = dense.size(track.unit_axis)
            stride = dense.stride(track.unit_axis) if units > 1 else 1
            slot = min(call, LAST_CALL)
            history = track.histories.get(slot) or track.histories.setdefault(slot, UnitHistory())

        large = count >= _WORTH_REMEMBERING and dense is tensor and not tensor.is_inference()
        if large:
            # A child's output is often its parent's too, and then has the same gradient.
            key = (address, code, count, scale, units, stride, series.kind)
            if (finite := self._repeat(plan, series, call, key)) is not None:
                return finite
        row = self._sheet.length
        finite = self._sheet.add(
            plan.step, series, call, address, code, count, scale, history, units, stride, implied
        )
        if large and series.kind.startswith("activation") and self._sheet.length == row + 1:
            self._latest = (key, weakref.ref(tensor), internals.version(tensor), row, finite)
        return finite

    def tap(self, plan: Plan, series: Series, call: int, tensor: Tensor, scale: float = 1) -> None:
        if taps := plan.taps.get(series.kind):
            check_readable(tensor)
            with (
                torch.no_grad(),
                torch.autocast(tensor.device.type, enabled=False),
                # A metric that samples must not shift the training's dropout masks.
                torch.random.fork_rng([tensor.device] if tensor.is_cuda else []),
            ):
                value = tensor.detach()
                if scale != 1:
                    # In half precision, unscaling would round small gradients to zero.
                    value = value.to(torch.promote_types(value.dtype, torch.float32)) * scale
                for tap in taps:
                    tap(plan.step, series, call, value)

    def cannot_observe(self, plan: Plan, series: Series, reason: str) -> None:
        self.session.journal.unobserved(plan.step, f"{series.kind} {series.name!r}", reason)

    def _repeat(
        self, plan: Plan, series: Series, call: int, key: tuple[object, ...]
    ) -> bool | None:
        if self._latest is None:
            return None
        latest_key, reference, version, row, finite = self._latest
        # Only the very next row: over longer spans, memory also changes behind PyTorch's back.
        if latest_key != key or row != self._sheet.length - 1:
            return None
        earlier = reference()
        if earlier is None or internals.version(earlier) != version:
            return None
        if not self._sheet.repeat(plan.step, series, call, row):
            return None
        self._latest = (key, reference, version, row + 1, finite)
        return finite
