import argparse
import collections
import io
import pathlib
import pickle
import sys
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import layerscope
from tests.files.pytorch.support import Net, Trap, assert_like, rewrite
from tests.files.samples import assert_same, convert

pytestmark = pytest.mark.filterwarnings("ignore")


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
    numbers = {name: array.item() for name, array in source._numbers.items()}
    assert numbers == {"args.rate": 0.1, "epoch": 3, "best": 0.5}
    assert set(torch.serialization.get_safe_globals()) == allowed
    assert "args, epoch, best" in convert(tmp_path / "a.ckpt", tmp_path / "a.npz").stderr


def test_lone_tensor(tmp_path):
    torch.save(torch.tensor([1 + 2j], dtype=torch.complex128).conj(), tmp_path / "a.pth")
    assert_same(layerscope.load(tmp_path / "a.pth"), {"arr_0": np.array([1 - 2j])})


def saved(content, folder, **options):
    torch.save(content, folder / "a.pt", **options)
    return layerscope.load(folder / "a.pt")


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", range(6))
def test_every_protocol_gives_its_tensors_and_runs_nothing(tmp_path, protocol, zipped):
    model, array = Net(), np.arange(24.0).reshape(2, 3, 4).transpose(1, 0, 2)
    content = {
        "model": model,
        "trap": Trap(tmp_path),
        "args": argparse.Namespace(act=nn.ReLU, tags={"a"}, mean=array),
        "half": np.ones(2, ml_dtypes.bfloat16),
    }
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
    source = saved(content, tmp_path, **options)
    expected = {f"model.{name}": value.numpy() for name, value in model.state_dict().items()}
    others = {"model.shift": model.shift.numpy(), "args.mean": array, "half": content["half"]}
    assert_same(source, expected | others)
    assert (list(source.skipped), source.unread) == (["trap"], {})
    assert not (tmp_path / "ran").exists()


def test_no_module_that_a_file_names_is_imported(tmp_path, monkeypatch):
    (tmp_path / "named_by_file.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    assert list(forged(b"cnamed_by_file\nf\n)R.", tmp_path).skipped) == ["arr_0"]
    assert "named_by_file" not in sys.modules


class Holder:
    __slots__ = ("first", "parent", "second")


def test_objects_give_up_their_tensors(tmp_path):
    model, holder = nn.Linear(2, 2), Holder()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    holder.first = holder.second = torch.rand(3)
    holder.parent = collections.deque([holder, np.array([torch.ones(1), None], object)])
    tagged = torch.zeros(1)
    tagged.extra = torch.ones(2)
    content = {"opt": optimizer, "h": holder, "t": tagged, "b": io.BytesIO(b"abc")}
    source = saved(content, tmp_path)
    moment = optimizer.state_dict()["state"][1]["exp_avg"]
    assert source["opt.state.1.exp_avg"].tolist() == moment.tolist()
    assert source.aliases == {"h.second": "h.first"}
    assert {"t.extra", "h.parent.1.0"} <= set(source)
    assert (source["b"].tobytes(), source.unread) == (b"abc", {})


class Easy(dict):
    def __init__(self, **items):
        super().__init__(items)
        vars(self).update(items)


def test_a_mapping_with_its_items_as_attributes(tmp_path):
    assert list(saved(Easy(w=torch.ones(1), inner=Easy(b=np.ones(1))), tmp_path)) == [
        "w",
        "inner.b",
    ]


def test_a_legacy_view_of_a_storage(tmp_path):
    start = b"".join(pickle.dumps(v, 2) for v in (torch.serialization.MAGIC_NUMBER, 1001, {}))
    tensor = view(0, (2,), (1,)).replace(b"tQ", b"(V1\nI1\nI2\nttQ")
    storage = (4).to_bytes(8, "little") + np.arange(4, dtype="<f4").tobytes()
    (tmp_path / "a.pt").write_bytes(start + tensor + pickle.dumps(["0"], 2) + storage)
    assert_same(layerscope.load(tmp_path / "a.pt"), {"arr_0": np.array([1, 2], "f")})


def test_views_and_layouts(tmp_path):
    base = torch.arange(48.0).reshape(2, 4, 6) % 5
    matrix = base[1]
    content = {
        "slice": base[:, 1:, ::2].permute(2, 0, 1),
        "expanded": base[0, 0].expand(3, 6),
        "empty": torch.zeros(0, 3),
        "negated": torch.tensor([1 + 2j]).conj().imag,
        "repeated": torch.sparse_coo_tensor([[0, 0, 2]], [1.0, 2.0, 3.0], (3,)),
        "hybrid": base.to_sparse(2),
        "csr": matrix.to_sparse_csr(),
        "csc": matrix.to_sparse_csc(),
        "bsr": matrix.to_sparse_bsr((2, 3)),
        "bsc": matrix.to_sparse_bsc((2, 3)),
        "batched": (base + 1).to_sparse_csr(),
    }
    expected = {name: value.to_dense().resolve_neg().numpy() for name, value in content.items()}
    assert_same(saved(content, tmp_path), expected)
    rewrite(tmp_path / "a.pt", {}, zipfile.ZIP_DEFLATED)
    assert_same(layerscope.load(tmp_path / "a.pt"), expected)


def test_big_endian(tmp_path):
    saved(torch.zeros(2), tmp_path)
    rewrite(tmp_path / "a.pt", {"byteorder": b"big", "data/0": np.array([1, 2], ">f4").tobytes()})
    assert layerscope.load(tmp_path / "a.pt")["arr_0"].tolist() == [1, 2]


def test_quantised_tensors(tmp_path):
    values, scales, zeros = torch.randn(4, 6), torch.rand(4) / 9 + 0.01, torch.arange(4)
    content = {
        str(dtype): torch.quantize_per_tensor(values, 0.037, 2, dtype)
        for dtype in (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)
    }
    content["channels"] = torch.quantize_per_channel(
        values.T, scales.double() / 3, zeros, 1, torch.qint8
    )
    content["floats"] = torch.quantize_per_channel(values, scales, zeros + 0.3, 0, torch.quint8)
    expected = {name: value.dequantize().numpy() for name, value in content.items()}
    assert_same(saved(content, tmp_path), expected)


@pytest.mark.parametrize("whole", [True, False])
def test_quantised_layers(tmp_path, whole):
    model = torch.ao.quantization.quantize_dynamic(Net())
    del model.shift
    model.conv = torch.ao.nn.quantized.Conv2d(1, 2, 1)
    assert_like(saved(model if whole else model.state_dict(), tmp_path), model)


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="PyTorch has no float4")
def test_float4(tmp_path):
    codes = torch.tensor([[0x21, 0xF7, 0x80] * 40] * 2, dtype=torch.uint8)
    content = {"w": codes.view(torch.float4_e2m1fn_x2), "b": torch.ones(1)}
    values = np.array([[0.5, 1, 6, -6, 0, -0.0] * 40] * 2, ml_dtypes.float4_e2m1fn)
    expected = {"w": values, "b": np.ones(1, "f")}
    safetensors.torch.save_file(content, tmp_path / "a.safetensors")
    for source in (saved(content, tmp_path), layerscope.load(tmp_path / "a.safetensors")):
        assert_same(source, expected)
        assert layerscope.compare(source, content).passed
        codes[1, 1] ^= 8
        assert not layerscope.compare(source, content).passed
        codes[1, 1] ^= 8


def test_what_cannot_be_read_spares_the_rest(tmp_path):
    odd = {
        "meta": torch.ones(1, device="meta"),
        "bits": torch.zeros(2, dtype=torch.uint8).view(torch.bits8),
        "records": np.zeros(1, [("a", "f")]),
    }
    saved({"w": torch.ones(1), **odd}, tmp_path)
    rewrite(tmp_path / "a.pt", {"data/9": b"1234", "more.bin": b"\0\1", "notes": b"text"})
    source = layerscope.load(tmp_path / "a.pt")
    assert (list(source), set(source.unread)) == (["w"], {*odd, "data/9", "more.bin"})
    assert not layerscope.compare(source, source).passed


@pytest.mark.parametrize("zipped", [True, False])
def test_two_saves_to_one_file_do_not_pass(tmp_path, zipped):
    with (tmp_path / "a.pt").open("wb") as file:
        for _ in range(2):
            torch.save(torch.ones(1), file, _use_new_zipfile_serialization=zipped)
    try:
        assert layerscope.load(tmp_path / "a.pt").unread
    except layerscope.LayerscopeError:
        assert zipped


def forged(pickled, folder):
    with zipfile.ZipFile(folder / "a.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data.pkl", pickled)
        archive.writestr("a/data/0", bytes(16))
    return layerscope.load(folder / "a.pt")


def view(offset, shape, strides, count=4):
    storage = b"(Vstorage\nctorch\nFloatStorage\nV0\nVcpu\nI%d\ntQ" % count
    rest = b"".join(pickle.dumps(value, 1)[:-1] for value in (offset, shape, strides))
    return b"ctorch._utils\n_rebuild_tensor\n(" + storage + rest + b"tR."


FORGERIES = {
    "offset": (view(1, (4,), (1,)), "reaches past"),
    "stride": (view(0, (2, 2), (3, 1)), "reaches past"),
    "negative": (view(3, (4,), (-1,)), "impossible"),
    "storage": (view(0, (4,), (1,), 10**12), "claims"),
    "expanded": (view(0, (10**14,), (0,)), "would take"),
    "overlapping": (view(0, (3 * 10**8,), (0,)), "would (expand|take)"),
    "deep": (b")" + b"\x85" * 50_000 + b".", "nested over"),
    "itself": (b"]q\0h\0a.", "contains itself"),
    "deep key": (b"})" + b"\x85" * 50_000 + b"Ns.", "a key"),
    "doubling key": (b"})" + b"2\x86" * 60 + b"Ns.", "a key"),
    "long bytes": (b"\x8e" + (1 << 60).to_bytes(8, "little"), "damaged"),
}


@pytest.mark.parametrize("name", FORGERIES)
def test_forged_claims_are_refused(tmp_path, name):
    pickled, message = FORGERIES[name]
    with pytest.raises(layerscope.LayerscopeError, match=message):
        forged(pickled, tmp_path)


def test_a_storage_that_no_tensor_uses_is_unread(tmp_path):
    assert forged(view(0, (2, 2), (1, 2)), tmp_path)["arr_0"].shape == (2, 2)
    assert list(forged(view(0, (4,), (1,))[:-1] + b"0N.", tmp_path).unread) == ["data/0"]


@pytest.mark.parametrize(
    "pickled", [b"N0" * 10**6, b")" + b"2\x86" * 40 + b"."], ids=["long", "wide"]
)
def test_endless_pickles_are_refused(tmp_path, pickled):
    with pytest.raises(layerscope.LayerscopeError, match=r"instructions|entries"):
        forged(pickled, tmp_path)


def test_repeated_lists_of_numbers_are_not_expanded(tmp_path):
    assert list(forged(b"K\1" + b"2\x86" * 40 + b".", tmp_path).skipped) == ["arr_0"]


def test_two_tensors_of_one_name_are_refused(tmp_path):
    with pytest.raises(layerscope.LayerscopeError, match="Two tensors"):
        saved({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, tmp_path)


def test_a_sparse_index_outside_the_tensor_is_refused(tmp_path):
    saved(torch.eye(2).to_sparse(), tmp_path)
    rewrite(tmp_path / "a.pt", {"data/0": np.array([0, 1, 0, -1]).tobytes()})
    with pytest.raises(layerscope.LayerscopeError, match="negative index"):
        layerscope.load(tmp_path / "a.pt")["arr_0"]


def test_plain_numbers_are_compared_where_both_files_have_them(tmp_path):
    def checkpoint(name, key="net", epoch=3, rate=0.1, rows=((1, 2), (3,))):
        numbers = {"epoch": epoch, "args": argparse.Namespace(rate=rate), "rows": rows}
        torch.save({key: {"w": torch.ones(2)}, "best": float("nan"), **numbers}, tmp_path / name)
        return tmp_path / name

    original = checkpoint("a.pt")
    assert list(layerscope.compare(checkpoint("b.pt", "state_dict"), original).table.passed) == [1]
    assert layerscope.compare({"w": torch.ones(2)}, original).passed
    changes = {"epoch": {"epoch": 4}, "args.rate": {"rate": 0.2}, "rows.1": {"rows": [[1, 2], [4]]}}
    for name, change in changes.items():
        changed = checkpoint("b.pt", **change)
        assert layerscope.compare(changed, original).first_divergence.name == name
        assert layerscope.compare(changed, original, exclude=name).passed
        assert not layerscope.compare({"a": layerscope.load(changed)}, original).passed


def test_a_pickled_module_s_settings_count_but_not_its_mode(tmp_path):
    norms = torch.nn.LayerNorm(2), torch.nn.LayerNorm(2).eval(), torch.nn.LayerNorm(2, eps=0.1)
    for number, norm in enumerate(norms):
        torch.save(norm, tmp_path / f"{number}.pt")
    assert layerscope.compare(tmp_path / "1.pt", tmp_path / "0.pt").passed
    assert layerscope.compare(tmp_path / "2.pt", tmp_path / "0.pt").first_divergence.name == "eps"
