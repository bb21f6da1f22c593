"""optax's wrappers and Flax's loss scaler. The oracle is what the loop's own variables hold."""

from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from flax.training.dynamic_scale import DynamicScale

import layerscope

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(60, 32, 4)).astype("f4")
Y = np.tanh(X @ RANDOM.normal(size=(4, 2)) / 2).astype("f4")
START = {
    "params": {
        name: {"kernel": (RANDOM.normal(size=shape) / shape[0] ** 0.5).astype("f4")}
        for name, shape in (("a", (4, 8)), ("b", (8, 8)), ("c", (8, 2)))
    }
}
NAMES = {f"params/{name}/kernel" for name in "abc"}
SOUND = np.ones(len(X), "f4")


class Rooted(nn.Module):
    """With a gate of zero, its output is finite and the gradient of its input is NaN."""

    @nn.compact
    def __call__(self, x, gate):
        kernel = self.param("kernel", nn.initializers.zeros, (8, 8))
        return x @ kernel + 0 * jnp.sqrt(gate * (1 + x * x))


class Model(nn.Module):
    @nn.compact
    def __call__(self, x, gate):
        x = Rooted(name="b")(nn.Dense(8, use_bias=False, name="a")(x), gate)
        return nn.Dense(2, use_bias=False, name="c")(jnp.tanh(x))


def loss_of(params, x, y, gate):
    return jnp.mean((Model().apply(params, x, gate) - y) ** 2)


def fast(params):
    return getattr(params, "fast", params)


def train(optimizer, path=None, gates=SOUND, start=START, watched=None, **options):
    """Return the run, and kernel `a` before each call and after the last, and its gradients."""
    watching = path and layerscope.watch(
        watched or start, optimizer, path=path, quiet=True, **options
    )
    with watching or nullcontext() as rec:
        optimizer = rec.optimizer if rec else optimizer

        @jax.jit
        def step(params, state, *batch):
            loss, grads = jax.value_and_grad(loss_of)(fast(params), *batch)
            updates, state = optimizer.update(grads, state, params)
            return optax.apply_updates(params, updates), state, loss, grads

        params, state = jax.tree.map(
            lambda v: jnp.asarray(v, v.dtype), (start, optimizer.init(start))
        )
        weights, gradients = [fast(params)], []
        for batch in zip(X, Y, gates, strict=False):
            params, state, loss, grads = step(params, state, *batch)
            weights.append(fast(params))
            gradients.append(grads)
            if rec:
                rec.log(loss=loss)
    kernels = [np.stack([t["params"]["a"]["kernel"] for t in ts]) for ts in (weights, gradients)]
    return path and opened(path), *kernels


def opened(path):
    run = layerscope.open_run(path)
    assert not run.meta["gaps"]
    return run


def norms(stacked):
    return np.linalg.norm(np.reshape(stacked, (len(stacked), -1)), axis=1)


def recorded(run, kind):
    return run.stats(kind, "params/a/kernel")["norm"]


def faults(run):
    return [found for found in layerscope.diagnose(run) if found.severity != "info"]


def skipped(run):
    return list(np.flatnonzero(run.steps()["skipped"]))


def bad_at(*steps):
    return np.where(np.isin(np.arange(len(X)), steps), 0, SOUND).astype("f4")


def clipped_adam(learning_rate=0.01):
    return optax.chain(optax.clip_by_global_norm(0.1), optax.adam(learning_rate))


def parted(first, rest):
    return optax.partition({0: first, 1: rest}, {"params": {"a": 0, "b": 1, "c": 1}})


def sam(inner, **settings):
    return optax.contrib.sam(
        inner, optax.chain(optax.contrib.normalize(), optax.sgd(0.02)), **settings
    )


def guarded(inner, every, skip=optax.skip_not_finite):
    return optax.MultiSteps(inner, every, should_skip_update_fn=skip)


# Each with the number of calls that make a step.
HEALTHY = {
    "lookahead": (optax.lookahead(clipped_adam(), 5, 0.5), 1),
    "lookahead-frozen": (optax.lookahead(parted(optax.set_to_zero(), optax.adam(0.01)), 5, 0.5), 1),
    "sam": (sam(clipped_adam()), 2),
    "schedule-free": (optax.contrib.schedule_free_adamw(0.02), 1),
    "flatten": (optax.flatten(clipped_adam()), 1),
    "guard-around-accumulation": (optax.apply_if_finite(optax.MultiSteps(clipped_adam(), 2), 3), 2),
    "one-part-accumulates": (parted(optax.adam(0.01), optax.MultiSteps(optax.adam(0.01), 3)), 1),
    "injected": (
        optax.inject_hyperparams(
            lambda learning_rate: guarded(clipped_adam(learning_rate), 2).gradient_transformation()
        )(0.01),
        2,
    ),
    "conditional": (
        optax.chain(
            optax.conditionally_transform(optax.clip(0.1), lambda n: n < 9),
            optax.masked(
                optax.add_decayed_weights(0.01), {"params": {"a": True, "b": False, "c": True}}
            ),
            optax.adam(0.01),
        ),
        1,
    ),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_step_is_a_step_and_its_update_is_the_weights_change(tmp_path, name):
    optimizer, calls = HEALTHY[name]
    start = optax.LookaheadParams.init_synced(START) if "lookahead" in name else START
    run, weights, gradients = train(optimizer, tmp_path, start=start)
    assert len(run.steps()) == len(X) // calls
    assert not skipped(run)
    for kind in ("weight", "grad", "update"):
        assert set(run.stats(kind)["name"]) == NAMES
    assert set(run.stats("activation")["layer"]) == {"", "a", "b", "c"}
    np.testing.assert_allclose(recorded(run, "weight"), norms(weights[:-1:calls]), 1e-5)
    changes = np.diff(weights[::calls], axis=0)
    np.testing.assert_allclose(recorded(run, "update"), norms(changes), 1e-4)
    if name == "sam":
        gradients = gradients[1::2]
    elif name == "guard-around-accumulation":
        gradients = (gradients[::2] + gradients[1::2]) / 2
    np.testing.assert_allclose(recorded(run, "grad"), norms(gradients), 1e-4)
    frozen = run.tensors.query("role == 'weight' and frozen == True")["name"]
    assert list(frozen) == ["params/a/kernel"] * ("frozen" in name)
    if name in ("sam", "flatten"):
        assert set(run.signals("adam_rms")["layer"]) == {"a", "b", "c"}
        assert run.steps()["grad_norm_before_clip"].notna().all()
        np.testing.assert_array_equal(weights, train(optimizer)[1])
    assert not faults(run)


def test_lookaheads_slow_weights_are_optimizer_state(tmp_path):
    optimizer, start = HEALTHY["lookahead"][0], optax.LookaheadParams.init_synced(START)
    kinds = ["weight", "update", "optimizer_state"]
    run, weights, _ = train(optimizer, tmp_path, SOUND[:10], start, START, kinds=kinds)
    assert set(run.stats("update")["name"]) == set(run.stats("weight")["name"]) == NAMES
    slow = run.stats("optimizer_state", "slow/params/a/kernel")
    np.testing.assert_allclose(slow["norm"], norms(weights[[0, 5]]).repeat(5), 1e-5)
    assert set(slow["layer"]) == {"a"}


def test_opaque_sam_calls_the_users_function_no_more_often(tmp_path):
    calls, batch = [], (X[0], Y[0], 1.0)

    def grad_fn(params, _):
        calls.append(1)
        return jax.grad(loss_of)(params, *batch)

    with layerscope.watch(START, sam(optax.sgd(0.1), opaque_mode=True), path=tmp_path) as rec:

        @jax.jit
        def step(state):
            return rec.optimizer.update(grad_fn(START, 0), state, START, grad_fn=grad_fn)[0]

        change = step(rec.optimizer.init(START))["params"]["a"]["kernel"]
    assert len(calls) == 2
    np.testing.assert_allclose(recorded(opened(tmp_path), "update"), norms([change]), 1e-4)


ENDLESS = {
    "apply_if_finite": (optax.apply_if_finite(optax.adam(0.01), 1000), {}, 21),
    "between-recorded-steps": (optax.apply_if_finite(optax.sgd(0.1), 1000), {"every": 8}, 21),
    "in-the-middle-of-a-round": (guarded(optax.sgd(0.1), 2), {}, 10),
    "around-accumulation": (optax.apply_if_finite(optax.MultiSteps(optax.sgd(0.1), 2), 99), {}, 10),
}


@pytest.mark.parametrize("name", ENDLESS)
def test_endless_skips_name_the_layer(tmp_path, name):
    optimizer, options, first = ENDLESS[name]
    run, _, _ = train(optimizer, tmp_path, bad_at(*range(21, 60)), **options)
    assert skipped(run) == list(range(first, first + 39))
    found = faults(run)[0]
    assert (found.kind, found.severity, found.layer, found.step) == (
        "non_finite",
        "error",
        "b",
        first,
    )
    assert "every update was skipped, 39 in all" in found.message


def test_one_nan_that_stays_in_the_accumulator_is_found(tmp_path):
    optimizer = optax.MultiSteps(optax.apply_if_finite(optax.sgd(0.1), 1000), 2)
    run, _, _ = train(optimizer, tmp_path, bad_at(20))
    assert skipped(run) == list(range(10, 30))
    assert [(f.kind, f.layer, f.step) for f in faults(run)] == [("non_finite", "b", 10)]


def test_a_guard_that_gives_up_has_not_skipped(tmp_path):
    run, _, _ = train(optax.apply_if_finite(optax.sgd(0.1), 3), tmp_path, bad_at(*range(20, 60)))
    assert skipped(run) == [20, 21, 22]
    [found] = faults(run)
    assert (found.kind, found.layer, found.step) == ("non_finite", "b", 20)
    assert "then let it into the weights" in found.message


@pytest.mark.parametrize(("steps", "severity"), [([30], "info"), (range(9, 60, 3), "warning")])
@pytest.mark.parametrize("repairs", [False, True])
def test_caught_nans_are_a_fault_if_they_are_frequent(tmp_path, repairs, steps, severity):
    sgd = optax.sgd(0.1)
    optimizer = optax.chain(optax.zero_nans(), sgd) if repairs else optax.apply_if_finite(sgd, 5)
    run, _, _ = train(optimizer, tmp_path, bad_at(*steps))
    assert skipped(run) == ([] if repairs else list(steps))
    [found] = [f for f in layerscope.diagnose(run) if f.kind == "non_finite"]
    assert (found.severity, found.layer, found.step) == (severity, "b", steps[0])
    assert len(faults(run)) == (severity != "info")


def test_finite_gradients_that_are_refused_for_ever(tmp_path):
    def skip(updates, step, params):
        return optax.skip_large_updates(updates, step, params, jnp.where(step < 20, 1e9, 1e-9))

    run, _, gradients = train(guarded(optax.sgd(0.1), 1, skip), tmp_path)
    assert skipped(run) == list(range(20, 60))
    np.testing.assert_allclose(recorded(run, "grad"), norms(gradients), 1e-4)
    assert (faults(run)[0].kind, faults(run)[0].step) == ("not_updated", 20)


def test_a_mask_that_holds_the_model_back_at_first_is_no_fault(tmp_path):
    run, _, _ = train(optax.conditionally_mask(optax.adam(0.01), lambda n: n >= 15), tmp_path)
    assert skipped(run) == list(range(15))
    assert not faults(run)


def train_scaled(path, scaler, gates=SOUND, undo="select", **options):
    """Train as Flax's examples do. Return the run, and each step's scale and verdict."""

    def in_half(params, x, y, gate):
        output = Model().apply(params, x, gate).astype("float16")
        return jnp.mean((output.astype("float32") - y) ** 2)

    with layerscope.watch(START, optax.adam(0.01), path=path, quiet=True, **options) as rec:

        @jax.jit
        def step(old, scaler, *batch):
            scaler, is_finite, loss, grads = scaler.value_and_grad(in_half)(old[0], *batch)

            def apply():
                updates, state = rec.optimizer.update(grads, old[1], old[0])
                return optax.apply_updates(old[0], updates), state

            if undo == "cond":
                return jax.lax.cond(is_finite, apply, lambda: old), scaler, is_finite, loss
            new = jax.tree.map(lambda a, b: jnp.where(is_finite, a, b), apply(), old)
            return new, scaler, is_finite, loss

        carry, seen = (START, rec.optimizer.init(START)), []
        for batch in zip(X, Y, gates, strict=True):
            scale = float(scaler.scale)
            carry, scaler, is_finite, loss = step(carry, scaler, *batch)
            seen.append((scale, bool(is_finite)))
            rec.log(loss=loss)
    return opened(path), *map(np.array, zip(*seen, strict=True))


@pytest.mark.parametrize(
    ("undo", "options"),
    [("select", {"on_non_finite": "raise"}), ("cond", {}), ("select", {"every": 20})],
)
def test_a_loss_scalers_usual_skips_are_no_fault(tmp_path, monkeypatch, undo, options):
    if "every" in options:
        monkeypatch.setenv("LAYERSCOPE_DEVICE_PATH", "1")
        options = {**options, "include": "c"}
    scaler = DynamicScale(growth_interval=4, scale=np.float32(2.0**32), fin_steps=np.int32(0))
    run, scales, are_finite = train_scaled(tmp_path, scaler, undo=undo, **options)
    assert not are_finite[:10].any()
    assert skipped(run) == list(np.flatnonzero(~are_finite))
    np.testing.assert_array_equal(run.steps()["loss_scale"], scales)
    assert not run.stats("update")["nans"].any()
    rows = run.stats("activation_grad", "c").query("infs == 0 and nans == 0")
    losses = run.scalars().query("name == 'loss'")["value"].to_numpy()[rows["step"]]
    np.testing.assert_allclose(rows["norm"], 2 * np.sqrt(losses / Y[0].size), 1e-2)
    assert not faults(run)


def test_a_loss_scaler_that_is_stuck_at_its_floor(tmp_path):
    scaler = DynamicScale(minimum_scale=256.0, scale=np.float32(1024), fin_steps=np.int32(0))
    run, _, _ = train_scaled(tmp_path, scaler, bad_at(*range(20, 60)))
    assert [(f.kind, f.layer, f.step) for f in faults(run)] == [("non_finite", "b", 20)]


def test_an_nnx_optimizer_skips_and_accumulates(tmp_path):
    model = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, guarded(optax.adam(0.01), 2), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x, y):
        optimizer.update(model, nnx.grad(lambda model: jnp.mean((model(x) - y) ** 2))(model))

    with layerscope.watch(model, optimizer, path=tmp_path, quiet=True):
        for index in range(7):
            step(model, optimizer, X[index] * (np.nan if index == 3 else 1), Y[index])
    run = opened(tmp_path)
    assert list(run.steps()["skipped"]) == [0, 1, 0, 0]
    assert set(run.stats("update")["name"]) == set(run.stats("grad")["name"]) == {"kernel", "bias"}
