"""Checks that a real fine-tune, recorded with ``layerscope run``, raises no alarm.

Trains distilbert/distilgpt2, which is downloaded once, on Python's help text through Trainer.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = "distilbert/distilgpt2"
STEPS, BATCH, LENGTH = 32, 2, 48


def train(folder: str) -> None:
    from pydoc_data.topics import topics

    from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

    text = " ".join(" ".join(topics.values()).split())[:100_000]
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"]
    rows = [tokens[start : start + LENGTH] for start in range(0, len(tokens) - LENGTH, LENGTH)]
    args = TrainingArguments(
        folder, max_steps=STEPS, per_device_train_batch_size=BATCH, save_strategy="no"
    )
    dataset = [{"input_ids": row, "labels": row} for row in rows]
    Trainer(AutoModelForCausalLM.from_pretrained(MODEL), args, train_dataset=dataset).train()


def main() -> int:
    program = [sys.executable, "-m", "layerscope"]
    with tempfile.TemporaryDirectory() as folder:
        run = str(Path(folder, "run"))
        subprocess.run([*program, "run", "--path", run, __file__, "--train", folder], check=True)
        return subprocess.run([*program, "diagnose", run]).returncode


if __name__ == "__main__":
    if sys.argv[1:2] == ["--train"]:
        train(sys.argv[2])
    else:
        sys.exit(main())
