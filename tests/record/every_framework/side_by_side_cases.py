"""One small model, trained in PyTorch, Keras and JAX in one process. `test_shared.py` runs this."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
import torch
from flax import linen as nn
from typer.testing import CliRunner

import layerscope
from layerscope._cli import app

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(2, 40, 8, 3)).astype("f4")
A, B = RANDOM.normal(size=(2, 3, 3)).astype("f4")
RATE, LIMIT = 0.1, 0.5


def second_layer(xp, x, kernel, gate):
    """With a gate of zero, the output is finite and the gradient of the input is NaN."""
    return x @ kernel + 0 * xp.sqrt(gate * (1 + x * x))


def in_torch(path, gates, scale):
    class Second(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.kernel = torch.nn.Parameter(torch.tensor(B))

        def forward(self, x, gate):
            return second_layer(torch, x, self.kernel, gate)

    model = torch.nn.ModuleDict({"a": torch.nn.Linear(3, 3, bias=False), "b": Second()})
    model.a.load_state_dict({"weight": torch.tensor(A.T)})
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    scaler = torch.amp.GradScaler("cpu", scale)
    with layerscope.watch(model, optimizer, path=path, quiet=True) as rec:
        for x, y, gate in zip(torch.tensor(X), torch.tensor(Y), gates, strict=False):
            optimizer.zero_grad()
            loss = ((model.b(model.a(x), float(gate)) - y) ** 2).mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), LIMIT)
            scaler.step(optimizer)
            scaler.update()
            rec.log(loss=loss)


def in_keras(path, gates, scale):
    class Second(keras.Layer):
        def build(self, _):
            self.kernel = self.add_weight(shape=(3, 3), name="kernel")

        def call(self, x, gate):
            return second_layer(keras.ops, x, self.kernel, gate)

    x, gate = keras.Input((3,)), keras.Input((1,))
    hidden = keras.layers.Dense(3, use_bias=False, name="a")(x)
    model = keras.Model([x, gate], Second(name="b")(hidden, gate))
    model.set_weights([A, B])
    optimizer = keras.optimizers.SGD(RATE, global_clipnorm=LIMIT)
    model.compile(keras.optimizers.LossScaleOptimizer(optimizer, scale), "mse")
    x, y = (data[: len(gates)].reshape(-1, 3) for data in (X, Y))
    with layerscope.watch(model, path=path, quiet=True):
        model.fit([x, gates.repeat(8)[:, None]], y, 8, shuffle=False, verbose=0)


def in_jax(path, gates, _):
    class Second(nn.Module):
        @nn.compact
        def __call__(self, x, gate):
            return second_layer(jnp, x, self.param("kernel", nn.initializers.zeros, (3, 3)), gate)

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, gate):
            return Second(name="b")(nn.Dense(3, use_bias=False, name="a")(x), gate)

    def loss_of(params, x, y, gate):
        return jnp.mean((Model().apply(params, x, gate) - y) ** 2)

    params = {"params": {"a": {"kernel": A}, "b": {"kernel": B}}}
    optimizer = optax.chain(optax.clip_by_global_norm(LIMIT), optax.sgd(RATE))
    with layerscope.watch(
        params, optax.apply_if_finite(optimizer, 99), path=path, quiet=True
    ) as rec:

        @jax.jit
        def step(params, state, *batch):
            loss, grads = jax.value_and_grad(loss_of)(params, *batch)
            updates, state = rec.optimizer.update(grads, state, params)
            return optax.apply_updates(params, updates), state, loss

        state = rec.optimizer.init(params)
        for batch in zip(X, Y, gates, strict=False):
            params, state, loss = step(params, state, *batch)
            rec.log(loss=loss)


TRAINERS = pytest.mark.parametrize("train", [in_torch, in_keras, in_jax])


@TRAINERS
def test_a_run_says_whether_grad_is_clipped(tmp_path, train):
    a, b, raw = A.astype("f8"), B.astype("f8"), []
    for x, y in zip(X[:4], Y, strict=False):
        back = 2 * (x @ a @ b - y) / y.size
        of_a, of_b = x.T @ back @ b.T, (x @ a).T @ back
        raw.append(np.linalg.norm([of_a, of_b]))
        a, b = a - RATE * LIMIT / raw[-1] * of_a, b - RATE * LIMIT / raw[-1] * of_b
    assert min(raw) > 2 * LIMIT

    train(tmp_path, np.ones(4, "f4"), 1024.0)
    run = layerscope.open_run(tmp_path)

    def whole(kind):
        return run.stats(kind).groupby("step")["norm"].apply(np.linalg.norm)

    assert run.meta["grad"] == ("before_clipping" if train is in_jax else "after_clipping")
    shown = CliRunner().invoke(app, ["show", str(tmp_path)]).output
    assert f"Gradients are taken {run.meta['grad'].replace('_', ' ')}." in shown
    expected = {"before_clipping": raw, "after_clipping": [LIMIT] * 4}[run.meta["grad"]]
    np.testing.assert_allclose(whole("grad"), expected, 1e-4)
    np.testing.assert_allclose(run.steps()["grad_norm_before_clip"], raw, 1e-4)
    np.testing.assert_allclose(whole("update"), [RATE * LIMIT] * 4, 1e-4)


@TRAINERS
def test_endless_skips_are_traced_to_their_layer(tmp_path, train):
    train(tmp_path, (np.arange(40) < 10).astype("f4"), 1024.0)
    assert layerscope.open_run(tmp_path).steps()["skipped"].sum() == 30
    found = layerscope.diagnose(tmp_path)[0]
    assert (found.kind, found.severity, found.layer, found.step) == ("non_finite", "error", "b", 10)
    assert "every update was skipped, 30 in all" in found.message


@pytest.mark.parametrize("train", [in_torch, in_keras])
def test_a_scalers_search_for_its_scale_is_no_fault(tmp_path, train, monkeypatch):
    monkeypatch.setitem(globals(), "Y", 3e4 * Y)
    train(tmp_path, np.ones(40, "f4"), 2.0**127)
    assert 10 <= layerscope.open_run(tmp_path).steps()["skipped"].sum() < 30
    assert not {"non_finite", "not_updated"} & {f.kind for f in layerscope.diagnose(tmp_path)}
