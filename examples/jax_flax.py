"""Records a Flax model that has a dead layer, and prints what diagnosis makes of it."""

import jax
import numpy as np
import optax
from flax import linen as nn

import layerscope


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Dense(32, name="first")(x))
        # The fault: so low a bias keeps every unit off.
        x = nn.relu(nn.Dense(32, name="second", bias_init=nn.initializers.constant(-10))(x))
        return nn.Dense(1, name="head")(x)


batches = np.random.default_rng(0).normal(size=(40, 64, 8)).astype("float32")
model = Net()
params = jax.jit(model.init)(jax.random.key(0), batches[0])

with layerscope.watch(params, optax.adam(1e-2)) as rec:

    @jax.jit
    def step(params, state, x):
        def loss_of(params):
            return optax.l2_loss(model.apply(params, x), x.sum(1, keepdims=True)).mean()

        loss, grads = jax.value_and_grad(loss_of)(params)
        updates, state = rec.optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    state = rec.optimizer.init(params)
    for x in batches:
        params, state, loss = step(params, state, x)
        rec.log(loss=loss)

print(layerscope.open_run(rec.path).stats("activation", steps=[39])[["name", "mean", "std"]])
for finding in layerscope.diagnose(rec.path):
    print(finding)
