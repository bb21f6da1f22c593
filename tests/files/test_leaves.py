"""`compare` reaches every leaf of what it is given in memory."""

import collections
import dataclasses
import functools
import io
import json
import types

import numpy as np
import pytest

import layerscope
from layerscope import compare


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


class Secretive:
    def __init__(self, value):
        self.value, self.me = value, self

    def __getstate__(self):
        return {}


def assert_sees(make):
    """`make(seed)` gives equal values for equal seeds only. The rest of the mapping is equal."""
    one, same, other = ({"epoch": 3, "x": make(seed)} for seed in (1, 1, 2))
    assert compare(one, same).passed, compare(one, same)
    assert "different" in set(compare(one, other).table["status"]), compare(one, other)


PLAIN = {
    "slots": lambda n: Slotted(np.full(2, n)),
    "cycle": lambda n: Secretive(np.full(2, n)),
    "namespace": lambda n: types.SimpleNamespace(w=np.full(2, n)),
    "namedtuple": lambda n: collections.namedtuple("State", "count mean")(0, n),
    "deque": lambda n: collections.deque([np.full(2, n)]),
    "set": lambda n: {0, n},
    "partial": lambda n: functools.partial(np.add, np.full(2, n)),
    "after numbers": lambda n: [[1, 2], {"w": np.full(2, n)}],
    "ragged": lambda n: [[1, 2], [n]],
    "objects": lambda n: np.array([np.full(2, n), None], object),
    "records": lambda n: np.array([(0, n)], "i4,f4"),
    "mask": lambda n: np.ma.array([0, 0], mask=[n == 1, False]),
    "bytes": lambda n: io.BytesIO(bytes([n])),
    "int64": lambda n: 2**62 + n,
    "huge": lambda n: 2**100 + n,
    "mixed signs": lambda n: [2**63 + n, -1],
    "generator": np.random.default_rng,
}


@pytest.mark.parametrize("make", PLAIN.values(), ids=PLAIN)
def test_plain_objects(make):
    assert_sees(make)


def test_what_cannot_be_opened_is_unread():
    both = {"w": np.ones(2), "lazy": (n for n in "ab"), "label": "text", "act": np.tanh}
    both["me"] = both
    table = compare(both, both).table
    assert dict(zip(table["name"], table["status"], strict=True)) == {
        "w": "identical",
        "lazy": "unread",
    }
    with pytest.raises(layerscope.LayerscopeError, match="Expected a path"):
        compare(None, None)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_torch_objects():
    torch = pytest.importorskip("torch")
    nn = torch.nn

    def quantised(layer, dtype=torch.qint8):
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(layer), dtype=dtype)

    def stepped():
        optimizer = torch.optim.Adam([weight := nn.Parameter(torch.ones(3))])
        weight.grad = torch.rand(3)
        optimizer.step()
        return optimizer

    for make in (
        lambda: nn.Linear(4, 4),
        lambda: Slotted([nn.Linear(4, 4)]),
        lambda: quantised(nn.LSTM(4, 4, 2, bidirectional=True)),
        lambda: quantised(nn.GRU(4, 4), torch.float16),
        lambda: quantised(nn.LSTMCell(4, 4)),
        lambda: quantised(nn.Linear(4, 4, bias=False)),
        lambda: torch.rand(3, 3).to_sparse_csr(),
        lambda: torch.nested.nested_tensor([torch.rand(2), torch.rand(3)]),
        lambda: torch.nested.nested_tensor([torch.rand(2), torch.rand(3)], layout=torch.jagged),
        lambda: torch.Generator().manual_seed(torch.initial_seed()),
        stepped,
    ):
        assert_sees(lambda seed, make=make: (torch.manual_seed(seed), make())[1])

    # The weights alone differ, and they are the part that is packed.
    layers = [nn.LSTM(4, 4), nn.LSTM(4, 4)]
    layers[1].load_state_dict(layers[0].state_dict())
    layers[1].weight_hh_l0.data[3, 1] += 0.1
    assert not compare(*map(quantised, layers)).passed

    empty = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1, device="meta"), nn.LazyLinear(1))
    assert compare(empty, empty).table["status"].tolist() == ["identical"] * 2 + ["unread"] * 4


@pytest.mark.slow
def test_jax_objects():
    jax = pytest.importorskip("jax")
    import optax
    from flax import linen, nnx
    from flax.training.train_state import TrainState

    dense = linen.Dense(2)

    def variables(seed):
        return {"params": {"kernel": jax.numpy.full((2, 2), seed / 2), "bias": np.zeros(2)}}

    def state(seed):
        return TrainState.create(apply_fn=dense.apply, params=variables(seed), tx=optax.adam(0.1))

    def linear(seed):
        return nnx.Linear(2, 2, rngs=nnx.Rngs(seed))

    for make in (state, linear, nnx.Rngs, jax.random.key, lambda n: dense.bind(variables(n))):
        assert_sees(make)
    assert set(compare(linear(0), nnx.state(linear(0))).table["name"]) == {"kernel", "bias"}
    assert compare(state(1), state(1)).passed
    abstract = {"w": np.ones(1), "x": jax.ShapeDtypeStruct((2,), "float32")}
    assert not compare(abstract, abstract).passed


@pytest.mark.slow
@pytest.mark.parametrize("header", [b"", json.dumps({"width": 3}).encode() + b"\n"])
def test_an_equinox_model_matches_only_its_own_file(tmp_path, header):
    jax = pytest.importorskip("jax")
    import equinox as eqx

    class Net(eqx.Module):
        mlp: eqx.nn.MLP
        heads: dict
        shape: tuple
        drop: eqx.nn.Dropout

    def saved(seed):
        heads = {"z": jax.numpy.ones(2, "bfloat16"), "a": np.arange(3)}
        mlp = eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(seed))
        tree = {"net": Net(mlp, heads, (2, 3), eqx.nn.Dropout()), "epoch": 7}
        with (path := tmp_path / f"{seed}.eqx").open("wb") as file:
            file.write(header)
            eqx.tree_serialise_leaves(file, tree)
        return tree, path

    (model, path), (other, other_path) = saved(0), saved(1)
    assert compare(model, path).passed, compare(model, path)
    assert compare(path, model).passed
    assert not compare(path, other_path).passed
    assert compare(other, path).first_divergence.name == "net.mlp.layers.0.weight"
    assert not compare(model["net"].mlp, path).passed


@pytest.mark.slow
def test_keras_and_tensorflow_objects():
    tf = pytest.importorskip("tensorflow")
    import keras

    def dense(seed):
        layer = keras.layers.Dense(
            1, kernel_initializer=keras.initializers.Constant(seed), name="d"
        )
        layer.build((1, 1))
        return layer

    def module(seed):
        (made := tf.Module()).w = tf.Variable(seed)
        return made

    def sparse(seed):
        return tf.sparse.from_dense([0, seed])

    def ragged(seed):
        return tf.ragged.constant([[0], [1, seed]])

    for make in (dense, module, sparse, ragged, lambda n: keras.optimizers.SGD(n / 2)):
        assert_sees(make)
