import os
import subprocess
import sys

import pytest

import layerscope
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow

EXAMPLES = sorted((ROOT / "examples").glob("*.py"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_records_a_run(example, tmp_path):
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    command = [sys.executable, example]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    runs = layerscope.list_runs(tmp_path)
    if example.stem == "torch_sweep":
        broken = runs.dropna(subset="finding")
        assert (len(runs), sorted(broken["lr"])) == (12, [1e-8, 1e-7, 0.3, 1, 3])
    else:
        assert len(runs) == 1
    run = layerscope.open_run(runs["path"][0])
    kinds = {"weight", "grad", "update", "activation", "activation_grad"}
    assert kinds <= set(run.stats(steps=0)["kind"])
    assert "loss" in set(run.scalars()["name"])
    assert (run.meta["status"], run.meta["gaps"]) == ("finished", [])
