"""Ranks of unequal speed record the same steps under a budget."""

import math
import time

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import layerscope

pytestmark = pytest.mark.slow
STEPS, BAD = 64, 45


def train(rank, world, how, path):
    torch.manual_seed(0)
    model = call = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))
    if how == "ddp":
        call = nn.parallel.DistributedDataParallel(model)
    else:
        fully_shard(model, mesh=init_device_mesh("cpu", (world,)))
    optimizer, full, norms = torch.optim.SGD(model.parameters(), 0.01), [], {}
    torch.manual_seed(rank)
    # Rank 0 could afford nearly every step, and rank 1 none.
    budget = 1e-6 if rank else 0.99
    with layerscope.watch(model, optimizer, path=path, budget=budget, quiet=True) as recorder:
        for step in range(STEPS):
            time.sleep(0.004 * (rank == step // 16 % 2))
            if (rank, step) == (1, BAD):
                model[1].forward = lambda x: x * math.nan
            optimizer.zero_grad()
            (loss := call(torch.randn(8, 4)).square().mean()).backward()
            for name, weight in model.named_parameters() if step == BAD - 1 else ():
                whole = weight.grad.full_tensor() if how == "fsdp" else weight.grad
                norms[name] = whole.norm().item()
            full += [step] * recorder._session.plan.recorded
            optimizer.step()
            recorder.log(loss=loss)
    return full, norms


@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_the_ranks_agree_and_their_light_steps_are_joined(ranks, how, path):
    (full, norms), (others, _) = ranks(2, train, how, str(path))
    assert full == others
    assert full[:32] == list(range(32))
    assert BAD < full[32] <= BAD + 8
    run = layerscope.open_run(path)
    assert not run.meta["gaps"]
    stored = run.signals("grad_norm").query(f"step == {BAD - 1}")
    assert dict(zip(stored["layer"], stored["value"], strict=True)) == pytest.approx(norms, 1e-5)
    found = layerscope.diagnose(path)[0]
    assert (found.kind, found.step, found.layer) == ("non_finite", BAD, "1")
    assert found.evidence["rank"] == 1
