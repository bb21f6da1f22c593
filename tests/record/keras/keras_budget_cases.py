"""The budget in Keras, on the backend of this process. test_keras.py runs these once for each."""

from types import SimpleNamespace

import numpy as np
import pytest
from keras import layers, optimizers

import layerscope
from layerscope._record import budget
from tests.record.budgets import FIRST, full_steps, norms_of, strides
from tests.record.keras.keras_alone import BACKEND, keras

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(160, 3)).astype("f4"), RNG.normal(size=(160, 3)).astype("f4")
# The layer "log" makes a NaN of this, in step 13.
X[13 * 8, 0] = -100

pytestmark = pytest.mark.filterwarnings("error::layerscope.LayerscopeWarning")


class Weights(keras.callbacks.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, batch, logs=None):
        if BACKEND == "jax":
            self.model.jax_state_sync()
        self.seen.append(self.model.get_weights()[0])


def build():
    keras.utils.set_random_seed(0)
    log = layers.Lambda(lambda x: keras.ops.log(x + 9), name="log")
    model = keras.Sequential([keras.Input((3,), 8), log, layers.Dense(3, name="b")])
    model.compile(optimizers.SGD(0.01), "mse", jit_compile=BACKEND == "jax")
    return model


def fit(model):
    first, weights = model.get_weights()[0], Weights()
    model.fit(X, Y, batch_size=8, shuffle=False, verbose=0, callbacks=[weights])
    return np.stack([first, *weights.seen])


@pytest.mark.parametrize("on_device", [True, False])
def test_light_steps_have_norms_and_name_a_nans_layer(tmp_path, monkeypatch, on_device):
    monkeypatch.setenv("LAYERSCOPE_DEVICE_PATH", str(int(on_device)))
    monkeypatch.setattr(budget, "FIRST_STEPS", FIRST)
    strides(monkeypatch)[0] = 8
    options = {"kinds": ["grad", "activation"], "quiet": True}
    # An accelerator has a budget by default. PyTorch goes by a tensor's real device.
    if on_device and BACKEND == "jax":
        monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    elif on_device and BACKEND == "tensorflow":
        gpu = SimpleNamespace(device_type="GPU")
        monkeypatch.setattr("tensorflow.config.list_logical_devices", lambda *_: [gpu])
    else:
        options["budget"] = 0.05
    with layerscope.watch(model := build(), path=tmp_path, **options):
        weights = fit(model)
    np.testing.assert_array_equal(weights, fit(build()))
    run = layerscope.open_run(tmp_path)
    assert not run.meta["gaps"]
    full = full_steps(run)
    assert full == [0, 1, 2, 8, *range(14, 20)]
    expected = np.linalg.norm(np.diff(weights, axis=0), axis=(1, 2)) / 0.01
    np.testing.assert_allclose(norms_of(run, "b/kernel"), expected, 1e-3)
    [finding] = [each for each in layerscope.diagnose(run) if each.kind == "non_finite"]
    assert (finding.step, finding.layer) == (13, "log")
