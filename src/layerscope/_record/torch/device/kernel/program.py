"""The kernel's entry point, and what each of its programs does for its job.

A job's first program takes its samples, the next ones look at its units, and each of the others
reads one part. The part that finishes last merges them all. Only an integer ticket is atomic, so
the figures do not depend on which part that is.
"""

import triton
import triton.language as tl

from layerscope._record.torch.device.kernel import jobs
from layerscope._record.torch.device.kernel.moments import (
    FIGURES,
    SKETCH,
    column_of,
    measure_part,
    merge_parts,
)
from layerscope._record.torch.device.kernel.reading import FLOAT32, FLOAT64, doubles_at
from layerscope._record.torch.device.kernel.sampled import (
    MOST_UNITS,
    UNITS_EACH,
    UPDATE_SAMPLE,
    renew_baseline,
    sample_length,
    store_flags,
    store_sample,
)

HEAD = tl.constexpr(jobs.HEAD)
MOST_JOBS = tl.constexpr(jobs.MOST_JOBS)


@triton.jit
def _field(given, table, job, listed, NUMBER: tl.constexpr, IS_LIST: tl.constexpr):
    """Return a field of the job: the kernel's own argument, or else the table's entry."""
    return tl.load(table + listed * (NUMBER + 1) + job) if IS_LIST else given.to(tl.int64)


# Triton would otherwise compile again for each number that is 1 or a multiple of 16.
@triton.jit(do_not_specialize=list(range(jobs.LAUNCH_FIELDS + jobs.JOB_FIELDS)))
def summarise(
    points: tl.int64, workspace: tl.int64, gate: tl.int64, table: tl.int64, listed: tl.int64,
    address: tl.int64, count: tl.int64, length: tl.int64, parts: tl.int64, out: tl.int64,
    baseline: tl.int64, sketch: tl.int64, units: tl.int64, unit_stride: tl.int64,
    size1: tl.int64, size2: tl.int64, size3: tl.int64,
    step0: tl.int64, step1: tl.int64, step2: tl.int64, step3: tl.int64,
    CODE: tl.constexpr, RUN: tl.constexpr, LANES: tl.constexpr, IS_STRIDED: tl.constexpr,
    IS_UPDATE: tl.constexpr, SKETCHES: tl.constexpr, IS_LIST: tl.constexpr,
):  # fmt: skip
    """Do one job, or the ``listed`` jobs of a table. `jobs.Job.fields` explains the arguments.

    The table has a row for each job's first program, and one for each field. The workspace holds a
    ticket for each job, which is zero between launches, and then each program's figures. If there
    is a ``gate``, nothing is done while the integer at that address is zero.
    """
    if gate != 0:  # noqa: SIM102  # Triton evaluates both sides of an `and`.
        if tl.load(gate.to(tl.int64).to(tl.pointer_type(tl.int32))) == 0:
            return
    points, workspace = doubles_at(points.to(tl.int64)), workspace.to(tl.int64)
    table = table.to(tl.int64).to(tl.pointer_type(tl.int64))
    program = tl.program_id(0).to(tl.int64)
    job, first = program * 0, program * 0
    if IS_LIST:
        index = tl.arange(0, MOST_JOBS)
        firsts = tl.load(table + index, index < listed, other=1 << 30)
        job = tl.sum((firsts <= program).to(tl.int64), 0) - 1
        first = tl.load(table + job)
    address = _field(address, table, job, listed, 0, IS_LIST)
    count = _field(count, table, job, listed, 1, IS_LIST)
    length = _field(length, table, job, listed, 2, IS_LIST)
    parts = _field(parts, table, job, listed, 3, IS_LIST)
    out = doubles_at(_field(out, table, job, listed, 4, IS_LIST))
    baseline = _field(baseline, table, job, listed, 5, IS_LIST)
    sketch = doubles_at(_field(sketch, table, job, listed, 6, IS_LIST))
    units = _field(units, table, job, listed, 7, IS_LIST)
    unit_stride = _field(unit_stride, table, job, listed, 8, IS_LIST)
    if IS_STRIDED:
        size1 = _field(size1, table, job, listed, 9, IS_LIST)
        size2 = _field(size2, table, job, listed, 10, IS_LIST)
        size3 = _field(size3, table, job, listed, 11, IS_LIST)
        step0 = _field(step0, table, job, listed, 12, IS_LIST)
        step1 = _field(step1, table, job, listed, 13, IS_LIST)
        step2 = _field(step2, table, job, listed, 14, IS_LIST)
        step3 = _field(step3, table, job, listed, 15, IS_LIST)

    # An update's parts only renew the sketch, and measure how far that has moved.
    COMPARES: tl.constexpr = IS_UPDATE & SKETCHES
    own = program - first
    part = own - 1 - (tl.minimum(units, MOST_UNITS) + (UNITS_EACH - 1)) // UNITS_EACH
    if own == 0:
        _take_samples(
            address, count, points, out, baseline,
            size1, size2, size3, step0, step1, step2, step3, CODE, IS_STRIDED, IS_UPDATE,
        )  # fmt: skip
    elif part < 0:
        store_flags(
            address, count, points, out + HEAD + sample_length(count), own - 1, units,
            unit_stride, size1, size2, size3, step0, step1, step2, step3, CODE, IS_STRIDED,
        )  # fmt: skip
    else:
        # What is left after the last whole tile is a part of its own.
        whole = count - count % (LANES * RUN)
        start = tl.minimum(part * length, whole)
        stop = tl.where(start < whole, tl.minimum(start + length, whole), count)
        partials = doubles_at(workspace) + MOST_JOBS + first * FIGURES
        ticket = workspace.to(tl.pointer_type(tl.int32)) + job
        sums = sketch + part * (SKETCH + 1)
        target = partials + part * FIGURES
        if COMPARES:
            before, were_odd = tl.load(sums + tl.arange(0, SKETCH)), tl.load(sums + SKETCH)
            tl.debug_barrier()
        if COMPARES == IS_UPDATE:
            measure_part(
                address, start, stop, target, sums, size1, size2, size3, step0, step1, step2, step3,
                CODE, RUN, LANES, IS_STRIDED, SKETCHES,
            )  # fmt: skip
        if COMPARES:
            tl.debug_barrier()
            gaps = tl.load(sums + tl.arange(0, SKETCH)) - before
            is_spoilt = tl.load(sums + SKETCH) > were_odd
            tl.store(target, tl.where(is_spoilt, float("nan"), tl.sum(gaps * gaps, 0)))
        if _is_last(ticket, parts):
            if IS_UPDATE:
                tl.store(out + FIGURES, tl.sum(column_of(partials, parts, 0, 0.0), 0))
            else:
                merge_parts(partials, parts, out)


@triton.jit
def _is_last(ticket, parts):
    """Tell whether all other parts have stored their figures. If so, reset the ticket."""
    tl.debug_barrier()
    is_last = tl.atomic_add(ticket, 1, sem="acq_rel") == parts - 1
    if is_last:
        tl.store(ticket, 0)
    tl.debug_barrier()
    return is_last


@triton.jit
def _take_samples(
    address, count, points, out, baseline, size1, size2, size3, step0, step1, step2, step3,
    CODE: tl.constexpr, IS_STRIDED: tl.constexpr, IS_UPDATE: tl.constexpr,
):  # fmt: skip
    """Store the histogram's sample and any baseline. For an update, summarise the change."""
    picks = tl.minimum(count, UPDATE_SAMPLE)
    change = baseline + picks * (4 if CODE <= FLOAT32 else 8)
    if baseline != 0:
        renew_baseline(
            address, count, points, baseline, change,
            size1, size2, size3, step0, step1, step2, step3, CODE, IS_STRIDED, IS_UPDATE,
        )  # fmt: skip
    if IS_UPDATE:
        REAL: tl.constexpr = FLOAT32 if CODE <= FLOAT32 else FLOAT64
        tl.debug_barrier()
        measure_part(
            change, picks * 0, picks, out, out, 1, 1, 1, 0, 0, 0, 1, REAL, 1, 1024, False, False
        )
        store_sample(change, picks, points, out + HEAD, 1, 1, 1, 0, 0, 0, 1, REAL, False)
    else:
        store_sample(
            address, count, points, out + HEAD,
            size1, size2, size3, step0, step1, step2, step3, CODE, IS_STRIDED,
        )  # fmt: skip
