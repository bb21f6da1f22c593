"""The recorder's cost on a GPU, beside the bare step, TensorBoard's histograms and `_foreach_norm`.

It also measures the Triton kernel's reading speed, as a share of that of a copy (bytes read and
written). Without a GPU it runs a tiny model on the CPU, which shows only that it works.
"""

import argparse
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial

import torch

import layerscope
from benchmarks._baselines import TensorBoard
from benchmarks._large_models import SHAPES, training
from layerscope._frameworks.torch.device_streams import DeviceStream
from layerscope._record.budget import FIRST_STEPS
from layerscope._record.torch.device.elements import UnitLayout
from layerscope._record.torch.device.kernel import choice
from layerscope._record.torch.device.kernel.jobs import Job

TARGET_BANDWIDTH, TARGET_OVERHEAD = 0.8, 1.05
TINY = (2, 64, 8, 1, 16, 2, 32, False)
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
ON_GPU = DEVICE.type == "cuda"


def seconds_of(work, calls):
    """Return the time of a call, including what it leaves queued on the device."""
    wait = torch.cuda.synchronize if ON_GPU else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    wait()
    return (time.perf_counter() - start) / calls


def bandwidth():
    """Print the kernel's speed for each format, and return its least share of a copy's."""
    if (launcher := choice.launcher_for(DeviceStream.of(DEVICE))) is None:
        print(f"The kernel is not in use: {choice.failure_on(DEVICE) or 'no GPU or no Triton'}")
        return 0.0
    shares, (size, calls) = [], (1 << 30, 20) if ON_GPU else (1 << 14, 1)
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        values = torch.randn(size // dtype.itemsize, device=DEVICE).to(dtype)
        job = Job(values, UnitLayout(1024, 1), False)
        out = values.new_empty(job.output_length, dtype=torch.float64)
        job.out = out.data_ptr()
        works = partial(launcher.launch, [job]), partial(torch.empty_like(values).copy_, values)
        rounds = [[seconds_of(work, calls) for work in works] for _ in range(6)][1:]
        kernel, copy = map(statistics.median, zip(*rounds, strict=True))
        shares.append(copy / 2 / kernel)
        print(f"  {dtype!s:16}{size / kernel / 1e9:8.0f} GB/s, {shares[-1]:.0%} of a copy's")
    return min(shares)


class Histograms(TensorBoard):
    def observe(self, name, tensor):
        super().observe(name, tensor.float())  # NumPy has no bfloat16.


def contender(name, shape, stack):
    """Return the step of one way to train, warmed up."""
    model, optimizer, step = training(shape, DEVICE)
    path, work = stack.enter_context(tempfile.TemporaryDirectory()) + "/run", step
    if name == "_foreach_norm":

        def norms(*_):
            torch._foreach_norm([parameter.grad for parameter in model.parameters()])

        optimizer.register_step_pre_hook(norms)
    elif name == "tensorboard":
        stack.callback(Histograms(model, optimizer, path).close)
    elif name.startswith("layerscope"):
        options = {} if name == "layerscope" else {"budget": None}
        recorder = layerscope.watch(model, optimizer, path=path, quiet=True, **options)
        stack.enter_context(recorder)

        def work():
            recorder.log(loss=step())

    # The budget records its first steps in full.
    seconds_of(work, 2 * FIRST_STEPS if name == "layerscope" and ON_GPU else 2)
    return work


def overhead(shape, steps, rounds):
    """Print each way's time, and return the default settings' as a multiple of the bare step.

    Only one model fits in memory at a time, so the bare step is timed both first and last.
    """
    ways = "bare", "_foreach_norm", "layerscope", "layerscope, every step", "tensorboard", "control"
    seconds = {}
    for name in ways:
        with ExitStack() as stack:
            timed = partial(seconds_of, contender(name, shape, stack))
            is_slow = name == "tensorboard"
            times = [timed(1)] if is_slow else [timed(steps) for _ in range(rounds)]
            seconds[name] = statistics.median(times)
        del timed
        ratio = seconds[name] / seconds["bare"]
        print(f"  {name:24}{1e3 * seconds[name]:10.1f} ms/step{ratio:9.3f}x", flush=True)
    return seconds["layerscope"] / seconds["bare"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="gpt2")
    name = parser.parse_args().model
    print(torch.cuda.get_device_name(DEVICE) if ON_GPU else "No GPU, so no figure means anything.")
    share = bandwidth()
    ratio = overhead(SHAPES[name], 64, 3) if ON_GPU else overhead(TINY, 2, 1)
    if ON_GPU:
        print(f"  the kernel {share:.0%}, target {TARGET_BANDWIDTH:.0%}")
        print(f"  layerscope {ratio:.3f}x, target {TARGET_OVERHEAD}x")
        sys.exit(share < TARGET_BANDWIDTH or ratio > TARGET_OVERHEAD)


if __name__ == "__main__":
    main()
