"""The ring at its limits, and replicas."""

import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import layerscope
from layerscope._errors import LayerscopeWarning
from layerscope._frameworks.tensorflow import internals
from layerscope._record.tensorflow import messages, summaries
from layerscope._stats import packing
from tests.record.budgets import full_steps, norms_of, strides

MIRRORED = """
import sys
import tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
import keras, layerscope

class Scale(tf.Module):
    def __init__(self):
        self.w = tf.Variable([1.0])
    def __call__(self, x):
        return x * self.w

strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
with strategy.scope():
    model, optimizer = Scale(), keras.optimizers.SGD(0.5)
    rec = layerscope.watch(model, optimizer, path=sys.argv[1])

def step(x):
    with tf.GradientTape() as tape:
        loss = model(x)
    optimizer.apply(tape.gradient(loss, [model.w]), [model.w])

shares = strategy.experimental_distribute_values_from_function(
    lambda replica: tf.constant([3.0 + replica.replica_id_in_sync_group])
)
compiled = tf.function(lambda: strategy.run(step, [shares]))
compiled(), compiled(), strategy.run(step, [shares])
rec.close()
"""


@pytest.mark.slow
def test_under_a_strategy_the_gradient_is_the_replicas_sum(tmp_path):
    environment = os.environ | {"KERAS_BACKEND": "tensorflow"}
    subprocess.run([sys.executable, "-c", MIRRORED, tmp_path / "run"], env=environment, check=True)
    run = layerscope.open_run(tmp_path / "run")
    assert run.stats("grad", "w")[["step", "mean"]].to_numpy().tolist() == [[0, 7], [1, 7], [2, 7]]
    assert run.stats("update", "w")["mean"].tolist() == [-3.5] * 3
    assert run.stats("activation", "")["mean"].tolist() == [3, -7.5, -18]
    assert not run.meta["gaps"]


def test_the_host_reads_a_tensor_in_place():
    tensor = tf.ones(1000)
    assert np.shares_memory(internals.view(tensor), internals.view(tensor))


@pytest.mark.parametrize("count", [5, 2048, 2049, 123_457])
def test_a_graph_samples_where_the_kernel_does(count):
    spec = tf.TensorSpec([None])
    pack = tf.function(lambda x: summaries.pack(x, None), input_signature=[spec], autograph=False)
    values = np.arange(count, dtype="f4")
    expected = packing.pack(np, values)
    np.testing.assert_allclose(pack(values)[: len(expected)], expected, rtol=1e-5, atol=1e-5)


def test_the_ring_keeps_every_bit_under_xla():
    given = [
        np.array([[2**62 + 1, -1, 1]]),
        np.array([1e-300, np.nan]),
        np.array([True, False]),
        np.array([1 + 2j], "c8"),
        np.array(0.1, "f2"),
    ]
    specs = [tf.TensorSpec([None] * array.ndim, array.dtype) for array in given]
    buffer = messages.MessageBuffer()

    @tf.function(jit_compile=True, input_signature=specs, autograph=False)
    def write(*values):
        buffer.write(print, values, False)

    write(*given)
    ((_, found),) = buffer.drain(pytest.fail)
    for array, original in zip(found, given, strict=True):
        np.testing.assert_array_equal(array, original, strict=True)


def test_an_overflow_is_a_gap_that_loses_no_step_and_is_not_repeated(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERSCOPE_DEVICE_PATH", "1")
    monkeypatch.setattr(messages, "_FEWEST_ROWS", 512)
    model = keras.Sequential([keras.Input((40,)), keras.layers.Dense(40, use_bias=False)])
    optimizer = keras.optimizers.SGD(0.1)
    optimizer.build(model.weights)

    @tf.function
    def twenty():
        for _ in tf.range(20):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(tf.ones((1, 40))))
            optimizer.apply(tape.gradient(loss, model.weights), model.weights)

    rec = layerscope.watch(model, optimizer, path=tmp_path, kinds=["grad"], quiet=True)
    with pytest.warns(LayerscopeWarning, match="buffer"), rec:
        twenty(), twenty()
    run = layerscope.open_run(tmp_path)
    (gap,) = run.meta["gaps"]
    assert run.steps()["step"].tolist() == list(range(40))
    assert gap["last_step"] == 19
    kept = run.stats("grad")["step"].tolist()
    assert kept[: gap["first_step"]] == list(range(gap["first_step"]))
    assert kept[-20:] == list(range(20, 40))


def test_a_call_of_many_steps_keeps_to_the_budgets_stride(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERSCOPE_DEVICE_PATH", "1")
    strides(monkeypatch)[0] = 16
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, use_bias=False, name="fc")])
    optimizer = keras.optimizers.SGD(0.0)
    optimizer.build(model.weights)

    @tf.function
    def steps():
        for number in tf.range(70.0):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(model(tf.fill((1, 4), number)))
            optimizer.apply(tape.gradient(loss, model.weights), model.weights)

    with layerscope.watch(model, optimizer, path=tmp_path, kinds=["grad"], budget=0.05, quiet=True):
        steps()
    run = layerscope.open_run(tmp_path)
    assert full_steps(run) == [*range(31), 32, 48, 64]
    np.testing.assert_allclose(norms_of(run, "fc/kernel"), np.arange(70) * 2, 1e-5)
