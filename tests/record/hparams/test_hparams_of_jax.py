"""What is found in optax optimizers."""

import jax.numpy as jnp
import optax
import pytest

import layerscope

pytestmark = pytest.mark.filterwarnings("error::layerscope.LayerscopeWarning")
WARM_UP = optax.warmup_cosine_decay_schedule(0.0, 0.003, 10, 100)
CLIPPED = optax.chain(optax.clip_by_global_norm(2.0), optax.adamw(WARM_UP, weight_decay=0.25))
SPLIT = optax.multi_transform({"a": optax.adam(0.1), "b": optax.sgd(0.2)}, {"w": "a"})


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (optax.sgd(1.0, 0.9), {"optimizer": "sgd", "lr": 1.0, "momentum": 0.9}),
        (optax.adam(0.003, b1=0.8), {"optimizer": "adam", "lr": 0.003, "b1": 0.8}),
        (CLIPPED, {"optimizer": "adamw", "lr": 0.003, "weight_decay": 0.25, "max_grad_norm": 2}),
        (optax.inject_hyperparams(optax.lion)(WARM_UP), {"optimizer": "lion", "lr": 0.003}),
        (optax.adafactor(0.003), {"optimizer": None, "lr": 0.003}),
        (optax.adam(lambda count: 0.1 * count), {"optimizer": "adam", "lr": None}),
        (SPLIT, {"optimizer": None, "lr": None}),
    ],
)
def test_optimizers(path, optimizer, expected):
    weights = {"w": jnp.ones(2)}
    layerscope.watch(weights, optimizer, path=path, quiet=True).close()
    found = layerscope.open_run(path).hparams
    assert {name: found.get(name) for name in expected} == expected
