import math
import os
import subprocess
import sys

import pytest
import torch

import layerscope
from layerscope._record import live
from tests.record.alerts.training import Training
from tests.support.webhooks import SECRET, wait_until, webhook


def status(path):
    meta = layerscope.open_run(path).meta
    return meta["status"], meta["error"]


@pytest.mark.parametrize("has_optimizer", [True, False])
def test_a_plain_loop_is_stopped_by_an_exception(path, has_optimizer):
    training, options = Training(), {"stop_on": "non_finite", "quiet": True}
    with (
        pytest.raises(layerscope.TrainingStoppedError, match="non_finite from step 3"),
        layerscope.watch(*training.parts[: 1 + has_optimizer], path=path, **options) as rec,
    ):
        training.run(rec, 3)
        wait_until(lambda: training.run(rec, 1, logged=math.nan))
    assert status(path) == ("stopped", "non_finite")
    assert "crashed" not in str(layerscope.diagnose(path))


def test_only_the_chosen_findings_stop(path, monkeypatch):
    monkeypatch.setattr(live, "_ALERT_FIRST_SECONDS", 0.01)
    monkeypatch.setattr(live, "_ALERT_CPU_SHARE", 10)
    training, seen = Training(), []
    options = {"stop_on": ["dead_units"], "on_finding": seen.append, "quiet": True}
    with layerscope.watch(*training.parts, path=path, **options) as rec:
        training.run(rec, 1, logged=math.nan)
        wait_until(lambda: seen)
        training.run(rec, 2)
    assert status(path) == ("finished", None)
    options |= {"stop_on": "warning", "flush_seconds": 0.1}
    with (
        pytest.raises(layerscope.TrainingStoppedError, match="gradient_not_cleared"),
        layerscope.watch(*training.parts, path=f"{path}-2", **options) as rec,
    ):
        training.run(rec, 20, clear=False)
        rec.flush()
        wait_until(lambda: training.run(rec, 1, clear=False))


class Broken(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum() * math.nan}


@pytest.mark.slow
def test_transformers_trainer_returns(path, tmp_path):
    from transformers import Trainer, TrainingArguments

    from layerscope.callbacks import TransformersCallback

    args = TrainingArguments(tmp_path / "out", max_steps=5000, report_to="none", save_strategy="no")
    callback = TransformersCallback(path=path, stop_on="error", quiet=True)
    data = [{"x": torch.ones(2)}] * 64
    result = Trainer(Broken(2, 1), args, train_dataset=data, callbacks=[callback]).train()
    assert result.global_step < 5000 and status(path) == ("stopped", "non_finite")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_lightning_returns_in_spite_of_min_steps(path):
    import lightning
    from lightning.pytorch.demos.boring_classes import BoringModel

    from layerscope.callbacks import LightningCallback

    model, callback = BoringModel(), LightningCallback(path=path, stop_on="error", quiet=True)
    model.layer.bias.data.fill_(math.nan)
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = lightning.Trainer(
        min_steps=5000, max_steps=5000, limit_val_batches=0, callbacks=[callback], **off
    )
    trainer.fit(model)
    assert trainer.global_step < 5000 and status(path) == ("stopped", "non_finite")


SCRIPT = """
import math, sys, torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
try:
    while True:
        model(torch.full((8, 4), math.nan)).square().mean().backward()
        optimizer.step()
except RuntimeError:
    sys.exit(0)
"""


@pytest.mark.slow
def test_the_run_command_fails_after_a_stop_that_the_script_swallows(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    flags = "--path", "a", "--webhook", "$HOOK", "--stop-on", "non_finite"
    command = [sys.executable, "-m", "layerscope", "run", *flags, "train.py"]
    with webhook() as server:
        variables = os.environ | {"HOOK": server.url}
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 1 and "stop_on ended" in done.stderr and SECRET not in done.stderr
    assert "non_finite" in server.kinds() and "crashed" not in server.kinds()
    assert status(tmp_path / "a") == ("stopped", "non_finite")
