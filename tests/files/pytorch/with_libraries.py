"""Tests that need torchao, OmegaConf or several ranks. `test_with_libraries.py` runs them."""

import multiprocessing
import os
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torchao import quantization as ao
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

import layerscope
from tests.files.properties import Format, for_formats
from tests.files.pytorch.support import assert_like
from tests.support.child_tests import environment_with

pytestmark = pytest.mark.filterwarnings("ignore")


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 1))


def save_as_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=4)
    grid, whole = init_device_mesh("cpu", (2, 2)), torch.arange(35.0).reshape(5, 7)
    state = {
        "model": fully_shard(model(), mesh=init_device_mesh("cpu", (4,))).state_dict(),
        "tiles": distribute_tensor(whole, grid, [Shard(0), Shard(1)]),
        "columns": distribute_tensor(whole, grid, [Replicate(), Shard(1)]),
    }
    dcp.save(state, checkpoint_id=folder / "together")
    writer = dcp.HuggingFaceStorageWriter(str(folder / "hub"), save_distributed=True)
    dcp.save(state, storage_writer=writer)
    apart = {"tiles": state["tiles"], "own": torch.tensor(rank)}
    dcp.save(apart, checkpoint_id=folder / "apart", use_collectives=False)
    dist.barrier()


def test_four_ranks(tmp_path):
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=save_as_rank, args=(n, tmp_path), daemon=True) for n in range(4)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(600)
        assert rank.exitcode == 0
    whole = torch.arange(35.0).reshape(5, 7)
    for name in "together", "hub":
        assert_like(tmp_path / name, {"model": model(), "tiles": whole, "columns": whole})
    min((tmp_path / "hub").glob("*.safetensors")).unlink()
    assert "tiles" in layerscope.load(tmp_path / "hub").unread
    own = {f"own@rank{n}" if n else "own": torch.tensor(n) for n in range(4)}
    assert_like(tmp_path / "apart", {"tiles": whole} | own)


def quantised_by(config):
    def make(weight):
        layer = nn.Linear(*weight.shape[::-1], dtype=weight.dtype)
        layer.weight.data.copy_(weight)
        ao.quantize_(layer, config)
        return layer.weight

    return make


MAKERS = {
    "int8": quantised_by(ao.Int8WeightOnlyConfig()),
    "int4": quantised_by(
        ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC)
    ),
    "float8": quantised_by(ao.Float8WeightOnlyConfig()),
    "nf4": lambda weight: to_nf4(weight, 32, 4),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", MAKERS)
def test_torchao_is_dequantised(tmp_path, kind, dtype):
    weight, other = (MAKERS[kind](torch.randn(32, 64, dtype=dtype)) for _ in range(2))
    values = weight.get_original_weight() if kind == "nf4" else weight.dequantize()
    torch.save({"w": weight, "v": other}, tmp_path / "a.pt")
    assert layerscope.load(tmp_path / "a.pt")["w"].tolist() == values.tolist()
    assert_like(tmp_path / "a.pt", {"w": weight, "v": other})
    assert not layerscope.compare({"w": weight}, {"w": other}).passed


def test_the_scale_of_the_input_is_compared_too(tmp_path):
    weight = MAKERS["int8"](torch.randn(32, 64))
    weight.act_pre_scale = torch.ones(64)
    torch.save({"w": weight}, tmp_path / "a.pt")
    assert_like(tmp_path / "a.pt", {"w": weight})
    weight.act_pre_scale[3] = 2
    assert not layerscope.compare(tmp_path / "a.pt", {"w": weight}).passed


def test_an_unknown_layout_gives_its_parts(tmp_path):
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    weight = MXTensor.to_mx(torch.randn(4, 32), torch.float8_e4m3fn)
    torch.save({"w": weight}, tmp_path / "a.pt")
    assert_like(tmp_path / "a.pt", {"w.qdata": weight.qdata, "w.scale": weight.scale})
    assert_like(tmp_path / "a.pt", {"module.w": weight})
    assert_like({"w": weight}, tmp_path / "a.pt")
    weight.qdata.view(torch.uint8)[1, 2] ^= 1
    assert not layerscope.compare(tmp_path / "a.pt", {"w": weight}).passed


def save_quantised(arrays, folder):
    weights = {name: MAKERS["int8"](torch.from_numpy(array)) for name, array in arrays.items()}
    torch.save(weights, folder / "a.pt")
    return folder / "a.pt"


@for_formats(Format("torchao", save_quantised, ("float16",), ((3, 5), (2, 32)), cuts=8))
def test_no_false_pass(check, format, tmp_path):
    check(format, tmp_path)


def test_omegaconf(tmp_path, monkeypatch):
    monkeypatch.setattr(
        sys, "path", [*sys.path, environment_with("trackers")["PYTHONPATH"].split(os.pathsep)[0]]
    )
    from omegaconf import OmegaConf

    config = OmegaConf.create({f"part{n}": {"sizes": [1, 2], "name": "${x}"} for n in range(200)})
    state = model().state_dict()
    torch.save({"state_dict": state, "hyper_parameters": dict(config)}, tmp_path / "a.ckpt")
    assert_like(tmp_path / "a.ckpt", {"state_dict": state})
