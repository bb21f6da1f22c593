"""Runs PyTorch's own ``nn.DataParallel`` on the CPU, and compares runs with one another."""

import contextlib
import sys

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import _functions

FIGURES = ["count", "calls", "nans", "mean", "std", "min", "max", "norm", "zeros"]


def pretend_devices(patch, count):
    """Replace only the copies between devices, so that the wrapper's code and threads are real."""
    functions = sys.modules["torch.nn.parallel.parallel_apply"]

    class Accelerator:
        is_available = staticmethod(lambda: True)
        current_accelerator = staticmethod(lambda: torch.device("cpu"))
        current_stream = device_index = staticmethod(lambda _: contextlib.nullcontext())

    class Torch:
        accelerator = Accelerator

        def __getattr__(self, name):
            return getattr(torch, name)

    def broadcast(tensors, devices, detach=False):
        return [[t.detach().clone() if detach else t.clone() for t in tensors] for _ in devices]

    def build(self, module):
        nn.Module.__init__(self)
        self.module, self.dim, self.device_ids = module, 0, list(range(count))
        self.output_device, self.src_device_obj = 0, torch.device("cpu")

    def scatter(devices, _, dim, tensor):
        return tensor.chunk(len(devices), dim)

    def gather(_, dim, *tensors):
        return torch.cat(torch.atleast_1d(tensors), dim)

    patch.setattr(functions, "torch", Torch())
    copies = sys.modules["torch.nn.parallel.replicate"]
    patch.setattr(copies, "_broadcast_coalesced_reshape", broadcast)
    patch.setattr(_functions.Scatter, "apply", scatter)
    patch.setattr(_functions.Gather, "apply", gather)
    patch.setattr(nn.DataParallel, "__init__", build)


def assert_same_rows(ours, theirs, columns=FIGURES):
    ours, theirs = (
        rows.astype({"kind": str, "name": str}).set_index(["step", "kind", "name", "call"])
        for rows in (ours, theirs)
    )
    assert len(theirs) and sorted(ours.index) == sorted(theirs.index)
    ours, theirs = (rows.sort_index()[columns].astype(float) for rows in (ours, theirs))
    np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-6)
