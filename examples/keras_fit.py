"""Records a Keras model's `fit`, on whichever backend KERAS_BACKEND names."""

import keras
import numpy as np

import layerscope
from layerscope.callbacks import KerasCallback

keras.utils.set_random_seed(0)
x = np.random.default_rng(0).normal(size=(1280, 16)).astype("float32")
y = (x[:, 0] + x[:, 1] > 0).astype("float32")

model = keras.Sequential(
    [
        keras.Input((16,)),
        keras.layers.Dense(32, activation="relu", name="hidden"),
        keras.layers.Dense(1, name="head"),
    ]
)
model.compile(keras.optimizers.Adam(0.01), keras.losses.BinaryCrossentropy(from_logits=True))

recording = KerasCallback()
model.fit(x, y, epochs=2, validation_split=0.2, callbacks=[recording], verbose=0)

run = layerscope.open_run(recording.path)
print(run.stats(kind="grad", name="hidden/kernel")[["step", "norm"]].tail())
for finding in layerscope.diagnose(run):
    print(finding)
