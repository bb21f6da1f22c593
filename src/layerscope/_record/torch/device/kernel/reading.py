"""Reads elements of any format and layout as float32, or as float64 if they need it.

A strided tensor has four axes: ``size1`` to ``size3`` are the sizes of the inner three, and
``step0`` to ``step3`` are the strides of all. Addresses are plain 64-bit integers.
"""

import triton
import triton.language as tl

from layerscope._stats.dtypes import CODES

BOOL = tl.constexpr(CODES["bool"])
UINT8 = tl.constexpr(CODES["uint8"])
E4M3 = tl.constexpr(CODES["float8_e4m3fn"])
E5M2 = tl.constexpr(CODES["float8_e5m2"])
E4M3_NUZ = tl.constexpr(CODES["float8_e4m3fnuz"])
E8M0 = tl.constexpr(CODES["float8_e8m0fnu"])
FLOAT16 = tl.constexpr(CODES["float16"])
BFLOAT16 = tl.constexpr(CODES["bfloat16"])
UINT16 = tl.constexpr(CODES["uint16"])
FLOAT32 = tl.constexpr(CODES["float32"])
UINT32 = tl.constexpr(CODES["uint32"])
FLOAT64 = tl.constexpr(CODES["float64"])
UINT64 = tl.constexpr(CODES["uint64"])


@triton.jit
def doubles_at(address):
    return address.to(tl.pointer_type(tl.float64))


@triton.jit
def reals_at(address, CODE: tl.constexpr):
    """Return a pointer to numbers of the type in which a format is summed."""
    if CODE <= FLOAT32:
        pointer = address.to(tl.pointer_type(tl.float32))
    else:
        pointer = address.to(tl.pointer_type(tl.float64))
    return pointer


@triton.jit
def bits_at(address, CODE: tl.constexpr, IS_ALIGNED: tl.constexpr):
    """Return a pointer to signed integers as wide as a format's elements."""
    if CODE < FLOAT16:
        pointer = address.to(tl.pointer_type(tl.int8))
    elif CODE < FLOAT32:
        pointer = address.to(tl.pointer_type(tl.int16))
    elif CODE < FLOAT64:
        pointer = address.to(tl.pointer_type(tl.int32))
    else:
        pointer = address.to(tl.pointer_type(tl.int64))
    if IS_ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def offsets_of(index, size1, size2, size3, step0, step1, step2, step3, IS_STRIDED: tl.constexpr):
    """Return where the elements with these flat indices lie in memory."""
    if IS_STRIDED:
        rows = index // size3
        planes = rows // size2
        outer = planes // size1
        inner = (rows - planes * size2) * step2 + (index - rows * size3) * step3
        index = outer * step0 + (planes - outer * size1) * step1 + inner
    return index


@triton.jit
def decoded(bits, CODE: tl.constexpr):
    """Return the values of elements that were loaded through `bits_at`."""
    if CODE == FLOAT32:
        values = bits.to(tl.float32, bitcast=True)
    elif CODE == BFLOAT16:
        values = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif CODE == FLOAT16:
        values = bits.to(tl.float16, bitcast=True).to(tl.float32)
    elif CODE == FLOAT64:
        values = bits.to(tl.float64, bitcast=True)
    elif CODE == UINT64:
        values = bits.to(tl.uint64, bitcast=True).to(tl.float64)
    elif CODE == UINT32:
        values = bits.to(tl.uint32, bitcast=True).to(tl.float64)
    elif CODE > FLOAT32:
        values = bits.to(tl.float64)
    elif CODE == UINT16:
        values = (bits.to(tl.int32) & 0xFFFF).to(tl.float32)
    elif CODE == UINT8:
        values = (bits.to(tl.int32) & 0xFF).to(tl.float32)
    elif CODE == BOOL:
        values = (bits != 0).to(tl.float32)
    elif (CODE >= E4M3) & (CODE <= E8M0):
        values = _decoded_float8(bits.to(tl.int32) & 0xFF, CODE)
    else:
        values = bits.to(tl.float32)
    return values


@triton.jit
def _decoded_float8(byte, CODE: tl.constexpr):
    """Decode a float8 format from its bits, since most GPUs cannot convert all of them."""
    if CODE == E8M0:
        values = tl.where(byte == 0, 1 << 22, byte << 23).to(tl.float32, bitcast=True)
        is_nan = byte == 0xFF
    else:
        MANTISSA: tl.constexpr = 3 if (CODE == E4M3) | (CODE == E4M3_NUZ) else 2
        BIAS: tl.constexpr = (8 if MANTISSA == 3 else 16) - (1 if CODE < E4M3_NUZ else 0)
        magnitude = byte & 0x7F
        moved = (magnitude << (23 - MANTISSA)) + ((127 - BIAS) << 23)
        subnormal = magnitude.to(tl.float32) * (1.0 / (1 << (BIAS + MANTISSA - 1)))
        normal = moved.to(tl.float32, bitcast=True)
        values = tl.where(magnitude < (1 << MANTISSA), subnormal, normal)
        if CODE == E5M2:
            values = tl.where(magnitude == 0x7C, float("inf"), values)
            is_nan = magnitude > 0x7C
        elif CODE == E4M3:
            is_nan = magnitude == 0x7F
        else:
            is_nan = byte == 0x80
        values = tl.where(byte > 0x7F, -values, values)
    return tl.where(is_nan, float("nan"), values)


@triton.jit
def gather(
    address, index, mask, size1, size2, size3, step0, step1, step2, step3,
    CODE: tl.constexpr, IS_STRIDED: tl.constexpr,
):  # fmt: skip
    """Return the elements with these flat indices. What the mask leaves out has no meaning."""
    offsets = offsets_of(index, size1, size2, size3, step0, step1, step2, step3, IS_STRIDED)
    return decoded(tl.load(bits_at(address, CODE, False) + offsets, mask, other=0), CODE)
