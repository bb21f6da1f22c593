"""Tensors that a careless reader or writer would change."""

import ml_dtypes
import numpy as np
from typer.testing import CliRunner

from layerscope._cli import app


def awkward_tensors():
    halves, small = np.arange(2**16, dtype=np.uint16), np.arange(256, dtype=np.uint8)
    noise = np.random.default_rng(0).integers(0, 2**32, (5, 6, 7), np.uint32).view(np.float32)
    return {
        "fp16": halves.view(np.float16),
        "bf16": halves.view(ml_dtypes.bfloat16).reshape(256, 256).T,
        "e4m3": small.view(ml_dtypes.float8_e4m3fn),
        "e5m2": small.view(ml_dtypes.float8_e5m2),
        "fortran": np.asfortranarray(noise),
        "strided": noise[::-2, 1:, ::3],
        "big_endian": noise.byteswap().view(">f4"),
        "file": np.array(2.5),
        "scalar_bf16": np.array(1.5, ml_dtypes.bfloat16),
        "allow_pickle": np.zeros((0, 3), np.float32),
        "a/b.c é.npy": np.array([True, False, True]),
        "complex": np.array([1 + 2j], np.complex64),
        "wide": np.array([2**64 - 1], np.uint64),
    }


def fingerprint(array):
    if array.dtype.byteorder == ">":
        array = array.byteswap().view(array.dtype.newbyteorder())
    return array.dtype.name, array.shape, array.tobytes()


def assert_same(source, expected):
    assert set(source) == set(expected)
    for name, array in expected.items():
        assert fingerprint(source[name]) == fingerprint(array), name
        assert source.info(name) == (array.shape, source[name].dtype)
        blocks = [block.tobytes() for block in source._blocks(name, 97)]
        assert b"".join(blocks) == fingerprint(array)[2], name
        assert all(len(block) == 97 * array.itemsize for block in blocks[:-1])


def convert(*arguments):
    return CliRunner().invoke(app, ["convert", *map(str, arguments)], catch_exceptions=False)
