"""The properties of `properties.py`, for NumPy, Equinox, safetensors and TensorFlow."""

import json

import numpy as np
import pytest
import safetensors.numpy

from tests.files.properties import NUMPY_DTYPES, Format, for_formats

DTYPES = (*NUMPY_DTYPES, "bfloat16")


def npy_stream(tensors, folder):
    with (folder / "a.npy").open("wb") as file:
        for array in tensors.values():
            np.save(file, array)
    return folder / "a.npy"


def records(tensors, folder):
    fields = [(name, array.dtype.newbyteorder(">"), array.shape) for name, array in tensors.items()]
    np.save(folder / "a.npy", np.array([tuple(tensors.values())], fields))
    return folder / "a.npy"


def npz(tensors, folder):
    np.savez(folder / "a.npz", **tensors)
    return folder / "a.npz"


def compressed_npz(tensors, folder):
    np.savez_compressed(folder / "a.npz", **{name: array.T for name, array in tensors.items()})
    return folder / "a.npz"


def equinox(tensors, folder):
    import equinox as eqx

    with (folder / "a.eqx").open("wb") as file:
        file.write(json.dumps({"note": "long" * 200}).encode() + b"\n")
        eqx.tree_serialise_leaves(file, tensors)
    return folder / "a.eqx"


def one_safetensors(tensors, folder):
    safetensors.numpy.save_file(tensors, folder / "a.safetensors")
    return folder / "a.safetensors"


def shards(tensors, folder):
    places = {name: f"model-0000{n % 2 + 1}-of-00002.safetensors" for n, name in enumerate(tensors)}
    for file in set(places.values()):
        own = {name: array for name, array in tensors.items() if places[name] == file}
        safetensors.numpy.save_file(own, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def checkpoint(tensors, folder):
    import tensorflow as tf

    variables = {name: tf.Variable(array) for name, array in tensors.items()}
    labels = tf.Variable(["", "a", "b" * 128])
    return tf.train.Checkpoint(**variables, labels=labels).write(str(folder / "a"))


@for_formats(
    Format("npy", npy_stream, DTYPES),
    Format("records", records, NUMPY_DTYPES),
    Format("npz", npz, DTYPES),
    Format("compressed", compressed_npz, DTYPES),
    Format("safetensors", one_safetensors, (*DTYPES, "float8_e4m3fn")),
    Format("shards", shards, DTYPES, cuts=15),
)
def test_no_false_pass(check, format, tmp_path):
    check(format, tmp_path)


@pytest.mark.slow
@for_formats(Format("jax-equinox", equinox, DTYPES), Format("tensorflow", checkpoint, DTYPES))
def test_no_false_pass_with_a_framework(check, format, tmp_path):
    check(format, tmp_path)
