"""The replicas of DataParallel together give the rows of one model on the whole batch."""

import sys
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import layerscope
from tests.support.replicas import assert_same_rows, pretend_devices

KINDS = ["weight", "grad", "update", "input", "input_grad", "activation", "activation_grad"]


@pytest.fixture(autouse=True)
def frequent_switches():
    earlier = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(earlier)


class Net(nn.Module):
    def __init__(self, repeats=2, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.head = nn.Linear(6, 8), nn.Linear(8, 3)
        self.block = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True))
        self.repeats, self.reentrant = repeats, reentrant

    def forward(self, x):
        if (x == 77).any():
            raise ValueError("a bad batch")
        x = self.first(x)
        for _ in range(self.repeats):
            if self.reentrant is None or not torch.is_grad_enabled():
                x = x + self.block(x)
            else:
                x = x + checkpoint(self.block, x, use_reentrant=self.reentrant)
        return self.head(layerscope.tap("middle", x))


def by_hand(model, count):
    def replicate(module):
        replica = module._replicate_for_data_parallel()
        for name, child in module._modules.items():
            replica._modules[name] = replicate(child)
        for name, parameter in module._parameters.items():
            setattr(replica, name, parameter.clone())
        return replica

    def forward(x):
        parts, with_gradients = list(x.chunk(count)), torch.is_grad_enabled()

        def work(index, replica):
            with torch.set_grad_enabled(with_gradients):
                parts[index] = replica(parts[index])

        jobs = [(index, replicate(model)) for index in range(len(parts))]
        threads = [threading.Thread(target=work, args=job) for job in jobs[1:]]
        for thread in threads:
            thread.start()
        work(*jobs[0])
        for thread in threads:
            thread.join()
        return torch.cat(parts)

    return forward


@pytest.fixture(params=["wrapper", "by hand"])
def spread(request, monkeypatch):
    def wrap(model, count):
        pretend_devices(monkeypatch, count)
        return nn.DataParallel(model)

    return wrap if request.param == "wrapper" else by_hand


def train(forward, model, optimizer, steps=4, spoil=None):
    """Two micro-batches a step, of which the last has one sample, and then a validation."""
    random = torch.Generator().manual_seed(1)
    for step in range(steps):
        optimizer.zero_grad()
        for size in (29, 1 if step == 1 else 20):
            x = torch.randn(size, 6, generator=random)
            y = x[:, :3].argmax(1)
            if step == spoil and size == 29:
                x[-1, 0] = torch.nan
            functional.cross_entropy(forward(x), y).backward()
        optimizer.step()
        if step == 2:
            model.eval()
            with torch.no_grad():
                for _ in range(2):
                    forward(torch.randn(13, 6, generator=random))
            model.train()


def record(path, wrap=None, model=None, loop=None, **options):
    model = model or Net()
    forward, optimizer = wrap(model) if wrap else model, torch.optim.SGD(model.parameters(), 0.1)
    with layerscope.watch(model, optimizer, path=path, quiet=True, **{"kinds": KINDS} | options):
        train(forward, model, optimizer, **loop or {})
    run = layerscope.open_run(path)
    assert run.meta["gaps"] == []
    return run


def assert_same_run(ours, whole):
    assert list(ours.steps()["step"]) == list(whole.steps()["step"])
    assert_same_rows(ours.stats(), whole.stats())
    assert_same_rows(ours.stats(phase="validation"), whole.stats(phase="validation"))


@pytest.mark.parametrize(
    ("count", "settings"),
    [(2, {}), (10, {}), (3, {"repeats": 5}), (3, {"reentrant": True}), (3, {"reentrant": False})],
)
def test_replicas_give_the_whole_batch(spread, count, settings, tmp_path):
    whole = record(tmp_path / "whole", model=Net(**settings))
    model, bare = Net(**settings), Net(**settings)
    ours = record(tmp_path / "run", lambda model: spread(model, count), model)
    assert_same_run(ours, whole)
    assert list(ours.layers["order"]) == list(whole.layers["order"])
    train(spread(bare, count), bare, torch.optim.SGD(bare.parameters(), 0.1))
    torch.testing.assert_close(model.state_dict(), bare.state_dict(), rtol=0, atol=0)


def test_a_wrapper_around_one_layer(monkeypatch, tmp_path):
    pretend_devices(monkeypatch, 3)
    model = Net()
    model.block = nn.DataParallel(model.block)
    # A replica's input is a copy, whose gradient lacks that of the residual branch.
    kinds = [kind for kind in KINDS if kind != "input_grad"]
    ours = record(tmp_path / "run", model=model, kinds=kinds)
    assert_same_run(ours, record(tmp_path / "whole", kinds=kinds))


def test_steps_that_are_not_recorded(spread, tmp_path):
    options = {"every": 3, "loop": {"steps": 7}, "kinds": ["activation", "activation_grad"]}
    ours = record(tmp_path / "run", lambda model: spread(model, 4), **options)
    assert_same_run(ours, record(tmp_path / "whole", **options))


def test_the_device_path(spread, monkeypatch, tmp_path):
    whole = record(tmp_path / "whole")
    monkeypatch.setenv("LAYERSCOPE_DEVICE_PATH", "1")
    assert_same_run(record(tmp_path / "run", lambda model: spread(model, 3), budget=None), whole)


def test_a_nan_in_a_light_step(spread, tmp_path):
    loop = {"spoil": 43, "steps": 44}
    run = record(tmp_path / "run", lambda model: spread(model, 3), loop=loop, budget=1e-6)
    first = layerscope.diagnose(run)[0]
    assert (first.kind, first.step, first.evidence["phase"]) == ("non_finite", 43, "input")


def test_snapshots_hold_the_whole_batch(spread, tmp_path):
    options = {"snapshot": ["activation", "activation_grad"], "snapshot_every": 2}
    ours = record(tmp_path / "run", lambda model: spread(model, 10), **options)
    whole = record(tmp_path / "whole", **options)
    for kind in options["snapshot"]:
        pair = (run.tensor("block.0", step=2, kind=kind, call=1) for run in (ours, whole))
        np.testing.assert_allclose(*pair, atol=1e-5)


def test_a_nan_in_one_replica(spread, tmp_path):
    loop = {"spoil": 2, "steps": 3}
    ours = record(tmp_path / "run", lambda model: spread(model, 4), loop=loop)
    whole = record(tmp_path / "whole", loop=loop)
    assert_same_run(ours, whole)
    first, expected = (layerscope.diagnose(run)[0] for run in (ours, whole))
    assert (first.kind, first.step, first.message) == ("non_finite", 2, expected.message)
    if spread is not by_hand:
        assert ours.incident.inputs[0].args[0].shape == (29, 6)
        assert str(ours.incident.replay(Net())) == str(whole.incident.replay(Net()))


def test_the_replay_of_a_model_that_returns_its_loss(monkeypatch, tmp_path):
    class Scored(nn.Linear):
        def forward(self, x):
            return (super().forward(x) * x[:, :1]).square().sqrt().mean()

    pretend_devices(monkeypatch, 2)
    wrapper = nn.DataParallel(Scored(2, 2))
    optimizer = torch.optim.SGD(wrapper.parameters(), 0.1)
    with layerscope.watch(wrapper, optimizer, path=tmp_path, quiet=True):
        wrapper(torch.tensor([[1.0, 1.0], [0.0, 1.0]])).mean().backward()
        optimizer.step()
    assert "sqrt" in str(layerscope.open_run(tmp_path).incident.replay(Scored(2, 2))).lower()


def test_a_replica_that_raises(monkeypatch, tmp_path):
    pretend_devices(monkeypatch, 3)

    def trying(forward):
        def call(x):
            if torch.is_grad_enabled():
                with pytest.raises(ValueError, match="a bad batch"):
                    forward(torch.cat([x, torch.full((1, 6), 77.0)]))
            return forward(x)

        return call

    ours = record(tmp_path / "run", lambda model: trying(nn.DataParallel(model)))
    assert_same_run(ours, record(tmp_path / "whole"))


def test_track_finds_the_model_behind_its_replicas(spread, tmp_path):
    def program(wrap):
        model = Net()
        train(wrap(model), model, torch.optim.SGD(model.parameters(), 0.1), steps=40)

    layerscope.track(path=tmp_path / "run", quiet=True)(program)(lambda model: spread(model, 3))
    layerscope.track(path=tmp_path / "whole", quiet=True)(program)(lambda model: model)
    ours, whole = (layerscope.open_run(tmp_path / name) for name in ("run", "whole"))
    assert_same_run(ours, whole)
    np.testing.assert_allclose(
        ours.scalars().query("name == 'loss'")["value"],
        whole.scalars().query("name == 'loss'")["value"],
        rtol=1e-4,
    )
    assert [found for found in layerscope.diagnose(ours) if found.severity != "info"] == []


@pytest.mark.slow
def test_trainer_with_several_devices(monkeypatch, tmp_path):
    import transformers

    from layerscope.callbacks import TransformersCallback

    def fine_tune(name, count):
        pretend_devices(monkeypatch, count)
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        config = transformers.LlamaConfig(
            vocab_size=16, num_hidden_layers=1, use_cache=False, **sizes
        )
        model = transformers.LlamaForCausalLM(config)
        data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (48, 5))]
        arguments = transformers.TrainingArguments(
            tmp_path / "out",
            per_device_train_batch_size=4 // count,
            gradient_accumulation_steps=2,
            num_train_epochs=1,
            report_to=[],
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
        )
        arguments._n_gpu = count
        callback = TransformersCallback(path=tmp_path / name, quiet=True)
        transformers.Trainer(model, arguments, train_dataset=data, callbacks=[callback]).train()
        return layerscope.open_run(tmp_path / name)

    ours, whole = fine_tune("run", 2), fine_tune("whole", 1)
    assert (len(ours.steps()), ours.meta["gaps"]) == (6, [])
    assert "replicas" in str(ours.meta["unobserved"])
    kinds = ["activation", "activation_grad"]
    assert_same_rows(ours.stats(kinds, "model.layers.*"), whole.stats(kinds, "model.layers.*"))
    np.testing.assert_allclose(
        ours.scalars().query("name == 'loss'")["value"],
        whole.scalars().query("name == 'loss'")["value"],
        rtol=1e-4,
    )
    assert [found for found in layerscope.diagnose(ours) if found.severity != "info"] == []
