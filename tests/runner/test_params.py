"""Params as people type them, and those that are refused."""

import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from layerscope import LayerscopeError
from layerscope._cli import app
from layerscope.runner._predictions import write_batches
from layerscope.runner._settings import resolve_settings

GOOD = "train_input: {}\nrunconfig:\n  max_steps: 5\n"


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("x: 1e-3", 0.001),
        ("x: '0.10'", 0.1),
        ('x: "32"', 32),
        ("x: 1e3", 1000),
        ("x: 10_000", 10000),
        ("x: 1.0", 1.0),
        ("x: 007", "007"),
        ("x: 2024_01", "2024_01"),
        ("x: 123e456", "123e456"),
        ("x: False", False),
        ("x: null", None),
        ("x: [1, 2e-1, relu]", [1, 0.2, "relu"]),
        ("data_dir: 2024", "2024"),
    ],
)
def test_values_mean_what_they_seem_to(tmp_path, line, value):
    (tmp_path / "p.yaml").write_text(f"{GOOD}model:\n  {line}\n", "utf-8-sig", newline="\r\n")
    [found] = resolve_settings(tmp_path / "p.yaml", {}).params["model"].values()
    assert repr(found) == repr(value)


def test_overrides_win_and_leave_the_dict_alone(params_file):
    settings = resolve_settings(params_file, {"max_steps": "1e2", "model.inner.depth": "2"})
    assert settings.params["runconfig"]["max_steps"] == 100
    assert settings.params["model"] == {"width": 6, "inner": {"depth": 2}}
    given = {"train_input": {}, "runconfig": {"max_steps": 1}}
    params = resolve_settings(given, {"max_steps": 2}).params
    assert given["runconfig"] == {"max_steps": 1}
    with pytest.raises(LayerscopeError, match="no section 'optimizer'"):
        params["optimizer"]


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("train_input: {}\n", [], "no section 'runconfig'"),
        ("train_input: {}\nrunconfig:\n", [], "needs runconfig.max_steps"),
        (GOOD.replace("train_input", "train_inptu"), [], "Is 'train_inptu' meant"),
        (GOOD, ["--mode", "eval"], "no section 'eval_input'"),
        (GOOD + "model: 3\n", [], "section model must hold"),
        (GOOD.replace("5", "many"), [], "runconfig.max_steps cannot be 'many'"),
        (GOOD, ["--max-steps", "2.5"], "runconfig.max_steps cannot be '2.5'"),
        (GOOD + "  mode: trian\n", [], "Did you mean 'train'?"),
        (GOOD + "  tf_random_sed: 1\n", [], "Did you mean 'tf_random_seed'?"),
        (GOOD + "  cs_ip: 127.0.0.1\n", [], "cs_ip needs Cerebras hardware"),
        (GOOD, ["--execution_strategy", "pipelin"], "pipeline"),
        (GOOD, ["--execution-strategy", "pipeline", "--micro_batches", "0"], "micro_batches"),
        (GOOD, ["--set", "width"], "SECTION.KEY=VALUE"),
        (GOOD, ["--set", "model.sizes=[1, 2"], "not a YAML list or mapping"),
        (GOOD, ["--set", "recording.evry=2"], "Did you mean 'every'?"),
        (GOOD, ["--model", "nowhere.py:Net"], "no file nowhere.py"),
        (GOOD, ["--model", "Net"], "module:Class"),
    ],
)
def test_bad_params_are_one_line_and_leave_no_folder(tmp_path, monkeypatch, text, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.yaml").write_text(text)
    result = CliRunner().invoke(app, ["train", "--params", "p.yaml", "--model", "a:B", *flags])
    [line] = result.stderr.splitlines()
    assert result.exit_code == 2 and message in line
    assert [file.name for file in tmp_path.iterdir()] == ["p.yaml"]


@pytest.mark.parametrize("config", ["{", "[]", '{"cluster": {"worker": ["127.0.0.1:1"]}}'])
def test_a_bad_tf_config_is_named(params_file, config):
    arguments = ["train", "--params", str(params_file), "--model", "a:B"]
    result = CliRunner().invoke(app, arguments, env={"TF_CONFIG": config})
    assert result.exit_code == 2 and "TF_CONFIG must be" in result.stderr


@pytest.mark.slow
def test_checking_params_loads_no_framework(params_file):
    command = [sys.executable, "-X", "importtime", "-m", "layerscope", "train", "--mode", "x"]
    command += ["--params", params_file, "--model", "a:B"]
    done = subprocess.run(command, capture_output=True, text=True)
    modules = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 2 and "pydantic" in modules
    assert not modules & {"tensorflow", "keras"}


def test_predictions_of_another_shape_start_another_file(tmp_path):
    batches = [np.zeros((2, 3)), np.ones((1, 3)), np.ones((2, 4))]
    files = write_batches(batches, tmp_path)
    assert [np.load(file)["outputs"].shape for file in sorted(files)] == [(3, 3), (2, 4)]
    assert write_batches(batches[:1], tmp_path) == [str(file) for file in tmp_path.iterdir()]
