import copy
import gc
import io
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import layerscope
from layerscope.compat.nnmoduletools.module_debugger import (
    LogReader,
    combine_npz,
    register_hook,
    save_model_grads,
    save_model_params,
    save_tensors,
)

pytestmark = pytest.mark.filterwarnings("error::layerscope.LayerscopeWarning")


@pytest.fixture(autouse=True)
def _place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DBG_DEVICE", "cpu")
    monkeypatch.setenv("DBG_SAVE_ALL", "1")
    torch.manual_seed(0)


def latest():
    return LogReader(devices=["cpu"]).cpu_dir


def read(name):
    with np.load(latest() / f"{name}.npz") as file:
        return dict(file)


def mlp(inplace=False):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace), nn.Linear(8, 1))


class Tangle(nn.Module):
    """Residuals, a shared layer, views, a tensor handed on, and a result that is not used."""

    def __init__(self, inplace):
        super().__init__()
        torch.manual_seed(0)
        self.inplace = inplace
        self.fc, self.twice, self.skip = nn.Linear(4, 4), nn.Linear(4, 4), nn.Identity()
        self.act, self.flat, self.cell = nn.ReLU(inplace), nn.Flatten(), nn.LSTMCell(12, 2)

    def forward(self, x, *, scale):
        x = self.act(self.fc(x))
        x = self.twice(self.twice(x) * x) + x
        # With a third use of a tensor that is handed on, its gradient's last bits could change.
        x = self.skip(x) + x.tanh()
        result = self.cell(self.act(self.flat(x * scale)))[0] * 2
        if self.inplace:
            result += 1
            return result
        return result + 1


def with_plain_hooks(model):
    seen, calls = {}, {}

    def note(title, values):
        number = calls[title] = calls.get(title, -1) + 1
        title += f"_{number}" * bool(number)
        for suffix, value in values.items():
            if value is not None:
                seen[title + suffix] = value.detach().numpy().copy()

    def each(values):
        many = isinstance(values, tuple)
        return {f"_arg{i}": value for i, value in enumerate(values)} if many else {"": values}

    for name, layer in model.named_modules(prefix="model"):
        layer.register_forward_pre_hook(
            lambda _, args, kwargs, n=name: note(
                f"forward_input_{n}",
                each(args) | {f"_arg{len(args)}_{k}": v for k, v in kwargs.items()},
            ),
            with_kwargs=True,
        )
        layer.register_forward_hook(lambda _, __, y, n=name: note(f"forward_output_{n}", each(y)))
        layer.register_full_backward_pre_hook(
            lambda _, grads, n=name: note(f"backward_input_{n}", each(grads))
        )
        layer.register_full_backward_hook(
            lambda _, grads, __, n=name: note(f"backward_output_{n}", each(grads))
        )
    return seen


def test_a_training_loop_writes_the_files_keys_and_log():
    model, batch = mlp(), torch.randn(2, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model.apply(register_hook)
    save_model_params(0)
    first = model[0].weight.detach().numpy().copy()
    for step, call in enumerate([model.forward, model], 1):
        output = call(batch)
        output.sum().backward()
        combine_npz(step)
        save_model_grads(step)
        optimizer.step()
        save_model_params(model, step)
        save_tensors(output, f"out{step}", "mine", False)

    files = {str(path.relative_to(latest())) for path in latest().rglob("*.*")}
    assert files == {
        "log_0.txt",
        "params/rank_0_params_0.npz",
        *(
            f"{start}{step}.npz"
            for start in ("params/rank_0_params_", "grads/rank_0_grads_", "mine/rank_0_out")
            for step in (1, 2)
        ),
        *(f"results/rank_0_result_{step}.npz" for step in (1, 2)),
    }
    assert list(read("params/rank_0_params_0")) == ["0.weight", "0.bias", "2.weight", "2.bias"]
    np.testing.assert_array_equal(read("params/rank_0_params_0")["0.weight"], first)
    np.testing.assert_array_equal(read("params/rank_0_params_2")["2.bias"], model[2].bias.data)
    np.testing.assert_array_equal(read("grads/rank_0_grads_2")["0.bias"], model[0].bias.grad)
    np.testing.assert_array_equal(read("mine/rank_0_out2")[""], output.data)
    inner = [key for key in read("results/rank_0_result_2") if "model." in key]
    assert list(read("results/rank_0_result_1")) == inner
    assert inner[-2:] == ["backward_output_model.1_arg0", "backward_input_model.0_arg0"]
    log = (latest() / "log_0.txt").read_text().splitlines()
    assert log[1] == "device: cpu, rank: 0"
    assert "|   model.1 (ReLU) backward start" in log
    assert "- output: <tensor=[2, 8], dtype=float32>" in log


@pytest.mark.parametrize("inplace", [False, True])
def test_results_are_those_of_plain_hooks_and_training_is_unchanged(inplace):
    plain, hooked, bare = Tangle(False), Tangle(inplace), Tangle(inplace)
    expected = with_plain_hooks(plain)
    hooked.apply(register_hook)
    batch = torch.randn(2, 3, 4, requires_grad=True)
    for model in (plain, hooked, bare):
        model(batch, scale=torch.tensor(3.0)).square().sum().backward()
    combine_npz(1)

    found = read("results/rank_0_result_1")
    assert list(found) == list(expected)
    for key, value in expected.items():
        np.testing.assert_allclose(found[key], value, rtol=1e-5, atol=1e-7, err_msg=key)
    for ours, theirs in zip(hooked.parameters(), bare.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_dump(reentrant):
    class Outer(nn.Module):
        def __init__(self, call):
            super().__init__()
            self.inner, self.call = mlp(), call

        def forward(self, x):
            return self.call(self.inner, x * 2) * 3

    batch = torch.randn(2, 4, requires_grad=True)
    calls = [lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=reentrant)]
    for step, call in enumerate(calls):
        model = Outer(call).apply(register_hook)
        model(batch).sum().backward()
        combine_npz(step)
    plain, checkpointed = (read(f"results/rank_0_result_{step}") for step in (0, 1))
    assert list(checkpointed) == list(plain)
    assert layerscope.compare(checkpointed, plain, atol=0)


def test_narrow_floats_and_large_integers_keep_their_values():
    model = mlp().bfloat16().apply(register_hook)
    output = model(torch.randn(2, 4).bfloat16() * 1e30)
    combine_npz(0)
    found = read("results/rank_0_result_0")["forward_output_model"]
    assert found.tolist() == output.tolist()
    save_tensors({"ids": [torch.tensor([2**53 + 1]), None]}, "batch")
    assert read("rank_0_batch")["ids_arg0"].tolist() == [2**53 + 1]


def test_filters_gradients_and_names_in_use():
    model = mlp().apply(register_hook)
    model(torch.ones(1, 4)).sum().backward()
    save_model_params(model, 7, lambda name: "bias" in name)
    assert list(read("params/rank_0_params_7")) == ["0.bias", "2.bias"]
    save_tensors(model[2].bias, "b", save_grad_instead=True)
    save_tensors(model[2].parameters(), "b")
    assert read("rank_0_b")[""].tolist() == [1.0]
    assert read("rank_0_b_1")["arg1"].tolist() == model[2].bias.tolist()


def test_nothing_but_the_log_is_written_by_default(monkeypatch):
    monkeypatch.delenv("DBG_SAVE_ALL")
    model = mlp().apply(register_hook).apply(register_hook)
    model(torch.ones(1, 4)).sum().backward()
    combine_npz(1)
    save_model_grads(1)
    (log,) = latest().iterdir()
    assert log.read_text().count("model.0 (Linear) forward start") == 1


def test_devices_and_ranks(monkeypatch):
    accelerator = SimpleNamespace(device_name=lambda: "npu")
    monkeypatch.setitem(
        sys.modules, "deepspeed", SimpleNamespace(get_accelerator=lambda: accelerator)
    )
    mlp().apply(register_hook)
    monkeypatch.delenv("DBG_DEVICE")
    mlp().apply(register_hook)
    monkeypatch.setenv("RANK", "1")
    save_model_params(mlp().apply(register_hook), 0)

    reader = LogReader(devices=["cpu", "npu", "tpu"])
    assert reader.tpu_dir is None
    assert reader.npu_dirs == [reader.npu_dir] != reader.cpu_dirs
    assert LogReader(devices=["npu"], rank=1).npu_dir == reader.npu_dir
    assert (reader.npu_dir / "params/rank_1_params_0.npz").exists()
    assert LogReader(devices=["cpu"], topic="other").cpu_dir is None


def test_a_hooked_model_can_be_copied_saved_and_freed():
    model = Tangle(True).apply(register_hook)
    torch.save(model, io.BytesIO())
    batch = torch.randn(2, 3, 4, requires_grad=True)
    copy.deepcopy(model)(batch, scale=1)
    assert not (latest() / "results").exists()
    model(batch, scale=1).sum().backward()
    left = [weakref.ref(model), weakref.ref(batch)]
    del model, batch
    gc.collect()
    assert [alive() for alive in left] == [None, None]


def test_a_dump_that_cannot_be_written_does_not_end_the_training():
    model = mlp().apply(register_hook)
    (latest() / "results").touch()
    with pytest.warns(layerscope.LayerscopeWarning, match="could not dump"):
        model(torch.ones(1, 4)).sum().backward()
    assert model[2].bias.grad.tolist() == [1.0]


def test_bad_calls_are_explained(monkeypatch):
    with pytest.raises(layerscope.LayerscopeError, match="Give a step"):
        save_model_params(mlp())
    with pytest.raises(layerscope.LayerscopeError, match="not int"):
        register_hook(3)
    monkeypatch.setenv("DBG_SAVE_ALL", "maybe")
    with pytest.raises(layerscope.LayerscopeError, match="DBG_SAVE_ALL"):
        mlp().apply(register_hook)
