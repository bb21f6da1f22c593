"""The Triton kernel, which reads a tensor on a CUDA device once and gives its whole row.

choice.py       decides whether a device uses the kernel, and remembers the self-check's verdict
self_check.py   compares the kernel with PyTorch's own reductions, in a process of its own
jobs.py         a `Job`: where a tensor's elements lie, and how they are cut into parts
queue.py        gives jobs their output memory, and holds them back to form a list
launcher.py     launches one job, or a list of them
outputs.py      turns the outputs into packed summaries on the host
program.py      the kernel's entry point, and what each of its programs does
moments.py      the figures of one part, and the merging of a tensor's parts
sampled.py      the histogram's sample, the units' flags and the sample for an update
reading.py      reads elements of any format and layout

Only the last four import Triton. They must compile with every Triton from 3.2 on, so they pass no
tuples, and they loop with ``while``, which all versions of the interpreter can run. An argument in
capitals is a constant of the compiled code.
"""
