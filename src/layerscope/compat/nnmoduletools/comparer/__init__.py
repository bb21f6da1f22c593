"""Compares, draws and lists two files of tensors."""

from layerscope.compat.nnmoduletools.comparer._comparer import NPZComparer
from layerscope.compat.nnmoduletools.comparer._pairs import err_comparer, model_tpu_comparer
from layerscope.compat.nnmoduletools.comparer._reporter import Reporter
from layerscope.compat.nnmoduletools.comparer._wrapper import NPZWrapper

__all__ = ["NPZComparer", "NPZWrapper", "Reporter", "err_comparer", "model_tpu_comparer"]
