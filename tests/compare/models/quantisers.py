"""Compares and counts the layers of torchao and bitsandbytes, in a process that has those."""

import copy
from functools import partial

import bitsandbytes as bnb
import pytest
import torch
from torch import nn
from torchao import quantization as ao

import layerscope

pytestmark = pytest.mark.filterwarnings("ignore")
WIDTH = 128
WEIGHTS = WIDTH * WIDTH


def by_torchao(config, model):
    model = copy.deepcopy(model)
    ao.quantize_(model, config)
    return model


def by_bitsandbytes(kind, model):
    model = copy.deepcopy(model)
    for at in (0, 2):
        layer = kind(WIDTH, WIDTH)
        layer.load_state_dict(model[at].state_dict())
        model[at] = layer.to("cpu")
    return model.eval()


INT4 = torch.int4, ao.PerGroup(32)
FOUR_BITS = partial(bnb.nn.Linear4bit, compress_statistics=False)
# Each quantiser, and the bytes of one matrix: its codes, then its scales and zero points.
FORMATS = {
    "int8": (partial(by_torchao, ao.Int8WeightOnlyConfig()), WEIGHTS + 5 * WIDTH),
    "dynamic": (
        partial(by_torchao, ao.Int8DynamicActivationInt8WeightConfig()),
        WEIGHTS + 5 * WIDTH,
    ),
    "int4": (partial(by_torchao, ao.IntxWeightOnlyConfig(*INT4)), WEIGHTS + 5 * WEIGHTS // 32),
    "dynamic int4": (
        partial(by_torchao, ao.Int8DynamicActivationIntxWeightConfig(*INT4)),
        WEIGHTS + 5 * WEIGHTS // 32,
    ),
    "float8": (partial(by_torchao, ao.Float8WeightOnlyConfig()), WEIGHTS + 4 * WIDTH),
    "nf4": (
        partial(by_bitsandbytes, partial(bnb.nn.Linear4bit, quant_type="nf4")),
        WEIGHTS // 2 + WEIGHTS // 64 + 4,
    ),
    "fp4": (partial(by_bitsandbytes, FOUR_BITS), WEIGHTS // 2 + 4 * WEIGHTS // 64),
    "llm.int8": (
        partial(by_bitsandbytes, partial(bnb.nn.Linear8bitLt, has_fp16_weights=False)),
        WEIGHTS + 4 * WIDTH,
    ),
}


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)).eval()


@pytest.mark.parametrize("name", FORMATS)
def test_a_sound_copy_passes_and_is_left_as_it_was(model, name):
    quantise, x = FORMATS[name][0], torch.randn(16, WIDTH)
    target = quantise(model)
    for _ in range(2):  # The first forward pass of bitsandbytes changes its weights' layout.
        result = layerscope.compare_models(target, model, x)
        assert result.passed, result
        assert "quantised, with 2 layers" in repr(result)
        assert torch.equal(target(x), quantise(model)(x))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("fault", [lambda w: w * 1.1, lambda w: w.T, lambda w: w.roll(1, 0)])
def test_a_broken_copy_fails_at_its_layer(model, name, fault):
    broken = copy.deepcopy(model)
    broken[2].weight.data = fault(model[2].weight.data).contiguous()
    result = layerscope.compare_models(FORMATS[name][0](broken), model, torch.randn(16, WIDTH))
    assert list(result.table["layer"][~result.table["passed"]]) == ["2"]


@pytest.mark.parametrize("name", FORMATS)
def test_counts(model, name):
    (quantise, size), x = FORMATS[name], torch.randn(4, WIDTH)
    target = quantise(model)
    summary = layerscope.summarize(target, x)
    assert summary.parameters == 2 * (WEIGHTS + WIDTH)
    assert summary.flops == 2 * 2 * 4 * WEIGHTS
    assert summary.memory["weights"] == 2 * (size + 4 * WIDTH)
    profile = layerscope.profile(target, x, steps=1)
    assert profile.layers["flops"].sum() == summary.flops
    assert torch.equal(target(x), quantise(model)(x))
