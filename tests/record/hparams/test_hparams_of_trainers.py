"""What is found in Transformers and Lightning."""

import lightning
import pytest
import transformers
from lightning.pytorch.demos.boring_classes import BoringModel

import layerscope
from layerscope.callbacks import LightningCallback, TransformersCallback

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::layerscope.LayerscopeWarning")]


def record(path, callback, fit):
    options = {"path": path, "quiet": True, "records": (), "kinds": "grad"}
    if callback:
        fit([callback(**options)])
    else:
        layerscope.track(**options)(fit)([])
    return layerscope.open_run(path).hparams


@pytest.mark.parametrize("callback", [TransformersCallback, None])
def test_transformers(path, tmp_path, callback):
    def fit(callbacks):
        config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1)
        words = ["--learning_rate", "0.002", "--warmup_steps", "50", "--max_steps", "2"]
        words += ["--output_dir", str(tmp_path / "out"), "--hub_token", "hunter2", "--seed", "5"]
        words += ["--report_to", "none", "--save_strategy", "no", "--run_name", "hunter2"]
        parser = transformers.HfArgumentParser(transformers.TrainingArguments)
        transformers.Trainer(
            transformers.GPT2LMHeadModel(config),
            *parser.parse_args_into_dataclasses(words),
            train_dataset=[{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8,
            callbacks=callbacks,
        ).train()

    found = record(path, callback, fit)
    expected = {"lr": 0.002, "optimizer": "AdamW", "warmup_steps": 50, "seed": 5}
    expected |= {"lr_scheduler_type": "linear", "model.n_embd": 8, "model.model_type": "gpt2"}
    assert expected.items() <= found.items()
    assert "hunter2" not in repr(found)
    assert str(tmp_path) not in repr(found)
    assert "n_embd" not in found


class Tuned(BoringModel):
    def __init__(self, width, title):
        super().__init__()
        self.save_hyperparameters()


@pytest.mark.parametrize("callback", [LightningCallback, None])
def test_lightning(path, callback):
    def fit(callbacks):
        off = ["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"]
        trainer = lightning.Trainer(max_steps=2, callbacks=callbacks, **dict.fromkeys(off, False))
        trainer.fit(Tuned(16, "mine"))

    found = record(path, callback, fit)
    expected = {"width": 16, "lr": 0.1, "optimizer": "SGD", "max_steps": 2, "precision": "32-true"}
    assert expected.items() <= found.items()
    assert "title" not in found
