"""A training run, healthy or with one planted fault. Labels are model-labelled, by construction.

Steps count from 0, and one that a GradScaler skips counts too. For a gradual fault, the onset's
range runs from its cause until it is unmistakable.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

CASES = []
_seed = 0


@dataclass(frozen=True)
class Case:
    """Any of `kinds` is right, and none means healthy. No `layers` means the whole model."""

    name: str
    group: str
    kinds: tuple[str, ...]
    layers: tuple[str, ...]
    steps: tuple[int, int] | None
    run: Callable

    def train(self, attach, with_seed=0):
        global _seed
        _seed, threads = with_seed, torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(with_seed)
                self.run(attach)
        finally:
            torch.set_num_threads(threads)

    def is_right(self, findings):
        faults = [finding for finding in findings if finding.severity != "info"]
        if not (self.kinds and faults):
            return not (self.kinds or faults)
        first = faults[0]
        return (
            first.kind in self.kinds
            and (not self.layers or first.layer in self.layers)
            and first.step is not None
            and self.steps[0] <= first.step <= self.steps[1]
        )


def seed():
    return _seed


def case(*kinds, layers=(), steps=None):
    def register(run):
        group = run.__module__.rpartition(".")[2].partition("_")[0]
        CASES.append(Case(run.__name__, group, kinds, layers, steps, run))
        return run

    return register
