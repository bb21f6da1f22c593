"""The losses of several optimizers, where they are taken from ``backward``."""

import lightning
import pytest
import torch
from torch import nn, optim

import layerscope
from layerscope.callbacks import LightningCallback
from tests.support.wrapped_training import alarms, scalar

pytestmark = pytest.mark.slow


def tracked(path, order, shift=lambda step: 0.0, steps=6):
    """Train two models, with ``shift`` added to the second one's loss. Return each one's losses."""

    @layerscope.track(path=path, quiet=True)
    def train():
        torch.manual_seed(0)
        actor, critic = nn.Linear(4, 1), nn.Linear(4, 1)
        first, second = optim.SGD(actor.parameters(), 0.02), optim.SGD(critic.parameters(), 0.02)
        seen = []
        for step in range(steps):
            x = torch.randn(64, 4)
            a, b = ((model(x) - x[:, :1]).square().mean() for model in (actor, critic))
            b = b + shift(step)
            actions = {"a": a.backward, "b": b.backward, "+": (a + b).backward}
            first.zero_grad()
            second.zero_grad()
            for letter in order:
                (actions | {"A": first.step, "B": second.step})[letter]()
            seen.append((a.item(), b.item()))
        return seen

    seen = train()
    return layerscope.open_run(path), *zip(*seen, strict=True)


@pytest.mark.parametrize("order", ["aAbB", "bBaA", "abAB", "abBA"])
def test_each_optimizer_keeps_its_loss_and_the_sum_stays(tmp_path, order):
    run, first, second = tracked(tmp_path, order)
    assert scalar(run, "loss/0")["value"].tolist() == pytest.approx(first)
    assert scalar(run, "loss/1")["value"].tolist() == pytest.approx(second)
    sums = list(map(sum, zip(first, second, strict=True)))
    assert scalar(run, "loss")["value"].tolist() == pytest.approx(sums)


@pytest.mark.parametrize(("order", "is_judged"), [("aAbB", False), ("+AB", True)])
def test_a_jump_in_the_sum_is_judged_only_if_the_optimizers_share_it(tmp_path, order, is_judged):
    run, *_ = tracked(tmp_path, order, lambda step: 50.0 * (step == 50), 80)
    assert ("loss_spike" in [f.kind for f in layerscope.diagnose(run)]) == is_judged


def test_a_nan_in_one_loss_is_found(tmp_path):
    run, *_ = tracked(tmp_path, "aAbB", lambda step: torch.nan if step == 4 else 0.0)
    assert [f.step for f in layerscope.diagnose(run) if f.kind == "non_finite"] == [4]


class Pair(lightning.LightningModule):
    """Its first model trains far more often than its second, whose loss is far higher."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.seen = False, ([], [])
        self.models = nn.ModuleList([nn.Linear(4, 1), nn.Linear(4, 1)])

    def configure_optimizers(self):
        return [optim.SGD(model.parameters(), 0.02) for model in self.models]

    def training_step(self, x, index):
        for number in range(1 + (index % 30 == 29)):
            optimizer = self.optimizers()[number]
            loss = (self.models[number](x) - x[:, :1]).square().mean() + 100 * number
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()
            self.seen[number].append(loss.item())


def test_lightning_keeps_them_apart(tmp_path):
    torch.manual_seed(0)
    module, callback = Pair(), LightningCallback(path=tmp_path, quiet=True)
    settings = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    loader = torch.utils.data.DataLoader(torch.randn(75, 64, 4), batch_size=None)
    lightning.Trainer(max_epochs=1, callbacks=[callback], **settings).fit(module, loader)
    run = layerscope.open_run(tmp_path)
    for number, losses in enumerate(module.seen):
        assert scalar(run, f"loss/{number}")["value"].tolist() == pytest.approx(losses)
    assert alarms(run) == []
