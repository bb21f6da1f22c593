from pathlib import Path

import pytest

from tests.support.child_tests import run_tests_with


@pytest.mark.slow
def test_with_the_real_libraries():
    run_tests_with("stacks", Path(__file__).with_name("with_libraries.py"))
