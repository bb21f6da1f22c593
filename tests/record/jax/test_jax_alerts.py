import jax
import jax.numpy as jnp
import optax
import pytest

import layerscope
from layerscope._record.alerts import hangs
from tests.support.webhooks import wait_until

pytestmark = pytest.mark.slow


def test_a_stuck_program_is_a_hang_and_a_nan_stops_the_loop_at_its_log(path, monkeypatch):
    monkeypatch.setattr(hangs, "HANG_SECONDS", 1.5)
    monkeypatch.setattr(hangs, "_FIRST_STEP_FACTOR", 10**6)
    monkeypatch.setattr(hangs, "_TIMES_USUAL", 0)
    params, seen, stalls = {"w": jnp.ones(3)}, [], []
    options = {"on_finding": seen.append, "stop_on": "error", "quiet": True}
    rec = layerscope.watch(params, optax.sgd(0.1), path=path, **options)

    def on_host(x):
        wait_until(lambda: not stalls or seen, 15)
        return x

    def loss_of(params, x):
        hidden = layerscope.tap("hidden", params["w"] * x)
        shape = jax.ShapeDtypeStruct(hidden.shape, hidden.dtype)
        other = jax.experimental.io_callback(on_host, shape, jax.lax.stop_gradient(hidden))
        return (hidden * other).sum()

    @jax.jit
    def update(params, state, x):
        loss, grads = jax.value_and_grad(loss_of)(params, x)
        return loss, rec.optimizer.update(grads, state, params)

    def step(x):
        rec.log(loss=update(params, state, x)[0])

    with pytest.raises(layerscope.TrainingStoppedError), rec:
        state = rec.optimizer.init(params)
        step(1.0)
        stalls.append(True)
        step(1.0)
        wait_until(lambda: step(jnp.nan))
    assert (seen[0].kind, seen[0].step, seen[0].evidence["phase"]) == ("hang", 1, "forward")
    assert "non_finite" in [each.kind for each in seen]
