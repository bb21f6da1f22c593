import argparse
import collections
import pathlib

import numpy as np
import pytest
import torch

import layerscope
from tests.files.samples import assert_same, convert


@pytest.mark.parametrize("zipped", [True, False])
def test_nested_checkpoint_with_settings(tmp_path, zipped):
    weight, mean = torch.arange(6.0).reshape(2, 3), np.asfortranarray(np.eye(2, 3), ">f4")
    checkpoint = {
        "model": {"w": torch.nn.Parameter(weight.T), "sparse": weight.to_sparse()},
        "state": collections.defaultdict(dict, {0: [weight[1], {"step": torch.tensor(4)}]}),
        "args": argparse.Namespace(out=pathlib.Path("out"), rate=0.1),
        "epoch": 3,
        "best": np.float64(0.5),
        "mean": mean,
        "none": np.zeros(0),
    }
    torch.save(checkpoint, tmp_path / "a.ckpt", _use_new_zipfile_serialization=zipped)
    allowed = set(torch.serialization.get_safe_globals())
    source = layerscope.load(tmp_path / "a.ckpt")
    values = weight.numpy()
    expected = {"model.w": values.T, "model.sparse": values, "mean": mean, "none": np.zeros(0)}
    assert_same(source, expected | {"state.0.0": values[1], "state.0.1.step": np.array(4)})
    assert set(source.skipped) == {"args", "epoch", "best"}
    assert set(torch.serialization.get_safe_globals()) == allowed
    assert "args, epoch, best" in convert(tmp_path / "a.ckpt", tmp_path / "a.npz").stderr


def test_lone_tensor(tmp_path):
    torch.save(torch.tensor([1 + 2j], dtype=torch.complex128).conj(), tmp_path / "a.pth")
    assert_same(layerscope.load(tmp_path / "a.pth"), {"arr_0": np.array([1 - 2j])})


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_never_runs(tmp_path, zipped):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"x": Trap()}, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(ValueError, match=r"pickled \S*open"):
        layerscope.load(tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()


def test_odd_entries_spare_the_rest(tmp_path):
    loop = [torch.ones(1), torch.ones(1, device="meta"), np.array([None])]
    loop.append(loop)
    torch.save(loop, tmp_path / "a.pt")
    with pytest.warns(layerscope.LayerscopeWarning, match="no values"):
        source = layerscope.load(tmp_path / "a.pt")
    assert (list(source), list(source.unread), list(source.skipped)) == (["0"], ["1", "2"], ["3"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (torch.nn.Linear(1, 1), "torch.nn.modules.linear.Linear"),
        ({"a": torch.ones(1).expand(10**14)}, "would take"),
        ({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, "Two tensors"),
    ],
)
def test_refusals(tmp_path, content, message):
    torch.save(content, tmp_path / "a.pt")
    with pytest.raises(layerscope.LayerscopeError, match=message):
        layerscope.load(tmp_path / "a.pt")
