"""Every byte and entry of a file is read, known to hold no tensor, or listed as unread."""

import io
import json
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from typer.testing import CliRunner

import layerscope
from layerscope import compare
from layerscope._cli import app
from layerscope.compat.nnmoduletools import NPZComparer, err_comparer
from tests.files.samples import assert_same, convert

W = np.arange(4.0)


def npy(*arrays):
    file = io.BytesIO()
    for array in arrays:
        np.save(file, array)
    return file.getvalue()


def archive(**members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as zipped:
        for name, data in members.items():
            zipped.writestr(name, data)
    return file.getvalue()


def unknown_dtype():
    w = {"dtype": "F64", "shape": [4], "data_offsets": [3, 35]}
    odd = {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}
    header = json.dumps({"odd": odd, "w": w}).encode()
    return len(header).to_bytes(8, "little") + header + b"abc" + W.tobytes()


SOUND = archive(**{"w.npy": npy(W)})
CASES = [
    ("a.npy", npy(W) + b"more", "(stray bytes)"),
    ("a.npy", npy(W, np.array([{}]), W), "arr_1"),
    ("a.npy", npy(W, np.zeros(2, "V1")), "arr_1"),
    ("a.npz", archive(**{"w.npy": npy(W, W)}), "w (stray bytes)"),
    ("a.npz", archive(**{"w.npy": npy(W), "x.npy": npy(np.array([W, None], object))}), "x"),
    ("a.npz", archive(**{"w.npy": npy(W), "x.bin": W.tobytes()}), "x.bin"),
    ("a.npz", SOUND + SOUND, "(stray bytes)"),
    ("a.npz", SOUND + npy(W), "(stray bytes)"),
    ("a.safetensors", unknown_dtype(), "odd"),
]


@pytest.fixture
def odd(tmp_path):
    (tmp_path / "odd.safetensors").write_bytes(unknown_dtype())
    return tmp_path / "odd.safetensors"


@pytest.mark.parametrize(("name", "data", "entry"), CASES, ids=range(len(CASES)))
def test_an_unread_entry_fails_until_it_is_excluded(tmp_path, name, data, entry):
    (path := tmp_path / name).write_bytes(data)
    with pytest.warns(layerscope.LayerscopeWarning, match="could not read"):
        source = layerscope.load(path)
    assert list(source.unread) == [entry]
    assert [array.tolist() for array in source.values()] == [W.tolist()]
    for sides in ((path, path), (path, dict(source)), (dict(source), path)):
        result = compare(*sides)
        assert (result.passed, result.first_divergence.name) == (False, entry)
        assert f"exclude={entry!r}" in repr(result)
        assert compare(*sides, exclude=entry).passed
    assert not compare({"in": source}, {"in": source}).passed
    with pytest.raises(layerscope.LayerscopeError, match="cannot be read"):
        layerscope.save(source, tmp_path / "copy.npz")


def test_names_and_exclusions(odd):
    assert compare(odd, odd, names="w").passed
    for names in ("*", "odd", "o*", "odd.inner", ["w", "*.weight"]):
        assert "unread" in set(compare(odd, odd, names=names).table["status"])
    assert compare(odd, {"w": W, "odd": -W}).table["status"].tolist() == ["identical", "unread"]
    assert not compare(odd, odd, exclude="typo").passed
    assert "nothing was compared" in repr(compare(odd, odd, exclude="*"))
    result = compare({"a": {"b": 1}, "ab": 2}, {"a": {"b": 3}, "ab": 2}, exclude="a")
    assert (result.passed, result.notes) == (True, ("excluded 'a.b'",))


def test_the_commands_say_what_was_not_read(odd, tmp_path):
    def run(*more):
        return CliRunner().invoke(app, ["compare", str(odd), str(odd), *map(str, more)])

    shown = run("-o", tmp_path / "report.html")
    for text in (shown.stdout, (tmp_path / "report.html").read_text()):
        assert all(part in text for part in ("F6_E2M3", "--exclude", "1 unread"))
    printed = json.loads(run("--json").stdout)
    assert (printed["passed"], printed["tensors"][-1]["status"]) == (False, "unread")
    assert (shown.exit_code, run("--exclude", "odd").exit_code) == (1, 0)

    copy = tmp_path / "copy.npz"
    for names in ((), ("*",)):
        assert "--exclude 'odd'" in convert(odd, copy, *names).stderr
    assert not copy.exists()
    for choice in (("w",), ("--exclude", "odd")):
        assert convert(odd, copy, *choice).exit_code == 0
        assert_same(layerscope.load(copy), {"w": W})


def test_the_older_comparers_do_not_pass(odd):
    for reference in (odd, {"w": W.reshape(2, 2)}):
        assert not NPZComparer(odd, reference).compare(verbose=0)
    pair = {"x_actual": W, "x_desired": W, "y_actual": iter(x for x in W)}
    assert not err_comparer(pair).compare(verbose=0)


def test_warm_start_says_what_was_not_read(odd):
    torch = pytest.importorskip("torch")
    model = torch.nn.ParameterDict({"w": torch.zeros(4), "odd": torch.zeros(4)})
    with pytest.warns(layerscope.LayerscopeWarning, match="F6_E2M3"):
        report = layerscope.warm_start(model, odd)
    assert (report.loaded, report.missing, "F6_E2M3" in repr(report)) == (["w"], ["odd"], True)
    assert layerscope.warm_start(model, odd, exclude="odd").notes == []


def test_other_members_of_an_archive(tmp_path):
    record = np.array([(1, "ab")], [("n", "i4"), ("label", "U2")])
    members = {"w.npy": npy(W), "bare": npy(W), "r.npy": npy(record), "notes.json": "{}"}
    (tmp_path / "a.npz").write_bytes(archive(**members))
    source = layerscope.load(tmp_path / "a.npz")
    assert_same(source, {"w": W, "bare": W, "r.n": np.int32([1])})
    assert (set(source.skipped), source.unread) == ({"r.label", "notes.json"}, {})


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("second", ["w.npy", "w"])
def test_a_repeated_name_is_refused(tmp_path, second):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as zipped:
        zipped.writestr("w.npy", npy(W))
        zipped.writestr(second, npy(-W))
    with pytest.raises(layerscope.LayerscopeError, match="named 'w"):
        layerscope.load(tmp_path / "a.npz")


def test_what_an_index_or_a_folder_leaves_out(tmp_path):
    first, second, third = (f"model-0000{n}-of-00003.safetensors" for n in "123")
    files = {first: "ax", second: "bx", third: "c", "head/model.safetensors": "d"}
    for file, names in (files | {"checkpoint-1/model.safetensors": "e"}).items():
        (tmp_path / file).parent.mkdir(exist_ok=True)
        safetensors.numpy.save_file(dict.fromkeys(names, W), tmp_path / file)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": first, "b": second}}))
    for path, more in ((index, set()), (tmp_path, {"head/model.safetensors"})):
        table = compare(path, path).table
        assert set(table["name"][table["passed"]]) == set("abx")
        assert set(table["name"][~table["passed"]]) == {third, f"{second}/x", *more}


@pytest.mark.slow
def test_a_tensorflow_checkpoint(tmp_path):
    tf = pytest.importorskip("tensorflow")
    batches = iter(tf.data.Dataset.from_tensor_slices(W))
    path = tf.train.Checkpoint(w=tf.Variable(W), batches=batches).write(str(tmp_path / "a"))
    assert not compare(path, path).passed
    assert compare(path, path, exclude="batches").passed
    layerscope.save({"w": W}, tmp_path / "b.index")
    with (tmp_path / "b.data-00000-of-00001").open("ab") as file:
        file.write(b"x")
    assert compare(tmp_path / "b", {"w": W}).first_divergence.name == "(stray bytes)"
