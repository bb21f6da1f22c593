"""The device path, run on the CPU, must give NumPy's figures and the kernel's rows."""

import re
import sys
import weakref
from contextlib import nullcontext
from pathlib import Path
from traceback import walk_stack

import numpy as np
import pytest
import torch
import torchgen
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import layerscope
from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.device_streams import DeviceStream
from layerscope._record.boundary import GUARDED_CODE
from layerscope._record.torch.device import reductions
from layerscope._record.torch.device.elements import UnitLayout
from layerscope._stats.packing import Packed
from layerscope._stats.row_buffer import RowBuffer, UnitHistory
from tests.record import jobs
from tests.record.oracle import assert_run, expected_rows, record
from tests.record.torch.device import devices
from tests.stats.oracle import ACTIVATION, rows_of

pytestmark = pytest.mark.slow

SWITCH = "LAYERSCOPE_DEVICE_PATH"


@pytest.fixture(autouse=True)
def _on_the_device_path(monkeypatch):
    monkeypatch.setenv(SWITCH, "1")


@pytest.fixture(params=["whole", "in chunks"])
def _chunks(request, monkeypatch):
    if request.param == "in chunks":
        monkeypatch.setattr(reductions, "CHUNK_BYTES", 1 << 14)


@pytest.mark.usefixtures("_chunks")
def test_hard_numbers_have_numpys_figures(path):
    tensors = list(devices.hard_numbers())
    devices.assert_true_rows(devices.rows_for(tensors, path), tensors)


@pytest.mark.usefixtures("_chunks")
def test_every_dtype_and_layout_has_the_kernels_row(tmp_path, monkeypatch):
    tensors = list(devices.layouts("cpu"))
    found = devices.rows_for(tensors, tmp_path / "device")
    monkeypatch.delenv(SWITCH)
    devices.assert_same_rows(found, devices.rows_for(tensors, tmp_path / "kernel"))
    assert found["idle_units"].max() > 0


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_tensors_count_their_zeros_and_add_their_repeats(path):
    tensors = list(devices.sparse_tensors("cpu"))
    devices.assert_true_rows(devices.rows_for(tensors, path), tensors)


@pytest.mark.parametrize(
    "name", ["in-place on a view", "channels-last", "bfloat16", "scaler, fused", "sparse"]
)
def test_training_has_numpys_figures(name, path):
    assert_run(record(jobs.JOBS[name](), path, quiet=True), expected_rows(jobs.JOBS[name]()))


def test_training_is_unchanged_and_has_the_kernels_run(tmp_path, monkeypatch):
    def train(name):
        job = devices.busy_job("cpu")
        run = record(job, tmp_path / name, 18, snapshot_every=9, quiet=True)
        scalars = run.scalars().query("name != 'time'").sort_values(["step", "name"])
        return job, run, scalars.to_numpy().tolist(), torch.get_rng_state()

    job, run, scalars, state = train("device")
    monkeypatch.delenv(SWITCH)
    _, kernel_run, kernel_scalars, _ = train("kernel")
    found = devices.table(tmp_path / "device")
    devices.assert_same_rows(found, devices.table(tmp_path / "kernel"))
    assert found["estimated"].any()
    assert scalars == kernel_scalars
    assert run.sql("SELECT step FROM scalars WHERE name = 'skipped' AND value = 1").step[0] == 2
    for kind in ("weight", "grad"):
        ours, theirs = (r.tensor("head.weight", step=9, kind=kind) for r in (run, kernel_run))
        np.testing.assert_array_equal(ours, theirs)

    bare = devices.busy_job("cpu")
    for _ in range(18):
        bare.step()
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(job.model.state_dict(), bare.model.state_dict(), rtol=0, atol=0)


class Meter(TorchDispatchMode):
    """Counts operations, and the most memory that their results have taken at one time."""

    def __init__(self, monkeypatch):
        super().__init__()
        monkeypatch.setattr(internals, "unseen_by_modes", nullcontext)
        self.launches = self.peak = 0
        self._live = weakref.WeakSet()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.launches += 1
            made = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
            self._live.update(tensor.untyped_storage() for tensor in made)
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self._live))
        return result


def test_scratch_is_eight_chunks_at_most(path, monkeypatch):
    """Sizes are a thirty-second of the real ones, where eight chunks are 256 MB."""
    assert 8 * reductions.CHUNK_BYTES == 256 << 20
    monkeypatch.setattr(reductions, "CHUNK_BYTES", 1 << 20)
    monkeypatch.setattr("layerscope._record.torch.device.groups._MOST_HELD_BYTES", 1 << 20)
    large = torch.ones(1 << 22)
    tensors = [large, large.half()[::2], torch.ones(1 << 20, dtype=torch.complex64)]
    tensors += [large[: 100_000 + size] for size in range(30)] + [large[:50_000]] * 30
    meter = Meter(monkeypatch)
    with meter:
        devices.rows_for(tensors, path)
    assert 1 << 20 < meter.peak < 8 << 20


def test_a_tensor_of_more_than_two_billion_elements(monkeypatch):
    """Its chunks are cut on the meta device, and given the figures of one real chunk."""
    count, size = 3 * 2**31, reductions.CHUNK_BYTES // 4
    figures = reductions._figures(torch.tensor([[0.0, 2.0]]))
    figures[:, 4:] *= size // 2
    monkeypatch.setattr(reductions, "_figures", lambda rows: figures)
    huge = torch.empty(3, 2**31, dtype=torch.bfloat16, device="meta")
    reduced = reductions.reduce_in_chunks(DeviceStream.of(huge.device), huge, UnitLayout())
    assert reduced.sizes == [size] * (count // size)

    [vector] = reductions.packed_vectors(reduced, [reduced.parts[0].numpy(), np.ones((1, 1024))])
    sheet = RowBuffer()
    sheet.add_packed(0, ACTIVATION, 0, Packed(vector, "bfloat16", ()), 1.0, UnitHistory())
    [row] = rows_of(sheet)
    assert (row["count"], row["zeros"], row["mean"], row["std"]) == (count, count // 2, 1, 1)


def test_a_further_layer_takes_few_further_operations(tmp_path, monkeypatch):
    def launches(depth, watched):
        job = jobs.job_for(nn.Sequential(*[nn.Linear(4, 4) for _ in range(depth)]))
        watch = layerscope.watch(job.model, job.optimizer, path=tmp_path / f"{depth}{watched}")
        with watch as recorder, Meter(monkeypatch) as meter:
            if not watched:
                recorder.pause()
            job.step()
            recorder.flush()
        return meter.launches

    deep, shallow = (launches(depth, True) - launches(depth, False) for depth in (12, 2))
    # A copy of the output and of its gradient, and two samples of the weight and of the bias.
    assert (deep - shallow) / 10 == 6


def operations_on_mps():
    """Return the operations that PyTorch's own table gives a kernel for MPS, or for any device."""
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = {e.partition("(")[0]: e for e in table.read_text().split("\n- func: ")[1:]}

    def is_there(entry):
        if re.search(r"^    [\w, ]*(MPS|Composite)", entry, re.M):
            return True
        if delegate := re.search(r"structured_delegate: (\S+)", entry):
            return is_there(entries[delegate[1]])
        return "  dispatch:" not in entry

    return {name for name, entry in entries.items() if is_there(entry)}


@pytest.mark.filterwarnings("ignore:Sparse")
def test_only_operations_that_mps_has_are_used(tmp_path, monkeypatch):
    used = set()

    class Lister(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if any(frame.f_code is GUARDED_CODE for frame, _ in walk_stack(sys._getframe())):
                used.add(function.name().removeprefix("aten::"))
            return function(*args, **(kwargs or {}))

    monkeypatch.setattr(internals, "unseen_by_modes", nullcontext)
    monkeypatch.setattr(reductions, "CHUNK_BYTES", 1 << 14)
    table = jobs.job_for(nn.Embedding(600, 32), lambda model: model(torch.tensor([7])).sum())
    with Lister():
        record(devices.busy_job("cpu"), tmp_path / "busy", quiet=True)
        record(table, tmp_path / "table", quiet=True)
        devices.rows_for([torch.ones(300, 300).half()[::2, ::2]], tmp_path / "strided")
    assert "topk" in used and "take" not in operations_on_mps()
    assert used - operations_on_mps() == set()
