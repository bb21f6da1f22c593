"""What recording every step costs, as a multiple of the bare training step.

Each contender trains its own copy of the model, in short blocks that take turns in rotating order.
A timer would flush during the others' blocks, so each recorder is instead flushed inside its own,
as often as layerscope's default timer would. Its threads then finish before the next block starts,
so as not to slow the bare step. It is charged for all of their CPU time, and for closing.

On a virtual machine, a round from which the host stole CPU time is run again, for every contender.

Identical copies of a model can differ in speed by where their memory lies. So all copies are
built afresh several times, in rotating order, the interval covers the spread between builds, and
a second bare copy is the control: unless it reads 1.00, the run proves nothing.
"""

import argparse
import ctypes
import gc
import resource
import sys
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import psutil
import torch

import layerscope
from benchmarks import _baselines, workloads

TARGETS = {"gpt": 1.05, "llama": 1.07, "resnet": 1.08, "tiny_layers": 1.5}
ROUNDS = {"gpt": 300, "tiny_layers": 900, "llama": 300, "resnet": 300}
# What the signals may add to the ratio on llama.
SIGNALS_TARGET = 0.02
CONTROL_TOLERANCE = 0.01
RECORDERS = {
    "bare": None,
    "control": None,
    "layerscope": lambda model, optimizer, path: layerscope.watch(
        model, optimizer, path=path, flush_seconds=3600
    ),
    "no_signals": lambda model, optimizer, path: layerscope.watch(
        model, optimizer, path=path, flush_seconds=3600, records=("loss", "data", "loop")
    ),
    "no_records": lambda model, optimizer, path: layerscope.watch(
        model, optimizer, path=path, flush_seconds=3600, records=()
    ),
    "one_read": _baselines.OneRead,
    "tensorboard": _baselines.TensorBoard,
    "reductions": _baselines.Reductions,
}
SLOW = ("tensorboard", "reductions")
WARM_UP_STEPS = 3
FLUSH_PERIOD = 1.5
MOST_STOLEN = 0.015
TRIES = 6


class Contender:
    def __init__(self, name, workload, folder):
        self.name, self.path = name, Path(folder) / name
        model, optimizer, self.step = getattr(workloads, workload)()
        self.recorder = RECORDERS[name] and RECORDERS[name](model, optimizer, self.path)
        self.seconds, self.page_faults, self.unflushed = [], 0, FLUSH_PERIOD
        self.train(WARM_UP_STEPS)

    def train(self, steps):
        start = time.perf_counter()
        for _ in range(steps):
            self.loss = self.step()
            if self.recorder:
                self.recorder.log(loss=self.loss)
        self.unflushed += time.perf_counter() - start
        if self.recorder and self.unflushed >= FLUSH_PERIOD:
            self.unflushed %= FLUSH_PERIOD
            self.recorder.flush()
        return time.perf_counter() - start

    def close(self):
        start = time.perf_counter()
        if self.recorder:
            self.recorder.close()
        return time.perf_counter() - start


def background_seconds():
    """CPU time so far of all Python threads but the main one."""
    others = [thread for thread in threading.enumerate() if thread is not threading.main_thread()]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in others)


def let_threads_finish():
    while True:
        before = background_seconds()
        time.sleep(0.003)
        if background_seconds() - before < 0.0002:
            return


def page_faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def stolen_seconds():
    return getattr(psutil.cpu_times(), "steal", 0.0)


def run_round(contenders, steps):
    """Return whether the host left it alone, each one's figures, and the stray CPU time."""
    stolen, stray, figures = stolen_seconds(), 0.0, {}
    for contender in contenders:
        threads, faults = background_seconds(), page_faults()
        figures[contender] = contender.train(steps), page_faults() - faults
        if contender.recorder:
            threads = background_seconds()
        let_threads_finish()
        stray += background_seconds() - threads
    elapsed = sum(seconds for seconds, _ in figures.values())
    return stolen_seconds() - stolen <= MOST_STOLEN * elapsed, figures, stray


def race(names, workload, rounds, steps, folder):
    """Time one build of the contenders. Return them, and each one's seconds outside its blocks."""
    contenders = [Contender(name, workload, folder) for name in names]
    stray, played = 0.0, 0
    for turn in range(rounds):
        # Reversing every other lap keeps a contender from always following the same one.
        order = rotated(contenders[:: -1 if turn // len(names) % 2 else 1], turn)
        for _ in range(TRIES):
            undisturbed, figures, strayed = run_round(order, steps)
            played, stray = played + 1, stray + strayed
            if undisturbed:
                break
        for contender, (seconds, faults) in figures.items():
            contender.seconds.append(seconds)
            contender.page_faults += faults
    extra = {
        c.name: (c.close() + (stray if c.recorder else 0)) * rounds / played for c in contenders
    }
    if len({contender.loss for contender in contenders}) != 1:
        sys.exit("The contenders' losses differ, so they did not do the same work.")
    for contender in contenders:
        if contender.name == "layerscope":
            check_complete(contender.path, WARM_UP_STEPS + played * steps)
    return contenders, extra


def check_complete(path, steps):
    """A recorder that gave up would look fast."""
    run = layerscope.open_run(path)
    recorded = int(run.steps()["recorded"].sum())
    if recorded != steps or run.meta["gaps"]:
        sys.exit(f"layerscope recorded {recorded} of {steps} steps; gaps: {run.meta['gaps']}")


def rotated(items, turn):
    turn %= len(items)
    return items[turn:] + items[:turn]


def interval(seconds, bare):
    """The 95% interval of the ratio, resampling builds and then paired rounds within them."""
    random = np.random.default_rng(0)
    builds, rounds = bare.shape
    build = random.integers(builds, size=(4000, builds, 1))
    turn = random.integers(rounds, size=(4000, builds, rounds))
    ratios = seconds[build, turn].sum((1, 2)) / bare[build, turn].sum((1, 2))
    return np.percentile(ratios, [2.5, 97.5])


def measure(names, workload, builds, rounds, steps):
    """Print a line for each contender, and return their ratios to the bare step."""
    seconds, extras, faults = defaultdict(list), defaultdict(float), defaultdict(int)
    for build in range(builds):
        with tempfile.TemporaryDirectory() as folder:
            contenders, extra = race(rotated(names, build), workload, rounds, steps, folder)
        for contender in contenders:
            name = contender.name
            seconds[name].append(np.array(contender.seconds) + extra[name] / rounds)
            extras[name] += extra[name]
            faults[name] += contender.page_faults
        del contenders, contender
        gc.collect()

    bare, total_steps, ratios = np.array(seconds["bare"]), builds * rounds * steps, {}
    for name in names:
        own = np.array(seconds[name])
        ratios[name] = own.sum() / bare.sum()
        low, high = interval(own, bare)
        by_build = " ".join(f"{ratio:.3f}" for ratio in own.sum(1) / bare.sum(1))
        print(
            f"  {name:12}{1e3 * own.sum() / total_steps:8.2f}{ratios[name]:8.3f}"
            f"{f'{low:.3f}-{high:.3f}':>15}{extras[name] / bare.sum():9.3f}"
            f"{faults[name] / total_steps:8.0f}{builds * rounds:8}  {by_build}",
            flush=True,
        )
    return ratios


def benchmark(workload, options):
    probe = Contender("bare", workload, "")
    steps = max(1, round(options.block_seconds * 10 / probe.train(10)))
    del probe
    print(f"{workload}: {torch.get_num_threads()} threads, {steps} steps a block")
    print(f"  {'':12} ms/step   ratio   95% interval  outside  faults  rounds  ratio by build")
    ratios, rounds = {}, options.rounds or ROUNDS[workload]
    if fast := [name for name in options.only if name not in (*SLOW, "bare")]:
        builds = min(options.builds, rounds)
        ratios = measure(["bare", *fast], workload, builds, rounds // builds, steps)
    for name in options.only:
        if name in SLOW:
            measure(["bare", name], workload, 1, max(2, rounds // 24), min(steps, 8))

    steady = abs(ratios.get("control", 1) - 1) <= CONTROL_TOLERANCE
    met = ratios.get("layerscope", 0) <= TARGETS.get(workload, np.inf)
    if "control" in ratios:
        verdict = "met" if steady else "MISSED: use more rounds or a quieter machine"
        print(f"  control {ratios['control']:.3f}x, target 1.00 +- {CONTROL_TOLERANCE}: {verdict}")
    is_cheap = True
    if workload == "llama" and {"layerscope", "no_signals"} <= ratios.keys():
        added = ratios["layerscope"] - ratios["no_signals"]
        is_cheap = added <= SIGNALS_TARGET
        verdict = "met" if is_cheap else "MISSED"
        print(f"  signals {added:+.3f}, target {SIGNALS_TARGET}: {verdict}")
    if "layerscope" in ratios and workload in TARGETS:
        verdict = ("met" if met else "MISSED") + ("" if steady else ", but the control is off")
        print(f"  layerscope {ratios['layerscope']:.3f}x, target {TARGETS[workload]}x: {verdict}")
    return steady and met and is_cheap


def fix_heap():
    """Stop glibc from handing memory back, which costs whoever next faults it in."""
    trim_threshold, mmap_threshold = -1, -3
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 2**31 - 1)
    libc.mallopt(mmap_threshold, 32 << 20)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="'outside' is the part of the ratio due to closing and stray background work.\n"
        "'faults' are page faults a step: if they differ much, try --fixed-heap.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--workload", choices=ROUNDS, help="default: all")
    parser.add_argument("--rounds", type=int, help=f"over all builds; default: {ROUNDS}")
    parser.add_argument("--builds", type=int, default=3)
    parser.add_argument("--block-seconds", type=float, default=0.05)
    parser.add_argument("--only", nargs="+", default=[*RECORDERS], metavar="NAMES")
    parser.add_argument("--fixed-heap", action="store_true", help=fix_heap.__doc__)
    options = parser.parse_args()
    options.only = [name for names in options.only for name in names.split(",")]
    if not set(options.only) <= set(RECORDERS):
        parser.error(f"--only takes: {', '.join(RECORDERS)}")
    if options.fixed_heap:
        fix_heap()
    chosen = [options.workload] if options.workload else ROUNDS
    verdicts = [benchmark(workload, options) for workload in chosen]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
