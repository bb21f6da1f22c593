"""Runs a file of tests in a process that has libraries which the main test process must not load.

Triton beside TensorFlow can crash, and it changes what `torch.compile` does. DeepSpeed, PEFT and
the quantisers patch PyTorch, and Transformers imports them as soon as it finds them. Trainers log
to the experiment trackers that they find. So `make test` installs them all in folders of their own.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.paths import ROOT


def environment_with(tools):
    """Return the variables of a process that sees ``.tools/<tools>``, or skip without that."""
    folder = Path(os.environ.get(f"LAYERSCOPE_TEST_{tools.upper()}", ROOT / ".tools" / tools))
    if not folder.is_dir() or sys.platform != "linux":
        required = os.environ.get("CI") and sys.platform == "linux"
        (pytest.fail if required else pytest.skip)(
            f"needs Linux and: make .tools/{tools}/.installed"
        )
    inherited = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
    path = os.pathsep.join([str(folder), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    return inherited | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}


def run_tests_with(tools, file, **variables):
    """Run the tests of a file, which is not named ``test_*`` so that nothing else collects it."""
    variables = environment_with(tools) | variables | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", file]
    done = subprocess.run(
        command, cwd=ROOT, env=variables, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
