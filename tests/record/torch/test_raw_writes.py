"""Tensors that change between two layers' hooks, without PyTorch counting the change."""

import pytest
import torch
from torch import nn

import layerscope
from layerscope._frameworks.torch.raw_writes import RawWriteSearch


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.child = nn.Linear(4, 256)

    def forward(self, x):
        return self.child(x)


class InForward(Parent):
    def forward(self, x):
        (y := self.child(x)).data.clamp_(max=0.5)
        return y


def clamp(y):
    y.detach().numpy().clip(max=0.5, out=y.detach().numpy())
    return y


class InHelper(Parent):
    def finish(self, y):
        return clamp(y)

    def forward(self, x):
        return self.finish(self.child(x))


class Clamp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        return clamp(y).view_as(y)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class InFunction(Parent):
    def forward(self, x):
        self.kept = self.child(x)
        return Clamp.apply(self.kept)


@pytest.mark.parametrize("device_path", ["0", "1"])
@pytest.mark.parametrize("kind", [InForward, InHelper, InFunction, Parent])
def test_a_parent_gets_its_own_row(tmp_path, monkeypatch, kind, device_path):
    monkeypatch.setenv("LAYERSCOPE_DEVICE_PATH", device_path)
    torch.manual_seed(0)
    model = kind()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with layerscope.watch(model, optimizer, path=tmp_path, quiet=True, budget=None):
        if kind is Parent:
            model.child.register_forward_hook(lambda _, __, y: clamp(y))
        for _ in range(3):
            model(torch.randn(256, 4)).mean().backward()
            optimizer.step()
    rows = layerscope.open_run(tmp_path).stats("activation")
    assert rows[rows["name"] == ""]["max"].tolist() == [0.5] * 3
    assert (rows[rows["name"] == "child"]["max"] > 1).tolist() == [True] * 3


@pytest.mark.slow
def test_ordinary_models_are_not_read_twice():
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 8}
    for name in ("gpt2", "llama", "bert"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **sizes))
        assert not RawWriteSearch().finds_any(model.modules()), name
    assert not RawWriteSearch().finds_any([Parent(), nn.TransformerEncoderLayer(8, 2)])
