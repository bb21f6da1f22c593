"""The execution strategies on three logical CPUs. `test_strategies.py` runs this in a process."""

import os
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import strategy_models as models
from executed_graphs import executed

import layerscope
from layerscope import runner
from layerscope.compat.cerebras import run_utils
from layerscope.runner._replicas import split_cpu
from tests.support.paths import ROOT

# The runner's own split, unlike a user's, leaves a plain training on one device.
split_cpu(3)

DIGITS = ROOT / "examples" / "digits"
STRATEGIES = ["pipeline", "weight_streaming"]
each_strategy = pytest.mark.parametrize("strategy", STRATEGIES)


def train(model, folder, strategy=None, **overrides):
    runconfig = {"max_steps": 8, "tf_random_seed": 3, "model_dir": str(folder), "micro_batches": 4}
    params = {"train_input": {}, "eval_input": {}, "model": {}, "runconfig": runconfig}
    return runner.train(model, params, execution_strategy=strategy, **overrides)


def digits(folder, strategy=None, **overrides):
    given = {"model_dir": str(folder), "execution_strategy": strategy, "micro_batches": 2}
    return runner.train(
        f"{DIGITS / 'model.py'}:Digits", DIGITS / "params.yaml", **given | overrides
    )


def assert_same_state(result, other, tolerance=1e-5):
    ours, theirs = layerscope.load(result.checkpoint), layerscope.load(other.checkpoint)
    assert set(ours) == set(theirs)
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], 0, tolerance, err_msg=name)


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """Return a function that gives a model's training with no strategy, made only once."""
    results = {}

    def plain(model, **overrides):
        if (key := (model, str(overrides))) not in results:
            results[key] = train(model, tmp_path_factory.mktemp("plain"), **overrides)
            assert "replicas 1" in Path(results[key].model_dir, "run.log").read_text()
        return results[key]

    return plain


def device_of(variable):
    return int(variable.value.device[-1])


def step_of(graphs):
    return max(graphs, key=lambda graph: len(graph.nodes))


def products_in(step):
    return [name for name, node in step.nodes.items() if "MatMul" in node.op]


def dense_layer(node):
    """Return the layer in a node's name, if it has one."""
    found = re.search(r"/net(?:_1)?/([a-d])(?:_1)?/", node)
    return found and found[1]


@each_strategy
def test_digits_match_a_plain_training_and_are_recorded(strategy, tmp_path_factory):
    options = {"max_steps": 20, "model.dropout": 0.0, "mode": "train"}
    ours = digits(tmp_path_factory.mktemp("ours"), strategy, **options)
    theirs = digits(tmp_path_factory.getbasetemp() / "plain_digits", **options)
    assert_same_state(ours, theirs)
    runs = [layerscope.open_run(result.run) for result in (ours, theirs)]
    assert list(runs[0].steps()["step"]) == list(range(20))
    assert not runs[0].meta.get("unobserved")
    for kind in ("activation", "activation_grad", "weight", "grad", "update"):
        # A pipeline has a row for each micro-batch.
        found, wanted = (
            run.stats(kind=kind)
            .groupby(["name", "step"], observed=True)["norm"]
            .agg(np.linalg.norm)
            for run in runs
        )
        assert len(wanted) >= 60
        assert list(found.index) == list(wanted.index)
        np.testing.assert_allclose(found, wanted, 1e-3, err_msg=kind)


@each_strategy
def test_digits_resume_after_a_kill_and_reach_95_percent(strategy, tmp_path):
    killed = shutil.copytree(Path(os.environ["KILLED"], strategy), tmp_path / "killed")
    options = {"pipeline_stages": 2, "mode": "train", "max_steps": 45}
    resumed = digits(killed, strategy, **options)
    assert "Resuming from step 20" in (killed / "run.log").read_text()
    assert_same_state(resumed, digits(tmp_path / "whole", strategy, **options), 0)
    result = digits(killed, strategy, pipeline_stages=2, max_steps=300, save_summary_steps=50)
    assert result.metrics["accuracy"] >= 0.95
    assert list(layerscope.open_run(result.run).steps()["step"]) == list(range(300))


def test_a_pipeline_keeps_and_runs_each_layer_on_its_stage(tmp_path, plain):
    with executed() as graphs:
        train(models.Stack, tmp_path, "pipeline", max_steps=1)
    stages = {"a": 0, "b": 1, "c": 2, "d": 2}
    for layer in models.MODELS[-1].net.layers:
        assert {device_of(weight) for weight in layer.weights} == {stages[layer.name]}
    momentums = models.OPTIMIZERS[-1].momentums
    assert list(map(device_of, momentums)) == [0, 0, 1, 1, 2, 2, 2, 2]

    step = step_of(graphs)
    products = products_in(step)
    layer_of = {name: dense_layer(name) for name in products}
    assert {name: step.device(name) for name in products} == {
        name: stages[layer] for name, layer in layer_of.items()
    }
    # For each micro-batch: the output, the kernel's gradient, and but for "a" the input's.
    assert Counter(layer_of.values()) == {"a": 8, "b": 12, "c": 12, "d": 12}
    # No micro-batch waits for another, so the stages can work at the same time.
    for name in products:
        if "gradients" not in name:
            assert len(step.before(name) & set(products)) == "abcd".index(layer_of[name])
    moved = filter(step.is_weight, step.of_type("_Recv"))
    crossing = [name for name in moved if set(step.users[name]) & set(products)]
    assert not crossing
    assert_same_state(train(models.Stack, tmp_path, "weight_streaming"), plain(models.Stack))


@pytest.mark.parametrize("mixed", [False, True])
def test_streaming_has_one_layer_on_the_compute_device_at_once(mixed, tmp_path, plain):
    options = {"model.mixed_precision": mixed}
    with executed() as graphs:
        train(models.Stack, tmp_path, "weight_streaming", max_steps=1, **options)
    variables = [*models.MODELS[-1].net.weights, *models.OPTIMIZERS[-1].variables]
    assert set(map(device_of, variables)) == {0}
    step = step_of(graphs)
    products = products_in(step)
    assert [step.device(name) for name in products] == [1] * 11
    writes = [name for name, node in step.nodes.items() if node.op.startswith("Assign")]
    assert set(map(step.device, writes)) == {0}
    transfers, most = step.most_layers_at_once(1, dense_layer)
    # The kernel and the bias, and the kernel again for the gradient of the layer's input.
    # The first layer has no such gradient, and the last one's two passes follow each other.
    assert Counter(transfers) == {"a": 2, "b": 3, "c": 3, "d": 2}
    assert most == 1
    resumed = train(models.Stack, tmp_path, "pipeline", micro_batches=2 if mixed else 4, **options)
    wanted = plain(models.Stack, **options) if mixed else plain(models.Stack)
    assert_same_state(resumed, wanted, 5e-3 if mixed else 1e-5)


@each_strategy
@pytest.mark.parametrize("model", [models.Skips, models.Loose])
def test_other_models_train_as_they_do_plainly(strategy, model, tmp_path, plain):
    with executed() as graphs:
        result = train(model, tmp_path, strategy, micro_batches=3)
    if (model, strategy) == (models.Loose, "weight_streaming"):
        # The RNN's three weights arrive before its loop, and two again before its backward loop.
        step = step_of(graphs)
        entries = [name for name in step.of_type("Enter") if step.is_weight(step.inputs[name][0])]
        assert len(entries) >= 5
        assert set(map(step.device, entries)) == {1}
    results = result, plain(model)
    assert_same_state(*results)
    for name in ["loss", "mean"][: 1 + (model is models.Loose)]:
        tables = (layerscope.open_run(each.run).scalars() for each in results)
        found, wanted = (table["value"][table["name"] == name] for table in tables)
        assert len(wanted) == 8
        np.testing.assert_allclose(found, wanted, 1e-4, 1e-6)


@each_strategy
def test_evaluation_and_prediction_run_on_the_devices(strategy, tmp_path, plain):
    shutil.copytree(plain(models.Stack).model_dir, tmp_path, dirs_exist_ok=True)
    with executed() as graphs:
        loss = train(models.Stack, tmp_path, strategy, mode="eval").metrics["loss"]
    assert loss == pytest.approx(train(models.Stack, tmp_path, mode="eval").metrics["loss"])
    step = step_of(graphs)
    used = set(map(step.device, products_in(step)))
    if strategy == "pipeline":
        assert used == {0, 1, 2}
    else:
        assert (used, step.most_layers_at_once(1, dense_layer)[1]) == ({1}, 1)
    [file] = train(models.Stack, tmp_path, strategy, mode="predict").predictions
    weights, expected = layerscope.load(tmp_path), models.X
    for layer in "abcd":
        logits = expected @ weights[f"net/{layer}/kernel"] + weights[f"net/{layer}/bias"]
        expected = np.tanh(logits)
    with np.load(file) as found:
        np.testing.assert_allclose(found["outputs"], logits, atol=1e-5)


def test_batch_normalisation_sees_micro_batches_only_in_a_pipeline(tmp_path, plain):
    wanted = plain(models.Normalised)
    assert_same_state(train(models.Normalised, tmp_path / "a", "weight_streaming"), wanted)
    with pytest.warns(layerscope.LayerscopeWarning, match="each of the 2 micro-batches"):
        result = train(models.Normalised, tmp_path / "b", "pipeline", micro_batches=2, max_steps=1)
    first = layerscope.load(result.checkpoint)
    run = layerscope.open_run(result.run)
    means = run.stats(kind="activation", name="net/dense")["mean"]
    expected = 0.01 * (0.99 * means.iloc[0] + means.iloc[1])
    assert first["net/norm/moving_mean"].mean() == pytest.approx(expected, rel=1e-3)


def test_each_micro_batch_drops_other_units(tmp_path):
    train(models.Dropping, tmp_path, "pipeline", max_steps=2, micro_batches=2)
    assert len(set(models.Dropping.masks)) == len(models.Dropping.masks) == 2 * 2 * 2


def test_weights_inside_a_function_are_streamed_with_a_warning(tmp_path, plain):
    with pytest.warns(layerscope.LayerscopeWarning, match="inside a tf.function"):
        result = train(models.Compiled, tmp_path / "a", "weight_streaming")
    assert_same_state(result, plain(models.Compiled))
    assert_same_state(train(models.Compiled, tmp_path / "b", "pipeline", micro_batches=2), result)


def test_what_cannot_work_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    with pytest.raises(layerscope.LayerscopeError, match=r"mixes the examples.*micro_batches to 1"):
        train(models.Centred, tmp_path, "pipeline")
    with pytest.raises(layerscope.LayerscopeError, match="does not return"):
        train(models.Keeping, tmp_path, "pipeline")
    with pytest.raises(layerscope.LayerscopeError, match="of which TensorFlow has 3"):
        train(models.Stack, tmp_path, "pipeline", pipeline_stages=4)
    cluster = '{"cluster": {"worker": ["", ""]}, "task": {"type": "worker"}}'
    monkeypatch.setenv("TF_CONFIG", cluster)
    with pytest.raises(layerscope.LayerscopeError, match="TF_CONFIG has 2 workers"):
        train(models.Stack, tmp_path, "weight_streaming")
    assert not list(tmp_path.iterdir())


def test_the_model_can_ask_for_its_strategy(tmp_path):
    def stop(params):
        raise InterruptedError(run_utils.get_execution_mode().name)

    with pytest.raises(InterruptedError, match="WeightStreaming"):
        train(type("Asks", (models.Stack,), {"make": stop}), tmp_path, "weight_streaming")
    assert run_utils.get_execution_mode().name == "OutsideCerebras"
