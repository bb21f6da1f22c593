"""The drivers that train one small network in each framework, and the data that they share.

`shared_cases.py` has the tests that all of them must pass. A driver is a module in `drivers` with
one function:

    train(variant, network, x, y, steps, rate, path=None, saved=None)

It builds dense layers from `network`, a list of `Dense`, and trains them with plain SGD on the mean
squared error, on the batches `x[step]` and `y[step]`, logging the loss. With `path` it records with
the default options. With `saved` it saves the model there, while the recorder is still open, and
returns as `reload` a program that prints the sum of all saved weights. It returns a `Trained`.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

# For each: its module, the variant to pass to it, and the environment of its process.
DRIVERS = {
    "torch": ("torch_loop", None, {}),
    "jax-linen": ("jax_loop", "linen", {}),
    "jax-nnx": ("jax_loop", "nnx", {}),
    "jax-tap-device": (
        "jax_loop",
        "tap",
        # Compiling the summaries would take most of the time.
        {
            "LAYERSCOPE_DEVICE_PATH": "1",
            "XLA_FLAGS": "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false",
        },
    ),
    "keras-tensorflow": ("keras_fit", {"jit_compile": False}, {"KERAS_BACKEND": "tensorflow"}),
    "keras-tensorflow-xla": (
        "keras_fit",
        {"jit_compile": True, "steps_per_execution": 4},
        # Compiling takes nearly all of the time.
        {"KERAS_BACKEND": "tensorflow", "XLA_FLAGS": "--xla_backend_optimization_level=0"},
    ),
    "keras-jax": ("keras_fit", {}, {"KERAS_BACKEND": "jax"}),
    "keras-torch": ("keras_fit", {}, {"KERAS_BACKEND": "torch"}),
    "keras-2-tensorflow": (
        "keras_2_fit",
        {"steps_per_execution": 4},
        {
            "KERAS_BACKEND": "tensorflow",
            "TF_USE_LEGACY_KERAS": "1",
            "XLA_FLAGS": "--xla_backend_optimization_level=0",
        },
    ),
    "tape-eager": ("tensorflow_tape", "eager", {"KERAS_BACKEND": "tensorflow"}),
    "tape-function": ("tensorflow_tape", "function", {"KERAS_BACKEND": "tensorflow"}),
}
RATE, BATCH = 0.05, 32


class Dense(NamedTuple):
    """`kernel` is inputs by outputs. `activation` is "relu", "tanh", "sigmoid" or None."""

    name: str
    kernel: np.ndarray
    bias: np.ndarray
    activation: str | None


class Trained(NamedTuple):
    # By layer: the final kernel, as inputs by outputs, and bias.
    weights: dict[str, tuple[np.ndarray, np.ndarray]]
    # Gives the run's name for a layer's "kernel" or "bias".
    name_of: Callable[[str, str], str]
    # Whether a layer's output is taken after its activation function.
    fused: bool
    # The frameworks that this way of training has to load.
    needs: frozenset[str]
    reload: str = ""


def network(activation="tanh", depth=2, gain=1.0):
    rng, sizes = np.random.default_rng(0), [8, *[32] * depth, 4]
    return [
        Dense(
            f"fc{index}",
            (gain * rng.normal(size=shape) / shape[0] ** 0.5).astype("f4"),
            rng.normal(0, 0.05, shape[1]).astype("f4"),
            activation if index < depth else None,
        )
        for index, shape in enumerate(pairwise(sizes))
    ]


def batches(steps):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(steps, BATCH, 8)).astype("f4")
    return x, np.tanh(x @ rng.normal(size=(8, 4)) / 2).astype("f4")
