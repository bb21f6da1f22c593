"""The rules on runs whose first steps are all recorded, and then only every eighth."""

import pytest

import layerscope
from benchmarks.faults import hard_faulty, hard_healthy, open_faulty  # noqa: F401
from benchmarks.faults.__main__ import record
from benchmarks.faults.case import CASES
from layerscope._record.budget import CostMeter


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["bad_bias_restored", "tanh_weights_blown_up", "dqn_with_target_net"]
)
def test_a_budget_leaves_the_verdict_as_it_is(name, tmp_path, monkeypatch):
    monkeypatch.setattr(CostMeter, "add", lambda self, _: setattr(self, "stride", 8))
    case = next(case for case in CASES if case.name == name)
    record(case, 0, path := tmp_path / "run", budget=0.05, quiet=True)
    assert case.is_right(layerscope.diagnose(path))
