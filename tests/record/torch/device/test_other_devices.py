"""A job need not be on the current GPU, and must keep its device and its stream to itself."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import layerscope
from layerscope._frameworks.torch import device_streams
from layerscope._frameworks.torch.rng_autocast import RandomState, random_state_kept
from layerscope._profile.torch import trial_trainer
from layerscope._profile.torch.device_asserts import CheckedArguments
from layerscope._record import budget
from tests.record import jobs
from tests.record.oracle import whole_run
from tests.record.torch.device import devices

GPUS = [torch.device("cuda", index) for index in range(4)]


@pytest.fixture
def streams(monkeypatch):
    monkeypatch.setenv("LAYERSCOPE_DEVICE_PATH", "1")
    streams = devices.Streams()
    monkeypatch.setattr(device_streams, "streams_of", lambda device: streams)
    return streams


@pytest.fixture
def generators(monkeypatch):
    """Four GPUs' generators, of which the first is the current one."""
    states = {gpu: torch.tensor([gpu.index], dtype=torch.uint8) for gpu in GPUS}
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(GPUS))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda gpu=GPUS[0]: states[gpu].clone())
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda new, gpu: states.update({gpu: new}))
    return states


def test_a_models_random_state_follows_it_to_other_gpus(generators):
    stored = RandomState.now().arrays([GPUS[3], GPUS[2]])
    RandomState.from_arrays(stored, GPUS[:2]).restore()
    assert [int(state) for state in generators.values()] == [3, 2, 2, 3]


def test_every_gpus_generator_is_put_back(generators):
    with random_state_kept():
        generators[GPUS[2]] += 7
    assert [int(state) for state in generators.values()] == [0, 1, 2, 3]


def test_no_context_is_made_elsewhere_and_no_copy_holds_up_the_job(path, streams):
    job, weights = devices.busy_job("cpu"), []
    options = {"snapshot_every": 1, "records": []}
    with layerscope.watch(job.model, job.optimizer, path=path, quiet=True, **options):
        for _ in range(2):
            weights.append(job.model.fc.weight.detach().clone())
            job.step()
    assert streams.contexts == {torch.device("cpu")}
    assert streams.copied_on
    assert streams.current not in streams.copied_on
    assert streams.current in streams.followed
    for step, weight in enumerate(weights):
        np.testing.assert_array_equal(whole_run(path).tensor("fc.weight", step=step), weight)


def test_a_light_steps_checks_on_a_side_stream_are_waited_for(path, streams, monkeypatch):
    class Aside(nn.Linear):
        def __call__(self, x):
            with streams.stream(side):
                return super().__call__(x)

    monkeypatch.setattr(budget, "FIRST_STEPS", 0)
    monkeypatch.setattr(budget.CostMeter, "add", lambda self, _: setattr(self, "stride", 64))
    side, job = streams.Stream(), jobs.job_for(nn.Sequential(Aside(4, 4), nn.Linear(4, 2)))
    with layerscope.watch(job.model, job.optimizer, path=path, budget=0.05, quiet=True) as recorder:
        for _ in range(4):
            streams.followed.clear()
            job.step()
            recorder.flush()
    assert not whole_run(path).steps()["recorded"].iloc[-1]
    assert side in streams.followed


def test_a_snapshot_needs_no_room_on_a_full_device(streams, monkeypatch):
    def clone(tensor):
        raise torch.cuda.OutOfMemoryError

    monkeypatch.setattr(torch.Tensor, "clone", clone)
    host, _ = device_streams.DeviceStream.of(torch.device("cpu")).download_aside(torch.ones(3))
    assert host.tolist() == [1, 1, 1]


@pytest.mark.parametrize("value", [0.0, 0.5, 1.0, 2.0, -1.0, torch.inf, torch.nan])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: functional.binary_cross_entropy(input=x, target=torch.ones(2)),
        lambda x: torch.multinomial(x, 1),
        lambda x: x.bernoulli(),
        lambda x: functional.embedding(x.long(), torch.ones(2, 2)),
        lambda x: torch.ones(2).gather(0, index=x.long()),
        lambda x: torch.index_select(torch.ones(2, 1), -1, x.long()),
    ],
)
def test_the_host_refuses_just_what_the_kernel_would(call, value):
    given = torch.full((2,), value)
    try:
        call(given)
    except (RuntimeError, IndexError):
        with CheckedArguments(), pytest.raises(ValueError, match="outside its range"):
            call(given)
    else:
        with CheckedArguments():
            call(given)


def search(loss_fn):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 1))
    batches = [(torch.randn(8, 4) / 100, torch.ones(8, 1))]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return layerscope.find_learning_rate(model, batches, loss_fn=loss_fn, optimizer=optimizer)


@pytest.mark.slow
def test_the_rate_search_launches_no_kernel_that_would_assert(monkeypatch):
    refused = []

    def kernel(given, *args, launch=torch._C._nn.binary_cross_entropy):
        refused.extend(given[~((given >= 0) & (given <= 1))].tolist())
        return launch(given, *args)

    def loss_fn(output, target):
        return functional.binary_cross_entropy(output / 4 + 0.5, target)

    monkeypatch.setattr(torch._C._nn, "binary_cross_entropy", kernel)
    on_the_cpu = str(search(loss_fn))
    assert refused
    refused.clear()
    monkeypatch.setenv("LAYERSCOPE_DEVICE_PATH", "1")
    assert str(search(loss_fn)) == on_the_cpu
    assert not refused


def test_a_failed_kernel_is_not_taken_for_a_blow_up(monkeypatch):
    def fail(_):
        raise RuntimeError("CUDA error: device-side assert triggered")

    def loss_fn(output, target):
        if output.abs().max() > 100:
            monkeypatch.setattr(trial_trainer, "synchronize", fail)
            fail(output)
        return (output - target).square().mean()

    with pytest.raises(layerscope.LayerscopeError, match="weights could not be put back"):
        search(loss_fn)
