"""Summarises PyTorch tensors on their own accelerator, without making training wait for it.

A tensor is reduced on its device to a few numbers and a sample. When the step ends, all of its
results go to the host in one copy, and a background thread turns them into rows once they have
arrived (see `_record.device_rows`). So all that is known about a step is known late.

    observer -> summariser.py -> kernel/, or else reductions.py -> transfer.py -> rows

summariser.py   `DeviceSummariser`, the entry point
rows.py         a row that is still on a device, and the recognition of a repeated tensor
elements.py     views, chunks and samples of a tensor's elements
kernel/         the Triton kernel for CUDA, which reads a tensor once
groups.py       without the kernel: groups small tensors by size
reductions.py   without the kernel: PyTorch's reductions. With or without: their end on the host
baselines.py    what is kept of a weight, to measure its update against
updates.py      measures the update of a weight that is too large to copy
captured.py     the kernel's launches inside a CUDA graph
transfer.py     collects a step's results and copies them to the host
timeline.py     times the phases of a step with device events

This code has not been run on a real GPU. Its tests run it on the CPU, with
``LAYERSCOPE_DEVICE_PATH=1``, simulated streams and Triton's interpreter.
"""
