"""A user's script, which knows nothing of layerscope: ``fine_tune.py lora|qlora BASE OUTPUT``."""

import json
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import (
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    Trainer,
    TrainingArguments,
    set_seed,
)

method, base, output = sys.argv[1:]
set_seed(0)
if method == "qlora":
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_quant_storage=torch.bfloat16,
    )
    model = AutoModelForCausalLM.from_pretrained(base, quantization_config=config, device_map="cpu")
    model = prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    for layer in model.modules():
        # On some processors, evaluation gives a layer a layout through which no gradient passes.
        layer.support_avx512bf16_for_cpu = False
else:
    model = AutoModelForCausalLM.from_pretrained(base)
adapters = LoraConfig(r=8, lora_dropout=0.05, target_modules="all-linear", task_type="CAUSAL_LM")
model = get_peft_model(model, adapters)

texts = torch.randint(1, 3, (352, 16)).cumsum(1) + torch.randint(16, (352, 1))
examples = [{"input_ids": text, "labels": text} for text in texts]
arguments = TrainingArguments(
    output,
    max_steps=40,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    gradient_checkpointing=True,
    learning_rate=1e-3,
    optim="paged_adamw_8bit" if method == "qlora" else "adamw_torch",
    eval_strategy="steps",
    eval_steps=15,
    save_steps=15,
    logging_steps=1,
    report_to="none",
    disable_tqdm=True,
    use_cpu=True,
)
trainer = Trainer(model, arguments, train_dataset=examples[32:], eval_dataset=examples[:32])
trainer.train()
trainer.save_model()
Path(output, "history.json").write_text(json.dumps(trainer.state.log_history))
