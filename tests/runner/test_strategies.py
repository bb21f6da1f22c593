"""The execution strategies, in processes of their own, since they need logical CPUs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.paths import ROOT

pytestmark = pytest.mark.tensorflow

HERE = Path(__file__).parent


def run(*arguments, **variables):
    inherited = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
    path = os.pathsep.join([str(HERE), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    variables = inherited | variables | {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, *arguments]
    done = subprocess.run(
        command, cwd=ROOT, env=variables, capture_output=True, text=True, check=False, timeout=1800
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stderr


@pytest.mark.slow
def test_both_strategies(tmp_path):
    log = run(HERE / "strategy_kills.py", tmp_path)
    # Nothing asked for logical CPUs in that process.
    assert "Pipeline: 'hidden' on /device:CPU:0; 'head' on /device:CPU:1" in log
    assert "Streaming the weights from /device:CPU:0 to /device:CPU:1" in log
    assert "Warning:" not in log
    cases = "-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / "strategy_cases.py"
    run(*cases, "--basetemp", tmp_path / "cases", KILLED=str(tmp_path))


@pytest.mark.parametrize(
    ("sizes", "count", "stages"),
    [
        ([10, 10, 10, 10], 2, [0, 0, 1, 1]),
        ([30, 10, 10, 10], 2, [0, 1, 1, 1]),
        ([1000, 1, 1], 3, [0, 1, 2]),
        ([1, 1, 1, 1000], 3, [0, 0, 1, 2]),
        ([5, 5], 4, [0, 1]),
        ([], 2, []),
    ],
)
def test_stages_are_of_similar_size_and_never_empty(sizes, count, stages):
    from layerscope.runner._strategies.pipeline import stages_of

    assert stages_of(sizes, count) == stages
