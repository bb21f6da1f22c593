"""TorchScript and ``.pt2`` archives."""

import io
import json
import pickle
import zipfile

import pytest
import torch
from torch import nn

import layerscope
from tests.files.pytorch.support import Net, Trap, assert_like, rewrite

pytestmark = pytest.mark.filterwarnings("ignore")


def as_bytes(content):
    torch.save(content, buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize("kind", ["script", "trace", "quantised"])
def test_torchscript_has_the_names_of_the_state_dict(tmp_path, kind):
    model = torch.ao.quantization.quantize_dynamic(Net()) if kind == "quantised" else Net().eval()
    program = (
        torch.jit.trace(model, torch.ones(3, 2)) if kind == "trace" else torch.jit.script(model)
    )
    program.save(tmp_path / "a.pt", _extra_files={"config.json": "{}"})
    shift = {"CONSTANTS.c0" if kind == "trace" else "shift": model.shift}
    assert_like(tmp_path / "a.pt", model.state_dict() | shift)


def test_a_frozen_module_has_its_weights_as_constants(tmp_path):
    model = nn.Linear(2, 3).eval()
    torch.jit.freeze(torch.jit.script(model)).save(tmp_path / "a.pt")
    assert_like(tmp_path / "a.pt", {"CONSTANTS.c0": model.weight, "CONSTANTS.c1": model.bias})


def test_torchscript_runs_nothing(tmp_path):
    torch.jit.script(nn.Linear(1, 1)).save(tmp_path / "a.pt")
    rewrite(tmp_path / "a.pt", {"constants.pkl": pickle.dumps((Trap(tmp_path),))})
    assert set(layerscope.load(tmp_path / "a.pt")) == {"weight", "bias"}
    assert not (tmp_path / "ran").exists()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.shift = nn.Linear(2, 2), nn.Linear(2, 2), torch.rand(4)[1:3]
        self.b.weight = self.a.weight
        self.register_buffer("mask", torch.rand(2, 2).bfloat16().T, persistent=False)

    def forward(self, x):
        return self.b(self.a(x)) + self.shift + self.mask


@pytest.fixture(scope="module")
def program():
    return torch.export.export(Tied(), (torch.ones(2, 2),))


@pytest.mark.slow
def test_pt2(tmp_path, program):
    torch.export.save(program, tmp_path / "a.pt2", extra_files={"note": "text"})
    assert set(program.constants) == {"shift", "mask"}
    assert_like(tmp_path / "a.pt2", program.state_dict | program.constants)
    assert layerscope.load(tmp_path / "a.pt2").aliases == {"b.weight": "a.weight"}


@pytest.mark.slow
def test_pt2_with_several_programs_and_pickles(tmp_path, program):
    package = pytest.importorskip("torch.export.pt2_archive._package")
    path = tmp_path / "a.pt2"
    package.package_pt2(str(path), exported_programs={"x": program, "y": program})
    tensors = program.state_dict | program.constants
    assert_like(path, {"x": tensors, "y": tensors})
    trap = Trap(tmp_path)
    members = {"tensor_8": as_bytes([trap, torch.ones(1)]), "opaque_obj_0": pickle.dumps(trap)}
    config = {name: {"path_name": name, "use_pickle": True} for name in members}
    members["z_constants_config.json"] = json.dumps({"config": config})
    members = {f"data/constants/{name}": data for name, data in members.items()}
    rewrite(path, members | {"data/aotinductor/x/model.so": b"\x7fELF\0"})
    source = layerscope.load(path)
    assert source["z.tensor_8.1"] == 1
    assert list(source.unread) == ["data/aotinductor/x/model.so"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize(
    "names",
    [
        ("serialized_exported_program.json", "serialized_state_dict.pt", "serialized_constants.pt"),
        ("a/archive_format", "a/data/weights/model.pt", "a/data/constants/model.pt"),
    ],
)
def test_earlier_pt2_layouts(tmp_path, names, compression):
    state, constants = nn.Linear(2, 2).state_dict(), {"shift": torch.rand(2)}
    contents = "pt2", as_bytes(state), as_bytes(constants | {"trap": Trap(tmp_path)})
    with zipfile.ZipFile(tmp_path / "a.pt2", "w", compression) as archive:
        for name, data in zip(names, contents, strict=True):
            archive.writestr(name, data)
    assert_like(tmp_path / "a.pt2", state | constants)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["trace", "freeze"])
def test_scales_in_a_program_s_code_are_compared(tmp_path, kind):
    from torch.ao.nn import quantized

    model = nn.Sequential(quantized.Quantize(0.5, 3, torch.quint8), quantized.Linear(2, 2)).eval()
    model[1].set_weight_bias(torch.quantize_per_tensor(torch.eye(2), 0.1, 0, torch.qint8), None)
    paths = [tmp_path / f"{name}.pt" for name in "abcd"]
    for path, numbers in zip(paths, [(0.25, 1), (0.25, 1), (3e-5, 1), (0.25, 2)], strict=True):
        model[1].scale, model[1].zero_point = numbers
        if kind == "trace":
            torch.jit.trace(model, torch.ones(1, 2)).save(path)
        else:
            torch.jit.freeze(torch.jit.script(model)).save(path)
    assert [layerscope.compare(path, paths[0]).passed for path in paths[1:]] == [True, False, False]
