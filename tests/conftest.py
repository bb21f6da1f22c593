"""Settings for every test, made before any framework is imported."""

import atexit
import functools
import gc
import os
import re
import shutil
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from tests.support.s3 import s3  # noqa: F401

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    TOKENIZERS_PARALLELISM="false",
)
# Incidents and unsent files must stay out of the real user's private folder.
os.environ["LAYERSCOPE_HOME"] = tempfile.mkdtemp(prefix="layerscope-home-")
atexit.register(shutil.rmtree, os.environ["LAYERSCOPE_HOME"], ignore_errors=True)
# Parallel workers already fill the cores, and OpenMP threads that spin for one slow them all.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

settings.register_profile(
    "repeatable",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("repeatable")

# Each framework's marker, and the words that earn a test that marker.
FRAMEWORKS = {
    "torch": {"torch", "pytorch", "lightning", "transformers"},
    "keras": {"keras", "runner"},
    "tensorflow": {"tensorflow", "tape", "runner"},
    "jax": {"jax", "flax", "optax"},
}


@functools.cache
def imports_of(path):
    """Return the packages that a file imports, also inside its functions."""
    return re.findall(r'(?:^ *(?:import|from) |importorskip\(")(\w+)', path.read_text(), re.M)


# It has to run before pytest selects by marker.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark each test with the frameworks in its path, its parameters' ids or its file's imports."""
    for item in items:
        label = f"{item.nodeid.partition('::')[0]} {item.name.partition('[')[2]}"
        words = {*re.findall(r"[a-z]+", label.lower()), *imports_of(item.path)}
        for marker, signs in FRAMEWORKS.items():
            if words & signs:
                item.add_marker(marker)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The frameworks' millions of objects would be walked again by each full collection."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
