"""Counts the recorder's launches and bytes for large models on a GPU, without needing one.

The real recorder runs with all its defaults, on meta tensors that pass for a device's. Every
PyTorch operation and every launch of the Triton kernel is counted, and none is run. The times are
worked out from the counts for an H100, as docs/benchmarks.md explains. They are not measured.
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from itertools import count
from traceback import walk_stack
from unittest.mock import patch

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

import layerscope
from benchmarks._large_models import SHAPES, training
from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.device_streams import DeviceStream
from layerscope._record import budget
from layerscope._record.boundary import GUARDED_CODE
from layerscope._record.torch.device.kernel import choice, launcher

MOST_LAUNCHES = {"gpt2": 600, "llama": 1500}
MOST_TRAFFIC, WIDEST_STRIDE, SHARE = 1.15, 8, 0.05
BYTES_PER_SECOND, FLOPS, LAUNCH_SECONDS = 2.6e12, 600e12, 5e-6
# The least that memory delivers for one scattered element.
SECTOR = 32
# One launch of a list operation covers this many tensors or elements: ATen's MultiTensorApply.cuh.
LIST_TENSORS, LIST_ELEMENTS = 110, 320 * 65536
# Each part of the recorder, by a piece of its files' paths. The innermost that matches counts.
PARTS = {
    "/signals/": "signals",
    "/wiring/": "wiring records",
    "/incidents/": "NaN and spike guards",
    "/light/": "light tier",
}
STATISTICS, MODEL = "statistics", "model"
GATHERS = ("index", "index_select", "gather", "embedding", "nll_loss_forward")


@dataclass
class Count:
    launches: int = 0
    bytes: int = 0
    # Of the model, each operation is bound by its bytes, its arithmetic or its launch.
    bound_seconds: float = 0.0

    def add(self, launches, traffic, flops=0):
        self.launches += launches
        self.bytes += traffic
        self.bound_seconds += max(traffic / BYTES_PER_SECOND, flops / FLOPS, LAUNCH_SECONDS)

    @property
    def seconds(self):
        """The recorder's time, with nothing hidden behind anything else."""
        return self.bytes / BYTES_PER_SECOND + self.launches * LAUNCH_SECONDS


class Counter(TorchDispatchMode):
    """Counts the operations on meta tensors, by the part of the recorder that asked for them."""

    def __init__(self):
        super().__init__()
        self.counts = defaultdict(Count)

    def take(self):
        counts, self.counts = self.counts, defaultdict(Count)
        return counts

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **(kwargs or {})), function.overloadpacket.__name__
        given, made = (
            [each for each in tree_leaves(values) if torch.is_tensor(each) and is_meta(each)]
            for values in (args, result)
        )
        if function.is_view or "empty" in name or name == "_unsafe_view" or not (given or made):
            return result
        given = list({id(each): each for each in given}.values())
        launches, traffic = 1, sum(map(stored_bytes, given + made))
        if name in GATHERS:
            traffic = sum(map(stored_bytes, given[1:] + made + made))
        elif name.startswith(("_foreach", "_fused_adam")):
            elements = sum(each.numel() for each in args[0])
            launches = max(-(-len(args[0]) // LIST_TENSORS), -(-elements // LIST_ELEMENTS))
        formula = flop_registry.get(function.overloadpacket)
        flops = formula(*args, **(kwargs or {}), out_val=result) if formula else 0
        # The formula for attention counts the logits that a causal mask skips.
        self.counts[asker()].add(launches, traffic, flops / (2 if "attention" in name else 1))
        return result

    def count_jobs(self, launch, own, jobs):
        for job in jobs:
            read = job.values.nbytes if job.parts else 0
            scattered = job.output_length + 16 * min(job.units.number, 256)
            kept = sum(each.nbytes for each in (job.baseline, job.sketch) if each is not None)
            self.counts[asker()].add(0, read + SECTOR * scattered + 2 * kept)
        launch(own, jobs)


def is_meta(tensor):
    return tensor.device.type == "meta"


def stored_bytes(tensor):
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


def asker():
    """Return which part of the recorder is running, or that the model is."""
    found = None
    for frame, _ in walk_stack(sys._getframe(1)):
        file = frame.f_code.co_filename.replace("\\", "/")
        if "/layerscope/_record/" in file and not file.endswith("finiteness.py"):
            found = found or next((part for piece, part in PARTS.items() if piece in file), None)
        if frame.f_code is GUARDED_CODE:
            return found or STATISTICS
    return MODEL


def pretend(stack, counter):
    """Make meta tensors pass for those of a GPU that has the kernel, and FlashAttention."""
    addresses, data_ptr, launch = count(1), torch.Tensor.data_ptr, launcher.Launcher.launch

    def address_of(tensor):
        if not is_meta(tensor):
            return data_ptr(tensor)
        start = vars(tensor.untyped_storage()).setdefault("start", next(addresses) << 40)
        return start + tensor.storage_offset() * tensor.itemsize

    def download(stream, tensor):
        counter.counts[asker()].add(1, tensor.nbytes)
        return torch.zeros(tensor.shape, dtype=tensor.dtype), lambda: None

    def attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, **_):
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, 0.0, is_causal)[0]

    library = torch.library.Library("aten", "IMPL")
    library.impl("scaled_dot_product_attention", attention, "AutogradMeta")
    stack.callback(library._destroy)
    for owner, name, value in (
        (torch.Tensor, "is_meta", property(lambda _: False)),
        (torch.Tensor, "data_ptr", address_of),
        (sys.modules[torch.optim.Adam.__module__], "_device_dtype_check_for_fused", lambda _: None),
        (torch, "autocast", lambda *_, **__: nullcontext()),
        (internals, "unseen_by_modes", nullcontext),
        (DeviceStream, "download", download),
        (choice, "_verdicts", {torch.device("meta"): choice.PASSED}),
        (choice, "_launchers", {}),
        (launcher, "start_kernel", lambda *_: counter.counts[asker()].add(1, 0)),
        (launcher.Launcher, "launch", lambda *given: counter.count_jobs(launch, *given)),
        # The counting is slow, so the budget is told its stride.
        (budget, "FIRST_STEPS", 0),
        (budget.CostMeter, "add", lambda meter, _: setattr(meter, "stride", 2)),
    ):
        stack.enter_context(patch.object(owner, name, value))


def distinct_bytes(model, step):
    """Return the bytes of a step's weights, gradients, layers' outputs and their gradients."""
    storages = {}

    def note(tensor):
        storages[id(tensor.untyped_storage())] = tensor.untyped_storage()

    def on_output(module, inputs, output):
        note(output)
        output.register_hook(note)

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(on_output))
        step()
    for parameter in model.parameters():
        note(parameter), note(parameter.grad)
    return sum(storage.nbytes() for storage in storages.values())


def count_steps(shape):
    """Return the distinct bytes, and the counts of a full step and of a light one by part."""
    counter, found = Counter(), []
    with ExitStack() as stack:
        pretend(stack, counter)
        model, optimizer, step = training(shape, "meta")
        distinct = distinct_bytes(model, step)
        path = stack.enter_context(tempfile.TemporaryDirectory()) + "/run"
        with layerscope.watch(model, optimizer, path=path, quiet=True) as recorder:
            session = recorder._session
            checks = session.watcher._observer.device._checks
            tables = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
            for number in range(7):
                # No values come back here. In a real run, an embedding's updates stay uneven.
                for name, parameter in model.named_parameters():
                    if check := checks.get(name):
                        evenness = check.evenness
                        evenness.needs_sketch = evenness.is_uneven = id(parameter) in tables
                with counter if number > 4 else nullcontext():
                    counter.take()
                    recorder.log(loss=step())
                    is_full = session.plan.recorded
                    session.boundary.guard("the step's end", session.steps.end)()
                found.append((is_full, counter.take()))
                session.device_rows.catch_up()
        assert layerscope.open_run(path).meta["gaps"] == []
    (is_full, light), (is_next_full, full) = found[-2:]
    assert is_next_full and not is_full
    return distinct, full, light


def stride_for(bare, full, light):
    """Return the stride that the budget picks for steps whose recording takes these times."""
    meter = budget.CostMeter(SHARE)
    for step in range(1024):
        is_full = step < budget.FIRST_STEPS or step % meter.stride == 0
        cost = full if is_full else light
        meter.add(budget.StepCost(is_full, bare + cost, 0.0, 0.0, cost, True, True))
    return meter.stride


def report(name):
    """Print one model's figures, and return whether all targets are met."""
    distinct, *tiers = count_steps(SHAPES[name])
    model, totals = tiers[0][MODEL], []
    bare = model.bound_seconds
    print(f"{name}: {distinct / 1e9:.1f} GB of distinct tensors; the bare step takes", end=" ")
    print(f"{model.launches} launches, {model.bytes / 1e9:.0f} GB and {1e3 * bare:.1f} ms")
    for label, parts in zip(("full", "light"), tiers, strict=True):
        parts = {part: each for part, each in parts.items() if part != MODEL}
        total = Count(sum(c.launches for c in parts.values()), sum(c.bytes for c in parts.values()))
        totals.append(total)
        for part, each in (*sorted(parts.items()), ("all", total)):
            figures = f"{each.launches:6} launches{each.bytes / 1e9:8.2f} GB"
            print(f"  {label:6}{part:22}{figures}{1e3 * each.seconds:8.2f} ms")
    full, light = totals
    print(f"  a light step adds {light.seconds / bare:.1%} to the bare one")
    stride = stride_for(bare, full.seconds, light.seconds)
    share = (full.seconds + (stride - 1) * light.seconds) / stride / bare
    results = [
        ("launches", full.launches, MOST_LAUNCHES[name]),
        ("times the distinct bytes", round(full.bytes / distinct, 3), MOST_TRAFFIC),
        ("as the budget's stride", stride, WIDEST_STRIDE),
        ("of the step for both tiers", round(share, 4), SHARE),
    ]
    for what, found, most in results:
        print(f"  {found} {what}, target {most}: {'met' if found <= most else 'MISSED'}")
    return all(found <= most for _, found, most in results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    results = [report(name) for name in parser.parse_args().models]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
