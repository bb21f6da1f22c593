"""Trains the digits under each strategy, in a process that is killed as it saves step 40."""

import importlib
import os
import signal
import sys

from layerscope import runner
from tests.support.paths import ROOT

DIGITS = ROOT / "examples" / "digits"
replace = os.replace


def replace_or_die(source, target):
    if str(target).endswith("ckpt-40.index"):
        os.kill(os.getpid(), signal.SIGKILL)
    replace(source, target)


# Both forks share the slow imports. TensorFlow starts its threads only with its first operation.
for module in ("keras", "sklearn.datasets", "sklearn.model_selection"):
    importlib.import_module(module)
for strategy in ("pipeline", "weight_streaming"):
    if not (child := os.fork()):
        os.replace = replace_or_die
        options = {"micro_batches": 2, "save_checkpoints_steps": 20, "mode": "train"}
        options |= {"execution_strategy": strategy, "model_dir": f"{sys.argv[1]}/{strategy}"}
        runner.train(f"{DIGITS / 'model.py'}:Digits", DIGITS / "params.yaml", **options)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
