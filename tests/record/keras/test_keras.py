"""Reports each case of `keras_cases.py` and `keras_safety_cases.py` on each backend of Keras."""

from pathlib import Path

import pytest

from tests.support.child_pytest import cases_in, report_case

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("case", cases_in(*sorted(Path(__file__).parent.glob("*_cases.py"))))
@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_keras(backend, case, request):
    # Optimising would take a third of the time. tests/record/every_framework keeps XLA's defaults.
    quick = {"XLA_FLAGS": "--xla_backend_optimization_level=0"} if backend == "jax" else {}
    report_case(request, {"KERAS_BACKEND": backend, **quick})
