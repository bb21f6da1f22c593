"""The kernel must compile for real GPUs, and keep its values in registers. See test_kernel.py."""

import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from layerscope._record.torch.device.elements import UnitLayout
from layerscope._record.torch.device.kernel import jobs
from layerscope._record.torch.device.kernel.program import summarise
from layerscope._stats.dtypes import NAMES

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
FIELDS = jobs.LAUNCH_FIELDS + jobs.JOB_FIELDS
LAYOUTS = {"plain": lambda t: t, "rows": lambda t: t[:, :16], "scattered": lambda t: t[:, ::3]}
# Whether it is an update, whether it sketches, and whether it is a list.
USES = {"one": (0, 0, 0), "list": (0, 0, 1), "sketches": (0, 1, 1), "updates": (1, 0, 1)}
USES["sketched updates"] = 1, 1, 1
USUAL = [("bfloat16", "plain", "one"), *(("float32", "plain", use) for use in USES)]
USUAL += [("bfloat16", "plain", "sketched updates"), ("float16", "rows", "one")]
USUAL += [("float64", "scattered", "sketches"), ("float8_e4m3fn", "plain", "sketched updates")]
CASES = [(chip, *case) for chip in (80, 90) for case in USUAL]
CASES += [
    ((80, 90)[index % 2], name, list(LAYOUTS)[index % 3], "one")
    for index, name in enumerate(NAMES)
    if hasattr(torch, name)
]


@pytest.mark.parametrize(("chip", "dtype", "layout", "use"), CASES)
def test_it_compiles_without_spills(chip, dtype, layout, use, tmp_path):
    tensor = LAYOUTS[layout](torch.empty(4, 64, dtype=getattr(torch, dtype)))
    is_update, sketches, is_list = map(bool, USES[use])
    variant = jobs.Job(tensor, UnitLayout(), False).variant
    variant = variant._replace(is_update=is_update, sketches=sketches)
    # Only the driver is a stand-in, so the arguments take the way that they take in a launch.
    target = GPUTarget("cuda", chip, 32)
    driver = SimpleNamespace(get_current_device=lambda: chip, get_current_target=lambda: target)
    driver.get_current_stream = lambda device: 0
    triton.runtime.driver.set_active(driver)
    kernels = [
        summarise.warmup(*[number] * FIELDS, *variant, is_list, grid=(1,), **variant.options)
        for number in (1, 16, 2**31 + 1, 2**47)
    ]
    assert all(kernel is kernels[0] for kernel in kernels)
    code = kernels[0].asm
    (tmp_path / "cubin").write_bytes(code["cubin"])
    usage = subprocess.check_output([CUOBJDUMP, "-res-usage", tmp_path / "cubin"], text=True)
    assert re.search(r"STACK:0 .*LOCAL:0 ", usage), usage
    assert ".ftz" not in code["ptx"]
    assert not re.search(r"\b(atom|red)\.\S*\.b?f\d", code["ptx"])
    if layout != "scattered" and tensor.itemsize > 1 and use != "updates":
        assert re.search(r"ld\.global\.(v4\.b32|v2\.b64)", code["ptx"])
    if (dtype, layout, use) == USUAL[0]:
        # At least three programs then fit on a multiprocessor.
        assert int(re.search(r"REG:(\d+)", usage)[1]) <= 80
