import copy
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import layerscope
from layerscope._record import lifetime
from layerscope.compat.torchember import core, torchEmber
from tests.dashboard.serving import Client

pytestmark = pytest.mark.filterwarnings("error::layerscope.LayerscopeWarning")


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 2))
    yield model
    lifetime.close_watchers_of([model])


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def backward(model):
    loss = model(torch.randn(5, 4)).square().mean()
    loss.backward()
    return loss.item()


def train(model, optimizer, ember):
    optimizer.zero_grad()
    backward(model)
    optimizer.step()
    ember.log_model()


def finished(ember):
    ember.after_train()
    return layerscope.open_run(ember.path)


@pytest.mark.parametrize("optimizer_first", [True, False])
def test_steps_gradients_and_validation_are_right_without_being_given_the_optimizer(
    model, optimizer_first
):
    optimizer = sgd(model) if optimizer_first else None
    ember = torchEmber(model)
    optimizer = optimizer or sgd(model)
    weights, gradients, losses = [], [], []
    for _ in range(3):
        with torch.no_grad():
            model(torch.full((5, 4), 1e3))
        weights.append(model[0].weight.mean().item())
        losses.append(backward(model) + backward(model))
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        gradients.append(model[0].weight.grad.norm().item())
        optimizer.step()
        optimizer.zero_grad()
        ember.log_model()

    run = finished(ember)
    assert list(run.steps()["step"]) == [0, 1, 2]
    np.testing.assert_allclose(run.stats("weight", "0.weight")["mean"], weights, rtol=1e-5)
    np.testing.assert_allclose(run.stats("grad", "0.weight")["norm"], gradients, rtol=1e-5)
    np.testing.assert_allclose(run.scalars().query("name == 'loss'")["value"], losses, rtol=1e-5)
    hidden = run.stats("activation", "0")
    assert list(hidden["step"]) == [0, 0, 1, 1, 2, 2]
    assert hidden["max"].max() < 10
    np.testing.assert_allclose(run.stats("input", "1[0]")["mean"], hidden["mean"])


def test_an_optimizer_that_was_never_constructed_here_is_found_as_it_steps(model):
    ember = torchEmber(model)
    optimizer = copy.deepcopy(sgd(nn.Linear(1, 1)))
    optimizer.param_groups[0]["params"] = list(model.parameters())
    for _ in range(2):
        train(model, optimizer, ember)
    run = finished(ember)
    updates, gradients = (run.stats(kind, "2.bias")["norm"] for kind in ("update", "grad"))
    assert len(updates) == 2
    np.testing.assert_allclose(updates, 0.1 * gradients, rtol=1e-4)


def test_log_model_ends_the_steps_of_a_loop_with_no_optimizer(model):
    ember = torchEmber(model)
    gradients = []
    for step in range(3):
        model.zero_grad()
        for _ in range(1 + step):
            backward(model)
        gradients.append(model[2].weight.grad.norm().item())
        ember.log_model()
    found = finished(ember).stats("grad", "2.weight")
    np.testing.assert_allclose(found["norm"], gradients, rtol=1e-5)


def test_a_model_that_only_infers_is_recorded(model):
    ember = torchEmber(model)
    with torch.no_grad():
        means = [model(torch.randn(5, 4)).mean().item() for _ in range(2)]
    np.testing.assert_allclose(finished(ember).stats("activation", "")["mean"], means, rtol=1e-5)


def test_marks_and_arming(model):
    ember, optimizer = torchEmber(model), sgd(model)
    for step, switch in enumerate([ember.arm, ember.disarm, ember.arm, ember.disarm, ember.rearm]):
        switch()
        ember.mark(epoch=step // 3)
        train(model, optimizer, ember)
    rows = finished(ember).stats("grad", "0.bias")
    assert list(zip(rows["step"], rows["epoch"], strict=True)) == [(0, 0), (2, 0), (4, 1)]
    train(model, optimizer, ember)
    assert finished(ember).stats("grad", "0.bias")["step"].max() == 5


@pytest.mark.parametrize("has_optimizer", [True, False])
def test_arming_only_around_log_model_records_what_that_call_finds(model, has_optimizer):
    ember, optimizer = torchEmber(model), has_optimizer and sgd(model)
    weight, expected = model[0].weight, []
    ember.disarm()
    for step in range(4):
        model.zero_grad()
        backward(model)
        if optimizer:
            optimizer.step()
        if step % 2:
            ember.arm()
            expected += [weight.norm().item(), weight.grad.norm().item()]
        ember.log_model()
        ember.log_model()
        ember.disarm()
    run = finished(ember)
    rows = run.stats(name="0.weight").sort_values(["step", "kind"], ascending=[True, False])
    assert list(rows["step"]) == [1, 1, 3, 3]
    np.testing.assert_allclose(rows["norm"], expected, rtol=1e-5)
    assert list(run.steps()["recorded"]) == [False, True, False, True]


@pytest.mark.parametrize("has_optimizer", [True, False])
@pytest.mark.parametrize("mode", ["eval", "no_grad", "both"])
def test_marks_split_off_each_validation(model, mode, has_optimizer):
    ember, optimizer, expected = torchEmber(model), has_optimizer and sgd(model), []
    for epoch in range(3):
        ember.mark(phase="train", epoch=epoch)
        output = model.train()(torch.randn(5, 4))
        output.sum().backward()
        if optimizer:
            optimizer.step()
        ember.log_model()
        expected.append((epoch, epoch, "train", output.mean().item()))
        model.train(mode == "no_grad")
        for phase, batches in ("valid", 6), ("test", 2):
            ember.mark(phase=phase)
            with torch.set_grad_enabled(mode == "eval"):
                means = [model(torch.randn(5, 4)).mean().item() for _ in range(batches)]
            expected += [(epoch, epoch, phase, mean) for mean in means]
    run = finished(ember)
    rows = run.stats("activation", "")
    assert rows[["step", "epoch", "phase"]].values.tolist() == [list(row[:3]) for row in expected]
    np.testing.assert_allclose(rows["mean"], [row[3] for row in expected], rtol=1e-4, atol=1e-6)
    assert set(run.stats(phase="train")["phase"]) == set(run.stats("grad")["phase"]) == {"train"}
    assert set(run.stats(phase="validation")["phase"]) == {"valid", "test"}


def test_metrics_of_each_type(model):
    ember, optimizer = torchEmber(model), sgd(model)

    def peak(tensor):
        return {"top": tensor.max().item(), "shape": list(tensor.shape), "note": "text"}

    for ttype in ("in", "out", "weight", "grad"):
        assert ember.set_metric(ttype)(peak) is peak
    batch, weight = torch.randn(5, 4), model[0].weight.detach().clone()
    output = model(batch)
    output.sum().backward()
    optimizer.step()
    ember.log_model()

    found = finished(ember).stats("custom").set_index("name")["mean"]
    assert found["peak.top/input/0[0]"] == batch.max().item()
    assert found["peak.top/activation/2"] == output.max().item()
    assert found["peak.top/weight/0.weight"] == weight.max().item()
    assert found["peak.top/grad/0.weight"] == model[0].weight.grad.max().item()
    assert found["peak.shape.0/weight/0.weight"] == 8
    with pytest.raises(layerscope.LayerscopeError, match="Did you mean 'grad'"):
        ember.set_metric("grads")


def test_only_pytorch_models_are_taken():
    assert core.torchEmber is torchEmber
    with pytest.raises(layerscope.LayerscopeError, match="not str"):
        torchEmber("model")


@pytest.mark.slow
def test_the_program_serves_runs_that_begin_after_it(model):
    command = [sys.executable, "-m", "layerscope.compat.torchember", "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            client = Client(re.search(r"http://127\.0\.0\.1:\d+", server.stderr.readline())[0])
            assert client.get("runs")["runs"] == []
            ember = torchEmber(model)
            train(model, sgd(model), ember)
            ember.after_train()
            (run,) = client.get("runs")["runs"]
            assert ember.path.endswith(run["id"])
        finally:
            server.terminate()
    assert server.returncode == 0
