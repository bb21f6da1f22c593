"""GGUF files, written by the gguf library."""

import struct
import sys

import numpy as np
import pytest

import layerscope
from layerscope import LayerscopeError
from tests.files.properties import FLOATS, Format, for_formats
from tests.support.libraries import needed

gguf = needed("gguf")
Type = gguf.GGMLQuantizationType


def save(tensors, folder, types=None, architecture="test", heads=None, **options):
    writer = gguf.GGUFWriter(folder / "a.gguf", architecture, **options)
    writer.add_token_list(["a", "b"])
    writer.add_token_scores([0.5, 1.5])
    if heads:
        writer.add_head_count(heads[0])
        writer.add_head_count_kv(heads[1])
    for name, array in tensors.items():
        kind = Type.BF16 if array.dtype.name == "bfloat16" else (types or {}).get(name)
        writer.add_tensor(name, array.view("u1") if kind else array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return max(folder.glob("*.gguf"))


def save_split(tensors, folder):
    return save(tensors, folder, split_max_tensors=2)


DTYPES = (*FLOATS, "bfloat16", "int8", "int16", "int32", "int64")
SHAPES = ((3, 32), (64,), (2, 2, 8))


@for_formats(
    Format("gguf", save, DTYPES, SHAPES), Format("gguf-split", save_split, DTYPES, SHAPES, cuts=8)
)
def test_no_false_pass(check, format, tmp_path):
    check(format, tmp_path)


def test_quantised_tensors_are_dequantised_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr("layerscope._files.gguf_files.PIECE_ELEMENTS", 512)
    random = np.random.default_rng(0)
    types = {kind.name: kind for kind in (Type.Q4_0, Type.Q8_0, Type.Q4_K, Type.Q6_K, Type.IQ4_NL)}
    packed = {
        name: random.integers(60, size=(5, 8 * gguf.GGML_QUANT_SIZES[kind][1]), dtype="u1")
        for name, kind in types.items()
    }
    path = save(packed, tmp_path, types)
    values = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
    assert layerscope.compare(path, values, atol=0).passed
    packed["Q8_0"][-1, -1] ^= 1
    assert not layerscope.compare(save(packed, tmp_path, types), values).passed
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(LayerscopeError, match=r"layerscope\[gguf\]"):
        layerscope.load(path)


@pytest.mark.filterwarnings("ignore:load could not read")
def test_an_unknown_type_leaves_the_rest_readable(tmp_path):
    ones = np.ones(16, "f4")
    tensors = {"odd": ones, "w": ones, "q": np.zeros(292, "u1")}
    path = save(tensors, tmp_path, {"q": Type.Q8_K})
    known, unknown = (b"odd" + struct.pack("<IQI", 1, 16, kind) for kind in (0, 999))
    path.write_bytes(path.read_bytes().replace(known, unknown) + bytes(64))
    source = layerscope.load(path)
    assert list(source) == ["w"] and (source["w"] == 1).all()
    assert set(source.unread) == {"odd", "q", "(stray bytes)"}
    assert not layerscope.compare(path, path).passed


def test_big_endian(tmp_path):
    tensors = {"w": np.arange(8, dtype="f4")}
    path = save({"w": tensors["w"].copy()}, tmp_path, endianess=gguf.GGUFEndian.BIG)
    assert layerscope.compare(path, tensors, atol=0).passed


def test_a_split_model_needs_every_part(tmp_path):
    last = save_split({name: np.ones(8, "f4") for name in "abcde"}, tmp_path)
    assert list(layerscope.load(tmp_path)) == list(layerscope.load(last)) == list("abcde")
    last.unlink()
    with pytest.raises(LayerscopeError, match=r"00003-of-00003\.gguf, which is missing"):
        layerscope.load(tmp_path)


@pytest.mark.parametrize(
    "before", [b"GGUF\3\0\0\0", b"weight\1\0\0\0", b"tokens\t\0\0\0\x08\0\0\0"]
)
def test_absurd_sizes_are_refused(before, tmp_path):
    path = save({"weight": np.ones(8, "f4")}, tmp_path)
    head, _, tail = path.read_bytes().partition(before)
    path.write_bytes(head + before + struct.pack("<Q", 1 << 50) + tail[8:])
    with pytest.raises(LayerscopeError, match="claims"):
        layerscope.load(path)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
def test_a_converted_model_matches_its_original(architecture, tmp_path):
    transformers = needed("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 16, "vocab_size": 8, "head_dim": 8}
    config = transformers.AutoConfig.for_model(
        architecture, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 2)
    tensors = {}
    for name, tensor in model.state_dict().items():
        rows = np.arange(len(tensor))
        if architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            rows = rows // 8 * 8 + np.array([0, 4, 1, 5, 2, 6, 3, 7])[rows % 8]
        tensors[names.get_name(name, (".weight", ".bias"))] = tensor.numpy()[rows]
    path = save(tensors, tmp_path, architecture=architecture, heads=(4, 2))
    assert layerscope.compare(path, model, atol=0).passed
    assert layerscope.compare(path, tensors, atol=0).passed
    assert not layerscope.warm_start(model, path).missing
    model.model.layers[1].self_attn.k_proj.weight.data[3, 3] += 1
    failed = layerscope.compare(model, path).table.query("not passed")
    assert list(failed["name"]) == ["model.layers.1.self_attn.k_proj.weight"]
