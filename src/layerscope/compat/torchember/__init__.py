"""torchember's names. ``python -m layerscope.compat.torchember`` shows what they record."""

from layerscope.compat.torchember import core
from layerscope.compat.torchember.core import torchEmber

__all__ = ["core", "torchEmber"]
