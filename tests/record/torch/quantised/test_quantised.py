"""Runs the tests that need bitsandbytes, torchao and PEFT, in a process that has them."""

from pathlib import Path

import pytest

from tests.support.child_tests import run_tests_with

HERE = Path(__file__).parent
VARIABLES = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@pytest.mark.slow
@pytest.mark.parametrize("file", ["weights.py", "fine_tuning.py"])
def test_with_the_real_libraries(file):
    run_tests_with("stacks", HERE / file, **VARIABLES)
