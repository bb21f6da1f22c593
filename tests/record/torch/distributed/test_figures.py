"""What the ranks record adds up to what one process records on the same global batch."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.nn.parallel import DistributedDataParallel

import layerscope
from tests.record.torch.distributed.training import (
    KINDS,
    STEPS,
    Net,
    new_optimizer,
    record,
    spread,
    train,
)

pytestmark = pytest.mark.slow

KEY = ["step", "kind", "name", "call"]
SCALED = ["mean", "std", "min", "max", "abs_mean", "norm"]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return {
        calls: layerscope.open_run(record(0, 1, "", folder / str(calls), calls=calls))
        for calls in (1, 2)
    }


def assert_same(run, reference, batch_parts, kinds=KINDS, phase="train"):
    assert run.meta["gaps"] == []
    assert run.meta["status"] == "finished"
    ours, theirs = (
        r.stats(kind=kinds, phase=phase).set_index(KEY).sort_index() for r in (run, reference)
    )
    assert list(ours.index) == list(theirs.index) != []
    for column in ("count", "nans", "infs"):
        assert ours[column].to_dict() == theirs[column].to_dict()
    # Each rank's loss is its part's mean, so its activation gradients are that much larger.
    scale = np.where(ours.index.get_level_values("kind") == "activation_grad", batch_parts, 1)
    np.testing.assert_allclose(ours[SCALED] / scale[:, None], theirs[SCALED], rtol=1e-3, atol=2e-6)


def record_calls(rank, world, way, path, options, calls):
    record(rank, world, way, path, options, calls=calls)


@pytest.mark.parametrize(
    ("way", "world", "batch_parts", "calls"),
    [
        ("ddp", 2, 2, 2),
        ("ddp", 4, 4, 1),
        ("zero", 2, 2, 1),
        ("fsdp", 2, 2, 2),
        ("fsdp", 4, 4, 1),
        ("hsdp", 4, 4, 1),
        ("tp", 2, 1, 1),
        ("fsdp+tp", 4, 2, 1),
    ],
)
def test_merged_figures_are_those_of_one_process(
    ranks, alone, tmp_path, way, world, batch_parts, calls
):
    ranks(world, record_calls, way, tmp_path / "run", {}, calls)
    run = layerscope.open_run(tmp_path / "run")
    assert_same(run, alone[calls], batch_parts)
    assert_same(run, alone[calls], batch_parts, phase="validation")
    assert run.meta["world_size"] == world
    assert list(run.layers["type"]) == list(alone[1].layers["type"])
    losses = [r.scalars().query("name == 'loss'")["value"] for r in (run, alone[calls])]
    np.testing.assert_allclose(*losses, rtol=1e-4)


@pytest.mark.parametrize(("way", "world"), [("ddp", 2), ("fsdp", 4)])
def test_on_s3(ranks, alone, s3, way, world):
    url, options = s3.url(), {"storage_options": s3.storage_options}
    ranks(world, record, way, url, options)
    assert_same(layerscope.open_run(url, **options), alone[1], world)


def on_the_device_path(rank, world, path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LAYERSCOPE_DEVICE_PATH", "1")
        record(rank, world, "fsdp", path)


def test_shards_on_the_device_path(ranks, alone, tmp_path):
    ranks(4, on_the_device_path, tmp_path / "run")
    assert_same(layerscope.open_run(tmp_path / "run"), alone[1], 4)


def wrap_after_watch(rank, world, way, path):
    model = Net()
    with layerscope.watch(model, path=path, quiet=True):
        model, batch = spread(model, way, rank, world)
        train(model, new_optimizer(model), batch)


@pytest.mark.parametrize("way", ["ddp", "fsdp"])
def test_wrapping_after_watch_with_no_optimizer(ranks, alone, tmp_path, way):
    ranks(2, wrap_after_watch, way, tmp_path / "run")
    kinds = ["weight", "grad", "update", "activation"]
    assert_same(layerscope.open_run(tmp_path / "run"), alone[1], 2, kinds)


def tracked(rank, world, way, path):
    from tests.record.torch.distributed.launcher import join_group

    @layerscope.track(path=path, kinds=KINDS, quiet=True)
    def main():
        join_group(rank, world)
        model, batch = spread(Net(), way, rank, world)
        train(model, new_optimizer(model, way), batch)

    main()


@pytest.mark.parametrize("way", ["zero", "fsdp"])
def test_track_before_the_process_group(ranks, alone, tmp_path, way):
    ranks(2, tracked, way, tmp_path / "run", group=False)
    assert_same(layerscope.open_run(tmp_path / "run"), alone[1], 2)


def collectives_and_weights(rank, world, way):
    """Gloo numbers every collective operation of a group, whoever asks for it."""
    outcomes = []
    for watched in (False, True):
        before = dist.group.WORLD._get_sequence_number_for_group()
        model, batch = spread(Net(), way, rank, world)
        optimizer = new_optimizer(model)
        rec = None
        if watched:
            options = {"kinds": KINDS, "on_non_finite": "raise", "snapshot_every": 2}
            rec = layerscope.watch(model, optimizer, **options)
            rec.metric("grad")(lambda grad: grad.abs().sum() > 1)
        train(model, optimizer, batch, rec)
        if rec:
            rec.close()
            assert layerscope.open_run(rec.path).meta["gaps"] == []
        count = dist.group.WORLD._get_sequence_number_for_group() - before
        local = [p.to_local() if isinstance(p, DTensor) else p for p in model.parameters()]
        outcomes.append((count, [weight.tolist() for weight in local]))
    return outcomes


@pytest.mark.parametrize("way", ["ddp", "fsdp", "tp"])
def test_no_collective_is_added_and_no_weight_changed(ranks, way):
    for bare, watched in ranks(2, collectives_and_weights, way):
        assert bare[0] >= STEPS
        assert watched == bare


class Placed(torch.nn.Module):
    def __init__(self, placement):
        super().__init__()
        self.placement = placement

    def forward(self, x):
        return DTensor.from_local(x, init_device_mesh("cpu", (2,)), [self.placement])


def with_dtensor_outputs(rank, world, path):
    models = {"sum": Placed(Partial()), "rows": Placed(Shard(0))}
    with layerscope.watch(models, path=path):
        for model in models.values():
            model(torch.full((2, 3), rank + 1.0))


def test_a_partial_value_is_listed_as_unobserved(ranks, tmp_path):
    ranks(2, with_dtensor_outputs, tmp_path / "run")
    run = layerscope.open_run(tmp_path / "run")
    rows = run.stats(kind="activation")
    assert rows[["name", "count", "mean"]].values.tolist() == [["rows", 12, 1.5]]
    assert any("'sum'" in x["what"] and "Partial" in x["reason"] for x in run.meta["unobserved"])


def partitioned(rank, world, library, path):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = Net()
    if library == "DeepSpeed":
        for number, parameter in enumerate(model.parameters()):
            parameter.ds_id = number
    else:
        original = library == "original"
        model = FullyShardedDataParallel(
            model, device_id=torch.device("cpu"), use_orig_params=original
        )
    with layerscope.watch(model, path=path, quiet=True):
        train(model, new_optimizer(model), (rank, world), steps=1)


@pytest.mark.parametrize("library", ["flat", "original", "DeepSpeed"])
def test_a_partition_with_no_optimizer_is_never_taken_for_the_whole(ranks, tmp_path, library):
    ranks(2, partitioned, library, tmp_path / "run")
    run = layerscope.open_run(tmp_path / "run")
    assert run.stats(kind=["weight", "grad", "update"]).empty
    assert any("partitions" in entry["reason"] for entry in run.meta["unobserved"])


def with_an_ignored_parameter(rank, world, path):
    model = Net()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["head.bias"])
    model, batch = spread(model, "ddp", rank, world)
    optimizer = new_optimizer(model)
    with layerscope.watch(model, optimizer, path=path, quiet=True):
        train(model, optimizer, batch)


def test_a_parameter_that_ddp_ignores_is_no_replica(ranks, tmp_path):
    ranks(2, with_an_ignored_parameter, tmp_path / "run")
    run = layerscope.open_run(tmp_path / "run")
    assert list(run.stats(kind="grad", name="head.bias")["count"]) == [6] * STEPS
    assert "replicas_diverged" not in [finding.kind for finding in layerscope.diagnose(run)]
