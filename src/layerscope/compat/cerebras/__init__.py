"""The names of Cerebras's ``common.tf``, translated onto ``layerscope.runner``."""

from layerscope.compat.cerebras import appliance_utils, run_utils

# The class takes its module's place here, and can be imported from either.
from layerscope.compat.cerebras.TFBaseModel import TFBaseModel

__all__ = ["TFBaseModel", "appliance_utils", "run_utils"]
