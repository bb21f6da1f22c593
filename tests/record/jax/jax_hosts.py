"""One of two hosts of a JAX job, each with its own run. `test_jax_budget.py` starts it."""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax._src.lib import _jax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import layerscope
from layerscope._record import budget
from tests.record.budgets import FIRST, full_steps, norms_of, strides

address, host, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
_jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
jax.distributed.initialize(
    address, 2, host, cluster_detection_method="deactivate", coordinator_bind_address=address
)
budget.FIRST_STEPS, jax.default_backend = FIRST, lambda: "gpu"
# Left to themselves, the hosts would choose different steps.
strides(pytest.MonkeyPatch())[0] = (8, 2)[host]
X = np.random.default_rng(0).normal(size=(18, 8, 3)).astype("f4")
START = {"w": np.ones((3, 4), "f4")}
rows = NamedSharding(jax.make_mesh((2,), ("data",), (AxisType.Auto,)), P("data"))


def train(optimizer, log=lambda **_: None):
    @jax.jit
    def step(params, x):
        grads = jax.grad(lambda p: jnp.mean(layerscope.tap("fc", x @ p["w"]) ** 2))(params)
        updates, _ = optimizer.update(grads, optimizer.init(params), params)
        return optax.apply_updates(params, updates)

    params, weights = START, [START["w"]]
    for x in X:
        params = step(params, jax.make_array_from_callback(x.shape, rows, x.__getitem__))
        weights.append(np.asarray(params["w"].addressable_data(0)))
        log(one=1)
    return np.stack(weights)


options = {"kinds": ["grad", "activation"], "quiet": True}
with layerscope.watch(START, optax.sgd(0.1), path=f"{folder}/{host}", **options) as recorder:
    weights = train(recorder.optimizer, recorder.log)
np.testing.assert_array_equal(weights, train(optax.sgd(0.1)))
run = layerscope.open_run(recorder.path)
assert not run.meta["gaps"], run.meta["gaps"]
if host == 0:
    assert full_steps(run) == [0, 1, 2, 8, 16]
    expected = np.linalg.norm(np.diff(weights, axis=0), axis=(1, 2)) / 0.1
    np.testing.assert_allclose(norms_of(run, "w"), expected, 1e-4)
else:
    assert run.stats().empty
    assert "lr" not in run.steps()
