"""Record a hand-written GradientTape loop under tf.function."""

import keras
import tensorflow as tf

import layerscope

keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input((8,)),
        keras.layers.Dense(32, activation="tanh", name="hidden"),
        keras.layers.Dense(1, name="head"),
    ]
)
optimizer = keras.optimizers.Adam(0.01)


@tf.function
def train_step(x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return loss


with layerscope.watch(model, optimizer) as rec:
    for _ in range(100):
        x = tf.random.normal((64, 8))
        rec.log(loss=train_step(x, tf.sin(x[:, :1])))

run = layerscope.open_run(rec.path)
print(run.stats(kind="grad", name="hidden/kernel")[["step", "norm"]].tail())
