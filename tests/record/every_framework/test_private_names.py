"""A private name of Keras, TensorFlow or JAX that has gone turns off only its own feature."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

pytestmark = pytest.mark.slow

# What these trainings have no use for, and so must not be warned about.
UNUSED = (
    *("LossScaleOptimizer", "stop at a NaN", "MultiSteps", "Adam's RMS", "on an accelerator"),
    "variables in its file",
)


@pytest.mark.parametrize(
    ("driver", "variant", "backend"),
    [
        *(("keras_fit", {}, backend) for backend in ("tensorflow", "jax", "torch")),
        ("tensorflow_tape", "function", "tensorflow"),
        ("jax_loop", "linen", "jax"),
    ],
)
def test_the_training_goes_on_and_what_is_recorded_is_right(driver, variant, backend):
    environment = {"KERAS_BACKEND": backend, "PYTHONPATH": os.pathsep.join(_paths())}
    command = [
        sys.executable,
        "-m",
        "tests.record.every_framework.without_names",
        driver,
        json.dumps(variant),
    ]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    whole, *others = map(json.loads, done.stdout.splitlines())
    assert whole["rows"] and not whole["warned"]
    assert len(others) > 4
    unused = (*UNUSED, "validation's logs", "the loop") if driver == "tensorflow_tape" else UNUSED
    for each in others:
        off = each["off"]
        assert off and each["same"] and not each["gaps"], each
        assert [row for row in each["rows"] if row not in whole["rows"]] == [], off
        if any(words in off[0] for words in unused):
            assert (each["rows"], each["warned"]) == (whole["rows"], []), off
        else:
            assert off[0] in [entry["what"] for entry in each["unobserved"]], each
            assert sum(f"record {off[0]}," in message for message in each["warned"]) == 1, each


def _paths():
    return [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
