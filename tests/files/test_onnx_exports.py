"""ONNX exports against the PyTorch models that they were made from.

The newer exporter needs onnxscript and is slow, so its output is kept as a fixture. To make that
again, install onnxscript and run ``python -m tests.files.test_onnx_exports``.
"""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import layerscope
from tests.support.libraries import needed

onnx = needed("onnx")
FIXTURE = Path(__file__).with_name("dynamo_export.onnx")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.twice, self.norm = nn.Linear(4, 4, bias=False), nn.LayerNorm(4)
        self.mlp = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 4, bias=False))
        self.weight = nn.Parameter(torch.empty(4, 4))

    def forward(self, x):
        return self.norm(self.mlp(self.twice(self.twice(x))) @ self.weight)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(5, 4), nn.ModuleList([Block(), Block()])
        self.attention, self.head = nn.MultiheadAttention(4, 2), nn.Linear(4, 5, bias=False)
        self.head.weight = self.embed.weight
        for number, (name, weight) in enumerate(self.named_parameters()):
            # The norms stay equal, so that the exporters store them once.
            if "norm" not in name:
                weight.data = (torch.arange(weight.numel()) / 8 + number).reshape(weight.shape)

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = block(x)
        return self.head(self.attention(x, x, x)[0])


def export(path, dynamo):
    torch.onnx.export(Model().eval(), (torch.zeros(2, 3).long(),), path, dynamo=dynamo)
    return path


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_every_weight_is_paired_and_a_changed_one_fails(dynamo, tmp_path):
    path, model = FIXTURE if dynamo else export(tmp_path / "a.onnx", False), Model()
    table = layerscope.compare(path, model).table
    paired = table[table["status"] != "extra"]
    assert set(paired["name"]) >= set(model.state_dict())
    assert set(paired["status"]) == {"identical"}
    assert not any("weight" in name for name in table.query("status == 'extra'")["name"])
    square = model.blocks[1].twice.weight
    square.data = square.data.T.contiguous()
    model.blocks[0].mlp[2].weight.data[1, 1] += 1
    different = layerscope.compare(model, path).table.query("status == 'different'")
    assert set(different["name"]) == {"blocks.1.twice.weight", "blocks.0.mlp.2.weight"}


@pytest.mark.slow
def test_minilm_against_its_onnx_export():
    hub = needed("huggingface_hub")
    try:
        original = hub.hf_hub_download(
            "sentence-transformers/all-MiniLM-L6-v2", "model.safetensors"
        )
        exported = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except OSError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs the Hub: {error}")
    names = layerscope.compare(exported, original).table.groupby("status")["name"].agg(set)
    assert set(names.index) == {"identical", "missing", "extra"}
    assert names["missing"] == {"pooler.dense.weight", "pooler.dense.bias"}
    assert len(names["identical"]) == 102
    nodes = onnx.load(exported).graph.node
    assert names["extra"] == {node.output[0] for node in nodes if node.op_type == "Constant"}
    square = "encoder.layer.3.attention.self.key.weight"
    changed = {square: np.array(layerscope.load(original)[square])}
    changed[square][5, 7] += 0.01
    row = layerscope.compare(exported, changed, names=square).table.iloc[0]
    assert (row["status"], row["worst"][0]["index"]) == ("different", (5, 7))


if __name__ == "__main__":
    exported = onnx.load(export(FIXTURE, True))
    for node in exported.graph.node:
        # Stack traces hold this machine's paths.
        for entry in [entry for entry in node.metadata_props if "stack_trace" in entry.key]:
            node.metadata_props.remove(entry)
    onnx.save(exported, FIXTURE)
    FIXTURE.with_suffix(".onnx.data").unlink(missing_ok=True)
