"""Trains on two devices in each of JAX's ways, and checks the runs. `test_jax.py` starts it."""

import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import layerscope

RANDOM = np.random.default_rng(0)
X, W = RANDOM.normal(size=(8, 3)).astype("f4"), RANDOM.normal(size=(3, 4)).astype("f4")


def step(optimizer, params, x, axis=None):
    def loss(params):
        mean = jnp.mean(layerscope.tap("fc", x @ params["w"]) ** 2)
        return jax.lax.pmean(mean, axis) if axis == "mapped" else mean

    grads = jax.grad(loss)(params)
    grads = jax.lax.pmean(grads, axis) if axis == "pmapped" else grads
    return optax.apply_updates(params, optimizer.update(grads, optimizer.init(params), params)[0])


def sharded(optimizer, axis_type):
    mesh = jax.make_mesh((2,), ("data",), (axis_type,))
    with jax.set_mesh(mesh):
        x = jax.device_put(X, NamedSharding(mesh, P("data")))
        return jax.jit(lambda params, x: step(optimizer, params, x))({"w": W}, x)["w"]


def mapped(optimizer):
    mesh = jax.make_mesh((2,), ("mapped",), (AxisType.Auto,))
    specs = {"mesh": mesh, "in_specs": (P(), P("mapped")), "out_specs": P()}
    each = jax.shard_map(lambda params, x: step(optimizer, params, x, "mapped"), **specs)
    return jax.jit(each)({"w": W}, X)["w"]


def partly_mapped(optimizer):
    mesh = jax.make_mesh((2, 1), ("mapped", "model"), (AxisType.Auto,) * 2)
    specs = {"in_specs": (P(), P("mapped")), "out_specs": P(), "axis_names": {"mapped"}}
    each = jax.shard_map(lambda p, x: step(optimizer, p, x, "mapped"), mesh=mesh, **specs)
    return jax.jit(each)({"w": W}, X)["w"]


def pmapped(optimizer):
    each = jax.pmap(lambda params, x: step(optimizer, params, x, "pmapped"), "pmapped")
    return np.asarray(each({"w": np.stack([W, W])}, X.reshape(2, 4, 3))["w"])[0]


def with_split_weights(optimizer):
    def each(params):
        return optimizer.update(params, optimizer.init(params), params)[0]

    mesh, specs = (
        jax.make_mesh((2,), ("model",), (AxisType.Auto,)),
        {"w": P(None, "model"), "b": P()},
    )
    jax.jit(jax.shard_map(each, mesh=mesh, in_specs=(specs,), out_specs=specs))({"w": W, "b": W})


WAYS = {
    "auto": (lambda optimizer: sharded(optimizer, AxisType.Auto), X),
    "explicit": (lambda optimizer: sharded(optimizer, AxisType.Explicit), X),
    "shard_map": (mapped, X[:4]),
    "pmap": (pmapped, X[:4]),
}
if jax.__version__ == "0.10.0":  # It cannot differentiate this step, recorded or not.
    del WAYS["explicit"]
GRADIENT = X.T @ (X @ W) / 16

with layerscope.watch({"w": W}, optax.sgd(0.1), path=f"{sys.argv[1]}/partly", quiet=True) as rec:
    np.testing.assert_allclose(partly_mapped(rec.optimizer), W - 0.1 * GRADIENT, 1e-5)
assert "inside a shard_map" in str(layerscope.open_run(rec.path).meta["unobserved"])

options = {"kinds": ["weight", "grad", "update", "optimizer_state"], "quiet": True}
path = f"{sys.argv[1]}/split"
with layerscope.watch({"w": W, "b": W}, optax.sgd(0.1, 0.9), path=path, **options) as rec:
    with_split_weights(rec.optimizer)
run = layerscope.open_run(path)
assert [name[-1] for name in run.stats()["name"]] == ["b"] * 4
assert "the gradient and update of 'w'" in str(run.meta["unobserved"])

for device_path in "01":
    os.environ["LAYERSCOPE_DEVICE_PATH"] = device_path
    for name, (train, seen) in WAYS.items():
        path = f"{sys.argv[1]}/{name}{device_path}"
        print(path, file=sys.stderr)
        options = {"budget": 0.05 if device_path == "1" else None, "quiet": True}
        with layerscope.watch({"w": W}, optax.sgd(0.1), path=path, **options) as rec:
            final = train(rec.optimizer)
        run = layerscope.open_run(path)
        np.testing.assert_allclose(final, W - 0.1 * GRADIENT, 1e-5)
        for kind, true in ("weight", W), ("grad", GRADIENT), ("activation", seen @ W):
            [norm] = run.stats(kind)["norm"]
            np.testing.assert_allclose(norm, np.linalg.norm(true), 1e-4)
        assert not run.meta["gaps"]
        assert bool(run.meta["unobserved"]) == (len(seen) < len(X)), run.meta["unobserved"]
