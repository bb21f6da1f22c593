"""A user's tests, some of which must fail. test_plugin.py runs them in a pytest of their own."""

import unittest

import pytest
import torch
from torch import nn

import layerscope


class Mixing(nn.Module):
    """Lets the examples of a batch see each other, which only a probe shows."""

    def forward(self, x):
        return x + x.cumsum(0) / 32


def build(middle=nn.Identity):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), middle(), nn.Linear(16, 3))
    return model, torch.optim.Adam(model.parameters(), 0.01)


def train(model, optimizer, spoilt_at=None):
    for step in range(12):
        x = torch.randn(32, 8)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x / (step != spoilt_at)), x[:, :3].argmax(1))
        loss.backward()
        optimizer.step()


def test_sound(healthy_training):
    build()[0](torch.randn(4, 8))
    train(*build())
    assert healthy_training.paths


@pytest.mark.usefixtures("healthy_training")
def test_second_model_is_miswired():
    train(*build())
    train(*build(Mixing))


def test_ignored(healthy_training):
    healthy_training.ignore(["examples_mix"], "plateau")
    train(*build(Mixing))


def test_only_errors(healthy_training):
    healthy_training.fail_on("error")
    train(*build(Mixing))


def test_watched_and_left_open(healthy_training):
    model, optimizer = build(Mixing)
    layerscope.watch(model, optimizer)
    train(model, optimizer)


def test_nothing_trained(healthy_training):
    pass


def test_never_stepped(healthy_training):
    build()[0](torch.randn(4, 8))


def test_misspelt(healthy_training):
    healthy_training.ignore("example_mix")


def test_own_failure(healthy_training):
    train(*build(), spoilt_at=5)
    raise KeyError("its own")


def test_skipped(healthy_training):
    pytest.skip()


@pytest.mark.usefixtures("healthy_training")
class TestUnittest(unittest.TestCase):
    def test_in_a_class(self):
        train(*build(), spoilt_at=5)


def test_recorder_without_the_fixture(tmp_path):
    model, optimizer = build()
    with layerscope.watch(model, optimizer, path=tmp_path / "run") as recorder:
        with pytest.raises(AssertionError, match=r"^no_steps"):
            layerscope.assert_healthy(recorder)
        train(model, optimizer)
        layerscope.assert_healthy(recorder)
        train(model, optimizer, spoilt_at=11)
        with pytest.raises(AssertionError, match=r"^non_finite.* from step 23"):
            layerscope.assert_healthy(recorder)
    with pytest.raises(AssertionError, match=r"^non_finite"):
        layerscope.assert_healthy(recorder)
    assert not layerscope.open_run(recorder.path).meta["options"]["probe"]
