"""Each mode, from Python, against NumPy and TensorFlow's own reader."""

import json
import random
import runpy
import shutil
import signal
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import yaml

import layerscope
from layerscope import runner
from layerscope.runner._randomness import ModelRandomness

pytestmark = pytest.mark.slow

MODELS = runpy.run_path(str(Path(__file__).with_name("runner_models.py")))
X, Y = MODELS["X"], MODELS["Y"]


@pytest.fixture(scope="module")
def train(params_file, model_named):
    def train(folder, model="Plain", **overrides):
        return runner.train(model_named(model), params_file, model_dir=folder, **overrides)

    return train


@pytest.fixture(scope="module")
def trained(train, tmp_path_factory):
    return train(tmp_path_factory.mktemp("trained"), mode="train_and_eval", eval_frequency=15)


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained.model_dir, tmp_path / "copy")


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def by_numpy(checkpoint):
    read = tf.train.load_checkpoint(str(checkpoint)).get_tensor
    hidden = np.tanh(X @ read("dense/kernel") + read("dense/bias"))
    logits = hidden @ read("head/kernel") + read("head/bias")
    entropy = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(Y)), Y]
    loss = entropy.mean() + 0.1 * (logits**2).mean() + 0.01 * (read("dense/kernel") ** 2).sum()
    accuracy = (logits.argmax(1) == Y).mean()
    names = ["each", "mean", "kept", "result", "fresh"]
    return logits, {"loss": loss} | dict.fromkeys(names, accuracy)


def test_a_training_leaves_checkpoints_params_a_log_and_a_run(trained):
    folder = Path(trained.model_dir)
    kept = [str(folder / f"model.ckpt-{step}") for step in (10, 15, 20)]
    assert list(tf.train.get_checkpoint_state(folder).all_model_checkpoint_paths) == kept
    assert tf.train.latest_checkpoint(folder) == trained.checkpoint == kept[-1]
    assert len(list(folder.glob("model.ckpt-*"))) == 6
    assert tf.train.load_variable(trained.checkpoint, "global_step") == 20
    saved = yaml.safe_load((folder / "params.yaml").read_text())
    assert (saved["model"], saved["optimizer"]) == ({"width": 6}, {"rate": 0.1})
    assert saved["runconfig"]["mode"] == "train_and_eval"
    assert "Evaluated step 20" in (folder / "run.log").read_text()
    assert trained.metrics == pytest.approx(by_numpy(trained.checkpoint)[1], rel=1e-5)
    found = layerscope.open_run(trained.run).hparams
    assert (found["model.width"], found["lr"], found["runconfig.max_steps"]) == (6, 0.1, 20)
    assert str(folder) not in repr(found)
    scalars = layerscope.open_run(trained.run).scalars()
    assert list(scalars.query("name == 'val_loss'")["step"]) == [14, 19]
    assert list(scalars.query("name == 'loss'")["step"]) == list(range(20))


def test_eval_all_evaluates_every_kept_checkpoint(train, folder):
    evaluations = train(folder, mode="eval_all").evaluations
    assert list(evaluations) == [10, 15, 20]
    for step, metrics in evaluations.items():
        assert metrics == pytest.approx(by_numpy(folder / f"model.ckpt-{step}")[1], rel=1e-5)
        assert json.loads((folder / "eval" / f"metrics-{step}.json").read_text()) == metrics
    assert "mode: train_and_eval" in (folder / "params.yaml").read_text()


def test_eval_takes_a_named_checkpoint(train, trained, folder):
    result = train(folder, mode="eval", checkpoint_path=folder / "model.ckpt-15")
    assert result.evaluations == {15: trained.evaluations[15]}


def test_predictions_load_without_pickle(train, folder):
    [file] = train(folder, mode="predict").predictions
    logits, _ = by_numpy(folder / "model.ckpt-20")
    with np.load(file, allow_pickle=False) as found:
        np.testing.assert_allclose(found["logits"], logits, atol=1e-5)
        assert found["word"].tolist() == [[b"no", b"yes"][best] for best in logits.argmax(1)]


def test_a_finished_training_is_left_as_it_is(train, folder):
    before = contents(folder)
    assert train(folder).step == 20
    assert contents(folder) == before


def test_a_resume_passes_over_damage_and_takes_a_new_rate(train, folder):
    (folder / "model.ckpt-20.data-00000-of-00001").write_bytes(b"cut")
    with pytest.warns(layerscope.LayerscopeWarning) as caught:
        result = train(folder, max_steps=16, **{"optimizer.rate": "5e-2"})
    damage, change = (str(w.message) for w in caught if w.category is layerscope.LayerscopeWarning)
    assert "step 20 is passed over" in damage
    assert "optimizer.rate from 0.1 to 0.05" in change
    steps = layerscope.open_run(result.run).steps()
    assert list(steps["lr"][-2:]) == pytest.approx([0.1, 0.05])


@pytest.mark.parametrize(
    ("model", "overrides", "message"),
    [
        ("Plain", {"model.width": 7}, r"its dense/kernel is \(5, 6\), not \(5, 7\)"),
        ("Plain", {"optimizer.rate": 1, "train_input.epochs": 0}, "train input is empty"),
        ("Homeless", {}, "Create layers in __init__"),
        ("Estimating", {}, r"runner_models.py:\d+ uses tf.estimator"),
        ("Minimising", {}, r"runner_models.py:\d+ differentiates the loss"),
        ("Streaming", {"mode": "eval"}, r"runner_models.py:\d+ uses tf.compat.v1.metrics"),
        ("Plian", {}, "Did you mean 'Plain'"),
        ("X", {}, "must be a subclass"),
    ],
)
def test_a_model_that_cannot_go_on_changes_nothing(train, folder, model, overrides, message):
    before = contents(folder)
    with pytest.raises(layerscope.LayerscopeError, match=message):
        train(folder, model, max_steps=30, **overrides)
    assert contents(folder) == before


@pytest.mark.parametrize("adds", ["nothing", "body", "double", "function", "eagerly"])
def test_each_penalty_counts_once_with_the_weight_that_the_model_gave_it(train, tmp_path, adds):
    options = {"model.adds": adds.replace("eagerly", "body"), "recording.snapshot_every": 100}
    tf.config.run_functions_eagerly(adds == "eagerly")
    try:
        result = train(tmp_path, "Penalised", mode="train_and_eval", max_steps=3, **options)
    finally:
        tf.config.run_functions_eagerly(False)

    def parts(weights, x):
        name = min(name for name in weights if name.endswith("dense/kernel"))
        hidden = np.tanh(x @ weights[name] + weights[name.replace("kernel", "bias")])
        own = np.mean((hidden @ weights["head/kernel"] + weights["head/bias"]) ** 2)
        body = 0.01 * np.sum(weights[name] ** 2) + 0.3 * np.mean(hidden**2)
        head = 0.01 * np.abs(weights["head/kernel"]).sum()
        return own, head, own + head + body * (1 + (adds == "double"))

    last = {k: v for k, v in layerscope.load(result.checkpoint).items() if "optimizer" not in k}
    assert result.metrics["loss"] == pytest.approx(parts(last, X)[2], rel=1e-5)
    keras.utils.set_random_seed(3)
    batch = next(iter(MODELS["train_input_fn"]({"train_input": {}}).repeat()))[0].numpy()
    tf.random.set_seed(None)
    found = layerscope.open_run(result.run).scalars().pivot(index="step", columns="name")["value"]
    first = found.loc[0, ["summary/loss", "head/penalty", "loss"]]
    assert list(first) == pytest.approx(parts(layerscope.load(result.run, step=0), batch), rel=1e-5)
    assert found["branch"].dropna().to_dict() == {1: 7}
    assert found["first"].dropna().to_dict() == {0: pytest.approx(0.1)}
    assert found["top"].notna().all()


def test_a_missing_optimizer_is_named(train, tmp_path):
    with pytest.raises(layerscope.LayerscopeError, match="must return a Keras optimizer"):
        train(tmp_path / "new", "Unoptimised")
    with pytest.raises(layerscope.LayerscopeError, match="no checkpoint"):
        train(tmp_path / "new", mode="eval")
    assert not (tmp_path / "new").exists()


def test_a_warm_start_leaves_out_what_is_excluded(train, trained, tmp_path):
    source = layerscope.load(trained.checkpoint)
    layerscope.save(source, tmp_path / "other.safetensors")
    options = {"checkpoint_path": tmp_path / "other.safetensors", "warm_start_exclude": "head"}
    options |= {"recording.snapshot_every": 100, "train_input.epochs": 1, "optimizer.every": 2}
    # Seven batches, two to a step.
    with pytest.warns(layerscope.LayerscopeWarning, match="ran out at step 3 of 20"):
        result = train(tmp_path / "new", **options)
    first = layerscope.load(result.run, step=0)
    np.testing.assert_array_equal(first["dense/kernel"], source["dense/kernel"])
    assert source["head/bias"].any() and not first["head/bias"].any()
    # The same params evaluate what was trained, not what it started from.
    assert train(tmp_path / "new", mode="eval", **options).step == result.step == 3
    assert list(layerscope.open_run(result.run).stats("grad", "head/bias")["step"]) == [0, 1, 2]


def test_a_ported_model_has_its_global_step_and_excludes_by_part_of_a_name(train, tmp_path):
    source = {"dense/kernel": np.ones((5, 6)), "dense/bias": np.ones(6)}
    source["sequential/head/kernel"] = np.ones((6, 1000))
    layerscope.save(source, tmp_path / "old.npz")
    options = {"checkpoint_path": tmp_path / "old.npz", "warm_start_exclude": "head"}
    result = train(tmp_path, "Ported", mode="train_and_eval", max_steps=3, **options)
    assert "2 loaded, 2 excluded" in (tmp_path / "run.log").read_text()
    assert result.metrics["step"] == 3
    rows = layerscope.open_run(result.run).stats(name="dense/kernel").groupby("kind")["norm"]
    rates = rows.get_group("update").to_numpy() / rows.get_group("grad").to_numpy()
    assert rates == pytest.approx([0.1, 0.05, 0.025], rel=1e-2)
    assert tf.compat.v1.train.get_global_step() is None


@pytest.mark.filterwarnings("ignore::layerscope.LayerscopeWarning")
def test_nan_weights_end_the_training_and_push_out_no_checkpoint(train, folder):
    before = sorted(folder.glob("model.ckpt-*"))
    with pytest.raises(layerscope.NonFiniteError, match="holds NaN after step 25"):
        train(folder, max_steps=40, **{"optimizer.rate": 1e38})
    assert sorted(folder.glob("model.ckpt-*")) == before
    assert layerscope.diagnose(folder / "run")[0].kind == "non_finite"


def test_ctrl_c_saves_the_step_and_leaves_no_global_state(train, tmp_path):
    state = random.getstate()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path, "Interrupted", **{"model.mixed_precision": "yes"})
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert 3 <= layerscope.load(tmp_path)["global_step"] < 20
    assert keras.config.dtype_policy().name == "float32"
    assert random.getstate() == state
    tf.random.uniform([])  # With no seed, this raises while operations must be deterministic.


def test_random_operations_follow_the_step_and_keep_their_distributions():
    draws, n = ModelRandomness(seed=1), 4000

    @tf.function(autograph=False)
    def draw(step):
        draws.begin(step)
        with draws.active():
            return [
                tf.random.uniform([n], 2, 4),
                tf.random.uniform([n], 2, 5, tf.int32),
                tf.random.normal([n], 3),
                tf.random.truncated_normal([n], 3),
                tf.random.categorical(tf.zeros([1, 7]), n),
                tf.random.shuffle(tf.linspace(0.0, 6.0, n)),
                tf.random.gamma([n], [3.0, 3.0]),
                tf.random.poisson([n], 3.0),
                tf.map_fn(lambda _: tf.random.uniform([], 2, 4), tf.zeros(n)),
            ]

    for first, other, again in zip(
        *(draw(tf.constant(s, tf.int64)) for s in (5, 6, 5)), strict=True
    ):
        np.testing.assert_array_equal(first, again)
        assert not np.array_equal(first, other)
        assert np.mean(first) == pytest.approx(3, abs=0.15)


@pytest.mark.parametrize("unique", [False, True])
@pytest.mark.parametrize("kind", ["uniform", "log_uniform"])
def test_candidates_follow_the_step_and_are_drawn_as_tensorflow_draws_them(kind, unique):
    draws, classes = ModelRandomness(seed=1), tf.range(12, dtype=tf.int64)[:, None]

    def sample(_):
        return getattr(tf.random, f"{kind}_candidate_sampler")(classes, 1, 6, unique, 12)

    def many():
        return tf.map_fn(lambda n: tuple(sample(n)), tf.zeros(3000), (tf.int64, *[tf.float32] * 2))

    @tf.function(autograph=False)
    def draw(step):
        draws.begin(step)
        with draws.active():
            return many()

    first, other, again = (draw(tf.constant(step, tf.int64)) for step in (5, 6, 5))
    np.testing.assert_array_equal(first[0], again[0])
    assert not np.array_equal(first[0], other[0])
    found, of_true, of_found = (tensor.numpy() for tensor in first)
    assert all(len(set(row)) == 6 for row in found) == unique
    np.testing.assert_allclose(np.take_along_axis(of_true[..., 0], found, 1), of_found, 1e-6)
    theirs = tf.function(many, autograph=False)()
    shares = [np.bincount(np.ravel(each)) / 18000 for each in (found, theirs[0])]
    np.testing.assert_allclose(*shares, atol=0.025)
    np.testing.assert_allclose(of_true.mean(0), np.mean(theirs[1], 0), 0.04)


def test_a_training_with_a_candidate_sampler_resumes_exactly(train, tmp_path):
    whole = train(tmp_path / "whole", "Sampling", max_steps=4)
    for steps in (2, 4):
        cut = train(tmp_path / "cut", "Sampling", max_steps=steps)
    assert layerscope.load(cut.checkpoint)["head/kernel"].tobytes() == (
        layerscope.load(whole.checkpoint)["head/kernel"].tobytes()
    )


def test_a_resume_that_cannot_be_exact_is_named_in_the_run(train, tmp_path):
    for steps in (1, 2):
        with pytest.warns(layerscope.LayerscopeWarning, match="No checkpoint can hold"):
            result = train(tmp_path, "Sampling", max_steps=steps, **{"model.learns": True})
        notes = str(layerscope.open_run(result.run).meta["unobserved"])
        assert ("UnigramCandidateSampler" in notes) == (steps == 2)
