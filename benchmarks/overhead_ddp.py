"""What recording every step costs under DDP: `workloads.gpt` on two gloo ranks of one thread each.

The contenders take turns as in overhead.py, both ranks in step. A block lasts until the slower
rank is done, and the recorder is charged for the slower rank's threads and closing too.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import layerscope
from benchmarks import _race, overhead, workloads

TARGET = 1.08
RANKS = 2
NAMES = ("bare", "control", "layerscope")
STEPS = 1


class Contender(overhead.Contender):
    def __init__(self, name, folder):
        self.name, self.path = name, Path(folder) / name
        model, optimizer, self.step = workloads.gpt(wrap=DistributedDataParallel)
        self.recorder = overhead.RECORDERS[name] and overhead.RECORDERS[name](
            model, optimizer, self.path
        )
        self.unflushed = overhead.FLUSH_PERIOD
        self.train(overhead.WARM_UP_STEPS)

    def train(self, steps):
        dist.barrier()
        return super().train(steps)


def on_slower_rank(*figures):
    figures = torch.tensor(figures, dtype=torch.float64)
    dist.all_reduce(figures, dist.ReduceOp.MAX)
    return figures.tolist()


def race(contenders, seconds):
    times = {contender.name: [] for contender in contenders}
    deadline, turn, played, stray, over = time.perf_counter() + seconds, 0, 0, 0.0, False
    while not over or turn % len(contenders):
        order = overhead.rotated(contenders[:: -1 if turn // len(contenders) % 2 else 1], turn)
        for _ in range(overhead.TRIES):
            undisturbed, figures, strayed = overhead.run_round(order, STEPS)
            disturbed, over, strayed, *taken = on_slower_rank(
                not undisturbed,
                time.perf_counter() > deadline,
                strayed,
                *(figures[contender][0] for contender in contenders),
            )
            played, stray = played + 1, stray + strayed
            if not disturbed:
                break
        turn += 1
        for contender, block in zip(contenders, taken, strict=True):
            times[contender.name].append(block)
    if len({contender.loss for contender in contenders}) != 1:
        sys.exit("The contenders' losses differ, so they did not do the same work.")
    rows = {name: np.array([taken]) for name, taken in times.items()}
    for contender in contenders:
        if contender.recorder:
            rows[contender.name] += (on_slower_rank(contender.close())[0] + stray) / played
            overhead.check_complete(contender.path, overhead.WARM_UP_STEPS + played * STEPS)
            if missing := layerscope.open_run(contender.path).meta["missing_ranks"]:
                sys.exit(f"Some ranks did not record every step: {missing}")
    return rows


def be_rank(rank, folder, seconds):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", world_size=RANKS, rank=rank)
    rows = race([Contender(name, folder) for name in NAMES], seconds)
    dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        np.savez(Path(folder) / "rows.npz", **rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=100)
    seconds = parser.parse_args().seconds
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    print(f"gpt under DDP, {RANKS} ranks of one thread", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(be_rank, (folder, seconds), RANKS)
        rows = dict(np.load(Path(folder) / "rows.npz"))
    _race.conclude(_race.report(rows, STEPS), TARGET)


if __name__ == "__main__":
    main()
