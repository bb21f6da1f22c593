"""nnmoduletools' names: the module debugger, the comparer and the float classes."""

from layerscope.compat.nnmoduletools import comparer, float_utils, module_debugger
from layerscope.compat.nnmoduletools.comparer import (
    NPZComparer,
    NPZWrapper,
    err_comparer,
    model_tpu_comparer,
)
from layerscope.compat.nnmoduletools.float_utils import (
    bf16,
    bfloat16,
    bfp16,
    f16,
    f32,
    float8_e4m3,
    float8_e5m2,
    float16,
    float32,
    fp8_e4m3,
    fp8_e5m2,
    fp16,
    fp32,
)

__all__ = [
    "NPZComparer",
    "NPZWrapper",
    "bf16",
    "bfloat16",
    "bfp16",
    "comparer",
    "err_comparer",
    "f16",
    "f32",
    "float8_e4m3",
    "float8_e5m2",
    "float16",
    "float32",
    "float_utils",
    "fp8_e4m3",
    "fp8_e5m2",
    "fp16",
    "fp32",
    "model_tpu_comparer",
    "module_debugger",
]
