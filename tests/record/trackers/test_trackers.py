"""Runs the tests that need W&B and MLflow, and tests what needs neither."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

import layerscope
from layerscope._record.options import parse_options
from tests.store import synthetic
from tests.support.child_tests import run_tests_with


@pytest.mark.slow
def test_with_the_trackers_and_pytorch(tmp_path):
    folders = ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR", "ARTIFACT_DIR")
    run_tests_with(
        "trackers",
        str(Path(__file__).with_name("with_trackers.py")),
        **{f"WANDB_{name}": str(tmp_path) for name in folders},
        WANDB_MODE="offline",
        WANDB_ERROR_REPORTING="false",
        WANDB_SILENT="true",
        WANDB_CONSOLE="off",
        MLFLOW_DISABLE_TELEMETRY="true",
        MLFLOW_ALLOW_FILE_STORE="true",
        MLFLOW_TRACKING_URI=(tmp_path / "mlruns").as_uri(),
        HF_HUB_OFFLINE="1",
    )


def test_a_missing_or_unknown_tracker_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(layerscope.LayerscopeError, match="pip install wandb"):
        parse_options(None, {"forward": "tensorboard,wandb"})
    with pytest.raises(layerscope.LayerscopeError, match="mlflow"):
        parse_options({"forward": ["mlfow"]}, {})


def test_every_reader_knows_the_loss_by_a_usual_name(tmp_path):
    steps = np.arange(100)
    falling, rising = 3 * 0.97**steps, 1 + np.abs(steps - 30) / 20
    writer = synthetic.new_writer(tmp_path / "run")
    for name, values in {"Accuracy": steps, "Loss/train": falling, "Loss/val": rising}.items():
        columns = {"step": steps, "source": "user", "name": name, "value": values * 1.0}
        writer.append("scalars", synthetic.table_of("scalars", **columns))
    writer.close("finished")
    run = layerscope.open_run(tmp_path / "run")
    assert [f.step for f in layerscope.diagnose(run) if f.kind == "overfitting"] == [30]
    assert layerscope.list_runs(tmp_path)["loss"].tolist() == [falling[-1]]
    drawn = run.plot.loss(findings=False).axes[0].lines[0].get_ydata()
    assert np.nanmax(drawn) == pytest.approx(3)


@pytest.mark.slow
def test_keras_and_tensorflow_summaries_are_kept_once_and_forwarded_to(tmp_path):
    import keras
    import tensorflow as tf
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    if keras.backend.backend() != "tensorflow":
        pytest.skip("needs Keras on TensorFlow")
    logs, before = tmp_path / "logs", (tf.summary.scalar, keras.callbacks.CallbackList.on_epoch_end)

    @layerscope.track(path=tmp_path / "run", quiet=True, forward="tensorboard")
    def train():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, name="out")])
        model.compile("sgd", "mse")
        writer = tf.summary.create_file_writer(os.fspath(logs / "test"))

        def at_end(epoch, _):
            with writer.as_default():
                tf.summary.scalar("score", tf.constant(epoch + 0.5), step=epoch)

        callbacks = [
            keras.callbacks.TensorBoard(logs, write_graph=False),
            keras.callbacks.LambdaCallback(on_epoch_end=at_end),
        ]
        x, y = np.ones((8, 4), "float32"), np.ones((8, 1), "float32")
        model.fit(x, y, 2, 2, 0, callbacks, validation_data=(x, y))
        model.train_on_batch(x * np.nan, y)

    train()
    assert before == (tf.summary.scalar, keras.callbacks.CallbackList.on_epoch_end)
    scalars = layerscope.open_run(train.path).scalars()
    assert set(scalars["name"]) == {"loss", "val_loss", "test/score", "epoch_learning_rate"}
    scores = scalars[scalars["name"] == "test/score"]
    assert scores[["step", "value"]].values.tolist() == [[3, 0.5], [7, 1.5]]
    events = EventAccumulator(os.fspath(logs / "layerscope")).Reload()
    assert [e.step for e in events.Scalars("layerscope/activation_rms/out")] == list(range(9))
    assert "layerscope/finding/non_finite/text_summary" in events.Tags()["tensors"]
