"""Scores `diagnose` on runs with planted faults, and on healthy ones.

A faulty run is right if the first finding has a right kind, layer and onset. A healthy run is
right if it has no finding above info.
"""

import argparse
import importlib
import pkgutil
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import layerscope
from benchmarks import faults
from benchmarks.faults.case import CASES

TARGETS = {"open": 0.95}
OTHER_TARGET = 0.85


def load_cases():
    for module in pkgutil.iter_modules(faults.__path__):
        if not module.name.startswith("_"):
            importlib.import_module(f"{faults.__name__}.{module.name}")
    return CASES


def record(case, seed, path, **options):
    recorders = []

    def attach(model, optimizer):
        recorders.append(layerscope.watch(model, optimizer, path=path, **options))
        return recorders[0]

    try:
        case.train(attach, seed)
    except BaseException:
        shutil.rmtree(path, ignore_errors=True)
        raise
    finally:
        for recorder in recorders:
            recorder.close()


def score(cases, seeds, folder):
    right, total = Counter(), Counter()
    for case in cases:
        # The open cases' onsets were labelled for one seed.
        for seed in seeds or ([0] if case.group == "open" else [0, 1, 2]):
            path = Path(folder, f"{case.name}-{seed}")
            if not path.exists():
                record(case, seed, path)
            findings = layerscope.diagnose(path)
            key = case.group, bool(case.kinds)
            total[key] += 1
            right[key] += case.is_right(findings)
            if not case.is_right(findings):
                found = [(f.kind, f.layer, f.step) for f in findings if f.severity != "info"]
                wanted = (case.kinds, case.layers[:4], case.steps) if case.kinds else "healthy"
                print(f"wrong: {path.name}: {found}, not {wanted}", flush=True)
    met = True
    for group in sorted({group for group, _ in total}):
        alarms = total[group, False] - right[group, False]
        found, faulty = right[group, True], total[group, True]
        print(
            f"{group}: {found} of {faulty} faulty runs right; "
            f"{alarms} of {total[group, False]} healthy runs raise an alarm"
        )
        met &= alarms == 0 and found >= TARGETS.get(group, OTHER_TARGET) * faulty
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="cases or groups; default: all")
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--keep", help="a folder in which runs are kept, and not recorded again")
    options = parser.parse_args()
    cases = [c for c in load_cases() if not options.names or {c.name, c.group} & {*options.names}]
    if not cases:
        parser.error("no case or group has such a name")
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not score(cases, options.seeds, options.keep or folder))


if __name__ == "__main__":
    main()
