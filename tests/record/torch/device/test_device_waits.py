"""The training thread must never wait for a device, and what arrives late must still be right."""

import threading
import time
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import layerscope
from layerscope._frameworks.torch import device_streams, internals
from layerscope._record.torch.device import summariser as device
from tests.record import jobs
from tests.record.oracle import unobserved, whole_run
from tests.record.torch.device import devices
from tests.record.torch.device.kernel import graphs

aten = torch.ops.aten
# These return a number, or a tensor whose size depends on values.
READS = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten._coalesce}


@pytest.fixture(autouse=True)
def streams(monkeypatch):
    monkeypatch.setenv("LAYERSCOPE_DEVICE_PATH", "1")
    streams = devices.Streams()
    monkeypatch.setattr(device_streams, "streams_of", lambda device: streams)
    yield streams
    streams.running.set()


@contextmanager
def reads():
    """Collect the ways in which this thread brings values to the host."""
    found, thread = [], threading.current_thread()

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.overloadpacket in READS:
                found.append(function)
            return function(*args, **(kwargs or {}))

    def spy(name, original):
        def method(tensor, *args, **kwargs):
            # Bytes are a random generator's state, which is on the host for every device.
            if threading.current_thread() is thread and tensor.dtype is not torch.uint8:
                found.append(name)
            return original(tensor, *args, **kwargs)

        return method

    with pytest.MonkeyPatch.context() as patch, Mode():
        patch.setattr(internals, "unseen_by_modes", nullcontext)
        for name in ("tolist", "numpy", "cpu"):
            patch.setattr(torch.Tensor, name, spy(name, getattr(torch.Tensor, name)))
        yield found


def added_reads(path, build, **options):
    """Return how many more reads four steps make with a recorder than without."""
    bare = build()
    with reads() as without:
        for _ in range(4):
            bare.step()
    job = build()
    with layerscope.watch(job.model, job.optimizer, path=path, quiet=True, **options) as recorder:
        if "kinds" not in options:
            recorder.metric("grad")(lambda grad: {"dimensions": grad.ndim})
            recorder.metric("activation_grad")(torch.sum)
        with reads() as found:
            for _ in range(4):
                recorder.log(loss=job.step())
    assert len(whole_run(path).scalars().query("name == 'loss'")) == 4
    return len(found) - len(without)


def busy():
    return devices.busy_job("cpu")


@pytest.mark.parametrize(
    ("build", "options"),
    [(busy, {}), (busy, {"every": 2, "snapshot_every": 3}), (jobs.sparse, {"kinds": ["grad"]})],
)
def test_no_value_is_read_in_a_step(path, streams, build, options):
    assert added_reads(path, build, **options) == 0
    assert streams.waiters
    assert threading.current_thread() not in streams.waiters


def test_that_check_sees_the_reads_of_the_cpu_path(path, monkeypatch):
    monkeypatch.delenv("LAYERSCOPE_DEVICE_PATH")
    assert added_reads(path, busy) >= 4 * 5


@pytest.mark.parametrize("build", [jobs.plain, lambda: jobs.scaled(fused=True)])
def test_raising_costs_one_read_a_step(path, build):
    assert added_reads(path, build, on_non_finite="raise") == 4


def test_a_tracked_function_reads_no_loss(path):
    def train(job):
        with reads() as found:
            return [job.step() for _ in range(3)], len(found)

    losses, count = layerscope.track(path=path, quiet=True)(train)(busy())
    assert count == train(busy())[1]
    logged = whole_run(path).scalars().query("name == 'loss'")["value"].tolist()
    assert logged[:2] == [loss.item() for loss in losses[:2]]


def test_a_metric_may_return_a_tensor_but_only_of_one_number(path):
    job = jobs.plain()
    with layerscope.watch(job.model, job.optimizer, path=path) as recorder:
        recorder.metric("grad")(torch.sum)
        recorder.metric("weight")(torch.abs)
        with pytest.warns(layerscope.LayerscopeWarning, match="elements is not a number"):
            job.step()
    rows = layerscope.open_run(path).stats("custom", "sum/grad/fc.bias")
    assert rows["mean"].tolist() == [job.model.fc.bias.grad.sum().item()]


def test_a_step_is_one_copy_and_is_listed_only_with_its_rows(path, streams):
    job = jobs.plain()
    with layerscope.watch(job.model, job.optimizer, path=path, flush_seconds=0.02) as recorder:
        job.step()
        recorder.flush()
        streams.running.clear()
        before = streams.copies
        for _ in range(4):
            recorder.log(loss=job.step())
        # The flush had left nothing of the first step on the device, and the last has not ended.
        assert streams.copies - before == 3
        recorder.log(on_host=1.0)
        while "on_host" not in set(layerscope.open_run(path).scalars()["name"]):
            time.sleep(0.01)
        run = layerscope.open_run(path)
        assert set(run.stats()["step"]) == {0}
        assert run.steps().dropna(subset="time")["step"].tolist() == [0]
        streams.running.set()
    assert whole_run(path).stats("update", "fc.bias")["step"].tolist() == [0, 1, 2, 3, 4]


def test_the_copy_follows_each_stream_that_was_used(path, streams):
    side = streams.Stream()

    def forward(self, x):
        with streams.stream(side):
            hidden = self.fc(x)
        return self.head(hidden)

    job = jobs.job_for(jobs.Custom(forward, fc=nn.Linear(4, 4), head=nn.Linear(4, 4)))
    with layerscope.watch(job.model, job.optimizer, path=path):
        job.step()
    assert streams.followed == {side, streams.current}
    assert len(whole_run(path).stats("activation")) == 3


def test_nothing_is_queued_into_a_cuda_graph(path, streams):
    job = jobs.plain()
    with layerscope.watch(job.model, job.optimizer, path=path):
        job.step()
        streams.capturing = True
        job.step()
        assert streams.copies == 0
        streams.capturing = False
        job.step()
    run = whole_run(path)
    assert set(run.stats()["step"]) == {0, 2}
    assert "CUDA graph" in unobserved(run)


def test_no_thread_waits_for_the_device_once_a_capture_has_begun(path, streams, monkeypatch):
    def begin(graph):
        streams.capturing = True

    def synchronize(event):
        time.sleep(0.05)
        waits.append(streams.capturing)

    waits, job = [], jobs.plain()
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", begin)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_end", lambda graph: None)
    monkeypatch.setattr(streams.Event, "synchronize", synchronize)
    with layerscope.watch(job.model, job.optimizer, path=path, snapshot_every=1):
        for _ in range(3):
            job.step()
        torch.cuda.CUDAGraph.capture_begin(graph := nn.Identity())
        time.sleep(0.5)
        streams.capturing = False
        torch.cuda.CUDAGraph.capture_end(graph)
    assert waits and not any(waits)
    assert set(whole_run(path).stats()["step"]) == {0, 1, 2}
    assert torch.cuda.CUDAGraph.capture_begin is begin


def test_without_the_kernel_a_replay_is_still_a_step(path, monkeypatch):
    graphs.simulate(monkeypatch)
    graphs.train(path, "cpu", "step")
    run = whole_run(path)
    assert set(run.stats()["kind"]) == {"weight", "update"}
    assert run.stats("update", "fc.bias")["step"].tolist() == [0, 1, 2]
    assert "CUDA graph" in unobserved(run)


def test_numbers_do_not_pile_up_under_a_graph_that_came_first(path, monkeypatch):
    streams, job = graphs.simulate(monkeypatch), jobs.plain()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = job.step()
    with layerscope.watch(job.model, job.optimizer, path=path) as recorder:
        for _ in range(3):
            graph.replay()
            recorder.log(loss=loss)
        assert streams.copies == 2
        for _ in range(device._MOST_ACTIONS):
            recorder.log(loss=loss)
        assert streams.copies == 3


def test_a_device_without_float64_logs_a_count_exactly(path, monkeypatch):
    monkeypatch.setattr(device, "widest_real", lambda device: torch.float32)
    job, tokens = jobs.plain(), 2**40 + 1
    with layerscope.watch(job.model, job.optimizer, path=path) as rec:
        job.step()
        rec.log(tokens=torch.tensor(tokens))
    assert whole_run(path).scalars()["value"].tolist() == [tokens]


def test_host_and_device_rows_keep_their_order(tmp_path, monkeypatch):
    def train(name):
        job = jobs.plain()
        with layerscope.watch(job.model, job.optimizer, path=tmp_path / name, kinds=kinds):
            for _ in range(3):
                job.step()
        return devices.table(tmp_path / name)

    def is_on_device(_, value):
        return isinstance(value, torch.Tensor) and value.shape == (5, 6)

    kinds = ["weight", "activation", "activation_grad"]
    with monkeypatch.context() as patch:
        patch.setattr(device.DeviceSummariser, "holds", is_on_device)
        mixed = train("mixed")
    monkeypatch.delenv("LAYERSCOPE_DEVICE_PATH")
    devices.assert_same_rows(mixed, train("kernel"), [*devices.EXACT, "order"])


def test_the_budget_counts_the_devices_time(path, monkeypatch):
    slow = devices.Streams(milliseconds=1e6)
    monkeypatch.setattr(device_streams, "streams_of", lambda device: slow)
    job = jobs.plain()
    with layerscope.watch(job.model, job.optimizer, path=path, budget=0.9) as recorder:
        for _ in range(5):
            job.step()
            recorder.flush()
        assert recorder._session.stride > 8


@pytest.mark.parametrize(("options", "limited"), [({}, True), ({"budget": None}, False)])
def test_an_accelerator_gets_a_budget_unless_one_is_given(path, options, limited):
    job = jobs.plain()
    with layerscope.watch(job.model, job.optimizer, path=path, **options) as recorder:
        recorder._session.notice_accelerator()
        for _ in range(40):
            job.step()
    assert (len(whole_run(path).stats("grad", "fc.bias")) < 40) == limited


class Root(nn.Module):
    def forward(self, x):
        return (x + self.shift).sqrt()


def spoil_step_two(path, streams, steps=5, **options):
    model = jobs.chain(fc=nn.Linear(4, 6), root=Root(), head=nn.Linear(6, 2))
    job = jobs.job_for(model)
    with layerscope.watch(model, job.optimizer, path=path, quiet=True, **options):
        streams.running.clear()
        for step in range(steps):
            if step == 2:
                state = {name: value.clone() for name, value in model.state_dict().items()}
            model.root.shift = -100 if step == 2 else 100
            job.step()
        streams.running.set()
    model.load_state_dict(state)
    model.root.shift = -100
    return model, whole_run(path)


def test_a_nan_that_is_known_late_is_still_traced_to_its_layer(path, streams):
    model, run = spoil_step_two(path, streams)
    finding = layerscope.diagnose(run)[0]
    assert (finding.kind, finding.layer, finding.step) == ("non_finite", "root", 2)
    assert (run.incident.step, run.incident.has_weights) == (2, False)
    replay = run.incident.replay(model)
    assert (replay.phase, replay.layer) == ("forward", "root")


def test_a_step_without_statistics_is_checked_too(path, streams):
    assert spoil_step_two(path, streams, every=4)[1].incident.step == 2


def test_the_inputs_are_kept_however_far_behind_the_device_is(path, streams):
    model, run = spoil_step_two(path, streams, steps=12)
    assert (run.incident.step, run.incident.replay(model).layer) == (2, "root")


def test_a_step_that_a_scaler_skips_is_no_incident(path):
    job = busy()
    with layerscope.watch(job.model, job.optimizer, path=path, quiet=True):
        for _ in range(4):
            job.step()
    assert whole_run(path).incident is None


def test_a_spoilt_update_raises_before_the_next_one(path):
    job = jobs.plain()
    job.optimizer.param_groups[0]["lr"] = float("inf")
    options = {"on_non_finite": "raise", "quiet": True}
    with layerscope.watch(job.model, job.optimizer, path=path, **options):
        job.step()
        with pytest.raises(layerscope.NonFiniteError, match="the update of"):
            job.step()
    assert whole_run(path).incident.step == 0


def test_a_scaler_still_keeps_its_scale_in_a_tensor():
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    scaler.scale(torch.ones(()))
    assert torch.equal(internals.loss_scale(scaler), torch.tensor(8.0))
