"""Reports each case of `shared_cases.py` for each way of training."""

from pathlib import Path

import pytest

from tests.record.every_framework.suite import DRIVERS
from tests.support.child_pytest import cases_in, report_case

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
# These share their driver's process, since starting one takes longer than they do.
OWN_CASES = {"keras-2-tensorflow": [HERE / "keras_2_cases.py"]}


@pytest.mark.parametrize(
    ("driver", "case"),
    [
        pytest.param(driver, *case.values, id=f"{driver}-{case.id}")
        for driver in DRIVERS
        for case in cases_in(HERE / "shared_cases.py", *OWN_CASES.get(driver, ()))
    ],
)
def test_shared(driver, case, request):
    report_case(request, {"DRIVER": driver, **DRIVERS[driver][2]})


@pytest.mark.parametrize("case", cases_in(HERE / "side_by_side_cases.py"))
def test_side_by_side(case, request):
    report_case(request, {"KERAS_BACKEND": "jax"})
