"""Quantised copies against their float originals, with the libraries of the main process."""

import copy
from pathlib import Path

import keras
import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization

from layerscope import LayerscopeError, compare_models
from layerscope._compare.report.page import write_report
from tests.support.child_tests import run_tests_with

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mlp():
    layers = nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)
    return nn.Sequential(*layers).eval(), torch.randn(32, 64)


def dynamic(model):
    return quantization.quantize_dynamic(model)


def per_channel(model):
    return quantization.quantize_dynamic(
        model, {nn.Linear: quantization.per_channel_dynamic_qconfig}
    )


def static(model, calibration):
    model = copy.deepcopy(model)
    model.qconfig = quantization.get_default_qconfig()
    model = quantization.prepare(model)
    model(calibration)
    return quantization.convert(model)


def convolutional(fused):
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 10)
    model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()
    return quantization.fuse_modules(model, ["1", "2"]) if fused else model, torch.randn(
        16, 3, 8, 8
    )


def test_a_sound_copy_passes_and_is_measured(tmp_path):
    model, x = mlp()
    target = dynamic(model)
    result = compare_models(target, model, x)
    assert result.passed, result
    with torch.no_grad():
        ours, theirs = target(x), model(x)
        added = {
            str(n): (target[n](model[:n](x)) - model[: n + 1](x)).norm() / model[: n + 1](x).norm()
            for n in (0, 2, 4)
        }
    (whole,) = result.end_to_end.to_dict("records")
    assert whole["error"] == pytest.approx(float((ours - theirs).norm() / theirs.norm()), rel=1e-4)
    assert whole["top1"] == float((ours.argmax(1) == theirs.argmax(1)).float().mean())
    worst = result.ranking.head(3)
    assert list(worst["layer"]) == sorted(added, key=added.get, reverse=True)
    assert list(worst["error"]) == pytest.approx(
        [float(added[n]) for n in worst["layer"]], rel=1e-3
    )
    write_report(result, tmp_path / "report.md")
    for text in (repr(result), result._repr_html_(), (tmp_path / "report.md").read_text()):
        assert all(words in text for words in ("Most error added", "agreement", "int8"))


FAULTS = {
    "scale": lambda layer: layer.weight.mul_(1.02),
    "one scale": lambda layer: layer.weight[5].mul_(1.1),
    "transposed": lambda layer: layer.weight.copy_(layer.weight.T.clone()),
    "swapped rows": lambda layer: layer.weight.copy_(layer.weight[[1, 0, *range(2, 64)]]),
    "no bias": lambda layer: layer.bias.zero_(),
}


@pytest.mark.parametrize("quantise", [dynamic, per_channel])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_copy_fails_at_its_layer(quantise, fault):
    model, x = mlp()
    assert compare_models(quantise(model), model, x)
    broken = copy.deepcopy(model).requires_grad_(False)
    FAULTS[fault](broken[2])
    table = compare_models(quantise(broken), model, x).table
    assert list(table["layer"][~table["passed"]]) == ["2"]


def test_an_outlier_that_ruins_a_layer_fails():
    model, x = mlp()
    model[2].weight.data[0, 0] = 50
    first = compare_models(dynamic(model), model, x).first_divergence
    assert first.layer == "2" and "outlier" in first.reason
    assert compare_models(per_channel(model), model, x).table.set_index("name")["passed"]["2"]


def test_a_scaled_result_does_not_hide_in_the_noise():
    model, x = mlp()
    target = dynamic(model)
    target[2].register_forward_hook(lambda _, args, out: out * 1.03)
    assert compare_models(target, model, x).first_divergence.layer == "2"


def test_a_float_layer_gets_no_allowance():
    model, x = mlp()
    target = dynamic(model)
    target[3] = nn.LeakyReLU(1e-3)
    assert compare_models(target, model, x).first_divergence.layer == "3"


@pytest.mark.parametrize("fused", [False, True])
def test_static_quantisation(fused):
    model, x = convolutional(fused)
    target = static(model, torch.randn(64, 3, 8, 8))
    result = compare_models(target, model, x)
    assert result.passed, result
    for factor in (0.3, 30):
        broken = copy.deepcopy(target)
        broken[5].scale *= factor
        assert compare_models(broken, model, x).first_divergence.layer == "5"
    assert compare_models(broken, target, x).first_divergence.layer == "5"
    assert compare_models(static(model, x / 10), model, x).first_divergence.layer == "0"


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(kind, dtype):
    model, x = nn.Sequential(kind(16, 16, 2)), torch.randn(12, 4, 16)
    result = compare_models(quantization.quantize_dynamic(model, dtype=dtype), model, x)
    assert result.passed, result
    other = copy.deepcopy(model)
    other[0].weight_hh_l1.data *= 1.05
    assert not compare_models(quantization.quantize_dynamic(other, dtype=dtype), model, x)


def test_what_cannot_be_judged_says_why():
    model, x = mlp()
    assert "swap the models" in compare_models(model, dynamic(model), x).first_divergence.reason
    with pytest.raises(LayerscopeError, match="backward=True"):
        compare_models(dynamic(model), model, x, backward=True)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_keras(mode):
    def build():
        layers = (
            keras.layers.Embedding(20, 32, name="embed"),
            keras.layers.Dense(32, "relu", name="fc"),
        )
        return keras.Sequential(
            [keras.Input((6,), dtype="int32"), *layers, keras.layers.Dense(8, name="head")]
        )

    keras.utils.set_random_seed(0)
    target, model, x = build(), build(), np.arange(24).reshape(4, 6) % 20
    target.set_weights(model.get_weights())
    target.quantize(mode)
    result = compare_models(target, model, x)
    assert result.passed, result
    assert f"3 layers in {mode}" in repr(result)
    scale = target.get_layer("fc").kernel_scale
    scale.assign(scale * 1.2)
    assert compare_models(target, model, x).first_divergence.layer == "fc"


@pytest.mark.slow
def test_torchao_and_bitsandbytes():
    run_tests_with("stacks", Path(__file__).with_name("quantisers.py"), HF_HUB_OFFLINE="1")


def test_a_quantised_layer_is_not_blamed_for_its_mode():
    model, x = mlp()
    target = dynamic(model)
    target[2].train()
    model[2].bias.data += 1
    result = compare_models(target, model, x)
    assert result.first_divergence.layer == "2"
    assert "training mode" not in result.first_divergence.reason
