"""The compiled (Numba) code that reads a tensor's memory and fills in a summary row.

Functions take plain addresses rather than arrays, and release the GIL.

- `entries`: the functions that Python calls.
- `filling`, `row_fields`: what those call to write a row.
- `moments`: the exact mean, deviation, extremes and counts.
- `sampled`: the histogram and the idle units, from a sample.
- `elements`: converts each element type to float32 or float64.
- `element_runs`: reads short runs of elements, for the updates of large weights.
- `adam`, `attention`: the signals of Adam's second moments, and of fused attention.
- `intrinsics`: pointers, stack memory and atomics, written in LLVM IR.
- `compiler`, `internals`: the Numba decorators, and the cache of machine code.
- `second_process`: compiles `filling` while this process compiles the rest.
- `pthreads`: a thread launcher for processes that have no OpenMP.
"""
