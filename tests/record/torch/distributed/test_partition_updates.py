"""A longer training with a weight so large that its updates are sampled, in flat partitions."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

import layerscope
from tests.record.torch.distributed.partitioned import assert_healthy, start_deepspeed, zero

pytestmark = pytest.mark.slow
STEPS = 40


def train(rank, world, library, path):
    """Return the norms of the large weight's updates, if it is not partitioned."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(3001, 33), nn.Linear(33, 32), nn.GELU(), nn.Linear(32, 4))
    if library == "FSDP1":
        model[1] = FullyShardedDataParallel(model[1], device_id="cpu")
        model = FullyShardedDataParallel(model, device_id="cpu")
    optimizer, norms = torch.optim.AdamW(model.parameters(), 3e-3, eps=1e-5), []
    if library == "DeepSpeed":
        config = zero(3) | {"train_micro_batch_size_per_gpu": 16}
        model = start_deepspeed(rank, world).initialize(None, model, optimizer, config=config)[0]
    with layerscope.watch(model, optimizer, path=path, quiet=True) as rec:
        for _ in range(STEPS):
            tokens = (torch.randint(60, (32,)) * 50 + torch.randint(2, (32,))).chunk(world)[rank]
            loss = nn.functional.cross_entropy(model(tokens), tokens % 4)
            rec.log(loss=loss)
            if library == "DeepSpeed":
                model.backward(loss)
                model.step()
                continue
            before = None if library else model[0].weight.detach().clone()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            norms += [] if library else [(model[0].weight - before).norm().item()]
    return norms


@pytest.mark.parametrize(("library", "fixture"), [("DeepSpeed", "stack_ranks"), ("FSDP1", "ranks")])
def test_uneven_updates_are_right_and_nothing_is_found(request, tmp_path, library, fixture):
    request.getfixturevalue(fixture)(2, train, library, tmp_path / "run")
    run, expected = layerscope.open_run(tmp_path / "run"), train(0, 1, "", tmp_path / "alone")
    rows = run.stats("update", "0.weight")
    assert len(rows) >= STEPS - 2
    np.testing.assert_allclose(rows["norm"], np.array(expected)[rows["step"]], rtol=0.25)
    assert run.meta["gaps"] == []
    assert_healthy(run)
