"""The budget in JAX programs on an accelerator, whose unrecorded steps must not call the host."""

import socket
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import layerscope
from layerscope import tap
from layerscope._record import budget
from layerscope._record.jax import internals, mailbox
from tests.record.budgets import FIRST, full_steps, norms_of, strides
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(24, 8, 3)).astype("f4")
START = {name: {"w": RANDOM.normal(size=(3, 3)).astype("f4")} for name in "ab"}
KINDS = ["grad", "activation", "activation_grad"]


@pytest.fixture(autouse=True)
def callbacks(monkeypatch):
    """An entry for each call of the host."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(budget, "FIRST_STEPS", FIRST)
    calls, run = [], internals._run
    monkeypatch.setattr(internals, "_run", lambda *args: calls.append(1) or run(*args))
    return calls


def loss_of(params, x, shift=0.0):
    hidden = jnp.tanh(tap("a", x @ params["a"]["w"]))
    return jnp.mean(tap("b", hidden @ params["b"]["w"] + shift) ** 2)


def stepper(optimizer, loss=loss_of):
    def step(carry, *batch):
        params, state = carry
        grads = jax.grad(loss)(params, *batch)
        updates, state = optimizer.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), grads["b"]["w"]

    return step


def watch(path, optimizer, **options):
    return layerscope.watch(START, optimizer, path=path, quiet=True, **{"kinds": KINDS} | options)


def opened(path):
    run = layerscope.open_run(path)
    assert not run.meta["gaps"]
    return run


def test_light_steps_call_nobody_and_a_new_stride_compiles_nothing(path, callbacks, monkeypatch):
    def train(optimizer):
        step, carry = jax.jit(stepper(optimizer)), jax.device_put((START, optimizer.init(START)))
        norms, called = [], []
        for number, x in enumerate(X):
            stride[0], before = 4 if number < 11 else 8, len(callbacks)
            carry, gradient = step(carry, x)
            jax.effects_barrier()
            norms.append(np.linalg.norm(gradient))
            called += [number] * (len(callbacks) > before)
        assert step._cache_size() == 1
        return carry, norms, called

    stride, optimizer = strides(monkeypatch), optax.chain(optax.clip(9), optax.adam(0.01))
    bare, norms, _ = train(optimizer)
    with watch(path, optimizer) as recorder:
        final, _, called = train(recorder.optimizer)
    jax.tree.map(np.testing.assert_array_equal, final, bare)
    run = opened(path)
    assert called == full_steps(run) == [0, 1, 2, 8, 12, 16]
    np.testing.assert_allclose(norms_of(run, "b/w"), norms, 1e-5)
    assert run.steps()["step_seconds"].notna().all()


def test_a_nan_in_a_light_step_has_its_layer_and_full_steps_follow(path, monkeypatch):
    strides(monkeypatch)[0], optimizer = 64, optax.sgd(0.1)
    shifts = np.where(np.arange(len(X)) == 9, np.nan, 0).astype("f4")
    with watch(path, optimizer) as recorder:
        step = stepper(recorder.optimizer)
        jax.lax.scan(lambda carry, b: step(carry, *b), (START, optimizer.init(START)), (X, shifts))
    run = opened(path)
    assert full_steps(run)[: FIRST + 2] == [0, 1, 2, 10, 11]
    [finding] = [each for each in layerscope.diagnose(run) if each.kind == "non_finite"]
    assert (finding.step, finding.layer) == (9, "b")


def test_a_full_mailbox_loses_nothing_inside_any_control_flow(path, monkeypatch):
    def loss(params, x):
        each = jax.vmap(jax.checkpoint(jax.jit(loss_of)), (None, 0))
        return jax.lax.cond(x.sum() < 1e9, lambda: each(params, x).mean(), lambda: 0.0)

    def train(optimizer):
        def body(number, carry):
            new, gradient = stepper(optimizer, loss)(carry[0], jnp.asarray(X)[number])
            return new, carry[1].at[number].set(gradient)

        start = (START, optimizer.init(START)), jnp.zeros((len(X), 3, 3))
        return jax.jit(lambda n: jax.lax.fori_loop(0, n, body, start)).lower(0).compile()(len(X))

    monkeypatch.setattr(mailbox, "_WORDS", 50)
    strides(monkeypatch)[0], optimizer = 64, optax.MultiSteps(optax.sgd(0.1), 2)
    with watch(path, optimizer, kinds=KINDS[:2]) as recorder:
        gradients = train(recorder.optimizer)[1]
    means = np.reshape(gradients, (-1, 2, 9)).mean(1)
    np.testing.assert_allclose(norms_of(opened(path), "b/w"), np.linalg.norm(means, axis=1), 1e-5)


def test_the_users_wishes_reach_a_program_that_was_told_to_be_quiet(path):
    optimizer = optax.sgd(0.1)
    options = {"every": 5, "budget": None, "kinds": ["grad"], "snapshot": ["grad"]}
    with watch(path, optimizer, **options) as recorder:
        step, carry = jax.jit(stepper(recorder.optimizer)), (START, optimizer.init(START))
        gradients = []
        for number, x in enumerate(X[:16]):
            if number == 3:
                with pytest.warns(match="between steps"):
                    recorder.snapshot()
            {7: recorder.pause, 12: recorder.resume}.get(number, int)()
            carry, gradient = step(carry, x)
            gradients.append(gradient)
            recorder.log(number=number)
    run = opened(path)
    assert full_steps(run) == [0, 5, 15]
    assert run.scalars().query("name == 'number'")["step"].tolist() == list(range(16))
    np.testing.assert_array_equal(run.tensor("b/w", step=3, kind="grad"), gradients[3])


def test_the_hosts_of_a_job_keep_to_the_first_ones_steps(tmp_path, monkeypatch):
    # Compiling would take most of the time.
    flags = "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false"
    monkeypatch.setenv("XLA_FLAGS", flags)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.record.jax.jax_hosts", address]
    hosts = [subprocess.Popen([*command, str(host), tmp_path], cwd=ROOT) for host in range(2)]
    try:
        assert [host.wait(200) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()


def test_quiet_steps_reach_the_run_with_no_help_from_the_loop(path):
    optimizer = optax.sgd(0.1)
    options = {"every": 100, "budget": None, "kinds": ["grad"], "flush_seconds": 0.1}
    with watch(path, optimizer, **options) as recorder:
        jax.lax.scan(stepper(recorder.optimizer), (START, optimizer.init(START)), X)
        deadline = time.monotonic() + 60
        while len(layerscope.open_run(path).steps()) < len(X):
            assert time.monotonic() < deadline
            time.sleep(0.05)
