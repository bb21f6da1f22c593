"""Models and optimizers against the files that they were just saved to."""

from pathlib import Path

import pytest
import torch
from torch import nn

from layerscope import LayerscopeError, compare, warm_start
from tests.support.child_pytest import cases_in, report_case
from tests.support.child_tests import run_tests_with

HERE = Path(__file__).parent


@pytest.mark.slow
@pytest.mark.parametrize("case", cases_in(HERE / "keras_file_cases.py"))
def test_keras_files(case, request):
    report_case(request, {"KERAS_BACKEND": "tensorflow"})


@pytest.mark.slow
def test_peft_adapters():
    run_tests_with("stacks", str(HERE / "peft_cases.py"), HF_HUB_OFFLINE="1")


def test_an_optimizer_matches_its_file(tmp_path):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    alone, both = tmp_path / "optimizer.pt", tmp_path / "both.pt"
    torch.save(optimizer.state_dict(), alone)
    torch.save({"net": model.state_dict(), "adam": optimizer.state_dict(), "epoch": 3}, both)
    live = {"net": model, "adam": optimizer, "epoch": 3}
    pairs = [(alone, optimizer), (optimizer.state_dict(), alone), (both, live)]
    assert [compare(*pair).passed for pair in pairs] == [True] * 3
    optimizer.param_groups[0]["lr"] *= 2
    assert not compare(alone, optimizer).passed
    assert compare(both, live).first_divergence.name == "adam.param_groups.0.lr"


def test_a_layer_that_could_be_either_of_two_is_refused():
    model = nn.ModuleDict({"encoder": nn.ModuleDict({"fc": nn.Linear(1, 1, bias=False)})})
    source = {"fc.weight": [[1.0]], "backbone.fc.weight": [[2.0]]}
    with pytest.raises(LayerscopeError, match="could be either"):
        warm_start(model, source)
    warm_start(model, source, rename={"encoder": "backbone"})
    assert model["encoder"]["fc"].weight.item() == 2
