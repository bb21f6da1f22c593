"""ONNX models, built with the onnx library."""

import pickle
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import layerscope
from layerscope import LayerscopeError
from tests.files.properties import NUMPY_DTYPES, Format, for_formats
from tests.support.libraries import needed

onnx = needed("onnx")
helper, tensor, node = onnx.helper, onnx.numpy_helper.from_array, onnx.helper.make_node


def graph(tensors=None, nodes=(), **more):
    stored = [tensor(a, n) if isinstance(a, np.ndarray) else a for n, a in (tensors or {}).items()]
    return helper.make_graph(nodes, "g", [], [], stored, **more)


def save(content, folder, functions=(), **options):
    model = helper.make_model(graph(content) if isinstance(content, dict) else content)
    model.functions.extend(functions)
    onnx.save(model, folder / "a.onnx", **options)
    return folder / "a.onnx"


def save_external(tensors, folder):
    return save(tensors, folder, save_as_external_data=True, location="a.data", size_threshold=0)


def save_typed(tensors, folder):
    kind = helper.np_dtype_to_tensor_dtype
    typed = {
        n: helper.make_tensor(n, kind(a.dtype), a.shape, a.ravel()) for n, a in tensors.items()
    }
    return save(typed, folder)


def save_scattered(tensors, folder):
    """Put each tensor in another of the places that can hold one."""
    a, b, c, d, e = tensors.values()
    branches = {
        "then_branch": graph({"w": b}),
        "else_branch": graph(nodes=[node("Constant", [], ["w"], value=tensor(c))]),
    }
    nodes = [node("Custom", [], ["x"], table=[tensor(a)]), node("If", ["x"], ["y"], **branches)]
    places = tensor(np.argwhere(d))
    sparse = helper.make_sparse_tensor(tensor(d.ravel(), "sparse"), places, d.shape)
    body = [node("Constant", [], ["w"], value=tensor(e))]
    function = helper.make_function("local", "f", [], ["w"], body, [])
    return save(graph(nodes=nodes, sparse_initializer=[sparse]), folder, [function])


NARROW = ("bfloat16", "float8_e4m3fn", "float8_e5m2", "int4", "uint4", "float4_e2m1fn")


@for_formats(
    Format("onnx", save, (*NUMPY_DTYPES, *NARROW), ((3, 5), (), (2051,))),
    Format("onnx-external", save_external, ("float32", *NARROW), cuts=15),
    Format("onnx-typed", save_typed, (*NUMPY_DTYPES, "bfloat16", "int4"), cuts=15),
    Format("onnx-scattered", save_scattered, ("float32",) * 5, ((3, 5), (20, 20))),
)
def test_no_false_pass(check, format, tmp_path):
    check(format, tmp_path)


@pytest.mark.parametrize("write", [save, save_external])
def test_values_are_read_only_when_asked_for(write, tmp_path):
    values = np.arange(2_100_001) % 15 - 7
    tensors = {"w": values.astype("f4"), "q": values.astype(ml_dtypes.int4)}
    path = write(tensors, tmp_path)
    layerscope.load(path)
    tracemalloc.start()
    source = layerscope.load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < tensors["w"].nbytes / 2
    assert all(source[name].tobytes() == array.tobytes() for name, array in tensors.items())


def test_numbers_in_attributes_and_sparse_values(tmp_path):
    sparse = helper.make_sparse_tensor(tensor(np.ones(1, "f4")), tensor(np.array([2])), (2, 2))
    nodes = [
        node("Constant", [], ["c"], value_float=0.5),
        node("Constant", [], ["s"], sparse_value=sparse),
        node("LinearRegressor", ["x"], ["y"], domain="ai.onnx.ml", coefficients=[1.0, 2.0]),
        node("Softmax", ["y"], ["z"], axis=1),
    ]
    found = layerscope.load(save(graph(nodes=nodes), tmp_path))
    expected = {"c": 0.5, "s": [[0, 0], [1, 0]], "y.coefficients": [1, 2]}
    assert {name: array.tolist() for name, array in found.items()} == expected


@pytest.mark.parametrize(
    ("dtype", "scales", "settings"),
    [
        ("uint8", (), {}),
        ("int8", (4,), {"axis": 0}),
        ("int8", (6,), {}),
        ("int4", (4, 2), {"block_size": 4}),
    ],
)
def test_quantised_weights_match_the_reference_runtime(dtype, scales, settings, tmp_path):
    random, dtype = np.random.default_rng(0), getattr(ml_dtypes, dtype, dtype)
    tensors = {
        "w": random.integers(7, size=(4, 6)).astype(dtype),
        "scale": np.asarray(random.uniform(1, 2, scales), "f4"),
        "zero": np.asarray(random.integers(7, size=scales)).astype(dtype),
    }
    step = node("DequantizeLinear", list(tensors), ["y"], **settings)
    path = save(graph(tensors, [step]), tmp_path)
    (expected,) = needed("onnx.reference").ReferenceEvaluator(str(path)).run(["y"], {})
    assert layerscope.compare(path, {"w": expected}).passed


def test_four_bit_products(tmp_path):
    codes = np.arange(64, dtype="u1").reshape(2, 32) % 13
    tensors = {
        "onnx::MatMul_1_Q4": (codes[:, ::2] | codes[:, 1::2] << 4).reshape(2, 2, 8),
        "scales": np.array([1, 2, 3, 4], "f4"),
    }
    step = node("MatMulNBits", ["x", *tensors], ["y"], "/fc/MatMul_Q4", K=30, N=2, block_size=16)
    expected = ((codes - 8.0) * tensors["scales"].repeat(16).reshape(2, 32))[:, :30]
    assert layerscope.compare(
        save(graph(tensors, [step]), tmp_path), {"fc.weight": expected}
    ).passed


def test_a_weight_is_named_after_its_bias_where_nodes_have_no_scope(tmp_path):
    weight, bias = np.arange(4, dtype="f4").reshape(2, 2), np.ones(2, "f4")
    nodes = [node("MatMul", ["x", "17"], ["y"]), node("Add", ["y", "fc.bias"], ["z"])]
    path = save(graph({"17": weight.T, "fc.bias": bias}, nodes), tmp_path)
    assert layerscope.compare(path, {"fc.weight": weight, "fc.bias": bias}).passed
    assert not layerscope.compare(path, {"fc.weight": weight.T, "fc.bias": bias}).passed
    assert (layerscope.load(path)["17"] == weight.T).all()


@pytest.mark.filterwarnings("ignore:load could not read")
def test_what_cannot_be_read_is_listed_and_no_code_runs(tmp_path):
    mark = tmp_path / "ran"
    code = f"open({str(mark)!r}, 'w')"
    payload = type("Payload", (), {"__reduce__": lambda self: (exec, (code,))})()
    tensors = {
        "w": np.ones(2),
        "odd": onnx.TensorProto(name="odd", data_type=99),
        "words": helper.make_tensor("words", onnx.TensorProto.STRING, [1], [code.encode()]),
    }
    nodes = [node("PyOp", [], ["y"], module=code, state=pickle.dumps(payload))]
    path = save(graph(tensors, nodes), tmp_path)
    path.write_bytes(path.read_bytes() + b"\xfa\x07\x02ab")
    source = layerscope.load(path)
    assert (list(source), list(source.skipped)) == (["w"], ["words"])
    assert set(source.unread) == {"odd", "y.state", "(unknown fields)"}
    assert not layerscope.compare(path, path).passed
    assert not mark.exists()


def external(location, dims=(2,), **more):
    proto = onnx.TensorProto(name="w", data_type=1, dims=dims, data_location="EXTERNAL")
    for key, value in {"location": location, **more}.items():
        proto.external_data.add(key=key, value=str(value))
    return proto


def test_external_data_stays_in_the_model_s_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (tmp_path / "other").write_bytes(bytes(8))
    (folder / "link").symlink_to(tmp_path / "other")
    for location in ("../other", tmp_path / "other", "link"):
        with pytest.raises(LayerscopeError, match="outside its folder"):
            layerscope.load(save({"w": external(location)}, folder))
    # As in the Hugging Face cache.
    (folder / "a.onnx").rename(tmp_path / "blob")
    (folder / "a.onnx").symlink_to(tmp_path / "blob")
    assert layerscope.load(folder)["w"].tolist() == [0, 0]


@pytest.mark.parametrize(
    "proto",
    [
        external("a.onnx", dims=[1 << 40]),
        external("a.onnx", offset=-1),
        external("a.onnx", offset="x"),
        onnx.TensorProto(name="w", data_type=1, dims=[1 << 40], raw_data=b"1234"),
        onnx.TensorProto(name="w", data_type=1, dims=[1 << 40], float_data=[1]),
        onnx.TensorProto(name="w", data_type=1, dims=[-1]),
    ],
)
def test_absurd_sizes_are_refused(proto, tmp_path):
    with pytest.raises(LayerscopeError, match="damaged"):
        layerscope.load(save({"w": proto}, tmp_path))


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    path = save({"w": np.ones(2)}, tmp_path)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(LayerscopeError, match=r"layerscope\[onnx\]"):
        layerscope.load(path)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("operator", "inputs"),
    [
        ("QLinearConv", "x xs xz w_quantized w_scale w_zero ys yz"),
        ("QLinearMatMul", "x xs xz w_quantized w_scale w_zero ys yz"),
        ("ConvInteger", "x w_quantized xz w_zero"),
        ("MatMulInteger", "x w_quantized xz w_zero"),
        ("DynamicQuantizeMatMul", "x w_quantized w_scale w_zero"),
    ],
)
def test_quantised_operators(operator, inputs, per_channel, tmp_path):
    random, is_conv = np.random.default_rng(0), "Conv" in operator
    codes = random.integers(99, size=(3,) * (4 if is_conv else 2)).astype("i1")
    scale = np.asarray(random.uniform(1, 2, (3,) * per_channel), "f4")
    zero = np.asarray(random.integers(9, size=scale.shape), "i1")
    # The output channels are a kernel's first axis, and a matrix's last.
    along = (-1, 1, 1, 1) if is_conv else -1
    expected = (codes - zero.reshape(along)) * scale.reshape(along)
    tensors = {"w_quantized": codes, "w_scale": scale, "w_zero": zero}
    path = save(graph(tensors, [node(operator, inputs.split(), ["y"])]), tmp_path)
    assert layerscope.compare(path, {"w": expected}).passed
