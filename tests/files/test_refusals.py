import io
import json
import pickle
import random
import sys
import zipfile

import numpy as np
import pytest
import torch

import layerscope
from layerscope._files import checks
from tests.files.samples import convert

SUFFIXES = ["npy", "npz", "safetensors", "pt"]


def assert_refused(path, message):
    result = convert(path, path.with_name("out.npz"))
    assert result.exit_code == 2
    assert message in result.stderr
    assert result.stderr.count("\n") == 1
    assert not path.with_name("out.npz").exists()


def sound_file(folder, suffix):
    path = folder / f"a.{suffix}"
    if suffix == "bin":
        torch.save({"w": torch.ones(9)}, path, _use_new_zipfile_serialization=False)
    else:
        layerscope.save({"w": np.arange(9.0)}, path)
    return path


@pytest.mark.parametrize("suffix", [*SUFFIXES, "bin"])
def test_every_truncation_is_refused(tmp_path, suffix):
    path = sound_file(tmp_path, suffix)
    whole = path.read_bytes()
    for length in [*range(0, len(whole), 7), len(whole) - 1]:
        path.write_bytes(whole[:length])
        with pytest.raises(layerscope.LayerscopeError, match=path.name):
            layerscope.load(path)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", [*SUFFIXES, "bin"])
def test_damage_gives_only_our_own_errors(tmp_path, suffix):
    path = sound_file(tmp_path, suffix)
    whole, dice, refused = path.read_bytes(), random.Random(0), 0
    for attempt in range(300):
        data = bytearray(whole)
        data[dice.randrange(len(data))] = dice.randrange(256)
        (path := path.with_stem(str(attempt))).write_bytes(data)
        try:
            dict(layerscope.load(path))
        except layerscope.LayerscopeError:
            refused += 1
    assert refused > 30


@pytest.mark.parametrize("suffix", [*SUFFIXES, "keras", "h5", "index"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>Not found</html>", "HTML page"),
        (b'{"error": "denied"}', "JSON"),
        (pickle.dumps({"a": 1}), "plain pickle"),
        (b"", "empty"),
    ],
)
def test_impostors(tmp_path, suffix, content, message):
    (tmp_path / f"a.{suffix}").write_bytes(content)
    assert_refused(tmp_path / f"a.{suffix}", message)


@pytest.mark.parametrize("real", SUFFIXES)
def test_wrong_extension_says_what_the_file_is(tmp_path, real):
    path = sound_file(tmp_path, real)
    for suffix in set(SUFFIXES) - {real}:
        path = path.rename(path.with_suffix(f".{suffix}"))
        assert_refused(path, f"Name it *.{real}")
    assert len(layerscope.load(path.rename(tmp_path / "blob"))) == 1


def test_object_arrays(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}]))
    np.savez(tmp_path / "a.npz", good=np.ones(1), bad=np.array([{}]))
    assert_refused(tmp_path / "a.npy", "object array")
    assert_refused(tmp_path / "a.npz", "'bad'")


@pytest.mark.parametrize("shape", [(10**12,), (-1,), (0, 10**30), (1,) * 99])
def test_absurd_shapes(tmp_path, shape):
    header = io.BytesIO()
    fields = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    (tmp_path / "a.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("w.npy", header.getvalue())
    entry = {"dtype": "F32", "shape": shape, "data_offsets": [0, 4 * shape[0]]}
    text = json.dumps({"w": entry}).encode()
    (tmp_path / "a.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    for suffix in ("npy", "npz", "safetensors"):
        assert_refused(tmp_path / f"a.{suffix}", "claim")


def test_absurd_headers_and_archives(tmp_path, monkeypatch):
    (tmp_path / "a.safetensors").write_bytes((2**62).to_bytes(8, "little") + b"{}")
    assert_refused(tmp_path / "a.safetensors", "header claims")
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("w.npy", b"x")
        archive.infolist()[0].file_size = 2**50
    assert_refused(tmp_path / "a.npz", "claims")
    monkeypatch.setattr(checks, "_BOMB_BYTES", 2**20)
    np.savez_compressed(tmp_path / "a.npz", np.zeros(2**20))
    assert_refused(tmp_path / "a.npz", "would expand")


@pytest.mark.parametrize(
    ("tensors", "name"),
    [
        ({"a": np.ones(1), "b": np.ones(1)}, "a.npy"),
        ({"a": np.ones(1, np.complex128)}, "a.safetensors"),
        ({"__metadata__": np.ones(1)}, "a.safetensors"),
        ({"a\0b": np.ones(1)}, "a.npz"),
        ({"a": "text"}, "a.npz"),
        ({"a": np.array([None])}, "a.npz"),
        ({"a": np.ones(1, np.longdouble)}, "a.pt"),
        ({"a": np.ones(1)}, "a.keras"),
    ],
)
def test_a_refused_write_leaves_the_old_file(tmp_path, tensors, name):
    (tmp_path / name).write_text("old")
    with pytest.raises(layerscope.LayerscopeError):
        layerscope.save(tensors, tmp_path / name)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_source_that_changes_midway_leaves_no_file(tmp_path, suffix):
    source = layerscope.load(path := sound_file(tmp_path, suffix))
    (earlier,) = source.values()
    path.write_bytes(b"short")
    assert earlier.tolist() == list(range(9))
    with pytest.raises(OSError, match="has changed"):
        layerscope.save(source, tmp_path / "b.npz")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_source_survives(tmp_path, suffix):
    path = sound_file(tmp_path, suffix)
    (tmp_path / f"link.{suffix}").symlink_to(path)
    assert "is the source" in convert(tmp_path / f"link.{suffix}", path).stderr
    layerscope.save(layerscope.load(path), path)
    assert [array.tolist() for array in layerscope.load(path).values()] == [list(range(9))]


@pytest.mark.parametrize(("package", "name"), [("torch", "a.pt"), ("tensorflow", "a.index")])
def test_a_missing_framework_names_its_extra(tmp_path, monkeypatch, package, name):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf"layerscope\[{package}\]"):
        layerscope.save({"a": np.ones(1)}, tmp_path / name)
