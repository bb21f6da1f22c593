"""What recording every step costs under inductor, by the method of overhead.py."""

import argparse
import sys
import tempfile
from pathlib import Path

import torch

import layerscope
from benchmarks import workloads
from benchmarks._race import conclude, race, report
from benchmarks.overhead import FLUSH_PERIOD, RECORDERS, Contender, fix_heap

TARGET = 1.10
NAMES = ("bare", "control", "layerscope")


class CompiledContender(Contender):
    def __init__(self, name, folder):
        self.name, self.path = name, Path(folder) / name
        model, optimizer, self.step = workloads.gpt()
        model.compile(fullgraph=True)
        self.recorder = RECORDERS[name] and RECORDERS[name](model, optimizer, self.path)
        self.unflushed = FLUSH_PERIOD


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="after compiling")
    parser.add_argument("--fixed-heap", action="store_true", help=fix_heap.__doc__)
    options = parser.parse_args()
    if options.fixed_heap:
        fix_heap()
    print(f"gpt under inductor: {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as folder:
        contenders = [CompiledContender(name, folder) for name in NAMES]
        for contender in contenders:
            print(
                f"  {contender.name:12}{contender.train(1):8.1f} s for the first step", flush=True
            )
        with torch.compiler.set_stance("fail_on_recompile"):
            rows = race(contenders, options.seconds, 1)
        if layerscope.open_run(contenders[-1].path).stats("activation_grad", "blocks.0.up").empty:
            sys.exit("The compiled layers were not recorded.")
    bare, _, recorded = (contender.loss for contender in contenders)
    print(f"  last loss: {bare!r} bare, {recorded!r} recorded")
    conclude(report(rows, 1), TARGET)


if __name__ == "__main__":
    main()
