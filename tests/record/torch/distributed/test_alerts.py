"""Alerts and stops in a job, whose fault is on a rank other than 0."""

import math

import pytest
import torch.distributed as dist
from torch import nn

import layerscope
from layerscope._record.alerts import hangs
from tests.record.alerts.training import Training
from tests.support.webhooks import wait_until

pytestmark = pytest.mark.slow


def in_job():
    training = Training()
    training.call = nn.parallel.DistributedDataParallel(training.model)
    return training


def log_a_nan(rank, world, path):
    training, seen = in_job(), []
    options = {"stop_on": "non_finite", "on_finding": seen.append, "quiet": True}
    with (
        pytest.raises(layerscope.TrainingStoppedError),
        layerscope.watch(*training.parts, path=path, **options) as rec,
    ):
        training.run(rec, 3)
        training.run(rec, 1, logged=math.nan if rank else 1.0)
        wait_until(lambda: training.run(rec, 1))
    dist.barrier()
    return rec._session.step, [(each.kind, each.step) for each in seen]


def test_a_nan_on_one_rank_is_sent_by_rank_0_and_stops_all_at_one_step(ranks, path):
    (step, sent), (other_step, others_sent) = ranks(2, log_a_nan, path)
    assert step == other_step and sent.count(("non_finite", 3)) == 1 and others_sent == []
    assert layerscope.open_run(path).meta["status"] == "stopped"


def hang_on_rank_1(rank, world, path):
    hangs.HANG_SECONDS, training, seen = 0.6, in_job(), []

    def note(finding):
        seen.append(finding.kind)

    def stall(x):
        def is_seen():
            found = [each for each in layerscope.diagnose(path) if each.kind == "hang"]
            return found and found[0].evidence.get("other_ranks")

        return wait_until(is_seen) and x

    # However slow the machine, the steps before are no hangs.
    hangs._FIRST_STEP_FACTOR = 10**6
    with layerscope.watch(*training.parts, path=path, on_finding=note, quiet=True) as rec:
        training.run(rec, 1)
        rec._session._watchdog._lengths = hangs.deque(maxlen=0)
        if rank:
            training.model[1].forward = stall
        training.run(rec, 1)
    return seen.count("hang")


def test_a_hang_is_blamed_on_the_rank_that_the_others_wait_for(ranks, path):
    assert ranks(2, hang_on_rank_1, path) == [1, 0]
    [found] = [each for each in layerscope.diagnose(path) if each.kind == "hang"]
    assert (found.step, found.layer, found.evidence["rank"]) == (1, "1", 1)
