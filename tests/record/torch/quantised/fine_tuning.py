"""LoRA and QLoRA through Trainer run unchanged under ``layerscope run``."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import layerscope
from tests.support.loops import scalar

SCRIPT = str(Path(__file__).with_name("fine_tune.py"))
BASE_WEIGHT = "base_model.model.model.layers.0.mlp.up_proj.base_layer.weight"


@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_a_fine_tune(method, tmp_path, monkeypatch):
    base, bare, recorded, path = (tmp_path / name for name in ("base", "bare", "recorded", "run"))
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes))
    model.save_pretrained(base)
    monkeypatch.setattr(sys, "argv", [SCRIPT, method, str(base), str(bare)])
    runpy.run_path(SCRIPT)
    command = [sys.executable, "-m", "layerscope", "run", "--path", path, SCRIPT]
    subprocess.run([*command, method, base, recorded], check=True)

    for file in ("adapter_model.safetensors", "checkpoint-30/adapter_model.safetensors"):
        assert (bare / file).read_bytes() == (recorded / file).read_bytes()
    run, history = layerscope.open_run(path), json.loads((bare / "history.json").read_text())
    losses = [entry["loss"] for entry in history if "loss" in entry]
    assert list(run.steps()["step"]) == list(range(40))
    np.testing.assert_allclose(list(scalar(run, "loss").values()), losses, rtol=1e-4)
    assert not run.meta["gaps"]
    assert [finding for finding in layerscope.diagnose(run) if finding.severity != "info"] == []

    rows, weight = run.stats("weight", BASE_WEIGHT), model.model.layers[0].mlp.up_proj.weight
    assert list(rows["count"]) == [weight.numel()] * 40
    np.testing.assert_allclose(rows["norm"], weight.norm().item(), rtol=0.02)
    layers = run.layers
    frozen = layers[~layers["layer"].str.contains("lora_")]["parameters"].sum()
    assert frozen == model.num_parameters()
    trained = run.stats("update")
    assert trained["name"].str.contains("lora_").all()
    assert len(trained) == 40 * 2 * 7 * 2
