import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from frameworks.suite import CHECKS, DRIVERS


@pytest.mark.parametrize("driver", DRIVERS)
def test_the_shared_checks(driver, tmp_path):
    environment = os.environ | DRIVERS[driver][2] | {"PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-m", "frameworks.suite", driver, tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = json.loads((tmp_path / "results.json").read_text())
    assert list(results) == CHECKS
    failures = [text for text in results.values() if text]
    assert not failures, "\n".join(failures)
