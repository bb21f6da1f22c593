"""The budget's choice of steps, on a simulated host and a device that works behind it."""

import random
import threading
from collections import deque
from dataclasses import dataclass, replace
from itertools import pairwise

import pytest

from layerscope._record import rank_agreement
from layerscope._record.boundary import ErrorBoundary
from layerscope._record.budget import Budget, StepCost, Suspicion
from layerscope._record.journal import Journal
from layerscope._record.rank_agreement import RankAgreement, Wish
from layerscope._store.manifest import Job

SHARE = 0.05


@dataclass
class Machine:
    """Milliseconds on the host and on the device: of a bare step, and added by each kind."""

    bare: tuple[float, float]
    full: tuple[float, float]
    light: tuple[float, float]
    noise: float = 0.0
    # How many steps the host may run ahead. With 0 it reads the loss in every step.
    ahead: int = 2
    has_events: bool = True
    # The recorder's threads use this share of the wall time, whatever is recorded.
    threads: float = 0.0


GPT2 = Machine(bare=(12, 45), full=(15, 8.9), light=(1.5, 0.95))
HOST_BOUND = Machine(bare=(40, 10), full=(12, 2), light=(0.4, 0.2))


@dataclass
class Outcome:
    full: list
    strides: list
    ends: list


def simulate(machine_at, steps, seed=0, records=True, suspicious=lambda step: False, every=1):
    """Run steps in slices, each of which the device starts once the host has launched it."""
    noise, suspicion = random.Random(seed), Suspicion()
    budget, outcome = Budget(SHARE, every, 0, suspicion), Outcome([], [], [0.0])
    host = device = 0.0
    late = deque()
    for step in range(steps):
        machine, is_full = machine_at(step), budget.is_full(step)
        own = machine.full if is_full else machine.light if step % every == 0 else (0, 0)
        own = own if records else (0, 0)
        began = host
        times = [bare * noise.lognormvariate(0, machine.noise) for bare in machine.bare]
        for _ in range(8):
            host += (times[0] + own[0]) / 8
            device = max(device, host) + (times[1] + own[1]) / 8
        outcome.ends.append(device)
        host = max(host, outcome.ends[max(-1 - machine.ahead, -len(outcome.ends))])
        seconds = device - outcome.ends[-2] if machine.has_events else host - began
        threads = machine.threads * seconds
        cost = StepCost(is_full, seconds, own[0], threads, own[1], True, machine.has_events)
        late.append((step, cost))
        while len(late) > machine.ahead:
            budget.account(*late.popleft())
        if suspicious(step):
            suspicion.notice()
        budget.prepare(step + 1)
        outcome.full += [step] * is_full
        outcome.strides.append(budget.stride)
    return outcome


def overhead(machine, steps=4000, **options):
    """Return how much longer the latter half takes than with no recorder, and the outcome."""
    both = [simulate(lambda _: machine, steps, records=r, **options) for r in (True, False)]
    recorded, bare = (each.ends[-1] - each.ends[steps // 2] for each in both)
    return recorded / bare - 1, both[0]


def changes(strides):
    return sum(a != b for a, b in pairwise(strides))


# A host that reads the loss in every step leaves the device idle as the next one begins.
@pytest.mark.parametrize(("ahead", "stride"), [(2, 8), (0, 16)])
def test_host_time_that_the_device_hides_is_free(ahead, stride):
    added, outcome = overhead(replace(GPT2, ahead=ahead))
    assert added < SHARE
    assert set(outcome.strides[1000:]) == {stride}


def test_host_time_counts_where_the_device_waits_for_it():
    added, outcome = overhead(HOST_BOUND)
    assert SHARE / 3 < added < SHARE
    assert changes(outcome.strides[1000:]) == 0


def test_the_light_steps_cost_counts():
    cheap, dear = (overhead(replace(GPT2, light=(1, cost))) for cost in (0.1, 1.6))
    assert dear[1].strides[-1] > cheap[1].strides[-1]
    assert dear[0] < SHARE


def test_every_step_is_full_if_that_fits():
    assert overhead(replace(GPT2, full=(1, 1)))[1].full == list(range(4000))


@pytest.mark.parametrize("seed", range(24))
def test_any_machine_keeps_the_budget_and_settles(seed):
    draw = random.Random(seed)
    bare = draw.uniform(5, 100), draw.uniform(5, 100)
    full = [max(bare) * 10 ** draw.uniform(-1.5, 0.3) for _ in range(2)]
    light = [min(max(bare) * draw.uniform(0, 0.02), cost) for cost in full]
    machine = Machine(bare, full, light, draw.choice([0, 0.02, 0.1]), draw.choice([0, 1, 3]))
    machine.has_events = draw.random() < 0.75
    added, outcome = overhead(machine, 6000, seed=seed, suspicious=lambda _: seed % 2)
    assert added < 1.1 * SHARE
    assert changes(outcome.strides[3000:]) <= 2
    # Even if nothing were hidden, this stride would do.
    enough = 1.5 * max(full) / (SHARE * max(bare) - 1.25 * max(light))
    assert outcome.strides[-1] <= max(3 * enough, 2)


def test_the_threads_fixed_cost_does_not_widen_the_stride_without_end():
    outcome = simulate(lambda _: replace(HOST_BOUND, threads=0.05, has_events=False), 20_000)
    assert max(outcome.strides) <= 32


@pytest.mark.parametrize("machine", [GPT2, HOST_BOUND])
def test_the_stride_follows_a_cost_that_rises_and_falls(machine):
    dear = replace(machine, full=tuple(10 * cost for cost in machine.full))
    strides = simulate(lambda step: dear if 1500 <= step < 3000 else machine, 6000).strides
    assert strides[2999] >= 4 * strides[1499]
    assert strides[-1] <= 2 * strides[1499]
    assert all(2 * later >= earlier for earlier, later in pairwise(strides[40:]))


def test_slow_first_steps_are_forgotten():
    compiling = replace(GPT2, full=(5000, 9))
    assert simulate(lambda step: compiling if step < 4 else GPT2, 40).strides[-1] <= 64


@pytest.mark.parametrize("every", [1, 3])
def test_the_first_steps_and_those_after_a_suspicion_are_full(every):
    dear = replace(GPT2, full=(1e5, 1e5))
    outcome = simulate(lambda _: dear, 400, suspicious=lambda step: step == 200, every=every)
    assert outcome.full == [*range(0, 32 * every, every), *range(201, 201 + 8 * every, every)]


def test_constant_suspicion_adds_only_an_eighth():
    calm, tense = (simulate(lambda _: GPT2, 8000, suspicious=lambda _, s=s: s) for s in (0, 1))
    assert len(calm.full) + 16 < len(tense.full) <= 1.125 * len(calm.full) + 16


def test_a_store_that_hangs_is_waited_for_only_once(monkeypatch):
    monkeypatch.setattr(rank_agreement, "_PATIENCE_SECONDS", 0.01)
    released, waits, wait = threading.Event(), [], rank_agreement.wait
    monkeypatch.setattr(rank_agreement, "wait", lambda *args: waits.append(1) or wait(*args))
    boundary = ErrorBoundary(Journal(), int)
    agreement = RankAgreement(lambda: released.wait() and None, "run", Job(1, 2, "job"), boundary)
    wishes = {agreement.settle(step, Wish(4, True)) for step in range(1, 100)}
    released.set()
    agreement.close()
    assert (wishes, len(waits)) == ({None, Wish(4, False)}, 1)
