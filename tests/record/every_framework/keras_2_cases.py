"""What recording must do in Keras 2. `test_shared.py` runs these in that driver's process."""

import copy
import pickle
from contextlib import nullcontext

import numpy as np
import pytest
import tensorflow as tf
import tf_keras as keras
from tf_keras import layers, optimizers

import layerscope
from layerscope.callbacks import KerasCallback
from layerscope.compat.paramlake import ZarrModelAnalyzer, paramlake

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(12, 4)).astype("f4"), RNG.normal(size=(12, 2)).astype("f4")
KERNEL = RNG.normal(size=(4, 2)).astype("f4")
QUIETLY = {"batch_size": 4, "shuffle": False, "verbose": 0}
SCALED = keras.mixed_precision.LossScaleOptimizer

pytestmark = pytest.mark.filterwarnings("error::layerscope.LayerscopeWarning")


def linear(optimizer="sgd", **options):
    given = keras.Input((4,))
    model = keras.Model(given, layers.Dense(2, use_bias=False, name="fc")(given))
    model.set_weights([KERNEL])
    model.compile(optimizer, "mse", **options)
    return model


def means(run, kind, name):
    return run.stats(kind).query("name == @name")["mean"].to_numpy()


def scalar(run, name):
    return run.scalars().query("name == @name")["value"].to_numpy()


def in_a_loop(model):
    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
        model.optimizer.minimize(loss, model.trainable_variables, tape=tape)

    for at in (0, 4, 8):
        step(X[at : at + 4], Y[at : at + 4])
        model(X + 9)


def by_batch(model):
    for at in (0, 4, 8):
        model.train_on_batch(X[at : at + 4], Y[at : at + 4])
        model.test_on_batch(X + 9, Y)


def by_fit(model):
    model.fit(X, Y, **QUIETLY)


@pytest.mark.parametrize(
    ("kind", "is_scaled", "train", "options"),
    [
        (optimizers.Adam, False, by_fit, {"jit_compile": True, "steps_per_execution": 2}),
        (optimizers.Adam, True, by_batch, {"run_eagerly": True}),
        (optimizers.Adam, True, in_a_loop, {}),
        (optimizers.legacy.Adam, False, by_fit, {}),
        (optimizers.legacy.Adam, True, by_batch, {}),
    ],
)
def test_a_clipped_adam_matches_numpy(tmp_path, kind, is_scaled, train, options):
    def make():
        adam = kind(optimizers.schedules.ExponentialDecay(0.1, 1, 0.5), clipnorm=0.5)
        return linear(SCALED(adam) if is_scaled else adam, **options)

    train(bare := make())
    kinds = ["activation", "activation_grad", "weight", "grad", "update", "optimizer_state"]
    with layerscope.watch(model := make(), path=tmp_path, kinds=kinds):
        train(model)
    np.testing.assert_array_equal(model.get_weights(), bare.get_weights())

    kernel, m, v, steps = KERNEL.astype("f8"), 0 * KERNEL, 0 * KERNEL, []
    for count, (x, y) in enumerate(zip(np.split(X, 3), np.split(Y, 3), strict=True), 1):
        back, rate = 2 * (x @ kernel - y) / y.size, 0.2 * 0.5**count
        norm = np.linalg.norm(x.T @ back)
        grad, earlier = x.T @ back * min(1, 0.5 / norm), m
        m, v = 0.9 * m + 0.1 * grad, 0.999 * v + 0.001 * grad**2
        update = -rate * m / (1 - 0.9**count) / np.sqrt(v / (1 - 0.999**count))
        rms = np.sqrt(np.mean(grad**2 / v * (1 - 0.999**count)))
        tensors = x @ kernel, back, kernel, grad, update, earlier
        steps.append([*map(np.mean, tensors), rate, norm, rms])
        kernel = kernel + update
    run = layerscope.open_run(tmp_path)
    names = ["fc"] * 2 + ["fc/kernel"] * 3 + ["fc/kernel[momentum]"]
    found = [means(run, *pair) for pair in zip(kinds, names, strict=True)]
    found += [run.steps()["lr"], run.steps()["grad_norm_before_clip"]]
    found += [run.signals("adam_rms")["value"]]
    assert [len(each) for each in found] == [3] * 9
    np.testing.assert_allclose(found, np.transpose(steps), 1e-3, 1e-5)
    assert not run.meta["gaps"] and run.meta["framework_version"] == keras.__version__


@pytest.mark.parametrize("kind", [optimizers.SGD, optimizers.legacy.SGD])
def test_a_skipped_update_has_its_unscaled_gradient(tmp_path, kind):
    model, y = linear(SCALED(kind(0.0), initial_scale=8)), Y.copy()
    y[5, 0] = np.inf
    with layerscope.watch(model, path=tmp_path):
        model.fit(X, y, **QUIETLY)
    run = layerscope.open_run(tmp_path)
    assert run.steps()["skipped"].tolist() == [False, True, False]
    assert run.steps()["loss_scale"].tolist() == [8, 8, 4]
    finite = X[4:8].T @ (X[4:8] @ KERNEL - Y[4:8])[:, 1] / 4
    np.testing.assert_allclose(run.stats("grad")["mean"].iloc[1], finite.mean(), 1e-4)


def test_a_nan_stops_fit_with_finite_weights(tmp_path):
    model, x = linear(optimizers.legacy.Adam()), X.copy()
    x[5, 0] = np.nan
    with pytest.raises(layerscope.NonFiniteError, match="step 1"):
        model.fit(x, Y, callbacks=[KerasCallback(path=tmp_path, on_non_finite="raise")], **QUIETLY)
    assert all(np.isfinite(v).all() for v in [*model.weights, *model.optimizer.variables()])
    assert layerscope.open_run(tmp_path).meta["status"] == "failed"


class Reader(keras.Model):
    """Has what is built late, a mask, noise, a frozen layer, and a branch that needs AutoGraph."""

    def __init__(self):
        super().__init__()
        self.embed = layers.Embedding(9, 4, mask_zero=True, name="embed")
        self.attend = layers.MultiHeadAttention(2, 2, name="attend")
        self.rnn = layers.SimpleRNN(4, name="rnn")
        parts = [layers.BatchNormalization(name="norm"), layers.Dropout(0.5, name="drop")]
        self.head = keras.Sequential([*parts, layers.Dense(3, "softmax", name="fc")], name="head")
        self.rnn.trainable = False

    def call(self, tokens):
        x = self.embed(tokens)
        x = self.rnn(self.attend(x, x))
        if tf.reduce_sum(x) > 0:
            x = -x
        return self.head(x)


def test_a_subclassed_model_is_recorded_unchanged(tmp_path):
    tokens, labels, trained = RNG.integers(0, 9, (8, 5)), np.arange(8) % 3, []
    for watched in (nullcontext, lambda model: layerscope.watch(model, path=tmp_path, probe=True)):
        keras.utils.set_random_seed(0)
        model = Reader()
        model.compile("sgd", "sparse_categorical_crossentropy")
        with watched(model):
            model.fit(tokens, labels, **QUIETLY)
        trained.append(model.get_weights())
    assert all(map(np.array_equal, *trained))
    run = layerscope.open_run(tmp_path)
    for kind, names in {
        "activation": ["embed", "attend/query", "rnn", "head/drop", "head/fc"],
        "weight": ["attend/attention_output/kernel", "rnn/simple_rnn_cell/kernel", "head/fc/bias"],
        "grad": ["embed/embeddings", "attend/key/kernel", "head/norm/gamma"],
        "buffer": ["head/norm/moving_mean"],
    }.items():
        assert {name: len(means(run, kind, name)) for name in names} == dict.fromkeys(names, 2)
    assert set(run.tensors.query("frozen == True")["layer"]) == {"rnn/simple_rnn_cell"}
    assert set(run.signals("attention_entropy")["layer"]) == {"attend"}
    assert not run.meta["gaps"]


def test_a_module_of_keras_2_layers_in_16_bits(tmp_path):
    module, optimizer = tf.Module(), optimizers.legacy.SGD()
    module.inner = layers.Dense(2, use_bias=False, dtype="mixed_float16", name="fc")
    module.inner.build((None, 4))
    module.inner.set_weights([KERNEL])
    with layerscope.watch(module, optimizer, path=tmp_path):
        optimizer.minimize(lambda: tf.reduce_sum(module.inner(X)), module.trainable_variables)
    run = layerscope.open_run(tmp_path)
    np.testing.assert_allclose(means(run, "weight", "fc/kernel"), [KERNEL.mean()], 1e-6)
    np.testing.assert_allclose(means(run, "grad", "fc/kernel"), [X.sum(0).mean()], 1e-2)


def test_a_copy_has_its_own_layer_and_optimizer(tmp_path):
    model = linear(optimizers.legacy.SGD(), run_eagerly=True)
    with layerscope.watch(model, path=tmp_path):
        by_fit(model)
        layer, optimizer = copy.deepcopy(model.layers[-1]), copy.deepcopy(model.optimizer)
        assert b"layerscope" not in pickle.dumps(model.layers[-1])
        layer.set_weights([0 * KERNEL])
        assert not layer(X).numpy().any()
        optimizer.apply_gradients([(KERNEL, model.weights[0])])
        assert (int(optimizer.iterations), int(model.optimizer.iterations)) == (4, 3)


def test_the_callback_and_track_record_each_batchs_loss(tmp_path):
    model, callback = linear(optimizers.SGD(0.0)), KerasCallback(path=tmp_path / "callback")
    for _ in range(2):
        model.fit(X, Y, callbacks=[callback], validation_data=(X[:4], Y[:4]), **QUIETLY)
    layerscope.track(path=tmp_path / "track")(lambda: (by_fit(model), by_batch(model)))()
    losses = ((X @ KERNEL - Y) ** 2).reshape(3, -1).mean(1)
    for name in ("track", "callback"):
        run = layerscope.open_run(tmp_path / name)
        np.testing.assert_allclose(scalar(run, "loss"), [*losses, *losses], 1e-5)
    np.testing.assert_allclose(scalar(run, "val_loss"), [losses[0]] * 2, 1e-5)


def test_a_softmax_that_is_taken_twice_is_named(tmp_path):
    stack = [layers.Dense(3, "softmax", input_shape=(4,)), layers.Softmax()]
    model = keras.Sequential(stack)
    model.compile("sgd", "sparse_categorical_crossentropy")
    with layerscope.watch(model, path=tmp_path):
        model.fit(X, np.arange(12) % 3, **QUIETLY)
    assert "output_mismatch" in [finding.kind for finding in layerscope.diagnose(tmp_path)]


@pytest.mark.parametrize("is_tracked", [True, False])
def test_paramlake_captures_gradients_only_with_auto_tracking(tmp_path, is_tracked):
    model = linear()
    record = paramlake(output_path=tmp_path, run_id="a", gradients={"auto_tracking": is_tracked})
    record(lambda: model.fit(X, Y, epochs=2, **QUIETLY))()
    analyzer = ZarrModelAnalyzer(tmp_path)
    stored = analyzer.get_tensor_data("fc", "weights", "kernel")
    np.testing.assert_array_equal(stored[1], model.get_weights()[0])
    assert len(layerscope.open_run(tmp_path / "a").stats("grad")) == 2 * is_tracked
    if is_tracked:
        first = analyzer.get_tensor_data("fc", "gradients", "kernel")[0]
        np.testing.assert_allclose(first, X[:4].T @ (X[:4] @ KERNEL - Y[:4]) / 4, 1e-4)
