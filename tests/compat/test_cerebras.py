"""Cerebras's common.tf names, against TensorFlow's own reader and writer."""

import argparse
import datetime
import logging
import random
import re
import runpy
import sys

import numpy as np
import pytest
import tensorflow as tf
import yaml
from typer.testing import CliRunner

import layerscope
from layerscope._cli import app
from layerscope.compat import cerebras
from layerscope.compat.cerebras import appliance_utils, run_utils
from layerscope.compat.cerebras.TFBaseModel import TFBaseModel
from layerscope.runner._randomness import isolated_global_state

PARAMS = """\
train_input: {batch_size: 4}
eval_input: {batch_size: 4}
optimizer: {learning_rate: 1e-1}
runconfig: {max_steps: 100, eval_steps: -1, cs_ip: null}
"""
LINE = """
import keras
import tensorflow as tf
from layerscope.compat.cerebras import TFBaseModel

class Line(TFBaseModel):
    def __init__(self, params):
        super().__init__(mixed_precision=False)
        self.rate = params["optimizer"]["learning_rate"]
        self.fit = keras.layers.Dense(1, name="fit")

    def build_model(self, features, mode):
        return self.fit(features)

    def build_total_loss(self, model_outputs, features, labels, mode):
        return tf.reduce_mean((model_outputs - labels) ** 2)

    def build_train_ops(self, total_loss):
        return keras.optimizers.SGD(self.rate)

    def build_eval_metric_ops(self, model_outputs, labels, features=None):
        return {"error": tf.abs(model_outputs - labels)}

def eval_input_fn(params):
    x = tf.constant([[-2.0], [-1.0], [1.0], [2.0]])
    return tf.data.Dataset.from_tensor_slices((x, 3 * x + 1)).batch(4)

def train_input_fn(params):
    return eval_input_fn(params).repeat()
"""


@pytest.fixture
def line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("K8S_CS_IP", raising=False)
    (tmp_path / "p.yaml").write_text(PARAMS)
    (tmp_path / "line.py").write_text(LINE)
    return runpy.run_path("line.py")


def run_appliance(line, monkeypatch, *flags, model_fn=None, **options):
    monkeypatch.setattr(sys, "argv", ["run.py", "--params", "p.yaml", *flags])
    inputs = line["train_input_fn"], line["eval_input_fn"]
    return appliance_utils.run_appliance(model_fn or line["Line"], *inputs, ["pipeline"], **options)


def test_the_class_has_both_import_paths_and_four_abstract_steps():
    assert cerebras.TFBaseModel is TFBaseModel
    with pytest.raises(TypeError, match="build_total_loss"):
        TFBaseModel()


@pytest.mark.slow
def test_run_appliance_trains_here_and_the_command_goes_on(line, monkeypatch, tmp_path):
    run_utils.dict_to_checkpoint(
        {"fit/kernel": np.array([[3.0]]), "fit/bias": np.array([1e6])}, "start/old.ckpt"
    )

    def defaults(params):
        settings = run_utils.create_warm_start_settings(params["runconfig"], "bia")
        assert settings.ckpt_to_initialize_from == "start/old.ckpt"
        assert re.match(settings.vars_to_warm_start, "fit/kernel")
        assert not re.match(settings.vars_to_warm_start, "fit/bias")

    flags = "-m", "train_and_eval", "--max_steps", "10", "--checkpoint_path", "start/old.ckpt"
    result = run_appliance(line, monkeypatch, *flags, default_params_fn=defaults)
    assert result.model_dir == str(tmp_path / "model_dir")
    # The kernel starts right. Each step takes a fifth off the error of the bias, which starts at 0.
    assert result.metrics["error"] == pytest.approx(0.8**10, rel=1e-4)
    params = run_utils.get_params("model_dir/params.yaml")
    assert run_utils.update_input_checkpoint_steps(params)["train_input"]["skip_steps"] == 10
    assert run_utils.get_input_checkpoint_steps("nowhere") == 0

    flags = ["--params", "model_dir/params.yaml", "--model", "line.py:Line", "--mode", "predict"]
    assert CliRunner().invoke(app, ["train", *flags]).exit_code == 0
    with np.load(f"{run_utils.get_predict_directory('model_dir')}/outputs.npz") as found:
        np.testing.assert_allclose(found["outputs"][:, 0], np.array([-5, -2, 4, 7]) - 0.8**10, 1e-4)


def test_what_needs_hardware_or_an_estimator_is_refused(line, monkeypatch, tmp_path):
    calls = [
        lambda: run_appliance(line, monkeypatch, "--cs_ip", "127.0.0.1"),
        lambda: run_appliance(line, monkeypatch, "--execution_strategy", "weight_streaming"),
        lambda: run_utils.check_env({"mode": "train", "cs_ip": "127.0.0.1"}),
        lambda: run_utils.get_csconfig({}),
        lambda: appliance_utils.get_debug_args(None, None),
        lambda: appliance_utils.get_debug_mgr_args(None, None),
        lambda: appliance_utils.update_debug_args_from_stack_params(None, dict, {}),
    ]
    for call in calls:
        with pytest.raises(layerscope.LayerscopeError, match="needs Cerebras hardware"):
            call()
    with pytest.raises(layerscope.LayerscopeError, match="Pass the subclass"):
        run_appliance(line, monkeypatch, model_fn=lambda features, labels, mode, params: None)
    assert not run_utils.is_cs({"cs_ip": None})
    monkeypatch.setenv("K8S_CS_IP", "127.0.0.1")
    assert run_utils.is_cs({})
    with pytest.raises(layerscope.LayerscopeError, match="K8S_CS_IP needs"):
        run_appliance(line, monkeypatch)
    assert not (tmp_path / "model_dir").exists()


def test_weights_have_the_keys_and_values_of_tensorflows_reader(tmp_path):
    saved = {"a/kernel": np.arange(6.0).reshape(2, 3), "global_step": np.int64(7)}
    named = run_utils.dict_to_checkpoint(saved, tmp_path / "model.ckpt")
    assert tf.train.latest_checkpoint(tmp_path) == named
    assert run_utils.get_input_checkpoint_steps(tmp_path) == 7
    objects = tf.train.Checkpoint(bias=tf.Variable([1.0, 2.0])).write(str(tmp_path / "objects"))
    for prefix in (named, objects):
        reader, weights = tf.train.load_checkpoint(prefix), run_utils.GetWeights(prefix)
        keys = reader.get_variable_to_shape_map().keys() - {"_CHECKPOINTABLE_OBJECT_GRAPH"}
        assert sorted(weights.var_names) == sorted(keys)
        expected = {key: reader.get_tensor(key) for key in keys}
        np.testing.assert_equal(dict(iter(weights)), expected)
        np.testing.assert_equal(dict(run_utils.get_weight_dict(prefix)), expected)
    np.testing.assert_equal(dict(run_utils.get_weight_dict(named)), saved)
    assert list(weights["bias"]) == list(run_utils.get_weight_dict(objects)["bias"]) == [1, 2]


def test_params_go_from_a_file_and_flags_to_a_file(line):
    params = run_utils.get_params("p.yaml")
    flags = argparse.Namespace(mode="eval", max_steps=None, tf_random_seed=2)
    run_utils.update_params_from_args(flags, params["runconfig"])
    run_utils.check_env(params["runconfig"])
    run_utils.save_params(params, "out", fname="used.yaml")
    with open("out/used.yaml") as file:
        saved = yaml.safe_load(file)
    assert saved["optimizer"] == {"learning_rate": 0.1}
    given = {"max_steps": 100, "eval_steps": None, "cs_ip": None}
    assert saved["runconfig"] == given | {"mode": "eval", "tf_random_seed": 2}
    assert run_utils.get_csrunconfig_dict(params["runconfig"]) == {"tf_random_seed": 2}
    assert run_utils.create_warm_start_settings(params["runconfig"]) is None
    assert run_utils.get_gpu_distribution_strategy(params["runconfig"]) is None
    assert run_utils.get_execution_mode() is run_utils.ExecutionMode(3)
    kinds = appliance_utils.ExecutionStrategy
    assert [kinds.as_appliance_key(key).value for key in kinds.strategies()] == [2, 1]


def test_predictions_are_stacked_by_key(tmp_path):
    with pytest.raises(ValueError, match="no predictions"):
        run_utils.get_predict_directory(tmp_path)
    rows = ({"scores": [n, 0.5], "file": f"{n}.png"} for n in range(2))
    run_utils.save_predictions(tmp_path, rows)
    with np.load(tmp_path / "predict" / "outputs.npz", allow_pickle=False) as found:
        assert found["scores"].tolist() == [[0, 0.5], [1, 0.5]]
        assert found["file"].tolist() == ["0.png", "1.png"]


def test_ragged_predictions_are_saved_under_the_name_given(tmp_path):
    columns = {
        "tokens": [[1, 2, 3], [], [4]],
        "words": [["a"], ["bb", "c"], []],
        "boxes": [np.ones((2, 4)), np.zeros((0, 4)), np.full((1, 4), 2.0)],
        "masks": [np.ones((1, 2), bool), np.zeros((2, 3), bool), np.ones((1, 1), bool)],
        "spans": [[[1], [2, 3]], [[4, 5, 6]], [[], [7]]],
        "ragged": [tf.ragged.constant(rows) for rows in ([[1], [2, 3]], [[4], [5]], [[6, 7]])],
    }
    found_things = [[{"score": 0.5}], [], [{"score": 1.0}, {"score": 2.0}]]
    rows = [
        {"label": n, "things": found_things[n]}
        | {key: column[n] for key, column in columns.items()}
        for n in range(3)
    ]
    run_utils.save_predictions(tmp_path, iter(rows), "mine.npy")
    assert [file.name for file in (tmp_path / "predict").iterdir()] == ["mine.npy"]
    with np.load(tmp_path / "predict" / "mine.npy", allow_pickle=False) as found:
        assert found["label"].tolist() == [0, 1, 2] and found["tokens.values"].dtype.kind == "i"
        assert found["things.values.score"].tolist() == [0.5, 1, 2]
        assert found["words.values"].tolist() == ["a", "bb", "c"]
        for key in columns.keys() - {"words"}:
            lengths = [found[name] for name in found if name.startswith(f"{key}.row_lengths")]
            rebuilt = tf.RaggedTensor.from_nested_row_lengths(found[f"{key}.values"], lengths)
            given = [x.to_list() if key == "ragged" else x for x in columns[key]]
            assert rebuilt.to_list() == [x if type(x) is list else x.tolist() for x in given], key
    for bad in [{"a": 1}, {"b": 1}], [{"a": 1}, {"a": [1, 2]}]:
        with pytest.raises(layerscope.LayerscopeError, match="predictions differ"):
            run_utils.save_predictions(tmp_path, bad)


TEXTS = [
    *["no", "Yes", "1", "-0", "1e3", "1.10", "007", ".inf", "null", "~"],
    *["<<", "=", "true", "data_dir", "version", "2024-01-02", "1:30", "0x1f"],
    *["", " ", " 1 ", "a: b", "- x", "#", "!!str", "*a", "'", '"', "\\", "é漢😀", "a b " * 40],
    *[
        "\n",
        "\t",
        "\r\n",
        "\0",
        "\x85",
        "\xa0",
        ", \u200b",
        "\ufeff",
        "\u3000:",
        "\u2028",
        "\ud800",
    ],
]
OTHERS = [None, True, False, 0, 1, -7, 10**40, 0.1, -0.0, 1e17, 5e-324, np.inf, b"\0no"]
OTHERS += [datetime.date(2024, 1, 2), datetime.datetime(2024, 1, 2, 3, 4, 5, 6)]


def any_value(rng, depth, hashable=False):
    kinds = ["text", "other"] + (depth > 0) * ([tuple] if hashable else [tuple, list, dict, set])
    kind, count = rng.choice(kinds), range(rng.randrange(4))
    if kind in ("text", "other"):
        text = "".join(rng.choices(TEXTS, k=rng.choice([1, 1, 1, 3])))
        return text if kind == "text" else rng.choice(OTHERS)
    if kind is dict:
        return {any_value(rng, 1, True): any_value(rng, depth - 1) for _ in count}
    return kind(any_value(rng, depth - 1, hashable or kind is set) for _ in count)


def with_types(value):
    if isinstance(value, dict | list | tuple | set):
        members = map(with_types, value.items() if isinstance(value, dict) else value)
        return type(value), (sorted(members, key=repr) if type(value) is set else list(members))
    return type(value), repr(value)


@pytest.mark.parametrize("seed", range(4))
def test_saved_params_come_back_as_they_were(tmp_path, seed):
    rng = random.Random(seed)
    params = {any_value(rng, 1, True): any_value(rng, 4) for _ in range(300)}
    params |= {"version": OTHERS, "texts": TEXTS, "twins": {1: np.nan, "1": 1, "null": 2, None: 3}}
    run_utils.save_params(params, tmp_path)
    assert with_types(run_utils.get_params(tmp_path / "params.yaml")) == with_types(params)


@pytest.mark.slow
def test_large_saved_params_are_read_here_and_by_plain_yaml(tmp_path):
    params = {"classes": [*map(str, range(21_000))], "version": 2}
    run_utils.save_params(params, tmp_path)
    assert run_utils.get_params(tmp_path / "params.yaml") == params
    run_utils.save_params({"size": (1, "no"), "version": 2}, tmp_path)
    text = (tmp_path / "params.yaml").read_text()
    assert yaml.safe_load(text) == {"size": [1, "no"], "version": 2}


def test_a_seed_makes_the_process_repeatable():
    def draw(seed):
        run_utils.setup_environment({"runconfig": {"tf_random_seed": seed}})
        return float(tf.random.uniform([])), np.random.rand()

    with isolated_global_state(deterministic=False):
        assert draw(0) == draw("0") != draw(1)


def test_logging_goes_to_the_folder_once(tmp_path, caplog, monkeypatch):
    for name in (None, "tensorflow"):
        caplog.set_level(logging.ERROR, name)  # So that it is put back.
    root = logging.getLogger()
    monkeypatch.setattr(root, "handlers", [logging.NullHandler()])
    for _ in range(2):
        appliance_utils.setup_logging("info", str(tmp_path))
    root.info("kept")
    root.debug("dropped")
    root.handlers[-1].close()
    assert [line.split()[-1] for line in (tmp_path / "run.log").read_text().splitlines()] == [
        "kept"
    ]
