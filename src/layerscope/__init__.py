"""A flight recorder for neural-network training.

`watch` records a training, `open_run` reads the result, and `diagnose` says what went wrong. The
names in `__all__`, and the packages `callbacks`, `runner` and `compat`, are public. Everything with
a leading underscore is private, and CONTRIBUTING.md maps it.
"""

import importlib
from typing import TYPE_CHECKING, Any

from layerscope._errors import (
    LayerscopeError,
    LayerscopeWarning,
    NonFiniteError,
    SkipLimitError,
    TrainingStoppedError,
)

if TYPE_CHECKING:
    from layerscope._api.advise import advise, find_batch_size, find_learning_rate
    from layerscope._api.assert_healthy import assert_healthy
    from layerscope._api.checkup import checkup
    from layerscope._api.compare import compare
    from layerscope._api.compare_models import compare_models
    from layerscope._api.diagnose import diagnose
    from layerscope._api.files import load, save, warm_start
    from layerscope._api.list_runs import list_runs
    from layerscope._api.profile import profile, summarize
    from layerscope._api.run import Run, open_run
    from layerscope._api.tap import tap
    from layerscope._api.watch import track, watch
    from layerscope._compare.result import Comparison
    from layerscope._diagnose.finding import Finding
    from layerscope._floats.number import Float
    from layerscope._profile.model_summary import ModelSummary
    from layerscope._profile.step_profile import Profile
    from layerscope._record.recorder import Recorder
    from layerscope._system.facts import system
    from layerscope._system.monitor import Monitor

__version__ = "0.1.0"

__all__ = [
    "Comparison",
    "Finding",
    "Float",
    "LayerscopeError",
    "LayerscopeWarning",
    "ModelSummary",
    "Monitor",
    "NonFiniteError",
    "Profile",
    "Recorder",
    "Run",
    "SkipLimitError",
    "TrainingStoppedError",
    "advise",
    "assert_healthy",
    "checkup",
    "compare",
    "compare_models",
    "diagnose",
    "find_batch_size",
    "find_learning_rate",
    "list_runs",
    "load",
    "open_run",
    "profile",
    "save",
    "summarize",
    "system",
    "tap",
    "track",
    "warm_start",
    "watch",
]

# Loaded on first use, so that importing layerscope stays instant.
_HOMES = {
    "Comparison": "_compare.result",
    "Finding": "_diagnose.finding",
    "Float": "_floats.number",
    "Monitor": "_system.monitor",
    "ModelSummary": "_profile.model_summary",
    "Profile": "_profile.step_profile",
    "Recorder": "_record.recorder",
    "Run": "_api.run",
    "advise": "_api.advise",
    "assert_healthy": "_api.assert_healthy",
    "checkup": "_api.checkup",
    "compare": "_api.compare",
    "compare_models": "_api.compare_models",
    "diagnose": "_api.diagnose",
    "find_batch_size": "_api.advise",
    "find_learning_rate": "_api.advise",
    "list_runs": "_api.list_runs",
    "load": "_api.files",
    "open_run": "_api.run",
    "profile": "_api.profile",
    "save": "_api.files",
    "summarize": "_api.profile",
    "system": "_system.facts",
    "tap": "_api.tap",
    "track": "_api.watch",
    "warm_start": "_api.files",
    "watch": "_api.watch",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'layerscope' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"layerscope.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
