"""`layerscope train` in real processes: killed, resumed and distributed."""

import json
import re
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

import layerscope
from layerscope import runner
from layerscope._cli import app
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow

DIGITS = ROOT / "examples" / "digits"


def finish(process):
    out, err = process.communicate(timeout=900)
    assert process.returncode == 0, err
    assert "warning:" not in err
    return json.loads(out)


def run_here(model, params, folder, *flags):
    """The same command in this process, which spares a start of TensorFlow."""
    command = ["train", "--json", "--model", model, "--params", params, "--model_dir", folder]
    done = CliRunner().invoke(app, [*map(str, command), *flags])
    assert done.exit_code == 0 and "warning:" not in done.stderr, done.output
    return json.loads(done.stdout)


def test_the_example_classifies_digits(tmp_path):
    result = run_here(f"{DIGITS / 'model.py'}:Digits", DIGITS / "params.yaml", tmp_path)
    assert result["metrics"]["accuracy"] >= 0.95
    run = layerscope.open_run(result["run"])
    assert (run.meta["status"], run.meta["gaps"]) == ("finished", [])
    assert [finding for finding in layerscope.diagnose(run) if finding.severity != "info"] == []


def test_a_killed_training_ends_as_an_uninterrupted_one(start, params_file, model_named, tmp_path):
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    mixed = "--set", "model.mixed_precision=true"
    killed = start("runner_models:Killed", cut, *mixed)
    run_here(model_named("Noisy"), params_file, whole, *mixed)
    _, err = killed.communicate(timeout=900)
    assert killed.returncode == -signal.SIGKILL, err
    assert [file.suffix for file in cut.glob("model.ckpt-15.*")] == [".data-00000-of-00001"]
    assert run_here(model_named("Noisy"), params_file, cut, *mixed)["step"] == 20
    assert "Resuming from step 10" in (cut / "run.log").read_text()

    ours, theirs = layerscope.load(cut), layerscope.load(whole)
    assert {"gain", "batch_normalization/moving_mean", "optimizer/dynamic_scale"} <= set(ours)
    assert ours["batch_normalization/moving_mean"].any()
    assert {k: v.tobytes() for k, v in ours.items()} == {k: v.tobytes() for k, v in theirs.items()}
    assert {file.name for file in cut.iterdir()} == {file.name for file in whole.iterdir()}
    for part, status in (("", 0), ("run", 0), ("model.ckpt-15", 1)):
        other = whole if status else whole / part
        compared = CliRunner().invoke(app, ["compare", str(cut / part), str(other)])
        assert compared.exit_code == status, compared.output

    runs = [layerscope.open_run(folder / "run") for folder in (cut, whole)]
    assert [attempt["start_step"] for attempt in runs[0].meta["attempts"]] == [0, 10]
    rows = [run.stats(kind="grad", name="head/kernel") for run in runs]
    assert list(rows[0]["step"]) == list(range(20))
    np.testing.assert_array_equal(rows[0]["norm"], rows[1]["norm"])
    assert set(runs[0].stats(kind="activation", name="dense")["dtype"]) == {"float16"}


@pytest.fixture(scope="module")
def alone(params_file, model_named, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return runner.train(
        model_named("Penalised"), params_file, model_dir=folder, mode="train_and_eval"
    )


def assert_trained_alike(result, alone):
    assert result["metrics"] == pytest.approx(alone.metrics, rel=1e-4)
    ours, theirs = layerscope.load(result["checkpoint"]), layerscope.load(alone.checkpoint)
    for name in theirs.keys() - {"optimizer/iteration"}:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-4, atol=1e-6, err_msg=name)
    runs = [layerscope.open_run(path) for path in (result["run"], alone.run)]
    assert (runs[0].meta["status"], runs[0].meta["gaps"]) == ("finished", [])
    rows = [run.stats(kind="grad").sort_values(["step", "name"]) for run in runs]
    assert len(rows[0]) == 20 * 4
    for column in ("norm", "mean", "min", "max"):
        np.testing.assert_allclose(rows[0][column], rows[1][column], rtol=1e-4, atol=1e-6)
    scalars = [run.scalars().pivot(index="step", columns="name")["value"] for run in runs]
    for name in ("loss", "summary/loss", "top", "branch"):
        np.testing.assert_allclose(scalars[0][name], scalars[1][name], rtol=1e-4, atol=1e-6)


def test_two_workers_match_one_process(start, alone, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in (a, b)]}
    tasks = [{"cluster": cluster, "task": {"type": "worker", "index": index}} for index in (0, 1)]
    # The second has a folder of its own, to show that it writes nothing.
    workers = [
        start(
            "runner_models:Penalised",
            folder,
            "--mode",
            "train_and_eval",
            TF_CONFIG=json.dumps(task),
        )
        for folder, task in zip((tmp_path / "chief", tmp_path / "other"), tasks, strict=True)
    ]
    chief, _ = map(finish, workers)
    assert "replicas 2" in (tmp_path / "chief" / "run.log").read_text()
    assert not (tmp_path / "other").exists()
    assert_trained_alike(chief, alone)


def test_three_devices_with_a_scaled_loss_match_one(start, alone, tmp_path):
    flags = "--mode", "train_and_eval", "--set", "optimizer.scaled=true", "--set", "model.adds=body"
    result = finish(start("runner_devices:Penalised", tmp_path, *flags))
    assert "replicas 3" in (tmp_path / "run.log").read_text()
    assert_trained_alike(result, alone)


def test_each_replica_drops_other_units_in_each_step_and_resumes_exactly(params_file, tmp_path):
    script = (
        "import sys, runner_devices\nfrom layerscope.runner import train\n"
        "for folder, steps in ('whole', 2), ('cut', 1), ('cut', 2):\n"
        "    folder = f'{sys.argv[2]}/{folder}'\n"
        "    train(runner_devices.Dropping, sys.argv[1], model_dir=folder, max_steps=steps)"
    )
    command = [sys.executable, "-c", script, params_file, tmp_path]
    done = subprocess.run(command, cwd=ROOT / "tests" / "runner", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    masks = re.findall(r"kept \[([02 ]+)\]", done.stderr)
    # Three sources of masks, on three replicas, in two steps.
    assert len(masks) == 36 and len(set(masks[:18])) == 18
    assert set(masks[18:]) == set(masks[:18])
