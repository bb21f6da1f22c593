"""Compares the kernel with PyTorch's own reductions on one device, as a program of its own.

    python -m layerscope._record.torch.device.kernel.self_check cuda:0

It prints "passed", or else ends with the difference. `choice` runs it before the first use.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from layerscope._frameworks.torch.device_streams import DeviceStream
from layerscope._record.torch.device.elements import UnitLayout
from layerscope._record.torch.device.kernel.choice import NO_ROOM, PASSED
from layerscope._record.torch.device.kernel.jobs import FIGURES, HEAD, Job
from layerscope._record.torch.device.kernel.launcher import Launcher
from layerscope._stats.sampling import sample_positions, unit_probes, unit_starts, update_positions

_UNITS = 96
_TOLERANCE = 1e-4


def check(device: torch.device) -> None:
    """End the program with a message unless all of the kernel's results are right."""
    launcher = Launcher(DeviceStream.of(device))
    # On a GPU, there have to be enough parts for a race between them to show.
    rows = 100_001 if device.type == "cuda" else 701
    random = torch.Generator(device).manual_seed(0)
    base = torch.randn(rows, _UNITS, device=device, generator=random)
    base[:, ::7] = 0
    for values in _hard_tensors(base):
        units = UnitLayout(values.size(1), 1)
        first, again = (_run(launcher, [Job(values, units, False)])[0] for _ in range(2))
        _expect(f"two readings of {values.dtype}", again, first, 0)
        _check_output(first, values, units)

    weights = [base, base[:9] + 1, base[:200] * 2, base.bfloat16(), base[:9].bfloat16()]
    jobs = [Job(weight, UnitLayout(), True) for weight in weights]
    for job in jobs:
        job.baseline, job.sketch = job.new_baseline(), job.new_sketch()
    for weight, output in zip(weights, _run(launcher, jobs), strict=True):
        _check_output(output, weight, UnitLayout())
    before = [weight.to(torch.float32, copy=True) for weight in weights]
    for job in jobs:
        job.values.mul_(1.5)
        job.is_update = True
    for weight, old, output in zip(weights, before, _run(launcher, jobs), strict=True):
        change = (weight.float() - old).view(-1)
        _check_output(output, change[update_positions(len(change))], UnitLayout())
        _expect("the norm from two sketches", output[FIGURES].sqrt(), change.norm(), 0.15)


def _hard_tensors(base: Tensor) -> Iterator[Tensor]:
    spoilt = base.clone()
    spoilt[3, 1], spoilt[-1, -1], spoilt[400, 2] = torch.nan, torch.inf, -torch.inf
    yield from (base, base / 100 + 1e4, base * 1e-40, base * 1e30, spoilt)
    yield from (base.bfloat16(), spoilt.half(), base.double() * 1e-150, (base * 99).long())
    yield from (base.to(torch.float8_e4m3fn), base[:, 32:64], base[::2, 1::3])


def _run(launcher: Launcher, jobs: Sequence[Job]) -> list[Tensor]:
    outputs = [job.values.new_full([job.output_length], -1, dtype=torch.float64) for job in jobs]
    for job, output in zip(jobs, outputs, strict=True):
        job.out = output.data_ptr()
    launcher.launch(jobs)
    return outputs


def _check_output(output: Tensor, values: Tensor, units: UnitLayout) -> None:
    flat, name = values.double().reshape(-1), f"{values.dtype} with the strides {values.stride()}"
    finite = flat[flat.isfinite()]
    low, high, unit, centre, offsets, squares, magnitudes = output[:7]
    shift, count = offsets / len(finite), len(flat)
    std = (squares / len(finite) - shift**2).sqrt() * unit
    exact = [finite.min(), finite.max(), flat.count_nonzero(), (~flat.isfinite()).sum()]
    found = [low, high, output[7], output[8]]
    _expect(f"the extremes and counts of {name}", torch.stack(found), torch.stack(exact), 0)
    _expect(f"the NaNs of {name}", output[9], flat.isnan().sum(), 0)
    _expect(f"the deviation of {name}", std, finite.std(correction=0))
    _expect(f"the mean of {name}", (centre + shift) * unit - finite.mean() + std, std)
    _expect(f"the magnitudes of {name}", magnitudes * unit, finite.abs().sum())
    rest = [flat[sample_positions(count)]]
    if units.number:
        rest.append(flat[torch.tensor(unit_starts(*units) + unit_probes(count, *units))].any(1))
    _expect(f"the sample and units of {name}", output[HEAD:], torch.cat(rest), 0)


def _expect(what: str, found: Tensor, expected: Tensor, tolerance: float = _TOLERANCE) -> None:
    if not torch.allclose(found, expected.double(), tolerance, 0, equal_nan=True):
        sys.exit(f"the kernel differs from PyTorch in {what}")


def main() -> None:
    device = torch.device(sys.argv[1])
    try:
        torch.zeros(1, device=device)
    except RuntimeError as error:  # The device is full, or serves only one process.
        print(str(error).partition("\n")[0], file=sys.stderr)
        sys.exit(NO_ROOM)
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        check(device)
    print(PASSED)


if __name__ == "__main__":
    main()
