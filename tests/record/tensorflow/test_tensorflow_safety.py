"""A watched tf.Module stays the user's, and what does not train stays out of its rows."""

import copy
import gc
import pickle
import threading
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import layerscope
from layerscope._errors import LayerscopeWarning
from layerscope._record.keras import tf_modules
from layerscope._record.tensorflow import messages, summaries
from layerscope._stats.layout import PACKED_FIELDS
from layerscope._stats.packing import Packed
from layerscope._stats.row_buffer import RowBuffer, UnitHistory
from layerscope._stats.rows import RowTableBuilder, Series
from layerscope._stats.sampling import sample_positions
from tests.record.every_framework.leaving import (
    calls,
    ended,
    interrupt_recorder,
    run_without_layerscope,
)
from tests.record.tensorflow.test_tensorflow import (
    COMPILERS,
    Linear,
    Stack,
    X,
    column,
    norms,
    stepper,
)

pytestmark = pytest.mark.slow

LOADS = """
import numpy as np, tensorflow as tf
x, y = np.load("x.npy"), np.load("y.npy")
exported = tf.saved_model.load("exported")
np.testing.assert_allclose(exported.serve(x), y, 1e-5)
lite = tf.lite.Interpreter("model.tflite")
[found] = lite.get_signature_runner()(x=x).values()
np.testing.assert_allclose(found, y, 1e-5)
trainer = tf.saved_model.load("trainer")
losses = [trainer.signatures["train"](x=x)["output_0"] for _ in range(2)] + [trainer.train(x)]
assert losses[0] > losses[1] > losses[2]
"""


def test_tensorflows_private_keras_is_refused(tmp_path):
    private = pytest.importorskip("tensorflow.python.keras.layers")
    holder = Stack()
    holder.blocks.append({"old": (layer := private.Dense(1))})
    for given in (layer, holder, {"new": Stack(), "old": layer}):
        with pytest.raises(layerscope.LayerscopeError, match="private to TensorFlow"):
            layerscope.watch(given, path=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_watch_that_fails_halfway_leaves_nothing(tmp_path, monkeypatch):
    model, divert = Stack(), tf_modules.patch_call
    before = tf.GradientTape.gradient, vars(Stack)["__call__"]
    monkeypatch.setattr(
        tf_modules, "patch_call", lambda m, c: divert(m, c) if m is model else 1 / 0
    )
    with pytest.raises(ZeroDivisionError):
        layerscope.watch(model, path=tmp_path)
    assert (tf.GradientTape.gradient, vars(Stack)["__call__"]) == before
    assert type(vars(model)) is dict


@pytest.mark.parametrize("how", COMPILERS)
@pytest.mark.parametrize("closes", [False, True])
def test_the_model_keeps_its_recorder_and_nothing_keeps_the_model(tmp_path, how, closes):
    model, optimizer, untouched = Linear(), keras.optimizers.SGD(0.1), vars(Linear)["__call__"]
    rec = layerscope.watch(model, optimizer, path=tmp_path, kinds=["activation_grad"], quiet=True)
    rec = rec if closes else None
    gc.collect()
    step = COMPILERS[how](stepper(model, optimizer))
    step(X), step(X)
    if closes:
        rec.close()
    held = [weakref.ref(part) for part in (model, model.w, model.w.handle, optimizer)]
    del model, optimizer, step
    assert calls(ended(tmp_path), "activation_grad", "") == [(0, 0), (1, 0)]
    assert [part() for part in held] == [None] * 4
    assert vars(Linear)["__call__"] is untouched


def test_a_copy_of_a_module_holds_nothing_and_stays_out_of_the_run(tmp_path):
    model, optimizer = Stack(), keras.optimizers.SGD(0.1)
    attributes, bare = set(vars(model)), pickle.dumps(model.blocks[0])
    with layerscope.watch(model, optimizer, path=tmp_path / "run", quiet=True) as rec:
        assert set(vars(model)) == attributes
        assert b"layerscope" not in pickle.dumps(model)
        twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model)), pickle.loads(bare)
        for twin in twins:
            assert type(vars(twin)) is dict
            stepper(twin, keras.optimizers.SGD(0.1))(X)
        stepper(model, optimizer)(X)
        prefix = tf.train.Checkpoint(model=model, optimizer=optimizer).write(str(tmp_path / "c"))
    assert "layerscope" not in str(tf.train.list_variables(prefix))
    assert calls(layerscope.open_run(rec.path), "activation", "blocks/0") == [(0, 0)]


class Trainer(tf.Module):
    def __init__(self):
        self.inner = Linear()

    @tf.function(input_signature=[tf.TensorSpec((None, 4))])
    def train(self, x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(self.inner(x) ** 2)
        self.inner.w.assign_sub(0.1 * tape.gradient(loss, self.inner.w))
        return loss


def test_exports_run_without_layerscope(tmp_path):
    model, trainer = (
        keras.Sequential([keras.Input((4,), 6, name="x"), keras.layers.Dense(2)]),
        Trainer(),
    )
    model.compile("sgd", "mse")
    with (
        layerscope.watch(model, path=tmp_path / "a", quiet=True),
        layerscope.watch(trainer, path=tmp_path / "b", quiet=True),
    ):
        model.train_on_batch(X, X[:, :2])
        model.export(str(tmp_path / "exported"))
        (tmp_path / "model.tflite").write_bytes(
            tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "exported")).convert()
        )
        trainer.train(X)
        signatures = {"train": trainer.train.get_concrete_function()}
        tf.saved_model.save(trainer, str(tmp_path / "trainer"), signatures)
        trainer.train(X)
    assert calls(layerscope.open_run(tmp_path / "b"), "grad", "inner/w") == [(0, 0), (1, 0)]
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", model(X))
    for file in [*tmp_path.glob("*/saved_model.pb"), tmp_path / "model.tflite"]:
        assert b"layerscope" not in file.read_bytes().lower(), file
    run_without_layerscope(LOADS, tmp_path)


@pytest.mark.parametrize("how", ["eager", "graph"])
@pytest.mark.parametrize("kinds", [["activation"], ["activation", "activation_grad"]])
def test_only_the_pass_that_is_differentiated_stays_beside_the_teacher(tmp_path, how, kinds):
    models, optimizer = {"pupil": Linear(0), "teacher": Linear(1)}, keras.optimizers.SGD(0.0)
    pupil, teacher = models.values()

    @COMPILERS[how]
    def step():
        with tf.GradientTape():
            pupil(X[:1])
        with tf.GradientTape() as tape:
            output = pupil(X)
            pupil(X[:2])
            loss = tf.reduce_sum((output - tf.stop_gradient(teacher(X))) ** 2)
        optimizer.apply([tape.gradient(loss, pupil.w)], [pupil.w])

    with layerscope.watch(models, optimizer, path=tmp_path, kinds=kinds, quiet=True):
        step(), step()
    run = layerscope.open_run(tmp_path)
    for kind, name in [*((kind, "pupil") for kind in kinds), ("activation", "teacher")]:
        assert calls(run, kind, name) == [(0, 0), (1, 0)]
    assert column(run, "activation", "pupil") == norms([pupil(X)] * 2)


def test_another_thread_is_left_out_until_it_trains(tmp_path):
    model, optimizer = Linear(), keras.optimizers.SGD(0.1)

    def in_thread(action):
        (thread := threading.Thread(target=action)).start()
        thread.join()

    def validate():
        with tf.GradientTape():
            model(X[:1])

    def differentiate():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(X))
        grads.append(tape.gradient(loss, model.w))

    with layerscope.watch(model, optimizer, path=tmp_path, quiet=True) as rec:
        stepper(model, optimizer)(X)
        in_thread(validate)
        rec.log(loss=1.0)
        for _ in range(2):
            grads = []
            in_thread(differentiate)
            optimizer.apply(grads, [model.w])
    run = layerscope.open_run(tmp_path)
    assert list(run.scalars().query("name == 'loss'")["step"]) == [0]
    assert calls(run, "activation", "") == [(0, 0), (2, 0)]
    assert "other threads" in str(run.meta["unobserved"])


@pytest.mark.parametrize("accumulated", [None, 2, "no optimizer"])
def test_steps_that_overflow_the_buffer_are_still_counted(tmp_path, monkeypatch, accumulated):
    monkeypatch.setenv("LAYERSCOPE_DEVICE_PATH", "1")
    monkeypatch.setattr(messages, "_FEWEST_ROWS", 64)
    model, batches = Linear(), 2 if accumulated == 2 else 1
    optimizer = None
    if accumulated != "no optimizer":
        optimizer = keras.optimizers.SGD(0.0, gradient_accumulation_steps=accumulated)
        optimizer.build([model.w])

    @tf.function
    def steps(first, count):
        for batch in tf.range(first * batches, (first + count) * batches):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(model(tf.fill((1, 4), tf.cast(batch // batches, tf.float32))))
            grad = tape.gradient(loss, model.w)
            if optimizer:
                optimizer.apply([grad], [model.w])

    rec = layerscope.watch(model, optimizer, path=tmp_path, kinds=["grad"], quiet=True)
    with pytest.warns(LayerscopeWarning, match="buffer"), rec:
        steps(tf.constant(0), tf.constant(700)), steps(tf.constant(700), tf.constant(3))
    run = layerscope.open_run(tmp_path)
    rows = run.stats("grad")
    assert list(rows["mean"]) == list(rows["step"])
    assert list(rows["step"][-3:]) == [700, 701, 702]
    assert list(run.steps()["step"]) == list(range(703))
    assert not run.steps()["recorded"].all()
    gaps = {n for gap in run.meta["gaps"] for n in range(gap["first_step"], gap["last_step"] + 1)}
    assert set(range(703)) - set(rows["step"]) <= gaps


@pytest.mark.parametrize("how", ["graph", "xla"])
def test_a_packed_sparse_gradient_has_the_figures_of_the_dense_one(how):
    random = np.random.default_rng(0)
    for rows, picks in ((3, 20), (2**34, 5), (4000, 300)):
        places = random.integers(0, rows, picks)
        values = random.normal(3, 1, (picks, 2)).astype("f4")

        def pack(values, places, rows=rows):
            slices = tf.IndexedSlices(values, places, tf.constant([rows, 2], tf.int64))
            return summaries.pack_sparse(summaries.sparse_rows(slices, True))

        vector = summaries.add_implied_zeros(COMPILERS[how](pack)(values, places).numpy(), 2 * rows)
        sheet, series = RowBuffer(), Series(0, "grad", "w", "")
        sheet.add_packed(0, series, 0, Packed(vector, "float32", (rows, 2)), 1, UnitHistory())
        [row] = RowTableBuilder([series]).table(sheet.collect(1)).to_pylist()
        unique, inverse = np.unique(places, return_inverse=True)
        np.add.at(stored := np.zeros((len(unique), 2)), inverse, values)
        mean = stored.sum() / (2 * rows)
        assert (row["count"], row["zeros"]) == (2 * rows, 2 * (rows - len(unique)))
        lowest = stored.min() if len(unique) == rows else min(stored.min(), 0)
        assert row["min"] == pytest.approx(lowest, 1e-5)
        assert [row[name] for name in ("mean", "std", "norm")] == pytest.approx(
            [mean, ((stored**2).sum() / (2 * rows) - mean**2) ** 0.5, np.linalg.norm(stored)], 1e-4
        )
        if rows == 4000:
            (dense := np.zeros((rows, 2)))[unique] = stored
            expected = dense.ravel()[sample_positions(dense.size)]
            np.testing.assert_allclose(vector[PACKED_FIELDS:], expected, 1e-5)


class Bag(tf.Module):
    def __init__(self):
        self.w = tf.Variable(1.0)

    def __call__(self, bag):
        return self.w * tf.reduce_sum(bag.values)


@pytest.mark.parametrize("how", ["eager", "graph"])
def test_a_sparse_input_is_never_made_dense(tmp_path, how):
    model, optimizer = Bag(), keras.optimizers.SGD(0.1)
    bag = tf.SparseTensor([[0, 1], [5, 2**30]], [3.0, 4.0], (2**10, 2**31))
    with layerscope.watch(model, optimizer, path=tmp_path, quiet=True):
        COMPILERS[how](stepper(model, optimizer))(bag)
    [row] = layerscope.open_run(tmp_path).stats("input").itertuples()
    assert (row.count, row.zeros, row.norm) == (2**41, 2**41 - 2, pytest.approx(5))


@pytest.mark.parametrize("how", COMPILERS)
def test_a_signal_handlers_exception_reaches_the_loop(tmp_path, monkeypatch, how):
    model, optimizer = Linear(), keras.optimizers.SGD(0.0)
    step = COMPILERS[how](stepper(model, optimizer))
    with layerscope.watch(model, optimizer, path=tmp_path, kinds=["grad"], quiet=True) as rec:
        step(X)
        rec.flush()
        interrupt_recorder(lambda: step(X), monkeypatch)
        grads = step(2 * X)
    run = layerscope.open_run(tmp_path)
    assert not run.meta["gaps"]
    assert column(run, "grad", "w")[-1:] == norms(grads)


@pytest.mark.parametrize("how", ["graph", "xla"])
def test_a_metric_that_is_registered_late_gets_its_tensors(tmp_path, how):
    model, optimizer = Linear(), keras.optimizers.SGD(0.0)
    step = COMPILERS[how](stepper(model, optimizer))
    with layerscope.watch(model, optimizer, path=tmp_path, kinds=["grad"], quiet=True) as rec:
        step(X)
        rec.metric("activation")(np.ptp)
        step(X)
    [row] = layerscope.open_run(tmp_path).stats("custom").itertuples()
    assert (row.step, row.mean) == (1, pytest.approx(np.ptp(model(X)), 1e-5))


class Many(Linear):
    def __call__(self, x):
        return [x @ self.w] * 300


def test_outputs_past_the_256th_are_said_to_be_left_out(tmp_path):
    model = Many()
    with layerscope.watch(model, path=tmp_path, quiet=True), tf.GradientTape():
        assert len(model(X)) == 300
    run = layerscope.open_run(tmp_path)
    assert set(run.stats("activation")["name"]) == {f"[{n}]" for n in range(256)}
    assert "first 256" in str(run.meta["unobserved"])


class Embedding(tf.Module):
    def __init__(self):
        self.table = tf.Variable(np.random.default_rng(0).normal(size=(50_000, 16)).astype("f4"))

    def __call__(self, ids):
        return tf.gather(self.table, ids)


@pytest.mark.parametrize("how", COMPILERS)
def test_a_large_embeddings_update_is_right(tmp_path, how):
    model, optimizer, true = Embedding(), keras.optimizers.SGD(1.0), []
    step = COMPILERS[how](stepper(model, optimizer))
    with layerscope.watch(model, optimizer, path=tmp_path, kinds=["grad", "update"], quiet=True):
        for ids in np.random.default_rng(0).integers(0, 50_000, (3, 16)):
            before = model.table.numpy()
            step(tf.constant(ids))
            true.append(np.linalg.norm(model.table.numpy() - before))
    assert column(layerscope.open_run(tmp_path), "update", "table") == pytest.approx(true, 0.01)
