"""FLOPs, parameters and bytes of unusual layers, against formulas worked out by hand."""

import pytest
import torch
from torch import nn
from torch.ao import quantization

import layerscope

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize(
    ("kind", "rank", "positions"),
    [
        (nn.Conv1d, 1, 3),
        (nn.Conv2d, 2, 3**2),
        (nn.Conv3d, 3, 3**3),
        (nn.ConvTranspose1d, 1, 7),
        (nn.ConvTranspose2d, 2, 7**2),
    ],
)
def test_each_gradient_of_a_convolution_costs_one_forward_pass(kind, rank, positions, groups):
    model = nn.Sequential(nn.PReLU(), kind(4, 8, 3, stride=2, groups=groups))
    forward = 2 * 5 * positions * 8 * (4 // groups) * 3**rank
    summary = layerscope.summarize(model, (5, 4, *[7] * rank))
    assert (summary.flops, summary.training_flops) == (forward, 3 * forward)
    model[1].requires_grad_(False)
    assert layerscope.summarize(model, (5, 4, *[7] * rank)).training_flops == 2 * forward


def test_a_bilinear_layer():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.mix = nn.PReLU(), nn.Bilinear(3, 5, 7)

        def forward(self, x):
            return self.mix(self.gain(x[..., :3]), x[..., 3:])

    model, x, forward = Pair(), torch.randn(2, 4, 8), 2 * 8 * 3 * 5 * 7
    summary = layerscope.summarize(model, x)
    assert (summary.flops, summary.training_flops) == (forward, 3 * forward)
    optimizer = torch.optim.SGD(model.parameters())
    assert layerscope.profile(model, x, torch.sum, optimizer, steps=1).flops == 3 * forward


@pytest.mark.parametrize(("dtype", "size"), [(torch.qint8, 1), (torch.float16, 2)])
@pytest.mark.parametrize(
    ("layer", "matrices", "biases"),
    [
        (lambda: nn.Linear(8, 6), 48, 6),
        (lambda: nn.LSTM(8, 6, bidirectional=True), 2 * 24 * 14, 2 * 48),
        (lambda: nn.GRU(8, 6, 2), 18 * 14 + 18 * 12, 2 * 36),
    ],
)
def test_dynamically_quantised_layers(layer, matrices, biases, dtype, size):
    model, x = (
        quantization.quantize_dynamic(nn.Sequential(layer()), dtype=dtype),
        torch.ones(5, 3, 8),
    )
    summary = layerscope.summarize(model, x)
    assert summary.parameters == summary.layers["parameters"].sum() == matrices + biases
    assert (summary.layer_count, summary.trainable_parameters) == (1, 0)
    assert summary.flops == layerscope.profile(model, x, steps=1).flops == 2 * 15 * matrices
    assert summary.memory["weights"] == size * matrices + 4 * biases


def test_statically_quantised_layers():
    layers = nn.Conv2d(4, 8, 3, groups=2), nn.Flatten(), nn.Linear(72, 2)
    model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()
    model.qconfig, x = quantization.get_default_qconfig(), torch.randn(3, 4, 5, 5)
    model = quantization.prepare(model)
    model(x)
    summary = layerscope.summarize(quantization.convert(model), x)
    assert summary.parameters == 144 + 8 + 144 + 2
    assert summary.flops == 2 * 3 * (9 * 144 + 144)
    # Each channel has a bias, a scale and a zero point, and the input has the last two.
    assert summary.memory["weights"] == 288 + 10 * 12 + 12
