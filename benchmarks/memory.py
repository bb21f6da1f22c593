"""Whether memory stays flat over a long run, and how many bytes a row takes on disk."""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import psutil

import layerscope
from benchmarks import workloads

WORKLOADS = {
    "tiny_layers": workloads.tiny_layers,
    "small_gpt": partial(workloads.gpt, batch=4, context=32, width=64, depth=2, heads=2),
}
MAX_GROWTH = 0.05
MAX_ROW_BYTES = 55


def record(workload, steps, path):
    """Train, and return the resident megabytes at every tenth step."""
    model, optimizer, step = WORKLOADS[workload]()
    process, resident = psutil.Process(), []
    with layerscope.watch(model, optimizer, path=path) as rec:
        for index in range(steps):
            rec.log(loss=step())
            if index % 10 == 0:
                resident.append(process.memory_info().rss / 1e6)
    return resident


def benchmark(workload, steps):
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as fresh:
        resident = fresh.submit(record, workload, steps, folder).result()
        size = sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())
        rows = int(layerscope.open_run(folder).sql("select count(*) from stats").iloc[0, 0])

    # Compaction comes and goes, so each figure is the median of the steps leading up to it.
    tenth = len(resident) // 10
    early, late = (
        statistics.median(resident[end - tenth // 2 : end]) for end in (tenth, 10 * tenth)
    )
    flat, small = late <= early * (1 + MAX_GROWTH), size / rows <= MAX_ROW_BYTES
    print(
        f"{workload}: {early:.0f} MB at step {steps // 10:,}, {late:.0f} MB at step {steps:,} "
        f"({late / early - 1:+.1%}, peak {max(resident):.0f} MB), "
        f"target {MAX_GROWTH:+.0%}: {'met' if flat else 'MISSED'}\n"
        f"{workload}: {size / rows:.1f} bytes a row over {rows:,} rows, all files counted, "
        f"target {MAX_ROW_BYTES}: {'met' if small else 'MISSED'}",
        flush=True,
    )
    return flat and small


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, help="default: both")
    parser.add_argument("--steps", type=int, default=20_000)
    options = parser.parse_args()
    if options.steps < 200:
        parser.error("--steps must be at least 200")
    chosen = [options.workload] if options.workload else WORKLOADS
    verdicts = [benchmark(workload, options.steps) for workload in chosen]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
