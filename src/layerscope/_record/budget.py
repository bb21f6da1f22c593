"""The overhead budget, which chooses the steps that are recorded in full.

`CostMeter` finds the stride that this process can afford. `Budget` turns that into steps, and adds
the first steps and those after anything suspicious. The steps in between are *light*: see
light_steps.py. The budget only ever chooses among the steps that the option ``every`` allows.
"""

import math
from collections import deque
from collections.abc import Iterable
from statistics import fmean, median
from typing import NamedTuple

from layerscope._record.rank_agreement import RankAgreement, Wish
from layerscope._record.spike_detector import SpikeDetector

# The diagnosis rules need up to 30 recorded steps.
FIRST_STEPS = 32
# How many steps are recorded after something suspicious. Each uses up one credit, and each step of
# the stride earns a fraction of one, so a run that is always suspicious keeps its budget.
BURST = 8
MOST_CREDIT, CREDIT_PER_STRIDE = 2 * BURST, 1 / 8

# The host's time is multiplied by this, since the framework's cost of calling a hook cannot be
# timed from inside the hook.
_UNSEEN_COST = 1.25
_SAMPLES_NEEDED = 3
# Full steps get this much of the budget even if the light steps use it all.
_LEAST_ROOM = 0.25
# A stride is halved only with this much to spare, so that noise does not flip it back and forth.
# The second holds once a halving has had to be undone.
_SLACK, _WIDE_SLACK = 0.95, 0.7
# The samples that pass before the stride may be halved again: at first, and at most.
_FIRST_HOLD, _LONGEST_HOLD = 32, 4096


class StepCost(NamedTuple):
    """The times of a step, or of all the steps from one that ``every`` allows to the next.

    Attributes:
        is_full: Whether it was recorded in full.
        seconds: How long it took. With ``is_device_time``, that is by the device's own clock.
        host: The time that the training thread spent in the recorder.
        background: The CPU time of the recorder's threads meanwhile.
        device: The time of the recorder's work on an accelerator.
        is_async: Whether the host may run ahead of an accelerator.
    """

    is_full: bool
    seconds: float
    host: float
    background: float = 0.0
    device: float = 0.0
    is_async: bool = False
    is_device_time: bool = False

    def then(self, later: "StepCost") -> "StepCost":
        """Return the cost of this step and the next together."""
        return StepCost(
            self.is_full or later.is_full,
            self.seconds + later.seconds,
            self.host + later.host,
            self.background + later.background,
            self.device + later.device,
            later.is_async,
            self.is_device_time and later.is_device_time,
        )


class CostMeter:
    """Measures full and light steps, and finds the stride at which both together fit a share.

    Attributes:
        stride: The factor on the option ``every``. It is a power of two, so that the steps of a
            longer stride are among those of a shorter one.
    """

    def __init__(self, share: float) -> None:
        self.stride, self._share = 1, share
        self._recent: deque[StepCost] = deque(maxlen=64)
        self._full: deque[StepCost] = deque(maxlen=5)
        self._light: deque[StepCost] = deque(maxlen=15)
        # For each of the latest full steps, the share of the host's time that delayed the device.
        self._exposed: deque[float] = deque(maxlen=7)
        self._background = self._host = 0.0
        self._samples = self._changed_at = 0
        self._hold, self._has_fallen = _FIRST_HOLD, False

    def add(self, cost: StepCost) -> None:
        """Take the next sample, and update the stride."""
        self._samples += 1
        self._background = 0.998 * self._background + cost.background
        self._host = 0.998 * self._host + cost.host
        if cost.is_full and cost.is_device_time and self._recent and not self._recent[-1].is_full:
            self._exposed.append(self._exposed_share(cost))
        self._recent.append(cost)
        (self._full if cost.is_full else self._light).append(cost)
        if len(self._full) >= _SAMPLES_NEEDED and (cost.is_full or self._samples % 8 == 0):
            self._move_towards(self._needed())

    @property
    def _slack(self) -> float:
        return _SLACK if self._hold == _FIRST_HOLD else _WIDE_SLACK

    @property
    def _host_factor(self) -> float:
        """What a second in the recorder's hooks costs in all.

        The threads' time has a fixed part, which no stride lowers. Without the cap, it would make
        each full step look dearer as they grow rarer, and so widen the stride without end.
        """
        return _UNSEEN_COST + (min(self._background / self._host, 1.0) if self._host else 0.0)

    def _exposed_share(self, full: StepCost) -> float:
        """Return how much of a full step's extra host time showed in the device's step time.

        None of it does while the device has work queued, and all of it if the device waits.
        """
        light = list(self._light)[-7:]
        host = (full.host - median(each.host for each in light)) * self._host_factor
        device = full.device - median(each.device for each in light)
        delay = full.seconds - median(each.seconds for each in light)
        return (delay - device) / (host - device) if host > device else 1.0

    def _needed(self) -> float:
        """Return the stride that would just meet the budget, or 0 if every step may be full."""
        is_known = len(self._exposed) >= _SAMPLES_NEEDED and self._recent[-1].is_device_time
        exposed = min(max(median(self._exposed), 0.0), 1.0) if is_known else 1.0
        factor = self._host_factor
        allowed = self._share * self._bare_step(exposed)
        # With no light steps to compare, nothing would show that the host has begun to matter.
        at_worst = _level(_delay(each, factor, 1.0) for each in self._full)
        if at_worst <= allowed * (1 if self.stride == 1 else self._slack):
            return 0.0
        full = _level(_delay(each, factor, exposed) for each in self._full)
        light = median([_delay(each, factor, exposed) for each in self._light] or [0.0])
        room = max(allowed - light, _LEAST_ROOM * allowed, 1e-12)
        return max((1 + CREDIT_PER_STRIDE) * (full - light) / room, 1.5)

    def _bare_step(self, exposed: float) -> float:
        """Return what a step would take without the recorder."""
        recent, latest = self._recent, self._recent[-1]
        seconds = [each.seconds - _delay(each, _UNSEEN_COST, exposed) for each in recent]
        # A host that runs ahead has short steps and a few long waits, so only their mean is true.
        average = fmean if latest.is_async and not latest.is_device_time else median
        return max(average(seconds), median(each.seconds for each in recent) / 20)

    def _move_towards(self, needed: float) -> None:
        stride = 1 << math.ceil(math.log2(max(needed, 1)))
        if self._samples <= FIRST_STEPS:
            self.stride = stride  # The very first steps may have compiled, and all are full anyway.
        elif stride > self.stride:
            if self._has_fallen:
                # The shorter stride did not hold, so the next try comes later.
                self._hold = min(4 * self._hold, _LONGEST_HOLD)
            self.stride, self._changed_at, self._has_fallen = stride, self._samples, False
        elif (
            self.stride > 1
            and needed < self._slack * self.stride / 2
            and self._samples - self._changed_at >= self._hold
        ):
            if self._has_fallen:
                self._hold = max(self._hold // 4, _FIRST_HOLD)
            self.stride, self._changed_at, self._has_fallen = self.stride // 2, self._samples, True


def _delay(cost: StepCost, factor: float, exposed: float) -> float:
    """Return how much the recorder lengthens a step, as host and device work side by side."""
    return cost.device + exposed * max(factor * cost.host - cost.device, 0.0)


def _level(costs: Iterable[float]) -> float:
    """Return the median of the latest costs, or less if the last two show that they have fallen."""
    values = list(costs)
    return min(median(values), max(values[-2:]))


class Suspicion:
    """Whether anything calls for a closer look. Any thread may report to it."""

    def __init__(self) -> None:
        self.is_raised = False
        self._losses, self._norms = SpikeDetector(False), SpikeDetector(False)

    def notice(self) -> None:
        """Report something suspicious, such as a NaN or a new live finding."""
        self.is_raised = True

    def judge_loss(self, loss: float) -> None:
        """Report a logged loss, which is suspicious if it spikes or is not finite."""
        if self._losses.judge(loss, math.nan, 0) or not math.isfinite(loss):
            self.notice()

    def judge_norm(self, norm: float) -> None:
        """Report the norm of a step's whole gradient, which is suspicious if it spikes."""
        if self._norms.judge(math.nan, norm, 0):
            self.notice()


class Budget:
    """Chooses the full steps. With an ``agreement``, all ranks of a job choose the same.

    Attributes:
        stride: The distance between full steps, apart from the first ones and the bursts.
    """

    def __init__(
        self,
        share: float,
        every: int,
        first_step: int,
        suspicion: Suspicion,
        agreement: RankAgreement | None = None,
    ) -> None:
        self.stride = self._every = every
        self._suspicion, self._agreement = suspicion, agreement
        self._meter = CostMeter(share)
        self._first_steps_end = first_step + FIRST_STEPS * every
        self._burst, self._credit = range(0), float(MOST_CREDIT)
        self._unfinished: StepCost | None = None
        self._left_out, self._prepared = range(0), first_step

    def is_full(self, step: int) -> bool:
        """Tell whether a step is to be recorded in full."""
        is_extra = step < self._first_steps_end or step in self._burst
        if is_extra:
            return step % self._every == 0
        return step % self.stride == 0 and step not in self._left_out

    def leave_out(self, steps: range) -> None:
        """Keep some steps light whatever the stride, so that full ones can be compared to them."""
        self._left_out = steps

    def account(self, step: int, cost: StepCost) -> None:
        """Take a step's times. They may come some steps late, and on another thread."""
        if step % self._every == 0:
            self._unfinished = cost
        elif self._unfinished is not None:
            self._unfinished = self._unfinished.then(cost)
        if (step + 1) % self._every == 0 and self._unfinished is not None:
            self._meter.add(self._unfinished)
            self._unfinished = None

    def prepare(self, step: int) -> None:
        """Decide on the steps from ``step`` on."""
        passed, self._prepared = step - self._prepared, step
        self._credit = min(self._credit + passed * CREDIT_PER_STRIDE / self.stride, MOST_CREDIT)
        own = Wish(self._meter.stride, self._suspicion.is_raised)
        wish = self._agreement.settle(step, own) if self._agreement else own
        if wish is None:
            return
        self.stride = self._every * wish.stride
        if not wish.is_suspicious:
            return
        self._suspicion.is_raised = False
        is_covered = step < max(self._first_steps_end, self._burst.stop) or wish.stride == 1
        if not is_covered and self._credit >= BURST / 2:
            count = min(int(self._credit), BURST)
            self._credit -= count
            self._burst = range(step, step + count * self._every)

    def close(self) -> None:
        """Stop talking to the other ranks."""
        if self._agreement:
            self._agreement.close()
