"""Runs the kernel's tests in processes that have Triton, which this one must not load.

Triton beside TensorFlow can crash, and it changes what `torch.compile` does.
"""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.paths import ROOT

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
TRITON = Path(os.environ.get("LAYERSCOPE_TEST_TRITON", ROOT / ".tools" / "triton"))


def run_with_triton(file, **variables):
    if not (TRITON.is_dir() or find_spec("triton")):
        required = os.environ.get("CI") and sys.platform == "linux"
        (pytest.fail if required else pytest.skip)(
            "needs Triton: run make .tools/triton/.installed"
        )
    path = os.pathsep.join([str(TRITON), *filter(None, [os.environ.get("PYTHONPATH")])])
    inherited = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
    variables |= {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / file]
    done = subprocess.run(
        command, cwd=ROOT, env=inherited | variables, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("file", ["interpreted_figures.py", "interpreted_training.py"])
def test_under_tritons_interpreter(file):
    run_with_triton(file, TRITON_INTERPRET="1", LAYERSCOPE_DEVICE_PATH="1")


def test_compiled_for_gpus(tmp_path):
    run_with_triton("compiled.py", TRITON_CACHE_DIR=str(tmp_path))
