"""The loss, data and loop records and the probes: what they hold, and that they change nothing."""

import json
import random

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, optim
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import layerscope
from layerscope._record.wiring.samples import even_slices


def events(path, kind):
    rows = pq.read_table(path / "events").to_pylist()
    return [json.loads(row["data"]) | {"step": row["step"]} for row in rows if row["type"] == kind]


def results(path):
    return [result for event in events(path, "probes") for result in event["results"]]


def train(path, model, loss_of_step, steps=4, **options):
    optimizer = optim.Adam(model.parameters(), 1e-2)
    recorder = path and layerscope.watch(model, optimizer, path=path, quiet=True, **options)
    for step in range(steps):
        optimizer.zero_grad()
        loss_of_step(step).backward()
        optimizer.step()
    if recorder:
        recorder.close()
        assert not layerscope.open_run(path).meta["gaps"]


class ChunkedSquare(torch.autograd.Function):
    """Fills its result through views, as the chunked losses of TRL do."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        result = torch.empty(x.shape)
        for row in range(len(x)):
            result[row].copy_(x[row].square())
        return result

    @staticmethod
    def backward(context, gradient):
        return 2 * context.saved_tensors[0] * gradient


def test_a_custom_function_that_fills_its_result_does_not_detach_the_loss(tmp_path):
    model = nn.Linear(4, 2)

    def loss_of_step(step):
        output = model(torch.randn(3, 4))
        output.detach().mean()  # A metric.
        return ChunkedSquare.apply(output).mean()

    train(tmp_path / "run", model, loss_of_step)
    findings = layerscope.diagnose(layerscope.open_run(tmp_path / "run"))
    assert "no_gradient" not in [finding.kind for finding in findings]


class Noisy(nn.Module):
    """Draws from every generator, and keeps statistics, a count and its last output."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(8, 8), nn.BatchNorm1d(5), nn.Dropout(), nn.Linear(8, 8)
        )
        self.calls = []

    def forward(self, x):
        self.calls.append(random.random() + np.random.rand())
        self.last = self.layers(x + 1e-3 * self.calls[-1])
        return self.last


def test_training_is_bit_identical_with_probes_and_a_fused_teacher(tmp_path):
    def outcome(path):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        model, seen = Noisy(), []
        teacher = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()

        def loss(step):
            guess = model(x := torch.randn(6, 5, 8))
            with torch.no_grad():
                seen.append(teacher(x))
            return F.mse_loss(guess, seen[-1])

        train(path, model, loss, probe=True)
        tensors = [*seen, *model.state_dict().values(), torch.get_rng_state()]
        return [tensor.tolist() for tensor in tensors], model.calls

    assert outcome(tmp_path) == outcome(None)
    assert {"repeatable", "independent", "descent", "fit"} <= {
        r["probe"] for r in results(tmp_path)
    }
    assert not torch.overrides.has_torch_function((torch.zeros(1),))


def test_the_data_record_agrees_with_numpy(tmp_path):
    model, x, y = nn.Linear(6, 4), torch.randn(8, 16, 6), torch.randint(4, (8, 16))
    y[:, :4] = -100
    train(tmp_path, model, lambda step: F.cross_entropy(model(x[step // 2]), y[step // 2]), steps=8)
    (window,) = events(tmp_path, "data")
    (inputs,), (targets,) = window["inputs"].values(), window["targets"]
    shares = np.bincount(y[:4, 4:].flatten()) / 48
    assert inputs["std"] == pytest.approx(x[:4].numpy().std(), rel=1e-4)
    assert (inputs["examples"], inputs["seen_before"]) == (64, 0.5)
    assert inputs["same_as_previous"] == pytest.approx(4 / 7, rel=1e-4)
    assert targets["ignored"] == 0.25
    assert targets["baseline"] == pytest.approx(-(shares * np.log(shares)).sum(), rel=1e-4)


def test_no_value_of_an_example_and_no_folder_is_stored(tmp_path):
    model = nn.Linear(4, 1)

    def loss(step):
        x = torch.tensor([[-1, 0.31337, 0.5, 2], [3, 1, 0, -2]])
        guess = model(x)
        return F.mse_loss(guess, torch.tensor([[0.0], [1.0]])) * torch.tensor([1, 0.27182, 0]).max()

    train(tmp_path, model, loss, probe=True)
    stored = "".join(pq.read_table(tmp_path / "events")["data"].to_pylist())
    assert "test_records.py:" in stored
    assert not any(secret in stored for secret in ("31337", "27182", '"/'))


def test_steps_are_traced_ever_more_rarely_and_records_can_be_left_out(tmp_path):
    model = nn.Linear(4, 1)
    for name, records in (("all", "loss, data, loop"), ("loop", "loop"), ("none", ())):
        train(tmp_path / name, model, lambda _: model(torch.randn(4, 4)).sum(), 40, records=records)
    assert [event["step"] for event in events(tmp_path / "all", "operations")] == [0, 2, 8, 32]
    (cycle,) = events(tmp_path / "loop", "loop")[-1]["cycles"]
    assert [what for what, *_ in cycle["events"]] == ["zero_grad", "forward", "backward", "step"]
    assert cycle["count"] == 40
    assert not events(tmp_path / "loop", "operations") + events(tmp_path / "loop", "data")
    assert not events(tmp_path / "none", "loop")


def test_a_loss_inside_a_checkpoint_is_not_computed_again(tmp_path):
    model, calls = nn.Linear(4, 3), []

    def inner(x):
        calls.append(x)
        return F.cross_entropy(model(x), torch.zeros(5, dtype=torch.long))

    train(tmp_path, model, lambda _: checkpoint(inner, torch.randn(5, 4), use_reentrant=False))
    assert len(calls) == 2 * 4


def test_a_users_own_mode_stays_theirs(tmp_path):
    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    model = nn.Linear(4, 1)

    def loss(step):
        with Counting():
            guess = model(torch.randn(5, 4))
        with torch.device("cpu"):
            return guess.sum() + model(torch.randn(5, 4)).sum()

    train(tmp_path / "plain", model, loss)
    torch.set_default_device("cpu")
    try:
        train(tmp_path / "default", model, loss)
    finally:
        torch.set_default_device(None)
    assert events(tmp_path / "default", "operations")
    assert not torch.overrides.has_torch_function((torch.zeros(1),))


@pytest.mark.slow
def test_compiled_code_is_compiled_once_and_its_loss_is_still_checked(tmp_path):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    model, squash = nn.Linear(4, 1), torch.compile(lambda x: x * 2, backend=backend)
    with pytest.warns(UserWarning, match="broadcasting"):
        train(
            tmp_path, model, lambda _: F.mse_loss(squash(model(torch.randn(5, 4))), torch.rand(5))
        )
    assert len(graphs) == 1
    assert layerscope.diagnose(tmp_path)[0].kind == "loss_broadcast"


def test_a_model_with_a_users_hook_is_not_copied(tmp_path):
    model, seen = nn.Linear(4, 1), []
    model.register_forward_hook(lambda *_: seen.append(0))
    train(tmp_path, model, lambda _: model(torch.randn(5, 4)).sum(), probe=True)
    assert len(seen) == 4
    assert any("has hooks" in finding.message for finding in layerscope.diagnose(tmp_path))


def test_a_copy_that_raises_is_only_not_checked(tmp_path):
    class OnlyTrains(nn.Linear):
        def forward(self, x):
            if not self.training:
                raise KeyError("a private word")
            return super().forward(x)

    model = OnlyTrains(4, 1)
    train(tmp_path, model, lambda _: model(torch.randn(5, 4)).pow(2).sum(), probe=True)
    assert [r["skipped"] for r in results(tmp_path) if "skipped" in r] == [
        "the copy raised KeyError"
    ]


@pytest.mark.parametrize("factor", [1, -1])
def test_the_descent_probe_sees_a_wrong_backward(tmp_path, factor):
    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, gradient: factor * gradient)

    class Model(nn.Linear):
        def forward(self, x):
            return Scaled.apply(super().forward(x))

    model = Model(4, 1)
    train(tmp_path, model, lambda _: (model(torch.randn(9, 4)) - 1).pow(2).mean(), probe=True)
    (descent,) = [result for result in results(tmp_path) if result["probe"] == "descent"]
    assert descent["ratio"] == pytest.approx(factor, abs=0.02)


@given(st.lists(st.integers(1, 60), max_size=3), st.integers(1, 2000))
def test_a_sample_is_bounded_and_never_empty(shape, most):
    assert 1 <= np.zeros(shape)[even_slices(tuple(shape), most)].size <= most
