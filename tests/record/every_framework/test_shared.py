"""Reports each case of `shared_cases.py` for each way of training."""

from pathlib import Path

import pytest

from tests.record.every_framework.suite import DRIVERS
from tests.support.child_pytest import cases_in, report_case

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("case", cases_in(Path(__file__).with_name("shared_cases.py")))
@pytest.mark.parametrize("driver", DRIVERS)
def test_shared(driver, case, request):
    report_case(request, {"DRIVER": driver, **DRIVERS[driver][2]})


@pytest.mark.parametrize("case", cases_in(Path(__file__).with_name("side_by_side_cases.py")))
def test_side_by_side(case, request):
    report_case(request, {"KERAS_BACKEND": "jax"})
