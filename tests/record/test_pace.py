"""The budget of a compiled program, on a simulated device whose true costs are known."""

from types import SimpleNamespace

import numpy as np
import pytest

from layerscope._record import pace
from layerscope._record.budget import Budget, Suspicion


def overheads(monkeypatch, extras, per_call, wait=0.0):
    """Run 4,096 steps at each extra cost of a full step, and yield the overhead of the last half.

    A light step takes a second, of which ``wait`` passes before it begins. With no ``per_call``,
    the host hears of the steps as in JAX, and otherwise after each call, as in TensorFlow.
    """
    now, noise = [0.0], np.random.default_rng(0)
    monkeypatch.setattr(pace, "perf_counter", lambda: now[0])
    budget = Budget(0.05, 1, 0, Suspicion())
    timed, step = pace.Pace(budget, SimpleNamespace(seconds=0.0), 1), 0
    for extra in extras:
        fulls = []
        while len(fulls) < 4096:
            budget.prepare(step)
            for is_full in [budget.is_full(step + later) for later in range(per_call or 1)]:
                now[0] += wait
                if is_full and not per_call:
                    timed.mark(has_next_begun=True)
                    timed.note_open(True)
                now[0] += noise.normal(1, 0.005) - wait + extra * is_full + 99 * (step == 0)
                timed.note_complete(step, is_full)
                fulls.append(is_full)
                step += 1
            if per_call or is_full:
                timed.mark()
        yield extra * np.mean(fulls[2048:]), np.mean(fulls[2048:])


@pytest.mark.parametrize(("per_call", "wait"), [(None, 0), (None, 0.6), (1, 0), (10, 0), (32, 0)])
def test_the_stride_follows_the_cost_inside_the_program(monkeypatch, per_call, wait):
    cheap, dear, middling, cheap_again = overheads(
        monkeypatch, [0.02, 2, 0.5, 0.02], per_call, wait
    )
    assert min(cheap[1], cheap_again[1]) > 0.85
    assert 0.015 < dear[0] <= 0.05
    assert 0.015 < middling[0] <= 0.05
