"""Keras 2, as `tf.keras` under TF_USE_LEGACY_KERAS=1."""

from contextlib import nullcontext

import tensorflow as tf

import layerscope
from tests.record.every_framework.suite import BATCH, Trained

RELOAD = """
import tf_keras
models = [tf_keras.models.load_model({!r} + suffix) for suffix in (".keras", ".h5", "")]
assert len({{model(tf_keras.backend.eye(8)).numpy().sum() for model in models}}) == 1
print(sum(weight.sum() for weight in models[-1].get_weights()))
"""


def train(variant, network, x, y, steps, rate, path=None, saved=None):
    keras = tf.keras
    assert keras.Model.__module__.startswith("tf_keras.")
    layers = [keras.layers.Dense(len(d.bias), d.activation, name=d.name) for d in network]
    model = keras.Sequential([keras.Input(x.shape[2:]), *layers])
    model.set_weights([part for dense in network for part in (dense.kernel, dense.bias)])
    model.compile(keras.optimizers.SGD(rate), "mse", **variant)
    x, y = (data.reshape(steps * BATCH, -1) for data in (x, y))
    with layerscope.watch(model, path=path) if path else nullcontext():
        model.fit(x, y, BATCH, shuffle=False, verbose=0, validation_data=(x[:8] + 9, y[:8]))
        for suffix in (".keras", ".h5", "") if saved else ():
            model.save(f"{saved}{suffix}")
    return Trained(
        {layer.name: tuple(layer.get_weights()) for layer in layers},
        lambda layer, part: f"{layer}/{part}",
        fused=True,
        needs=frozenset({"tensorflow", "keras", "jax"}),  # TensorFlow imports JAX if it is there.
        reload=RELOAD.format(str(saved)),
    )
