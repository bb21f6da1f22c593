"""A PyTorch whose compiler cannot keep the recorder's operations, as 2.6 cannot."""

import pytest
import torch

import layerscope


@pytest.mark.filterwarnings("error::layerscope.LayerscopeWarning")
@pytest.mark.parametrize("compiled", [False, True])
def test_only_a_compiled_model_loses_its_activations(compiled, tmp_path, monkeypatch):
    monkeypatch.delattr(torch.library.Library, "_register_effectful_op", raising=False)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    forward = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    with layerscope.watch(model, optimizer, path=tmp_path):
        for _ in range(3):
            optimizer.zero_grad()
            forward(torch.randn(2, 4)).sum().backward()
            optimizer.step()
    torch.compiler.reset()
    run = layerscope.open_run(tmp_path)
    assert (run.stats("grad")["step"].nunique(), run.meta["gaps"]) == (3, [])
    assert run.stats("activation").empty == compiled
    assert any("PyTorch" in each["reason"] for each in run.meta["unobserved"]) == compiled
