"""Chooses how often to record, so that recording stays within a share of the step time."""

import math
from collections import deque
from statistics import median

# The framework's own cost of calling hooks cannot be timed from inside them.
_UNSEEN_COST = 1.25
_SAMPLES_NEEDED = 3


class Budget:
    def __init__(self, share: float, every: int) -> None:
        self.stride = 1
        self._share, self._every = share, every
        self._costs: deque[float] = deque(maxlen=5)
        self._bare_steps: deque[float] = deque(maxlen=15)

    def account(
        self,
        step_seconds: float,
        own_seconds: float,
        background_seconds: float,
        device_seconds: float = 0.0,
    ) -> None:
        """Take a recorded step's length and the recorder's part in it."""
        # The host and the device work side by side, and either may set the pace.
        own_seconds *= _UNSEEN_COST
        self._costs.append(max(own_seconds + background_seconds, device_seconds))
        self._bare_steps.append(max(step_seconds - own_seconds, step_seconds / 20))
        if len(self._costs) < _SAMPLES_NEEDED:
            return
        needed = median(self._costs) / (self._share * self._every * median(self._bare_steps))
        # The slack keeps noise from flipping the stride back and forth.
        if needed > self.stride or needed < 0.4 * self.stride:
            self.stride = 1 << math.ceil(math.log2(max(needed, 1)))
