"""Records a small GPT-2, made from its config, as Hugging Face's Trainer trains it."""

from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import layerscope
from layerscope.callbacks import TransformersCallback

config = GPT2Config(vocab_size=64, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
rows = [[(start + offset) % 64 for offset in range(16)] for start in range(64)]
callback = TransformersCallback()
Trainer(
    GPT2LMHeadModel(config),
    TrainingArguments(
        "checkpoints",
        max_steps=20,
        learning_rate=1e-3,
        gradient_accumulation_steps=2,
        save_strategy="no",
    ),
    train_dataset=[{"input_ids": row, "labels": row} for row in rows],
    callbacks=[callback],
).train()

run = layerscope.open_run(callback.path)
print(run.stats("grad", "*.attn.c_attn.weight")[["step", "name", "norm"]].tail())
