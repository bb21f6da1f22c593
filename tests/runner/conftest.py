import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PARAMS = """\
train_input: {}
eval_input:
model:
  width: "6"
optimizer:
  rate: 1e-1
runconfig:
  max_steps: 20
  save_checkpoints_steps: 5
  keep_checkpoint_max: 3
  tf_random_seed: 3
"""


@pytest.fixture(scope="session")
def params_file(tmp_path_factory):
    """As Notepad saves it."""
    file = tmp_path_factory.mktemp("params") / "params.yaml"
    file.write_text(PARAMS, encoding="utf-8-sig", newline="\r\n")
    return file


@pytest.fixture(scope="session")
def model_named():
    return lambda name: f"{HERE / 'runner_models.py'}:{name}"


@pytest.fixture
def start(params_file):
    """Start `layerscope train` in a process of its own."""
    processes = []

    def start(model, folder, *flags, **environment):
        command = [sys.executable, "-P", "-m", "layerscope", "train", "--params", params_file]
        command += ["--json", "--model", model, "--model_dir", folder, *flags]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen(command, cwd=HERE, env=os.environ | environment, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()
