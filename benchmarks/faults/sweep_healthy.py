"""Healthy runs, drawn at random. Each seed draws other runs."""

from functools import partial

from benchmarks.faults.case import CASES, Case
from benchmarks.faults.sweep_training import Training, learns, plans


def healthy(name, attach):
    plan = next(plan for plan in plans(name) if learns(Training(plan).run()))
    Training(plan).run(attach)


for name in (f"drawn_healthy_{index}" for index in range(60)):
    CASES.append(Case(name, "sweep", (), (), None, partial(healthy, name)))
