"""What is found in Keras optimizers."""

import keras
import numpy as np
import pytest

import layerscope

pytestmark = pytest.mark.filterwarnings("error::layerscope.LayerscopeWarning")
schedules = keras.optimizers.schedules


@pytest.mark.parametrize(
    ("rate", "expected"),
    [
        (0.003, 0.003),
        (schedules.CosineDecay(0.0, 100, warmup_target=0.003, warmup_steps=10), 0.003),
        (schedules.PiecewiseConstantDecay([5, 9], [0.001, 0.003, 0.002]), 0.003),
        (lambda: 0.003, None),
    ],
)
def test_lr_is_the_peak(path, rate, expected):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.AdamW(rate, 0.25)), "mse")
    layerscope.watch(model, path=path, quiet=True).close()
    found = layerscope.open_run(path).hparams
    assert (found.get("lr"), found["optimizer"], found["weight_decay"]) == (expected, "AdamW", 0.25)


@pytest.mark.slow
def test_a_model_that_is_compiled_after_watch(path):
    keras.utils.set_random_seed(11)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    with layerscope.watch(model, path=path, quiet=True, records=(), kinds="grad"):
        model.compile(keras.optimizers.SGD(0.02), "mse")
        model.fit(np.ones((4, 2)), np.ones((4, 1)), verbose=0)
    found = layerscope.open_run(path).hparams
    assert (found["lr"], found["optimizer"], found["seed"]) == (0.02, "SGD", 11)
