"""The device path on real CUDA devices. These skip where there is none."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import layerscope
from layerscope._frameworks.torch.device_streams import DeviceStream
from layerscope._frameworks.torch.rng_autocast import RandomState
from layerscope._record.torch.device.kernel import choice
from tests.record import jobs
from tests.record.oracle import assert_row, only_row, record, whole_run
from tests.record.torch.device import devices
from tests.record.torch.device.kernel import graphs, kernel_rows
from tests.stats import test_figures as properties

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(autouse=True, params=["kernel", "operations"])
def has_kernel(request, monkeypatch):
    if request.param == "kernel":
        pytest.importorskip("triton")
        stream = DeviceStream.of(torch.device("cuda", torch.cuda.current_device()))
        assert choice.launcher_for(stream), choice.failure_on(stream.device)
    else:
        monkeypatch.setenv("LAYERSCOPE_TRITON", "0")
        monkeypatch.setattr(choice, "_verdicts", {})
        monkeypatch.setattr(choice, "_launchers", {})
    return request.param == "kernel"


only_the_kernel = pytest.mark.parametrize("has_kernel", ["kernel"], indirect=True)


@only_the_kernel
def test_the_cpu_kernels_properties(monkeypatch):
    monkeypatch.setattr(properties, "row_of", partial(kernel_rows.row_of, device="cuda"))
    for name in (name for name in properties.NAMES if hasattr(torch, name)):
        properties.test_any_bits_at_every_boundary(name)
        properties.test_ordinary_values_at_every_boundary(name)
        properties.test_constants_have_no_spread(name)
    for case in properties.test_hard_scales.pytestmark[0].args[1]:
        properties.test_hard_scales(*case)
    properties.test_parts_grow_once_there_are_too_many(2**24 + 1)
    properties.test_special_values_mixed_in()
    properties.test_nearly_constant_arrays_with_awkward_values()
    properties.test_blocks_of_unlike_scale()
    properties.test_implied_zeros()
    properties.test_scale()


def test_the_same_tensor_has_the_same_row_every_time(tmp_path):
    values = torch.randn(3001, 4099, device="cuda")
    rows = devices.rows_for([values.detach() for _ in range(200)], tmp_path / "run")
    assert len(rows[[*devices.ROUNDED, "min", "max", "zeros"]].drop_duplicates()) == 1


@only_the_kernel
@pytest.mark.parametrize("form", ["step", "passes", "callables"])
@pytest.mark.parametrize("every", [1, 2])
def test_replays_of_a_graph_give_the_eager_run(tmp_path, form, every):
    graphs.assert_graph_gives_the_eager_run(tmp_path, "cuda", form, every=every)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model_has_its_rows(tmp_path, mode):
    job, x = jobs.plain(), torch.randn(5, 4, device="cuda")
    compiled = torch.compile(job.model.cuda(), mode=mode)
    with layerscope.watch(job.model, job.optimizer, path=tmp_path / "run", budget=None):
        for _ in range(4):
            job.optimizer.zero_grad()
            (output := compiled(x)).sum().backward()
            job.optimizer.step()
        assert output.is_cuda
    assert_row(only_row(whole_run(tmp_path / "run"), "activation", "", 3), output.cpu())


def test_hard_numbers_have_numpys_figures(tmp_path):
    tensors = [tensor.cuda() for tensor in devices.hard_numbers()]
    tensors += devices.sparse_tensors("cuda")
    devices.assert_true_rows(devices.rows_for(tensors, tmp_path / "run"), tensors)


def test_every_dtype_and_layout_has_the_kernels_row(tmp_path):
    rows = [devices.rows_for(list(devices.layouts(d)), tmp_path / d) for d in ("cuda", "cpu")]
    # The devices may round a complex number's magnitude differently.
    devices.assert_same_rows(*rows, [c for c in devices.EXACT if c not in ("min", "max")])


def test_training_is_unchanged_and_never_waits(tmp_path):
    bare = devices.busy_job("cuda")
    for _ in range(6):
        bare.step()
    job = devices.busy_job("cuda")
    options = {"path": tmp_path / "run", "budget": None, "snapshot_every": 6}
    with layerscope.watch(job.model, job.optimizer, **options) as recorder:
        recorder.metric("grad")(torch.sum)
        recorder.log(loss=job.step())
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(5):
                recorder.log(loss=job.step())
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(job.model.state_dict(), bare.model.state_dict(), rtol=0, atol=0)
    run = whole_run(tmp_path / "run")
    assert_row(only_row(run, "grad", "fc.weight", 5), job.model.fc.weight.grad.cpu())
    final = job.model.head.weight.detach().cpu().numpy()
    np.testing.assert_array_equal(run.tensor("head.weight", step=6), final)


def test_a_huge_tensor_takes_little_scratch(tmp_path):
    if torch.cuda.mem_get_info()[0] < 6 << 30:
        pytest.skip("needs 6 GB of device memory")
    huge = torch.ones(2**31 + 5, dtype=torch.bfloat16, device="cuda")
    huge[-1], huge[-2] = 3, torch.nan
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    [row] = devices.rows_for([huge], tmp_path / "run").to_dict("records")
    assert torch.cuda.max_memory_allocated() - before < 256 << 20
    assert (row["count"], row["nans"], row["max"]) == (2**31 + 5, 1, 3)


def test_a_slow_side_stream_is_followed(tmp_path):
    layer, side = nn.Identity(), torch.cuda.Stream()
    with layerscope.watch(layer, path=tmp_path / "run"), torch.cuda.stream(side):
        ones = torch.zeros(5000, device="cuda")
        torch.cuda._sleep(10**9)
        layer(ones.add_(1))
    assert only_row(whole_run(tmp_path / "run"), "activation", "")["mean"] == 1


def test_a_model_spread_over_the_host_and_the_devices(tmp_path):
    def build(places):
        torch.manual_seed(0)
        layers = nn.ModuleList(nn.Linear(4, 4).to(place) for place in places)

        def forward(self, x):
            for layer in self.layers:
                x = layer(x.to(layer.weight.device))
            return x

        return jobs.job_for(jobs.Custom(forward, layers=layers))

    spread = ["cuda:0", "cpu", f"cuda:{torch.cuda.device_count() - 1}"]
    tables = []
    for name, places in (("spread", spread), ("host", ["cpu"] * 3)):
        record(build(places), tmp_path / name, kinds=["activation", "activation_grad"], budget=None)
        tables.append(devices.table(tmp_path / name))
    devices.assert_same_rows(*tables, ["step", "kind", "name", "order", "count"])


two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")


@two_gpus
def test_a_job_on_the_second_gpu_leaves_the_first_alone(tmp_path):
    script = f"""
import torch, layerscope
model = torch.nn.Linear(4, 4).to("cuda:1")
with layerscope.watch(model, path={str(tmp_path / "run")!r}, snapshot_every=1):
    model(torch.ones(2, 4, device="cuda:1"))
assert not torch._C._cuda_hasPrimaryContext(0)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@two_gpus
def test_a_models_dropout_is_repeated_on_another_gpu():
    first, second = torch.device("cuda:0"), torch.device("cuda:1")
    torch.rand(9, device=second)
    stored = RandomState.now().arrays([second])
    mask = nn.functional.dropout(torch.ones(999, device=second))
    RandomState.from_arrays(stored, [first]).restore()
    assert nn.functional.dropout(torch.ones(999, device=first)).tolist() == mask.tolist()


def test_a_snapshot_has_the_values_from_before_a_later_write(tmp_path):
    layer = nn.Linear(4096, 4096, device="cuda")
    before = layer.weight.detach().cpu().numpy()
    with layerscope.watch(layer, path=tmp_path / "run") as recorder:
        step = recorder.snapshot()
        layer.weight.detach().zero_()
        torch.ones_like(layer.weight)  # It would get the clone's memory, if that were free.
    stored = layerscope.open_run(tmp_path / "run").tensor("weight", step=step)
    np.testing.assert_array_equal(stored, before)


def test_the_rate_search_survives_a_loss_that_asserts():
    def loss_fn(output, target):
        return nn.functional.binary_cross_entropy(output / 4 + 0.5, target)

    model = nn.Linear(4, 1, device="cuda")
    before = model.weight.tolist()
    batches = [(torch.randn(8, 4) / 100, torch.ones(8, 1))]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    layerscope.find_learning_rate(model, batches, loss_fn=loss_fn, optimizer=optimizer)
    assert model.weight.tolist() == before
