import operator

import ml_dtypes
import numpy as np
import pytest

import layerscope
from layerscope.compat.nnmoduletools import bf16, f16, f32
from layerscope.compat.nnmoduletools.float_utils import fp8_e4m3, fp8_e5m2


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        (f32, np.float32),
        (f16, np.float16),
        (bf16, ml_dtypes.bfloat16),
        (fp8_e4m3, ml_dtypes.float8_e4m3fn),
        (fp8_e5m2, ml_dtypes.float8_e5m2),
    ],
)
def test_bits_and_arithmetic_are_numpys(kind, dtype):
    values = np.random.default_rng(0).uniform(0.5, 9, (2, 3, 5)).astype(np.float32)
    (left, right), bits = values.astype(dtype), f"uint{kind.bits}"
    np.testing.assert_array_equal(kind(values[0]).memory, left.view(bits), strict=True)
    np.testing.assert_array_equal(kind(memory=left.view(bits)).value, left.astype(np.float32))
    for operation in (operator.add, operator.sub, operator.mul, operator.truediv):
        expected = operation(left, right).view(bits)
        np.testing.assert_array_equal(operation(kind(left), kind(right)).memory, expected)
        np.testing.assert_array_equal(operation(values[0], kind(right)).memory, expected)
    np.testing.assert_array_equal(kind(left) < values[1], left < right)


def test_single_numbers():
    assert repr(bf16(np.pi)) == "bfloat16[3.140625000(0x4049)]"
    assert repr(f32(memory=0x40490FDB).to(f16)) == "float16[3.140625000(0x4248)]"
    assert repr(-f16([0.5, 1e6])) == "float16[-0.5000000000(0xb800), -inf(0xfc00)]"
    assert f"{f16(1.1):.4f} {f16(1)}" == "1.0996 float16[1.000000000(0x3c00)]"
    np.testing.assert_array_equal(bf16([1, 257]), np.float32([1, 256]), strict=True)
    assert f16(2048) + 1 == 2048
    assert float(f16(2048) + f32(1)) == float(f16(2048) + bf16(1)) == 2049
    assert f16(memory=0x7E01).memory == 0x7E01


@pytest.mark.parametrize("arguments", [{}, {"memory": 1 << 16}, {"value": "x"}, {"memory": 0.5}])
def test_bad_arguments(arguments):
    with pytest.raises(layerscope.LayerscopeError):
        f16(**arguments)
