"""Compares two 2 GB safetensors files, beside loading both and using NumPy.

Each way runs once in a process of its own, on files in the page cache. Times include imports.
Heap is the peak of resident memory that no file backs, sampled from outside.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

LEAST_SPEEDUP = 5
MOST_HEAP_MB = 500
TENSOR = (4096, 4096)
FIGURES = ("cosine", "euclid", "sqnr", "max_abs", "max_rel", "ulp")


def write_files(folder, count):
    from safetensors.numpy import save_file

    rng = np.random.default_rng(0)
    values, noise = rng.standard_normal((2, *TENSOR), dtype=np.float32)
    paths = [str(Path(folder) / f"{side}{count}.safetensors") for side in ("target", "reference")]
    for path, base in zip(paths, (values * (1 + 1e-6 * noise), values), strict=True):
        save_file({f"w{i:03}": base * (i + 1) for i in range(count)}, path)
    return paths


def with_layerscope(target, reference):
    import layerscope

    table = layerscope.compare(target, reference).table
    return table.sort_values("name")[list(FIGURES)].to_numpy().tolist()


def with_numpy(target, reference):
    from safetensors.numpy import load_file

    targets, references = load_file(target), load_file(reference)
    return [numpy_figures(targets[name], references[name]) for name in sorted(references)]


def numpy_figures(target, reference):
    t, r = target.ravel().astype(np.float64), reference.ravel().astype(np.float64)
    d, norm = t - r, np.linalg.norm
    error = np.abs(d)
    assert np.array_equal(np.isfinite(target), np.isfinite(reference))
    np.argpartition(error, -5)
    with np.errstate(invalid="ignore"):
        max_rel = np.nanmax(error / np.abs(r))
    # No element changes sign here, so the bits' distance is the ULP distance.
    ulp = np.abs(target.view(np.int32) - reference.view(np.int32)).max()
    cosine, euclid = t @ r / (norm(t) * norm(r)), 1 - norm(d) / (norm(t + r) / 2 + 1e-7)
    return [cosine, euclid, 10 * np.log10(t.var() / d.var()), error.max(), max_rel, float(ulp)]


WAYS = {"layerscope": with_layerscope, "numpy": with_numpy}


def run(way, paths):
    """Return the figures, seconds, CPU seconds and heap in MB."""
    start, heap = time.perf_counter(), 0
    before = sum(psutil.Process().cpu_times()[2:4])
    command = [sys.executable, "-m", "benchmarks.compare", "--child", way, *paths]
    with psutil.Popen(command, stdout=subprocess.PIPE) as child:
        while child.poll() is None:
            memory = child.memory_info()
            heap = max(heap, memory.rss - memory.shared)
            time.sleep(0.01)
        figures = json.load(child.stdout)
    cpu = sum(psutil.Process().cpu_times()[2:4]) - before
    return figures, time.perf_counter() - start, cpu, heap / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=32, help="of 64 MiB each")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(WAYS[options.child[0]](*options.child[1:])))
        return
    with tempfile.TemporaryDirectory() as folder:
        run("layerscope", write_files(folder, 1))  # Compiles the kernel, if it is not cached.
        paths = write_files(folder, options.tensors)
        results = {way: run(way, paths) for way in WAYS}
    for way, (_, seconds, cpu, heap) in results.items():
        print(f"  {way:11}{seconds:6.1f} s{cpu:7.1f} s of CPU{heap:7.0f} MB of heap")
    (ours, seconds, _, heap), (theirs, baseline, _, _) = results.values()
    np.testing.assert_allclose(ours, theirs, rtol=1e-9)
    met = baseline / seconds >= LEAST_SPEEDUP and heap < MOST_HEAP_MB
    print(
        f"{baseline / seconds:.1f}x faster in {heap:.0f} MB, target {LEAST_SPEEDUP}x in "
        f"{MOST_HEAP_MB} MB: {'met' if met else 'MISSED'}"
    )
    sys.exit(not met)


if __name__ == "__main__":
    main()
