"""The CPU kernel's property tests, on the Triton kernel. See test_kernel.py.

The interpreter is thousands of times slower than either kernel, so they get fewer sizes and
examples here. test_cuda.py runs them in full.
"""

import numpy as np
import pytest
import torch
from hypothesis import settings

from layerscope._record.torch.device.kernel import jobs
from layerscope._stats.dtypes import NAMES, numpy_dtype
from tests.record.torch.device import devices
from tests.record.torch.device.kernel import kernel_rows
from tests.record.torch.device.kernel.interpreter import launches, quick_interpreter  # noqa: F401
from tests.stats import test_figures as properties
from tests.stats.oracle import doubles
from tests.stats.test_figures import (  # noqa: F401
    test_any_bits_at_every_boundary,
    test_blocks_of_unlike_scale,
    test_extremes_of_the_format,
    test_hard_scales,
    test_implied_zeros,
    test_nearly_constant_arrays_with_awkward_values,
    test_ordinary_values_at_every_boundary,
    test_scale,
    test_special_values_mixed_in,
)

for found in list(globals().values()):
    if getattr(found, "is_hypothesis_test", False):
        found._hypothesis_internal_use_settings = settings(max_examples=12)
del found


@pytest.fixture(autouse=True)
def _on_the_kernel(monkeypatch):
    monkeypatch.setattr(properties, "row_of", kernel_rows.row_of)
    # The most that is binned whole, and a whole tile with a rest.
    monkeypatch.setattr(properties, "SIZES", [2048, 4097])


@pytest.mark.parametrize("name", ["bfloat16", "float32", "float64", "int8"])
def test_constants_have_no_spread(name):
    properties.test_constants_have_no_spread(name)


def test_more_implied_zeros_than_fit_in_32_bits():
    row = kernel_rows.row_of(np.array([3, 4], np.float32), implied_zeros=2**40)
    assert (row["count"], row["zeros"], row["norm"]) == (2**40 + 2, 2**40, pytest.approx(5))


def test_parts_grow_once_there_are_too_many(launches, monkeypatch):  # noqa: F811
    monkeypatch.setattr(jobs, "MOST_PARTS", 4)
    monkeypatch.setattr(jobs, "_geometry", jobs._geometry.__wrapped__)
    properties.check(np.arange(70_001, dtype=np.float32))
    assert launches == [1 + 4]


@pytest.mark.parametrize("name", [name for name in NAMES[1:] if numpy_dtype(name).itemsize <= 2])
def test_every_value_of_a_narrow_format(name):
    """A short tensor's sample is all of it, and a weight's baseline is all of a longer one."""
    size = numpy_dtype(name).itemsize
    every = np.arange(256**size, dtype=f"u{size}").view(numpy_dtype(name))
    values = torch.from_numpy(every.view("u1")).view(getattr(torch, name))
    queue, found = kernel_rows.JobQueue(kernel_rows.launcher_for, None), []
    for part in values.split(1 << 14):
        job = jobs.Job(part, kernel_rows.UnitLayout(), True)
        job.baseline = job.new_baseline()
        queue.add(kernel_rows.DeviceStream.of(part.device), job, None)
        found.append(job.baseline[0])
    queue.launch()
    np.testing.assert_array_equal(torch.cat(found).numpy(), doubles(every))


def test_offsets_have_64_bits(tmp_path):
    """The file is sparse, so only the pages that are touched take any memory."""
    with open(tmp_path / "memory", "wb") as file:
        file.truncate(2**33)
    memory = torch.from_file(str(tmp_path / "memory"), True, 2**33, dtype=torch.int8)
    view = memory.as_strided((3, 1000), (2**32 - 1000, 1))
    view.copy_(torch.tensor([[1], [2], [6]]))
    devices.assert_true_rows(devices.rows_for([view], tmp_path / "run"), [view])


@pytest.mark.filterwarnings("ignore:Sparse")
def test_every_layout_has_the_cpu_kernels_row(tmp_path, monkeypatch, launches):  # noqa: F811
    tensors = [*list(devices.layouts("cpu"))[3:6], *list(devices.layouts("cpu"))[-10:]]
    wide = torch.randn(40, 640).relu().bfloat16()
    wide[:, ::3], wide[:35, 1::3] = 0, 0
    tensors += [wide, wide[:, 64:384], wide.view(-1)[1:5000], wide.view(4, 10, 8, 10, 8)[:, ::3]]
    tensors += [wide.view(4, 10, 8, 10, 8)[::2, ::3, ::3, ::3, ::3], wide.T, wide[:, :1]]
    found = devices.rows_for(tensors, tmp_path / "device")
    assert len(launches) >= len(tensors) - 1
    sparse = list(devices.sparse_tensors("cpu"))
    devices.assert_true_rows(devices.rows_for(sparse, tmp_path / "sparse"), sparse)
    monkeypatch.delenv("LAYERSCOPE_DEVICE_PATH")
    devices.assert_same_rows(found, devices.rows_for(tensors, tmp_path / "kernel"))
    assert found["idle_units"].max() > 0
