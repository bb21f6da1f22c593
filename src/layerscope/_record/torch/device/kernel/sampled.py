"""What the kernel reads at fixed places, which are those of `_stats.sampling`.

``points`` points to that module's `POINTS`.
"""

import triton
import triton.language as tl

from layerscope._record.torch.device.kernel import jobs
from layerscope._record.torch.device.kernel.reading import gather, reals_at
from layerscope._stats import layout, sampling, schema

WHOLE = tl.constexpr(schema.WHOLE)
SAMPLE = tl.constexpr(schema.SAMPLE)
MOST_UNITS = tl.constexpr(schema.MOST_UNITS)
PROBES = tl.constexpr(sampling.PROBES_PER_UNIT)
UPDATE_SAMPLE = tl.constexpr(layout.UPDATE_SAMPLE)
UPDATE_RUN = tl.constexpr(layout.UPDATE_RUN)
UNITS_EACH = tl.constexpr(jobs.UNITS_EACH)
_PROBES_EACH = tl.constexpr(16)


@triton.jit
def _scattered(points, index, picks, count):
    """Return the places with these numbers; the twin of `sampling.scattered`."""
    stretch = count.to(tl.float64) / picks.to(tl.float64)
    return (tl.load(points + index, index < picks, other=0.0) * stretch).to(tl.int64)


@triton.jit
def sample_length(count):
    return tl.where(count <= WHOLE, count, SAMPLE)


@triton.jit
def store_sample(
    address, count, points, target, size1, size2, size3, step0, step1, step2, step3,
    CODE: tl.constexpr, IS_STRIDED: tl.constexpr,
):  # fmt: skip
    """Store the elements that go into the histogram."""
    picks, done = sample_length(count), count * 0
    while done < picks:
        index = done + tl.arange(0, SAMPLE)
        places = index
        if count > WHOLE:
            places = _scattered(points, index, picks, count)
        values = gather(
            address, places, index < picks,
            size1, size2, size3, step0, step1, step2, step3, CODE, IS_STRIDED,
        )  # fmt: skip
        tl.store(target + index, values.to(tl.float64), index < picks)
        done += SAMPLE


@triton.jit
def store_flags(
    address, count, points, target, group, units, unit_stride,
    size1, size2, size3, step0, step1, step2, step3,
    CODE: tl.constexpr, IS_STRIDED: tl.constexpr,
):  # fmt: skip
    """Store whether each watched unit of one group is active. Most show it at the first probes."""
    watched, per_unit = tl.minimum(units, MOST_UNITS), count // units
    numbers = group * UNITS_EACH + tl.arange(0, UNITS_EACH)
    starts = _scattered(points, numbers, watched, units) * unit_stride
    is_idle = (numbers < watched).to(tl.int32)
    probes, done = tl.minimum(per_unit, PROBES), count * 0
    while done < probes:
        index = done + tl.arange(0, _PROBES_EACH)
        within = _scattered(points, index, probes, per_unit)
        within += within // unit_stride * unit_stride * (units - 1)
        mask = (is_idle != 0)[:, None] & (index < probes)[None, :]
        values = gather(
            address, starts[:, None] + within[None, :], mask,
            size1, size2, size3, step0, step1, step2, step3, CODE, IS_STRIDED,
        )  # fmt: skip
        is_idle -= tl.max((mask & (values != 0)).to(tl.int32), 1)
        done = tl.where(tl.max(is_idle, 0) > 0, done + _PROBES_EACH, probes)
    tl.store(target + numbers, (1 - is_idle).to(tl.float64), numbers < watched)


@triton.jit
def renew_baseline(
    address, count, points, baseline, change, size1, size2, size3, step0, step1, step2, step3,
    CODE: tl.constexpr, IS_STRIDED: tl.constexpr, IS_UPDATE: tl.constexpr,
):  # fmt: skip
    """Store a weight's update sample, and for an update also its difference from the last one."""
    picks, done = tl.minimum(count, UPDATE_SAMPLE), count * 0
    while done < picks:
        index = done + tl.arange(0, SAMPLE)
        places = index
        if count > UPDATE_SAMPLE:
            runs = _scattered(points, index // UPDATE_RUN, picks // UPDATE_RUN, count // UPDATE_RUN)
            places = runs * UPDATE_RUN + index % UPDATE_RUN
        values = gather(
            address, places, index < picks,
            size1, size2, size3, step0, step1, step2, step3, CODE, IS_STRIDED,
        )  # fmt: skip
        kept = reals_at(baseline, CODE) + index
        if IS_UPDATE:
            before = tl.load(kept, index < picks, other=0.0)
            tl.store(reals_at(change, CODE) + index, values - before, index < picks)
            tl.debug_barrier()
        tl.store(kept, values, index < picks)
        done += SAMPLE
