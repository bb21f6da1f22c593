"""The properties of `tests.files.properties`, for PyTorch's formats."""

import argparse
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from tests.files.properties import NUMPY_DTYPES, Format, for_formats
from tests.files.pytorch.support import ALONE

pytestmark = pytest.mark.filterwarnings("ignore")
ALL = (*NUMPY_DTYPES, "bfloat16", "float8_e4m3fn")
USUAL = ("float32", "float16", "bfloat16", "int64", "bool")


class Holder(nn.Module):
    def __init__(self, arrays):
        super().__init__()
        for name, array in arrays.items():
            data = torch.from_numpy(array.reshape(-1).view(np.uint8).copy())
            self.register_buffer(
                name, data.view(getattr(torch, array.dtype.name)).view(array.shape)
            )

    def forward(self, x):
        return x + 1


def saved(content, arrays, folder, **options):
    torch.save(content(Holder(arrays)), folder / "a.pt", **options)
    return folder / "a.pt"


def in_objects(model):
    return {"args": argparse.Namespace(model=model, act=nn.ReLU)}


def sparse(model):
    return {name: value.to_sparse() for name, value in model.state_dict().items()}


def quantised(model):
    return {
        name: torch.quantize_per_tensor(value.float(), 0.02, 3, torch.qint8)
        for name, value in model.state_dict().items()
    }


def scripted(arrays, folder):
    torch.jit.script(Holder(arrays)).save(folder / "a.pt")
    return folder / "a.pt"


def exported(arrays, folder):
    torch.export.save(torch.export.export(Holder(arrays), (torch.ones(1),)), folder / "a.pt2")
    return folder / "a.pt2"


def distributed(arrays, folder):
    dcp.save(Holder(arrays).state_dict(), checkpoint_id=folder, **ALONE)
    return folder


@pytest.mark.slow
@for_formats(
    Format("torch", partial(saved, nn.Module.state_dict), ALL),
    Format(
        "legacy", partial(saved, nn.Module.state_dict, _use_new_zipfile_serialization=False), USUAL
    ),
    Format("objects", partial(saved, in_objects, pickle_protocol=5), USUAL),
    Format("sparse", partial(saved, sparse), ("float32", "int64")),
    Format("quantised", partial(saved, quantised), ("float16",), cuts=8),
    Format("torchscript", scripted, USUAL),
    Format("pt2", exported, USUAL),
    Format("dcp", distributed, USUAL, cuts=15),
)
def test_no_false_pass(check, format, tmp_path):
    check(format, tmp_path)
