"""Orbax checkpoints and Flax's msgpack files, written by those libraries."""

import json
import os
import pickle
import shutil
import subprocess
import sys

import flax.serialization
import jax.numpy as jnp
import msgpack
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts
from flax import nnx

import layerscope
from layerscope import LayerscopeError
from tests.files.properties import NUMPY_DTYPES, Format, for_formats

TREE = {"a": {"w": np.arange(12, dtype="f4").reshape(3, 4)}, "step": 3, "rate": 0.5, "name": "x"}
SPARE = ("_CHECKPOINT_METADATA", "commit_success.txt", "_sharding", "array_metadatas/*")


def save_orbax(tree, folder, **options):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(folder / "saved", tree)
    return folder / "saved"


def save_msgpack(tree, folder, name="flax_model.msgpack"):
    (folder / name).write_bytes(flax.serialization.to_bytes(tree))
    return folder / name


def orbax_format(ocdbt, zarr3):
    return Format(
        f"orbax-{'ocdbt' if ocdbt else 'plain'}-zarr{2 + zarr3}",
        lambda tree, folder: save_orbax(tree, folder, use_ocdbt=ocdbt, use_zarr3=zarr3),
        ("float32", "bfloat16", "int64", "bool"),
        # Small values are copied from each process's database into the merged one.
        spare=(*SPARE, "ocdbt.process_0/manifest.ocdbt", "ocdbt.process_0/d/*"),
        cuts=2,
    )


@pytest.mark.slow
@for_formats(
    Format("msgpack", save_msgpack, (*NUMPY_DTYPES, "bfloat16", "float8_e4m3fn", "int4")),
    *(orbax_format(ocdbt, zarr3) for ocdbt in (True, False) for zarr3 in (True, False)),
)
def test_no_false_pass(check, format, tmp_path):
    check(format, tmp_path)


@pytest.mark.parametrize("save", [save_orbax, save_msgpack])
def test_a_tree_matches_its_file(save, tmp_path):
    path = save(TREE, tmp_path)
    assert layerscope.compare(path, TREE).passed
    assert not layerscope.compare(path, TREE | {"step": 4}).passed
    assert dict(layerscope.load(path).skipped) == {"name": "text"}


def test_a_manager_s_root_is_its_latest_step(tmp_path):
    layer = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    with ocp.CheckpointManager(tmp_path) as manager:
        for step in (9, 10):
            items = {
                "model": ocp.args.StandardSave(nnx.state(layer)),
                "default": ocp.args.StandardSave({"step": step}),
                "config": ocp.args.JsonSave({"depth": 2}),
            }
            manager.save(step, args=ocp.args.Composite(**items))
    shutil.copytree(tmp_path / "9", tmp_path / "11.orbax-checkpoint-tmp-0")
    weights = {"kernel": layer.kernel[...], "bias": layer.bias[...]}
    assert layerscope.compare(tmp_path, {"model": weights, "step": 10}).passed
    assert layerscope.compare(tmp_path / "9", {"model": weights, "step": 9}).passed
    assert layerscope.compare(tmp_path / "9" / "model", layer).passed


SHARDED = """
import sys, jax, numpy as np, orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y"))
values = np.arange(1 << 22, dtype="f4").reshape(-1, 1024)
tree = {"w": jax.device_put(values, NamedSharding(mesh, PartitionSpec("x", "y")))}
ocp.PyTreeCheckpointer().save(sys.argv[1], tree)
"""


@pytest.mark.slow
def test_an_array_from_four_devices(tmp_path):
    variables = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=4"}
    subprocess.run([sys.executable, "-c", SHARDED, tmp_path / "a"], env=variables, check=True)
    values = np.arange(1 << 22, dtype="f4").reshape(-1, 1024)
    assert layerscope.compare(tmp_path / "a", {"w": values}, atol=0).passed
    largest = max((tmp_path / "a").glob("ocdbt.*/d/*"), key=lambda file: file.stat().st_size)
    os.truncate(largest, largest.stat().st_size // 2)
    with pytest.raises(LayerscopeError, match="damaged"):
        layerscope.load(tmp_path / "a")["w"]


def test_a_lost_chunk_or_array_is_not_read_as_zeros(tmp_path):
    path = save_orbax({"w": np.zeros(4), "b": np.ones(2)}, tmp_path, use_ocdbt=False)
    (path / "w" / "0").unlink()
    with pytest.raises(LayerscopeError, match="damaged"):
        layerscope.load(path)["w"]
    shutil.rmtree(path / "w")
    with pytest.raises(LayerscopeError, match="lists the array 'w'"):
        layerscope.load(path)


@pytest.mark.parametrize("field", ["shape", "chunks"])
def test_orbax_refuses_absurd_sizes(field, tmp_path):
    header = save_orbax({"w": np.ones(4)}, tmp_path, use_ocdbt=False) / "w" / ".zarray"
    header.write_text(json.dumps(json.loads(header.read_text()) | {field: [1 << 40]}))
    with pytest.raises(LayerscopeError, match="would expand"):
        layerscope.load(tmp_path / "saved")


def test_orbax_stays_in_its_folder(tmp_path):
    path = save_orbax({"w": np.ones(4)}, tmp_path, use_ocdbt=False)
    (path / "w" / "0").rename(tmp_path / "elsewhere")
    (path / "w" / "0").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(LayerscopeError, match="outside its folder"):
        layerscope.load(path)


def test_a_database_cannot_name_files_outside_its_folder(tmp_path):
    path = save_orbax({"w": np.ones(4)}, tmp_path)
    manifest = ts.ocdbt.dump(ts.KvStore.open(f"file://{path}/").result()).result()
    root = manifest["versions"][-1]["root"]
    shutil.copytree(path / "d", tmp_path / "d")
    for folder, is_read in (("d/", True), ("../d/", False), (f"{tmp_path}/d/", False)):
        kind, base, file, *span = root["location"].split(":")
        root["location"] = ":".join([kind, base, folder + file.rpartition("/")[2], *span])
        (path / "manifest.ocdbt").write_bytes(ts.ocdbt.undump_manifest(manifest))
        if is_read:
            assert list(layerscope.load(path)) == ["w"]
        else:
            with pytest.raises(LayerscopeError, match="damaged"):
                layerscope.load(path)


class Payload:
    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return os.mkdir, (str(self.mark),)


@pytest.mark.filterwarnings("ignore:load could not read")
def test_no_code_runs_and_what_is_left_out_fails(tmp_path, monkeypatch):
    mark = tmp_path / "ran"
    payload = pickle.dumps(Payload(mark))
    (tmp_path / "handlers_with_payload.py").write_text(f"open({str(mark)!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    saved = save_orbax({"w": np.ones(2)}, tmp_path)
    (saved / "_CHECKPOINT_METADATA").write_text('{"item_handlers": "handlers_with_payload.A"}')
    (saved / "state.pkl").write_bytes(payload)
    objects = msgpack.ExtType(1, msgpack.packb(((1,), "object", payload)))
    tree = {"w": np.ones(2), "a": payload, "b": objects, "c": msgpack.ExtType(9, payload)}
    packed = tmp_path / "a.msgpack"
    packed.write_bytes(flax.serialization.msgpack_serialize(tree, in_place=True) + payload)
    for path, unread in ((saved, {"state.pkl"}), (packed, {"a", "b", "c", "(stray bytes)"})):
        source = layerscope.load(path)
        assert (source["w"].tolist(), set(source.unread)) == ([1, 1], unread)
        assert not layerscope.compare(path, path).passed
    assert not mark.exists()


def test_chunked_arrays_and_scalars(tmp_path, monkeypatch):
    monkeypatch.setattr(flax.serialization, "MAX_CHUNK_SIZE", 10)
    tree = {"w": jnp.arange(21, dtype=jnp.bfloat16).reshape(3, 7), "s": np.int8(-3), "c": 1 + 2j}
    path = save_msgpack(tree | {"n": -70_000}, tmp_path)
    assert b"chunked" in path.read_bytes()
    assert layerscope.compare(tmp_path, tree | {"n": -70_000}, atol=0).passed
    assert layerscope.load(path).info("w") == ((3, 7), jnp.bfloat16)


def test_numbered_and_sharded_msgpack_files(tmp_path):
    for step in (9, 10):
        save_msgpack({"step": np.int32(step)}, tmp_path, f"checkpoint_{step}")
    assert layerscope.load(tmp_path)["step"] == 10
    places = {f"{key}/w": f"flax_model-0000{n}-of-00002.msgpack" for n, key in enumerate("ab", 1)}
    for name, file in places.items():
        save_msgpack({name[0]: {"w": np.ones(2)}}, tmp_path, file)
    (tmp_path / "flax_model.msgpack.index.json").write_text(json.dumps({"weight_map": places}))
    assert list(layerscope.load(tmp_path)) == ["a.w", "b.w"]


@pytest.mark.parametrize(
    "value",
    [
        msgpack.packb(msgpack.ExtType(1, msgpack.packb(((1 << 40,), "float32", b"1234")))),
        b"\xdd\xff\xff\xff\xff\0",
        b"\xc9\xff\xff\xff\xff\1\0",
        b"\x91" * 5000,
    ],
    ids=["shape", "list", "extension", "depth"],
)
def test_msgpack_refuses_absurd_sizes(value, tmp_path):
    (tmp_path / "a.msgpack").write_bytes(b"\x81\xa1w" + value)
    with pytest.raises(LayerscopeError, match="damaged"):
        layerscope.load(tmp_path / "a.msgpack")


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    (tmp_path / "_METADATA").write_text("{}")
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    with pytest.raises(LayerscopeError, match=r"layerscope\[orbax\]"):
        layerscope.load(tmp_path)


def test_a_plain_tree_may_have_a_key_named_value(tmp_path):
    tree = {"critic": {"value": np.ones(2)}, "head": {"key": np.ones(3), "value": np.ones(4)}}
    path = save_orbax(tree, tmp_path)
    for sides in (path, tree), (tree, path), (path, path):
        assert list(layerscope.compare(*sides).table["passed"]) == [True] * 3
    assert not layerscope.compare(path, tree | {"critic": {"value": np.zeros(2)}}).passed


def test_an_older_checkpoint_keeps_small_arrays_in_one_file(tmp_path):
    path = save_orbax({"w": np.arange(4.0)}, tmp_path, use_ocdbt=False)
    for name in "_METADATA", "_CHECKPOINT_METADATA":
        (path / name).unlink()
    small = {"b": np.ones(2), "step": 3}
    save_msgpack(small | {"w": "PLACEHOLDER://w"}, path, "checkpoint")
    assert layerscope.compare(path, small | {"w": np.arange(4.0)}).passed
    assert not layerscope.compare(path, small | {"w": np.arange(4.0), "step": 4}).passed
