"""Keeping and forwarding scalars with the real trackers. `test_trackers.py` runs this file."""

import json
import math
import os
import struct
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import layerscope

if os.environ.get("WANDB_MODE") != "offline":
    pytest.exit("test_trackers.py sets the variables that keep the trackers offline")
# This is how tensorboard/compat/__init__.py is told not to load TensorFlow, which is slow.
sys.modules["tensorboard.compat.notf"] = sys

ODD = "<b>@here & [x]"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch, recwarn):
    monkeypatch.chdir(tmp_path)
    yield
    assert not [x.message for x in recwarn if x.category is layerscope.LayerscopeWarning]


class Training:
    def __init__(self, depth=1):
        torch.manual_seed(0)
        self.model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(depth)))
        self.model.add_module(ODD, nn.Linear(4, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)
        self.norms = []

    def step(self, scale=1.0):
        self.optimizer.zero_grad()
        loss = self.model(torch.randn(8, 4) * scale).square().mean()
        loss.backward()
        self.norms.append(self.model[0].weight.grad.norm().item())
        self.optimizer.step()
        return loss

    def watch(self, forward):
        return layerscope.watch(self.model, self.optimizer, path="run", quiet=True, forward=forward)


def kept(function, **options):
    """Track a function, and return its run's steps and values by name."""
    layerscope.track(path="run", quiet=True, **options)(function)()
    scalars = layerscope.open_run("run").scalars()
    return {
        name: list(zip(rows["step"], rows["value"], strict=True))
        for name, rows in scalars.groupby("name", observed=True)
    }


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def wandb_records(run):
    """Yield the records of an offline run, whose file is a LevelDB log after seven bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, parts = next(Path(run.dir).parent.glob("*.wandb")).read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        parts, at = parts + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""


def wandb_items(items):
    return {x.key or ".".join(x.nested_key): json.loads(x.value_json) for x in items}


@pytest.mark.parametrize("is_started_before", [False, True])
def test_what_goes_to_a_disabled_wandb_run_is_kept(is_started_before):
    import wandb

    def train():
        training, run = Training(), wandb.run or wandb.init(mode="disabled")
        for step in range(2):
            training.step()
            wandb.log({"a": {"b": step}})
            run.log({"c": step})
        run.summary.update({"best": 1})
        assert run.summary["c"] == 1
        run.finish()

    if is_started_before:
        wandb.init(mode="disabled")
    found = kept(train, forward="wandb")
    assert found["a/b"] == found["c"] == [(0, 0), (1, 1)] and "best" not in found


def test_what_a_loop_logs_is_kept_once_under_the_step_that_it_has_reached():
    losses = []

    def train():
        import mlflow
        import wandb
        from mlflow import log_metric
        from torch.utils.tensorboard import SummaryWriter

        training, writer, held_out = Training(), SummaryWriter("tb"), SummaryWriter("tb/val")
        with wandb.init(), mlflow.start_run() as run, writer, held_out:
            wandb.log({"baseline": 7})
            for epoch in range(2):
                for _ in range(3):
                    losses.append((loss := training.step()).item())
                    wandb.log({"train": {"loss": loss}, "text": "secret", "list": [1], "on": True})
                    writer.add_scalar("train/loss", loss.item(), 1000 * len(losses))
                writer.add_scalar("loss", math.nan, epoch)
                held_out.add_scalar("loss", epoch, epoch)
                writer.add_scalars("Top", {"one": np.float32(epoch)}, epoch)
                log_metric("a", epoch, step=epoch)
                mlflow.log_metrics({"b": epoch})
                mlflow.MlflowClient().log_metric(run.info.run_id, key="c", value=epoch)

    found = kept(train)
    assert found.pop("loss") == found.pop("train/loss") == list(enumerate(losses))
    assert [step for step, _ in found.pop("logged_loss")] == [2, 5]
    by_epoch = dict.fromkeys(["val/loss", "Top/one", "a", "b", "c"], [(2, 0), (5, 1)])  # noqa: RUF024
    assert found == by_epoch | {"baseline": [(0, 7)]}
    assert all(finding.kind != "non_finite" for finding in layerscope.diagnose("run"))


def test_libraries_that_are_in_use_already_are_heard_and_left_as_they_were(monkeypatch):
    import mlflow
    import wandb
    from accelerate import Accelerator
    from torch.utils.tensorboard import SummaryWriter

    monkeypatch.setenv("LAYERSCOPE_DEVICE_PATH", "1")
    accelerator = Accelerator(log_with=["tensorboard", "wandb"], project_dir=".")
    accelerator.init_trackers("project")
    owners = SummaryWriter, wandb.Run, mlflow.MlflowClient
    before = [dict(vars(owner)) for owner in owners], list(sys.meta_path)

    def train():
        training = Training()
        for step in range(2):
            training.step()
            accelerator.log({"both": step}, step=step)
            wandb.log({"tensor": (value := torch.tensor(float(step)))})
            value += 10

    found = kept(train, forward="wandb")
    accelerator.end_training()
    assert found.keys() == {"loss", "both", "tensor"}
    assert found["both"] == found["tensor"] == [(0, 0), (1, 1)]
    assert before == ([dict(vars(owner)) for owner in owners], sys.meta_path)


def test_tensorboardx_is_heard_and_written_to():
    if not os.environ.get("CI"):
        pytest.importorskip("tensorboardX")

    def train():
        from tensorboardX import SummaryWriter

        with SummaryWriter("tb") as writer:
            Training().step()
            writer.add_scalar("a", 1, 50)
            writer.add_scalars("b", {"c": 2}, 50)

    found = kept(train, forward="tensorboard")
    assert (found["a"], found["b/c"], len(found)) == ([(0, 1)], [(0, 2)], 3)
    tags = EventAccumulator("tb").Reload().Tags()["scalars"]
    assert {"a", "layerscope/grad_norm/0.weight"} <= set(tags)


def test_lightnings_metrics_are_kept_on_every_step_and_reach_its_own_mlflow_run():
    import lightning
    from lightning.pytorch.demos.boring_classes import BoringModel
    from lightning.pytorch.loggers import MLFlowLogger

    class Module(BoringModel):
        def training_step(self, batch, index):
            self.log("train_loss", float(self.global_step), on_step=True, on_epoch=True)
            return super().training_step(batch, index)

        def validation_step(self, batch, index):
            self.log("val_loss", float(self.global_step))

    logger = MLFlowLogger(tracking_uri=Path("own").absolute().as_uri())
    limits = {"max_epochs": 2, "limit_train_batches": 3, "limit_val_batches": 2}
    trainer = lightning.Trainer(logger=logger, log_every_n_steps=2, accelerator="cpu", **limits)
    found = kept(lambda: trainer.fit(Module()), forward="mlflow")
    assert len(found.pop("loss")) == 6
    assert found == {
        "train_loss_step": [(step, step) for step in range(6)],
        "train_loss_epoch": [(2, 1), (5, 4)],
        "val_loss": [(2, 3), (5, 6)],
    }
    history = logger.experiment.get_metric_history
    assert len(history(logger.run_id, "layerscope/grad_norm/layer.weight")) == 6


def test_a_trainers_logs_are_kept_once_with_what_a_callback_adds():
    import wandb
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Model(nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x) - labels).square().mean()}

    class Extra(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            if "eval_loss" in logs:
                wandb.log({"perplexity": math.exp(logs["eval_loss"])})

    data = [{"x": torch.ones(4), "labels": torch.ones(1)}] * 8
    often = {"logging_steps": 2, "eval_strategy": "steps", "save_strategy": "no"}
    args = TrainingArguments("out", max_steps=4, report_to=["wandb", "tensorboard"], **often)
    trainer = Trainer(Model(4, 1), args, train_dataset=data, eval_dataset=data, callbacks=[Extra])
    found = kept(trainer.train)
    wandb.finish()
    for name, stored in {"loss": "logged_loss", "eval_loss": "eval_loss"}.items():
        logs = [log for log in trainer.state.log_history if name in log]
        assert found[stored] == [(log["step"] - 1, log[name]) for log in logs] != []
    assert [step for step, _ in found["perplexity"]] == [1, 3]
    assert not [name for name in found if "/" in name]


def test_runs_that_start_late_and_end_early_get_curves_and_findings():
    import mlflow
    import wandb
    from torch.utils.tensorboard import SummaryWriter

    training = Training(depth=20)
    with training.watch(["wandb", "mlflow", "tensorboard"]) as rec:
        training.step()
        rec.flush()
        with wandb.init() as run, mlflow.start_run() as active, SummaryWriter("tb") as writer:
            metrics = lambda: mlflow.get_run(active.info.run_id).data.metrics  # noqa: E731
            wait_for(metrics)
            for step in range(1, 6):
                loss = training.step(math.nan if step == 5 else 1.0).item()
                rec.flush()
                wandb.log({"mine": step})
                writer.add_scalar("mine", loss, step)
                assert mlflow.active_run().info.run_id == active.info.run_id
    assert wandb.run is None and mlflow.active_run() is None
    key, finding = "layerscope/grad_norm/0.weight", "layerscope/finding/non_finite"
    expected = pytest.approx(training.norms, rel=1e-5, nan_ok=True)

    stored = mlflow.get_run(active.info.run_id)
    history = mlflow.MlflowClient().get_metric_history(active.info.run_id, key)
    assert [x.value for x in sorted(history, key=lambda x: x.step)] == expected
    assert len(stored.data.metrics) == 36 and stored.info.status == "FINISHED"
    assert "layerscope/grad_norm/_b_here_x_.weight" in stored.data.metrics
    assert "step 5" in stored.data.tags[finding]

    events = EventAccumulator("tb").Reload()
    assert [x.value for x in events.Scalars(key)] == expected
    assert len(events.Scalars("mine")) == 5
    assert len(events.Tensors(f"{finding}/text_summary")) == 1

    records = list(wandb_records(run))
    rows = [wandb_items(x.history.item) for x in records if x.HasField("history")]
    assert [(row["_step"], row["mine"]) for row in rows if "mine" in row] == [
        (step - 1, step) for step in range(1, 6)
    ]
    points = {row["layerscope/step"]: row[key] for row in rows if key in row}
    assert 5 in points and all(
        float(value) == pytest.approx(training.norms[step], rel=1e-5, nan_ok=True)
        for step, value in points.items()
    )
    titles = [x.alert.title for x in records if x.HasField("alert")]
    assert titles.count("layerscope: non_finite") == 1
    assert any(finding in wandb_items(x.summary.update) for x in records)


def test_no_run_is_started_and_the_user_is_told():
    import mlflow
    import wandb

    training, before = Training(), len(mlflow.MlflowClient().search_runs(["0"]))
    with pytest.warns(layerscope.LayerscopeWarning) as caught, training.watch("wandb,mlflow"):
        training.step()
    assert sum("forwarded nothing" in str(warning.message) for warning in caught) == 2
    assert wandb.run is None and len(mlflow.MlflowClient().search_runs(["0"])) == before


def test_steps_go_on_while_a_tracker_hangs_and_after_it_fails():
    from torch.utils.tensorboard import SummaryWriter

    entered, released = threading.Event(), threading.Event()

    class Stuck(SummaryWriter):
        def add_scalar(self, *_):
            entered.set()
            released.wait(120)
            raise OSError("down")

    training = Training()
    warns = pytest.warns(layerscope.LayerscopeWarning, match="TensorBoard")
    with warns, Stuck("tb"), training.watch("tensorboard") as rec:
        training.step()
        rec.flush()
        assert entered.wait(120)
        for _ in range(5):
            training.step()
            rec.flush()
        assert not layerscope.open_run("run").meta["gaps"]
        released.set()
    assert len(layerscope.open_run("run").steps()) == 6
