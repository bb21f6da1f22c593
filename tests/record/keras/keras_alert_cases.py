"""``stop_on`` and hangs in Keras. `test_keras.py` runs these on each backend."""

import keras
import numpy as np
import pytest

import layerscope
from layerscope._record.alerts import hangs
from layerscope.callbacks import KerasCallback
from tests.support.webhooks import wait_until

X, Y = np.full((64, 2), np.nan, "float32"), np.ones((64, 1), "float32")


def compiled():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def test_stop_on_ends_fit_by_its_flag(tmp_path):
    seen = []
    callback = KerasCallback(path=tmp_path, stop_on="error", on_finding=seen.append, quiet=True)
    history = compiled().fit(X, Y, batch_size=2, epochs=500, callbacks=[callback], verbose=0)
    assert len(history.epoch) < 500 and "non_finite" in [each.kind for each in seen]
    assert layerscope.open_run(tmp_path).meta["status"] == "stopped"


def test_stop_on_raises_from_train_on_batch(tmp_path):
    model = compiled()
    with (
        pytest.raises(layerscope.TrainingStoppedError),
        layerscope.watch(model, path=tmp_path, stop_on="non_finite", quiet=True),
    ):
        wait_until(lambda: model.train_on_batch(X, Y) is None)
    assert len(model.get_weights()) == 2


def test_a_nan_in_the_gradients_alone_does_not_wait_for_the_flush(tmp_path):
    model, seen = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]), []
    model.compile("sgd", lambda _, output: keras.ops.sqrt(keras.ops.square(0 * output)))
    with layerscope.watch(
        model, path=tmp_path, flush_seconds=3600, on_finding=seen.append, quiet=True
    ):
        model.train_on_batch(np.ones((4, 2), "float32"), Y[:4])
        wait_until(lambda: "non_finite" in [each.kind for each in seen])


def test_a_stuck_layer_is_a_hang(tmp_path, monkeypatch):
    monkeypatch.setattr(hangs, "HANG_SECONDS", 2.0)
    monkeypatch.setattr(hangs, "_FIRST_STEP_FACTOR", 10**6)
    monkeypatch.setattr(hangs, "_TIMES_USUAL", 0)
    seen, stalls = [], []

    class Stuck(keras.layers.Layer):
        def call(self, x):
            wait_until(lambda: not stalls or seen, 30)
            return x

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1), Stuck(name="stuck")])
    model.compile("sgd", "mse", run_eagerly=True)
    with layerscope.watch(model, path=tmp_path, on_finding=seen.append, quiet=True):
        for _ in range(2):
            model.train_on_batch(np.ones((4, 2), "float32"), Y[:4])
            stalls.append(True)
    assert (seen[0].kind, seen[0].step, seen[0].layer) == ("hang", 1, "stuck")
