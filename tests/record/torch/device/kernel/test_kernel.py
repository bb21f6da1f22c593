"""Runs the kernel's tests in processes that have Triton."""

from pathlib import Path

import pytest

from tests.support.child_tests import run_tests_with

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent


@pytest.mark.parametrize("file", ["interpreted_figures.py", "interpreted_training.py"])
def test_under_tritons_interpreter(file):
    run_tests_with("triton", HERE / file, TRITON_INTERPRET="1", LAYERSCOPE_DEVICE_PATH="1")


def test_compiled_for_gpus(tmp_path):
    run_tests_with("triton", HERE / "compiled.py", TRITON_CACHE_DIR=str(tmp_path))
