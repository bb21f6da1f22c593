"""Trainings that are recorded through the Triton kernel. See test_kernel.py."""

import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import layerscope
from layerscope._record.torch.device.kernel import choice, launcher, self_check
from tests.record import jobs
from tests.record.oracle import assert_row, only_row, record, unobserved, whole_run
from tests.record.torch.device import devices
from tests.record.torch.device.kernel import graphs
from tests.record.torch.device.kernel.interpreter import launches, quick_interpreter  # noqa: F401

CPU = torch.device("cpu")


def test_a_training_is_unchanged_and_has_the_cpu_kernels_run(tmp_path, monkeypatch, launches):  # noqa: F811
    record(job := devices.busy_job("cpu"), tmp_path / "device", 3, quiet=True)
    assert launches
    monkeypatch.delenv("LAYERSCOPE_DEVICE_PATH")
    record(other := devices.busy_job("cpu"), tmp_path / "kernel", 3, quiet=True)
    found = devices.table(tmp_path / "device")
    devices.assert_same_rows(found, devices.table(tmp_path / "kernel"))
    assert found["estimated"].any()
    torch.testing.assert_close(job.model.state_dict(), other.model.state_dict(), rtol=0, atol=0)


def test_each_distinct_tensor_is_one_launch_and_each_list_one(path, launches):  # noqa: F811
    inner = nn.Sequential(nn.Linear(4, 6), nn.ReLU(inplace=True), nn.Identity())
    job = jobs.job_for(nn.Sequential(nn.Sequential(inner), nn.Linear(6, 2)))
    run = record(job, path, 1, quiet=True)
    assert len(run.stats("activation")) == len(run.stats("activation_grad")) == 7
    # The input, three outputs and their gradients, and the weights, gradients and updates.
    assert len(launches) == 1 + 3 + 3 + 3
    before, after, outer = (only_row(run, "activation", n) for n in ("0.0.0", "0.0.1", "0"))
    assert before["min"] < 0 == after["min"] == outer["min"]


@pytest.mark.parametrize("is_sparse", [False, True])
def test_an_update_in_few_rows_is_measured(path, is_sparse):
    torch.manual_seed(0)
    table = nn.Embedding(600, 32, sparse=is_sparse)
    job = jobs.job_for(table, lambda model: model(torch.tensor([7, 411])).square().sum())
    with layerscope.watch(table, job.optimizer, path=path, kinds=["weight", "grad", "update"]):
        before = table.weight.detach().clone()
        job.step()
    norm = (table.weight.detach() - before).norm().item()
    assert only_row(whole_run(path), "update", "weight")["norm"] == pytest.approx(norm, rel=1e-4)


def test_an_update_that_the_sample_misses_is_left_out(path):
    layer = nn.Linear(256, 256, bias=False)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1e-6)
    with layerscope.watch(layer, optimizer, path=path, kinds=["update"]):
        layer(torch.randn(4, 256)).sum().backward()
        places = set(self_check.update_positions(256 * 256))
        layer.weight.data.view(-1)[next(i for i in range(999) if i not in places)] += 100
        optimizer.step()
    assert whole_run(path).stats("update").empty
    assert "too few elements" in unobserved(whole_run(path))


def test_a_compiled_model_has_its_rows(path, launches):  # noqa: F811
    job, x = jobs.plain(), torch.randn(5, 4)
    with layerscope.watch(job.model, job.optimizer, path=path, kinds=["activation"]):
        output = torch.compile(job.model, backend="aot_eager", fullgraph=True)(x)
        output.sum().backward()
        job.optimizer.step()
    assert_row(only_row(whole_run(path), "activation", ""), output)
    assert launches


@pytest.mark.parametrize(
    ("form", "every"), [("step", 1), ("step", 2), ("passes", 1), ("callables", 1)]
)
def test_replays_of_a_graph_give_the_eager_run(tmp_path, monkeypatch, form, every):
    graphs.simulate(monkeypatch)
    graphs.assert_graph_gives_the_eager_run(tmp_path, "cpu", form, every=every)


def test_a_graph_that_outlives_its_recorder_reads_nothing(path, monkeypatch):
    from layerscope._record.torch.cuda_graphs import _memory

    graphs.simulate(monkeypatch)
    graph = graphs.train(path, "cpu", "step", steps=1)[1]
    [block] = _memory[graph][0].jobs.blocks
    block.memory.fill_(7)
    graph.replay()
    assert (block.memory == 7).all()


def test_a_capture_reads_with_the_kernels_that_are_loaded(path, monkeypatch):
    graphs.simulate(monkeypatch)
    base = torch.randn(6, 32)
    tensors = [base[:, :16], base[::2, ::3], base[1, 1], base.double(), base.to(torch.int8)]
    layers = nn.ModuleList(devices.Show() for _ in tensors)
    with layerscope.watch(layers, path=path, kinds=["activation"], budget=None, quiet=True):
        layers[3](tensors[3])
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for layer, tensor in zip(layers, tensors, strict=True):
                layer(tensor)
        graph.replay()
    rows = devices.table(path).query("kind == 'activation' and step == 1")
    devices.assert_true_rows(rows, tensors[:4])
    assert "no step before the capture" in unobserved(whole_run(path))


def test_a_graph_keeps_an_input_that_only_the_recorder_reads(path, monkeypatch):
    class Ignores(nn.Linear):
        def forward(self, x, mask):
            return super().forward(x)

    graphs.simulate(monkeypatch)
    model, x, mask = Ignores(4, 2), torch.ones(3, 4), torch.ones(3)
    memory = weakref.ref(mask.untyped_storage())
    with layerscope.watch(model, path=path, quiet=True):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            model(x, mask)
        del mask
        assert memory() is not None
        graph.replay()


def test_a_capture_inherits_no_node_from_a_warm_up(path, monkeypatch):
    def accumulator():
        return job.model.fc.weight.view(-1).grad_fn.next_functions[0][0]

    graphs.simulate(monkeypatch)
    job = jobs.plain()
    with layerscope.watch(job.model, job.optimizer, path=path, kinds=["activation"], quiet=True):
        output = job.model(torch.ones(5, 4))
        accumulator().metadata["stream"] = "the warm-up's"
        del output
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            assert not accumulator().metadata


def test_ranks_share_one_self_check(tmp_path, monkeypatch):
    code = f"import time; open({str(tmp_path / 'runs')!r}, 'a').write('x'); time.sleep(0.5)"
    (tmp_path / "slow_check.py").write_text(f"{code}; print('passed')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("LAYERSCOPE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(choice, "_CHECK", "slow_check")
    with ThreadPoolExecutor(8) as ranks:
        assert list(ranks.map(choice._verdict, [CPU] * 8)) == [choice.PASSED] * 8
    assert (tmp_path / "runs").read_text() == "x"


def test_a_frozen_program_is_not_started_again(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERSCOPE_HOME", str(tmp_path))
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    monkeypatch.setattr(subprocess, "run", None)
    assert "no Python" in choice._verdict(CPU)


def test_the_self_check_passes_once_in_a_process_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERSCOPE_HOME", str(tmp_path))
    (tmp_path / "random.py").write_text("raise SystemExit('a file of the user')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(filter(None, sys.path)))
    assert choice._verdict(CPU) == choice.PASSED
    monkeypatch.setattr(subprocess, "run", None)
    assert choice._verdict(CPU) == choice.PASSED


def test_the_self_check_notices_a_wrong_result(monkeypatch):
    start = launcher.start_kernel

    def one_short(programs, arguments, options):
        start(programs, (*arguments[:6], arguments[6] - 1, *arguments[7:]), options)

    monkeypatch.setattr(launcher, "start_kernel", one_short)
    with pytest.raises(SystemExit, match="differs from PyTorch"):
        self_check.check(CPU)


@pytest.mark.parametrize(
    ("code", "words", "is_kept"),
    [
        ("raise SystemExit('it differs')", "it differs", True),
        ("import os; os._exit(139)", "exit status 139", True),
        (f"raise SystemExit({choice.NO_ROOM})", "exit status", False),
        ("raise RuntimeError('Triton Error [CUDA]: out of memory')", "out of memory", False),
    ],
)
def test_a_failed_check_falls_back_with_a_warning(tmp_path, monkeypatch, code, words, is_kept):
    (tmp_path / "broken_check.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("LAYERSCOPE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(choice, "_CHECK", "broken_check")
    monkeypatch.setattr(launcher, "start_kernel", None)
    choice._verdicts.clear()
    tensors = [torch.randn(30)]
    with pytest.warns(layerscope.LayerscopeWarning, match=f"without its Triton kernel.*{words}"):
        devices.assert_true_rows(devices.rows_for(tensors, tmp_path / "run"), tensors)
    assert any((tmp_path / "home").glob("kernel-checks/*")) == is_kept


def test_after_a_failed_launch_the_operations_take_over(path, monkeypatch):
    monkeypatch.setattr(launcher, "start_kernel", None)
    job = jobs.plain()
    with (
        pytest.warns(layerscope.LayerscopeWarning) as warned,
        layerscope.watch(job.model, job.optimizer, path=path),
    ):
        job.step(), job.step()
    assert any("a launch failed" in str(warning.message) for warning in warned)
    run = layerscope.open_run(path)
    assert [gap["first_step"] for gap in run.meta["gaps"]] == [0]
    assert run.stats("update", "fc.bias")["step"].tolist() == [1]
