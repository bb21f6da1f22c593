"""Checks `profile` against planted delays, and `summarize` against PyTorch and the kernel.

The estimate is of allocated memory, so its target is the allocator's peak in a plain training loop.
Beside it stands the rise of resident memory in a process of its own, with malloc told to give
freed blocks back at once. That is lower where a kernel allocates pages that it never touches.
"""

import json
import os
import subprocess
import sys
import time
from itertools import accumulate
from pathlib import Path

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import layerscope

MOST_POINTS, MOST_MEMORY_ERROR, MOST_FLOPS_ERROR = 5, 0.2, 0.02
PHASES = ("data", "forward", "backward", "optimizer")
cross_entropy = nn.functional.cross_entropy


class Delays:
    """Sleeps, and keeps how long each sleep truly took."""

    def __init__(self, **seconds):
        self.seconds, self.taken = seconds, {phase: [] for phase in PHASES}

    def wait(self, phase):
        start = time.perf_counter()
        time.sleep(self.seconds[phase])
        self.taken[phase].append(time.perf_counter() - start)

    def shares(self, profile):
        timed = slice(profile.warmup, profile.warmup + profile.steps)
        sums = {phase: sum(taken[timed]) for phase, taken in self.taken.items()}
        return {phase: taken / sum(sums.values()) for phase, taken in sums.items()}


class SlowGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, wait):
        ctx.wait = wait
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.wait()
        return gradient, None


class Doing(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def planted(delays):
    """Return `profile`'s arguments. Layer 1.1 is slow forward, and layer 2.0 backward."""
    model = nn.Sequential(
        nn.Linear(8, 8),
        nn.Sequential(nn.ReLU(), Doing(lambda x: delays.wait("forward") or x + 1)),
        nn.Sequential(Doing(lambda x: SlowGradient.apply(x, lambda: delays.wait("backward")))),
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.register_step_pre_hook(lambda *_: delays.wait("optimizer"))

    def batches():
        while True:
            delays.wait("data")
            yield torch.ones(4, 8), torch.zeros(4, dtype=torch.long)

    return model, batches(), cross_entropy, optimizer


def cnn(batch=64, width=32):
    layers, channels = [], 3
    for out in (width, 2 * width, 4 * width):
        layers += [nn.Conv2d(channels, out, 3, padding=1), nn.BatchNorm2d(out), nn.ReLU()]
        layers.append(nn.MaxPool2d(2))
        channels = out
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * 64, 10))
    return model, (torch.randn(batch, 3, 64, 64), torch.randint(10, (batch,))), cross_entropy


class Tagger(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embed = nn.Embedding(1000, width // 2)
        self.lstm = nn.LSTM(width // 2, width, 2, batch_first=True)
        self.head = nn.Linear(width, 10)

    def forward(self, tokens):
        return self.head(self.lstm(self.embed(tokens))[0][:, -1])


def lstm(batch=64, width=256):
    inputs = torch.randint(1000, (batch, 100)), torch.randint(10, (batch,))
    return Tagger(width), inputs, cross_entropy


def distilgpt2():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    tokens = torch.randint(50257, (2, 128))
    return model, {"input_ids": tokens, "labels": tokens}, None


MODELS = {"cnn": cnn, "lstm": lstm, "distilgpt2": distilgpt2}


def loss_of(model, batch, loss_fn):
    return model(**batch).loss if loss_fn is None else loss_fn(model(batch[0]), batch[1])


def counted_by_pytorch(model, batch, loss_fn):
    """Forward, and with backward. Fused kernels are off, since the counter takes them as zero."""
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        loss = loss_of(model, batch, loss_fn)
        forward = counter.get_total_flops()
        loss.backward()
    model.zero_grad()
    return forward, counter.get_total_flops()


def allocated_peak(model, batch, loss_fn, optimizer):
    """By the allocator's own count."""
    with torch.profiler.profile(profile_memory=True) as profiler:
        for _ in range(2):
            loss_of(model, batch, loss_fn).backward()
            optimizer.step()
            optimizer.zero_grad()
        optimizer.state.clear()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(accumulate(sizes)) + sum(weight.nbytes for weight in model.parameters())


def resident(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(field))


def resident_peak(model, batch, loss_fn):
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        loss_of(model, batch, loss_fn).backward()
        optimizer.step()
        optimizer.zero_grad()

    step()  # Loads the libraries' code, and the pages of mapped weights.
    optimizer.state.clear()
    before = resident("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")
    step()
    step()
    return resident("VmHWM") - before + sum(weight.nbytes for weight in model.parameters())


def figures_of(name):
    model, batch, loss_fn = MODELS[name]()
    touched = resident_peak(model, batch, loss_fn)
    summary = layerscope.summarize(model, batch, loss_fn)
    optimizer = torch.optim.Adam(model.parameters())
    profile = layerscope.profile(model, batch, loss_fn, optimizer, steps=1, warmup=1)
    forward, training = counted_by_pytorch(model, batch, loss_fn)
    peak = allocated_peak(model, batch, loss_fn, optimizer)
    return [
        ("parameters", summary.parameters, sum(map(torch.numel, model.parameters())), 0),
        ("forward FLOPs", summary.flops, forward, 0),
        ("training FLOPs", summary.training_flops, training, MOST_FLOPS_ERROR),
        ("allocated peak", summary.memory["peak"], peak, MOST_MEMORY_ERROR),
        ("resident peak", summary.memory["peak"], touched, None),
        ("profile's peak", profile.memory["peak"], peak, MOST_MEMORY_ERROR),
    ]


def check_delays(slowest):
    delays = Delays(**dict.fromkeys(PHASES, 0.01) | {slowest: 0.04})
    profile = layerscope.profile(*planted(delays))
    points = max(100 * abs(profile.phases[p] - s) for p, s in delays.shares(profile).items())
    times = profile.layers.set_index("layer")
    named = profile.bottleneck, times["forward_ms"].idxmax(), times["backward_ms"].idxmax()
    print(f"slow {slowest:10} names {named}; shares are within {points:.1f} points", flush=True)
    return named == (slowest, "1.1", "2.0") and points <= MOST_POINTS


def check_model(name):
    command = [sys.executable, "-m", "benchmarks.step_profile", name]
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    met = True
    for label, ours, theirs, allowed in json.loads(done.stdout):
        error = ours / theirs - 1
        met &= allowed is None or abs(error) <= allowed
        print(f"{name:11}{label:15}{ours:17,} against {theirs:17,} {error:+7.1%}", flush=True)
    return met


def main():
    if sys.argv[1:]:
        print(json.dumps(figures_of(sys.argv[1])))
        return
    results = [*map(check_delays, PHASES), *map(check_model, MODELS)]
    print("met" if all(results) else "MISSED")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
