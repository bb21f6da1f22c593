"""The properties of `properties.py`, for NumPy's formats, safetensors and TensorFlow."""

import numpy as np
import safetensors.numpy

from tests.files.properties import NUMPY_DTYPES, Format, for_formats


def npz(tensors, folder):
    np.savez(folder / "a.npz", **tensors)
    return folder / "a.npz"


def one_safetensors(tensors, folder):
    safetensors.numpy.save_file(tensors, folder / "a.safetensors")
    return folder / "a.safetensors"


@for_formats(
    Format("npz", npz, (*NUMPY_DTYPES, "bfloat16")),
    Format("safetensors", one_safetensors, (*NUMPY_DTYPES, "bfloat16", "float8_e4m3fn")),
)
def test_no_false_pass(check, format, tmp_path):
    check(format, tmp_path)
