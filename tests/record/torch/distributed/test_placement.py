"""A rank's tensor is taken for a part or a replica only where that is known."""

import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_gather
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import layerscope
from tests.record.torch.distributed.training import Net, new_optimizer, spread, train

pytestmark = pytest.mark.slow

KEY = ["step", "kind", "name"]
LAYER_KINDS = ["activation", "activation_grad"]


def figures(path, kinds):
    run = layerscope.open_run(path)
    assert run.meta["gaps"] == []
    listed = {entry["what"] for entry in run.meta["unobserved"]}
    return run.stats(kinds).set_index(KEY)[["count", "norm"]].sort_index(), listed


class Checkpointed(Net):
    def forward(self, x):
        x = self.first(x)
        inner = checkpoint(self.up, x, use_reentrant=True)
        return self.head(self.join(x + self.down(self.act(inner))))


class Gathered(Net):
    def forward(self, x):
        x = self.up(self.first(x))
        if x.shape[-1] < 8:
            x = torch.cat(all_gather(x), -1)
        return self.head(self.join(self.down(self.act(x)))).detach() + x.sum()


def hide_the_split(rank, world, how, path):
    model = {"checkpointed": Checkpointed, "gathered": Gathered}.get(how, Net)()
    if how == "frozen":
        for layer in (model.first, model.up, model.down):
            layer.requires_grad_(False)
    if world > 1 and how == "gathered":
        parallelize_module(model, init_device_mesh("cpu", (world,)), {"up": ColwiseParallel()})
    elif world > 1:
        spread(model, "tp", rank, world)
    if world > 1 and how == "compiled":
        model.compile(backend="aot_eager")
    optimizer = new_optimizer(model)
    with layerscope.watch(model, optimizer, path=path, quiet=True):
        train(model, optimizer, steps=1)


@pytest.mark.parametrize(
    ("how", "doubtful", "known"),
    [
        ("frozen", "first", None),
        ("compiled", "act", None),
        ("checkpointed", "act", "down"),
        ("gathered", "act", "up"),
    ],
)
def test_tensor_parallel_figures_are_right_or_listed(ranks, tmp_path, how, doubtful, known):
    hide_the_split(0, 1, how, tmp_path / "alone")
    ranks(2, hide_the_split, how, tmp_path / "run")
    whole, _ = figures(tmp_path / "alone", ["activation"])
    ours, listed = figures(tmp_path / "run", ["activation"])
    np.testing.assert_allclose(ours, whole.loc[ours.index], rtol=1e-3)
    assert ours["count"].tolist() == whole.loc[ours.index, "count"].tolist()
    assert f"activation {doubtful!r}" in listed
    assert known is None or (0, "activation", known) in ours.index
    for _, _, name in whole.index.difference(ours.index):
        assert any(repr(name) in what for what in listed), name


def watch_an_inner_layer(rank, world, path):
    model = Net()
    if world > 1:
        fully_shard(model, mesh=init_device_mesh("cpu", (world,)))
    optimizer = new_optimizer(model)
    with layerscope.watch({"up": model.up}, optimizer, path=path, quiet=True):
        train(model, optimizer, (rank, world))


def test_a_layer_that_an_outer_module_shards(ranks, tmp_path):
    kinds = ["weight", "grad", "update", "activation"]
    watch_an_inner_layer(0, 1, tmp_path / "alone")
    ranks(2, watch_an_inner_layer, tmp_path / "run")
    ours, whole = (figures(tmp_path / name, kinds)[0] for name in ("run", "alone"))
    assert list(ours.index) == list(whole.index)
    np.testing.assert_allclose(ours, whole, rtol=1e-3)


def hold_an_unnamed_stage(rank, world, path):
    """Stage 0 is all ones, and stage 1 all threes. Each stage is under DDP."""
    stage, layer = rank % 2, nn.Linear(2, 2, bias=False)
    nn.init.constant_(layer.weight, 1 + 2 * stage)
    groups = [dist.new_group(list(range(first, world, 2))) for first in range(2)]
    model = DistributedDataParallel(layer, process_group=groups[stage])
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with layerscope.watch(layer, optimizer, path=path, quiet=True):
            model(torch.ones(1, 2)).sum().backward()
            optimizer.step()
    return [str(each.message) for each in caught if each.category is layerscope.LayerscopeWarning]


@pytest.mark.parametrize("world", [2, 4])
def test_stages_with_the_same_names_are_no_replicas(ranks, tmp_path, world):
    for (message,) in ranks(world, hold_an_unnamed_stage, tmp_path / "run"):
        assert "give each stage a name" in message
    run = layerscope.open_run(tmp_path / "run")
    columns = ["count", "mean", "missing_parts"]
    assert run.stats("weight")[columns].values.tolist() == [[8, 2, 0]]
    assert run.stats("activation")[columns].values.tolist() == [[2 * world, 4, 0]]
    assert "replicas_diverged" not in [finding.kind for finding in layerscope.diagnose(run)]


def lack_a_name(rank, world, way, name, path):
    from layerscope._frameworks.torch import distributed_internals

    model, batch = spread(Net(), way, rank, world)
    # PyTorch itself needs the name, so it is gone only while the features look for it.
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(name)
        for feature in (
            distributed_internals.SHARDS,
            distributed_internals.AVERAGING,
            distributed_internals.WAITS,
        ):
            vars(feature).pop("missing", None), vars(feature).pop("works", None)
            _ = feature.works
    optimizer = new_optimizer(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with layerscope.watch(model, optimizer, path=path, quiet=True):
            train(model, optimizer, batch)
    return [str(each.message) for each in caught if each.category is layerscope.LayerscopeWarning]


@pytest.mark.parametrize(
    ("way", "name", "kinds"),
    [
        ("fsdp", "torch.distributed.fsdp.FSDPModule._get_fsdp_state", set()),
        ("fsdp", "torch.distributed._composable_state._module_state_mapping", set()),
        ("tp", "torch.distributed.tensor.DTensor._local_tensor", set()),
        (
            "ddp",
            "torch.nn.parallel.DistributedDataParallel._active_ddp_module",
            {"input", *LAYER_KINDS},
        ),
        (
            "ddp",
            "torch.distributed._broadcast_coalesced",
            {"input", "weight", "grad", "update", *LAYER_KINDS},
        ),
    ],
)
def test_a_private_name_that_has_gone(ranks, tmp_path, way, name, kinds):
    last = name.rpartition(".")[2]
    for (message,) in ranks(2, lack_a_name, way, name, tmp_path / "run"):
        assert last in message
    run = layerscope.open_run(tmp_path / "run")
    assert (set(run.stats()["kind"]), run.meta["gaps"]) == (kinds, [])
    assert any(last in entry["reason"] for entry in run.meta["unobserved"])
