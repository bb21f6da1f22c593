"""Fixtures for tests that run the kernel under Triton's interpreter."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

from layerscope._record.torch.device.kernel import choice, launcher


@pytest.fixture(scope="module", autouse=True)
def quick_interpreter():
    """The interpreter patches Triton's language anew at each call, which is most of its time."""
    patch_language, seen = interpreter._patch_lang, set()

    def once(function):
        if function.__module__ not in seen:
            seen.add(function.__module__)
            patch_language(function)
        return SimpleNamespace(restore=lambda: None)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_patch_lang", once)
        yield


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """Skip the self-check, and list the number of programs in each launch."""
    start, started = launcher.start_kernel, []

    def start_kernel(programs, *arguments):
        started.append(programs)
        with np.errstate(all="ignore"):
            start(programs, *arguments)

    monkeypatch.setattr(launcher, "start_kernel", start_kernel)
    monkeypatch.setattr(choice, "_verdicts", {torch.device("cpu"): choice.PASSED})
    monkeypatch.setattr(choice, "_launchers", {})
    return started
