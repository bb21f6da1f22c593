"""A training by Transformers' Trainer with DeepSpeed, which knows nothing of layerscope."""

import json
import sys
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

STEPS = 12


def train(config, callbacks=None):
    """Return what the trainer has logged, and this rank's final weights."""
    auto = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    arguments = TrainingArguments(
        "out",
        deepspeed=config | dict.fromkeys(auto, "auto"),
        max_steps=STEPS,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=3e-3,
        weight_decay=0.01,
        logging_steps=1,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2))
    rows = (torch.randint(32, (256, 1)) + torch.randint(1, 3, (256, 8)).cumsum(1)) % 32
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = Trainer(model, arguments, train_dataset=data, callbacks=callbacks)
    trainer.train()
    weights = [getattr(p, "ds_tensor", p).tolist() for p in model.parameters()]
    return [entry for entry in trainer.state.log_history if "loss" in entry], weights


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(train(json.loads(sys.argv[1]))))
