import pickle
from contextlib import suppress

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex

import layerscope
from layerscope._files.pytorch import distributed
from tests.files.pytorch.support import ALONE, Net, Trap, assert_like
from tests.files.samples import assert_same

pytestmark = pytest.mark.filterwarnings("ignore")


def save(state, folder):
    dcp.save(state, checkpoint_id=folder, **ALONE)
    return folder


def edit(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def tiled(whole, boxes, folder):
    """Save boxes of a tensor, and then declare them the chunks of one."""
    parts = {str(n): whole[a:b, c:d].clone() for n, (a, b, c, d) in enumerate(boxes)}

    def join(metadata):
        entry, places = metadata.state_dict_metadata["0"], metadata.storage_data
        starts = [torch.Size(box[::2]) for box in boxes]
        entry.size = whole.shape
        entry.chunks = [
            ChunkStorageMetadata(at, part.shape)
            for at, part in zip(starts, parts.values(), strict=True)
        ]
        metadata.state_dict_metadata = {"w": entry}
        metadata.storage_data = {
            MetadataIndex("w", starts[int(index.fqn)]): place for index, place in places.items()
        }

    edit(save(parts, folder), join)
    return layerscope.load(folder)


def test_tensors_and_other_entries(tmp_path):
    model, inner = Net(), (torch.rand(2), np.ones(3))
    state = {"model": model.state_dict(), "step": 3, "rng": inner, "trap": Trap(tmp_path)}
    edit(save(state, tmp_path / "a"), lambda it: setattr(it, "planner_data", Trap(tmp_path)))
    assert_like(tmp_path / "a", {"model": model, "rng": inner})
    assert set(layerscope.load(tmp_path / "a").skipped) == {"step", "trap"}
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("slab", [200, 4000, 1 << 20])
def test_chunks_are_assembled_in_slabs(tmp_path, monkeypatch, slab):
    monkeypatch.setattr(distributed, "_SLAB_BYTES", slab)
    whole = torch.rand(9, 310)
    source = tiled(whole, [(4, 9, 0, 310), (0, 4, 0, 7), (0, 4, 7, 310)], tmp_path)
    assert_same(source, {"w": whole.numpy()})


@pytest.mark.parametrize(
    "rows", [[(0, 1), (2, 4)], [(0, 3), (2, 4)], [(0, 2), (1, 3)]], ids=["gap", "overlap", "both"]
)
def test_gaps_and_overlaps(tmp_path, rows):
    source = tiled(torch.rand(4, 2), [(*ends, 0, 2) for ends in rows], tmp_path)
    assert "gap or overlap" in source.unread["w"]


def test_every_file_and_byte_is_accounted_for(tmp_path):
    folder = save({"a": torch.ones(2), "b": torch.ones(2)}, tmp_path)
    # A rank's file is several archives in a row, which some versions of zipfile refuse.
    with suppress(layerscope.LayerscopeError):
        assert layerscope.load(folder / "__0_0.distcp").unread
    (folder / "__1_0.distcp").write_bytes(b"stale")
    edit(folder, lambda metadata: metadata.state_dict_metadata.pop("b"))
    assert set(layerscope.load(folder).unread) == {"__0_0.distcp", "__1_0.distcp"}
    (folder / "__0_0.distcp").unlink()
    with pytest.raises(layerscope.LayerscopeError, match="missing"):
        layerscope.load(folder)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [("relative_path", "../a", "outside"), ("length", 10**15, "claims"), ("size", 10**14, "would")],
)
def test_forged_claims_are_refused(tmp_path, field, value, message):
    def forge(metadata):
        if field == "size":
            entry = metadata.state_dict_metadata["a"]
            entry.size = entry.chunks[0].sizes = torch.Size([value])
        else:
            setattr(*metadata.storage_data.values(), field, value)

    edit(save({"a": torch.ones(2)}, tmp_path), forge)
    with pytest.raises(layerscope.LayerscopeError, match=message):
        layerscope.load(tmp_path)


def test_safetensors_inside_the_ranks_files(tmp_path):
    if not hasattr(dcp.filesystem, "SerializationFormat"):
        pytest.skip("this PyTorch has only one serialisation")
    state = {"model": Net().state_dict(), "step": 3, "none": torch.ones(0)}
    form = dcp.filesystem.SerializationFormat.SAFETENSORS
    writer = dcp.FileSystemWriter(tmp_path, serialization_format=form)
    dcp.save(state, storage_writer=writer, **ALONE)
    assert_like(tmp_path, state)
    edit(tmp_path, lambda metadata: metadata.state_dict_metadata.pop("model.fc.bias"))
    assert list(layerscope.load(tmp_path).unread) == ["__0_0.distcp"]
