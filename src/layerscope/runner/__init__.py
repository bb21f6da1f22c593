"""Reproducible TensorFlow experiments from a params file, recorded from the start."""

from layerscope.runner._entry import train
from layerscope.runner._model import Model
from layerscope.runner._result import Result

__all__ = ["Model", "Result", "train"]
