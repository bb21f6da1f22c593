"""A PEFT model against its saved adapters. `test_own_files.py` runs these in a child process."""

import ast
from collections import OrderedDict

import peft
import pytest
import torch
from torch import nn

from layerscope import LayerscopeError, compare, warm_start


def build(options, adapters=("default",)):
    parts = OrderedDict(embed=nn.Embedding(5, 4), body=nn.Linear(4, 4), head=nn.Linear(4, 2))
    model = nn.Sequential(parts)
    for name in adapters:
        config = peft.LoraConfig(**{"r": 2, "target_modules": ["body"]} | options)
        if isinstance(model, peft.PeftModel):
            model.add_adapter(name, config)
        else:
            model = peft.get_peft_model(model, config, name)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    return model


def of_adapter(model, name):
    return {key: v.clone() for key, v in model.state_dict().items() if name in key.split(".")}


@pytest.mark.parametrize("adapters", [("default",), ("mine",), ("default", "mine")])
@pytest.mark.parametrize(
    "options",
    [{}, {"use_dora": True}, {"modules_to_save": ["head"]}, {"target_modules": ["embed", "body"]}],
)
def test_a_model_matches_its_adapters(options, adapters, tmp_path):
    model = build(options, adapters)
    model.save_pretrained(tmp_path)
    for name in adapters:
        folder = tmp_path if name == "default" else tmp_path / name
        whole = compare(folder, model)
        assert not whole.passed
        (note,) = (note for note in whole.notes if "base weights" in note)
        names = ast.literal_eval(note.partition("names=")[2])
        result = compare(folder, model, names=names, exclude="mine/*")
        assert result.passed, result
        assert set(result.table["name"]) == set(of_adapter(model, name))

        other = build(options, adapters)
        assert not compare(other, folder, names=names).passed
        expected = {k: v.clone() for k, v in other.state_dict().items()} | of_adapter(model, name)
        warm_start(other, folder)
        assert all(torch.equal(value, expected[key]) for key, value in other.state_dict().items())


def test_an_adapter_that_could_be_either_is_refused(tmp_path):
    build({}).save_pretrained(tmp_path)
    with pytest.raises(LayerscopeError, match="which of the adapters"):
        warm_start(build({}, ("default", "mine")), tmp_path)
