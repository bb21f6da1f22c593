"""Two ranks of ``FullyShardedDataParallel`` record what one process does on the same batch."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy

import layerscope
from tests.record.torch.distributed.partitioned import (
    CALLS,
    CLIP,
    OPTIONS,
    Net,
    assert_as_alone,
    counting_collectives,
    loss_of,
    new_optimizer,
    train,
)

pytestmark = pytest.mark.slow


def wrapped(model, way):
    strategy = next((each for each in ShardingStrategy if each.name in way.split()), None)
    settings = {"use_orig_params": "original" in way, "sharding_strategy": strategy}
    if "bf16" in way:
        settings["mixed_precision"] = MixedPrecision(param_dtype=torch.bfloat16)
    if "HYBRID" in way:
        shape = (dist.get_world_size() // 2, 2)
        settings["device_mesh"] = init_device_mesh("cpu", shape, mesh_dim_names=("copy", "shard"))
    for name in ("frozen", "up"):
        layer = FullyShardedDataParallel(getattr(model, name), device_id="cpu", **settings)
        setattr(model, name, layer)
    return FullyShardedDataParallel(model, device_id="cpu", **settings)


def with_and_without(rank, world, way, path):
    results = []
    for is_recorded in (True, False):
        model = wrapped(Net(), way)
        optimizer = new_optimizer(model, grouped="original" in way)

        def run(rec=None, model=model, optimizer=optimizer):
            clip = lambda: model.clip_grad_norm_(CLIP)  # noqa: E731
            train(model, optimizer, clip, rank, world, rec, by_closure="closure" in way)

        with counting_collectives() as count, contextlib.ExitStack() as stack:
            if not is_recorded:
                run()
            elif "track" in way:
                layerscope.track(path=path, **OPTIONS)(run)()
            else:
                run(stack.enter_context(layerscope.watch(model, optimizer, path=path, **OPTIONS)))
        results.append(([parameter.tolist() for parameter in model.parameters()], count))
    return results


@pytest.mark.parametrize(
    "way",
    [
        "flat",
        "original",
        "flat track closure",
        "original SHARD_GRAD_OP track",
        "flat bf16",
        "original NO_SHARD bf16",
        "original HYBRID_SHARD",
    ],
)
def test_merged_figures_are_those_of_one_process(ranks, unpartitioned, tmp_path, way):
    world = 4 if "HYBRID" in way else 2
    for recorded, bare in ranks(world, with_and_without, way, tmp_path / "run"):
        assert recorded == bare
    run, alone = layerscope.open_run(tmp_path / "run"), unpartitioned["original" in way]
    assert_as_alone(run, alone, rtol=0.1 if "bf16" in way else 1e-3)


def with_a_scaler(rank, world, path):
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    model, scaler = wrapped(Net(), "original"), ShardedGradScaler("cpu", init_scale=256)
    optimizer = new_optimizer(model)
    with counting_collectives(), layerscope.watch(model, optimizer, path=path, **OPTIONS):
        for step in range(2):
            optimizer.zero_grad()
            for call in range(CALLS):
                loss = loss_of(model, step, call, rank, world) / CALLS
                scaler.scale(loss * (torch.inf if step else 1)).backward()
            scaler.unscale_(optimizer)
            model.clip_grad_norm_(CLIP)
            scaler.step(optimizer)
            scaler.update()


def test_the_sharded_scaler_is_undone_and_its_skips_are_steps(ranks, unpartitioned, tmp_path):
    ranks(2, with_a_scaler, tmp_path / "run")
    run = layerscope.open_run(tmp_path / "run")
    assert run.steps()[["skipped", "loss_scale"]].values.tolist() == [[False, 256], [True, 256]]
    for kind, name, factor in (("grad", "up.weight", 1), ("activation_grad", "up", 2)):
        ours, theirs = (r.stats(kind, name)["norm"].iloc[0] for r in (run, unpartitioned[True]))
        assert ours == pytest.approx(theirs * factor, rel=1e-3)


def with_4bit_codes(rank, world, path):
    from bitsandbytes.nn import Linear4bit

    model = Net()
    model.frozen = Linear4bit(8, 8, bias=False, quant_storage=torch.float32).to("cpu")
    model.frozen.forward = torch.tanh  # Its kernels for the CPU need a larger layer.
    model = wrapped(model, "flat")
    optimizer = new_optimizer(model, grouped=False)
    with layerscope.watch(model, optimizer, path=path, quiet=True):
        train(model, optimizer, lambda: None, rank, world)


def test_a_partition_of_packed_codes_is_not_read_as_numbers(stack_ranks, tmp_path):
    stack_ranks(2, with_4bit_codes, tmp_path / "run")
    run = layerscope.open_run(tmp_path / "run")
    names = set(run.stats("weight")["name"])
    assert "up.weight" in names
    assert "frozen.weight" not in names
    reasons = {entry["what"]: entry["reason"] for entry in run.meta["unobserved"]}
    assert "quantised" in reasons["the parameter 'frozen.weight'"]
